"""Centring and scaling the scores that reward functions give, and steering the KL penalty."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .statistics import AllReduce, moments, no_reduce


def center_by_order(scores: Tensor, placed: Tensor, all_reduce: AllReduce = no_reduce) -> Tensor:
    """Take from each row's k-th score the mean k-th score of all rows. Both tensors are (batch, tokens).

    `placed` is true on the tokens that were given a score, be it 0.
    """
    order = (placed.cumsum(1) - 1).clamp(min=0)
    sums, counts = (
        all_reduce(torch.zeros_like(scores).scatter_add(1, order, part).sum(0))
        for part in (scores.where(placed, 0), placed.to(scores.dtype))
    )
    return (scores - (sums / counts.clamp(min=1))[order]).where(placed, 0)


@dataclass(frozen=True)
class RunningStd:
    """The standard deviation of all the values seen so far, merged batch by batch (Chan et al., 1979)."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0

    def including(self, values: Tensor, all_reduce: AllReduce = no_reduce) -> "RunningStd":
        if not (added := int(all_reduce(values.new_tensor(len(values))))):
            return self
        mean, variance = (float(moment) for moment in moments(values, all_reduce))
        count, shift = self.count + added, mean - self.mean
        squares = self.squares + variance * (added - 1) + shift**2 * self.count * added / count
        return RunningStd(count, self.mean + shift * added / count, squares)

    @property
    def std(self) -> float:
        """1 while the values are all equal, so that dividing by it is always safe."""
        std = (self.squares / max(self.count - 1, 1)) ** 0.5
        return std if std > 1e-6 * max(abs(self.mean), 1) else 1.0


def adapted_kl_coef(coef: float, kl: float, target: float, episodes: int, horizon: int) -> float:
    """The coefficient after `episodes` whose mean KL was `kl` nats a completion (Ziegler et al., 2019)."""
    error = min(max(kl / target - 1, -0.2), 0.2)
    return coef * (1 + error * episodes / horizon)
