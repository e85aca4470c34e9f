"""Arrays get in and out unchanged, whatever their layout, from Python and through files."""

import gc
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

import commands
import models
import schwann
from models import WIDTH, random

DTYPES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]
NARROW_DTYPES = ["bfloat16", "float4_e2m1fn", "int4", "uint4", "int2", "uint2"]
NARROW_DTYPES += [f"float8_{name}" for name in ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"]]
BLOCK = random(4, 5, 30)
LAYOUTS = {
    "transposed": BLOCK.transpose(1, 2, 0),
    "fortran": np.asfortranarray(BLOCK),
    "strided": BLOCK[::2, ::-1, 1::3],
    "broadcast": np.broadcast_to(BLOCK[0], (3, 5, 30)),
    "read-only": np.frombuffer(BLOCK.tobytes(), np.float32),
    "unaligned": np.frombuffer(b"\0" + BLOCK.tobytes(), np.float32, offset=1),
    "big-endian": BLOCK.astype(">f4"),
    "big-endian fortran": BLOCK.astype(">f4", order="F"),
    "empty": BLOCK[:0],
    "0-d": np.array(2.5, np.float32),
    "scalar": np.float32(2.5),
}


@pytest.mark.parametrize("x", LAYOUTS.values(), ids=LAYOUTS)
def test_every_layout_is_read(x):
    shape = [f"axis{axis}" for axis in range(x.ndim)]
    nodes = [helper.make_node("Neg", ["x"], ["y"])]
    path = models.save("model.onnx", nodes, [models.tensor("x", shape)], [models.tensor("y", shape)])
    np.save("x.npy", x)
    np.savez_compressed("x.npz", x=x)
    for outputs in [
        schwann.compile(path).run({"x": x}),
        commands.outputs_of(path, "--input", "x=x.npy"),
        commands.outputs_of(path, "--input", "x.npz"),
    ]:
        np.testing.assert_array_equal(outputs["y"], -x, strict=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_passes_through(dtype):
    x = np.array([0, 1, -3, 100]).astype(dtype)
    path = models.identity("model.onnx", 1, dtype)
    np.save("x.npy", x)
    for outputs in [schwann.compile(path).run({"x": x}), commands.outputs_of(path, "--input", "x=x.npy")]:
        np.testing.assert_array_equal(outputs["y"], x, strict=True)
    heading, values = commands.succeeds("run", path, "--input", "x=x.npy").splitlines()
    assert heading == f"y: {x.dtype}[4]"
    number = {"b": "true".__eq__, "f": float}.get(x.dtype.kind, int)
    assert [number(word) for word in values.strip("[]").split()] == x.tolist()


@pytest.mark.parametrize("dtype", NARROW_DTYPES)
def test_every_narrow_dtype_passes_through(dtype):
    x = np.array([0, 1, -2, 4]).astype(getattr(ml_dtypes, dtype))
    model = schwann.compile(models.identity("model.onnx", 1, x.dtype))
    for view in [x, x[::2]]:
        y = model.run({"x": view})["y"]
        assert (y.dtype, y.tobytes()) == (x.dtype, view.tobytes())


@pytest.mark.parametrize("dtype", NARROW_DTYPES)
def test_every_narrow_dtype_is_printed_as_numbers(dtype):
    w = np.array([1, -2, 4]).astype(getattr(ml_dtypes, dtype))
    nodes = [helper.make_node("Identity", ["w"], ["y"])]
    path = models.save("model.onnx", nodes, [], [models.tensor("y", [3], w.dtype)], {"w": w})
    heading, values = commands.succeeds("run", path).splitlines()
    assert heading == f"y: {dtype}[3]"
    np.testing.assert_array_equal([float(word) for word in values.strip("[]").split()], w.astype(float))


def test_bfloat16_is_an_error_where_numpy_cannot_hold_it(inputs):
    nodes = [helper.make_node("Cast", ["x"], ["y"], to=TensorProto.BFLOAT16)]
    models.save("model.onnx", nodes, [models.tensor("x", [5, WIDTH])], [models.tensor("y", None, ml_dtypes.bfloat16)])
    assert "bfloat16" in commands.fails("run", "model.onnx", "--input", "inputs.npz", "-o", "outputs.npz")
    commands.script("""
import sys, numpy, pytest, schwann
sys.modules["ml_dtypes"] = None
with pytest.raises(schwann.Error, match="`y` is bfloat16.*pip install -U ml_dtypes"):
    schwann.compile("model.onnx").run(numpy.load("inputs.npz"))
""")


@pytest.mark.parametrize("size", [3, 3000])
def test_the_caller_owns_every_output(size):
    """Even one that is an input, a weight or another output."""
    sources = {"input": "x", "weight": "w", "twin": "negated"}
    nodes = [helper.make_node("Neg", ["x"], ["negated"])]
    nodes += [helper.make_node("Identity", [source], [name]) for name, source in sources.items()]
    x, w = random(size), random(size, seed=1)
    expected = {"negated": -x, "input": x.copy(), "weight": w, "twin": -x}
    outputs = [models.tensor(name, [size]) for name in expected]
    model = schwann.compile(models.save("model.onnx", nodes, [models.tensor("x", [size])], outputs, {"w": w}))
    earlier, later = model.run({"x": x}), model.run({"x": x})
    del model
    gc.collect()
    for name, array in [*earlier.items(), *later.items()]:
        assert array.flags.writeable and array.flags.aligned and array.flags.c_contiguous
        np.testing.assert_array_equal(array, expected[name])
        array[:] = 0
    np.testing.assert_array_equal(x, expected["input"])


def test_a_contiguous_input_is_neither_copied_nor_kept(perceptron):
    model, x = schwann.compile(perceptron), random(10_000, WIDTH)
    references = sys.getrefcount(x)
    tracemalloc.start()
    model.run({"x": x})
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < x.nbytes / 10
    assert sys.getrefcount(x) == references


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_every_npy_version_is_read(perceptron, inputs, expected, version):
    with open("x.npy", "wb") as file:
        np.lib.format.write_array(file, inputs["x"], version)
    models.assert_close(commands.outputs_of(perceptron, "--input", "x=x.npy"), expected)


def test_pickles_in_files_are_refused(perceptron):
    np.savez("x.npz", x=np.array([{}], object))
    assert "pickled" in commands.fails("run", perceptron, "--input", "x.npz")


def test_a_flipped_bit_in_an_archive_is_noticed(perceptron, inputs, tmp_path):
    archive = bytearray((tmp_path / "inputs.npz").read_bytes())
    archive[len(archive) // 2] ^= 1
    (tmp_path / "inputs.npz").write_bytes(archive)
    assert "checksum" in commands.fails("run", perceptron, "--input", "inputs.npz")
