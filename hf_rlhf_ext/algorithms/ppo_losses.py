"""PPO's two clipped losses (Schulman et al., 2017). Both work token by token; the caller averages."""

import torch
from torch import Tensor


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
