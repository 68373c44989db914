"""Centring and scaling the scores that reward functions give."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .statistics import Total, alone, moments


def center_by_order(scores: Tensor, placed: Tensor, total: Total = alone) -> Tensor:
    """Take from each row's k-th score the mean k-th score of all rows. Both tensors are (batch, tokens).

    `placed` is true on the tokens that were given a score, be it 0.
    """
    order = (placed.cumsum(1) - 1).clamp(min=0)
    sums, counts = (
        total(torch.zeros_like(scores).scatter_add(1, order, part).sum(0))
        for part in (scores.where(placed, 0), placed.to(scores.dtype))
    )
    return (scores - (sums / counts.clamp(min=1))[order]).where(placed, 0)


@dataclass(frozen=True)
class RunningSpread:
    """The standard deviation of all the values seen so far, merged batch by batch (Chan et al., 1979)."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0

    def including(self, values: Tensor, total: Total = alone) -> "RunningSpread":
        added = int(total(values.new_tensor(len(values))))
        mean, variance = (float(moment) for moment in moments(values, total))
        count, shift = self.count + added, mean - self.mean
        squares = self.squares + variance * (added - 1) + shift**2 * self.count * added / count
        return RunningSpread(count, self.mean + shift * added / count, squares)

    @property
    def std(self) -> float:
        """1 while the values have no spread, so that dividing by it is always safe."""
        std = (self.squares / max(self.count - 1, 1)) ** 0.5
        return std if std > 1e-6 * max(abs(self.mean), 1) else 1.0
