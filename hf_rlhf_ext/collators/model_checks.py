"""Check, on a few tokens, that a model gives the same loss in each of `SFTCollator`'s faster layouts of a batch."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..data.errors import DataError
from ..data.padding import IGNORE
from ..models.sharding import gather_weights
from ..records import Model

# Token ids that every vocabulary has: two versions of a first row, and a second row.
_FIRST_ROW = [3, 4, 5, 6, 7]
_OTHER_FIRST_ROW = [11, 12, 13, 14, 15]
_SECOND_ROW = [8, 9, 10]


def check_rows_stay_apart(model: Model) -> None:
    """Refuse a model in which the rows of a padding-free batch can attend to each other.

    The check changes the first of two rows, and measures how far the second row's logits move. It compares that with
    how far they move when the two rows are one text.
    """
    refusal = f"{type(model).__name__} does not keep the rows of a padding-free batch apart"
    as_two_rows = [*range(len(_FIRST_ROW)), *range(len(_SECOND_ROW))]
    as_one_text = [*range(len(_FIRST_ROW) + len(_SECOND_ROW))]
    try:
        with _ready_for_check(model):
            leak = _measure_influence(model, as_two_rows)
            full_influence = _measure_influence(model, as_one_text)
    except TypeError as error:  # the model takes no `position_ids`
        raise DataError(f"{refusal} ({error}). Use padding_free=False.") from error

    # The limit is not zero, because a mixture of experts rounds differently when other tokens take other routes.
    tolerance = max(1e-3, 4 * torch.finfo(model.dtype).eps)
    if not leak <= tolerance * full_influence:  # written so that NaN fails too
        raise DataError(f"{refusal}: one row moved the logits of another by {leak:.1e}. Use padding_free=False.")


@torch.no_grad()
def _measure_influence(model: Model, positions: list[int]) -> float:
    """Return the most that a logit of the second row moves when the first row changes."""

    def second_row_logits(first_row: list[int]) -> Tensor:
        input_ids = torch.tensor([first_row + _SECOND_ROW], device=model.device)
        position_ids = torch.tensor([positions], device=model.device)
        logits = model(input_ids=input_ids, position_ids=position_ids, use_cache=False).logits
        return logits[0, len(first_row) :].float()

    return (second_row_logits(_FIRST_ROW) - second_row_logits(_OTHER_FIRST_ROW)).abs().max().item()


def used_logits_arguments(labels: Tensor) -> dict[str, Tensor]:
    """Return the arguments that make a model run its LM head only where a target is predicted.

    Args:
        labels: (batch, tokens), with `IGNORE` where a token is no target.

    Returns:
        `logits_to_keep`, (positions,), and `shift_labels`, (batch, positions).
    """
    # The logits at position t predict the label at t + 1. All rows share one set of positions.
    predicts_a_target = (labels[:, 1:] != IGNORE).any(dim=0)
    positions = predicts_a_target.nonzero()[:, 0]
    return {"logits_to_keep": positions, "shift_labels": labels[:, positions + 1]}


@torch.no_grad()
def check_logits_can_be_skipped(model: Model) -> None:
    """Refuse a model whose loss changes, or that fails, when it is given `used_logits_arguments`."""
    input_ids = torch.arange(3, 11, device=model.device)[None]
    labels = input_ids.masked_fill(input_ids % 3 == 0, IGNORE)
    batch = {"input_ids": input_ids, "labels": labels, "use_cache": False}
    with _ready_for_check(model):
        expected = model(**batch).loss
        try:
            loss = model(**batch, **used_logits_arguments(labels)).loss
            is_same = bool(torch.isclose(loss, expected, rtol=1e-2))
        except (TypeError, ValueError, RuntimeError):
            is_same = False
    if not is_same:
        raise DataError(f"{type(model).__name__} cannot leave out unused logits. Use skip_unused_logits=False.")


@contextmanager
def _ready_for_check(model: Model) -> Iterator[None]:
    """Put the model in evaluation mode, in a form that runs before `Trainer` has placed it. Restore it afterwards."""
    training_flags = [(module, module.training) for module in model.modules()]
    attention = model.config._attn_implementation
    # FlashAttention runs only on a GPU and in 16 bits. Eager attention finds the rows in the same way.
    uses_flash = "flash" in str(attention)
    try:
        model.eval()
        if uses_flash:
            model.config._attn_implementation = "eager"
        with gather_weights(model):
            yield
    finally:
        if uses_flash:
            model.config._attn_implementation = attention
        for module, was_training in training_flags:
            module.training = was_training
