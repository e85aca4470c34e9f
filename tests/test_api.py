"""Compiling, running, saving and loading from Python, and what each says when it is misused."""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest
from onnx import helper

import commands
import models
import schwann
from models import WIDTH, assert_close, random


@pytest.mark.parametrize("batch", [0, 1, 7, 130])
def test_answers_like_onnxruntime(perceptron, batch):
    inputs = {"x": random(batch, WIDTH)}
    assert_close(schwann.compile(perceptron).run(inputs), models.reference(perceptron, inputs))


def test_the_example_answers_like_onnxruntime():
    example = Path(__file__).parent.parent / "examples/digits"
    model, inputs = example / "model.onnx", dict(np.load(example / "inputs.npz"))
    assert_close(schwann.compile(model).run(inputs), models.reference(model, inputs))


@pytest.mark.parametrize("path", [str, Path])
def test_an_artifact_stands_alone(perceptron, inputs, expected, path):
    schwann.compile(path(perceptron)).save(path("model.schwann"))
    perceptron.unlink()
    assert_close(schwann.load(path("model.schwann"), threads=2).run(inputs), expected)
    assert_close(schwann.compile(path("model.schwann")).run(MappingProxyType(inputs)), expected)


def test_describes_itself(perceptron):
    model = schwann.compile(perceptron)
    assert model.inputs == [schwann.TensorInfo(name="x", dtype="float32", shape=("batch", WIDTH))]
    assert [(own.name, own.shape) for own in model.outputs] == [("scores", ("batch", 21)), ("hidden", ("batch", WIDTH))]
    assert "x: float32[batch, 48]" in repr(model)
    assert schwann.__version__ == version("schwann")


def test_the_stubs_match_the_module():
    subprocess.run([sys.executable, "-m", "mypy.stubtest", "schwann._native"], check=True)


@pytest.mark.parametrize("sizes", [(2, 4), [2, 4], 4, np.int64(4)])
def test_a_size_outside_its_limits_is_refused(perceptron, sizes):
    schwann.compile(perceptron, dim={"batch": sizes}).save("model.schwann")
    model = schwann.load("model.schwann")
    assert len(model.run({"x": random(4, WIDTH)})["scores"]) == 4
    for batch in [1, 5]:
        with pytest.raises(schwann.Error, match=f"`x` has batch = {batch}.*--dim"):
            model.run({"x": random(batch, WIDTH)})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "`x` is missing"),
        ({"z": random(1, WIDTH)}, "no input `z`.*`x`"),
        ({"x": np.zeros((1, WIDTH))}, "`x` is float64.*float32"),
        ({"x": np.zeros((1, WIDTH), np.int32)}, "`x` is int32.*float32"),
        ({"x": np.zeros((1, WIDTH), np.complex64)}, "`x` is complex64"),
        ({"x": np.zeros((1, WIDTH), object)}, "`x` is object"),
        ({"x": np.array(["text"])}, "`x` is <U4"),
        ({"x": random(1, 3)}, r"`x` has shape \[1, 3\].*\[batch, 48\]"),
        ({"x": random(WIDTH)}, r"`x` has shape \[48\]"),
        ({"x": [[0.0] * WIDTH]}, r"`x\[0\]` must be a NumPy array, not a list"),
        ({"x": [random(1, WIDTH)]}, r"`x` is a sequence.*float32\[batch, 48\]"),
        ({"x": 1.5}, "`x` must be a NumPy array, not 1.5"),
        ({"x": None}, "`x` is absent"),
        ({0: random(1, WIDTH)}, "name of an input must be a str"),
        ([random(1, WIDTH)], "must be a mapping"),
    ],
)
def test_wrong_inputs_are_named(perceptron, inputs, expected, given, message):
    model = schwann.compile(perceptron)
    with pytest.raises(schwann.Error, match=message):
        model.run(given)
    assert_close(model.run(inputs), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *[({"threads": threads}, "threads") for threads in [0, -1, 1.5, "2", True, 2**70]],
        *[({"target": target}, "target") for target in ["sse", 2]],
        *[({"dim": {"batch": sizes}}, "batch") for sizes in [-1, "12", (1, 2, 3), (4, 1), range(1, 3), {1, 2}]],
        ({"dim": {"rows": 1}}, "`rows`.*`batch`"),
        ({"dim": {0: 1}}, "key of `dim`"),
        ({"dim": "batch=1"}, "mapping"),
    ],
)
def test_wrong_options_are_named(perceptron, options, message):
    with pytest.raises(schwann.Error, match=message):
        schwann.compile(perceptron, **options)


@pytest.mark.parametrize("path", [None, 3, "absent/model.schwann", ".", "a\0b"])
def test_wrong_paths_are_errors(perceptron, path):
    for function in [schwann.compile, schwann.load, schwann.compile(perceptron).save]:
        with pytest.raises(schwann.Error):
            function(path)


def test_one_error_lists_all_unsupported_operators():
    nodes = [helper.make_node("Foo", ["x"], ["t"], name="first"), helper.make_node("Bar", ["t"], ["y"], name="second")]
    path = models.save("model.onnx", nodes, [models.tensor("x", [1])], [models.tensor("y", [1])])
    with pytest.raises(schwann.Error) as raised:
        schwann.compile(path)
    for message in [str(raised.value), commands.fails("compile", path)]:
        assert all(part in message for part in ["Foo", "Bar", "first", "second", "opset 17"])
        assert "\\u" not in message
