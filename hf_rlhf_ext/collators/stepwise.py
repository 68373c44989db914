"""Batches with a label at the end of each step of a solution."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..data.errors import Dropped, add_and_tell
from ..data.messages import as_content
from ..data.tokens.padding import IGNORE
from ..data.tokens.truncation import Window, fit_steps
from ..data.values import as_list, as_step_labels, as_text
from ..records import Marked, Row, Tokens
from .base import Collator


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

        No row is dropped. A step that is blank, or whose end is cut, has None for its place.
        """
        ids, ends = [], []
        counts: Counter[str] = Counter()
        for tokens in self._encoder.tokenize([self._text(row) for row in rows]):
            window, places = self._fitted(tokens)
            window.count(len(tokens.ids), counts)
            ids.append(window.of(tokens.ids))
            ends.append(places)
        add_and_tell(self._name, self.counts, counts)
        batch = self._inputs(ids)
        shifts = batch["attention_mask"].argmax(-1).tolist()
        return batch, [[end if end is None else end + by for end in row] for row, by in zip(ends, shifts, strict=True)]

    def _texts(self, row: Row) -> list[Marked] | None:
        return [self._text(row)] if {"prompt", "completions", "labels"} <= row.keys() else None

    def _text(self, row: Mapping[str, Any]) -> Marked:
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
