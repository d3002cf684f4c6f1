#!/usr/bin/env python3
"""Draws how near a server's steps come to the card's limit. Needs matplotlib.

bench --json steps.json step-sweep
plot_steps.py steps.json docs/figures/steps.svg --tflops 794 --gb-per-s 3027

A step's limit is the time of its visible scores at the one rate, or of its bytes at the other,
whichever is longer.
"""

from __future__ import annotations

import argparse
import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure
from plot_style import COLOURS, MUTED, new_figure, save

ROW_NAME = re.compile(r"step b(\d+) q(\d+) s(\d+) h(\d+)/(\d+) d(\d+)")
SHORT_MS = 0.05  # Shorter calls are mostly launches and the latency of memory.


@dataclass(frozen=True)
class Step:
    batch: int
    queries: int
    keys: int
    query_heads: int
    key_heads: int
    head_size: int
    ms: float

    def share_of_limit(self, tflops: float, gb_per_s: float) -> float:
        rows = self.queries * self.query_heads
        scores = rows * (self.keys - (self.queries - 1) / 2)
        stored = rows + self.keys * self.key_heads
        limit_ms = max(scores / tflops / 1e9, stored / gb_per_s / 1e6)
        return 4 * self.head_size * self.batch * limit_ms / self.ms


def read_steps(path: Path) -> tuple[str, list[Step]]:
    """Returns the device, and the steps."""
    try:
        document = json.loads(path.read_text())
        steps = []
        for row in document["rows"]:
            if match := ROW_NAME.fullmatch(row["name"]):
                batch, queries, keys, query_heads, key_heads, size = map(int, match.groups())
                steps.append(Step(batch, queries, keys, query_heads, key_heads, size, row["ms"]))
        if steps:
            return document["device"], steps
    except (KeyError, TypeError, ValueError):
        pass
    raise ValueError(f"{path} has no rows as `bench --json FILE step-sweep` writes them")


def draw(device: str, steps: list[Step], tflops: float, gb_per_s: float) -> Figure:
    batches = sorted({step.batch for step in steps})
    figure = new_figure(9, 3.6)
    panels = figure.subplots(1, len(batches), sharey=True, squeeze=False)[0]
    for axes, batch in zip(panels, batches, strict=True):
        curves: dict[str, list[Step]] = {}
        for step in steps:
            if step.batch == batch:
                curves.setdefault(f"h{step.query_heads}/{step.key_heads}", []).append(step)
        axes.set_prop_cycle(color=COLOURS)
        for heads, curve in curves.items():
            axes.plot(
                [step.queries for step in curve],
                [step.share_of_limit(tflops, gb_per_s) for step in curve],
                "o-",
                markersize=4,
                markevery=[step.ms > SHORT_MS for step in curve],
                label=heads,
            )
        axes.axhline(0.5, color=MUTED, linestyle=":")
        axes.set_xscale("log", base=4)
        axes.minorticks_off()
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set(xlabel="Queries a sequence", ylim=(0, 1.1))
        axes.set_title(f"Batch of {batch}", fontsize=10)
    panels[0].set_ylabel("Share of the limit")
    panels[-1].legend(loc="lower right")
    figure.suptitle(f"{device}. Dots mark calls of over {SHORT_MS * 1000:g} µs", fontsize=10)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", type=Path, help="from `bench --json`")
    parser.add_argument("out", type=Path, help="the SVG or PNG file to write")
    parser.add_argument("--tflops", type=float, required=True, help="of a bf16 matrix product")
    parser.add_argument("--gb-per-s", type=float, required=True, help="of a copy, read and written")
    args = parser.parse_args()
    try:
        save(draw(*read_steps(args.rows), args.tflops, args.gb_per_s), args.out)
    except (OSError, ValueError) as error:
        sys.exit(f"plot_steps.py: {error}")


if __name__ == "__main__":
    main()
