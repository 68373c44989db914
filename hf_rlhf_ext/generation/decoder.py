"""Sampling from the policy in this process, a token at a time, and recording all that an update needs."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import ceil

import torch
from torch import Tensor
from transformers import LogitsProcessor

from ..models.policy import Policy
from ..rollout import Episodes, Prompts
from ..runtime.memory import is_out_of_memory
from ..terminal import get_logger
from .batch import DecodeBatch, Step
from .capacity import Capacity
from .packed_cache import ReadPrompts
from .stopping import Stopping
from .tokens import TokenFilters

logger = get_logger(__name__)

_MOST_FROZEN_BYTES = 2**32
_MOST_STEPS_BETWEEN_LOOKS = 16


@dataclass(frozen=True)
class Decoder:
    """The built-in `Sampler`. It follows its own settings, whatever the model's generation config says.

    Finished rows leave the batch. Where the prompts were packed, waiting rows take their places.
    """

    policy: Policy
    stopping: Stopping
    top_k: int = 0
    top_p: float = 1.0
    batch_size: int | None = None
    """The most rows that are decoded together. None leaves it to `capacity`."""
    min_p: float = 0.0
    processors: Sequence[LogitsProcessor] = ()
    capacity: Capacity = field(default_factory=Capacity, repr=False)

    def sync_weights(self) -> None:
        """The decoder runs the policy's own model, so it has nothing to take over."""

    @torch.no_grad()
    def sample(self, prompts: Prompts) -> Episodes:
        # A row's tokens follow from its own random numbers, so another attempt gives the same episodes.
        while True:
            episodes = self._sample_if_it_fits(prompts)
            # If a fast path decoded wrongly, the check switches it off.
            if episodes is not None and self.policy.checks.run_if_due(episodes, just_sampled=True):
                return episodes
            if prompts.read is not None:
                prompts.read.forget()

    def new_batch(
        self, filters: TokenFilters, input_ids: Tensor, mask: Tensor, *, read: ReadPrompts | None, will_join: bool
    ) -> DecodeBatch:
        return DecodeBatch(self.policy, filters, input_ids, mask, read=read, will_join=will_join)

    def _sample_if_it_fits(self, prompts: Prompts) -> Episodes | None:
        """Returns None after running out of memory, having lowered the capacity."""
        with self.policy.sampling():
            size = self.batch_size or self.capacity.rows(self.policy, prompts)
            try:
                return _Decoding(self, prompts, size).run()
            except RuntimeError as error:
                if not is_out_of_memory(error) or self.batch_size or size == 1:
                    raise
        self.capacity.most_rows = size // 2
        logger.warning(f"Sampling {size} completions at once ran out of memory, so it goes on with {size // 2}.")
        return None


class _Rows:
    """A `DecodeBatch`, with the episode that each of its rows belongs to."""

    def __init__(self, batch: DecodeBatch, episodes: list[int], indices: Tensor) -> None:
        self.batch = batch
        self.episodes = episodes
        self.indices = indices
        """`episodes`, on the device."""

    def keep(self, places: list[int]) -> None:
        if self.batch.keep(places):
            self.episodes = [self.episodes[place] for place in places]
            self.indices = self.indices.new_tensor(self.episodes)

    def join(self, other: "_Rows") -> None:
        self.batch.join(other.batch)
        self.episodes += other.episodes
        self.indices = torch.cat([self.indices, other.indices])


class _Decoding:
    """One call of `Decoder.sample`: it fills in an episode for each prompt, at most `size` rows at a time."""

    def __init__(self, decoder: Decoder, prompts: Prompts, size: int) -> None:
        count, self.length = prompts.uniforms.shape
        self.decoder = decoder
        self.prompts = prompts
        self.size = size
        self.device = decoder.policy.device
        self.filters = TokenFilters(
            1 if prompts.greedy else decoder.top_k, decoder.top_p, decoder.min_p, decoder.processors
        )
        self.episodes = Episodes.from_ids(prompts, [[]] * count, [False] * count, self.device)
        self.prompt_width = self.episodes.input_ids.shape[1] - self.length
        self.uniforms = prompts.uniforms.to(self.device)
        # Prompts of like length go together, so that little of each batch is padding.
        self.waiting = deque(sorted(range(count), key=lambda row: -len(prompts.ids[row])))
        self.generated = [0] * count
        """For each episode, the tokens drawn so far. Those after its end are dropped later."""
        self.looked_at = [0] * count
        """Of those, the tokens in which an end has been looked for."""
        self.ends: dict[int, int | None] = {}
        """For each episode that is over, its length, or None if it was cut off at its limit."""

    def run(self) -> Episodes:
        while self.waiting:
            batches_left = ceil(len(self.waiting) / self.size)
            self._decode(self._start(ceil(len(self.waiting) / batches_left)))
        return self._finished_episodes()

    def _start(self, most: int) -> _Rows:
        """Make a batch of the first waiting rows, and draw its first tokens."""
        rows = [self.waiting.popleft() for _ in range(min(most, len(self.waiting)))]
        indices = torch.tensor(rows, device=self.device)
        columns = slice(self.prompt_width - max(len(self.prompts.ids[row]) for row in rows), self.prompt_width)
        will_join = len(self.prompts.ids) > self.size
        batch = self.decoder.new_batch(
            self.filters,
            self.episodes.input_ids[indices, columns],
            self.episodes.attention_mask[indices, columns],
            read=None if will_join else self.prompts.read,  # it would hold more rows than `size` allows
            will_join=will_join,
        )
        started = _Rows(batch, rows, indices)
        self._add_token(started)
        return started

    def _decode(self, rows: _Rows) -> None:
        """Go on until every row of the batch is over, including those that join it."""
        while going := self._look_for_ends(rows):
            unfinished = [rows.episodes[place] for place in going]
            if len(going) < len(rows.episodes):
                rows.keep(_with_fewest_moves(going))

            free = self.size - len(going)
            if rows.batch.can_join and self.waiting and free >= min(len(self.waiting), self.size / 4):
                newcomers = self._start(free)
                if newcomers.batch.can_join:
                    rows.join(newcomers)
                else:
                    self._decode(newcomers)
                del newcomers  # frees their cache, of which `rows` has a copy
                continue

            counts = [self.generated[row] for row in unfinished]
            tokens_left = max(self.prompts.max_new_tokens[row] - self.generated[row] for row in unfinished)
            room = self.length - max(counts)
            for _ in range(min(steps_before_next_look(self.device, min(counts)), tokens_left, room)):
                self._add_token(rows)

    def _look_for_ends(self, rows: _Rows) -> list[int]:
        """Note the episodes that are over. Returns the places in the batch of the others."""
        longest = max(self.generated[row] for row in rows.episodes)
        completions = self.episodes.input_ids[rows.indices, self.prompt_width : self.prompt_width + longest].tolist()
        going = []
        for place, (row, ids) in enumerate(zip(rows.episodes, completions, strict=True)):
            if row in self.ends:
                continue
            limit = self.prompts.max_new_tokens[row]
            count = min(self.generated[row], limit)
            end = self.decoder.stopping.length(ids[:count], count - self.looked_at[row])
            self.looked_at[row] = count
            if end is None and count < limit:
                going.append(place)
            else:
                self.ends[row] = end
        return going

    def _add_token(self, rows: _Rows) -> None:
        """Take a step, and write it into the episodes. The host waits for none of this."""
        episodes = self.episodes
        column = rows.batch.num_generated.clone()
        step = rows.batch.step(self.uniforms[rows.indices, column])
        episodes.input_ids[:, self.prompt_width :][rows.indices, column] = step.tokens
        episodes.logprobs[rows.indices, column] = step.logprobs
        episodes.values[rows.indices, column] = step.values
        episodes.entropy[rows.indices, column] = step.entropy
        self._keep_frozen_states(step, rows.indices, column)
        for row in rows.episodes:
            self.generated[row] += 1

    def _keep_frozen_states(self, step: Step, rows: Tensor, column: Tensor) -> None:
        """A step's states belong to the tokens that it read, which end just before the `column` that it wrote."""
        episodes = self.episodes
        hidden = step.frozen_hidden_states
        if hidden is None or not may_keep_frozen_states(episodes, hidden):
            return
        if episodes.frozen_hidden_states is None:
            shape = len(episodes), episodes.input_ids.shape[1] - 1, hidden.shape[-1]
            episodes.frozen_hidden_states = hidden.new_zeros(shape)
        offsets = torch.arange(self.prompt_width - hidden.shape[1], self.prompt_width, device=self.device)
        episodes.frozen_hidden_states[rows[:, None], column[:, None] + offsets] = hidden

    def _finished_episodes(self) -> Episodes:
        episodes = self.episodes
        ends = [self.ends[row] for row in range(len(episodes))]
        lengths = [end or limit for end, limit in zip(ends, self.prompts.max_new_tokens, strict=True)]
        is_token = torch.arange(self.length, device=self.device) < torch.tensor(lengths, device=self.device)[:, None]
        episodes.attention_mask[:, self.prompt_width :] = is_token
        episodes.loss_mask = is_token
        episodes.finished = episodes.finished.new_tensor([end is not None for end in ends])
        episodes.has_logprobs = True
        for recorded in (episodes.logprobs, episodes.values, episodes.entropy):
            recorded.masked_fill_(~is_token, 0)
        if not episodes.logprobs.isfinite().all():
            raise FloatingPointError(
                "The model gives NaN or infinite logits. If it has trained, lower learning_rate. "
                "Some models, such as Gemma, overflow in float16: for those, set fp16=False."
            )
        return episodes


def steps_before_next_look(device: torch.device, generated: int) -> int:
    """How many tokens to draw before looking for finished rows again, when the shortest row has `generated` tokens.

    A look makes the host wait for an accelerator, so the looks grow apart: after 1, 2, 4, 8, 16, 32, 48, ... tokens.
    A short answer then costs under twice its own passes, and a long one costs one wait in 16 tokens.
    """
    if device.type == "cpu":
        return 1
    return min(generated, _MOST_STEPS_BETWEEN_LOOKS)


def may_keep_frozen_states(episodes: Episodes, example: Tensor) -> bool:
    """Whether states of `example`'s width and dtype are small enough to keep for all tokens of `episodes`."""
    return episodes.input_ids.numel() * example.shape[-1] * example.itemsize <= _MOST_FROZEN_BYTES


def _with_fewest_moves(places: list[int]) -> list[int]:
    """Order the sorted `places` so that the last ones fill the gaps among the first, and the others need no copy."""
    staying = set(places)
    from_the_end = reversed(places)
    return [place if place in staying else next(from_the_end) for place in range(len(places))]
