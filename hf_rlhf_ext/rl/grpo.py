"""TRL's `GRPOTrainer` on our loop: its arguments, its KL term, its batch arithmetic and its metrics."""

import copy
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from accelerate.utils import gather_object
from peft import PeftConfig
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..records import Model, Rows
from ..rollout import Prompts, Rollout
from ..runtime.processes import all_reduce_sum
from ..statistics import masked_sum
from .config import loading_kwargs
from .grpo_config import GRPOConfig
from .losses import kl_estimate, ratio_of
from .trainer import PPOTrainer


class GRPOTrainer(PPOTrainer):
    """Takes the arguments of `trl.GRPOTrainer`, in their order, and makes its updates. See docs/grpo.md.

    `compute_metrics`, `ref_model` and `text_environment` are `PPOTrainer`'s.
    """

    def __init__(
        self,
        model: str | Model,
        reward_funcs: Any = None,
        args: GRPOConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        reward_processing_classes: Any = None,
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: PeftConfig | None = None,
        tools: Sequence[Callable[..., Any]] | None = None,
        rollout_func: Callable[[list[Any], Any], dict[str, Any]] | None = None,
        environment_factory: Any = None,
        *,
        compute_metrics: Callable[..., dict[str, float]] | None = None,
        ref_model: str | Model | None = None,
        text_environment: Any = None,
    ) -> None:
        name = Path(model if isinstance(model, str | Path) else model.config.name_or_path).name
        args = GRPOConfig(f"{name}-GRPO") if args is None else copy.copy(args)
        if not isinstance(args, GRPOConfig):
            raise TypeError(
                f"args is a {type(args).__module__}.{type(args).__name__}; import GRPOConfig from hf_rlhf_ext."
            )
        args._check_supported()
        if quantization_config is not None:
            if "quantization_config" in (given := loading_kwargs(args)):
                raise ValueError("quantization_config is given twice: leave it out of model_init_kwargs.")
            args.model_init_kwargs = given | {"quantization_config": quantization_config}
        super().__init__(
            model,
            reward_funcs,
            args,
            train_dataset,
            eval_dataset,
            processing_class,
            reward_processing_classes=reward_processing_classes,
            compute_metrics=compute_metrics,
            callbacks=callbacks,
            optimizers=optimizers,
            peft_config=peft_config,
            ref_model=ref_model,
            tools=tools,
            environment_factory=environment_factory,
            text_environment=text_environment,
            rollout_func=rollout_func,
        )

    def collect_rollout(self, prompts: Prompts, *, training: bool = True) -> Rollout:
        rollout = super().collect_rollout(prompts, training=training)
        rollout.ref_logprobs = rollout.logprobs - rollout.origin[3] if self.args.beta else None
        return rollout

    def policy_loss(self, logprobs: Tensor, batch: Rollout) -> Tensor:
        loss = super().policy_loss(logprobs, batch)
        return loss + self.args.beta * self._kl(logprobs, batch) if self.args.beta else loss

    def _kl(self, logprobs: Tensor, batch: Rollout) -> Tensor:
        assert batch.ref_logprobs is not None
        weight = ratio_of(logprobs, batch) if self.args.use_bias_correction_kl else 1
        return weight * kl_estimate((logprobs - batch.ref_logprobs).where(batch.loss_mask, 0))

    def _always_needs_kl(self) -> bool:
        return self.args.beta > 0 or super()._always_needs_kl()

    def _averages_micro_batches(self) -> bool:
        return bool(self.args.entropy_coef) or super()._averages_micro_batches()

    def _may_skip_rows(self) -> bool:
        return not self.args.beta and super()._may_skip_rows()

    def _tokens_of(self, rollout: Rollout, rows: Tensor) -> Tensor:
        """TRL divides each step by the mean of its rollout's steps."""
        return all_reduce_sum(rollout.loss_mask.sum()).clamp(min=1) / self._schedule.minibatches

    def _entropy_coef(self, batch: Rollout, tokens: Tensor) -> float:
        """TRL takes the mean of each micro-batch."""
        return self.args.entropy_coef and self.args.entropy_coef * float(self._even_weight(batch, tokens))

    def _steps_an_epoch(self, prompts: int) -> int:
        """TRL makes no rollout of the prompts that are left over. Here they begin the next epoch."""
        return max(prompts * self.args.num_generations // self.args.num_rollouts, 1) * self._schedule.steps_per_rollout

    def _steps_through(self, dataset: Rows) -> int:
        if self.args.total_episodes:
            return super()._steps_through(dataset)
        return math.ceil(self.args.num_train_epochs * self._steps_an_epoch(len(dataset)))

    def _rollout_metrics(
        self, rollout: Rollout, *, grouped: bool, shared: bool = True, training: bool = True
    ) -> dict[str, float]:
        """`kl` and `entropy` are means over tokens."""
        _, episodes, rewards, kl = rollout.origin
        mask, metrics = episodes.loss_mask, super()._rollout_metrics(rollout, grouped=grouped, shared=shared)
        by_token = {"kl": kl_estimate(kl), "entropy": episodes.entropy}
        if not training:
            by_token["loss"] = self.policy_loss(rollout.logprobs, rollout).where(rollout.loss_mask, 0)
        columns = {name: masked_sum(values, mask) for name, values in by_token.items()}
        columns |= {"length": mask.sum(1), "finished": episodes.finished}
        columns["prompt"] = episodes.attention_mask.sum(1) - episodes.completion_mask.sum(1)
        own = list(zip(zip(*(x.tolist() for x in columns.values()), strict=True), rewards.by_function, strict=True))
        rows, scores = zip(*gather_object(own) if shared else own, strict=True)
        table = dict(zip(columns, zip(*rows, strict=True), strict=True))

        metrics |= {name: sum(table[name]) / sum(table["length"]) for name in by_token}
        ended = [length for length, finished in zip(table["length"], table["finished"], strict=True) if finished] or [0]
        for kind, lengths in (("length", table["length"]), ("terminated_length", ended)):
            figures = {"mean": fmean(lengths), "min": min(lengths), "max": max(lengths)}
            metrics |= {f"completions/{name}_{kind}": value for name, value in figures.items()}
        for name in self.reward_manager.names:
            if totals := [row[name] for row in scores if row[name] is not None]:
                metrics[f"rewards/{name}/std"] = stdev(totals) if len(totals) > 1 else 0.0
        if "tools/call_frequency" in metrics:
            metrics.setdefault("tools/failure_frequency", 0.0)
        if not training:  # the policy is the one that sampled, so nothing is clipped
            metrics |= dict.fromkeys(self._clip_metrics(rollout.logprobs, rollout), 0.0)
            return metrics | {
                "num_tokens": self.state.num_input_tokens_seen,
                "frac_reward_zero_std": metrics.get("frac_reward_zero_std", 1.0),
            }
        self.state.num_input_tokens_seen += sum(table["prompt"]) + sum(table["length"])
        return metrics

    def _update_metrics(self, logprobs: Tensor, losses: Tensor, batch: Rollout) -> dict[str, Tensor]:
        kl = {"kl": masked_sum(self._kl(logprobs, batch), batch.loss_mask).sum()} if self.args.beta else {}
        return super()._update_metrics(logprobs, losses, batch) | self._clip_metrics(logprobs, batch) | kl

    def _clip_metrics(self, logprobs: Tensor, batch: Rollout) -> dict[str, Tensor]:
        """Each times the batch's tokens."""
        low, high = (masked_sum(x, batch.loss_mask) for x in self._clipped(logprobs, batch))
        if self.args.loss_type == "cispo":
            return {"cispo_clip_ratio": high.sum()}
        lengths, tokens = batch.loss_mask.sum(1).clamp(min=1), batch.loss_mask.sum()
        sums = {"low_mean": low.sum(), "high_mean": high.sum(), "region_mean": (low + high).sum()}
        sums |= {"low_min": (low / lengths).min() * tokens, "high_max": (high / lengths).max() * tokens}
        return {f"clip_ratio/{name}": value for name, value in sums.items()}

    def _flush_logs(self) -> dict[str, float]:
        logs = super()._flush_logs() | {"num_tokens": self.state.num_input_tokens_seen}
        if "episodes_per_second" in logs:
            logs["step_time"] = self.args.num_rollouts / self._schedule.steps_per_rollout / logs["episodes_per_second"]
        return logs | ({"entropy_coef": self.args.entropy_coef} if self.args.entropy_coef else {})
