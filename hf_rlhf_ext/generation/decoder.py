"""Sampling from the policy in this process, a token at a time, and recording all that an update needs."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from transformers import (
    DynamicCache,
    LogitsProcessor,
    NoBadWordsLogitsProcessor,
    NoRepeatNGramLogitsProcessor,
    PreTrainedTokenizerBase,
    RepetitionPenaltyLogitsProcessor,
    SuppressTokensLogitsProcessor,
)

from ..data.encoding import Encoder
from ..models.layers import swapped_attributes
from ..models.lm_head import working_weight
from ..models.packing import Packing
from ..models.policy import Policy, Prediction, entropy_of
from ..records import Model
from ..rewards.protocol import decode
from ..rollout import Episodes, Prompts
from .cache import PackedCache, ReadPrompts, append_in_place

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
    """Follows its own settings alone, whatever the model's generation config says. Finished rows leave the batch."""

    policy: Policy
    stopping: "Stopping"
    top_k: int = 0
    top_p: float = 1.0
    batch_size: int = 64
    min_p: float = 0.0
    processors: Sequence[LogitsProcessor] = ()
    cache: Any = field(default=None, init=False)
    read: ReadPrompts | None = field(default=None, init=False)
    head_weight: Tensor | None = field(default=None, init=False)
    frozen_hidden_states: Tensor | None = field(default=None, init=False)

    def sync_weights(self) -> None:
        """It has no weights but the policy's own."""

    @torch.no_grad()
    def sample(self, prompts: Prompts) -> Episodes:
        policy, count = self.policy, len(prompts.ids)
        episodes = Episodes.from_ids(prompts, [[]] * count, [False] * count, policy.device)
        lengths = torch.tensor([len(ids) for ids in prompts.ids])
        read = prompts.read if count <= self.batch_size else None  # which bounds the memory
        with policy.sampling(), swapped_attributes(self, top_k=1 if prompts.greedy else self.top_k, read=read):
            # Prompts of like length go together, so that little of each batch is padding.
            for rows in (-lengths).argsort(stable=True).tensor_split(-(-count // self.batch_size)):
                self._complete(prompts, episodes, rows)

        episodes.loss_mask, episodes.has_logprobs = episodes.completion_mask, True
        for tensor in (episodes.logprobs, episodes.values, episodes.entropy):
            tensor.masked_fill_(~episodes.loss_mask, 0)
        if not episodes.logprobs.isfinite().all():
            raise FloatingPointError("The model gives NaN or infinite logits. If it has trained, lower learning_rate.")
        # A fast path that decoded wrongly is switched off, and the episodes are sampled again.
        if policy.check_if_due(episodes, just_sampled=True):
            return episodes
        if read is not None:
            read.packing, read.states = None, {}
        return self.sample(prompts)

    def _complete(self, prompts: Prompts, episodes: Episodes, rows: Tensor) -> None:
        ends, limits, length = dict.fromkeys(rows.tolist()), prompts.max_new_tokens, prompts.uniforms.shape[1]
        uniforms, width = prompts.uniforms[rows].to(self.policy.device), episodes.input_ids.shape[1] - length
        all_rows = rows = rows.to(self.policy.device)
        prompt = slice(width - max(len(prompts.ids[row]) for row in ends), width)
        self.start(episodes.input_ids[rows, prompt], episodes.attention_mask[rows, prompt])
        interval, seen = 1 if rows.is_cpu else _STEPS_BETWEEN_LOOKS, 0

        for count in range(1, length + 1):
            self._record(self.step(uniforms[:, count - 1]), episodes, rows, count - 1)
            if count % interval and count < length:
                continue
            going, so_far = [], episodes.input_ids[rows, width : width + count].tolist()
            for index, (row, ids) in enumerate(zip(rows.tolist(), so_far, strict=True)):
                if ends[row] is None and seen < limits[row]:
                    ends[row] = self.stopping.length(ids[: limits[row]], min(count, limits[row]) - seen)
                    going += [index] if ends[row] is None and count < limits[row] else []
            seen = count
            if not going:
                break
            if len(going) < len(rows):
                staying = self.keep(rows.new_tensor(_with_fewest_moves(going)))
                rows, uniforms = rows[staying], uniforms[staying]
        self.cache = self.head_weight = self.frozen_hidden_states = None

        lengths = rows.new_tensor([end or limits[row] for row, end in ends.items()])
        episodes.attention_mask[all_rows, width:] = (torch.arange(length, device=rows.device) < lengths[:, None]).long()
        episodes.finished[all_rows] = episodes.finished.new_tensor([end is not None for end in ends.values()])

    def start(self, input_ids: Tensor, attention_mask: Tensor) -> None:
        """Begin a batch, from prompts that are padded on the left."""
        self.input_ids, self.attention_mask, self.is_padded = input_ids, attention_mask, not attention_mask.all()
        self.cache, self.num_generated, self.unread = None, input_ids.new_zeros(()), input_ids.shape[1]
        self.head_weight = working_weight(self.policy.head.weight) if self.policy.chunked_head else None

    def step(self, uniforms: Tensor) -> Step:
        policy, is_first = self.policy, self.cache is None
        may_pack = is_first and policy.use_cache and policy.packs_prompts
        rows, earlier = (self.input_ids, self.attention_mask), self.read.packing if self.read else None
        if packing := may_pack and policy.packing(*rows, policy.max_new_tokens, earlier):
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

    def keep(self, rows: Tensor) -> Tensor:
        """Go on with at least `rows`. Returns the rows that stay."""
        self.input_ids, self.attention_mask = self.input_ids[rows], self.attention_mask[rows]
        if self.cache is not None:
            self.cache.reorder_cache(rows)
        return rows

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

    def _record(self, step: Step, episodes: Episodes, rows: Tensor, index: int) -> None:
        """Write `step` into those `rows`, as the token at `index` of their completions."""
        hidden, width = self.frozen_hidden_states, episodes.input_ids.shape[1]
        column = width - episodes.loss_mask.shape[1] + index
        episodes.input_ids[rows, column], episodes.logprobs[rows, index] = step.tokens, step.logprobs
        episodes.values[rows, index], episodes.entropy[rows, index] = step.values, step.entropy
        if hidden is not None and may_keep_frozen_states(episodes, hidden):
            if episodes.frozen_hidden_states is None:
                episodes.frozen_hidden_states = hidden.new_zeros(len(episodes), width - 1, hidden.shape[-1])
            episodes.frozen_hidden_states[rows, column - hidden.shape[1] : column] = hidden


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


class Stopping:
    """A completion's last token is its first EOS, or the token that completes its first stop string."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, eos_ids: Sequence[int], stop_strings: Sequence[str] = ()
    ) -> None:
        self.tokenizer, self.stop_strings = tokenizer, list(stop_strings)
        # Decoded text has no special tokens, so a stop string that is one has to be looked for by its id.
        added = tokenizer.added_tokens_decoder.items() if stop_strings else ()
        self.eos_ids = {*eos_ids, *(i for i, token in added if token.special and token.content in stop_strings)}
        self._longest = max((len(string.encode()) for string in stop_strings), default=0) + 1

    def length(self, ids: list[int], unseen: int) -> int | None:
        """The length at which `ids` ends, or None. An end before the last `unseen` tokens was ruled out earlier."""
        first = len(ids) - unseen
        end = next((count + 1 for count in range(first, len(ids)) if ids[count] in self.eos_ids), None)
        ids = ids[:end]
        # Decoding the tail first keeps the cost of a token from growing with the length.
        if self.stop_strings and self._stops(ids[max(first - self._longest, 0) :]) and self._stops(ids):
            return bisect_left(range(len(ids) + 1), True, key=lambda count: self._stops(ids[:count]))
        return end

    def _stops(self, ids: list[int]) -> bool:
        text = decode(self.tokenizer, ids)
        return any(string in text for string in self.stop_strings)


def eos_ids_of(model: Model, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Chat models often have several, and name them only in their generation config or their chat template."""
    named = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    found = [tokenizer.eos_token_id, *(named if isinstance(named, list | tuple) else [named])]
    found.append(tokenizer.get_added_vocab().get(Encoder(tokenizer).end_of_turn))
    return list(dict.fromkeys(token for token in found if token is not None))


def stop_strings_of(tokenizer: PreTrainedTokenizerBase, given: Sequence[str] | None) -> list[str]:
    """With what ends the chat template's turns, where the tokenizer has no one token for that."""
    end = Encoder(tokenizer).end_of_turn
    return list(dict.fromkeys([*(given or ()), *([end] if end and end not in tokenizer.get_added_vocab() else [])]))
