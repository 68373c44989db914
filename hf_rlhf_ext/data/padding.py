"""Lay rows of token ids out as the tensors of a batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from .errors import DataError

IGNORE = -100
"""The label of a token that has no loss. It is the default `ignore_index` of torch's cross-entropy."""


@dataclass(frozen=True)
class Padder:
    """Pads rows to one width.

    Attributes:
        pad_id: The id that fills `input_ids`.
        side: Where the padding goes: `left` or `right`.
        multiple: The width is rounded up to a multiple of this.
        min_width: The least width.
    """

    pad_id: int
    side: str = "right"
    multiple: int | None = None
    min_width: int = 0

    def __post_init__(self) -> None:
        if self.side not in ("left", "right"):
            raise DataError(f"padding_side={self.side!r} is neither 'left' nor 'right'.")
        if self.multiple is not None and self.multiple < 1:
            raise DataError(f"pad_to_multiple_of={self.multiple} is below 1.")

    def pad(self, rows: Sequence[Sequence[int]], value: int) -> Tensor:
        """Return `rows` as one (batch, tokens) tensor, filled up with `value`."""
        width = self._width(max(map(len, rows)))
        padded = np.full((len(rows), width), value, dtype=np.int64)
        for target, row in zip(padded, rows, strict=True):
            start = width - len(row) if self.side == "left" else 0
            target[start : start + len(row)] = row
        return torch.from_numpy(padded)

    def inputs(self, rows: Sequence[Sequence[int]], *, positions: bool = False) -> dict[str, Tensor]:
        """Return `input_ids` and `attention_mask`, each (batch, tokens).

        Args:
            positions: Also return `position_ids`, which count from each row's first real token. With those, padding on
                the left does not change what a model computes.
        """
        attention_mask = self.pad([[1] * len(row) for row in rows], 0)
        batch = {"input_ids": self.pad(rows, self.pad_id), "attention_mask": attention_mask}
        if positions:
            batch["position_ids"] = (attention_mask.cumsum(-1) - 1).clamp(min=0)
        return batch

    def packed(self, rows: Sequence[Sequence[int]], labels: Sequence[Sequence[int]]) -> dict[str, Tensor]:
        """Return all rows in one, as `input_ids`, `labels` and `position_ids`, each (1, tokens).

        The positions restart at 0 for each row, which is how a model tells the rows apart. Any padding is a last row.
        """
        length = sum(map(len, rows))
        padding = self._width(length) - length
        rows = [*rows, [self.pad_id] * padding]
        labels = [*labels, [IGNORE] * padding]
        return {
            "input_ids": _concatenate(rows),
            "labels": _concatenate(labels),
            "position_ids": _concatenate([range(len(row)) for row in rows]),
        }

    def _width(self, longest: int) -> int:
        width = max(longest, self.min_width)
        return width + -width % (self.multiple or 1)  # rounded up


def _concatenate(rows: Sequence[Sequence[int]]) -> Tensor:
    return torch.tensor([list(chain(*rows))])


def pad_id_of(tokenizer: PreTrainedTokenizerBase) -> int:
    """Return the id of the pad token, or of EOS if there is none. No mask is made from ids, so one id can be both."""
    pad_id = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    if pad_id is None:
        raise DataError("The tokenizer has neither a pad token nor an EOS token. Set tokenizer.pad_token.")
    return pad_id
