"""Starts real MPI processes on this machine."""

import os
import sys
from pathlib import Path

from commands import SCHWANN, capture

MPIEXEC = [str(Path(sys.executable).with_name("mpiexec")), "-launcher", "fork", "-hosts", "127.0.0.1", "-iface", "lo"]
OVER_TCP = {"MPIR_CVAR_NOLOCAL": "1", "MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp"}
TRANSPORTS = {"shared memory": {}, "tcp": OVER_TCP | {"FI_TCP_IFACE": "lo"}}


def launch(ranks, *command, transport="shared memory", **environment):
    settings = os.environ | {"SCHWANN_RANK_TIMEOUT": "200"} | TRANSPORTS[transport] | environment
    return capture([*MPIEXEC, "-n", str(ranks), *map(str, command)], env=settings)


def job_succeeds(ranks, *command, **settings):
    """Its stdout."""
    result = launch(ranks, *command, **settings)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def schwann_job(ranks, *arguments, **settings):
    return job_succeeds(ranks, *SCHWANN, *arguments, **settings)


def children(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for own in lists for child in own.read_text().split()]


def process_of(job, rank):
    [proxy], mark = children(job.pid), f"PMI_RANK={rank}\0".encode()
    [found] = [own for own in children(proxy) if mark in Path(f"/proc/{own}/environ").read_bytes()]
    return found
