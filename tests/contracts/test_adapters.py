"""What loading, merging and the reference rely on in peft and bitsandbytes."""

import json
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from accelerate.utils import is_peft_model
from peft import (
    LoraConfig,
    PeftModel,
    PrefixTuningConfig,
    get_peft_model,
    get_peft_model_state_dict,
    set_peft_model_state_dict,
)
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D
from transformers.utils import find_adapter_config_file

from tests.support.tiny import tiny_model

IDS = torch.arange(3, 9)[None]


def adapted(model, task="CAUSAL_LM", **settings):
    return get_peft_model(model, LoraConfig(task_type=task, **settings)).eval()


def trained_names(model):
    return {name for name, parameter in model.named_parameters() if parameter.requires_grad}


@pytest.fixture
def in_8bit(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    config = BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0)
    return AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config, device_map={"": "cpu"})


def test_a_new_adapter_changes_no_logit_and_is_all_that_is_trained():
    model = adapted(lm := tiny_model("llama"))
    assert torch.equal(model(input_ids=IDS).logits, tiny_model("llama")(IDS).logits)
    assert trained_names(model) and all(".lora_" in name for name in trained_names(model))
    assert model.get_base_model() is lm and not hasattr(lm, "get_base_model")
    assert is_peft_model(model) and not is_peft_model(lm)
    assert model.config is lm.config and model.generation_config is lm.generation_config


def test_an_adapter_calls_its_models_forward_with_any_keyword():
    model, calls = adapted(lm := tiny_model("llama")), []
    lm.forward = lambda **kwargs: calls.append(kwargs["anything"])
    model(input_ids=IDS, anything="forward")
    assert calls == ["forward"]


def test_only_adapters_that_add_virtual_tokens_say_that_they_learn_a_prompt():
    prefixed = get_peft_model(tiny_model("llama"), PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    assert prefixed.active_peft_config.is_prompt_learning
    assert not adapted(tiny_model("llama")).active_peft_config.is_prompt_learning


def test_a_saved_adapter_names_its_base_and_is_frozen_unless_loaded_as_trainable(tmp_path):
    base, folder = str(tmp_path / "base"), str(tmp_path / "adapter")
    tiny_model("llama").save_pretrained(base)
    (model := adapted(AutoModelForCausalLM.from_pretrained(base))).save_pretrained(folder)
    assert find_adapter_config_file(base, revision=None, token=None) is None
    assert json.loads(Path(find_adapter_config_file(folder)).read_text())["base_model_name_or_path"] == base
    assert Path(folder, "adapter_model.safetensors").is_file() and not Path(folder, "config.json").exists()

    assert not trained_names(PeftModel.from_pretrained(tiny_model("llama"), folder))
    loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder, is_trainable=True)
    assert trained_names(loaded) == trained_names(model) and loaded.config.name_or_path == base


def test_an_adapter_for_classification_trains_and_saves_the_head(tmp_path):
    model = adapted(tiny_model("llama", auto=AutoModelForSequenceClassification), "SEQ_CLS")
    model.save_pretrained(tmp_path)
    assert any(".score." in name for name in trained_names(model))
    assert "base_model.model.score.weight" in load_file(tmp_path / "adapter_model.safetensors")


def test_an_adapter_can_be_taken_off_put_on_again_and_merged():
    model = adapted(tiny_model(), fan_in_fan_out=True, init_lora_weights=False)
    expected, weights = model(input_ids=IDS).logits, get_peft_model_state_dict(model)
    plain = model.unload()
    assert not torch.allclose(plain(IDS).logits, expected, atol=1e-3)
    set_peft_model_state_dict(model := adapted(plain, fan_in_fan_out=True), weights)
    merged = model.merge_and_unload()
    assert merged.state_dict().keys() == tiny_model().state_dict().keys()
    torch.testing.assert_close(merged(IDS).logits, expected)


def test_dequantising_gpt2_leaves_linear_layers_with_the_transposed_weights(in_8bit):
    assert in_8bit.is_quantized and type(in_8bit.get_output_embeddings()) is nn.Linear
    original, layer = tiny_model().transformer.h[0].mlp.c_fc, in_8bit.dequantize().transformer.h[0].mlp.c_fc
    assert type(original) is Conv1D and type(layer) is nn.Linear
    torch.testing.assert_close(layer.weight.T, original.weight, atol=1e-3, rtol=0)


@pytest.mark.parametrize("supported", [True, False])
def test_bitsandbytes_repacks_a_4_bit_layer_only_under_these_two_names(supported):
    from bitsandbytes.nn import Linear4bit

    layer = Linear4bit(64, 64, quant_type="nf4").to("cpu").eval()
    assert hasattr(layer, "support_avx512bf16_for_cpu")
    layer.support_avx512bf16_for_cpu = supported
    with suppress(RuntimeError, AssertionError):  # not every CPU can multiply with the repacked weight
        layer(torch.ones(1, 64))
    assert getattr(layer.weight.quant_state, "packing_format_for_cpu", False) == supported
