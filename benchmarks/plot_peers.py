#!/usr/bin/env python3
"""Draws our speed beside the peers', in forward, backward and decoding, as an SVG file.

bench --json ours.json
peers.py time peers.json
plot_peers.py ours.json peers.json docs/peers.svg --card "H100 80GB HBM3"
"""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, product
from pathlib import Path

from peer_compare import read_rows
from plot_svg import text, write_svg

HEAD_SIZES = (64, 128, 256)
MASKS = ("full", "causal")
LENGTHS = (1024, 4096, 16384)
TOKENS, HIDDEN = 32768, 2048  # Batch times length, and heads times head size, throughout the grid.
PEERS = {"cudnn": "cuDNN", "fa2": "FlashAttention-2"}
CACHES = ("bf16", "e4m3", "uint4")
# The caches that `bench` times, by batch and length.
DECODING = {
    (1, 4096): CACHES[:1],
    (1, 131072): CACHES,
    (16, 4096): CACHES,
    (64, 8192): CACHES,
    (256, 1024): CACHES,
}

WIDTH, HEADER, PANEL_HEIGHT = 850, 40, 236
LEFT, RIGHT, TOP, BOTTOM = 48, 836, 42, 184  # The edges of the plotted area, within a panel.
SECTION_GAP = 12
# Ours are blue. Neighbouring bars also differ in lightness, so that no reader needs the hues.
COLOURS = {
    "flashattn": "#0072b2",
    "cuDNN": "#e69f00",
    "FlashAttention-2": "#c8c8c8",
    "bf16": "#0072b2",
    "e4m3": "#86c9ef",
    "uint4": "#0b2f4f",
}
MUTED = "#555"


class Run:
    """The times in a pair of files, from `bench` and from `peers.py`."""

    def __init__(self, ours: Path, theirs: Path) -> None:
        self.our_path, self.their_path = ours, theirs
        our_rows = read_rows(ours, {"flops", "bytes"}, "bench --json")
        self.ours = {row.get("name"): row for row in our_rows}
        self.theirs = {row.get("name"): row for row in read_rows(theirs, {"work"}, "peers.py time")}

    def our(self, name: str, field: str) -> float:
        return positive(self.ours.get(name, {}).get(field), self.our_path, name, field)

    def peer_ms(self, name: str, peer: str) -> float:
        ms = self.theirs.get(name, {}).get("ms", {}).get(peer)
        return positive(ms, self.their_path, name, f"ms of {peer}")


@dataclass(frozen=True)
class Group:
    """Bars that stand side by side. Neighbouring groups of one section share its caption."""

    section: str
    label: str
    bars: dict[str, float]
    ratios: dict[str, float]  # Speed over cuDNN's, to write over some of the bars.


@dataclass(frozen=True)
class Panel:
    title: str
    groups: list[Group]
    cudnn_level: float | None = None  # Where cuDNN is a line, not bars.


def positive(value: object, path: Path, name: str, field: str) -> float:
    if value is None:
        raise ValueError(f"{path} lacks the row '{name}', or its {field}; expected a full GPU run")
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"{path}: the {field} in '{name}' is {value!r}; expected a number over 0")
    return value


def grid_groups(run: Run, direction: str) -> Iterator[Group]:
    for size, mask, length in product(HEAD_SIZES, MASKS, LENGTHS):
        heads = HIDDEN // size
        name = f"{direction} b{TOKENS // length} s{length} h{heads}/{heads} d{size} {mask}"
        ms = {"flashattn": run.our(name, "ms")}
        ms |= {label: run.peer_ms(name, peer) for peer, label in PEERS.items()}
        tflops = {label: run.our(name, "flops") / time / 1e9 for label, time in ms.items()}
        ratios = {"flashattn": ms["cuDNN"] / ms["flashattn"]}
        yield Group(f"head {size}, {mask}", f"{length // 1024}K", tflops, ratios)


def decoding_groups(run: Run) -> Iterator[Group]:
    for (batch, length), caches in DECODING.items():
        shape = f"b{batch} s{length} h32/8 d128"
        cudnn = run.peer_ms(f"decode {shape}", "cudnn")
        ratios = {
            cache: cudnn / run.our(f"decode {cache} {shape}".replace(" bf16", ""), "ms")
            for cache in caches
        }
        yield Group(f"batch {batch}", f"{length // 1024}K", ratios, ratios)


def ticks(highest: float) -> list[float]:
    """Returns at most six round numbers, from 0 to no less than `highest`."""
    power = 10.0 ** math.floor(math.log10(highest / 5))
    step = next(factor * power for factor in (1, 2, 5, 10) if 5 * factor * power >= highest)
    return [index * step for index in range(math.ceil(highest / step) + 1)]


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<path d="M{x:.1f} {y:.1f}h{width:.1f}v{height:.1f}h{-width:.1f}z" fill="{colour}"/>'


def legend(series: list[str], with_line: bool) -> Iterator[str]:
    keys = [(name, COLOURS[name], 12) for name in series]
    if with_line:
        keys.append(("cuDNN, bf16", COLOURS["cuDNN"], 2))
    x = RIGHT
    for name, colour, height in reversed(keys):
        x -= 24 + 7 * len(name)  # A generous guess, since the reader's font is unknown.
        yield box(x, 13 - height / 2, 12, height, colour)
        yield text(x + 17, 18, name, "start")
        x -= 16


def draw_panel(panel: Panel) -> Iterator[str]:
    series = list(dict.fromkeys(name for group in panel.groups for name in group.bars))
    levels = ticks(max(value for group in panel.groups for value in group.bars.values()))
    sections = [list(groups) for _, groups in groupby(panel.groups, lambda group: group.section)]
    pitch = (RIGHT - LEFT - SECTION_GAP * len(sections)) / len(panel.groups)
    bar = 0.81 * pitch / len(series)

    def place(value: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * value / levels[-1]

    yield f'<g font-weight="bold">{text(14, 18, panel.title, "start")}</g>'
    yield from legend(series, panel.cudnn_level is not None)
    for level in levels:
        yield box(LEFT, place(level), RIGHT - LEFT, 1, "#e6e6e6" if level else MUTED)
        yield text(LEFT - 6, place(level) + 4, f"{level:g}", "end", MUTED)
    start = LEFT + SECTION_GAP / 2
    for groups in sections:
        for index, group in enumerate(groups):
            middle = start + (index + 0.5) * pitch
            for slot, (name, value) in enumerate(group.bars.items()):
                x, y = middle + (slot - len(group.bars) / 2) * bar, place(value)
                yield box(x, y, bar - 1, BOTTOM - y, COLOURS[name])
                if name in group.ratios:
                    clear = min(y, place(max(group.bars.get("cuDNN", 0), panel.cudnn_level or 0)))
                    ratio = text(x + max(bar / 2, 11), clear - 5, f"{group.ratios[name]:.2f}×")
                    yield f'<g font-size="11">{ratio}</g>'
            yield text(middle, BOTTOM + 16, group.label, colour=MUTED)
        span = len(groups) * pitch
        yield box(start, BOTTOM + 22, span, 1, "#bbb")
        yield text(start + span / 2, BOTTOM + 37, groups[0].section)
        start += span + SECTION_GAP
    if panel.cudnn_level is not None:
        yield box(LEFT, place(panel.cudnn_level) - 0.7, RIGHT - LEFT, 1.4, COLOURS["cuDNN"])


def draw(card: str, panels: list[Panel]) -> Iterator[str]:
    note = "By sequence length. The figures on the bars are our speed over cuDNN's."
    yield f'<g font-size="15" font-weight="bold">{text(14, 26, card, "start")}</g>'
    yield text(RIGHT, 26, note, "end", MUTED)
    for index, panel in enumerate(panels):
        yield f'<g transform="translate(0 {HEADER + index * PANEL_HEIGHT})">'
        yield from draw_panel(panel)
        yield "</g>"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("ours", type=Path, help="from `bench --json`")
    parser.add_argument("peers", type=Path, help="from `peers.py time`")
    parser.add_argument("out", type=Path, help="the SVG file to write")
    parser.add_argument("--card", required=True, help="the GPU's name, for the title")
    args = parser.parse_args()
    try:
        run = Run(args.ours, args.peers)
        panels = [
            Panel("Forward in bf16, TFLOP/s", list(grid_groups(run, "fwd"))),
            Panel("Backward in bf16, TFLOP/s", list(grid_groups(run, "bwd"))),
            Panel("Decoding from a paged cache, speed over cuDNN's", list(decoding_groups(run)), 1),
        ]
        write_svg(args.out, WIDTH, HEADER + len(panels) * PANEL_HEIGHT, draw(args.card, panels))
    except (OSError, ValueError) as error:
        sys.exit(f"plot_peers.py: {error}")


if __name__ == "__main__":
    main()
