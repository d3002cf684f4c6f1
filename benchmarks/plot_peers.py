#!/usr/bin/env python3
"""Draws our speed beside the peers', in forward, backward and decoding. Needs matplotlib.

bench --json ours.json
peers.py time peers.json
plot_peers.py ours.json peers.json docs/figures/peers.svg --card "H100 80GB HBM3"
"""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, product
from pathlib import Path
from statistics import fmean

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from peer_compare import read_rows
from plot_style import MUTED, new_figure, save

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

BAR_WIDTH, SECTION_GAP = 0.27, 0.3  # In units of the distance between neighbouring groups.
# Ours are blue. Neighbouring bars also differ in lightness, so that no reader needs the hues.
COLOURS = {
    "flashattn": "#0072b2",
    "cuDNN": "#e69f00",
    "FlashAttention-2": "#c8c8c8",
    "bf16": "#0072b2",
    "e4m3": "#86c9ef",
    "uint4": "#0b2f4f",
}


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


def draw_panel(axes: Axes, panel: Panel) -> None:
    sections = [section for section, _ in groupby(group.section for group in panel.groups)]
    middles = []
    keys: dict[str, Artist] = {}
    for index, group in enumerate(panel.groups):
        middles.append(index + SECTION_GAP * sections.index(group.section))
        for slot, (name, value) in enumerate(group.bars.items()):
            x = middles[-1] + (slot - (len(group.bars) - 1) / 2) * BAR_WIDTH
            (keys[name],) = axes.bar(x, value, 0.92 * BAR_WIDTH, color=COLOURS[name])
            if name in group.ratios:
                top = max(value, group.bars.get("cuDNN", 0), panel.cudnn_level or 0)
                axes.annotate(
                    f"{group.ratios[name]:.2f}×",
                    (x, top),
                    (0, 3),
                    textcoords="offset points",
                    ha="center",
                    size=8,
                )
    if panel.cudnn_level is not None:
        keys["cuDNN, bf16"] = axes.axhline(panel.cudnn_level, color=COLOURS["cuDNN"])
    axes.set_xticks(middles, [group.label for group in panel.groups], color=MUTED)
    captions = axes.secondary_xaxis(-0.1)
    captions.spines["bottom"].set_visible(False)
    captions.set_xticks(
        [
            fmean(
                x
                for x, group in zip(middles, panel.groups, strict=True)
                if group.section == section
            )
            for section in sections
        ],
        sections,
    )
    axes.margins(x=0.02, y=0.12)
    axes.grid(False, axis="x")
    axes.set_title(panel.title, loc="left", size=10, weight="bold")
    axes.legend(
        keys.values(),
        keys.keys(),
        loc="lower right",
        bbox_to_anchor=(1, 1),
        ncols=len(keys),
        borderaxespad=0,
        handlelength=1,
    )


def draw(card: str, panels: list[Panel]) -> Figure:
    figure = new_figure(9.5, 2.7 * len(panels))
    figure.suptitle(
        f"{card}, by sequence length. The figures on the bars are our speed over cuDNN's.", size=11
    )
    for index, panel in enumerate(panels):
        draw_panel(figure.add_subplot(len(panels), 1, index + 1), panel)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("ours", type=Path, help="from `bench --json`")
    parser.add_argument("peers", type=Path, help="from `peers.py time`")
    parser.add_argument("out", type=Path, help="the SVG or PNG file to write")
    parser.add_argument("--card", required=True, help="the GPU's name, for the title")
    args = parser.parse_args()
    try:
        run = Run(args.ours, args.peers)
        panels = [
            Panel("Forward in bf16, TFLOP/s", list(grid_groups(run, "fwd"))),
            Panel("Backward in bf16, TFLOP/s", list(grid_groups(run, "bwd"))),
            Panel("Decoding from a paged cache, speed over cuDNN's", list(decoding_groups(run)), 1),
        ]
        save(draw(args.card, panels), args.out)
    except (OSError, ValueError) as error:
        sys.exit(f"plot_peers.py: {error}")


if __name__ == "__main__":
    main()
