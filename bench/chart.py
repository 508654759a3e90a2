"""Draws every ratio against its target, a line for each suite."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from .row import Row

LEAST = 1 / 32


def draw(suites: dict[str, list[Row]], path: Path) -> None:
    suites = {title: rows for title, rows in suites.items() if any(row.target for row in rows)}
    figure = Figure(figsize=(9, 1 + 0.32 * len(suites)), layout="constrained")
    axes = figure.subplots()
    for missed, colour, marker in (False, "#1b6ca8", "o"), (True, "#d1495b", "X"):
        points = [
            (max(row.ratio / row.target, LEAST), line)
            for line, rows in enumerate(suites.values())
            for row in rows
            if row.target and row.missed == missed
        ]
        if points:
            label = f"{'missed' if missed else 'met'} ({len(points)})"
            axes.scatter(
                *zip(*points, strict=True), c=colour, marker=marker, alpha=0.6, label=label
            )
    if suites:
        figure.legend(loc="outside upper right", ncols=2)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.set_xticks([LEAST, 1 / 8, 1 / 4, 1 / 2, 1, 2], ["≤ 1/32", "1/8", "1/4", "1/2", "1", "2"])
    axes.set_xlabel("measured ratio over its target (less is better)")
    axes.set_yticks(range(len(suites)), list(suites))
    axes.invert_yaxis()
    axes.grid(axis="y", linewidth=0.3)
    # Text stays text, and the same results give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "meshcast"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
