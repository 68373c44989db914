"""A batch packed into one sequence: it has no padding, and a prefix that several rows share is in it once.

Every layer but attention works on each token alone, so the model runs the sequence as it is. `attention.py` gives each
token the keys of its own row. A group's prompt and a preference pair's prompt are both such shared prefixes.
"""

import inspect
import math
import sys
from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from operator import itemgetter

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .attention import Attention, AttentionMask, PaddedAttention, RowByRowAttention, Segment

_WINDOW_SETTINGS = ("sliding_window", "attention_chunk_size", "window_size")
"""Within these lengths, every layer sees all earlier tokens."""


class Packing:
    """The packed form of one batch.

    Args:
        input_ids, attention_mask: (batch, columns), padded on either side or on both.
        model: The model that will read the sequence.
        earlier: The packing of an episode's previous turn. What a row shares with it is not packed again, and `attend`
            then takes the keys and values of both. This packing's tokens are numbered from `start`.
    """

    def __init__(
        self, input_ids: Tensor, attention_mask: Tensor, model: PreTrainedModel, earlier: "Packing | None" = None
    ) -> None:
        config = model.config.get_text_config()
        layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
        self._key_heads = math.lcm(*(getattr(layer, "num_key_value_heads", None) or 0 for layer in layers))
        self._most_tokens = math.inf
        if getattr(config, "attn_temperature_tuning", False):
            # Llama 4 scales attention by a token's index in its input, whatever its position id.
            self._most_tokens = config.floor_scale - 1

        self._device = input_ids.device
        on_host = input_ids.masked_fill(~attention_mask.bool(), -1).cpu()  # one download for both
        self._mask = on_host >= 0
        texts = [ids[is_token].tolist() for ids, is_token in zip(on_host, self._mask, strict=True)]

        self.start: int = 0 if earlier is None else earlier.start + len(earlier)
        self.rows: list[list[int]] = [[] for _ in texts]
        """For each row of the batch, the index in the packed sequence of each of its tokens."""
        self._ids: list[int] = []
        self._positions: list[int] = []
        self._segments: list[Segment] = []
        self._sorted_rows: list[tuple[list[int], list[int]]] = []
        """Each row's token ids with their indices, sorted by the ids."""
        for row in sorted(range(len(texts)), key=texts.__getitem__):
            self.rows[row] = self._append(texts[row], earlier)

    def _append(self, ids: list[int], earlier: "Packing | None") -> list[int]:
        """Add the part of a row that the sequence lacks, and return the indices of all of the row's tokens."""
        shared: list[int] = []
        if self._sorted_rows:  # rows come in sorted order, so no earlier row shares more than the previous one
            previous_ids, previous_indices = self._sorted_rows[-1]
            shared = previous_indices[: common_length(previous_ids, ids)]
        if earlier is not None:  # the last token is always read, since it predicts the next one
            shared = max(shared, earlier._longest_prefix(ids[:-1]), key=len)

        new = ids[len(shared) :]
        first = self.start + len(self._ids)
        indices = [*shared, *range(first, first + len(new))]
        self._ids += new
        self._positions += range(len(shared), len(ids))
        self._sorted_rows.append((ids, indices))
        if new:
            self._segments.append(Segment(indices, len(new)))
        return indices

    def _longest_prefix(self, ids: list[int]) -> list[int]:
        """The indices of the longest start of `ids` that one of this packing's rows has too."""
        place = bisect_left(self._sorted_rows, ids, key=itemgetter(0))
        neighbours = self._sorted_rows[max(place - 1, 0) : place + 1]
        return max((indices[: common_length(other, ids)] for other, indices in neighbours), key=len)

    def __len__(self) -> int:
        return len(self._ids)

    def is_exact(self) -> bool:
        """A single token is ruled out: `transformers` takes it for a decoding step, and reshapes its heads."""
        return 1 < len(self) <= self._most_tokens

    def saves_work(self) -> bool:
        return self.is_exact() and len(self) < 0.9 * self._mask.numel()

    @cached_property
    def token_indices(self) -> Tensor:
        """(batch, columns): `rows` as a tensor, with 0 on padding."""
        indices = torch.zeros_like(self._mask, dtype=torch.long).masked_scatter(self._mask, self._flat_indices())
        return indices.to(self._device)

    @property
    def origins(self) -> Tensor:
        """(packed tokens), on the CPU: the place of each token in the flattened batch."""
        indices = self._flat_indices()
        places = self._mask.flatten().nonzero()[:, 0]
        return indices.new_zeros(self.start + len(self)).scatter_reduce(0, indices, places, "amax")[self.start :]

    def _flat_indices(self) -> Tensor:
        return torch.tensor([index for row in self.rows for index in row], device="cpu")

    def inputs(self, attend: Attention | None = None) -> dict[str, Tensor]:
        """The model's arguments, in place of the batch's. A cache passes an `attend` that also keeps the keys."""
        ids, positions = torch.tensor([[self._ids], [self._positions]], device=self._device)
        mask = AttentionMask.calling(attend or self.attend, ids)
        return {"input_ids": ids, "position_ids": positions, "attention_mask": mask}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Causal attention within each row. All tensors are (1, heads, packed tokens, head size)."""
        # Under autocast, rotary embeddings make the queries and keys float32.
        query = query.to(value.dtype)
        key = key.to(value.dtype)
        if self._device.type == "cpu":
            key = self.unrepeated(key)
            value = self.unrepeated(value)
        return self._attention(query, key, value, scale)

    @cached_property
    def _attention(self) -> Attention:
        if self._device.type == "cpu":
            return RowByRowAttention(self._segments)
        return PaddedAttention(self._segments, self._device)

    def unrepeated(self, states: Tensor) -> Tensor:
        """Given a mask, `transformers` repeats the keys and values for each query head. This undoes that."""
        heads = states.shape[1]
        repeats = max(heads // (self._key_heads or heads), 1)
        return states[:, ::repeats]


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of the prefix that two sequences share."""
    differing = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))


def longest_packed_row(model: PreTrainedModel) -> int:
    """The most tokens that a row of this model can have in a `Packing`, or 0 if the model cannot be packed.

    This goes by the config alone, so a self-check must confirm it.
    """
    config = model.config.get_text_config()
    layer_types = set(getattr(config, "layer_types", None) or [])
    if (
        config._attn_implementation != "sdpa"
        or "position_ids" not in inspect.signature(type(model).forward).parameters
        or getattr(config, "alibi", False)
        or not layer_types <= {"full_attention", "sliding_attention", "chunked_attention"}
        or any(isinstance(module, nn.Conv1d) for module in model.get_decoder().modules())
    ):
        return 0
    return min(getattr(config, name, None) or sys.maxsize for name in _WINDOW_SETTINGS)
