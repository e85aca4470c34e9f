"""Files that earlier versions wrote, which never change. Rust's tests have more artifacts."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import chat_model
import miniatures
import models
import schwann
from commands import execute, succeeds

STORED = Path(__file__).parent / "stored"


def test_a_language_model_in_format_1():
    """It is `schwann compile tests/generation/chat --target avx2`."""
    stored, fresh = (schwann.LLM(path) for path in [STORED / "chat-format-1.schwann", chat_model.FOLDER])
    np.testing.assert_allclose(*(llm.logits(chat_model.tokens(40)) for llm in [stored, fresh]), atol=1e-4)
    question = [{"role": "user", "content": "the cat"}]
    assert stored.chat(question, max_tokens=12).text == fresh.chat(question, max_tokens=12).text


def test_a_classifier_of_photos_in_format_1():
    """It is `schwann compile tests/encoders/resnet --target avx2`."""
    stored = schwann.load(STORED / "classifier-format-1.schwann").classify(miniatures.PHOTOS)
    fresh = schwann.compile(miniatures.FOLDER / "resnet").classify(miniatures.PHOTOS)
    assert [dict(own).keys() for own in stored] == [dict(own).keys() for own in fresh]
    miniatures.assert_close(miniatures.scores(stored), miniatures.scores(fresh))


def test_an_error_budget_in_format_1():
    """It adds two products in int8, of which the budget has kept the louder in int16."""
    model, x = schwann.load(STORED / "budget-format-1.schwann"), models.random(6, 64, seed=2)
    assert model.precision["wider_layers"] == {"loud": "int16"}
    accuracy = model.precision["accuracy"]
    assert (accuracy["max_error"], accuracy["worst_layers"][0]["layer"]) == (1e-3, "loud")
    exact = x @ (0.01 * models.random(64, 64, seed=0) + models.random(64, 64, seed=1))
    miniatures.assert_close(model.run({"x": x})["y"], exact, 1e-3)


def test_small_weights_in_format_1():
    model, run = schwann.load(STORED / "int4-format-1.schwann"), np.load(STORED / "int4-format-1.npz")
    assert model.precision["weights"] == "int4"
    miniatures.assert_close(model.run({"x": run["x"]})["y"], run["y"])


def test_control_flow_in_format_1():
    """A loop adds rows to a sequence, each by one of two branches, and the result gets a shape that is an input."""
    model, x = schwann.load(STORED / "control-format-1.schwann"), models.random(3, 4)
    for flag, function in [(True, np.negative), (False, np.abs)]:
        inputs = {"x": x, "count": np.array(2), "flag": np.array(flag), "shape": np.array([4, 2])}
        np.testing.assert_array_equal(model.run(inputs)["y"], function(x[:2]).reshape(4, 2))


@pytest.mark.parametrize("version", [1, 2])
def test_the_operators_that_format_2_renamed(version):
    """One ONNX model, whose inputs, outputs, axes and nodes are named after the operators of format 1."""
    model = schwann.load(STORED / f"renamed-format-{version}.schwann")
    boxes, scores = np.float32([[0, 0, 2, 2], [0, 0, 2, 3], [5, 5, 6, 6]]), np.float32([[[0.5, 0.9, 0.7]]])
    inputs = {"tick": boxes, "item": np.array(1), "cut": np.array([1, 2]), "shape": np.array([-1, 2]), "scores": scores}
    found = model.run(inputs)
    x = boxes + np.float32([1, 2, 3, 4])
    sums = np.cumsum(x, axis=0)
    np.testing.assert_array_equal(found["running"], sums)
    np.testing.assert_array_equal(found["collect"], sums)
    np.testing.assert_array_equal(found["measure"], np.concatenate([sums, x[1:], boxes]).reshape(-1, 2))
    np.testing.assert_array_equal(found["suppress"], [[0, 0, 1], [0, 0, 2]])
    assert found["length"] == 3
    assert ((found["noise"] >= 0) & (found["noise"] < 1)).all()
    assert (found["noise"] != model.run(inputs)["noise"]).any()


def test_a_training_checkpoint_in_format_1():
    """It is of this command, killed after its first epoch."""
    arguments = ["train", STORED.parent / "encoders/bert", "--data", STORED / "rows.csv", "--validation", 0]
    arguments += ["--batch-size", 2, "--epochs", 20, "--learning-rate", 1e-3, "--resume", "-o"]
    result = execute(*arguments, shutil.copytree(STORED / "training-format-1", "resumed"))
    assert result.returncode == 0 and "from update 3" in result.stderr, result.stderr
    succeeds(*arguments, "unbroken")
    resumed, unbroken = (load_file(f"{folder}/model.safetensors") for folder in ["resumed", "unbroken"])
    assert resumed.keys() == unbroken.keys()
    # The gradient of the keys' bias is only rounding, which Adam magnifies.
    for name in [name for name in resumed if not name.endswith("key.bias")]:
        np.testing.assert_allclose(resumed[name], unbroken[name], atol=1e-4, err_msg=name)


def test_a_run_in_format_1_keeps_reading_its_data_as_it_began():
    """Its recipe is of this command, under which `test` was no split and the tokenizer's settings did not count."""
    model = miniatures.copy("bert", {"tokenizer_config.json": {"do_lower_case": False}})
    for split in ["train", "test"]:
        Path("data", split).mkdir(parents=True)
        Path("data", split, "rows.csv").write_text((STORED / "rows.csv").read_text().replace("the", "The"))
    arguments = ["train", model, "--data", "data", "--validation", 0, "--batch-size", 4, "--resume", "-o", "run"]
    shutil.copytree(STORED / "training-format-1", "run")
    shutil.copy(STORED / "training-format-1-unsplit.json", "run/training.json")
    for _ in range(2):
        result = execute(*arguments)
        assert result.returncode == 0 and "8 examples" in result.stderr, result.stderr
