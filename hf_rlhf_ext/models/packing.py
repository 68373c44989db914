"""A batch packed into one sequence: no padding, and a prefix that several rows share is there once.

Everything but attention works on each token alone, so the model runs the sequence as it is. Attention is ours, and
gives each token the keys of its own row. A group's prompt and a preference pair's are both such prefixes.
"""

import inspect
import math
import sys
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import PreTrainedModel

# Within these lengths, every layer sees all earlier tokens.
_WINDOWS = ("sliding_window", "attention_chunk_size", "window_size")
_FEW_QUERIES, _MOST_QUERIES = 256, 2048

Attention = Callable[[Tensor, Tensor, Tensor, float | None], Tensor]
"""Takes query, key and value (batch, heads, tokens, size), and the scale."""


class AttentionMask(Tensor):
    """A 4D mask, which `transformers` hands on untouched. Given one, torch's attention calls `attend` in its index.

    Torch's own `CausalBias` works the same way. Nothing of the model is changed, so it holds when a checkpointed block
    runs again, too.
    """

    attend: Attention

    @classmethod
    def calling(cls, attend: Attention, ids: Tensor) -> "AttentionMask":
        mask = ids.new_ones((), dtype=torch.bool).expand(len(ids), 1, ids.shape[1], ids.shape[1]).as_subclass(cls)
        mask.attend = attend
        return mask

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is scaled_dot_product_attention:
            query, key, value = args[:3]
            return (args[3] if len(args) > 3 else kwargs["attn_mask"]).attend(query, key, value, kwargs.get("scale"))
        result = super().__torch_function__(function, types, args, kwargs)
        if isinstance(result, cls):
            if function not in (Tensor.to, Tensor.detach, Tensor.contiguous, Tensor.__getitem__):
                raise TypeError(f"The model applies {function.__name__} to its attention mask.")
            result.attend = args[0].attend
        return result


class Packing:
    """Of `input_ids` and `attention_mask` (batch, columns), padded on either side or both.

    It goes on where `earlier` ended: what a row shares with one of those is not packed again, and `attend` then takes
    the keys and values of both. Its own tokens are numbered from `start`.
    """

    def __init__(
        self, input_ids: Tensor, attention_mask: Tensor, model: PreTrainedModel, earlier: "Packing | None" = None
    ) -> None:
        device, mask = input_ids.device, attention_mask.bool().cpu()
        rows = [ids[own].tolist() for ids, own in zip(input_ids.cpu(), mask, strict=True)]
        self.rows: list[list[int]] = [[] for _ in rows]
        """For each row, where in the packed sequence its tokens are."""
        config = model.config.get_text_config()
        layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
        self.key_heads = math.lcm(*(getattr(layer, "num_key_value_heads", None) or 0 for layer in layers))
        # Llama 4 scales attention by a token's index in its input, whatever its position id.
        self._most_tokens = config.floor_scale - 1 if getattr(config, "attn_temperature_tuning", False) else math.inf
        self.start: int = earlier.start + len(earlier) if earlier else 0
        self._new: list[int] = []
        self._lengths: list[int] = []
        ids: list[int] = []
        positions: list[int] = []
        keys: list[int] = []
        # In sorted order, no earlier row shares more with a row than the one just before it.
        order = sorted(range(len(rows)), key=rows.__getitem__)
        for before, row in zip([None, *order], order, strict=False):
            shared = [] if before is None else self.rows[before][: common_length(rows[before], rows[row])]
            shared = max(shared, earlier._find(rows[row][:-1]), key=len) if earlier else shared
            new = rows[row][len(shared) :]
            self.rows[row] = [*shared, *range(self.start + len(ids), self.start + len(ids) + len(new))]
            ids += new
            positions += range(len(shared), len(rows[row]))
            if new:
                keys += self.rows[row]
                self._new.append(len(new))
                self._lengths.append(len(rows[row]))

        self._sorted = [(rows[row], self.rows[row]) for row in order]
        indices = torch.tensor([index for row in self.rows for index in row])
        self.token_indices = torch.zeros_like(mask, dtype=torch.long).masked_scatter(mask, indices).to(device)
        """(batch, columns): the same as `rows`, and 0 on padding."""
        origins = indices.new_zeros(self.start + len(ids))
        self.origins = origins.scatter_reduce(0, indices, mask.flatten().nonzero()[:, 0], "amax")[self.start :]
        """(packed tokens): where in the flattened batch each token is."""
        self._ids, self._positions, self._keys = (torch.tensor(x, device=device) for x in (ids, positions, keys))

    def _find(self, ids: list[int]) -> list[int]:
        """Where the longest start of `ids` is that one of the rows has too."""
        place = bisect_left(self._sorted, ids, key=itemgetter(0))
        neighbours = self._sorted[max(place - 1, 0) : place + 1]
        return max((indices[: common_length(own, ids)] for own, indices in neighbours), key=len)

    def saves_work(self) -> bool:
        return self.is_exact() and len(self) < 0.9 * self.token_indices.numel()

    def is_exact(self) -> bool:
        """A single token is ruled out: `transformers` takes it for a decoding step, and reshapes its heads."""
        return 1 < len(self) <= self._most_tokens

    def __len__(self) -> int:
        return len(self._ids)

    def inputs(self, attend: Attention | None = None) -> dict[str, Tensor]:
        """What the model gets in place of the batch."""
        ids = self._ids[None]
        mask = AttentionMask.calling(attend or self.attend, ids)
        return {"input_ids": ids, "position_ids": self._positions[None], "attention_mask": mask}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Row by row: the tokens that it added to the sequence look at all of its own."""
        indices = self._keys.to(key.device)
        query, key = query.to(value.dtype), key.to(value.dtype)  # under autocast, rotary embeddings make them float32
        keys, values = (self.unrepeated(x).index_select(2, indices).split(self._lengths, 2) for x in (key, value))
        parts = [_causal(*row, scale) for row in zip(query.split(self._new, 2), keys, values, strict=True)]
        return torch.cat([part.transpose(1, 2) for part in parts], 1).transpose(1, 2)

    def unrepeated(self, states: Tensor) -> Tensor:
        """With a mask, `transformers` copies the keys and values for each head that shares them."""
        return states[:, :: max(states.shape[1] // (self.key_heads or states.shape[1]), 1)]


def _causal(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """The queries are the last of the keys' tokens."""
    count, shared = query.shape[2], key.shape[2] - query.shape[2]
    attend = partial(scaled_dot_product_attention, scale=scale, enable_gqa=query.is_cpu)
    if not query.is_cpu:  # not all of a GPU's fast kernels take shared heads
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    if not shared or query.is_cpu and count > max(shared, _FEW_QUERIES):
        # With a mask a CPU computes the half that is masked too, which costs more than a few blank queries.
        return attend(pad(query, (0, 0, shared, 0)), key, value, is_causal=True)[:, :, shared:]
    if query.is_cpu and count > _MOST_QUERIES:  # there the mask is written out
        first = _causal(query[:, :, :-_MOST_QUERIES], key[:, :, :-_MOST_QUERIES], value[:, :, :-_MOST_QUERIES], scale)
        return torch.cat([first, _causal(query[:, :, -_MOST_QUERIES:], key, value, scale)], 2)
    mask = causal_lower_right(0, 0)  # given its lengths, it would ask the host for a tensor of that size
    mask.seq_len_q, mask.seq_len_kv = count, count + shared
    return attend(query, key, value, mask)


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    differing = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))


def longest_packed_row(model: PreTrainedModel) -> int:
    """The most tokens that a row of this model can have in a `Packing`; 0 if it takes none. A check must confirm it."""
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
    return min(getattr(config, name, None) or sys.maxsize for name in _WINDOWS)
