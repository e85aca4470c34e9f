"""Speculative decoding changes no answer, and every front end chooses it and reports on it."""

import re
from pathlib import Path

import pytest

import chat_model
import commands
import schwann
from chat_model import FOLDER
from server import Server

CHECKPOINTS = Path(__file__).parent / "checkpoints"
# The miniature quotes nothing, but it falls into loops, and a long match makes lookup try.
PROMPTS = [chat_model.tokens(5), chat_model.tokens(200), [7, 8, 9] * 30]
LONG = {"max_tokens": 100, "ignore_eos": True}
SCHEMA = {"type": "array", "items": {"enum": ["the cat", "the dog"]}, "minItems": 12}
SETTINGS = [
    {"temperature": 0, "logprobs": 2},
    {"seed": 1, "temperature": 0.3, "top_p": 0.9, "outputs": 3, "logprobs": 0},
    {"temperature": 0, "repetition_penalty": 1.05, "frequency_penalty": 0.02},
    {"temperature": 0, "stop": ["ee", "a t"]},
    {"seed": 2, "json_schema": SCHEMA, "ignore_eos": False},
    {"beams": 2},
]


def answers(llm):
    alone = [llm.generate(prompt, **LONG | settings) for prompt in PROMPTS for settings in SETTINGS]
    return alone, [llm.generate_batch(PROMPTS, **LONG | settings) for settings in SETTINGS]


@pytest.mark.parametrize("options", [{}, {"weights": "int8", "prefix_cache": False}, {"cache_tokens": 320}])
def test_answers_are_those_without_drafts(options):
    plain = schwann.LLM(FOLDER, threads=1, draft="none", **options)
    expected = answers(plain)
    assert (plain.draft_stats().acceptance_rate, plain.draft_stats().tokens_per_step) == (None, 1)
    for draft in [None, FOLDER]:
        llm = schwann.LLM(FOLDER, threads=2, draft=draft, **options)
        assert answers(llm) == expected
        stats = llm.draft_stats()
        assert 100 < stats.accepted_tokens < stats.drafted_tokens
        assert stats.acceptance_rate == stats.accepted_tokens / stats.drafted_tokens


@pytest.mark.parametrize("name", ["gpt2", "bloom", "qwen3-sliding", "t5"])
def test_positions_biases_windows_and_encoders(name):
    folder, settings = CHECKPOINTS / name, {"max_tokens": 30, "ignore_eos": True, "temperature": 0, "logprobs": 1}
    expected = schwann.LLM(folder, draft="none").generate([5, 6, 7] * 4, **settings)
    llm = schwann.LLM(folder, draft=folder)
    assert llm.generate([5, 6, 7] * 4, **settings) == expected
    assert llm.draft_stats().accepted_tokens > 0


def test_a_stream_has_the_same_chunks():
    plain, drafting = (schwann.LLM(FOLDER, draft=draft) for draft in ["none", FOLDER])
    assert list(drafting.stream("the cat", **LONG)) == list(plain.stream("the cat", **LONG))
    assert drafting.draft_stats().tokens_per_step > 1.5


@pytest.mark.parametrize(
    ("draft", "words"),
    [
        ("mtp", "`mtp`) is not supported; give auto, none, ngram or"),
        ("ngrams", "`draft` cannot be `ngrams`"),
        ("", "`draft` cannot be ``"),
        ("perceptron.onnx", "is not a language model"),
    ],
)
def test_what_cannot_draft_is_refused(perceptron, draft, words):
    with pytest.raises(schwann.Error, match=re.escape(words)):
        schwann.LLM(FOLDER, draft=draft)


def test_a_draft_model_must_suit_the_model():
    def refusals(one, other):
        for model, draft in [(one, other), (other, one)]:
            with pytest.raises(schwann.Error) as raised:
                schwann.LLM(model, weights="int8", draft=draft)
            yield str(raised.value)

    found = " ".join([*refusals(FOLDER, CHECKPOINTS / "llama2"), *refusals(FOLDER, CHECKPOINTS / "t5")])
    assert all(words in found for words in ["is larger than the model", "its vocabulary", "encoder-decoder"]), found


def test_the_command_reports_its_acceptance():
    arguments = ["generate", FOLDER, "--prompt", "the cat", "--max-tokens", 60, "--ignore-eos"]
    plain, drafting = (commands.report(*arguments, "--draft", draft) for draft in ["none", FOLDER])
    assert plain["outputs"] == drafting["outputs"]
    assert plain["drafted_tokens"] == 0 < drafting["accepted_tokens"] <= drafting["drafted_tokens"]
    note = commands.execute(*arguments, "--draft", FOLDER).stderr
    assert re.search(rf"; accepted \d+% of {drafting['drafted_tokens']} draft tokens, for [\d.]+ tokens a step", note)


def test_the_server_reports_its_acceptance():
    with Server(FOLDER, "--draft", FOLDER) as server:
        answer = server.openai().completions.create(
            model="chat", prompt="the cat", max_tokens=60, temperature=0, extra_body={"ignore_eos": True}
        )
        drafted, accepted = (
            server.metric(f"{name}_tokens_total", model="chat") for name in ["draft", "accepted_draft"]
        )
    details = answer.usage.completion_tokens_details
    assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == (accepted, drafted - accepted)
    assert 0 < accepted < answer.usage.completion_tokens == 60


def test_only_language_models_take_a_draft(perceptron):
    with pytest.raises(TypeError, match="draft"):
        schwann.compile(perceptron, draft="ngram")
    result = commands.execute("serve", perceptron, "--port", 0, "--draft", "ngram")
    assert result.returncode == 2 and "`--draft` is for language models" in result.stderr


def test_a_profile_counts_verifying_as_decode():
    llm = schwann.LLM(FOLDER, draft="ngram")
    with schwann.Profiler() as profiler:
        llm.generate([7, 8, 9] * 30, **LONG)
    sections = profiler.report["sections"]
    assert llm.draft_stats().drafted_tokens > 0
    assert sum(section["runs"] for section in sections if section["phase"] == "prefill") == 1
