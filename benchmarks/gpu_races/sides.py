"""Runs each side of a case in its own process, so that all prepare at once and one that fails or hangs stops no other."""

import contextlib
import faulthandler
import os
import signal
import sys
import time
import traceback
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

import host
import turns
from gpu_races.case import Case, Setup, Way

TURN_SECONDS = 0.08
# How long a process may take to answer after its deadline has interrupted it.
GRACE_SECONDS = 3
PROFILED_CALLS = 3


@dataclass
class Figures:
    """What is known of one way to run a case."""

    seconds: list[float] = field(default_factory=list)  # in each round
    errors: dict[str, float] = field(default_factory=dict)
    failure: str | None = None


class OutOfTime(BaseException):
    """Not an `Exception`, which PyTorch's compiler would catch."""


def interrupt(*_: object) -> None:
    raise OutOfTime("it was not ready in time")


def logged(label: str, error: BaseException) -> str:
    """Logs an exception in full, and returns one line about it."""
    print(f"{label} failed:\n{''.join(traceback.format_exception(error))}", file=sys.stderr, flush=True)
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def time_turn(way: Way) -> float:
    baseline = turns.time_turn(way.baseline, TURN_SECONDS / 2) if way.baseline else 0
    return (turns.time_turn(way.work, TURN_SECONDS) - baseline) / way.steps


def profile(way: Way) -> tuple[list[dict[str, Any]], str]:
    """Returns the sections of schwann's profile, and its text."""
    import schwann

    with schwann.Profiler() as profiler:
        for _ in range(1 if way.baseline else PROFILED_CALLS):
            way.work()
    return profiler.report["sections"], str(profiler)


def prepare(
    label: str, case: Case, side: str, setup: Setup, deadline: float
) -> tuple[dict[str, Way], dict[str, Figures]]:
    """Prepares as many of a side's ways as it can before the deadline."""
    ways, figures, start = {}, {}, time.monotonic()
    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, max(deadline - start, 0.001))
    name = side
    try:
        for name, prepare_way in case.ways(side, setup).items():
            try:
                ways[name] = prepare_way()
            except Exception as error:  # noqa: BLE001
                figures[name] = Figures(failure=logged(f"{label}, {name}", error))
                continue
            figures[name] = Figures(errors=ways[name].errors)
            seconds = time.monotonic() - start
            print(f"{label}, {name}: ready after {seconds:.0f} s {ways[name].errors}", file=sys.stderr, flush=True)
    except BaseException as error:  # noqa: BLE001
        # A panic of Rust is no `Exception` either.
        figures[name] = Figures(failure=logged(f"{label}, {name}", error))
    signal.setitimer(signal.ITIMER_REAL, 0)
    return ways, figures


def serve(label: str, case: Case, side: str, setup: Setup, deadline: float, pipe: Connection) -> None:
    # In a group of its own, it can be killed together with the compilers that it starts.
    os.setpgid(0, 0)
    host.die_with_parent()
    # Standard output is for the report.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    faulthandler.enable()
    ways, figures = prepare(label, case, side, setup, deadline)
    pipe.send(figures)
    while True:
        task, name = pipe.recv()
        try:
            pipe.send(task(ways[name]))
        except BaseException as error:  # noqa: BLE001
            pipe.send(SideFailure(logged(f"{label}, {name}", error)))


class SideFailure(Exception):
    pass


class Side:
    """The process of one side of a case. It sleeps unless it is preparing or has been asked something."""

    def __init__(self, label: str, case: Case, side: str, setup: Setup, deadline: float) -> None:
        self.side, self.deadline = side, deadline
        self.pipe, theirs = turns.SPAWN.Pipe()
        self.process = turns.SPAWN.Process(target=serve, args=(label, case, side, setup, deadline, theirs))
        self.process.start()
        theirs.close()

    def reply(self, deadline: float) -> Any:
        try:
            if not self.pipe.poll(max(deadline - time.monotonic(), 0)):
                self.close()
                raise SideFailure("it did not answer in time")
            message = self.pipe.recv()
        except (EOFError, ConnectionResetError):
            self.close()
            raise SideFailure(f"its process ended with exit code {self.process.exitcode}") from None
        if isinstance(message, SideFailure):
            raise message
        return message

    def prepared(self) -> dict[str, Figures]:
        try:
            figures: dict[str, Figures] = self.reply(self.deadline + GRACE_SECONDS)
        except SideFailure as failure:
            return {self.side: Figures(failure=str(failure))}
        return figures

    def ask(self, task: Any, way: str, deadline: float) -> Any:
        """Calls `task` on one of the side's ways, in its process."""
        try:
            self.pipe.send((task, way))
        except OSError:
            raise SideFailure("its process has ended") from None
        return self.reply(deadline)

    def close(self) -> None:
        if not self.pipe.closed:
            assert self.process.pid is not None
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.kill()
            self.pipe.close()
            self.process.join(GRACE_SECONDS)
