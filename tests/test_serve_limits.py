"""Keys, limits, timeouts, clients that leave, and stopping."""

import http.client
import json
import os
import signal
import socket
import subprocess
from contextlib import ExitStack, closing

import openai
import pytest

import chat_model
import schwann
from commands import SCHWANN, execute
from server import ENDLESS, HELLO, HOST, PATIENCE, Server, endless_model, events, outcome, wait_until

SHORT = ENDLESS | {"max_tokens": 2}
PATH = "/v1/completions"


def tokens_written(server):
    return server.metric("output_tokens_total", model="endless")


def refuses_connections(server):
    try:
        server.socket().close()
    except ConnectionError:
        return True
    return False


@pytest.mark.parametrize(("arguments", "environment"), [(["--api-key", "key"], {}), ([], {"SCHWANN_API_KEY": "key"})])
def test_all_but_health_needs_the_key(arguments, environment):
    with Server(chat_model.FOLDER, *arguments, **environment) as server:
        assert server.openai("key").models.retrieve("chat").id == "chat"
        for wrong in ["ke", "keys", "KEY"]:
            with pytest.raises(openai.AuthenticationError):
                server.openai(wrong).chat.completions.create(model="chat", messages=HELLO)
        assert {server.ask(path)[0] for path in ["/metrics", "/v2", "/v2/models/chat/ready", "/nothing"]} == {401}
        assert {server.ask(path)[0] for path in ["/health", "/v2/health/live", "/v2/health/ready"]} == {200}


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        (["missing.onnx"], 1, "missing.onnx"),
        (["a=one.onnx", "a=two.onnx"], 2, "NAME=MODEL"),
        ([chat_model.FOLDER, "--api-key", ""], 2, "API key"),
        ([chat_model.FOLDER, "--allow-origin", "chat.example"], 2, "SCHEME://HOST"),
        ([chat_model.FOLDER, "--allow-host", "api.example:80"], 2, "without a scheme or a port"),
    ],
)
def test_a_server_that_cannot_start_says_why(arguments, code, cause):
    result = execute("serve", *arguments, "--port", 0)
    assert result.returncode == code and cause in result.stderr


def test_other_sites_cannot_use_a_server_without_a_key():
    def statuses(server, name, values, **others):
        return {server.ask("/v1/models", None, {name: value} | others)[0] for value in values}

    hosts = ["page.example", "page.example:80", "localhost.page.example", "127.0.0.1.page.example", "192.0.2.1", ""]
    origins = ["null", "https://chat.example:444", "http://chat.example", *(f"http://{host}" for host in hosts)]
    local = ["localhost", "LOCALHOST:1", "app.localhost:3000", "127.0.0.2", "[::1]:8000"]
    with Server(endless_model(), "--allow-origin", "https://chat.example/", "--allow-host", "api.example") as server:
        assert statuses(server, "Host", hosts) == statuses(server, "Origin", origins) == {403}
        assert statuses(server, "Host", [*local, "api.example:443"]) == {200}
        assert statuses(server, "Origin", ["https://chat.example", *(f"http://{host}" for host in local)]) == {200}
        status, body = server.ask(PATH, SHORT, {"Origin": "https://page.example", "Content-Type": "text/plain"})
        assert status == 403 and "--allow-origin" in body["error"]["message"] and tokens_written(server) == 0
    with Server(chat_model.FOLDER, "--api-key", "key") as server:
        assert statuses(server, "Host", hosts, Origin="https://page.example", Authorization="Bearer key") == {200}


def test_other_sites_cannot_read_the_monitor():
    command = [*SCHWANN, "monitor", "--port", "0", "--allow-host", "api.example"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as monitor:
        try:
            address, statuses = monitor.stdout.readline().split("/")[2], []
            for headers in [{}, {"Host": "api.example"}, {"Host": "page.example"}, {"Origin": "http://page.example"}]:
                connection = http.client.HTTPConnection(address, timeout=PATIENCE)
                connection.request("GET", "/metrics", headers=headers)
                statuses.append(outcome(connection)[0])
        finally:
            monitor.kill()
    assert statuses == [200, 200, 403, 403]


def test_it_is_alive_before_it_is_ready(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("HF_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with socket.create_server((HOST, 0)) as silent_hub:
        hub = {"HF_ENDPOINT": f"http://{HOST}:{silent_hub.getsockname()[1]}", "HF_HOME": str(tmp_path)}
        with Server("org/net", ready=False, **hub) as server:
            statuses = [server.ask(path)[0] for path in ["/v2/health/live", "/v2/health/ready", "/v1/models"]]
            server.process.terminate()
            assert (statuses, server.process.wait()) == ([200, 503, 503], 0)


def test_large_bodies_get_413():
    with Server(endless_model(), "--max-body", "1MiB") as server:
        with pytest.raises(openai.APIStatusError, match="--max-body") as caught:
            server.openai().embeddings.create(model="endless", input="a" * 20_000_000)
        assert caught.value.status_code == 413
        assert server.ask("/v2/models/endless/infer", (b" " * 100_000 for _ in range(11)))[0] == 413
        assert server.ask(PATH, json.dumps(SHORT).ljust(2**20))[0] == 200


def test_large_bodies_that_stall_leave_room_for_small_ones():
    with Server(endless_model(), "--max-body", "4MiB") as server, ExitStack() as stalled:
        for _ in range(17):
            stalled.enter_context(closing(server.begin(PATH, b" " * (2**22 - 1), {"Content-Length": 2**22})))
        wait_until(lambda: server.ask(PATH, json.dumps(SHORT).ljust(2**22))[0] == 429)
        assert server.ask(PATH, SHORT)[0] == 200


@pytest.mark.parametrize("large", [{"n": 128}, {"prompt": ["the"] * 128}, {"prompt": [5] * 400_000}])
def test_a_small_request_is_answered_while_a_large_one_runs(large):
    with Server(endless_model(), "--cache-tokens", 400_016) as server, closing(server.begin(PATH, ENDLESS | large)):
        wait_until(lambda: server.metric("input_tokens_total", model="endless") > 0)
        assert server.ask(PATH, SHORT | {"prompt": [6] * 40})[0] == 200
        assert server.metric("requests_in_progress", model="endless") == 1


def test_a_full_queue_gets_429_until_a_client_leaves():
    with Server(endless_model(), "--max-queue", 1) as server:
        with closing(server.begin(PATH, ENDLESS)):
            server.wait_for_requests(1)
            with pytest.raises(openai.RateLimitError) as caught:
                server.openai().chat.completions.create(model="endless", messages=HELLO)
            assert caught.value.response.headers["Retry-After"] == "1"
        server.wait_for_requests(0)
        assert server.ask(PATH, SHORT)[0] == 200
        for route, status in [(PATH, 200), ("/v1/chat/completions", 429), (PATH, 499)]:
            assert server.metric("requests_total", route=route, status=status) == 1


@pytest.mark.parametrize("stream", [False, True])
def test_work_stops_when_a_client_leaves_while_queued_in_prefill_or_in_decode(stream):
    with Server(endless_model(), "--cache-tokens", 2**19) as server:
        # The cache has room for only one of them.
        long = ENDLESS | {"prompt": [5] * 400_000, "stream": stream}
        with closing(server.begin(PATH, long)), closing(server.begin(PATH, long)) as queued:
            wait_until(lambda: server.metric("input_tokens_total", model="endless") == 800_000)
            queued.close()
            server.wait_for_requests(1)
        server.wait_for_requests(0)
        assert tokens_written(server) == 0

        with closing(server.begin(PATH, ENDLESS | {"stream": stream})):
            wait_until(lambda: tokens_written(server) > 0)
        server.wait_for_requests(0)
        written = tokens_written(server)
        assert server.ask(PATH, SHORT)[0] == 200 and tokens_written(server) == written + 2


def test_a_late_answer_fails_even_in_the_middle_of_a_stream():
    with Server(endless_model(), "--timeout", 1) as server:
        whole = server.begin(PATH, ENDLESS)
        with pytest.raises(openai.APIError, match="--timeout"):
            chats = server.openai().chat.completions
            list(chats.create(model="endless", messages=HELLO, stream=True, extra_body={"ignore_eos": True}))
        assert outcome(whole)[0] == 504
        server.wait_for_requests(0)


def test_slow_clients_are_dropped_and_hold_nobody_up():
    with Server(endless_model(), "--client-timeout", 1) as server, server.socket() as head, server.socket() as body:
        head.sendall(b"POST /v1/completions HTTP/1.1\r\nHost")
        body.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
        with closing(server.begin(PATH, ENDLESS | {"stream": True, "n": 16, "logprobs": 20})) as deaf:
            deaf.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            wait_until(lambda: tokens_written(server) > 0)
            assert server.ask(PATH, SHORT)[0] == 200
            server.wait_for_requests(0)
        assert head.recv(99) == b"" and body.recv(99).startswith(b"HTTP/1.1 408")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_accepted_requests_finish(number):
    request = json.dumps(SHORT | {"stream": True}).encode()
    with Server(endless_model()) as server, server.socket() as idle:
        unfinished = server.begin(PATH, b"", {"Content-Length": len(request), "Expect": "100-continue"})
        assert unfinished.sock.recv(99).startswith(b"HTTP/1.1 100")
        server.process.send_signal(number)
        wait_until(lambda: refuses_connections(server))
        unfinished.send(request)
        assert events(outcome(unfinished)[1])[-1] == "[DONE]"
        assert (server.process.wait(), idle.recv(1), server.process.stderr.read()) == (0, b"", "")


def test_a_second_signal_ends_it_at_once():
    with Server(endless_model()) as server, closing(server.begin(PATH, ENDLESS)):
        server.wait_for_requests(1)
        server.process.terminate()
        wait_until(lambda: refuses_connections(server))
        assert server.process.poll() is None
        server.process.terminate()
        assert server.process.wait() == 0


def test_no_label_comes_from_a_request():
    with Server(f'a"b\\={chat_model.FOLDER}') as server:
        statuses = [server.ask(path)[0] for path in ["/stranger", "/v1/models/stranger", "/v2/models/stranger", PATH]]
        assert statuses == [404, 404, 404, 405] and server.ask(PATH, {"model": "stranger"})[0] == 404
        text = server.ask("/metrics")[1]
    assert "stranger" not in text and 'schwann_requests_in_progress{model="a\\"b\\\\"} 0' in text


def test_an_overwritten_artifact_makes_the_server_unready():
    schwann.compile(chat_model.FOLDER).save("chat.schwann")
    request = {"model": "chat", "messages": HELLO, "max_tokens": 2}
    with Server("chat.schwann") as server:
        assert server.ask("/v1/chat/completions", request)[0] == 200
        os.truncate("chat.schwann", 0)
        status, body = server.ask("/v1/chat/completions", request)
        assert status == 503 and "overwritten" in body["error"]["message"]
        statuses = [server.ask(path)[0] for path in ["/health", "/v2/models/chat/ready", "/v2/health/live"]]
        assert statuses == [503, 503, 200]
