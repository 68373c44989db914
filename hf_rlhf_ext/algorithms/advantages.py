"""Generalised advantage estimation (Schulman et al., 2016)."""

import torch
from torch import Tensor


def generalized_advantages(
    rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float, stops: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Advantages and returns, both 0 past each row's end. All tensors are (batch, tokens), padded on the right.

    `values[:, t]` is the critic's estimate before token t is chosen. No credit flows back from past the end of a
    row, nor from after a token at which `stops` is true.
    """
    rewards, values = rewards.where(mask, 0), values.where(mask, 0)
    discount = torch.full_like(rewards, gamma)
    if stops is not None:
        discount = discount.masked_fill(stops, 0)
    next_values = torch.nn.functional.pad(values[:, 1:], (0, 1))

    advantages = rewards + discount * next_values - values
    for t in reversed(range(rewards.shape[1] - 1)):
        advantages[:, t] += lam * discount[:, t] * advantages[:, t + 1]
    return advantages, advantages + values
