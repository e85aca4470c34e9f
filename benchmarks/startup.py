"""Measures the time from a model file to its first answer, and the memory that it takes.

    python startup.py CASE [--threads 2] [--engines schwann onnxruntime openvino] [--rounds 5]

schwann starts from the ONNX file with its compile cache off, empty and warm, and from an artifact. Every start is a
fresh process with a warm file cache, the engines take turns, and the figures are medians. The time leaves out imports. "Peak" is the whole
process's resident memory; "growth" is that peak less what was resident just after the imports.
"""

import argparse
import math
import os
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import cases
import engines
import host
from cases import Case
from command import new_parser, positive, table
from engines import ENGINES
from turns import in_fresh_process


@dataclass(frozen=True)
class Start:
    seconds: float
    peak_mb: float
    growth_mb: float


def measure_start(
    engine: str,
    file: Path,
    case: Case,
    threads: int,
    clock: Callable[[], float] = time.perf_counter,
    cache_size: str = "0",
) -> Start:
    os.environ["SCHWANN_CACHE_SIZE"] = cache_size
    load = ENGINES[engine]()
    inputs = case.inputs()
    before_mb = host.resident_mb()
    began = clock()
    model = load(file, threads)
    model(inputs)
    seconds = clock() - began
    peak_mb = host.peak_mb()
    return Start(seconds, peak_mb, peak_mb - before_mb)


def measure_cached_start(case: Case, threads: int, cache: Path, is_warm: bool) -> Start:
    if not is_warm:
        shutil.rmtree(cache, ignore_errors=True)
    os.environ["SCHWANN_CACHE_URL"] = str(cache)
    return measure_start("schwann", case.model, case, threads, cache_size="100GB")


def weigh(model: Path) -> float:
    """The size of the model's initializers in MB."""
    # Every measured process imports this file again, and must not pay for onnx.
    import onnx

    total: int = sum(
        math.prod(weight.dims) * onnx.helper.tensor_dtype_to_np_dtype(weight.data_type).itemsize
        for weight in onnx.load(model, load_external_data=False).graph.initializer
    )
    return total / 1e6


def measure_starts(case: Case, names: list[str], threads: int, rounds: int) -> dict[str, list[Start]]:
    # Beside the model, so that both files are read from the same file system.
    with TemporaryDirectory(dir=case.folder) as scratch:
        tasks = {}
        for name in names:
            tasks[f"{name} from ONNX"] = partial(measure_start, name, case.model, case, threads)
            if name == "schwann":
                for label, is_warm in [("filling its cache", False), ("from its cache", True)]:
                    tasks[f"{name} {label}"] = partial(
                        measure_cached_start, case, threads, Path(scratch, "cache"), is_warm
                    )
                artifact = Path(scratch, "model").with_suffix(engines.ARTIFACT_SUFFIX)
                in_fresh_process(partial(engines.save_artifact, case.model, artifact, threads))
                tasks[f"{name} from artifact"] = partial(measure_start, name, artifact, case, threads)
        # An extra first round warms the file cache.
        _, *kept = ({label: in_fresh_process(task) for label, task in tasks.items()} for _ in range(1 + rounds))
    return {label: [starts[label] for starts in kept] for label in tasks}


def starts_table(starts: dict[str, list[Start]], weights_mb: float) -> str:
    def memory(mb: float) -> list[str]:
        return [f"{mb:.0f}", f"{mb / weights_mb:.2f}x" if weights_mb else "-"]

    header = ["start", "first answer ms", "peak MB", "peak / weights", "growth MB", "growth / weights"]
    rows = [
        [
            label,
            f"{1e3 * median(start.seconds for start in samples):.0f}",
            *memory(median(start.peak_mb for start in samples)),
            *memory(median(start.growth_mb for start in samples)),
        ]
        for label, samples in starts.items()
    ]
    return table(header, rows)


def parse_options() -> argparse.Namespace:
    parser = new_parser(__doc__)
    parser.add_argument("case", metavar="CASE")
    cases.add_suite_option(parser)
    parser.add_argument("--threads", type=positive, default=2, metavar="N")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--rounds", type=positive, default=5, help="timed starts of each engine")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    versions = engines.versions(options.engines)
    case = cases.find(options.suite, options.case)
    weights_mb = weigh(case.model)
    starts = measure_starts(case, options.engines, options.threads, options.rounds)
    print(f"{host.cpu_name()}; {', '.join(versions)}\n")
    print(f"{case.name}, {weights_mb:.0f} MB of weights, threads: {options.threads}\n")
    print(starts_table(starts, weights_mb))


if __name__ == "__main__":
    main()
