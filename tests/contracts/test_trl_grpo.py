"""With one score a completion, our groups are TRL's. TRL's trainers are given the samples that ours drew."""

import copy
import random

import pytest
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer

from tests.support.tiny import byte_tokenizer, tiny_model
from tests.support.tiny_ppo import assert_same_weights, logged, make_trainer, weights

PROMPTS = [{"prompt": "the film"}]
SHARED = {
    "num_generations": 4,
    "per_device_train_batch_size": 12,
    "max_completion_length": 6,
    "temperature": 0.7,
    "optim": "sgd",
    "learning_rate": 0.05,
    "max_grad_norm": 0,
    "lr_scheduler_type": "constant",
    "reward_weights": [1.0, 0.5],
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
    "use_cpu": True,
    "bf16": False,
    "activation_checkpointing": False,
}


def by_tokens(completion_ids, **_):
    return [float(sum(ids) % 5) for ids in completion_ids]


def by_length(completion_ids, **_):
    return [float(len(ids)) for ids in completion_ids]


def run_ours(folder, rewards=(by_tokens, by_length), **settings):
    """The trainer, the model as it began, and each rollout's completions."""
    model, samples = tiny_model("phi", byte_tokenizer(), initializer_range=0.1), []
    model.lm_head.bias.data[0] = 3.0  # so that some completions end and some are cut off
    first = copy.deepcopy(model)

    def recorded(completion_ids):
        samples.append(completion_ids)
        return rewards[0](completion_ids)

    settings = SHARED | {"num_rollouts": 12, "kl_coef": 0} | settings
    trainer = make_trainer(folder, model, [recorded, rewards[1]], prompts=PROMPTS, **settings)
    trainer.train()
    assert 0 < logged(trainer, "completions/clipped_ratio")[0] < 1
    return trainer, first, samples


def theirs(kind, config, model, rewards=(by_tokens, by_length), **more):
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    return kind(model, list(rewards), config, Dataset.from_list(PROMPTS * 12), processing_class=tokenizer, **more)


def assert_same_updates(folder, rewards=(by_tokens, by_length), **settings):
    """Two rollouts of three updates each, so that ratios leave 1 and are clipped."""
    settings |= {"max_steps": 6}
    ours, model, samples = run_ours(
        folder, rewards, advantage_estimator="grpo", num_ppo_epochs=3, cliprange=0.05, **settings
    )
    first = copy.deepcopy(model.state_dict())
    config = GRPOConfig(str(folder), num_iterations=3, epsilon=0.05, beta=0.0, **SHARED | settings)
    trl = theirs(GRPOTrainer, config, model, rewards)
    trl._generate_single_turn = lambda *_: (samples.pop(0), None, None)
    trl.train()

    assert not samples and max(logged(ours, "clip_fraction")) > 0
    assert max((weight - first[name]).abs().max() for name, weight in weights(trl).items()) > 1e-3
    assert_same_weights(weights(ours), weights(trl), atol=2e-6)
    assert logged(ours, "loss") == pytest.approx(logged(trl, "loss"), abs=1e-5)
    return ours, trl


@pytest.mark.parametrize("scale_rewards", ["group", "batch", "none"])
@pytest.mark.parametrize("loss_type", ["dapo", "grpo", "dr_grpo"])
def test_our_updates_and_metrics_equal_those_of_trls_grpo(tmp_path, loss_type, scale_rewards):
    ours, trl = assert_same_updates(tmp_path, loss_type=loss_type, scale_rewards=scale_rewards)
    for name in ("reward", "reward_std", "frac_reward_zero_std", "completions/clipped_ratio"):
        assert logged(ours, name)[::3] == pytest.approx(logged(trl, name), abs=1e-5), name


@pytest.mark.parametrize(
    "settings",
    [
        {"epsilon_high": 0.12},
        {"entropy_coef": 0.2},
        {"mask_truncated_completions": True},
        {"mask_truncated_completions": True, "loss_type": "grpo", "entropy_coef": 0.2},
        {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 3, "loss_type": "dr_grpo"},
    ],
    ids=str,
)
def test_so_they_do_with_each_further_setting(tmp_path, settings):
    assert_same_updates(tmp_path, **settings)


def test_our_rloo_advantages_equal_those_of_trls_rloo(tmp_path):
    ours, model, (sample,) = run_ours(tmp_path, advantage_estimator="rloo", max_steps=1)
    trl = theirs(RLOOTrainer, RLOOConfig(str(tmp_path), beta=0.0, **SHARED), model.train())
    trl._generate_single_turn = lambda *_: sample
    trl.model.train()
    expected = trl._generate_and_score_completions(PROMPTS * 12)["advantages"]
    assert expected.std() > 0.5
    torch.testing.assert_close(ours.rollout.advantages, expected[:, None] * ours.rollout.loss_mask)


@pytest.mark.parametrize("loss_type", ["dapo", "grpo", "dr_grpo"])
def test_on_the_same_episodes_with_an_env_mask_our_updates_equal_trls(tmp_path, monkeypatch, loss_type):
    def rollout_func(prompts, trainer):
        rng = random.Random(trainer.state.global_step)
        ids = [rng.choices(range(1, 257), k=rng.randint(2, 6)) for _ in prompts]
        masks = [[1, *rng.choices([0, 1], k=len(row) - 1)] for row in ids]
        own = {"prompt_ids": [[5, 6, 7][: rng.randint(1, 3)] for _ in ids], "luck": [rng.random() for _ in ids]}
        return own | {"completion_ids": ids, "env_mask": masks, "logprobs": [[0.0] * len(row) for row in ids]}

    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    model, settings = tiny_model("phi", byte_tokenizer()), SHARED | {"max_steps": 6, "loss_type": loss_type}
    rewards, extra, first = [by_tokens, lambda luck, **_: luck], {"rollout_func": rollout_func}, copy.deepcopy(model)
    own = {"advantage_estimator": "grpo", "num_rollouts": 12, "kl_coef": 0, "num_ppo_epochs": 3}
    ours = make_trainer(tmp_path, copy.deepcopy(model), rewards, prompts=PROMPTS, trainer=extra, **settings | own)
    trl = theirs(
        GRPOTrainer, GRPOConfig(str(tmp_path), num_iterations=3, beta=0.0, **settings), model, rewards, **extra
    )
    ours.train()
    trl.train()
    assert_same_weights(weights(ours), weights(trl), atol=1e-6)
    assert (model.lm_head.weight - first.lm_head.weight).abs().max() > 1e-3
