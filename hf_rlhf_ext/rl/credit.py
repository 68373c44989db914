"""Credit: which tokens learn from a score.

A reward function gives scores, and each score is assigned to one token: the last token of its span, or the last token
of the completion for a single number. Write r[t] for a function's score on token t, which is 0 on most tokens. The
function's *reach* says which tokens get credit c[t] for those scores:

    reach       credit of token t
    "all"       c[t] = r[t] + gamma × c[t+1]    Every score from t on. This is the default, and gamma defaults to 1.
    d, a number c[t] = r[t] + d × c[t+1]        The same, with the discount d in place of gamma.
    "part"      c[t] = the next score, on t or after it, or 0 if there is none. Each score therefore reaches back to
                just after the previous score. A score of 0 ends a part like any other.
    "span"      c[t] = the sum of the scores whose span contains t. Each token of a span gets the whole score.
    "total"     c[t] = the sum of all scores. `rl/scoring.py` has already moved that sum to the last token.

Example. A completion has four tokens. A function gives +1 to the span of tokens 0 and 1, and -2 to the span of token 3:

    token            0      1      2      3
    r                0      1      0     -2
    "all"           -1     -1     -2     -2
    0.5           0.25    0.5     -1     -2
    "part"           1      1     -2     -2
    "span"           1      1      0     -2
    "total"         -1     -1     -1     -1

Tokens that the policy did not write, such as a tool's output, get no credit and are stepped over without a discount.
`rl/advantages.py` turns credit into advantages. There, a fraction of each score also spills over to every token.
"""

import torch
from torch import Tensor

from ..records import Reach
from ..rollout import CANCELLED_SCORE, Rewards, cancel_out

_LARGEST_FACTOR = 1e6
"""A score that grew by more than this factor was about 0, and had something added to it."""


def assign_credit(
    scores: Tensor, rewards: Rewards, mask: Tensor, gamma: float, uncentred: Tensor | None = None
) -> Tensor:
    """Spread each score over the tokens within its reach.

    Args:
        scores: (functions, batch, T), `rewards.scores` after any clipping, centring and scaling.
        rewards: Gives each function's reach, and the tokens that its scores and spans lie on.
        mask: (batch, T), the tokens that may get credit.
        gamma: The discount of the reach "all".
        uncentred: The same as `scores` but for the centring, if there was any.

    Returns:
        (functions, batch, T), the credit of each token from each function.
    """
    # Every reach is a discounted sum. Under "part", the discount is 0 on each scored token: no later score passes it.
    discount = discounts(rewards, gamma)[..., None].expand_as(scores)
    discount = discount.masked_fill(rewards.reward_mask & has_reach(rewards, "part")[..., None], 0)
    credit = discounted_sums(scores, discount, mask.expand_as(scores))

    # "span" has a discount of 0, so only the last token of each span has its credit so far.
    if rewards.covered:
        credit = _credit_whole_spans(credit, rewards, scores, scores if uncentred is None else uncentred)
    return credit.where(mask, 0)


def discounts(rewards: Rewards, gamma: float) -> Tensor:
    """(functions, batch): the factor by which a score's credit shrinks for each token that it reaches back."""
    named: dict[Reach, Reach] = {None: gamma, "all": gamma, "part": 1.0, "total": 1.0, "span": 0.0}
    return rewards.scores.new_tensor([[named.get(reach, reach) for reach in row] for row in rewards.reach])


def has_reach(rewards: Rewards, reach: Reach) -> Tensor:
    """(functions, batch). A function's reach can differ between rows, as a `Router` does."""
    return rewards.applies.new_tensor([[found == reach for found in row] for row in rewards.reach])


def is_short_reach(reach: Reach, gamma: float) -> bool:
    """Whether `reach` gives a score to fewer tokens than "all" does."""
    return reach in ("span", "part") or (isinstance(reach, float | int) and reach < gamma)


def discounted_sums(values: Tensor, discount: Tensor | float, mask: Tensor) -> Tensor:
    """sums[t] = values[t] + discount[t] × sums[t+1], over the tokens in `mask`. The other tokens get 0.

    All tensors are (..., T).
    """
    # A token outside the mask adds nothing and does not discount, so the sum passes through it unchanged.
    factors = (torch.ones_like(values) * discount).where(mask, 1)
    # The loop runs on the host, where its T small steps cost no kernel launches.
    sums, factors = torch.stack([values.where(mask, 0), factors]).cpu().movedim(-1, 1).contiguous().unbind()
    for t in reversed(range(len(sums) - 1)):
        sums[t] = sums[t] + factors[t] * sums[t + 1]
    return sums.movedim(0, -1).contiguous().to(values.device).where(mask, 0)


def _credit_whole_spans(credit: Tensor, rewards: Rewards, scores: Tensor, uncentred: Tensor) -> Tensor:
    """Add each span's score to the span's tokens before its last."""
    filled, centring, uncentred = torch.stack([credit, scores - uncentred, uncentred]).cpu().unbind()
    for token, spans in rewards.covered.items():
        function, row, last = token
        span_scores = rescale_spans([score for _, score in spans], float(uncentred[token]))
        shift = float(centring[token]) / len(spans)  # spans that end on one token share its centring
        for (first, _), score in zip(spans, span_scores, strict=True):
            filled[function, row, first:last] += score + shift
    return filled.to(credit.device)


def rescale_spans(scores: list[float], new_sum: float) -> list[float]:
    """The scores of spans that end on one token, after that token's score has been changed to `new_sum`.

    Clipping, scaling and an override of `compute_rewards` see only the token's sum. The spans change in proportion, so
    each keeps its sign, and zeroing the token zeroes them all.
    """
    old_sum = CANCELLED_SCORE if cancel_out(scores) else sum(scores)
    if old_sum != 0 and abs(new_sum / old_sum) <= _LARGEST_FACTOR:
        return [score * new_sum / old_sum for score in scores]
    return [score + (new_sum - old_sum) / len(scores) for score in scores]
