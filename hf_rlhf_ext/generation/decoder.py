"""Sampling from the policy in this process, a token at a time, and recording all that an update needs."""

import copy
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import ceil
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from transformers import (
    DynamicCache,
    LogitsProcessor,
    NoBadWordsLogitsProcessor,
    NoRepeatNGramLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    SuppressTokensLogitsProcessor,
)

from ..models.lm_head import working_weight
from ..models.packing import Packing
from ..models.policy import Policy, Prediction, entropy_of
from ..rollout import Episodes, Prompts
from .cache import PackedCache, ReadPrompts, append_in_place, stacked
from .stopping import Stopping

_MOST_FROZEN_BYTES = 2**32

_STEPS_BETWEEN_LOOKS = 16
"""On an accelerator, looking for finished rows means waiting for it."""


class Sampler(Protocol):
    def sample(self, prompts: Prompts) -> Episodes:
        """An episode for each prompt, in their order. `Episodes.from_ids` makes them from token ids."""

    def sync_weights(self) -> None:
        """Take over the policy's weights as they are now. All processes call it together, before they sample."""


class Step(NamedTuple):
    """One new token for each row. All are (batch)."""

    tokens: Tensor
    logprobs: Tensor
    values: Tensor
    entropy: Tensor


@dataclass
class Decoder:
    """Follows its own settings alone, whatever the model's generation config says.

    Finished rows leave the batch. Where its prompts were packed, rows that have waited take their places.
    """

    policy: Policy
    stopping: Stopping
    top_k: int = 0
    top_p: float = 1.0
    batch_size: int = 64
    min_p: float = 0.0
    processors: Sequence[LogitsProcessor] = ()
    cache: Any = field(default=None, init=False)
    read: ReadPrompts | None = field(default=None, init=False)
    will_refill: bool = field(default=False, init=False)
    num_generated: Tensor = field(init=False, repr=False)
    head_weight: Tensor | None = field(default=None, init=False)
    frozen_hidden_states: Tensor | None = field(default=None, init=False)

    def sync_weights(self) -> None:
        """It has no weights but the policy's own."""

    @torch.no_grad()
    def sample(self, prompts: Prompts) -> Episodes:
        policy, count = self.policy, len(prompts.ids)
        episodes = Episodes.from_ids(prompts, [[]] * count, [False] * count, policy.device)
        # Prompts of like length go together, so that little of each batch is padding.
        waiting = deque(sorted(range(count), key=lambda row: -len(prompts.ids[row])))
        decoder = copy.copy(self)  # which holds the batch
        decoder.top_k, decoder.will_refill = 1 if prompts.greedy else self.top_k, count > self.batch_size
        decoder.read = None if decoder.will_refill else prompts.read  # it would grow past the bound on memory
        with policy.sampling():
            while waiting:
                decoder._begin(prompts, episodes, waiting, ceil(len(waiting) / ceil(len(waiting) / self.batch_size)))
                decoder._complete(prompts, episodes, waiting)

        episodes.loss_mask, episodes.has_logprobs = episodes.completion_mask, True
        for tensor in (episodes.logprobs, episodes.values, episodes.entropy):
            tensor.masked_fill_(~episodes.loss_mask, 0)
        if not episodes.logprobs.isfinite().all():
            raise FloatingPointError("The model gives NaN or infinite logits. If it has trained, lower learning_rate.")
        # A fast path that decoded wrongly is switched off, and the episodes are sampled again.
        if policy.check_if_due(episodes, just_sampled=True):
            return episodes
        if prompts.read is not None:
            prompts.read.packing, prompts.read.states = None, {}
        return self.sample(prompts)

    def _begin(self, prompts: Prompts, episodes: Episodes, waiting: deque[int], most: int) -> None:
        """Make a batch of the first rows that are `waiting`, and sample its first tokens."""
        rows, device = [waiting.popleft() for _ in range(min(most, len(waiting)))], self.policy.device
        self.rows, self.all_uniforms = torch.tensor(rows, device=device), prompts.uniforms.to(device)
        width = episodes.input_ids.shape[1] - prompts.uniforms.shape[1]
        prompt = self.rows, slice(width - max(len(prompts.ids[row]) for row in rows), width)
        self.start(episodes.input_ids[prompt], episodes.attention_mask[prompt])
        self._add_token(episodes)

    def _complete(self, prompts: Prompts, episodes: Episodes, waiting: deque[int]) -> None:
        limits, length = prompts.max_new_tokens, prompts.uniforms.shape[1]
        seen, ends = Counter[int](), dict[int, int | None]()
        while True:
            going, counts = [], self.num_generated.tolist()
            so_far = episodes.input_ids[:, -length:][self.rows, : max(counts)].tolist()
            for index, (row, ids, count) in enumerate(zip(self.rows.tolist(), so_far, counts, strict=True)):
                if row not in ends:
                    count = min(count, limits[row])
                    end, seen[row] = self.stopping.length(ids[:count], count - seen[row]), count
                    if end is None and count < limits[row]:
                        going.append(index)
                    else:
                        ends[row] = end
            if not going:
                break
            if len(going) < len(counts):
                self.keep(self.rows.new_tensor(_with_fewest_moves(going)))
            free = self.batch_size - len(going)
            if isinstance(self.cache, PackedCache) and waiting and free >= min(len(waiting), self.batch_size / 4):
                self._refill(prompts, episodes, waiting, free)
                continue
            room = length - max(counts[index] for index in going)
            for _ in range(min(room, _STEPS_BETWEEN_LOOKS) if self.must_not_wait else 1):
                self._add_token(episodes)
        self.cache = self.head_weight = self.frozen_hidden_states = None

        rows, lengths = list(ends), self.rows.new_tensor([end or limits[row] for row, end in ends.items()])
        episodes.attention_mask[rows, -length:] = (
            torch.arange(length, device=lengths.device) < lengths[:, None]
        ).long()
        episodes.finished[rows] = episodes.finished.new_tensor([end is not None for end in ends.values()])

    def _refill(self, prompts: Prompts, episodes: Episodes, waiting: deque[int], free: int) -> None:
        new = copy.copy(self)
        new._begin(prompts, episodes, waiting, free)
        if not isinstance(new.cache, PackedCache):
            return new._complete(prompts, episodes, deque())
        self.cache.join(new.cache)
        for name in ("input_ids", "attention_mask"):
            setattr(self, name, stacked(getattr(self, name), getattr(new, name), self.cache.mask.shape[1] + 1))
        self.rows = torch.cat([self.rows, new.rows])
        self.num_generated = torch.cat([self.num_generated, new.num_generated])

    def start(self, input_ids: Tensor, attention_mask: Tensor) -> None:
        """Begin a batch, from prompts that are padded on the left."""
        self.input_ids, self.attention_mask, self.is_padded = input_ids, attention_mask, not attention_mask.all()
        self.cache, self.num_generated, self.unread = None, input_ids.new_zeros(len(input_ids)), input_ids.shape[1]
        self.head_weight = working_weight(self.policy.head.weight) if self.policy.chunked_head else None

    def step(self, uniforms: Tensor) -> Step:
        policy, is_first = self.policy, self.cache is None
        may_pack = is_first and policy.use_cache and policy.packs_prompts
        rows, earlier = (self.input_ids, self.attention_mask), self.read.packing if self.read else None
        if packing := may_pack and policy.packing(*rows, policy.max_new_tokens, earlier, always=self.will_refill):
            self.cache = PackedCache(packing, self.read)
            prediction = self._predict(self.cache.prompt_inputs(), packing)
        else:
            prediction = self._predict(self._inputs())
        if not isinstance(self.cache, PackedCache):
            self.cache = prediction.cache
            if is_first:
                append_in_place(self.cache)
        step = self._choose(prediction, uniforms)
        self.input_ids = torch.cat([self.input_ids, step.tokens[:, None]], 1)
        self.attention_mask = torch.nn.functional.pad(self.attention_mask, (0, 1), value=1)
        return step

    def keep(self, rows: Tensor) -> None:
        """Go on with at least these rows of the batch."""
        for name in ("rows", "input_ids", "attention_mask", "num_generated"):
            setattr(self, name, getattr(self, name)[rows])
        if self.cache is not None:
            self.cache.reorder_cache(rows)

    @property
    def must_not_wait(self) -> bool:
        return self.policy.device.type != "cpu"

    def _inputs(self) -> dict[str, Any]:
        ids = self.input_ids if self.cache is None else self.input_ids[:, -1:]
        inputs = self.policy.inputs(ids, self.attention_mask)
        if isinstance(self.cache, PackedCache):
            return inputs | {"attention_mask": self.cache.next_mask(ids)}
        if self.must_not_wait and self.policy.has_fixed_shapes and isinstance(self.cache, DynamicCache):
            # The model would look whether its mask is all ones, and the host would wait for the answer.
            inputs["attention_mask"] = self.attention_mask.bool()[:, None, None] if self.is_padded else None
        return inputs | ({"use_cache": True, "cache": self.cache} if self.policy.use_cache else {})

    def _predict(self, inputs: dict[str, Any], packing: Packing | None = None) -> Prediction:
        """Keeps the frozen blocks' output for the positions that it read."""
        last = packing.token_indices[:, -1] - packing.start if packing else None
        with self.policy.recording_frozen_layers() as outputs:
            prediction = self.policy.predict(last, self.num_generated, **inputs)
        if outputs and packing:
            outputs = [self.cache.with_earlier("frozen", outputs[0])[0, packing.token_indices]]
        self.frozen_hidden_states, self.unread = outputs[0][:, -self.unread :] if outputs else None, 1
        return prediction

    def _choose(self, prediction: Prediction, uniforms: Tensor) -> Step:
        self.num_generated += 1
        logits = self.policy.logits(prediction, self.head_weight)
        logprobs, cuts = logits.log_softmax(-1), (self.top_k, self.top_p, self.min_p)
        if self.processors:  # the padding must not count as a token that was seen
            mask = self.attention_mask.bool()
            seen = self.input_ids.where(mask, self.input_ids.gather(1, (~mask).sum(1, keepdim=True)))
            for processor in self.processors:
                logits = processor(seen, logits)
            tokens, entropy = sample_tokens(logits.log_softmax(-1), uniforms, *cuts)[0], entropy_of(logprobs)
        else:
            tokens, entropy = sample_tokens(logprobs, uniforms, *cuts)
        return Step(tokens, logprobs.gather(1, tokens[:, None])[:, 0], prediction.values, entropy)

    def _add_token(self, episodes: Episodes) -> None:
        rows, index, width = self.rows, self.num_generated.clone(), episodes.input_ids.shape[1]
        step, column = self.step(self.all_uniforms[rows, index]), index + (width - episodes.loss_mask.shape[1])
        episodes.input_ids[rows, column], episodes.logprobs[rows, index] = step.tokens, step.logprobs
        episodes.values[rows, index], episodes.entropy[rows, index] = step.values, step.entropy
        if (hidden := self.frozen_hidden_states) is not None and may_keep_frozen_states(episodes, hidden):
            if episodes.frozen_hidden_states is None:
                episodes.frozen_hidden_states = hidden.new_zeros(len(episodes), width - 1, hidden.shape[-1])
            before = torch.arange(-hidden.shape[1], 0, device=rows.device)
            episodes.frozen_hidden_states[rows[:, None], column[:, None] + before] = hidden


def may_keep_frozen_states(episodes: Episodes, some: Tensor) -> bool:
    return episodes.input_ids.numel() * some.shape[-1] * some.itemsize <= _MOST_FROZEN_BYTES


def _with_fewest_moves(rows: list[int]) -> list[int]:
    """`rows`, which are sorted, with the last ones in the gaps among the first, so that the others stay in place."""
    staying, last = set(rows), reversed(rows)
    return [place if place in staying else next(last) for place in range(len(rows))]


def logits_processors(settings: dict[str, Any]) -> list[LogitsProcessor]:
    """None of these depends on the logits' scale, so they may follow the temperature."""
    kinds = {"no_repeat_ngram_size": NoRepeatNGramLogitsProcessor, "bad_words_ids": NoBadWordsLogitsProcessor}
    kinds |= {"suppress_tokens": SuppressTokensLogitsProcessor}
    penalty = float(settings["repetition_penalty"])
    first = [RepetitionPenaltyLogitsProcessor(penalty)] if penalty != 1 else []
    return first + [kind(settings[name]) for name, kind in kinds.items() if settings.get(name)]


def sample_tokens(
    logprobs: Tensor, uniforms: Tensor, top_k: int, top_p: float, min_p: float = 0.0
) -> tuple[Tensor, Tensor]:
    """A token for each row of `logprobs` (batch, vocabulary), and the row's entropy before any cut.

    `uniforms` (batch) in [0, 1) are the only randomness, so a row's token does not depend on the rest of the batch.
    Inverting the cumulative sum needs one random number a row; `multinomial` needs one for each vocabulary entry.
    """
    probs = logprobs.exp()
    entropy = -(probs * logprobs).nansum(-1)

    candidates = None
    if 0 < top_k < probs.shape[-1]:
        probs, candidates = probs.topk(top_k)
    elif top_p < 1:
        probs, candidates = probs.sort(descending=True)
    whole = None
    if min_p:  # as in transformers, top_p is a share of what there was before this cut
        whole, probs = probs.sum(-1, keepdim=True), probs.where(probs >= min_p * probs.amax(-1, keepdim=True), 0)
    cumulative = probs.cumsum_(-1)
    mass = cumulative[:, -1:]
    if top_p < 1:
        last_kept = torch.searchsorted(cumulative, (top_p * (mass if whole is None else whole)).minimum(mass))
        mass = cumulative.gather(1, last_kept)

    # Strictly below the mass even after rounding, or a token that was cut could be drawn.
    point = uniforms[:, None].clamp(max=1 - 2**-22) * mass
    drawn = torch.searchsorted(cumulative, point, right=True).clamp(max=probs.shape[-1] - 1)
    return (drawn if candidates is None else candidates.gather(1, drawn))[:, 0], entropy
