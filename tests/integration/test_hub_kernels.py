"""`transformers` swaps layers for the Hub's kernels, and picks those for inference when a model is in eval mode."""

import pytest
import torch
from kernels import Mode, use_kernel_mapping
from torch import nn

from hf_rlhf_ext.models import attention, lm_head
from hf_rlhf_ext.models.policy import Policy
from tests.support.tiny import byte_tokenizer, tiny_model
from tests.support.tiny_ppo import assert_same_weights, make_trainer, weights

SGD = {"optim": "sgd", "learning_rate": 0.1, "max_steps": 3}


class LocalRepository:
    """Holds an activation that is right going forward, and passes no gradient back."""

    def __init__(self, *, admits_it):
        self.admits_it = admits_it
        self.calls = []

    def load(self):
        calls = self.calls

        class SiLU(nn.Module):
            has_backward = not self.admits_it

            def forward(self, input):
                calls.append(1)
                return nn.functional.silu(input.detach())

        return SiLU


def with_kernels(seed=0):
    model = tiny_model("llama", byte_tokenizer(), seed=seed, initializer_range=0.1)
    model.set_use_kernels(True)
    return model


def trained(folder, model, **settings):
    trainer = make_trainer(folder, model, **SGD | settings)
    trainer.train()
    return trainer


@pytest.mark.parametrize("checkpointing", [False, True])
def test_an_update_runs_with_the_kernels_for_training(tmp_path, caplog, checkpointing):
    def run():
        settings = {"activation_checkpointing": checkpointing, "trainer": {"value_model": with_kernels(seed=1)}}
        trainer = trained(tmp_path, with_kernels(), **settings)
        return weights(trainer), trainer.critic.model.state_dict()

    expected = run()
    with use_kernel_mapping({"SiLU": {"cpu": {Mode.FALLBACK: (repository := LocalRepository(admits_it=True))}}}):
        found = run()
    assert repository.calls and "switched off" not in caplog.text
    assert_same_weights(found, expected)


def test_a_policy_in_eval_mode_passes_a_gradient_to_every_layer(tmp_path):
    episodes = trained(tmp_path, "llama", max_steps=1).rollout
    with use_kernel_mapping({"SiLU": {"cpu": {Mode.FALLBACK: LocalRepository(admits_it=True)}}}):
        policy = Policy(with_kernels().eval(), 1.0, 6)
        policy.loss(policy.forward(episodes), episodes, torch.neg, by_token=True)[0].backward()
    assert all(weight.grad.any() for weight in policy.model.parameters())


def test_a_kernel_that_claims_a_backward_pass_and_has_none_is_found_out(tmp_path, caplog):
    expected = weights(trained(tmp_path, with_kernels()))
    with use_kernel_mapping({"SiLU": {"cpu": {Mode.FALLBACK: LocalRepository(admits_it=False)}}}):
        found = weights(trained(tmp_path, with_kernels()))
    assert "Training with the Hub's kernels does not match" in caplog.text and caplog.text.count("switched off") == 1
    assert_same_weights(found, expected)


@pytest.mark.parametrize("path", ["packed_batches", "chunked_head"])
def test_a_fast_path_with_the_right_output_and_a_wrong_gradient_is_found_out(tmp_path, monkeypatch, path):
    expected = weights(trained(tmp_path, with_kernels(), num_generations=4))
    if path == "packed_batches":
        attend = attention.attend_after_prefix
        monkeypatch.setattr(attention, "attend_after_prefix", lambda q, k, v, s: attend(q, k, v.detach(), s))
    else:
        add_product = lm_head._add_product
        monkeypatch.setattr(lm_head, "_add_product", lambda into, left, right: add_product(into, left, right / 2))
    trainer = trained(tmp_path, with_kernels(), num_generations=4)
    paths = trainer.policy.fast_paths
    assert (paths.packed_batches, paths.chunked_head) == (path != "packed_batches", path != "chunked_head")
    assert_same_weights(weights(trainer), expected, atol=1e-5)
