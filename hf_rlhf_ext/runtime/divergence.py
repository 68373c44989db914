"""Stopping a run whose numbers are no longer finite, before it can save them over a good checkpoint."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from .processes import all_reduce_sum

_MOST_SKIPPED = 64
"""In a row. The scale has been halved for each, so it is not the cause."""


class DivergenceCheck(TrainerCallback):
    """`training_step` must stand in for the trainer's: `Trainer` tells no callback the loss, and hides a NaN."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self._training_step = trainer, trainer.training_step
        self.losses: list[Tensor] = []
        self.skipped = 0

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        self.losses.append(self._training_step(*args, **kwargs))
        return self.losses[-1]

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        losses, self.losses = self.losses, []
        if self.trainer.accelerator.mixed_precision != "fp16":  # whose scaler skips such a step, and scales down
            self._check(loss=losses, gradient=(weight.grad for weight in self._trained() if weight.grad is not None))

    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self.skipped = self.skipped + 1 if self.trainer.accelerator.optimizer_step_was_skipped else 0
        if self.skipped >= _MOST_SKIPPED:
            raise FloatingPointError(f"The last {self.skipped} steps all overflowed float16. Use bf16 or float32.")
        self._check(weight=self._trained())

    def _trained(self) -> list[Tensor]:
        return [weight for weight in self.trainer.model.parameters() if weight.requires_grad]

    def _check(self, **kinds: Iterable[Tensor]) -> None:
        norms = (torch.nn.utils.get_total_norm(list(map(own_part, tensors))) for tensors in kinds.values())
        faults = torch.stack([~norm.isfinite().to(self.trainer.args.device) for norm in norms])
        for kind, count in zip(kinds, all_reduce_sum(faults.int()).tolist(), strict=True):
            if count:
                raise FloatingPointError(
                    f"Training diverged in step {self.trainer.state.global_step + 1}: a {kind} is NaN or infinite. "
                    "Nothing of it was saved. Lower learning_rate, and resume or start again."
                )


def own_part(tensor: Tensor) -> Tensor:
    """What this process holds of a tensor that ZeRO-3 or FSDP2 may have split."""
    return tensor.to_local() if isinstance(tensor, DTensor) else getattr(tensor, "ds_tensor", tensor)
