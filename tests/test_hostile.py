"""Models that ask for the impossible get an error or a result: never a signal, a panic or a hang."""

import os
import subprocess
import sys
from pathlib import Path

import onnx
import onnx.parser
import pytest
from onnx import helper

import commands
import models

RUNNER = """
import resource, numpy as np, schwann
resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
try:
    model = schwann.compile("model.onnx", threads=2)
    outputs = model.run({port.name: np.full(port.shape, FILL, port.dtype) for port in model.inputs})
    print("result", *(value.ravel()[:1] for value in outputs.values()))
except schwann.Error as error:
    print("error", error)
"""
TERABYTE = "Constant <value_ints = [1000000, 1000000]> ()"
CASES = {
    "a terabyte output": (f"() => (float[a, b] y) {{ s = {TERABYTE} y = ConstantOfShape(s) }}", 0, "allocate"),
    "a terabyte from data": ("(int64[2] s) => (float[a, b] y) { y = ConstantOfShape(s) }", 10**6, "allocate"),
    "a terabyte of constants": (
        f"""(float[1] x) => (float[a] y) {{ s = {TERABYTE} c = ConstantOfShape(s) r = Constant <value_ints = [-1]> ()
        i = Constant <value_ints = [5]> () f = Reshape(c, r) g = Gather(f, i) y = Add(x, g) }}""",
        0,
        "result",
    ),
    "a terabyte of doubles": (
        "(int64[2] s) => (double[a, b] y) { c = ConstantOfShape <value = double[1] {1}> (s) y = Erf(c) }",
        10**6,
        "allocate",
    ),
    "a huge range": ("(int64 n) => (int64[a] y) { z = Sub(n, n) o = Div(n, n) y = Range(z, n, o) }", 10**12, "size"),
    "a negative size": ("(int64[2] s) => (float[a, b] y) { y = ConstantOfShape(s) }", -3, "-3 cannot be a size"),
    "an index out of range": ("(int64[3] x) => (int64[3] y) { y = Gather(x, x) }", 3, "index 3 is out of range"),
    "a write out of range": ("(int64[3] x) => (int64[3] y) { y = ScatterElements(x, x, x) }", -4, "out of range"),
    "more largest than there are": ("(int64[1] k) => (int64[a] y) { y, i = TopK(k, k) }", 2, "do not fit"),
    "a division by zero": ("(int32[3] x) => (int32[3] y) { y = Div(x, x) }", 0, "divided by zero"),
    "a remainder by zero": ("(int16[3] x) => (int16[3] y) { y = Mod(x, x) }", 0, "divided by zero"),
    "the lowest integer over -1": (
        "(int64[1] x) => (int64[1] y) { m = Constant <value_int = -1> () y = Div(x, m) }",
        -(2**63),
        "result [-9223372036854775808]",
    ),
    "the lowest 32-bit integer over -1": (
        "(int32[9] x) => (int32[9] y) { z = Sub(x, x) o = Div(x, x) m = Sub(z, o) y = Div(x, m) }",
        -(2**31),
        "result [-2147483648]",
    ),
    "the lowest integer modulo -1": (
        "(int64[1] x) => (int64[1] y) { m = Constant <value_int = -1> () y = Mod(x, m) }",
        -(2**63),
        "result [0]",
    ),
    "a constant division by zero": (
        "(int64[1] x) => (int64[1] y) { z = Constant <value_int = 0> () q = Div(z, z) y = Add(x, q) }",
        1,
        "divided by zero",
    ),
    "an empty size over itself": (
        "(int64[1] x) => (int64[1] y) { n = NonZero(x) s = Shape <start = 1> (n) y = Div(s, s) }",
        0,
        "result [1]",
    ),
    "a shape beyond every memory": (
        "() => (float[a, b] y) { s = Constant <value_ints = [4000000000, 4000000000]> () y = ConstantOfShape(s) }",
        0,
        "too large",
    ),
    "updates that do not fit": (
        """(float[2, 3] x, int64[2, 1] i, float[2, 2] u) => (float[2, 3] y) {
        y = ScatterND <reduction = "mean"> (x, i, u) }""",
        0,
        "cannot reshape",
    ),
    "a cycle": ("(float[1] x) => (float[1] y) { a = Add(x, y) y = Neg(a) }", 0, "cycle"),
}
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 90387606\n"
# The file to damage, what to put in its place, and what the error must say.
DAMAGE = {
    "a Git LFS pointer": ("model.onnx", lambda path, _: path.write_bytes(LFS_POINTER), "git lfs pull"),
    "a web page": ("model.onnx", lambda path, _: path.write_text("<!DOCTYPE html><html></html>"), "web page"),
    "corrupt bytes": ("model.onnx", lambda path, old: path.write_bytes(old[::-1]), "damaged"),
    "a model cut short": ("model.onnx", lambda path, old: path.write_bytes(old[:-30]), "cut short"),
    "a pipe": ("model.onnx", lambda path, _: os.mkfifo(path), "not a regular file"),
    "missing external data": ("weights.bin", lambda *_: None, "beside the model"),
    "short external data": ("weights.bin", lambda path, old: path.write_bytes(old[:-1]), "has only"),
    "a Git LFS pointer for data": ("weights.bin", lambda path, _: path.write_bytes(LFS_POINTER), "git lfs pull"),
}


def outcome(fill=0):
    command = [sys.executable, "-c", RUNNER.replace("FILL", str(fill))]
    result = subprocess.run(command, capture_output=True, text=True, timeout=commands.TIMEOUT, check=False)
    assert result.returncode == 0 and "panicked" not in result.stderr, result.stderr
    return result.stdout


def save(graph):
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]), "model.onnx")


@pytest.mark.parametrize("case", CASES)
def test_impossible_requests(case):
    text, fill, expected = CASES[case]
    save(onnx.parser.parse_graph("g " + text))
    assert expected in outcome(fill)


@pytest.mark.parametrize("case", DAMAGE)
def test_damaged_files(case):
    name, replace, expected = DAMAGE[case]
    models.perceptron("model.onnx", save_as_external_data=True, location="weights.bin")
    path = Path(name)
    old = path.read_bytes()
    path.unlink()
    replace(path, old)
    assert expected in outcome()


def test_a_size_that_is_squared_again_and_again():
    lines = "".join(f"b{i} = Add(a{i}, m) a{i + 1} = Mul(b{i}, b{i}) " for i in range(40))
    text = f"g (float[n] x, float[k] z) => (int64[1] a40) {{ a0 = Shape(x) m = Shape(z) {lines} }}"
    save(onnx.parser.parse_graph(text))
    assert commands.execute("inspect", "model.onnx").returncode == 0


def test_a_size_that_is_clamped_again_and_again():
    lines = "".join(f"d{i} = Sub(a{i}, m) e{i} = Abs(d{i}) a{i + 1} = Mod(e{i}, m) " for i in range(2000))
    text = f"g (float[n] x, float[k] z) => (int64[1] a2000) {{ a0 = Shape(x) m = Shape(z) {lines} }}"
    save(onnx.parser.parse_graph(text))
    assert commands.execute("inspect", "model.onnx").returncode == 0


def test_a_count_of_elements_with_billions_of_terms():
    axes, ones = ", ".join(f"n{axis}" for axis in range(32)), ", ".join(["1"] * 64)
    lines = f"p = Constant <value_ints = [{ones}]> () z = Pad(x, p) y = Flatten(z)"
    save(onnx.parser.parse_graph(f"g (float[{axes}] x) => (float[a, b] y) {{ {lines} }}"))
    assert "too long" in outcome()


def test_very_many_sizes_that_depend_on_data():
    lines = "".join(f"b{i} = NonZero(a{i}) a{i + 1} = ReduceMax <keepdims = 0> (b{i}, first) " for i in range(20_000))
    head = "g (int64[1] a0) => (int64[n] a20000) <int64[1] first = {0}>"
    save(onnx.parser.parse_graph(f"{head} {{ {lines} }}"))
    assert "result []" in outcome()


def field(number, payload):
    """A field of a protobuf message, for what the Python package refuses to build."""
    length, size = b"", len(payload)
    while size >= 128:
        length, size = length + bytes([size & 127 | 128]), size >> 7
    return bytes([number << 3 | 2]) + length + bytes([size]) + payload


def save_encoded(graph):
    Path("model.onnx").write_bytes(field(7, graph) + field(8, b"\x10\x12"))


def test_very_deep_nesting():
    # A graph in an attribute of a node of a graph, and so on.
    graph = b""
    for _ in range(5000):
        graph = field(1, field(4, b"If") + field(5, field(1, b"then_branch") + field(6, graph)))
    save_encoded(graph)
    assert "nested more than 30 deep" in outcome()


@pytest.mark.parametrize(("nodes", "expected"), [(999_000, "error"), (20_000_000, "beyond the limits")])
def test_a_small_file_of_very_many_nodes(nodes, expected):
    save_encoded(field(1, field(5, b"")) * nodes)
    assert expected in outcome()
