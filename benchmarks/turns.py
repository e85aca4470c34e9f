"""Times engines fairly on a noisy host.

Each engine lives in its own process and is frozen while another is timed, so that spinning threads
steal nothing. Engines take short turns, so that a drift in the host's speed hits all alike.
"""

import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from multiprocessing.connection import Connection
from statistics import median
from typing import Any, TypeVar

import numpy as np

import host
from engines import Outputs

T = TypeVar("T")
Work = Callable[[], Outputs]
# Runs in the engine's process, so it must pickle.
Prepare = Callable[[], Work]

TURN_SECONDS = 0.25
# A forked child would inherit the parent's imports and memory.
SPAWN = multiprocessing.get_context("spawn")


@dataclass(frozen=True)
class Result:
    outputs: Outputs
    seconds: list[float]  # of one run, in each round
    peak_mb: float


def in_fresh_process(task: Callable[[], T]) -> T:
    with ProcessPoolExecutor(1, SPAWN) as process:
        return process.submit(task).result()


def seconds_for(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def time_turn(work: Callable[[], object], seconds: float = TURN_SECONDS) -> float:
    """Repeats the work for one turn and returns its median time."""
    times: list[float] = []
    while sum(times) < seconds:
        times.append(seconds_for(work))
    return median(times)


def serve_turns(prepare: Prepare, pipe: Connection) -> None:
    work = prepare()
    work()
    pipe.send([np.asarray(output) for output in work()])
    while pipe.recv():
        pipe.send((time_turn(work), host.peak_mb()))


class Racer:
    """An engine's process, frozen except while the parent waits for its reply."""

    def __init__(self, name: str, prepare: Prepare) -> None:
        self.name = name
        self.pipe, theirs = SPAWN.Pipe()
        self.process = SPAWN.Process(target=serve_turns, args=(prepare, theirs))
        self.process.start()
        theirs.close()

    def reply(self) -> Any:
        assert self.process.pid is not None
        os.kill(self.process.pid, signal.SIGCONT)
        try:
            message = self.pipe.recv()
        except (EOFError, ConnectionResetError):
            self.process.join()
            sys.exit(f"{self.name} died with exit code {self.process.exitcode}")
        os.kill(self.process.pid, signal.SIGSTOP)
        return message

    def turn(self) -> tuple[float, float]:
        """Returns the seconds that one run took, and the process's peak memory so far."""
        self.pipe.send(True)
        seconds, peak_mb = self.reply()
        return seconds, peak_mb

    def close(self) -> None:
        # A frozen process acts on no gentler signal.
        self.process.kill()
        self.process.join()
        self.pipe.close()


def race(entrants: Mapping[str, Prepare], rounds: int) -> dict[str, Result]:
    with ExitStack() as cleanup:
        racers, outputs = {}, {}
        for name, prepare in entrants.items():
            racers[name] = cleanup.enter_context(closing(Racer(name, prepare)))
            outputs[name] = racers[name].reply()
        turns = [{name: racer.turn() for name, racer in racers.items()} for _ in range(rounds)]

    results = {}
    for name in entrants:
        seconds, peaks_mb = zip(*(turn[name] for turn in turns), strict=True)
        results[name] = Result(outputs[name], list(seconds), max(peaks_mb))
    return results


def median_ratio(numerators: list[float], denominators: list[float]) -> float:
    """Pairs the times round by round, which cancels the host's drift."""
    return median(above / below for above, below in zip(numerators, denominators, strict=True))
