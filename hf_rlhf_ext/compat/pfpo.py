"""PFPO's collators, with their arguments and batch keys, built on our encoder. docs/migrating.md lists what differs.

In PFPO's rows, each text includes its prompt, and each row has an `index`. No EOS is added. Each batch has
`input_ids`, `attention_mask` and `meta_data`, which holds lists of the rows' own values.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from tokenizers import Encoding
from transformers import BatchEncoding, PreTrainedTokenizerBase

from ..collators import preference
from ..data.encoding import Encoder, RowLike, make_labels, token_range
from ..data.errors import DataError, count_and_warn
from ..data.padding import IGNORE, Padder, pad_id_of
from ..data.truncation import Window, choose_window
from ..records import Row, TextWithSpans, Tokens

__all__ = [
    "DPOCollator",
    "DPOCollatorWithExtraInputs",
    "DPODataSFTCollator",
    "SFTFoldAttnMaskCollator",
    "StepEndingsCollator",
    "TextPromptCollator",
    "Trajectory2ValueCollator",
    "iterative_mask",
]

Rows = Sequence[RowLike]
MetaData = dict[str, list[object]]

_NONBLANK_LINE = re.compile(r"\S(?:.*\S)?")  # without the whitespace around it


class _Encoded(NamedTuple):
    batch: BatchEncoding
    range_ends: list[list[int]]  # for each row, the last position of each range after its first, unless that is cut


class _Collator:
    """What PFPO's collators share.

    Args:
        tokenizer: The model's fast tokenizer.
        max_seq_length: The most tokens in a row.
        ignore_index: The label of the tokens that have no loss.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, max_seq_length: int, *, ignore_index: int = IGNORE) -> None:
        self.tokenizer = tokenizer
        self.max_seq_length = max_seq_length
        self.ignore_index = ignore_index
        self.counts: Counter[str] = Counter()
        self._encoder = Encoder(tokenizer)
        self._padder = Padder(pad_id_of(tokenizer), tokenizer.padding_side)

    def _set_padding(self, padding: str | bool) -> None:
        if padding not in ("longest", "max_length", True):
            raise DataError(f"padding={padding!r} is neither 'longest' nor 'max_length'.")
        if padding == "max_length":
            self._padder = replace(self._padder, min_width=self.max_seq_length)

    def _encode(self, texts: list[TextWithSpans], *, with_labels: bool = True) -> _Encoded:
        """Tokenise, cut and pad `texts`. The labels put loss on the marked ranges."""
        sequences = []
        labels = []
        range_ends = []
        counts: Counter[str] = Counter()
        for tokens in self._encoder.tokenize(texts):
            window = self._choose_window(tokens)
            window.count(len(tokens.ids), counts)
            sequences.append(window.of(tokens.ids))
            labels.append(window.of(make_labels(tokens.ids, tokens.ranges)))
            ends = [window.position(end - 1) for _, end in tokens.ranges[1:]]
            range_ends.append([end for end in ends if end is not None])
        count_and_warn(type(self).__name__, self.counts, counts)

        batch = BatchEncoding(self._padder.inputs(sequences))
        if with_labels:
            padded = self._padder.pad(labels, IGNORE)
            batch["labels"] = padded.masked_fill(padded == IGNORE, self.ignore_index)
        left_padding = batch["attention_mask"].argmax(-1).tolist()  # the position of each row's first real token
        shifted = [[end + padding for end in ends] for ends, padding in zip(range_ends, left_padding, strict=True)]
        return _Encoded(batch, shifted)

    def _choose_window(self, tokens: Tokens) -> Window:
        length = len(tokens.ids)
        bos_count = self._encoder.bos_count(tokens.ids)
        if tokens.ranges:  # keep the first target
            first_target = tokens.ranges[0][0]
            return choose_window(length, first_target, first_target, self.max_seq_length, bos_count)
        # The whole row is a prompt, so keep its end.
        return choose_window(length, length + 1, length - 1, self.max_seq_length, bos_count)


class _WholeTextPairs(preference.DPOCollator):
    """Our `DPOCollator`, for sides that include their prompt and get no EOS. It pads and counts as its owner."""

    def __init__(self, owner: _Collator, extra_keys: Sequence[str]) -> None:
        super().__init__(owner.tokenizer, owner.max_seq_length, extra_keys=extra_keys)
        self._padder = owner._padder
        self.counts = owner.counts

    def _render(self, row: Row) -> list[TextWithSpans]:
        return [_mark_after_prompt(row, side, prompt_key=f"{side}_prompt") for side in ("chosen", "reject")]


class DPOCollatorWithExtraInputs(_Collator):
    """Makes batches of pairs, (2 * batch, tokens), with the chosen sides first and with `labels` for both sides.

    A row has `index`, `prompt`, `chosen` and `reject`. `chosen_prompt` and `reject_prompt` give a side its own prompt.

    Args:
        tokenizer: The model's fast tokenizer.
        max_seq_length: The most tokens in a side.
        padding: `longest` pads to the batch's longest row, and `max_length` to `max_seq_length`.
        extra_keys: Numeric columns to give as float tensors, (batch,).
        ignore_index: The label of the tokens that have no loss.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        max_seq_length: int,
        padding: str | bool = "longest",
        extra_keys: Sequence[str] | None = None,
        *,
        ignore_index: int = IGNORE,
    ) -> None:
        super().__init__(tokenizer, max_seq_length, ignore_index=ignore_index)
        self._set_padding(padding)
        self.extra_keys = list(extra_keys or ())
        # A pair's place in the batch travels with it as `_index`, which shows afterwards which pairs were dropped.
        self._pairs = _WholeTextPairs(self, extra_keys=["_index", *self.extra_keys])

    def __call__(self, batch: Rows) -> BatchEncoding:
        rows = []
        for index, row in enumerate(batch):
            prompts = {key: row.get(key) or _require(row, "prompt") for key in ("chosen_prompt", "reject_prompt")}
            columns = {key: _require(row, key) for key in ("index", "chosen", "reject", *self.extra_keys)}
            rows.append(prompts | columns | {"_index": index})
        pairs = self._pairs(rows)

        kept = [rows[int(index)] for index in pairs["_index"]]
        meta_data = _collect(kept, "index", "chosen", "reject")
        meta_data["prompt"] = [row[key] for key in ("chosen_prompt", "reject_prompt") for row in kept]
        tensors = {key: pairs[key] for key in ("input_ids", "attention_mask", *self.extra_keys)}
        labels = pairs["input_ids"].masked_fill(pairs["completion_mask"] == 0, self.ignore_index)
        return BatchEncoding(tensors | {"labels": labels, "meta_data": meta_data})


class DPOCollator(DPOCollatorWithExtraInputs):
    """`DPOCollatorWithExtraInputs` with no `extra_keys`."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        max_seq_length: int,
        padding: str | bool = "longest",
        *,
        ignore_index: int = IGNORE,
    ) -> None:
        super().__init__(tokenizer, max_seq_length, padding, ignore_index=ignore_index)


class DPODataSFTCollator(_Collator):
    """Makes SFT batches from the chosen sides of pairs. A row has `index`, `prompt` and `chosen`."""

    def __call__(self, batch: Rows) -> BatchEncoding:
        result = self._encode([_mark_after_prompt(row, "chosen") for row in batch]).batch
        result["meta_data"] = _collect(batch, "index", "prompt", "chosen", response="chosen") | _collect_labels(batch)
        return result


class Trajectory2ValueCollator(_Collator):
    """Makes batches with `values`, (batch,). A row has `index`, `prompt`, `input` (the whole text) and `value`.

    The values are classes until a float has been seen, and floats from then on.
    """

    _values_dtype = torch.long

    def __call__(self, batch: Rows) -> BatchEncoding:
        result = self._encode([_mark_after_prompt(row, "input") for row in batch]).batch
        values = torch.tensor([_require(row, "value") for row in batch])
        if values.is_floating_point():
            self._values_dtype = torch.float32
        result["values"] = values.to(self._values_dtype)
        result["meta_data"] = _collect(batch, "index", "prompt", "input", response="input", label="value")
        return result


class StepEndingsCollator(_Collator):
    """Makes SFT batches that also say where each step ends. A row has `index`, `prompt` and `chosen`.

    `meta_data["ending"]` holds, for each row, the position of the last token of each non-blank line of the response.
    """

    def __call__(self, batch: Rows) -> BatchEncoding:
        result, line_ends = self._encode([_mark_lines(row) for row in batch])
        meta_data = _collect(batch, "index", "prompt", "chosen", response="chosen") | _collect_labels(batch)
        result["meta_data"] = {**meta_data, "type": [None] * len(batch), "ending": line_ends}
        return result


class SFTFoldAttnMaskCollator(_Collator):
    """Makes SFT batches from texts that grow step by step, with loss on only some of the steps.

    Args:
        tokenizer: The model's fast tokenizer.
        max_seq_length: The most tokens in a row.
        text_keys: The columns of the texts. Each text starts with the whole of the one before it. A row that lacks a
            later text repeats the one before.
        text_masks: For each text, 1 if the part that it adds has loss, and otherwise 0.
        ignore_index: The label of the tokens that have no loss.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        max_seq_length: int,
        text_keys: Sequence[str],
        text_masks: Sequence[int],
        *,
        ignore_index: int = IGNORE,
    ) -> None:
        super().__init__(tokenizer, max_seq_length, ignore_index=ignore_index)
        if not text_keys or len(text_keys) != len(text_masks):
            raise DataError(f"There are {len(text_keys)} text_keys and {len(text_masks)} text_masks; each needs one.")
        self.text_keys = list(text_keys)
        self.text_masks = list(text_masks)

    def __call__(self, batch: Rows) -> BatchEncoding:
        texts = {self.text_keys[0]: [_require(row, self.text_keys[0]) for row in batch]}
        for previous_key, key in pairwise(self.text_keys):
            texts[key] = [row.get(key) or previous for row, previous in zip(batch, texts[previous_key], strict=True)]
        meta_data = _collect(batch, "index")

        texts_by_row = zip(*texts.values(), strict=True)
        marked = [
            _mark_additions(growing, self.text_masks, index)
            for growing, index in zip(texts_by_row, meta_data["index"], strict=True)
        ]
        result = self._encode(marked).batch
        result["meta_data"] = meta_data | texts | _collect_labels(batch)
        return result


class TextPromptCollator(_Collator):
    """Makes batches of prompts to generate from, with no `labels`. A row has `index` and `input`.

    Args:
        tokenizer: The model's tokenizer.
        max_seq_length: The most tokens in a prompt. A longer prompt loses its start.
        padding: `longest` pads to the batch's longest row, and `max_length` to `max_seq_length`.
        extra_text_inputs: More columns to put in the batch, each with whether to tokenise it.
        **kwargs: Accepted as in PFPO, with no effect.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        max_seq_length: int,
        padding: str | bool = "longest",
        extra_text_inputs: Mapping[str, bool] | None = None,
        **kwargs: object,
    ) -> None:
        super().__init__(tokenizer, max_seq_length)
        self._set_padding(padding)
        self.extra_text_inputs = dict(extra_text_inputs or {})

    def __call__(self, batch: Rows) -> BatchEncoding:
        result = self._tokenize_column(batch, "input")
        for key, is_tokenised in self.extra_text_inputs.items():
            result[key] = self._tokenize_column(batch, key) if is_tokenised else _collect(batch, key)[key]
        result["meta_data"] = {"inputs": [row["input"] for row in batch]} | _collect(batch, "index")
        return result

    def _tokenize_column(self, batch: Rows, key: str) -> BatchEncoding:
        return self._encode([TextWithSpans(_require(row, key), []) for row in batch], with_labels=False).batch


def iterative_mask(
    text_segment_list: Sequence[Sequence[str]],
    masks: Sequence[int],
    tokenizer: PreTrainedTokenizerBase,
    **tokenize_kwargs: object,
) -> tuple[BatchEncoding, torch.Tensor | None]:
    """Tokenise texts that grow segment by segment, and find the tokens that have no loss.

    Args:
        text_segment_list: For each segment, a list with every row's text so far.
        masks: For each segment, 1 if the part that it adds has loss, and otherwise 0.
        tokenizer: The model's fast tokenizer.
        **tokenize_kwargs: Passed on to the tokenizer.

    Returns:
        The encoding of the last segment's texts, and a mask, (batch, tokens), that is True where there is no loss. The
        mask is None if there is only one segment.
    """
    if not masks or len(masks) != len(text_segment_list):
        raise DataError(f"There are {len(text_segment_list)} segments and {len(masks)} masks; each needs one.")
    if len(masks) > 1 and masks[0]:
        raise DataError("With several segments the first mask must be 0.")
    texts = list(text_segment_list[-1])
    if tokenizer.bos_token and all(text.startswith(tokenizer.bos_token) for text in texts):
        tokenize_kwargs.setdefault("add_special_tokens", False)  # the texts have their BOS already
    encoding = tokenizer(texts, **tokenize_kwargs)
    if len(masks) == 1:
        return encoding, None

    no_loss = torch.ones(len(texts), max(map(len, encoding["input_ids"])), dtype=torch.bool)
    for index, growing in enumerate(zip(*text_segment_list, strict=True)):
        row = encoding.encodings[index]
        for start, end in _mark_additions(growing, masks, index).ranges:
            no_loss[index, _find_positions(row, start, end)] = False
        first_real_token = [*row.attention_mask, 1].index(1)
        no_loss[index, : first_real_token + 1] = True  # nothing predicts a row's first token
    return encoding, no_loss


def _find_positions(row: Encoding, start: int, end: int) -> list[int]:
    """Return the positions of the tokens that hold any of the characters from `start` up to `end`."""
    # Padding and added special tokens belong to no sequence, and their offsets mean nothing.
    text_positions = [position for position, sequence in enumerate(row.sequence_ids) if sequence is not None]
    offsets = row.offsets[text_positions[0] : text_positions[-1] + 1] if text_positions else []
    first, stop = token_range(offsets, start, end)
    return text_positions[first:stop]


def _mark_additions(growing: Sequence[str], masks: Sequence[int], row_index: object) -> TextWithSpans:
    """Return the last of texts that each extend the one before, and mark what the texts with mask 1 add."""
    ranges = []
    for (previous, text), mask in zip(pairwise(["", *growing]), masks, strict=True):
        if not isinstance(text, str) or not text.startswith(previous):
            raise DataError(
                f"The row with index {row_index}: {text!r:.60} does not start with {previous!r:.60}. "
                "Each text holds the whole of the one before it, prompt included."
            )
        if mask and len(text) > len(previous):
            ranges.append((len(previous), len(text)))
    return TextWithSpans(growing[-1], ranges)


def _mark_after_prompt(row: RowLike, key: str, prompt_key: str = "prompt") -> TextWithSpans:
    """Return the text in the column `key`, with all that follows its prompt marked."""
    return _mark_additions([_require(row, prompt_key), _require(row, key)], [0, 1], row.get("index"))


def _mark_lines(row: RowLike) -> TextWithSpans:
    """Return the row's `chosen` text. Its first range is the answer, and the others are the response's lines."""
    chosen = _mark_after_prompt(row, "chosen")
    prompt_length = len(row["prompt"])
    response = row.get("response") or chosen.text[prompt_length:]
    start = chosen.text.rfind(response)
    if start < 0:
        raise DataError(f'The row with index {row.get("index")} has a "response" that is no part of its "chosen".')
    # A response may include the prompt, which has no loss.
    lines = _NONBLANK_LINE.finditer(chosen.text, max(start, prompt_length), start + len(response))
    return TextWithSpans(chosen.text, chosen.ranges + [line.span() for line in lines])


def _require(row: RowLike, key: str) -> Any:
    if row.get(key) is None:
        raise DataError(f'The row with index {row.get("index")} has no "{key}"; its keys are {list(row)}.')
    return row[key]


def _collect(rows: Rows, *keys: str, **fallbacks: str) -> MetaData:
    """Return a list of the rows' values for each key.

    Args:
        *keys: Keys that every row must have.
        **fallbacks: Optional keys, each with the key whose value stands in where a row lacks it.
    """
    meta_data = {key: [_require(row, key) for row in rows] for key in keys}
    for key, fallback in fallbacks.items():
        meta_data[key] = [row[fallback] if row.get(key) is None else row[key] for row in rows]
    return meta_data


def _collect_labels(rows: Rows) -> MetaData:
    if not any("label" in row for row in rows):
        return {}
    return {"label": [row.get("label") for row in rows]}
