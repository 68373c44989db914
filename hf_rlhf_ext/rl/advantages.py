"""From scores to advantages: how much better each token did than a critic, or its group, led one to expect."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..rollout import Episodes, Rewards
from ..runtime.processes import all_reduce_sum
from ..statistics import AllReduce, group_means, group_std, masked_sum, moments, no_reduce, whiten
from .config import PPOConfig


class AdvantageEstimator:
    """`kl_coef` and `running_std` change as the run goes on. All processes call each method together."""

    def __init__(self, args: PPOConfig) -> None:
        self.args, self.kl_coef, self.running_std = args, args.kl_coef, RunningStd()

    def __call__(self, episodes: Episodes, rewards: Rewards, kl: Tensor) -> tuple[Tensor, Tensor]:
        """Advantages and returns, (batch, T) like `kl`."""
        args, scores, penalty = self.args, self._shaped(rewards), self.kl_coef * kl
        mask, stops = episodes.loss_mask & rewards.scored[:, None], rewards.span_ends & args.stop_credit_at_spans

        def against_group(scores: Tensor, reward_mask: Tensor, stops: Tensor) -> Tensor:
            returns = rewards_to_go(scores, mask, args.gamma, stops)
            return torch.stack([*group_advantages(returns, reward_mask, mask, episodes.group, all_reduce_sum), returns])

        def scale(advantages: Tensor) -> Tensor | float:
            if args.scale_rewards not in ("group", "batch"):
                return 1.0
            group = episodes.group if args.scale_rewards == "group" else torch.zeros_like(episodes.group)
            return group_scale(scores.sum((0, 2)), advantages, mask, group, all_reduce_sum)

        if args.advantage_estimator == "gae":
            advantages, returns = generalized_advantages(
                scores.sum(0) - penalty, episodes.values, episodes.loss_mask, args.gamma, args.lam, stops.any(0)
            )
            advantages = advantages / scale(advantages)
        else:
            grpo, rloo, returns = torch.stack(list(map(against_group, scores, rewards.reward_mask, stops))).sum(0)
            # The KL penalty is a score on every token. It is not scaled: a group of equal rewards has a scale near 0.
            kl_grpo, kl_rloo, kl_returns = against_group(-penalty, mask, stops.any(0))
            own, own_kl = (rloo, kl_rloo) if args.advantage_estimator == "rloo" else (grpo, kl_grpo)
            advantages, returns = own / scale(grpo) + own_kl, returns + kl_returns
        mask = self.loss_mask(episodes, rewards)
        return whiten(advantages, mask, all_reduce_sum) if args.whiten_advantages else advantages, returns

    def loss_mask(self, episodes: Episodes, rewards: Rewards) -> Tensor:
        """The tokens to train. As under TRL, a cut-off completion that is left out has counted in its baseline."""
        kept = rewards.scored & episodes.finished if self.args.mask_truncated_completions else rewards.scored
        return episodes.loss_mask & kept[:, None]

    def update_reward_scale(self, rewards: Rewards) -> None:
        if self.args.scale_rewards == "running" or self.args.scale_rewards == "first" and not self.running_std.count:
            totals = self._clipped(rewards).sum((0, 2))[rewards.scored]
            self.running_std = self.running_std.including(totals, all_reduce_sum)

    def update_kl_coef(self, kl: Tensor) -> None:
        """For the next rollout, from this one's `kl` (batch, T)."""
        if (args := self.args).kl_target is not None:
            mean = float(moments(kl.sum(1), all_reduce_sum)[0])
            self.kl_coef = adapted_kl_coef(self.kl_coef, mean, args.kl_target, args.num_rollouts, args.kl_horizon)

    def _clipped(self, rewards: Rewards) -> Tensor:
        limit = self.args.cliprange_reward
        return rewards.scores if limit is None else rewards.scores.clamp(-limit, limit)

    def _shaped(self, rewards: Rewards) -> Tensor:
        """The scores (functions, batch, T), clipped, centred and scaled."""
        scores = self._clipped(rewards)
        if self.args.center_rewards:
            pairs = zip(scores, rewards.reward_mask, strict=True)
            scores = torch.stack([center_by_order(*pair, all_reduce_sum) for pair in pairs])
        return scores / self.running_std.std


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
    returns: Tensor, reward_mask: Tensor, mask: Tensor, group: Tensor, all_reduce: AllReduce = no_reduce
) -> tuple[Tensor, Tensor]:
    """One reward function's `returns` less a baseline: from the whole group (GRPO), and from the others in it (RLOO).

    If k of a completion's scores lie before a token, its baseline is the mean of what the completions earned after
    their own first k scores. With one score a completion that is the mean score; with a score on each token or span,
    it compares position with position, or part with part.

    `group` is (batch), and the rest (batch, tokens). `reward_mask` is true on the tokens that were given a score, be it
    0. A row with no token in `mask` enters no baseline.
    """
    width = returns.shape[1]
    scores_before = reward_mask.cumsum(1) - reward_mask.long()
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


def center_by_order(scores: Tensor, reward_mask: Tensor, all_reduce: AllReduce = no_reduce) -> Tensor:
    """Take from each row's k-th score the mean k-th score of all rows. Both tensors are (batch, tokens).

    `reward_mask` is true on the tokens that were given a score, be it 0.
    """
    order = (reward_mask.cumsum(1) - 1).clamp(min=0)
    sums, counts = (
        all_reduce(torch.zeros_like(scores).scatter_add(1, order, part).sum(0))
        for part in (scores.where(reward_mask, 0), reward_mask.to(scores.dtype))
    )
    return (scores - (sums / counts.clamp(min=1))[order]).where(reward_mask, 0)


@dataclass(frozen=True)
class RunningStd:
    """The standard deviation of all the values seen so far, merged batch by batch (Chan et al., 1979)."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0

    def including(self, values: Tensor, all_reduce: AllReduce = no_reduce) -> "RunningStd":
        if not (added := int(all_reduce(values.new_tensor(len(values))))):
            return self
        mean, variance = (float(moment) for moment in moments(values, all_reduce))
        count, shift = self.count + added, mean - self.mean
        squares = self.squares + variance * (added - 1) + shift**2 * self.count * added / count
        return RunningStd(count, self.mean + shift * added / count, squares)

    @property
    def std(self) -> float:
        """1 while the values are all equal, so that dividing by it is always safe."""
        std = (self.squares / max(self.count - 1, 1)) ** 0.5
        return std if std > 1e-6 * max(abs(self.mean), 1) else 1.0


def adapted_kl_coef(coef: float, kl: float, target: float, episodes: int, horizon: int) -> float:
    """The coefficient after `episodes` whose mean KL was `kl` nats a completion (Ziegler et al., 2019)."""
    error = min(max(kl / target - 1, -0.2), 0.2)
    return coef * (1 + error * episodes / horizon)
