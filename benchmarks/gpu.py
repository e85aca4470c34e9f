"""Races schwann on a GPU against PyTorch on the same one, on real shapes with seeded weights. It needs no network.

    python gpu.py [CASE...] [--device cuda] [--side schwann] [--layers N] [--profile] [--out DIR]

schwann has `auto_cast="matmult"`. PyTorch has bfloat16, and the speedup is over the faster of eager and compiled.
Inputs start in ordinary host memory and outputs end there, except in the column `resident`. An error is the relative L2
distance from PyTorch's answer in true float32. The speedup of int4 is over schwann's bf16.

As many cases as fit in the GPU's memory are prepared at once. Then they are timed one by one, with their ways taking turns.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from dataclasses import asdict
from importlib.metadata import version
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory

from command import new_parser, positive
from gpu_races import catalog, report
from gpu_races.case import CAST, OURS, THEIRS, Setup
from gpu_races.report import Results
from gpu_races.sides import Figures, Side, SideFailure, profile, time_turn

FIGURES_FILE, PROFILE_FILE = "figures.json", "profile.txt"
# What preparing must leave of the time, for each case that is then timed.
TIMING_SECONDS = 2
# Checkpoints go to shared memory if it has this much room.
SHARED_MEMORY, MODELS_BYTES = Path("/dev/shm"), 30e9


def nvidia_card() -> tuple[str, float]:
    """Describes the first NVIDIA GPU, and returns its free memory in gigabytes: 0 if there is none."""
    query = ["nvidia-smi", "--id=0", "--query-gpu=name,driver_version,memory.free", "--format=csv,noheader,nounits"]
    try:
        name, driver, mebibytes = subprocess.check_output(query, text=True).split(", ")
        return f"{name}, driver {driver}", int(mebibytes) * 2**20 / 1e9
    except (OSError, ValueError, subprocess.CalledProcessError):
        return "No NVIDIA GPU", 0


def sides_of(name: str, options: argparse.Namespace) -> list[str]:
    sides = catalog.CASES[name].sides
    return [side for side in sides if options.side in (None, side) or name == catalog.COPY]


def waves(names: list[str], gigabytes: float, options: argparse.Namespace) -> list[list[str]]:
    """Divides the cases into groups that fit in the GPU's memory together.

    An int4 case stays with its bf16 one. Either may write their checkpoint, for which only the latter has room.
    """

    def need(wave: list[str]) -> float:
        return sum(catalog.CASES[name].gigabytes * len(sides_of(name, options)) for name in wave)

    found: list[list[str]] = []
    for _, own in groupby(names, lambda name: name.removesuffix(catalog.INT4_SUFFIX)):
        group = list(own)
        if wave := next((wave for wave in found if need(wave + group) <= gigabytes), None):
            wave += group
        else:
            found.append(group)
    return found


class Races:
    def __init__(self, options: argparse.Namespace, setup: Setup, machine: str, earlier: Results) -> None:
        self.options, self.setup, self.machine, self.earlier = options, setup, machine, earlier
        self.results: Results = {}

    def run_wave(self, names: list[str], deadline: float) -> None:
        print(f"Preparing {', '.join(names)}", file=sys.stderr)
        ready_by = deadline - TIMING_SECONDS * len(names)
        with ExitStack() as cleanup:
            sides = {
                name: [
                    cleanup.enter_context(closing(Side(name, catalog.CASES[name], side, self.setup, ready_by)))
                    for side in sides_of(name, self.options)
                ]
                for name in names
            }
            owners: dict[str, dict[str, Side]] = {name: {} for name in names}
            for name in names:
                self.results[name] = dict(self.earlier.get(name, {}))
                for side in sides[name]:
                    figures = side.prepared()
                    self.results[name] |= figures
                    owners[name] |= dict.fromkeys(figures, side)
            for name in names:
                self.time(name, owners[name], deadline)
                self.save()
            for name in names:
                if self.options.profile and CAST in owners[name] and not self.results[name][CAST].failure:
                    self.profile(name, owners[name][CAST], deadline)

    def time(self, name: str, owners: dict[str, Side], deadline: float) -> None:
        print(f"Timing {name}", file=sys.stderr)
        start = time.monotonic()
        for _ in range(self.options.rounds):
            for way, side in owners.items():
                figures = self.results[name][way]
                try:
                    if not figures.failure:
                        figures.seconds.append(side.ask(time_turn, way, deadline))
                except SideFailure as failure:
                    figures.failure = str(failure)
            # A slow case must leave time for the others.
            if time.monotonic() - start > TIMING_SECONDS * self.options.rounds / 3:
                break

    def profile(self, name: str, side: Side, deadline: float) -> None:
        try:
            sections, text = side.ask(profile, CAST, deadline)
        except SideFailure as failure:
            self.results[name]["profile"] = Figures(failure=str(failure))
            return
        print(report.kernels(name, sections), flush=True)
        if self.options.out:
            with open(self.options.out / PROFILE_FILE, "a") as file:
                file.write(f"# {name}\n\n{text}\n\n")

    def save(self) -> None:
        if self.options.out:
            cases = {name: {way: asdict(own) for way, own in ways.items()} for name, ways in self.results.items()}
            draft = self.options.out / f".{FIGURES_FILE}"
            draft.write_text(json.dumps({"machine": self.machine, "arguments": sys.argv[1:], "cases": cases}, indent=1))
            draft.replace(self.options.out / FIGURES_FILE)


def read_figures(file: str) -> Results:
    try:
        cases = json.loads(Path(file).read_text())["cases"]
        return {name: {way: Figures(**own) for way, own in ways.items()} for name, ways in cases.items()}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise argparse.ArgumentTypeError(f"expected the {FIGURES_FILE} of an earlier run: {error}") from None


def parse_options() -> argparse.Namespace:
    parser, names = new_parser(__doc__), [*catalog.GROUPS, *catalog.CASES]
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", default=catalog.DEFAULT, help=f"any of {', '.join(names)}")
    add("--device", default="cuda", help="schwann's")
    add("--torch-device", default="cuda", help="PyTorch's, which also draws the weights and computes the true answers")
    add("--side", choices=[OURS, THEIRS], help="run only this side")
    add("--against", type=read_figures, default={}, metavar="FILE", help=f"take PyTorch's side from a {FIGURES_FILE}")
    add("--layers", type=positive, metavar="N", help="at most so many, for a quick look")
    add("--miniature", action="store_true", help="tiny models of one layer, to rehearse without a GPU")
    add(
        "--profile", action="store_true", help=f"print schwann's slowest kernels, and write all steps to {PROFILE_FILE}"
    )
    add("--rounds", type=positive, default=3, metavar="N")
    add("--seconds", type=positive, default=900, metavar="N", help="give up on what is not done by then")
    add("--memory", type=positive, metavar="GB", help="of the GPU; by default what nvidia-smi calls free")
    add("--models", type=Path, metavar="DIR", help="keep the seeded models here, for the next run")
    add("--out", type=Path, metavar="DIR", help=f"write {FIGURES_FILE} and {PROFILE_FILE} here")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(names):
        parser.error(f"no case is named {min(unknown)}; choose from {', '.join(names)}")
    if options.side == THEIRS and (options.profile or options.against):
        parser.error("`--profile` and `--against` need schwann's side")
    if options.against:
        options.side = OURS
    return options


def main() -> None:
    options = parse_options()
    deadline = time.monotonic() + options.seconds
    card, gigabytes = nvidia_card()
    machine = f"{card}; schwann on {options.device}, PyTorch {version('torch')} on {options.torch_device}"
    for folder in filter(None, [options.out, options.models]):
        folder.mkdir(parents=True, exist_ok=True)
    if options.out:
        (options.out / PROFILE_FILE).unlink(missing_ok=True)
    # Every process would otherwise start a compiler for each core.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
    earlier = {name: report.peers_of(ways) for name, ways in options.against.items()}
    names = [name for name in catalog.chosen(options.cases) if sides_of(name, options)]
    has_room = SHARED_MEMORY.is_dir() and shutil.disk_usage(SHARED_MEMORY).free > MODELS_BYTES

    with TemporaryDirectory(dir=SHARED_MEMORY if has_room else None, ignore_cleanup_errors=True) as scratch:
        layers = options.layers or (1 if options.miniature else None)
        setup = Setup(options.device, options.torch_device, options.models or Path(scratch), layers, options.miniature)
        races = Races(options, setup, machine, earlier)
        left = waves(names, options.memory or gigabytes, options)
        while left:
            now = time.monotonic()
            # A wave may take more than its share, since later ones find the libraries loaded.
            share = min(1, 1.25 / len(left))
            races.run_wave(left.pop(0), now + (deadline - now) * share)
    races.save()
    print(f"{machine}\n{report.summary({name: races.results[name] for name in names}, setup)}")
    sys.exit(any(figures.failure for ways in races.results.values() for figures in ways.values()))


if __name__ == "__main__":
    main()
