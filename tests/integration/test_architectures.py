"""Current architectures, tiny and built from their configs, through a whole PPO run."""

import pytest
import torch
from peft import LoraConfig
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils.quantization_config import QuantizationMethod

from hf_rlhf_ext import load_model
from hf_rlhf_ext.rl.setup import load_policy_model
from tests.support.families import HEAD, SIZES, model_of
from tests.support.plain import plain_logprobs
from tests.support.tiny import byte_tokenizer, tiny_config, tiny_model
from tests.support.tiny_ppo import assert_same_weights, logged, make_trainer, weights

QUICK = ("gemma2", "granite")


@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])
@pytest.mark.parametrize("name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in SIZES])
def test_a_model_samples_updates_saves_loads_and_resumes(tmp_path, caplog, name, lora):
    model_of(name).save_pretrained(base := tmp_path / "base")

    def trainer_in(folder, **settings):
        adapter = {"peft_config": LoraConfig() if lora else None}
        return make_trainer(tmp_path / folder, str(base), trainer=adapter, max_steps=4, **settings)

    first = trainer_in("first", save_strategy="steps", save_steps=3)
    rollout = first._next_rollout()
    expected = plain_logprobs(AutoModelForCausalLM.from_pretrained(base), rollout)
    torch.testing.assert_close(rollout.logprobs[rollout.loss_mask], expected, atol=2e-4, rtol=0)

    first = trainer_in("first", save_strategy="steps", save_steps=3)
    first.train()
    first.save_model()
    assert logged(first, "approx_kl")[0] < 1e-8 < logged(first, "approx_kl")[-1]
    assert first.policy.fast_paths.chunked_head and "switched off" not in caplog.text
    saved = plain_logprobs(AutoModelForCausalLM.from_pretrained(tmp_path / "first"), rollout)
    torch.testing.assert_close(saved, plain_logprobs(first.model.eval(), rollout), atol=1e-5, rtol=0)

    resumed = trainer_in("second")
    resumed.train(str(tmp_path / "first/checkpoint-3"))
    assert_same_weights(weights(resumed), weights(first))


@pytest.mark.parametrize("name", ["gemma2", "cohere2"])
def test_capped_or_scaled_logits_give_the_plain_update_and_no_pass_makes_them_all(tmp_path, name):
    found, widest = [], []
    for chunked in (False, True):
        trainer = make_trainer(tmp_path, model_of(name), max_steps=2, optim="sgd", max_completion_length=100)
        trainer.policy.fast_paths.chunked_head, widest = chunked, []
        trainer.model.lm_head.register_forward_hook(lambda _, __, output, seen=widest: seen.append(output.shape))
        trainer.train()
        found.append(weights(trainer))
    assert_same_weights(*found, atol=1e-6)
    assert max(shape[:-1].numel() for shape in widest if shape[-1] == 257) <= 2 * 64


def test_on_several_processes_a_multimodal_model_trains_only_what_text_reaches(tmp_path, monkeypatch):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = tiny_config("gemma3_text", byte_tokenizer(), **HEAD).to_dict()
    config = AutoConfig.for_model(
        "gemma3", text_config=text, vision_config=vision | {"image_size": 28, "patch_size": 14}, mm_tokens_per_image=4
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "base")
    for lora in (False, True):
        with monkeypatch.context() as patch:
            args = make_trainer(tmp_path).args
            patch.setattr(type(args), "world_size", 2)
            model, _ = load_policy_model(load_model(tmp_path / "base", use_peft=lora), byte_tokenizer(), None, args)
        model(torch.arange(5)[None]).logits.sum().backward()
        assert all((weight.grad is not None) == weight.requires_grad for weight in model.parameters())
        make_trainer(tmp_path, model, max_steps=2).train()


@pytest.mark.parametrize(
    "facts, named",
    [
        ({"hf_device_map": {"transformer": 0, "lm_head": 1}}, "device_map"),
        ({"is_quantized": True, "quantization_method": QuantizationMethod.MXFP4}, "MXFP4"),
    ],
)
def test_what_cannot_be_trained_is_refused_by_name(tmp_path, facts, named):
    vars(model := tiny_model("gpt2", byte_tokenizer())).update(facts)
    with pytest.raises(ValueError, match=named):
        make_trainer(tmp_path, model)


def test_no_episode_reaches_the_length_at_which_longrope_switches(tmp_path, caplog):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 1e4}
    model = tiny_model(
        "phi3", byte_tokenizer(), pad_token_id=0, original_max_position_embeddings=12, rope_parameters=rope
    )
    with pytest.raises(ValueError, match="12 tokens before its longrope switches"):
        make_trainer(tmp_path, model, max_completion_length=12)
    make_trainer(tmp_path, model)
    assert "lost their start, to fit in 6 tokens" in caplog.text
