"""Requests that could take far more memory, stack or time than their size, on a server with caps on memory and CPU time."""

import io
import json
import resource
import shutil
import struct
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from PIL import Image

import chat_model
import models
import schwann
from server import ENCODERS, HELLO, Server

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs prlimit and /proc")

MB = 1 << 20
CHAT = {"model": "chat", "messages": HELLO, "max_tokens": 8}
LONG_TEMPLATE = "{% for message in messages %}{{ message.content }}{{ eos_token }}{% endfor %}"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("memory")
    long = shutil.copytree(chat_model.FOLDER, folder / "long")
    config = json.loads((long / "config.json").read_text())
    (long / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2**17}))
    (long / "chat_template.jinja").write_text(LONG_TEMPLATE)
    encoders = [ENCODERS / name for name in ["bert", "bert-reranker", "resnet"]]
    identity = models.identity(folder / "identity.onnx", 2, "float32")
    with Server(chat_model.FOLDER, long, identity, *encoders, "--max-pixels", 20_000_000) as server:
        resource.prlimit(server.process.pid, resource.RLIMIT_AS, [server.memory("VmSize") + 1024 * MB] * 2)
        resource.prlimit(server.process.pid, resource.RLIMIT_CPU, [120] * 2)
        yield server


@contextmanager
def within(server, megabytes):
    """The server's peak grows by less than this, and it answers afterwards."""
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")
    before = server.memory("VmHWM")
    yield
    assert server.memory("VmHWM") - before < megabytes * MB
    assert server.ask("/v1/chat/completions", CHAT)[0] == 200


def check(outcome, cause):
    """Without a cause the request must succeed."""
    status, body = outcome
    assert (status, cause in json.dumps(body)) == (400 if cause else 200, True), str(body)[:300]


def completion(**fields):
    return "/v1/completions", {"model": "long", "max_tokens": 1} | fields


def chat(**fields):
    return "/v1/chat/completions", CHAT | fields


def infer(model, *inputs, **fields):
    return f"/v2/models/{model}/infer", {"inputs": inputs} | fields


def tensor(datatype, shape, data, name="x"):
    return {"name": name, "datatype": datatype, "shape": shape, "data": data}


def binary(model, name, count, data):
    entry = {"name": name, "datatype": "BYTES", "shape": [count], "parameters": {"binary_data_size": len(data)}}
    head = json.dumps({"inputs": [entry]}).encode()
    return f"/v2/models/{model}/infer", head + data, {"Inference-Header-Content-Length": len(head)}


def calling(arguments, count):
    return [
        {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": json.dumps(arguments)}}]}
    ] * count


TREE = [{"a": 0}] * 500_000
VALUES = "100000 JSON values"
BODIES = {
    "arguments": (lambda: chat(chat_template_kwargs={"a": TREE}), VALUES),
    "the most values": (lambda: chat(chat_template_kwargs={"a": TREE[:49_000]}), ""),
    "messages": (lambda: chat(messages=HELLO * 200_000), VALUES),
    "tools": (lambda: chat(tools=TREE), VALUES),
    "calls": (lambda: chat(messages=calling(TREE[:20_000], 30)), VALUES),
    "fields": (lambda: chat(**dict.fromkeys(map(str, range(500_000)), 0)), VALUES),
    "stops": (lambda: chat(stop=[""] * 2_000_000), VALUES),
    "after a huge number": (lambda: (chat()[0], f'{{"user": 1e999, "tools": {json.dumps(TREE)}}}'), "out of range"),
    "nesting": (lambda: (chat()[0], '{"tools": ' + "[" * MB), "recursion limit"),
    "nested prompts": (
        lambda: (completion()[0], '{"model": "long", "prompt": ' + "[" * MB + "]" * MB + "}"),
        "`prompt`",
    ),
    "text prompts": (lambda: completion(prompt=[""] * 4_000_000), "128 choices"),
    "token prompts": (lambda: completion(prompt=[[0]] * 4_000_000), "128 choices"),
    "a long prompt": (lambda: completion(prompt="a b " * 4 * MB), "too long"),
    "a repeated argument": (
        lambda: chat(model="long", messages=HELLO * 20_000, chat_template_kwargs={"eos_token": "a" * 500_000}),
        "at most 838 bytes",
    ),
    "logprobs": (
        lambda: chat(model="long", n=128, max_tokens=9999, ignore_eos=True, logprobs=True, top_logprobs=20),
        "500000",
    ),
    "texts": (lambda: ("/v1/embeddings", {"model": "bert", "input": [""] * 4_000_000}), VALUES),
    "a long word": (lambda: ("/v1/embeddings", {"model": "bert", "input": "a" * 2 * MB}), ""),
    "a long query": (
        lambda: ("/v1/rerank", {"model": "bert-reranker", "query": "the cat " * 4096, "documents": ["a"] * 2048}),
        "",
    ),
    "a shape": (lambda: infer("identity", tensor("FP32", [1] * 4_000_000, [0])), VALUES),
    "an empty tensor": (lambda: infer("identity", tensor("FP32", [2**40, 0], [])), "no elements"),
    "many numbers": (lambda: infer("identity", tensor("FP32", [200_000, 1], [[0]] * 200_000)), ""),
    "strings": (lambda: infer("bert", tensor("BYTES", [4_000_000], [""] * 4_000_000, "text")), VALUES),
    "binary strings": (lambda: binary("bert", "text", 4 * MB, bytes(16 * MB)), "2048 values"),
}


@pytest.mark.parametrize("name", BODIES)
def test_memory_follows_the_body(server, name):
    request, cause = BODIES[name]
    with within(server, 100):
        check(server.ask(*request()), cause)


def test_a_prompt_of_few_tokens_has_a_limit_in_bytes():
    dropping = chat_model.copy(tokenizer={"pre_tokenizer": {"type": "WhitespaceSplit"}})
    with pytest.raises(schwann.Error, match="at most 65536 are tokenized"):
        schwann.LLM(dropping).generate("a" + " " * 30 * MB)


def definitions(count, link):
    """`link` makes each from a reference to the next."""
    links = {str(index): link({"$ref": f"#/$defs/{index + 1}"}) for index in range(count)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(count): {"type": "integer"}}}


def nested(schema, depth):
    return nested({"type": "array", "items": schema}, depth - 1) if depth else schema


def record(count, schema):
    return {"type": "object", "properties": {f"p{index}": schema for index in range(count)}}


EITHER = {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}
SCHEMAS = {
    "a chain": (definitions(5000, lambda link: nested(link, 1)), "1000 definitions"),
    "the deepest chain": (definitions(999, lambda link: nested(link, 6)), ""),
    "a deeper chain": (definitions(999, lambda link: nested(link, 15)), "8000 levels"),
    "a merged chain": (definitions(900, lambda link: link | {"type": "integer"}), "128 levels"),
    "doubling": (definitions(40, lambda link: record(2, link | {"type": "object"})), "100000 parts"),
    "alternatives": (record(300, {"type": "null"}) | {"allOf": [EITHER] * 14}, "100000 parts"),
    "many properties": (record(5000, {"type": "null"}) | {"required": [f"p{index}" for index in range(5000)]}, ""),
    "a bounded object": (record(400, {"type": "null"}) | {"minProperties": 1}, "100000 parts"),
    "a large enum": ({"enum": [f"value {index}" for index in range(10_000)]}, ""),
    "many items": ({"type": "array", "minItems": 10**15}, ""),
    "a long string": ({"type": "string", "minLength": 10**9}, ""),
    "a long pattern": ({"type": "string", "pattern": "a?" * 100_000}, "4096 bytes"),
    "a cycle": ({"$ref": "#"}, "no token"),
}


@pytest.mark.parametrize("name", SCHEMAS)
def test_schemas_are_followed_or_refused(server, name):
    schema, cause = SCHEMAS[name]
    answer_format = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    with within(server, 200):
        check(server.ask(*chat(response_format=answer_format)), cause)


def test_python_gets_the_same_limits():
    with pytest.raises(schwann.Error, match="1000 definitions"):
        schwann.LLM(chat_model.FOLDER).generate("the", json_schema=SCHEMAS["a chain"][0])


def png(width, height, profile=None):
    """A black image of one bit for each pixel."""
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0)]
    if profile:
        chunks.append(b"iCCP" + b"a\0\0" + zlib.compress(profile, 1))
    chunks += [b"IDAT" + zlib.compress(bytes((1 + (width + 7) // 8) * height)), b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def gif_with_a_huge_frame():
    Image.new("P", (1, 1)).save(file := io.BytesIO(), "GIF")
    return file.getvalue().replace(b",\0\0\0\0\1\0\1\0", b",\0\0\0\0" + struct.pack("<HH", 15_000, 15_000))


IMAGES = {
    "over the limit": (lambda: png(5000, 5000), "--max-pixels"),
    "under the limit": (lambda: png(4400, 4400), ""),
    "a wide strip": (lambda: png(10_000_000, 1), "along a side"),
    "the tallest strip": (lambda: png(1, 65_535), ""),
    "a colour profile": (lambda: png(8, 8, bytes(200 * MB)), ""),
    "a frame": (gif_with_a_huge_frame, "limit"),
}


@pytest.mark.parametrize("name", IMAGES)
def test_images_of_all_requests_share_a_budget(server, name):
    make, cause = IMAGES[name]
    file = make()
    request = binary("resnet", "image", 1, struct.pack("<I", len(file)) + file)
    with within(server, 150), ThreadPoolExecutor(4) as clients:
        for outcome in clients.map(lambda _: server.ask(*request), range(4)):
            check(outcome, cause)
