"""Rows that share their starts, run as one line, against each row run alone by plain `transformers`."""

import random

import pytest
import torch
from peft import LoraConfig

from hf_rlhf_ext.episodes import Prompts
from hf_rlhf_ext.models.decoding import Decoder
from hf_rlhf_ext.models.fast import policy as fast_policy
from hf_rlhf_ext.models.fast.decoding import FastDecoder
from hf_rlhf_ext.models.fast.lora import folded_adapter, fused_adapter
from hf_rlhf_ext.models.fast.packing import Packing
from hf_rlhf_ext.models.fast.policy import FastPolicy
from hf_rlhf_ext.models.loading import with_adapter
from hf_rlhf_ext.models.policy import Policy
from hf_rlhf_ext.sampling.local import LocalSampler
from hf_rlhf_ext.sampling.stopping import Stopping
from tests.tiny import ARCHITECTURES, byte_tokenizer, tiny_model
from tests.tiny_ppo import assert_same_weights, logged, make_trainer, weights, with_early_ends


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
        line = model(**packing.inputs(), use_cache=False).logits[0]
        assert len(line) == len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})
        found, expected = line[packing.places[ids > 0]], torch.cat([model(torch.tensor([x])).logits[0] for x in rows])
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
        gradients = (torch.autograd.grad(x.sin().mean(), [*model.parameters()]) for x in (found, expected))
        torch.testing.assert_close(*gradients, atol=1e-5, rtol=0)


@pytest.mark.parametrize("groups", [[0, 0, 0, 1, 1, 2, 3, 3], list(range(8))])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_groups_are_decoded_as_the_plain_decoder_does_with_their_prompts_read_once(architecture, groups, caplog):
    model, stopping = adapted(architecture), Stopping(byte_tokenizer(), range(0, 257, 30))
    ids = [*[[5, 6, 7, 8, 9]] * 3, [5, 6, 1, 2], [5, 6, 1, 3, 4, 4], [7], [1, 2], [3, 4]]  # as in later turns
    uniforms = torch.rand(8, 40, generator=torch.Generator().manual_seed(0))
    prompts = Prompts(list(range(8)), [{}] * 8, ids, torch.tensor(groups), uniforms)
    plain = LocalSampler(Decoder(Policy(model, 0.7, 40)), stopping).sample(prompts)
    sampler = LocalSampler(FastDecoder(FastPolicy(model, 0.7, 40)), stopping)
    sampler.sample(prompts)
    counts, fast = tokens_run(model), sampler.sample(prompts)
    assert fast.ids() == plain.ids() and len(set(map(len, plain.ids()))) > 3
    torch.testing.assert_close(fast.logprobs, plain.logprobs, atol=1e-4, rtol=0)
    assert counts[0] == 15 and "switched off" not in caplog.text


def test_a_group_whose_whole_prompt_is_one_token_is_decoded_as_the_plain_decoder_does():
    model, stopping = adapted("llama"), Stopping(byte_tokenizer(), [0])
    prompts = Prompts([0] * 3, [{}] * 3, [[7]] * 3, torch.zeros(3, dtype=torch.long), torch.rand(3, 4))
    plain = LocalSampler(Decoder(Policy(model, 1.0, 4)), stopping).sample(prompts)
    assert LocalSampler(FastDecoder(FastPolicy(model, 1.0, 4)), stopping).sample(prompts).ids() == plain.ids()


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


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
@pytest.mark.parametrize(
    "settings", [{}, {"lora_alpha": 3}, {"use_dora": True}, {"bias": "all"}, {"lora_dropout": 0.5}]
)
def test_a_fused_adapter_gives_pefts_logits_and_gradients(architecture, settings):
    model, ids, calls = adapted(architecture, **settings).train(), torch.arange(12).view(2, 6), []
    trained = [weight for weight in model.parameters() if weight.requires_grad]

    def results():
        torch.manual_seed(0)
        logits = model(ids).logits
        return logits, torch.autograd.grad(logits.square().mean(), trained)

    expected = results()
    next(x for x in model.modules() if hasattr(x, "lora_B")).lora_B.default.register_forward_hook(
        lambda *_: calls.append(1)
    )
    with fused_adapter(model):
        torch.testing.assert_close(results(), expected, atol=2e-5, rtol=1e-4)
    is_fused = settings.keys() <= {"lora_alpha"} or ("bias" in settings and architecture == "llama")
    assert (not calls) == is_fused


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
    monkeypatch.setattr(fast_policy, "longest_packed_row", lambda model: 0)
    expected, plain_tokens = run()
    assert_same_weights(found, expected, atol=1e-5)
    assert tokens < 0.5 * plain_tokens


def test_a_model_whose_tokens_meet_outside_attention_is_found_out(tmp_path, caplog):
    model = tiny_model("llama", byte_tokenizer(), initializer_range=0.2)
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output.cumsum(1))
    policy = FastPolicy(model, 1.0, 4)
    policy.check_packing()
    assert policy.packing(torch.ones(4, 9).long(), torch.ones(4, 9)) is None
    assert "one line of tokens does not match" in caplog.text


def test_mixed_precision_keeps_the_line(tmp_path):
    trainer = make_trainer(tmp_path, "llama", bf16=True, num_generations=4, max_steps=2)
    trainer.train()
    assert trainer._policy.packs and trainer._policy.shares_cache


def test_with_no_kl_penalty_the_reference_runs_only_now_and_then(tmp_path):
    trainer = make_trainer(tmp_path, kl_coef=0, max_steps=18, num_ppo_epochs=1, per_device_train_batch_size=8)
    reference, steps = trainer._collector.reference, []
    plain, reference.kl = reference.kl, lambda episodes: steps.append(trainer.state.global_step) or plain(episodes)
    trainer.train()
    assert steps == [0, 16] and logged(trainer, "kl")[17] == logged(trainer, "kl")[16] != logged(trainer, "kl")[15]
