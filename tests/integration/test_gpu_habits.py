"""What costs time or memory on a GPU, as far as a CPU can show it."""

import torch

from hf_rlhf_ext import SFTCollator
from hf_rlhf_ext.generation.batch import DecodeBatch
from hf_rlhf_ext.generation.tokens import TokenFilters
from tests.support.tiny import byte_tokenizer, tiny_model
from tests.support.tiny_ppo import logged, make_trainer, tiny_policy


@torch.no_grad()
def test_keys_and_values_are_kept_in_the_precision_of_autocast():
    policy = tiny_policy("llama")
    policy.fast_paths.packed_prompts = False
    ids = torch.arange(1, 11).view(2, 5)
    with torch.autocast("cpu", torch.bfloat16):
        batch = DecodeBatch(policy, TokenFilters(), ids, (ids > 2).long())
        batch.step(torch.tensor([0.3, 0.6]))
        batch.step(torch.rand(2))
    assert {x.dtype for layer in batch.cache.layers for x in (layer.keys, layer.values)} == {torch.bfloat16}


def test_the_reference_is_kept_in_16_bits_and_is_still_the_first_policy(tmp_path):
    cudnn = []

    def reward(prompts):
        cudnn.append(torch.backends.cuda.cudnn_sdp_enabled())
        return list(range(len(prompts)))

    trainer = make_trainer(tmp_path, "llama", reward, bf16=True)
    rollout, reference = trainer._next_rollout(), trainer.reference
    with trainer._inference():
        expected = trainer.policy.logprobs(rollout)
    trainer.train()
    with trainer._inference(), reference.reference_weights():
        assert torch.equal(trainer.policy.logprobs(rollout), expected) and logged(trainer, "kl")[-1] != 0
    assert {weight.dtype for name, weight in reference.weights.items() if "_proj" in name} == {torch.bfloat16}
    assert not any(cudnn) and torch.backends.cuda.cudnn_sdp_enabled()


def test_the_collators_checks_run_before_a_flash_attention_model_is_on_its_gpu():
    model = tiny_model("llama")
    model.config._attn_implementation = "flash_attention_2"
    SFTCollator(byte_tokenizer(), padding_free=True, skip_unused_logits=True, model=model)
    assert model.config._attn_implementation == "flash_attention_2"
