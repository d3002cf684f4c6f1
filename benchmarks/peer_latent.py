"""FlashMLA's calls for the rows of latent attention, and the GPU's limits that they approach."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any

from peer_row import GPU_COPY, GPU_GEMM, NO_GRAPH, Call, Row

HEAD_SIZE, VALUE_SIZE, PAGE_SIZE = 576, 512, 64
FLOPS_PER_SCORE = 2 * (HEAD_SIZE + VALUE_SIZE)
MANY_HEADS = 64  # From here on, arithmetic rather than memory bounds a row.
BATCH, LISTED = 128, 2048
GEMM_SIZE, COPIED_BYTES = 8192, 2**30


def normal(*shape: int) -> Any:
    import torch

    return torch.randn(shape, dtype=torch.bfloat16)


def shuffled_pages(length: int) -> Any:
    import torch

    return torch.randperm(BATCH * length // PAGE_SIZE, dtype=torch.int32).reshape(BATCH, -1)


def random_keys(lists: int, length: int) -> Any:
    """Distinct ones in each list."""
    import torch

    return torch.rand(lists, length).topk(LISTED, sorted=False).indices


def mla656_pages(pages: int) -> Any:
    import torch

    slots = (pages, PAGE_SIZE, 1)
    codes = normal(*slots, VALUE_SIZE).to(torch.float8_e4m3fn)
    scales, rotary = torch.ones(*slots, 4), normal(*slots, HEAD_SIZE - VALUE_SIZE)
    return torch.cat([part.view(torch.uint8) for part in (codes, scales, rotary)], dim=-1)


def decode(flash_mla: Any, *tensors: Any, **options: Any) -> dict[str, list[Call]]:
    """The first call fills in the schedule, and the timed ones reuse it."""
    schedule, _ = flash_mla.get_mla_metadata()
    call = partial(flash_mla.flash_mla_with_kvcache, *tensors, VALUE_SIZE, schedule, **options)
    return {"flashmla": [call]}


def dense_calls(flash_mla: Any, length: int, heads: int, queries: int) -> dict[str, list[Call]]:
    import torch

    table = shuffled_pages(length)
    q = normal(BATCH, queries, heads, HEAD_SIZE)
    cache = normal(table.numel(), PAGE_SIZE, 1, HEAD_SIZE)
    lengths = torch.full((BATCH,), length, dtype=torch.int32)
    return decode(flash_mla, q, cache, table, lengths, causal=queries > 1)


def sparse_calls(flash_mla: Any, length: int, heads: int, queries: int) -> dict[str, list[Call]]:
    table = shuffled_pages(length)
    keys = random_keys(BATCH * queries, length).reshape(BATCH, -1)
    slots = table.gather(1, keys // PAGE_SIZE) * PAGE_SIZE + keys % PAGE_SIZE
    indices = slots.int().reshape(BATCH, queries, LISTED)
    q, cache = normal(BATCH, queries, heads, HEAD_SIZE), mla656_pages(table.numel())
    return decode(flash_mla, q, cache, None, None, is_fp8_kvcache=True, indices=indices)


def prompt_calls(flash_mla: Any, length: int, heads: int, queries: int) -> dict[str, list[Call]]:
    q, k = normal(queries, heads, HEAD_SIZE), normal(length, 1, HEAD_SIZE)
    indices = random_keys(queries, length).int().unsqueeze(1)
    return {"flashmla": [partial(flash_mla.flash_mla_sparse_fwd, q, k, indices, HEAD_SIZE**-0.5)]}


def if_installed(make: Callable[..., dict[str, list[Call]]], *sizes: int) -> dict[str, list[Call]]:
    try:
        flash_mla = import_module("flash_mla")
    except ImportError:
        return {}
    return make(flash_mla, *sizes)


def gemm_calls() -> dict[str, list[Call]]:
    import torch

    left, right = normal(GEMM_SIZE, GEMM_SIZE), normal(GEMM_SIZE, GEMM_SIZE)
    return {"torch": [partial(torch.mm, left, right.T, out=torch.empty_like(left))]}


def copy_calls() -> dict[str, list[Call]]:
    source = normal(COPIED_BYTES // 2)
    return {"torch": [partial(source.clone().copy_, source)]}


def limit_rows() -> Iterator[Row]:
    yield Row(GPU_GEMM, 2 * GEMM_SIZE**3, gemm_calls)
    yield Row(GPU_COPY, 2 * COPIED_BYTES, copy_calls, "GB")


def latent_rows() -> Iterator[Row]:
    length = 4096
    for heads, queries in ((16, 1), (32, 1), (64, 1), (128, 1), (128, 2)):
        name = f"mla b{BATCH} s{length} h{heads} q{queries}"
        calls = partial(if_installed, dense_calls, length, heads, queries)
        if heads < MANY_HEADS:
            yield Row(name, 2 * BATCH * length * HEAD_SIZE, calls, "GB")
        else:
            yield Row(name, BATCH * queries * heads * length * FLOPS_PER_SCORE, calls)

    length, heads, queries = 32768, 128, 4096
    name = f"mla sparse prefill q{queries} s{length} h{heads} top{LISTED}"
    calls = partial(if_installed, prompt_calls, length, heads, queries)
    yield Row(name, queries * heads * LISTED * FLOPS_PER_SCORE, calls, calls_per_graph=NO_GRAPH)

    length, queries = 8192, 2
    name = f"mla sparse decode b{BATCH} s{length} h{heads} q{queries} top{LISTED}"
    calls = partial(if_installed, sparse_calls, length, heads, queries)
    yield Row(name, BATCH * queries * heads * LISTED * FLOPS_PER_SCORE, calls)
