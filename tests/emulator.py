"""Starts processes under `scripts/cuda-emulator`, and has what tests run in them. PyTorch cannot run there."""

import functools
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import commands
import schwann
from programs import not_tested

SCRIPT = Path(__file__).parent.parent / "scripts/cuda-emulator"


@functools.cache
def folder():
    """Where the emulator's libraries are, after building them."""
    if sys.platform != "linux":
        not_tested("the CUDA emulator needs Linux")
    result = commands.capture([SCRIPT, "printenv", "LD_LIBRARY_PATH"])
    if result.returncode != 0:
        not_tested(f"the CUDA emulator cannot be built: {result.stderr}")
    return Path(result.stdout.strip().split(":")[0])


def install(monkeypatch):
    """Gives the emulated card to the processes that a test starts."""
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder()), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def call(function, *arguments, **keywords):
    """The result of one of the functions below, in a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments, **keywords).result(commands.TIMEOUT)


def run(model, batches, **options):
    compiled = schwann.compile(model, **options)
    return [compiled.run(inputs) for inputs in batches]


def logits(model, prompts, **options):
    llm = schwann.LLM(model, **options)
    return [llm.logits(prompt) for prompt in prompts]


def generate(model, prompts, samplings, **options):
    """The tokens of each answer, for each of `samplings`."""
    llm = schwann.LLM(model, **options)
    return [[answer.token_ids for answer in llm.generate_batch(prompts, **settings)] for settings in samplings]


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def memory_of(model, first, **options):
    """How much the process grows by opening `model` after `first`, and the model's counters then."""
    schwann.compile(first, **options)
    before = resident_bytes()
    compiled = schwann.compile(model, **options)
    growth = resident_bytes() - before
    [process] = [own for own in commands.report("ls")["processes"] if own["pid"] == os.getpid()]
    del compiled
    return growth, process["models"][0]


def failure_and_then(model, too_large, inputs, **options):
    """The error of the run that is `too_large`, and the outputs of the next."""
    compiled = schwann.compile(model, **options)
    try:
        compiled.run(too_large)
    except schwann.Error as error:
        return str(error), compiled.run(inputs)
    raise AssertionError("the run did not fail")
