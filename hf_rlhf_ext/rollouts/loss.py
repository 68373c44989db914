"""PPO's loss on some rows of a rollout."""

from typing import Any

import torch
from torch import Tensor

from ..algorithms.ppo_losses import is_clipped, policy_loss, value_loss
from ..models.policy import Policy
from .records import Rollout
from .replaying import replay

FIGURES = ("policy_loss", "value_loss", "clip_fraction", "approx_kl")


def summed_ppo_loss(
    policy: Policy, batch: Rollout, cliprange: float, cliprange_value: float, vf_coef: float, engine: Any = None
) -> tuple[Tensor, Tensor]:
    """The loss and the `FIGURES`, each added up over the tokens, so that the caller can divide by any count."""
    prediction, mask = replay(policy, batch, engine), batch.mask
    old, advantages = batch.logprobs[mask], batch.advantages[mask]

    surrogate, logprobs = policy.summed_loss(
        prediction, batch.targets, lambda new, rows: policy_loss(new, old[rows], advantages[rows], cliprange)
    )
    critic = value_loss(prediction.values, batch.values[mask], batch.returns[mask], cliprange_value).sum()

    clipped, moved = is_clipped(logprobs, old, advantages, cliprange).sum(), 0.5 * (logprobs - old).square().sum()
    return surrogate + vf_coef * critic, torch.stack([surrogate, critic, clipped, moved]).detach()
