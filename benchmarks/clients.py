"""HTTP clients that cost little, since they share the cores with the server that they measure."""

import asyncio
import json
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

HOST = "127.0.0.1"
# Only so that a hang ends.
PATIENCE = 600


@dataclass(frozen=True)
class Request:
    kind: str
    message: bytes
    status: int = 200
    # Judges the body, after the clock has stopped.
    is_right: Callable[[bytes], bool] = lambda body: True
    # Whether to hang up after the first event of the stream.
    leaves: bool = False


@dataclass(frozen=True)
class Outcome:
    request: Request
    status: int
    body: bytes
    seconds: float

    @property
    def is_refused(self) -> bool:
        return self.status == 429

    @property
    def is_wrong(self) -> bool:
        return not self.is_refused and not (self.status == self.request.status and self.request.is_right(self.body))


def post(path: str, body: object) -> bytes:
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return f"POST {path} HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data


async def receive(reader: asyncio.StreamReader, leaves: bool) -> tuple[int, bytes]:
    head = await reader.readuntil(b"\r\n\r\n")
    status, length = int(head[9:12]), head.partition(b"content-length: ")[2].partition(b"\r")[0]
    if length:
        return status, await reader.readexactly(int(length))
    parts = []
    while True:
        size = int(await reader.readline(), 16)
        parts.append((await reader.readexactly(size + 2))[:-2])
        if size == 0 or leaves:
            return status, b"".join(parts)


async def client(port: int, requests: Iterator[Request], outcomes: list[Outcome], pause: float) -> None:
    reader, writer = await asyncio.open_connection(HOST, port)
    for request in requests:
        start = time.perf_counter()
        writer.write(request.message)
        status, body = await receive(reader, request.leaves)
        outcomes.append(Outcome(request, status, body, time.perf_counter() - start))
        if request.leaves:
            writer.close()
            reader, writer = await asyncio.open_connection(HOST, port)
        if status == 429:
            await asyncio.sleep(pause)
    writer.close()


def send(port: int, requests: Sequence[Request], clients: int, pause: float = 0.05) -> list[Outcome]:
    """Each client takes the next request when it has its answer, or `pause` seconds after a 429."""

    async def everyone() -> None:
        await asyncio.wait_for(asyncio.gather(*(client(port, rest, outcomes, pause) for _ in range(clients))), PATIENCE)

    rest = iter(requests)
    outcomes: list[Outcome] = []
    asyncio.run(everyone())
    return outcomes
