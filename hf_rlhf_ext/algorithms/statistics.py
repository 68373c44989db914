"""Means and variances over the real tokens of a padded batch, on one process or across all."""

from collections.abc import Callable

import torch
from torch import Tensor

Total = Callable[[Tensor], Tensor]
"""Adds a tensor up over all processes."""


def alone(tensor: Tensor) -> Tensor:
    """The `Total` of a single process."""
    return tensor


def masked_sum(values: Tensor, mask: Tensor) -> Tensor:
    """Sum of each row of `values` (..., tokens) over the positions where `mask` is true."""
    # `where`, not a product: padding may hold inf, and inf * 0 is NaN.
    return values.where(mask, 0).sum(-1)


def moments(values: Tensor, total: Total = alone) -> tuple[Tensor, Tensor]:
    """Mean and unbiased variance of `values` (count, ...) along the first axis. One value has variance 0."""
    count = total(values.new_tensor(len(values)))
    mean = total(values.sum(0)) / count.clamp(min=1)
    return mean, total((values - mean).square().sum(0)) / (count - 1).clamp(min=1)


def whiten(values: Tensor, mask: Tensor, total: Total = alone) -> Tensor:
    """`values` (batch, tokens) with mean 0 and variance 1 where `mask` is true, and 0 elsewhere."""
    mean, variance = moments(values[mask], total)
    return ((values - mean) * torch.rsqrt(variance + 1e-8)).where(mask, 0)


def explained_variance(predictions: Tensor, targets: Tensor, total: Total = alone) -> float:
    """1 where `predictions` (count) follow `targets` exactly, 0 where they do no better than a constant."""
    spread, left = moments(torch.stack([targets, targets - predictions], 1), total)[1].tolist()
    return 1 - left / spread if spread > 0 else 0.0
