"""Embeddings, reranking and classification, against what the real libraries give."""

import json
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import tritonclient.http as triton

import schwann
from server import ENCODERS, Server

INPUTS = json.loads((ENCODERS / "inputs.json").read_text())
TEXTS, QUERY = INPUTS["texts"], INPUTS["query"]
PHOTOS = [(ENCODERS / name).read_bytes() for name in ["wide.png", "tall.png"]]


@pytest.fixture(scope="module")
def server():
    with Server(*(ENCODERS / name for name in ["bert", "bert-reranker", "distilbert", "vit"])) as server:
        yield server


def assert_is_expected(found, model, key):
    np.testing.assert_allclose(found, np.load(ENCODERS / model / "expected.npz")[key], atol=1e-4)


def embed(client, texts, **settings):
    return [entry.embedding for entry in client.embeddings.create(model="bert", input=texts, **settings).data]


def infer(server, model, *, binary=True, **strings):
    inputs = [triton.InferInput(name, [len(values)], "BYTES") for name, values in strings.items()]
    for entry, values in zip(inputs, strings.values(), strict=True):
        entry.set_data_from_numpy(np.array(values, object), binary)
    return server.triton().infer(model, inputs)


@pytest.mark.parametrize("settings", [{}, {"encoding_format": "float"}, {"dimensions": 16}])
def test_embeddings_come_as_base64_or_floats(server, settings):
    assert_is_expected(embed(server.openai(), TEXTS, **settings), "bert", "embed")


def test_one_text_and_its_usage(server):
    _, answer = server.ask("/v1/embeddings", {"model": "bert", "input": "the cat"})
    assert (len(answer["data"][0]["embedding"]), answer["usage"]["prompt_tokens"]) == (16, 4)


def test_requests_of_all_sizes_at_once_get_their_own_vectors(server):
    model, client = schwann.compile(ENCODERS / "bert", threads=1), server.openai()
    requests = [
        [f"the {chr(97 + place % 26) * (size % 9)} cat" for place in range(size)] for size in [2048, *range(1, 24)]
    ]
    with ThreadPoolExecutor(len(requests)) as pool:
        for texts, vectors in zip(requests, pool.map(lambda texts: embed(client, texts), requests), strict=True):
            assert np.array_equal(np.float32(vectors), model.embed(texts))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input": [[1, 2], [3]]}, "check_embedding_ctx_length=False"),
        ({"input": [1, 2]}, "check_embedding_ctx_length=False"),
        ({"input": []}, "1 to 2048 strings"),
        ({"input": ["a", 5]}, "1 to 2048 strings"),
        ({"dimensions": 8}, "can only be 16"),
        ({"model": "bert-reranker"}, "does not embed text"),
    ],
)
def test_refusals(server, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        server.openai().embeddings.create(**{"model": "bert", "input": "a"} | fields)


def test_rerank_gives_the_best_first(server):
    request = {"model": "bert-reranker", "query": QUERY, "documents": TEXTS}
    results = server.ask("/v1/rerank", request)[1]["results"]
    assert results == sorted(results, key=lambda result: -result["relevance_score"])
    scores = [result["relevance_score"] for result in sorted(results, key=lambda result: result["index"])]
    assert_is_expected(scores, "bert-reranker", "rerank")

    request |= {"documents": [{"text": text} for text in TEXTS], "top_n": 2, "return_documents": True}
    best = [result | {"document": {"text": TEXTS[result["index"]]}} for result in results[:2]]
    assert server.ask("/v1/rerank", request)[1]["results"] == best
    assert server.ask("/v1/rerank", request | {"documents": []})[1]["results"] == []


@pytest.mark.parametrize("binary", [True, False])
def test_texts_as_bytes(server, binary):
    assert_is_expected(infer(server, "bert", text=TEXTS, binary=binary).as_numpy("embedding"), "bert", "embed")
    scores = infer(server, "bert-reranker", query=[QUERY] * len(TEXTS), text=TEXTS, binary=binary).as_numpy("score")
    assert_is_expected(scores[:, 0], "bert-reranker", "rerank")
    classified = infer(server, "distilbert", text=TEXTS, binary=binary)
    assert_is_expected(classified.as_numpy("score"), "distilbert", "classify")
    expected = schwann.compile(ENCODERS / "distilbert").classify(TEXTS)
    assert classified.as_numpy("label").tolist() == [[label.encode() for label, _ in row] for row in expected]


def test_texts_that_are_cut_are_counted_and_marked_or_refused(server):
    texts = ["the cat", "a " * 99]
    for route, request, key in [
        ("/v1/embeddings", {"model": "bert", "input": texts}, "data"),
        ("/v1/rerank", {"model": "bert-reranker", "query": "a", "documents": texts}, "results"),
    ]:
        answer = server.ask(route, request)[1]
        assert {entry["index"]: entry.get("truncated") for entry in answer[key]} == {0: None, 1: True}
        assert answer["usage"]["truncated_inputs"] == 1
        status, answer = server.ask(route, request | {"truncate": False})
        assert status == 400 and "input 1 cannot be used: the text has more" in answer["error"]["message"]

    assert infer(server, "distilbert", text=texts).as_numpy("truncated").tolist() == [False, True]
    inputs = [{"name": "text", "datatype": "BYTES", "shape": [2], "data": texts}]
    for truncate, status in [(True, 200), (False, 400)]:
        option = {"name": "truncate", "datatype": "BOOL", "shape": [1], "data": [truncate]}
        assert server.ask("/v2/models/bert/infer", {"inputs": [*inputs, option]})[0] == status


def test_photos_as_bytes(server):
    expected = np.load(ENCODERS / "vit/expected.npz")["classify"]
    np.testing.assert_allclose(infer(server, "vit", image=PHOTOS).as_numpy("score"), expected, atol=1e-3)
    with pytest.raises(triton.InferenceServerException, match="input 1 cannot be used"):
        infer(server, "vit", image=[PHOTOS[0], b"no photo"])
    with pytest.raises(triton.InferenceServerException, match="an input `image`"):
        infer(server, "vit", text=TEXTS)


@pytest.mark.parametrize(("data", "cause"), [(struct.pack("<I", 9) + b"a", "middle"), (b"\1\0\0\0\xff", "UTF-8")])
def test_damaged_bytes(server, data, cause):
    entry = {"name": "text", "datatype": "BYTES", "shape": [1], "parameters": {"binary_data_size": len(data)}}
    head = json.dumps({"inputs": [entry]}).encode()
    status, body = server.ask("/v2/models/bert/infer", head + data, {"Inference-Header-Content-Length": len(head)})
    assert status == 400 and cause in body["error"]
