"""A score that is missing, switched off or zeroed moves no weight, and a run with no score at all stops."""

import pytest
import torch

from hf_rlhf_ext import PPOTrainer
from hf_rlhf_ext.generation.environments import turn_reward
from hf_rlhf_ext.rewards import Span, reach
from tests.integration.test_text_environments import Letters, trainer_of
from tests.support.scripted import advantages_of, scripted
from tests.support.tiny_ppo import letters, logged, make_trainer

ESTIMATORS = ["gae", "grpo", "rloo"]
REACHES = [None, "all", "part", "span", 0.5, "total"]


def advantages(trainer, *, kl=0.0):
    """Of one rollout, with the same random `kl` for every trainer."""
    source = trainer._next_rollout().source
    episodes, rewards, zeros = source.episodes, source.rewards, source.kl
    noise = torch.rand(zeros.shape, generator=torch.Generator().manual_seed(0)) * episodes.loss_mask
    found = trainer.compute_advantages(episodes, rewards, kl * noise)[0]
    return found.where(trainer.estimator.loss_mask(episodes, rewards), 0)


def test_an_episode_with_no_scored_turn_is_none_and_one_with_a_scored_turn_is_not():
    found = turn_reward(Letters)([Letters()] * 3, [[(0, 1), (2, 3)]] * 3, [[None, None], [None, 0.0], [-1.0, None]])
    assert found == [None, [Span(2, 3, 0.0)], [Span(0, 1, -1.0)]]


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_an_episode_whose_environment_gives_none_has_no_advantage(tmp_path, estimator):
    scores = iter([-1.0, -0.9, -0.8, None, *[None] * 4])

    class Once(Letters):
        def step(self, text):
            return "", next(scores), True, False, {}

    trainer = trainer_of(tmp_path, Once, advantage_estimator=estimator, lam=1.0 if estimator == "gae" else 0.95)
    first_tokens = trainer._next_rollout().advantages[:, 0]
    assert first_tokens[0] < 0 < first_tokens[2] and not first_tokens[3:].any()


@pytest.mark.parametrize("how", REACHES)
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_beside_another_score_none_has_no_advantage_even_for_a_whole_group(tmp_path, estimator, how):
    rewards = [lambda prompts: [-1.0, -0.9, -0.8, None, *[None] * 4], lambda prompts: [0.0] * 8]
    settings = {"advantage_estimator": estimator, "num_generations": 4, "reward_reach": [how, None]}
    if estimator == "gae":  # a new critic's values are 0, so whitening stands in for its baseline
        settings |= {"lam": 1.0, "whiten_advantages": how in (None, "all", "total")}
    found = advantages(scripted(tmp_path, ["a"] * 8, rewards, **settings))[:, 0]
    assert found[0] < 0 < found[2] and found[3:].tolist() == pytest.approx([0] * 5, abs=1e-3)


@pytest.mark.parametrize("scale", ["first", "batch"])
def test_none_does_not_widen_the_scale_of_rewards(tmp_path, scale):
    def found(missing):
        rewards = [lambda prompts: [100.0, 102.0, missing, missing], lambda prompts: [0.0] * 4]
        settings = {"advantage_estimator": "grpo", "num_generations": 2, "scale_rewards": scale}
        return advantages(scripted(tmp_path, ["a"] * 4, rewards, **settings))

    torch.testing.assert_close(found(None), found(101.0))


def two_spans(prompts):
    return [[Span(0, 2, 1.0), Span(2, 4, -2.0)], [Span(1, 3, 3.0)], [], None]


@pytest.mark.parametrize("how", [None, "span", "part"])
@pytest.mark.parametrize(
    "settings",
    [
        {"advantage_estimator": "gae", "whiten_advantages": True},
        {"advantage_estimator": "grpo", "multi_objective_aggregation": "normalize_then_sum", "missing_eos_penalty": 1},
        {"advantage_estimator": "grpo", "scale_rewards": "group"},
        {"advantage_estimator": "rloo", "center_rewards": True},
    ],
)
def test_a_function_of_weight_0_is_logged_and_changes_no_advantage(tmp_path, settings, how):
    def watched(prompts):
        return [[Span(0, 1, 5.0)], 2.0, None, 1.0]

    settings = settings | {"num_generations": 4, "kl_coef": 0.5}
    alone = scripted(tmp_path, ["abcd"] * 4, [two_spans], reward_reach=[how], **settings)
    both = scripted(
        tmp_path, ["abcd"] * 4, [watched, two_spans], reward_reach=[None, how], reward_weights=[0, 1], **settings
    )
    assert advantages(both, kl=1.0).equal(advantages(alone, kl=1.0))
    assert both._logs.latest["rewards/watched/mean"] == pytest.approx(8 / 3)


def overriding(change):
    class Overriding(PPOTrainer):
        def compute_rewards(self, prompts, episodes):
            rewards = super().compute_rewards(prompts, episodes)
            change(rewards.scores)
            return rewards

    return Overriding


@pytest.mark.parametrize("factor", [0, 2, -0.5])
@pytest.mark.parametrize("long, short", [(3.0, 1.0), (1.0, -1.0), (0.3, -0.1 - 0.2), (-2.0, 3.0)])
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_scaling_scores_in_an_override_scales_spans_that_end_on_one_token(tmp_path, estimator, long, short, factor):
    def found(weight, **settings):
        reward = reach("span")(lambda prompts: [[Span(0, 4, long * weight), Span(2, 4, short * weight)], []])
        settings |= {"advantage_estimator": estimator, "num_generations": 2}
        return advantages(scripted(tmp_path, ["abcde"] * 2, reward, **settings))

    overridden = found(1, kind=overriding(lambda scores: scores.mul_(factor)))
    torch.testing.assert_close(overridden, found(factor), atol=1e-6, rtol=0)
    assert overridden.any() == bool(factor)


def test_spans_that_cancel_keep_their_credit_and_show_a_score_of_0(tmp_path):
    reward = reach("span")(lambda prompts: [[Span(0, 4, 1.0), Span(2, 4, -1.0)]])
    result = scripted(tmp_path, ["abcde"], reward).sample([{"prompt": "a"}])
    (episode,) = result.episodes
    assert episode.by_function["<lambda>"]["credit"] == [1, 1, 0, 0, 0, 0]
    assert not any(episode.rewards) and result.metrics["reward"] == 0


def test_clipping_spans_that_end_on_one_token_keeps_their_signs(tmp_path):
    reward = reach("span")(lambda prompts: [[Span(0, 4, 1.0), Span(2, 4, 9.0)], []])
    found, _ = advantages_of(scripted(tmp_path, ["abcde"] * 2, reward, cliprange_reward=2.0, credit_spillover=0))
    assert found == pytest.approx([0.2, 0.2, 2, 2, 0, 0])


def nothing(prompts, log_extra):
    log_extra("why", ["the checker is away"] * len(prompts))
    return [None] * len(prompts)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_a_short_run_with_no_score_stops_with_the_reason_and_so_does_its_resume(tmp_path, estimator):
    settings = {"advantage_estimator": estimator, "num_generations": 4, "logging_steps": 100, "max_steps": 3}
    for resume in (False, True):
        with pytest.raises(ValueError, match="No completion was scored in this run" + ".*is away" * (not resume)):
            make_trainer(tmp_path, reward=nothing, **settings).train(resume)


def test_a_long_run_stops_soon_after_its_scores_stop_and_resumes_once_they_are_back(tmp_path):
    def until_step_2(completion_texts, trainer_state):
        return letters(completion_texts) if trainer_state.global_step < 2 else [None] * len(completion_texts)

    settings = {"num_ppo_epochs": 1, "per_device_train_batch_size": 8, "max_steps": 8}
    with pytest.raises(ValueError, match="in the last 4 rollouts, of 32 prompts. until_step_2 gave None"):
        make_trainer(tmp_path, reward=until_step_2, **settings).train()
    (resumed := make_trainer(tmp_path, **settings)).train(True)
    assert logged(resumed, "completions/unscored_ratio") == [0, 0, 1, 1, 1, 0, 0, 0]


def test_a_run_that_is_resumed_at_one_last_bad_row_ends(tmp_path):
    settings = {"num_ppo_epochs": 1, "per_device_train_batch_size": 8, "logging_steps": 100}
    make_trainer(tmp_path, max_steps=1, save_strategy="steps", **settings).train()
    assert make_trainer(tmp_path, reward=nothing, max_steps=2, **settings).train(True).global_step == 2
