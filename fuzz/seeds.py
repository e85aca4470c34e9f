"""Writes the first inputs of a fuzz target into fuzz/corpus.

python fuzz/seeds.py onnx|stablehlo|gguf|artifact|numpy|request
"""

import argparse
import hashlib
import io
import json
import struct
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from PIL import Image

# Larger seeds only slow the fuzzer down, but no whole language model is this small.
MAX_BYTES = 8192


def copy(model: onnx.ModelProto) -> onnx.ModelProto:
    return onnx.load_from_string(model.SerializeToString())


def with_constants(model: onnx.ModelProto, inputs: list[Any]) -> onnx.ModelProto:
    """Short inputs after the first become initializers, so that the fuzzer can change axes, sizes and scales."""
    model = copy(model)
    for port, value in list(zip(model.graph.input, inputs, strict=False))[1:]:
        if isinstance(value, np.ndarray | np.generic) and value.size <= 8 and value.dtype.kind in "bif":
            tensor = onnx.helper.make_tensor(port.name, port.type.tensor_type.elem_type, value.shape, value.ravel())
            model.graph.initializer.append(tensor)
            model.graph.input.remove(port)
    return model


def with_free_axes(model: onnx.ModelProto) -> onnx.ModelProto:
    """The sizes of the first input become symbols."""
    model = copy(model)
    for port in model.graph.input[:1]:
        for axis in port.type.tensor_type.shape.dim:
            axis.dim_param = f"n{axis.dim_value}"
    return model


def onnx_files() -> Iterator[bytes]:
    # Some cases overflow on purpose.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases()
    for case in cases:
        if case.model is None or not case.data_sets:
            continue
        # What the importer ignores would only draw mutations away.
        case.model.ClearField("producer_name")
        case.model.graph.ClearField("name")
        for port in case.model.graph.output:
            port.ClearField("type")
        fixed = with_constants(case.model, list(case.data_sets[0][0]))
        yield from (model.SerializeToString() for model in (case.model, fixed, with_free_axes(fixed)))


def stablehlo_files() -> Iterator[bytes]:
    return (
        path.read_bytes() for path in Path(__file__).parent.parent.glob("crates/import/stablehlo/tests/programs/*.mlir")
    )


def gguf_files() -> Iterator[bytes]:
    return (path.read_bytes() for path in Path(__file__).parent.parent.glob("tests/checkpoints/gguf/*.gguf"))


def artifacts() -> Iterator[bytes]:
    """In the form that the target takes: the header, a zero byte and the data."""
    import schwann

    digits = Path(__file__).parent.parent / "examples/digits/model.onnx"
    with TemporaryDirectory() as folder:
        source, artifact = Path(folder, "model.onnx"), Path(folder, "model.schwann")
        for model in [digits.read_bytes(), *onnx_files()]:
            source.write_bytes(model)
            try:
                schwann.compile(source, threads=1).save(artifact)
            except schwann.Error:
                continue
            file = artifact.read_bytes()
            header_end = 32 + int.from_bytes(file[24:32], "little")
            yield file[32:header_end] + b"\0" + file[header_end + -header_end % 4096 :]
    yield file


def numpy_files() -> Iterator[bytes]:
    cube = np.arange(12).reshape(2, 3, 2)
    for array in (cube.astype("<f4"), cube.astype(">i2"), cube.T, cube > 3, cube[:0], np.array(1, np.float16)):
        for save in (np.save, np.savez, np.savez_compressed):
            save(file := io.BytesIO(), array)
            yield file.getvalue()


SCHEMAS: list[dict[str, Any]] = [
    {"type": "object", "properties": {"a": {"type": "integer", "minimum": 1, "maximum": 99}}, "required": ["a"]},
    {
        "$defs": {"a": {"anyOf": [{"type": "null"}, {"type": "array", "items": {"$ref": "#/$defs/a"}}]}},
        "$ref": "#/$defs/a",
    },
    {"allOf": [{"type": "string", "pattern": "^a+b?$"}, {"minLength": 2, "maxLength": 5}]},
    {"oneOf": [{"const": {"a": [1, "b"]}}, {"enum": ["x", 2.5, None, True]}]},
    {"type": "array", "prefixItems": [{"type": "string", "format": "date"}], "items": False, "minItems": 1},
    {"type": ["number", "boolean"], "exclusiveMinimum": -1.5, "multipleOf": 0.25},
    {"patternProperties": {"^a": {"const": 1}}, "additionalProperties": False, "maxProperties": 2, "type": "object"},
]


def generations() -> Iterator[tuple[str, dict[str, Any]]]:
    sampling: dict[str, Any] = {
        "n": 2,
        "seed": 1,
        "temperature": 0.5,
        "top_p": 0.9,
        "top_k": 5,
        "min_p": 0.1,
        "stop": ["a", "the"],
    }
    penalties: dict[str, Any] = {
        "presence_penalty": 1,
        "frequency_penalty": -1,
        "repetition_penalty": 2,
        "ignore_eos": True,
    }
    stream: dict[str, Any] = {"stream": True, "stream_options": {"include_usage": True}}
    user = {"role": "user", "content": [{"type": "text", "text": "the cat"}]}
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    history = [user, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "2", "tool_call_id": "1"}]
    arguments = {"enable_thinking": True, "documents": [{"text": "a"}]}
    chats: list[dict[str, Any]] = [sampling, penalties, stream | {"logprobs": True, "top_logprobs": 2}]
    for schema in SCHEMAS[:2]:
        tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
        chats += [
            {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}},
            {"tools": tools, "messages": history, "chat_template_kwargs": arguments, "parallel_tool_calls": False},
            {"tools": tools, "tool_choice": {"type": "function", "function": {"name": "f"}}},
        ]
    for fields in chats:
        yield "/v1/chat/completions", {"model": "chat", "messages": [user], "max_tokens": 3} | fields
    prompts: list[object] = ["the", ["a", "b"], [5, 6], [[5], [6]]]
    for prompt, fields in zip(prompts, [sampling, stream, penalties, {"logprobs": 2}], strict=True):
        yield "/v1/completions", {"model": "chat", "prompt": prompt, "max_tokens": 3} | fields


def requests() -> Iterator[bytes]:
    """In the form that the target takes: the path, a newline, JSON, and perhaps a zero byte and binary tensors."""

    def line(path: str, body: dict[str, Any]) -> bytes:
        return f"{path}\n{json.dumps(body)}".encode()

    def tensor(name: str, datatype: str, shape: list[int], **fields: object) -> dict[str, Any]:
        return {"name": name, "datatype": datatype, "shape": shape} | fields

    def binary(model: str, name: str, datatype: str, shape: list[int], data: bytes) -> bytes:
        entry = tensor(name, datatype, shape, parameters={"binary_data_size": len(data)})
        head = {"inputs": [entry], "parameters": {"binary_data_output": True}}
        return line(f"/v2/models/{model}/infer", head) + b"\0" + data

    yield from (line("schema", schema) for schema in SCHEMAS)
    yield from (line(path, body) for path, body in generations())
    yield line("/v1/embeddings", {"model": "bert", "input": ["a", "the cat"], "encoding_format": "base64"})
    yield line("/v1/rerank", {"model": "reranker", "query": "a", "documents": [{"text": "b"}], "top_n": 1})
    texts = [tensor(name, "BYTES", [2], data=["a", "the cat"]) for name in ("query", "text")]
    yield line("/v2/models/reranker/infer", {"id": "1", "inputs": texts, "outputs": [{"name": "score"}]})
    ids = [tensor(name, "INT64", [1, 2], data=[[1, 1]]) for name in ("input_ids", "attention_mask", "token_type_ids")]
    yield line("/v2/models/bert/versions/1/infer", {"inputs": ids})
    yield binary("digits", "image", "FP32", [1, 1, 8, 8], bytes(256))
    for image_format in ("PNG", "JPEG", "GIF", "BMP", "WEBP"):
        Image.new("RGB", (5, 3), "red").save(file := io.BytesIO(), image_format)
        yield binary("resnet", "image", "BYTES", [1], struct.pack("<I", file.tell()) + file.getvalue())


TARGETS: dict[str, Callable[[], Iterator[bytes]]] = {
    "onnx": onnx_files,
    "stablehlo": stablehlo_files,
    "gguf": gguf_files,
    "artifact": artifacts,
    "numpy": numpy_files,
    "request": requests,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    target = parser.parse_args().target
    seeds = {seed for seed in TARGETS[target]() if len(seed) <= MAX_BYTES or target == "gguf"}
    corpus = Path(__file__).parent / "corpus" / target
    corpus.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        (corpus / hashlib.sha1(seed).hexdigest()).write_bytes(seed)


if __name__ == "__main__":
    main()
