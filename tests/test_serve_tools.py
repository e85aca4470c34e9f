"""Tool calls, with a template that takes tools and with models that recite a reply."""

import json
import shutil

import jsonschema
import ml_dtypes
import numpy as np
import openai
import pytest

import chat_model
from server import HELLO, Server

TEMPLATE = """\
{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}
{% for message in messages %}{{ message.content }}{% endfor %}
{% if show is defined %}{{ raise_exception(messages | tojson) }}{% endif %}
{% for message in messages %}{% for call in message.tool_calls %}{{ call.id }}{% endfor %}{% endfor %}
{% if think is defined %}<think>
{% endif %}"""

PET = {
    "$defs": {"Kind": {"enum": ["cat", "dog"]}},
    "properties": {"kind": {"$ref": "#/$defs/Kind"}},
    "required": ["kind"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": function} for function in [{"name": "rest"}, {"name": "feed", "parameters": PET}]
]
FEED = '{"name": "feed", "arguments": {"kind": "cat"}}'
SPECIAL = ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"]
DRAFT = '<tool_call>{"name": "rest", "arguments": {}}</tool_call>'
REPLIES = {
    "hermes": ["One moment.\n", "<tool_call>", FEED, "</tool_call>"],
    "llama": [FEED.replace("arguments", "parameters")],
    "mistral": ["One moment.", "[TOOL_CALLS]", "feed", "[ARGS]", '{"kind": "cat"}'],
    "thinker": ["[THINK]", DRAFT, "[/THINK]", "<tool_call>", FEED],
    "prompted": [DRAFT, "</think>", "<tool_call>", FEED],
    "talker": ["No ", "<tools> needed."],
}
FIRST_SPARE_TOKEN, END = 290, 1


def with_tools(folder):
    shutil.copytree(chat_model.FOLDER, folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def reciting(folder, pieces):
    """Each piece becomes a token. The layers add nothing, so a token's embedding alone chooses the next."""
    tokenizer = json.loads((with_tools(folder) / "tokenizer.json").read_text())
    tokens = range(FIRST_SPARE_TOKEN, FIRST_SPARE_TOKEN + len(pieces))
    for token, piece in zip(tokens, pieces, strict=True):
        added = {"id": token, "content": piece, "special": piece in SPECIAL}
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | added)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))

    file = bytearray((folder / "model.safetensors").read_bytes())
    start = 8 + int.from_bytes(file[:8], "little")
    header, values = json.loads(file[8:start]), np.frombuffer(file, ml_dtypes.bfloat16, offset=start)
    embedding, norm, head = (
        values[header[name]["data_offsets"][0] // 2 : header[name]["data_offsets"][1] // 2].reshape(-1, 16)
        for name in ["model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"]
    )
    values[:], norm[:], embedding[:FIRST_SPARE_TOKEN, 0] = 0, 1, 1
    embedding[tokens, range(1, len(pieces) + 1)] = 1
    head[[*tokens, END], range(len(pieces) + 1)] = 50
    (folder / "model.safetensors").write_bytes(file)
    return folder


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    root = tmp_path_factory.mktemp("tools")
    with Server(
        with_tools(root / "free"), *(reciting(root / name, reply) for name, reply in REPLIES.items())
    ) as server:
        yield server.openai().chat.completions


def calls(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or []]


@pytest.mark.parametrize("model", ["hermes", "llama", "mistral"])
def test_calls_are_found_whole_and_streamed(chats, model):
    request = {"model": model, "messages": HELLO, "tools": TOOLS}
    with chats.stream(**request) as stream:
        streamed = stream.get_final_completion()
    for answer in [chats.create(**request), streamed]:
        [choice] = answer.choices
        assert (calls(choice), choice.finish_reason) == ([("feed", {"kind": "cat"})], "tool_calls")
        assert (choice.message.content or None) == (None if model == "llama" else "One moment.")


@pytest.mark.parametrize(("model", "arguments"), [("thinker", {}), ("prompted", {"think": True})])
def test_a_call_in_a_thought_is_text(chats, model, arguments):
    request = {"model": model, "messages": HELLO, "tools": TOOLS, "extra_body": {"chat_template_kwargs": arguments}}
    [choice] = chats.create(**request).choices
    assert (choice.message.content, calls(choice)) == ("".join(REPLIES[model][:-2]), [("feed", {"kind": "cat"})])
    [unfinished] = chats.create(**request, max_tokens=len(REPLIES[model]) - 3).choices
    assert DRAFT in unfinished.message.content and calls(unfinished) == []


def test_a_forced_call_is_no_thought(chats):
    thinking = {"chat_template_kwargs": {"think": True}}
    answer = chats.create(model="free", messages=HELLO, tools=TOOLS, tool_choice="required", extra_body=thinking)
    assert len(calls(answer.choices[0])) == 1


@pytest.mark.parametrize(("model", "settings"), [("talker", {}), ("hermes", {"tool_choice": "none"})])
def test_other_replies_stay_text(chats, model, settings):
    [choice] = chats.create(model=model, messages=HELLO, tools=TOOLS, **settings).choices
    assert (choice.message.content, calls(choice), choice.finish_reason) == ("".join(REPLIES[model]), [], "stop")


@pytest.mark.parametrize("tool_choice", ["required", {"type": "function", "function": {"name": "feed"}}])
def test_a_call_can_be_forced(chats, tool_choice):
    answer = chats.create(
        model="free", messages=HELLO, tools=TOOLS, tool_choice=tool_choice, n=24, seed=1, temperature=9
    )
    made = [call for choice in answer.choices for call in calls(choice)]
    assert len(made) == 24 and {name for name, _ in made} == (
        {"feed", "rest"} if tool_choice == "required" else {"feed"}
    )
    for name, arguments in made:
        jsonschema.validate(arguments, PET if name == "feed" else {"maxProperties": 0})


def test_with_a_response_format_a_reply_is_a_call_or_follows_it(chats):
    answer_format = {"type": "json_schema", "json_schema": {"name": "pet", "schema": PET | {"type": "object"}}}
    settings = {"tools": TOOLS, "response_format": answer_format, "n": 24, "seed": 1, "temperature": 9}
    choices = chats.create(model="free", messages=HELLO, **settings).choices
    texts = [choice.message.content for choice in choices if not calls(choice)]
    assert 0 < len(texts) < 24 and all(json.loads(text)["kind"] in ["cat", "dog"] for text in texts)


def test_earlier_calls_and_their_results_reach_the_template(chats):
    reply = chats.create(model="llama", messages=HELLO, tools=TOOLS).choices[0].message
    result = {"role": "tool", "content": "<fed>", "tool_call_id": reply.tool_calls[0].id}
    request = {"model": "talker", "messages": [reply.model_dump(), result], "tools": TOOLS}
    assert chats.create(**request).choices[0].finish_reason == "stop"

    call = {
        "id": result["tool_call_id"],
        "function": {"arguments": {"kind": "cat"}, "name": "feed"},
        "type": "function",
    }
    with pytest.raises(openai.BadRequestError) as caught:
        chats.create(**request, extra_body={"chat_template_kwargs": {"show": True}})
    shown = caught.value.body["message"]
    seen = json.loads(shown[shown.index("[") : shown.rindex("]") + 1])
    assert seen == [{"role": "assistant", "content": "", "tool_calls": [call]}, result]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "only be functions"),
        ({"tools": [{"type": "function", "function": {"name": "f", "strict": True}}]}, "`strict`"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "f"}}}, "`tool_choice`"),
        ({"tool_choice": "required"}, "`tool_choice`"),
    ],
)
def test_refusals(chats, settings, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        chats.create(model="free", messages=HELLO, **settings)
