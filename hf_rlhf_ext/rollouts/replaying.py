"""Running the policy over completions that were already sampled."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..models.policy import Policy, Prediction
from .records import Completions


def replay(policy: Policy, completions: Completions, engine: Any = None) -> Prediction:
    """The prediction for each of `completions.targets`."""
    inputs = policy.inputs(*completions.context())
    return policy.predict(completions.mask, trunk=completions.trunk, engine=engine, **inputs)


@torch.no_grad()
def logprobs_of(policy: Policy, completions: Completions, batch_size: int) -> Tensor:
    """(batch, T), 0 past each row's end."""
    parts = _parts(completions, batch_size)
    flat = torch.cat([policy.logprobs(replay(policy, part), part.targets) for part in parts])
    return torch.zeros_like(completions.logprobs).masked_scatter(completions.mask, flat)


@torch.no_grad()
def hidden_states_of(policy: Policy, completions: Completions, batch_size: int) -> Tensor:
    """(tokens, hidden): what the two heads read."""
    return torch.cat([replay(policy, part).hidden for part in _parts(completions, batch_size)])


def _parts(completions: Completions, size: int) -> Iterator[Completions]:
    return (completions.select(slice(start, start + size)) for start in range(0, len(completions), size))
