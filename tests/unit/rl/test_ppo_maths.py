import math
import random
import statistics

import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from hf_rlhf_ext.generation.tokens import sample_tokens
from hf_rlhf_ext.models.critic import value_loss
from hf_rlhf_ext.rl.advantages import generalized_advantages
from hf_rlhf_ext.rl.losses import clipped_loss, is_clipped
from hf_rlhf_ext.rl.shaping import RunningStd, adapted_kl_coef, center_by_order
from hf_rlhf_ext.statistics import explained_variance, whiten


@pytest.mark.parametrize("seed", range(10))
def test_advantages_are_the_discounted_sums_of_td_errors(seed):
    torch.manual_seed(seed)
    gamma, lam = random.Random(seed).choices([1.0, 0.95, 0.5, 0.0], k=2)
    lengths = torch.randint(1, 8, (5,))
    mask = torch.arange(7) < lengths[:, None]
    rewards, values = (torch.randn(5, 7).where(mask, torch.inf) for _ in range(2))

    advantages, returns = generalized_advantages(rewards, values, mask, gamma, lam)

    for row, length in enumerate(lengths.tolist()):
        r, v = rewards[row].tolist(), values[row].tolist()
        for t in range(length):
            end = length - 1
            errors = [r[u] + (gamma * v[u + 1] if u < end else 0) - v[u] for u in range(t, end + 1)]
            expected = sum((gamma * lam) ** k * error for k, error in enumerate(errors))
            assert advantages[row, t].item() == pytest.approx(expected, abs=1e-5)
            assert returns[row, t].item() == pytest.approx(expected + v[t], abs=1e-5)
    assert not advantages[~mask].any() and not returns[~mask].any()


def test_both_losses_match_a_plain_loop():
    torch.manual_seed(0)
    new, old, advantages, values, old_values, returns = 0.4 * torch.randn(6, 200)
    found = zip(
        clipped_loss((new - old).exp(), advantages, 0.2, 0.28),
        value_loss(values, old_values, returns, 0.3),
        strict=True,
    )
    for i, (policy, critic) in enumerate(found):
        ratio, advantage = math.exp(new[i] - old[i]), advantages[i].item()
        assert policy.item() == pytest.approx(-min(ratio * advantage, min(max(ratio, 0.8), 1.28) * advantage), abs=1e-6)
        held = old_values[i] + min(max(values[i] - old_values[i], -0.3), 0.3)
        assert critic.item() == pytest.approx(
            max((values[i] - returns[i]) ** 2, (held - returns[i]) ** 2).item() / 2, abs=1e-6
        )


def test_a_token_counts_as_clipped_exactly_when_it_has_no_gradient():
    torch.manual_seed(0)
    new, old, advantages = 0.4 * torch.randn(3, 200)
    ratio = (new.requires_grad_() - old).exp()
    (gradient,) = torch.autograd.grad(clipped_loss(ratio, advantages, 0.2, 0.28).sum(), new)
    assert torch.equal(torch.logical_or(*is_clipped(ratio, advantages, 0.2, 0.28)), gradient == 0)


def test_whitening_ignores_padding_and_survives_a_lone_token():
    values = torch.tensor([[1.0, 2.0, torch.inf], [6.0, torch.nan, 0.0]])
    mask = torch.tensor([[True, True, False], [True, False, False]])
    expected = [(x - 3) / statistics.stdev([1, 2, 6]) for x in (1, 2, 6)]
    assert whiten(values, mask)[mask].tolist() == pytest.approx(expected)
    assert whiten(torch.tensor([[5.0]]), torch.tensor([[True]])).item() == 0


def test_explained_variance_is_one_for_a_perfect_critic_and_zero_for_a_constant():
    targets = torch.tensor([1.0, 4.0, -2.0])
    assert explained_variance(targets, targets) == 1
    assert explained_variance(torch.ones(3), targets) == pytest.approx(0)


def test_centring_compares_first_scores_with_first_and_second_with_second():
    scores = torch.tensor([[1.0, 0, 10, 0], [0, 3, 0, 20], [0, 0, 0, 0], [0, 0, 0, 0]])
    placed = scores != 0
    placed[2, 1] = True  # a score of 0 is a score; the last row has none
    expected = [[-1 / 3, 0, -5, 0], [0, 5 / 3, 0, 5], [0, -4 / 3, 0, 0], [0, 0, 0, 0]]
    torch.testing.assert_close(center_by_order(scores, placed), torch.tensor(expected))


def test_the_running_spread_is_that_of_all_values_so_far():
    batches, spread = [[1.0], [4.0, -2.0, 7.5], [0.5, 100.0]], RunningStd()
    for batch in batches:
        spread = spread.including(torch.tensor(batch))
    assert spread.std == pytest.approx(statistics.stdev(sum(batches, [])))
    assert RunningStd().including(torch.full((7,), 0.1)).std == 1


@pytest.mark.parametrize("kl, factor", [(60, 1.02), (6.6, 1.01), (6, 1), (0, 0.98)])
def test_the_kl_coefficient_moves_towards_its_target_by_a_bounded_step(kl, factor):
    assert adapted_kl_coef(0.1, kl, target=6, episodes=100, horizon=1000) == pytest.approx(0.1 * factor)


@pytest.mark.parametrize("top_k, top_p", [(0, 1.0), (5, 1.0), (0, 0.7), (6, 0.8), (100, 1.0), (1, 1.0)])
def test_tokens_follow_the_distribution_that_transformers_would_sample(top_k, top_p):
    torch.manual_seed(0)
    logits = 2 * torch.randn(1, 12)
    logits[0, -1] = -torch.inf
    cut = TopKLogitsWarper(top_k)(None, logits) if top_k else logits
    expected = TopPLogitsWarper(top_p)(None, cut).softmax(-1)[0]

    uniforms = torch.linspace(0, 1 - 2**-24, 20_000)
    tokens, entropy = sample_tokens(logits.log_softmax(-1).expand(len(uniforms), -1), uniforms, top_k, top_p)

    torch.testing.assert_close(tokens.bincount(minlength=12) / len(tokens), expected, atol=2e-4, rtol=0)
    assert (expected[tokens] > 0).all()
    assert entropy[0].item() == pytest.approx(torch.distributions.Categorical(logits=logits).entropy().item(), abs=1e-5)
