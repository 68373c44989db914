"""Batches for value models and process reward models: a label for each completion, or for each step."""

from collections import Counter
from collections.abc import Sequence

import datasets
import torch
from transformers import PreTrainedTokenizerBase

from ..data.encoding import RowLike
from ..data.errors import DataError, Dropped, RowError, count_and_warn
from ..data.messages import as_content
from ..data.padding import IGNORE
from ..data.truncation import Window, fit_steps, fit_whole
from ..data.values import Number, as_list, as_number, as_step_labels, as_text
from ..records import Row, Rows, TextWithSpans, Tokens
from .base import TOKEN_LIST, Batch, Collator, Features


class ValueCollator(Collator):
    """Makes batches for sequence classification: `input_ids` and `attention_mask`, and `labels`, which is (batch,).

    A row has `prompt`, `completion` and `label`. The labels are classes if all of a dataset's are booleans or integers
    from 0 up, and floats otherwise. `prepare` decides that from all rows. Without `prepare`, the first batch decides.

    Args:
        tokenizer: The model's fast tokenizer.
        max_length: The most tokens in a row, or None for no limit. A longer row loses the start of its prompt, and a
            long completion also loses its end.
        padding_side: `left`, which adds `position_ids`, or `right`. The default is the tokenizer's side.
        pad_to_multiple_of: Round the width of each batch up to a multiple of this.

    Example:
        >>> batch = ValueCollator(tokenizer, 256)([{"prompt": "2+2=", "completion": "4", "label": True}])
    """

    _expected_columns = "prompt + completion + label"
    _labels_are_classes: bool | None = None  # None until the first labels have been seen

    def _render(self, row: Row) -> list[TextWithSpans] | None:
        if not {"prompt", "completion", "label"} <= row.keys():
            return None
        prompt = as_content(row["prompt"], "prompt")
        completion = as_content(row["completion"], "completion")
        # Raw text gets no EOS, because it may be the start of a solution and not all of it.
        return [self._encoder.completion(prompt, completion, row, eos=False)]

    def _prepare_row(self, row: Row, tokens: list[Tokens], counts: Counter[str]) -> Row:
        label: Number = as_number(_raw_label(row), "label")
        if self._labels_are_classes is False:
            label = float(label)
        elif isinstance(label, bool):
            label = int(label)

        if not tokens:
            self._check_prepared_length(len(row["input_ids"]))
            return {"input_ids": row["input_ids"], "labels": label}
        if not tokens[0].ids:
            raise Dropped("the text is empty")
        bos_count = self._encoder.bos_count(tokens[0].ids)
        ids = fit_whole(tokens[0], self._encoder.closing, self.max_length, bos_count, counts)
        return {"input_ids": ids, "labels": label}

    def _prepared_features(self, rows: Rows) -> Features:
        if isinstance(rows, datasets.Dataset):  # do not read the texts just to see the labels
            rows = rows.select_columns([name for name in ("label", "labels") if name in rows.column_names])
        self._labels_are_classes = all(_is_class(_raw_label(row)) for row in rows)
        return {"input_ids": TOKEN_LIST, "labels": datasets.Value("int64" if self._labels_are_classes else "float64")}

    def _build_batch(self, rows: list[Row]) -> Batch:
        labels = [row["labels"] for row in rows]
        are_classes = all(map(_is_class, labels))
        if self._labels_are_classes and not are_classes:
            raise DataError(
                f"{self._name}: earlier labels were classes, but this batch has {labels}. "
                "Use collator.prepare(rows), which looks at every label before it decides."
            )
        self._labels_are_classes = are_classes
        batch = self._padder.inputs([row["input_ids"] for row in rows], positions=self._padder.side == "left")
        return batch | {"labels": torch.tensor(labels, dtype=torch.long if are_classes else torch.float32)}


def _raw_label(row: Row) -> object:
    """Return the `label` of a raw row, or the `labels` of a prepared one."""
    return row.get("labels") if row.get("label") is None else row["label"]


def _is_class(label: object) -> bool:
    try:
        number = as_number(label, "label")
    except RowError:  # a bad label is reported with its row, when that row is encoded
        return False
    return isinstance(number, int) and number >= 0


class StepCollator(Collator):
    """Makes batches for token classification: `input_ids`, `attention_mask` and `labels`, each (batch, tokens).

    A row has `prompt`, `completions`, which are the steps, and `labels`. Each label goes on the token that holds the
    last visible character of its step. A step that is blank, or whose end is cut, has no label.

    Args:
        tokenizer: The model's fast tokenizer.
        max_length: The most tokens in a row, or None for no limit.
        step_separator: What stands between two steps, and after a raw prompt that would touch the first step.
        padding_side: `left`, which adds `position_ids`, or `right`. The default is the tokenizer's side.
        pad_to_multiple_of: Round the width of each batch up to a multiple of this.

    Example:
        >>> row = {"prompt": "Add.", "completions": ["2+2=4", "4+1=6"], "labels": [True, False]}
        >>> batch = StepCollator(tokenizer, 256)([row])
    """

    _expected_columns = "prompt + completions + labels"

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

    def locate(self, rows: Sequence[RowLike]) -> tuple[Batch, list[list[int | None]]]:
        """Make a batch for scoring, and find where each step ends in it. No row is dropped.

        Args:
            rows: Rows with `prompt` and `completions`. They need no labels.

        Returns:
            The model's inputs, and for each row the position in those inputs of each step's last token. The position
            is None for a step that is blank, or whose end is cut.
        """
        sequences = []
        step_ends = []
        counts: Counter[str] = Counter()
        for tokens in self._encoder.tokenize([self._render_steps(row) for row in rows]):
            window, ends = self._fit(tokens)
            window.count(len(tokens.ids), counts)
            sequences.append(window.of(tokens.ids))
            step_ends.append(ends)
        count_and_warn(self._name, self.counts, counts)

        batch = self._pad_inputs(sequences)
        left_padding = batch["attention_mask"].argmax(-1).tolist()  # the position of each row's first real token
        return batch, [
            [None if end is None else end + padding for end in ends]
            for ends, padding in zip(step_ends, left_padding, strict=True)
        ]

    def _render(self, row: Row) -> list[TextWithSpans] | None:
        if not {"prompt", "completions", "labels"} <= row.keys():
            return None
        return [self._render_steps(row)]

    def _render_steps(self, row: RowLike) -> TextWithSpans:
        steps = []
        if row.get("completions") != []:  # a model's completion may have no steps, and `locate` drops no row
            steps = [as_text(step, "completions") for step in as_list(row.get("completions"), "completions")]
        return self._encoder.steps(as_content(row.get("prompt"), "prompt"), steps, self.step_separator, row)

    def _fit(self, tokens: Tokens) -> tuple[Window, list[int | None]]:
        return fit_steps(tokens, self.max_length, self._encoder.bos_count(tokens.ids))

    def _prepare_row(self, row: Row, tokens: list[Tokens], counts: Counter[str]) -> Row:
        if not tokens:
            self._check_prepared_length(len(row["input_ids"]))
            return {"input_ids": row["input_ids"], "labels": as_list(row.get("labels"), "labels")}

        window, step_ends = self._fit(tokens[0])
        ids = window.of(tokens[0].ids)
        labels = [IGNORE] * len(ids)
        step_labels = as_step_labels(row["labels"], len(step_ends))
        for end, label in zip(step_ends, step_labels, strict=True):
            if end is not None:
                labels[end] = int(label)
        if all(end is None for end in step_ends):
            raise Dropped("no step ends within max_length")
        if any(label == 0 for label in step_labels) and 0 not in labels:
            # What is left would pass for a correct solution.
            raise Dropped("its first wrong step is blank, or ends past max_length")
        window.count(len(tokens[0].ids), counts)
        return {"input_ids": ids, "labels": labels}

    def _build_batch(self, rows: list[Row]) -> Batch:
        labels = self._padder.pad([row["labels"] for row in rows], IGNORE)
        return self._pad_inputs([row["input_ids"] for row in rows]) | {"labels": labels}

    def _pad_inputs(self, sequences: list[list[int]]) -> Batch:
        return self._padder.inputs(sequences, positions=self._padder.side == "left")
