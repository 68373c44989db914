"""Batches of preference pairs, in TRL's layout."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import datasets
import torch
from transformers import PreTrainedTokenizerBase

from ..data.encoding import make_labels
from ..data.errors import DataError, Dropped, RowError
from ..data.examples import PAIR_NUMBERS, Side, shared_length, split_pair
from ..data.messages import joined, trained_turns
from ..data.padding import IGNORE
from ..data.truncation import Window
from ..data.values import as_number
from ..records import Content, Row, Rows, TextWithSpans, Tokens
from .base import TOKEN_LIST, Batch, Collator, Features, column_names

_SIDES = ("chosen", "rejected")
_PFPO_NAMES = {"reject": "rejected", "reject_prompt": "rejected_prompt"}

# The columns with a number for each pair, and the value for a row that lacks it. With None, no row may lack it.
_NUMBER_DEFAULTS = {**PAIR_NUMBERS, "ref_chosen_logps": None, "ref_rejected_logps": None}

_TOKEN_COLUMNS = (
    "prompt_ids",
    "chosen_ids",
    "rejected_ids",
    # These are null in most prepared rows.
    "rejected_prompt_ids",  # where the rejected side has a prompt of its own
    "chosen_mask",  # where the answer holds a turn that is not scored, such as a tool's result
    "rejected_mask",
)


class _CutSide(NamedTuple):
    """One side of a pair, and how it is cut."""

    tokens: Tokens
    answer_start: int  # in the uncut ids
    window: Window

    @property
    def ids(self) -> list[int]:
        return self.window.of(self.tokens.ids)

    @property
    def prompt_length(self) -> int:
        """The number of tokens before the answer, after the cut."""
        return self.answer_start - self.window.skip

    def answer_mask(self) -> list[int]:
        """Return 1 for each kept token of the answer that is scored, and 0 for the turns of other speakers."""
        # The answer may start a token before its first marked range, so that range is extended to the left.
        (_, first_end), *later_ranges = self.tokens.ranges
        labels = self.window.of(make_labels(self.tokens.ids, [(0, first_end), *later_ranges]))
        return [int(label != IGNORE) for label in labels[self.prompt_length :]]


class DPOCollator(Collator):
    """Makes TRL's batches of pairs: `input_ids`, `attention_mask` and `completion_mask`, each (2 * batch, tokens).

    The chosen sides come first, and then the rejected sides in the same order. A batch has no `labels`, so that a stock
    `Trainer` fails on it and cannot learn the rejected sides.

    A row has `chosen`, `rejected` and an optional `prompt`. `chosen_prompt` and `rejected_prompt` give a side its own
    prompt. `weight`, `margin`, `sft_weight` and TRL's reference log-probs become float tensors, (batch,), if the rows
    have them.

    Args:
        tokenizer: The model's fast tokenizer.
        max_length: The most tokens in a side, with its prompt, or None for no limit.
        extra_keys: More numeric columns to give as float tensors, (batch,).
        padding_side: `right`, which is the default and what TRL's trainer assumes, or `left`, which adds
            `position_ids`.
        pad_to_multiple_of: Round the width of each batch up to a multiple of this.

    Example:
        >>> batch = DPOCollator(tokenizer, 256)([{"prompt": "The sky is", "chosen": " blue.", "rejected": " green."}])
    """

    _expected_columns = "chosen + rejected, with or without prompt"
    _prepared_column = "chosen_ids"
    _default_padding_side = "right"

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
        self._number_defaults = dict.fromkeys(self._extra_keys) | _NUMBER_DEFAULTS

    def _render(self, row: Row) -> list[TextWithSpans] | None:
        if "chosen" not in row or ("rejected" not in row and "reject" not in row):
            return None
        return [self._encoder.completion(side.prompt, side.answer, row) for side in _split_sides(row)]

    def _sampled_conversations(self, row: Row) -> list[Content]:
        if "chosen" not in row or "rejected" not in row:
            return []
        return [joined(side.prompt, side.answer) for side in _split_sides(row)]

    def _prepare_row(self, row: Row, tokens: list[Tokens], counts: Counter[str]) -> Row:
        for key in self._extra_keys:
            if key not in row and self._number_defaults[key] is None:
                raise RowError("is in extra_keys, but is missing or null", key)
        numbers = {key: float(as_number(row[key], key)) for key in self._number_defaults if key in row}
        if tokens:
            return self._cut_pair(row, tokens, counts) | numbers
        self._check_prepared_length(max(len(_prompt_ids(row, side)) + len(row[f"{side}_ids"]) for side in _SIDES))
        return row | numbers

    def _cut_pair(self, row: Row, tokens: list[Tokens], counts: Counter[str]) -> Row:
        """Cut both sides to `max_length`, and split each into the ids of its prompt and of its answer."""
        if tokens[0].ids == tokens[1].ids:
            raise Dropped("the two sides are the same")
        if not (tokens[0].ranges and tokens[1].ranges):
            raise Dropped("a side has no answer")

        sides = _split_sides(row)
        chosen, rejected = self._choose_cuts(tokens[0], tokens[1], share_prompt=sides[0].prompt == sides[1].prompt)
        if chosen.ids == rejected.ids or any(cut.prompt_length >= len(cut.ids) for cut in (chosen, rejected)):
            raise Dropped("the sides do not differ within max_length")

        cuts: Counter[str] = Counter()
        for cut in (chosen, rejected):
            cut.window.count(len(cut.tokens.ids), cuts)
        counts.update(cuts.keys())  # a pair counts once, even if both its sides are cut

        prepared = {
            "prompt_ids": chosen.ids[: chosen.prompt_length],
            "chosen_ids": chosen.ids[chosen.prompt_length :],
            "rejected_ids": rejected.ids[rejected.prompt_length :],
        }
        if rejected.ids[: rejected.prompt_length] != prepared["prompt_ids"]:
            prepared["rejected_prompt_ids"] = rejected.ids[: rejected.prompt_length]
        for name, side, cut in zip(_SIDES, sides, (chosen, rejected), strict=True):
            if isinstance(side.answer, list) and len(trained_turns(side.answer)) < len(side.answer):
                prepared[f"{name}_mask"] = cut.answer_mask()
        return prepared

    def _choose_cuts(self, chosen: Tokens, rejected: Tokens, *, share_prompt: bool) -> tuple[_CutSide, _CutSide]:
        chosen_start = chosen.ranges[0][0]
        rejected_start = rejected.ranges[0][0]
        if not share_prompt:
            return (
                _CutSide(chosen, chosen_start, self._choose_window(chosen.ids, chosen_start, chosen_start)),
                _CutSide(rejected, rejected_start, self._choose_window(rejected.ids, rejected_start, rejected_start)),
            )
        # An answer may change how the prompt's end is tokenised, so the prompt is only what both sides share.
        first_difference = shared_length(chosen.ids, rejected.ids)
        start = min(chosen_start, rejected_start, first_difference)
        # One window serves both sides, so they keep one prompt. It must reach the first token at which they differ.
        longest = max(len(chosen.ids), len(rejected.ids))
        window = self._choose_window(chosen.ids, start, needed_index=first_difference, length=longest)
        return _CutSide(chosen, start, window), _CutSide(rejected, start, window)

    def _prepared_features(self, rows: Rows) -> Features:
        features: Features = dict.fromkeys(_TOKEN_COLUMNS, TOKEN_LIST)
        columns = column_names(rows)
        return features | {key: datasets.Value("float64") for key in self._number_defaults if key in columns}

    def _build_batch(self, rows: list[Row]) -> Batch:
        sequences = []
        completion_masks = []
        for side in _SIDES:
            for row in rows:
                prompt = _prompt_ids(row, side)
                answer = row[f"{side}_ids"]
                mask = [0] * len(prompt) + (row.get(f"{side}_mask") or [1] * len(answer))
                sequences.append(prompt + answer)
                completion_masks.append([0, *mask[1:]])  # with no prompt, nothing predicts the answer's first token

        batch = self._padder.inputs(sequences, positions=self._padder.side == "left")
        batch["completion_mask"] = self._padder.pad(completion_masks, 0)
        for key, default in self._number_defaults.items():
            if key in self._extra_keys or any(key in row for row in rows):
                values = [row.get(key, default) for row in rows]
                if None in values:
                    raise DataError(f'{self._name}: "{key}" is in only some rows of this batch.')
                batch[key] = torch.tensor(values, dtype=torch.float32)
        return batch


def _split_sides(row: Row) -> tuple[Side, Side]:
    return split_pair({_PFPO_NAMES.get(key, key): value for key, value in row.items()})


def _prompt_ids(prepared: Row, side: str) -> list[int]:
    if side == "rejected" and "rejected_prompt_ids" in prepared:
        return prepared["rejected_prompt_ids"]
    return prepared.get("prompt_ids", [])
