#!/usr/bin/env python3
"""Draws each call of the manual's tables against its fastest peer. Needs matplotlib.

plot_ratios.py docs/performance.md docs/figures/ratios.svg

It reads the tables that have a column "Fastest peer". A bold row begins a group.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from matplotlib.figure import Figure
from plot_style import COLOURS, MUTED, new_figure, save

TICKS = (0.75, 1, 1.5, 2, 3, 5, 10)


def read_groups(text: str) -> dict[str, list[float]]:
    groups: dict[str, list[float]] = {}
    column = None
    for line in text.splitlines():
        cells = [cell.strip() for cell in line.strip("|").split("|")]
        if not line.startswith("|"):
            column = None
        elif "Fastest peer" in cells:
            column = cells.index("Ratio")
        elif column is not None and cells[0].startswith("**"):
            ratios = groups.setdefault(cells[0].split("**")[1], [])
        elif column is not None and not cells[0].startswith("-"):
            ratios.append(float(cells[column]))
    return groups


def draw(groups: dict[str, list[float]]) -> Figure:
    figure = new_figure(8, 1 + 0.28 * len(groups))
    axes = figure.subplots()
    for row, ratios in enumerate(groups.values()):
        colours = [COLOURS[0 if ratio >= 1 else 1] for ratio in ratios]
        axes.scatter(ratios, [row] * len(ratios), c=colours, alpha=0.7, linewidths=0)
    axes.axvline(1, color=MUTED, linewidth=1)
    axes.set_xscale("log")
    axes.set_xticks(TICKS, [f"{tick:g}" for tick in TICKS])
    axes.minorticks_off()
    axes.set_yticks(range(len(groups)), list(groups))
    axes.set_ylim(len(groups) - 0.5, -0.5)
    axes.set_xlabel("Speed of sm90 over that of the call's fastest peer")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path)
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    groups = read_groups(options.tables.read_text(encoding="utf-8"))
    if not groups:
        sys.exit(f'plot_ratios.py: {options.tables} has no table with a column "Fastest peer"')
    save(draw(groups), options.out)


if __name__ == "__main__":
    main()
