"""`embed`, `classify` and `rerank`: what they take, how they batch it, and on which ONNX files they work."""

import os
import shutil
import signal
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

import chat_model
import miniatures
import models
import schwann
from miniatures import FOLDER, PHOTOS, QUERY, TEXTS, assert_close, expected

TABLE = models.random(63, 8)


@pytest.fixture(scope="module")
def embedder():
    return schwann.compile(FOLDER / "bert")


def sentences(count):
    rng = np.random.default_rng(0)
    return ["".join(rng.choice(list("abc  "), rng.integers(60))) for _ in range(count)]


@pytest.mark.parametrize(("name", "options"), [("bert", {}), ("bert", {"auto_cast_type": "int8"}), ("mpnet", {})])
def test_an_answer_does_not_depend_on_the_rest_of_the_call(name, options):
    model, texts = schwann.compile(FOLDER / name, threads=2, **options), sentences(1000)
    alone = np.concatenate([model.embed([text]) for text in texts[::10]])
    np.testing.assert_array_equal(model.embed(texts)[::10], alone)


def test_any_iterable_will_do(embedder):
    for texts in [tuple(TEXTS), iter(TEXTS), np.array(TEXTS)]:
        vectors = embedder.embed(texts)
        assert vectors.dtype == np.float32 and vectors.flags.writeable
        assert_close(vectors, expected("bert")["embed"])


def test_nothing_gives_nothing(embedder):
    reranker = schwann.compile(FOLDER / "bert-reranker")
    assert (embedder.embed([]).shape, reranker.rerank("a", []).shape, reranker.classify([])) == ((0, 16), (0,), [])


def test_top_k_keeps_the_best():
    model = schwann.compile(FOLDER / "distilbert")
    assert model.classify(TEXTS, top_k=2) == [labels[:2] for labels in model.classify(TEXTS, 100)]


def test_a_long_text_is_read_only_as_far_as_the_limit(embedder):
    story, spaces = TEXTS[-1], " " * 20_000
    vectors = embedder.embed([story * 500_000, spaces + story, "猫" * 100_000, "猫" * 22])
    assert_close(vectors[:2], expected("bert")["embed"][[-1, -1]])
    np.testing.assert_array_equal(vectors[2], vectors[3])


@pytest.mark.parametrize(("name", "task"), [("bert", "embed"), ("distilbert", "classify"), ("bert-reranker", "rerank")])
def test_texts_that_are_cut_are_counted_and_marked_or_refused(name, task):
    model, texts = schwann.compile(FOLDER / name), ["a " * 99, "the cat", "a " * 200]
    query = ["a"] if task == "rerank" else []
    with pytest.warns(schwann.TruncationWarning, match="truncated 2 of 3") as caught:
        assert len(getattr(model, task)(*query, texts)) == 3
    assert [(own.message.indices, own.filename) for own in caught] == [([0, 2], __file__)]
    assert model.is_truncated([(*query, text) if query else text for text in texts]) == [True, False, True]
    with pytest.raises(schwann.Error, match="input 1 cannot be used: the text has more than the limit"):
        getattr(model, task)(*query, texts[1:], truncate=False)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(getattr(model, task)(*query, texts[1:2], truncate=False)) == 1


@pytest.mark.parametrize("dim", [{"batch": 4}, {"batch": (2, 3)}, {"length": 30}])
def test_batches_keep_to_the_limits_of_the_axes(dim):
    assert_close(schwann.compile(FOLDER / "bert", dim=dim).embed(TEXTS), expected("bert")["embed"])


def test_the_limit_of_an_axis_does_not_cut_a_text():
    with pytest.raises(schwann.Error, match="input 5 .* 24 tokens.* at most 20"):
        schwann.compile(FOLDER / "bert", dim={"length": (1, 20)}).embed(TEXTS)


@pytest.mark.parametrize(
    ("name", "call", "message"),
    [
        ("bert", lambda model: model.embed("a text"), "must be a list"),
        ("bert", lambda model: model.embed({"a": "text"}), "must be a list"),
        ("bert", lambda model: model.embed(["a", None]), "input 1 must be a str"),
        ("bert", lambda model: model.embed(["a", "\ud800"]), "input 1 is not valid Unicode"),
        ("bert", lambda model: model.embed(["a", PHOTOS[0]]), "input 1 .*wide.png.* reads text, not images"),
        ("bert", lambda model: model.classify([]), "cannot classify; it can embed"),
        ("distilbert", lambda model: model.rerank("a", ["b"]), "cannot rerank; it can classify"),
        ("distilbert", lambda model: model.classify(["a"], top_k=0), "`top_k` must be a positive int"),
        ("bert-reranker", lambda model: model.embed(["a"]), "cannot embed; it can classify and rerank"),
        ("bert-reranker", lambda model: model.rerank("a", "document"), "`documents` must be a list"),
        ("bert-reranker", lambda model: model.rerank(["a"], ["b"]), "`query` must be a str"),
        ("vit", lambda model: model.classify([PHOTOS[0], "a cat"]), r"input 1 \(`a cat`\).*No such file"),
        ("vit", lambda model: model.classify([FOLDER]), "not a regular file"),
        ("vit", lambda model: model.classify(np.zeros((4, 4, 3), np.uint8)), "must be a list"),
        ("vit", lambda model: model.classify([np.zeros((4, 4, 3))]), "must be uint8.*float64"),
        ("vit", lambda model: model.classify([np.zeros((3, 9, 9), np.uint8)]), r"\[3, 9, 9\]"),
    ],
)
def test_a_wrong_call_says_what_is_wrong(name, call, message):
    with pytest.raises(schwann.Error, match=message):
        call(schwann.compile(FOLDER / name))


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        (FOLDER / "bert", {"pooling": "median"}, "cls, max, mean"),
        (FOLDER / "bert", {"max_length": 2}, "at least 3"),
        (FOLDER / "bert", {"prefix": "a " * 22}, "at least 25"),
        (FOLDER / "bert", {"normalize": "yes"}, "must be a bool"),
        (FOLDER / "bert-dense", {"pooling": "mean"}, "`pooling` has no effect"),
        (FOLDER / "distilbert", {"normalize": True}, "`normalize` has no effect"),
        (FOLDER / "vit", {"prefix": "a"}, "`prefix` has no effect"),
        (chat_model.FOLDER, {"max_length": 9}, "`max length` has no effect"),
    ],
)
def test_an_option_that_cannot_hold_is_refused(path, options, message):
    with pytest.raises(schwann.Error, match=message):
        schwann.compile(path, **options)


@pytest.mark.parametrize(
    ("name", "samples"),
    [("bert", TEXTS), ("bert-reranker", [(QUERY, text) for text in TEXTS]), ("vit", [str(PHOTOS[0]), PHOTOS[1]])],
)
def test_samples_may_be_texts_or_images(name, samples):
    accuracy = schwann.compile(FOLDER / name, auto_cast_type="bf16", samples=samples).precision["accuracy"]
    assert accuracy["samples"] == len(samples) and 1e-4 < accuracy["error"] < 0.1


def test_a_budget_holds_for_the_embeddings():
    model = schwann.compile(FOLDER / "bert-dense", auto_cast_type="int8", samples=TEXTS, max_error=1e-3)
    assert model.precision["wider_layers"]
    assert_close(model.embed(TEXTS), expected("bert-dense")["embed"], 1e-3)


def test_threads_share_a_model_from_its_first_use():
    schwann.compile(FOLDER / "bert").save("model.schwann")
    with ThreadPoolExecutor(8) as pool:
        for vectors in pool.map(schwann.load("model.schwann").embed, [TEXTS] * 16):
            assert_close(vectors, expected("bert")["embed"])


def test_ctrl_c_stops_a_long_call(embedder):
    texts, start = [TEXTS[-1] * 20] * 1_000_000, time.monotonic()
    threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        embedder.embed(texts)
    assert time.monotonic() - start < 30


def lookup(path, inputs=("input_ids",), output="last_hidden_state", shape=("batch", "length"), dtype=np.int64):
    """A row of `TABLE` for each token, plus the mean of those of its sequence, padding included."""
    nodes = [
        helper.make_node("Gather", ["table", "input_ids"], ["rows"]),
        helper.make_node("ReduceMean", ["rows"], ["mean"], axes=[1]),
        helper.make_node("Add", ["rows", "mean"], [output]),
    ]
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    ports = [models.tensor(name, list(shape), dtype) for name in inputs]
    return models.save(path, nodes, ports, [models.tensor(output, [*shape, 8])], {"table": TABLE})


@pytest.mark.parametrize("path", ["bert/model.onnx", "bert/onnx/model.onnx"])
@pytest.mark.parametrize(("batch", "dtype"), [("batch", np.int64), (1, np.int32)])
def test_an_onnx_file_finds_its_companions_and_is_not_padded_without_a_mask(path, batch, dtype):
    miniatures.copy("bert")
    vectors = schwann.compile(lookup(path, shape=(batch, "length"), dtype=dtype)).embed(["the cat", "", "cat the"])
    means = np.array([TABLE[ids].mean(0) for ids in ([0, 5, 6, 2], [0, 2], [0, 6, 5, 2])])
    assert_close(vectors, means / np.linalg.norm(means, axis=1, keepdims=True))


def test_an_exported_classifier_takes_its_labels_from_its_config():
    model = onnx.load(FOLDER.parent / "exported/distilbert.onnx")
    count = model.graph.output[0].type.tensor_type.shape.dim[1].dim_value
    names = {str(id): f"class {id}" for id in range(count)}
    folder = miniatures.copy("distilbert", {"config.json": {"id2label": names}})
    onnx.save(model, folder / "model.onnx")
    ids = np.array([[0, 5, 6, 2]])
    (logits,) = models.reference(folder / "model.onnx", {"input_ids": ids, "attention_mask": ids * 0 + 1})["y"]
    labels = dict(schwann.compile(folder / "model.onnx").classify(["the cat", "a b c d e f"], count)[0])
    assert_close([labels[name] for name in names.values()], np.exp(logits) / np.exp(logits).sum())


@pytest.mark.parametrize(
    ("files", "graph", "message"),
    [
        ({"tokenizer.json": None}, {}, "no `tokenizer.json`"),
        ({"tokenizer.json": "{"}, {}, "tokenizer is damaged"),
        ({"config.json": "["}, {}, "config.json` is damaged"),
        ({"1_Pooling/config.json": None}, {}, "cannot read.*1_Pooling"),
        ({}, {"inputs": ["input_ids", "position_ids"]}, "its inputs are.*`position_ids`"),
        ({}, {"output": "logits"}, "its outputs are `logits`"),
    ],
)
def test_unusable_companions_stop_only_the_tasks(files, graph, message):
    path = lookup(miniatures.copy("bert", files) / "model.onnx", **graph)
    inputs = dict.fromkeys(graph.get("inputs", ["input_ids"]), np.array([[1, 2]]))
    schwann.compile(path).save("model.schwann")
    reference = models.reference(path, inputs)
    shutil.rmtree(path.parent)
    models.assert_close(schwann.load("model.schwann").run(inputs), reference)
    with pytest.raises(schwann.Error, match=message):
        schwann.load("model.schwann").embed(TEXTS)
