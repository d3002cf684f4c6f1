"""The keys that a row states as a tensor, as a rule that FlexAttention takes too."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from peer_shape import Shape, read_list
from row_list import Words

Rule = Callable[[Any, Any, Any, Any], Any]  # Whether, in sequence b and head h, i sees j.


@dataclass(frozen=True)
class Pattern:
    rule: Callable[[], Rule]  # Makes its tensors only when the row is timed.
    share_of_work: float = 1

    def table(self, batch: int, length: int) -> Any:
        """Returns booleans, with an axis of 1 wherever they do not vary."""
        import torch

        tokens = torch.arange(length).view(1, 1, 1, -1)
        return self.rule()(torch.arange(batch).view(-1, 1, 1, 1), 0, tokens.mT, tokens)


def documents(lengths: list[int]) -> Rule:
    import torch

    document = torch.repeat_interleave(torch.tensor(lengths))
    return lambda b, h, i, j: (j <= i) & (document[i] == document[j])


def padding(lengths: list[int]) -> Rule:
    import torch

    kept = torch.tensor(lengths)
    return lambda b, h, i, j: j < kept[b]


def prefix(keys: int) -> Rule:
    return lambda b, h, i, j: (j <= i) | (j < keys)


def neighbourhood(width: int, reach: int) -> Rule:
    return lambda b, h, i, j: (
        ((i // width - j // width).abs() <= reach) & ((i % width - j % width).abs() <= reach)
    )


def take_pattern(words: Words, shape: Shape) -> Pattern:
    n = shape.lengths[0]
    if shape.causal:
        return Pattern(partial(documents, shape.lengths) if shape.ragged else partial(prefix, 0))
    if word := words.find(r"kept(.+)"):
        kept = read_list(word[1], len(shape.lengths))
        return Pattern(partial(padding, kept), sum(kept) / sum(shape.lengths))
    if word := words.find(r"prefix(\d+)"):
        keys = int(word[1])
        return Pattern(partial(prefix, keys), sum(max(keys, i + 1) for i in range(n)) / n**2)
    width, reach = words.number("grid"), words.number("reach")
    across, down = (
        sum(min(i + reach + 1, side) - max(i - reach, 0) for i in range(side))
        for side in (width, n // width)
    )
    return Pattern(partial(neighbourhood, width, reach), across * down / n**2)
