"""What costs time or memory on a GPU, as far as a CPU can show it."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hf_rlhf_ext import SFTCollator
from hf_rlhf_ext.generation.decoder import Decoder
from hf_rlhf_ext.generation.stopping import Stopping
from tests.tiny import ARCHITECTURES, byte_tokenizer, tiny_model
from tests.tiny_ppo import logged, make_trainer, tiny_policy


def started(architecture, padding):
    decoder, ids = Decoder(tiny_policy(architecture), Stopping(byte_tokenizer(), [])), torch.arange(1, 11).view(2, 5)
    decoder.start(ids, (ids > padding).long())
    decoder.step(torch.tensor([0.3, 0.6]))
    return decoder


@torch.no_grad()
def test_keys_and_values_are_kept_in_the_precision_of_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        decoder = started("llama", 2)
        decoder.step(torch.rand(2))
    assert {x.dtype for layer in decoder.cache.layers for x in (layer.keys, layer.values)} == {torch.bfloat16}


@pytest.mark.parametrize("padding", [0, 2])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@torch.no_grad()
def test_a_decoding_step_reads_no_number_back_from_the_device(monkeypatch, architecture, padding):
    class Reads(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.count += function in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)
            return function(*args, **kwargs or {})

    steps, counts = [], []
    for as_on_a_gpu in (False, True):
        monkeypatch.setattr(Decoder, "must_not_wait", as_on_a_gpu)
        decoder = started(architecture, padding)
        with Reads() as reads:
            steps.append([decoder.step(torch.tensor([0.2, 0.9])) for _ in range(3)])
        counts.append(reads.count)
    torch.testing.assert_close(*steps)
    assert counts[0] > counts[1] == 0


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
