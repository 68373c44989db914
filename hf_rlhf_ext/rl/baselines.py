"""Baselines: the credit that a token could expect, judging by the other completions of its prompt, its *group*.

A baseline is a mean over the group: over all of it under "grpo" (Shao et al., 2024), and over the other completions
under "rloo" (Ahmadian et al., 2024). What each completion contributes to that mean depends on the function's reach:

    reach "span"    The credit of its token in the same *place*, which `rl/contexts.py` defines. A JSON value is thus
                    compared with the same field of the other answers. Where no other completion has a token in that
                    place, each contributes its mean credit per token.
    other reaches   A completion's scores cut it into *stages*: stage k is the tokens that have k scores before them. A
                    token's baseline is of its own stage, to which each completion contributes the credit of its first
                    token in that stage, or 0 if it has no such stage. With one score a completion there is one stage,
                    and the baseline is the group's mean score.

`rl/advantages.py` has a worked example.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..runtime.processes import all_reduce_sum
from ..statistics import AllReduce, group_means, masked_sum, no_reduce
from .contexts import means_by_place


class Compared(NamedTuple):
    """Credit minus its baseline, for both kinds of baseline."""

    to_group: Tensor
    """GRPO's: the mean includes the completion itself."""
    to_others: Tensor
    """RLOO's: the mean leaves the completion out."""
    for_scale: Tensor
    """What a group's scale is taken from. It is `to_group`, as that would be if no token were compared by place.

    Among answers that are all right, comparing by place leaves 0 on all but a few tokens. A scale that was taken from
    those few would blow them up.
    """


def group_advantages(
    credit: Tensor, reward_mask: Tensor, mask: Tensor, group: Tensor, all_reduce: AllReduce = no_reduce
) -> Compared:
    """One function's credit minus its baseline, for every reach but "span".

    Args:
        credit: (batch, T)
        reward_mask: (batch, T), true on the tokens that were given a score, even a score of 0.
        mask: (batch, T). A row with no token in it enters no baseline.
        group: (batch), an id that the completions of one prompt share.
    """
    width = credit.shape[1]
    # stage[t] is k: the number of the row's scores that lie before token t.
    stage = reward_mask.cumsum(1) - reward_mask.long()
    # first_token[k] is the first token of stage k, or `width` if the row has no such stage. The positions are floats,
    # because a Mac's `scatter_reduce` has no minimum of int64.
    positions = torch.arange(width, device=mask.device, dtype=torch.float32).where(mask, width)
    first_token = torch.full_like(positions, width).scatter_reduce(1, stage, positions, "amin").long()
    # What the row contributes to the baseline of stage k: its credit on that token, or the 0 that is padded on.
    contributions = pad(credit, (0, 1)).gather(1, first_token)
    return _subtract_baselines(credit, contributions, stage, mask, group, all_reduce)


def span_advantages(credit: Tensor, token_ids: Tensor, mask: Tensor, group: Tensor, prompt: Tensor) -> Compared:
    """The same for the reach "span", over all processes.

    Args:
        token_ids: (batch, T)
        group: (batch). The rows that give the baseline of a token that is alone in its place.
        prompt: (batch), an id that the completions of one prompt share. It differs from `group` only where a whole
            rollout stands in for a group. The same few tokens after two different prompts are not the same place.
    """
    fallback = completion_advantages(credit, mask, group, all_reduce_sum)
    mean, count = means_by_place(credit, token_ids, mask, prompt)
    has_company = count > 1
    return Compared(
        to_group=(credit - mean).where(has_company, fallback.to_group),
        to_others=(credit - _mean_of_others(mean, credit, count)).where(has_company, fallback.to_others),
        for_scale=fallback.to_group,
    )


def completion_advantages(credit: Tensor, mask: Tensor, group: Tensor, all_reduce: AllReduce = no_reduce) -> Compared:
    """Credit minus one baseline for a whole completion, to which each row contributes its mean credit per token."""
    contributions = masked_sum(credit, mask)[:, None] / mask.sum(1, keepdim=True).clamp(min=1)
    stage = torch.zeros_like(mask, dtype=torch.long)
    return _subtract_baselines(credit, contributions, stage, mask, group, all_reduce)


def total_advantages(totals: Tensor, mask: Tensor, group: Tensor, all_reduce: AllReduce = no_reduce) -> Compared:
    """Each of `totals` (batch) minus the group's mean, on all of its completion's tokens, as in plain GRPO."""
    stage = torch.zeros_like(mask, dtype=torch.long)
    return _subtract_baselines(totals[:, None].expand_as(mask), totals[:, None], stage, mask, group, all_reduce)


def _subtract_baselines(
    credit: Tensor, contributions: Tensor, stage: Tensor, mask: Tensor, group: Tensor, all_reduce: AllReduce
) -> Compared:
    """Subtract from each token's credit the group's mean of `contributions` (batch, stages), at the token's stage."""
    mean, count = group_means(contributions, group, mask.any(1), all_reduce)
    mean_of_others = _mean_of_others(mean, contributions, count)
    has_company = mask & (count > 1)  # a completion that is alone in its group has nothing to be compared with
    to_group = (credit - mean.gather(1, stage)).where(has_company, 0)
    to_others = (credit - mean_of_others.gather(1, stage)).where(has_company, 0)
    return Compared(to_group, to_others, for_scale=to_group)


def _mean_of_others(mean: Tensor, own: Tensor, count: Tensor) -> Tensor:
    # The mean of the n - 1 others = (n × mean - x) / (n - 1) = mean + (mean - x) / (n - 1).
    return mean + (mean - own) / (count - 1).clamp(min=1)
