"""Whether a model gives the same results on a padding-free batch, and when it skips the logits that no loss reads."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..data.errors import DataError
from ..data.tokens.padding import IGNORE
from ..models.sharding import whole_weights
from ..records import Model

_FIRST, _OTHER, _SECOND = [3, 4, 5, 6, 7], [11, 12, 13, 14, 15], [8, 9, 10]


def require_isolation(model: Model) -> None:
    """Changes one row, and compares the next row's logits with how far they move when the two are a single text."""
    refusal = f"{type(model).__name__} does not keep the rows of a padding-free batch apart"
    try:
        with probing(model):
            leak = _influence(model, [*range(len(_FIRST)), *range(len(_SECOND))])
            unrestrained = _influence(model, [*range(len(_FIRST) + len(_SECOND))])
    except TypeError as error:
        raise DataError(f"{refusal} ({error}). Use padding_free=False.") from error
    # Not zero: mixtures of experts round differently when other tokens take other routes.
    if not leak <= max(1e-3, 4 * torch.finfo(model.dtype).eps) * unrestrained:
        raise DataError(f"{refusal}: one row moved the logits of another by {leak:.1e}. Use padding_free=False.")


@contextmanager
def probing(model: Model) -> Iterator[None]:
    """Evaluation mode, in a form that can run before `Trainer` has placed the model. Afterwards it is as it was."""
    modes, attention = [(module, module.training) for module in model.modules()], model.config._attn_implementation
    try:
        model.eval()
        if "flash" in str(attention):  # which runs only on a GPU, in 16 bits, and finds the rows in the same way
            model.config._attn_implementation = "eager"
        with whole_weights(model):
            yield
    finally:
        if "flash" in str(attention):
            model.config._attn_implementation = attention
        for module, training in modes:
            module.training = training


@torch.no_grad()
def _influence(model: Model, positions: list[int]) -> float:
    def logits(first: list[int]) -> torch.Tensor:
        ids, places = (torch.tensor([row], device=model.device) for row in (first + _SECOND, positions))
        return model(input_ids=ids, position_ids=places, use_cache=False).logits[0, len(first) :].float()

    return (logits(_FIRST) - logits(_OTHER)).abs().max().item()


def used_logits(labels: Tensor) -> dict[str, Tensor]:
    """The model's arguments for the positions that predict a target in any row of `labels` (batch, tokens)."""
    positions = (labels[:, 1:] != IGNORE).any(0).nonzero()[:, 0]
    return {"logits_to_keep": positions, "shift_labels": labels[:, positions + 1]}


@torch.no_grad()
def require_same_loss(model: Model) -> None:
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
