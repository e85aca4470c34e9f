"""Estimates how runs would scale to many cores, from times that are measured on one.

    python many_cores.py [--cores 16 64] [--llm 1.7b] [--weights int4] [--batch 32]

The jobs are a language model's prefill and decode, and a batch of MiniLM.

The work is cut into chunks as for so many threads, and one thread runs and times them all. The chunks are then
replayed on that many imagined cores, by the thread pool's rules, with a cost for each barrier and each stolen chunk.
"Efficiency" is the time of a run that is made for one thread, over the replayed time and the cores.

The replay knows nothing of shared caches, of clock speeds or of the memory's bandwidth. For decode it therefore gives
the bandwidth that the replayed step would need: memory is the limit on any machine that has less.
"""

import argparse
import heapq
import json
import math
import os
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import cases
import engines
import host
import llm as language_models
import turns
from command import new_parser, positive, table

# A cache line takes about this long from one cluster of cores to another.
HOP = 150e-9
# The ranges of chunks that a thread takes from, its own first.
NEAR_RANGES = 8
REPEATS = 3


@dataclass
class Step:
    kernel: str
    chunks: list[float]
    overlaps: bool
    bytes: int


def barrier(cores: int) -> float:
    """Each thread adds to one counter, and all then read it. That is 2.4 microseconds on 64 cores."""
    return HOP * (2 * math.log2(cores) + cores / 16)


def replay_group(steps: list[Step], cores: int) -> float:
    """The time of parallel steps that have no barrier between them."""

    def ranges(chunks: list[float]) -> list[deque[float]]:
        starts = [math.ceil(len(chunks) * core / cores) for core in range(cores + 1)]
        return [deque(chunks[starts[core] : starts[core + 1]]) for core in range(cores)]

    queues = [ranges(step.chunks) for step in steps]
    # For each core: its clock, itself, and how many ranges it has emptied, over all steps.
    clocks, end = [(0.0, core, 0) for core in range(cores)], 0.0
    while clocks:
        clock, core, emptied = heapq.heappop(clocks)
        step, distance = divmod(emptied, NEAR_RANGES)
        if step == len(steps):
            end = max(end, clock)
            continue
        queue = queues[step][(core + distance) % cores]
        clock += HOP if distance else 0.0
        heapq.heappush(clocks, (clock + queue.popleft(), core, emptied) if queue else (clock, core, emptied + 1))
    return end + barrier(cores)


def replay(steps: list[Step], cores: int) -> tuple[float, float]:
    """The time of a run, and the part of it in which one thread works alone."""
    groups: list[list[Step]] = []
    serial = 0.0
    for step in steps:
        if cores == 1 or len(step.chunks) <= 1:
            serial += sum(step.chunks)
        elif step.overlaps:
            groups[-1].append(step)
        else:
            groups.append([step])
    return serial + sum(replay_group(group, cores) for group in groups), serial


def traced(work: Callable[[], object], phase: str) -> list[Step]:
    """The steps of the runs of `work` in that phase."""
    import schwann

    with schwann.Profiler() as profiler:
        work()
    with TemporaryDirectory() as folder:
        profiler.save(Path(folder) / "trace.json")
        events = json.loads((Path(folder) / "trace.json").read_text())["traceEvents"]
    steps, current = [], ""
    for event in events:
        fields = event["args"]
        if "isa" in fields:
            current = event["name"]
        elif fields.get("chunks") and current == phase:
            steps.append(Step(event["name"], fields["chunks"], fields["overlaps"], fields["bytes"]))
    return steps


def fastest(work: Callable[[], object], phase: str) -> list[Step]:
    """Each chunk with its shortest time of a few, since an interrupt would delay all imagined cores."""
    runs = [traced(work, phase) for _ in range(REPEATS)]
    for step, *repeats in zip(*runs, strict=True):
        step.chunks = np.min([own.chunks for own in [step, *repeats]], axis=0).tolist()
    return runs[0]


def measure(options: argparse.Namespace, source: Path, encoder_file: str, threads: int) -> dict[str, list[Step]]:
    # No thread can have such a stack, so the pool gets no workers, and the caller runs every chunk.
    os.environ.update(RUST_MIN_STACK=str(1 << 60), TOKENIZERS_PARALLELISM="false")
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    import schwann

    random = np.random.default_rng(0)
    llm = schwann.LLM(source, weights=options.weights, threads=threads, draft="none")

    def generate(prompt_tokens: int) -> None:
        llm.generate(random.integers(100, 30_000, prompt_tokens).tolist(), max_tokens=2, ignore_eos=True)

    encoder = schwann.compile(encoder_file, threads=threads)
    ids = random.integers(100, 30_000, (options.batch, 128))
    values = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    return {
        "prefill": fastest(partial(generate, options.prompt_tokens), "prefill"),
        "decode": fastest(partial(generate, 264), "decode"),
        "encoder": fastest(partial(encoder.run, {port.name: values[port.name] for port in encoder.inputs}), "run"),
    }


def parse_options() -> argparse.Namespace:
    parser = new_parser(__doc__)
    parser.add_argument("--cores", nargs="+", type=positive, default=[16, 64], metavar="N")
    parser.add_argument("--llm", choices=language_models.MODELS, default="1.7b")
    cases.add_suite_option(parser)
    parser.add_argument("--weights", default="int4")
    parser.add_argument("--prompt-tokens", type=positive, default=1024, metavar="N")
    parser.add_argument("--batch", type=positive, default=32, help="the encoder's texts, of 128 tokens each")
    return parser.parse_args()


def main() -> None:
    from huggingface_hub import hf_hub_download

    options, rows = parse_options(), []
    source = turns.in_fresh_process(partial(language_models.checkpoint, options.llm, options.suite))
    jobs = partial(measure, options, source, hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    measured = {cores: turns.in_fresh_process(partial(jobs, cores)) for cores in [1, *options.cores]}
    for job, alone in measured[1].items():
        for cores in options.cores:
            steps = measured[cores][job]
            seconds, serial = replay(steps, cores)
            efficiency = replay(alone, 1)[0] / seconds / cores
            bandwidth = f"{sum(step.bytes for step in steps) / seconds / 1e9:.0f} GB/s" if job == "decode" else "-"
            rows.append(
                [job, str(cores), f"{1e3 * seconds:.2f}", f"{efficiency:.0%}", f"{serial / seconds:.0%}", bandwidth]
            )
    print(f"{host.cpu_name()}; {engines.versions(['schwann'])[0]}\n")
    print(table(["job", "cores", "ms", "efficiency", "serial", "needs"], rows))


if __name__ == "__main__":
    main()
