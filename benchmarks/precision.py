"""Races schwann's modes of precision against the peers, all taking turns in one run.

    python precision.py [CASE...] [--threads 1 2] [--modes f32 auto int8 ...] [--rounds 7] [--chart FILE.svg]

A speedup is over the faster of ONNX Runtime and OpenVINO in f32. An error is against ONNX Runtime in f32.
The last row is schwann's int8 over ONNX Runtime's dynamic int8, for the cases that have no convolutions to speak of.
Exits with 1 if a mode's error is above its limit.
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import cases
import chart
import engines
import host
import turns
from accuracy import worst_error
from cases import Case
from command import new_parser, positive, table
from race import prepare, reference_outputs

TRANSFORMERS = ["minilm-query", "minilm-batch32", "bert-128", "distilbert-batch16", "vit-base"]
PEERS = ["onnxruntime", "openvino"]
INT8_PEER = "onnxruntime int8"


@dataclass(frozen=True)
class Mode:
    options: dict[str, Any]
    error_limit: float | None = None


MODES = {
    "f32": Mode({}, 1e-4),
    "auto": Mode({"auto_cast": "matmult"}, 2e-3),
    "bf16": Mode({"auto_cast_type": "bf16"}, 1e-2),
    "fp16": Mode({"auto_cast_type": "fp16"}, 2e-3),
    "int8": Mode({"auto_cast_type": "int8"}, 0.05),
    "weights-bf16": Mode({"weights": "bf16"}),
    "weights-int8": Mode({"weights": "int8"}),
    "weights-int4": Mode({"weights": "int4"}),
}

CHARTED = {"f32": "float32", "auto": "--auto-cast matmult", "int8": "--auto-cast-type int8"}

# For each entrant, then for each case.
Figures = dict[str, dict[str, float]]


def prepare_mode(mode: str, case: Case, threads: int) -> turns.Work:
    import schwann

    model, inputs = schwann.compile(case.model, threads=threads, **MODES[mode].options), case.inputs()
    return lambda: list(model.run(inputs).values())


def quantize(case: Case) -> Path:
    """ONNX Runtime's dynamic int8, by channel. Its weights have 7 bits, since 8 saturate on CPUs without VNNI."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    quantized = case.folder / "model.int8.onnx"
    if not quantized.exists() or quantized.stat().st_mtime < case.model.stat().st_mtime:
        model = onnx.load(case.model)
        del model.graph.value_info[:]
        quantize_dynamic(model, quantized, op_types_to_quantize=["MatMul"], per_channel=True, reduce_range=True)
    return quantized


def prepare_int8_peer(model: Path, case: Case, threads: int) -> turns.Work:
    return partial(engines.load("onnxruntime", model, threads), case.inputs())


def race_modes(chosen: list[Case], modes: list[str], threads: int, rounds: int) -> tuple[Figures, Figures]:
    """The speedups and the errors."""
    speedups: Figures = {}
    errors: Figures = {}
    lead: dict[str, float] = {}
    for case in chosen:
        print(f"Racing {case.name}, threads: {threads}", file=sys.stderr)
        entrants: dict[str, turns.Prepare] = {mode: partial(prepare_mode, mode, case, threads) for mode in modes}
        if "int8" in modes and case.name in TRANSFORMERS:
            quantized = turns.in_fresh_process(partial(quantize, case))
            entrants[INT8_PEER] = partial(prepare_int8_peer, quantized, case, threads)
        reference = turns.in_fresh_process(partial(reference_outputs, case))
        results = turns.race(entrants | {peer: partial(prepare, peer, case, threads) for peer in PEERS}, rounds)
        for name in entrants:
            ratios = (turns.median_ratio(results[peer].seconds, results[name].seconds) for peer in PEERS)
            speedups.setdefault(name, {})[case.name] = min(ratios)
            errors.setdefault(name, {})[case.name] = worst_error(results[name].outputs, reference)
        if INT8_PEER in results:
            lead[case.name] = turns.median_ratio(results[INT8_PEER].seconds, results["int8"].seconds)
    return speedups | ({f"int8 over {INT8_PEER}": lead} if lead else {}), errors


def figures_table(title: str, figures: Figures, names: list[str], show: Callable[[float], str], mean: bool) -> str:
    def cells(row: dict[str, float]) -> list[str]:
        own = [show(row[name]) if name in row else "-" for name in names]
        return [*own, show(geometric_mean(row.values()))] if mean else own

    header = [title, *names, *(["geometric mean"] if mean else [])]
    return table(header, ([entrant, *cells(row)] for entrant, row in figures.items()))


def parse_options() -> argparse.Namespace:
    parser = new_parser(__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", default=[*TRANSFORMERS, "resnet50"])
    cases.add_suite_option(parser)
    parser.add_argument("--threads", nargs="+", type=positive, default=[1, 2], metavar="N")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--rounds", type=positive, default=7, help="turns that each entrant takes")
    parser.add_argument("--chart", type=Path, help="draw f32, auto and int8 for the last number of threads")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    chosen = [cases.find(options.suite, name) for name in options.cases]
    names = [case.name for case in chosen]
    print(f"{host.cpu_name()}; {', '.join(engines.versions(['schwann', *PEERS]))}")
    for threads in options.threads:
        speedups, errors = race_modes(chosen, options.modes, threads, options.rounds)
        print("\n" + figures_table(f"speedup, threads: {threads}", speedups, names, "{:.2f}x".format, mean=True))
    if options.chart:
        title = f"Speedup over the faster of ONNX Runtime and OpenVINO in float32, on {threads} threads"
        chart.draw({label: speedups[mode] for mode, label in CHARTED.items() if mode in speedups}, title, options.chart)
    # Threads change no result.
    print("\n" + figures_table("error", errors, names, "{:.1e}".format, mean=False))

    failures = [
        f"{case}: the error of {mode} is {error:.1e}; it must be under {limit:.0e}"
        for mode in options.modes
        for case, error in errors[mode].items()
        if (limit := MODES[mode].error_limit) is not None and error >= limit
    ]
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
