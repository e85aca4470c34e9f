"""Prints the figures of the races."""

from statistics import geometric_mean, median
from typing import Any

from command import table
from gpu_races.bandwidth import Copy
from gpu_races.case import CAST, COMPILED, EAGER, FLOAT32, RESIDENT, Setup
from gpu_races.catalog import COPY, DECODE, GROUPS, INT4_SUFFIX
from gpu_races.sides import Figures

# By case and way.
Results = dict[str, dict[str, Figures]]

TIMED = [CAST, EAGER, COMPILED, RESIDENT]
HEADER = ["case", "speedup", "schwann ms", EAGER, COMPILED, RESIDENT, "error", "PyTorch's", "f32 error", "notes"]
PRINTED_KERNELS = 12


def peers_of(ways: dict[str, Figures]) -> dict[str, Figures]:
    return {way: figures for way, figures in ways.items() if way in (EAGER, COMPILED, RESIDENT) and figures.seconds}


def seconds(results: Results, case: str, way: str) -> float | None:
    figures = results.get(case, {}).get(way)
    return median(figures.seconds) if figures and figures.seconds else None


def fastest_peer(results: Results, case: str) -> str | None:
    times = {way: time for way in [EAGER, COMPILED] if (time := seconds(results, case, way))}
    return min(times, key=times.__getitem__, default=None)


def lacks_a_peer(results: Results, case: str) -> bool:
    """Whether one of PyTorch's ways has no time, so that the speedup may be too high."""
    return not case.endswith(INT4_SUFFIX) and not all(seconds(results, case, way) for way in [EAGER, COMPILED])


def speedup(results: Results, case: str) -> float | None:
    """Over PyTorch's faster way; for int4, over schwann's own bf16."""
    if case.endswith(INT4_SUFFIX):
        other = seconds(results, case.removesuffix(INT4_SUFFIX), CAST)
    else:
        other = seconds(results, case, fastest_peer(results, case) or EAGER)
    own = seconds(results, case, CAST)
    return other / own if other and own else None


def bandwidth(results: Results, setup: Setup) -> float | None:
    time = seconds(results, COPY, EAGER)
    return Copy().bytes_moved(setup) / time if time else None


def row(results: Results, case: str, setup: Setup) -> list[str]:
    ways, peer = results[case], fastest_peer(results, case) or EAGER

    def milliseconds(way: str) -> str:
        if time := seconds(results, case, way):
            return f"{time * 1e3:.3f}"
        return "failed" if way in ways else ""

    def error(way: str) -> str:
        found = ways.get(way, Figures()).errors.get("error")
        return "" if found is None else f"{found:.1e}"

    notes = []
    if case in DECODE and (peak := bandwidth(results, setup)):
        times = [time for way in [CAST, peer] if (time := seconds(results, case, way))]
        notes += [" / ".join(f"{DECODE[case].bytes_moved(setup) / time / peak:.0%}" for time in times) + " of copy"]
    if regrets := [ways[way].errors["regret"] for way in [CAST, peer] if "regret" in ways.get(way, Figures()).errors]:
        notes += ["regret " + " / ".join(f"{regret:.2f}" for regret in regrets)]
    ratio = speedup(results, case)
    if ratio and lacks_a_peer(results, case):
        notes += [f"over {peer} only"]
    errors = [error(way) for way in [CAST, peer, FLOAT32]]
    return [case, f"{ratio:.2f}x" if ratio else "", *map(milliseconds, TIMED), *errors, ", ".join(notes)]


def summary(results: Results, setup: Setup) -> str:
    lines = [
        f"{case}, {way}: {figures.failure}"
        for case, ways in results.items()
        for way, figures in ways.items()
        if figures.failure
    ]
    if peak := bandwidth(results, setup):
        lines.append(f"A copy moves {peak / 1e9:.0f} GB/s.")
    rows = [row(results, case, setup) for case in results if case != COPY]
    ratios = [ratio for case in GROUPS["suite"] if (ratio := speedup(results, case))]
    if len(ratios) == len(GROUPS["suite"]) and not any(lacks_a_peer(results, case) for case in GROUPS["suite"]):
        rows.append(["suite, geometric mean", f"{geometric_mean(ratios):.2f}x", *[""] * (len(HEADER) - 2)])
    return "\n".join([*lines, table(HEADER, rows)])


def kernels(case: str, sections: list[dict[str, Any]]) -> str:
    """Lists the kernels that take the most time in each phase, for the section of it that takes the most."""
    lines = []
    for phase in dict.fromkeys(section["phase"] for section in sections):
        of_phase = (section for section in sections if section["phase"] == phase)
        section = max(of_phase, key=lambda section: section["runs"] * section["total"]["seconds"])
        lines.append(f"{case}, {phase}: {len(section['steps'])} steps, {section['total']['seconds'] * 1e3:.3f} ms")
        for kernel in section["kernels"][:PRINTED_KERNELS]:
            figures = f"{kernel['steps']:5} {kernel['seconds'] * 1e3:8.3f} {kernel['share_of_run']:4.0%}"
            lines.append(f"{figures} {kernel['kernel'][:60]}")
    return "\n".join(lines)
