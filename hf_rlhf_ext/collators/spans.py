"""Batches with a label on each token of a completion, from the character spans that mark its faults."""

from collections import Counter
from contextlib import suppress
from typing import Any

from ..data.errors import Dropped, RowError
from ..data.messages import as_content, as_turns
from ..data.padding import IGNORE
from ..data.truncation import fit_spans
from ..data.values import as_spans
from ..records import Row, Rows, TextWithSpans, Tokens
from .value import StepCollator


class SpanCollator(StepCollator):
    """Gives `input_ids`, `attention_mask` and `labels` (B, T), for a token-classification model.

    Rows hold `prompt`, `completion` and `spans`, each with a `start`, an `end` and a `label`. A token of the completion
    gets 0, or if it holds a character of a span, the position of that span's label in `kinds`, counted from 1. Unless
    they are set, `kinds` are the labels that `prepare` first sees, in sorted order.
    """

    _formats = "prompt + completion + spans"
    kinds: list[str] | None = None

    def _features(self, rows: Rows) -> dict[str, Any]:
        self.kinds = self.kinds or kinds_in(rows)
        return super()._features(rows)

    def _texts(self, row: Row) -> list[TextWithSpans] | None:
        if not {"completion", "spans"} <= row.keys():
            return None
        text, ranges = _text_of(row), [(span["start"], span["end"]) for span in as_spans(row["spans"], _text_of(row))]
        return [self._encoder.spans(as_content(row.get("prompt", ""), "prompt"), text, ranges, row)]

    def _kept(self, row: Row, tokens: list[Tokens], counts: Counter[str]) -> Row:
        if not tokens:
            return super()._kept(row, tokens, counts)
        ids, (whole, *ranges) = fit_spans(tokens[0], self.max_length, self._encoder.bos_count(tokens[0].ids), counts)
        if not whole:
            raise Dropped("the completion is empty")
        labels, overlaps = [0 if token in whole else IGNORE for token in range(len(ids))], False
        # The shorter of two spans is written last, so that one inside another is not lost.
        for own, span in sorted(
            zip(ranges, as_spans(row["spans"], _text_of(row)), strict=True), key=lambda x: -len(x[0])
        ):
            if span["label"] not in (self.kinds or ()):
                raise RowError(
                    f"has the label {span['label']!r}, which is not among {self.kinds}; use prepare", "spans"
                )
            label = (self.kinds or []).index(span["label"]) + 1
            overlaps |= any(labels[token] not in (0, label) for token in own)
            labels[own.start : own.stop] = [label] * len(own)
        counts.update(["with spans of two kinds on one token, which gets the shorter one's"] * overlaps)
        return {"input_ids": ids, "labels": labels}


def kinds_in(*datasets: Rows) -> list[str]:
    """A row that can't be read is passed over here, and named when it is encoded."""
    kinds = set()
    for row in (row for rows in datasets for row in rows):
        with suppress(RowError, KeyError):
            kinds |= {span["label"] for span in as_spans(row["spans"], _text_of(row))}
    return sorted(kinds)


def _text_of(row: Row) -> str:
    return as_turns(as_content(row["completion"], "completion"), "assistant")[-1]["content"]
