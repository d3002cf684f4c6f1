#!/usr/bin/env python3
"""Draws attention's time against the prompt's length. Needs matplotlib.

bench --json lengths.json length
plot_lengths.py lengths.json docs/figures/sparse-lengths.svg
"""

from __future__ import annotations

import argparse
import json
import re
import sys
from pathlib import Path

from matplotlib.figure import Figure
from plot_style import COLOURS, new_figure, save

Curve = dict[int, float]  # Milliseconds by length.

ROW_NAME = re.compile(r"length (?P<kind>.+) b1 s(?P<length>\d+) (?P<sizes>.+)")


def read_curves(path: Path) -> tuple[str, dict[str, Curve]]:
    """Returns a title, and the curve of each kind of attention."""
    curves: dict[str, Curve] = {}
    title = ""
    try:
        document = json.loads(path.read_text())
        for row in document["rows"]:
            if match := ROW_NAME.fullmatch(row["name"]):
                curves.setdefault(match["kind"], {})[int(match["length"])] = float(row["ms"])
                title = f"Causal attention, {match['sizes']}, on {document['device']}"
    except (KeyError, TypeError, ValueError):
        curves = {}
    if not curves:
        raise ValueError(f"{path} has no rows as `bench --json FILE length` writes them")
    return title, curves


def draw(title: str, curves: dict[str, Curve]) -> Figure:
    figure = new_figure(8, 4.6)
    axes = figure.subplots()
    axes.set_prop_cycle(color=COLOURS)
    for kind, curve in curves.items():
        lengths = sorted(curve)
        axes.plot(lengths, [curve[length] for length in lengths], "o-", markersize=4, label=kind)
    axes.set_xscale("log", base=2)
    axes.set_yscale("log")
    axes.minorticks_off()
    axes.xaxis.set_major_formatter(
        lambda n, _: f"{n / 2**20:g}M" if n >= 2**20 else f"{n / 2**10:g}K"
    )
    axes.yaxis.set_major_formatter(lambda ms, _: f"{ms:g} ms" if ms < 1000 else f"{ms / 1000:g} s")
    axes.set_xlabel("Tokens")
    axes.set_title(title, fontsize=10)
    axes.legend(loc="upper left")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", type=Path, help="from `bench --json`")
    parser.add_argument("out", type=Path, help="the SVG or PNG file to write")
    args = parser.parse_args()
    try:
        save(draw(*read_curves(args.rows)), args.out)
    except (OSError, ValueError) as error:
        sys.exit(f"plot_lengths.py: {error}")


if __name__ == "__main__":
    main()
