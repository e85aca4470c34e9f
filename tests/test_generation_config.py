"""The defaults that `generation_config.json` gives, against transformers."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import chat_model
import commands
import schwann
from server import Server

# "the cat"
PROMPT = [0, 260, 264, 261]
SAMPLING = {"do_sample": True, "temperature": 3.0, "top_k": 7, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.3}
SAME_SAMPLING = {name: value for name, value in SAMPLING.items() if name != "do_sample"}


def with_defaults(**fields):
    return schwann.LLM(chat_model.copy(generation_config=fields), threads=1)


def tokens(llm, **settings):
    return llm.generate(PROMPT, **{"max_tokens": 16} | settings).token_ids


def cases(usual):
    """Each changes the `usual` answer."""
    ending = {"eos_token_id": [1, 2, usual[2]]}
    return [
        {"repetition_penalty": 2.0},
        {"max_new_tokens": 5},
        {"max_new_tokens": None, "max_length": 11},
        {"suppress_tokens": usual[1:3]},
        {"begin_suppress_tokens": usual[:2]},
        {"bad_words_ids": [usual[2:4], [usual[6]]]},
        {"no_repeat_ngram_size": 1},
        {"no_repeat_ngram_size": 2, "suppress_tokens": list(range(1, 287))},
        {"forced_eos_token_id": 5},
        ending | {"min_new_tokens": 6},
        ending | {"min_length": 10},
        {"num_beams": 3, "no_repeat_ngram_size": 1, "suppress_tokens": usual[:1]},
        *(
            {"num_beams": 3, "length_penalty": 2.0, "early_stopping": rule, "eos_token_id": [1, 2, *range(3, 290, 4)]}
            for rule in [False, True, "never"]
        ),
    ]


@pytest.mark.parametrize("case", range(15))
def test_the_answer_is_that_of_transformers(llm, case):
    usual = tokens(llm)
    folder = chat_model.copy(generation_config={"max_new_tokens": 16} | cases(usual)[case])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = model.generate(torch.tensor([PROMPT]))[0, len(PROMPT) :].tolist()
    assert schwann.LLM(folder).generate(PROMPT).token_ids == expected != usual


def test_an_encoder_decoder_follows_its_start_tokens():
    folder = Path(shutil.copytree(chat_model.TESTS / "checkpoints/flan-t5", "t5"))
    fields = {"decoder_start_token_id": 4, "forced_bos_token_id": 9, "max_length": 8, "use_cache": False}
    (folder / "generation_config.json").write_text(json.dumps(fields))
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32)
    assert (
        schwann.LLM(folder).generate([5, 6, 1]).token_ids == model.generate(torch.tensor([[5, 6, 1]]))[0, 1:].tolist()
    )


def test_the_config_gives_the_defaults_only_without_that_file(llm):
    folder = chat_model.copy(
        config={"repetition_penalty": 2.0, "max_length": 20, "num_beam_groups": 1, "typical_p": 1.0}
    )
    assert tokens(schwann.LLM(folder)) == tokens(llm)
    (folder / "generation_config.json").unlink()
    assert tokens(schwann.LLM(folder), ignore_eos=True) == tokens(llm, repetition_penalty=2.0, ignore_eos=True)
    assert len(tokens(schwann.LLM(folder), max_tokens=None, ignore_eos=True)) > 20


def test_a_model_that_samples_does_so_unless_the_caller_objects(llm):
    with_defaults(**SAMPLING).save("sampling.schwann")
    model = schwann.LLM("sampling.schwann")
    assert len({tuple(tokens(model)) for _ in range(8)}) > 1
    assert tokens(model, seed=1) == tokens(llm, seed=1, **SAME_SAMPLING)
    assert tokens(model, seed=1, top_k=2) == tokens(llm, seed=1, **SAME_SAMPLING | {"top_k": 2})
    assert tokens(model, temperature=0, repetition_penalty=1) == tokens(llm)
    assert tokens(model, beams=3) == tokens(llm, beams=3, repetition_penalty=1.3)


def test_a_model_that_samples_keeps_to_the_fifty_likeliest(llm):
    assert tokens(with_defaults(do_sample=True), seed=1, temperature=9) == tokens(llm, seed=1, temperature=9, top_k=50)


def test_filters_alone_do_not_make_a_model_sample(llm):
    model = with_defaults(temperature=3.0, top_k=7)
    assert tokens(model) == tokens(llm)
    assert tokens(model, seed=1) == tokens(llm, seed=1, temperature=3.0, top_k=7)


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"seed": 1}, {"stop": "zzz"}, {"logprobs": 1}, {"beams": 1}])
def test_a_models_beams_give_way_to_what_excludes_them(llm, settings):
    assert tokens(with_defaults(num_beams=3, length_penalty=2.0), **settings) == tokens(llm, **settings)


def test_a_models_stop_strings_end_the_text(llm):
    text = llm.generate(PROMPT, max_tokens=16).text
    stop = text[4:6]
    assert with_defaults(stop_strings=[stop]).generate(PROMPT, max_tokens=16).text == text[: text.index(stop)]


def test_a_prompt_beyond_max_length_needs_max_tokens(llm):
    model = with_defaults(max_length=len(PROMPT))
    with pytest.raises(schwann.Error, match="`max_length`.*`max_tokens`"):
        model.generate(PROMPT)
    assert tokens(model) == tokens(llm)


def test_the_tokenizers_end_token_ends_the_answer(llm):
    usual = tokens(llm)
    end = transformers.AutoTokenizer.from_pretrained(chat_model.FOLDER).convert_ids_to_tokens(usual[3])
    model = schwann.LLM(chat_model.copy(tokenizer_config={"eos_token": end}))
    assert tokens(model) == usual[: usual.index(usual[3]) + 1]


@pytest.mark.parametrize(
    "fields",
    [
        {"typical_p": 0.5, "do_sample": True},
        {"num_beams": 2, "do_sample": True},
        {"penalty_alpha": 0.6, "top_k": 4},
        {"sequence_bias": [[[5], 1.0]]},
        {"guidance_scale": 2},
        {"num_return_sequences": 2},
        {"temperature": -1},
        {"top_p": "high"},
        {"forced_eos_token_id": 10**6},
    ],
)
def test_a_field_that_is_not_followed_is_named(fields):
    with pytest.raises(schwann.Error, match=f"`{next(iter(fields))}` in .*generation_config.json"):
        with_defaults(**fields)


def test_the_command_and_the_server_take_the_defaults(llm):
    folder = chat_model.copy(generation_config=SAMPLING | {"max_new_tokens": 20})
    expected = llm.generate("the", seed=1, max_tokens=20, **SAME_SAMPLING).text
    report = json.loads(commands.succeeds("generate", folder, "--prompt", "the", "--seed", "1", "--json"))
    assert report["outputs"][0]["text"] == expected

    greedy = shutil.copytree(chat_model.FOLDER, Path("greedy"))
    (greedy / "generation_config.json").write_text('{"do_sample": false}')
    with Server(f"sampling={folder}", f"greedy={greedy}") as server:

        def text(model, **fields):
            return server.ask("/v1/completions", {"model": model, "prompt": "the", **fields})[1]["choices"][0]["text"]

        assert text("sampling", seed=1) == expected
        unlimited = llm.generate("the", seed=1, max_tokens=20, **SAME_SAMPLING | {"top_k": None}).text
        assert text("sampling", seed=1, top_k=-1) == unlimited != expected
        assert text("greedy") == llm.generate("the", max_tokens=16).text
