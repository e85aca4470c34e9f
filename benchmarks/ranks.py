"""Measures two ranks of one core each: writing text against two threads, and training against one rank on one core.

    python ranks.py [generate] [train] [--rounds 3]

The ways take turns, each in new processes. It exits with 1 if the ranks' tokens or losses differ from one rank's.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import host
from command import new_parser, positive, table
from turns import median_ratio

MPIEXEC = [str(Path(sys.executable).with_name("mpiexec")), "-launcher", "fork", "-hosts", "127.0.0.1", "-iface", "lo"]
TWO, ONE_CORE = [*MPIEXEC, "-n", "2"], ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
WRITERS = {"two threads": ([], 1), "two ranks": ([], 2), "two MPI ranks": (TWO, 2)}
TRAINEE, BATCH, LENGTH, UPDATES = "EleutherAI/pythia-70m", 16, 128, 4
TRAINERS: dict[str, Any] = {
    "one rank": (ONE_CORE, ""),
    "data": (TWO, ""),
    "data, ZeRO-1": (TWO, "--zero1"),
    "tensor": (TWO, "--tp-degree 2"),
    "pipeline of 4 batches": (TWO, "--pp-degree 2 --accumulation 4", 4),
}


def write(model: str, weights: Any, degree: int) -> None:
    """In a process of its own. A mapped file is not counted as memory, so the compile cache is left out."""
    import schwann

    before = host.status_mb("RssAnon")
    llm = schwann.LLM(model, weights=weights, tp_degree=degree, threads=2 // degree, cache=False, draft="none")
    grown, times = host.status_mb("RssAnon") - before, []
    for _ in range(3):
        start = time.perf_counter()
        tokens = llm.generate([1], max_tokens=64, temperature=0, ignore_eos=True).token_ids
        times.append((time.perf_counter() - start) / len(tokens))
    processes = json.loads(subprocess.check_output([sys.executable, "-m", "schwann", "ls", "--json"]))["processes"]
    [[own]] = [process["models"] for process in processes if process["pid"] == os.getpid()]
    memory = {"weights": own["memory_bytes"]["weights"] / 1e6, "grown": grown}
    print(json.dumps({"seconds": median(times), **memory, "tokens": list(tokens)}))


def race_writers(rounds: int) -> bool:
    rows, agrees = [], True
    for model, weights in [(model, weights) for model in MODELS for weights in ["f32", "int8"]]:
        runs: dict[str, list[Any]] = {name: [] for name in WRITERS}
        for name, (launcher, degree) in [*WRITERS.items()] * rounds:
            script = f"import ranks; ranks.write({model!r}, {weights!r}, {degree})"
            output = subprocess.check_output([*launcher, sys.executable, "-c", script], cwd=Path(__file__).parent)
            runs[name].append(json.loads(output))
        seconds, (whole, *_, split) = [[run["seconds"] for run in own] for own in runs.values()], runs.values()
        ratios = [f"{median_ratio(seconds[0], own):.2f}x" for own in seconds[1:]]
        memory = [f"{split[0][kind]:.0f} of {whole[0][kind]:.0f}" for kind in ["weights", "grown"]]
        rows.append([f"{model.split('/')[1]}, {weights}", f"{1 / median(seconds[0]):.0f}", *ratios, *memory])
        agrees &= weights != "f32" or all(own[0]["tokens"] == whole[0]["tokens"] for own in runs.values())
    print(
        table(["model", "two threads, tokens/s", *[*WRITERS][1:], "weights of rank 0, MB", "its process, MB"], rows),
        end="\n\n",
    )
    return agrees


def train(launcher: list[str], flags: str, batches: int = 1) -> dict[str, Any]:
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with TemporaryDirectory() as folder:
        words = np.random.default_rng(0).choice(["the", "cat", "dog", "is", "good"], BATCH * LENGTH * UPDATES)
        (text := Path(folder, "text.txt")).write_text(" ".join(words))
        settings = f"--validation 0 --epochs 1 --max-length {LENGTH} --batch-size {BATCH // batches} {flags}"
        command = [sys.executable, "-m", "schwann", "train", TRAINEE, "--data", str(text), "-o", f"{folder}/out"]
        report = json.loads(subprocess.check_output([*launcher, *command, "--json", *settings.split()]))
        log = EventAccumulator(f"{folder}/out/logs").Reload()
        speeds, losses = ([event.value for event in log.Scalars(f"train/{name}")] for name in ["throughput", "loss"])
    # The first update compiles.
    return {**report, "speed": median(speeds[1:]), "losses": losses}


def race_trainers(rounds: int) -> bool:
    turns = [{name: train(*way) for name, way in TRAINERS.items()} for _ in range(rounds)]
    rows, alone = [], turns[0]["one rank"]
    for name, first in turns[0].items():
        own, yardstick = ([turn[way]["speed"] for turn in turns] for way in [name, "one rank"])
        shares = [f"{first[kind] / alone[kind]:.2f}x" for kind in ["weight_bytes", "optimizer_bytes"]]
        rows.append([name, f"{median(own):.0f}", f"{median_ratio(own, yardstick):.2f}x", *shares])
    print(table([TRAINEE, "tokens/s", "speedup", "weights of rank 0", "its optimizer"], rows))
    return all(np.allclose(own["losses"], alone["losses"], rtol=1e-3) for own in turns[0].values())


def main() -> None:
    races, parser = {"generate": race_writers, "train": race_trainers}, new_parser(__doc__)
    parser.add_argument("races", nargs="*", metavar="RACE", default=[*races])
    parser.add_argument("--rounds", type=positive, default=3, help="turns that each way takes")
    options = parser.parse_args()
    if unknown := set(options.races) - set(races):
        parser.error(f"there is no race {unknown.pop()}")
    print(f"{host.cpu_name()}\n")
    agreements = [races[name](options.rounds) for name in options.races]
    sys.exit(None if all(agreements) else "the ranks' results differ from one rank's")


if __name__ == "__main__":
    main()
