"""Measures what counters and profiling cost, and how close `schwann calc` comes.

    python tools.py [--rounds 15]

Two models that differ only in their counters take turns in one process, run by run; so do runs with and without a profiler.
`calc` is held against a language model that writes 64 tokens, and against the growth of its process since the imports.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import schwann

import cases
import host
import turns
from cases import Case
from command import new_parser, positive, table
from llm import Format, checkpoint

PROMPT, WRITTEN = 480, 64
# Of `calc` and the model, since the bandwidth of a shared machine changes from minute to minute.
TURNS = 3


def overhead(plain: Callable[[], float], watched: Callable[[], float], pairs: int) -> str:
    """Each goes first in half of the pairs."""
    times = [(plain(), watched()) if pair % 2 else (watched(), plain())[::-1] for pair in range(pairs)]
    return f"{median(slow / fast for fast, slow in times) - 1:+.2%}"


def cost_of_counters(case: Case, rounds: int) -> str:
    runs = []
    for setting in ["off", "off", "on"]:
        os.environ["SCHWANN_COUNTERS"] = setting
        runs.append(partial(turns.seconds_for, partial(schwann.compile(case.model).run, case.inputs())))
    # The first only fills the cache, so that the others share their weights.
    return overhead(runs[1], runs[2], 100 * rounds)


def cost_of_profiling(case: Case, rounds: int) -> str:
    timed = partial(turns.seconds_for, partial(schwann.compile(case.model).run, case.inputs()))

    def profiled() -> float:
        # Leaving the block measures the machine, which empties the caches. So each timed run follows another.
        with schwann.Profiler():
            timed()
            return timed()

    return overhead(lambda: [timed(), timed()][1], profiled, 2 * rounds)


def decoding(source: Path, weights: Format) -> tuple[float, float]:
    """The MB that it takes, and its tokens a second."""
    before = host.resident_mb()
    llm = schwann.LLM(source, weights=weights, draft="none")
    write = partial(llm.generate, list(range(PROMPT)), temperature=0, ignore_eos=True)
    write(max_tokens=1)
    seconds = [turns.seconds_for(partial(write, max_tokens=tokens)) for _ in range(3) for tokens in [1, 1 + WRITTEN]]
    return host.resident_mb() - before, WRITTEN / (median(seconds[1::2]) - median(seconds[::2]))


def against_calc(source: Path, weights: Format) -> list[str]:
    command = [sys.executable, "-m", "schwann"]
    subprocess.run([*command, "compile", source, "--weights", weights, "--cache-only"], check=True)
    command += ["calc", str(source), "--json", f"--weights={weights}", "--batch-size=1", f"--length={PROMPT + WRITTEN}"]

    def turn() -> list[float]:
        [row] = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["rows"]
        memory, speed = turns.in_fresh_process(partial(decoding, source, weights))
        return [row["total_bytes"] / 1e6, memory, row["tokens_per_second"], speed]

    medians = [median(column) for column in zip(*(turn() for _ in range(TURNS)), strict=True)]
    pairs = [medians[:2], medians[2:]]
    return [cell for said, found in pairs for cell in [f"{said:.0f}", f"{found:.0f}", f"{said / found - 1:+.0%}"]]


def parse_options() -> argparse.Namespace:
    parser = new_parser(__doc__)
    cases.add_suite_option(parser)
    parser.add_argument("--rounds", type=positive, default=15, metavar="N")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    print(f"{host.cpu_name()}\n")
    print(f"Counters on minilm-query: {cost_of_counters(cases.find(options.suite, 'minilm-query'), options.rounds)}")
    print(f"Profiling on bert-128: {cost_of_profiling(cases.find(options.suite, 'bert-128'), options.rounds)}\n")
    formats: list[Format] = ["int8", "int4"]
    rows = [
        [model, weights, *against_calc(checkpoint(model, options.suite), weights)]
        for model, weights in itertools.product(["135m", "360m"], formats)
    ]
    print(table(["model", "weights", "calc MB", "measured", "off by", "calc tokens/s", "measured", "off by"], rows))


if __name__ == "__main__":
    main()
