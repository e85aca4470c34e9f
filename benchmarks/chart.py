"""Draws speedups as bars."""

from collections.abc import Mapping
from pathlib import Path

COLOURS = ["#1f5fa8", "#e08a1e", "#3b8f5a", "#8a5fb0"]


def draw(speedups: Mapping[str, Mapping[str, float]], title: str, path: Path) -> None:
    """`speedups` has a figure for each series, and then for each case."""
    import matplotlib

    matplotlib.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "schwann"}
    from matplotlib.figure import Figure

    cases, height = list(next(iter(speedups.values()))), 0.8 / len(speedups)
    figure = Figure(figsize=(8, 1.2 + 0.22 * len(cases) * len(speedups)), layout="constrained")
    axes = figure.subplots()
    for place, (series, figures) in enumerate(speedups.items()):
        rows = [row - 0.4 + (place + 0.5) * height for row in range(len(cases))]
        colour = COLOURS[place % len(COLOURS)]
        bars = axes.barh(rows, [figures[case] for case in cases], height, label=series, color=colour)
        axes.bar_label(bars, fmt="%.2fx", padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8, linestyle="--")
    axes.set_yticks(range(len(cases)), cases)
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(title, fontsize=10, loc="left")
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, metadata={"Date": None})
