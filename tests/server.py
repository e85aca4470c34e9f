"""Runs `schwann serve` on a free port of the loopback interface, and talks to it."""

import http.client
import json
import os
import re
import socket
import subprocess
import time
from contextlib import closing
from pathlib import Path

import openai
import tritonclient.http as triton

import chat_model
from commands import SCHWANN

ENCODERS = Path(__file__).parent / "encoders"
HOST = "127.0.0.1"
# Only so that a hang ends.
PATIENCE = 120
HELLO = [{"role": "user", "content": "the cat"}]
# What `endless_model` takes many minutes over.
ENDLESS = {"model": "endless", "prompt": "the", "max_tokens": 10**6, "ignore_eos": True}


class Server:
    def __init__(self, *arguments, ready=True, **environment):
        command = [*SCHWANN, "serve", *map(str, arguments), "--port", "0", "--threads", "1"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen(command, env=os.environ | environment, **pipes)
        self.port = int(self.line(f"Listening on http://{HOST}:"))
        if ready:
            self.line("Serving ")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        assert "has a bug" not in self.process.communicate()[1]

    def line(self, start):
        line = self.process.stdout.readline()
        assert line.startswith(start), line or self.process.stderr.read()
        return line.removeprefix(start)

    def openai(self, key="none"):
        return openai.OpenAI(base_url=f"http://{HOST}:{self.port}/v1", api_key=key, max_retries=0, timeout=PATIENCE)

    def triton(self):
        return triton.InferenceServerClient(f"{HOST}:{self.port}", network_timeout=PATIENCE)

    def socket(self):
        return socket.create_connection((HOST, self.port), PATIENCE)

    def begin(self, path, body=None, headers=None):
        """A connection on which a request has been sent. A dict is sent as JSON."""
        connection = http.client.HTTPConnection(HOST, self.port, timeout=PATIENCE)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        return connection

    def ask(self, path, body=None, headers=None):
        return outcome(self.begin(path, body, headers))

    def metric(self, name, **labels):
        wanted = ",".join(f'{label}="{value}"' for label, value in labels.items())
        found = re.search(f"^schwann_{name}{{{re.escape(wanted)}}} (.+)$", self.ask("/metrics")[1], re.MULTILINE)
        return float(found[1]) if found else 0

    def memory(self, field):
        """A field of the process's status, such as `VmHWM`, in bytes."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(rf"{field}:\s+(\d+)", status)[1]) << 10

    def wait_for_requests(self, count, model="endless"):
        wait_until(lambda: self.metric("requests_in_progress", model=model) == count)


def outcome(connection):
    """The status and the body, which is parsed if it is JSON."""
    with closing(connection):
        response = connection.getresponse()
        body = response.read().decode()
        return response.status, json.loads(body) if response.getheader("Content-Type") == "application/json" else body


def events(text):
    return [event.removeprefix("data: ") for event in text.split("\n\n") if event]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def endless_model():
    return f"endless={chat_model.copy(config={'max_position_embeddings': 2**19}).resolve()}"
