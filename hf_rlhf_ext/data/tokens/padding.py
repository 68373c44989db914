"""Lists of ids as rectangular tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from ..errors import DataError

IGNORE = -100


@dataclass(frozen=True)
class Padder:
    pad_id: int
    side: str = "right"
    multiple: int | None = None
    min_width: int = 0

    def __post_init__(self) -> None:
        if self.side not in ("left", "right"):
            raise DataError(f"padding_side={self.side!r} is neither 'left' nor 'right'.")
        if self.multiple is not None and self.multiple < 1:
            raise DataError(f"pad_to_multiple_of={self.multiple} is below 1.")

    def pad(self, rows: Sequence[Sequence[int]], value: int) -> torch.Tensor:
        width = self._width(max(map(len, rows)))
        padded = np.full((len(rows), width), value, dtype=np.int64)
        for target, row in zip(padded, rows, strict=True):
            start = width - len(row) if self.side == "left" else 0
            target[start : start + len(row)] = row
        return torch.from_numpy(padded)

    def inputs(self, rows: Sequence[Sequence[int]], *, positions: bool = False) -> dict[str, Any]:
        """`input_ids` and `attention_mask`, and with `positions` ids that count from each row's first real token."""
        mask = self.pad([[1] * len(row) for row in rows], 0)
        batch = {"input_ids": self.pad(rows, self.pad_id), "attention_mask": mask}
        return batch | {"position_ids": (mask.cumsum(-1) - 1).clamp(min=0)} if positions else batch

    def packed(self, rows: Sequence[Sequence[int]], labels: Sequence[Sequence[int]]) -> dict[str, Any]:
        """All rows in one, told apart by `position_ids` that restart. Any padding is a last row of its own."""
        length = sum(map(len, rows))
        extra = self._width(length) - length
        rows, labels = [*rows, [self.pad_id] * extra], [*labels, [IGNORE] * extra]
        positions = [range(len(row)) for row in rows]
        columns: dict[str, Any] = {"input_ids": rows, "labels": labels, "position_ids": positions}
        return {name: torch.tensor([list(chain(*parts))]) for name, parts in columns.items()}

    def _width(self, longest: int) -> int:
        width = max(longest, self.min_width)
        return width + -width % (self.multiple or 1)


def pad_id_of(tokenizer: PreTrainedTokenizerBase) -> int:
    """The pad token, or EOS where there is none. No mask is made from ids, so the two may be the same."""
    pad_id = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    if pad_id is None:
        raise DataError("The tokenizer has neither a pad token nor an EOS token. Set tokenizer.pad_token.")
    return pad_id


def labels_of(ids: list[int], ranges: Sequence[tuple[int, int]]) -> list[int]:
    """`ids` inside `ranges`, and IGNORE elsewhere. Nothing predicts a row's first token, so it is never a target."""
    labels = [IGNORE] * len(ids)
    for low, high in ranges:
        labels[max(low, 1) : high] = ids[max(low, 1) : high]
    return labels
