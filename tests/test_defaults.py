"""An initializer that is also an input is a default, which the caller may override."""

from pathlib import Path

import numpy as np
import pytest
from onnx import helper

import commands
import models
import schwann
from models import assert_close, random, tensor

X = {"x": random(3, 20)}
OVERRIDES = {"w": random(20, 8, seed=3), "bias": random(8, seed=4)}


def linear(seed=1, **options):
    """`w` is large enough to be packed, and `bias` small enough to be folded."""
    nodes = [helper.make_node("MatMul", ["x", "w"], ["t"]), helper.make_node("Add", ["t", "bias"], ["y"])]
    inputs = [tensor("x", ["batch", 20]), tensor("w", [20, 8]), tensor("bias", [8])]
    weights = {"w": random(20, 8, seed=seed), "bias": random(8, seed=2)}
    return models.save(Path("model.onnx"), nodes, inputs, [tensor("y", ["batch", 8])], weights, **options)


@pytest.mark.parametrize("source", [str, Path.read_bytes])
def test_any_of_the_defaults_can_be_overridden(source):
    path = linear()
    model = schwann.compile(source(path))
    assert [info.name for info in model.inputs] == ["x"]
    for names in [[], ["w"], ["bias"], ["w", "bias"], ["w"], []]:
        inputs = X | {name: OVERRIDES[name] for name in names}
        assert_close(model.run(inputs), models.reference(path, inputs))


def test_the_command_line_overrides_them_too():
    path = linear(save_as_external_data=True, location="model.data", size_threshold=0)
    inputs = X | {"bias": OVERRIDES["bias"]}
    np.savez("inputs.npz", **inputs)
    assert_close(commands.outputs_of(path, "--input", "inputs.npz"), models.reference(path, inputs))
    commands.succeeds("profile", path, "--input", "inputs.npz", "--runs", 1)


def test_an_override_is_checked_like_any_input():
    model = schwann.compile(linear(), dim={"batch": (1, 3)})
    with pytest.raises(schwann.Error, match=r"`bias` has shape \[2\]"):
        model.run(X | {"bias": random(2)})
    with pytest.raises(schwann.Error, match="batch = 4"):
        model.run(OVERRIDES | {"x": random(4, 20)})


def test_a_source_that_has_changed_is_not_mixed_in():
    model, expected = schwann.compile(linear()), models.reference("model.onnx", X)
    linear(seed=5, save_as_external_data=True, location="model.data", size_threshold=0)
    with pytest.raises(schwann.Error, match="model.onnx.* has changed"):
        model.run(X | {"bias": OVERRIDES["bias"]})
    assert_close(model.run(X), expected)


def test_an_artifact_keeps_the_defaults_and_refuses_overrides():
    schwann.compile(linear()).save("model.schwann")
    model = schwann.load("model.schwann")
    assert_close(model.run(X), models.reference("model.onnx", X))
    with pytest.raises(schwann.Error, match="no input `w`"):
        model.run(X | OVERRIDES)
