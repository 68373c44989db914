"""The records that pass through an iteration of RL: prompts, the episodes sampled for them, and a rollout."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from .records import Reach, Row, Span

METRICS = (
    *("reward", "reward_std", "frac_reward_zero_std", "kl", "kl_coef", "entropy", "explained_variance"),
    *("completions/mean_length", "completions/clipped_ratio", "completions/unscored_ratio", "completions/mean_turns"),
    *("tools/call_frequency", "tools/failure_frequency"),
    *("sampling/sampling_logp_difference/mean", "sampling/importance_sampling_ratio/mean"),
    *("sampling/missing_logp_ratio", "sampling/weightless_ratio"),
    *("policy_loss", "value_loss", "clip_fraction", "approx_kl", "aux_loss", "num_tokens", "step_time"),
    *("episodes", "episodes_per_second"),
    *("loss", "grad_norm", "learning_rate", "epoch", "step"),
)
"""All that the trainer logs of its own."""

CANCELLED_SCORE = 2.0**-80
"""Stands in `Rewards.scores` for a sum of 0, where spans cancel each other on their last token.

Such spans still give credit to the tokens that they do not share. A true 0 could not show whether an override of
`compute_rewards` has zeroed or scaled them.
"""


@dataclass
class Prompts:
    """What this process is to sample: an entry for each completion, so a prompt is repeated for its group."""

    indices: list[int]
    """Of the rows in the dataset."""
    rows: list[Row]
    ids: list[list[int]]
    group: Tensor
    """(batch): the same number, on every process, for the completions of one prompt."""
    uniforms: Tensor
    """(batch, most new tokens): the random numbers from which tokens are drawn."""
    greedy: bool = False
    """Take the likeliest token each time."""
    max_new_tokens: list[int] = field(default_factory=list)
    """For each row. By default, as many as it has `uniforms`."""
    seed: tuple[int, ...] = ()
    """With a row's group, it decides the task that an environment sets."""
    read: Any = None
    """In an episode of several turns, where a sampler may keep what it has read."""

    def __post_init__(self) -> None:
        self.max_new_tokens = self.max_new_tokens or [self.uniforms.shape[1]] * len(self.ids)

    def select(self, rows: Sequence[int]) -> "Prompts":
        lists: list[Any] = [[each[row] for row in rows] for each in (self.indices, self.rows, self.ids)]
        return Prompts(lists[0], lists[1], lists[2], self.group[list(rows)], self.uniforms[list(rows)], seed=self.seed)

    def task_seeds(self) -> list[int]:
        return [random.Random(f"{self.seed} {group}").getrandbits(31) for group in self.group.tolist()]


@dataclass
class Episodes:
    """Prompts padded on the left to P tokens, then completions padded on the right to T.

    A dataclass and not a dict, because under DeepSpeed `Trainer` casts the floats in a dict to 16 bits.
    """

    input_ids: Tensor
    """(batch, P + T)"""
    attention_mask: Tensor
    """(batch, P + T)"""
    group: Tensor
    """(batch)"""
    finished: Tensor
    """(batch), false where the completion was cut off at the limit."""
    loss_mask: Tensor
    """(batch, T), true on the tokens that are trained. Those that follow are (batch, T) too, and 0 elsewhere."""
    logprobs: Tensor
    values: Tensor
    entropy: Tensor
    has_logprobs: bool = field(default=True, kw_only=True)
    """False until the policy has filled in those three, if the sampler did not."""
    frozen_hidden_states: Tensor | None = field(default=None, kw_only=True)
    """(batch, P + T - 1, hidden): the frozen blocks' output, where the policy keeps it."""
    sampler_logprobs: Tensor | None = field(default=None, kw_only=True)
    """(batch, T): the sampler's own, where they may differ from the policy's."""
    columns: dict[str, list[Any]] = field(default_factory=dict, kw_only=True)
    """Arguments for the rewards, from a sampler whose episodes may have several turns."""
    metrics: dict[str, list[float]] = field(default_factory=dict, kw_only=True)
    """The sampler's own, as values to average."""

    @classmethod
    def from_ids(
        cls,
        prompts: Prompts,
        completions: Sequence[Sequence[int]],
        finished: Sequence[bool],
        device: torch.device,
        sampled: Sequence[Sequence[bool]] = (),
    ) -> "Episodes":
        """`sampled` is false on an environment's tokens, if there are any."""
        (count, length), width = prompts.uniforms.shape, max(map(len, prompts.ids))
        input_ids, mask = torch.zeros(2, count, width + length, dtype=torch.long)
        for row, (prompt, completion) in enumerate(zip(prompts.ids, completions, strict=True)):
            columns = slice(width - len(prompt), width + len(completion))
            input_ids[row, columns], mask[row, columns] = torch.tensor([*prompt, *completion]), 1
        loss_mask = mask[:, width:].bool()
        for row, flags in enumerate(sampled):
            loss_mask[row, : len(flags)] = torch.tensor(flags)
        tensors = input_ids, mask, prompts.group, torch.tensor(finished), loss_mask
        unknown = (torch.zeros(count, length) for _ in range(3))
        return Episodes(*(tensor.to(device) for tensor in (*tensors, *unknown)), has_logprobs=False)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Their rows, one after the other."""
        width, fields = max(part.input_ids.shape[1] for part in parts), dict[str, Any]()
        for name in set.intersection(*(set(part.tensors()) for part in parts)):
            is_padded = name in ("input_ids", "attention_mask", "frozen_hidden_states")
            own = ((getattr(part, name), (width - part.input_ids.shape[1]) * is_padded) for part in parts)
            fields[name] = torch.cat([pad(x, (0, 0) * (x.ndim - 2) + (gap, 0)) for x, gap in own])
        fields |= {name: _joined([getattr(part, name) for part in parts]) for name in ("columns", "metrics")}
        return cls(**fields, has_logprobs=parts[0].has_logprobs)

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def completion_mask(self) -> Tensor:
        """(batch, T), true on all of a completion's tokens, trained or not."""
        return self.attention_mask[:, -self.loss_mask.shape[1] :].bool()

    @property
    def read_mask(self) -> Tensor:
        """(batch, P + T - 1), true on all of a row's tokens but its last, which predicts nothing."""
        return (self.attention_mask[:, :-1] * self.attention_mask[:, 1:]).bool()

    @property
    def targets(self) -> Tensor:
        """The trained tokens of all rows, flattened."""
        return self.input_ids[:, -self.loss_mask.shape[1] :][self.loss_mask]

    def unflatten(self, flat: Tensor) -> Tensor:
        """(batch, T) from a number for each of the `targets`."""
        return torch.zeros_like(self.logprobs).masked_scatter(self.loss_mask, flat)

    def by_token(self, values: Tensor, source: str) -> Tensor:
        """Refuses what a user's `source` returned unless it is (batch, T): another shape might broadcast in silence."""
        if (shape := tuple(getattr(values, "shape", ()))) != (expected := tuple(self.loss_mask.shape)):
            raise ValueError(f"{source} gave the shape {shape}; expected a number for each token, {expected}.")
        return values

    def lists(self, tensor: Tensor) -> list[list[Any]]:
        """The completions' part of `tensor` (batch, T or P + T), without the padding."""
        rows = tensor[:, -self.loss_mask.shape[1] :].tolist()
        return [row[:length] for row, length in zip(rows, self.completion_mask.sum(1).tolist(), strict=True)]

    def ids(self) -> list[list[int]]:
        return self.lists(self.input_ids)

    def tensors(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def select(self, rows: Tensor | slice) -> Self:
        """Those rows, without the columns that are padding in all of them."""
        used = self.attention_mask[rows].any(0).nonzero()[:, 0].tolist()
        start, stop = used[0], used[-1] + 1
        whole, completion = slice(start, stop), slice(stop - self.input_ids.shape[1] + self.loss_mask.shape[1])
        columns = {"input_ids": whole, "attention_mask": whole, "frozen_hidden_states": slice(start, stop - 1)}
        parts = {
            name: tensor[rows] if tensor.ndim == 1 else tensor[rows, columns.get(name, completion)]
            for name, tensor in self.tensors().items()
        }
        return replace(self, **parts)

    def batches(self, size: int) -> Iterator[Self]:
        return (self.select(slice(start, start + size)) for start in range(0, len(self), size))

    def model_inputs(self) -> tuple[Tensor, Tensor]:
        """Ids and attention mask for a forward pass whose last T positions predict the completion."""
        return self.input_ids[:, :-1].contiguous(), self.attention_mask[:, :-1].contiguous()

    def logit_positions(self) -> tuple[Tensor, Tensor]:
        """For each of the `targets`: the position in the flattened `model_inputs` that predicts it, and its column."""
        rows, columns = self.loss_mask.nonzero(as_tuple=True)
        return (rows + 1) * (self.input_ids.shape[1] - 1) - self.loss_mask.shape[1] + columns, columns


@dataclass
class Rewards:
    """What a run's reward functions gave a batch of episodes."""

    names: list[str]
    scores: Tensor
    """(functions, batch, T), each function's times its weight."""
    reward_mask: Tensor
    """(functions, batch, T), true where a function put a score, be it 0."""
    applies: Tensor
    """(functions, batch), false where a function gave None, and for a function of weight 0, which is only logged."""
    weights: list[float]
    """Each function's weight."""
    reach: list[list[Reach]]
    """By function and row."""
    by_function: list[dict[str, float | None]]
    """For each completion, each function's unweighted total."""
    spans: list[dict[str, list[Span]]]
    """For each completion, the spans that functions gave, unweighted."""
    covered: dict[tuple[int, int, int], list[tuple[int, float]]] = field(default_factory=dict)
    """Where the reach is `span`: by function, row and last token, the first token and weighted score of each span."""
    logged: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    """Values to average: each function's unweighted totals, and what it passed to `log_metric`."""
    extra: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))
    """Columns passed to `log_extra`."""

    @classmethod
    def joined(cls, parts: Sequence["Rewards"]) -> "Rewards":
        """Their rows, one after the other."""
        names = ("scores", "reward_mask", "applies")
        fields: dict[str, Any] = {name: torch.cat([getattr(part, name) for part in parts], 1) for name in names}
        fields |= {name: [row for part in parts for row in getattr(part, name)] for name in ("by_function", "spans")}
        fields |= {name: _joined([getattr(part, name) for part in parts]) for name in ("logged", "extra")}
        starts = zip(parts, accumulate((len(part.spans) for part in parts), initial=0), strict=False)
        covered = {(i, start + row, last): x for part, start in starts for (i, row, last), x in part.covered.items()}
        reach = [list(chain(*rows)) for rows in zip(*(part.reach for part in parts), strict=True)]
        return cls(parts[0].names, weights=parts[0].weights, reach=reach, covered=covered, **fields)

    @property
    def scored(self) -> Tensor:
        """(batch), false where every function gave None, leaving aside those of weight 0."""
        return self.applies.any(0)

    @property
    def shown_scores(self) -> Tensor:
        """`scores` for logs and reports, with 0 in place of `CANCELLED_SCORE`."""
        return self.scores.where(self.scores != CANCELLED_SCORE, 0)

    @property
    def totals(self) -> Tensor:
        """(batch): each completion's reward, as it is logged."""
        return self.shown_scores.sum((0, 2))

    def as_rows(self) -> list[Row]:
        """For each completion its `reward`, each function's own in `rewards`, and their `spans`."""
        rows = zip(self.totals.tolist(), self.scored.tolist(), self.by_function, self.spans, strict=True)
        return [{"reward": total if ok else None, "rewards": own, "spans": spans} for total, ok, own, spans in rows]


def cancel_out(scores: Sequence[float]) -> bool:
    """Whether `scores` add up to 0, but for rounding, although they are not all 0."""
    return any(scores) and abs(sum(scores)) <= 1e-9 * max(map(abs, scores))


def _joined(parts: Sequence[dict[str, list[Any]]]) -> dict[str, list[Any]]:
    return {name: [x for part in parts for x in part.get(name, ())] for name in dict.fromkeys(chain(*parts))}


@dataclass(frozen=True, kw_only=True)
class RolloutSource:
    """What a rollout was made from."""

    prompts: Prompts
    episodes: Episodes
    rewards: Rewards
    kl: Tensor
    """(batch, T): each token's log-prob minus the reference's."""


@dataclass
class Rollout(Episodes):
    """Episodes with what an update aims at. Its `loss_mask` also leaves out the rows that are to teach nothing."""

    advantages: Tensor
    returns: Tensor
    ref_logprobs: Tensor | None = field(default=None, kw_only=True)
    """Where the loss needs them."""
    is_blank: bool = field(default=False, kw_only=True)
    """True for a micro-batch that only makes up the count that the engines expect."""
    source: RolloutSource = field(init=False, repr=False)
    """For the logs. A part of a rollout has none, and nor has a rollout that a checkpoint gave back."""

    @classmethod
    def from_source(cls, source: RolloutSource, loss_mask: Tensor, advantages: Tensor, returns: Tensor) -> "Rollout":
        episodes = source.episodes
        advantages = episodes.by_token(advantages, "compute_advantages").detach()
        returns = episodes.by_token(returns, "compute_advantages").detach()
        tensors: dict[str, Any] = episodes.tensors() | {"loss_mask": loss_mask, "sampler_logprobs": None}
        rollout = cls(**tensors, advantages=advantages.where(loss_mask, 0), returns=returns)
        rollout.source = source
        return rollout

    def micro_batches(self, rows: Tensor, count: int, parts: int) -> list[Self]:
        """Split `rows` into `parts` micro-batches. The engines expect `count` of them, so blanks make up the rest."""
        batches = [self.select(part) for part in rows.tensor_split(max(parts, 1)) if len(part)]
        return batches + [self._blank() for _ in range(count - len(batches))]

    def without_truncated(self) -> Self:
        """The same rows, with each completion that was cut off turned into padding."""
        mask = self.attention_mask.clone()
        mask[:, -self.loss_mask.shape[1] :] *= self.finished[:, None]
        return replace(self, attention_mask=mask)

    def _blank(self) -> Self:
        """A prompt's last token and the one after it, with nothing to train."""
        row = self.select(slice(1))
        width = row.input_ids.shape[1] - row.loss_mask.shape[1]
        mask = torch.zeros_like(row.attention_mask)
        mask[:, width - 1 : width + 1] = 1
        return replace(row, attention_mask=mask, loss_mask=torch.zeros_like(row.loss_mask), is_blank=True).select(
            slice(1)
        )


class Episode(NamedTuple):
    """One completion, for a person to read. `tokens`, `rewards` and `advantages` are equally long."""

    prompt: Any
    completion: str
    tokens: list[str]
    rewards: list[float]
    """Weighted and added up over the reward functions, before the KL penalty and any shaping."""
    advantages: list[float]
    extra: dict[str, Any]
    """What reward functions passed to `log_extra`; and `env_mask`, where an environment wrote some of the tokens."""
    by_function: dict[str, dict[str, list[Any]]] = {}
    """For each function that applies: its weighted `scores` and the `credit` they give each token, and its `spans`."""


class Evaluation(NamedTuple):
    metrics: dict[str, float]
    episodes: list[Episode]

    def summary(self, samples: int = 32) -> dict[str, Any]:
        """The metrics, and the first few episodes as text."""
        shown = [{"prompt": episode.prompt, "completion": episode.completion} for episode in self.episodes[:samples]]
        return {**self.metrics, "samples": shown}
