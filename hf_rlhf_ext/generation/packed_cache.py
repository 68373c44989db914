"""The cache for prompts that were read as a `Packing`, so that a group's prompt was read once."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from ..models.attention import AttentionRule, attend_with_bias
from ..models.mixers import mixing_mask
from ..models.packing import Packing
from ..models.recurrence import RecurrentLayer, State
from .cache import GrowingStates, stacked


@dataclass
class ReadPrompts:
    """The model's states for packed prompts. In an episode's next turn, the model reads only what has been added."""

    packing: Packing | None = None
    states: dict[Hashable, Tensor] = field(default_factory=dict)
    """Those that have an entry for each token of every turn so far, such as a layer's keys."""
    final_states: dict[int, State] = field(default_factory=dict)
    """For each recurrent layer, its state at the end of each of `packing`'s prompts."""

    def extended(self, name: Hashable, new: Tensor) -> Tensor:
        """Append `new` (..., tokens, size) to the states of that name, and return them all."""
        self.states[name] = torch.cat([self.states[name], new], -2) if name in self.states else new.contiguous()
        return self.states[name]

    def forget(self) -> None:
        self.packing = None
        self.states = {}
        self.final_states = {}


class PackedCache:
    """Each row's keys, values and recurrent states. It is the `Mixing` of a decoding pass.

    The model runs with no cache of its own. Its mixers call `attend` and `recur`, in their order.
    """

    def __init__(self, packing: Packing, read: ReadPrompts | None = None) -> None:
        self.packing = packing
        self.read = read
        if read is not None:
            read.packing = packing
        rows = [torch.tensor(row, dtype=torch.long) for row in packing.rows]
        self.prompt_indices = pad_sequence(rows, True, -1, "left").to(packing.token_indices.device)
        """(batch, positions): where the prompts' tokens are in the packed sequence."""
        self.mask = self.prompt_indices >= 0
        """(batch, positions), false on the padding at the left of each row."""
        self._padding = [self.mask.shape[1] - len(row) for row in rows]
        """The same as a count for each row, which the host can read without waiting."""
        self.layers: list[tuple[GrowingStates, GrowingStates]] = []
        """The keys and the values of each attention layer."""
        self.recurrent_states: list[State] = []

    def prompt_inputs(self) -> dict[str, Any]:
        """The model's arguments for the pass that reads the prompts."""
        return self.packing.inputs(_PromptReader(self))

    def with_earlier(self, name: Hashable, states: Tensor) -> Tensor:
        """`states` of this turn's packed tokens, after those of earlier turns."""
        return states if self.read is None else self.read.extended(name, states)

    def next_mask(self, tokens: Tensor) -> Tensor | dict[str, Tensor]:
        """The `attention_mask` for a decoding pass on `tokens` (batch, 1)."""
        self.mask = pad(self.mask, (0, 1), value=True)
        self._layers_to_come = iter(self.layers)
        self._states_to_come = iter(self.recurrent_states)
        self._biases: dict[int, Tensor] = {}
        return mixing_mask(self, tokens, self.packing.config)

    def keep(self, rows: list[int], indices: Tensor) -> None:
        """Keep only `rows`, which `indices` holds on the device. Only the keys that change their place are copied."""
        self.mask = self.mask[indices]
        self._padding = [self._padding[row] for row in rows]
        targets = indices.new_tensor([place for place, row in enumerate(rows) if row != place])
        sources = indices[targets]
        for layer in self.layers:
            for states in layer:
                states.keep(len(rows), targets, sources)
        for index, state in enumerate(self.recurrent_states):
            self.recurrent_states[index] = state.select(indices)

    def join(self, other: "PackedCache") -> None:
        """Append the rows of `other`. Positions that are then padding in all rows are dropped."""
        lengths = [cache.mask.shape[1] - padding for cache in (self, other) for padding in cache._padding]
        width = max(lengths)
        self._padding = [width - length for length in lengths]
        self.mask = stacked(self.mask, other.mask, width)
        for index, (other_keys, other_values) in enumerate(other.layers):
            keys, values = self.layers[index]
            self.layers[index] = keys.joined(other_keys, width), values.joined(other_values, width)
        for index, other_state in enumerate(other.recurrent_states):
            self.recurrent_states[index] = State.joined([self.recurrent_states[index], other_state])

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        cached_keys, cached_values = next(self._layers_to_come)
        keys = cached_keys.append(key)
        values = cached_values.append(value)
        return attend_with_bias(query, keys, values, self._padding_bias(keys.shape[2], values.dtype), rule)

    def recur(self, layer: RecurrentLayer, hidden: Tensor) -> Tensor:
        return layer(hidden, next(self._states_to_come), None)

    def _padding_bias(self, positions: int, dtype: torch.dtype) -> Tensor | None:
        """The last `positions` of the mask as the additive bias that attention needs, made once for all layers.

        With no padding there is no mask, and FlashAttention can take the call.
        """
        if max(self._padding) <= self.mask.shape[1] - positions:
            return None
        if positions not in self._biases:
            self._biases[positions] = torch.where(self.mask[:, -positions:], 0.0, -torch.inf).to(dtype)[:, None, None]
        return self._biases[positions]


class _PromptReader:
    """The `Mixing` of the pass that reads the prompts. It fills `cache` with a copy of its prompt for each row."""

    def __init__(self, cache: PackedCache) -> None:
        self._cache = cache
        self._runs_of_rows: Tensor | None = None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        cache = self._cache
        layer = len(cache.layers)
        key = cache.with_earlier((layer, "keys"), key)
        value = cache.with_earlier((layer, "values"), value)
        cache.layers.append((self._for_each_row(key, rule.window), self._for_each_row(value, rule.window)))
        return cache.packing.attend(query, key, value, rule)

    def _for_each_row(self, packed: Tensor, window: int | None) -> GrowingStates:
        indices = self._cache.prompt_indices
        if window is not None:
            indices = indices[:, -window:]
        return GrowingStates(packed[0][:, indices].transpose(0, 1), window)

    def recur(self, layer: RecurrentLayer, hidden: Tensor) -> Tensor:
        cache = self._cache
        final_states = {} if cache.read is None else cache.read.final_states
        index = len(cache.recurrent_states)
        output, state = cache.packing.schedule(layer, hidden, final_states.get(index))
        assert state is not None
        final_states[index] = state
        if self._runs_of_rows is None:
            self._runs_of_rows = cache.prompt_indices.new_tensor(cache.packing.runs_of_rows())
        cache.recurrent_states.append(state.select(self._runs_of_rows))
        return output
