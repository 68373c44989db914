"""The policy's clipped loss (Schulman et al., 2017), and the weights of its tokens."""

import torch
from torch import Tensor

from ..rollout import Rollout
from ..statistics import masked_sum


def clipped_loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    """The surrogate for each token, with no gain from a ratio below 1 - `low` or above 1 + `high`."""
    # A ratio of e^20 is far outside any clip range; the bound only keeps it from becoming inf.
    ratio = (logprobs - old_logprobs).clamp(max=20).exp()
    return torch.maximum(-advantages * ratio, -advantages * ratio.clamp(1 - low, 1 + high))


def is_clipped(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    """True for each token whose gradient the clip removes."""
    change = (logprobs - old_logprobs).exp() - 1
    return (advantages > 0) & (change > high) | (advantages < 0) & (change < -low)


def token_weights(loss_type: str, mask: Tensor, tokens: Tensor, rows: int, max_length: int) -> Tensor:
    """The weight (batch, tokens) of each token in `mask`, in a loss that is then divided by the minibatch's `tokens`.

    "dapo" weighs all tokens alike, "grpo" all of the minibatch's `rows` alike, and "dr_grpo" divides by a constant.
    """
    if loss_type == "grpo":
        return mask * (tokens / (rows * mask.sum(1, keepdim=True).clamp(min=1)))
    return mask * (tokens / (rows * max_length) if loss_type == "dr_grpo" else 1.0)


def update_metrics(logprobs: Tensor, losses: Tensor, batch: Rollout, low: float, high: float) -> dict[str, Tensor]:
    """Sums over the trained tokens of `logprobs` and `losses`, both (batch, tokens)."""
    clipped, change = is_clipped(logprobs, batch.logprobs, batch.advantages, low, high), logprobs - batch.logprobs
    by_token = {"policy_loss": losses, "clip_fraction": clipped, "approx_kl": 0.5 * change.square()}
    return {name: masked_sum(values, batch.loss_mask).sum() for name, values in by_token.items()}
