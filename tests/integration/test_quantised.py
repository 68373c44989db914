import math

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from hf_rlhf_ext import DPOConfig, DPOTrainer, load_model
from hf_rlhf_ext.models.adapters import merge_adapter
from tests.support.tiny import byte_tokenizer, tiny_model
from tests.support.tiny_ppo import assert_same_weights, logged, make_trainer, weights


def base_in(folder, architecture="gpt2"):
    tiny_model(architecture, byte_tokenizer(), hidden_size=64, initializer_range=0.05).save_pretrained(folder / "base")
    return folder / "base"


@pytest.mark.parametrize("bits", ["load_in_8bit", "load_in_4bit"])
@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_an_adapter_trains_on_quantised_weights_and_merges_without_being_rounded_away(tmp_path, architecture, bits):
    base = base_in(tmp_path, architecture)
    model = load_model(base, use_peft=True, **{bits: True})
    trainer = make_trainer(tmp_path / "out", model, temperature=0.7, top_k=50, learning_rate=5e-3)
    trainer.train()
    trainer.save_model()
    assert math.sqrt(2 * logged(trainer, "approx_kl")[0]) < 0.05 and trainer.policy.fast_paths.cache

    saved, ids = load_model(tmp_path / "out", **{bits: True}).eval(), torch.arange(30)[None]
    adapted = saved(ids).logits
    with saved.disable_adapter():
        unadapted = saved(ids).logits
    merge_adapter(saved).save_pretrained(tmp_path / "merged")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")(ids).logits
    assert (merged - adapted).abs().mean() < 0.1 * (merged - unadapted).abs().mean()


def test_an_8_bit_run_resumes_bit_for_bit_and_does_not_flood_the_log(tmp_path, caplog):
    def trained(name, resume=None):
        torch.manual_seed(0)
        model = load_model(base_in(tmp_path), use_peft=True, load_in_8bit=True)
        trainer = make_trainer(tmp_path / name, model, save_strategy="steps", save_steps=5)
        trainer.train(resume)
        return weights(trainer)

    expected = trained("first")
    assert_same_weights(trained("second", str(tmp_path / "first/checkpoint-5")), expected)
    assert "MatMul8bitLt" not in caplog.text


def plain_4bit(folder):
    """As a user may load it, and as bitsandbytes sets it up on a CPU with AVX512-BF16."""
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(base_in(folder), quantization_config=config, device_map="cpu")
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = True
    return model


def test_every_adapter_on_a_users_4_bit_model_learns_even_after_sampling(tmp_path):
    trainer = make_trainer(tmp_path / "out", plain_4bit(tmp_path), trainer={"peft_config": LoraConfig()})
    trainer.sample([{"prompt": "a"}])
    trainer.train()
    learnt = [bool(weight.any()) for name, weight in trainer.model.named_parameters() if "lora_B" in name]
    assert learnt == [True] * 3


def test_a_4_bit_model_that_was_repacked_for_inference_is_refused(tmp_path):
    model = plain_4bit(tmp_path)
    model.transformer.h[1].mlp.c_fc.weight.quant_state.packing_format_for_cpu = True
    with pytest.raises(ValueError, match="repacked"):
        make_trainer(tmp_path / "out", model, trainer={"peft_config": LoraConfig()})


def test_quantised_without_an_adapter_is_refused(tmp_path):
    with pytest.raises(ValueError, match="use_peft"):
        load_model(base_in(tmp_path), load_in_8bit=True)
    config = BitsAndBytesConfig(load_in_8bit=True)
    with pytest.raises(ValueError, match="use_peft"):
        make_trainer(
            tmp_path / "out", AutoModelForCausalLM.from_pretrained(tmp_path / "base", quantization_config=config)
        )


def test_under_lora_only_the_adapter_is_copied_and_the_reference_is_the_base_model(tmp_path):
    trainer = make_trainer(tmp_path, trainer={"peft_config": LoraConfig()})
    trainer.train()
    reference, ids = trainer.reference, torch.arange(30)[None]
    assert all("lora_" in name or "value_head" in name for name in reference.weights)
    with reference.reference_weights():
        found = trainer.model.eval()(ids).logits
    base = tiny_model("gpt2", byte_tokenizer())
    assert torch.equal(found, base(ids).logits)
    assert not torch.equal(found, trainer.model(ids).logits)


def test_bf16_on_a_cpu_starts_near_ratio_one(tmp_path):
    trainer = make_trainer(tmp_path, bf16=True, temperature=0.7, max_steps=2)
    trainer.train()
    assert math.sqrt(2 * logged(trainer, "approx_kl")[0]) < 0.05 and trainer.policy.fast_paths.chunked_head


def test_8_bit_weights_keep_their_outlier_threshold_outside_ppo(tmp_path):
    model = load_model(base_in(tmp_path), use_peft=True, load_in_8bit=True)
    layers = [layer for layer in model.modules() if type(layer).__name__ == "Linear8bitLt" and hasattr(layer, "state")]
    assert {layer.state.threshold for layer in layers} == {BitsAndBytesConfig().llm_int8_threshold}
    make_trainer(tmp_path / "out", model)
    assert {layer.state.threshold for layer in layers} == {0}


@pytest.mark.parametrize("has_adapter", [False, True])
def test_dpo_trains_an_adapter_on_quantised_weights_in_float32(tmp_path, has_adapter):
    model = load_model(base_in(tmp_path, "olmo2"), use_peft=True, load_in_4bit=True)
    model, config = (model, None) if has_adapter else (model.unload(), LoraConfig())
    before = {name: weight.clone() for name, weight in model.named_parameters() if "lora_A.default" in name}
    args = DPOConfig(tmp_path / "out", max_steps=3, learning_rate=1e-5, bf16=True, use_cpu=True, disable_tqdm=True)
    rows = Dataset.from_list([{"prompt": "It is", "chosen": " blue", "rejected": " red"}])
    trainer = DPOTrainer(model, None, args, None, rows, None, byte_tokenizer(), peft_config=config)
    trained = {name: weight for name, weight in trainer.model.named_parameters() if "lora_A.default" in name}
    assert_same_weights({name: trained[name] for name in before}, before)
    before = {name: weight.clone() for name, weight in trained.items()}
    trainer.train()
    assert torch.cat([(trained[name] != before[name]).flatten() for name in trained]).float().mean() > 0.9
