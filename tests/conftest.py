import os
import signal
from pathlib import Path

import numpy as np
import pytest

import chat_model
import models
import schwann


def pytest_configure():
    # A shell starts its background jobs with Ctrl-C ignored, which the tests that press it would wait out for ever.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="session")
def own_surroundings(tmp_path_factory):
    """The tests share a cache, so many of them meet an entry, and leave the user's cache and claims alone."""
    for variable in ["SCHWANN_CACHE_SIZE", "SCHWANN_LOG", "SCHWANN_NUM_CORES", "SCHWANN_VISIBLE_CORES"]:
        os.environ.pop(variable, None)
    for variable in ["SCHWANN_CACHE_URL", "SCHWANN_RUNTIME_DIR"]:
        os.environ[variable] = str(tmp_path_factory.mktemp(variable.lower()))


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SCHWANN_CACHE_URL", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def operators(tmp_path_factory):
    source, library = Path(__file__).parent / "native/operators.c", tmp_path_factory.mktemp("native") / "operators.so"
    return schwann.build_operators(source, output=library, flags=["-Wall", "-Wextra", "-Werror"])


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def perceptron():
    return models.perceptron(Path("perceptron.onnx"))


@pytest.fixture
def inputs():
    """Inputs for the perceptron, which are also in `inputs.npz`."""
    inputs = {"x": models.random(5, models.WIDTH)}
    np.savez("inputs.npz", **inputs)
    return inputs


@pytest.fixture
def expected(perceptron, inputs):
    return models.reference(perceptron, inputs)


@pytest.fixture
def one_core():
    if not hasattr(os, "sched_setaffinity"):
        pytest.skip("this system has no affinity masks")
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(allowed)})
    yield
    os.sched_setaffinity(0, allowed)


@pytest.fixture(scope="session")
def llm():
    return schwann.LLM(chat_model.FOLDER, threads=1)
