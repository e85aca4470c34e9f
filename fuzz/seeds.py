"""Writes the first inputs of a fuzz target into fuzz/corpus.

python fuzz/seeds.py onnx|stablehlo|gguf|artifact|numpy
"""

import argparse
import hashlib
import io
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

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
    return (path.read_bytes() for path in Path(__file__).parent.parent.glob("crates/stablehlo/tests/programs/*.mlir"))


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


TARGETS: dict[str, Callable[[], Iterator[bytes]]] = {
    "onnx": onnx_files,
    "stablehlo": stablehlo_files,
    "gguf": gguf_files,
    "artifact": artifacts,
    "numpy": numpy_files,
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
