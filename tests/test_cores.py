"""Claims on cores between processes; core groups, replicas and pipelines within one."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

import chat_model
import commands
import models
import schwann
from models import random, tensor

OWN = commands.CORES[:2]
pytestmark = pytest.mark.skipif(len(OWN) < 2, reason="placement needs affinity masks and two cores")
WIDE = 256
DIVISIONS = [{"replicas": 2}, {"stages": 2}]


@pytest.fixture(autouse=True)
def two_cores(monkeypatch, tmp_path):
    monkeypatch.setenv("SCHWANN_RUNTIME_DIR", str(tmp_path / "claims"))
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, OWN)
    yield
    assert os.sched_getaffinity(0) == set(OWN), "a run must leave its caller's affinity as it was"
    os.sched_setaffinity(0, allowed)


@contextmanager
def holder(model, afterwards="", **variables):
    """A process that has claimed cores, or has failed to and ended."""
    source = f"import os, sys, schwann\nschwann.compile('{model}')\n{afterwards}\nprint(flush=True)\nsys.stdin.read()"
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", source], env=os.environ | variables, **pipes) as process:
        yield process


def placement(model, *arguments):
    report = commands.report("inspect", model, *arguments)
    return report["threads"], report["cores"]


def test_a_clash_names_the_holder_and_killing_it_frees_the_cores(perceptron, monkeypatch):
    # Its child lives on, and must not keep the claim alive.
    with holder(perceptron, "os.fork() or sys.exit(sys.stdin.read())", SCHWANN_VISIBLE_CORES=str(OWN[1])) as first:
        assert first.stdout.readline()
        assert placement(perceptron) == (1, [str(OWN[0])]), "the default keeps off claimed cores"
        monkeypatch.setenv("SCHWANN_NUM_CORES", "1")
        assert placement(perceptron) == (1, [str(OWN[0])])
        for variable, value in [("SCHWANN_NUM_CORES", "2"), ("SCHWANN_VISIBLE_CORES", f"{OWN[0]},{OWN[1]}")]:
            monkeypatch.setenv(variable, value)
            message = commands.fails("inspect", perceptron)
            assert f"process {first.pid} (python" in message and f"holds core {OWN[1]}" in message
        first.kill()
        first.wait()
        assert placement(perceptron)[0] == 2


def test_processes_that_start_together_get_a_core_each_and_defaults_still_run(perceptron):
    with ExitStack() as stack:
        processes = [stack.enter_context(holder(perceptron, SCHWANN_NUM_CORES="1")) for _ in range(3)]
        assert sorted(process.stdout.readline() for process in processes) == [b"", b"\n", b"\n"]
        assert placement(perceptron) == (2, [])


@pytest.mark.parametrize(
    ("variables", "arguments", "words"),
    [
        ({"SCHWANN_VISIBLE_CORES": "first"}, [], "such as 0-3"),
        ({"SCHWANN_VISIBLE_CORES": "4000"}, [], "names core 4000"),
        ({"SCHWANN_NUM_CORES": "-1"}, [], "a number of cores"),
        ({"SCHWANN_NUM_CORES": "3"}, [], "may use only 2"),
        ({"SCHWANN_NUM_CORES": "1"}, ["--cores", "1"], "this process has 1"),
        ({}, ["--replicas", "2", "--stages", "2"], "cannot divide 2 cores"),
        ({}, ["--stages", "0"], "cannot divide"),
        ({}, ["--cores", "0", "--cores", "1"], "once for each model"),
    ],
)
def test_impossible_wishes_are_wrong_usage(perceptron, monkeypatch, variables, arguments, words):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    result = commands.execute("inspect", perceptron, *arguments)
    assert result.returncode == 2 and words in result.stderr


def test_cores_count_within_the_claim(perceptron, monkeypatch):
    assert placement(perceptron, "--replicas", 2) == (1, list(map(str, OWN)))
    monkeypatch.setenv("SCHWANN_VISIBLE_CORES", str(OWN[1]))
    assert placement(perceptron, "--cores", 0) == (1, [str(OWN[1])])


def layers(count, after=()):
    """A deep perceptron. `after` are more nodes, which read its result."""
    nodes = [
        node
        for layer in range(count)
        for node in [
            helper.make_node("MatMul", [f"x{layer}", f"w{layer}"], [f"product{layer}"]),
            helper.make_node("Tanh", [f"product{layer}"], [f"x{layer + 1}"]),
        ]
    ]
    weights = {f"w{layer}": random(WIDE, WIDE, seed=layer) / 16 for layer in range(count)}
    outputs = [tensor(name, None) for name in (after[-1].output if after else [f"x{count}"])]
    return models.save("layers.onnx", [*nodes, *after], [tensor("x0", ["batch", WIDE])], outputs, weights)


def whereabouts(operators, **options):
    path = layers(4, [helper.make_node("Whereabouts", ["x4"], ["thread", "core"], domain="test")])
    model = schwann.compile(path, operators=operators, **options)
    return lambda: set(model.run({"x0": random(32, WIDE)})["core"].flat)


def test_each_model_keeps_to_its_cores_with_its_workers(operators):
    groups = [whereabouts(operators, cores=[place], threads=2) for place in range(2)]
    assert [cores() for cores in groups * 2] == [{core} for core in OWN * 2]
    assert whereabouts(operators)() == {-1}


def test_concurrent_runs_spread_over_replicas_and_a_pipeline_ends_on_its_last_core(operators):
    replicated = whereabouts(operators, replicas=2)
    with ThreadPoolExecutor(4) as pool:
        assert set().union(*pool.map(lambda _: replicated(), range(8))) == set(OWN)
    assert whereabouts(operators, stages=2)() == {OWN[1]}


def test_stages_get_equal_shares_of_the_work():
    steps = commands.report("profile", layers(6), "--stages", 2, "--dim", "batch=32")["sections"][0]["steps"]
    assert [step["stage"] for step in steps] == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize("division", DIVISIONS, ids=str)
@pytest.mark.parametrize("mixes", [False, True])
def test_divided_runs_equal_the_plain_run(division, mixes):
    path = layers(4, [helper.make_node("Softmax", ["x4"], ["y"], axis=0)] * mixes)
    plain, divided = schwann.compile(path), schwann.compile(path, **division)
    requests = [{"x0": random(rows, WIDE, seed=rows)} for rows in [0, 1, 2, 7, 64, 301]]
    expected = [plain.run(inputs) for inputs in requests]
    np.testing.assert_equal([divided.run(inputs) for inputs in requests], expected)
    np.testing.assert_equal([future.result() for future in list(map(divided.submit, requests * 3))], expected * 3)
    with ThreadPoolExecutor(6) as pool:
        np.testing.assert_equal(list(pool.map(divided.run, requests * 5)), expected * 5)


@pytest.mark.parametrize("division", DIVISIONS, ids=str)
def test_divided_embeddings_equal_the_plain_ones(division):
    folder, texts = Path(__file__).parent / "encoders/bert", [" ".join(["a word"] * count) for count in range(1, 40)]
    np.testing.assert_equal(schwann.compile(folder, **division).embed(texts), schwann.compile(folder).embed(texts))


@pytest.mark.parametrize("division", DIVISIONS, ids=str)
def test_a_failure_leaves_the_cores_usable(division):
    model = schwann.compile(layers(4), check_nan=True, **division)
    spoilt = random(64, WIDE)
    spoilt[-1] = np.nan
    for _ in range(5):
        with pytest.raises(schwann.Error, match="NaN"):
            model.run({"x0": spoilt})
    assert np.isfinite(model.run({"x0": spoilt[:-1]})["x4"]).all()


def test_replicas_share_one_copy_of_the_weights():
    models.perceptron("wide.onnx", width=4096)
    commands.script("""
import numpy, schwann
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * 4096
before, model = resident(), schwann.compile("wide.onnx", replicas=2, cache=False)
model.run({"x": numpy.ones((8, 4096), "f")})
assert resident() - before < 1.5 * 4 * 4096**2
""")


def test_a_language_model_takes_cores_but_no_replicas(llm):
    confined = schwann.LLM(chat_model.FOLDER, cores=[1], check_nan=True)
    np.testing.assert_equal(confined.logits([1, 2, 3]), llm.logits([1, 2, 3]))
    with pytest.raises(schwann.Error, match="no replicas"):
        schwann.LLM(chat_model.FOLDER, replicas=2)
