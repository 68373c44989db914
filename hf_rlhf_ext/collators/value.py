"""Batches with one value for each prompt and completion."""

from collections import Counter
from typing import Any

import datasets
import torch

from ..data.errors import DataError, Dropped, RowError
from ..data.messages import as_content
from ..data.tokens.truncation import fit_whole
from ..data.values import as_number
from ..records import Marked, Row, Rows, Tokens
from .base import IDS, Collator


class ValueCollator(Collator):
    """Gives `input_ids`, `attention_mask` and `labels` (B), for a sequence-classification model.

    Rows hold `prompt`, `completion` and `label`. Labels are classes where all of a dataset's are truth values or
    integers from 0 up, and floats otherwise. `prepare` decides that from all rows; without it, the first batch does.
    """

    _formats = "prompt + completion + label"
    _classes: bool | None = None

    def _texts(self, row: Row) -> list[Marked] | None:
        if not {"prompt", "completion", "label"} <= row.keys():
            return None
        prompt, completion = as_content(row["prompt"], "prompt"), as_content(row["completion"], "completion")
        # No EOS after raw text, which may be the start of a solution and not all of it.
        return [self._encoder.completion(prompt, completion, row, eos=False)]

    def _kept(self, row: Row, tokens: list[Tokens], counts: Counter[str]) -> Row:
        label = as_number(_label(row), "label")
        label = float(label) if self._classes is False else label + 0  # True is class 1
        if not tokens:
            self._already_fits(len(row["input_ids"]))
            return {"input_ids": row["input_ids"], "labels": label}
        if not tokens[0].ids:
            raise Dropped("the text is empty")
        head = self._encoder.bos_count(tokens[0].ids)
        return {
            "input_ids": fit_whole(tokens[0], self._encoder.closing, self.max_length, head, counts),
            "labels": label,
        }

    def _features(self, rows: Rows) -> dict[str, Any]:
        if isinstance(rows, datasets.Dataset):
            rows = rows.select_columns([name for name in ("label", "labels") if name in rows.column_names])
        self._classes = all(_is_class(_label(row)) for row in rows)
        return {"input_ids": IDS, "labels": datasets.Value("int64" if self._classes else "float64")}

    def _batch(self, rows: list[Row]) -> dict[str, Any]:
        labels = [row["labels"] for row in rows]
        classes = all(map(_is_class, labels))
        if self._classes and not classes:
            raise DataError(
                f"{self._name}: earlier labels were classes, but this batch has {labels}. "
                "Use collator.prepare(rows), which looks at every label before it decides."
            )
        self._classes = classes
        batch = self._padder.inputs([row["input_ids"] for row in rows], positions=self._padder.side == "left")
        return batch | {"labels": torch.tensor(labels, dtype=torch.long if classes else torch.float32)}


def _label(row: Row) -> Any:
    return row.get("labels") if row.get("label") is None else row["label"]


def _is_class(label: object) -> bool:
    try:
        number = as_number(label, "label")
    except RowError:  # reported with its row, once it is encoded
        return False
    return isinstance(number, int) and number >= 0
