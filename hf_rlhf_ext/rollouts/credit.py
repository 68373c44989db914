"""From scores to the advantages and returns that an update aims at."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..algorithms.advantages import generalized_advantages
from ..algorithms.kl import adapted_kl_coef
from ..algorithms.shaping import RunningSpread, center_by_order
from ..algorithms.statistics import Total, moments, whiten
from .collecting import Experience
from .records import Rollout


@dataclass
class Credit:
    """The settings are `PPOConfig`'s. `kl_coef` and `spread` change as the run goes on."""

    num_rollouts: int
    kl_coef: float
    kl_target: float | None
    kl_horizon: int
    cliprange_reward: float | None
    center_rewards: bool
    scale_rewards: str
    stop_credit_at_spans: bool
    gamma: float
    lam: float
    whiten_advantages: bool
    spread: RunningSpread = field(default_factory=RunningSpread)

    def assign(self, experience: Experience, total: Total) -> Rollout:
        completions, device = experience.completions, experience.kl.device
        scores = self._clipped(experience)
        if self.center_rewards:
            placed = experience.scores.placed.to(device)
            scores = torch.stack([center_by_order(*pair, total) for pair in zip(scores, placed, strict=True)])
        stops = experience.scores.span_ends.to(device) if self.stop_credit_at_spans else None

        rewards = scores.sum(0) / self.spread.std - self.kl_coef * experience.kl
        advantages, returns = generalized_advantages(
            rewards, completions.values, completions.mask, self.gamma, self.lam, stops
        )
        if self.whiten_advantages:
            advantages = whiten(advantages, completions.mask, total)
        return Rollout(**completions.tensors(), advantages=advantages, returns=returns)

    def assign_and_adapt(self, experience: Experience, total: Total) -> Rollout:
        """For training rollouts: these set the rewards' scale, and the KL coefficient of the next one."""
        if self.scale_rewards == "running" or self.scale_rewards == "first" and self.spread.count == 0:
            self.spread = self.spread.including(self._clipped(experience).sum((0, 2)), total)
        rollout = self.assign(experience, total)
        if self.kl_target is not None:
            kl = float(moments(experience.kl.sum(1), total)[0])
            self.kl_coef = adapted_kl_coef(self.kl_coef, kl, self.kl_target, self.num_rollouts, self.kl_horizon)
        return rollout

    def _clipped(self, experience: Experience) -> Tensor:
        scores, limit = experience.scores.tokens.to(experience.kl.device), self.cliprange_reward
        return scores if limit is None else scores.clamp(-limit, limit)
