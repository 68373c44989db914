"""Asking a causal LM for only those logits that its loss reads."""

from typing import Any

import torch
from torch import Tensor

from ..data.errors import DataError
from ..data.tokens.padding import IGNORE
from .isolation import probing


def used_logits(labels: Tensor) -> dict[str, Tensor]:
    """The model's arguments for the positions that predict a target in any row of `labels` (batch, tokens)."""
    positions = (labels[:, 1:] != IGNORE).any(0).nonzero()[:, 0]
    return {"logits_to_keep": positions, "shift_labels": labels[:, positions + 1]}


@torch.no_grad()
def require_same_loss(model: Any) -> None:
    ids = torch.arange(3, 11, device=model.device)[None]
    batch: dict[str, Any] = {"input_ids": ids, "labels": ids.masked_fill(ids % 3 == 0, IGNORE), "use_cache": False}
    with probing(model):
        expected = model(**batch).loss
        try:
            is_same = torch.isclose(model(**batch, **used_logits(batch["labels"])).loss, expected, rtol=1e-2)
        except (TypeError, ValueError, RuntimeError):
            is_same = torch.tensor(False)
    if not is_same:
        raise DataError(f"{type(model).__name__} cannot leave out unused logits. Use skip_unused_logits=False.")
