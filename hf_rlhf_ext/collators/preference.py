"""Batches of preference pairs, in TRL's layout."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import datasets
import torch
from transformers import PreTrainedTokenizerBase

from ..data.encoding import make_labels
from ..data.errors import DataError, Dropped, RowError
from ..data.examples import PAIR_NUMBERS, Side, shared_length, split_pair
from ..data.messages import joined, trained_turns
from ..data.padding import IGNORE
from ..data.values import as_number
from ..records import Content, Row, Rows, TextWithSpans, Tokens
from .base import IDS, Collator

# The value that a row without the key gets; None where every row must have it.
_NUMBERS = {**PAIR_NUMBERS, "ref_chosen_logps": None, "ref_rejected_logps": None}
_SIDES = ("chosen", "rejected")
# Null in most rows. A mask is for an answer that holds a turn which is not trained, such as a tool's result.
OPTIONAL_COLUMNS = ("rejected_prompt_ids", "chosen_mask", "rejected_mask")
_PFPO_NAMES = {"reject": "rejected", "reject_prompt": "rejected_prompt"}


class DPOCollator(Collator):
    """Gives TRL's batch: `input_ids`, `attention_mask` and `completion_mask`, each (2B, T), chosen first.

    Rows hold `chosen`, `rejected` and an optional `prompt`, which `chosen_prompt` and `rejected_prompt` override for
    their side. `weight`, `margin`, `sft_weight` and TRL's reference log-probs become float tensors (B) where the rows
    have them. There are no `labels`, so that a stock `Trainer` cannot learn the rejected side.

    Args:
        extra_keys: More numeric columns to give as float tensors (B).
        padding_side: `right`, which TRL's trainer assumes, or `left`, which adds `position_ids`.
    """

    _formats = "chosen + rejected, with or without prompt"
    _prepared_column = "chosen_ids"
    _default_side = "right"

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int | None = None,
        *,
        extra_keys: Sequence[str] = (),
        padding_side: str | None = None,
        pad_to_multiple_of: int | None = None,
    ) -> None:
        super().__init__(tokenizer, max_length, padding_side=padding_side, pad_to_multiple_of=pad_to_multiple_of)
        self._extra_keys = (extra_keys,) if isinstance(extra_keys, str) else tuple(extra_keys)
        self._numbers = dict.fromkeys(self._extra_keys) | _NUMBERS

    def _texts(self, row: Row) -> list[TextWithSpans] | None:
        if "chosen" not in row or row.keys().isdisjoint(("rejected", "reject")):
            return None
        return [self._encoder.completion(*side, row) for side in _split(row)]

    def _conversations(self, row: Row) -> list[Content]:
        return [joined(*side) for side in _split(row)] if {"chosen", "rejected"} <= row.keys() else []

    def _kept(self, row: Row, tokens: list[Tokens], counts: Counter[str]) -> Row:
        for key in self._extra_keys:
            if key not in row and self._numbers[key] is None:
                raise RowError("is in extra_keys, but is missing or null", key)
        numbers = {key: float(as_number(row[key], key)) for key in self._numbers if key in row}
        if not tokens:
            self._already_fits(*(len(prompt) + len(answer) for prompt, answer in _sides(row)))
            return row | numbers
        return self._cut(row, tokens, counts) | numbers

    def _cut(self, row: Row, tokens: list[Tokens], counts: Counter[str]) -> Row:
        chosen, rejected = (side.ids for side in tokens)
        if chosen == rejected:
            raise Dropped("the two sides are the same")
        if not all(side.ranges for side in tokens):
            raise Dropped("a side has no answer")
        starts, shared = [side.ranges[0][0] for side in tokens], shared_length(chosen, rejected)
        first, second = _split(row)
        if first.prompt == second.prompt:
            # The answers may change how the prompt's end is tokenised, so the context is what both sides share.
            starts = [min(*starts, shared)] * 2
            windows = [self._window(chosen, starts[0], shared, max(len(chosen), len(rejected)))] * 2
        else:
            windows = [self._window(side.ids, start, start) for side, start in zip(tokens, starts, strict=True)]
        kept = [window.of(side.ids) for window, side in zip(windows, tokens, strict=True)]
        starts = [start - window.skip for start, window in zip(starts, windows, strict=True)]
        if kept[0] == kept[1] or any(start >= len(ids) for start, ids in zip(starts, kept, strict=True)):
            raise Dropped("the sides do not differ within max_length")
        cuts: Counter[str] = Counter()
        for window, side in zip(windows, tokens, strict=True):
            window.count(len(side.ids), cuts)
        counts.update(cuts.keys())  # a pair counts once
        prompts = [ids[:start] for ids, start in zip(kept, starts, strict=True)]
        answers = {"chosen_ids": kept[0][starts[0] :], "rejected_ids": kept[1][starts[1] :]}
        own = {"rejected_prompt_ids": prompts[1]} if prompts[0] != prompts[1] else {}
        for index, (name, (_, answer)) in enumerate(zip(_SIDES, (first, second), strict=True)):
            if isinstance(answer, list) and len(trained_turns(answer)) < len(answer):
                ids, ranges = tokens[index]
                labels = windows[index].of(make_labels(ids, [(0, ranges[0][1]), *ranges[1:]]))
                own[f"{name}_mask"] = [int(label != IGNORE) for label in labels[starts[index] :]]
        return {"prompt_ids": prompts[0]} | answers | own

    def _features(self, rows: Rows) -> dict[str, Any]:
        columns = rows.column_names if isinstance(rows, datasets.Dataset) else {key for row in rows for key in row}
        features = dict.fromkeys(["prompt_ids", "chosen_ids", "rejected_ids", *OPTIONAL_COLUMNS], IDS)
        return features | {key: datasets.Value("float64") for key in self._numbers if key in columns}

    def _batch(self, rows: list[Row]) -> dict[str, Any]:
        sides = [_sides(row)[side] for side in (0, 1) for row in rows]
        batch = self._padder.inputs([a + b for a, b in sides], positions=self._padder.side == "left")
        scored = [row.get(f"{name}_mask") or [1] * len(row[f"{name}_ids"]) for name in _SIDES for row in rows]
        # With no prompt at all, nothing predicts the answer's first token.
        masks = [[0, *([0] * len(prompt) + own)[1:]] for (prompt, _), own in zip(sides, scored, strict=True)]
        batch["completion_mask"] = self._padder.pad(masks, 0)
        for key, default in self._numbers.items():
            if key in self._extra_keys or any(key in row for row in rows):
                values = [row.get(key, default) for row in rows]
                if None in values:
                    raise DataError(f'{self._name}: "{key}" is in only some rows of this batch.')
                batch[key] = torch.tensor(values, dtype=torch.float32)
        return batch


def _split(row: Row) -> tuple[Side, Side]:
    return split_pair({_PFPO_NAMES.get(key, key): value for key, value in row.items()})


def _sides(row: Row) -> list[tuple[list[int], list[int]]]:
    prompt: list[int] = row.get("prompt_ids", [])
    own: list[int] = row.get("rejected_prompt_ids", prompt)
    return [(prompt, row["chosen_ids"]), (own, row["rejected_ids"])]
