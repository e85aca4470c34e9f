"""Files that earlier versions wrote, which never change. Rust's tests have more artifacts."""

import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import chat_model
import schwann
from commands import execute, succeeds

STORED = Path(__file__).parent / "stored"


def test_a_language_model_in_format_1():
    """It is `schwann compile tests/generation/chat --target avx2`."""
    stored, fresh = (schwann.LLM(path) for path in [STORED / "chat-format-1.schwann", chat_model.FOLDER])
    np.testing.assert_allclose(*(llm.logits(chat_model.tokens(40)) for llm in [stored, fresh]), atol=1e-4)
    question = [{"role": "user", "content": "the cat"}]
    assert stored.chat(question, max_tokens=12).text == fresh.chat(question, max_tokens=12).text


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
