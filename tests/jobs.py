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
