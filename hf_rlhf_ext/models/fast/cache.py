"""Keys and values for decoding: written in place, where `DynamicCache` copies them all, and a group's prompt once."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache
from transformers.cache_utils import DynamicLayer

from .packing import AttentionMask, Packing, common_length

_SPARE_POSITIONS = 32


def append_in_place(cache: Cache) -> None:
    """Replace the plain layers of a cache that has read its prompt. Other kinds of layer stay as they are."""
    for index, layer in enumerate(getattr(cache, "layers", ())):
        if type(layer) is DynamicLayer and layer.get_seq_length():
            cache.layers[index] = _RoomyLayer(layer)


class _RoomyLayer(DynamicLayer):
    """`keys` and `values` are views of longer tensors, until something else, such as `reorder_cache`, sets them."""

    def __init__(self, layer: DynamicLayer) -> None:
        super().__init__()
        self.lazy_initialization(layer.keys, layer.values)
        self.key_room, self.value_room = self.keys, self.values = _as_attended(layer.keys), _as_attended(layer.values)

    def update(self, key_states: Tensor, value_states: Tensor, *_args: Any, **_kwargs: Any) -> tuple[Tensor, Tensor]:
        self.keys, self.key_room = appended(self.keys, self.key_room, _as_attended(key_states))
        self.values, self.value_room = appended(self.values, self.value_room, _as_attended(value_states))
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Tensor) -> None:
        super().reorder_cache(beam_idx)
        self.key_room, self.value_room = self.keys, self.values  # frees the old room


def _as_attended(states: Tensor) -> Tensor:
    """Rotary embeddings make keys float32 under autocast, and attention would cast them all back for each token."""
    device = states.device.type
    return states.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else states


def appended(held: Tensor, room: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
    """`held` and `new` (batch, heads, positions, size) joined, and the tensor of which that is the start."""
    start, end = held.shape[-2], held.shape[-2] + new.shape[-2]
    if end > room.shape[-2] or held.data_ptr() != room.data_ptr():
        shape = *held.shape[:-2], end + _SPARE_POSITIONS, held.shape[-1]
        room = held.new_empty(shape, dtype=torch.promote_types(held.dtype, new.dtype))
        room[..., :start, :] = held
    room[..., start:end, :] = new
    return room[..., :end, :], room


class SharedCache:
    """The model runs with no cache of its own. Its layers call `_read_prompts` or `_attend` in their order.

    A row's keys are those that its group shares, then its own, padded on the left. With no `groups` they are all its
    own: joining the two takes several small operations in float32, which pay only on a CPU.
    """

    def __init__(self, packing: Packing, groups: Sequence[int] | None) -> None:
        self.packing, rows, device = packing, packing.rows, packing.places.device
        shared: dict[int, list[int]] = {}
        for group, row in zip(groups or (), rows, strict=False):
            shared[group] = row[: common_length(shared.get(group, row), row)]
        self.groups = [list(shared).index(group) for group in groups] if groups and len(shared) < len(rows) else []
        starts = list(shared.values())
        own = [row[len(starts[group]) :] for group, row in zip(self.groups, rows, strict=False)] or rows
        self.shared_places, self.shared_mask = _padded(starts if self.groups else [[]], device)
        self.own_places, self.own_mask = _padded(own, device)
        self.shared: list[list[Tensor]] = []
        self.own: list[list[tuple[Tensor, Tensor]]] = []
        """For each layer, the keys and the values (batch, heads, positions, size), each with its room to grow."""
        self._seat_rows()

    def prompt_inputs(self) -> dict[str, Tensor]:
        return self.packing.inputs(self._read_prompts)

    def next_mask(self, tokens: Tensor) -> Tensor:
        """For a forward pass on `tokens` (batch, 1)."""
        self.layer, self.own_mask = 0, pad(self.own_mask, (0, 1), value=True)
        return AttentionMask.calling(self._attend, tokens)

    def reorder_cache(self, rows: Tensor) -> None:
        """Keep only `rows`."""
        self.own_mask = self.own_mask[rows]
        for layer in self.own:
            for index, (held, room) in enumerate(layer):
                kept = room[rows]
                layer[index] = kept[:, :, : held.shape[2]], kept
        self.groups = self.groups and [self.groups[row] for row in rows.tolist()]
        self._seat_rows()

    def _seat_rows(self) -> None:
        """A table (groups, seats) of rows, and each row's seat in it."""
        members, seats = defaultdict[int, list[int]](list), []
        for row, group in enumerate(self.groups):
            seats.append(len(members[group]))
            members[group].append(row)
        table = [torch.tensor(members[group], dtype=torch.long) for group in range(len(self.shared_places))]
        self.table, self.seats = pad_sequence(table, batch_first=True), (torch.tensor(self.groups), torch.tensor(seats))

    def _read_prompts(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        lines = [self.packing.unrepeated(x)[0].to(value.dtype) for x in (key, value)]
        self.shared.append([x[:, self.shared_places].transpose(0, 1).contiguous() for x in lines])
        self.own.append([(x[:, self.own_places].transpose(0, 1),) * 2 for x in lines])
        return self.packing.attend(query, key, value, scale)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        own, shared = self.own[self.layer], self.shared[self.layer]
        self.layer += 1
        for index, new in enumerate((key, value)):
            own[index] = appended(*own[index], self.packing.unrepeated(new).to(value.dtype))
        (keys, _), (values, _) = own
        # The heads that share a key become that key's queries.
        queries, mask = query.reshape(*keys.shape[:2], -1, keys.shape[3]), self.own_mask[:, None, None]
        if not self.groups:
            output = scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
        else:
            queries = queries * (scale or queries.shape[3] ** -0.5)
            scores = torch.cat([self._times_shared(queries, shared[0].mT), queries @ keys.mT], 3)
            visible = torch.cat([self.shared_mask[self.seats[0]], self.own_mask], 1)[:, None, None]
            weights = scores.masked_fill_(~visible, -torch.inf).softmax(3)
            first, second = weights.split([shared[0].shape[2], keys.shape[2]], 3)
            output = self._times_shared(first, shared[1]) + second @ values
        return output.reshape(*query.shape[:3], -1)

    def _times_shared(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """Each of `rows` (batch, heads, queries, n) times its group's of `matrices` (groups, heads, n, m)."""
        seated = rows[self.table].transpose(1, 2)
        products = (seated.flatten(2, 3) @ matrices).unflatten(2, seated.shape[2:4])
        return products[self.seats[0], :, self.seats[1]]


def _padded(rows: list[list[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """`rows` padded on the left, and their mask."""
    places = pad_sequence([torch.tensor(row, dtype=torch.long) for row in rows], True, -1, "left").to(device)
    return places, places >= 0
