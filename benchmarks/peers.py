#!/usr/bin/env python3
"""Times the attention kernels in PyTorch, and FlashMLA, on the rows of rows.txt.

    peers.py time peers.json [--rows d128 ...]  on the GPU
    peers.py time peers.json --device cpu
    peers.py compare ours.json peers.json       ours.json is from `bench --json`

`time` needs PyTorch, which comes with cuDNN, FlashAttention-2, the memory-efficient kernel and
FlexAttention. FlashMLA is timed if it is installed. Run it and `bench` one after the other, on the
same machine.
"""

from __future__ import annotations

import argparse
import json
import re
import sys
from pathlib import Path

from peer_compare import Record, compare
from peer_limits import LIMITS
from peer_row import Row
from peer_rows import peer_row
from peer_timing import time_on_cpu, time_on_gpu
from row_list import read_lines

UNITS = {"TF": ("TFLOP/s", 1e9), "GB": ("GB/s", 1e6)}  # With the work that 1 of it does in 1 ms.


def select_rows(on_cpu: bool, filters: list[str]) -> list[Row]:
    """Returns the device's rows that match any filter, and the limits that those are held to."""
    lines = read_lines().values()
    # A row on the sm80 back end is compared with the same peers' times as the row without.
    rows = [peer_row(line) for line in lines if line.peers and not line.name.startswith("sm80 ")]
    rows = [row for row in rows if row.name.startswith("cpu ") == on_cpu]
    if on_cpu:
        rows = [*LIMITS["cpu"], *rows]
    for pattern in filters:
        if not any(re.search(pattern, row.name) for row in rows):
            raise ValueError(f"no row for the {'CPU' if on_cpu else 'GPU'} matches '{pattern}'")
    wanted = "|".join(filters)
    rows = [row for row in rows if row in LIMITS["cpu"] or re.search(wanted, row.name)]
    if any(row.name.startswith("mla ") for row in rows):
        rows += LIMITS["mla"]
    return rows


def time_peers(out: Path, on_cpu: bool, threads: int | None, filters: list[str]) -> None:
    rows = select_rows(on_cpu, filters)

    import torch

    if not on_cpu and not torch.cuda.is_available():
        raise ValueError("PyTorch finds no GPU; add --device cpu for the CPU's rows")
    if threads is not None:
        if threads < 1:
            raise ValueError(f"--threads is {threads}; expected 1 or more")
        torch.set_num_threads(threads)
    torch.manual_seed(0)
    torch.set_default_device("cpu" if on_cpu else "cuda")
    device = f"CPU, {torch.get_num_threads()} threads" if on_cpu else torch.cuda.get_device_name()
    print(f"{device}, PyTorch {torch.__version__}")
    records: list[Record] = []
    for row, ms in (time_on_cpu if on_cpu else time_on_gpu)(rows):
        records.append({"name": row.name, "unit": row.unit, "work": row.work, "ms": ms})
        out.write_text(json.dumps({"device": device, "rows": records}, indent=2) + "\n")
        unit, per_ms = UNITS[row.unit]
        rates = (f"{peer} {row.work / t / per_ms:.4g} {unit}" for peer, t in ms.items())
        print(f"{row.name:44}", "  ".join(rates) or "no peer", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    timing = commands.add_parser("time", help="time the peers")
    timing.add_argument("out", type=Path, help="the JSON file to write")
    timing.add_argument("--rows", nargs="+", default=[], help="regular expressions on row names")
    timing.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    timing.add_argument("--threads", type=int, help="threads on the CPU")
    comparing = commands.add_parser("compare", help="print our speed over the peers'")
    comparing.add_argument("ours", type=Path, help="from `bench --json`")
    comparing.add_argument("peers", type=Path, help="from `peers.py time`")
    args = parser.parse_args()
    try:
        if args.command == "time":
            time_peers(args.out, args.device == "cpu", args.threads, args.rows)
        else:
            compare(args.ours, args.peers)
    except (ImportError, OSError, ValueError, re.error) as error:
        sys.exit(f"peers.py: {error}")


if __name__ == "__main__":
    main()
