#!/usr/bin/env python3
"""Checks scaled_dot_product_attention on flashattn against PyTorch's own, on the CPU or on CUDA.

It needs PyTorch, and integrations/pytorch/target/python on PYTHONPATH. FLASHATTN_DEVICE is cpu,
the default, or cuda. The arguments are unittest's.
"""

import itertools
import os
import unittest
from collections.abc import Callable
from typing import Any

import flashtorch
import torch
from rounding import errors_of, within_rounding
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attend
from torch.utils.checkpoint import checkpoint

DEVICE = os.environ.get("FLASHATTN_DEVICE", "cpu")
CUDA = DEVICE == "cuda"
TYPES = [torch.bfloat16, torch.float16, torch.float32]


def random(*shape: int, dtype: torch.dtype = TYPES[-1]) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE).to(dtype)


def qkv(dtype: torch.dtype = TYPES[-1]) -> list[torch.Tensor]:
    return [random(2, 4, tokens, 64, dtype=dtype) for tokens in (70, 150, 150)]


def both_passes(
    function: Callable[..., torch.Tensor], inputs: list[torch.Tensor], **options: Any
) -> list[torch.Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    out = function(*leaves, **options)
    d_out = torch.arange(out.numel(), device=DEVICE).cos().bfloat16().to(out.dtype)
    return [out, *torch.autograd.grad(out, leaves, d_out.view(out.shape))]


class Operator(unittest.TestCase):
    def setUp(self) -> None:
        torch.manual_seed(1)
        self.addCleanup(flashtorch.uninstall)

    def assert_taken(self, inputs: list[torch.Tensor], **options: Any) -> None:
        flashtorch.uninstall()
        own = both_passes(attend, inputs, **options)
        wide = dict(options)
        if "attn_mask" in wide and wide["attn_mask"].is_floating_point():
            wide["attn_mask"] = wide["attn_mask"].double()
        exact = both_passes(attend, [tensor.double() for tensor in inputs], **wide)
        flashtorch.install(cuda=CUDA)
        ours = both_passes(attend, inputs, **options)
        self.assertEqual((flashtorch.calls(), flashtorch.passed_on()), (1, {}))
        self.assertEqual(ours[0].is_contiguous(), own[0].is_contiguous())
        for results in zip(ours, own, exact, strict=True):
            self.assertEqual(results[0].dtype, results[1].dtype)
            errors = errors_of(*results)
            self.assertTrue(within_rounding(*errors), errors)

    def test_options(self) -> None:
        for dtype in TYPES:
            cases: list[dict[str, Any]] = [
                {},
                {"is_causal": True, "scale": 0.3},
                {"attn_mask": random(2, 1, 70, 150) > 0},
                {"attn_mask": random(2, 1, 1, 150) > 0},
                {"attn_mask": random(70, 150, dtype=dtype)},
            ]
            for index, options in enumerate(cases):
                with self.subTest(dtype=dtype, case=index):
                    self.assert_taken(qkv(dtype), **options)

    def test_grouped_heads_as_views_of_one_product(self) -> None:
        heads = random(2, 200, 12, 128).transpose(1, 2)
        self.assert_taken(list(heads.split([8, 2, 2], 1)), is_causal=True, enable_gqa=True)

    def test_one_query(self) -> None:
        self.assert_taken([random(2, 4, tokens, 64) for tokens in (1, 900, 900)])

    def test_autocast(self) -> None:
        with torch.autocast(DEVICE, torch.bfloat16):
            self.assert_taken(qkv(torch.float32), is_causal=True)

    def test_dropout_has_one_mask_in_both_passes(self) -> None:
        flashtorch.install(cuda=CUDA)
        q, k, _ = (random(1, 2, 64, 64) for _ in range(3))
        identity = torch.eye(64, device=DEVICE, dtype=q.dtype).repeat(1, 2, 1, 1).requires_grad_()
        weights = attend(q, k, identity, dropout_p=0.25)
        (transposed,) = torch.autograd.grad(weights, identity, identity.detach())
        self.assertAlmostEqual((weights == 0).float().mean().item(), 0.25, delta=0.02)
        self.assertTrue(torch.equal(weights == 0, transposed.mT == 0))
        self.assertEqual(flashtorch.calls(), 1)

    def test_checkpointing_repeats_dropout(self) -> None:
        flashtorch.install(cuda=CUDA)
        torch.use_deterministic_algorithms(True)
        self.addCleanup(torch.use_deterministic_algorithms, False)
        inputs = qkv()
        torch.manual_seed(2)
        plain = both_passes(attend, inputs, dropout_p=0.5)
        torch.manual_seed(2)
        again = both_passes(
            lambda *leaves: checkpoint(attend, *leaves, dropout_p=0.5, use_reentrant=False), inputs
        )
        self.assertTrue(all(itertools.starmap(torch.equal, zip(plain, again, strict=True))))
        self.assertEqual(flashtorch.calls(), 3)

    def test_math_back_end_has_a_second_derivative(self) -> None:
        flashtorch.install(cuda=CUDA)
        q, k, v = (tensor.requires_grad_() for tensor in qkv())
        with sdpa_kernel(SDPBackend.MATH):
            (dq,) = torch.autograd.grad(attend(q, k, v).sum(), q, create_graph=True)
        self.assertTrue(torch.autograd.grad(dq.sum(), k)[0].any())
        self.assertEqual(flashtorch.calls(), 0)

    def test_bad_shapes_get_pytorchs_error(self) -> None:
        flashtorch.install(cuda=CUDA)
        q, k, v = qkv()
        with self.assertRaisesRegex(RuntimeError, "size of tensor a"):
            attend(q, k[:, :2], v[:, :2])

    @unittest.skipUnless(CUDA, "needs CUDA")
    def test_queues_on_the_current_stream(self) -> None:
        flashtorch.install(cuda=True)
        inputs = qkv()
        expected = attend(*inputs)
        q = torch.zeros_like(inputs[0])
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)
            actual = attend(q.copy_(inputs[0]), *inputs[1:])
        torch.cuda.synchronize()
        self.assertTrue(torch.equal(actual, expected))
        self.assertEqual(flashtorch.calls(), 2)

    @unittest.skipUnless(CUDA, "needs CUDA")
    def test_a_graph_captures_it(self) -> None:
        flashtorch.install(cuda=True)
        q, k, v = qkv()
        attend(q, k, v)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            actual = attend(q, k, v)
        q.neg_()
        graph.replay()
        self.assertTrue(torch.equal(actual, attend(q, k, v)))
        self.assertEqual(flashtorch.calls(), 3)

    @unittest.skipUnless(CUDA, "needs CUDA")
    def test_leaves_cuda_alone_unless_asked(self) -> None:
        flashtorch.install()
        self.assertTrue(attend(*qkv()).any())
        self.assertEqual(flashtorch.calls(), 0)


if __name__ == "__main__":
    unittest.main()
