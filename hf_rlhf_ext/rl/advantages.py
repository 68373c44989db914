"""Advantages: how much better each token did than its group, or a critic, led one to expect.

`rl/credit.py` gives each token t its credit c_f[t] from each reward function f, and `rl/baselines.py` gives the
baseline of that credit. A *group* is the completions of one prompt. Under the estimators "grpo" and "rloo":

    advantage[t] = sum over f of A_f[t] / scale  +  the KL penalty's term

    A_f[t] = (1 - s) × (c_f[t] - baseline_f[t])  +  s × (f's total - the baseline of that total)

The *spillover* s lets every score count a little for every token. Without it, nothing would train a token that no
score reaches, such as a JSON key or the EOS. It is `credit_spillover`, by default 0.2, under a short reach: "span",
"part" or a discount below gamma. If f gives the group's completions m > 10 scores on average, s is multiplied by
10 / m. It is 0 under "all" and "total", and in a group where f put a score on every single token.

A function that gives a completion no span has given it 0. One that gives None is left out for that completion: the
completion gets no advantage from it, and does not enter its baseline.

Under "rloo" the scale is 1. Under "grpo" it is one number for the group:

    scale = max(standard deviation of the total rewards, root mean square of the unscaled advantages) + 0.0001

A total reward counts each score once. With one score a completion the first term is the larger, as in plain GRPO.
With dense scores it is often the second.

By default no score is clipped or centred, and only "gae" whitens the advantages. The KL term is 0 where `kl_coef` is
0, as it is by default in `GRPOTrainer`. Under the estimator "gae", a critic is the baseline of the functions that
reach "all", and of those that reach "total" if gamma is 1. The other functions are compared as under "rloo".

Example, under "grpo" with no KL penalty. A group has the completions A, "abc", and B, "xyz", each with an EOS as its
fourth token. The function `steps` reaches "part". It gives A +1 on tokens 0 and 1, and +3 on tokens 2 and 3. It gives B
one score, of +2 on token 0. The function `style` reaches "span". It gives A -1 on tokens 1 and 2, and B no span.

                                   completion A                    completion B
    credit from steps           1      1      3      3          2      0      0      0
    stage                       0      0      1      1          0      1      1      1
    baseline                  1.5    1.5    1.5    1.5        1.5    1.5    1.5    1.5     (1 + 2) / 2 and (3 + 0) / 2
    credit from style           0     -1     -1      0          0      0      0      0
    baseline                    0  -0.25  -0.25  -0.25          0  -0.25  -0.25  -0.25     (-0.5 + 0) / 2, see below
    sum of differences       -0.5  -1.25   0.75   1.75        0.5  -1.25  -1.25  -1.25
    total minus its mean      0.5    0.5    0.5    0.5       -0.5   -0.5   -0.5   -0.5     the totals are 3 and 2
    0.8 and 0.2 of those     -0.3   -0.9    0.7    1.5        0.3   -1.1   -1.1   -1.1
    divided by 0.964        -0.31  -0.93   0.73   1.56       0.31  -1.14  -1.14  -1.14

The two first tokens are in the same place, so the baseline of `style` is their mean credit there. The totals have a
standard deviation of 0.707. The root mean square is taken with no comparing by place, so with -0.1 and 0.5 on the
first tokens. The two rows then have mean squares of 0.89 and 0.97, and their mean's root, 0.964, is the larger.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..rollout import Episodes, Rewards
from ..runtime.processes import all_reduce_sum
from ..statistics import AllReduce, group_means, group_std, last_tokens, masked_sum, moments, no_reduce, whiten
from .baselines import Compared, completion_advantages, group_advantages, span_advantages, total_advantages
from .config import PPOConfig
from .credit import assign_credit, discounted_sums, discounts, has_reach, is_short_reach
from .shaping import RunningStd, adapted_kl_coef, center_by_order

_MOST_SCORES_SPILLED = 10


class Credited(NamedTuple):
    """What all estimators start from."""

    scores: Tensor
    """(functions, batch, T), weighted and shaped."""
    credit: Tensor
    """(functions, batch, T)"""
    kl_reward: Tensor
    """(batch, T): -kl_coef × (the token's log-prob - the reference's)."""
    mask: Tensor
    """(batch, T): the policy's own tokens, in the completions that some function scored."""


class AdvantageEstimator:
    """Turns a rollout's rewards into advantages. All processes call each method together, each with its own rows."""

    def __init__(self, args: PPOConfig) -> None:
        self.args = args
        self.kl_coef = args.kl_coef
        """Changes as the run goes on, if `kl_target` is set."""
        self.running_std = RunningStd()
        """Of the total rewards. It stays at 1 unless `scale_rewards` is "running" or "first"."""

    def __call__(self, episodes: Episodes, rewards: Rewards, kl: Tensor) -> tuple[Tensor, Tensor]:
        """The advantages, and the returns that a critic learns. Both are (batch, T), like `kl`."""
        mask = episodes.loss_mask & rewards.scored[:, None]
        uncentred, scores = self.shape_scores(rewards)
        credit = assign_credit(scores, rewards, mask, self.args.gamma, uncentred)
        credited = Credited(scores, credit, -self.kl_coef * kl, mask)

        if self.args.advantage_estimator == "gae":
            advantages, returns = self._gae(episodes, rewards, credited)
        else:
            advantages, returns = self._group_relative(episodes, rewards, credited)
        if self.args.whiten_advantages:  # by default, only under "gae"
            advantages = whiten(advantages, self.loss_mask(episodes, rewards), all_reduce_sum)
        return advantages, returns

    def shape_scores(self, rewards: Rewards) -> tuple[Tensor, Tensor]:
        """Clip, centre and scale the scores, none of which is done by default. Returns them uncentred, and centred."""
        clipped = centred = self._clipped(rewards)
        if self.args.center_rewards:
            functions = zip(clipped, rewards.reward_mask, strict=True)
            centred = torch.stack([center_by_order(*function, all_reduce_sum) for function in functions])
        return clipped / self.running_std.std, centred / self.running_std.std

    def _group_relative(self, episodes: Episodes, rewards: Rewards, credited: Credited) -> tuple[Tensor, Tensor]:
        """GRPO and RLOO: the formula at the top of this file."""
        args = self.args
        mask = credited.mask
        group = episodes.group
        by_function = self._compare_functions(episodes, rewards, credited, rewards.applies, group)
        summed = Compared(*(advantages.sum(0) for advantages in by_function))

        # The KL penalty is one more function, with a score on every token. Its reach is "all", or else "span".
        is_local = _kl_is_local(rewards, mask)
        kl_returns = discounted_sums(credited.kl_reward * ~is_local, args.gamma, mask)
        reaching_kl = group_advantages(kl_returns, mask, mask & ~is_local, group, all_reduce_sum)
        local_kl = completion_advantages(credited.kl_reward, is_local, group, all_reduce_sum)

        if args.advantage_estimator == "rloo":
            advantages = summed.to_others
            kl_term = reaching_kl.to_others + local_kl.to_others
        else:
            advantages = summed.to_group
            kl_term = reaching_kl.to_group + local_kl.to_group

        if args.multi_objective_aggregation == "normalize_then_sum":
            advantages = normalize_then_sum(by_function, credited.scores.sum(2), rewards, mask, group)
        else:
            totals = total_rewards(credited.scores, rewards, group)
            advantages = advantages / self._scale(totals, summed.for_scale, mask, group)
        # The KL term is not scaled, because a group of equal rewards has a scale near 0.
        return advantages + kl_term, credited.credit.sum(0) + kl_returns

    def _gae(self, episodes: Episodes, rewards: Rewards, credited: Credited) -> tuple[Tensor, Tensor]:
        """GAE for the scores that reach "all" and for the KL penalty, plus RLOO for the scores of any other reach."""
        args = self.args
        mask = credited.mask
        group = _groups_or_rollout(episodes.group)

        # The critic has one value for a token, so it can learn only the returns that are discounted by gamma.
        is_learned = discounts(rewards, args.gamma) == args.gamma
        is_learned &= ~has_reach(rewards, "span") & ~has_reach(rewards, "part")
        is_learned &= rewards.scores.new_tensor(rewards.weights)[:, None] != 0
        # Where a function gave None, its mean stands in as a score on the last token.
        stand_ins = mean_where_missing(credited.scores.sum(2), rewards.applies, group, all_reduce_sum)
        scores = credited.scores + stand_ins[..., None] * last_tokens(mask)
        is_local = _kl_is_local(rewards, mask)
        token_rewards = scores.where(is_learned[..., None], 0).sum(0) + credited.kl_reward * ~is_local
        advantages, returns = generalized_advantages(
            token_rewards, episodes.values, episodes.loss_mask, args.gamma, args.lam
        )

        short_reaches = self._compare_functions(episodes, rewards, credited, rewards.applies & ~is_learned, group)
        local_kl = completion_advantages(credited.kl_reward, is_local, group, all_reduce_sum)
        advantages = advantages + short_reaches.to_others.sum(0) + local_kl.to_others
        for_scale = advantages + (short_reaches.for_scale - short_reaches.to_group).sum(0)

        totals = credited.scores.sum((0, 2)) + stand_ins.sum(0)
        return advantages / self._scale(totals, for_scale, mask, episodes.group), returns

    def _compare_functions(
        self, episodes: Episodes, rewards: Rewards, credited: Credited, is_compared: Tensor, group: Tensor
    ) -> Compared:
        """A_f of the formula at the top of this file, for each function: (functions, batch, T).

        Args:
            is_compared: (functions, batch). Where it is false, a row gets 0 from that function and enters no baseline.
        """
        credit = credited.credit
        compared = Compared(*(torch.zeros_like(credit) for _ in Compared._fields))
        token_ids = episodes.input_ids[:, -credit.shape[2] :]
        is_span = has_reach(rewards, "span")
        for of_spans in (True, False):
            rows = is_compared & (is_span == of_spans)
            # A baseline is summed over processes, so all of them must go through the same functions.
            for function in all_reduce_sum(rows.sum(1)).nonzero()[:, 0].tolist():
                mask = credited.mask & rows[function, :, None]
                if of_spans:
                    own = span_advantages(credit[function], token_ids, mask, group, episodes.group)
                else:
                    own = group_advantages(credit[function], rewards.reward_mask[function], mask, group, all_reduce_sum)
                spillover = self._spillover(rewards, function, mask, group)
                total = total_advantages(credited.scores[function].sum(1), mask, group, all_reduce_sum)
                for result, from_credit, from_total in zip(compared, own, total, strict=True):
                    result[function] += from_credit.lerp(from_total, spillover)
        return compared

    def _spillover(self, rewards: Rewards, function: int, mask: Tensor, group: Tensor) -> Tensor:
        """(batch, 1): s of the formula at the top of this file."""
        is_short = mask.new_tensor([is_short_reach(reach, self.args.gamma) for reach in rewards.reach[function]])
        is_score = rewards.reward_mask[function] & mask
        counts = torch.stack([is_score.sum(1), (mask & ~is_score).sum(1)], 1).float()
        scores, unscored_tokens = group_means(counts, group, mask.any(1), all_reduce_sum)[0].split(1, 1)
        # A total of many scores is large, and would drown each token's own score.
        damping = (_MOST_SCORES_SPILLED / scores).clamp(max=1)
        # A score on every token, as a teacher gives, leaves none untrained. Its total would mostly measure the length.
        return (self.args.credit_spillover * damping).where(is_short[:, None] & (unscored_tokens > 0), 0)

    def _scale(self, totals: Tensor, advantages: Tensor, mask: Tensor, group: Tensor) -> Tensor | float:
        if self.args.scale_rewards == "group":  # the default under "grpo"
            return group_scale(totals, advantages, mask, group, all_reduce_sum)
        if self.args.scale_rewards == "batch":
            return group_scale(totals, advantages, mask, torch.zeros_like(group), all_reduce_sum)
        return 1.0

    def _clipped(self, rewards: Rewards) -> Tensor:
        # A None stays a None, whatever an override of `compute_rewards` has added to all scores.
        scores = rewards.scores.where(rewards.applies[..., None], 0)
        limit = self.args.cliprange_reward
        return scores if limit is None else scores.clamp(-limit, limit)

    def loss_mask(self, episodes: Episodes, rewards: Rewards) -> Tensor:
        """The tokens to train. As in TRL, a truncated completion that is masked has still counted in the baseline."""
        is_trained = rewards.scored
        if self.args.mask_truncated_completions:
            is_trained = is_trained & episodes.finished
        return episodes.loss_mask & is_trained[:, None]

    def update_reward_scale(self, rewards: Rewards) -> None:
        """Take a training rollout's total rewards into `running_std`, where `scale_rewards` asks for that."""
        mode = self.args.scale_rewards
        if mode == "running" or (mode == "first" and not self.running_std.count):
            one_group = torch.zeros_like(rewards.scored, dtype=torch.long)
            totals = total_rewards(self._clipped(rewards), rewards, one_group)
            self.running_std = self.running_std.including(totals[rewards.scored], all_reduce_sum)

    def update_kl_coef(self, kl: Tensor) -> None:
        """Steer the coefficient for the next rollout towards `kl_target`, from this rollout's `kl` (batch, T)."""
        args = self.args
        if args.kl_target is not None:
            mean = float(moments(kl.sum(1), all_reduce_sum)[0])
            self.kl_coef = adapted_kl_coef(self.kl_coef, mean, args.kl_target, args.num_rollouts, args.kl_horizon)


def group_scale(
    totals: Tensor, advantages: Tensor, mask: Tensor, group: Tensor, all_reduce: AllReduce = no_reduce
) -> Tensor:
    """(batch, 1): max(the standard deviation of the group's `totals`, a floor) + 0.0001.

    The standard deviation is the unbiased one, which divides by n - 1. The floor is the root mean square of the
    unscaled `advantages` (batch, T). Dense scores can differ a lot token by token while their totals differ little,
    and dividing by the totals' deviation alone would blow them up.
    """
    is_counted = mask.any(1)
    # The mean square is taken within each completion first, and then over the group.
    mean_squares = masked_sum(advantages.square(), mask) / mask.sum(1).clamp(min=1)
    floor = group_means(mean_squares[:, None], group, is_counted, all_reduce)[0].sqrt()
    return group_std(totals, group, is_counted, all_reduce)[:, None].maximum(floor) + 1e-4


def total_rewards(scores: Tensor, rewards: Rewards, group: Tensor) -> Tensor:
    """(batch): the sum of each completion's `scores` (functions, batch, T), with a stand-in for each None."""
    stand_ins = mean_where_missing(scores.sum(2), rewards.applies, group, all_reduce_sum)
    return scores.sum((0, 2)) + stand_ins.sum(0)


def mean_where_missing(totals: Tensor, applies: Tensor, group: Tensor, all_reduce: AllReduce = no_reduce) -> Tensor:
    """A stand-in for each total where `applies` is false, and 0 elsewhere. Both are (functions, batch).

    The stand-in is the mean of the function's totals in that group, so a None neither helps nor harms a completion.
    Where the function gave a whole group None, it is the mean over the rollout: a critic compares groups with each
    other, and would take 0 for a high or a low score.
    """
    stand_ins = torch.zeros_like(totals)
    for function in all_reduce((~applies).sum(1)).nonzero()[:, 0].tolist():
        column = totals[function, :, None]
        group_mean, count = group_means(column, group, applies[function], all_reduce)
        rollout_mean, _ = group_means(column, torch.zeros_like(group), applies[function], all_reduce)
        stand_ins[function] = group_mean.where(count > 0, rollout_mean)[:, 0]
    return stand_ins.where(~applies, 0)


def normalize_then_sum(compared: Compared, totals: Tensor, rewards: Rewards, mask: Tensor, group: Tensor) -> Tensor:
    """Scale each function within its group, add the functions up, and scale that sum over the rollout, as TRL does.

    Args:
        compared: (functions, batch, T), unscaled.
        totals: (functions, batch), each function's sum of scores. Like `compared`, they include its weight.
    """
    summed = torch.zeros_like(compared.to_group[0])
    summed_for_scale = torch.zeros_like(summed)
    summed_totals = torch.zeros_like(totals[0])
    for function, weight in enumerate(rewards.weights):
        tokens = mask & rewards.applies[function, :, None]
        is_scored = tokens.any(1)
        size = abs(weight) or 1.0  # the scale is of the unweighted function, or it would cancel the weight
        scale = group_scale(totals[function] / size, compared.for_scale[function] / size, tokens, group, all_reduce_sum)
        summed = summed + compared.to_group[function] / scale
        summed_for_scale = summed_for_scale + compared.for_scale[function] / scale

        column = totals[function, :, None]
        centred = column - group_means(column, group, is_scored, all_reduce_sum)[0]
        summed_totals = summed_totals + (centred / scale)[:, 0] * is_scored
    return summed / group_scale(summed_totals, summed_for_scale, mask, torch.zeros_like(group), all_reduce_sum)


def generalized_advantages(
    rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float
) -> tuple[Tensor, Tensor]:
    """GAE (Schulman et al., 2016). All tensors are (batch, T), and tokens outside `mask` are stepped over.

    Args:
        values: The critic's estimate of the return, before each token is chosen.

    Returns:
        The advantages and the returns, which are 0 outside `mask`.
    """
    values = values.where(mask, 0)
    # Move each row's tokens side by side, to find the value of the next one. After the last token, the value is 0.
    order = (~mask).int().argsort(dim=1, stable=True)
    next_values = values.scatter(1, order, pad(values.gather(1, order)[:, 1:], (0, 1)))
    discount = torch.ones_like(rewards) * gamma
    # delta[t] = reward[t] + gamma × value[t+1] - value[t]
    deltas = rewards + discount * next_values - values
    # advantage[t] = delta[t] + gamma × lam × advantage[t+1]
    advantages = discounted_sums(deltas, lam * discount, mask)
    return advantages, advantages + values


def _kl_is_local(rewards: Rewards, mask: Tensor) -> Tensor:
    """(batch, T), true in the completions whose scores all have the reach "span".

    There each token is charged only its own KL. If it were charged for the later tokens' KL too, the policy could lower
    its penalty by stopping early, and would lose no credit by that.
    """
    return mask & (has_reach(rewards, "span") | ~rewards.applies).all(0)[:, None]


def _groups_or_rollout(group: Tensor) -> Tensor:
    """With one completion a prompt there are no groups to compare within, so the whole rollout is one group."""
    _, sizes = group_means(group[:, None].float(), group, torch.ones_like(group, dtype=torch.bool), all_reduce_sum)
    return torch.zeros_like(group) if sizes.max() == 1 else group
