"""Miniatures of the benchmark suite's models, from PyTorch's exporter: right answers, and real fusion."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import commands
import schwann

FOLDER = Path(__file__).with_name("exported")
MASKS = {
    "full": lambda mask: mask,
    "right-padded": lambda mask: np.tril(mask, mask.shape[1] // 2),
    "left-padded": lambda mask: np.triu(mask, 1),
    "holes": lambda mask: mask * (np.arange(mask.shape[1]) % 2),
    "all zeros": lambda mask: mask * 0,
    "twos": lambda mask: mask * 2,
}


def error(name, model, inputs):
    (expected,) = onnxruntime.InferenceSession(FOLDER / f"{name}.onnx").run(None, inputs)
    actual = model.run(inputs)["y"]
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def kernels(name):
    return commands.report("inspect", FOLDER / f"{name}.onnx")["kernels"]


def profile(name):
    mask = (np.arange(9) < [[2], [5], [9]]).astype(np.int64)
    np.savez("inputs.npz", input_ids=mask, attention_mask=mask)
    return commands.report("profile", FOLDER / f"{name}.onnx", "--input", "inputs.npz", "--runs", 1)["sections"][0]


def text(model, batch, length):
    rng = np.random.default_rng(length)
    limits = {"input_ids": (0, 50), "token_type_ids": (0, 2), "attention_mask": (1, 2)}
    return {port.name: rng.integers(*limits[port.name], (batch, length)) for port in model.inputs}


@pytest.mark.parametrize("name", ["bert", "distilbert", "vit"])
def test_attention_norms_and_activations_are_fused(name):
    found = kernels(name)
    assert (found["attention"], found["layer_norm"], found["matmul+add+gelu"]) == (2, 5, 2)
    assert found["matmul+add+add"] == 4
    assert not any(kernel.startswith(("softmax", "reference")) for kernel in found)
    # The classifier's one sum counts the tokens that are not padding.
    assert sum(count for kernel, count in found.items() if kernel.startswith("reduce_sum")) == (name == "distilbert")


def test_a_classifier_skips_its_padding():
    shapes = [step["shape"] for step in profile("distilbert")["steps"] if step["kernel"] == "matmul+add+gelu"]
    assert [shape[:2] for shape in shapes] == [[1, 2 + 5 + 9], [3, 1]]


def test_convolutions_take_in_bias_shortcut_and_activation():
    found = kernels("resnet")
    assert (found["conv+add+max"], found["conv+add+add+max"], found["conv+add"]) == (7, 3, 2)
    assert not any(kernel.startswith(("add", "max", "reference")) for kernel in found)


@pytest.mark.parametrize("name", ["vit", "resnet"])
def test_images(name):
    image = np.random.default_rng(0).standard_normal((1, 3, 32, 32), np.float32)
    assert error(name, schwann.compile(FOLDER / f"{name}.onnx"), {"pixel_values": image}) < 1e-5


@pytest.mark.parametrize("name", ["bert", "distilbert"])
@pytest.mark.parametrize("mask", MASKS)
def test_any_batch_length_and_mask_from_one_artifact(name, mask):
    schwann.compile(FOLDER / f"{name}.onnx").save("model.schwann")
    model = schwann.load("model.schwann")
    for batch, length in [(1, 1), (1, 17), (5, 3), (3, 80)]:
        inputs = text(model, batch, length)
        inputs["attention_mask"] = MASKS[mask](inputs["attention_mask"])
        assert error(name, model, inputs) < 1e-5


def test_axes_that_share_a_name_may_still_broadcast():
    model = schwann.compile(FOLDER / "bert.onnx")
    inputs = text(model, 4, 6)
    assert error("bert", model, inputs | {"token_type_ids": inputs["token_type_ids"][:1]}) < 1e-5
    assert error("bert", model, inputs) < 1e-5


def test_inputs_that_the_model_cannot_take_are_named():
    model = schwann.compile(FOLDER / "bert.onnx")
    with pytest.raises(schwann.Error, match=r"`input_ids` \[1, 81\].*80"):
        model.run(text(model, 1, 81))
    with pytest.raises(schwann.Error, match="index 50 is out of range"):
        model.run(text(model, 1, 2) | {"input_ids": np.array([[1, 50]])})
