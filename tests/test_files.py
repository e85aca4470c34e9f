"""Damaged, replaced and foreign models and artifacts."""

import signal
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import commands
import models
import schwann
from models import assert_close

TARGETS = ["native", "avx2", "avx512", "neon"]
ISAS = ["portable", "avx2", "avx512", "neon"]
DAMAGE = {
    "empty": lambda data: b"",
    "cut early": lambda data: data[:20],
    "cut in half": lambda data: data[: len(data) // 2],
    "cut late": lambda data: data[:-1],
    "overwritten start": lambda data: b"\xff" * 64 + data[64:],
    "web page": lambda data: b"<!DOCTYPE html><html></html>",
}


@pytest.fixture
def artifact(perceptron):
    schwann.compile(perceptron).save("model.schwann")
    return Path("model.schwann")


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
@pytest.mark.parametrize("kind", ["perceptron", "artifact"])
def test_a_damaged_file_gives_one_error(request, kind, damage):
    path = request.getfixturevalue(kind)
    path.write_bytes(damage(path.read_bytes()))
    assert path.name in commands.fails("inspect", path)
    with pytest.raises(schwann.Error, match=path.name):
        schwann.compile(path)


def test_a_flipped_bit_never_changes_an_artifacts_answer(artifact, inputs, expected):
    data = artifact.read_bytes()
    for place in range(0, len(data), 97):
        damaged = Path(f"{place}.schwann")
        damaged.write_bytes(data[:place] + bytes([data[place] ^ 0x40]) + data[place + 1 :])
        try:
            assert_close(schwann.load(damaged).run(inputs), expected)
        except schwann.Error as error:
            assert damaged.name in str(error)


def test_loading_an_onnx_file_is_an_error(perceptron):
    with pytest.raises(schwann.Error, match=perceptron.name):
        schwann.load(perceptron)


def test_a_failed_compile_leaves_the_output_whole(artifact, perceptron):
    before = artifact.read_bytes()
    perceptron.write_bytes(perceptron.read_bytes()[:100])
    commands.fails("compile", perceptron, "-o", artifact)
    assert artifact.read_bytes() == before


def test_a_killed_compile_leaves_the_output_whole(artifact):
    large, before = models.perceptron("large.onnx", width=3000), artifact.read_bytes()
    files = set(Path().iterdir())
    with subprocess.Popen([*commands.SCHWANN, "compile", large, "-o", artifact]) as process:
        # Until it starts to write.
        while process.poll() is None and set(Path().iterdir()) == files:
            pass
        process.send_signal(signal.SIGKILL)
    # It may have won the race, and then the file is the whole new one.
    assert artifact.read_bytes() == before or schwann.load(artifact).inputs[0].shape == ("batch", 3000)
    commands.succeeds("compile", large, "-o", artifact)


def test_compile_spares_the_models_external_data():
    path = models.perceptron("model.onnx", save_as_external_data=True, location="weights.bin")
    assert commands.execute("compile", path, "-o", "weights.bin").returncode == 2
    commands.succeeds("inspect", path)


def test_a_loaded_artifact_survives_being_recompiled(artifact, inputs, expected):
    model, other = schwann.load(artifact), models.perceptron("other.onnx", seed=9)
    commands.succeeds("compile", other, "-o", artifact)
    assert_close(model.run(inputs), expected)
    assert_close(schwann.load(artifact).run(inputs), models.reference(other, inputs))
    model.save(artifact)
    assert_close(schwann.load(artifact).run(inputs), expected)


@pytest.mark.parametrize("contents", ["b''", "bytes(path.stat().st_size)"], ids=["truncated", "zeroed"])
def test_a_model_survives_its_onnx_file_being_overwritten(perceptron, inputs, contents):
    commands.script(f"""
import pathlib, numpy, schwann
path, inputs = pathlib.Path("{perceptron}"), numpy.load("inputs.npz")
expected = schwann.compile(path).run(inputs)
model = schwann.compile(path)
path.write_bytes({contents})
numpy.testing.assert_equal(model.run(inputs), expected)
model.save("model.schwann")
numpy.testing.assert_equal(schwann.load("model.schwann").run(inputs), expected)
""")


OVERWRITES = {
    "copied over": "shutil.copyfile('other.schwann', path)",
    "copied over with its time": "shutil.copystat(path, 'other.schwann'); shutil.copy2('other.schwann', path)",
    "emptied": "path.write_bytes(b'')",
    "cut after its header": "os.truncate(path, 4096)",
    "patched at its end": "file = path.open('r+b', buffering=0); file.seek(-8, 2); file.write(b'12345678')",
}


@pytest.mark.parametrize("overwrite", OVERWRITES.values(), ids=OVERWRITES)
def test_an_artifact_that_is_overwritten_gives_errors(artifact, inputs, overwrite):
    schwann.compile(models.perceptron("other.onnx", seed=9)).save("other.schwann")
    commands.script(f"""
import os, pathlib, shutil, numpy, pytest, schwann
path, inputs = pathlib.Path("{artifact}"), numpy.load("inputs.npz")
model = schwann.load(path)
model.run(inputs)
{overwrite}
for use in [lambda: model.run(inputs), lambda: model.save("saved.schwann")]:
    with pytest.raises(schwann.Error, match="model.schwann` was overwritten"):
        use()
assert not os.path.exists("saved.schwann")
""")


def test_runs_are_right_or_fail_while_their_artifact_is_overwritten():
    for name, seed in [("first", 1), ("second", 2)]:
        schwann.compile(models.perceptron(f"{name}.onnx", width=700, seed=seed)).save(f"{name}.schwann")
    commands.script("""
import shutil, threading, numpy, schwann
inputs = {"x": numpy.ones((64, 700), "f")}
for attempt in range(10):
    shutil.copyfile("first.schwann", "model.schwann")
    model = schwann.load("model.schwann")
    expected = model.run(inputs)
    writer = threading.Timer(0.002 * attempt, shutil.copyfile, ["second.schwann", "model.schwann"])
    writer.start()
    try:
        while True:
            numpy.testing.assert_equal(model.run(inputs), expected)
    except schwann.Error as error:
        assert "overwritten" in str(error), error
    writer.join()
""")


def test_a_cached_model_outlives_further_uses_of_its_entry(own_cache, perceptron, inputs, expected):
    schwann.compile(perceptron)
    model = schwann.compile(perceptron)
    assert commands.cache_outcome(commands.report("inspect", perceptron)) == "hit"
    assert_close(model.run(inputs), expected)


def test_another_files_bus_error_still_ends_the_process(artifact):
    result = commands.capture(
        [
            sys.executable,
            "-c",
            f"""
import mmap, schwann
model = schwann.load("{artifact}")
with open("other", "w+b") as file:
    file.truncate(8192)
    memory = mmap.mmap(file.fileno(), 0)
    file.truncate(0)
    print(memory[5000])
""",
        ]
    )
    assert result.returncode == -signal.SIGBUS


def test_a_node_of_another_domain_needs_no_opset_import():
    path, fed = models.single("FastGelu", {"x": models.random(7)}, domain="com.microsoft")
    model = onnx.load(path)
    del model.opset_import[1:]
    onnx.save(model, path)
    assert_close(schwann.compile(path).run(fed), models.reference(path, fed))


@pytest.mark.parametrize("target", TARGETS)
def test_an_artifact_for_any_target_runs_on_any_instruction_set(perceptron, expected, monkeypatch, target):
    commands.succeeds("compile", perceptron, "-o", "model.schwann", "--target", target)
    for isa in ISAS:
        monkeypatch.setenv("SCHWANN_ISA", isa)
        assert_close(commands.outputs_of("model.schwann", "--input", "inputs.npz"), expected)
    monkeypatch.setenv("SCHWANN_ISA", "portable")
    assert commands.report("inspect", "model.schwann")["isa"] == "portable"


@pytest.mark.parametrize(("dtype", "weights"), [("f", "f32"), ("e", "f32"), ("f", "int8")])
def test_a_first_load_holds_the_weights_about_once(dtype, weights):
    layers, matrix = 48, (models.random(1024, 1024) / 32).astype(dtype)
    nodes = [onnx.helper.make_node("MatMul", [f"x{index}", f"w{index}"], [f"x{index + 1}"]) for index in range(layers)]
    ports = [[models.tensor(f"x{index}", [1, 1024], dtype)] for index in (0, layers)]
    path = models.save(Path("large.onnx"), nodes, *ports, {f"w{index}": matrix for index in range(layers)})
    commands.script(f"""
import pathlib, re, schwann
def peak():
    return int(re.search(r"VmHWM:\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) << 10
before = peak()
model = schwann.compile("{path}", weights="{weights}", cache=False)
assert peak() - before < {layers * matrix.nbytes} + 40e6, peak() - before
""")
