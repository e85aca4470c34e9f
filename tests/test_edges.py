"""Models at the edges of what the compiler may assume, against ONNX Runtime."""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest

import commands
import models
import schwann


def model(text):
    onnx.save(onnx.parser.parse_model('<ir_version: 9, opset_import: ["" : 18]>' + text), "model.onnx")
    return Path("model.onnx")


def check(path, inputs, **options):
    models.assert_close(schwann.compile(path, **options).run(inputs), models.reference(path, inputs))


@pytest.mark.parametrize("replacement", [7, None])
def test_small_constants_do_not_follow_their_file(replacement):
    def export(value):
        node = onnx.helper.make_node("Add", ["x", "w"], ["y"])
        weights = {"w": np.arange(4, dtype=np.float32) * value}
        return models.save(Path("model.onnx"), [node], [models.tensor("x", [4])], [models.tensor("y", [4])], weights)

    compiled = schwann.compile(export(1))
    export(replacement) if replacement else Path("model.onnx").write_bytes(b"")
    compiled.save("model.schwann")
    assert list(schwann.load("model.schwann").run({"x": np.zeros(4, np.float32)})["y"]) == [0, 1, 2, 3]


def test_a_mask_hides_scores_that_are_not_finite():
    path = model("""g (float[3, 4] q, float[4, 5] k, float[5, 2] v, bool[5] keep) => (float[3, 2] y) {
        lowest = Constant <value_float = -3.0e38> ()
        dots = MatMul(q, k)
        scores = Where(keep, dots, lowest)
        weights = Softmax(scores)
        y = MatMul(weights, v)
    }""")
    keys = models.random(4, 5)
    keys[:, 3:] = [np.nan, np.inf]
    check(path, {"q": models.random(3, 4), "k": keys, "v": models.random(5, 2), "keep": np.arange(5) < 3})


@pytest.mark.parametrize("hidden", [0, 1])
def test_a_stored_mask_is_dropped_only_if_it_hides_nothing(hidden):
    keep = np.arange(400).reshape(20, 20) >= hidden
    nodes = [onnx.helper.make_node("Where", ["keep", "x", "fill"], ["y"])]
    ports = [models.tensor("x", [20, 20])], [models.tensor("y", [20, 20])]
    path = models.save(Path("model.onnx"), nodes, *ports, {"keep": keep, "fill": np.array(7, np.float32)})
    check(path, {"x": models.random(20, 20)})
    assert commands.report("inspect", path)["parameters"] == 400 * hidden


def test_a_long_sum_across_rows_does_not_drift():
    path = model("""g (float[n, 2] x) => (float[1, 2] y) {
        axes = Constant <value_ints = [0]> ()
        y = ReduceMean(x, axes)
    }""")
    mean = schwann.compile(path).run({"x": np.full((1 << 18, 2), 0.1, np.float32)})["y"]
    assert np.abs(mean / 0.1 - 1).max() < 3e-5


@pytest.mark.parametrize("dim", [None, {"n": 3}])
def test_a_branch_that_is_not_taken_cannot_fail(dim):
    path = model("""g (float[n, 4] x) => (float[m] y) {
        one = Constant <value_ints = [1]> ()
        rows = Shape <end = 1> (x)
        is_one = Equal(rows, one)
        y = If(is_one) <
            then_branch = a () => (float[4] sum) <float[17] own = {0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0}> {
                four = Constant <value_ints = [4]> ()
                outside = Constant <value_int = 99> ()
                row = Reshape(x, four)
                missing = Gather(own, outside)
                sum = Add(row, missing)
            },
            else_branch = b () => (float[k] flat) {
                all = Constant <value_ints = [-1]> ()
                flat = Reshape(x, all)
            }>
    }""")
    x = models.random(3, 4)
    assert np.array_equal(schwann.compile(path, dim=dim).run({"x": x})["y"], x.ravel())


def test_an_artifact_does_not_replace_an_onnx_file(perceptron):
    with pytest.raises(schwann.Error, match="name it `.schwann`"):
        schwann.compile(perceptron).save(perceptron)
    onnx.checker.check_model(perceptron)
