"""The policy's loss for each token, and the weights of its tokens."""

import torch
from torch import Tensor

from ..rollout import Rollout
from ..statistics import masked_sum


def ratio_of(logprobs: Tensor, batch: Rollout, level: str = "token") -> Tensor:
    """Of each token's probability to that at sampling. At the level "sequence", its row's geometric mean (GSPO)."""
    log_ratio, mask = logprobs - batch.logprobs, batch.loss_mask
    if level == "sequence":
        log_ratio = (masked_sum(log_ratio, mask) / mask.sum(1).clamp(min=1))[:, None].expand_as(mask)
    return log_ratio.clamp(max=20).exp()  # far outside any clip range: the bound only keeps it from becoming inf


def clipped_loss(ratio: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    """PPO's surrogate (Schulman et al., 2017), with no gain from a ratio below 1 - `low` or above 1 + `high`."""
    return torch.maximum(-advantages * ratio, -advantages * ratio.clamp(1 - low, 1 + high))


def is_clipped(ratio: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """The tokens on which the lower clip acts, and those on which the upper one does."""
    return (advantages < 0) & (ratio < 1 - low), (advantages > 0) & (ratio > 1 + high)


def cispo_loss(logprobs: Tensor, ratio: Tensor, advantages: Tensor, most: float) -> Tensor:
    """CISPO bounds the ratio as a weight, so every token keeps a gradient."""
    return -ratio.clamp(max=most).detach() * advantages * logprobs


def kl_estimate(log_ratio: Tensor) -> Tensor:
    """From the policy's log-prob less the reference's: unbiased, and never negative (Schulman, 2020)."""
    return (-log_ratio).exp() + log_ratio - 1


def token_weights(loss_type: str, mask: Tensor, tokens: Tensor, rows: int, max_length: int) -> Tensor:
    """The weight (batch, tokens) of each token in `mask`, in a loss that is then divided by the minibatch's `tokens`.

    "grpo" weighs all of the minibatch's `rows` alike, "dr_grpo" divides by a constant, and the rest weigh all alike.
    """
    if loss_type == "grpo":
        return mask * (tokens / (rows * mask.sum(1, keepdim=True).clamp(min=1)))
    return mask * (tokens / (rows * max_length) if loss_type == "dr_grpo" else 1.0)
