"""The records that pass through an iteration of RL.

    Prompts --sampler--> Episodes --reward functions--> Rewards --advantages--> Rollout --minibatches--> the loss

In shapes, P is the longest prompt in tokens, and T is the most tokens that a completion may have.
"""

import random
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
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
"""The names that the trainer itself logs. A reward's `log_metric` must not take one of them."""

_BOOKKEEPING = re.compile(
    r"(_runtime|_per_second|_time|num_tokens|zero_std|terminated_length|m(in|ax)_length)$|^epoch$|clip_ratio"
)


def describes_the_model(metric: str) -> bool:
    """False for the metrics of an evaluation that describe its speed or the trainer's health."""
    return not _BOOKKEEPING.search(metric)


CANCELLED_SCORE = 2.0**-80
"""Stands in `Rewards.scores` for a sum of 0, where spans cancel each other on their last token.

Such spans still give credit to the tokens that they do not share. A true 0 could not show whether an override of
`compute_rewards` has zeroed or scaled them.
"""


_WITH_PROMPT_COLUMNS = ("input_ids", "attention_mask", "frozen_hidden_states")


@dataclass
class Prompts:
    """What this process is to sample. There is an entry for each completion, so a prompt is repeated for its group."""

    indices: list[int]
    """Each row's index in the dataset."""
    rows: list[Row]
    ids: list[list[int]]
    """Each prompt's token ids."""
    group: Tensor
    """(batch): a number that the completions of one prompt share, on every process."""
    uniforms: Tensor
    """(batch, T): the random numbers from which tokens are drawn."""
    greedy: bool = False
    """Take the likeliest token each time."""
    max_new_tokens: list[int] = field(default_factory=list)
    """Each row's limit. By default, T."""
    seed: tuple[int, ...] = ()
    """Together with a row's group, it decides the task that an environment sets."""
    read: Any = None
    """In an episode of several turns, the `ReadPrompts` in which the decoder keeps what it has read."""

    def __post_init__(self) -> None:
        if not self.max_new_tokens:
            self.max_new_tokens = [self.uniforms.shape[1]] * len(self.ids)

    def select(self, rows: Sequence[int]) -> "Prompts":
        """Those rows, as a batch that has read nothing yet."""
        return Prompts(
            indices=[self.indices[row] for row in rows],
            rows=[self.rows[row] for row in rows],
            ids=[self.ids[row] for row in rows],
            group=self.group[list(rows)],
            uniforms=self.uniforms[list(rows)],
            greedy=self.greedy,
            max_new_tokens=[self.max_new_tokens[row] for row in rows],
            seed=self.seed,
        )

    def task_seeds(self) -> list[int]:
        """A seed for each row's environment. The rows of a group get the same seed, and so the same task."""
        return [random.Random(f"{self.seed} {group}").getrandbits(31) for group in self.group.tolist()]


@dataclass
class Episodes:
    """Sampled completions. Each row is a prompt padded on the left to P, then a completion padded on the right to T.

    This is a dataclass and not a dict, because under DeepSpeed `Trainer` casts the floats in a dict to 16 bits.
    """

    input_ids: Tensor
    """(batch, P + T)"""
    attention_mask: Tensor
    """(batch, P + T)"""
    group: Tensor
    """(batch): a number that the completions of one prompt share."""
    finished: Tensor
    """(batch), false where the completion was truncated at its limit."""
    loss_mask: Tensor
    """(batch, T), true on the tokens that are trained. A tool's output is not among them."""
    logprobs: Tensor
    """(batch, T), as it was when the token was sampled, and 0 outside `loss_mask`. So are the next two."""
    values: Tensor
    entropy: Tensor
    has_logprobs: bool = field(default=True, kw_only=True)
    """False if the sampler recorded no `logprobs`, `values` and `entropy`, until the policy has filled them in."""
    frozen_hidden_states: Tensor | None = field(default=None, kw_only=True)
    """(batch, P + T - 1, hidden): the frozen blocks' output, where the policy keeps it."""
    sampler_logprobs: Tensor | None = field(default=None, kw_only=True)
    """(batch, T): the log-probs of a sampler whose distribution may differ from the policy's, such as vLLM."""
    columns: dict[str, list[Any]] = field(default_factory=dict, kw_only=True)
    """More arguments for the reward functions, from a sampler whose episodes may have several turns."""
    metrics: dict[str, list[float]] = field(default_factory=dict, kw_only=True)
    """The sampler's metrics, each as a list of values to average."""

    @classmethod
    def from_ids(
        cls,
        prompts: Prompts,
        completions: Sequence[Sequence[int]],
        finished: Sequence[bool],
        device: torch.device,
        sampled: Sequence[Sequence[bool]] = (),
    ) -> "Episodes":
        """Episodes with no log-probs yet.

        Args:
            completions: The token ids of each prompt's completion, its EOS included. Each has at most T tokens.
            finished: False for each completion that was truncated.
            sampled: For each completion, false on the tokens that an environment wrote. By default there are none.
        """
        count, length = prompts.uniforms.shape
        prompt_width = max(map(len, prompts.ids))
        input_ids = torch.zeros(count, prompt_width + length, dtype=torch.long)
        attention_mask = torch.zeros_like(input_ids)
        for row, (prompt, completion) in enumerate(zip(prompts.ids, completions, strict=True)):
            columns = slice(prompt_width - len(prompt), prompt_width + len(completion))
            input_ids[row, columns] = torch.tensor([*prompt, *completion])
            attention_mask[row, columns] = 1
        loss_mask = attention_mask[:, prompt_width:].bool()
        for row, flags in enumerate(sampled):
            loss_mask[row, : len(flags)] = torch.tensor(flags)
        return Episodes(
            input_ids=input_ids.to(device),
            attention_mask=attention_mask.to(device),
            group=prompts.group.to(device),
            finished=torch.tensor(finished, device=device),
            loss_mask=loss_mask.to(device),
            logprobs=torch.zeros(count, length, device=device),
            values=torch.zeros(count, length, device=device),
            entropy=torch.zeros(count, length, device=device),
            has_logprobs=False,
        )

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """The rows of all `parts`, one part after another. A tensor that some part lacks is left out."""
        width = max(part.input_ids.shape[1] for part in parts)
        fields: dict[str, Any] = {}
        for name in set.intersection(*(set(part.tensors()) for part in parts)):
            tensors = [part.tensors()[name] for part in parts]
            if name in _WITH_PROMPT_COLUMNS:  # each part has its own P
                gaps = [width - part.input_ids.shape[1] for part in parts]
                tensors = list(map(_pad_left, tensors, gaps))
            fields[name] = torch.cat(tensors)
        fields["columns"] = _joined_lists([part.columns for part in parts])
        fields["metrics"] = _joined_lists([part.metrics for part in parts])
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
        """Refuse what a user's method `source` returned unless it is (batch, T). Another shape could broadcast."""
        shape = tuple(getattr(values, "shape", ()))
        expected = tuple(self.loss_mask.shape)
        if shape != expected:
            raise ValueError(f"{source} gave the shape {shape}; expected a number for each token, {expected}.")
        return values

    def lists(self, tensor: Tensor) -> list[list[Any]]:
        """The completions' part of `tensor` (batch, T or P + T), as lists without the padding."""
        rows = tensor[:, -self.loss_mask.shape[1] :].tolist()
        return [row[:length] for row, length in zip(rows, self.completion_mask.sum(1).tolist(), strict=True)]

    def ids(self) -> list[list[int]]:
        """Each completion's token ids."""
        return self.lists(self.input_ids)

    def tensors(self) -> dict[str, Any]:
        """The fields that hold a tensor, by name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def select(self, rows: Tensor | slice) -> Self:
        """Those rows, without the columns that are padding in all of them."""
        used_columns = self.attention_mask[rows].any(0).nonzero()[:, 0].tolist()
        start = used_columns[0]
        stop = used_columns[-1] + 1
        prompt_width = self.input_ids.shape[1] - self.loss_mask.shape[1]
        selected = {}
        for name, tensor in self.tensors().items():
            if tensor.ndim == 1:
                selected[name] = tensor[rows]
            elif name == "frozen_hidden_states":  # the last token is never read
                selected[name] = tensor[rows, start : stop - 1]
            elif name in _WITH_PROMPT_COLUMNS:
                selected[name] = tensor[rows, start:stop]
            else:
                selected[name] = tensor[rows, : stop - prompt_width]
        return replace(self, **selected)

    def batches(self, size: int) -> Iterator[Self]:
        return (self.select(slice(start, start + size)) for start in range(0, len(self), size))

    def model_inputs(self) -> tuple[Tensor, Tensor]:
        """The ids and the attention mask for a forward pass, whose last T positions predict the completion."""
        return self.input_ids[:, :-1].contiguous(), self.attention_mask[:, :-1].contiguous()

    def logit_positions(self) -> tuple[Tensor, Tensor]:
        """For each of the `targets`: the index in the flattened `model_inputs` that predicts it, and its column."""
        rows, columns = self.loss_mask.nonzero(as_tuple=True)
        row_length = self.input_ids.shape[1] - 1
        first_prediction = row_length - self.loss_mask.shape[1]  # the position of each prompt's last token
        return rows * row_length + first_prediction + columns, columns


def _pad_left(tensor: Tensor, columns: int) -> Tensor:
    """Pad the second axis of `tensor`, which has two axes or three."""
    return pad(tensor, (columns, 0) if tensor.ndim == 2 else (0, 0, columns, 0))


@dataclass
class Rewards:
    """What a run's reward functions gave a batch of episodes."""

    names: list[str]
    """Of the functions. `missing_eos_penalty`, if it is set, is the last."""
    scores: Tensor
    """(functions, batch, T): each function's scores times its weight, on the tokens that they are assigned to."""
    reward_mask: Tensor
    """(functions, batch, T), true where a function put a score, even a score of 0."""
    applies: Tensor
    """(functions, batch), false where a function gave None, and for a function of weight 0, which is only logged."""
    weights: list[float]
    """Each function's weight."""
    reach: list[list[Reach]]
    """The reach of each function, for each row."""
    by_function: list[dict[str, float | None]]
    """For each completion, each function's unweighted total."""
    spans: list[dict[str, list[Span]]]
    """For each completion, the spans that functions gave, unweighted."""
    covered: dict[tuple[int, int, int], list[tuple[int, float]]] = field(default_factory=dict)
    """Where the reach is `span`: by function, row and last token, the first token and weighted score of each span.

    Under `part` or a discount, it holds the spans that carry a score for the whole completion to every token."""
    logged: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    """Values to average: each function's unweighted totals, and what it passed to `log_metric`."""
    extra: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))
    """Columns passed to `log_extra`."""

    @classmethod
    def joined(cls, parts: Sequence["Rewards"]) -> "Rewards":
        """The rows of all `parts`, one part after another."""
        covered: dict[tuple[int, int, int], list[tuple[int, float]]] = {}
        first_row = 0
        for part in parts:
            covered |= {(function, first_row + row, last): x for (function, row, last), x in part.covered.items()}
            first_row += len(part.spans)
        return cls(
            names=parts[0].names,
            scores=torch.cat([part.scores for part in parts], 1),
            reward_mask=torch.cat([part.reward_mask for part in parts], 1),
            applies=torch.cat([part.applies for part in parts], 1),
            weights=parts[0].weights,
            reach=[list(chain(*rows)) for rows in zip(*(part.reach for part in parts), strict=True)],
            by_function=[row for part in parts for row in part.by_function],
            spans=[row for part in parts for row in part.spans],
            covered=covered,
            logged=_joined_lists([part.logged for part in parts]),
            extra=_joined_lists([part.extra for part in parts]),
        )

    def to(self, device: torch.device) -> "Rewards":
        return replace(
            self,
            scores=self.scores.to(device),
            reward_mask=self.reward_mask.to(device),
            applies=self.applies.to(device),
        )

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
        return [
            {"reward": total if is_scored else None, "rewards": by_function, "spans": spans}
            for total, is_scored, by_function, spans in rows
        ]


def cancel_out(scores: Sequence[float]) -> bool:
    """Whether `scores` add up to 0, but for rounding, although they are not all 0."""
    return any(scores) and abs(sum(scores)) <= 1e-9 * max(map(abs, scores))


def _joined_lists(parts: Sequence[dict[str, list[Any]]]) -> dict[str, list[Any]]:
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
    """Episodes with their advantages. `loss_mask` also leaves out unscored completions, and masked truncated ones."""

    advantages: Tensor
    """(batch, T)"""
    returns: Tensor
    """(batch, T): the critic's targets."""
    ref_logprobs: Tensor | None = field(default=None, kw_only=True)
    """(batch, T): the reference's log-probs, if the loss has a KL term."""
    importance_weights: Tensor | None = field(default=None, kw_only=True)
    """(batch, T): vLLM's importance weights, for a loss that reads them. Otherwise they are part of `advantages`."""
    is_blank: bool = field(default=False, kw_only=True)
    """True for a micro-batch that only makes up the count that the engines expect."""
    source: RolloutSource = field(init=False, repr=False)
    """For the logs. A part of a rollout has none, and nor has a rollout that a checkpoint gave back."""

    @classmethod
    def from_source(cls, source: RolloutSource, loss_mask: Tensor, advantages: Tensor, returns: Tensor) -> "Rollout":
        episodes = source.episodes
        advantages = episodes.by_token(advantages, "compute_advantages").detach()
        returns = episodes.by_token(returns, "compute_advantages").detach()
        tensors: dict[str, Any] = episodes.tensors() | {"loss_mask": loss_mask}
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
    """The result of `PPOTrainer.sample`."""

    metrics: dict[str, float]
    episodes: list[Episode]

    def summary(self, samples: int = 32) -> dict[str, Any]:
        """The metrics, and the first few episodes as text."""
        shown = [{"prompt": episode.prompt, "completion": episode.completion} for episode in self.episodes[:samples]]
        return {**self.metrics, "samples": shown}
