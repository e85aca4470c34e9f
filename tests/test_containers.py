"""Sequences and optionals as a model's inputs and outputs."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import commands
import models
import schwann
from models import random

ROWS = helper.make_tensor_type_proto(TensorProto.FLOAT, ["rows", 2])


def identity(container):
    x, y = (helper.make_value_info(name, container(ROWS)) for name in "xy")
    return models.save("model.onnx", [helper.make_node("Identity", ["x"], ["y"])], [x], [y])


@pytest.fixture
def sequence():
    return identity(helper.make_sequence_type_proto)


@pytest.fixture
def optional():
    return identity(helper.make_optional_type_proto)


@pytest.mark.parametrize("x", [[], [random(1, 2), random(300, 2)], (random(0, 2),)])
def test_a_sequence_is_a_list(sequence, x):
    commands.succeeds("compile", sequence)
    for model in [schwann.compile(sequence), schwann.load("model.schwann")]:
        y = model.run({"x": x})["y"]
        assert isinstance(y, list) and model.inputs[0].container == "sequence"
        for found, given in zip(y, x, strict=True):
            np.testing.assert_array_equal(found, given, strict=True)
            assert not np.shares_memory(found, given)


def test_an_optional_is_an_array_or_none(optional):
    model, x = schwann.compile(optional), random(3, 2)
    np.testing.assert_array_equal(model.run({"x": x})["y"], x, strict=True)
    assert model.run({"x": None}) == model.run({}) == {"y": None}
    assert model.outputs[0].container == "optional"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "`x` is missing.*sequence of float32"),
        ({"x": random(1, 2)}, "`x` is a tensor.*sequence of float32"),
        ({"x": None}, "`x` is absent"),
        ({"x": [random(1, 2), np.zeros((1, 2))]}, "`x` is float64"),
        ({"x": [random(2)]}, r"`x` has shape \[2\]"),
        ({"x": [random(1, 2), 3]}, r"`x\[1\]` must be a NumPy array"),
    ],
)
def test_wrong_sequences_are_named(sequence, given, message):
    with pytest.raises(schwann.Error, match=message):
        schwann.compile(sequence).run(given)


def test_the_command_line_says_that_it_cannot_run_them(sequence):
    assert "x: sequence of float32" in commands.succeeds("inspect", sequence)
    for command in ["run", "bench", "profile"]:
        assert "from Python" in commands.fails(command, sequence)
