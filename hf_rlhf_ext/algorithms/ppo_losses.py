"""PPO's two clipped losses (Schulman et al., 2017). Both work token by token; the caller averages."""

import torch
from torch import Tensor


def policy_loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, cliprange: float) -> Tensor:
    """The clipped surrogate for each token. All tensors have one shape."""
    # A ratio of e^20 is far outside any clip range; the bound only keeps it from becoming inf.
    ratio = (logprobs - old_logprobs).clamp(max=20).exp()
    return torch.maximum(-advantages * ratio, -advantages * ratio.clamp(1 - cliprange, 1 + cliprange))


def is_clipped(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, cliprange: float) -> Tensor:
    """True for each token whose gradient the clip removes."""
    return ((logprobs - old_logprobs).exp() - 1) * advantages.sign() > cliprange


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, cliprange: float) -> Tensor:
    """Half the squared error for each token, with no gain from moving over `cliprange` from `old_values`."""
    clipped = values.clamp(old_values - cliprange, old_values + cliprange)
    return 0.5 * torch.maximum((values - returns).square(), (clipped - returns).square())
