"""From rewards to the advantages and returns that an update aims at."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from ..algorithms.advantages import generalized_advantages, group_advantages, group_scale, rewards_to_go
from ..algorithms.losses import importance_weights
from ..algorithms.statistics import AllReduce, moments, whiten
from ..episodes import Episodes, Rollout
from ..sampling.vllm_server import ServerError
from .shaping import ShapedRewards

_LARGEST_GAP = 0.5


class AdvantageEstimator(Protocol):
    def advantages(self, episodes: Episodes, rewards: ShapedRewards, all_reduce: AllReduce) -> Rollout:
        """All processes call it together."""


@dataclass
class _Estimator:
    """The settings are `PPOConfig`'s."""

    gamma: float
    scale_rewards: str
    whiten_advantages: bool
    mask_truncated_completions: bool

    def _scale(
        self, advantages: Tensor, episodes: Episodes, rewards: ShapedRewards, all_reduce: AllReduce
    ) -> Tensor | float:
        if self.scale_rewards not in ("group", "batch"):
            return 1.0
        group = episodes.group if self.scale_rewards == "group" else torch.zeros_like(episodes.group)
        return group_scale(rewards.scores.sum((0, 2)), advantages, _scored(episodes, rewards), group, all_reduce)

    def _rollout(
        self, advantages: Tensor, returns: Tensor, episodes: Episodes, rewards: ShapedRewards, all_reduce: AllReduce
    ) -> Rollout:
        mask = _scored(episodes, rewards)
        if self.mask_truncated_completions:  # only now: as under TRL, they have counted in their group's baseline
            mask = mask & episodes.finished[:, None]
        advantages = whiten(advantages, mask, all_reduce) if self.whiten_advantages else advantages.where(mask, 0)
        tensors: dict[str, Any] = episodes.tensors() | {"loss_mask": mask}
        return Rollout(**tensors, advantages=advantages, returns=returns)


@dataclass
class GAE(_Estimator):
    """Compares each token's return with the critic's value."""

    lam: float

    def advantages(self, episodes: Episodes, rewards: ShapedRewards, all_reduce: AllReduce) -> Rollout:
        per_token = rewards.scores.sum(0) - rewards.kl_penalty
        advantages, returns = generalized_advantages(
            per_token, episodes.values, episodes.loss_mask, self.gamma, self.lam, rewards.stops.any(0)
        )
        scale = self._scale(advantages, episodes, rewards, all_reduce)
        return self._rollout(advantages / scale, returns, episodes, rewards, all_reduce)


@dataclass
class GroupBaseline(_Estimator):
    """GRPO and RLOO: compares each token's return with what its prompt's completions earned, function by function."""

    leave_one_out: bool

    def advantages(self, episodes: Episodes, rewards: ShapedRewards, all_reduce: AllReduce) -> Rollout:
        mask = _scored(episodes, rewards)

        def compared(scores: Tensor, placed: Tensor, stops: Tensor) -> Tensor:
            returns = rewards_to_go(scores, mask, self.gamma, stops)
            return torch.stack([*group_advantages(returns, placed, mask, episodes.group, all_reduce), returns])

        grpo, rloo, returns = torch.stack(list(map(compared, rewards.scores, rewards.placed, rewards.stops))).sum(0)
        # The KL penalty is a score on every token. It is not scaled: a group of equal rewards has a scale near 0.
        kl_grpo, kl_rloo, kl_returns = compared(-rewards.kl_penalty, mask, rewards.stops.any(0))
        scale = self._scale(grpo, episodes, rewards, all_reduce)
        advantages = rloo / scale + kl_rloo if self.leave_one_out else grpo / scale + kl_grpo
        return self._rollout(advantages, returns + kl_returns, episodes, rewards, all_reduce)


def _scored(episodes: Episodes, rewards: ShapedRewards) -> Tensor:
    return episodes.loss_mask & rewards.scored[:, None]


@dataclass
class ImportanceSampling:
    """Weights each token's loss, through its advantage, where the sampler was not quite the policy."""

    estimator: AdvantageEstimator
    top_k: int
    top_p: float
    vllm_importance_sampling_correction: bool
    vllm_importance_sampling_mode: str
    vllm_importance_sampling_clip_min: float | None
    vllm_importance_sampling_clip_max: float | None

    def __post_init__(self) -> None:
        by_sequence = self.vllm_importance_sampling_correction and "sequence" in self.vllm_importance_sampling_mode
        if by_sequence and (self.top_k or self.top_p < 1):
            raise ValueError(
                "With top_k or top_p, vLLM's probabilities are above the policy's at every token, so a long "
                "completion's importance weight would be near 0. Set vllm_importance_sampling_mode='token_truncate'."
            )

    def advantages(self, episodes: Episodes, rewards: ShapedRewards, all_reduce: AllReduce) -> Rollout:
        rollout, mask = self.estimator.advantages(episodes, rewards, all_reduce), episodes.loss_mask
        assert episodes.sampler_logprobs is not None
        log_ratio, rollout.sampler_logprobs = episodes.logprobs - episodes.sampler_logprobs, None
        episodes.metrics["sampling/sampling_logp_difference/mean"] = log_ratio[mask].abs().tolist()
        gap = float(moments(log_ratio[mask].abs(), all_reduce)[0])
        if gap > _LARGEST_GAP and not self.top_k and self.top_p == 1:  # cutting the distribution makes a gap too
            raise ServerError(
                f"vLLM's log-probs are {gap:.1f} a token from the policy's, so it holds another model or another "
                "run's weights, or lacks --logprobs-mode processed_logprobs. Start it again."
            )
        if self.vllm_importance_sampling_correction:
            limits = self.vllm_importance_sampling_clip_min, self.vllm_importance_sampling_clip_max
            weights = importance_weights(log_ratio, mask, self.vllm_importance_sampling_mode, *limits)
            episodes.metrics["sampling/importance_sampling_ratio/mean"] = weights[mask].tolist()
            rollout.advantages = rollout.advantages * weights
        return rollout
