"""Batches with a label on each token of a completion, from the spans of characters that mark its faults."""

from collections import Counter
from contextlib import suppress

from ..data.errors import Dropped, RowError
from ..data.messages import as_content, as_turns
from ..data.padding import IGNORE
from ..data.truncation import fit_spans
from ..data.values import LabelledSpan, as_spans
from ..records import Row, Rows, TextWithSpans, Tokens
from .base import Features
from .value import StepCollator

_NO_FAULT = 0  # the class of a token that is in no span


class SpanCollator(StepCollator):
    """Makes batches for token classification: `input_ids`, `attention_mask` and `labels`, each (batch, tokens).

    A row has `prompt`, `completion` and `spans`. Each span has a `start` and an `end`, in characters of the completion,
    and a `label`. A token that holds a character of a span gets that span's class. The completion's other tokens get
    class 0, and the prompt has no labels. Where spans overlap, the shorter one wins.

    The arguments are those of `StepCollator`.

    Attributes:
        kinds: The spans' labels. A label's class is its position in this list, counted from 1. Unless it is set, the
            list holds the labels of the first rows that are given to `prepare`, in sorted order.

    Example:
        >>> row = {"prompt": "2+2?", "completion": "It is 5.", "spans": [{"start": 6, "end": 7, "label": "wrong"}]}
        >>> collator = SpanCollator(tokenizer, 256)
        >>> batch = collator(list(collator.prepare([row])))
    """

    _expected_columns = "prompt + completion + spans"
    kinds: list[str] | None = None

    def _prepared_features(self, rows: Rows) -> Features:
        self.kinds = self.kinds or kinds_in(rows)
        return super()._prepared_features(rows)

    def _render(self, row: Row) -> list[TextWithSpans] | None:
        if not {"completion", "spans"} <= row.keys():
            return None
        ranges = [(span["start"], span["end"]) for span in _parse_spans(row)]
        prompt = as_content(row.get("prompt", ""), "prompt")
        return [self._encoder.spans(prompt, _completion_text(row), ranges, row)]

    def _prepare_row(self, row: Row, tokens: list[Tokens], counts: Counter[str]) -> Row:
        if not tokens:
            return super()._prepare_row(row, tokens, counts)
        bos_count = self._encoder.bos_count(tokens[0].ids)
        ids, (completion, *span_positions) = fit_spans(tokens[0], self.max_length, bos_count, counts)
        if not completion:
            raise Dropped("the completion is empty")

        labels = [_NO_FAULT if position in completion else IGNORE for position in range(len(ids))]
        has_conflict = False
        # The longest span is written first, so that a span inside another is not lost.
        spans = zip(span_positions, _parse_spans(row), strict=True)
        for positions, span in sorted(spans, key=lambda pair: len(pair[0]), reverse=True):
            span_class = self._find_class(span["label"])
            if any(labels[position] not in (_NO_FAULT, span_class) for position in positions):
                has_conflict = True
            labels[positions.start : positions.stop] = [span_class] * len(positions)
        if has_conflict:
            counts["with spans of two kinds on one token, which gets the shorter span's label"] += 1
        return {"input_ids": ids, "labels": labels}

    def _find_class(self, label: str) -> int:
        if not self.kinds or label not in self.kinds:
            raise RowError(f"has the label {label!r}, which is not among {self.kinds}; use prepare", "spans")
        return self.kinds.index(label) + 1


def kinds_in(*datasets: Rows) -> list[str]:
    """Return the labels of all the spans in `datasets`, in sorted order."""
    kinds = set()
    for rows in datasets:
        for row in rows:
            with suppress(RowError, KeyError):  # a bad row is reported when it is encoded
                kinds |= {span["label"] for span in _parse_spans(row)}
    return sorted(kinds)


def _parse_spans(row: Row) -> list[LabelledSpan]:
    return as_spans(row["spans"], _completion_text(row))


def _completion_text(row: Row) -> str:
    return as_turns(as_content(row["completion"], "completion"), "assistant")[-1]["content"]
