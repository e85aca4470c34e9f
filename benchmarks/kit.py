"""Runs the kit that `scripts/gpu-kit` has packed. It goes on after any failure, and prints a table last.

    run [PART...] [--out DIR] [--seconds 470] [--tests TEXT...] [-- ARGUMENTS OF gpu.py]

`cuda` and `vulkan` are the tests of the two back ends, `torch` those of PyTorch's CUDA tensors, and `memcheck` and
`racecheck` some of CUDA's under compute-sanitizer. `races` is gpu.py, whose `--help` lists the cases. By default all
parts run.

The tests run first, side by side, each in its own process: after a bad access, CUDA fails every later call in a process.
"""

import argparse
import contextlib
import lzma
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO

from command import new_parser, positive, table

KIT = Path(__file__).resolve().parents[1]
RACES, TORCH, SANITIZERS = "races", "torch", ["memcheck", "racecheck"]
PARTS = [TORCH, "cuda", "vulkan", *SANITIZERS, RACES]
# The tests of the kernels that use shared memory or compute addresses from tables.
SANITIZED = ["attention", "matmul", "matvec", "norm", "reductions", "gather", "scatter"]
# If the races follow, the tests get this share of the time.
TESTS_SHARE = 0.3
# What the races leave of their time, to report and to end their processes.
REPORT_SECONDS = 8
PRINTED_FAILURES = 8


def execute(command: list[str], deadline: float, stdout: IO[str], stderr: IO[str]) -> int | None:
    """Returns the exit code, or None if the deadline ended the command."""
    try:
        process = subprocess.Popen(command, stdout=stdout, stderr=stderr, process_group=0)
    except OSError as error:
        print(f"error: cannot run {command[0]}: {error.strerror}", file=stderr, flush=True)
        return 127
    try:
        return process.wait(max(deadline - time.monotonic(), 0))
    except subprocess.TimeoutExpired:
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def output_of(command: list[str], deadline: float, stderr: IO[str] | None = None) -> tuple[int | None, str]:
    with TemporaryFile("w+", errors="replace") as output:
        code = execute(command, deadline, output, stderr or output)
        output.seek(0)
        return code, output.read()


def unpack(folders: list[str], scratch: Path) -> None:
    def unpack_file(file: Path) -> None:
        destination = scratch / str(file.relative_to(KIT)).removesuffix(".xz")
        destination.parent.mkdir(parents=True, exist_ok=True)
        destination.write_bytes(lzma.decompress(file.read_bytes()) if file.suffix == ".xz" else file.read_bytes())
        destination.chmod(0o755)

    with ThreadPoolExecutor() as pool:
        list(
            pool.map(unpack_file, [file for folder in folders for file in (KIT / folder).rglob("*") if file.is_file()])
        )


def library_path() -> str:
    """The loader's path, followed by the folders of NVIDIA's wheels, which only the Python package finds by itself."""
    wheels = [Path(entry, "nvidia", name, "lib") for entry in sys.path for name in ["cu13", "cudnn"]]
    folders = [os.environ.get("LD_LIBRARY_PATH"), *(str(folder) for folder in wheels if folder.is_dir())]
    return os.pathsep.join(filter(None, folders))


def folder_of(part: str) -> str:
    return "python" if part in (RACES, TORCH) else f"tests/{'cuda' if part in SANITIZERS else part}"


@dataclass
class Tests:
    """The tests of one part, and what has become of them."""

    part: str
    log: Path
    passed: int = 0
    failures: list[str] = field(default_factory=list)
    not_finished: int = 0

    def commands(self, scratch: Path, filters: list[str], deadline: float) -> dict[str, list[str]]:
        """Returns the command of each chosen test, by its name."""
        if self.part == TORCH:
            # One process, since importing PyTorch takes longer than most tests.
            pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", " or ".join(filters)]
            return {"CUDA tensors": [*pytest, str(KIT / "tests/test_cuda_tensors.py")]}
        prefix = []
        if self.part in SANITIZERS:
            # Some tests provoke errors of the driver's API.
            prefix = ["compute-sanitizer", "--tool", self.part, "--error-exitcode", "1", "--report-api-errors", "no"]
            filters = filters or SANITIZED
            if not shutil.which(prefix[0]):
                self.failures.append("compute-sanitizer is not on the PATH; it comes with the CUDA toolkit")
                return {}
        prefix = ["env", f"LD_LIBRARY_PATH={library_path()}", *prefix]
        commands = {}
        for binary in sorted((scratch / folder_of(self.part)).glob("*")):
            code, listing = output_of([str(binary), "--list", *filters], deadline)
            if code != 0:
                self.record(f"listing {binary.name}", code, listing, 0)
            for name in re.findall(r"^(.*): test$", listing, re.MULTILINE):
                commands[f"{binary.name} {name}"] = [*prefix, str(binary), "--exact", "--nocapture", name]
        if not commands:
            self.failures.append("the kit holds no such tests")
        return commands

    def record(self, name: str, code: int | None, output: str, seconds: float) -> None:
        verdict = {0: "passed", None: "ran out of time"}.get(code, f"FAILED with exit code {code}")
        with open(self.log, "a") as log:
            log.write(f"--- {name} {verdict} after {seconds:.1f} s\n{output[:20_000] if code != 0 else ''}")
        if code is None:
            self.not_finished += 1
        elif code == 0:
            self.passed += 1
        else:
            cause = re.search(r"panicked at (.*\n.*)|========= (?!COMPUTE)(\S.*\n.*)", output)
            text = cause[cause.lastindex or 0] if cause else f"exit code {code}: {output[-200:]}"
            self.failures.append(f"{name}: {' '.join(text.split())[:240]}")


def run_tests(parts: list[str], scratch: Path, options: argparse.Namespace, deadline: float) -> list[Tests]:
    suites = [Tests(part, options.out / f"{part}.log") for part in parts]
    queues = []
    for tests in suites:
        tests.log.write_text("")
        queues.append([(tests, *entry) for entry in tests.commands(scratch, options.tests, deadline).items()])

    def run(command: list[str]) -> tuple[int | None, str, float]:
        start = time.monotonic()
        code, output = output_of(command, deadline) if start < deadline else (None, "")
        return code, output, time.monotonic() - start

    # The parts take turns, so that each has a result when time runs out. The slow sanitizers come last.
    ordered = [entry for turn in zip_longest(*queues) for entry in turn if entry]
    ordered.sort(key=lambda entry: entry[0].part in SANITIZERS)
    with ThreadPoolExecutor(options.jobs) as pool:
        outcomes = pool.map(run, [command for _, _, command in ordered])
        for (tests, name, _), outcome in zip(ordered, outcomes, strict=True):
            tests.record(name, *outcome)
    return suites


def run_races(arguments: list[str], out: Path, deadline: float) -> tuple[bool, str]:
    """Returns whether all went well, and the report."""
    seconds = max(int(deadline - time.monotonic()) - REPORT_SECONDS, 1)
    command = [sys.executable, str(KIT / "benchmarks/gpu.py"), "--out", str(out), "--seconds", str(seconds), *arguments]
    with open(out / f"{RACES}.log", "w") as log:
        code, report = output_of(command, deadline, log)
    if code != 0 and "\n|" not in report:
        ending = "".join((out / f"{RACES}.log").read_text(errors="replace").splitlines(keepends=True)[-8:])
        report += f"{ending}The races {'ran out of time' if code is None else 'failed'}.\n"
    return code == 0, report


def parse_options() -> tuple[argparse.Namespace, list[str]]:
    parser = new_parser(__doc__)
    parser.prog = "run"
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", default=PARTS, help=f"any of {', '.join(PARTS)}")
    add("--out", type=Path, default=Path("gpu-kit-results"), metavar="DIR", help="for the logs and the figures")
    add("--seconds", type=positive, default=470, metavar="N", help="end by then")
    add("--tests", nargs="+", default=[], metavar="TEXT", help="only the tests whose names hold one of these")
    add("--jobs", type=positive, default=min(os.cpu_count() or 1, 16), metavar="N", help="tests at a time")
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    options, race_arguments = parser.parse_args(sys.argv[1:end]), sys.argv[end + 1 :]
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no part is named {min(unknown)}; choose from {', '.join(PARTS)}, and name cases after `--`")
    if race_arguments and RACES not in options.parts:
        parser.error("the arguments after `--` are for the part `races`")
    if options.tests and options.parts == [RACES]:
        parser.error("`--tests` is not for the races; name cases after `--`")
    return options, race_arguments


def main() -> None:
    options, race_arguments = parse_options()
    start, has_races = time.monotonic(), RACES in options.parts
    options.out.mkdir(parents=True, exist_ok=True)
    # Without it, CUDA's tests pass where they find no driver.
    os.environ["SCHWANN_TEST_CUDA"] = "1"
    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        unpack(sorted({folder_of(part) for part in options.parts}), Path(scratch))
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [f"{scratch}/python", os.environ.get("PYTHONPATH")]))
        test_parts = [part for part in PARTS if part in options.parts and part != RACES]
        tests_deadline = start + options.seconds * (TESTS_SHARE if has_races else 1)
        suites = run_tests(test_parts, Path(scratch), options, tests_deadline)
        for tests in suites:
            for failure in tests.failures[:PRINTED_FAILURES]:
                print(f"{tests.part}: {failure}", flush=True)
        is_good, report = run_races(race_arguments, options.out, start + options.seconds) if has_races else (True, "")

    print(report, end="")
    if suites:
        rows = [[own.part, str(own.passed), str(len(own.failures)), str(own.not_finished)] for own in suites]
        print(f"\n{table(['tests', 'passed', 'failed', 'out of time'], rows)}")
    print(f"\nIt took {time.monotonic() - start:.0f} s. The logs are in {options.out}.")
    sys.exit(not is_good or any(tests.failures or tests.not_finished for tests in suites))


if __name__ == "__main__":
    main()
