"""Rules of ONNX that runtimes are known to get wrong, checked in compiled models."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

import models
import schwann
from models import tensor

f32, i64 = np.float32, np.int64
NONE = f32([])
POOL = {"strides": [2], "pads": [1, 1], "ceil_mode": 1}


def resize(x, size, **attributes):
    return "Resize", [f32(x)], [NONE, NONE, i64([size])], attributes


def linear(mode):
    return resize([0, 12], 4, mode="linear", coordinate_transformation_mode=mode)


def average(**attributes):
    return "AveragePool", [f32([[[3, 6, 9, 12]]])], [], POOL | {"kernel_shape": [3]} | attributes


# The operator, the inputs that are fed, those that are stored, the attributes, and the result.
EXAMPLES = {
    "division truncates": (
        "Div",
        [i64([-7, 2**31 - 1, 2**40]), i64([2, 11, 11])],
        [],
        {},
        [-3, 195225786, 99955602525],
    ),
    "division of int32": ("Div", [np.int32([-7, 2**31 - 1])], [np.int32([2, 11])], {}, [-3, 195225786]),
    "modulo": ("Mod", [i64([-7]), i64([3])], [], {}, [2]),
    "fmod": ("Mod", [f32([-7]), f32([3])], [], {"fmod": 1}, [-1]),
    "nearest": (*resize(range(20), 6), [1, 4, 8, 11, 14, 18]),
    "nearest, ties up": (*resize(range(20), 6, nearest_mode="round_prefer_ceil"), [1, 5, 8, 11, 15, 18]),
    "half_pixel": (*linear("half_pixel"), [0, 3, 9, 12]),
    "align_corners": (*linear("align_corners"), [0, 4, 8, 12]),
    "asymmetric": (*linear("asymmetric"), [0, 6, 12, 12]),
    "last window": ("MaxPool", [f32([[[1, 2, 3, 4, 5]]])], [], POOL | {"kernel_shape": [2]}, [[[1, 3, 5]]]),
    "padding not counted": (*average(), [[[4.5, 9, 12]]]),
    "overhang not counted": (*average(count_include_pad=1), [[[3, 9, 6]]]),
    "old softmax": ("Softmax", [np.zeros((1, 2, 2), f32)], [], {"version": 12}, np.full((1, 2, 2), 0.25)),
    "new softmax": ("Softmax", [np.zeros((1, 2, 2), f32)], [], {"version": 13}, np.full((1, 2, 2), 0.5)),
    "no rows": ("Gather", [np.ones((3, 4), f32), i64([])], [], {}, np.zeros((0, 4))),
    "largest of nothing": ("ReduceMax", [np.zeros((0, 4), f32)], [i64([0])], {}, [[-np.inf] * 4]),
    "sum of nothing": ("ReduceSum", [np.zeros((0, 4), f32)], [i64([0])], {}, [[0] * 4]),
    "allowzero": ("Reshape", [np.zeros((0, 4), f32)], [i64([4, 0])], {"allowzero": 1}, np.zeros((4, 0))),
    "backwards": ("Slice", [f32([1, 2, 3])], [i64([n]) for n in [-1, -(2**63), 0, -1]], {}, [3, 2, 1]),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name):
    op_type, fed, stored, attributes, expected = EXAMPLES[name]
    inputs = {f"x{index}": value for index, value in enumerate(fed + stored)}
    path, fed = models.single(op_type, inputs, list(inputs)[len(fed) :], **attributes)
    y = schwann.compile(path).run(fed)["y"]
    assert (y.dtype, y.shape) == (inputs["x0"].dtype, np.shape(expected))
    np.testing.assert_allclose(y, expected, rtol=1e-6 if y.dtype == f32 else 0)


def test_zero_in_a_shape_copies_a_size():
    path, fed = models.single("Reshape", {"x": np.zeros((0, 4), f32), "shape": i64([4, 0])}, ["shape"])
    with pytest.raises(schwann.Error, match="Reshape"):
        schwann.compile(path).run(fed)


def test_floor_division_as_pytorch_exports_it():
    steps = [
        "quotient = Div a b",
        "a_negative = Less a zero",
        "b_negative = Less b zero",
        "signs_differ = Xor a_negative b_negative",
        "remainder = Mod a b",
        "is_exact = Equal remainder zero",
        "is_inexact = Not is_exact",
        "rounded_up = And signs_differ is_inexact",
        "excess = Where rounded_up one zero",
        "y = Sub quotient excess",
    ]
    nodes = [helper.make_node(op_type, inputs, [output]) for output, _, op_type, *inputs in map(str.split, steps)]
    a, b, y = (tensor(name, ["n"], i64) for name in "aby")
    path = models.save(Path("model.onnx"), nodes, [a, b], [y], {"zero": np.array(0), "one": np.array(1)})
    assert schwann.compile(path).run({"a": i64([-7, 7, -8]), "b": i64([2, 2, 2])})["y"].tolist() == [-4, 3, -4]


def test_stored_shapes_may_be_stale():
    nodes = [helper.make_node("Concat", ["past", "new"], ["all"], axis=1), helper.make_node("Neg", ["all"], ["y"])]
    inputs = [tensor("past", ["Dim.0", "past"]), tensor("new", ["Dim.0", "past + 1"])]
    model = onnx.load(models.save(Path("model.onnx"), nodes, inputs, [tensor("y", [1, "past + 1"])]))
    model.graph.value_info.append(tensor("all", [1, 7, 7]))
    past, new = models.random(3, 4), models.random(3, 2)
    y = schwann.compile(model.SerializeToString()).run({"past": past, "new": new})["y"]
    assert np.array_equal(y, -np.hstack([past, new]))


def test_half_floats_are_rounded_by_casts_and_for_comparisons():
    half = onnx.TensorProto.FLOAT16
    nodes = [
        helper.make_node("Cast", ["x"], ["rounded"], to=half),
        helper.make_node("Sub", ["rounded", "one"], ["lost"]),
        helper.make_node("Add", ["rounded", "tiny"], ["sum"]),
        helper.make_node("Equal", ["sum", "one"], ["absorbed"]),
    ]
    outputs = [tensor("lost", [1], np.float16), tensor("absorbed", [1], bool)]
    constants = {"one": np.float16([1]), "tiny": np.float16([1e-4])}
    path = models.save(Path("model.onnx"), nodes, [tensor("x", [1])], outputs, constants)
    outputs = schwann.compile(path).run({"x": f32([1.0001])})
    assert (outputs["lost"].item(), outputs["absorbed"].item()) == (0, True)
