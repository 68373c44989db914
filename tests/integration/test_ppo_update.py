"""The update that PPO makes, against plain transformers and plain Python."""

import copy
import math
import re
import statistics

import pytest
import torch
from peft import LoraConfig

from hf_rlhf_ext.rewards import Span
from tests.support.tiny import ARCHITECTURES, byte_tokenizer, tiny_model
from tests.support.tiny_ppo import (
    PROMPTS,
    AtStep,
    assert_same_weights,
    letters,
    logged,
    make_trainer,
    weights,
    with_early_ends,
)

PLAIN_SGD = {
    "optim": "sgd",
    "critic_learning_rate": 0.05,
    "learning_rate": 0.05,
    "max_grad_norm": 0,
    "lr_scheduler_type": "constant",
}


def plain_pass(model, value_head, prompt, ids):
    output = model(torch.tensor([prompt + ids]), output_hidden_states=True)
    before_each = slice(len(prompt) - 1, -1)
    logprobs = (output.logits[0, before_each] / 0.7).log_softmax(-1)[range(len(ids)), ids]
    return logprobs, value_head(output.hidden_states[-1][0, before_each], torch.arange(len(ids)) / 6)


def plain_advantages(rewards, values):
    advantages, running = [], 0.0
    for t in reversed(range(len(rewards))):
        following = values[t + 1] if t + 1 < len(values) else 0
        running = rewards[t] + 0.9 * following - values[t] + 0.9 * 0.8 * running
        advantages.insert(0, running)
    return advantages


@pytest.mark.parametrize("unfrozen", [None, 1])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_two_rollouts_of_updates_match_a_plain_loop_over_single_rows(tmp_path, architecture, unfrozen):
    rollouts = []

    def reward(prompts, completion_ids, **_):
        rollouts.append(list(zip(byte_tokenizer()(prompts)["input_ids"], completion_ids, strict=True)))
        return [[token % 5 - 2.0 for token in ids] for ids in completion_ids]

    settings = {"temperature": 0.7, "gamma": 0.9, "lam": 0.8, "kl_coef": 0.3, "vf_coef": 0.5, "cliprange_value": 0.05}
    trainer = make_trainer(
        tmp_path,
        with_early_ends(architecture),
        reward,
        max_steps=4,
        per_device_train_batch_size=8,
        num_layers_unfrozen=unfrozen,
        detach_critic=False,
        cliprange=0.05,
        **settings | PLAIN_SGD,
    )
    model, reference = copy.deepcopy(trainer.model).eval(), copy.deepcopy(trainer.model).eval()
    trainer.train()
    assert (
        trainer.policy.fast_paths.chunked_head
        and trainer.policy.fast_paths.cache
        and bool(trainer.policy.fast_paths.frozen_layers) == bool(unfrozen)
    )
    head = model.value_head
    head.center, head.scale = trainer.model.value_head.center, trainer.model.value_head.scale
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.05)

    losses = []
    for rows in rollouts:
        old, old_values, advantages = [], [], []
        for prompt, ids in rows:
            logprobs, values = (part.tolist() for part in plain_pass(model, head, prompt, ids))
            first = plain_pass(reference, head, prompt, ids)[0].tolist()
            rewards = [
                token % 5 - 2.0 - 0.3 * (now - was) for token, now, was in zip(ids, logprobs, first, strict=True)
            ]
            old, old_values, advantages = (
                old + logprobs,
                old_values + values,
                advantages + plain_advantages(rewards, values),
            )
        mean, spread = statistics.mean(advantages), math.sqrt(statistics.variance(advantages) + 1e-8)
        for _ in range(2):
            new, values = map(torch.cat, zip(*(plain_pass(model, head, *row) for row in rows), strict=True))
            loss = 0
            for t, advantage in enumerate(advantages):
                ratio, white, target = (new[t] - old[t]).exp(), (advantage - mean) / spread, advantage + old_values[t]
                held = values[t].clamp(old_values[t] - 0.05, old_values[t] + 0.05)
                loss -= min(ratio * white, ratio.clamp(0.95, 1.05) * white) / len(advantages)
                loss += 0.5 * 0.5 * max((values[t] - target) ** 2, (held - target) ** 2) / len(advantages)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())

    assert max(logged(trainer, "clip_fraction")) > 0
    assert logged(trainer, "loss") == pytest.approx(losses, abs=1e-5)
    assert_same_weights(weights(trainer), model.state_dict(), atol=1e-5)


@pytest.mark.parametrize("kind", ["whole", "top", "lora", "checkpointing"])
@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_the_ratio_is_one_and_the_kl_zero_before_the_first_update(tmp_path, architecture, kind):
    dropout = {"resid_pdrop": 0.5, "attn_pdrop": 0.5} if architecture == "gpt2" else {"attention_dropout": 0.5}
    trainer = make_trainer(
        tmp_path,
        with_early_ends(architecture, **dropout).train(),
        max_steps=2,
        temperature=0.7,
        top_k=10,
        num_layers_unfrozen=1 if kind == "top" else None,
        activation_checkpointing=kind == "checkpointing",
        trainer={"peft_config": LoraConfig(lora_dropout=0.5)} if kind == "lora" else {},
    )
    trainer.train()
    first, second = (math.sqrt(2 * half_square) for half_square in logged(trainer, "approx_kl"))
    assert first < 1e-5 < second
    assert abs(logged(trainer, "kl")[0]) < 1e-4


@pytest.mark.parametrize("num_rollouts", [16, 9])
def test_accumulation_gives_the_update_of_one_batch(tmp_path, num_rollouts):
    def trained(size):
        settings = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 8 // size} | PLAIN_SGD
        trainer = make_trainer(tmp_path, with_early_ends("gpt2"), num_rollouts=num_rollouts, **settings)
        trainer.train()
        return weights(trainer)

    assert_same_weights(trained(4), trained(8), atol=1e-5)


@pytest.mark.parametrize("lora", [False, True])
def test_activation_checkpointing_recomputes_and_changes_nothing(tmp_path, lora):
    def trained(checkpointing):
        extra = {"peft_config": LoraConfig()} if lora else {}
        settings = {"activation_checkpointing": checkpointing, "num_layers_unfrozen": 2} | PLAIN_SGD
        trainer, calls = make_trainer(tmp_path, "llama", trainer=extra, **settings), []
        trainer.policy.checks.check_gradient = lambda: None  # it has backward passes of its own
        trainer.model.get_decoder().layers[-1].input_layernorm.register_forward_hook(lambda *_: calls.append(1))
        trainer.train()
        return weights(trainer), len(calls)

    (found, more_calls), (expected, calls) = trained(True), trained(False)
    assert more_calls == calls + 8
    assert_same_weights(found, expected, atol=1e-6)


def test_only_the_top_blocks_and_the_critic_move_and_the_rest_runs_only_while_sampling(tmp_path):
    trainer, training_calls = make_trainer(tmp_path, num_layers_unfrozen=1), []
    trainer.policy.checks.check_gradient = lambda: None  # it runs the whole model, on made-up rows
    trainer.model.transformer.h[0].mlp.register_forward_hook(lambda *_: training_calls.append(torch.is_grad_enabled()))
    before = weights(trainer)
    trainer.train()
    moved = {name for name, tensor in weights(trainer).items() if not torch.equal(tensor, before[name])}
    assert moved == {name for name in before if name.startswith(("transformer.h.2.", "value_head."))}
    assert training_calls and not any(training_calls)


def test_train_attention_only_leaves_the_rest_of_the_blocks_as_they_were(tmp_path):
    trainer = make_trainer(tmp_path, "llama", num_layers_unfrozen=2, train_attention_only=True)
    before = weights(trainer)
    trainer.train()
    moved = {name for name, tensor in weights(trainer).items() if not torch.equal(tensor, before[name])}
    assert moved == {name for name in before if re.search(r"layers\.[12]\.self_attn|value_head", name)}


def test_a_model_that_changes_its_logits_in_a_way_of_its_own_takes_the_plain_head_and_says_so(tmp_path, caplog):
    model = with_early_ends("llama")
    model.register_forward_hook(lambda _model, _args, output: output.__setitem__("logits", output.logits.sin()))
    trainer = make_trainer(tmp_path, model, max_steps=1)
    trainer.train()
    assert "LM head in chunks does not match" in caplog.text
    assert logged(trainer, "approx_kl")[0] < 1e-10


def test_frozen_blocks_that_change_after_the_first_update_are_no_longer_reused(tmp_path, caplog):
    trainer = make_trainer(tmp_path, with_early_ends("gpt2"), num_layers_unfrozen=1)
    trainer.add_callback(AtStep(1, lambda _: trainer.model.transformer.wpe.weight.data.mul_(3)))
    trainer.train()
    assert "frozen blocks' output does not match" in caplog.text and trainer.policy.fast_paths.frozen_layers is False


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_tiny_models_reward_really_rises(tmp_path, architecture):
    def per_letter(completion_texts):
        return [[Span(*found.span(), 1.0) for found in re.finditer("[A-Za-z]", text)] for text in completion_texts]

    settings = {"num_rollouts": 32, "per_device_train_batch_size": 16, "learning_rate": 2e-2, "lam": 0.5}
    settings |= {"kl_coef": 0.01, "lr_scheduler_type": "constant", "max_steps": 48}
    trainer = make_trainer(tmp_path, architecture, per_letter, **settings)
    trainer.train()
    rewards = logged(trainer, "reward")
    assert rewards[0] < 2 and rewards[-1] > 4.5  # of 6


def none_at_first(prompts, trainer_state):
    return [1.0 if trainer_state.global_step else None] * len(prompts)


@pytest.mark.parametrize(
    "settings",
    [
        {"reward": lambda prompts, **_: [1.0] * len(prompts), "scale_rewards": "running", "center_rewards": True},
        {"reward": none_at_first},
        {"reward": none_at_first, "advantage_estimator": "grpo", "num_generations": 2},
        {"reward": lambda prompts, **_: [1.0] * len(prompts), "advantage_estimator": "grpo", "num_generations": 4},
        {"mask_truncated_completions": True, "max_completion_length": 1, "loss_type": "grpo"},
        {"num_rollouts": 1, "max_completion_length": 1, "scale_rewards": "first"},
        {"prompts": PROMPTS[:1]},
        {"prompts": [{"prompt": ""}]},
    ],
)
def test_degenerate_rollouts_give_finite_losses(tmp_path, settings):
    trainer = make_trainer(tmp_path, logging_nan_inf_filter=False, **settings)
    trainer.train()
    assert all(math.isfinite(value) for entry in trainer.state.log_history for value in entry.values())
    assert all(tensor.isfinite().all() for tensor in weights(trainer).values())


def first_returns(tmp_path, reward, **settings):
    """With no KL, a critic at 0 and lambda 1, a token's return is the sum of the shaped scores that it answers for."""
    model = tiny_model("gpt2", byte_tokenizer())
    model.lm_head.register_forward_hook(lambda *call: call[2].index_fill(-1, torch.tensor([0, *range(95, 257)]), -1e4))
    trainer = make_trainer(
        tmp_path, model, reward, max_steps=1, num_rollouts=2, max_completion_length=4, lam=1.0, kl_coef=0, **settings
    )
    trainer.policy.fast_paths.chunked_head = False  # so that the hook leaves only printable ASCII: a character a token
    trainer.train()
    return trainer.rollout.returns.tolist()


@pytest.mark.parametrize(
    "settings, expected",
    [
        ({}, [[3, 3, 2, 2], [9, 6, 6, 6]]),
        ({"center_rewards": True}, [[-3, -3, -2, -2], [3, 2, 2, 2]]),
        ({"cliprange_reward": 2.5}, [[3, 3, 2, 2], [5, 2.5, 2.5, 2.5]]),
        ({"reward_weights": [-2.0]}, [[-6, -6, -4, -4], [-18, -12, -12, -12]]),
        ({"scale_rewards": "first"}, [[x / 18**0.5 for x in row] for row in [[3, 3, 2, 2], [9, 6, 6, 6]]]),
    ],
)
def test_shaping_settings_change_the_returns_as_documented(tmp_path, settings, expected):
    spans = [[Span(0, 2, 1.0), Span(2, 4, 2.0)], [Span(0, 1, 3.0), Span(1, 4, 6.0)]]
    assert first_returns(tmp_path, lambda **_: spans, **settings) == [pytest.approx(row) for row in expected]


def test_an_adaptive_kl_coefficient_follows_the_logged_kl(tmp_path):
    trainer = make_trainer(tmp_path, reward=letters, max_steps=16, logging_steps=4, kl_target=0.01, kl_horizon=16)
    trainer.train()
    expected = [0.05]
    for kl in logged(trainer, "kl")[:-1]:
        expected.append(expected[-1] * (1 + min(max(kl / 0.01 - 1, -0.2), 0.2) * 8 / 16))
    assert logged(trainer, "kl_coef") == pytest.approx(expected, rel=1e-4)
