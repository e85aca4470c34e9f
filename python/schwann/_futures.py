"""Makes futures of submitted runs. One thread resolves them all, in the order in which the runs end."""

import itertools
import os
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import cache
from threading import Thread
from typing import Any

from schwann._native import Pending, ReadyQueue

Outputs = Future[dict[str, Any]]


class _Collector:
    def __init__(self) -> None:
        self.ready = ReadyQueue()
        self.numbers = itertools.count()
        self.waiting: dict[int, tuple[Pending, Outputs]] = {}
        Thread(target=self.serve, name="schwann", daemon=True).start()

    def add(self, pending: Pending) -> Outputs:
        number, future = next(self.numbers), Outputs()
        self.waiting[number] = pending, future
        future.add_done_callback(lambda _: self.forget(number))
        self.ready.push(number)
        return future

    def forget(self, number: int) -> None:
        """Dropping a run is what stops it."""
        _, future = self.waiting.pop(number)
        if future.cancelled():
            future.set_running_or_notify_cancel()

    def serve(self) -> None:
        while True:
            # The future may be cancelled at any moment.
            with suppress(KeyError, InvalidStateError):
                self.advance(self.ready.wait())

    def advance(self, number: int) -> None:
        pending, future = self.waiting[number]
        try:
            outputs = pending.poll(self.ready, number)
        except Exception as error:  # noqa: BLE001
            future.set_exception(error)
        else:
            if outputs is not None:
                future.set_result(outputs)


_collector = cache(_Collector)
# Threads do not survive a fork. Windows has no fork.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_collector.cache_clear)


def collect(pending: Pending) -> Outputs:
    return _collector().add(pending)
