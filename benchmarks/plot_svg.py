"""The pieces of SVG that the plots share."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape
from pathlib import Path


def text(x: float, y: float, words: str, anchor: str = "middle", colour: str = "#222") -> str:
    return (
        f'<text x="{x:g}" y="{y:.1f}" text-anchor="{anchor}" fill="{colour}">{escape(words)}</text>'
    )


def write_svg(out: Path, width: int, height: int, elements: Iterable[str]) -> None:
    """Draws on white, which reads on dark pages too. If `elements` raises, `out` is untouched."""
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}"'
        ' font-family="sans-serif" font-size="13">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        *elements,
        "</svg>",
    ]
    out.write_text("\n".join(lines) + "\n", encoding="utf-8")
