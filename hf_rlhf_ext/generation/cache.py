"""Keys and values for decoding: written in place, where `DynamicCache` copies them all for each token."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache
from transformers.cache_utils import DynamicLayer

from ..models.packing import AttentionMask, Packing

_SPARE_POSITIONS = 32


def append_in_place(cache: Cache) -> None:
    """Replace the plain layers of a cache that has read its prompt. Other kinds of layer stay as they are."""
    for index, layer in enumerate(getattr(cache, "layers", ())):
        if type(layer) is DynamicLayer and layer.get_seq_length():
            cache.layers[index] = PreallocatedLayer(layer)


class PreallocatedLayer(DynamicLayer):
    """`keys` and `values` are views of longer tensors, until something else, such as `reorder_cache`, sets them."""

    def __init__(self, layer: DynamicLayer) -> None:
        super().__init__()
        self.lazy_initialization(layer.keys, layer.values)
        self.key_buffer, self.value_buffer = self.keys, self.values = (
            _as_attended(layer.keys),
            _as_attended(layer.values),
        )

    def update(self, key_states: Tensor, value_states: Tensor, *_args: Any, **_kwargs: Any) -> tuple[Tensor, Tensor]:
        self.keys, self.key_buffer = appended(self.keys, self.key_buffer, _as_attended(key_states))
        self.values, self.value_buffer = appended(self.values, self.value_buffer, _as_attended(value_states))
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Tensor) -> None:
        super().reorder_cache(beam_idx)
        self.key_buffer, self.value_buffer = self.keys, self.values  # frees the old buffer


def _as_attended(states: Tensor) -> Tensor:
    """Rotary embeddings make keys float32 under autocast, and attention would cast them all back for each token."""
    device = states.device.type
    return states.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else states


def appended(held: Tensor, buffer: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
    """`held` and `new` (batch, heads, positions, size) joined, and the tensor of which that is the start."""
    start, end = held.shape[-2], held.shape[-2] + new.shape[-2]
    if end > buffer.shape[-2] or held.data_ptr() != buffer.data_ptr():
        shape = *held.shape[:-2], end + _SPARE_POSITIONS, held.shape[-1]
        buffer = held.new_empty(shape, dtype=torch.promote_types(held.dtype, new.dtype))
        buffer[..., :start, :] = held
    buffer[..., start:end, :] = new
    return buffer[..., :end, :], buffer


def stacked(first: Tensor, second: Tensor, width: int) -> Tensor:
    """Their rows, cut or padded on the left. They are (batch, positions) or (batch, heads, positions, size)."""
    sizes = (0, 0) * (first.ndim > 2)
    return torch.cat([pad(x, (*sizes, width - x.shape[x.ndim // 2], 0)) for x in (first, second)])


@dataclass
class ReadPrompts:
    """What the model made of packed prompts. In an episode's next turn, it reads only what has been added to them."""

    packing: Packing | None = None
    states: dict[Any, Tensor] = field(default_factory=dict)

    def extended(self, name: Any, new: Tensor) -> Tensor:
        """All of those states (..., tokens, size), with the `new` tokens'."""
        self.states[name] = torch.cat([self.states[name], new], -2) if name in self.states else new.contiguous()
        return self.states[name]


class PackedCache:
    """For prompts that were read packed, so a group's only once.

    The model runs with no cache of its own. Its layers call `_read_prompts` or `_attend` in their order.
    """

    def __init__(self, packing: Packing, read: ReadPrompts | None = None) -> None:
        self.read = read
        if read is not None:
            read.packing = packing
        rows = [torch.tensor(row, dtype=torch.long) for row in packing.rows]
        self.packing, self.indices = packing, pad_sequence(rows, True, -1, "left").to(packing.token_indices.device)
        self.mask = self.indices >= 0
        self.layers: list[list[tuple[Tensor, Tensor]]] = []
        """For each layer, the keys and the values (batch, heads, positions, size), each with its buffer."""

    def prompt_inputs(self) -> dict[str, Tensor]:
        return self.packing.inputs(self._read_prompts)

    def with_earlier(self, name: Any, states: Tensor) -> Tensor:
        return states if self.read is None else self.read.extended(name, states)

    def next_mask(self, tokens: Tensor) -> Tensor:
        """For a forward pass on `tokens` (batch, 1)."""
        self.unread, self.mask = iter(self.layers), pad(self.mask, (0, 1), value=True)
        return AttentionMask.calling(self._attend, tokens)

    def reorder_cache(self, rows: Tensor) -> None:
        """Keep only `rows`. Only those that change their place are copied."""
        self.mask, moved = self.mask[rows], (rows != torch.arange(len(rows), device=rows.device)).nonzero()[:, 0]
        for layer in self.layers:
            for index, (held, buffer) in enumerate(layer):
                held[moved] = held[rows[moved]]
                layer[index] = held[: len(rows)], buffer[: len(rows)]

    def join(self, other: "PackedCache") -> None:
        """Add its rows. Positions that are then padding in all rows are dropped."""
        width = max(int(cache.mask.sum(1).max()) for cache in (self, other))
        self.mask = stacked(self.mask, other.mask, width)
        for layer, others in zip(self.layers, other.layers, strict=True):
            layer[:] = [(stacked(own[0], new[0], width),) * 2 for own, new in zip(layer, others, strict=True)]

    def _read_prompts(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        key, value = (
            self.with_earlier((len(self.layers), index), self.packing.unrepeated(x).to(value.dtype))
            for index, x in enumerate((key, value))
        )
        self.layers.append([(x[0][:, self.indices].transpose(0, 1),) * 2 for x in (key, value)])
        return self.packing.attend(query, key, value, scale)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        layer = next(self.unread)
        for index, new in enumerate((key, value)):
            layer[index] = appended(*layer[index], self.packing.unrepeated(new).to(value.dtype))
        (keys, _), (values, _) = layer
        queries = query.reshape(*keys.shape[:2], -1, keys.shape[3])  # the heads that share a key become its queries
        output = scaled_dot_product_attention(queries, keys, values, self.mask[:, None, None], scale=scale)
        return output.reshape(*query.shape[:3], -1)
