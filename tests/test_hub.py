"""Hub ids, against a mock."""

import hashlib
import os
import signal
import threading
from pathlib import Path

import onnx
import pytest

import chat_model
import commands
import miniatures
import models
import schwann
from mock_hub import MockHub
from models import assert_close

CACHE = Path("home/hub/models--org--net")


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path, perceptron):
    for name in [name for name in os.environ if name.startswith("HF_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with MockHub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        hub.publish({"onnx/model.onnx": perceptron.read_bytes()})
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        yield hub
        hub.shutdown()


def with_external_data(location):
    """A model that looks for its weights at `location`, and those weights."""
    path = models.perceptron("split.onnx", save_as_external_data=True, location="split.data")
    model = onnx.load(path, load_external_data=False)
    for entry in [entry for tensor in model.graph.initializer for entry in tensor.external_data]:
        if entry.key == "location":
            entry.value = location
    return model.SerializeToString(), Path("split.data").read_bytes()


def test_downloads_once_into_the_standard_cache(hub, perceptron, inputs, expected):
    assert_close(schwann.compile("org/net").run(inputs), expected)
    commands.succeeds("compile", "org/net")
    assert_close(schwann.load("net.schwann").run(inputs), expected)
    assert len(hub.downloads()) == 1
    snapshot = CACHE / "snapshots" / (CACHE / "refs/main").read_text() / "onnx/model.onnx"
    assert snapshot.readlink() == Path("../../../blobs", hashlib.sha256(perceptron.read_bytes()).hexdigest())


def test_the_cache_can_be_moved(monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", "elsewhere")
    assert commands.execute("inspect", "org/net").stderr == "", "progress is only for terminals"
    assert Path("elsewhere", CACHE.name).is_dir() and not CACHE.exists()


@pytest.mark.parametrize(
    ("model", "revision", "file"),
    [
        ("org/net", "main", "onnx/model.onnx"),
        ("org/old", "main", "onnx/model.onnx"),
        ("org/net@v2", "v2", "model.onnx"),
        ("org/net@refs/pr/1:a b/c#.onnx", "refs/pr/1", "a b/c#.onnx"),
    ],
)
def test_fetches_what_the_id_means_now(hub, inputs, model, revision, file):
    schwann.compile("org/net")
    newer = models.perceptron(Path("newer.onnx"), seed=9)
    hub.publish({file: newer.read_bytes()}, revision)
    assert_close(schwann.compile(model).run(inputs), models.reference(newer, inputs))


def test_fetches_external_data(hub, inputs, expected):
    model, data = with_external_data("data/weights")
    hub.publish({"onnx/model.onnx": model})
    assert "onnx/data/weights" in commands.fails("inspect", "org/net")
    hub.publish({"onnx/model.onnx": model, "onnx/data/weights": data})
    assert_close(schwann.compile("org/net").run(inputs), expected)


def test_external_data_stays_in_the_snapshot(hub):
    hub.publish({"onnx/model.onnx": with_external_data("../../../outside")[0]})
    assert "free of `..`" in commands.fails("inspect", "org/net")
    assert not any("outside" in request.path for request in hub.requests)


def test_says_how_to_name_a_file():
    assert "`org/other:path/to/file.onnx`" in commands.fails("inspect", "org/other")
    with pytest.raises(schwann.Error, match="no `absent.onnx`"):
        schwann.compile("org/net:absent.onnx")


def test_paths_never_reach_the_hub(hub, perceptron):
    for path in ["./org/net", "~/net", "org/net.onnx", "org/net/model", "net", Path("org/net")]:
        with pytest.raises(schwann.Error, match="cannot read"):
            schwann.compile(path)
    Path("org").mkdir()
    assert "cannot read" in commands.fails("inspect", "org/net")
    perceptron.rename("org/net")
    schwann.compile("org/net")
    assert hub.requests == []


def test_offline_uses_only_the_cache(hub, monkeypatch):
    schwann.compile("org/net")
    hub.requests.clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    schwann.compile("org/net")
    assert "HF_HUB_OFFLINE" in commands.fails("inspect", "org/other")
    assert hub.requests == []


def test_the_cache_serves_while_the_hub_is_down(hub):
    schwann.compile("org/net")
    hub.forced_status = 503
    schwann.compile("org/net")
    assert "cannot reach" in commands.fails("inspect", "org/other")


def test_the_token_goes_to_the_hub_alone(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "made-up")
    schwann.compile("org/net")
    for request in hub.requests:
        assert request.headers["Authorization"] == (None if request in hub.downloads() else "Bearer made-up")
    hub.forced_status = 401
    assert "HF_TOKEN" in commands.fails("inspect", "org/net")


@pytest.mark.parametrize("corrupt", [lambda data: data[:-1], lambda data: data[::-1]], ids=["cut", "changed"])
def test_a_bad_download_leaves_nothing_behind(hub, corrupt):
    hub.corrupt = corrupt
    assert "broke off or is damaged" in commands.fails("inspect", "org/net")
    assert [path for path in CACHE.rglob("*") if not path.is_dir()] == []


def test_a_signal_handler_can_stop_a_download(hub):
    def interrupt(data):
        os.kill(os.getpid(), signal.SIGUSR1)
        return data

    hub.corrupt = interrupt
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        schwann.compile("org/net")
    signal.signal(signal.SIGUSR1, previous)
    assert [path for path in CACHE.rglob("*") if not path.is_dir()] == []


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_language_model_is_its_checkpoint_unless_the_onnx_file_is_named(hub, llm, perceptron, inputs, expected):
    hub.publish({**contents(chat_model.FOLDER), "onnx/model.onnx": perceptron.read_bytes()})
    messages = [{"role": "user", "content": "the cat"}]
    assert schwann.LLM("org/net").chat(messages) == llm.chat(messages)
    assert not list(CACHE.rglob("*.onnx"))
    commands.succeeds("generate", "org/net", "--prompt", "the", "--max-tokens", 1)
    commands.succeeds("compile", "org/net")
    assert schwann.LLM("net.schwann").chat(messages) == llm.chat(messages)
    assert_close(schwann.compile("org/net:onnx/model.onnx").run(inputs), expected)


def test_a_sharded_checkpoint_is_fetched_once(hub, monkeypatch):
    folder = chat_model.TESTS / "checkpoints/llama3"
    hub.publish(contents(folder), "v2")
    commands.succeeds("compile", "org/net@v2")
    right = schwann.LLM(folder).generate([3], max_tokens=5)
    assert schwann.LLM("net.schwann").generate([3], max_tokens=5) == right
    assert len(hub.downloads()) == 4
    hub.forced_status = 503
    assert schwann.LLM("org/net@v2").generate([3], max_tokens=5) == right
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert schwann.LLM("org/net@v2").generate([3], max_tokens=5) == right


@pytest.mark.parametrize("name", ["llama3.gguf", "qwen2-00001-of-00002.gguf"])
def test_a_gguf_file_has_to_be_named(hub, name):
    folder = chat_model.TESTS / "checkpoints/gguf"
    hub.publish(contents(folder))
    assert "`org/net:path/to/file.gguf`" in commands.fails("chat", "org/net")
    assert (schwann.LLM(f"org/net:{name}").logits([3]) == schwann.LLM(folder / name).logits([3])).all()


def test_shards_stay_in_the_snapshot(hub):
    hub.publish({"config.json": b"{}", "model.safetensors.index.json": b'{"weight_map": {"w": "../../outside"}}'})
    assert "free of `..`" in commands.fails("chat", "org/net")


def files_of(name):
    folder = miniatures.FOLDER / name
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_embedder_comes_with_its_modules(hub, monkeypatch):
    hub.publish(files_of("bert-dense"), "v2")
    for offline in ["0", "1"]:
        monkeypatch.setenv("HF_HUB_OFFLINE", offline)
        vectors = schwann.compile("org/net@v2").embed(miniatures.TEXTS)
        miniatures.assert_close(vectors, miniatures.expected("bert-dense")["embed"])
    assert not any("expected.npz" in request.path for request in hub.requests)


@pytest.mark.parametrize(("name", "inputs"), [("distilbert", miniatures.TEXTS), ("resnet", miniatures.PHOTOS)])
def test_a_classifier_comes_with_its_vocabulary_or_preprocessor(hub, name, inputs):
    hub.publish(files_of(name), "v2")
    assert schwann.compile("org/net@v2").classify(inputs) == schwann.compile(miniatures.FOLDER / name).classify(inputs)


def test_a_language_model_is_its_checkpoint_even_beside_an_onnx_file(hub):
    files = {path.name: path.read_bytes() for path in chat_model.FOLDER.iterdir() if path.is_file()}
    hub.publish({"generation_config.json": b"{}"} | files | {"onnx/model.onnx": b"never read"}, "v2")
    schwann.compile("org/net@v2").save("net.schwann")
    assert schwann.LLM("net.schwann").generate("the cat", max_tokens=2).token_ids


def test_an_onnx_file_comes_with_the_files_beside_it_and_above(hub):
    files = files_of("bert") | {"onnx/model.onnx": (miniatures.FOLDER.parent / "exported/bert.onnx").read_bytes()}
    hub.publish(files | {"onnx/tokenizer.json": files["tokenizer.json"]}, "v2")
    schwann.compile("org/net@v2")
    snapshot = CACHE / "snapshots" / (CACHE / "refs/v2").read_text()
    fetched = {str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file()}
    assert fetched == {*files, "onnx/tokenizer.json"} - {"tokenizer.json", "model.safetensors", "expected.npz"}
