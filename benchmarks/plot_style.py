"""The look that the plots share, and how they are saved."""

from __future__ import annotations

import io
import re
from pathlib import Path

import matplotlib.style
from matplotlib.figure import Figure

MUTED = "#555555"
COLOURS = ["#0072b2", "#d55e00", MUTED, "#009e73"]  # Of curves, in turn.

# Parts of matplotlib's SVG tags that take room and do not show.
NEEDLESS = {
    r"(\.\d\d)\d+": r"\1",  # Digits past a hundredth of a point.
    r"\s+": " ",
    r"'DejaVu Sans'[^;\"]*": "sans-serif",  # A list of ten fonts for each text.
    r' transform="rotate\(-?0 [^)]*\)"': "",
    r'<g id="[^"]*"': "<g",
    r"<g/>": "",
}


def new_figure(width: float, height: float) -> Figure:
    """Takes inches. The figure is white, which reads on dark pages too."""
    matplotlib.style.use("default")
    matplotlib.rcParams.update(
        {
            "axes.axisbelow": True,
            "axes.edgecolor": MUTED,
            "axes.grid": True,
            "axes.spines.right": False,
            "axes.spines.top": False,
            "grid.color": "#e6e6e6",
            "legend.frameon": False,
            "xtick.major.size": 0,
            "ytick.major.size": 0,
            "svg.fonttype": "none",  # Text stays text, and is not drawn as outlines.
            "svg.hashsalt": "flashattn",  # By default, the ids in an SVG file are random.
        }
    )
    return Figure(figsize=(width, height), layout="constrained")


def shortened(tag: re.Match[str]) -> str:
    text = tag[0]
    for needless, replacement in NEEDLESS.items():
        text = re.sub(needless, replacement, text)
    return text


def save(figure: Figure, out: Path) -> None:
    """Writes the format that `out` names. The same figures give the same SVG, byte for byte."""
    if out.suffix != ".svg":
        figure.savefig(out)
        return
    drawing = io.StringIO()
    figure.savefig(
        drawing, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    svg = re.sub("<[^>]+>", shortened, drawing.getvalue())
    out.write_text(re.sub(r"\n\s+", "\n", svg), encoding="utf-8")
