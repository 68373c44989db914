"""From scores to advantages: how much better each token did than a critic, or its group, led one to expect."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..records import Reach
from ..rollout import CANCELLED_SCORE, Episodes, Rewards, cancel_out
from ..runtime.processes import all_reduce_sum
from ..statistics import AllReduce, group_means, group_std, last_tokens, masked_sum, moments, no_reduce, whiten
from .config import PPOConfig

_LARGEST_FACTOR = 1e6
"""A score that grew by more than this factor was about 0, and had something added to it."""


class AdvantageEstimator:
    """`kl_coef` and `running_std` change as the run goes on. All processes call each method but `credit` together."""

    def __init__(self, args: PPOConfig) -> None:
        self.args, self.kl_coef, self.running_std = args, args.kl_coef, RunningStd()
        self.shares_stops = False
        """Under gae, let one function's span stop every function's credit, as a run of format 1 or 2 began."""

    def __call__(self, episodes: Episodes, rewards: Rewards, kl: Tensor) -> tuple[Tensor, Tensor]:
        """Advantages and returns, (batch, T) like `kl`."""
        args, scores, penalty, group = self.args, self._shaped(rewards), self.kl_coef * kl, episodes.group
        mask, stops = episodes.loss_mask & rewards.scored[:, None], self._stops(rewards)
        credit, own_baseline = self.credit(rewards, mask, shaped=scores), rewards.applies
        if args.advantage_estimator == "gae":
            in_critic = self._critics_share(rewards)
            own_baseline = rewards.applies & ~in_critic
            if group_means(kl[:, :1], group, torch.ones_like(rewards.scored), all_reduce_sum)[1].max() == 1:
                group = torch.zeros_like(group)  # with no groups, the rollout is one

        # Where no score reaches back, nor does the KL penalty: ending early would dodge it, and lose nothing.
        is_local = mask & (_where(rewards, "span") | ~rewards.applies).all(0)[:, None]
        local_kl, penalty = span_advantages(-penalty, mask, is_local, group, all_reduce_sum), penalty * ~is_local
        grpo = rloo = torch.zeros_like(kl)
        by_function = torch.zeros_like(credit)
        for rows, compare in ((_where(rewards, "span"), span_advantages), (~_where(rewards, "span"), group_advantages)):
            for index in all_reduce_sum((rows & own_baseline).sum(1)).nonzero()[:, 0].tolist():
                own = mask & (rows & own_baseline)[index, :, None]
                parts = compare(credit[index], rewards.reward_mask[index], own, group, all_reduce_sum)
                grpo, rloo = grpo + parts[0], rloo + parts[1]
                by_function[index] += parts[0]
        # Where a function gave None, its group's mean stands in, so that it neither helps nor harms that completion.
        stand_ins = mean_where_missing(scores.sum(2), rewards.applies, group, all_reduce_sum)
        totals = scores.sum((0, 2)) + stand_ins.sum(0)

        if args.advantage_estimator == "gae":
            learned = (scores + stand_ins[..., None] * last_tokens(mask)).where(in_critic[..., None], 0).sum(0)
            stops = (stops & in_critic[..., None]).any(0)
            advantages, returns = generalized_advantages(
                learned - penalty, episodes.values, episodes.loss_mask, args.gamma, args.lam, stops
            )
            advantages = advantages + rloo + local_kl[1]
            advantages = advantages / self._scale(totals, advantages, mask, episodes.group)
        else:
            # The KL penalty is a score on every token. It is not scaled: a group of equal rewards has a scale near 0.
            kl_returns = rewards_to_go(-penalty, mask, args.gamma, (stops & _where(rewards, None)[..., None]).any(0))
            reaching = group_advantages(kl_returns, mask, mask & ~is_local, group, all_reduce_sum)
            kl_grpo, kl_rloo = (one + other for one, other in zip(reaching, local_kl, strict=True))
            own, own_kl = (rloo, kl_rloo) if args.advantage_estimator == "rloo" else (grpo, kl_grpo)
            if args.multi_objective_aggregation == "normalize_then_sum":
                own = self._normalised_apart(by_function, scores.sum(2), rewards, mask, group)
            else:
                own = own / self._scale(totals, grpo, mask, group)
            advantages, returns = own + own_kl, credit.sum(0) + kl_returns
        mask = self.loss_mask(episodes, rewards)
        return whiten(advantages, mask, all_reduce_sum) if args.whiten_advantages else advantages, returns

    def credit(self, rewards: Rewards, mask: Tensor, shaped: Tensor | None = None) -> Tensor:
        """Spread each score over the tokens within its reach. Returns (functions, batch, T).

        Args:
            mask: (batch, T), the tokens that may get credit.
            shaped: The result of `_shaped(rewards)`. By default the scores are taken as the functions gave them.
        """
        if shaped is None:
            uncentred = scores = rewards.scores
        else:
            uncentred = self._clipped(rewards) / self.running_std.std
            scores = shaped
        mask = mask.expand_as(scores)
        parts = scores, mask, self._discounts(rewards)[..., None], self._stops(rewards)
        credit = rewards_to_go(*(part.flatten(0, 1) for part in parts)).view_as(scores).cpu()

        # The reach `span` has a discount of 0, so only a span's last token has its credit yet. Fill in the others.
        shifts = (scores - uncentred).cpu()
        uncentred = uncentred.cpu()
        for token, spans in rewards.covered.items():
            function, row, last = token
            span_scores = rescale_spans([score for _, score in spans], float(uncentred[token]))
            shift = float(shifts[token]) / len(spans)  # spans that end on one token share its centring
            for (first, _), score in zip(spans, span_scores, strict=True):
                credit[function, row, first:last] += score + shift
        return credit.to(scores.device).where(mask, 0)

    def loss_mask(self, episodes: Episodes, rewards: Rewards) -> Tensor:
        """The tokens to train. As under TRL, a cut-off completion that is left out has counted in its baseline."""
        kept = rewards.scored & episodes.finished if self.args.mask_truncated_completions else rewards.scored
        return episodes.loss_mask & kept[:, None]

    def update_reward_scale(self, rewards: Rewards) -> None:
        if self.args.scale_rewards == "running" or self.args.scale_rewards == "first" and not self.running_std.count:
            scores = self._clipped(rewards)
            one_group = torch.zeros_like(rewards.scored, dtype=torch.long)
            stand_ins = mean_where_missing(scores.sum(2), rewards.applies, one_group, all_reduce_sum)
            totals = (scores.sum((0, 2)) + stand_ins.sum(0))[rewards.scored]
            self.running_std = self.running_std.including(totals, all_reduce_sum)

    def update_kl_coef(self, kl: Tensor) -> None:
        """For the next rollout, from this one's `kl` (batch, T)."""
        if (args := self.args).kl_target is not None:
            mean = float(moments(kl.sum(1), all_reduce_sum)[0])
            self.kl_coef = adapted_kl_coef(self.kl_coef, mean, args.kl_target, args.num_rollouts, args.kl_horizon)

    def _discounts(self, rewards: Rewards) -> Tensor:
        """(functions, batch)"""
        named: dict[Any, Any] = {None: self.args.gamma, "all": self.args.gamma, "part": 1.0, "total": 1.0, "span": 0.0}
        return rewards.scores.new_tensor([[named.get(reach, reach) for reach in row] for row in rewards.reach])

    def _stops(self, rewards: Rewards) -> Tensor:
        """(functions, batch, T), true on a token past which no later score of that function reaches back."""
        at_spans = rewards.span_ends & _where(rewards, None)[..., None] & self.args.stop_credit_at_spans
        return at_spans | rewards.reward_mask & _where(rewards, "part")[..., None]

    def _critics_share(self, rewards: Rewards) -> Tensor:
        """(functions, batch), true for the scores whose return the critic learns: those that reach `all`.

        It has one value for a token, so it can follow `stop_credit_at_spans` only for a function that it has to itself.
        """
        alike = (self._discounts(rewards) == self.args.gamma) & ~_where(rewards, "span") & ~_where(rewards, "part")
        alike &= rewards.scores.new_tensor(rewards.weights)[:, None] != 0
        is_stopped = all_reduce_sum((self._stops(rewards).any(2) & alike).sum(1, keepdim=True)) > 0
        is_alone = (all_reduce_sum(alike.sum(1)) > 0).sum() == 1
        return alike if is_alone or self.shares_stops else alike & ~is_stopped

    def _scale(self, totals: Tensor, advantages: Tensor, mask: Tensor, group: Tensor) -> Tensor | float:
        if self.args.scale_rewards not in ("group", "batch"):
            return 1.0
        group = group if self.args.scale_rewards == "group" else torch.zeros_like(group)
        return group_scale(totals, advantages, mask, group, all_reduce_sum)

    def _normalised_apart(self, each: Tensor, totals: Tensor, rewards: Rewards, mask: Tensor, group: Tensor) -> Tensor:
        """TRL's normalize_then_sum, from each function's advantages and `totals`, which hold its weight."""
        advantages, sums = torch.zeros_like(each[0]), torch.zeros_like(totals[0])
        for index, weight in enumerate(rewards.weights):
            own, size = mask & rewards.applies[index, :, None], abs(weight) or 1.0
            scale = group_scale(totals[index] / size, each[index] / size, own, group, all_reduce_sum)
            centred = totals[index, :, None] - group_means(totals[index, :, None], group, own.any(1), all_reduce_sum)[0]
            advantages, sums = advantages + each[index] / scale, sums + (centred / scale)[:, 0] * own.any(1)
        return advantages / group_scale(sums, advantages, mask, torch.zeros_like(group), all_reduce_sum)

    def _clipped(self, rewards: Rewards) -> Tensor:
        # A None stays a None, whatever an override of `compute_rewards` has added to all scores.
        scores = rewards.scores.where(rewards.applies[..., None], 0)
        limit = self.args.cliprange_reward
        return scores if limit is None else scores.clamp(-limit, limit)

    def _shaped(self, rewards: Rewards) -> Tensor:
        """The scores (functions, batch, T), clipped, centred and scaled."""
        scores = self._clipped(rewards)
        if self.args.center_rewards:
            pairs = zip(scores, rewards.reward_mask, strict=True)
            scores = torch.stack([center_by_order(*pair, all_reduce_sum) for pair in pairs])
        return scores / self.running_std.std


def _where(rewards: Rewards, reach: Reach) -> Tensor:
    """(functions, batch)"""
    return rewards.applies.new_tensor([[own == reach for own in row] for row in rewards.reach])


def rescale_spans(scores: list[float], new_sum: float) -> list[float]:
    """The scores of spans that end on one token, after that token's score has been changed to `new_sum`.

    Clipping, scaling and an override of `compute_rewards` see only the token's sum. The spans change in proportion, so
    each keeps its sign, and zeroing the token zeroes them all.
    """
    old_sum = CANCELLED_SCORE if cancel_out(scores) else sum(scores)
    if old_sum != 0 and abs(new_sum / old_sum) <= _LARGEST_FACTOR:
        return [score * new_sum / old_sum for score in scores]
    return [score + (new_sum - old_sum) / len(scores) for score in scores]


def generalized_advantages(
    rewards: Tensor, values: Tensor, mask: Tensor, gamma: float | Tensor, lam: float, stops: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """GAE (Schulman et al., 2016): advantages and returns, 0 where `mask` is false. All tensors are (batch, tokens).

    `values[:, t]` is the critic's estimate before token t is chosen. Tokens outside `mask` are stepped over. No credit
    flows back from past the end of a row, nor from after a token at which `stops` is true.
    """
    discount = torch.ones_like(rewards) * gamma
    if stops is not None:
        discount = discount.masked_fill(stops, 0)
    order = (~mask).int().argsort(dim=1, stable=True)  # each row's own tokens, side by side
    rewards, values, discount = (tensor.where(mask, 0).gather(1, order) for tensor in (rewards, values, discount))
    next_values = torch.nn.functional.pad(values[:, 1:], (0, 1))

    advantages = rewards + discount * next_values - values
    for t in reversed(range(rewards.shape[1] - 1)):
        advantages[:, t] += lam * discount[:, t] * advantages[:, t + 1]
    return advantages.scatter(1, order, advantages), values.scatter(1, order, advantages + values)


def rewards_to_go(rewards: Tensor, mask: Tensor, gamma: float | Tensor, stops: Tensor | None = None) -> Tensor:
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
    # The positions are floats here, because a Mac has no minimum of int64 in `scatter_reduce`.
    positions = torch.arange(width, device=mask.device, dtype=torch.float32).where(mask, width)
    starts = torch.full_like(positions, width).scatter_reduce(1, scores_before, positions, "amin").long()
    earned = torch.nn.functional.pad(returns, (0, 1)).gather(1, starts)

    return _less_baselines(returns, earned, scores_before, mask, group, all_reduce)


def span_advantages(
    credit: Tensor, _reward_mask: Tensor, mask: Tensor, group: Tensor, all_reduce: AllReduce = no_reduce
) -> tuple[Tensor, Tensor]:
    """The same for the reach `span`. Every token's baseline is the credit that a token of its group gets on average."""
    earned = masked_sum(credit, mask)[:, None] / mask.sum(1, keepdim=True).clamp(min=1)
    return _less_baselines(credit, earned, torch.zeros_like(mask, dtype=torch.long), mask, group, all_reduce)


def _less_baselines(
    returns: Tensor, earned: Tensor, column: Tensor, mask: Tensor, group: Tensor, all_reduce: AllReduce
) -> tuple[Tensor, Tensor]:
    """Each token is compared with its `column` of what the rows `earned`."""
    mean, count = group_means(earned, group, mask.any(1), all_reduce)
    mean_of_others = mean + (mean - earned) / (count - 1).clamp(min=1)
    grpo, rloo = ((returns - each.gather(1, column)).where(mask & (count > 1), 0) for each in (mean, mean_of_others))
    return grpo, rloo


def mean_where_missing(totals: Tensor, applies: Tensor, group: Tensor, all_reduce: AllReduce = no_reduce) -> Tensor:
    """A stand-in for each total where `applies` is false, and 0 elsewhere. Both are (functions, batch).

    The stand-in is the mean of the function's totals in that group. Where the function gave a whole group None, it is
    the mean over the rollout: a critic compares groups with each other, and would take 0 for a high or a low score.
    """
    stand_ins = torch.zeros_like(totals)
    for index in all_reduce((~applies).sum(1)).nonzero()[:, 0].tolist():
        column = totals[index, :, None]
        group_mean, count = group_means(column, group, applies[index], all_reduce)
        rollout_mean, _ = group_means(column, torch.zeros_like(group), applies[index], all_reduce)
        stand_ins[index] = group_mean.where(count > 0, rollout_mean)[:, 0]
    return stand_ins.where(~applies, 0)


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
