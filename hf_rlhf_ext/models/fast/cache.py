"""Keys and values that are written in place. `DynamicCache` copies all it holds for each new token."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

_SPARE_POSITIONS = 32


def append_in_place(cache: Any) -> None:
    """Replace the plain layers of a cache that has read its prompt. Other kinds of layer stay as they are."""
    for index, layer in enumerate(getattr(cache, "layers", ())):
        if type(layer) is DynamicLayer and layer.get_seq_length():
            cache.layers[index] = _RoomyLayer(layer)


class _RoomyLayer(DynamicLayer):
    """`keys` and `values` are views of longer tensors, until something else, such as `reorder_cache`, sets them."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.lazy_initialization(layer.keys, layer.values)
        self.key_room, self.value_room = self.keys, self.values = _as_attended(layer.keys), _as_attended(layer.values)

    def update(self, key_states: Tensor, value_states: Tensor, *_args: Any, **_kwargs: Any) -> tuple[Tensor, Tensor]:
        self.keys, self.key_room = appended(self.keys, self.key_room, _as_attended(key_states))
        self.values, self.value_room = appended(self.values, self.value_room, _as_attended(value_states))
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Any) -> None:
        super().reorder_cache(beam_idx)
        self.key_room, self.value_room = self.keys, self.values  # frees the old room


def _as_attended(states: Tensor) -> Tensor:
    """Rotary embeddings make keys float32 under autocast, and attention would cast them all back for each token."""
    device = states.device.type
    return states.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else states


def appended(held: Any, room: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
    """`held` and `new` (batch, heads, positions, size) joined, and the tensor of which that is the start."""
    start, end = held.shape[-2], held.shape[-2] + new.shape[-2]
    if end > room.shape[-2] or held.data_ptr() != room.data_ptr():
        shape = *held.shape[:-2], end + _SPARE_POSITIONS, held.shape[-1]
        room = held.new_empty(shape, dtype=torch.promote_types(held.dtype, new.dtype))
        room[..., :start, :] = held
    room[..., start:end, :] = new
    return room[..., :end, :], room
