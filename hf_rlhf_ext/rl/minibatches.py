"""Cutting one optimiser step's rows out of a rollout, and splitting them into micro-batches."""

import math
from typing import NamedTuple

from torch import Tensor

from ..rollout import Rollout
from ..runtime.processes import all_reduce_sum
from .config import PPOConfig
from .losses import LOSS_TYPES, StepSize, equal_micro_batches
from .schedule import Schedule


class Minibatch(NamedTuple):
    """This process's part of one optimiser step."""

    micro_batches: list[Rollout]
    trained_tokens: Tensor
    """On this process."""
    size: StepSize
    """Over all processes."""


class Minibatches:
    """`has_aux_loss` says that the loss includes the balancing loss of a mixture of experts."""

    def __init__(self, args: PPOConfig, schedule: Schedule, *, has_aux_loss: bool) -> None:
        self.args = args
        self.rules = args.update_rules()
        self.schedule = schedule
        self.has_aux_loss = has_aux_loss

    def take(self, rollout: Rollout, step: int, count: int, *, has_custom_loss: bool) -> Minibatch:
        """The step's rows, in `count` micro-batches. All processes call this together."""
        args = self.args
        rows = self.schedule.minibatch_rows(step)
        rows = rows[rows < len(rollout)].to(args.device)  # a checkpoint's rollout may be smaller than today's
        trained_tokens = rollout.loss_mask[rows].sum()
        if self.rules.divides_by_rollout_mean:
            divisor = all_reduce_sum(rollout.loss_mask.sum()).clamp(min=1) / self.schedule.minibatches
        else:
            divisor = all_reduce_sum(trained_tokens).clamp(min=1)
        size = StepSize(
            tokens=divisor,
            rows=len(rows) * args.world_size,
            micro_batches=args.gradient_accumulation_steps * args.world_size,
            max_completion_length=args.max_completion_length,
        )

        if args.num_generations > 1:  # a group shares its prompt only within a micro-batch, so keep it side by side
            rows = rows.sort().values
        if count > 1 and self._averages_within_micro_batches():
            # The split then changes the loss, so make TRL's: it puts rows of like length together.
            lengths = rollout.completion_mask.sum(1) * rollout.loss_mask.any(1)
            rows = rows[lengths[rows].argsort(stable=True)]

        parts = count
        if not has_custom_loss and self.may_skip_rows():
            with_advantage = rows[rollout.advantages[rows].any(1)]
            if len(with_advantage) < len(rows):
                rows = with_advantage
                parts = math.ceil(len(rows) / args.per_device_train_batch_size)
        return Minibatch(rollout.micro_batches(rows, count, parts), trained_tokens, size)

    def may_skip_rows(self) -> bool:
        """Whether a row whose advantages are all 0 adds nothing to the gradient of the built-in loss."""
        args = self.args
        has_other_terms = args.advantage_estimator == "gae" or args.has_entropy_bonus or self.rules.kl_loss_coef
        return not (has_other_terms or self._averages_within_micro_batches())

    def _averages_within_micro_batches(self) -> bool:
        return bool(
            LOSS_TYPES[self.args.loss_type].token_weights is equal_micro_batches
            or self.has_aux_loss
            or (self.rules.entropy_by_micro_batch and self.args.has_entropy_bonus)
            or self.args.top_entropy_quantile < 1
        )
