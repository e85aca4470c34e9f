"""Every family of language models, compiled, against the logits that transformers gave for its miniature."""

import json
from pathlib import Path

import numpy as np
import pytest

import schwann

CHECKPOINTS = Path(__file__).parent / "checkpoints"
IDS = json.loads((CHECKPOINTS / "tokens.json").read_text())
FAMILIES = sorted(path.parent.name for path in CHECKPOINTS.glob("*/config.json"))


def source_of(name):
    return {"source": IDS["source"]} if "t5" in name else {}


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("name", FAMILIES)
def test_logits(name):
    logits = schwann.LLM(CHECKPOINTS / name).logits(IDS["tokens"], **source_of(name))
    assert error(logits, np.load(CHECKPOINTS / name / "logits.npy")) < 1e-5


@pytest.mark.parametrize("name", FAMILIES)
def test_decoding_follows_the_logits_of_a_prompt(name):
    llm = schwann.LLM(CHECKPOINTS / name)
    source = source_of(name)
    prompt, start = (IDS["source"], [0]) if source else (IDS["tokens"][:10],) * 2
    written = list(llm.generate(prompt, max_tokens=30, temperature=0, ignore_eos=True).token_ids)
    assert llm.logits(start + written[:-1], **source)[-30:].argmax(axis=1).tolist() == written


# A quantized file is multiplied in int16, and has a cache of bfloat16.
@pytest.mark.parametrize(
    ("file", "tolerance"),
    [("llama2", 1e-5), ("llama3", 1e-5), ("mistral", 1e-5), ("qwen2-00001-of-00002", 1e-5), ("qwen3", 2e-2)],
)
def test_gguf(file, tolerance):
    logits = schwann.LLM(CHECKPOINTS / f"gguf/{file}.gguf").logits(IDS["tokens"])
    assert error(logits, np.load(CHECKPOINTS / f"gguf/{file.split('-')[0]}.npy")) < tolerance
