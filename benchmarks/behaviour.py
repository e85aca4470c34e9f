"""Measures how an engine behaves in a long-lived service, each check in a fresh process.

    python behaviour.py [CHECK...] [--threads 2] [--engine schwann] [--requests 10000]

idle        CPU use from 100 ms after the last request. Aim: under 1% of a core.
in-turn     Three models run in turn, over each one's time alone. Aim: within 10%.
varied      Resident memory over many small requests of varied shape. Aim: it levels off.
huge        Resident memory around one huge request. Aim: small requests give the scratch back.
new-length  The first run at a new length, over a repeat of it. Aim: the same time.
"""

import argparse
import random
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

import cases
import engines
import host
from cases import Inputs
from command import new_parser, positive, table
from engines import ENGINES, Model
from turns import in_fresh_process, median_ratio, seconds_for, time_turn

# Each figure's description, and its value with the unit.
Figures = dict[str, str]

TEXT_CASE = "minilm-query"
NEIGHBOUR_CASES = [TEXT_CASE, "resnet50", "bert-128"]
NEIGHBOUR_ROUNDS = 9
GRACE_SECONDS = 0.1
IDLE_SECONDS = 1.0
SMALL_TOKENS = 64
SMALL_SHAPES = [
    (batch, length) for batch in range(1, SMALL_TOKENS + 1) for length in range(1, SMALL_TOKENS // batch + 1)
]
HUGE_SHAPE = (32, 512)
SETTLING_REQUESTS = 200
NEW_LENGTHS = range(16, 128)


@dataclass(frozen=True)
class Setup:
    suite: Path
    engine: str
    threads: int
    requests: int

    def load(self, name: str) -> tuple[Model, Inputs]:
        """Returns the case's model, already run once, and its inputs."""
        case = cases.find(self.suite, name)
        model, inputs = engines.load(self.engine, case.model, self.threads), case.inputs()
        model(inputs)
        return model, inputs


def resized(query: Inputs, shape: tuple[int, int]) -> Inputs:
    """Repeats the query's tokens. New ones would page in more of a mapped embedding table, like a leak."""
    return {name: np.resize(array, shape) for name, array in query.items()}


def send_small_requests(model: Model, query: Inputs, count: int, rng: random.Random) -> None:
    for _ in range(count):
        model(resized(query, rng.choice(SMALL_SHAPES)))


def resident() -> str:
    return f"{host.resident_mb():.1f} MB"


def idle(setup: Setup) -> Figures:
    model, query = setup.load(TEXT_CASE)
    time_turn(partial(model, query))
    time.sleep(GRACE_SECONDS)
    before = time.process_time()
    elapsed = seconds_for(partial(time.sleep, IDLE_SECONDS))
    share = (time.process_time() - before) / elapsed
    return {f"CPU use for {IDLE_SECONDS:g} s, from {1e3 * GRACE_SECONDS:g} ms after a request": f"{share:.2%}"}


def in_turn(setup: Setup) -> Figures:
    """Counts the caches that a neighbour evicts, as well as the cores that its spinning threads take."""
    loaded = {name: setup.load(name) for name in NEIGHBOUR_CASES}
    works = {name: partial(model, inputs) for name, (model, inputs) in loaded.items()}
    alone: dict[str, list[float]] = {name: [] for name in works}
    shared: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(NEIGHBOUR_ROUNDS):
        for name, work in works.items():
            time.sleep(IDLE_SECONDS / 2)  # the other models' threads park
            work()
            alone[name].append(time_turn(work))
        # The last model has just run, so even the first one follows a neighbour.
        for name, work in works.items():
            shared[name].append(seconds_for(work))
    return {f"{name} in turn / alone": f"{median_ratio(shared[name], alone[name]):.2f}x" for name in works}


def varied(setup: Setup) -> Figures:
    model, query = setup.load(TEXT_CASE)
    rng = random.Random(0)
    figures, sent = {}, 0
    for milestone in (setup.requests // part for part in (100, 10, 2, 1)):
        send_small_requests(model, query, milestone - sent, rng)
        sent = milestone
        figures[f"resident after {sent:,} requests of varied shape"] = resident()
    return figures


def huge(setup: Setup) -> Figures:
    model, query = setup.load(TEXT_CASE)
    rng = random.Random(0)
    send_small_requests(model, query, SETTLING_REQUESTS, rng)
    figures = {f"resident before one request of shape {HUGE_SHAPE}": resident()}
    model(resized(query, HUGE_SHAPE))
    figures["peak, up to the end of it"] = f"{host.peak_mb():.1f} MB"
    figures["resident just after it"] = resident()
    send_small_requests(model, query, SETTLING_REQUESTS, rng)
    figures[f"resident {SETTLING_REQUESTS} small requests later"] = resident()
    return figures


def new_length(setup: Setup) -> Figures:
    model, query = setup.load(TEXT_CASE)
    time_turn(partial(model, query))
    _, seen = query["input_ids"].shape
    lengths = [length for length in NEW_LENGTHS if length != seen]
    random.Random(0).shuffle(lengths)
    first, repeat = [], []
    for length in lengths:
        work = partial(model, resized(query, (1, length)))
        first.append(seconds_for(work))
        repeat.append(seconds_for(work))
    extra_ms = 1e3 * median(new - old for new, old in zip(first, repeat, strict=True))
    return {
        f"first run / repeat, median of {len(lengths)} new lengths": f"{median_ratio(first, repeat):.2f}x",
        "extra time of that first run": f"{extra_ms:.2f} ms",
    }


CHECKS: dict[str, Callable[[Setup], Figures]] = {
    "idle": idle,
    "in-turn": in_turn,
    "varied": varied,
    "huge": huge,
    "new-length": new_length,
}


def parse_options() -> argparse.Namespace:
    parser = new_parser(__doc__)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help="by default, all of them")
    cases.add_suite_option(parser)
    parser.add_argument("--threads", type=positive, default=2, metavar="N")
    parser.add_argument("--engine", choices=ENGINES, default="schwann")
    parser.add_argument("--requests", type=positive, default=10_000, help="how many the `varied` check sends")
    options = parser.parse_args()
    if unknown := [name for name in options.checks if name not in CHECKS]:
        parser.error(f"no check is named {unknown[0]}; choose from {', '.join(CHECKS)}")
    return options


def main() -> None:
    options = parse_options()
    [version] = engines.versions([options.engine])
    setup = Setup(options.suite, options.engine, options.threads, options.requests)
    figures: Figures = {}
    for name in options.checks or CHECKS:
        print(f"Measuring {name}", file=sys.stderr)
        figures |= in_fresh_process(partial(CHECKS[name], setup))
    print(f"{host.cpu_name()}; {version}; threads: {setup.threads}\n")
    print(table(["measure", "value"], figures.items()))


if __name__ == "__main__":
    main()
