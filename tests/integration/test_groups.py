"""Several completions for a prompt, and completions that are cut off or have no score."""

import logging
import re
import statistics

import pytest
import torch
from peft import LoraConfig

from hf_rlhf_ext import PPOConfig
from hf_rlhf_ext.rewards import Span
from tests.support.tiny_ppo import PROMPTS, assert_same_weights, letters, logged, make_trainer, weights, with_early_ends
from tests.unit.rl.test_group_advantages import plain_advantages

ESTIMATORS = ["gae", "grpo", "rloo"]


def per_token(completion_ids, **_):
    return [[float(token < 100) for token in ids] for ids in completion_ids]


def per_letter(completion_texts, **_):
    return [[Span(*found.span(), 1.0) for found in re.finditer("[A-Za-z]", text)] for text in completion_texts]


def test_a_group_is_one_prompts_completions_and_an_epoch_gives_each_prompt_one_group(tmp_path):
    seen = []

    def reward(prompts, topic, completion_ids):
        seen.extend(zip(prompts, topic, map(tuple, completion_ids), strict=True))
        return [0.0] * len(prompts)

    settings = {"num_generations": 4, "max_steps": -1, "num_train_epochs": 1}
    make_trainer(tmp_path, reward=reward, prompts=PROMPTS[:4], **settings).train()
    groups = [{entry[:2] for entry in seen[start : start + 4]} for start in range(0, len(seen), 4)]
    assert sorted(map(list, groups)) == sorted([(row["prompt"], row["topic"])] for row in PROMPTS[:4])
    assert len(set(seen)) == 16


@pytest.mark.parametrize("estimator", ["grpo", "rloo"])
def test_each_function_and_the_kl_penalty_get_a_baseline_of_their_own(tmp_path, estimator):
    seen = {}

    def whole(completion_ids, logprobs):
        seen.update(ids=completion_ids, logprobs=logprobs)
        return [float(sum(ids) % 7) for ids in completion_ids]

    reference = with_early_ends("llama")
    settings = {"num_generations": 4, "gamma": 0.9, "kl_coef": 0.3, "reward_weights": [2.0, -1.0], "max_steps": 1}
    settings |= {"advantage_estimator": estimator, "scale_rewards": "none", "prompts": PROMPTS[:1]}
    trainer = make_trainer(
        tmp_path, with_early_ends("gpt2"), [whole, per_token], trainer={"ref_model": reference}, **settings
    )
    trainer.train()

    prompt, penalties = trainer.processing_class("a")["input_ids"], []
    for ids, logprobs in zip(seen["ids"], seen["logprobs"], strict=True):
        theirs = reference(torch.tensor([prompt + ids])).logits[0, :-1].log_softmax(-1)[range(len(ids)), ids]
        penalties.append((-0.3 * (torch.tensor(logprobs) - theirs)).tolist())
    scalars = [[None] * (len(ids) - 1) + [2.0 * (sum(ids) % 7)] for ids in seen["ids"]]
    dense = [[-score for score in row] for row in per_token(seen["ids"])]
    parts = [plain_advantages(x, [0] * 4 + [1] * 4, 0.9, estimator == "rloo") for x in (scalars, dense, penalties)]
    expected = [torch.tensor(rows).sum(0).tolist() for rows in zip(*parts, strict=True)]
    assert trainer.rollout.lists(trainer.rollout.advantages) == [pytest.approx(row, abs=1e-4) for row in expected]


@pytest.mark.parametrize("reward", [letters, per_token, per_letter])
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_each_estimator_learns_from_scalars_tokens_and_spans(tmp_path, estimator, reward):
    settings = {"num_rollouts": 32, "per_device_train_batch_size": 16, "learning_rate": 2e-2, "kl_coef": 0.01}
    settings |= {"num_generations": 8, "lr_scheduler_type": "constant", "max_steps": 40}
    trainer = make_trainer(tmp_path, "llama", reward, advantage_estimator=estimator, **settings)
    trainer.train()
    assert logged(trainer, "reward")[0] < 3 and logged(trainer, "reward")[-1] > 4.5  # of 6
    assert hasattr(trainer.model, "value_head") == (estimator == "gae")


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_groups_resume_bit_for_bit_from_the_middle_of_a_rollout(tmp_path, estimator, lora):
    def trainer(name, **more):
        settings = {"advantage_estimator": estimator, "num_generations": 4, "mask_truncated_completions": True}
        extra = {"peft_config": LoraConfig()} if lora else {}
        return make_trainer(tmp_path / name, with_early_ends("llama"), max_steps=12, trainer=extra, **settings | more)

    (first := trainer("first", save_strategy="steps", save_steps=5)).train()
    (second := trainer("second")).train(str(tmp_path / "first/checkpoint-5"))
    assert_same_weights(weights(second), weights(first))
    with pytest.raises(ValueError, match="num_generations was 4 and is 2"):
        trainer("third", num_generations=2).train(str(tmp_path / "first/checkpoint-5"))


def test_the_spread_of_rewards_is_logged(tmp_path):
    scores = [1.0, 1.0, 0.0, 2.0, 0.1, 0.1, 5.0, 5.0]
    trainer = make_trainer(tmp_path, reward=lambda **_: scores, num_generations=2, max_steps=1)
    trainer.train()
    assert logged(trainer, "frac_reward_zero_std") == [0.75]
    assert logged(trainer, "reward_std") == [pytest.approx(statistics.stdev(scores))]


def test_evaluation_samples_num_generations_eval_for_each_prompt(tmp_path):
    episodes = make_trainer(tmp_path, num_generations=4, num_generations_eval=2).sample(PROMPTS).episodes
    assert [episode.prompt for episode in episodes] == [row["prompt"] for row in PROMPTS for _ in range(2)]


@pytest.mark.parametrize("masked", [False, True])
def test_a_completion_that_is_cut_off_is_told_counted_fined_and_can_be_left_out(tmp_path, masked):
    seen = {}

    def reward(completion_ids, finished):
        seen.update(ids=completion_ids, finished=finished)
        return [1.0] * len(finished)

    settings = {"missing_eos_penalty": 4.0, "mask_truncated_completions": masked, "lam": 1.0, "kl_coef": 0}
    trainer = make_trainer(tmp_path, with_early_ends("gpt2"), reward, max_steps=1, num_rollouts=16, **settings)
    trainer.train()
    ended = [ids[-1] % 9 == 0 for ids in seen["ids"]]
    assert seen["finished"] == ended and 0 < sum(ended) < 16
    assert logged(trainer, "completions/clipped_ratio") == [1 - sum(ended) / 16]
    assert trainer.rollout.returns[:, 0].tolist() == [1 if end else -3 for end in ended]
    assert trainer.rollout.loss_mask.any(1).tolist() == [end or not masked for end in ended]


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_rows_with_no_reward_teach_nothing_and_enter_no_mean(tmp_path, caplog, estimator):
    settings = {"advantage_estimator": estimator, "num_generations": 4, "num_rollouts": 4, "kl_coef": 0, "max_steps": 1}
    trainer = make_trainer(tmp_path, reward=lambda **_: [8, None, 8, None], **settings)
    before = weights(trainer)
    trainer.train()
    assert trainer.rollout.loss_mask.any(1).tolist() == [True, False, True, False]
    assert [logged(trainer, name) for name in ("reward", "reward_std", "completions/unscored_ratio")] == [
        [8],
        [0],
        [0.5],
    ]
    assert "No reward function scored 2 of 4 completions" in caplog.text
    if estimator != "gae":  # two equal scores
        assert_same_weights(weights(trainer), before)


@pytest.mark.parametrize(
    "settings, named",
    [
        ({"num_generations": 3, "num_rollouts": 32}, "no multiple of num_generations=3"),
        ({"advantage_estimator": "grpo"}, "needs num_generations of 2 or more"),
        ({"scale_rewards": "group"}, "needs num_generations of 2 or more"),
        ({"advantage_estimator": "rloo", "num_generations": 2, "critic_warmup_steps": 1}, "rloo has no critic"),
        ({"loss_type": "hinge"}, "expected one of dapo, grpo, dr_grpo"),
        ({"reward_weights": [float("nan")]}, "reward_weights is .nan."),
    ],
)
def test_settings_that_cannot_work_are_refused_by_name(settings, named):
    with pytest.raises(ValueError, match=named):
        PPOConfig(**settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"per_device_eval_batch_size": 2},
        {"train_sampling_strategy": "sequential"},
        {"lam": 0.5, "advantage_estimator": "grpo", "num_generations": 2},
    ],
)
def test_a_setting_that_has_no_effect_says_so(caplog, settings):
    with caplog.at_level(logging.WARNING):
        PPOConfig()
        assert not caplog.text
        PPOConfig(**settings)
    assert f"{next(iter(settings))} has no effect" in caplog.text
