"""The work that a GPU is given: kernels, waits and passes. `benchmarks/launches.py` prints the same beside TRL's."""

from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model

from benchmarks.launches import CASES, count_step
from hf_rlhf_ext.generation.batch import DecodeBatch
from hf_rlhf_ext.generation.decoder import Decoder
from hf_rlhf_ext.generation.stopping import Stopping
from hf_rlhf_ext.generation.tokens import TokenFilters
from hf_rlhf_ext.models import fused
from hf_rlhf_ext.models.policy import Policy
from tests.support.families import model_of
from tests.support.plain import plain_logprobs
from tests.support.simulator import A100, meter, using
from tests.support.tiny import ARCHITECTURES, byte_tokenizer, tiny_model
from tests.support.tiny_ppo import make_trainer, prompts_of, tiny_policy

LAYERS = 3
FAMILIES = ["qwen3_5_text", "lfm2", "gemma4_text", "gpt_oss"]


def decoder_for(architecture="llama", tokens=8, eos_ids=(), **settings):
    policy = Policy(tiny_model(architecture, byte_tokenizer(), initializer_range=0.2).to("sim"), 1.0, tokens)
    policy.checks.check_packing_once()
    policy.checks.checked_tokens = 10**9  # so that only decoding is counted
    return Decoder(policy, Stopping(byte_tokenizer(), eos_ids), **settings)


def sampled(decoder, ids):
    uniforms = torch.rand(len(ids), decoder.policy.max_new_tokens, generator=torch.manual_seed(0))
    meter.reset()
    return decoder.sample(prompts_of(ids, uniforms))


def passes():
    return meter.attention.total() // LAYERS


@pytest.mark.parametrize("case", ["full", "lora"])
def test_a_grpo_step_launches_fewer_kernels_than_trls(case):
    """With 6 layers in place of the benchmark's 24, what a step costs outside the layers weighs four times as much."""
    ours, theirs = (count_step(side, replace(CASES[case], layers=6, hidden=28)) for side in ("ours", "trl"))
    assert ours["kernels"] <= 0.9 * theirs["kernels"] and ours["waits"] <= theirs["waits"]


@pytest.mark.slow
@pytest.mark.parametrize("case", FAMILIES)
def test_so_does_a_step_of_a_model_with_windows_sinks_or_recurrent_layers(case):
    ours, theirs = (count_step(side, CASES[case]) for side in ("ours", "trl"))
    assert ours["kernels"] <= theirs["kernels"] and ours["waits"] <= theirs["waits"]


@pytest.mark.parametrize("name", FAMILIES)
def test_such_a_model_shares_its_prompts_on_an_accelerator_and_has_the_cpus_gradient(name):
    def sampled_and_updated(device):
        policy = Policy(model_of(name).to(device), 1.0, 4)
        episodes = sampled(Decoder(policy, Stopping(byte_tokenizer(), ())), [[*range(1, 12)]] * 3 + [[7, 8, 9]] * 3)
        assert policy.fast_paths.packed_prompts and policy.fast_paths.packed_batches
        with policy.updating():
            total, _ = policy.loss(policy.forward(episodes), episodes, torch.neg, by_token=True)
            return episodes.logprobs, torch.autograd.grad(total, [*policy.model.parameters()], materialize_grads=True)

    torch.testing.assert_close(*map(sampled_and_updated, ("sim", "cpu")), atol=2e-3, rtol=1e-3, check_device=False)


def test_answers_of_three_tokens_take_four_passes():
    assert count_step("ours", replace(CASES["short"], hidden=28))["passes"] == 4


def test_the_host_waits_once_in_16_tokens_of_a_long_answer():
    waits = []
    for tokens in (16, 80):
        sampled(decoder_for(tokens=tokens), [[1, 2, 3]] * 2)
        waits.append(meter.waits.total())
    assert waits[1] - waits[0] == 4


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("padding", [0, 2])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@torch.no_grad()
def test_a_decoding_step_never_waits_and_gives_the_cpus_result(architecture, padding, packed):
    def steps(device):
        policy = tiny_policy(architecture, device=device)
        policy.fast_paths.packed_prompts = packed
        ids = torch.arange(1, 11, device=device).view(2, 5)
        uniforms = torch.tensor([0.2, 0.9], device=device)
        batch = DecodeBatch(policy, TokenFilters(top_k=50, top_p=0.9), ids, (ids > padding).long(), will_join=True)
        batch.step(uniforms)
        meter.reset()
        return [batch.step(uniforms) for _ in range(3)]

    found = steps("sim")
    assert not meter.waits
    torch.testing.assert_close(found, steps("cpu"), atol=1e-4, rtol=0, check_device=False)


def test_a_batch_with_no_padding_is_decoded_with_no_mask():
    sampled(decoder_for(), [[1, 2, 3]] * 8)
    assert dict(meter.attention) == {"unmasked": 8 * LAYERS}
    sampled(decoder_for(), [[1, 2, 3]] * 4 + [[4]] * 4)
    assert meter.attention["masked"] == 7 * LAYERS


def test_256_completions_are_decoded_together():
    sampled(decoder_for(), [[row // 8, 2, 3] for row in range(256)])
    assert passes() == 8


def test_fewer_rows_are_decoded_together_where_memory_is_short_and_they_get_the_same_tokens(caplog):
    decoder, ids = decoder_for(), [[row // 8, *range(40)] for row in range(256)]
    start = meter.in_use()
    expected = sampled(decoder, ids).ids()
    needed = meter.peak - start
    with using(replace(A100, memory=meter.in_use() + needed // 3)):
        assert sampled(decoder, ids).ids() == expected
    assert 3 * 8 <= passes() <= 8 * 8 and "ran out of memory" not in caplog.text


def test_a_batch_that_runs_out_of_memory_all_the_same_is_halved(card, caplog):
    decoder, ids = decoder_for(), [[row, 2, 3] for row in range(16)]
    expected = sampled(decoder, ids).ids()

    def needs_a_megabyte_a_row(_module, inputs):
        torch.empty(len(inputs[0]), 10**6, dtype=torch.uint8, device="sim")

    decoder.policy.model.get_input_embeddings().register_forward_pre_hook(needs_a_megabyte_a_row)
    with using(replace(card, memory=meter.in_use() + 5 * 10**6)):
        assert sampled(decoder, ids).ids() == sampled(decoder, ids).ids() == expected
    assert caplog.text.count("ran out of memory") == 2 and decoder.capacity.most_rows == 4


def test_an_updates_kernels_do_not_grow_with_its_rows():
    counts = []
    for rows in (8, 32):
        decoder = decoder_for()
        episodes = sampled(decoder, [[row // 4, *range(10 + row // 4)] for row in range(rows)])
        policy = decoder.policy
        meter.reset()
        with policy.updating():
            output = policy.forward(episodes)
            total, logprobs = policy.loss(output, episodes, torch.neg, by_token=True)
            found = torch.autograd.grad(total, list(policy.model.parameters()))
        counts.append(meter.kernels.total())
        assert dict(meter.attention) == {"unmasked": LAYERS}

        plain = plain_logprobs(policy.model, episodes)
        torch.testing.assert_close(logprobs[episodes.loss_mask], plain, atol=1e-4, rtol=0)
        expected = torch.autograd.grad(-plain.sum(), list(policy.model.parameters()))
        torch.testing.assert_close(found, expected, atol=2e-3, rtol=1e-3)
    assert counts[0] == counts[1]


@pytest.mark.parametrize("architecture, norms", [("llama", 7), ("qwen3", 13), ("gemma3_text", 19), ("gpt2", 0)])
@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_fused_layers_give_the_models_own_output_and_gradient_in_fewer_kernels(architecture, norms, dtype, tolerance):
    model = tiny_model(architecture, initializer_range=0.1, **{"head_dim": 8} if norms else {})
    for name, weight in model.named_parameters():
        weight.data += 0.3 * torch.randn_like(weight) * ("norm" in name)
    adapter = LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_alpha=4, fan_in_fan_out=not norms)
    model = get_peft_model(model.to(dtype), adapter).to("sim")
    trained = [weight for weight in model.parameters() if weight.requires_grad]

    def run():
        meter.reset()
        with torch.autocast("sim", dtype, enabled=dtype != torch.float32):
            logits = model(torch.arange(12, device="sim").view(2, 6)).logits.float()
        kernels = meter.kernels.total()
        gradients = torch.autograd.grad(logits.sin().sum(), trained)
        return kernels, logits, torch.cat([gradient.flatten() for gradient in gradients])

    plain_kernels, *expected = run()
    assert len(found_norms := fused.find_norms(model)) == norms
    with fused.fused_layers(model, found_norms):
        kernels, *found = run()
    assert kernels < 0.9 * plain_kernels
    assert all(
        (ours - plain).norm() < 2 * tolerance * plain.norm() for ours, plain in zip(found, expected, strict=True)
    )


def test_a_norm_that_only_has_the_name_is_left_alone():
    class CentredRMSNorm(torch.nn.LayerNorm):
        pass

    assert fused.find_norms(torch.nn.Sequential(CentredRMSNorm(16))) == []


def test_a_fused_layer_that_is_wrong_is_found_out(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(fused, "_matching_offset", lambda *_: 1)
    trainer = make_trainer(tmp_path, "llama", use_cpu=False, bf16=False, max_steps=1)
    trainer.train()
    assert "Fusing the norms and the adapter's layers does not match" in caplog.text
    assert [name for name, is_on in vars(trainer.policy.fast_paths).items() if is_on] == [
        *("chunked_head", "packed_batches", "cache", "packed_prompts")
    ]
