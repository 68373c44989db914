"""A batch packed into one sequence: it has no padding, and a prefix that several rows share is in it once.

A group's prompt and a preference pair's prompt are both such shared prefixes. `mixers.py` diverts the layers in which
tokens meet. `attention.py` then gives each token the keys of its own row, and `recurrence.py` the state of its own row.
"""

import inspect
import math
import sys
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import pairwise
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .attention import AttentionRule, PaddedAttention, RowByRowAttention, Segment
from .mixers import RECURRENT_LAYER_TYPES, Mixing, is_recurrent, layer_types, mixing_mask
from .recurrence import RecurrentLayer, Run, Schedule

_KNOWN_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention", "moe", "mlp", *RECURRENT_LAYER_TYPES}


class Packing:
    """The packed form of one batch. It is the `Mixing` of a pass that needs no cache.

    Args:
        input_ids, attention_mask: (batch, columns), padded on either side or on both.
        model: The model that will read the sequence.
        earlier: The packing of an episode's previous turn. What a row shares with it is not packed again, and `attend`
            then takes the keys and values of both. This packing's tokens are numbered from `start`.
        for_decoding: Whether the rows are prompts, which need a recurrent layer's state at their ends.
    """

    def __init__(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        model: PreTrainedModel,
        earlier: "Packing | None" = None,
        *,
        for_decoding: bool = False,
    ) -> None:
        self.config = model.config.get_text_config()
        self._most_tokens = math.inf
        if getattr(self.config, "attn_temperature_tuning", False):
            # Llama 4 scales attention by a token's index in its input, whatever its position id.
            self._most_tokens = self.config.floor_scale - 1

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
        self._for_decoding = for_decoding
        self._runs: list[Run] = []
        self._earlier_runs: int = 0 if earlier is None else len(earlier._runs)
        self._run_ending_at: dict[int, int] = {}
        """By the index of a run's last token, its number as a `source` of later runs."""

        order = sorted(range(len(texts)), key=texts.__getitem__)
        if not is_recurrent(self.config):
            for row in order:
                self.rows[row] = self._append(texts[row], self._longest_shared_prefix(texts[row], earlier))
        elif for_decoding:
            for row in order:
                self.rows[row] = self._append_prompt(texts[row], earlier)
        else:
            for row, trunk in zip(order, trunk_lengths([texts[row] for row in order]), strict=True):
                self.rows[row] = self._append_trunk_and_branch(texts[row], trunk)

    def _append(self, ids: list[int], shared: list[int]) -> list[int]:
        """Add a row, of which the first tokens are already at the indices `shared`. Returns all of its indices."""
        new = ids[len(shared) :]
        first = self.start + len(self._ids)
        indices = [*shared, *range(first, first + len(new))]
        self._ids += new
        self._positions += range(len(shared), len(ids))
        self._sorted_rows.append((ids, indices))
        if new:
            self._segments.append(Segment(indices, len(new)))
        return indices

    def _longest_shared_prefix(self, ids: list[int], earlier: "Packing | None" = None) -> list[int]:
        """The indices of the longest start of `ids` that this packing, or the `earlier` one, holds already."""
        shared: list[int] = []
        if self._sorted_rows:  # rows come in sorted order, so no other row shares more than the previous one
            previous_ids, previous_indices = self._sorted_rows[-1]
            shared = previous_indices[: common_length(previous_ids, ids)]
        if earlier is None:
            return shared
        # The last token is always read, since it predicts the next one.
        place = bisect_left(earlier._sorted_rows, ids[:-1], key=itemgetter(0))
        neighbours = earlier._sorted_rows[max(place - 1, 0) : place + 1]
        return max([shared, *(indices[: common_length(other, ids[:-1])] for other, indices in neighbours)], key=len)

    # A recurrent layer's state is known only at the end of a run, so a row can share only whole runs.

    def _append_trunk_and_branch(self, ids: list[int], trunk: int) -> list[int]:
        """The row's first `trunk` tokens are a run that its neighbours share, and the rest is a run of its own."""
        shared = self._longest_shared_prefix(ids)[:trunk]
        indices = self._append(ids, shared if len(shared) == trunk else [])
        if len(shared) < trunk:
            self._add_run(indices[:trunk], source=None, can_be_source=True)
        if trunk < len(ids):
            self._add_run(indices[trunk:], source=self._run_ending_at[indices[trunk - 1]], can_be_source=False)
        return indices

    def _append_prompt(self, ids: list[int], earlier: "Packing | None") -> list[int]:
        """Equal prompts share one run. It goes on from the longest of the `earlier` prompts with which it starts."""
        if len(shared := self._longest_shared_prefix(ids)) == len(ids):
            return self._append(ids, shared)
        shared = []
        source = None
        if earlier is not None:
            starts = [indices for other, indices in earlier._sorted_rows if other == ids[:-1][: len(other)]]
            if shared := max(starts, key=len, default=[]):
                source = earlier._run_ending_at[shared[-1]]
        indices = self._append(ids, shared)
        self._add_run(indices[len(shared) :], source=source, can_be_source=True)
        return indices

    def _add_run(self, indices: list[int], *, source: int | None, can_be_source: bool) -> None:
        self._runs.append(Run(range(indices[0] - self.start, indices[-1] + 1 - self.start), source))
        if can_be_source:
            self._run_ending_at[indices[-1]] = len(self._run_ending_at)

    def runs_of_rows(self) -> list[int]:
        """For each prompt of a packing `for_decoding`, the run with which it ends."""
        return [self._run_ending_at[indices[-1]] for indices in self.rows]

    def __len__(self) -> int:
        return len(self._ids)

    def is_exact(self) -> bool:
        return 0 < len(self) <= self._most_tokens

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

    def inputs(self, mixing: Mixing | None = None) -> dict[str, Any]:
        """The model's arguments, in place of the batch's. A cache passes a `mixing` that also keeps the states."""
        ids, positions = torch.tensor([[self._ids], [self._positions]], device=self._device)
        mask = mixing_mask(self if mixing is None else mixing, ids, self.config)
        return {"input_ids": ids, "position_ids": positions, "attention_mask": mask}

    @contextmanager
    def packed_backbone(self, backbone: nn.Module) -> Iterator[None]:
        """For a model that is called with the whole batch: only its `backbone`, under the LM head, runs packed.

        The experts' balancing loss counts every token of every row. So the router's logits are laid out as the batch
        again, and the model computes that loss as usual, with the batch's mask.
        """

        def pack(_module: nn.Module, _args: object, kwargs: dict[str, Any]) -> tuple[tuple[()], dict[str, Any]]:
            return (), kwargs | self.inputs()

        def unpack_router_logits(_module: nn.Module, _args: object, output: Any) -> None:
            if layers := getattr(output, "router_logits", None):
                indices = self.token_indices.flatten()
                output.router_logits = tuple(logits.index_select(0, indices.to(logits.device)) for logits in layers)

        with (
            backbone.register_forward_pre_hook(pack, with_kwargs=True),
            backbone.register_forward_hook(unpack_router_logits),
        ):
            yield

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        """Causal attention within each row. All tensors are (1, heads, packed tokens, head size)."""
        return self._attention(query, key, value, rule)

    def recur(self, layer: RecurrentLayer, hidden: Tensor) -> Tensor:
        return self.schedule(layer, hidden)[0]

    @cached_property
    def _attention(self) -> RowByRowAttention | PaddedAttention:
        if self._device.type == "cpu":
            return RowByRowAttention(self._segments)
        return PaddedAttention(self._segments, self._device)

    @cached_property
    def schedule(self) -> Schedule:
        return Schedule(self._runs, self._device, earlier_runs=self._earlier_runs, keeps_states=self._for_decoding)


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of the prefix that two sequences share."""
    differing = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))


def trunk_lengths(rows: list[list[int]]) -> list[int]:
    """Split sorted rows into families, so that reading each family's common prefix, its *trunk*, once saves the most.

    Returns:
        The length of each row's trunk. A row that is alone in its family is all trunk.
    """
    common = [common_length(*pair) for pair in pairwise(rows)]

    def best(start: int, stop: int) -> tuple[int, list[int]]:
        """The tokens saved among rows[start:stop], and their trunks' lengths."""
        if stop - start == 1:
            return 0, [len(rows[start])]
        depth = min(common[start : stop - 1])
        cuts = [start, *(row for row in range(start + 1, stop) if common[row - 1] == depth), stop]
        parts = [best(*part) for part in pairwise(cuts)]
        saved_apart = sum(saved for saved, _ in parts)
        saved_together = depth * (stop - start - 1)
        if saved_together > saved_apart:
            return saved_together, [depth] * (stop - start)
        return saved_apart, [length for _, lengths in parts for length in lengths]

    return best(0, len(rows))[1]


def obstacle_to_packing(model: PreTrainedModel, *, sharded: bool) -> str | None:
    """Why the model cannot be packed, or None if its config shows no reason. A self-check must then confirm that.

    Args:
        sharded: Whether ZeRO-3 or FSDP splits the model's weights between processes.
    """
    config = model.config.get_text_config()
    if "position_ids" not in inspect.signature(type(model).forward).parameters or getattr(config, "alibi", False):
        return "the model takes no position ids"
    if unknown := set(layer_types(config)) - _KNOWN_LAYER_TYPES:
        return f"the model has layers of the type {min(unknown)}"
    if not model._can_set_attn_implementation():
        return "the model's attention does not go through transformers' AttentionInterface"
    if config._attn_implementation not in ("sdpa", "eager"):
        return f"the model was loaded with the attention {config._attn_implementation}, and not with sdpa"
    if is_recurrent(config) and sharded:
        # ZeRO-3 gathers a layer's weights at each call, so all processes must make the same number of calls.
        return "the model's recurrent layers are sharded"
    if not is_recurrent(config) and any(isinstance(module, nn.Conv1d) for module in model.get_decoder().modules()):
        return "the model has convolutions that its config does not list"
    return None


def longest_packed_row(model: PreTrainedModel) -> int:
    """The most tokens that a row can have in a `Packing`. Llama 4's chunked attention is packed within one chunk."""
    return getattr(model.config.get_text_config(), "attention_chunk_size", None) or sys.maxsize
