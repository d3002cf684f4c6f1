"""Turns a line of rows.txt into the peers' calls, for ordinary attention and softmax."""

from __future__ import annotations

from functools import partial
from itertools import cycle

from peer_latent import latent_row
from peer_prompts import BACKENDS, attend, prompt_row
from peer_row import Calls, Row, normal
from peer_shape import Shape, take_shape
from row_list import ROWS_FILE, Line, Words

DECODING_CALLS_PER_GRAPH = 16
ROTATED_BYTES = 2**29  # Decoding takes turns on caches of this size together, to exceed L2.
GPU_PEERS = ["cudnn", "efficient", "fa2", "flex"]
TYPES = {"fp32": ("float32", 4), "fp16": ("float16", 2), "bf16": ("bfloat16", 2)}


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


def softmax_calls(rows: int, columns: int, dtype: str) -> Calls:
    return {"torch": [partial(normal(rows, columns, dtype=dtype).softmax, -1)]}


def softmax_matmul_calls(shape: Shape) -> Calls:
    """Two kernels, with the probabilities stored between them."""
    sizes = (len(shape.lengths), shape.query_heads, shape.lengths[0])
    scores = normal(*sizes, shape.lengths[0], dtype=shape.dtype)
    v = normal(*sizes, shape.head_size, dtype=shape.dtype)
    return {"torch": [lambda: scores.softmax(-1) @ v]}


def take_row(line: Line, words: Words) -> Row:
    name, peers, on_cpu = line.name, line.peers, words.find("cpu")
    kind = words.take("fwd|ragged|bwd|decode|softmax|mla")[0]
    if kind == "mla":
        line.require_peers("flashmla")
        return latent_row(name, words)
    line.require_peers(*(["torch"] if on_cpu or kind == "softmax" else GPU_PEERS))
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
        line.require_peers(*BACKENDS)
        words.find(r"paged\d+")  # The peers' caches are contiguous.
        size = 2 * sum(shape.lengths) * shape.key_heads * shape.head_size * element_bytes
        caches = 1 if on_cpu else min(max(ROTATED_BYTES // size, 1), DECODING_CALLS_PER_GRAPH)
        calls = partial(decoding_calls, shape, peers, caches)
        return Row(name, size, calls, "GB", DECODING_CALLS_PER_GRAPH)
    return prompt_row(line, words, shape, backward=kind == "bwd")


def peer_row(line: Line) -> Row:
    words = Words(line)
    try:
        row = take_row(line, words)
        words.finish()
    except ValueError as error:
        raise ValueError(f"{ROWS_FILE}: '{line.name}': {error}") from error
    return row
