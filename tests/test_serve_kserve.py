"""KServe v2, through `tritonclient`, and which requests share a run."""

import signal
from pathlib import Path

import numpy as np
import pytest
import tritonclient.http as triton
from onnx import helper
from tritonclient.utils import np_to_triton_dtype

import chat_model
import models
import schwann
from commands import succeeds
from models import random, tensor
from server import Server, outcome

NAME = "org/perceptron"
EXPORTED = Path(__file__).parent / "exported"
TYPES = [bool, np.int8, np.uint16, np.int32, np.int64, np.uint64, np.float16, np.float32, np.float64]
TABLE = random(10, 3)


def centring(path, axis, rows):
    nodes = [
        helper.make_node("ReduceMean", ["x"], ["mean"], axes=[axis]),
        helper.make_node("Sub", ["x", "mean"], ["y"]),
    ]
    return models.save(path, nodes, [tensor("x", [rows, "width"])], [tensor("y", [rows, "width"])])


def lookup(path):
    node = helper.make_node("Gather", ["table", "x"], ["y"])
    return models.save(path, [node], [tensor("x", ["n"], np.int64)], [tensor("y", ["n", 3])], {"table": TABLE})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kserve")
    for name, axis, rows in [("rows", 1, "n"), ("rows4", 1, 4), ("columns", 0, "n"), ("columns4", 0, 4)]:
        centring(folder / f"{name}.onnx", axis, rows)
    for dtype in TYPES:
        models.identity(folder / f"{np.dtype(dtype)}.onnx", 2, dtype)
    lookup(folder / "lookup.onnx")
    models.perceptron(folder / "perceptron.onnx")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    files = [*folder.glob("*.onnx"), *EXPORTED.glob("*.onnx"), chat_model.FOLDER]
    with Server(f"{NAME}={folder / 'perceptron.onnx'}", *files) as server:
        yield server


def infer(server, model, x, binary=True, **settings):
    entry = triton.InferInput("x", x.shape, np_to_triton_dtype(x.dtype))
    return server.triton().infer(model, [entry.set_data_from_numpy(x, binary)], **settings)


def request(x, **fields):
    entry = {"name": "x", "shape": x.shape, "datatype": np_to_triton_dtype(x.dtype), "data": x.tolist()}
    return {"inputs": [entry | fields]}


def at_once(server, model, arrays):
    """Their outcomes. The server finds them all waiting, and is asked again until some share a run."""

    def shared():
        return server.metric("batch_requests_sum", model=model) - server.metric("batch_requests_count", model=model)

    before = shared()
    for _ in range(200 if "dynamic_batching" in server.triton().get_model_config(model) else 3):
        server.process.send_signal(signal.SIGSTOP)
        connections = [server.begin(f"/v2/models/{model}/infer", request(x)) for x in arrays]
        server.process.send_signal(signal.SIGCONT)
        outcomes = [outcome(connection) for connection in connections]
        if shared() > before:
            return outcomes, True
    return outcomes, False


def values(body):
    [output] = body["outputs"]
    return np.reshape(output["data"], output["shape"])


def test_health_and_metadata(server):
    client = server.triton()
    assert client.is_server_live() and client.is_server_ready()
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert client.is_model_ready(NAME) and client.is_model_ready(NAME, "1") and client.is_model_ready("chat")
    assert not client.is_model_ready("missing") and not client.is_model_ready(NAME, "2")
    assert client.get_model_metadata(NAME)["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 48]}]
    assert client.get_model_config(NAME, "1")["output"][0] == {
        "name": "scores",
        "data_type": "TYPE_FP32",
        "dims": [-1, 21],
    }
    assert server.ask("/v2/models/org%2Fperceptron") == server.ask("/v2/models/org/perceptron")


@pytest.mark.parametrize("version", ["", "1"])
def test_binary_tensors_are_the_default(server, folder, version):
    x = random(5, models.WIDTH)
    result = infer(server, NAME, x, model_version=version, request_id="mine")
    assert result.get_response()["id"] == "mine" and "data" not in result.get_output("scores")
    outputs = {name: result.as_numpy(name) for name in ["scores", "hidden"]}
    models.assert_close(outputs, models.reference(folder / "perceptron.onnx", {"x": x}))


def test_each_output_comes_as_it_is_asked_for(server):
    x, wanted = (
        random(2, models.WIDTH),
        [triton.InferRequestedOutput("hidden", False), triton.InferRequestedOutput("scores")],
    )
    mixed, usual = infer(server, NAME, x, False, outputs=wanted), infer(server, NAME, x)
    assert ["data" in output for output in mixed.get_response()["outputs"]] == [True, False]
    assert all(np.array_equal(mixed.as_numpy(name), usual.as_numpy(name)) for name in ["hidden", "scores"])
    assert infer(server, NAME, x, outputs=wanted[:1]).as_numpy("scores") is None


@pytest.mark.parametrize("dtype", TYPES)
def test_all_types_survive_both_forms(server, dtype):
    limits = np.iinfo(dtype) if np.issubdtype(dtype, np.integer) else np.finfo(np.float32 if dtype is bool else dtype)
    x, name = np.array([[limits.min, 0, 1 / 3, limits.max]], object).astype(dtype), str(np.dtype(dtype))
    assert np.array_equal(infer(server, name, x).as_numpy("y"), x)
    assert np.array_equal(
        np.array(server.ask(f"/v2/models/{name}/infer", request(x))[1]["outputs"][0]["data"], dtype), x[0]
    )


def test_errors_have_the_form_that_the_client_reads(server):
    with pytest.raises(triton.InferenceServerException, match="there is no model `missing`"):
        infer(server, "missing", random(1, 1))
    with pytest.raises(triton.InferenceServerException, match="is float64, but the model needs float32"):
        infer(server, NAME, np.zeros((1, models.WIDTH)))
    with pytest.raises(triton.InferenceServerException, match="/v1/chat/completions"):
        infer(server, "chat", random(1, 1))
    with pytest.raises(triton.InferenceServerException, match="without compression"):
        infer(server, "rows", random(1, 1), request_compression_algorithm="gzip")
    with pytest.raises(triton.InferenceServerException, match="ask for binary data"):
        infer(server, "float32", np.float32([[np.inf]]), outputs=[triton.InferRequestedOutput("y", False)])


X = np.int8([[1, 2]])
MALFORMED = [
    (b"{", "not valid"),
    ({"inputs": []}, "`x` is missing"),
    (request(X, data=[1, 300]), "holds 300"),
    (request(X, data=[1, "2"]), 'holds "2"'),
    (request(X, shape=[2**62, 2**62]), "wrong size"),
    (request(X, datatype="INT3"), "INT3"),
    (request(X, datatype="BYTES", data=["a", "b"]), "takes no BYTES"),
    (request(X, data=None), "either"),
    (request(X, data=None, parameters={"binary_data_size": 2}), "claims 2 bytes"),
    (request(X) | {"outputs": [{"name": "z"}]}, "output `z`"),
    (request(X) | {"outputs": [{"name": "y", "parameters": {"classification": 2}}]}, "classification"),
]


@pytest.mark.parametrize(("body", "cause"), MALFORMED)
def test_malformed_requests(server, body, cause):
    status, answer = server.ask("/v2/models/int8/infer", body)
    assert status == 400 and cause in answer["error"]


def test_seven_rows_for_a_model_of_exactly_four(server):
    x = random(7, 5)
    np.testing.assert_allclose(infer(server, "rows4", x).as_numpy("y"), x - x.mean(1, keepdims=True), atol=1e-6)
    assert server.triton().get_model_metadata("rows4")["inputs"][0]["shape"] == [-1, -1]


@pytest.mark.parametrize(("model", "axis"), [("rows", 1), ("rows4", 1), ("columns", 0)])
def test_many_rows_take_turns_if_they_stay_apart(server, model, axis):
    x, runs = random(1001, 5), server.metric("batch_requests_count", model=model)
    np.testing.assert_allclose(infer(server, model, x).as_numpy("y"), x - x.mean(axis, keepdims=True), atol=1e-6)
    assert (server.metric("batch_requests_count", model=model) > runs + 1) == (axis == 1)


def test_rows_that_affect_each_other_are_never_padded_or_cut(server):
    for rows in [3, 7]:
        with pytest.raises(triton.InferenceServerException, match="needs 4, and its rows might affect each other"):
            infer(server, "columns4", random(rows, 5))


@pytest.mark.parametrize(("model", "axis", "is_joined"), [("rows", 1, True), ("rows4", 1, True), ("columns", 0, False)])
def test_requests_are_joined_only_where_rows_stay_apart(server, model, axis, is_joined):
    arrays = [random(1 + seed % 3, 4 + seed % 2, seed=seed) for seed in range(24)]
    outcomes, has_shared = at_once(server, model, arrays)
    assert has_shared == is_joined
    for x, (_, body) in zip(arrays, outcomes, strict=True):
        np.testing.assert_allclose(values(body), x - x.mean(axis, keepdims=True), atol=1e-6)


def test_a_bad_request_in_a_batch_fails_alone(server):
    outcomes, has_shared = at_once(server, "lookup", [np.int64([index % 12]) for index in range(24)])
    assert has_shared and [status for status, _ in outcomes] == ([200] * 10 + [400] * 2) * 2
    assert np.array_equal(np.float32([values(body)[0] for _, body in outcomes[:10]]), TABLE)


@pytest.mark.parametrize("model", ["bert", "distilbert"])
def test_exported_transformers_are_proved_to_keep_rows_apart(server, model):
    assert "dynamic_batching" in server.triton().get_model_config(model)


def test_a_model_exported_for_one_image_takes_several(server):
    images = random(3, 3, 32, 32)
    entry = triton.InferInput("pixel_values", images.shape, "FP32").set_data_from_numpy(images)
    expected = [models.reference(EXPORTED / "resnet.onnx", {"pixel_values": image[None]})["y"] for image in images]
    models.assert_close({"y": server.triton().infer("resnet", [entry]).as_numpy("y")}, {"y": np.concatenate(expected)})


def test_limits_on_an_axis_hold_for_requests_and_for_batches():
    with Server(centring(Path("rows.onnx"), 1, "n"), "--dim", "n=1..3") as server:
        outcomes, has_shared = at_once(server, "rows", [random(1, 2)] * 16 + [random(4, 2)])
    assert has_shared and [status for status, _ in outcomes] == [200] * 16 + [400]
    assert "allows 1..3" in outcomes[-1][1]["error"]


def test_an_artifact_may_be_recompiled_while_it_is_served(perceptron, inputs, expected):
    schwann.compile(perceptron).save("served.schwann")
    with Server("served.schwann") as server:
        succeeds("compile", models.perceptron(Path("other.onnx"), width=8), "-o", "served.schwann")
        result = infer(server, "served", inputs["x"])
    models.assert_close({name: result.as_numpy(name) for name in expected}, expected)
