"""DAPO's dynamic sampling (Yu et al., 2025): groups whose advantages are all 0 are replaced by newly sampled ones."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..rollout import Rollout
from ..runtime.processes import all_reduce_sum
from .schedule import Schedule

_LEAST_ADVANTAGE = 1e-6


def refilled(
    first: Rollout,
    sample: Callable[[], Rollout],
    advantages: Callable[[Rollout], Tensor],
    most_rounds: int,
    schedule: Schedule,
) -> tuple[Rollout, dict[str, float]]:
    """Replace the idle groups of `first`: those whose advantages are all 0. All processes call this together.

    No row moves between processes, so a group replaces only one whose rows lie on the same processes as its own.

    Args:
        sample: Samples another rollout. It is called at most `most_rounds` times.
        advantages: Gives a rollout's advantages from its rewards alone, since a KL penalty is never quite 0.

    Returns:
        The refilled rollout, and the metrics of refilling it.
    """
    owners = schedule.owners().reshape(-1, schedule.num_generations).tolist()

    def useful_groups(rollout: Rollout) -> list[int]:
        has_advantage = (advantages(rollout).where(rollout.loss_mask, 0).abs() > _LEAST_ADVANTAGE).any(1)
        rows_per_group = torch.bincount(rollout.group[has_advantage], minlength=len(owners))
        return all_reduce_sum(rows_per_group).nonzero()[:, 0].tolist()

    rollout = first
    idle = sorted(set(range(len(owners))) - set(useful_groups(first)))
    rounds = 0
    unused = 0
    while idle and rounds < most_rounds:
        more = sample()
        rounds += 1
        # `rows` picks the refilled rollout from the rows of `rollout` followed by those of `more`.
        rows = torch.arange(len(first), device=first.group.device)
        for group in useful_groups(more):
            place = next((candidate for candidate in idle if owners[candidate] == owners[group]), None)
            if place is None:
                unused += 1
                continue
            idle.remove(place)
            rows[first.group == place] = len(first) + (more.group == group).nonzero()[:, 0]
        joined = Rollout.joined([rollout, more])
        fields: dict[str, Any] = {name: tensor[rows] for name, tensor in joined.tensors().items()}
        fields["group"] = first.group
        rollout = Rollout(**fields)
    return rollout, {"refill/rounds": rounds, "refill/idle_groups": len(idle), "refill/unused_groups": unused}
