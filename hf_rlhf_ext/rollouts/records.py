"""What sampling produces, and what an update and a person need of it."""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

from torch import Tensor


@dataclass
class Completions:
    """Prompts padded on the left to P tokens, then completions padded on the right to T.

    A dataclass and not a dict, because under DeepSpeed `Trainer` casts the floats in a dict to 16 bits.
    """

    input_ids: Tensor
    """(batch, P + T)"""
    attention_mask: Tensor
    """(batch, P + T)"""
    trunk: Tensor | None
    """(batch, P + T - 1, hidden): the frozen blocks' output, where it is kept."""
    logprobs: Tensor
    """(batch, T), like all that follow: recorded while sampling, and 0 past a row's end."""
    values: Tensor
    entropy: Tensor

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def mask(self) -> Tensor:
        """(batch, T), true on the sampled tokens."""
        return self.attention_mask[:, -self.logprobs.shape[1] :].bool()

    @property
    def targets(self) -> Tensor:
        """The sampled tokens of all rows, in one line."""
        return self.input_ids[:, -self.logprobs.shape[1] :][self.mask]

    def ids(self) -> list[list[int]]:
        rows = self.input_ids[:, -self.logprobs.shape[1] :].tolist()
        return [row[:length] for row, length in zip(rows, self.mask.sum(1).tolist(), strict=True)]

    def tensors(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def select(self, rows: Tensor | slice) -> Self:
        """Those rows, without the columns that are padding in all of them."""
        used = self.attention_mask[rows].any(0).nonzero()[:, 0].tolist()
        start, stop = used[0], used[-1] + 1
        prompt_width = self.input_ids.shape[1] - self.logprobs.shape[1]
        columns = {
            "input_ids": slice(start, stop),
            "attention_mask": slice(start, stop),
            "trunk": slice(start, stop - 1),
        }
        parts: dict[str, Any] = {
            name: None if tensor is None else tensor[rows, columns.get(name, slice(stop - prompt_width))]
            for name, tensor in self.tensors().items()
        }
        return type(self)(**parts)

    def context(self) -> tuple[Tensor, Tensor]:
        """Ids and attention mask for a forward pass whose last T positions predict the completion."""
        return self.input_ids[:, :-1].contiguous(), self.attention_mask[:, :-1].contiguous()


@dataclass
class Rollout(Completions):
    advantages: Tensor
    returns: Tensor


class Episode(NamedTuple):
    """One completion, for a person to read. `tokens`, `rewards` and `advantages` are equally long."""

    prompt: Any
    completion: str
    tokens: list[str]
    rewards: list[float]
    """Weighted and added up over the reward functions, before the KL penalty and any shaping."""
    advantages: list[float]
    extra: dict[str, Any]
    """What reward functions passed to `log_extra`."""


class Evaluation(NamedTuple):
    metrics: dict[str, float]
    episodes: list[Episode]

    def summary(self, samples: int = 32) -> dict[str, Any]:
        """The metrics, and the first few episodes as text."""
        shown = [{"prompt": episode.prompt, "completion": episode.completion} for episode in self.episodes[:samples]]
        return {**self.metrics, "samples": shown}
