"""The RL loop's first half: from prompts to a rollout. `loss.py` is the second."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..algorithms.statistics import AllReduce
from ..episodes import Episodes, Prompts, Rollout
from ..models.critic import Critic
from ..models.policy import Policy
from ..models.reference import Reference
from ..rewards.scoring import Scores
from ..runtime.processes import failing_together
from ..sampling.protocol import Sampler
from .estimators import AdvantageEstimator
from .rewarding import Rewards
from .shaping import Shaping


class Experience(NamedTuple):
    """A rollout, and what it was made from."""

    rollout: Rollout
    episodes: Episodes
    scores: Scores
    kl: Tensor


@dataclass
class Collector:
    sampler: Sampler
    policy: Policy
    critic: Critic
    reference: Reference
    rewards: Rewards
    shaping: Shaping
    estimator: AdvantageEstimator

    def collect(self, prompts: Prompts, all_reduce: AllReduce, *, training: bool, with_kl: bool = True) -> Experience:
        self.sampler.sync_weights()
        with failing_together():  # in here, each process works alone
            episodes = self.sampler.sample(prompts)
            episodes = self.policy.fill(episodes)
            episodes = self.critic.fill(episodes)
            scores = self.rewards.score(prompts, episodes)
            kl = self.reference.kl(episodes) if with_kl else torch.zeros_like(episodes.logprobs)
        rewards = self.shaping.rewards(scores, kl, all_reduce, training=training)
        rollout = self.estimator.advantages(episodes, rewards, all_reduce)
        return Experience(rollout, episodes, scores, kl)
