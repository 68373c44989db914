"""How much better each token did than expected: by a critic, or by the other completions of its prompt."""

import torch
from torch import Tensor

from .statistics import AllReduce, group_means, group_std, masked_sum, no_reduce


def generalized_advantages(
    rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float, stops: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """GAE (Schulman et al., 2016): advantages and returns, 0 where `mask` is false. All tensors are (batch, tokens).

    `values[:, t]` is the critic's estimate before token t is chosen. Tokens outside `mask` are stepped over. No credit
    flows back from past the end of a row, nor from after a token at which `stops` is true.
    """
    discount = torch.full_like(rewards, gamma)
    if stops is not None:
        discount = discount.masked_fill(stops, 0)
    order = (~mask).int().argsort(dim=1, stable=True)  # each row's own tokens, side by side
    rewards, values, discount = (tensor.where(mask, 0).gather(1, order) for tensor in (rewards, values, discount))
    next_values = torch.nn.functional.pad(values[:, 1:], (0, 1))

    advantages = rewards + discount * next_values - values
    for t in reversed(range(rewards.shape[1] - 1)):
        advantages[:, t] += lam * discount[:, t] * advantages[:, t + 1]
    return advantages.scatter(1, order, advantages), values.scatter(1, order, advantages + values)


def rewards_to_go(rewards: Tensor, mask: Tensor, gamma: float, stops: Tensor | None = None) -> Tensor:
    """The discounted sum of each token's reward and those after it. All tensors are (batch, tokens)."""
    return generalized_advantages(rewards, torch.zeros_like(rewards), mask, gamma, 1.0, stops)[1]


def group_advantages(
    returns: Tensor, placed: Tensor, mask: Tensor, group: Tensor, all_reduce: AllReduce = no_reduce
) -> tuple[Tensor, Tensor]:
    """One reward function's `returns` less a baseline: from the whole group (GRPO), and from the others in it (RLOO).

    If k of a completion's scores lie before a token, its baseline is the mean of what the completions earned after
    their own first k scores. With one score a completion that is the mean score; with a score on each token or span,
    it compares position with position, or part with part.

    `group` is (batch), and the rest (batch, tokens). `placed` is true on the tokens that were given a score, be it 0.
    A row with no token in `mask` enters no baseline.
    """
    width = returns.shape[1]
    scores_before = placed.cumsum(1) - placed.long()
    # Column k: the first token after k scores, and the return there. A row that has no such token earned 0.
    positions = torch.arange(width, device=mask.device).where(mask, width)
    starts = torch.full_like(positions, width).scatter_reduce(1, scores_before, positions, "amin")
    earned = torch.nn.functional.pad(returns, (0, 1)).gather(1, starts)

    mean, count = group_means(earned, group, mask.any(1), all_reduce)
    mean_of_others = mean + (mean - earned) / (count - 1).clamp(min=1)
    compared = mask & (count > 1)
    grpo, rloo = (
        (returns - baseline.gather(1, scores_before)).where(compared, 0) for baseline in (mean, mean_of_others)
    )
    return grpo, rloo


def group_scale(
    totals: Tensor, advantages: Tensor, mask: Tensor, group: Tensor, all_reduce: AllReduce = no_reduce
) -> Tensor:
    """(batch, 1): the standard deviation of the group's `totals` (batch), to divide `advantages` (batch, tokens) by.

    Dense scores can differ token by token and still add up alike, and dividing by nearly 0 would blow them up. So the
    scale is never below the root mean square of the advantages. With one score a completion, it never would be.
    """
    counted = mask.any(1)
    mean_squares = masked_sum(advantages.square(), mask) / mask.sum(1).clamp(min=1)
    floor = group_means(mean_squares[:, None], group, counted, all_reduce)[0].sqrt()
    return group_std(totals, group, counted, all_reduce)[:, None].maximum(floor) + 1e-4
