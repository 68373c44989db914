"""What estimates each token's return for GAE: nothing, a head on the policy, or a model of its own."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from ..algorithms.statistics import AllReduce, moments
from ..episodes import Episodes, Rollout
from .policy import Policy
from .value_head import ValueHead


class Critic(Protocol):
    """Each method's default does nothing. All processes call `calibrate` and `update` together."""

    def fill(self, episodes: Episodes) -> Episodes:
        """`episodes` with their values, unless the policy's own pass gave them."""
        return episodes

    def calibrate(self, episodes: Episodes, all_reduce: AllReduce) -> None:
        """See the episodes of a rollout before its updates. No value changes."""
        return

    def update(self, batches: Sequence[Rollout], tokens: Tensor, rate: float, all_reduce: AllReduce) -> Tensor | None:
        """Learn from a minibatch, unless the policy's update does that, and give the value loss summed over tokens.

        `tokens` counts those of all processes, and `rate` is the share of the full learning rate to use.
        """
        return None

    def save(self, folder: Path, *, is_checkpoint: bool) -> None:
        return

    def load(self, folder: Path) -> None:
        """From a checkpoint."""
        return


class NoCritic(Critic):
    """Under GRPO and RLOO, a group's other completions take its place."""


class HeadCritic(Critic):
    """A value head on the policy. The policy's forward pass gives the values, and its optimiser trains the head."""

    def __init__(self, policy: Policy, head: ValueHead) -> None:
        self.policy, self.head = policy, head

    def calibrate(self, episodes: Episodes, all_reduce: AllReduce) -> None:
        if not self.head.is_calibrated:
            hidden = [self.policy.forward_on_rollout(part).hidden for part in episodes.batches(self.policy.batch_size)]
            self.head.calibrate(*moments(torch.cat(hidden).float(), all_reduce))

    def save(self, folder: Path, *, is_checkpoint: bool) -> None:
        self.head.save(folder)

    def load(self, folder: Path) -> None:
        self.head.load(folder)
