"""Texts that each extend the one before, which is how PFPO spells masked segments."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from transformers import BatchEncoding, PreTrainedTokenizerBase

from ..data.errors import DataError
from ..data.tokens.encoding import token_range
from ..records import Marked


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
        places = [place for place, sequence in enumerate(row.sequence_ids) if sequence is not None]
        offsets = row.offsets[places[0] : places[-1] + 1] if places else []
        for start, end in folded(growing, masks, index).ranges:
            no_loss[index, places[slice(*token_range(offsets, start, end))]] = False
        no_loss[index, : [*row.attention_mask, 1].index(1) + 1] = True  # nothing predicts a row's first token
    return encoding, no_loss


def folded(growing: Sequence[str], masks: Sequence[int], index: Any) -> Marked:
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
    return Marked(growing[-1], ranges)
