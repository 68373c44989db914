"""Keys and values for decoding. They are written in place, where `DynamicCache` copies them all for each token."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import Cache
from transformers.cache_utils import DynamicLayer

from ..models.layers import autocast_dtype

_SPARE_POSITIONS = 32


class GrowingStates:
    """Keys or values (batch, heads, positions, head size), in a buffer that has room for more.

    Args:
        window: Keep only this many of the last positions.
    """

    def __init__(self, states: Tensor, window: int | None = None) -> None:
        self.states = states
        self.window = window
        self._buffer = states
        self._end = states.shape[-2]
        """The position in the buffer that follows `states`."""

    def append(self, new: Tensor) -> Tensor:
        """Add the positions of `new`, and return all."""
        if self._end + new.shape[-2] > self._buffer.shape[-2]:
            self._end = self.states.shape[-2]
            shape = *self.states.shape[:-2], self._end + new.shape[-2] + _SPARE_POSITIONS, self.states.shape[-1]
            self._buffer = self.states.new_empty(shape, dtype=torch.promote_types(self.states.dtype, new.dtype))
            self._buffer[..., : self._end, :] = self.states
        self._buffer[..., self._end : self._end + new.shape[-2], :] = new
        self._end += new.shape[-2]
        start = 0 if self.window is None else max(self._end - self.window, 0)
        self.states = self._buffer[..., start : self._end, :]
        return self.states

    def keep(self, count: int, targets: Tensor, sources: Tensor) -> None:
        """Copy the rows `sources` over the rows `targets`, and keep the first `count` rows."""
        if len(targets):
            self.states[targets] = self.states[sources]
        self.states = self.states[:count]
        self._buffer = self._buffer[:count]

    def joined(self, other: "GrowingStates", width: int) -> "GrowingStates":
        """The rows of both, with their last `width` positions."""
        return GrowingStates(stacked(self.states, other.states, min(width, self.window or width)), self.window)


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
