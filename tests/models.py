"""Small ONNX models, and ONNX Runtime as the judge of their answers."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

ERROR_LIMIT = 1e-4
WIDTH = 48


def tensor(name, shape, dtype=np.float32):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def random(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def save(path, nodes, inputs, outputs, weights=None, **options):
    initializers = [numpy_helper.from_array(values, name) for name, values in (weights or {}).items()]
    graph = helper.make_graph(nodes, "test", inputs, outputs, initializers)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("test", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path, **options)
    return path


def perceptron(path, *, width=WIDTH, seed=1, **options):
    """Takes `x` [batch, width]. Its outputs are not in alphabetical order."""
    nodes = [
        helper.make_node("MatMul", ["x", "w1"], ["product"]),
        helper.make_node("Add", ["product", "bias"], ["sum"]),
        helper.make_node("Relu", ["sum"], ["hidden"]),
        helper.make_node("MatMul", ["hidden", "w2"], ["logits"]),
        helper.make_node("Softmax", ["logits"], ["scores"]),
    ]
    weights = {
        "w1": random(width, width, seed=seed) / width**0.5,
        "bias": random(width, seed=seed + 1),
        "w2": random(width, 21, seed=seed + 2) / width**0.5,
    }
    outputs = [tensor("scores", ["batch", 21]), tensor("hidden", ["batch", width])]
    return save(path, nodes, [tensor("x", ["batch", width])], outputs, weights, **options)


def identity(path, rank, dtype=np.float32, output="y"):
    shape = [f"axis{axis}" for axis in range(rank)]
    node = helper.make_node("Identity", ["x"], [output])
    return save(path, [node], [tensor("x", shape, dtype)], [tensor(output, shape, dtype)])


def single(op_type, inputs, weights=(), /, *, domain="", version=21, outputs=("y",), **attributes):
    """A model of one node, and the inputs to feed it. `weights` name the inputs that are stored in it.

    An input that is None is left out. `version` is the opset of the standard domain.
    """
    names = ["" if value is None else name for name, value in inputs.items()]
    node = helper.make_node(op_type, names, outputs, domain=domain, **attributes)
    inputs = {name: value for name, value in inputs.items() if value is not None}
    fed = {name: value for name, value in inputs.items() if name not in weights}
    declared = [tensor(name, value.shape, value.dtype) for name, value in fed.items()]
    stored = [numpy_helper.from_array(inputs[name], name) for name in weights if name in inputs]
    graph = helper.make_graph([node], "g", declared, [onnx.ValueInfoProto(name=name) for name in outputs], stored)
    opsets = [helper.make_opsetid(*pair) for pair in [("", version), ("com.microsoft", 1), ("ai.onnx.ml", 4)]]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), "model.onnx")
    return Path("model.onnx"), fed


def reference(path, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, inputs), strict=True))


def assert_close(outputs, expected):
    """The same names, order, types and shapes, and a relative L2 distance under the limit."""
    assert list(outputs) == list(expected)
    for name, right in expected.items():
        assert (outputs[name].dtype, outputs[name].shape) == (right.dtype, right.shape), name
        assert np.linalg.norm(outputs[name] - right) / (np.linalg.norm(right) or 1) < ERROR_LIMIT, name
