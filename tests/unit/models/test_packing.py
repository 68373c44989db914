"""Rows that share their starts, run as one sequence, against each row run alone by plain `transformers`."""

import random

import pytest
import torch
from peft import LoraConfig

from hf_rlhf_ext.generation.decoder import Decoder
from hf_rlhf_ext.generation.stopping import Stopping
from hf_rlhf_ext.models import fast_paths
from hf_rlhf_ext.models.linear import folded_adapter
from hf_rlhf_ext.models.loading import with_adapter
from hf_rlhf_ext.models.mixers import Mixers
from hf_rlhf_ext.models.packing import Packing
from hf_rlhf_ext.models.policy import Policy
from tests.support.plain import plain_completion, plain_logprobs
from tests.support.tiny import ARCHITECTURES, byte_tokenizer, tiny_model
from tests.support.tiny_ppo import assert_same_weights, logged, make_trainer, prompts_of, weights, with_early_ends


def adapted(architecture, **settings):
    torch.manual_seed(0)
    config = LoraConfig(target_modules="all-linear", init_lora_weights=False, **settings)
    return with_adapter(with_early_ends(architecture), config).eval()


def tokens_run(model):
    counts = []
    model.get_input_embeddings().register_forward_hook(lambda _, args, __: counts.append(args[0].numel()))
    return counts


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_prefix_runs_once_and_logits_and_gradients_are_those_of_rows_alone(architecture):
    model, rng = tiny_model(architecture, initializer_range=0.2), random.Random(0)
    for _ in range(8):
        rows = [rng.choices([1, 2], k=rng.randint(1, 6)) for _ in range(rng.randint(1, 7))]
        ids = torch.tensor([[0] * (left := rng.randint(0, 2)) + row + [0] * (8 - left - len(row)) for row in rows])
        packing = Packing(ids, ids > 0, model)
        with Mixers(model).diverted():
            packed = model(**packing.inputs(), use_cache=False).logits[0]
        assert len(packed) == len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})
        found, expected = (
            packed[packing.token_indices[ids > 0]],
            torch.cat([model(torch.tensor([x])).logits[0] for x in rows]),
        )
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
        gradients = (torch.autograd.grad(x.sin().mean(), [*model.parameters()]) for x in (found, expected))
        torch.testing.assert_close(*gradients, atol=1e-5, rtol=0)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_prompts_that_start_alike_are_read_once_and_decoded_as_each_is_alone(architecture, caplog):
    model, ends = adapted(architecture), range(0, 257, 30)
    ids = [*[[5, 6, 7, 8, 9]] * 3, [5, 6, 1, 2], [5, 6, 1, 3, 4, 4], [7], [1, 2], [3, 4]]  # as in later turns
    prompts = prompts_of(ids, torch.rand(8, 40, generator=torch.Generator().manual_seed(0)))
    plain = [plain_completion(model, *row, ends, 0.7) for row in zip(ids, prompts.uniforms, strict=True)]
    decoder = Decoder(Policy(model, 0.7, 40), Stopping(byte_tokenizer(), ends))
    decoder.sample(prompts)
    counts, found = tokens_run(model), decoder.sample(prompts)
    assert found.ids() == plain and len(set(map(len, plain))) > 3
    torch.testing.assert_close(found.logprobs[found.loss_mask], plain_logprobs(model, found, 0.7), atol=1e-4, rtol=0)
    assert counts[0] == 15 and "switched off" not in caplog.text


def test_a_group_whose_whole_prompt_is_one_token_is_decoded_as_each_row_is_alone():
    model, prompts = adapted("llama"), prompts_of([[7]] * 3, torch.rand(3, 4))
    found = Decoder(Policy(model, 1.0, 4), Stopping(byte_tokenizer(), [0])).sample(prompts)
    assert found.ids() == [plain_completion(model, [7], uniforms, [0]) for uniforms in prompts.uniforms]


@pytest.mark.parametrize("settings", [{}, {"use_rslora": True, "r": 4}, {"use_dora": True}])
@torch.no_grad()
def test_a_folded_adapter_gives_the_same_logits_and_leaves_the_weights_as_they_were(settings):
    model, ids, calls = adapted("llama", **settings), torch.arange(9)[None], []
    before, expected = {name: x.clone() for name, x in model.state_dict().items()}, model(ids).logits
    model.model.model.layers[0].mlp.up_proj.base_layer.register_forward_hook(lambda *_: calls.append(1))
    with folded_adapter(model):
        torch.testing.assert_close(model(ids).logits, expected, atol=1e-4, rtol=0)
    assert len(calls) == ("use_dora" in settings)
    assert_same_weights(model.state_dict(), before)


@pytest.mark.parametrize(
    "settings",
    [
        {"advantage_estimator": "grpo", "activation_checkpointing": True},
        {"advantage_estimator": "gae", "num_layers_unfrozen": 1},
    ],
)
def test_a_run_with_groups_makes_the_plain_paths_updates_from_far_fewer_tokens(tmp_path, monkeypatch, settings):
    def run():
        prompts = [{"prompt": f"The same start for all of them, and then {end}"} for end in ("one", "another")]
        own = {"num_generations": 4, "optim": "sgd", "learning_rate": 0.1, "gradient_accumulation_steps": 2}
        trainer = make_trainer(tmp_path, adapted("llama"), prompts=prompts, max_steps=4, **own | settings)
        counts = tokens_run(trainer.model)
        trainer.train()
        assert logged(trainer, "kl")[-1] != 0
        return weights(trainer), sum(counts)

    found, tokens = run()
    monkeypatch.setattr(fast_paths, "obstacle_to_packing", lambda model, sharded: "the test says so")
    expected, plain_tokens = run()
    assert_same_weights(found, expected, atol=1e-5)
    assert tokens < 0.5 * plain_tokens


def test_a_model_whose_tokens_meet_outside_attention_is_found_out(tmp_path, caplog):
    model = tiny_model("llama", byte_tokenizer(), initializer_range=0.2)
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output.cumsum(1))
    policy = Policy(model, 1.0, 4)
    policy.checks.check_packing_once()
    assert not policy.fast_paths.packed_batches and not policy.fast_paths.packed_prompts
    assert "one packed sequence does not match" in caplog.text


def test_mixed_precision_keeps_the_packing(tmp_path):
    trainer = make_trainer(tmp_path, "llama", bf16=True, num_generations=4, max_steps=2)
    trainer.train()
    assert trainer.policy.fast_paths.packed_batches and trainer.policy.fast_paths.packed_prompts


def test_with_no_kl_penalty_the_reference_runs_only_now_and_then(tmp_path):
    trainer = make_trainer(tmp_path, kl_coef=0, max_steps=18, num_ppo_epochs=1, per_device_train_batch_size=8)
    reference, steps = trainer.reference, []
    plain, reference.logprobs = (
        reference.logprobs,
        lambda episodes: steps.append(trainer.state.global_step) or plain(episodes),
    )
    trainer.train()
    assert steps == [7, 15]
    assert [entry["step"] for entry in trainer.state.log_history if entry.get("kl")] == [8, 16]
    assert len(logged(trainer, "kl")) == 2  # the other logs have no figure, rather than an old one
