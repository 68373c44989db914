"""Stopping a run whose numbers are no longer finite."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer, TrainerCallback

from ..terminal import get_logger
from .processes import all_reduce_sum, local_shard

logger = get_logger(__name__)

_MOST_SKIPPED = 64
"""Steps in a row. The loss scale is halved for each one, so after this many the scale is not the cause."""

_WAY_OUT = "Train in float32 with fp16=False, or on a GPU that has bfloat16."


class DivergenceCheck(TrainerCallback):
    """Raises `FloatingPointError` before a NaN or infinite update can be saved over a good checkpoint.

    Under float16, an overflow in a few steps is normal: the gradient scaler skips the step and lowers the loss scale.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.losses: list[Tensor] = []
        """The losses of the current step's micro-batches. The trainer appends them."""
        self._skipped_in_a_row = 0
        self._has_updated = False
        self._scale_before_step = 1.0

    def on_pre_optimizer_step(self, *_args: Any, **_kwargs: Any) -> None:
        losses = self.losses
        self.losses = []
        if self.trainer.accelerator.mixed_precision == "fp16":
            self._scale_before_step = self._loss_scale()
        else:
            self._check(loss=losses, gradient=(weight.grad for weight in self._trained() if weight.grad is not None))

    def on_optimizer_step(self, *_args: Any, **_kwargs: Any) -> None:
        # A fused optimiser is called even for a skipped step, so accelerate does not report it. The scale shows it.
        if self.trainer.accelerator.optimizer_step_was_skipped or self._loss_scale() < self._scale_before_step:
            self._skipped_in_a_row += 1
        else:
            self._skipped_in_a_row = 0
            self._has_updated = True
        if self._skipped_in_a_row >= _MOST_SKIPPED:
            raise FloatingPointError(f"The last {self._skipped_in_a_row} steps all overflowed float16. {_WAY_OUT}")
        self._check(weight=self._trained())

    def on_train_end(self, *_args: Any, **_kwargs: Any) -> None:
        if self._has_updated or not self._skipped_in_a_row:
            return
        message = f"All {self._skipped_in_a_row} steps overflowed float16 and were skipped, so the model is unchanged."
        if self._loss_scale() < 1:
            raise FloatingPointError(f"{message} {_WAY_OUT}")
        # The scale starts at 65,536, so a trial run of a few steps can end before the scale has settled.
        logger.warning(f"{message} The loss scale was still falling: train for more steps.")

    def _loss_scale(self) -> float:
        scaler = self.trainer.accelerator.scaler
        return 1.0 if scaler is None else scaler.get_scale()

    def _trained(self) -> list[Tensor]:
        return [weight for weight in self.trainer.model.parameters() if weight.requires_grad]

    def _check(self, **kinds: Iterable[Tensor]) -> None:
        """Each keyword names a kind of tensor for the error. All processes raise together."""
        norms = (torch.nn.utils.get_total_norm(list(map(local_shard, tensors))) for tensors in kinds.values())
        faults = torch.stack([~norm.isfinite().to(self.trainer.args.device) for norm in norms])
        for kind, count in zip(kinds, all_reduce_sum(faults.int()).tolist(), strict=True):
            if count:
                raise FloatingPointError(
                    f"Training diverged in step {self.trainer.state.global_step + 1}: a {kind} is NaN or infinite. "
                    "Nothing of it was saved. Lower learning_rate, and resume or start again."
                )
