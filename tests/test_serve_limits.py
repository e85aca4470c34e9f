"""Keys, limits, timeouts, clients that leave, and stopping."""

import json
import os
import signal
import socket
from contextlib import closing

import openai
import pytest

import chat_model
from commands import execute
from server import ENDLESS, HELLO, HOST, Server, endless_model, events, outcome, wait_until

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
    ],
)
def test_a_server_that_cannot_start_says_why(arguments, code, cause):
    result = execute("serve", *arguments, "--port", 0)
    assert result.returncode == code and cause in result.stderr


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
        body.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: here\r\nContent-Length: 9\r\n\r\n{")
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
