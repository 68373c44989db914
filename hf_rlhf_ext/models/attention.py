"""Attention for a packed sequence, in which each token must see only the keys of its own row."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import pad, scaled_dot_product_attention

_FEW_QUERIES = 256
_MOST_QUERIES = 2048


class AttentionRule(NamedTuple):
    """How one layer turns its queries and keys into attention weights."""

    scale: float | None = None
    window: int | None = None
    """A token sees this many keys at most, its own included."""
    sinks: Tensor | None = None
    """(heads): one more logit in each softmax, which takes up weight and has no value. GPT-OSS has these."""
    softcap: float | None = None
    """Each logit z becomes softcap × tanh(z / softcap), as in Gemma 2."""

    @property
    def fits_sdpa(self) -> bool:
        return self.sinks is None and self.softcap is None

    def is_plain_causal(self, tokens: int) -> bool:
        """Whether a row of that many tokens needs no more than `scaled_dot_product_attention(is_causal=True)`."""
        return self.fits_sdpa and (self.window is None or tokens <= self.window)


class Segment(NamedTuple):
    """The tokens that one row added to a packed sequence. The sequence is its segments, one after another."""

    keys: list[int]
    """The index in the sequence of each of the row's tokens, its shared prefix included."""
    queries: int
    """How many of those, at the end, the row added."""


class RowByRowAttention:
    """For a CPU, where calls are cheap and arithmetic is not: one call for each segment, with no padding."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self._query_counts = [segment.queries for segment in segments]
        self._key_counts = [len(segment.keys) for segment in segments]
        self._keys = torch.tensor([index for segment in segments for index in segment.keys], device="cpu")

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        """All tensors are (1, heads, packed tokens, head size)."""
        queries = query.split(self._query_counts, 2)
        keys = key.index_select(2, self._keys).split(self._key_counts, 2)
        values = value.index_select(2, self._keys).split(self._key_counts, 2)
        outputs = [attend_after_prefix(*row, rule) for row in zip(queries, keys, values, strict=True)]
        # Join them token-major, which is the layout that the model asks for next.
        return torch.cat([output.transpose(1, 2) for output in outputs], 1).transpose(1, 2)


def attend_after_prefix(query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
    """Causal attention on a CPU, where the queries belong to the last tokens of the keys."""
    if rule.is_plain_causal(key.shape[2]):
        return _causal_after_prefix(query, key, value, rule.scale)

    # Take the queries in blocks, each with only the keys that lie in its windows.
    outputs = []
    start = key.shape[2] - query.shape[2]
    for block in query.split(_FEW_QUERIES, 2):
        end = start + block.shape[2]
        first_key = 0 if rule.window is None else max(start + 1 - rule.window, 0)
        bias = causal_bias(block.shape[2], end - first_key, rule.window, like=value)
        outputs.append(attend_with_bias(block, key[:, :, first_key:end], value[:, :, first_key:end], bias, rule))
        start = end
    return torch.cat(outputs, 2)


def _causal_after_prefix(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    count = query.shape[2]
    prefix = key.shape[2] - count
    attend = partial(scaled_dot_product_attention, scale=scale, enable_gqa=True)
    if not prefix or count > max(prefix, _FEW_QUERIES):
        # With a mask, a CPU computes the masked half too. Blank queries for the prefix cost less than that.
        return attend(pad(query, (0, 0, prefix, 0)), key, value, is_causal=True)[:, :, prefix:]
    if count > _MOST_QUERIES:  # a CPU writes the mask out, so bound its size
        early = slice(None, -_MOST_QUERIES)
        first = _causal_after_prefix(query[:, :, early], key[:, :, early], value[:, :, early], scale)
        last = _causal_after_prefix(query[:, :, -_MOST_QUERIES:], key, value, scale)
        return torch.cat([first, last], 2)
    mask = causal_lower_right(0, 0)  # given its lengths, it would allocate a tensor of that size
    mask.seq_len_q = count
    mask.seq_len_kv = count + prefix
    return attend(query, key, value, mask)


class PaddedAttention:
    """For an accelerator, where each call costs a launch: one call for all segments.

    The rows are gathered into a batch that is padded on the right. Under a causal mask no token sees that padding, so
    plain causal attention needs no mask tensor, and FlashAttention can take it. The outputs of the padding and of each
    row's shared prefix are dropped.
    """

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self._rows = len(segments)
        self._width = max(len(segment.keys) for segment in segments)
        queries: list[int] = []
        keys: list[int] = []
        outputs: list[int] = []
        for segment in segments:
            prefix = len(segment.keys) - segment.queries
            padding = [0] * (self._width - len(segment.keys))  # any valid index will do
            first_query = len(outputs)
            outputs += range(len(keys) + prefix, len(keys) + len(segment.keys))
            queries += [*[0] * prefix, *range(first_query, len(outputs)), *padding]
            keys += [*segment.keys, *padding]
        uploaded = torch.tensor([*queries, *keys, *outputs], device=device)
        self._queries, self._keys, self._outputs = uploaded.split([len(queries), len(keys), len(outputs)])
        self._biases: dict[int | None, Tensor] = {}
        """By window. All layers with one window share a bias."""

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        """All tensors are (1, heads, packed tokens, head size)."""
        repeats = query.shape[1] // key.shape[1]
        if repeats > 1 and rule.fits_sdpa:  # with a mask, or before Ampere, no fast kernel takes shared heads
            key = key.repeat_interleave(repeats, 1)
            value = value.repeat_interleave(repeats, 1)
        rows = self._as_rows(query, self._queries), self._as_rows(key, self._keys), self._as_rows(value, self._keys)
        if rule.is_plain_causal(self._width):
            output = scaled_dot_product_attention(*rows, is_causal=True, scale=rule.scale)
        else:
            if rule.window not in self._biases:
                self._biases[rule.window] = causal_bias(self._width, self._width, rule.window, like=value)
            output = attend_with_bias(*rows, self._biases[rule.window].to(value.device), rule)
        by_token = output.transpose(1, 2).flatten(0, 1)
        return by_token.index_select(0, self._outputs.to(output.device)).unsqueeze(0).transpose(1, 2)

    def _as_rows(self, states: Tensor, indices: Tensor) -> Tensor:
        """From (1, heads, packed tokens, head size) to (rows, heads, width, head size)."""
        by_token = states.squeeze(0).transpose(0, 1).index_select(0, indices.to(states.device))
        return by_token.unflatten(0, (self._rows, self._width)).transpose(1, 2)


def causal_bias(queries: int, keys: int, window: int | None, *, like: Tensor) -> Tensor:
    """(queries, keys): 0 where a query sees a key, and -inf elsewhere. The queries are those of the last keys."""
    prefix = keys - queries
    hidden = like.new_full((queries, keys), -torch.inf)
    later_keys = hidden.triu(prefix + 1)
    return later_keys if window is None else later_keys + hidden.tril(prefix - window)


def attend_with_bias(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, rule: AttentionRule) -> Tensor:
    """Attention in which `bias` alone says which keys a query sees. It must already allow for `rule.window`.

    Args:
        query: (rows, heads, queries, head size)
        key, value: (rows, key heads, keys, head size). Several query heads may share a key head.
        bias: (queries, keys), or (rows, 1, 1, keys) if there is one query a row.
    """
    rows, heads, queries, size = query.shape
    if rule.fits_sdpa and queries > 1:
        return scaled_dot_product_attention(query, key, value, bias, scale=rule.scale, enable_gqa=heads > key.shape[1])

    # The query heads that share a key head become that head's queries, so the keys need no repeating.
    grouped = query.reshape(rows, key.shape[1], -1, size)
    if rule.fits_sdpa:
        return scaled_dot_product_attention(grouped, key, value, bias, scale=rule.scale).reshape(rows, heads, 1, -1)

    # No kernel of torch's has sinks or a cap, so the formula is written out: softmax(q · k × scale + bias) @ v.
    scale = size**-0.5 if rule.scale is None else rule.scale
    logits = (grouped * scale @ key.mT).view(rows, heads, queries, -1)
    if rule.softcap is not None:
        logits = rule.softcap * torch.tanh(logits / rule.softcap)
    if bias is not None:
        logits = logits + bias
    if rule.sinks is not None:
        logits = torch.cat([logits, rule.sinks.view(1, heads, 1, 1).expand(rows, heads, queries, 1)], 3)
    weights = logits.softmax(3)[..., : key.shape[2]].to(value.dtype)
    return (weights.reshape(*grouped.shape[:3], -1) @ value).view(rows, heads, queries, -1)
