"""The records that pass through an iteration of RL: prompts, the episodes sampled for them, and a rollout."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from .records import Row


@dataclass
class Prompts:
    """What this process is to sample: an entry for each completion, so a prompt is repeated for its group."""

    places: list[int]
    """In the dataset."""
    rows: list[Row]
    ids: list[list[int]]
    group: Tensor
    """(batch): the same number, on every process, for the completions of one prompt."""
    uniforms: Tensor
    """(batch, most new tokens): the random numbers from which tokens are drawn."""
    greedy: bool = False
    """Take the likeliest token each time."""
    room: list[int] | None = None
    """Each row's own most new tokens, where some have less room than others."""

    def limits(self) -> list[int]:
        return self.room or [self.uniforms.shape[1]] * len(self.ids)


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
    recorded: bool = field(default=True, kw_only=True)
    """False until the policy has filled in those three, if the sampler did not."""
    trunk: Tensor | None = field(default=None, kw_only=True)
    """(batch, P + T - 1, hidden): the frozen blocks' output, where the fast policy keeps it."""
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
        return Episodes(*(tensor.to(device) for tensor in (*tensors, *unknown)), recorded=False)

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def completion_mask(self) -> Tensor:
        """(batch, T), true on all of a completion's tokens, trained or not."""
        return self.attention_mask[:, -self.loss_mask.shape[1] :].bool()

    @property
    def targets(self) -> Tensor:
        """The trained tokens of all rows, in one line."""
        return self.input_ids[:, -self.loss_mask.shape[1] :][self.loss_mask]

    def spread_out(self, line: Tensor) -> Tensor:
        """(batch, T) from a number for each of the `targets`."""
        return torch.zeros_like(self.logprobs).masked_scatter(self.loss_mask, line)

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
        columns = {"input_ids": whole, "attention_mask": whole, "trunk": slice(start, stop - 1)}
        parts = {
            name: tensor[rows] if tensor.ndim == 1 else tensor[rows, columns.get(name, completion)]
            for name, tensor in self.tensors().items()
        }
        return replace(self, **parts)

    def batches(self, size: int) -> Iterator[Self]:
        return (self.select(slice(start, start + size)) for start in range(0, len(self), size))

    def context(self) -> tuple[Tensor, Tensor]:
        """Ids and attention mask for a forward pass whose last T positions predict the completion."""
        return self.input_ids[:, :-1].contiguous(), self.attention_mask[:, :-1].contiguous()

    def sources(self) -> tuple[Tensor, Tensor]:
        """For each of the `targets`: the place in the flattened `context` that predicts it, and its column of T."""
        rows, columns = self.loss_mask.nonzero(as_tuple=True)
        return (rows + 1) * (self.input_ids.shape[1] - 1) - self.loss_mask.shape[1] + columns, columns


@dataclass
class Rollout(Episodes):
    """Episodes with what an update aims at. Its `loss_mask` also leaves out the rows that are to teach nothing."""

    advantages: Tensor
    returns: Tensor
