"""Keys and values for decoding. They are written in place, where `DynamicCache` copies them all for each token."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache
from transformers.cache_utils import DynamicLayer

from ..models.attention import AttentionMask
from ..models.layers import autocast_dtype
from ..models.packing import Packing

_SPARE_POSITIONS = 32


class GrowingStates:
    """Keys or values (batch, heads, positions, head size), at the start of a buffer that has room for more."""

    def __init__(self, states: Tensor) -> None:
        self.states = states
        self._buffer = states

    def append(self, new: Tensor) -> Tensor:
        """Add the positions of `new`, and return all."""
        start = self.states.shape[-2]
        end = start + new.shape[-2]
        if end > self._buffer.shape[-2]:
            shape = *self.states.shape[:-2], end + _SPARE_POSITIONS, self.states.shape[-1]
            self._buffer = self.states.new_empty(shape, dtype=torch.promote_types(self.states.dtype, new.dtype))
            self._buffer[..., :start, :] = self.states
        self._buffer[..., start:end, :] = new
        self.states = self._buffer[..., :end, :]
        return self.states

    def keep(self, count: int, targets: Tensor, sources: Tensor) -> None:
        """Copy the rows `sources` over the rows `targets`, and keep the first `count` rows."""
        if len(targets):
            self.states[targets] = self.states[sources]
        self.states = self.states[:count]
        self._buffer = self._buffer[:count]


def append_in_place(cache: Cache) -> None:
    """Replace the plain layers of a model's own cache, once it has read its prompts. Other layers stay as they are."""
    for index, layer in enumerate(getattr(cache, "layers", ())):
        if type(layer) is DynamicLayer and layer.get_seq_length():
            cache.layers[index] = PreallocatedLayer(layer)


class PreallocatedLayer(DynamicLayer):
    """A layer of a `DynamicCache` whose `keys` and `values` are `GrowingStates`."""

    def __init__(self, layer: DynamicLayer) -> None:
        super().__init__()
        self.lazy_initialization(layer.keys, layer.values)
        self.keys = _in_autocast_dtype(layer.keys)
        self.values = _in_autocast_dtype(layer.values)
        self._start_buffers()

    def update(self, key_states: Tensor, value_states: Tensor, *_args: Any, **_kwargs: Any) -> tuple[Tensor, Tensor]:
        if self.keys is not self._keys.states:  # one of `DynamicLayer`'s methods has set them
            self._start_buffers()
        self.keys = self._keys.append(_in_autocast_dtype(key_states))
        self.values = self._values.append(_in_autocast_dtype(value_states))
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Tensor) -> None:
        super().reorder_cache(beam_idx)
        self._start_buffers()  # frees the old ones now

    def _start_buffers(self) -> None:
        self._keys = GrowingStates(self.keys)
        self._values = GrowingStates(self.values)


def _in_autocast_dtype(states: Tensor) -> Tensor:
    """Rotary embeddings make keys float32 under autocast, and attention would cast them all back for each token."""
    return states.to(autocast_dtype(states.device) or states.dtype)


def stacked(first: Tensor, second: Tensor, width: int) -> Tensor:
    """The rows of both tensors, each cut or padded on the left to `width` positions.

    The tensors are (batch, positions) or (batch, heads, positions, head size).
    """
    if first.ndim == 2:
        return torch.cat([pad(rows, (width - rows.shape[1], 0)) for rows in (first, second)])
    return torch.cat([pad(rows, (0, 0, width - rows.shape[2], 0)) for rows in (first, second)])


@dataclass
class ReadPrompts:
    """The model's states for packed prompts. In an episode's next turn, the model reads only what has been added."""

    packing: Packing | None = None
    states: dict[Hashable, Tensor] = field(default_factory=dict)

    def extended(self, name: Hashable, new: Tensor) -> Tensor:
        """Append `new` (..., tokens, size) to the states of that name, and return them all."""
        self.states[name] = torch.cat([self.states[name], new], -2) if name in self.states else new.contiguous()
        return self.states[name]

    def forget(self) -> None:
        self.packing = None
        self.states = {}


class PackedCache:
    """The cache for prompts that were read as a `Packing`, so that a group's prompt was read once.

    The model runs with no cache of its own. Its attention layers call `_read_prompts` or `_attend`, in their order.
    """

    def __init__(self, packing: Packing, read: ReadPrompts | None = None) -> None:
        self.packing = packing
        self._read = read
        if read is not None:
            read.packing = packing
        rows = [torch.tensor(row, dtype=torch.long) for row in packing.rows]
        self._indices = pad_sequence(rows, True, -1, "left").to(packing.token_indices.device)
        self.mask = self._indices >= 0
        """(batch, positions), false on the padding at the left of each row."""
        self._padding = [self.mask.shape[1] - len(row) for row in rows]
        """The same as a count for each row, which the host can read without waiting."""
        self.layers: list[tuple[GrowingStates, GrowingStates]] = []
        """The keys and the values of each layer."""

    def prompt_inputs(self) -> dict[str, Any]:
        """The model's arguments for the pass that reads the prompts."""
        return self.packing.inputs(self._read_prompts)

    def with_earlier(self, name: Hashable, states: Tensor) -> Tensor:
        """`states` of this turn's packed tokens, after those of earlier turns."""
        return states if self._read is None else self._read.extended(name, states)

    def next_mask(self, tokens: Tensor) -> Tensor:
        """The `attention_mask` for a decoding pass on `tokens` (batch, 1)."""
        self.mask = pad(self.mask, (0, 1), value=True)
        self._layers_to_come = iter(self.layers)
        self._bias: Tensor | None = None
        return AttentionMask.calling(self._attend, tokens)

    def keep(self, rows: list[int], indices: Tensor) -> None:
        """Keep only `rows`, which `indices` holds on the device. Only the rows that change their place are copied."""
        self.mask = self.mask[indices]
        self._padding = [self._padding[row] for row in rows]
        targets = indices.new_tensor([place for place, row in enumerate(rows) if row != place])
        sources = indices[targets]
        for layer in self.layers:
            for states in layer:
                states.keep(len(rows), targets, sources)

    def join(self, other: "PackedCache") -> None:
        """Append the rows of `other`. Positions that are then padding in all rows are dropped."""
        lengths = [cache.mask.shape[1] - padding for cache in (self, other) for padding in cache._padding]
        width = max(lengths)
        self._padding = [width - length for length in lengths]
        self.mask = stacked(self.mask, other.mask, width)
        for index, (other_keys, other_values) in enumerate(other.layers):
            keys, values = self.layers[index]
            self.layers[index] = (
                GrowingStates(stacked(keys.states, other_keys.states, width)),
                GrowingStates(stacked(values.states, other_values.states, width)),
            )

    def _read_prompts(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        layer = len(self.layers)
        key = self.with_earlier((layer, "keys"), self.packing.unrepeated(key).to(value.dtype))
        value = self.with_earlier((layer, "values"), self.packing.unrepeated(value))
        # Each row gets its own copy of its prompt's keys and values, to which it appends.
        self.layers.append((self._for_each_row(key), self._for_each_row(value)))
        return self.packing.attend(query, key, value, scale)

    def _for_each_row(self, packed: Tensor) -> GrowingStates:
        return GrowingStates(packed[0][:, self._indices].transpose(0, 1))

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        cached_keys, cached_values = next(self._layers_to_come)
        keys = cached_keys.append(self.packing.unrepeated(key).to(value.dtype))
        values = cached_values.append(self.packing.unrepeated(value))
        # The query heads that share a key head become that head's queries, so the keys need no repeating.
        queries = query.reshape(*keys.shape[:2], -1, keys.shape[3])
        output = scaled_dot_product_attention(queries, keys, values, self._padding_bias(values.dtype), scale=scale)
        return output.reshape(*query.shape[:3], -1)

    def _padding_bias(self, dtype: torch.dtype) -> Tensor | None:
        """The mask as the additive bias that attention needs, made once for all layers.

        With no padding there is no mask, and FlashAttention can take the call.
        """
        if self._bias is None and any(self._padding):
            self._bias = torch.where(self.mask, 0.0, -torch.inf).to(dtype)[:, None, None]
        return self._bias
