#!/usr/bin/env python3
"""Times cuDNN, FlashAttention-2 and PyTorch's CPU kernels on the rows of `bench`.

    peers.py time peers.json [--rows d128 ...]  on the GPU
    peers.py time peers.json --device cpu
    peers.py compare ours.json peers.json       ours.json is from `bench --json`

`time` needs PyTorch, which comes with both GPU peers. Run it and `bench` one after the other, on
the same machine.
"""

from __future__ import annotations

import argparse
import json
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import cycle
from pathlib import Path
from typing import Any

Call = Callable[..., object]
Record = dict[str, Any]

CALLS_PER_GRAPH, DECODING_CALLS_PER_GRAPH = 4, 16
NO_GRAPH = 0  # For calls that go through autograd or the random generator.
BACKWARD_WORK = 2.5  # Five matrix products to forward's two.
ROTATED_BYTES = 2**29  # Decoding takes turns on caches of this size together, to exceed L2.
GPU_ROUNDS, PAUSE_SECONDS, BURST_MS = 3, 0.1, 20
CPU_ROUNDS, CPU_ROUND_SECONDS = 5, 0.4
GEMM, GEMM_SIZE = "cpu gemm", 1024
READ, READ_FLOATS = "cpu read", 2**25
INEXACT = r"(?:precision-\w+|fp8|int8) "  # How the name of a row with less precision starts.
# The dense row that stands in for a sparse one, by its first words, at the same rate of work.
SPARSE = {
    "fwd blocks128": "fwd b2 s16384 h16/16 d128 full",
    "fwd moba": "fwd b2 s16384 h16/16 d128 causal",
    "decode moba": "decode b1 s131072 h32/8 d128",
}
GPU_PEERS = {"cudnn": "CUDNN_ATTENTION", "fa2": "FLASH_ATTENTION"}
FLOAT_TYPES = (("fp32", "float32", 4), ("bf16", "bfloat16", 2))
UNITS = {"TF": ("TFLOP/s", 1e9), "GB": ("GB/s", 1e6)}  # With the work that 1 of it does in 1 ms.


@dataclass(frozen=True)
class Shape:
    batch: int
    length: int
    query_heads: int
    key_heads: int
    head_size: int
    causal: bool

    def __str__(self) -> str:
        return f"{self.sizes} {'causal' if self.causal else 'full'}"

    @property
    def sizes(self) -> str:
        heads = f"{self.query_heads}/{self.key_heads}"
        return f"b{self.batch} s{self.length} h{heads} d{self.head_size}"

    def cache_bytes(self, element_bytes: int) -> int:
        return 2 * self.batch * self.length * self.key_heads * self.head_size * element_bytes

    @property
    def flops(self) -> int:
        scores = self.batch * self.query_heads * self.length**2
        return scores * self.head_size * (2 if self.causal else 4)


@dataclass(frozen=True)
class Row:
    """`calls` makes the inputs, and returns for each peer the ways in which it can do the work."""

    name: str
    work: float
    calls: Callable[[], dict[str, list[Call]]]
    unit: str = "TF"
    calls_per_graph: int = CALLS_PER_GRAPH


def random_inputs(shape: Shape, dtype: str) -> list[Any]:
    import torch

    return [
        torch.randn(shape.batch, shape.length, heads, shape.head_size, dtype=getattr(torch, dtype))
        for heads in (shape.query_heads, shape.key_heads, shape.key_heads)
    ]


def attend(backend: str, q: Any, k: Any, v: Any, causal: bool, **options: Any) -> Any:
    """Takes heads-first views."""
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention

    grouped = q.size(1) != k.size(1)
    with sdpa_kernel(getattr(SDPBackend, backend)):
        return scaled_dot_product_attention(
            q, k, v, is_causal=causal, enable_gqa=grouped, **options
        )


def dense_calls(shape: Shape, dtype: str, **backends: str) -> dict[str, list[Call]]:
    q, k, v = (tensor.transpose(1, 2) for tensor in random_inputs(shape, dtype))
    return {peer: [partial(attend, name, q, k, v, shape.causal)] for peer, name in backends.items()}


def option_calls(shape: Shape, option: str) -> dict[str, list[Call]]:
    """A bias that the batch shares, which only cuDNN takes, or dropout of a tenth."""
    import torch

    plain = dense_calls(shape, "bfloat16", **GPU_PEERS)
    if option == "dropout":
        return {peer: [partial(call, dropout_p=0.1)] for peer, (call,) in plain.items()}
    bias = torch.randn(1, shape.query_heads, shape.length, shape.length, dtype=torch.bfloat16)
    return {"cudnn": [partial(plain["cudnn"][0], attn_mask=bias)]}


def backward_calls(shape: Shape, dtype: str, **backends: str) -> dict[str, list[Call]]:
    """Runs each peer's forward once, at its first call."""
    import torch

    leaves = [tensor.requires_grad_() for tensor in random_inputs(shape, dtype)]
    q, k, v = (tensor.transpose(1, 2) for tensor in leaves)
    d_out = torch.randn_like(leaves[0]).transpose(1, 2)

    @cache
    def forward(backend: str) -> Any:
        return attend(backend, q, k, v, shape.causal)

    def backward(backend: str) -> object:
        return torch.autograd.grad(forward(backend), leaves, d_out, retain_graph=True)

    return {peer: [partial(backward, name)] for peer, name in backends.items()}


def decoding_calls(shape: Shape, dtype: str, caches: int, **backends: str) -> dict[str, list[Call]]:
    """One query for each sequence. Each call takes the next of some contiguous caches."""
    import torch

    def draw(tokens: int, heads: int) -> Any:
        sizes = (shape.batch, tokens, heads, shape.head_size)
        return torch.randn(sizes, dtype=getattr(torch, dtype)).transpose(1, 2)

    q = draw(1, shape.query_heads)
    turns = cycle([[draw(shape.length, shape.key_heads) for _ in "kv"] for _ in range(caches)])

    def decode(backend: str) -> object:
        k, v = next(turns)
        return attend(backend, q, k, v, causal=False)

    return {peer: [partial(decode, name)] for peer, name in backends.items()}


def packed_calls(sequences: list[Shape], window: int | None = None) -> dict[str, list[Call]]:
    """FlashAttention-2's own entry point, which alone takes ragged batches and windows."""
    import torch

    parts = [random_inputs(sequence, "bfloat16") for sequence in sequences]
    q, k, v = (torch.cat(tensors, dim=1)[0] for tensors in zip(*parts, strict=True))
    lengths = [sequence.length for sequence in sequences]
    offsets, longest = torch.tensor([0, *lengths]).cumsum(0).int(), max(lengths)
    call = partial(
        torch.ops.aten._flash_attention_forward,
        *(q, k, v, offsets, offsets, longest, longest),
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        window_size_left=None if window is None else window - 1,
        window_size_right=None if window is None else 0,
    )
    return {"fa2": [call]}


def softmax_calls(rows: int, columns: int, dtype: str) -> dict[str, list[Call]]:
    import torch

    return {"torch": [partial(torch.randn(rows, columns, dtype=getattr(torch, dtype)).softmax, -1)]}


def softmax_matmul_calls(shape: Shape) -> dict[str, list[Call]]:
    """Two kernels, with the probabilities stored between them."""
    import torch

    sizes = (shape.batch, shape.query_heads, shape.length)
    scores = torch.randn(*sizes, shape.length, dtype=torch.bfloat16)
    v = torch.randn(*sizes, shape.head_size, dtype=torch.bfloat16)
    return {"torch": [lambda: scores.softmax(-1) @ v]}


def softmax_rows(prefix: str, sizes: list[tuple[int, int]], product: Shape) -> Iterator[Row]:
    for word, dtype, element_bytes in FLOAT_TYPES:
        for rows, columns in sizes:
            name, moved = f"{prefix} {rows}x{columns} {word}", 2 * rows * columns * element_bytes
            yield Row(name, moved, partial(softmax_calls, rows, columns, dtype), "GB")
    read = 2 * product.batch * product.query_heads * product.length**2
    yield Row(f"{prefix} matmul {product}", read, partial(softmax_matmul_calls, product), "GB")


def gemm_calls() -> dict[str, list[Call]]:
    """Whether BLAS or oneDNN is the faster depends on the chip."""
    import torch

    plain: Any = torch.randn(GEMM_SIZE, GEMM_SIZE)
    blocked = plain.to_mkldnn()
    linear = partial(torch.nn.functional.linear, blocked, blocked)
    return {"torch": [partial(torch.mm, plain, plain), linear]}


def read_calls() -> dict[str, list[Call]]:
    import torch

    return {"torch": [torch.randn(READ_FLOATS).sum]}


def gpu_rows() -> Iterator[Row]:
    grid = [
        Shape(32768 // length, length, 2048 // size, 2048 // size, size, causal)
        for size in (64, 128, 256)
        for causal in (False, True)
        for length in (1024, 4096, 16384)
    ]
    encoders = [Shape(64, 512, 12, 12, size, False) for size in (64, 32)]
    for shape in [*grid, Shape(1, 8192, 32, 8, 128, True), *encoders]:
        yield Row(f"fwd {shape}", shape.flops, partial(dense_calls, shape, "bfloat16", **GPU_PEERS))
        calls = partial(backward_calls, shape, "bfloat16", **GPU_PEERS)
        yield Row(f"bwd {shape}", BACKWARD_WORK * shape.flops, calls, calls_per_graph=NO_GRAPH)

    for shape in grid:
        if shape.length == 4096 and shape.head_size < 256:
            calls = partial(dense_calls, shape, "float16", **GPU_PEERS)
            yield Row(f"fwd {shape} fp16", shape.flops, calls)

    for option, causal, graphed in (("bias", False, CALLS_PER_GRAPH), ("dropout", True, NO_GRAPH)):
        shape = Shape(8, 4096, 16, 16, 128, causal)
        calls = partial(option_calls, shape, option)
        yield Row(f"fwd {option} {shape}", shape.flops, calls, calls_per_graph=graphed)

    ragged = [Shape(1, 64 * (1 + 37 * i % 64) - i, 32, 8, 128, True) for i in range(16)]
    flops = sum(sequence.flops for sequence in ragged)
    yield Row("ragged 16 h32/8 d128 causal", flops, partial(packed_calls, ragged))

    window, one = 1024, Shape(1, 16384, 16, 16, 128, True)
    scores = 2 * one.query_heads * (one.length * window - window * (window - 1) // 2)
    calls = partial(packed_calls, [one, one], window)
    yield Row("fwd window1024 b2 s16384 h16/16 d128", 4 * scores * one.head_size, calls)

    for batch, length in ((1, 4096), (1, 131072), (16, 4096), (64, 8192), (256, 1024)):
        shape = Shape(batch, length, 32, 8, 128, True)
        size = shape.cache_bytes(2)
        caches = min(max(ROTATED_BYTES // size, 1), DECODING_CALLS_PER_GRAPH)
        calls = partial(decoding_calls, shape, "bfloat16", caches, **GPU_PEERS)
        yield Row(f"decode {shape.sizes}", size, calls, "GB", DECODING_CALLS_PER_GRAPH)

    sizes = [(262144, 1024), (32768, 8192), (2048, 131072), (8, 131072)]
    yield from softmax_rows("softmax", sizes, Shape(2, 4096, 16, 16, 128, False))


def cpu_rows() -> Iterator[Row]:
    yield Row(GEMM, 2 * GEMM_SIZE**3, gemm_calls)
    yield Row(READ, 4 * READ_FLOATS, read_calls, "GB")
    for word, dtype, element_bytes in FLOAT_TYPES:
        for shape in (
            Shape(1, 2048, 8, 8, 64, True),
            Shape(1, 2048, 8, 2, 128, True),
            Shape(8, 256, 12, 12, 32, False),
        ):
            calls = partial(dense_calls, shape, dtype, torch="FLASH_ATTENTION")
            yield Row(f"cpu fwd {shape} {word}", shape.flops, calls)
            calls = partial(backward_calls, shape, dtype, torch="FLASH_ATTENTION")
            yield Row(f"cpu bwd {shape} {word}", BACKWARD_WORK * shape.flops, calls)
        shape = Shape(1, 16384, 32, 8, 128, True)
        calls = partial(decoding_calls, shape, dtype, 1, torch="FLASH_ATTENTION")
        yield Row(f"cpu decode {shape.sizes} {word}", shape.cache_bytes(element_bytes), calls, "GB")
    sizes = [(8192, 1024), (2, 2**22)]
    yield from softmax_rows("cpu softmax", sizes, Shape(1, 1024, 8, 8, 128, False))


class Timer:
    """Times a call as `bench` times its own: a few as one CUDA graph, or each by itself."""

    def __init__(self, call: Call, calls: int) -> None:
        import torch

        self.calls = max(calls, 1)
        self.launch = call
        self.cuda: Any = torch.cuda
        for _ in range(2):  # The first calls build plans and allocate, which a capture must not.
            call()
        self.cuda.synchronize()
        if calls != NO_GRAPH:
            graph = self.cuda.CUDAGraph()
            with self.cuda.graph(graph):
                for _ in range(calls):
                    call()
            self.launch = graph.replay

    def round_ms(self) -> float:
        time.sleep(PAUSE_SECONDS)
        launches = min(max(int(BURST_MS / self.launch_ms(2)), 3), 100)
        self.launch()  # The GPU is then busy when the clock starts.
        return self.launch_ms(launches) / self.calls

    def launch_ms(self, launches: int) -> float:
        start, stop = (self.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(launches):
            self.launch()
        stop.record()
        stop.synchronize()
        return float(start.elapsed_time(stop)) / launches


def time_on_gpu(rows: list[Row]) -> Iterator[tuple[Row, dict[str, float]]]:
    for row in rows:
        calls = row.calls()  # Holds the inputs for as long as the graphs read them.
        timers = {}
        for peer, (call,) in calls.items():
            try:
                timers[peer] = Timer(call, row.calls_per_graph)
            except RuntimeError as error:
                print(f"{row.name}: {peer} cannot run it: {error}", file=sys.stderr)
        rounds = [{peer: t.round_ms() for peer, t in timers.items()} for _ in range(GPU_ROUNDS)]
        yield row, {peer: statistics.median(r[peer] for r in rounds) for peer in timers}


def fastest_ms(calls: list[Call]) -> float:
    seconds: list[float] = []
    while sum(seconds) < CPU_ROUND_SECONDS:
        for call in calls:
            start = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - start)
    return 1000 * min(seconds)


def time_on_cpu(rows: list[Row]) -> Iterator[tuple[Row, dict[str, float]]]:
    calls = {row: row.calls()["torch"] for row in rows}
    rounds = [{row: fastest_ms(calls[row]) for row in rows} for _ in range(CPU_ROUNDS)]
    for row in rows:
        yield row, {"torch": min(r[row] for r in rounds)}


def time_peers(out: Path, on_cpu: bool, threads: int | None, filters: list[str]) -> None:
    rows = list(cpu_rows() if on_cpu else gpu_rows())
    for pattern in filters:
        if not any(re.search(pattern, row.name) for row in rows):
            raise ValueError(f"no row for the {'CPU' if on_cpu else 'GPU'} matches '{pattern}'")
    wanted = "|".join(filters)
    rows = [row for row in rows if row.name in (GEMM, READ) or re.search(wanted, row.name)]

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
        print(f"{row.name:44}", "  ".join(rates), flush=True)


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
    """Prints our speed over each peer's, and on the CPU over the chip's limit.

    Where the peers lack an option, a precision or a type of cache, their plain row stands in. The
    means keep backward, each precision, each sparse row and the sm80 back end apart.
    """
    our_rows = read_rows(ours, {"flops", "bytes"}, "bench --json")
    peers = {row["name"]: row for row in read_rows(theirs, {"work"}, "peers.py time")}
    ratios: dict[str, list[float]] = {}
    for row in our_rows:
        same = row["name"].removeprefix("sm80 ")
        plain = re.sub(r" (softcap|alibi|deterministic|paged16|e4m3|uint8|uint4)(?= )", "", same)
        plain = re.sub(f"^{INEXACT}", "fwd ", plain)
        plain = SPARSE.get(" ".join(same.split()[:2]), plain)
        family = "".join(
            re.findall(f"sm80 |bwd |{INEXACT}|blocks128 |decode moba |moba ", row["name"])
        )
        limit, work = (GEMM, row["flops"]) if "flops" in row else (READ, row["bytes"])
        peer_ms = dict(peers[plain]["ms"]) if plain in peers else {}
        if peer_ms and same.startswith(tuple(SPARSE)):
            peer_ms = {name: ms * work / peers[plain]["work"] for name, ms in peer_ms.items()}
        if limit in peers and plain.startswith("cpu "):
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
