"""Tokenizers against transformers, on seeded variations of the files that describe them."""

import json
import random
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

import chat_model
import commands
import miniatures
import schwann

WORDS = ["the", "cat", "Cat", "café", "cafe\u0301", "語語", "it", "'s", "12", "3", ".", ",", "ﬁ", "new", "New", "🦀"]
SPECIAL = ["<pad>", "</s>", "<unk>", "<s>"]
# These are in no vocabulary. The first ones are the defaults of some classes.
LATER = ["<|endoftext|>", "[CLS]", "[SEP]", "<mask>", "<extra_id_1>", "<|turn|>", "<|end|>", "new", "New", "cat."]
KINDS = {
    "bytes": ["GPT2Tokenizer", "GPT2TokenizerFast", "GPTNeoXTokenizer", "Qwen2Tokenizer", "RobertaTokenizer"],
    "characters": ["LlamaTokenizer", "LlamaTokenizerFast"],
    "unigram": ["T5Tokenizer", "XLMRobertaTokenizer"],
    "pieces": ["BertTokenizer", "DistilBertTokenizerFast", "MPNetTokenizer"],
}
GENERIC = ["TokenizersBackend", "PreTrainedTokenizerFast", "BloomTokenizerFast"]
FLAGS = ["add_prefix_space", "add_bos_token", "add_eos_token", "legacy", "clean_up_tokenization_spaces"]
BERT_FLAGS = ["do_lower_case", "strip_accents", "tokenize_chinese_chars"]


@cache
def trained(kind):
    """The text of a small `tokenizer.json`, whose steps are not those that any class builds."""
    if kind == "bytes":
        tokenizer = tokenizers.Tokenizer(models.BPE())
        steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
        trainer = trainers.BpeTrainer(special_tokens=SPECIAL, vocab_size=80, show_progress=False)
    elif kind == "characters":
        tokenizer = tokenizers.Tokenizer(models.BPE(unk_token="<unk>"))
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.decoder = decoders.Metaspace()
        trainer = trainers.BpeTrainer(special_tokens=SPECIAL, vocab_size=60, show_progress=False)
    elif kind == "unigram":
        pieces = [*SPECIAL, "▁", *sorted({*"".join(WORDS)}), *(f"▁{word}" for word in WORDS)]
        tokenizer = tokenizers.Tokenizer(models.Unigram([(piece, -3.0) for piece in pieces], unk_id=2))
        tokenizer.normalizer = normalizers.NFKC()
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        trainer = None
    else:
        letters = sorted({*"".join(WORDS)})
        pieces = dict.fromkeys([*SPECIAL, "[UNK]", *letters, *(f"##{letter}" for letter in letters), *WORDS[:4]])
        tokenizer = tokenizers.Tokenizer(models.WordPiece({piece: id for id, piece in enumerate(pieces)}))
        tokenizer.normalizer = normalizers.BertNormalizer()
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Whitespace(), decoders.WordPiece()
        trainer = None
    if trainer:
        tokenizer.train_from_iterator([" ".join(WORDS), "the  cat\n\n12 the cat"] * 3, trainer)
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer.to_str()


def write(path, value):
    path.write_text(json.dumps(value))


def added_token(draw, content):
    flags = {name: draw.random() < 0.3 for name in ["lstrip", "rstrip", "single_word", "normalized"]}
    return {"content": content, **flags}


def vary(folder, draw, kind):
    """Gives `folder` a tokenizer of `kind`, with settings that are spread over the files at random."""
    tokenizer = tokenizers.Tokenizer.from_str(trained(kind))
    if draw.random() < 0.6:
        tokenizer.post_processor = processors.TemplateProcessing(
            "<s> $A", "<s> $A </s> $B:1", [("<s>", 3), ("</s>", 1)]
        )
    later = draw.sample(LATER, len(LATER))
    for content in later[: draw.randrange(3)]:
        tokenizer.add_tokens([tokenizers.AddedToken(**added_token(draw, content), special=draw.random() < 0.5)])
    tokenizer.save(str(folder / "tokenizer.json"))

    settings = {"tokenizer_class": draw.choice(KINDS[kind] * 2 + GENERIC)}
    for flag in FLAGS + BERT_FLAGS * (kind == "pieces"):
        if draw.random() < 0.5:
            settings[flag] = draw.random() < 0.5
    older = {}
    for name in ["bos_token", "eos_token", "pad_token", "mask_token", "image_token"]:
        for holder, fields in [(settings, {"__type": "AddedToken"}), (older, {})]:
            if draw.random() < 0.3:
                content = draw.choice(SPECIAL + LATER[:7])
                holder[name] = content if draw.random() < 0.6 else added_token(draw, content) | fields
    for holder in [settings, older]:
        if draw.random() < 0.3:
            holder[draw.choice(["additional_special_tokens", "extra_special_tokens"])] = draw.sample(LATER[5:], 2)

    size = tokenizer.get_vocab_size()
    if draw.random() < 0.5:
        listed = {id: token.__getstate__() for id, token in tokenizer.get_added_tokens_decoder().items()}
        for id, content in enumerate(later[3:5], size):
            listed[id] = added_token(draw, content) | {"special": draw.random() < 0.5}
        settings["added_tokens_decoder"] = listed
    if draw.random() < 0.5:
        write(folder / "added_tokens.json", {content: id for id, content in enumerate(later[5:7], size)})
    write(folder / "tokenizer_config.json", settings)
    write(folder / "special_tokens_map.json", older)


def texts(draw, count=12):
    parts = WORDS * 2 + SPECIAL + LATER + [" "] * 40 + ["\n", "\n\n", "  "]
    return ["the" + "".join(draw.choices(parts, k=12)) for _ in range(count)] + [" the cat", "Cat  12"]


def decoder(name="llama2"):
    return Path(shutil.copytree(chat_model.TESTS / "checkpoints" / name, name))


@pytest.mark.parametrize(
    ("kind", "name"),
    [("bytes", "BartTokenizer"), ("bytes", "CodeGenTokenizerFast"), ("characters", "CodeLlamaTokenizer")],
)
def test_a_relative_of_a_class_builds_the_same_steps(kind, name):
    folder = decoder("gpt2")
    (folder / "tokenizer.json").write_text(trained(kind))
    write(folder / "tokenizer_config.json", {"tokenizer_class": name, "add_prefix_space": True, "legacy": True})
    theirs, ours = transformers.AutoTokenizer.from_pretrained(folder), schwann.LLM(folder)
    for text in ["the cat  12", "the</s>cat", " cat"]:
        assert list(ours.tokenize(text)) == theirs(text).input_ids


def test_an_unknown_class_is_refused_if_its_settings_contradict_the_file():
    folder = decoder("gpt2")
    (folder / "tokenizer.json").write_text(trained("bytes"))
    write(folder / "tokenizer_config.json", {"tokenizer_class": "CohereTokenizer", "add_prefix_space": True})
    with pytest.raises(schwann.Error, match="add_prefix_space"):
        schwann.LLM(folder)


@pytest.mark.parametrize("seed", range(48))
def test_a_language_model_tokenizes_as_transformers_does(seed):
    draw, kind = random.Random(seed), [*KINDS][seed % 4]
    folder = decoder(draw.choice(["llama2", "llama2", "mistral", "gpt2", "qwen3", *["qwen2"] * (kind == "bytes")]))
    vary(folder, draw, kind)
    names = ["bos_token", "eos_token", "unk_token", "pad_token", "mask_token", "image_token"]
    template = " ".join("{{ " + name + " }}" for name in names) + "{{ messages[0].content }}"
    (folder / "chat_template.jinja").write_text(template)
    theirs, ours = transformers.AutoTokenizer.from_pretrained(folder), schwann.LLM(folder, threads=1)
    for text in texts(draw):
        ids = theirs(text).input_ids
        assert ours.tokenize(text) == ids, text
        assert ours.detokenize(ids) == theirs.decode(ids, skip_special_tokens=True), text
    chat = [{"role": "user", "content": "the < [ Cat"}]
    assert ours.tokenize(chat) == theirs.apply_chat_template(chat)["input_ids"]


@pytest.mark.parametrize("seed", range(12))
def test_an_encoder_tokenizes_as_transformers_does(seed):
    draw = random.Random(seed)
    folder = miniatures.copy("bert-reranker")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings |= {flag: draw.random() < 0.5 for flag in BERT_FLAGS if draw.random() < 0.7}
    settings["tokenizer_class"] = draw.choice(["BertTokenizer", "BertTokenizerFast", "TokenizersBackend"])
    if draw.random() < 0.5:
        del settings["model_input_names"]
    elif draw.random() < 0.5:
        settings["model_input_names"].remove("token_type_ids")
    if settings["tokenizer_class"] != "TokenizersBackend" and draw.random() < 0.4:
        (folder / "tokenizer.json").unlink()
        shutil.copy(miniatures.FOLDER / "distilbert/vocab.txt", folder)
    write(folder / "tokenizer_config.json", settings)
    write(folder / "special_tokens_map.json", {draw.choice(["cls_token", "sep_token", "mask_token"]): "cat"})

    theirs, ours = transformers.AutoTokenizer.from_pretrained(folder), schwann.compile(folder)
    for text in ["The CAT sat.", "café 語語 scatter", "[SEP] naïve Cat"]:
        inputs = dict(theirs(["the Cat"], [text], return_tensors="np"))
        inputs.setdefault("token_type_ids", np.zeros_like(inputs["input_ids"]))
        logit = ours.run(inputs)["logits"].item()
        assert ours.rerank("the Cat", [text])[0] in (pytest.approx(logit), pytest.approx(1 / (1 + np.exp(-logit))))


def test_a_vocabulary_that_does_not_suit_its_class_keeps_its_own_steps():
    folder = decoder("gpt2")
    (folder / "tokenizer.json").write_text(trained("characters"))
    assert (
        schwann.LLM(folder).tokenize("the cat")
        == tokenizers.Tokenizer.from_str(trained("characters")).encode("the cat").ids
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"split_special_tokens": True},
        {"fast_tokenizer_files": ["tokenizer.4.0.json"]},
        {"do_lower_case": True, "tokenizer_class": "AlbertTokenizer"},
        {"eos_token": 7},
        {"added_tokens_decoder": {"first": {"content": "a"}}},
    ],
)
def test_a_setting_that_is_not_followed_is_named(settings):
    with pytest.raises(schwann.Error, match=f"`{next(iter(settings))}` in .*tokenizer_config.json"):
        schwann.LLM(chat_model.copy(tokenizer_config=settings))


def test_truncation_on_the_left_is_refused_wherever_it_is_set():
    truncation = {"direction": "Left", "max_length": 8, "strategy": "LongestFirst", "stride": 0}
    with pytest.raises(schwann.Error, match="truncates on the left"):
        schwann.compile(miniatures.copy("bert", {"tokenizer.json": {"truncation": truncation}}))


def test_the_older_names_of_sentence_settings_are_read():
    folder = miniatures.copy("bert")
    (folder / "sentence_bert_config.json").rename(folder / "sentence_xlm-roberta_config.json")
    miniatures.assert_close(schwann.compile(folder).embed(miniatures.TEXTS), miniatures.expected("bert")["embed"])


def test_the_cache_notices_each_file():
    folder = chat_model.copy()
    before = schwann.LLM(folder).tokenize("<|turn|>")
    write(folder / "added_tokens.json", {"<|turn|>": 290})
    assert schwann.LLM(folder).tokenize("<|turn|>") == [chat_model.BOS, 290] != before
    write(folder / "adapter_config.json", {"peft_type": "LORA"})
    with pytest.raises(schwann.Error, match="adapter_config.json"):
        schwann.LLM(folder)


def test_an_adapter_is_refused_beside_an_encoder_and_alone():
    folder = miniatures.copy("bert", {"adapter_config.json": {"peft_type": "LORA"}})
    with pytest.raises(schwann.Error, match="adapter.*merge"):
        schwann.compile(folder)
    (folder / "config.json").unlink()
    for open_model in [schwann.compile, schwann.LLM]:
        with pytest.raises(schwann.Error, match="adapter.*merge"):
            open_model(folder)


def test_training_reads_the_same_tokenizer_and_passes_its_files_on():
    folder = chat_model.copy()
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("tools")
    Path("text.txt").write_text("the cat<|turn|>" * 40)

    def train(output):
        commands.succeeds("train", folder, "--data", "text.txt", "-o", output, "--epochs", "1", "--max-length", "16")
        return Path(output, "model.safetensors").read_bytes()

    before = train("before")
    write(folder / "added_tokens.json", {"<|turn|>": 290})
    assert train("after") != before
    assert schwann.LLM("after").tokenize("<|turn|>") == [chat_model.BOS, 290]
    assert Path("after/additional_chat_templates/tool_use.jinja").read_text() == "tools"


def test_every_file_may_hold_numbers_that_only_python_writes(llm):
    notes = {"notes": [float("nan"), float("inf"), -float("inf"), "\ud83e"]}
    limit = {"model_max_length": float("inf")}
    folder = chat_model.copy(config=notes, generation_config=notes, tokenizer_config=limit)
    assert schwann.LLM(folder).generate("the", max_tokens=4).text == llm.generate("the", max_tokens=4).text
    files = {"tokenizer_config.json": limit, "1_Pooling/config.json": notes, "sentence_bert_config.json": notes}
    miniatures.assert_close(
        schwann.compile(miniatures.copy("bert", files)).embed(miniatures.TEXTS), miniatures.expected("bert")["embed"]
    )


def test_such_a_number_is_no_setting():
    with pytest.raises(schwann.Error, match="`rms_norm_eps`.*NaN"):
        schwann.LLM(chat_model.copy(config={"rms_norm_eps": float("nan")}))
