import os
from pathlib import Path

import numpy as np
import pytest

import chat_model
import models
import schwann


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
