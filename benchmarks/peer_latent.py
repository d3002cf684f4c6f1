"""FlashMLA's calls for the rows of latent attention."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

from peer_row import NO_GRAPH, Calls, Row, normal
from row_list import Words

HEAD_SIZE, VALUE_SIZE, PAGE_SIZE = 576, 512, 64
MANY_HEADS = 64  # From here on, arithmetic rather than memory bounds a row.


@dataclass(frozen=True)
class Shape:
    batch: int
    length: int
    heads: int
    queries: int
    seen: int  # The keys that a query sees.

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.queries * self.heads * self.seen * (HEAD_SIZE + VALUE_SIZE)


def shuffled_pages(shape: Shape) -> Any:
    import torch

    pages = shape.batch * shape.length // PAGE_SIZE
    return torch.randperm(pages, dtype=torch.int32).reshape(shape.batch, -1)


def random_keys(shape: Shape) -> Any:
    """A list of distinct ones for each query."""
    import torch

    draws = torch.rand(shape.batch * shape.queries, shape.length)
    return draws.topk(shape.seen, sorted=False).indices


def mla656_pages(pages: int) -> Any:
    import torch

    slots = (pages, PAGE_SIZE, 1)
    codes = normal(*slots, VALUE_SIZE).to(torch.float8_e4m3fn)
    scales, rotary = torch.ones(*slots, 4), normal(*slots, HEAD_SIZE - VALUE_SIZE)
    return torch.cat([part.view(torch.uint8) for part in (codes, scales, rotary)], dim=-1)


def decode(flash_mla: Any, shape: Shape, *tensors: Any, **options: Any) -> Calls:
    """The first call fills in the schedule, and the timed ones reuse it."""
    q = normal(shape.batch, shape.queries, shape.heads, HEAD_SIZE)
    schedule, _ = flash_mla.get_mla_metadata()
    call = partial(flash_mla.flash_mla_with_kvcache, q, *tensors, VALUE_SIZE, schedule, **options)
    return {"flashmla": [call]}


def dense_calls(flash_mla: Any, shape: Shape) -> Calls:
    import torch

    table = shuffled_pages(shape)
    cache = normal(table.numel(), PAGE_SIZE, 1, HEAD_SIZE)
    lengths = torch.full((shape.batch,), shape.length, dtype=torch.int32)
    return decode(flash_mla, shape, cache, table, lengths, causal=shape.queries > 1)


def sparse_calls(flash_mla: Any, shape: Shape) -> Calls:
    table = shuffled_pages(shape)
    keys = random_keys(shape).reshape(shape.batch, -1)
    slots = table.gather(1, keys // PAGE_SIZE) * PAGE_SIZE + keys % PAGE_SIZE
    indices = slots.int().reshape(shape.batch, shape.queries, shape.seen)
    cache = mla656_pages(table.numel())
    return decode(flash_mla, shape, cache, None, None, is_fp8_kvcache=True, indices=indices)


def prompt_calls(flash_mla: Any, shape: Shape) -> Calls:
    q, k = normal(shape.queries, shape.heads, HEAD_SIZE), normal(shape.length, 1, HEAD_SIZE)
    indices = random_keys(shape).int().unsqueeze(1)
    return {"flashmla": [partial(flash_mla.flash_mla_sparse_fwd, q, k, indices, HEAD_SIZE**-0.5)]}


def if_installed(make: Callable[[Any, Shape], Calls], shape: Shape) -> Calls:
    try:
        flash_mla = import_module("flash_mla")
    except ImportError:
        return {}
    return make(flash_mla, shape)


def latent_row(name: str, words: Words) -> Row:
    sparse = words.find("sparse")
    batch, length, heads, queries = map(words.number, "bshq")
    shape = Shape(batch, length, heads, queries, words.number("top") if sparse else length)
    if sparse and batch == 1 and words.find("prefill"):
        calls = partial(if_installed, prompt_calls, shape)
        return Row(name, shape.flops, calls, calls_per_graph=NO_GRAPH)
    words.take(f"paged{PAGE_SIZE}")
    if sparse:
        words.take("decode")
        words.take("mla656")
        return Row(name, shape.flops, partial(if_installed, sparse_calls, shape))
    calls = partial(if_installed, dense_calls, shape)
    if heads < MANY_HEADS:
        return Row(name, 2 * batch * length * HEAD_SIZE, calls, "GB")
    return Row(name, shape.flops, calls)
