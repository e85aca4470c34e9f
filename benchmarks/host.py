"""Reads the CPU's name and a process's memory from Linux's /proc. A megabyte is 10^6 bytes."""

import ctypes
import platform
import signal
from pathlib import Path


def field(file: str, name: str) -> str | None:
    for line in Path(file).read_text().splitlines():
        key, _, value = line.partition(":")
        if key.strip() == name:
            return value.strip()
    return None


def cpu_name() -> str:
    # Arm kernels give no model name.
    return field("/proc/cpuinfo", "model name") or platform.machine()


def status_mb(name: str, process: int | str = "self") -> float:
    kibibytes = field(f"/proc/{process}/status", name)
    if kibibytes is None:
        raise OSError(f"this kernel does not report {name}")
    return int(kibibytes.removesuffix("kB")) * 1024 / 1e6


def resident_mb() -> float:
    return status_mb("VmRSS")


def peak_mb() -> float:
    return status_mb("VmHWM")


def die_with_parent() -> None:
    """A racer is killed, so it cannot end the processes that it has started."""
    set_parent_death_signal = 1
    ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)
