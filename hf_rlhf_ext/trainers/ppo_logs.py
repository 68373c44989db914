"""PPO's figures between one log and the next."""

import time
from collections.abc import Sequence
from statistics import fmean

import torch
from torch import Tensor

from .processes import total


class Logs:
    def __init__(self) -> None:
        self.latest: dict[str, float] = {}
        self._rollouts: list[dict[str, float]] = []
        self._updates: list[Tensor] = []
        self._since: float | None = None
        self._episodes = 0.0

    def start_step(self, started: float, episodes: float) -> None:
        self._since = self._since or started
        self._episodes += episodes

    def add_rollout(self, figures: dict[str, float]) -> None:
        self.latest = figures
        self._rollouts.append(figures)

    def add_update(self, sums: Tensor, tokens: Tensor) -> None:
        """They stay on the device until they are logged."""
        self._updates.append(torch.cat([sums, tokens[None]]))

    def flush(self, names: Sequence[str]) -> dict[str, float]:
        """Means since the last call; the last rollout's figures stand until there is a new one."""
        rollouts = self._rollouts or [self.latest]
        keys = dict.fromkeys(key for figures in rollouts for key in figures)
        logs = {key: fmean(figures[key] for figures in rollouts if key in figures) for key in keys}
        if self._updates and self._since is not None:
            *sums, tokens = total(torch.stack(self._updates).sum(0)).tolist()
            logs |= {name: value / tokens for name, value in zip(names, sums, strict=True)}
            logs["episodes_per_second"] = self._episodes / (time.perf_counter() - self._since)
        self._rollouts, self._updates, self._since, self._episodes = [], [], None, 0.0
        return logs
