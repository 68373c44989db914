"""Dense rewards without a critic, and tokens that are not the policy's."""

import itertools
import random
import statistics

import pytest
import torch

from hf_rlhf_ext.rl.advantages import generalized_advantages, group_scale
from hf_rlhf_ext.rl.baselines import group_advantages
from hf_rlhf_ext.rl.credit import discounted_sums


def plain_return(scores, start, gamma):
    return sum(gamma**later * (score or 0) for later, score in enumerate(scores[start:]))


def earned_after(scores, count, gamma):
    """`scores` has None on a token without one."""
    starts = [0, *(place + 1 for place, score in enumerate(scores) if score is not None)]
    return plain_return(scores, starts[count], gamma) if count < len(starts) else 0


def plain_advantages(rows, groups, gamma, leave_one_out):
    found = []
    for index, scores in enumerate(rows):
        peers = [row for i, row in enumerate(rows) if groups[i] == groups[index] and not (leave_one_out and i == index)]
        counts = (sum(score is not None for score in scores[:token]) for token in range(len(scores)))
        baselines = [statistics.mean(earned_after(peer, count, gamma) for peer in peers) for count in counts]
        found.append([plain_return(scores, token, gamma) - baseline for token, baseline in enumerate(baselines)])
    return found


def ours(rows, groups, gamma, places=None):
    """(GRPO, RLOO) for each row's own tokens. `places` says in which columns they lie."""
    places = places or [range(len(row)) for row in rows]
    scores = torch.zeros(len(rows), max(map(max, places)) + 1, dtype=torch.float64)
    mask, placed = torch.zeros(2, *scores.shape, dtype=torch.bool)
    for index, (row, columns) in enumerate(zip(rows, places, strict=True)):
        for score, column in zip(row, columns, strict=True):
            scores[index, column], mask[index, column], placed[index, column] = score or 0, True, score is not None
    both = group_advantages(discounted_sums(scores, gamma, mask), placed, mask, torch.tensor(groups))[:2]
    assert not any(advantages[~mask].any() for advantages in both)
    return [[row[own].tolist() for row, own in zip(advantages, mask, strict=True)] for advantages in both]


@pytest.mark.parametrize("seed", range(24))
def test_dense_group_advantages_equal_a_plain_loops_also_around_an_environments_tokens(seed):
    rng = random.Random(seed)
    gamma, density, groups = rng.choice([1.0, 0.9, 0.5, 0.0]), rng.choice([0.2, 0.5, 1.0]), [0, 1, 2] * 3
    rows = [[rng.randint(-3, 3) if rng.random() < density else None for _ in range(rng.randint(1, 7))] for _ in groups]
    places = [sorted(rng.sample(range(12), len(row))) for row in rows] if seed % 2 else None
    for found, leave_one_out in zip(ours(rows, groups, gamma, places), (False, True), strict=True):
        assert found == [pytest.approx(row) for row in plain_advantages(rows, groups, gamma, leave_one_out)]


def test_a_score_on_each_span_compares_part_with_part():
    grpo, _ = ours([[None, 1, 10], [3, None, None, 20]], [0, 0], gamma=1.0)
    assert grpo == [[11 - 17, 11 - 17, 10 - 15], [23 - 17, 20 - 15, 20 - 15, 20 - 15]]


def test_rloo_gives_the_true_gradient_and_grpo_does_not():
    """Every group of two that a tiny policy can write. Token 0 ends a completion, and 1 ends a span with a score."""
    generator = torch.Generator().manual_seed(0)
    prefixes = [ids for length in range(3) for ids in itertools.product([1, 2], repeat=length)]
    completions = [(*ids, token) for ids in prefixes for token in range(3) if token == 0 or len(ids) == 2]
    logits = torch.randn(len(prefixes), 3, dtype=torch.float64, generator=generator, requires_grad=True)
    prizes = torch.randn(len(prefixes), 3, generator=generator).tolist()

    def steps(ids):
        return [(prefixes.index(ids[:place]), token) for place, token in enumerate(ids)]

    scores = {ids: [None if token == 2 else prizes[at][token] for at, token in steps(ids)] for ids in completions}
    logprobs = {ids: torch.stack([logits.log_softmax(-1)[step] for step in steps(ids)]) for ids in completions}
    chance = {ids: logprobs[ids].sum().exp() for ids in completions}
    assert sum(chance.values()).item() == pytest.approx(1)
    reward = sum(chance[ids] * plain_return(scores[ids], 0, 1.0) for ids in completions)

    surrogates = [0, 0]
    for one, other in itertools.product(completions, repeat=2):
        for index, advantages in enumerate(ours([scores[one], scores[other]], [0, 0], gamma=1.0)):
            surrogate = logprobs[one] @ torch.tensor(advantages[0], dtype=torch.float64)
            surrogates[index] += (chance[one] * chance[other]).detach() * surrogate
    true, grpo, rloo = (torch.autograd.grad(x, logits, retain_graph=True)[0] for x in (reward, *surrogates))
    torch.testing.assert_close(rloo, true)
    assert (grpo - true).norm() > 0.1 * true.norm()


def test_scores_that_differ_token_by_token_but_add_up_alike_are_not_blown_up():
    scores, group = torch.tensor([[1.0, -1.0], [-1.0, 1.0]]), torch.zeros(2, dtype=torch.long)
    mask = torch.ones_like(scores, dtype=torch.bool)
    advantages, *_ = group_advantages(discounted_sums(scores, 1.0, mask), mask, mask, group)
    assert 1 <= (advantages / group_scale(scores.sum(1), advantages, mask, group)).abs().max() < 2


@pytest.mark.parametrize("seed", range(5))
def test_gae_steps_over_tokens_outside_the_mask(seed):
    rewards, values = torch.randn(2, 1, 12, generator=torch.manual_seed(seed))
    mask = torch.rand(1, 12) < 0.6
    found = generalized_advantages(rewards, values, mask, 0.9, 0.8)
    expected = generalized_advantages(rewards[mask][None], values[mask][None], mask[mask][None], 0.9, 0.8)
    torch.testing.assert_close([x[mask] for x in found], [x[0] for x in expected])
    assert not found[0][~mask].any()
