"""Putting groups that teach something in the place of those that do not, as DAPO does (Yu et al., 2025)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..rollout import Rollout
from ..runtime.processes import all_reduce_sum
from .prompts import Schedule

_LEAST_ADVANTAGE = 1e-6


def refilled(
    first: Rollout,
    draw: Callable[[], Rollout],
    advantages: Callable[[Rollout], Tensor],
    rounds: int,
    schedule: Schedule,
) -> tuple[Rollout, dict[str, float]]:
    """`first`, with its idle groups replaced from up to `rounds` more rollouts, and the metrics of that.

    No row moves between processes, so a group takes only a place whose rows lie with the same processes as its own.
    """
    count = len(owners := schedule.owners().reshape(-1, schedule.num_generations).tolist())

    def useful(rollout: Rollout) -> list[int]:
        rows = (advantages(rollout).where(rollout.loss_mask, 0).abs() > _LEAST_ADVANTAGE).any(1)
        return all_reduce_sum(torch.bincount(rollout.group[rows], minlength=count)).nonzero()[:, 0].tolist()

    rollout, idle, drawn, unused = first, sorted(set(range(count)) - set(useful(first))), 0, 0
    while idle and drawn < rounds:
        more, drawn, rows = draw(), drawn + 1, torch.arange(len(first), device=first.group.device)
        for group in useful(more):
            if (place := next((x for x in idle if owners[x] == owners[group]), None)) is None:
                unused += 1
                continue
            idle.remove(place)
            rows[first.group == place] = len(first) + (more.group == group).nonzero()[:, 0]
        rollout = _chosen_from(rollout, more, rows)
    return rollout, {"refill/rounds": drawn, "refill/idle_groups": len(idle), "refill/unused_groups": unused}


def _chosen_from(first: Rollout, second: Rollout, rows: Tensor) -> Rollout:
    """`rows` of the two, one after the other."""
    fields: dict[str, Any] = {name: x[rows] for name, x in Rollout.joined([first, second]).tensors().items()}
    fields["group"] = first.group
    return Rollout(**fields)
