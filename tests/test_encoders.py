"""Checkpoints of encoders, against transformers and sentence-transformers, and what is refused of them."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import commands
import miniatures
import schwann
from miniatures import FOLDER, NAMES, PHOTOS, QUERY, TEXTS, assert_close, expected, scores

POOLINGS = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


def answers(model, name):
    inputs = PHOTOS if "pixel_values" in miniatures.arrays(name) else TEXTS
    tasks = {
        "embed": lambda: model.embed(inputs),
        "classify": lambda: scores(model.classify(inputs)),
        # transformers' pipeline takes an empty second text for none.
        "pairs": lambda: scores(model.classify([(QUERY, text) if text else QUERY for text in TEXTS])),
        "rerank": lambda: model.rerank(QUERY, TEXTS),
    }
    return {task: np.asarray(answer()) for task, answer in tasks.items() if task in expected(name)}


@pytest.mark.parametrize("name", NAMES)
def test_the_graph_has_the_inputs_and_the_output_of_transformers(name):
    ((key, output),) = schwann.compile(FOLDER / name).run(miniatures.arrays(name)).items()
    assert key == ("last_hidden_state" if "embed" in expected(name) else "logits")
    assert_close(output, expected(name)["output"])


@pytest.mark.parametrize("name", NAMES)
def test_answers_like_the_real_libraries_and_so_does_its_artifact(name):
    folder = miniatures.copy(name)
    model = schwann.compile(folder)
    model.save("model.schwann")
    folder.rename("elsewhere")
    direct, stored = answers(model, name), answers(schwann.load("model.schwann"), name)
    assert direct
    for task, answer in direct.items():
        assert_close(answer, expected(name)[task])
        np.testing.assert_array_equal(stored[task], answer)


@pytest.mark.parametrize("name", ["bert-dense", "mpnet-reranker", "vit", "resnet"])
def test_narrow_arithmetic_stays_close(name):
    for task, answer in answers(schwann.compile(FOLDER / name, auto_cast="matmult", weights="int8"), name).items():
        assert_close(answer, expected(name)[task], 1e-2)


@pytest.mark.parametrize("mode", POOLINGS)
def test_options_replace_what_the_files_say_and_are_saved(mode):
    options = {"pooling": mode, "normalize": False, "max_length": 16, "prefix": "the cat "}
    schwann.compile(FOLDER / "bert").save("plain.schwann")
    for source in [FOLDER / "bert", "plain.schwann"]:
        schwann.compile(source, **options).save("changed.schwann")
        assert_close(schwann.load("changed.schwann").embed(TEXTS), expected("bert")[f"pooling.{mode}"])


def test_of_three_length_limits_that_of_sentence_transformers_holds():
    limits = {8: "tokenizer.json", 24: "sentence_bert_config.json", 40: "tokenizer_config.json"}
    usual = schwann.compile(FOLDER / "bert").embed(TEXTS)
    for length, file in limits.items():
        assert re.search(rf'length": ?{length}\b', (FOLDER / "bert" / file).read_text())
        assert np.array_equal(schwann.compile(FOLDER / "bert", max_length=length).embed(TEXTS), usual) == (length == 24)


@pytest.mark.parametrize(("name", "longest"), [("bert", 48), ("xlm-roberta", 46), ("mpnet", 46)])
def test_without_a_stated_limit_a_text_fills_the_positions(name, longest):
    files = {"tokenizer_config.json": {"model_max_length": 10**30}, "sentence_bert_config.json": "{}"}
    vectors = schwann.compile(miniatures.copy(name, files)).embed(["a " * count for count in range(42, 52)])
    assert len(np.unique(vectors, axis=0)) == longest - 2 - 41
    with pytest.raises(schwann.Error, match=f"room for {longest};"):
        schwann.compile(FOLDER / name, max_length=longest + 1)


def test_a_prompt_that_is_not_the_default_is_left_out():
    folder = miniatures.copy("bert-dense", {"config_sentence_transformers.json": {"default_prompt_name": None}})
    bare = schwann.compile(folder).embed(TEXTS)
    np.testing.assert_array_equal(schwann.compile(FOLDER / "bert-dense", prefix="").embed(TEXTS), bare)
    assert_close(schwann.compile(folder, prefix="query: ").embed(TEXTS), expected("bert-dense")["embed"])


def test_lower_case_can_be_asked_for_outside_the_tokenizer():
    cased = {"tokenizer.json": {"normalizer": None}}
    model = schwann.compile(miniatures.copy("bert", cased | {"sentence_bert_config.json": {"do_lower_case": True}}))
    assert_close(model.embed(["The CAT sat."]), expected("bert")["embed"][:1])


def test_a_bare_vocabulary_makes_the_same_tokenizer():
    pieces = (FOLDER / "distilbert/vocab.txt").read_text().replace("\n", "\r\n")
    model = schwann.compile(miniatures.copy("bert-reranker", {"tokenizer.json": None, "vocab.txt": pieces}))
    assert_close(model.rerank(QUERY, TEXTS), expected("bert-reranker")["rerank"])


@pytest.mark.parametrize(
    "files",
    [
        {"config.json": {"sbert_ce_default_activation_function": None}},
        {"config.json": {"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Sigmoid"}}},
        {"config_sentence_transformers.json": {"activation_fn": "torch.nn.modules.activation.Sigmoid"}},
    ],
)
def test_a_reranker_gives_raw_logits_only_if_its_files_say_so(files):
    relevance = schwann.compile(miniatures.copy("bert-reranker", files)).rerank(QUERY, TEXTS)
    assert_close(relevance, 1 / (1 + np.exp(-expected("bert-reranker")["rerank"])))


def test_labels_that_share_a_name_stay_apart():
    names = np.array(["crane", "cat", "crane", "cup"])
    for labels, logits in zip(schwann.compile(FOLDER / "vit").classify(PHOTOS), expected("vit")["output"], strict=True):
        assert [name for name, _ in labels] == list(names[np.argsort(-logits)])


def test_the_norms_of_the_first_berts_have_other_names():
    path = miniatures.copy("bert") / "model.safetensors"
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = data[8:end].replace(b"Norm.weight", b"Norm.gamma").replace(b"Norm.bias", b"Norm.beta")
    path.write_bytes(data[:8] + header.ljust(end - 8) + data[end:])
    assert_close(schwann.compile(path.parent).embed(TEXTS), expected("bert")["embed"])


def test_a_checkpoint_without_a_tokenizer_runs_on_arrays():
    model = schwann.compile(miniatures.copy("bert", {"tokenizer.json": None}))
    assert_close(model.run(miniatures.arrays("bert"))["last_hidden_state"], expected("bert")["output"])
    with pytest.raises(schwann.Error, match="only arrays.*tokenizer.json"):
        model.embed(TEXTS)


def modules(*kinds, path="1_Pooling"):
    return json.dumps([{"path": path, "type": f"sentence_transformers.models.{kind}"} for kind in kinds])


@pytest.mark.parametrize(
    ("name", "file", "change", "message"),
    [
        ("bert", "config.json", {"architectures": ["BertForTokenClassification"]}, "BertForTokenClassification"),
        ("bert", "config.json", {"position_embedding_type": "relative_key"}, "`position_embedding_type`"),
        ("bert", "config.json", {"is_decoder": True}, "`is_decoder`"),
        ("bert", "config.json", {"auto_map": {"AutoModel": "custom.Model"}}, "`auto_map`"),
        ("bert", "config.json", {"pruned_heads": {"0": [1]}}, "`pruned_heads`"),
        ("bert", "config.json", {"hidden_act": "mish"}, "`hidden_act`"),
        ("bert", "config.json", {"model_type": "deberta"}, "`model_type`.*llama.*xlm-roberta"),
        ("bert", "config.json", {"num_hidden_layers": 3}, "encoder.layer.2.*is missing"),
        ("bert", "tokenizer.json", "{", "tokenizer is damaged"),
        ("bert", "tokenizer_config.json", {"truncation_side": "left"}, "`truncation_side`"),
        ("bert", "modules.json", modules("Transformer", "LSTM"), "LSTM.*Pooling"),
        ("bert", "modules.json", modules("Normalize", "Pooling"), "the order must be"),
        ("bert", "modules.json", modules("Pooling", path="../bert/1_Pooling"), "`path`"),
        ("bert", "1_Pooling/config.json", None, "cannot read.*1_Pooling"),
        ("bert", "1_Pooling/config.json", {"pooling_mode": "median"}, "`pooling_mode`.*median"),
        ("bert-dense", "2_Dense/config.json", {"activation_function": "torch.nn.GELU"}, "`activation_function`"),
        ("bert-dense", "1_Pooling/config.json", {"pooling_mode": "mean"}, r"has the shape \[12, 32\]"),
        ("bert-dense", "config_sentence_transformers.json", {"default_prompt_name": "x"}, "`default_prompt_name`"),
        ("distilbert", "tokenizer_config.json", {"tokenizer_class": "BertJapaneseTokenizer"}, "`tokenizer_class`"),
        ("distilbert", "config.json", {"id2label": {"1": "a", "2": "b", "3": "c"}}, "`id2label.0`"),
        ("vit", "config.json", {"patch_size": 32}, "has the shape"),
        ("vit", "preprocessor_config.json", {"image_processor_type": "DonutImageProcessor"}, "Donut"),
        ("vit", "preprocessor_config.json", {"resample": 0}, "`resample`"),
        ("vit", "preprocessor_config.json", {"image_std": [1, 0, 1]}, "`image_std`"),
        ("vit", "preprocessor_config.json", {"size": {"shortest_edge": 16}}, "`crop_size`"),
        ("vit", "preprocessor_config.json", {"size": 24}, r"24x24 pixels.*\[batch, 3, 16, 16\]"),
        ("resnet", "config.json", {"depths": [2]}, "`depths`"),
    ],
)
def test_what_would_change_the_answer_is_refused_by_name(name, file, change, message):
    with pytest.raises(schwann.Error, match=message):
        schwann.compile(miniatures.copy(name, {file: change}))


@pytest.mark.parametrize("name", ["bert-reranker", "mpnet-reranker"])
def test_a_classifier_leaves_out_its_padding(name):
    assert "live_tokens" in commands.succeeds("inspect", FOLDER / name, "--graph")


def test_a_stored_usage_keeps_its_meaning():
    model = schwann.load(Path(__file__).parents[1] / "crates/api/schwann/tests/data/embedder-format-1.schwann")
    assert_close(model.embed(TEXTS), expected("bert-dense")["embed"])
