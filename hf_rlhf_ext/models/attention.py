"""Attention for a packed sequence, in which each token must see only the keys of its own row.

The model calls torch's `scaled_dot_product_attention` as usual. The mask that we give it diverts that call to us.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import pad, scaled_dot_product_attention

Attention = Callable[[Tensor, Tensor, Tensor, float | None], Tensor]
"""Takes the query, key and value, each (batch, heads, tokens, head size), and the softmax scale."""

_FEW_QUERIES = 256
_MOST_QUERIES = 2048


class AttentionMask(Tensor):
    """A 4D mask, which `transformers` passes on untouched. Torch's attention then calls `attend` instead of its kernel.

    Torch's own `CausalBias` works the same way. The model is not changed, so the diversion also holds when a
    checkpointed block runs again in the backward pass.
    """

    attend: Attention

    @classmethod
    def calling(cls, attend: Attention, input_ids: Tensor) -> "AttentionMask":
        """A mask for a forward pass on `input_ids`. It has the expected shape, and takes no memory."""
        batch, tokens = input_ids.shape
        mask = input_ids.new_ones((), dtype=torch.bool).expand(batch, 1, tokens, tokens).as_subclass(cls)
        mask.attend = attend
        return mask

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is scaled_dot_product_attention:
            query, key, value = args[:3]
            mask = args[3] if len(args) > 3 else kwargs["attn_mask"]
            return mask.attend(query, key, value, kwargs.get("scale"))
        result = super().__torch_function__(function, types, args, kwargs)
        if isinstance(result, cls):
            # The mask's values mean nothing, so a model that computes with them cannot be packed.
            if function not in (Tensor.to, Tensor.detach, Tensor.contiguous, Tensor.__getitem__):
                raise TypeError(f"The model applies {function.__name__} to its attention mask.")
            result.attend = args[0].attend
        return result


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

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        queries = query.split(self._query_counts, 2)
        keys = key.index_select(2, self._keys).split(self._key_counts, 2)
        values = value.index_select(2, self._keys).split(self._key_counts, 2)
        outputs = [causal_after_prefix(*row, scale) for row in zip(queries, keys, values, strict=True)]
        # Join them token-major, which is the layout that the model asks for next.
        return torch.cat([output.transpose(1, 2) for output in outputs], 1).transpose(1, 2)


def causal_after_prefix(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """Causal attention on a CPU, where the queries belong to the last tokens of the keys."""
    count = query.shape[2]
    prefix = key.shape[2] - count
    attend = partial(scaled_dot_product_attention, scale=scale, enable_gqa=True)
    if not prefix or count > max(prefix, _FEW_QUERIES):
        # With a mask, a CPU computes the masked half too. Blank queries for the prefix cost less than that.
        return attend(pad(query, (0, 0, prefix, 0)), key, value, is_causal=True)[:, :, prefix:]
    if count > _MOST_QUERIES:  # a CPU writes the mask out, so bound its size
        early = slice(None, -_MOST_QUERIES)
        first = causal_after_prefix(query[:, :, early], key[:, :, early], value[:, :, early], scale)
        last = causal_after_prefix(query[:, :, -_MOST_QUERIES:], key, value, scale)
        return torch.cat([first, last], 2)
    mask = causal_lower_right(0, 0)  # given its lengths, it would allocate a tensor of that size
    mask.seq_len_q = count
    mask.seq_len_kv = count + prefix
    return attend(query, key, value, mask)


class PaddedAttention:
    """For an accelerator, where each call costs a launch: one call for all segments.

    The rows are gathered into a batch that is padded on the right. Under a causal mask no token sees that padding, so
    the call needs no mask tensor, and FlashAttention can take it. The outputs of the padding and of each row's shared
    prefix are dropped.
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

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        if (repeats := query.shape[1] // key.shape[1]) > 1:  # before Ampere, no fast kernel takes shared heads
            key = key.repeat_interleave(repeats, 1)
            value = value.repeat_interleave(repeats, 1)
        output = scaled_dot_product_attention(
            self._as_rows(query, self._queries),
            self._as_rows(key, self._keys),
            self._as_rows(value, self._keys),
            is_causal=True,
            scale=scale,
        )
        by_token = output.transpose(1, 2).flatten(0, 1)
        return by_token.index_select(0, self._outputs.to(output.device)).unsqueeze(0).transpose(1, 2)

    def _as_rows(self, states: Tensor, indices: Tensor) -> Tensor:
        """From (1, heads, packed tokens, head size) to (rows, heads, width, head size)."""
        by_token = states.squeeze(0).transpose(0, 1).index_select(0, indices.to(states.device))
        return by_token.unflatten(0, (self._rows, self._width)).transpose(1, 2)
