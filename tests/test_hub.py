"""Hub ids, against a mock."""

import hashlib
import json
import shutil
from contextlib import suppress
from pathlib import Path

import huggingface_hub
import onnx
import pytest
from huggingface_hub.errors import EntryNotFoundError

import chat_model
import commands
import miniatures
import mock_hub
import models
import schwann
from models import assert_close

CACHE = Path("home/hub/models--org--net")
# One of the miniatures' texts is too long for them.
pytestmark = pytest.mark.filterwarnings("ignore::schwann.TruncationWarning")


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path, perceptron):
    with mock_hub.as_endpoint(monkeypatch, tmp_path / "home") as hub:
        hub.publish({"onnx/model.onnx": perceptron.read_bytes()})
        yield hub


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


def test_a_wrong_revision_is_named():
    assert "no revision `v9`" in commands.fails("inspect", "org/net@v9")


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
    index = b'{"weight_map": {"w": "../../outside"}}'
    hub.publish({"config.json": b'{"model_type": "llama"}', "model.safetensors.index.json": index})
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


def with_config(files, **fields):
    return files | {"config.json": json.dumps(json.loads(files["config.json"]) | fields).encode()}


def weight_downloads(hub):
    return [request for request in hub.requests if request.command == "GET" and ".safetensors" in request.path]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"model_type": "nonesuch"}, "model_type"),
        ({"architectures": ["BertForTokenClassification"]}, "architectures"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
    ],
)
def test_no_weights_are_fetched_for_a_model_that_is_refused(hub, perceptron, fields, cause):
    files = with_config(files_of("bert"), **fields)
    hub.publish(files)
    with pytest.raises(schwann.Error, match=cause):
        schwann.compile("org/net")
    hub.publish(files | {"model.onnx": perceptron.read_bytes()})
    assert schwann.compile("org/net")
    assert weight_downloads(hub) == []


def test_no_weights_are_fetched_to_generate_with_an_encoder_or_an_adapter(hub):
    hub.publish(files_of("bert"))
    with pytest.raises(schwann.Error, match="encoder"):
        schwann.LLM("org/net")
    for files in [contents(chat_model.FOLDER), {"adapter_model.safetensors": b"never read"}]:
        hub.publish(files | {"adapter_config.json": b"{}"})
        with pytest.raises(schwann.Error, match="adapter_config.json"):
            schwann.LLM("org/net")
    assert weight_downloads(hub) == []


def test_training_takes_any_head_and_only_the_tokenizer_of_a_preprocessor(hub):
    hub.publish(with_config(files_of("bert"), architectures=["BertForTokenClassification"]))
    hub.publish(with_config(files_of("bert"), model_type="nonesuch") | {"model.safetensors": b"never read"}, "words")
    Path("data.csv").write_text("text,label\n" + "the cat,a\nthe dog,b\n" * 8)
    commands.succeeds("train", "org/net", "--preprocessor", "org/net@words", "--data", "data.csv", "-o", "out")
    assert len(weight_downloads(hub)) == 1


def embed(model="org/net"):
    return schwann.compile(model).embed(miniatures.TEXTS)


def assert_right(model="org/net"):
    miniatures.assert_close(embed(model), miniatures.expected("bert-dense")["embed"])


@pytest.mark.parametrize("status", [404, 503])
def test_one_error_at_any_request_changes_nothing(hub, status):
    hub.publish(files_of("bert-dense"))
    assert_right()
    # A bare 404 is waited out, so only the files that would go unnoticed get one.
    unnoticed = ("/modules.json", "/tokenizer.json")
    requests = [(each.command, each.path) for each in hub.requests if status == 503 or each.path.endswith(unnoticed)]
    for failing in requests:
        shutil.rmtree("home")
        hub.fail_once(lambda request, failing=failing: (request.command, request.path) == failing, status)
        assert_right()


@pytest.mark.parametrize("status", [403, 429, 500])
@pytest.mark.parametrize("file", ["modules.json", "tokenizer.json", "generation_config.json", "onnx/model.onnx"])
def test_a_lasting_error_for_one_file_refuses_the_model(hub, file, status):
    hub.publish(files_of("bert-dense"))
    hub.fault = lambda request: request.path.endswith(file) and request.answer(status, mock_hub.AT_ONCE)
    with pytest.raises(schwann.Error, match=str(status)):
        embed()
    hub.fault = lambda request: False
    assert_right()


def test_a_404_for_a_listed_file_refuses_the_model_and_is_not_remembered(hub):
    hub.publish(files_of("bert-dense"))
    hub.names_errors = False
    hub.fault = lambda request: request.path.endswith("modules.json") and request.answer(404)
    with pytest.raises(schwann.Error, match="404 for `modules.json`"):
        embed()
    hub.fault = lambda request: False
    assert_right()


@pytest.mark.parametrize("lists_files", [True, False])
def test_a_mirror_with_bare_404s_fills_a_cache_that_works_offline(hub, monkeypatch, lists_files):
    hub.publish(files_of("bert-dense"))
    hub.names_errors = False
    hub.lists_files = lists_files
    hub.fail_once(lambda request: request.path.endswith("modules.json"), 404)
    assert_right()
    assert not (CACHE / ".no_exist").exists(), "transformers would trust these marks"
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert_right()


def test_a_spell_of_404s_from_a_plain_mirror_changes_nothing(hub):
    hub.publish(files_of("bert-dense"))
    hub.names_errors = hub.lists_files = False
    failed = []

    def fault(request):
        if len(failed) < 4 and (failed or request.path.endswith("modules.json")):
            failed.append(request.path)
            return request.answer(404)

    hub.fault = fault
    assert_right()


def test_a_wrong_mark_of_another_program_is_not_believed(hub):
    commit = hub.publish(files_of("bert-dense"))
    (CACHE / ".no_exist" / commit).mkdir(parents=True)
    (CACHE / ".no_exist" / commit / "modules.json").touch()
    assert_right()


def test_all_files_come_from_one_commit(hub):
    hub.publish(files_of("bert-dense"))

    def move_on(request):
        if len(hub.requests) == 2:
            hub.publish(files_of("distilbert"))

    hub.fault = move_on
    assert_right()


def test_a_whole_old_commit_serves_if_the_new_one_breaks_off(hub, capfd):
    hub.publish(files_of("bert-dense"))
    assert_right()
    hub.publish(files_of("distilbert"))
    hub.fault = lambda request: request in weight_downloads(hub) and request.answer(503, mock_hub.AT_ONCE)
    assert_right()
    assert "newer commit" in capfd.readouterr().err


def test_the_configuration_of_a_newer_commit_leaves_the_cached_model_usable(hub, monkeypatch):
    hub.publish(files_of("bert-dense"))
    assert_right()
    hub.publish(contents(chat_model.FOLDER))
    commands.succeeds("calc", "org/net")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert_right()


@pytest.mark.parametrize("outage", ["offline", 401, 503])
def test_a_file_that_is_missing_from_the_cache_is_named(hub, monkeypatch, outage):
    commit = hub.publish(files_of("bert-dense") | {"added_tokens.json": b"{}"})
    assert_right()
    if outage == "offline":
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    else:
        hub.forced_status = outage
    snapshot = CACHE / "snapshots" / commit
    for path in [path for path in snapshot.rglob("*") if path.is_file()]:
        path.rename("aside")
        with pytest.raises(schwann.Error, match=f"the cache has no `{path.relative_to(snapshot)}`"):
            embed()
        Path("aside").rename(path)
    assert_right()


def test_a_file_that_cannot_be_downloaded_is_not_left_out_of_a_cached_model(hub):
    commit = hub.publish(files_of("bert-dense") | {"added_tokens.json": b"{}"})
    assert_right()
    (CACHE / "snapshots" / commit / "added_tokens.json").resolve().unlink()
    (CACHE / "snapshots" / commit / "added_tokens.json").unlink()
    shutil.rmtree(CACHE / ".schwann")
    hub.fault = lambda request: request in hub.downloads() and request.answer(500, mock_hub.AT_ONCE)
    with pytest.raises(schwann.Error, match="added_tokens.json"):
        embed()


def download_with_huggingface_hub(hub, *files):
    for file in files:
        with suppress(EntryNotFoundError):
            huggingface_hub.hf_hub_download("org/net", file, endpoint=hub.url, cache_dir=CACHE.parent, token=False)


FETCHED_BY_TRANSFORMERS = [
    "config.json",
    "model.safetensors",
    "tokenizer_config.json",
    "tokenizer.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]


def test_a_language_model_that_transformers_cached_works_offline(hub, monkeypatch, llm):
    hub.publish(contents(chat_model.FOLDER))
    download_with_huggingface_hub(hub, *FETCHED_BY_TRANSFORMERS, "generation_config.json")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    messages = [{"role": "user", "content": "the cat"}]
    assert schwann.LLM("org/net").chat(messages) == llm.chat(messages)


def test_an_embedder_that_transformers_cached_is_refused_offline(hub, monkeypatch):
    hub.publish(files_of("bert-dense"))
    download_with_huggingface_hub(hub, *FETCHED_BY_TRANSFORMERS)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(schwann.Error, match="whether the model has `onnx/model.onnx`"):
        embed()
    with pytest.raises(schwann.Error, match="whether the model has `modules.json`.*run this once online"):
        embed("org/net:model.safetensors")
    monkeypatch.delenv("HF_HUB_OFFLINE")
    hub.requests.clear()
    assert_right()
    assert all("Dense/" in request.path for request in weight_downloads(hub)), "the other weights are shared"


def test_a_downloaded_repository_works_offline_by_its_list_of_files(hub, monkeypatch):
    files = files_of("bert-dense")
    commit = hub.publish(files)
    download_with_huggingface_hub(hub, *files)
    (CACHE / "trees").mkdir()
    listed = {path: {"size": len(data), "blob_id": "0" * 40} for path, data in files.items()}
    (CACHE / f"trees/{commit}.json").write_text(json.dumps({"format_version": 1, "files": listed}))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert_right()


def test_a_cached_checkpoint_does_not_stand_in_for_the_onnx_file(hub, monkeypatch, perceptron):
    hub.publish(files_of("bert-dense") | {"onnx/model.onnx": perceptron.read_bytes()})
    assert_right("org/net:model.safetensors")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert_right("org/net:model.safetensors")
    with pytest.raises(schwann.Error, match="the cache has no `onnx/model.onnx`"):
        embed()
