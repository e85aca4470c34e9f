"""Runs the package's command line, and Python scripts, in processes of their own."""

import json
import os
import subprocess
import sys

import numpy as np

SCHWANN = [sys.executable, "-m", "schwann"]
# Only so that a hang ends.
TIMEOUT = 600
# The cores that these processes may be pinned to. There are none on a system without affinity masks.
CORES = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def capture(command, **settings):
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, check=False, **settings)


def execute(*arguments):
    return capture([*SCHWANN, *map(str, arguments)])


def succeeds(*arguments):
    """Its stdout."""
    result = execute(*arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def fails(*arguments):
    """Its one line of error."""
    result = execute(*arguments)
    assert (result.returncode, result.stdout) == (1, ""), result.stderr
    [line] = result.stderr.splitlines()
    assert line.startswith("error: ") and "has a bug" not in line
    return line


def report(*arguments):
    return json.loads(succeeds(*arguments, "--json"))


def cache_outcome(description):
    return description["cache"] and ("hit" if description["cache"]["hit"] else "stored")


def outputs_of(model, *arguments):
    succeeds("run", model, *arguments, "-o", "outputs.npz")
    with np.load("outputs.npz") as outputs:
        return dict(outputs)


def script(source):
    """For what would harm the test runner if it went wrong."""
    result = capture([sys.executable, "-c", source])
    assert result.returncode == 0, f"exit code {result.returncode}: {result.stderr}"
