"""A fast path is exact on the batches that it really meets, or is found out."""

import pytest
import torch
from datasets import Dataset

from hf_rlhf_ext import DPOConfig, DPOTrainer
from hf_rlhf_ext.generation.batch import DecodeBatch
from hf_rlhf_ext.models.packing import Packing
from tests.support.families import SIZES
from tests.support.plain import plain_logprobs
from tests.support.tiny import ARCHITECTURES, byte_tokenizer, tiny_model
from tests.support.tiny_ppo import logged, make_trainer

GROUPS = {"advantage_estimator": "grpo", "num_generations": 4, "per_device_train_batch_size": 8, "num_ppo_epochs": 1}


def dpo_steps(folder, model, prompts):
    pairs = [{"prompt": prompt, "chosen": " good", "rejected": " bad"} for prompt in prompts]
    args = DPOConfig(
        str(folder), per_device_train_batch_size=1, num_train_epochs=1, save_strategy="no", disable_tqdm=True
    )
    args.train_sampling_strategy = "sequential"
    DPOTrainer(model, None, args, None, Dataset.from_list(pairs), None, byte_tokenizer()).train()


def test_layers_with_different_numbers_of_key_heads_are_packed(tmp_path, caplog):
    settings = SIZES["gemma4_text"] | {"num_global_key_value_heads": 1, "attention_k_eq_v": True, "sliding_window": 64}
    model = tiny_model("gemma4_text", byte_tokenizer(), initializer_range=0.1, pad_token_id=0, **settings)
    (trainer := make_trainer(tmp_path, model, max_steps=2, **GROUPS)).train()
    dpo_steps(tmp_path / "dpo", model, ["a long prompt that both share"])
    assert (
        trainer.policy.fast_paths.packed_batches
        and logged(trainer, "approx_kl")[0] < 1e-9
        and "not exact" not in caplog.text
    )


def test_llama_4_is_exact_where_a_packed_batch_would_pass_the_index_at_which_its_attention_is_scaled(tmp_path, caplog):
    sizes = {"num_local_experts": 2, "intermediate_size_mlp": 64, "head_dim": 8, "no_rope_layers": [1, 0, 0]}
    model = tiny_model("llama4_text", byte_tokenizer(), initializer_range=0.2, floor_scale=64, attn_scale=1.0, **sizes)
    prompts = [{"prompt": letter * 50} for letter in "abcd"]
    trainer = make_trainer(tmp_path, model, prompts=prompts, **GROUPS | {"num_generations": 2})
    rollout = trainer._next_rollout()
    for found in (rollout.logprobs, trainer.policy.logprobs(rollout)):
        torch.testing.assert_close(found[rollout.loss_mask], plain_logprobs(model, rollout), atol=1e-4, rtol=0)
    assert trainer.policy.fast_paths.packed_batches and "switched off" not in caplog.text


def wrong_from_the_hundredth_token():
    """It goes by a token's index in the input, and not by its position id."""
    model = tiny_model("llama", byte_tokenizer(), initializer_range=0.2)
    scale = lambda _, __, x: x * (1 + (torch.arange(x.shape[1]) >= 100))[:, None]  # noqa: E731
    model.model.layers[0].mlp.register_forward_hook(scale)
    return model


def test_a_fault_that_only_a_later_and_longer_batch_shows_is_found_before_it_is_trained_on(tmp_path, caplog):
    rows = [{"prompt": "a"}, {"prompt": "b"}]

    def reward(prompts, trainer_state):
        if trainer_state.global_step == 2:
            assert "switched off" not in caplog.text
            rows[:] = [{"prompt": letter * 70} for letter in "ab"]
        return list(range(len(prompts)))

    (
        trainer := make_trainer(tmp_path, wrong_from_the_hundredth_token(), reward, prompts=rows, max_steps=5, **GROUPS)
    ).train()
    assert "one packed sequence does not match" in caplog.text and max(logged(trainer, "approx_kl")) < 1e-9


def test_dpo_finds_such_a_fault_too(tmp_path, caplog):
    dpo_steps(tmp_path / "short", wrong_from_the_hundredth_token(), ["a shared prompt"] * 3)
    assert "not exact" not in caplog.text
    dpo_steps(tmp_path / "long", wrong_from_the_hundredth_token(), [*["a shared prompt"] * 3, "a" * 94])
    assert "Sharing the prompt is not exact" in caplog.text


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_in_bfloat16_rounding_passes(tmp_path, caplog, architecture):
    model = tiny_model(architecture, byte_tokenizer(), initializer_range=0.1)
    make_trainer(tmp_path, model, bf16=True, max_steps=3, max_completion_length=24, **GROUPS).train()
    assert "switched off" not in caplog.text


@pytest.mark.parametrize("path", ["cache", "packing"])
def test_in_bfloat16_positions_that_are_off_by_one_do_not(tmp_path, caplog, monkeypatch, path):
    owner, name = (DecodeBatch, "_inputs") if path == "cache" else (Packing, "inputs")
    plain = getattr(owner, name)

    def off_by_one(self, *args):
        inputs = plain(self, *args)
        is_late = inputs["position_ids"] > 1 if path == "packing" else self.cache is not None
        return inputs | {"position_ids": inputs["position_ids"] + is_late}

    monkeypatch.setattr(owner, name, off_by_one)
    model = tiny_model("llama", byte_tokenizer(), initializer_range=0.1)
    trainer = make_trainer(tmp_path, model, bf16=True, max_steps=1, max_completion_length=24, **GROUPS)
    trainer.train()
    assert "switched off" in caplog.text and not (
        trainer.policy.fast_paths.cache if path == "cache" else trainer.policy.fast_paths.packed_batches
    )
