"""Making an optimiser step the same however its batch is split into micro-batches and over processes.

A loss that is a mean over one micro-batch's items (its target tokens, or its pairs) must count in proportion to their
number:

    loss of the step = sum over micro-batches m of (items in m / items in the step) * mean loss of m

`Trainer` weighs all micro-batches alike, unless the model divides by the step's token count itself. Many models do not,
among them whole Gemma 4, and those that do leave their experts' balancing loss undivided.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers import Trainer

from ..data.padding import IGNORE
from ..models.layers import causal_lm
from .processes import all_reduce_sum


def count_items(trainer: Trainer, batches: Sequence[Any]) -> list[int] | None:
    """The number of items that each micro-batch's loss is a mean over, or None if we cannot tell for this trainer."""
    splits_rows = trainer.accelerator.parallelism_config is not None or trainer.args.n_gpu > 1
    if splits_rows or not batches or not isinstance(batches[0], Mapping) or "input_ids" not in batches[0]:
        return None
    if trainer.loss_is_scaled_for_ga is False:  # TRL's DPO and reward trainers: a mean over pairs, of two rows each
        return [len(batch["input_ids"]) for batch in batches]

    model = causal_lm(trainer.model)
    has_stock_loss = type(trainer).compute_loss is Trainer.compute_loss and trainer.compute_loss_func is None
    is_language_model = getattr(model, "generation_config", None) is not None and not model.config.is_encoder_decoder
    if trainer.loss_is_scaled_for_ga is None and has_stock_loss and is_language_model and "labels" in batches[0]:
        # Nothing predicts a row's first token.
        return [int((batch.get("shift_labels", batch["labels"][..., 1:]) != IGNORE).sum()) for batch in batches]
    return None


def loss_divisors(counts: Sequence[int], trainer: Trainer) -> list[float]:
    """What to divide each micro-batch's mean loss by, given its count of items. All processes call this together."""
    args = trainer.args
    total = float(sum(counts))
    if args.world_size > 1 and args.average_tokens_across_devices:
        # The engines average gradients over the processes, so each process divides by the mean total.
        total = int(all_reduce_sum(torch.tensor(sum(counts), device=args.device))) / args.world_size
    return [max(total, 1) / max(count, 1) for count in counts]
