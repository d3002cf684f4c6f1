"""The sizes in a row's name."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from peer_row import normal
from row_list import Words

SCATTER = 7919  # A prime, whose multiples scatter numbers over a range.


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
    def ragged(self) -> bool:
        return len(set(self.lengths)) > 1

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


def read_list(text: str, sequences: int) -> list[int]:
    """Reads one number for all sequences, or items of N, NxCOUNT and LOWtoHIGHxCOUNT."""
    if text.isdigit():
        return sequences * [int(text)]
    numbers: list[int] = []
    for first, last, count in re.findall(r"(\d+)(?:to(\d+))?(?:x(\d+))?", text):
        low, high = int(first), int(last or first)
        numbers += (low + i * SCATTER % (high - low + 1) for i in range(int(count or 1)))
    if len(numbers) != sequences:
        raise ValueError(f"'{text}' has {len(numbers)} numbers; expected {sequences}")
    return numbers


def take_shape(words: Words, kind: str, dtype: str) -> Shape:
    batch = words.number("" if kind == "ragged" else "b")
    lengths = read_list(words.take(r"s(\d[\dxto,]*)")[1], batch)
    query_heads, key_heads = map(int, words.take(r"h(\d+)/(\d+)").groups())
    causal = words.take("causal|full")[0] == "causal"
    return Shape(lengths, query_heads, key_heads, words.number("d"), causal, dtype)
