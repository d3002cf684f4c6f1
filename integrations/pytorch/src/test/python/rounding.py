"""Judges a result by how far PyTorch's own, in the same type, lies from one in fp64."""

import torch


def errors_of(ours: torch.Tensor, own: torch.Tensor, exact: torch.Tensor) -> tuple[float, float]:
    """flashattn's and PyTorch's, as the norm of the difference over that of the exact result."""
    ours_error, own_error = (((it.double() - exact).norm() / exact.norm()) for it in (ours, own))
    return ours_error.item(), own_error.item()


def within_rounding(ours_error: float, own_error: float) -> bool:
    return ours_error <= 3 * own_error
