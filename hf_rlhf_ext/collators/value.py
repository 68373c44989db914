"""Batches with one value for each prompt and completion, or with a label at the end of each step."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import datasets
import torch
from transformers import PreTrainedTokenizerBase

from ..data.errors import DataError, Dropped, RowError, count_and_warn
from ..data.messages import as_content
from ..data.padding import IGNORE
from ..data.truncation import Window, fit_steps, fit_whole
from ..data.values import as_list, as_number, as_step_labels, as_text
from ..records import Row, Rows, TextWithSpans, Tokens
from .base import IDS, Collator


class ValueCollator(Collator):
    """Gives `input_ids`, `attention_mask` and `labels` (B), for a sequence-classification model.

    Rows hold `prompt`, `completion` and `label`. Labels are classes where all of a dataset's are truth values or
    integers from 0 up, and floats otherwise. `prepare` decides that from all rows; without it, the first batch does.
    """

    _formats = "prompt + completion + label"
    _classes: bool | None = None

    def _texts(self, row: Row) -> list[TextWithSpans] | None:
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


class StepCollator(Collator):
    """Gives `input_ids`, `attention_mask` and `labels` (B, T), for a token-classification model.

    Rows hold `prompt`, `completions` (the steps) and `labels`. Each label lies on the token that holds its step's last
    visible character. A step that is blank, or whose end is cut, has none.

    Args:
        step_separator: What stands between two steps, and after a raw prompt that would otherwise touch the first.
    """

    _formats = "prompt + completions + labels"

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int | None = None,
        *,
        step_separator: str = "\n\n",
        padding_side: str | None = None,
        pad_to_multiple_of: int | None = None,
    ) -> None:
        super().__init__(tokenizer, max_length, padding_side=padding_side, pad_to_multiple_of=pad_to_multiple_of)
        self.step_separator = step_separator

    def locate(self, rows: Sequence[Mapping[str, Any]]) -> tuple[dict[str, Any], list[list[int | None]]]:
        """For scoring rows without labels: the model's inputs, and where in them each row's steps end.

        No row is dropped. A step that is blank, or whose end is cut, has None for its position.
        """
        ids, ends = [], []
        counts: Counter[str] = Counter()
        for tokens in self._encoder.tokenize([self._text(row) for row in rows]):
            window, positions = self._fitted(tokens)
            window.count(len(tokens.ids), counts)
            ids.append(window.of(tokens.ids))
            ends.append(positions)
        count_and_warn(self._name, self.counts, counts)
        batch = self._inputs(ids)
        shifts = batch["attention_mask"].argmax(-1).tolist()
        return batch, [[end if end is None else end + by for end in row] for row, by in zip(ends, shifts, strict=True)]

    def _texts(self, row: Row) -> list[TextWithSpans] | None:
        return [self._text(row)] if {"prompt", "completions", "labels"} <= row.keys() else None

    def _text(self, row: Mapping[str, Any]) -> TextWithSpans:
        given = row.get("completions")
        steps = [] if given == [] else [as_text(step, "completions") for step in as_list(given, "completions")]
        return self._encoder.steps(as_content(row.get("prompt"), "prompt"), steps, self.step_separator, row)

    def _fitted(self, tokens: Tokens) -> tuple[Window, list[int | None]]:
        return fit_steps(tokens, self.max_length, self._encoder.bos_count(tokens.ids))

    def _kept(self, row: Row, tokens: list[Tokens], counts: Counter[str]) -> Row:
        if not tokens:
            self._already_fits(len(row["input_ids"]))
            return {"input_ids": row["input_ids"], "labels": as_list(row.get("labels"), "labels")}
        window, ends = self._fitted(tokens[0])
        ids = window.of(tokens[0].ids)
        labels = [IGNORE] * len(ids)
        for end, label in zip(ends, as_step_labels(row["labels"], len(ends)), strict=True):
            if end is not None:
                labels[end] = int(label)
        if all(end is None for end in ends):
            raise Dropped("no step ends within max_length")
        window.count(len(tokens[0].ids), counts)
        return {"input_ids": ids, "labels": labels}

    def _batch(self, rows: list[Row]) -> dict[str, Any]:
        labels = self._padder.pad([row["labels"] for row in rows], IGNORE)
        return self._inputs([row["input_ids"] for row in rows]) | {"labels": labels}

    def _inputs(self, ids: list[list[int]]) -> dict[str, Any]:
        return self._padder.inputs(ids, positions=self._padder.side == "left")
