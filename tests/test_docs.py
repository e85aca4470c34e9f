"""Runs the manual's examples as they are written. Miniatures stand in for the models that they name."""

import contextlib
import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnx
import openai
import pytest
import torch
import transformers as hf
import tritonclient.http

import chat_model
import commands
import jobs
import models
import schwann.onnx_backend
import schwann.torch
from programs import not_tested
from server import HOST, Server

ROOT = Path(__file__).parent.parent
ENCODERS, DIGITS = ROOT / "tests/encoders", ROOT / "examples/digits"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# A local folder goes before the hub's model of that name.
MINIATURES = {
    "bert": "sentence-transformers/all-MiniLM-L6-v2 intfloat/e5-small-v2 Xenova/all-MiniLM-L6-v2",
    "bert-reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "distilbert": "distilbert/distilbert-base-uncased",
    "resnet": "microsoft/resnet-50",
    "vit": "google/vit-base-patch16-224",
    chat_model.FOLDER: "HuggingFaceTB/SmolLM2-135M-Instruct HuggingFaceTB/SmolLM2-360M-Instruct openai-community/gpt2 "
    "HuggingFaceTB/SmolLM2-1.7B-Instruct EleutherAI/pythia-70m",
}
# These need a cluster, eight cores, the hub, MXNet or a model of real size, or are fragments. Ranks under MPI, JAX,
# TensorFlow and long runs on a GPU have tests of their own.
NOT_RUN = r"srun|-hosts|mpiexec .*(serve|train|python)|(chat|train) .*--device|"
NOT_RUN += r"range\(4, 8|@main|ids\.npy|resnet50|t5|neox-20b|jax|tensorflow|make_node"


def examples(page):
    """Each command of schwann and each block of Python, in their order."""
    for language, text in re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL):
        lines = [line for line in text.splitlines() if re.match(r"schwann |mpiexec |c\+\+ ", line)]
        yield from ((language, own) for own in (lines if language == "sh" else [text]) if not re.search(NOT_RUN, own))


def lay_out_files():
    for miniature, names in MINIATURES.items():
        for name in names.split():
            shutil.copytree(ENCODERS / miniature, name)
    for name in ["examples", "include"]:
        shutil.copytree(ROOT / name, name)
    for folder in ["models", "inputs", "books", "photos/tall", "photos/wide"]:
        Path(folder).mkdir(parents=True)
    copies = {
        DIGITS / "model.onnx": "model.onnx models/digits.onnx",
        DIGITS / "inputs.npz": "inputs.npz inputs/first.npz",
        chat_model.FOLDER / "config.json": "config.json",
        ENCODERS / "tall.png": "cat.jpg photos/tall/1.png photos/tall/2.png",
        ENCODERS / "wide.png": "photos/wide/1.png photos/wide/2.png",
        ROOT / "examples/activation/snake.cpp": "snake.cpp",
    }
    for source, names in copies.items():
        for name in names.split():
            shutil.copy(source, name)
    for name in ["notes.txt", "books/first.txt"]:
        Path(name).write_text("the cat sat on the mat. " * 40)
    Path("reviews.csv").write_text("text,stars\n" + "it is good,5\nit is bad,1\n" * 5)


class Regression(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).square().mean()


def names_that_examples_assume():
    images, ids = np.load(DIGITS / "inputs.npz")["image"], np.array([[2, 5, 7, 3], [2, 6, 8, 3]])
    tokens = {"input_ids": torch.from_numpy(ids), "attention_mask": torch.ones(2, 4, dtype=torch.int64)}
    batch = {"x": torch.ones(2, 4)}
    names = {own.__name__: own for own in [json, onnx, openai, schwann, torch, tritonclient]}
    names |= {"ids": ids, "mask": np.ones_like(ids), "types": np.zeros_like(ids), "image": images, "pixels": images[:1]}
    names |= {"inputs": {"image": images}, "texts": ["the cat"], "documents": ["the cat", "a dog"]}
    names |= {"module": Regression(4, 2), "example_inputs": batch, "example_batch": batch, "loader": [batch] * 2}
    config = hf.AutoConfig.from_pretrained(ENCODERS / "bert", max_position_embeddings=512)
    names |= {"bert": hf.AutoModel.from_config(config).eval(), "tokens": tokens, "other_tokens": tokens}
    names["scheduler"] = torch.optim.lr_scheduler.StepLR(torch.optim.SGD(names["module"].parameters()), 1)
    return names


def prepare(page, names):
    """What only this page takes for granted."""
    match page.stem:
        case "cli":
            np.savez("inputs.npz", image=names["image"][:64])
        case "custom-operators":
            runpy.run_path("examples/activation/mlp.py")
        case "running":
            names |= {
                "model": schwann.compile(models.perceptron(Path("x.onnx"))),
                "requests": [models.random(2, models.WIDTH)],
            }
        case "measuring":
            names["model"] = schwann.compile(ENCODERS / "bert")
            chat_model.copy(config={"max_position_embeddings": 2048}).joinpath("config.json").replace(
                "HuggingFaceTB/SmolLM2-360M-Instruct/config.json"
            )


@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))], ids=lambda page: page.stem)
def test_the_examples_run(page):
    if page.stem == "gpu" and not commands.report("ls")["gpus"]:
        not_tested("there is no GPU; run the tests through `scripts/lavapipe`")
    lay_out_files()
    prepare(page, names := names_that_examples_assume())
    port = None
    with contextlib.ExitStack() as servers:
        for language, text in examples(page):
            if language == "python":
                exec(text.replace(f"{HOST}:8000", f"{HOST}:{port}"), names)  # noqa: S102
                continue
            # An adapter that is software is only taken by its number.
            text = text.replace("--device gpu", "--device gpu:0")
            if text.startswith("schwann serve"):
                # Unlike an id, a folder is served under the last part of its name.
                served = [own if "=" in own else f"{own}={own}" for own in shlex.split(text, comments=True)[2:]]
                port = servers.enter_context(Server(*served, "model.onnx")).port
                continue
            text = re.sub(r"^mpiexec", shlex.join(jobs.MPIEXEC), text)
            text = re.sub(r"(?<!\S)schwann(?= )", shlex.join(commands.SCHWANN), text, count=1)
            result = commands.capture(["bash", "-c", text], input="the cat\n")
            assert result.returncode == 0, f"{text}\n{result.stderr}"
