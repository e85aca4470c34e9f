"""Living with other threads, other processes and the terminal."""

import json
import os
import signal
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

import commands
import models
import schwann
from models import assert_close, random

# Enough work for a run to be shared among threads.
WIDE = 512


@pytest.fixture
def wide():
    return models.perceptron("wide.onnx", width=WIDE)


def test_threads_share_a_model(wide):
    model = schwann.compile(wide, threads=2)
    requests = [{"x": random(batch, WIDE, seed=batch)} for batch in [1, 3, 17, 64, 100]]
    expected = [models.reference(wide, inputs) for inputs in requests]
    with ThreadPoolExecutor(4) as pool:
        for outputs, right in zip(pool.map(model.run, requests * 10), expected * 10, strict=True):
            assert_close(outputs, right)


def test_a_run_releases_the_gil(wide):
    commands.script(f"""
import sys, threading, numpy, schwann
model, inputs = schwann.compile("{wide}"), {{"x": numpy.ones((64, {WIDE}), "f")}}
model.run(inputs)
# From here on, threads take turns only when one lets go.
sys.setswitchinterval(1000)
stop, stopped = threading.Event(), []
def work():
    stopped.append(any(model.run(inputs) and stop.is_set() for _ in range(2000)))
worker = threading.Thread(target=work)
worker.start()
stop.set()
worker.join()
assert stopped == [True]
""")


def test_a_forked_child_runs_and_exits(wide):
    schwann.compile(wide).save("wide.schwann")
    commands.script(f"""
import os, signal, sys, numpy, schwann
model, inputs = schwann.load("wide.schwann", threads=2), {{"x": numpy.ones((64, {WIDE}), "f")}}
expected = model.run(inputs)
child = os.fork()
signal.alarm(60)
numpy.testing.assert_equal(model.run(inputs), expected)
sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) if child else 0)
""")


def test_two_processes_with_defaults_both_run(wide):
    with ThreadPoolExecutor(2) as pool:
        reports = pool.map(lambda _: commands.report("bench", wide, "--dim", "batch=64", "--runs", 50), range(2))
        assert [report["results"][0]["runs"] for report in reports] == [50, 50]


def test_the_affinity_mask_sets_the_threads(perceptron, one_core):
    assert commands.report("inspect", perceptron)["threads"] == 1


@pytest.mark.parametrize("threads", [1, 2])
def test_the_callers_float_mode_is_unchanged(wide, threads):
    schwann.compile(wide, threads=threads).run({"x": random(64, WIDE)})
    smallest = np.ones(1, np.uint32).view(np.float32)
    assert (smallest + smallest).view(np.uint32) == 2


def test_ctrl_c_stops_the_installed_command(perceptron):
    os.mkfifo("x.npy")
    command = [Path(sysconfig.get_path("scripts")) / "schwann", "run", perceptron, "--input", "x=x.npy"]
    # A shell starts background jobs, as this test run may be, with Ctrl-C ignored, and children inherit that.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(command, stderr=subprocess.PIPE)
    signal.signal(signal.SIGINT, previous)
    # Opening returns once the command is reading, and so is inside native code.
    with process, open("x.npy", "wb"):
        process.send_signal(signal.SIGINT)
        _, stderr = process.communicate(timeout=commands.TIMEOUT)
    assert (process.returncode, stderr) == (-signal.SIGINT, b"")


def test_control_characters_in_names_are_escaped():
    name = "a\x1b[2J\x9b\x7f\r\n\u202ez"
    nodes = [helper.make_node("Neg", [name], [name * 2], name=name)]
    path = models.save("model.onnx", nodes, [models.tensor(name, [name])], [models.tensor(name * 2, [name])])
    np.savez("inputs.npz", **{name: random(2)})
    as_json = commands.succeeds("inspect", path, "--json")
    assert json.loads(as_json)["inputs"][0]["name"] == name
    for text in [
        commands.succeeds("run", path, "--input", "inputs.npz"),
        commands.succeeds("inspect", path, "--graph"),
        commands.succeeds("bench", path, "--runs", 1),
        commands.succeeds("profile", path),
        commands.fails("run", path),
    ]:
        assert "a\\u001b[2J\\u009b\\u007f\\u000d\\u000a\\u202ez" in text
        assert (text + as_json).replace("\n", "").isprintable()
