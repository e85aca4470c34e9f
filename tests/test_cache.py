"""The compile cache in a folder."""

import json
import os
import resource
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

import chat_model
import commands
import models
import schwann
from models import assert_close, random

pytestmark = pytest.mark.usefixtures("own_cache")
TESTS = Path(__file__).parent
# 38 MB of weights.
LARGE = 3072


def outcome(model, *arguments):
    return commands.cache_outcome(commands.report("inspect", model, *arguments))


def entries():
    return commands.report("cache", "ls")["folder"]["entries"]


@pytest.fixture
def said(capfd, monkeypatch):
    """What the cache has said since the last call."""
    monkeypatch.setenv("SCHWANN_LOG", "info")
    return lambda: capfd.readouterr().err


def test_the_same_model_elsewhere_is_a_hit(perceptron, inputs, expected, said):
    assert outcome(perceptron) == "stored"
    Path("elsewhere").mkdir()
    Path("elsewhere/config.json").write_text("about something else")
    assert_close(schwann.compile(shutil.copy(perceptron, "elsewhere/other.onnx"), threads=1).run(inputs), expected)
    assert "found" in said()
    [entry] = entries()
    assert entry["model"] == str(perceptron.absolute()) and entry["key"][:12] in commands.succeeds("cache", "ls")


def test_each_flag_and_target_has_its_own_entry(perceptron, inputs, monkeypatch):
    np.savez("others.npz", x=inputs["x"] * 2)
    variations = [
        [],
        ["--weights", "int8"],
        ["--dim", "batch=1..8"],
        ["--dim", "batch=1..9"],
        ["--auto-cast-type", "bf16"],
        ["--auto-cast-type", "bf16", "--samples", "inputs.npz"],
        ["--auto-cast-type", "bf16", "--samples", "others.npz"],
    ]
    cold, warm = ([commands.report("inspect", perceptron, *flags) for flags in variations] for _ in range(2))
    for reports, hit in [(cold, False), (warm, True)]:
        assert [report["cache"].pop("hit") for report in reports] == [hit] * len(variations)
    assert cold == warm
    monkeypatch.setenv("SCHWANN_ISA", "portable")
    assert outcome(perceptron) == "stored"


@pytest.mark.parametrize("external", [False, True])
def test_changed_weights_never_give_the_old_result(external):
    inputs = {"x": random(2, 1024)}
    Path("model").mkdir()
    for seed in range(3):
        # The same size, the same file and the same time of modification.
        Path(f"{seed}").mkdir()
        models.perceptron(f"{seed}/model.onnx", width=1024, seed=seed, save_as_external_data=external, location="data")
        for file in Path(f"{seed}").iterdir():
            Path("model", file.name).write_bytes(file.read_bytes())
            os.utime(Path("model", file.name), (0, 0))
        time.sleep(0.05 * seed)
        assert_close(
            schwann.compile(Path("model/model.onnx")).run(inputs), models.reference("model/model.onnx", inputs)
        )


@pytest.mark.parametrize(
    "folder", [chat_model.FOLDER, *sorted((TESTS / "encoders").glob("*/"))], ids=lambda path: path.name
)
def test_every_file_that_matters_is_in_the_key(folder):
    def artifact(**options):
        try:
            schwann.compile("model", **options).save("model.schwann")
        except schwann.Error as error:
            return str(error)
        return Path("model.schwann").read_bytes()

    shutil.copytree(folder, "model")
    assert artifact() == artifact() == artifact(cache=False)
    for file in filter(Path.is_file, list(Path("model").rglob("*"))):
        file.rename("aside")
        assert artifact() == artifact(cache=False), file
        Path("aside").rename(file)


def test_a_hit_keeps_the_defaults_of_inputs(said):
    ports = [models.tensor(name, [20]) for name in "xby"]
    path = models.save(
        "model.onnx", [helper.make_node("Add", ["x", "b"], ["y"])], ports[:2], ports[2:], {"b": random(20)}
    )
    schwann.compile(path)
    model, x = schwann.compile(path), np.ones(20, np.float32)
    assert "found" in said()
    np.testing.assert_equal([model.run({"x": x})["y"], model.run({"x": x, "b": x})["y"]], [x + random(20), x + x])


def test_a_warm_start_does_not_read_the_source_for_its_key(said):
    def bytes_read():
        before = int(Path("/proc/self/io").read_text().split()[1])
        schwann.compile("large.onnx")
        return int(Path("/proc/self/io").read_text().split()[1]) - before

    size = Path(models.perceptron("large.onnx", width=LARGE)).stat().st_size
    # Until the file system's clock has moved on, the file might change unnoticed.
    time.sleep(0.05 if Path("large.onnx").stat().st_ctime_ns % 10**9 else 2.05)
    assert bytes_read() > size
    assert bytes_read() < size / 100 and "found" in said()


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda _: b"", lambda data: data[:-99] + bytes(99)]
)
def test_a_damaged_entry_is_rebuilt(perceptron, inputs, expected, own_cache, said, damage):
    schwann.compile(perceptron)
    [entry] = own_cache.glob("*.schwann")
    entry.write_bytes(damage(entry.read_bytes()))
    assert_close(schwann.compile(perceptron).run(inputs), expected)
    assert "warning: the cache's copy" in said()
    assert outcome(perceptron) == "hit"


def test_after_a_killed_compile_eight_at_once_all_get_a_whole_artifact(own_cache):
    path, inputs = models.perceptron("large.onnx", width=LARGE), {"x": random(2, LARGE)}

    def is_writing():
        try:
            return any(file.stat().st_size > 1000 for file in own_cache.glob("*.partial"))
        except FileNotFoundError:
            return False

    while not is_writing():
        shutil.rmtree(own_cache, ignore_errors=True)
        with subprocess.Popen([*commands.SCHWANN, "compile", path, "--cache-only"]) as process:
            while process.poll() is None and not is_writing():
                pass
            process.kill()
    assert entries() == []
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda number: commands.execute("compile", path, "-o", f"{number}.schwann"), range(8)))
    assert [(result.returncode, "warning" in result.stderr) for result in results] == [(0, False)] * 8
    [whole] = {Path(f"{number}.schwann").read_bytes() for number in range(8)}
    assert_close(schwann.compile(whole).run(inputs), models.reference(path, inputs))
    assert outcome(path) == "hit"
    for partial in own_cache.glob("*.partial"):
        os.utime(partial, (0, 0))
    commands.succeeds("cache", "clean")
    assert {file.suffix for file in own_cache.iterdir()} <= {".digest"}


@pytest.mark.parametrize("trouble", ["full", "unwritable", "small"])
def test_a_cache_that_fails_costs_only_a_warning(perceptron, own_cache, monkeypatch, trouble):
    def fill_the_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    if trouble == "unwritable":
        # Permissions would not stop root.
        monkeypatch.setenv("SCHWANN_CACHE_URL", "/proc/self/cache")
    monkeypatch.setenv("SCHWANN_CACHE_SIZE", "1kB" if trouble == "small" else "1GB")
    limit = fill_the_disk if trouble == "full" else None
    result = commands.capture([*commands.SCHWANN, "inspect", perceptron, "--json"], preexec_fn=limit)
    assert (result.returncode, json.loads(result.stdout)["cache"]) == (0, None)
    assert result.stderr.startswith("schwann: warning: cannot keep") and list(own_cache.glob("*")) == []
    assert (
        commands.capture([*commands.SCHWANN, "compile", perceptron, "--cache-only"], preexec_fn=limit).returncode == 1
    )


def test_the_longest_unused_go_first_and_running_models_are_unharmed(own_cache, monkeypatch, inputs):
    paths = [models.perceptron(f"{seed}.onnx", seed=seed) for seed in range(3)]
    schwann.compile(paths[0])
    running = schwann.compile(paths[0])
    monkeypatch.setenv("SCHWANN_CACHE_SIZE", str(entries()[0]["bytes"] * 5 // 2))
    for path in [paths[1], paths[0], paths[2]]:
        time.sleep(0.02)
        schwann.compile(path)
    assert [Path(entry["model"]).name for entry in entries()] == ["2.onnx", "0.onnx"]
    commands.succeeds("cache", "clean", "--keep", f"{entries()[0]['bytes']}B")
    assert [Path(entry["model"]).name for entry in entries()] == ["2.onnx"]
    running.save(own_cache / "mine.schwann")
    commands.succeeds("cache", "clean")
    assert [file.name for file in own_cache.iterdir()] == ["mine.schwann"]
    assert_close(running.run(inputs), models.reference(paths[0], inputs))


def test_it_can_be_left_alone(perceptron, own_cache, monkeypatch):
    assert outcome(perceptron, "--no-cache") is None
    monkeypatch.setenv("SCHWANN_CACHE_SIZE", "0")
    assert outcome(perceptron) is None and not own_cache.exists()


@pytest.mark.parametrize(
    ("variable", "value"),
    [("SCHWANN_CACHE_URL", "gs://models"), ("SCHWANN_CACHE_URL", "s3://"), ("SCHWANN_CACHE_SIZE", "lots")],
)
def test_a_setting_that_cannot_work_is_wrong_usage(perceptron, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    for result in [commands.execute("inspect", perceptron), commands.execute("cache", "ls")]:
        assert result.returncode == 2 and f"{variable} cannot be `{value}`" in result.stderr


def test_many_models_compile_at_once_and_a_bad_one_fails_alone(inputs):
    paths = [models.perceptron(f"{seed}.onnx", seed=seed) for seed in range(5)]
    Path("bad.onnx").write_text("<html>")
    result = commands.execute("compile", "bad.onnx", *paths, "--cache-only", "--jobs", 3)
    assert result.returncode == 1 and "error: bad.onnx: " in result.stderr and "1 of 6" in result.stderr
    assert len(entries()) == 5 and not list(Path().glob("*.schwann"))
    commands.succeeds("compile", paths[0], "-o", "out/")
    commands.succeeds("compile", *paths[1:], "-o", "out")
    assert commands.execute("compile", *paths, "-o", "all.schwann").returncode == 2
    assert commands.execute("cache", "clean", "--keep", 5).returncode == 2
    assert "without a `config.json`" in commands.fails("inspect", "./out")
    for seed, path in enumerate(paths):
        assert_close(schwann.load(f"out/{seed}.schwann").run(inputs), models.reference(path, inputs))
    result = commands.execute("compile", paths[0], shutil.copy(paths[0], "out"))
    assert result.returncode == 2 and "two models would be written to `0.schwann`" in result.stderr


def test_only_new_folders_are_private(own_cache, perceptron, tmp_path, monkeypatch):
    monkeypatch.setenv("SCHWANN_RUNTIME_DIR", str(tmp_path / "runtime"))
    commands.succeeds("inspect", perceptron)
    assert [folder.stat().st_mode & 0o077 for folder in [own_cache, tmp_path / "runtime"]] == [0, 0]
    own_cache.chmod(0o775)
    commands.succeeds("inspect", models.perceptron("other.onnx", seed=5))
    assert own_cache.stat().st_mode & 0o777 == 0o775
