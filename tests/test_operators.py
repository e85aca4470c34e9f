"""Quantized, selecting and random operators, with values that the specification or ONNX Runtime gives."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

import models
import schwann


def single(op_type, inputs, weights=(), *, domain="", **attributes):
    """A model of one node. `weights` name the inputs that are stored in it."""
    node = helper.make_node(op_type, list(inputs), ["y"], domain=domain, **attributes)
    fed = {name: value for name, value in inputs.items() if name not in weights}
    declared = [models.tensor(name, value.shape, value.dtype) for name, value in fed.items()]
    stored = [onnx.numpy_helper.from_array(inputs[name], name) for name in weights]
    graph = helper.make_graph([node], "g", declared, [onnx.ValueInfoProto(name="y")], stored)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), "model.onnx")
    return Path("model.onnx"), fed


def result(*arguments, **attributes):
    path, fed = single(*arguments, **attributes)
    return schwann.compile(path).run(fed)["y"]


def test_quantizing_rounds_to_even_and_saturates():
    y = result("QuantizeLinear", {"x": np.float32([0.5, 1.5, 2.5, 300]), "scale": np.float32(1)})
    assert (y.dtype, list(y)) == (np.uint8, [0, 2, 2, 255])


@pytest.mark.parametrize("depth", [64, 257, 5000])
def test_integer_products_are_exact(depth):
    a, b = np.full((1, depth), 255, np.uint8), np.full((depth, 1), 127, np.int8)
    assert result("MatMulInteger", {"a": a, "b": b}, ["b"]).item() == depth * 255 * 127


@pytest.mark.parametrize(("bits", "has_zeros"), [(4, False), (4, True), (8, True)])
def test_weights_of_a_few_bits(bits, has_zeros):
    depth, columns, blocks, rng = 80, 6, 3, np.random.default_rng(0)
    inputs = {
        "a": models.random(2, 5, depth),
        "b": rng.integers(0, 256, (columns, blocks, 32 * bits // 8), np.uint8),
        "scales": models.random(columns * blocks),
    }
    if has_zeros:
        inputs["zeros"] = rng.integers(0, 256, columns * -(-blocks * bits // 8), np.uint8)
    attributes = {"K": depth, "N": columns, "bits": bits, "block_size": 32}
    path, fed = single("MatMulNBits", inputs, list(inputs)[1:], domain="com.microsoft", **attributes)
    models.assert_close(schwann.compile(path).run(fed), models.reference(path, fed))


@pytest.mark.parametrize("lowest_score", [0.0, 99.0])
def test_suppression_of_many_boxes_or_of_none(lowest_score):
    settings = {"limit": np.int64([20]), "overlap": np.float32([0.3]), "lowest": np.float32([lowest_score])}
    inputs = {"boxes": models.random(2, 200, 4), "scores": models.random(2, 3, 200)} | settings
    path, fed = single("NonMaxSuppression", inputs, list(settings))
    assert np.array_equal(schwann.compile(path).run(fed)["y"], models.reference(path, fed)["y"])


@pytest.mark.parametrize(
    ("op_type", "attributes", "mean", "deviation"),
    [("RandomNormal", {"mean": 2.0, "scale": 3.0}, 2, 3), ("RandomUniform", {"low": -1.0, "high": 5.0}, 2, 3**0.5)],
)
def test_random_numbers_have_their_distribution_and_differ_between_runs(op_type, attributes, mean, deviation):
    model = schwann.compile(single(op_type, {}, shape=[100_000], **attributes)[0])
    first, second = model.run({})["y"], model.run({})["y"]
    assert abs(first.mean() - mean) < 0.06 and abs(first.std() - deviation) < 0.06
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.02


def test_classes_are_drawn_by_their_probabilities():
    draws = result("Multinomial", {"x": np.log(np.float32([[0.1, 0.7, 0.2]]))}, sample_size=20_000)
    assert np.abs(np.bincount(draws[0]) / 20_000 - [0.1, 0.7, 0.2]).max() < 0.02
