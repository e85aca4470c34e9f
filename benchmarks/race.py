"""Races inference engines on the suite, and checks every output against ONNX Runtime's.

    python race.py [CASE...] [--threads 1 2] [--engines schwann onnxruntime openvino] [--rounds 9] [--json]

The speedup is the first engine's over the fastest of the others. The error is that of the worst output:
relative L2 distance for floats, else the mismatch rate. Memory is the peak of the engine's whole process,
loading included. Exits with 1 if schwann's error is 1e-4 or more.
"""

import argparse
import json
import math
import sys
from dataclasses import asdict, dataclass
from functools import partial
from statistics import geometric_mean, median

import cases
import engines
import host
import turns
from accuracy import worst_error
from cases import Case
from command import new_parser, positive, table
from engines import ENGINES, Outputs

REFERENCE = "onnxruntime"
ERROR_LIMIT = 1e-4


@dataclass(frozen=True)
class Heat:
    """One case at one thread count. The dictionaries are keyed by engine."""

    case: str
    threads: int
    ms: dict[str, float]
    peak_mb: dict[str, float]
    error: dict[str, float]
    speedup: float | None  # None for an engine that ran alone


def prepare(engine: str, case: Case, threads: int) -> turns.Work:
    return partial(engines.load(engine, case.model, threads), case.inputs())


def reference_outputs(case: Case) -> Outputs:
    return prepare(REFERENCE, case, threads=1)()


def run_heat(case: Case, threads: int, reference: Outputs, names: list[str], rounds: int) -> Heat:
    print(f"Racing {case.name}, threads: {threads}", file=sys.stderr)
    results = turns.race({name: partial(prepare, name, case, threads) for name in names}, rounds)
    first, *peers = results.values()
    return Heat(
        case=case.name,
        threads=threads,
        ms={name: 1e3 * median(result.seconds) for name, result in results.items()},
        peak_mb={name: result.peak_mb for name, result in results.items()},
        error={name: worst_error(result.outputs, reference) for name, result in results.items()},
        speedup=min((turns.median_ratio(peer.seconds, first.seconds) for peer in peers), default=None),
    )


def mean_speedup(heats: list[Heat]) -> float | None:
    speedups = [heat.speedup for heat in heats if heat.speedup is not None]
    return geometric_mean(speedups) if speedups else None


def heats_table(heats: list[Heat]) -> str:
    def times(speedup: float | None) -> str:
        return "-" if speedup is None else f"{speedup:.2f}x"

    names = list(heats[0].ms)
    checked = [name for name in names if name != REFERENCE]
    header = [
        "case",
        "speedup",
        *(f"{name} ms" for name in names),
        *(f"{name} MB" for name in names),
        *(f"{name} error" for name in checked),
    ]
    rows = [
        [
            heat.case,
            times(heat.speedup),
            *(f"{heat.ms[name]:.2f}" for name in names),
            *(f"{heat.peak_mb[name]:.0f}" for name in names),
            *(f"{heat.error[name]:.1e}" for name in checked),
        ]
        for heat in heats
    ]
    mean = ["geometric mean", times(mean_speedup(heats))]
    return table(header, [*rows, mean + [""] * (len(header) - len(mean))])


def as_markdown(by_threads: dict[int, list[Heat]], versions: list[str]) -> str:
    tables = [f"Threads: {threads}\n\n{heats_table(heats)}" for threads, heats in by_threads.items()]
    return "\n\n".join([f"{host.cpu_name()}; {', '.join(versions)}", *tables])


def as_json(by_threads: dict[int, list[Heat]], versions: list[str]) -> str:
    def record(heat: Heat) -> dict[str, object]:
        # JSON has no infinity.
        return asdict(heat) | {"error": {name: None if math.isinf(e) else e for name, e in heat.error.items()}}

    report = {
        "cpu": host.cpu_name(),
        "engines": versions,
        "results": [record(heat) for heats in by_threads.values() for heat in heats],
        "mean_speedup_by_threads": {threads: mean_speedup(heats) for threads, heats in by_threads.items()},
    }
    return json.dumps(report, indent=2)


def parse_options() -> argparse.Namespace:
    parser = new_parser(__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="by default, every built case")
    cases.add_suite_option(parser)
    parser.add_argument("--threads", nargs="+", type=positive, default=[1, 2], metavar="N")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--rounds", type=positive, default=9, help="turns that each engine takes")
    parser.add_argument("--json", action="store_true", help="print JSON instead of Markdown")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    versions = engines.versions(options.engines)
    chosen = [cases.find(options.suite, name) for name in options.cases] or cases.find_all(options.suite)

    by_threads: dict[int, list[Heat]] = {threads: [] for threads in options.threads}
    for case in chosen:
        reference = turns.in_fresh_process(partial(reference_outputs, case))
        for threads, heats in by_threads.items():
            heats.append(run_heat(case, threads, reference, options.engines, options.rounds))
    print((as_json if options.json else as_markdown)(by_threads, versions))

    failures = [
        f"{heat.case}, threads: {heat.threads}: schwann's error is {error:.1e}; it must be under {ERROR_LIMIT:.0e}"
        for heats in by_threads.values()
        for heat in heats
        if (error := heat.error.get("schwann", 0.0)) >= ERROR_LIMIT
    ]
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
