"""Dynamic batching, submitted runs, timeouts and the check for NaN."""

import asyncio
from concurrent.futures import Future, wait

import numpy as np
import pytest
from onnx import helper

import commands
import models
import schwann
from models import assert_close, random, tensor


def fixed(*nodes):
    """A model that was exported for exactly 4 rows."""
    nodes = [helper.make_node("MatMul", ["x", "w"], ["product"]), *nodes]
    return models.save("fixed.onnx", nodes, [tensor("x", [4, 8])], [tensor("y", [4, 5])], {"w": random(8, 5)})


def endless():
    """Counts up to its input."""
    nodes = [helper.make_node("Add", ["before", "round"], ["after"]), helper.make_node("Identity", ["go"], ["go_on"])]
    round_, before, after, rounds, y = (
        tensor(name, [], np.int64) for name in ["round", "before", "after", "rounds", "y"]
    )
    body = helper.make_graph(
        nodes, "body", [round_, tensor("go", [], bool), before], [tensor("go_on", [], bool), after]
    )
    loop = helper.make_node("Loop", ["rounds", "", "zero"], ["y"], body=body)
    return models.save("endless.onnx", [loop], [rounds], [y], {"zero": np.array(0)})


@pytest.mark.parametrize("rows", [1, 3, 4, 7, 8, 101])
def test_a_fixed_batch_takes_any_number_of_rows(rows):
    path, x = fixed(helper.make_node("Softmax", ["product"], ["y"])), random(rows, 8)
    expected = {"y": np.stack([models.reference(path, {"x": np.tile(row, (4, 1))})["y"][0] for row in x])}
    model = schwann.compile(path, dynamic_batch=True)
    assert (model.inputs[0].shape, model.outputs[0].shape) == (("batch", 8), ("batch", 5))
    assert_close(model.run({"x": x}), expected)
    assert_close(model.submit({"x": x}).result(), expected)
    np.save("x.npy", x)
    assert_close(commands.outputs_of(path, "--dynamic-batch", "--input", "x=x.npy"), expected)


def test_rows_are_filled_only_if_asked_and_harmless():
    with pytest.raises(schwann.Error, match=r"needs \[4, 8\]"):
        schwann.compile(fixed(helper.make_node("Relu", ["product"], ["y"]))).run({"x": random(7, 8)})
    mean = helper.make_node("ReduceMean", ["product"], ["mean"], axes=[0])
    path = fixed(mean, helper.make_node("Sub", ["product", "mean"], ["y"]))
    model = schwann.compile(path, dynamic_batch=True)
    assert_close(model.run({"x": random(4, 8)}), models.reference(path, {"x": random(4, 8)}))
    with pytest.raises(schwann.Error, match="has 7 rows, but the model needs 4, and its rows might affect each other"):
        model.run({"x": random(7, 8)})


def test_a_limit_is_not_split_around(perceptron):
    with pytest.raises(schwann.Error, match=r"allows 1\.\.4"):
        schwann.compile(perceptron, dim={"batch": (1, 4)}, dynamic_batch=True).run({"x": random(7, models.WIDTH)})


def test_only_the_malformed_submission_fails():
    lookup = helper.make_node("Gather", ["table", "x"], ["y"])
    table = random(10, 3)
    path = models.save("model.onnx", [lookup], [tensor("x", ["n"], np.int64)], [tensor("y", None)], {"table": table})
    model, x = schwann.compile(path), np.zeros(1, np.int64)
    futures = []
    for index in [*range(10), 77] * 20:
        # The array is changed while earlier runs still wait.
        x[0] = index
        futures.append((index, model.submit({"x": x})))
    wrong_type = model.submit({"x": random(1)})
    for index, future in futures:
        assert isinstance(future, Future)
        if index == 77:
            assert "index 77 is out of range" in str(future.exception())
        else:
            np.testing.assert_equal(future.result()["y"], table[[index]])
    assert isinstance(wrong_type.exception(), schwann.Error)


def test_a_lone_submission_runs_and_can_be_awaited(perceptron, inputs, expected):
    async def outputs():
        return await asyncio.wrap_future(schwann.compile(perceptron).submit(inputs))

    assert_close(asyncio.run(outputs()), expected)


def test_submitting_works_after_a_fork_and_just_before_the_exit(perceptron):
    commands.script(f"""
import os, signal, sys, numpy, schwann
model, inputs = schwann.compile("{perceptron}"), {{"x": numpy.ones((3, {models.WIDTH}), "f")}}
expected = model.submit(inputs).result()
child = os.fork()
signal.alarm(60)
numpy.testing.assert_equal(model.submit(inputs).result(), expected)
model.submit(inputs)
sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) if child else 0)
""")


def test_a_timeout_ends_an_endless_run_and_those_behind_it():
    model, forever = schwann.compile(endless(), timeout=0.2), {"rounds": np.array(2**62)}
    with pytest.raises(schwann.Timeout, match="given up after 200ms"):
        model.run(forever)
    assert all(isinstance(future.exception(), schwann.Timeout) for future in list(map(model.submit, [forever] * 100)))
    assert schwann.compile(endless(), timeout=1e6).run({"rounds": np.array(5)})["y"] == 10
    np.savez("inputs.npz", **forever)
    assert "given up" in commands.fails("run", "endless.onnx", "--input", "inputs.npz", "--timeout", 0.05)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64])
def test_the_check_for_nan_names_the_first_bad_step(dtype):
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["a"], "first"),
        helper.make_node("Softmax", ["a"], ["b"], "second"),
        helper.make_node("Sub", ["b", "limit"], ["c"]),
        helper.make_node("Sqrt", ["c"], ["d"], "culprit"),
        helper.make_node("Softmax", ["d"], ["y"], "victim"),
    ]
    ports = [tensor("x", ["n", 8], dtype), tensor("limit", [], dtype)]
    path = models.save("model.onnx", nodes, ports, [tensor("y", None, dtype)], {"w": random(8, 5).astype(dtype)})
    model, x = schwann.compile(path, check_nan=True), random(3, 8).astype(dtype)
    assert np.isfinite(model.run({"x": x, "limit": dtype(0)})["y"]).all()
    assert np.isnan(schwann.compile(path).run({"x": x, "limit": dtype(1)})["y"]).all()
    with pytest.raises(schwann.Error, match=r"output `y` holds NaN; the first step .*`culprit`$"):
        model.run({"x": x, "limit": dtype(1)})
    with pytest.raises(schwann.Error, match="so does input `limit`"):
        model.run({"x": x, "limit": dtype("nan")})


def test_nan_that_the_model_discards_is_no_error():
    nodes = [
        helper.make_node("Sqrt", ["x"], ["root"]),
        helper.make_node("Softmax", ["root"], ["scores"]),
        helper.make_node("IsNaN", ["scores"], ["is_bad"]),
        helper.make_node("Where", ["is_bad", "x", "scores"], ["y"]),
    ]
    path, x = models.save("model.onnx", nodes, [tensor("x", [2])], [tensor("y", [2])]), np.float32([-1, 1])
    np.testing.assert_equal(schwann.compile(path, check_nan=True).run({"x": x})["y"], x)


def test_rows_whose_outputs_would_not_stack_are_not_split():
    nodes = [
        helper.make_node("Compress", ["x", "keep"], ["y"], axis=1),
        helper.make_node("Squeeze", ["flags"], ["keep"]),
    ]
    nodes.append(helper.make_node("Cast", ["x"], ["flags"], to=9))
    model = schwann.compile(
        models.save("model.onnx", nodes, [tensor("x", [1, 4])], [tensor("y", None)]), dynamic_batch=True
    )
    x = np.float32([[1, 2, 3, 0], [1, 2, 0, 0], [1, 2, 3, 4]])
    np.testing.assert_equal([model.submit({"x": row[None]}).result()["y"].size for row in x], [3, 2, 4])
    with pytest.raises(schwann.Error, match="has 3 rows"):
        model.run({"x": x})


def test_cancelling_stops_a_run_and_a_slow_model_delays_no_other(perceptron, inputs, expected):
    model = schwann.compile(endless())
    stuck = [model.submit({"rounds": np.array(2**62)}) for _ in range(100)]
    assert_close(schwann.compile(perceptron).submit(inputs).result(commands.TIMEOUT), expected)
    assert all(future.cancel() for future in stuck) and not wait(stuck, 0).not_done
    assert model.submit({"rounds": np.array(5)}).result(commands.TIMEOUT)["y"] == 10
