"""Measuring rollouts and updates, and averaging the measurements between two logs."""

import time
from collections import defaultdict
from collections.abc import Callable
from statistics import fmean, stdev
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor
from transformers import TrainerState

from ..rollout import Rollout
from ..runtime.processes import all_reduce_sum, means
from ..statistics import group_std, masked_sum, moments, no_reduce
from .config import PPOConfig
from .losses import LOSS_TYPES, is_clipped, kl_estimate, kl_losses, probability_ratio, ratio_level, vespo_weights
from .schedule import Schedule

PolicyLoss = Callable[[Tensor, Rollout], Tensor]


class Metrics:
    """The metrics of `PPOTrainer`. All processes call each method but `for_update` together."""

    def __init__(self, args: PPOConfig) -> None:
        self.args = args

    def for_rollout(self, rollout: Rollout, state: TrainerState) -> dict[str, float]:
        """Of a rollout that is sampled for training."""
        return self._for_episodes(rollout, has_groups=self.args.num_generations > 1, is_split=True)

    def for_evaluation(
        self, rollout: Rollout, state: TrainerState, policy_loss: PolicyLoss, *, has_groups: bool, is_split: bool
    ) -> dict[str, float]:
        """`is_split` says that each process has other episodes. If not, each has them all."""
        return self._for_episodes(rollout, has_groups=has_groups, is_split=is_split)

    def for_update(self, logprobs: Tensor, losses: Tensor, batch: Rollout) -> dict[str, Tensor]:
        """Sums over a micro-batch's trained tokens. `Logs` divides them by the number of tokens."""
        below, above = self._clipped_tokens(logprobs, batch)
        by_token = {
            "policy_loss": losses,
            "clip_fraction": below | above,
            "approx_kl": 0.5 * (logprobs - batch.logprobs).square(),
        }
        return {name: masked_sum(values, batch.loss_mask).sum() for name, values in by_token.items()}

    def for_log(self, averages: dict[str, float], state: TrainerState) -> dict[str, float]:
        """What is logged, given the `averages` since the last log."""
        return averages

    def _for_episodes(self, rollout: Rollout, *, has_groups: bool, is_split: bool) -> dict[str, float]:
        episodes = rollout.source.episodes
        rewards = rollout.source.rewards
        all_reduce = all_reduce_sum if is_split else no_reduce
        lengths = episodes.loss_mask.sum(1)
        totals = rewards.totals[rewards.scored]
        by_row = {
            "reward": totals,
            "reward_std": moments(totals, all_reduce)[1].sqrt().expand_as(totals),
            "kl": rollout.source.kl.sum(1),
            "entropy": masked_sum(episodes.entropy, episodes.loss_mask) / lengths,
            "completions/mean_length": lengths,
            "completions/clipped_ratio": ~episodes.finished,
            "completions/unscored_ratio": ~rewards.scored,
        }
        if has_groups:
            spread = group_std(rewards.totals, episodes.group, rewards.scored, all_reduce)
            by_row["frac_reward_zero_std"] = spread < 1e-8
        lists = {name: values.tolist() for name, values in by_row.items()}
        return means(lists | rewards.logged | episodes.metrics, gather=is_split)

    def _clipped_tokens(self, logprobs: Tensor, batch: Rollout) -> tuple[Tensor, Tensor]:
        clip_range = LOSS_TYPES[self.args.loss_type].clip_range
        if clip_range is None:
            return torch.zeros_like(batch.loss_mask), torch.zeros_like(batch.loss_mask)
        ratio = probability_ratio(logprobs, batch, ratio_level(self.args))
        return is_clipped(ratio, batch.advantages, *clip_range(self.args))


class TRLMetrics(Metrics):
    """Adds the metrics that TRL logs, under its names. As in TRL, `kl` and `entropy` are means over tokens."""

    def for_rollout(self, rollout: Rollout, state: TrainerState) -> dict[str, float]:
        metrics = super().for_rollout(rollout, state)
        table = self._table(rollout, {}, is_split=True)
        state.num_input_tokens_seen += sum(table["prompt_length"]) + sum(table["length"])
        return self._with_trl_names(metrics, table)

    def for_evaluation(
        self, rollout: Rollout, state: TrainerState, policy_loss: PolicyLoss, *, has_groups: bool, is_split: bool
    ) -> dict[str, float]:
        metrics = super().for_evaluation(rollout, state, policy_loss, has_groups=has_groups, is_split=is_split)
        losses = policy_loss(rollout.logprobs, rollout).where(rollout.loss_mask, 0)
        table = self._table(rollout, {"loss": losses}, is_split=is_split)
        metrics = self._with_trl_names(metrics, table)
        metrics["loss"] = sum(table["loss"]) / sum(table["length"])
        # The policy is the one that sampled, so nothing is clipped.
        metrics |= dict.fromkeys(self._clip_sums(rollout.logprobs, rollout), 0.0)
        metrics["num_tokens"] = state.num_input_tokens_seen
        metrics.setdefault("frac_reward_zero_std", 1.0)
        return metrics

    def for_update(self, logprobs: Tensor, losses: Tensor, batch: Rollout) -> dict[str, Tensor]:
        sums = super().for_update(logprobs, losses, batch) | self._clip_sums(logprobs, batch)
        rules = self.args.update_rules()
        if rules.kl_loss_coef:
            kl = kl_losses(logprobs, batch, corrects_bias=rules.corrects_kl_bias)
            sums["kl"] = masked_sum(kl, batch.loss_mask).sum()
        return sums

    def for_log(self, averages: dict[str, float], state: TrainerState) -> dict[str, float]:
        logs = averages | {"num_tokens": state.num_input_tokens_seen}
        if "episodes_per_second" in logs:
            episodes_per_step = self.args.num_rollouts / Schedule.from_config(self.args).steps_per_rollout
            logs["step_time"] = episodes_per_step / logs["episodes_per_second"]
        return logs

    def _table(self, rollout: Rollout, by_token: dict[str, Tensor], *, is_split: bool) -> dict[str, list[Any]]:
        """Columns with an entry for each episode of all processes. Each of `by_token` is summed within its episode."""
        episodes = rollout.source.episodes
        by_token = {"kl": kl_estimate(rollout.source.kl), "entropy": episodes.entropy, **by_token}
        tensors = {name: masked_sum(values, episodes.loss_mask) for name, values in by_token.items()}
        tensors["length"] = episodes.loss_mask.sum(1)
        tensors["prompt_length"] = episodes.attention_mask.sum(1) - episodes.completion_mask.sum(1)
        tensors["finished"] = episodes.finished
        columns = {name: tensor.tolist() for name, tensor in tensors.items()}
        columns["rewards"] = rollout.source.rewards.by_function
        parts = gather_object([columns]) if is_split else [columns]
        return {name: [entry for part in parts for entry in part[name]] for name in columns}

    def _with_trl_names(self, metrics: dict[str, float], table: dict[str, list[Any]]) -> dict[str, float]:
        for name in ("kl", "entropy"):
            metrics[name] = sum(table[name]) / sum(table["length"])
        ended = [length for length, finished in zip(table["length"], table["finished"], strict=True) if finished]
        for kind, lengths in (("length", table["length"]), ("terminated_length", ended or [0])):
            metrics[f"completions/mean_{kind}"] = fmean(lengths)
            metrics[f"completions/min_{kind}"] = min(lengths)
            metrics[f"completions/max_{kind}"] = max(lengths)
        for name in table["rewards"][0]:
            if totals := [row[name] for row in table["rewards"] if row[name] is not None]:
                metrics[f"rewards/{name}/std"] = stdev(totals) if len(totals) > 1 else 0.0
        if "tools/call_frequency" in metrics:
            metrics.setdefault("tools/failure_frequency", 0.0)
        return metrics

    def _clip_sums(self, logprobs: Tensor, batch: Rollout) -> dict[str, Tensor]:
        """TRL's fractions of clipped tokens, each times the micro-batch's tokens."""
        below, above = (masked_sum(tokens, batch.loss_mask) for tokens in self._clipped_tokens(logprobs, batch))
        if self.args.loss_type == "cispo":
            return {"cispo_clip_ratio": above.sum()}
        if self.args.loss_type == "vespo":
            return {"vespo/phi_seq_mean": vespo_weights(logprobs, batch, self.args).sum()}
        lengths = batch.loss_mask.sum(1).clamp(min=1)
        tokens = batch.loss_mask.sum()
        return {
            "clip_ratio/low_mean": below.sum(),
            "clip_ratio/high_mean": above.sum(),
            "clip_ratio/region_mean": (below + above).sum(),
            "clip_ratio/low_min": (below / lengths).min() * tokens,
            "clip_ratio/high_max": (above / lengths).max() * tokens,
        }


class Logs:
    """Collects the measurements between two logs."""

    def __init__(self) -> None:
        self.latest: dict[str, float] = {}
        """The last rollout's metrics. They are logged again until there is a new rollout."""
        self._start_period()

    def _start_period(self) -> None:
        self._rollouts: list[dict[str, float]] = []
        self._sums: dict[str, list[Tensor]] = defaultdict(list)
        self._started_at: float | None = None
        self._episodes = 0.0

    def start_step(self, episodes: float) -> None:
        """`episodes` is the step's fraction of its rollout's episodes."""
        if self._started_at is None:
            self._started_at = time.perf_counter()
        self._episodes += episodes

    def add_rollout(self, metrics: dict[str, float]) -> None:
        self.latest = metrics
        self._rollouts.append(metrics)

    def join_rollouts(self, count: int, metrics: dict[str, float]) -> None:
        """The last `count` rollouts were sampled to make one, which has these `metrics` too."""
        self._rollouts[-1] |= metrics
        self.latest = _average(self._rollouts[-count:])

    def add_sums(self, **sums: Tensor | None) -> None:
        """Sums over this process's tokens, and `tokens`, their number. They stay on the device until logged."""
        for name, value in sums.items():
            if value is not None:
                self._sums[name].append(value.detach().float())

    def flush(self) -> dict[str, float]:
        """The means since the last call. All processes call this together."""
        logs = _average(self._rollouts or [self.latest])
        if self._sums and self._started_at is not None:
            local = torch.stack([torch.stack(parts).sum() for parts in self._sums.values()])
            sums = dict(zip(self._sums, all_reduce_sum(local).tolist(), strict=True))
            tokens = max(sums.pop("tokens"), 1)
            logs |= {name: value / tokens for name, value in sums.items()}
            logs["episodes_per_second"] = self._episodes / (time.perf_counter() - self._started_at)
        self._start_period()
        return logs


def _average(rollouts: list[dict[str, float]]) -> dict[str, float]:
    """The mean of each metric over the rollouts that have it."""
    names = dict.fromkeys(name for metrics in rollouts for name in metrics)
    return {name: fmean(metrics[name] for metrics in rollouts if name in metrics) for name in names}
