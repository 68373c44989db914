"""Two ways in which `inspect` measures and shows rows: as plain text, or as a model's collator encodes them."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from datasets import Dataset

import hf_rlhf_ext

from ..data.errors import counted
from ..data.messages import calls_as_text, reasoning_of, trained_turns
from ..records import Message, Row

_COLLATORS = {
    "sft": "SFTCollator",
    "preference": "DPOCollator",
    "prompt": "PromptCollator",
    "value": "ValueCollator",
    "stepwise": "StepCollator",
    "spans": "SpanCollator",
}
_ANSWER_COLUMNS = ("text", "completion", "chosen", "rejected")
_TEXT_COLUMNS = ("prompt", "messages", "segments", "completions", *_ANSWER_COLUMNS)


class Piece(NamedTuple):
    text: str
    is_target: bool
    """Whether a model is trained on it."""


class Section(NamedTuple):
    """One line of a row as it is shown."""

    title: str
    pieces: list[Piece]


class TextView:
    """Needs no tokenizer, so the targets that it marks are whole columns and turns."""

    def measure(self, rows: Dataset) -> Iterator[str]:
        lengths = []
        for row in rows:
            sections = self.sections({name: value for name, value in row.items() if name in _TEXT_COLUMNS})
            lengths.append(sum(len(piece.text) for section in sections for piece in section.pieces))
        yield f"Characters: {_describe_lengths(lengths)}. Add --model for token lengths and what would be cut."

    def sections(self, row: Row) -> Iterator[Section]:
        for name, value in row.items():
            if name == "segments" and value:
                yield Section(name, [Piece(segment["text"], bool(segment["mask"])) for segment in value])
            elif name in ("messages", "prompt", *_ANSWER_COLUMNS) and isinstance(value, list):
                yield from self._chat_sections(name, value)
            elif name == "completions" and value:
                for number, step in enumerate(value, 1):
                    yield Section(f"step {number}", [Piece(step, is_target=False)])
            elif name == "labels" and isinstance(value, list):
                yield Section(name, [Piece(", ".join(map(str, value)), is_target=True)])
            elif value is not None:
                yield Section(name, [Piece(str(value), is_target=name in (*_ANSWER_COLUMNS, "label", "labels"))])

    def _chat_sections(self, column: str, messages: list[Message]) -> Iterator[Section]:
        for message in calls_as_text(messages):
            is_target = column != "prompt" and bool(trained_turns([message]))
            if reasoning := reasoning_of(message):
                yield Section(f"{column}, reasoning", [Piece(reasoning, is_target)])
            yield Section(f"{column}, {message['role']}", [Piece(message["content"], is_target)])


class TokenView:
    """Runs the collator for rows of `kind`, so its lengths, cuts and targets are exactly those of training."""

    def __init__(self, model: str, kind: str, max_length: int) -> None:
        from transformers import AutoTokenizer  # Imported here, so that `TextView` does not wait for it.

        self.kind = kind
        self.max_length = max_length
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.collator = getattr(hf_rlhf_ext, _COLLATORS[kind])(self.tokenizer, max_length)

    def measure(self, rows: Dataset) -> Iterator[str]:
        # First with no limit, for the rows' whole lengths.
        self.collator.max_length = None
        yield f"Tokens: {_describe_lengths([self._length(row) for row in self.collator.prepare(rows)])}"

        self.collator.max_length = self.max_length
        self.collator.counts.clear()
        try:
            kept = self.collator.prepare(rows)
        except ValueError:  # No row is left, and the counts say why.
            kept = []
        yield f"At max_length={self.max_length}: {counted(len(kept))} of {len(rows):,} kept"
        yield from [f"  {count:,} {what}" for what, count in self.collator.counts.items()] or ["  nothing is cut"]
        if self.kind == "sft" and len(kept):
            labels = np.concatenate([row["labels"] for row in kept])
            yield f"Targets: {(labels >= 0).sum():,} of {len(labels):,} tokens"

    def sections(self, row: Row) -> Iterator[Section]:
        try:
            batch = self.collator([row])
        except ValueError as error:
            yield Section("left out", [Piece(str(error), is_target=False)])
            return
        titles = ["chosen", "rejected"] if self.kind == "preference" else ["tokens"]
        for index, title in enumerate(titles):
            is_real = batch["attention_mask"][index].bool()
            ids = batch["input_ids"][index][is_real].tolist()
            targets = self._target_mask(batch)[index][is_real].tolist()
            pieces = []
            for is_target, run in groupby(zip(ids, targets, strict=True), key=lambda token: token[1]):
                pieces.append(Piece(self.tokenizer.decode([token_id for token_id, _ in run]), is_target))
            yield Section(title, pieces)
        if self.kind in ("value", "stepwise"):
            labels = batch["labels"] if self.kind == "value" else batch["labels"][batch["labels"] >= 0]
            yield Section("labels", [Piece(", ".join(f"{label:g}" for label in labels.tolist()), is_target=True)])

    def _target_mask(self, batch: Mapping[str, Any]) -> Any:
        """A boolean tensor like `input_ids`."""
        if self.kind == "preference":
            return batch["completion_mask"].bool()
        if self.kind in ("sft", "stepwise"):
            return batch["labels"] >= 0
        if self.kind == "spans":
            return batch["labels"] > 0  # Class 0 is "no span".
        return batch["input_ids"].new_zeros(batch["input_ids"].shape).bool()

    def _length(self, prepared: Row) -> int:
        """The tokens in a row, or in a pair's longer side."""
        if self.kind != "preference":
            return len(prepared["input_ids"])
        chosen_prompt = prepared["prompt_ids"]
        rejected_prompt = prepared["rejected_prompt_ids"] or chosen_prompt
        return max(len(chosen_prompt + prepared["chosen_ids"]), len(rejected_prompt + prepared["rejected_ids"]))


def _describe_lengths(lengths: list[int]) -> str:
    least, median, high, most = np.percentile(lengths, [0, 50, 95, 100]).round().astype(int)
    return f"least {least:,}, median {median:,}, 95th percentile {high:,}, most {most:,}"
