"""PPO's clipped losses (Schulman et al., 2017), the weights of their tokens, and DPO's (Rafailov et al., 2023)."""

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid


def policy_loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    """The surrogate for each token, with no gain from a ratio below 1 - `low` or above 1 + `high`."""
    # A ratio of e^20 is far outside any clip range; the bound only keeps it from becoming inf.
    ratio = (logprobs - old_logprobs).clamp(max=20).exp()
    return torch.maximum(-advantages * ratio, -advantages * ratio.clamp(1 - low, 1 + high))


def is_clipped(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    """True for each token whose gradient the clip removes."""
    change = (logprobs - old_logprobs).exp() - 1
    return (advantages > 0) & (change > high) | (advantages < 0) & (change < -low)


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, cliprange: float) -> Tensor:
    """Half the squared error for each token, with no gain from moving over `cliprange` from `old_values`."""
    clipped = values.clamp(old_values - cliprange, old_values + cliprange)
    return 0.5 * torch.maximum((values - returns).square(), (clipped - returns).square())


def token_weights(loss_type: str, mask: Tensor, tokens: Tensor, rows: int, max_length: int) -> Tensor:
    """The weight (batch, tokens) of each token in `mask`, in a loss that is then divided by the minibatch's `tokens`.

    "dapo" weighs all tokens alike, "grpo" all of the minibatch's `rows` alike, and "dr_grpo" divides by a constant.
    """
    if loss_type == "grpo":
        return mask * (tokens / (rows * mask.sum(1, keepdim=True).clamp(min=1)))
    return mask * (tokens / (rows * max_length) if loss_type == "dr_grpo" else 1.0)


def importance_weights(log_ratio: Tensor, mask: Tensor, mode: str, low: float | None, high: float | None) -> Tensor:
    """(batch, tokens) from the policy's log-probs less the sampler's. `mode` is one of TRL's, such as `token_mask`.

    A `sequence` has one ratio for all its tokens. A ratio outside `low` to `high` is cut to that by `truncate`, and
    made 0 by `mask`.
    """
    log_ratio = log_ratio.where(mask, 0)
    ratio = (log_ratio.sum(1, keepdim=True).expand_as(mask) if mode.startswith("sequence") else log_ratio).exp()
    within = ratio.clamp(low or 0, math.inf if high is None else high)
    return within if mode.endswith("truncate") else ratio.where(ratio == within, 0)


def dpo_loss(
    chosen: Tensor,
    rejected: Tensor,
    ref_chosen: Tensor,
    ref_rejected: Tensor,
    beta: float,
    weight: Tensor | float = 1.0,
    margin: Tensor | float = 0.0,
) -> Tensor:
    """Mean over pairs of `weight * -log sigmoid(beta * delta - margin)`.

    The first four are log-probabilities of whole answers. Every tensor is (pairs).
    """
    delta = (chosen - ref_chosen) - (rejected - ref_rejected)
    return (weight * -logsigmoid(beta * delta - margin)).mean()


def sft_loss(token_logps: Tensor, mask: Tensor, weight: Tensor) -> Tensor:
    """Mean negative log-probability of the tokens in `mask` (pairs, tokens), each scaled by its pair's `weight`."""
    # Divided by the count of tokens and not by their weights, or a weight would mean nothing in a batch of one.
    return -(weight * token_logps.where(mask, 0).sum(1)).sum() / mask.sum().clamp(min=1)
