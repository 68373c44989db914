"""Models are built from a config, so nothing is downloaded."""

import importlib.util
import json
import math
import os
import subprocess
import sys

import pytest
import torch
from peft import LoraConfig

from hf_rlhf_ext import load_model
from hf_rlhf_ext.generation.graphs import GraphDecoder
from hf_rlhf_ext.generation.stopping import Stopping
from hf_rlhf_ext.generation.tokens import TokenFilters
from hf_rlhf_ext.models.adapters import merge_adapter
from hf_rlhf_ext.models.lm_head import Head, summed_token_loss
from tests.distributed import ppo_worker
from tests.support.launching import ROOT, launch
from tests.support.tiny import ARCHITECTURES, byte_tokenizer, tiny_model
from tests.support.tiny_ppo import assert_same_weights, logged, make_trainer, prompts_of, tiny_policy, weights

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
PROMPTS = [list(range(1, length)) for length in (2, 9, 5, 14)]


def on_gpu(folder, model="llama", **settings):
    return make_trainer(
        folder,
        model,
        **{"use_cpu": False, "bf16": False, "max_completion_length": 20, "use_cuda_graphs": True} | settings,
    )


def first_log_ratio(trainer):
    """Root mean square, which is no less than the mean absolute one."""
    return math.sqrt(2 * logged(trainer, "approx_kl")[0])


def sampler_for(architecture, **settings):
    return GraphDecoder(
        tiny_policy(architecture, 40, "cuda"), Stopping(byte_tokenizer(), range(0, 257, 25)), **settings
    )


@pytest.mark.parametrize("cut", [{}, {"top_k": 20, "top_p": 0.9}])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_cuda_graphs_record_what_plain_decoding_does(architecture, cut):
    sampler, uniforms = sampler_for(architecture, **cut), torch.rand(4, 40, generator=torch.manual_seed(0))
    assert sampler.policy.fast_paths.cuda_graphs
    replayed = sampler.sample(prompts_of(PROMPTS, uniforms))
    sampler.policy.fast_paths.cuda_graphs = sampler.policy.fast_paths.cache = False
    plain = sampler.sample(prompts_of(PROMPTS, uniforms))
    assert replayed.ids() == plain.ids()
    for name in ("logprobs", "values", "entropy"):
        torch.testing.assert_close(getattr(replayed, name), getattr(plain, name), atol=2e-4, rtol=0)
    read = plain.attention_mask[:, 1:].bool() & plain.attention_mask[:, :-1].bool()
    torch.testing.assert_close(replayed.frozen_hidden_states[read], plain.frozen_hidden_states[read], atol=2e-4, rtol=0)


def test_a_decoding_step_never_waits_for_the_gpu():
    ids = torch.ones(4, 5, dtype=torch.long, device="cuda")
    batch = sampler_for("llama").new_batch(TokenFilters(top_k=5, top_p=0.9), ids, ids, read=None, will_join=False)
    uniforms = torch.rand(4, device="cuda")
    with torch.no_grad():
        for step in range(20):
            torch.cuda.set_sync_debug_mode("error" if step > 2 else "default")
            try:
                tokens = batch.step(uniforms).tokens
            finally:
                torch.cuda.set_sync_debug_mode("default")
    assert tokens.shape == (4,)


@pytest.mark.parametrize("unfrozen", [None, 1])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_fast_paths_make_the_update_of_the_plain_ones(tmp_path, architecture, unfrozen):
    fast, plain = (on_gpu(tmp_path, architecture, num_layers_unfrozen=unfrozen, optim="sgd") for _ in range(2))
    plain.policy.fast_paths.chunked_head = plain.policy.fast_paths.cache = plain.policy.fast_paths.cuda_graphs = False
    plain.policy.fast_paths.frozen_layers = False
    fast.train()
    plain.train()
    assert (
        fast.policy.fast_paths.chunked_head
        and fast.policy.fast_paths.cuda_graphs
        and bool(fast.policy.fast_paths.frozen_layers) == bool(unfrozen)
    )
    assert_same_weights(weights(fast), weights(plain), atol=1e-5)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("kind", ["whole", "top", "lora", "checkpointing", "weights in bf16"])
def test_mixed_precision_starts_at_ratio_one_and_learns(tmp_path, precision, kind):
    model = tiny_model("gpt2", byte_tokenizer(), initializer_range=0.2)  # a frozen head of less could favour no token
    extra = {"peft_config": LoraConfig(target_modules="all-linear")} if kind in ("lora", "weights in bf16") else {}
    settings = {
        "num_layers_unfrozen": 2 if kind == "top" else None,
        "activation_checkpointing": kind == "checkpointing",
    }
    settings |= {precision: True, "num_rollouts": 64, "per_device_train_batch_size": 32, "max_steps": 60}
    model = model.bfloat16() if kind == "weights in bf16" else model
    trainer = on_gpu(tmp_path, model, temperature=0.7, top_k=200, learning_rate=1e-2, trainer=extra, **settings)
    trainer.train()
    assert (
        first_log_ratio(trainer) < 0.05
        and trainer.policy.fast_paths.cuda_graphs
        and trainer.policy.fast_paths.chunked_head
    )
    assert logged(trainer, "reward")[-1] > logged(trainer, "reward")[0] + 1


def test_logits_far_from_zero_keep_their_precision_in_bf16(tmp_path):
    model = tiny_model("gpt2", byte_tokenizer(), tie_word_embeddings=False, initializer_range=0.1)
    with torch.no_grad():  # as in GPT-2's real weights, one constant feature puts all logits near -100
        model.transformer.ln_f.weight[0], model.transformer.ln_f.bias[0], model.lm_head.weight[:, 0] = 0, 100, -1
    trainer = on_gpu(tmp_path, model, bf16=True, temperature=0.7, max_steps=1)
    trainer.train()
    assert first_log_ratio(trainer) < 0.05 and trainer.policy.fast_paths.cuda_graphs


@pytest.mark.parametrize("dtype, tolerance", [(None, 1e-5), (torch.bfloat16, 2e-2)])
def test_the_chunked_head_gives_autograds_gradients_in_a_third_of_the_memory(dtype, tolerance):
    torch.manual_seed(0)
    head = torch.nn.Linear(256, 150_000, bias=False).cuda()
    hidden, targets = torch.randn(8192, 256, device="cuda", requires_grad=True), torch.randint(150_000, (8192,)).cuda()

    def measured(loss):
        torch.cuda.reset_peak_memory_stats()
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            total = loss()
        return torch.autograd.grad(total, [hidden, head.weight]), torch.cuda.max_memory_allocated()

    found, memory = measured(lambda: summed_token_loss(hidden, Head(head.weight), targets, 0.7, lambda new, _: -new)[0])
    expected, plain_memory = measured(
        lambda: torch.nn.functional.cross_entropy(head(hidden).float() / 0.7, targets, reduction="sum")
    )
    assert all((ours - plain).norm() < tolerance * plain.norm() for ours, plain in zip(found, expected, strict=True))
    assert memory < plain_memory / 3


def test_memory_does_not_grow_from_one_rollout_to_the_next(tmp_path):
    reserved = []

    def reward(prompts):
        reserved.append(torch.cuda.memory_reserved())
        return list(range(len(prompts)))

    on_gpu(tmp_path, reward=reward, bf16=True, max_steps=120).train()
    assert reserved[-1] <= reserved[5]


def test_a_run_resumes_on_the_gpu(tmp_path):
    first = on_gpu(tmp_path / "a", bf16=True, num_layers_unfrozen=1, save_strategy="steps", save_steps=5)
    first.train()
    resumed = on_gpu(tmp_path / "b", bf16=True, num_layers_unfrozen=1)
    resumed.train(str(tmp_path / "a" / "checkpoint-5"))
    assert_same_weights(weights(resumed), weights(first), atol=1e-4)


@pytest.mark.parametrize("bits", ["load_in_8bit", "load_in_4bit"])
def test_quantised_weights_train_an_adapter_that_can_be_merged(tmp_path, bits):
    tiny_model("llama", byte_tokenizer(), hidden_size=128, intermediate_size=256).save_pretrained(tmp_path / "base")
    trainer = on_gpu(tmp_path / "out", load_model(tmp_path / "base", use_peft=True, **{bits: True}), bf16=True)
    trainer.train()
    trainer.save_model()
    assert first_log_ratio(trainer) < 0.05 and logged(trainer, "kl")[-1] != 0
    saved, ids = load_model(tmp_path / "out", **{bits: True}).eval(), torch.arange(20, device="cuda")[None]
    expected = saved(ids).logits
    torch.testing.assert_close(merge_adapter(saved)(ids).logits, expected, atol=0.02, rtol=0)


@pytest.mark.parametrize("config", ["multi_gpu", "fsdp2", "deepspeed_zero2", "deepspeed_zero3"])
def test_each_engine_trains_saves_and_resumes(tmp_path, config):
    if config == "multi_gpu" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    if "deepspeed" in config and not importlib.util.find_spec("deepspeed"):
        pytest.skip("DeepSpeed is not installed")
    scenarios = ["whole", "top", "lora", "in_bf16", "groups", "value_model", "tied"]
    options = {"processes": min(torch.cuda.device_count(), 2), "gpu": True, "timeout": 90}
    launch(config, ppo_worker.__file__, tmp_path, *scenarios, "large_logits_in_bf16", **options)
    assert torch.load(tmp_path / "large_logits_in_bf16-0.pt") < 0.01
    for scenario in scenarios:
        found = torch.load(tmp_path / f"{scenario}-0.pt")
        assert found["engine"].lower() in config
        assert_same_weights(found["resumed"]["weights"], found["weights"], atol=1e-4)
        if scenario in ("whole", "top", "lora"):
            alone = ppo_worker.trainer_for(
                tmp_path / "alone", lora=scenario == "lora", num_layers_unfrozen=1 if scenario == "top" else None
            )
            alone.train()
            assert_same_weights(found["weights"], ppo_worker.outcome(alone)["weights"], atol=1e-4)


@pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="vLLM is not installed")
@pytest.mark.parametrize("lora, estimator", [(True, "gae"), (False, "grpo")])
def test_a_colocated_vllms_log_probs_stay_the_policys(tmp_path, lora, estimator):
    base, tokenizer = tmp_path / "tiny", byte_tokenizer()
    tiny_model("llama", tokenizer, hidden_size=256, initializer_range=0.05).save_pretrained(base)
    tokenizer.save_pretrained(base)
    command = [sys.executable, ROOT / "tests/distributed/vllm_worker.py", tmp_path / "run", base, str(lora), estimator]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    gaps, rewards = json.loads(done.stdout.partition("RESULT")[2].splitlines()[0])
    assert max(gaps) < 0.02 and max(rewards[-3:]) > rewards[0] + 1
