"""The losses that take a number for each preference pair."""

from torch import Tensor
from torch.nn.functional import logsigmoid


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
