#!/usr/bin/env python3
"""Draws attention's time against the prompt's length, as an SVG file.

bench --json lengths.json length
plot_lengths.py lengths.json docs/sparse-lengths.svg
"""

from __future__ import annotations

import argparse
import json
import math
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from plot_svg import text, write_svg

Curve = dict[int, float]  # Milliseconds by length.

ROW_NAME = re.compile(r"length (?P<kind>.+) b1 s(?P<length>\d+) (?P<sizes>.+)")
WIDTH, HEIGHT = 760, 440
LEFT, RIGHT, TOP, BOTTOM = 70, 580, 50, 385  # The edges of the plotted area.
COLOURS = ("#0072b2", "#d55e00", "#555555", "#009e73")


@dataclass(frozen=True)
class Axis:
    """Logarithmic, with a tick at each power of its base."""

    base: int
    powers: range
    start: float
    end: float

    @staticmethod
    def covering(values: list[float], base: int, start: float, end: float) -> Axis:
        low, high = (round(math.log(value, base), 9) for value in (min(values), max(values)))
        first = math.floor(low)
        return Axis(base, range(first, max(math.ceil(high), first + 1) + 1), start, end)

    def place(self, value: float) -> float:
        share = (math.log(value, self.base) - self.powers[0]) / (len(self.powers) - 1)
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self) -> list[float]:
        return [float(self.base) ** power for power in self.powers]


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


def grid(lengths: Axis, times: Axis) -> Iterator[str]:
    for length in lengths.ticks():
        x = lengths.place(length)
        label = f"{length / 2**20:g}M" if length >= 2**20 else f"{length / 2**10:g}K"
        yield f'<path d="M{x} {TOP}V{BOTTOM}" stroke="#ddd"/>'
        yield text(x, BOTTOM + 18, label)
    for ms in times.ticks():
        y = times.place(ms)
        yield f'<path d="M{LEFT} {y}H{RIGHT}" stroke="#ddd"/>'
        yield text(LEFT - 8, y + 4, f"{ms:g} ms" if ms < 1000 else f"{ms / 1000:g} s", "end")
    yield text((LEFT + RIGHT) / 2, BOTTOM + 42, "Tokens")


def draw(title: str, curves: dict[str, Curve]) -> Iterator[str]:
    points = [point for curve in curves.values() for point in curve.items()]
    lengths = Axis.covering([length for length, _ in points], 2, LEFT, RIGHT)
    times = Axis.covering([ms for _, ms in points], 10, BOTTOM, TOP)
    yield text(WIDTH / 2, TOP - 22, title)
    yield from grid(lengths, times)
    for index, (kind, curve) in enumerate(curves.items()):
        colour = COLOURS[index % len(COLOURS)]
        places = [(lengths.place(length), times.place(curve[length])) for length in sorted(curve)]
        line = " ".join(f"{x},{y}" for x, y in places)
        yield f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>'
        yield from (f'<circle cx="{x}" cy="{y}" r="3" fill="{colour}"/>' for x, y in places)
        y = TOP + 10 + 22 * index
        yield f'<path d="M{RIGHT + 10} {y - 4}h14" stroke="{colour}" stroke-width="3"/>'
        yield text(RIGHT + 30, y, kind, "start", colour)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", type=Path, help="from `bench --json`")
    parser.add_argument("out", type=Path, help="the SVG file to write")
    args = parser.parse_args()
    try:
        write_svg(args.out, WIDTH, HEIGHT, draw(*read_curves(args.rows)))
    except (OSError, ValueError) as error:
        sys.exit(f"plot_lengths.py: {error}")


if __name__ == "__main__":
    main()
