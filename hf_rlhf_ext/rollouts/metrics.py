"""What is measured of a rollout and its updates, and the means between one log and the next."""

import time
from collections import defaultdict
from statistics import fmean

import torch
from torch import Tensor

from ..algorithms.statistics import group_std, masked_sum, moments, no_reduce
from ..runtime.processes import all_reduce_sum, means
from .collecting import Experience

NAMES = (
    *("reward", "reward_std", "frac_reward_zero_std", "kl", "kl_coef", "entropy", "explained_variance"),
    *("completions/mean_length", "completions/clipped_ratio", "completions/unscored_ratio"),
    *("tools/call_frequency", "tools/failure_frequency"),
    *("sampling/sampling_logp_difference/mean", "sampling/importance_sampling_ratio/mean"),
    *("policy_loss", "value_loss", "clip_fraction", "approx_kl", "episodes", "episodes_per_second"),
    *("loss", "grad_norm", "learning_rate", "epoch", "step"),
)
"""All that the trainer logs of its own."""


def rollout_metrics(experience: Experience, *, grouped: bool, shared: bool = True) -> dict[str, float]:
    """Over all processes if the episodes are `shared` out among them. `grouped`: a prompt has several completions."""
    _, episodes, scores, kl = experience
    totals, mask, all_reduce = scores.tokens.sum((0, 2)), episodes.loss_mask, all_reduce_sum if shared else no_reduce
    std = moments(totals[scores.scored], all_reduce)[1].sqrt()
    per_row = {
        "reward": totals[scores.scored],
        "reward_std": std.expand_as(totals)[scores.scored],
        "kl": kl.sum(1),
        "entropy": masked_sum(episodes.entropy, mask) / mask.sum(1),
        "completions/mean_length": mask.sum(1),
        "completions/clipped_ratio": ~episodes.finished,
        "completions/unscored_ratio": ~scores.scored,
    }
    if grouped:
        per_row["frac_reward_zero_std"] = group_std(totals, episodes.group, scores.scored, all_reduce) < 1e-8
    return means(
        {name: values.tolist() for name, values in per_row.items()} | scores.logged | episodes.metrics, gather=shared
    )


class Logs:
    def __init__(self) -> None:
        self.latest: dict[str, float] = {}
        self._rollouts: list[dict[str, float]] = []
        self._sums: dict[str, list[Tensor]] = defaultdict(list)
        self._since: float | None = None
        self._episodes = 0.0

    def start_step(self, started: float, episodes: float) -> None:
        self._since = self._since or started
        self._episodes += episodes

    def add_rollout(self, metrics: dict[str, float]) -> None:
        self.latest = metrics
        self._rollouts.append(metrics)

    def add_sums(self, **sums: Tensor) -> None:
        """Sums over this process's tokens, and `tokens`, their number. They stay on the device until logged."""
        for name, value in sums.items():
            self._sums[name].append(value.float())

    def flush(self) -> dict[str, float]:
        """Means since the last call; the last rollout's metrics stand until there is a new one."""
        rollouts = self._rollouts or [self.latest]
        keys = dict.fromkeys(key for metrics in rollouts for key in metrics)
        logs = {key: fmean(metrics[key] for metrics in rollouts if key in metrics) for key in keys}
        if self._sums and self._since is not None:
            added = all_reduce_sum(torch.stack([torch.stack(parts).sum() for parts in self._sums.values()]))
            sums = dict(zip(self._sums, added.tolist(), strict=True))
            tokens = max(sums.pop("tokens"), 1)
            logs |= {name: value / tokens for name, value in sums.items()}
            logs["episodes_per_second"] = self._episodes / (time.perf_counter() - self._since)
        self._rollouts, self._sums, self._since, self._episodes = [], defaultdict(list), None, 0.0
        return logs
