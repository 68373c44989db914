"""From the reward functions' scores to the rewards that the policy learns from."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ..algorithms.shaping import RunningStd, adapted_kl_coef, center_by_order
from ..algorithms.statistics import AllReduce, moments
from ..rewards.scoring import Scores


class ShapedRewards(NamedTuple):
    scores: Tensor
    """(functions, batch, T), like the next two."""
    placed: Tensor
    stops: Tensor
    """True on a token after which that function's return starts again."""
    kl_penalty: Tensor
    """(batch, T), to be subtracted."""
    scored: Tensor
    """(batch)"""


@dataclass
class Shaping:
    """The settings are `PPOConfig`'s. `kl_coef` and `running_std` change as the run goes on."""

    num_rollouts: int
    kl_coef: float
    kl_target: float | None
    kl_horizon: int
    cliprange_reward: float | None
    center_rewards: bool
    scale_rewards: str
    stop_credit_at_spans: bool
    running_std: RunningStd = field(default_factory=RunningStd, init=False)

    def rewards(self, scores: Scores, kl: Tensor, all_reduce: AllReduce, *, training: bool) -> ShapedRewards:
        """Clip, centre and scale the scores, and price the KL. Only `training` rollouts count towards the scale."""
        tokens, limit = scores.tokens, self.cliprange_reward
        if limit is not None:
            tokens = tokens.clamp(-limit, limit)
        is_first = self.running_std.count == 0
        if training and (self.scale_rewards == "running" or self.scale_rewards == "first" and is_first):
            self.running_std = self.running_std.including(tokens.sum((0, 2))[scores.scored], all_reduce)
        if self.center_rewards:
            pairs = zip(tokens, scores.placed, strict=True)
            tokens = torch.stack([center_by_order(*pair, all_reduce) for pair in pairs])
        stops = scores.span_ends & self.stop_credit_at_spans
        return ShapedRewards(tokens / self.running_std.std, scores.placed, stops, self.kl_coef * kl, scores.scored)

    def adapt_kl_coef(self, kl: Tensor, all_reduce: AllReduce) -> None:
        """For the next rollout, from this one's `kl` (batch, T)."""
        if self.kl_target is not None:
            mean = float(moments(kl.sum(1), all_reduce)[0])
            self.kl_coef = adapted_kl_coef(self.kl_coef, mean, self.kl_target, self.num_rollouts, self.kl_horizon)
