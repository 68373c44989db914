"""What an update does with the policy's entropy: a bonus for it, and training only the tokens where it is high."""

import math
from dataclasses import dataclass

import torch
from accelerate.utils import gather_object
from torch import Tensor

from ..runtime.processes import all_reduce_sum
from .config import PPOConfig


@dataclass(frozen=True)
class EntropyState:
    """What an adaptive bonus carries from one step to the next."""

    coef: float
    entropy: float | None = None
    """The last step's mean entropy. None before the first step."""


class EntropyBonus:
    """The bonus is coef × a token's mean entropy.

    With `use_adaptive_entropy`, it follows Skywork-OR1 (He et al., 2025). After a step whose entropy was at or below
    `entropy_target`, the coefficient rises and the bonus applies. After any other step it falls, and there is no bonus.
    """

    def __init__(self, args: PPOConfig) -> None:
        self.args = args
        self.state = EntropyState(args.entropy_coef)
        self._sums: list[Tensor] = []
        """For each of this step's micro-batches so far: its summed entropy, and its number of tokens."""

    @property
    def coef(self) -> float:
        return self.state.coef if self.args.use_adaptive_entropy else self.args.entropy_coef

    @property
    def applied_coef(self) -> float:
        """The coefficient in this step's loss."""
        return self.coef if not self.args.use_adaptive_entropy or self._is_low(self.state.entropy) else 0.0

    def begin_step(self) -> None:
        self._sums = []

    def observe(self, entropy: Tensor, mask: Tensor) -> None:
        """Count the tokens in `mask` towards this step's mean entropy."""
        self._sums.append(torch.stack([entropy.where(mask, 0).sum(), mask.sum()]))

    def end_step(self) -> None:
        """Adapt the coefficient. All processes call this together."""
        args = self.args
        if not args.use_adaptive_entropy:
            return
        total, tokens = all_reduce_sum(torch.stack(self._sums).sum(0)).tolist()
        entropy = total / max(tokens, 1)
        if self._is_low(entropy):
            coef = min(self.coef + args.entropy_coef_delta, args.entropy_coef_max)
        else:
            coef = max(self.coef - args.entropy_coef_delta, args.entropy_coef_min)
        self.state = EntropyState(coef, entropy)

    def _is_low(self, entropy: float | None) -> bool:
        return entropy is not None and entropy <= self.args.entropy_target


def highest_entropy(entropy: Tensor, mask: Tensor, fraction: float) -> Tensor:
    """That `fraction` of the tokens in `mask` with the highest entropy (Wang et al., 2025).

    The threshold is a quantile over the micro-batches of all processes, which call this together.
    """
    if fraction == 1:
        return mask
    everywhere = torch.tensor(gather_object(entropy[mask].tolist()))
    threshold = float(everywhere.quantile(1 - fraction)) if len(everywhere) else math.inf
    # A group's first tokens have the same entropy. The margin keeps them all, however each one was rounded.
    return mask & (entropy >= threshold - 1e-5)
