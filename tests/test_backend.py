"""`schwann.onnx_backend`, beyond what the node tests use of it."""

import numpy as np
import onnx
import pytest
from onnx import helper

import commands
import schwann
from models import assert_close
from schwann import onnx_backend


def test_the_package_needs_onnx_only_for_the_backend():
    commands.script("""
import sys, schwann
assert "onnx" not in sys.modules and "ml_dtypes" not in sys.modules
assert schwann.onnx_backend.supports_device("CPU")
""")


def test_inputs_and_outputs_go_by_position_or_by_name(perceptron, inputs, expected):
    prepared = onnx_backend.prepare(onnx.load(perceptron), threads=1)
    for given in [inputs, inputs["x"], [inputs["x"]]]:
        outputs = prepared.run(given)
        assert_close(dict(zip(expected, outputs, strict=True)), expected)
        assert outputs["hidden"] is outputs[1]


def test_a_node_runs_in_the_chosen_opset():
    node, x = helper.make_node("Softmax", ["x"], ["y"]), np.zeros((1, 2, 2), np.float32)
    np.testing.assert_allclose(onnx_backend.run_node(node, [x], outputs_info=[(x.dtype, x.shape)])[0], 0.5)
    np.testing.assert_allclose(onnx_backend.run_node(node, [x], opset_version=11)[0], 0.25)
    with pytest.raises(schwann.Error, match="outputs_info"):
        onnx_backend.run_node(node, [x], outputs_info=[(x.dtype, (4,))])


def test_what_cannot_run_is_refused(perceptron, inputs):
    model = onnx.load(perceptron)
    assert onnx_backend.is_compatible(model) and not onnx_backend.is_compatible(model, "CUDA")
    with pytest.raises(schwann.Error, match="2 inputs are given"):
        onnx_backend.run_model(model, [inputs["x"]] * 2)
    with pytest.raises(schwann.Error, match="not a whole ONNX model"):
        schwann.compile(model.SerializeToString()[:100])
    model.graph.node[0].op_type = "Foo"
    assert not onnx_backend.is_compatible(model)
