"""Faults that only a run with the user's rewards and a critic can have."""

import asyncio
import copy
import os
import signal
import sys
import threading
import time

import pytest
import torch

from hf_rlhf_ext.runtime.checkpoints import checkpoints_in, is_complete
from tests.support.tiny import byte_tokenizer, tiny_model
from tests.support.tiny_ppo import assert_same_weights, letters, make_trainer, weights


def saved_steps(folder):
    return [path.name for path in checkpoints_in(folder) if is_complete(path)]


def at_step_4(fault, is_async):
    def plain(completion_texts, trainer_state):
        if trainer_state.global_step == 4:
            fault()
        return letters(completion_texts)

    async def waiting(completion_texts, trainer_state):
        await asyncio.sleep(0)
        return plain(completion_texts, trainer_state)

    return waiting if is_async else plain


@pytest.mark.parametrize("is_async", [False, True])
def test_a_reward_that_exits_is_an_error_and_the_last_update_is_saved(tmp_path, is_async):
    with pytest.raises(ValueError, match="exit|Exit"):
        make_trainer(tmp_path, reward=at_step_4(sys.exit, is_async)).train()
    assert saved_steps(tmp_path) == ["checkpoint-4"]


@pytest.mark.parametrize("is_async", [False, True])
def test_sigterm_ends_a_reward_that_hangs(tmp_path, is_async):
    over, returned = threading.Event(), []

    def hang():
        os.kill(os.getpid(), signal.SIGTERM)
        deadline = time.monotonic() + 60
        while not over.is_set() and time.monotonic() < deadline:
            time.sleep(0.01)
        returned.append(True)

    with pytest.raises(SystemExit, match="143"):
        make_trainer(tmp_path, reward=at_step_4(hang, is_async)).train()
    assert not returned and saved_steps(tmp_path) == ["checkpoint-4"]
    over.set()


@pytest.mark.parametrize(
    "architecture, setting", [("opt", "dropout"), ("bloom", "hidden_dropout"), ("gpt2", "resid_pdrop")]
)
def test_the_model_keeps_its_dropout_and_its_generation_config(tmp_path, architecture, setting):
    def noise():
        torch.manual_seed(0)
        return model.train()(torch.arange(8)[None]).logits

    sizes = {"ffn_dim": 64, "word_embed_proj_dim": 32} if architecture == "opt" else {}
    model = tiny_model(architecture, byte_tokenizer(), **{setting: 0.5}, **sizes)
    model.generation_config.update(do_sample=True, temperature=0.3, repetition_penalty=1.5)
    settings, before = copy.deepcopy(model.generation_config), noise()
    make_trainer(tmp_path, model, learning_rate=0.0, max_steps=2, activation_checkpointing=True).train()
    torch.testing.assert_close(noise(), before)
    assert model.generation_config == settings


def test_the_policys_update_does_not_depend_on_a_detached_critics_loss(tmp_path):
    def policy_after_a_step(vf_coef):
        trainer = make_trainer(tmp_path, max_steps=1, vf_coef=vf_coef, optim="sgd", learning_rate=0.1)
        trainer.train()
        return {name: x for name, x in weights(trainer).items() if "value_head" not in name}

    assert_same_weights(policy_after_a_step(1e4), policy_after_a_step(0.0), atol=1e-7)
