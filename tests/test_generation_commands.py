"""`schwann generate` and `schwann chat`."""

import json
import re
import subprocess
from pathlib import Path

import pytest

import chat_model
import commands
from chat_model import FOLDER

PRINTABLE = {"type": "string", "pattern": "^[a-zé]{5}$"}


@pytest.fixture
def printable():
    """Arguments that keep the model's babble free of characters that would be escaped."""
    Path("schema.json").write_text(json.dumps(PRINTABLE))
    return ["--json-schema", "schema.json"]


def test_generate_prints_the_text_and_then_its_speed(llm, printable):
    result = commands.execute("generate", FOLDER, "--prompt", "the cat", "--chat", *printable)
    assert result.stdout == llm.chat([{"role": "user", "content": "the cat"}], json_schema=PRINTABLE).text + "\n"
    assert re.fullmatch(r"Read \d+ tokens at [\d.]+ tokens/s, wrote \d+ at [\d.]+ tokens/s\n", result.stderr)


def test_control_characters_are_escaped():
    text = commands.succeeds("generate", FOLDER, "--prompt", "the", "--ignore-eos", "--temperature", 9, "--seed", 1)
    assert "\\u001" in text and not re.search("[\x0b-\x1f]", text)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 3, "top_k": 40, "top_p": 0.9, "min_p": 0.05, "seed": 4, "outputs": 2, "logprobs": 1},
        {"repetition_penalty": 1.2, "presence_penalty": -0.5, "frequency_penalty": 0.3, "stop": "e"},
        {"beams": 3, "length_penalty": 0},
    ],
)
def test_the_options_are_those_of_python(llm, settings):
    options = [word for name, value in settings.items() for word in (f"--{name.replace('_', '-')}", value)]
    report = commands.report("generate", FOLDER, "--prompt", "the cat", "--max-tokens", 30, *options)
    first = llm.generate("the cat", max_tokens=30, **settings)
    for found, right in zip(report["outputs"], [first, *first.alternatives], strict=True):
        assert (found["text"], found["token_ids"], found["finish"]) == (right.text, right.token_ids, right.finish)
        logprobs = [token["logprob"] for token in found.get("logprobs", [])]
        assert logprobs == pytest.approx([token.logprob for token in right.logprobs])


def test_ids_go_in_and_out_of_a_compiled_checkpoint(llm):
    commands.succeeds("compile", chat_model.copy(tokenizer=None))
    printed = commands.succeeds("generate", "chat-1.5.schwann", "--token-ids", "5,6", "--max-tokens", 4)
    assert printed == ",".join(map(str, llm.generate([5, 6], max_tokens=4).token_ids)) + "\n"


def test_chat_remembers_the_conversation(llm, printable):
    messages, replies = [{"role": "system", "content": "be a cat"}], []
    for line in ["the cat", "the mat"]:
        messages.append({"role": "user", "content": line})
        replies.append(llm.chat(messages, json_schema=PRINTABLE).text)
        messages.append({"role": "assistant", "content": replies[-1]})
    command = [*commands.SCHWANN, "chat", FOLDER, "--system", "be a cat", *printable]
    result = subprocess.run(command, input="the cat\r\n\nthe mat", capture_output=True, text=True, check=True)
    assert result.stdout.splitlines() == replies
    assert f"Read {len(llm.tokenize(messages[:-1]))} tokens" in result.stderr


def test_chat_forgets_what_no_longer_fits(printable):
    command = [*commands.SCHWANN, "chat", FOLDER, "--system", "be a cat", "--cache-tokens", "96", *printable]
    result = subprocess.run(command, input="the cat\n" * 8, capture_output=True, text=True, check=True)
    assert len(result.stdout.splitlines()) == 8 and "oldest exchange is left out" in result.stderr


def test_failures_name_their_cause(perceptron):
    assert "no chat template" in commands.fails("chat", chat_model.TESTS / "checkpoints/llama2")
    assert "not a language model" in commands.fails("generate", perceptron, "--prompt", "the")
    assert "cache holds 16" in commands.fails("generate", FOLDER, "--prompt", "the " * 40, "--cache-tokens", 16)
    for wrong in [[], ["--prompt", "the", "--top-p", 2], ["--prompt", "the", "--logprobs", 1]]:
        assert commands.execute("generate", FOLDER, *wrong).returncode == 2
    assert "`max_tokens`" in commands.execute("compile", FOLDER, "--max-length", 20).stderr
    for command, needless in [("chat", "--dynamic-batch"), ("serve", "--dynamic-batch"), ("bench", "--no-cache")]:
        refusal = commands.execute(command, FOLDER, needless)
        assert refusal.returncode == 2 and f"has no `{needless}`" in refusal.stderr


def test_an_artifact_is_quantized_like_its_checkpoint(llm):
    llm.save("exact.schwann")
    sources = [FOLDER, "exact.schwann"]
    assert {commands.report("inspect", own, "--weights", "int8")["precision"]["auto_cast"] for own in sources} == {
        "matmult"
    }


def test_analyze_tells_what_blocks_a_checkpoint():
    assert commands.report("analyze", FOLDER)["blockers"] == []
    result = commands.execute("analyze", chat_model.copy(config={"model_type": "parrot", "architectures": ["parrot"]}))
    assert result.returncode == 1 and "parrot" in result.stdout


def test_compile_spares_the_files_of_a_checkpoint():
    folder = chat_model.copy()
    assert "holds the model itself" in commands.execute("compile", folder, "-o", folder / "model.safetensors").stderr
