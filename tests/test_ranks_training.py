"""Training on several ranks, against the same on one."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import transformers as hf
from safetensors.numpy import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import chat_model
from commands import SCHWANN, TIMEOUT, execute, report, succeeds
from jobs import MPIEXEC, TRANSPORTS, job_succeeds, process_of, schwann_job
from test_train_command import CHECKPOINTS, ENCODERS, opened, photos, table, without_dropout  # noqa: F401

# The ranks of each, and its flags.
LAYOUTS = {
    "data": (2, "--dp-degree 2"),
    "zero1": (2, "--dp-degree 2 --zero1"),
    "tensor": (2, "--tp-degree 2"),
    "sequence": (2, "--tp-degree 2 --sequence-parallel"),
    "pipeline": (2, "--pp-degree 2"),
    "tensor+data+zero1": (4, "--tp-degree 2 --dp-degree 2 --zero1"),
    "tensor+pipeline": (4, "--tp-degree 2 --pp-degree 2"),
}
EVERYTHING = "--tp-degree 2 --pp-degree 2 --dp-degree 2 --zero1 --sequence-parallel"


def write_neox(folder, **changes):
    """The arguments of 20 updates on a text, the last of each epoch a short one."""
    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 4, "num_attention_heads": 6}
    vocabulary = json.loads((chat_model.FOLDER / "config.json").read_text())["vocab_size"]
    hf.GPTNeoXConfig(**sizes | changes, vocab_size=vocabulary).save_pretrained(folder)
    words = ["the cat", "a dog", "one two three", "is good.", "four five"]
    (folder / "text.txt").write_text(" ".join(np.random.default_rng(0).choice(words, 700)))
    data = [folder / "config.json", "--data", folder / "text.txt", "--preprocessor", chat_model.FOLDER]
    return [
        "train",
        *data,
        "--max-length",
        15,
        "--batch-size",
        5,
        "--accumulation",
        3,
        "--epochs",
        1,
        "--learning-rate",
        0.01,
    ]


def losses(folder):
    return np.array([event.value for event in EventAccumulator(f"{folder}/logs").Reload().Scalars("train/loss")])


def assert_same_weights(first, second, tolerance=2e-3):
    ours, theirs = (load_file(f"{folder}/model.safetensors") for folder in [first, second])
    assert ours.keys() == theirs.keys()
    flat = [np.concatenate([own[name].ravel() for name in ours]) for own in [ours, theirs]]
    assert np.linalg.norm(flat[0] - flat[1]) <= tolerance * np.linalg.norm(flat[1])


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """The arguments, the folder and the report of a run on one rank."""
    folder = tmp_path_factory.mktemp("neox")
    arguments = write_neox(folder)
    found = report(*arguments, "-o", folder / "out")
    course = losses(folder / "out")
    assert len(course) >= 20 and course[19] < 0.8 * course[0]
    return arguments, folder / "out", found


def assert_follows(found, alone):
    _, folder, expected = alone
    np.testing.assert_allclose(losses("out"), losses(folder), rtol=1e-3)
    assert found["validation"]["loss"] == pytest.approx(expected["validation"]["loss"], rel=1e-3)
    assert_same_weights("out", folder)


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_job_follows_one_rank(alone, layout, transport):
    ranks, flags = LAYOUTS[layout]
    found = json.loads(schwann_job(ranks, *alone[0], *flags.split(), "-o", "out", "--json", transport=transport))
    assert_follows(found, alone)
    if layout == "tensor":
        assert found["weight_bytes"] < 0.6 * alone[2]["weight_bytes"]
    if layout == "zero1":
        assert found["optimizer_bytes"] < 0.55 * alone[2]["optimizer_bytes"]
        opened(hf.AutoModelForCausalLM, "out")


@pytest.mark.parametrize(
    "flags",
    [EVERYTHING, "--tp-degree 4 --checkpointing", "--pp-degree 3 --checkpointing", "--dp-degree 5", "--tp-degree 7"],
)
def test_ranks_of_one_process_follow_one_rank(alone, flags):
    assert_follows(report(*alone[0], *flags.split(), "-o", "out"), alone)


@pytest.mark.parametrize(
    ("changes", "recipe", "flags"),
    [
        ({"tie_word_embeddings": True}, "--optimizer lamb", EVERYTHING),
        ({"hidden_dropout": 0.2, "attention_dropout": 0.2}, "", "--tp-degree 2 --sequence-parallel --pp-degree 2"),
        ({}, "--auto-cast-type fp16 --optimizer sgd --max-grad-norm 0", "--dp-degree 2 --pp-degree 2"),
        (
            {},
            "--freeze gpt_neox.embed --freeze gpt_neox.layers --max-grad-norm 0",
            "--pp-degree 3 --dp-degree 2 --zero1",
        ),
    ],
    ids=["tied weights and LAMB", "dropout", "loss scaling", "frozen stages"],
)
def test_recipes(changes, recipe, flags):
    arguments = [*write_neox(Path("neox"), **changes), *recipe.split()]
    succeeds(*arguments, "-o", "alone")
    succeeds(*arguments, *flags.split(), "-o", "out")
    np.testing.assert_allclose(losses("out"), losses("alone"), rtol=1e-3)
    assert_same_weights("out", "alone")


@pytest.mark.parametrize("name", ["bloom", "gpt2", "gptj", "llama3", "opt-post-norm", "qwen3-sliding"])
def test_other_language_models(name):
    model = without_dropout(CHECKPOINTS / name)
    words = {"type": "WordLevel", "vocab": {str(id): id for id in range(24)}, "unk_token": "0"}
    (model / "tokenizer.json").write_text(json.dumps({"model": words, "pre_tokenizer": {"type": "Whitespace"}}))
    Path("text.txt").write_text(" ".join(map(str, np.random.default_rng(0).integers(3, 24, 200))))
    assert_everything_follows(model, "--data", "text.txt", "--max-length", 9)


def assert_everything_follows(*arguments, flags=EVERYTHING):
    arguments = [
        "train",
        *arguments,
        "--optimizer",
        "sgd",
        "--learning-rate",
        0.02,
        "--batch-size",
        2,
        "--accumulation",
        2,
    ]
    found, expected = report(*arguments, *flags.split(), "-o", "out"), report(*arguments, "-o", "alone")
    np.testing.assert_allclose(losses("out"), losses("alone"), rtol=1e-3)
    assert found["validation"]["loss"] == pytest.approx(expected["validation"]["loss"], rel=1e-3)
    assert found["validation"]["accuracy"] == expected["validation"]["accuracy"]
    assert_same_weights("out", "alone", 1e-4)


def test_a_classifier_of_texts(table):  # noqa: F811
    assert_everything_follows(without_dropout(ENCODERS / "bert"), "--data", table, "--validation", table)


@pytest.mark.parametrize(("name", "flags"), [("vit", EVERYTHING), ("resnet", "--pp-degree 3")])
def test_a_classifier_of_images(name, flags, photos):  # noqa: F811
    assert_everything_follows(without_dropout(ENCODERS / name), "--data", photos, "--validation", 0.3, flags=flags)


@pytest.mark.parametrize(
    ("blow", "message"), [(signal.SIGKILL, "BAD TERMINATION"), (signal.SIGSTOP, "rank 1 sent nothing")]
)
def test_a_rank_that_dies_or_hangs_ends_the_job_which_resumes_under_another_layout(alone, blow, message):
    arguments = [*map(str, alone[0]), "-o", "out", "--save-every", "1"]
    command = [*MPIEXEC, "-n", "2", *SCHWANN, *arguments, "--tp-degree", "2"]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=os.environ | {"SCHWANN_RANK_TIMEOUT": "5"}, **streams) as job:
        while not Path("out/training-state.safetensors").exists() and job.poll() is None:
            time.sleep(0.001)
        os.kill(process_of(job, 1), blow)
        assert message in job.communicate(timeout=TIMEOUT)[0] and job.returncode != 0
    shutil.rmtree("out/logs")
    result = execute(*arguments, "--resume", "--pp-degree", 2, "--dp-degree", 2, "--zero1")
    assert result.returncode == 0 and "from update" in result.stderr
    np.testing.assert_allclose(losses("out"), losses(alone[1])[-len(losses("out")) :], rtol=1e-3)
    assert_same_weights("out", alone[1])
    assert len([*Path("out").glob("training-state*")]) == 4


def test_a_loss_that_is_not_finite_stops_all_ranks(alone):
    arguments = [*alone[0][:-1], 1e30, "--max-grad-norm", 0, "--optimizer", "sgd", *EVERYTHING.split(), "-o", "out"]
    result = execute(*arguments)
    assert result.returncode == 1 and "is not finite" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--zero1", "there is only one"),
        ("--sequence-parallel", "there is only one"),
        ("--dp-degree 6", "raise `--batch-size`"),
        ("--pp-degree 40", "too few for 40 stages"),
    ],
)
def test_a_layout_that_makes_no_sense(alone, flags, message):
    result = execute(*alone[0], *flags.split(), "-o", "out")
    assert result.returncode != 0 and message in result.stderr


def test_calc_agrees_with_a_run(alone):
    flags = ["--tp-degree", 2, "--dp-degree", 2, "--zero1"]
    [stage] = report("calc", alone[0][1], "--train", "--length", 15, *flags)["stages"]
    found = report(*alone[0], *flags, "-o", "out")
    assert (stage["weight_bytes"], stage["optimizer_bytes"]) == (found["weight_bytes"], found["optimizer_bytes"])
    [stage] = report("calc", alone[0][1], "--train", "--length", 15, "--dp-degree", 2)["stages"]
    assert stage["sent_bytes"] == pytest.approx(stage["weight_bytes"], rel=1e-3)


@pytest.mark.parametrize(("ranks", "transport"), [(2, "shared memory"), (4, "tcp")])
def test_the_trainer_follows_pytorch(ranks, transport):
    script = Path(__file__).with_name("trainer_job.py")
    assert job_succeeds(ranks, sys.executable, script, transport=transport).count("follows") == ranks
