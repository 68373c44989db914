"""PFPO's collators, with their arguments and batch keys, over our encoder. docs/migrating.md lists what differs."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from transformers import BatchEncoding, PreTrainedTokenizerBase

from ..collators import preference
from ..collators.base import count_and_warn
from ..data.encoding import Encoder, make_labels, token_range
from ..data.errors import DataError
from ..data.padding import IGNORE, Padder, pad_id_of
from ..data.truncation import choose_window
from ..records import Row, TextWithSpans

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
Rows = Sequence[Mapping[str, Any]]


class _Collator:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, max_seq_length: int, *, ignore_index: int = IGNORE) -> None:
        self.tokenizer, self.max_seq_length, self.ignore_index = tokenizer, max_seq_length, ignore_index
        self.counts: Counter[str] = Counter()
        self._encoder = Encoder(tokenizer)
        self._padder = Padder(pad_id_of(tokenizer), tokenizer.padding_side)

    def _set_padding(self, padding: str | bool) -> None:
        if padding not in ("longest", "max_length", True):
            raise DataError(f"padding={padding!r} is neither 'longest' nor 'max_length'.")
        self._padder = replace(self._padder, min_width=self.max_seq_length if padding == "max_length" else 0)

    def _encode(self, texts: list[TextWithSpans], *, labels: bool = True) -> tuple[BatchEncoding, list[list[int]]]:
        """The batch, with loss on the marked ranges; and where in it those after the first end, if not cut."""
        ids, targets, ends = [], [], []
        counts: Counter[str] = Counter()
        for row, ranges in self._encoder.tokenize(texts):
            prompt, needed = (ranges[0][0],) * 2 if ranges else (len(row) + 1, len(row) - 1)
            window = choose_window(len(row), prompt, needed, self.max_seq_length, self._encoder.bos_count(row))
            window.count(len(row), counts)
            ids.append(window.of(row))
            targets.append(window.of(make_labels(row, ranges)))
            ends.append([end for _, high in ranges[1:] if (end := window.position(high - 1)) is not None])
        count_and_warn(type(self).__name__, self.counts, counts)
        batch = BatchEncoding(self._padder.inputs(ids))
        if labels:
            padded = self._padder.pad(targets, IGNORE)
            batch["labels"] = padded.masked_fill(padded == IGNORE, self.ignore_index)
        shifts = batch["attention_mask"].argmax(-1).tolist()
        return batch, [[end + shift for end in row] for row, shift in zip(ends, shifts, strict=True)]


class _WholeTextPairs(preference.DPOCollator):
    def _render(self, row: Row) -> list[TextWithSpans]:
        return [_after_prompt(row, side, f"{side}_prompt") for side in ("chosen", "reject")]


class DPOCollatorWithExtraInputs(_Collator):
    """2B rows, chosen first, and a float tensor (B) for each of `extra_keys`."""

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
        # `_index` travels with each pair, to tell which are left.
        self._pairs = _WholeTextPairs(tokenizer, max_seq_length, extra_keys=["_index", *self.extra_keys])
        self._pairs._padder, self._pairs.counts = self._padder, self.counts

    def __call__(self, batch: Rows) -> BatchEncoding:
        rows = []
        for index, row in enumerate(batch):
            prompts = {key: row.get(key) or _cell(row, "prompt") for key in ("chosen_prompt", "reject_prompt")}
            own = {key: _cell(row, key) for key in ("index", "chosen", "reject", *self.extra_keys)}
            rows.append(prompts | own | {"_index": index})
        pairs = self._pairs(rows)
        kept = [rows[int(index)] for index in pairs["_index"]]
        labels = pairs["input_ids"].masked_fill(pairs["completion_mask"] == 0, self.ignore_index)
        prompt = [row[key] for key in ("chosen_prompt", "reject_prompt") for row in kept]
        meta = _meta(kept, "index", "chosen", "reject") | {"prompt": prompt}
        tensors = {key: pairs[key] for key in ("input_ids", "attention_mask", *self.extra_keys)}
        return BatchEncoding(tensors | {"labels": labels, "meta_data": meta})


class DPOCollator(DPOCollatorWithExtraInputs):
    """2B rows, chosen first."""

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
    """The chosen side alone."""

    def __call__(self, batch: Rows) -> BatchEncoding:
        result, _ = self._encode([_after_prompt(row, "chosen") for row in batch])
        result["meta_data"] = _meta(batch, "index", "prompt", "chosen", response="chosen") | _labels(batch)
        return result


class Trajectory2ValueCollator(_Collator):
    """`values` (B) are classes until a float is seen, and floats from then on."""

    _dtype = torch.long

    def __call__(self, batch: Rows) -> BatchEncoding:
        result, _ = self._encode([_after_prompt(row, "input") for row in batch])
        values = torch.tensor([_cell(row, "value") for row in batch])
        self._dtype = torch.float32 if values.is_floating_point() else self._dtype
        result["values"] = values.to(self._dtype)
        result["meta_data"] = _meta(batch, "index", "prompt", "input", response="input", label="value")
        return result


class StepEndingsCollator(_Collator):
    """`meta_data["ending"]` holds, for each row, the index of the last token of each non-blank line of the response."""

    def __call__(self, batch: Rows) -> BatchEncoding:
        result, ends = self._encode([_with_lines(row) for row in batch])
        meta = _meta(batch, "index", "prompt", "chosen", response="chosen") | _labels(batch)
        result["meta_data"] = meta | {"type": [None] * len(batch), "ending": ends}
        return result


class SFTFoldAttnMaskCollator(_Collator):
    """Each of `text_keys` holds the text so far; its mask is 0 where what it adds has no loss."""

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
        self.text_keys, self.text_masks = list(text_keys), list(text_masks)

    def __call__(self, batch: Rows) -> BatchEncoding:
        texts = {self.text_keys[0]: [_cell(row, self.text_keys[0]) for row in batch]}
        for before, key in pairwise(self.text_keys):
            texts[key] = [row.get(key) or text for row, text in zip(batch, texts[before], strict=True)]
        rows = zip(_meta(batch, "index")["index"], zip(*texts.values(), strict=True), strict=True)
        result, _ = self._encode([folded(growing, self.text_masks, index) for index, growing in rows])
        result["meta_data"] = _meta(batch, "index") | texts | _labels(batch)
        return result


class TextPromptCollator(_Collator):
    """Prompts to generate from. `extra_text_inputs` says for each further key whether to tokenise it."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        max_seq_length: int,
        padding: str | bool = "longest",
        extra_text_inputs: Mapping[str, bool] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(tokenizer, max_seq_length)
        self._set_padding(padding)
        self.extra_text_inputs = dict(extra_text_inputs or {})

    def __call__(self, batch: Rows) -> BatchEncoding:
        result = self._tokenized(batch, "input")
        for key, tokenize in self.extra_text_inputs.items():
            result[key] = self._tokenized(batch, key) if tokenize else _meta(batch, key)[key]
        result["meta_data"] = {"inputs": [row["input"] for row in batch]} | _meta(batch, "index")
        return result

    def _tokenized(self, batch: Rows, key: str) -> BatchEncoding:
        return self._encode([TextWithSpans(_cell(row, key), []) for row in batch], labels=False)[0]


def _cell(row: Mapping[str, Any], key: str) -> Any:
    if row.get(key) is None:
        raise DataError(f'The row with index {row.get("index")} has no "{key}"; its keys are {list(row)}.')
    return row[key]


def _meta(rows: Rows, *keys: str, **defaults: str) -> dict[str, list[Any]]:
    """A list for each key. Each of `defaults` names the key to repeat in rows that lack it."""
    meta = {key: [_cell(row, key) for row in rows] for key in keys}
    for key, other in defaults.items():
        meta[key] = [row[other] if row.get(key) is None else row[key] for row in rows]
    return meta


def _labels(rows: Rows) -> dict[str, list[Any]]:
    return {"label": [row.get("label") for row in rows]} if any("label" in row for row in rows) else {}


def _after_prompt(row: Mapping[str, Any], key: str, prompt_key: str = "prompt") -> TextWithSpans:
    return folded([_cell(row, prompt_key), _cell(row, key)], [0, 1], row.get("index"))


def _with_lines(row: Mapping[str, Any]) -> TextWithSpans:
    """The row's answer as the first range, then each non-blank line of its response."""
    text, ranges, *_ = _after_prompt(row, "chosen")
    response = row.get("response") or text[len(row["prompt"]) :]
    start = text.rfind(response)
    if start < 0:
        raise DataError(f'The row with index {row.get("index")} has a "response" that is no part of its "chosen".')
    # A response may hold the prompt too, which has no loss.
    lines = re.compile(r"\S(?:.*\S)?").finditer(text, max(start, len(row["prompt"])), start + len(response))
    return TextWithSpans(text, ranges + [line.span() for line in lines])


def iterative_mask(
    text_segment_list: Sequence[Sequence[str]],
    masks: Sequence[int],
    tokenizer: PreTrainedTokenizerBase,
    **tokenize_kwargs: Any,
) -> tuple[BatchEncoding, torch.Tensor | None]:
    """The encoding of the last segment's texts, and a mask that is true where there is no loss (None for one segment).

    Each segment is a list with every row's text so far.
    """
    if not masks or len(masks) != len(text_segment_list):
        raise DataError(f"There are {len(text_segment_list)} segments and {len(masks)} masks; each needs one.")
    if len(masks) > 1 and masks[0]:
        raise DataError("With several segments the first mask must be 0.")
    texts = list(text_segment_list[-1])
    if tokenizer.bos_token and all(text.startswith(tokenizer.bos_token) for text in texts):
        tokenize_kwargs.setdefault("add_special_tokens", False)
    encoding = tokenizer(texts, **tokenize_kwargs)
    if len(masks) == 1:
        return encoding, None
    no_loss = torch.ones(len(texts), max(map(len, encoding["input_ids"])), dtype=torch.bool)
    for index, growing in enumerate(zip(*text_segment_list, strict=True)):
        row = encoding.encodings[index]
        positions = [position for position, sequence in enumerate(row.sequence_ids) if sequence is not None]
        offsets = row.offsets[positions[0] : positions[-1] + 1] if positions else []
        for start, end in folded(growing, masks, index).ranges:
            no_loss[index, positions[slice(*token_range(offsets, start, end))]] = False
        no_loss[index, : [*row.attention_mask, 1].index(1) + 1] = True  # nothing predicts a row's first token
    return encoding, no_loss


def folded(growing: Sequence[str], masks: Sequence[int], index: Any) -> TextWithSpans:
    """The last of texts that each extend the one before, with what those of mask 1 add marked."""
    ranges = []
    for (before, text), mask in zip(pairwise(["", *growing]), masks, strict=True):
        if not isinstance(text, str) or not text.startswith(before):
            raise DataError(
                f"The row with index {index}: {text!r:.60} does not start with {before!r:.60}. "
                "Each text holds the whole of the one before it, prompt included."
            )
        if mask and len(text) > len(before):
            ranges.append((len(before), len(text)))
    return TextWithSpans(growing[-1], ranges)
