"""What `schwann.LLM` answers."""

import json
import re

import jsonschema
import numpy as np
import pytest

import chat_model
import schwann

CASES = [json.loads(line) for line in (chat_model.TESTS / "generation/expected.jsonl").read_text().splitlines()]
T5 = chat_model.TESTS / "checkpoints/flan-t5"
ENDLESS = {"max_tokens": 60, "ignore_eos": True}


def outputs(completion):
    return [completion, *completion.alternatives]


@pytest.mark.parametrize("case", CASES)
def test_tokens_are_those_of_transformers(case):
    llm = schwann.LLM(chat_model.TESTS / case["model"], threads=1)
    assert llm.tokenize(case["prompt"]) == case["prompt_ids"]
    completion = llm.generate(case["prompt"], **case["settings"])
    assert [output.token_ids for output in outputs(completion)] == case["outputs"]
    assert completion.prompt_tokens == len(case["prompt_ids"])


def test_logits_are_those_of_transformers():
    ids = json.loads((T5.parent / "tokens.json").read_text())
    for folder, source in [(T5.parent / "llama2", None), (T5, ids["source"])]:
        logits = schwann.LLM(folder).logits(np.array(ids["tokens"]), source=source)
        np.testing.assert_allclose(logits, np.load(folder / "logits.npy"), atol=1e-4, strict=True)
    with pytest.raises(schwann.Error, match="`source`"):
        schwann.LLM(T5).logits([0])


def test_logprobs_are_the_models_own(llm):
    prompt = llm.tokenize("the cat")
    completion = llm.generate(prompt, logprobs=3, temperature=2, seed=1, presence_penalty=1, **ENDLESS)
    logits = llm.logits(prompt + completion.token_ids)[len(prompt) - 1 : -1]
    rows = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    for token, found, row in zip(completion.token_ids, completion.logprobs, rows, strict=True):
        assert found.logprob == pytest.approx(row[token], abs=1e-4)
        assert found.top == [(best, pytest.approx(row[best], abs=1e-4)) for best in np.argsort(-row)[:3]]


@pytest.mark.parametrize("seed", range(5))
def test_chunks_join_to_the_full_decode(llm, seed):
    chunks = list(llm.stream("the", temperature=5, seed=seed, max_tokens=300, ignore_eos=True))
    text = "".join(chunk.text for chunk in chunks)
    assert text == llm.detokenize([token for chunk in chunks for token in chunk.token_ids])
    assert re.search("[\x80-\ufffc]", text), "some character spans tokens"
    assert [chunk.finish for chunk in chunks] == [None] * 299 + ["length"]


def test_any_end_token_ends_the_answer(llm):
    tokens = llm.generate("the cat", **ENDLESS).token_ids
    ending = schwann.LLM(chat_model.copy(generation_config={"eos_token_id": [295, tokens[2], 294]}))
    end = tokens.index(tokens[2])
    for stop in [None, "absent"]:
        completion = ending.generate("the cat", stop=stop)
        assert (completion.token_ids, completion.finish) == (tokens[: end + 1], "stop")
        assert completion.text == llm.detokenize(tokens[:end])


def test_none_of_a_stop_string_is_streamed(llm):
    settings = {"temperature": 3, "seed": 1, **ENDLESS}
    whole = llm.generate("the", **settings).text
    stop = whole[20:28]
    chunks = list(llm.stream("the", stop=["absent", stop], **settings))
    assert "".join(chunk.text for chunk in chunks) == whole[: whole.index(stop)]
    assert chunks[-1].finish == "stop"
    assert llm.generate("the", stop=whole[-3:] + "more", **settings).text == whole, "a mere start of one comes out"


def test_there_is_exactly_one_bos(llm):
    messages = [{"role": "user", "content": "the cat"}]
    for prompt in [messages, "the cat", "<s>the cat"]:
        assert llm.tokenize(prompt)[0] == chat_model.BOS and llm.tokenize(prompt).count(chat_model.BOS) == 1
    assert llm.chat(messages, **ENDLESS) == llm.generate(llm.tokenize(messages), **ENDLESS)


def test_a_seed_fixes_every_output(llm):
    first, again, other = [llm.generate("the", outputs=3, seed=seed, **ENDLESS) for seed in [1, 1, 2]]
    assert first == again
    unseeded = [llm.generate("the", temperature=1, **ENDLESS) for _ in range(2)]
    assert len({tuple(output.token_ids) for output in outputs(first) + outputs(other) + unseeded}) == 8
    assert first.token_ids == llm.generate("the", seed=1, **ENDLESS).token_ids


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty"])
def test_a_large_penalty_forbids_repeats(llm, penalty):
    assert len(set(llm.generate("the", **ENDLESS).token_ids)) < 60
    assert len(set(llm.generate("the", **ENDLESS, **{penalty: 1000}).token_ids)) == 60


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


@pytest.mark.parametrize(
    "schema",
    [
        closed(name={"type": "string", "maxLength": 6}, alive={"type": "boolean"}, kind={"enum": ["言語", None]}),
        {"type": "integer", "minimum": -5, "maximum": 120},
        {"type": "array", "items": {"type": "string", "pattern": "^[a-c]{2}é$"}, "minItems": 1, "maxItems": 3},
        {"$defs": {"bit": {"enum": [0, 1]}}, "anyOf": [closed(bit={"$ref": "#/$defs/bit"}), {"type": "null"}]},
    ],
)
def test_outputs_keep_to_their_schema(llm, schema):
    for output in outputs(llm.generate("the", json_schema=schema, outputs=12, temperature=2, seed=1)):
        assert output.finish == "stop"
        jsonschema.validate(json.loads(output.text), schema)


@pytest.mark.parametrize("beams", [1, 2])
def test_an_answer_ends_with_the_context(llm, beams):
    completion = llm.generate(chat_model.tokens(chat_model.CONTEXT - 2), ignore_eos=True, beams=beams)
    assert (len(completion.token_ids), completion.finish) == (3, "length")


def test_an_artifact_is_self_contained(llm):
    llm.save("chat.schwann")
    messages = [{"role": "user", "content": "the cat"}]
    assert schwann.LLM("chat.schwann").chat(messages, **ENDLESS) == llm.chat(messages, **ENDLESS)


def test_token_ids_need_no_tokenizer(llm):
    bare = schwann.LLM(chat_model.copy(tokenizer=None))
    completion = bare.generate([5, 6], **ENDLESS)
    assert (completion.text, completion.token_ids) == ("", llm.generate([5, 6], **ENDLESS).token_ids)
    for prompt, settings in [("the", {}), ([5], {"stop": "a"}), ([5], {"json_schema": {}})]:
        with pytest.raises(schwann.Error, match="no tokenizer"):
            bare.generate(prompt, **settings)


def test_a_damaged_tokenizer_is_refused():
    with pytest.raises(schwann.Error, match="tokenizer cannot be used"):
        schwann.LLM(chat_model.copy(tokenizer={"model": 5}))


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        (chat_model.tokens(600), "600 tokens.*512"),
        ([], "no tokens"),
        ([296], "token 296"),
        ([-1], "token id"),
        ([1.0], "token id"),
        (["the", "cat"], "token id"),
        (b"the", "must be a str"),
        (None, "must be a str"),
        ("\ud800", "surrogates"),
        ([{"role": "user"}], "`content`"),
        ([{"role": "user", "content": None}], "`content` must be a str"),
        ([{"role": "wizard", "content": ""}], 'unknown role "wizard"'),
        ([{"role": "tool", "content": ""}], "template fails.*unknown role tool"),
    ],
)
def test_a_bad_prompt_is_refused(llm, prompt, cause):
    with pytest.raises(schwann.Error, match=cause):
        llm.stream(prompt)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_p": 0}, "top_p"),
        ({"top_k": 0}, "top_k"),
        ({"min_p": 2}, "min_p"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"ignore_eos": "no"}, "a bool"),
        ({"stop": [""]}, "empty"),
        ({"outputs": 10**9}, "outputs"),
        ({"beams": 2, "outputs": 3}, "no more than there are beams"),
        ({"beams": 2, "temperature": 1}, "sampling"),
        ({"length_penalty": 2}, "beams"),
        ({"json_schema": "{"}, "not JSON"),
        ({"json_schema": {"type": "cat"}}, "cat"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json_schema": {}, "ignore_eos": True}, "ignore_eos"),
    ],
)
def test_a_bad_setting_is_refused(llm, settings, cause):
    with pytest.raises(schwann.Error, match=cause):
        llm.stream("the", **settings)


def test_an_unknown_keyword_is_refused(llm):
    with pytest.raises(TypeError, match="max_new_tokens"):
        llm.generate("the", max_new_tokens=5)
