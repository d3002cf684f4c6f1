"""The rows that stand for a chip's limits: a matrix product, and plain traffic with memory."""

from __future__ import annotations

from functools import partial

from peer_row import Calls, Row, normal

CPU_GEMM_SIZE, READ_FLOATS = 1024, 2**25
GPU_GEMM_SIZE, COPIED_BYTES = 8192, 2**30


def cpu_gemm_calls() -> Calls:
    """Whether BLAS or oneDNN is the faster depends on the chip."""
    import torch

    plain = normal(CPU_GEMM_SIZE, CPU_GEMM_SIZE, dtype="float32")
    blocked = plain.to_mkldnn()
    linear = partial(torch.nn.functional.linear, blocked, blocked)
    return {"torch": [partial(torch.mm, plain, plain), linear]}


def read_calls() -> Calls:
    return {"torch": [normal(READ_FLOATS, dtype="float32").sum]}


def gpu_gemm_calls() -> Calls:
    import torch

    left, right = (normal(GPU_GEMM_SIZE, GPU_GEMM_SIZE) for _ in range(2))
    return {"torch": [partial(torch.mm, left, right.T, out=torch.empty_like(left))]}


def copy_calls() -> Calls:
    source = normal(COPIED_BYTES // 2)
    return {"torch": [partial(source.clone().copy_, source)]}


# By a row's first word, the rows that bound its arithmetic and its traffic with memory.
LIMITS = {
    "cpu": (
        Row("cpu gemm", 2 * CPU_GEMM_SIZE**3, cpu_gemm_calls),
        Row("cpu read", 4 * READ_FLOATS, read_calls, "GB"),
    ),
    "mla": (
        Row("gpu gemm", 2 * GPU_GEMM_SIZE**3, gpu_gemm_calls),
        Row("gpu copy", 2 * COPIED_BYTES, copy_calls, "GB"),
    ),
}
