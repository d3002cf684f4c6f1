"""A piece of work that `bench` and the peers both do, under one name."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

Call = Callable[..., object]

CALLS_PER_GRAPH = 4
NO_GRAPH = 0  # For calls that go through autograd or the random generator, or that take long.

# The rows that stand for a chip's limits.
CPU_GEMM, CPU_READ = "cpu gemm", "cpu read"
GPU_GEMM, GPU_COPY = "gpu gemm", "gpu copy"


@dataclass(frozen=True)
class Row:
    """`calls` makes the inputs, and returns for each peer the ways in which it can do the work."""

    name: str
    work: float
    calls: Callable[[], dict[str, list[Call]]]
    unit: str = "TF"
    calls_per_graph: int = CALLS_PER_GRAPH
