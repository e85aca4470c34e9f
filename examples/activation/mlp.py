"""Runs a two-layer perceptron whose activation is a custom operator. It writes `mlp.onnx` and `snake.so` here."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import schwann

ALPHA = 0.5
random = np.random.default_rng(0)
first, second = (random.standard_normal(shape, np.float32) / 16 for shape in [(64, 256), (256, 10)])

nodes = [
    helper.make_node("MatMul", ["x", "first"], ["hidden"]),
    helper.make_node("Snake", ["hidden"], ["active"], "activation", domain="com.example", alpha=ALPHA),
    helper.make_node("MatMul", ["active", "second"], ["y"]),
]
graph = helper.make_graph(
    nodes,
    "mlp",
    [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 64])],
    [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["batch", 10])],
    [numpy_helper.from_array(first, "first"), numpy_helper.from_array(second, "second")],
)
opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.example", 1)]
onnx.save(helper.make_model(graph, opset_imports=opsets), "mlp.onnx")

library = schwann.build_operators(Path(__file__).with_name("snake.cpp"), output="snake.so")
model = schwann.compile("mlp.onnx", operators=library)

x = random.standard_normal((100, 64), np.float32)
hidden = x @ first
expected = (hidden + np.sin(ALPHA * hidden) ** 2 / ALPHA) @ second
print(model)
print(f"largest difference from NumPy: {np.abs(model.run({'x': x})['y'] - expected).max():.1e}")
