"""Turns a line of rows.txt into the peers' calls, for ordinary attention and softmax."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import cycle
from typing import Any

from peer_latent import latent_row
from peer_row import NO_GRAPH, Calls, Row, normal
from row_list import ROWS_FILE, Line, Words

DECODING_CALLS_PER_GRAPH = 16
BACKWARD_WORK = 2.5  # Five matrix products to forward's two.
ROTATED_BYTES = 2**29  # Decoding takes turns on caches of this size together, to exceed L2.
BACKENDS = {"cudnn": "CUDNN_ATTENTION", "fa2": "FLASH_ATTENTION", "torch": "FLASH_ATTENTION"}
TYPES = {"fp32": ("float32", 4), "fp16": ("float16", 2), "bf16": ("bfloat16", 2)}


@dataclass(frozen=True)
class Shape:
    lengths: list[int]
    query_heads: int
    key_heads: int
    head_size: int
    causal: bool
    dtype: str

    def draw(self, heads: int, tokens: int | None = None) -> Any:
        """Returns [batch, tokens, heads, head size]."""
        sizes = (len(self.lengths), tokens or self.lengths[0], heads, self.head_size)
        return normal(*sizes, dtype=self.dtype)

    @property
    def heads_of_qkv(self) -> tuple[int, int, int]:
        return self.query_heads, self.key_heads, self.key_heads

    def flops(self, window: int | None = None) -> int:
        """By convention, a causal triangle is half of the square."""
        twice_the_scores = sum(
            window * (2 * n - window + 1) if window and window < n else n * n * (2 - self.causal)
            for n in self.lengths
        )
        return 2 * twice_the_scores * self.query_heads * self.head_size


def attend(peer: str, q: Any, k: Any, v: Any, causal: bool, **options: Any) -> Any:
    """Takes heads-first views."""
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention

    grouped = q.size(1) != k.size(1)
    with sdpa_kernel(getattr(SDPBackend, BACKENDS[peer])):
        return scaled_dot_product_attention(
            q, k, v, is_causal=causal, enable_gqa=grouped, **options
        )


def stated_mask(shape: Shape, form: str) -> dict[str, Any]:
    """Returns the options that state a causal mask as a "mask" or as a "bias"."""
    import torch

    bias = normal(shape.lengths[0], shape.lengths[0], dtype=shape.dtype).zero_()
    shown = torch.ones_like(bias, dtype=torch.bool).tril()
    lowest = torch.finfo(bias.dtype).min
    return {"attn_mask": shown if form == "mask" else bias.masked_fill(~shown, lowest)}


def stated_calls(make: Callable[..., Calls], shape: Shape, peers: list[str], form: str) -> Calls:
    return make(replace(shape, causal=False), peers, **stated_mask(shape, form))


def dense_calls(shape: Shape, peers: list[str], biased: bool = False, **options: Any) -> Calls:
    q, k, v = (shape.draw(heads).transpose(1, 2) for heads in shape.heads_of_qkv)
    if biased:
        length = shape.lengths[0]
        options["attn_mask"] = normal(1, shape.query_heads, length, length, dtype=shape.dtype)
    return {peer: [partial(attend, peer, q, k, v, shape.causal, **options)] for peer in peers}


def backward_calls(shape: Shape, peers: list[str], **options: Any) -> Calls:
    """Runs each peer's forward once, at its first call."""
    import torch

    leaves = [shape.draw(heads).requires_grad_() for heads in shape.heads_of_qkv]
    q, k, v = (tensor.transpose(1, 2) for tensor in leaves)
    d_out = shape.draw(shape.query_heads).transpose(1, 2)

    @cache
    def forward(peer: str) -> Any:
        return attend(peer, q, k, v, shape.causal, **options)

    def backward(peer: str) -> object:
        return torch.autograd.grad(forward(peer), leaves, d_out, retain_graph=True)

    return {peer: [partial(backward, peer)] for peer in peers}


def decoding_calls(shape: Shape, peers: list[str], caches: int) -> Calls:
    """One query for each sequence. Each call takes the next of some contiguous caches."""
    q = shape.draw(shape.query_heads, tokens=1).transpose(1, 2)
    turns = cycle(
        [[shape.draw(shape.key_heads).transpose(1, 2) for _ in "kv"] for _ in range(caches)]
    )

    def decode(peer: str) -> object:
        k, v = next(turns)
        return attend(peer, q, k, v, causal=False)

    return {peer: [partial(decode, peer)] for peer in peers}


def packed_calls(shape: Shape, window: int | None) -> Calls:
    """FlashAttention-2's own entry point, which alone takes ragged batches and windows."""
    import torch

    q, k, v = (
        normal(sum(shape.lengths), heads, shape.head_size, dtype=shape.dtype)
        for heads in shape.heads_of_qkv
    )
    offsets, longest = torch.tensor([0, *shape.lengths]).cumsum(0).int(), max(shape.lengths)
    call = partial(
        torch.ops.aten._flash_attention_forward,
        *(q, k, v, offsets, offsets, longest, longest),
        dropout_p=0.0,
        is_causal=shape.causal,
        return_debug_mask=False,
        window_size_left=None if window is None else window - 1,
        window_size_right=None if window is None else 0,
    )
    return {"fa2": [call]}


def softmax_calls(rows: int, columns: int, dtype: str) -> Calls:
    return {"torch": [partial(normal(rows, columns, dtype=dtype).softmax, -1)]}


def softmax_matmul_calls(shape: Shape) -> Calls:
    """Two kernels, with the probabilities stored between them."""
    sizes = (len(shape.lengths), shape.query_heads, shape.lengths[0])
    scores = normal(*sizes, shape.lengths[0], dtype=shape.dtype)
    v = normal(*sizes, shape.head_size, dtype=shape.dtype)
    return {"torch": [lambda: scores.softmax(-1) @ v]}


def take_shape(words: Words, kind: str, dtype: str) -> Shape:
    if kind == "ragged":
        lengths = [int(length) for length in words.take(r"s([\d,]+)")[1].split(",")]
        words.take(str(len(lengths)))
    else:
        lengths = words.number("b") * [words.number("s")]
    query_heads, key_heads = map(int, words.take(r"h(\d+)/(\d+)").groups())
    causal = words.take("causal|full")[0] == "causal"
    return Shape(lengths, query_heads, key_heads, words.number("d"), causal, dtype)


def require_peers(line: Line, *able: str) -> None:
    if not set(line.peers) <= set(able):
        raise ValueError(f"its peers are {line.peers}; expected some of {list(able)}")


def take_row(line: Line, words: Words) -> Row:
    name, peers, on_cpu = line.name, line.peers, words.find("cpu")
    kind = words.take("fwd|ragged|bwd|decode|softmax|mla")[0]
    if kind == "mla":
        require_peers(line, "flashmla")
        return latent_row(name, words)
    require_peers(line, *(["torch"] if on_cpu or kind == "softmax" else ["cudnn", "fa2"]))
    typed = words.find("|".join(TYPES))
    dtype, element_bytes = TYPES[typed[0] if typed else "bf16"]
    if kind == "softmax" and not words.find("matmul"):
        rows, columns = map(int, words.take(r"(\d+)x(\d+)").groups())
        calls = partial(softmax_calls, rows, columns, dtype)
        return Row(name, 2 * rows * columns * element_bytes, calls, "GB")

    shape = take_shape(words, kind, dtype)
    if kind == "softmax":
        read = sum(shape.lengths) * shape.query_heads * shape.lengths[0] * element_bytes
        return Row(name, read, partial(softmax_matmul_calls, shape), "GB")
    if kind == "decode":
        words.find(r"paged\d+")  # The peers' caches are contiguous.
        size = 2 * sum(shape.lengths) * shape.key_heads * shape.head_size * element_bytes
        caches = 1 if on_cpu else min(max(ROTATED_BYTES // size, 1), DECODING_CALLS_PER_GRAPH)
        calls = partial(decoding_calls, shape, peers, caches)
        return Row(name, size, calls, "GB", DECODING_CALLS_PER_GRAPH)
    stated = shape.causal and words.find("as-(mask|bias)")
    if stated and kind == "fwd":
        return Row(name, shape.flops(), partial(stated_calls, dense_calls, shape, peers, stated[1]))
    if kind == "bwd":
        calls = partial(backward_calls, shape, peers)
        if stated:
            calls = partial(stated_calls, backward_calls, shape, peers, stated[1])
        return Row(name, BACKWARD_WORK * shape.flops(), calls, calls_per_graph=NO_GRAPH)
    windowed = shape.causal and words.find(r"window(\d+)")
    if windowed or kind == "ragged":
        require_peers(line, "fa2")
        window = int(windowed[1]) if windowed else None
        return Row(name, shape.flops(window), partial(packed_calls, shape, window))
    if words.find("dropout"):
        calls = partial(dense_calls, shape, peers, dropout_p=0.1)
        return Row(name, shape.flops(), calls, calls_per_graph=NO_GRAPH)
    return Row(name, shape.flops(), partial(dense_calls, shape, peers, bool(words.find("bias"))))


def peer_row(line: Line) -> Row:
    words = Words(line)
    try:
        row = take_row(line, words)
        words.finish()
    except ValueError as error:
        raise ValueError(f"{ROWS_FILE}: '{line.name}': {error}") from error
    return row
