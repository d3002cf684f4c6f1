"""Sets the times from `bench` against the peers'."""

from __future__ import annotations

import json
import re
import statistics
from pathlib import Path
from typing import Any

from peer_limits import LIMITS
from row_list import read_lines

Record = dict[str, Any]

# The words in a name that keep its ratios out of the others' means.
FAMILIES = r"sm80 |bwd |as-\w+ |(?:precision-\w+|fp8|int8) |blocks\d+ |decode moba |moba |mla "


def read_rows(path: Path, fields: set[str], writer: str) -> list[Record]:
    """Returns the rows that have one of `fields`, which tell the two kinds of file apart."""
    try:
        rows = [row for row in json.loads(path.read_text())["rows"] if fields & set(row)]
    except (json.JSONDecodeError, KeyError, TypeError):
        rows = []
    if not rows:
        raise ValueError(f"{path} has no rows as `{writer}` writes them")
    return rows


def compare(ours: Path, theirs: Path) -> None:
    """Prints our speed over each peer's, and for CPU and latent rows over the chip's limit.

    Where the peers lack an option, a precision or a type of cache, rows.txt names a plain row that
    stands in.
    """
    our_rows = read_rows(ours, {"flops", "bytes"}, "bench --json")
    peers = {row["name"]: row for row in read_rows(theirs, {"work"}, "peers.py time")}
    ratios: dict[str, list[float]] = {}
    lines = read_lines()
    for row in our_rows:
        same, line = row["name"].removeprefix("sm80 "), lines.get(row["name"])
        plain = line.stand_in if line and line.stand_in else same
        family = "".join(re.findall(FAMILIES, row["name"]))
        work = row["flops"] if "flops" in row else row["bytes"]
        peer_ms = dict(peers[plain]["ms"]) if plain in peers else {}
        if line and line.at_same_rate:
            peer_ms = {name: ms * work / peers[plain]["work"] for name, ms in peer_ms.items()}
        if limits := LIMITS.get(plain.split()[0]):
            limit = limits[0 if "flops" in row else 1].name
            if limit in peers:
                peer_ms[limit] = peers[limit]["ms"]["torch"] * work / peers[limit]["work"]
        cells = []
        for name, ms in peer_ms.items():
            peer, ratio = name if plain == same else f"plain {name}", ms / row["ms"]
            ratios.setdefault(f"{family}over {peer}", []).append(ratio)
            cells.append(f"{ratio:.2f} x {peer}")
        print(f"{row['name']:46}", "  ".join(cells) or "no peer")
    if not ratios:
        raise ValueError(f"{ours} and {theirs} have no row in common")
    for peer, values in ratios.items():
        mean = statistics.geometric_mean(values)
        print(f"{peer}: geometric mean {mean:.2f}, worst {min(values):.2f}, {len(values)} rows")
