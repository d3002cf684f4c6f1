"""The peers' calls for a prompt, forward or backward."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from peer_masks import Pattern, take_pattern
from peer_row import CALLS_PER_GRAPH, NO_GRAPH, Calls, Row, normal
from peer_shape import Shape
from row_list import Line, Words

BACKWARD_WORK = 2.5  # Five matrix products to forward's two.
DROPOUT = 0.1
BACKENDS = {
    "cudnn": "CUDNN_ATTENTION",
    "efficient": "EFFICIENT_ATTENTION",
    "fa2": "FLASH_ATTENTION",
    "torch": "FLASH_ATTENTION",
}


def attend(peer: str, q: Any, k: Any, v: Any, causal: bool, **options: Any) -> Any:
    """Takes heads-first views."""
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention

    grouped = q.size(1) != k.size(1)
    with sdpa_kernel(getattr(SDPBackend, BACKENDS[peer])):
        return scaled_dot_product_attention(
            q, k, v, is_causal=causal, enable_gqa=grouped, **options
        )


def flex(pattern: Pattern, shape: Shape) -> Callable[..., Any]:
    """Compiling it and making its block mask are not timed."""
    import torch
    from torch._functorch import config
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    torch.compiler.reset()  # After a few shapes it would stop compiling.
    config.donated_buffer = False  # Backward runs many times on one graph.
    n, device = shape.lengths[0], torch.get_default_device()
    blocks = create_block_mask(pattern.rule(), len(shape.lengths), None, n, n, device)
    compiled = torch.compile(flex_attention, dynamic=False)
    return partial(compiled, block_mask=blocks, enable_gqa=shape.query_heads != shape.key_heads)


@dataclass(frozen=True)
class Prompt:
    shape: Shape
    backward: bool
    queries: int | None = None
    window: int | None = None
    dropout: float = 0
    pattern: Pattern | None = None
    biased: bool = False  # With a pattern, the bias states it. Without, it is random.
    bias_gradient: bool = False

    def dense_calls(self, peers: list[str]) -> Calls:
        shape, term = self.shape, self.term()
        leaves = [shape.draw(shape.query_heads, self.queries)]
        leaves += (shape.draw(shape.key_heads) for _ in "kv")
        q, k, v = (leaf.requires_grad_(self.backward).transpose(1, 2) for leaf in leaves)
        if self.bias_gradient:
            leaves.append(term.requires_grad_())

        def forward(peer: str) -> Callable[[], Any]:
            if peer == "flex" and self.pattern:
                return partial(flex(self.pattern, shape), q, k, v)
            options = {"attn_mask": term, "dropout_p": self.dropout}
            return partial(attend, peer, q, k, v, shape.causal, **options)

        d_out = shape.draw(shape.query_heads, self.queries).transpose(1, 2)
        return {peer: [self.timed(forward(peer), leaves, d_out)] for peer in peers}

    def term(self) -> Any:
        """Returns the mask or the bias, if there is one."""
        import torch

        shape, n = self.shape, self.shape.lengths[0]
        if not self.pattern:
            return normal(1, shape.query_heads, n, n, dtype=shape.dtype) if self.biased else None
        shown, dtype = self.pattern.table(len(shape.lengths), n), getattr(torch, shape.dtype)
        return torch.where(shown, 0, torch.finfo(dtype).min).to(dtype) if self.biased else shown

    def packed_calls(self) -> Calls:
        """FlashAttention-2's own entry point, which alone takes ragged batches and windows."""
        import torch

        shape = self.shape
        *leaves, d_out = (
            normal(sum(shape.lengths), heads, shape.head_size, dtype=shape.dtype)
            for heads in (*shape.heads_of_qkv, shape.query_heads)
        )
        offsets, longest = torch.tensor([0, *shape.lengths]).cumsum(0).int(), max(shape.lengths)
        call = partial(
            torch.ops.aten._flash_attention_forward,
            *(leaf.requires_grad_(self.backward) for leaf in leaves),
            *(offsets, offsets, longest, longest),
            dropout_p=self.dropout,
            is_causal=shape.causal,
            return_debug_mask=False,
            window_size_left=None if self.window is None else self.window - 1,
            window_size_right=None if self.window is None else 0,
        )
        return {"fa2": [self.timed(lambda: call()[0], leaves, d_out)]}

    def timed(self, forward: Callable[[], Any], leaves: list[Any], d_out: Any) -> Callable[[], Any]:
        """For backward, forward runs once, at the first call."""
        import torch

        if not self.backward:
            return forward
        out = cache(forward)
        return lambda: torch.autograd.grad(out(), leaves, d_out, retain_graph=True)


def prompt_row(line: Line, words: Words, shape: Shape, backward: bool) -> Row:
    prompt = Prompt(shape, backward, dropout=DROPOUT if words.find("dropout") else 0)
    work: float = shape.flops()
    if stated := words.find("as-(mask|bias)"):
        pattern = take_pattern(words, shape)
        lengths = [sum(shape.lengths)] if shape.ragged else shape.lengths
        packed = replace(shape, lengths=lengths, causal=False)
        prompt = replace(prompt, shape=packed, pattern=pattern, biased=stated[1] == "bias")
        work *= pattern.share_of_work
    elif windowed := shape.causal and words.find(r"window(\d+)"):
        prompt, work = replace(prompt, window=int(windowed[1])), shape.flops(int(windowed[1]))
    elif not shape.ragged and words.find("bias"):
        prompt = replace(prompt, biased=True, bias_gradient=bool(words.find("bias-gradient")))
    elif queries := not shape.ragged and words.find(r"q(\d+)"):
        prompt = replace(prompt, queries=int(queries[1]))
        work *= int(queries[1]) / shape.lengths[0]

    calls: Callable[[], Calls] = partial(prompt.dense_calls, line.peers)
    if prompt.window or prompt.shape.ragged:
        line.require_peers("fa2")
        calls = prompt.packed_calls
    elif not stated:
        line.require_peers(*BACKENDS)
    per_graph = NO_GRAPH if backward or prompt.dropout else CALLS_PER_GRAPH
    return Row(line.name, work * (BACKWARD_WORK if backward else 1), calls, "TF", per_graph)
