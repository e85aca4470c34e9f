"""Choosing a CUDA device, the errors when that fails, and the tools that show cards. The card is emulated."""

import ctypes.util
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
from onnx import helper

import commands
import emulator
import models
from programs import needs, not_tested
from server import wait_until

LIBRARIES = {"libnvrtc.so.13": "cu13", "libcublasLt.so.13": "cu13", "libcudnn.so.9": "cudnn"}
RESNET = Path(__file__).with_name("exported") / "resnet.onnx"
# The command, as in an environment where only the folders on PYTHONPATH have NVIDIA's wheels.
WITHOUT_WHEELS = """
import os, runpy, sys, numpy
given = os.environ.get("PYTHONPATH", "").split(os.pathsep)
sys.path[:] = [entry for entry in sys.path if entry in given or not os.path.isdir(os.path.join(entry, "nvidia"))]
runpy.run_module("schwann", run_name="__main__")
"""


@pytest.fixture(autouse=True)
def card(monkeypatch, tmp_path):
    emulator.install(monkeypatch)
    monkeypatch.setenv("SCHWANN_RUNTIME_DIR", str(tmp_path / "run"))


def without(monkeypatch, *missing):
    """Takes these files from the emulator, and hides the real ones that pip has installed."""
    if installed := [file for file in missing if ctypes.util.find_library(file[3:].split(".")[0])]:
        pytest.skip(f"the system has {installed[0]}")
    Path("libraries").mkdir()
    for path in emulator.folder().iterdir():
        if path.name not in missing:
            Path("libraries", path.name).symlink_to(path)
    monkeypatch.setenv("LD_LIBRARY_PATH", os.path.abspath("libraries"))
    monkeypatch.setattr(commands, "SCHWANN", [sys.executable, "-c", WITHOUT_WHEELS])


def device_of(model, device):
    return commands.report("inspect", model, "--device", device)["device"]


def test_cuda_is_the_first_card(perceptron):
    assert {device_of(perceptron, device) for device in ["cuda", "cuda:0"]} == {"cuda:0 Emulated GPU"}
    assert "there is no CUDA card 1" in commands.execute("inspect", perceptron, "--device", "cuda:1").stderr


def test_without_vulkan_the_device_gpu_points_to_cuda(perceptron, monkeypatch):
    monkeypatch.setenv("VK_DRIVER_FILES", os.devnull)
    assert "use the device `cuda:0`" in commands.fails("inspect", perceptron, "--device", "gpu")


def test_a_numbered_gpu_is_never_driven_through_cuda(perceptron):
    if not commands.report("ls")["gpus"]:
        not_tested("there is no Vulkan device; run the tests through `scripts/lavapipe`")
    assert device_of(perceptron, "gpu:0").startswith("gpu:0 ")


def test_no_driver_names_the_remedy(perceptron, monkeypatch):
    without(monkeypatch, "libcuda.so.1")
    assert "install version 580 or later" in commands.fails("inspect", perceptron, "--device", "cuda")
    report = commands.report("ls")
    assert (report["cuda_cards"], report["cuda_obstacle"]) == ([], None)


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("CUDA_EMULATOR_DRIVER", "12080", ["supports CUDA 12.8", "install version 580 or later", "`gpu:N`"]),
        ("CUDA_EMULATOR_CAPABILITY", "7.5", ["capability 7.5", "need 8.0 or later", "`gpu:N`"]),
    ],
)
def test_an_old_driver_or_card_names_the_remedy(perceptron, monkeypatch, variable, value, words):
    monkeypatch.setenv(variable, value)
    monkeypatch.setenv("VK_DRIVER_FILES", os.devnull)
    alone, with_vulkan = (commands.fails("inspect", perceptron, "--device", device) for device in ["cuda", "gpu"])
    for text in [alone, with_vulkan, commands.succeeds("ls")]:
        assert [word for word in words if word not in text] == [], text
    assert "install its Vulkan" in with_vulkan


@pytest.mark.parametrize("file", LIBRARIES)
def test_a_missing_library_names_the_remedy(file, own_cache, monkeypatch):
    without(monkeypatch, file)
    monkeypatch.setenv("VK_DRIVER_FILES", os.devnull)
    np.savez("inputs.npz", pixel_values=models.random(1, 3, 32, 32))
    for device in ["cuda", "gpu"]:
        error = commands.fails("run", RESNET, "--input", "inputs.npz", "--device", device)
        assert f"CUDA needs {file}" in error and "pip install 'schwann[cuda]'" in error


def test_python_finds_the_libraries_of_nvidias_wheels(perceptron, inputs, expected, monkeypatch):
    without(monkeypatch, *LIBRARIES)
    for file, package in LIBRARIES.items():
        (folder := Path("site/nvidia", package, "lib")).mkdir(parents=True, exist_ok=True)
        (folder / file).symlink_to(emulator.folder() / file)
    assert "CUDA needs" in commands.report("ls")["cuda_obstacle"]
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("site"), prepend=os.pathsep)
    assert commands.report("ls")["cuda_obstacle"] is None
    models.assert_close(commands.outputs_of(perceptron, "--input", "inputs.npz", "--device", "cuda"), expected)


def test_weights_that_do_not_fit_name_the_remedy(monkeypatch):
    monkeypatch.setenv("CUDA_EMULATOR_MEMORY", str(128 << 20))
    result = commands.execute("inspect", models.perceptron(Path("wide.onnx"), width=6000), "--device", "cuda")
    assert result.returncode == 1 and "out of memory; use smaller batches or quantized weights" in result.stderr


def test_a_run_that_does_not_fit_names_the_remedy_and_leaves_the_model_usable(monkeypatch):
    monkeypatch.setenv("CUDA_EMULATOR_MEMORY", str(256 << 20))
    nodes = [helper.make_node("MatMul", ["a", "b"], ["square"]), helper.make_node("ReduceMax", ["square"], ["y"])]
    ports = [models.tensor("a", ["n", 1]), models.tensor("b", [1, "n"])]
    path = models.save(Path("model.onnx"), nodes, ports, [models.tensor("y", [1, 1])])
    large, small = ({"a": np.ones((n, 1), np.float32), "b": np.ones((1, n), np.float32)} for n in [20_000, 100])
    error, outputs = emulator.call(emulator.failure_and_then, path, large, small, device="cuda")
    assert "out of memory; use smaller batches" in error and outputs["y"].item() == 1


def test_no_driver_starts_unasked_and_none_is_used_after_a_fork(perceptron, inputs):
    commands.script(f"""
import os, numpy as np, schwann
inputs = dict(np.load("inputs.npz"))
schwann.compile("{perceptron}").run(inputs)
assert "libemulator" not in open("/proc/self/maps").read()
model = schwann.compile("{perceptron}", device="cuda")
assert "libemulator" in open("/proc/self/maps").read()
if os.fork() == 0:
    try:
        model.run(inputs)
    except schwann.Error as error:
        os._exit("`spawn`" not in str(error))
    os._exit(1)
assert os.wait()[1] == 0
""")


def test_the_host_keeps_no_copy_of_the_weights(perceptron):
    wide, weights = models.perceptron(Path("wide.onnx"), width=5000), 4 * 5000 * (5000 + 1 + 21)
    for _cache in ["cold", "warm"]:
        growth, counters = emulator.call(emulator.memory_of, wide, perceptron, device="cuda")
        # The emulated card's memory is the process's too.
        assert weights < growth < 1.5 * weights
        assert counters["device"] == "cuda:0 Emulated GPU" and counters["memory_bytes"]["weights"] == 0
        assert counters["memory_bytes"]["gpu"] == pytest.approx(weights, rel=0.05)


def test_ls_and_monitor_show_the_card(monkeypatch):
    monkeypatch.setenv("CUDA_EMULATOR_BUSY", "37")
    card = {"index": 0, "name": "Emulated GPU", "capability": [9, 0], "total_bytes": 4 << 30, "used_bytes": 0}
    report = json.loads(commands.succeeds("monitor", "--period", 0.05, "--count", 1))
    assert commands.report("ls")["cuda_cards"] == report["cuda_cards"] == [card | {"utilization": 0.37}]
    [line] = [line for line in commands.succeeds("ls").splitlines() if line.startswith("cuda:0")]
    assert line.split()[1] == "9.0" and line.endswith("37%  Emulated GPU")

    with subprocess.Popen([*commands.SCHWANN, "monitor", "--port", "0"], stdout=subprocess.PIPE, text=True) as monitor:
        try:
            address = monitor.stdout.readline().split("/")[2]
            with build_opener(ProxyHandler({})).open(f"http://{address}/metrics") as response:
                metrics = response.read().decode()
        finally:
            monitor.kill()
    assert 'schwann_gpu_utilization{device="cuda:0"} 0.37' in metrics
    assert f'schwann_gpu_memory_bytes{{device="cuda:0",kind="total"}} {4 << 30}' in metrics


def test_a_card_is_listed_without_nvml(monkeypatch):
    without(monkeypatch, "libnvidia-ml.so.1")
    [card] = commands.report("ls")["cuda_cards"]
    assert (card["total_bytes"], card["used_bytes"], card["utilization"]) == (4 << 30, None, None)


@needs("tmux")
def test_top_shows_the_card(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("CUDA_EMULATOR_BUSY", "37")
    tmux = ["tmux", "-u", "-f", "/dev/null", "-S", tmp_path_factory.mktemp("tmux") / "socket"]
    # tmux is set-group-id on some systems, and then drops the variable.
    command = ["env", f"LD_LIBRARY_PATH={emulator.folder()}", *commands.SCHWANN, "top", "--period", "0.1"]
    subprocess.run([*tmux, "new-session", "-d", "-x", "100", "-y", "30", shlex.join(command)], check=True)
    try:
        words = ["cuda:0", "37%", "Emulated GPU"]
        wait_until(lambda: all(word in commands.capture([*tmux, "capture-pane", "-p"]).stdout for word in words))
    finally:
        subprocess.run([*tmux, "kill-server"], check=True)


def test_a_profile_has_the_times_of_the_card(perceptron):
    [section] = commands.report("profile", perceptron, "--dim", "batch=64", "--device", "cuda", "--runs", 2)["sections"]
    assert section["device"] == "cuda:0 Emulated GPU" and section["peak_gflops"] > 0
    assert section["steps"][-1]["kernel"] == "softmax" and all(step["seconds"] > 0 for step in section["steps"])
