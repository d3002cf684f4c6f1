"""Sets the times from `bench` against the peers'."""

from __future__ import annotations

import json
import re
import statistics
from pathlib import Path
from typing import Any

from peer_row import CPU_GEMM, CPU_READ, GPU_COPY, GPU_GEMM

Record = dict[str, Any]

VARIANT = "(softcap|alibi|deterministic|paged16|e4m3|uint8|uint4|mla656)"  # The peers lack these.
INEXACT = r"(?:precision-\w+|fp8|int8) "  # How the name of a row with less precision starts.
# The dense row that stands in for a sparse one, by its first words, at the same rate of work.
SPARSE = {
    "fwd blocks128": "fwd b2 s16384 h16/16 d128 full",
    "fwd moba": "fwd b2 s16384 h16/16 d128 causal",
    "decode moba": "decode b1 s131072 h32/8 d128",
}
# By a row's first word, the rows that bound its arithmetic and its traffic with memory.
LIMITS = {"cpu": (CPU_GEMM, CPU_READ), "mla": (GPU_GEMM, GPU_COPY)}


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

    Where the peers lack an option, a precision or a type of cache, their plain row stands in. The
    means keep backward, each precision, sparse rows, latent rows and the sm80 back end apart.
    """
    our_rows = read_rows(ours, {"flops", "bytes"}, "bench --json")
    peers = {row["name"]: row for row in read_rows(theirs, {"work"}, "peers.py time")}
    ratios: dict[str, list[float]] = {}
    for row in our_rows:
        same = row["name"].removeprefix("sm80 ")
        plain = re.sub(f" {VARIANT}(?= )", "", same)
        plain = re.sub(f"^{INEXACT}", "fwd ", plain)
        plain = SPARSE.get(" ".join(same.split()[:2]), plain)
        family = "".join(
            re.findall(f"sm80 |bwd |{INEXACT}|blocks128 |decode moba |moba |mla ", row["name"])
        )
        gemm, memory = LIMITS.get(plain.split()[0], ("", ""))
        limit, work = (gemm, row["flops"]) if "flops" in row else (memory, row["bytes"])
        peer_ms = dict(peers[plain]["ms"]) if plain in peers else {}
        if peer_ms and same.startswith(tuple(SPARSE)):
            peer_ms = {name: ms * work / peers[plain]["work"] for name, ms in peer_ms.items()}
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
