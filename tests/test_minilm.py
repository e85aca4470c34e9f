"""A real model, by its hub id, from one artifact. It is downloaded once (90 MB) into the Hugging Face cache."""

import os
from pathlib import Path

import numpy as np
import pytest

import commands
import models
import schwann
from programs import check_download

MODEL = "Xenova/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    path = tmp_path_factory.mktemp("minilm") / "model.schwann"
    result = commands.execute("compile", MODEL, "-o", path)
    check_download(result.stderr)
    assert result.returncode == 0, result.stderr
    return path


@pytest.fixture(scope="module")
def source(artifact):
    """The downloaded file, where `huggingface_hub` would look for it."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    home = Path(os.environ.get("HF_HOME") or caches / "huggingface")
    folder = Path(os.environ.get("HF_HUB_CACHE") or home / "hub").expanduser() / f"models--{MODEL.replace('/', '--')}"
    return folder / "snapshots" / (folder / "refs/main").read_text() / "onnx/model.onnx"


def sentences(batch, length):
    """The first has the full length, and the others are padded."""
    rng = np.random.default_rng(batch * length)
    lengths = np.append(length, rng.integers(1, length + 1, batch - 1))
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    ids = rng.integers(1000, 30000, (batch, length)) * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


@pytest.mark.parametrize(("batch", "length"), [(1, 1), (1, 12), (2, 2), (3, 37), (8, 64), (2, 130), (1, 512)])
def test_answers_like_onnxruntime(artifact, source, batch, length):
    inputs = sentences(batch, length)
    models.assert_close(schwann.load(artifact).run(inputs), models.reference(source, inputs))


def test_compiles_by_id_from_python(source):
    inputs = sentences(2, 9)
    models.assert_close(schwann.compile(MODEL, threads=2).run(inputs), models.reference(source, inputs))


def test_attention_norms_and_gelu_are_fused(artifact):
    kernels = commands.report("inspect", artifact)["kernels"]
    assert (kernels["attention"], kernels["layer_norm"], kernels["matmul+add+gelu"]) == (6, 13, 6)
    assert not any("softmax" in kernel for kernel in kernels)
