"""A piece of work that `bench` and the peers both do, under one name."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Call = Callable[..., object]
Calls = dict[str, list[Call]]  # For each peer, the ways in which it can do the work.

CALLS_PER_GRAPH = 4
NO_GRAPH = 0  # For calls that go through autograd or the random generator, or that take long.


@dataclass(frozen=True)
class Row:
    """`calls` makes the inputs, so a row takes no memory until it is timed."""

    name: str
    work: float
    calls: Callable[[], Calls]
    unit: str = "TF"
    calls_per_graph: int = CALLS_PER_GRAPH


def normal(*shape: int, dtype: str = "bfloat16") -> Any:
    import torch

    return torch.randn(shape, dtype=getattr(torch, dtype))
