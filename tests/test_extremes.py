"""Subnormal, huge and non-finite numbers in ONNX's operators, against ONNX Runtime."""

import itertools

import numpy as np
import pytest

import models
import schwann
from models import random

TINY = np.float32([0, 1e-45, -3e-42, 1e-39, 1.1e-38, 1.3e-38, -2e-38])


@pytest.mark.parametrize(
    "op_type",
    ["Abs", "Ceil", "CumSum", "Floor", "Log", "Neg", "Reciprocal", "ReduceMax", "ReduceSum", "Relu", "Sign", "Sqrt"],
)
def test_subnormal_operands(op_type):
    inputs = {"x": TINY} | ({"axis": np.array(0)} if op_type == "CumSum" else {})
    path, fed = models.single(op_type, inputs, ["axis"])
    np.testing.assert_allclose(schwann.compile(path).run(fed)["y"], models.reference(path, fed)["y"], rtol=1e-6)


@pytest.mark.parametrize("op_type", ["Add", "Div", "Equal", "Greater", "Max", "Mul", "Sub"])
def test_pairs_of_subnormals(op_type):
    path, fed = models.single(op_type, {"a": TINY[:, None], "b": np.append(TINY, np.float32([0.5, 1e30]))})
    np.testing.assert_array_equal(schwann.compile(path).run(fed)["y"], models.reference(path, fed)["y"])


def convolution(op_type, filters, **attributes):
    return op_type, {"w": random(*filters, seed=1) / 8}, attributes


def resize(mode):
    return "Resize", {"roi": None, "scales": np.float32([1, 1, 2, 2])}, {"mode": mode}


CHANNELS = 48
WINDOWED = {
    "Winograd": convolution("Conv", [CHANNELS, CHANNELS, 3, 3], pads=[1] * 4),
    "strided": convolution("Conv", [20, CHANNELS, 3, 3], strides=[2, 2], dilations=[1, 2]),
    "narrow groups": convolution("Conv", [CHANNELS, 4, 3, 3], group=12, pads=[1] * 4),
    "depthwise": convolution("Conv", [CHANNELS, 1, 3, 3], group=CHANNELS),
    "depthwise, twice": convolution("Conv", [2 * CHANNELS, 1, 3, 3], group=CHANNELS, strides=[2, 1]),
    "transposed": convolution("ConvTranspose", [CHANNELS, 20, 3, 3], strides=[2, 2], pads=[1] * 4),
    "transposed, Winograd": convolution("ConvTranspose", [CHANNELS, 20, 6, 6], strides=[2, 2]),
    "transposed, with gaps": convolution(
        "ConvTranspose", [CHANNELS, 2, 2, 3], strides=[3, 2], dilations=[1, 2], group=4
    ),
    "average": ("AveragePool", {}, {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}),
    "norm": ("LpPool", {}, {"kernel_shape": [2, 3]}),
    "bilinear": resize("linear"),
    "bicubic": resize("cubic"),
}


@pytest.mark.parametrize("name", WINDOWED)
def test_a_wild_pixel_spoils_only_the_windows_that_hold_it(name):
    op_type, stored, attributes = WINDOWED[name]
    x = random(1, CHANNELS, 20, 20)
    path, fed = models.single(op_type, {"x": x} | stored, list(stored), **attributes)
    model, clean = schwann.compile(path), models.reference(path, fed)["y"]
    x[0, 5, 10, 10] = np.nan
    is_outside = np.isfinite(models.reference(path, fed)["y"])
    for value in [1e7, -3e38, np.inf, np.nan]:
        x[0, 5, 10, 10] = value
        found = model.run(fed)["y"]
        np.testing.assert_allclose(found[is_outside], clean[is_outside], atol=1e-4, equal_nan=False)
    assert np.isnan(found[~is_outside]).all() and not is_outside.all()


@pytest.mark.parametrize("stride", [1, 2, 3, 4, 6])
def test_every_phase_of_a_transposed_convolution(stride):
    for size, dilation in itertools.product([1, 2, 3, 5, 8], [1, 2, 3]):
        inputs = {"x": random(2, 4, 5, 3), "w": random(4, 3, size, 3, seed=1), "b": random(6, seed=2)}
        attributes = {"strides": [stride, 2], "dilations": [dilation, 1], "pads": [1, 0, 0, 1], "group": 2}
        path, fed = models.single("ConvTranspose", inputs, ["w", "b"], **attributes)
        models.assert_close(schwann.compile(path, cache=False).run(fed), models.reference(path, fed))
