"""Puts `schwann serve` under a bounded load on the loopback interface, and checks every answer.

    python load.py [--clients 64] [--sentences 2000] [--requests 300] [--rounds 5] [--threads 2]

1. Embeddings, in turns with `Model.embed` on the same sentences.
2. Rounds of mixed requests: embeddings, streamed chats, malformed bodies, and chats whose client leaves.
3. The same against a queue of 8, which must refuse some.

It exits with 1 if an answer differs from the offline one, embeddings reach less than 80% of the offline speed, nothing
is refused under overload, work is left over, or memory grows by more than 5% in the later half of the mixed rounds.
"""

import argparse
import base64
import json
import random
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection
from statistics import median

import numpy as np
import schwann

import host
from cases import Array
from clients import HOST, Outcome, Request, post, send
from command import new_parser, positive, table
from embed import CHECKPOINT, all_sentences

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS, REPLY_TOKENS = 8, 16
LEAST_SHARE, MOST_GROWTH, SHORT_QUEUE = 0.8, 1.05, 8


@dataclass(frozen=True)
class Server:
    port: int
    pid: int

    def resident_mb(self) -> float:
        return host.status_mb("VmRSS", self.pid)

    def falls_idle(self) -> bool:
        for _ in range(100):
            with closing(HTTPConnection(HOST, self.port)) as connection:
                connection.request("GET", "/metrics")
                counts = re.findall(
                    rb"^schwann_requests_in_progress\S* (\d+)", connection.getresponse().read(), re.MULTILINE
                )
            if set(counts) == {b"0"}:
                return True
            time.sleep(0.1)
        return False


@contextmanager
def serving(options: argparse.Namespace, max_queue: int) -> Iterator[Server]:
    # The prefix cache keeps what it is given, so memory would grow until a larger one is full.
    settings = {"port": 0, "threads": options.threads, "max-queue": max_queue, "cache-tokens": 4096}
    command = [sys.executable, "-m", "schwann", "serve", f"embed={options.embedder}", f"chat={options.chat}"]
    command += [f"--{name}={value}" for name, value in settings.items()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            listening, ready = process.stdout.readline(), process.stdout.readline()
            if not ready:
                sys.exit("the server did not start")
            yield Server(int(listening.rpartition(":")[2]), process.pid)
        finally:
            process.kill()


def has_vectors(expected: Array, body: bytes) -> bool:
    found = [np.frombuffer(base64.b64decode(entry["embedding"]), np.float32) for entry in json.loads(body)["data"]]
    return np.array_equal(found, expected)


def has_text(expected: str, body: bytes) -> bool:
    *events, last = (event.removeprefix(b"data: ") for event in body.split(b"\n\n") if event)
    return (
        last == b"[DONE]"
        and "".join(json.loads(event)["choices"][0]["delta"]["content"] for event in events) == expected
    )


def embeddings(texts: list[str], vectors: Array, size: int) -> list[Request]:
    def request(part: slice) -> Request:
        body = {"model": "embed", "input": texts[part], "encoding_format": "base64"}
        return Request("embedding", post("/v1/embeddings", body), is_right=partial(has_vectors, vectors[part]))

    return [request(slice(start, start + size)) for start in range(0, len(texts), size)]


def mixture(options: argparse.Namespace, texts: list[str], vectors: Array) -> list[Request]:
    llm, chats, leavers = schwann.LLM(options.chat, threads=options.threads), [], []
    for seed, text in enumerate(texts[:CHATS]):
        messages = [{"role": "user", "content": text}]
        reply = llm.chat(messages, max_tokens=REPLY_TOKENS, seed=seed).text
        body = {"model": "chat", "messages": messages, "seed": seed, "stream": True}
        short = post("/v1/chat/completions", body | {"max_tokens": REPLY_TOKENS})
        endless = post("/v1/chat/completions", body | {"ignore_eos": True})
        chats.append(Request("chat", short, is_right=partial(has_text, reply)))
        leavers.append(Request("chat, left", endless, leaves=True))
    bodies = [
        ("/v1/embeddings", b'{"model": "embed", "input": ["cut'),
        ("/v1/embeddings", {"model": "embed", "input": [[1, 2]]}),
        ("/v1/chat/completions", {"model": "chat", "messages": 5}),
        ("/v2/models/embed/infer", {"inputs": [{"name": "x", "datatype": "FP32", "shape": [9], "data": [1]}]}),
    ]
    malformed = [Request("malformed", post(path, body), 400) for path, body in bodies]
    draw = random.Random(0)
    kinds = draw.choices(
        [embeddings(texts, vectors, 1), chats, leavers, malformed], [65, 15, 10, 10], k=options.requests
    )
    return [draw.choice(kind) for kind in kinds]


def race(
    options: argparse.Namespace, server: Server, texts: list[str], size: int
) -> tuple[list[Outcome], float, float]:
    """Gives the outcomes, the offline sentences in a second, and the server's share of that."""
    model, outcomes, offline, shares = schwann.compile(options.embedder, threads=options.threads), [], [], []
    requests = embeddings(texts, model.embed(texts), size)
    send(server.port, requests[: options.clients], options.clients)
    for _ in range(options.rounds):
        start = time.perf_counter()
        model.embed(texts)
        middle = time.perf_counter()
        outcomes += send(server.port, requests, options.clients)
        offline.append(len(texts) / (middle - start))
        shares.append((middle - start) / (time.perf_counter() - middle))
    return outcomes, median(offline), median(shares)


def rows(phase: str, outcomes: list[Outcome]) -> Iterator[list[str]]:
    for kind in sorted({outcome.request.kind for outcome in outcomes}):
        own = [outcome for outcome in outcomes if outcome.request.kind == kind]
        times = [outcome.seconds * 1000 for outcome in own if not outcome.is_refused]
        counts = [len(own), len(own) - len(times), sum(outcome.is_wrong for outcome in own)]
        percentiles = [f"{time:.0f}" for time in np.percentile(times, [50, 99])] if times else ["-", "-"]
        yield [f"{phase}: {kind}", *map(str, counts), *percentiles]


def parse_options() -> argparse.Namespace:
    parser = new_parser(__doc__)
    parser.add_argument("--clients", type=positive, default=64, metavar="N")
    parser.add_argument("--sentences", type=positive, default=2000, metavar="N")
    parser.add_argument("--requests", type=positive, default=300, metavar="N", help="in a mixed round")
    parser.add_argument("--rounds", type=positive, default=5, metavar="N")
    parser.add_argument("--threads", type=positive, default=2, metavar="N")
    parser.add_argument("--embedder", default=CHECKPOINT, metavar="MODEL")
    parser.add_argument("--chat", default=CHAT, metavar="MODEL")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    texts = all_sentences()[: options.sentences]
    mixed = mixture(options, texts, schwann.compile(options.embedder, threads=options.threads).embed(texts))
    phases: dict[str, list[Outcome]] = {}
    checks, memory = {}, []
    print(f"{host.cpu_name()}; {options.clients} clients, {options.threads} threads\n")
    with serving(options, max_queue=256) as server:
        for size in [1, 16]:
            phases[f"{size} at a time"], offline, share = race(options, server, texts, size)
            print(f"Embedding {size} at a time: {share:.0%} of the offline {offline:.0f} sentences/s")
            checks[f"embeddings {size} at a time keep up"] = share >= LEAST_SHARE
        for _ in range(options.rounds):
            phases.setdefault("mixed", []).extend(send(server.port, mixed, options.clients))
            memory.append(server.resident_mb())
        checks["no work is left over"] = server.falls_idle()
    checks["nothing is refused without need"] = not any(each.is_refused for phase in phases.values() for each in phase)
    with serving(options, SHORT_QUEUE) as server:
        phases["overload"] = send(server.port, mixed, options.clients)
    checks["overload is refused"] = any(outcome.is_refused for outcome in phases["overload"])
    checks["memory levels off"] = memory[-1] <= MOST_GROWTH * max(memory[: len(memory) // 2 + 1])
    checks["all answers are right"] = not any(outcome.is_wrong for phase in phases.values() for outcome in phase)

    print(f"MB after each mixed round: {', '.join(f'{megabytes:.0f}' for megabytes in memory)}\n")
    header = ["requests", "sent", "429", "wrong", "p50 ms", "p99 ms"]
    print(table(header, [row for phase, outcomes in phases.items() for row in rows(phase, outcomes)]))
    if failed := [name for name, holds in checks.items() if not holds]:
        sys.exit(f"not true: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
