"""How files get from the hub into the cache: retries, resumption, locks, redirects, proxies and credentials."""

import base64
import fcntl
import hashlib
import os
import select
import signal
import socket
import socketserver
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import commands
import mock_hub
import models
import schwann
from mock_hub import AT_ONCE

CACHE = Path("home/hub/models--org--net")


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path, perceptron):
    with mock_hub.as_endpoint(monkeypatch, tmp_path / "home") as hub:
        hub.publish({"onnx/model.onnx": perceptron.read_bytes()})
        yield hub


def cached_files():
    return [path for path in CACHE.rglob("*") if not path.is_dir()]


def blob_of(contents):
    return CACHE / "blobs" / hashlib.sha256(contents).hexdigest()


@pytest.mark.parametrize("status", [200, 401, 403, 404, 429, 503])
def test_the_cache_serves_whatever_else_the_server_answers(hub, status):
    schwann.compile("org/net")
    hub.forced_status = status
    assert schwann.compile("org/net")
    with pytest.raises(schwann.Error, match="hub failed"):
        schwann.compile("org/other")


def test_the_cache_serves_if_the_server_is_silent(monkeypatch):
    schwann.compile("org/net")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "1")
        assert schwann.compile("org/net")


def test_a_rate_limit_is_waited_out_unless_it_is_too_long(hub):
    hub.fail_once(lambda request: True, 429, {"RateLimit": '"resolvers";r=0;t=9000'})
    assert "429" in commands.fails("inspect", "org/net")
    hub.fail_once(lambda request: True, 429, {"RateLimit": '"resolvers";r=0;t=1'})
    assert schwann.compile("org/net")


def test_a_download_goes_on_however_often_it_is_cut(hub, perceptron):
    contents = perceptron.read_bytes()
    piece = len(contents) // 10
    hub.corrupt = lambda data: data[:piece]
    schwann.compile("org/net")
    ranges = [request.headers["Range"] for request in hub.downloads()]
    assert ranges == [None, *(f"bytes={start}-" for start in range(piece, len(contents), piece))]
    assert blob_of(contents).read_bytes() == contents


def test_a_download_starts_again_if_the_server_takes_no_ranges(hub, perceptron):
    hub.takes_ranges = False
    hub.corrupt = lambda data: data[:999] if len(hub.downloads()) == 1 else data
    schwann.compile("org/net")
    assert blob_of(perceptron.read_bytes()).read_bytes() == perceptron.read_bytes()


@pytest.mark.parametrize("is_damaged", [False, True])
def test_the_next_run_goes_on_with_a_download(hub, is_damaged):
    contents = models.perceptron(Path("large.onnx"), width=768).read_bytes()
    hub.publish({"model.onnx": contents})
    hub.corrupt = lambda data: data[: 2**20]
    hub.fault = lambda request: request.headers["Range"] and request.answer(503, AT_ONCE)
    assert "503" in commands.fails("inspect", "org/net")
    [partial] = cached_files()
    if is_damaged:
        partial.write_bytes(bytes(2**20))
    hub.corrupt = lambda data: data
    hub.fault = lambda request: False
    hub.requests.clear()
    schwann.compile("org/net")
    assert [request.headers["Range"] for request in hub.downloads()] == [f"bytes={2**20}-", *[None] * is_damaged]
    assert blob_of(contents).read_bytes() == contents and not partial.exists()


def test_a_huge_file_is_asked_for_in_ranges(hub):
    facts = {"X-Repo-Commit": "c" * 40, "ETag": '"huge"', "Content-Length": 60 * 10**9}
    hub.fault = lambda request: request.answer(200, facts) if request.command == "HEAD" else request.answer(403)
    commands.fails("inspect", "org/net:huge.gguf")
    assert hub.requests[-1].headers["Range"] == f"bytes=0-{20 * 10**9 - 1}"


def test_a_damaged_download_leaves_nothing_behind(hub):
    hub.corrupt = lambda data: data[::-1]
    assert "its checksum is wrong" in commands.fails("inspect", "org/net")
    assert cached_files() == []


def test_a_truncated_file_in_the_cache_is_fetched_again(perceptron):
    schwann.compile("org/net")
    os.truncate(blob_of(perceptron.read_bytes()), 100)
    assert schwann.compile("org/net")


def take_lock(contents):
    """As `huggingface_hub` does."""
    path = CACHE.parent / ".locks" / CACHE.name / f"{blob_of(contents).name}.lock"
    path.parent.mkdir(parents=True)
    lock = path.open("w")
    fcntl.flock(lock, fcntl.LOCK_EX)
    return lock


@pytest.mark.parametrize("during", ["download", "retry", "lock"])
def test_a_signal_handler_can_stop_a_fetch(hub, perceptron, during):
    def interrupt(data=None):
        os.kill(os.getpid(), signal.SIGUSR1)
        return data

    def is_about_model(request):
        return request.path.endswith("model.onnx")

    if during == "download":
        hub.corrupt = interrupt
    elif during == "retry":
        hub.fault = lambda request: interrupt() or request.answer(503, {"Retry-After": 300})
    else:
        hub.fault = lambda request: is_about_model(request) and interrupt()
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with take_lock(perceptron.read_bytes() if during == "lock" else b""), pytest.raises(KeyboardInterrupt):
        schwann.compile("org/net")
    signal.signal(signal.SIGUSR1, previous)
    assert cached_files() == []


def test_processes_that_start_together_download_once(hub, perceptron):
    with ThreadPoolExecutor(3) as pool:
        with take_lock(perceptron.read_bytes()):
            runs = [pool.submit(commands.succeeds, "inspect", "org/net") for _ in range(3)]
            while sum(request.path.endswith("onnx/model.onnx") for request in hub.requests) < 3:
                assert not any(run.done() for run in runs)
                time.sleep(0.01)
            assert hub.downloads() == []
        assert all(run.result() for run in runs)
    assert len(hub.downloads()) == 1


def test_a_cache_without_symlinks_holds_the_files_once(hub, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_SYMLINKS", "1")
    for _ in range(2):
        schwann.compile("org/net")
    assert not any(path.is_symlink() for path in cached_files()) and not list(CACHE.glob("blobs/*"))
    assert len(hub.downloads()) == 1


def test_only_a_new_cache_is_private(monkeypatch):
    schwann.compile("org/net")
    assert [Path(folder).stat().st_mode & 0o077 for folder in ["home", "home/hub"]] == [0, 0]
    Path("team").mkdir()
    usual = Path("team").stat().st_mode
    monkeypatch.setenv("HUGGINGFACE_HUB_CACHE", "team")
    schwann.compile("org/net")
    assert Path("team").stat().st_mode == Path("team", CACHE.name).stat().st_mode == usual


@pytest.mark.parametrize(("host", "authorization"), [("127.0.0.1", "Bearer made-up"), ("localhost", None)])
def test_an_absolute_redirect_takes_the_token_only_within_its_origin(hub, monkeypatch, host, authorization):
    def redirect(request):
        if request.path.startswith("/mirror/"):
            location = f"http://{host}:{hub.server_port}{request.path.removeprefix('/mirror')}"
            return request.answer(308, {"Location": location})

    hub.fault = redirect
    monkeypatch.setenv("HF_ENDPOINT", f"{hub.url}/mirror/")
    monkeypatch.setenv("HF_TOKEN", "made-up")
    schwann.compile("org/net")
    seen = {(request.path.split("/")[1], request.headers["Authorization"]) for request in hub.requests}
    assert seen == {("mirror", "Bearer made-up"), ("org", authorization), ("storage", None)}


@pytest.mark.parametrize(
    ("variables", "token"),
    [
        ({}, "saved"),
        ({"HF_TOKEN": "new", "HUGGING_FACE_HUB_TOKEN": "old"}, "new"),
        ({"HUGGING_FACE_HUB_TOKEN": "old"}, "old"),
        ({"HF_TOKEN_PATH": "elsewhere"}, "moved"),
        ({"HF_PROFILE": "work", "HF_TOKEN": "new"}, "of-work"),
        ({"HF_PROFILE": "absent"}, None),
        ({"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}, None),
    ],
)
def test_the_token_is_the_one_that_huggingface_hub_would_send(hub, monkeypatch, variables, token):
    Path("home").mkdir()
    Path("home/token").write_text("saved\n")
    Path("home/stored_tokens").write_text("[oauth-home]\nhf_token = of-home\n\n[oauth-work]\nhf_token = of-work\n")
    Path("elsewhere").write_text("moved")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    schwann.compile("org/net")
    assert hub.requests[0].headers["Authorization"] == (token and f"Bearer {token}")


def test_an_expired_token_does_not_keep_a_public_model_away(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "expired")
    hub.fault = lambda request: request.headers["Authorization"] and request.answer(401)
    schwann.compile("org/net")
    assert "HF_TOKEN" in commands.fails("inspect", "org/private")


def test_transformers_offline_counts(hub, monkeypatch):
    monkeypatch.setenv("TRANSFORMERS_OFFLINE", "1")
    assert "TRANSFORMERS_OFFLINE is set" in commands.fails("inspect", "org/net")
    assert hub.requests == []


def test_a_password_in_the_endpoint_goes_to_it_alone(hub, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", hub.url.replace("//", "//me:p%40ss@"))
    schwann.compile("org/net")
    basic = "Basic " + base64.b64encode(b"me:p@ss").decode()
    for request in hub.requests:
        assert request.headers["Authorization"] == (None if request in hub.downloads() else basic)


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("HF_ENDPOINT", "http://me:SECRET@{}"),
        ("HF_ENDPOINT", "http://me:a@SECRET@{}/?key=SECRET"),
        ("HF_ENDPOINT", "http://localhost:SECRET/a@{}"),
        ("HF_ENDPOINT", "me:SECRET@{}"),
        ("HF_TOKEN", "SECRET\nSECRET"),
        ("http_proxy", "gopher://me:SECRET@{}"),
    ],
)
def test_errors_hold_no_password(hub, monkeypatch, variable, value):
    hub.forced_status = 400
    monkeypatch.setenv(variable, value.format(hub.url.removeprefix("http://")))
    with pytest.raises(schwann.Error) as caught:
        schwann.compile("org/net")
    assert "SECRET" not in str(caught.value)


@pytest.mark.parametrize("location", ["{}/storage/loop?Signature=SECRET", "ftp://me:SECRET@localhost/?key=SECRET"])
def test_errors_hold_no_signature(hub, location):
    hub.fault = lambda request: (
        request in hub.downloads() and request.answer(302, {"Location": location.format(hub.url)})
    )
    error = commands.fails("inspect", "org/net")
    assert "redirects" in error and "SECRET" not in error


def test_a_url_in_place_of_a_model_is_not_quoted_whole(hub):
    url = hub.url.replace("//", "//me:SECRET@") + "/model.onnx?key=SECRET"
    error = commands.fails("inspect", url)
    assert "is a URL" in error and "SECRET" not in error
    commands.succeeds("gather-info", url)
    assert b"SECRET" not in zipfile.ZipFile("schwann-info.zip").read("model-1.txt")


class Tunnel(socketserver.StreamRequestHandler):
    """A proxy that speaks CONNECT and SOCKS 5, and leads only to the hub."""

    rbufsize = 0

    def handle(self):
        if self.rfile.read(1) == b"\5":
            self.rfile.read(self.rfile.read(1)[0])
            self.wfile.write(b"\5\0")
            self.connection.recv(512)
            self.wfile.write(b"\5\0\0\1" + bytes(6))
            self.server.uses.append("socks")
        else:
            while self.rfile.readline().strip():
                pass
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            self.server.uses.append("connect")
        with socket.create_connection(self.server.hub.server_address) as hub:
            peers = {hub: self.connection, self.connection: hub}
            while data := (source := select.select(peers, [], [])[0][0]).recv(65536):
                peers[source].sendall(data)


@pytest.mark.parametrize(
    ("variables", "protocol"),
    [
        ({"http_proxy": "http://{}", "ALL_PROXY": "socks5://{}"}, "connect"),
        ({"https_proxy": "http://{}", "all_proxy": "socks5h://{}"}, "socks"),
        ({"http_proxy": "http://{}", "no_proxy": "localhost, 127.0.0.0/8"}, None),
    ],
)
def test_every_request_takes_the_proxy_for_its_scheme(hub, monkeypatch, variables, protocol):
    with mock_hub.running(socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel)) as proxy:
        proxy.hub = hub
        proxy.uses = []
        for name, value in variables.items():
            monkeypatch.setenv(name, value.format(f"127.0.0.1:{proxy.server_address[1]}"))
        commands.succeeds("inspect", "org/net")
    assert proxy.uses == ([protocol] * len(hub.requests) if protocol else [])
