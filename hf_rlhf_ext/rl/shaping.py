"""Optional changes to the scores before credit is assigned, and the steering of the KL coefficient."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..statistics import AllReduce, moments, no_reduce


def center_by_order(scores: Tensor, reward_mask: Tensor, all_reduce: AllReduce = no_reduce) -> Tensor:
    """Subtract from each row's k-th score the mean k-th score of all rows.

    Args:
        scores: (batch, T), of one reward function.
        reward_mask: (batch, T), true on the tokens that were given a score, even a score of 0.
    """
    # order[t] is k on the token that holds the row's k-th score, counting from 0.
    order = (reward_mask.cumsum(1) - 1).clamp(min=0)

    def sum_by_order(values: Tensor) -> Tensor:
        return all_reduce(torch.zeros_like(scores).scatter_add(1, order, values).sum(0))

    sums = sum_by_order(scores.where(reward_mask, 0))
    counts = sum_by_order(reward_mask.to(scores.dtype))
    means = sums / counts.clamp(min=1)
    return (scores - means[order]).where(reward_mask, 0)


@dataclass(frozen=True)
class RunningStd:
    """The standard deviation of all values seen so far, merged batch by batch (Chan et al., 1979)."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0
    """The sum of squared deviations from `mean`."""

    def including(self, values: Tensor, all_reduce: AllReduce = no_reduce) -> "RunningStd":
        added = int(all_reduce(values.new_tensor(len(values))))
        if not added:
            return self
        mean, variance = map(float, moments(values, all_reduce))
        count = self.count + added
        shift = mean - self.mean
        # The squares of both parts, plus a term for the distance between their means.
        squares = self.squares + variance * (added - 1) + shift**2 * self.count * added / count
        return RunningStd(count, self.mean + shift * added / count, squares)

    @property
    def std(self) -> float:
        """1 while all values are equal, so that dividing by it is always safe."""
        std = (self.squares / max(self.count - 1, 1)) ** 0.5
        return std if std > 1e-6 * max(abs(self.mean), 1) else 1.0


def adapted_kl_coef(coef: float, kl: float, target: float, episodes: int, horizon: int) -> float:
    """The KL coefficient after `episodes` whose mean KL was `kl` nats a completion (Ziegler et al., 2019)."""
    # coef ← coef × (1 + clip(kl / target - 1, ±0.2) × episodes / horizon)
    error = min(max(kl / target - 1, -0.2), 0.2)
    return coef * (1 + error * episodes / horizon)
