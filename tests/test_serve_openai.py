"""Chats and completions, through the `openai` package."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest

import chat_model
from server import ENCODERS, HELLO, Server, events

# The package has deprecated plain completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

NAME = "org/chat"
GREEDY = {"max_tokens": 12, "temperature": 0}
SCHEMA = {
    "type": "object",
    "properties": {"pet": {"enum": ["cat", "言語"]}, "tame": {"type": "boolean"}},
    "required": ["pet", "tame"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def server():
    with Server(f"{NAME}={chat_model.FOLDER}", chat_model.FOLDER, ENCODERS / "bert") as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    return server.openai()


def chat(client, messages=HELLO, **settings):
    return client.chat.completions.create(model=NAME, messages=messages, **settings)


def test_models_are_listed_under_all_their_names(client):
    assert [model.id for model in client.models.list()] == [NAME, "chat", "bert"]
    assert client.models.retrieve(NAME).id == NAME
    with pytest.raises(openai.NotFoundError, match="this server has `org/chat`") as caught:
        client.chat.completions.create(model="gpt-4o", messages=HELLO)
    assert caught.value.code == "model_not_found"


@pytest.mark.parametrize("limit", ["max_tokens", "max_completion_tokens"])
def test_a_chat_gets_the_models_answer(client, llm, limit):
    expected = llm.chat(HELLO, max_tokens=2)
    answer = chat(client, temperature=0, user="someone", **{limit: 2})
    [choice] = answer.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", expected.text, "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (expected.prompt_tokens, 2)


def test_parts_are_flattened_and_a_developer_is_the_system(client, llm):
    parts = [{"type": "text", "text": "the"}, {"type": "text", "text": "cat"}]
    expected = llm.chat([{"role": "system", "content": "the\ncat"}], **GREEDY)
    assert chat(client, [{"role": "developer", "content": parts}], **GREEDY).choices[0].message.content == expected.text


@pytest.mark.parametrize("include_usage", [False, True])
def test_a_stream_has_each_role_once_and_usage_on_request(client, include_usage):
    settings = {"n": 2, "seed": -5, "max_tokens": 20}
    whole = chat(client, **settings)
    chunks = list(chat(client, stream=True, stream_options={"include_usage": include_usage}, **settings))
    assert [chunk.usage for chunk in chunks if not chunk.choices or chunk.usage] == [whole.usage] * include_usage
    for choice in whole.choices:
        own = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert "".join(part.delta.content for part in own) == choice.message.content
        assert [part.delta.role for part in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + [choice.finish_reason]


def test_a_stream_ends_with_done(server):
    assert events(server.ask("/v1/completions", {"model": NAME, "prompt": "a", "stream": True})[1])[-1] == "[DONE]"


def test_sampling_settings_reach_the_model(client, llm):
    usual = {"seed": 7, "temperature": 1.5, "top_p": 0.9, "presence_penalty": 1, "frequency_penalty": -1}
    extra = {"top_k": 50, "min_p": 0.01, "repetition_penalty": 1.2, "ignore_eos": True}
    expected = llm.chat(HELLO, max_tokens=40, outputs=2, **usual, **extra)
    answer = chat(client, max_tokens=40, n=2, extra_body=extra, **usual)
    assert [choice.message.content for choice in answer.choices] == [expected.text, expected.alternatives[0].text]


@pytest.mark.parametrize("count", [-1, 0])
def test_a_top_k_below_one_is_no_limit(client, llm, count):
    answer = chat(client, max_tokens=20, seed=7, extra_body={"top_k": count})
    assert answer.choices[0].message.content == llm.chat(HELLO, max_tokens=20, seed=7, temperature=1).text


def test_a_stop_string_ends_the_text(client):
    settings = GREEDY | {"extra_body": {"ignore_eos": True}}
    text = chat(client, **settings).choices[0].message.content
    for stop in [text[4:6], ["never", text[4:6]]]:
        [choice] = chat(client, stop=stop, **settings).choices
        assert (choice.message.content, choice.finish_reason) == (text[: text.index(text[4:6])], "stop")


def test_logprobs_spell_out_the_answer(client, llm):
    settings = {"max_tokens": 30, "seed": 1}
    expected = llm.chat(HELLO, logprobs=2, json_schema={"const": "é 言"}, **settings)
    answer_format = {"type": "json_schema", "json_schema": {"name": "it", "schema": {"const": "é 言"}}}
    tokens = chat(client, logprobs=True, top_logprobs=2, response_format=answer_format, **settings).choices[0].logprobs
    assert b"".join(bytes(token.bytes) for token in tokens.content).decode() == '"é 言"'
    for token, right in zip(tokens.content, expected.logprobs, strict=True):
        assert token.logprob == pytest.approx(right.logprob)
        assert [top.logprob for top in token.top_logprobs] == pytest.approx([logprob for _, logprob in right.top])


def test_structured_output(client):
    answer_format = {"type": "json_schema", "json_schema": {"name": "pet", "strict": True, "schema": SCHEMA}}
    for choice in chat(client, response_format=answer_format, n=4).choices:
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)
    assert chat(client, response_format={"type": "json_object"}, max_tokens=4).choices[0].message.content[0] == "{"


@pytest.mark.parametrize("prompt", ["the cat", ["the cat", "言語"], [0, 5, 9], [[0, 5], [7]]])
def test_completions_take_texts_and_tokens(client, llm, prompt):
    prompts = [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else prompt
    expected = llm.generate_batch(prompts, max_tokens=16, seed=3, outputs=2, logprobs=1)
    expected = [output for first in expected for output in [first, *first.alternatives]]
    choices = client.completions.create(model="chat", prompt=prompt, seed=3, n=2, logprobs=1).choices
    assert [(choice.index, choice.text) for choice in choices] == list(enumerate(output.text for output in expected))
    for choice, output in zip(choices, expected, strict=True):
        assert choice.logprobs.token_logprobs == pytest.approx([token.logprob for token in output.logprobs])


def test_clients_at_once_get_their_own_answers(client, llm):
    def complete(length):
        stream = client.completions.create(model=NAME, prompt=chat_model.tokens(length), seed=length, stream=True)
        return "".join(chunk.choices[0].text for chunk in stream)

    lengths = range(3, 300, 19)
    with ThreadPoolExecutor(len(lengths)) as pool:
        texts = list(pool.map(complete, lengths))
    assert texts == [llm.generate(chat_model.tokens(length), seed=length, max_tokens=16).text for length in lengths]


@pytest.mark.parametrize("words", [600, 10**6])
@pytest.mark.parametrize("stream", [False, True])
def test_an_overflow_has_the_words_and_the_code(client, words, stream):
    with pytest.raises(openai.BadRequestError, match=r"prompt is too long.* \d+ tokens.* 512") as caught:
        chat(client, [{"role": "user", "content": "the " * words}], stream=stream)
    assert caught.value.code == "context_length_exceeded"


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
TOOL = {"type": "function", "function": {"name": "f"}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
REFUSALS = [
    ({"logit_bias": {"5": 100}}, "logit_bias"),
    ({"reasoning_effort": "low"}, "reasoning_effort"),
    ({"modalities": ["audio"]}, "modalities"),
    ({"n": 0}, "`n`"),
    ({"max_tokens": "many"}, "max_tokens"),
    ({"temperature": -1}, "temperature"),
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"stop": 5}, "stop"),
    ({"response_format": {"type": "yaml"}}, "response_format"),
    ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "cat"}}}}, "JSON schema"),
    ({"messages": []}, "conversation is empty"),
    ({"messages": [{"role": "user", "content": [IMAGE]}]}, "image_url"),
    ({"messages": [{"role": "cat", "content": ""}]}, 'unknown role "cat"'),
    ({"tools": [TOOL]}, "template ignores `tools`"),
    ({"messages": [{"role": "assistant", "tool_calls": [CALL]}]}, "template ignores `tool_calls`"),
    ({"model": "bert"}, "does not generate text"),
    ({"model": None}, "`model` is missing"),
]


@pytest.mark.parametrize(("fields", "cause"), REFUSALS)
def test_what_cannot_be_done_is_refused_by_name(server, fields, cause):
    status, body = server.ask("/v1/chat/completions", {"model": NAME, "messages": HELLO} | fields)
    assert (status, list(body["error"])) == (400, ["message", "type", "param", "code"])
    assert cause in body["error"]["message"]


@pytest.mark.parametrize("fields", [{"echo": True}, {"suffix": "."}, {"best_of": 3}, {"prompt": []}])
def test_completions_refuse_too(client, fields):
    with pytest.raises(openai.BadRequestError) as caught:
        client.completions.create(**{"model": NAME, "prompt": "a"} | fields)
    assert [caught.value.param] == list(fields)


def test_neutral_values_and_nulls_are_accepted(client):
    neutral = {"echo": False, "best_of": 1, "logit_bias": {}, "suffix": None, "stop": None, "top_p": 0}
    assert client.completions.create(model=NAME, prompt="a", max_tokens=1, **neutral).usage.completion_tokens == 1
