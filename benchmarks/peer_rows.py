"""The peers' calls for the rows of ordinary attention and of softmax."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import cycle
from typing import Any

from peer_row import CALLS_PER_GRAPH, CPU_GEMM, CPU_READ, NO_GRAPH, Call, Row

DECODING_CALLS_PER_GRAPH = 16
BACKWARD_WORK = 2.5  # Five matrix products to forward's two.
ROTATED_BYTES = 2**29  # Decoding takes turns on caches of this size together, to exceed L2.
GEMM_SIZE, READ_FLOATS = 1024, 2**25
GPU_PEERS = {"cudnn": "CUDNN_ATTENTION", "fa2": "FLASH_ATTENTION"}
FLOAT_TYPES = (("fp32", "float32", 4), ("bf16", "bfloat16", 2))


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
    yield Row(CPU_GEMM, 2 * GEMM_SIZE**3, gemm_calls)
    yield Row(CPU_READ, 4 * READ_FLOATS, read_calls, "GB")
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
