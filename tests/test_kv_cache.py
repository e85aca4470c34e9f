"""The types of a language model's KV cache."""

import numpy as np
import pytest

import chat_model
import commands
import schwann
from test_families import CHECKPOINTS, FAMILIES, IDS, error, source_of

LLAMA = CHECKPOINTS / "llama3"
SHORT = {"max_tokens": 12, "ignore_eos": True}


def logits(model, **options):
    return schwann.LLM(model, **options).logits(IDS["tokens"])


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_takes_an_int8_cache(name):
    found = schwann.LLM(CHECKPOINTS / name, kv_cache="int8").logits(IDS["tokens"], **source_of(name))
    assert 1e-5 < error(found, np.load(CHECKPOINTS / name / "logits.npy")) < 3e-2


def test_the_default_follows_the_weights():
    assert np.array_equal(logits(LLAMA), logits(LLAMA, kv_cache="f32"))
    quantized = logits(LLAMA, weights="int8")
    assert np.array_equal(quantized, logits(LLAMA, weights="int8", kv_cache="bf16"))
    assert not np.array_equal(quantized, logits(LLAMA, weights="int8", kv_cache="f32"))


def test_an_artifact_keeps_the_type_until_another_is_given():
    commands.succeeds("compile", LLAMA, "--kv-cache", "int8", "-o", "llama.schwann")
    assert np.array_equal(logits("llama.schwann"), logits(LLAMA, kv_cache="int8"))
    assert np.array_equal(logits("llama.schwann", kv_cache="f32"), logits(LLAMA))


@pytest.mark.parametrize("kv_cache", ["bf16", "int8"])
@pytest.mark.parametrize("settings", [{}, {"beams": 3}])
def test_answers_depend_on_neither_the_batch_nor_the_threads(kv_cache, settings):
    prompts = [chat_model.tokens(3), chat_model.tokens(300), chat_model.tokens(290) + [9, 9]]
    options = {"kv_cache": kv_cache, "auto_cast": "matmult"}
    llm = schwann.LLM(chat_model.FOLDER, threads=1, prefix_cache=False, **options)
    alone = [llm.generate(prompt, **SHORT, **settings) for prompt in prompts]
    assert schwann.LLM(chat_model.FOLDER, **options).generate_batch(prompts, **SHORT, **settings) == alone


def test_ranks_split_an_int8_cache():
    assert error(logits(LLAMA, kv_cache="int8", tp_degree=2), logits(LLAMA, kv_cache="int8")) < 1e-2


def test_a_wrong_use_is_a_clear_error(perceptron):
    with pytest.raises(schwann.Error, match="choose one of f32, bf16, int8"):
        schwann.LLM(LLAMA, kv_cache="q8_0")
    with pytest.raises(schwann.Error, match="only a language model has a KV cache"):
        schwann.compile(perceptron, kv_cache="int8")
