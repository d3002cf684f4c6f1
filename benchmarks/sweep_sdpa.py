#!/usr/bin/env python3
"""Times random calls of PyTorch's scaled_dot_product_attention with and without flashattn.

It needs a GPU, and integrations/pytorch/target/python on PYTHONPATH. It prints a line for each
call, and ends with status 1 if one is over a tenth slower with flashattn, or is not taken.
"""

from __future__ import annotations

import argparse
import importlib
import random
import statistics
import sys
from dataclasses import dataclass
from typing import Any

from peer_row import NO_GRAPH, Call
from peer_timing import Timer

SIZES = (32, 40, 64, 64, 64, 72, 80, 96, 100, 128, 128, 128, 160, 192, 256, 512)
LENGTHS = (16, 49, 64, 77, 128, 197, 256, 384, 512, 729, 1024, 1500, 2048, 4096, 8192)
HEADS = ((1, 1), (4, 4), (8, 8), (12, 12), (16, 16), (32, 32), (8, 1), (16, 2), (28, 4), (32, 8))
OPTIONS = ("full", "full", "causal", "causal", "padding", "bias", "dropout")
LAYOUTS = ("heads-first", "tokens-first", "fused")
MOST_SCORES, MOST_NUMBERS = 1 << 29, 1 << 26
CALLS_PER_GRAPH, ROUNDS = 4, 3
LEAST_RATIO = 1 / 1.1


@dataclass(frozen=True)
class Case:
    dtype: str
    batch: int
    queries: int
    keys: int
    heads: int
    key_heads: int
    size: int
    option: str
    layout: str
    trains: bool

    def __str__(self) -> str:
        return (
            f"{'fwd+bwd' if self.trains else 'fwd'} b{self.batch} q{self.queries} s{self.keys} "
            f"h{self.heads}/{self.key_heads} d{self.size} {self.option} {self.dtype} {self.layout}"
        )

    def is_plausible(self) -> bool:
        rows = self.batch * self.heads * self.queries
        numbers = self.size * max(rows, self.batch * self.key_heads * self.keys)
        return (
            rows * self.keys <= MOST_SCORES
            and numbers <= MOST_NUMBERS
            # PyTorch aligns a causal mask with the first key, which suits no cache.
            and (self.option != "causal" or self.queries == self.keys)
            and (self.option != "dropout" or self.trains)
            and (self.queries >= min(LENGTHS) or not self.trains)
        )

    def call(self) -> Call:
        import torch

        dtype = getattr(torch, self.dtype)

        def tensor(heads: int, tokens: int) -> Any:
            if self.layout == "heads-first":
                x = torch.randn(self.batch, heads, tokens, self.size, dtype=dtype)
            else:
                room = 3 * heads if self.layout == "fused" else heads
                x = torch.randn(self.batch, tokens, room, self.size, dtype=dtype)
                x = x[:, :, :heads].transpose(1, 2)
            return x.requires_grad_(self.trains)

        inputs = [tensor(self.heads, self.queries)]
        inputs += [tensor(self.key_heads, self.keys) for _ in "kv"]
        d_out = tensor(self.heads, self.queries).detach()
        mask = None
        if self.option == "padding":
            lengths = torch.randint(self.keys // 2, self.keys + 1, (self.batch, 1, 1, 1))
            mask = torch.arange(self.keys) < lengths
        if self.option == "bias":
            mask = torch.randn(1, self.heads, self.queries, self.keys, dtype=dtype)

        def run() -> None:
            out = torch.nn.functional.scaled_dot_product_attention(
                *inputs,
                attn_mask=mask,
                dropout_p=0.1 if self.option == "dropout" else 0,
                is_causal=self.option == "causal",
                enable_gqa=self.heads != self.key_heads,
            )
            if self.trains:
                torch.autograd.grad(out, inputs, d_out)

        return run


def draw_cases(count: int, seed: int) -> list[Case]:
    dice = random.Random(seed)
    cases: list[Case] = []
    while len(cases) < count:
        keys = dice.choice(LENGTHS)
        case = Case(
            dice.choice(("bfloat16", "bfloat16", "float16", "float32")),
            dice.choice((1, 2, 4, 8, 16, 32, 64, 256)),
            dice.choice((keys, keys, keys, 1, dice.choice(LENGTHS))),
            keys,
            *dice.choice(HEADS),
            dice.choice(SIZES),
            dice.choice(OPTIONS),
            dice.choice(LAYOUTS),
            dice.random() < 0.35,
        )
        if case.is_plausible():
            cases.append(case)
    return cases


def microseconds(case: Case, call: Call) -> float:
    # A graph would repeat dropout's mask.
    timer = Timer(call, NO_GRAPH if case.option == "dropout" else CALLS_PER_GRAPH)
    return 1000 * min(timer.launch_ms(2) for _ in range(ROUNDS)) / timer.calls


def compare(case: Case) -> float | None:
    """Prints PyTorch's time over ours, and returns it if flashattn takes the call."""
    flashtorch = importlib.import_module("flashtorch")
    call = case.call()
    theirs = microseconds(case, call)
    flashtorch.install(cuda=True)
    ours = microseconds(case, call)
    reasons = list(flashtorch.passed_on())
    flashtorch.uninstall()
    print(f"{theirs / ours:5.2f} {theirs:8.1f} {ours:8.1f} us  {case}", *reasons, flush=True)
    return None if reasons else theirs / ours


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    import torch

    torch.manual_seed(options.seed)
    torch.set_default_device("cuda")
    results = [compare(case) for case in draw_cases(options.count, options.seed)]
    ratios = [ratio for ratio in results if ratio is not None]
    slower = sum(ratio < LEAST_RATIO for ratio in ratios)
    print(f"Took {len(ratios)} of {len(results)} calls, of which {slower} are over a tenth slower")
    print(f"The mean is {statistics.geometric_mean(ratios):.2f}, and the worst {min(ratios):.2f}")
    return 0 if slower == 0 and len(ratios) == len(results) else 1


if __name__ == "__main__":
    sys.exit(main())
