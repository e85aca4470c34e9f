"""Damaged, replaced and foreign models and artifacts."""

import signal
import subprocess
from pathlib import Path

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


@pytest.mark.parametrize("target", TARGETS)
def test_an_artifact_for_any_target_runs_on_any_instruction_set(perceptron, expected, monkeypatch, target):
    commands.succeeds("compile", perceptron, "-o", "model.schwann", "--target", target)
    for isa in ISAS:
        monkeypatch.setenv("SCHWANN_ISA", isa)
        assert_close(commands.outputs_of("model.schwann", "--input", "inputs.npz"), expected)
    monkeypatch.setenv("SCHWANN_ISA", "portable")
    assert commands.report("inspect", "model.schwann")["isa"] == "portable"
