"""Compares ways to use two cores, by the requests a second that two clients get.

    python placement.py [CASE...] [--rounds 5]

Each client sends one request after another. The yardstick is two separate processes, with one core and one client each.
It exits with 1 if any way's outputs differ from theirs, or if two replicas reach less than 0.9 of their speed.
"""

import argparse
import sys
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache, partial
from statistics import median
from typing import Any

import numpy as np
import schwann

import cases
import engines
import host
import turns
from cases import Array, Case, Inputs
from command import new_parser, positive, table

YARDSTICK, REPLICAS = "two processes", "two replicas"
WAYS: dict[str, dict[str, Any]] = {REPLICAS: {"replicas": 2}, "two stages": {"stages": 2}, "undivided": {}}
LEAST_SHARE = 0.9


@cache
def opened(case: Case, **options: Any) -> tuple[schwann.Model, Inputs]:
    return schwann.compile(case.model, **options), case.inputs()


def client(case: Case, requests: int, **options: Any) -> Array:
    model, inputs = opened(case, **options)
    for _ in range(requests):
        first: Array = next(iter(model.run(inputs).values()))
    return first


def side_by_side(tasks: list[tuple[Executor, partial[Array]]]) -> turns.Work:
    return lambda: [future.result() for future in [executor.submit(task) for executor, task in tasks]]


def prepare_processes(case: Case, requests: int) -> turns.Work:
    tasks = [partial(client, case, requests, cores=(core,)) for core in range(2)]
    return side_by_side([(ProcessPoolExecutor(1, turns.SPAWN, host.die_with_parent), task) for task in tasks])


def prepare_threads(case: Case, requests: int, options: dict[str, Any]) -> turns.Work:
    task = partial(client, case, requests, cores=(0, 1), **options)
    task()
    return side_by_side([(ThreadPoolExecutor(1), task) for _ in range(2)])


def requests_per_turn(case: Case) -> int:
    """Enough that filling and draining a pipeline hardly count."""
    client(case, 1)
    return max(10, round(turns.TURN_SECONDS / turns.seconds_for(partial(client, case, 1))))


def parse_options() -> argparse.Namespace:
    parser = new_parser(__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", default=["minilm-query", "bert-128"])
    cases.add_suite_option(parser)
    parser.add_argument("--rounds", type=positive, default=5, help="turns that each way takes")
    return parser.parse_args()


def main() -> None:
    options, rows, faults = parse_options(), [], []
    for case in [cases.find(options.suite, name) for name in options.cases]:
        requests = turns.in_fresh_process(partial(requests_per_turn, case))
        entrants: dict[str, turns.Prepare] = {YARDSTICK: partial(prepare_processes, case, requests)}
        entrants |= {way: partial(prepare_threads, case, requests, settings) for way, settings in WAYS.items()}
        results = turns.race(entrants, options.rounds)
        for way, result in results.items():
            share = turns.median_ratio(results[YARDSTICK].seconds, result.seconds)
            rows.append([case.name, way, f"{2 * requests / median(result.seconds):.1f}", f"{share:.2f}x"])
            if not np.array_equal(result.outputs, results[YARDSTICK].outputs):
                faults.append(f"{case.name}: the outputs of {way} differ")
            if way == REPLICAS and share < LEAST_SHARE:
                faults.append(f"{case.name}: {way} are too slow")
    print(f"{host.cpu_name()}; {', '.join(engines.versions(['schwann']))}\n")
    print(table(["case", "way", "requests/s", "of two processes"], rows))
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
