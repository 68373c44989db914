"""The rows that are being decoded together, with their cache."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import Cache, DynamicCache

from ..models.lm_head import working_weight
from ..models.packing import Packing
from ..models.policy import Policy
from ..models.predictor import Prediction, entropy_of
from .cache import append_in_place, stacked
from .packed_cache import PackedCache, ReadPrompts
from .tokens import TokenFilters, sample_tokens


class Step(NamedTuple):
    """One new token for each row."""

    tokens: Tensor
    """(batch), like the next three."""
    logprobs: Tensor
    values: Tensor
    entropy: Tensor
    frozen_hidden_states: Tensor | None
    """(batch, tokens that this step read, hidden): the frozen blocks' output, if the policy keeps it."""


class DecodeBatch:
    """`step` adds a token to every row, `keep` drops finished rows, and `join` takes in the rows of another batch.

    Args:
        input_ids, attention_mask: (batch, columns), the prompts padded on the left.
        read: What earlier turns of these episodes have read.
        will_join: Whether other rows will join this batch. Only a packed cache allows that, so it is always used.
    """

    def __init__(
        self,
        policy: Policy,
        filters: TokenFilters,
        input_ids: Tensor,
        attention_mask: Tensor,
        *,
        read: ReadPrompts | None = None,
        will_join: bool = False,
    ) -> None:
        self.policy = policy
        self.filters = filters
        self.input_ids = input_ids
        self.attention_mask = attention_mask
        self.num_generated = input_ids.new_zeros(len(input_ids))
        self.cache: Cache | PackedCache | None = None
        self._read = read
        self._will_join = will_join
        self._is_padded = not attention_mask.all()
        self._unread = input_ids.shape[1]
        """How many columns at the end of `input_ids` the model has not read yet."""
        self._head_weight = working_weight(policy.head.weight) if policy.fast_paths.chunked_head else None

    @property
    def can_join(self) -> bool:
        return isinstance(self.cache, PackedCache)

    def step(self, uniforms: Tensor) -> Step:
        """Read what is new, and draw each row's next token with its random number in `uniforms` (batch)."""
        packing = self._packed_prompts() if self.cache is None else None
        if packing is not None:
            self.cache = PackedCache(packing, self._read)
            prediction, frozen = self._predict_packed_prompts(self.cache)
        else:
            prediction, frozen = self._predict(self._inputs())
        if self.cache is None and prediction.cache is not None:  # the model has made its own, from the prompts
            append_in_place(prediction.cache)
        if not isinstance(self.cache, PackedCache):
            self.cache = prediction.cache

        step = self._choose(prediction, frozen, uniforms)
        self.input_ids = torch.cat([self.input_ids, step.tokens[:, None]], 1)
        self.attention_mask = pad(self.attention_mask, (0, 1), value=1)
        return step

    def keep(self, rows: list[int]) -> bool:
        """Go on with only these rows, in this order. Returns False if the batch cannot shrink, and is unchanged."""
        indices = self.input_ids.new_tensor(rows)
        self.input_ids = self.input_ids[indices]
        self.attention_mask = self.attention_mask[indices]
        self.num_generated = self.num_generated[indices]
        if isinstance(self.cache, PackedCache):
            self.cache.keep(rows, indices)
        elif self.cache is not None:
            self.cache.reorder_cache(indices)
        return True

    def join(self, other: "DecodeBatch") -> None:
        """Append the rows of `other`. Both batches must have taken a step, and `can_join`."""
        assert isinstance(self.cache, PackedCache) and isinstance(other.cache, PackedCache)
        self.cache.join(other.cache)
        width = self.cache.mask.shape[1] + 1  # the cache lacks the token that was just drawn
        self.input_ids = stacked(self.input_ids, other.input_ids, width)
        self.attention_mask = stacked(self.attention_mask, other.attention_mask, width)
        self.num_generated = torch.cat([self.num_generated, other.num_generated])

    def _packed_prompts(self) -> Packing | None:
        paths = self.policy.fast_paths
        if not (paths.cache and paths.packed_prompts):
            return None
        earlier = None if self._read is None else self._read.packing
        return self.policy.pack_prompts(self.input_ids, self.attention_mask, earlier, always=self._will_join)

    def _inputs(self) -> dict[str, Any]:
        """The model's arguments: the last token of each row, or the whole rows where there is no cache."""
        ids = self.input_ids if self.cache is None else self.input_ids[:, -1:]
        inputs: dict[str, Any] = self.policy.inputs(ids, self.attention_mask)
        if isinstance(self.cache, PackedCache):
            return inputs | {"attention_mask": self.cache.next_mask(ids)}
        if not ids.is_cpu and self.policy.has_fixed_shapes and isinstance(self.cache, DynamicCache):
            # Given a 2D mask, the model would look whether it is all ones, and the host would wait for the answer.
            inputs["attention_mask"] = self.attention_mask.bool()[:, None, None] if self._is_padded else None
        if self.policy.fast_paths.cache:
            inputs |= {"use_cache": True, "cache": self.cache}
        return inputs

    def _predict(self, inputs: dict[str, Any]) -> tuple[Prediction, Tensor | None]:
        """The prediction at each row's end, and the frozen blocks' output for the tokens that were new."""
        with self.policy.recording_frozen_layers() as outputs:
            prediction = self.policy.predict(None, self.num_generated, **inputs)
        return prediction, outputs[0][:, -self._unread :] if outputs else None

    def _predict_packed_prompts(self, cache: PackedCache) -> tuple[Prediction, Tensor | None]:
        packing = cache.packing
        last_tokens = packing.token_indices[:, -1] - packing.start
        with self.policy.recording_frozen_layers() as outputs:
            prediction = self.policy.predict(last_tokens, self.num_generated, **cache.prompt_inputs())
        if not outputs:
            return prediction, None
        return prediction, cache.with_earlier("frozen", outputs[0])[0, packing.token_indices]

    def _choose(self, prediction: Prediction, frozen: Tensor | None, uniforms: Tensor) -> Step:
        self.num_generated += 1
        self._unread = 1
        filters = self.filters
        logits = self.policy.logits(prediction, self._head_weight)
        logprobs = logits.log_softmax(-1)
        if filters.processors:
            seen = self._seen_tokens()
            for processor in filters.processors:
                logits = processor(seen, logits)
            tokens, _ = sample_tokens(logits.log_softmax(-1), uniforms, filters.top_k, filters.top_p, filters.min_p)
            entropy = entropy_of(logprobs)
        else:
            tokens, entropy = sample_tokens(logprobs, uniforms, filters.top_k, filters.top_p, filters.min_p)
        return Step(tokens, logprobs.gather(1, tokens[:, None])[:, 0], prediction.values, entropy, frozen)

    def _seen_tokens(self) -> Tensor:
        """`input_ids` with each row's first token in place of its padding, which must not count as seen."""
        is_token = self.attention_mask.bool()
        first_tokens = self.input_ids.gather(1, (~is_token).sum(1, keepdim=True))
        return self.input_ids.where(is_token, first_tokens)
