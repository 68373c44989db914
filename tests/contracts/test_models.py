"""What the hooks, the collators and the value models rely on in the models of transformers."""

import json

import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from safetensors.torch import load_file
from torch import nn
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoModelForTokenClassification, StaticCache
from transformers.utils import cached_file

from tests.support.tiny import ARCHITECTURES, tiny_config, tiny_model

IDS = torch.arange(3, 9)[None]
each_architecture = pytest.mark.parametrize("architecture", ARCHITECTURES)


def blocks_of(model):
    return next(module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList))


@each_architecture
def test_the_head_is_a_linear_layer_that_gets_the_last_states_by_position_and_gives_the_logits(architecture):
    model, seen = tiny_model(architecture), []
    head = model.get_output_embeddings()
    head.register_forward_pre_hook(lambda _head, args: seen.append(args) or args[0][:, 2:3])
    logits = model(IDS).logits
    states = model.base_model(IDS).last_hidden_state
    assert type(head) is nn.Linear
    torch.testing.assert_close(seen, [(states,)])
    torch.testing.assert_close(logits, states[:, 2:3] @ head.weight.T)


@each_architecture
def test_the_decoder_holds_one_list_of_blocks_whose_attention_is_so_named(architecture):
    model = tiny_model(architecture)
    assert len(blocks_of(model)) == model.config.get_text_config().num_hidden_layers == 3
    assert sum(type(module).__name__.endswith("Attention") for module in model.modules()) == 3


@each_architecture
def test_a_block_hands_on_nothing_but_its_hidden_states(architecture):
    model, outputs = tiny_model(architecture), []
    with blocks_of(model)[1].register_forward_hook(lambda _block, _args, output: outputs.append(output)):
        expected = model(IDS, use_cache=False).logits
    for block in blocks_of(model)[:2]:
        block.forward = lambda *_args, **_kwargs: outputs[0]
    assert outputs[0].shape == (1, 6, 32)
    torch.testing.assert_close(model(IDS.flip(1), use_cache=False).logits, expected)


@each_architecture
@pytest.mark.parametrize("training", [False, True])
def test_activation_checkpointing_needs_only_the_flagged_blocks_in_training_mode(architecture, training):
    model, calls = tiny_model(architecture), []
    model.activation_checkpointing_enable()
    block = blocks_of(model)[-1]
    block.training = training
    next(block.children()).register_forward_pre_hook(lambda *_: calls.append(1))
    model(IDS, labels=IDS, use_cache=False).loss.backward()
    assert block.gradient_checkpointing and len(calls) == 1 + training


def test_activation_checkpointing_by_default_gives_a_gradient_to_blocks_above_frozen_ones():
    model = tiny_model().train().requires_grad_(False)
    model.activation_checkpointing_enable()
    model.disable_input_require_grads()
    top = blocks_of(model)[-1].requires_grad_()
    model(IDS, labels=IDS, use_cache=False).loss.backward()
    assert all(parameter.grad is not None for parameter in top.parameters())


@each_architecture
def test_positions_that_start_again_keep_rows_apart_if_there_is_no_mask_and_no_cache(architecture):
    model = tiny_model(architecture, initializer_range=0.1)
    packed, alone = {"input_ids": IDS, "position_ids": torch.tensor([[0, 1, 2] * 2])}, model(IDS[:, 3:]).logits
    torch.testing.assert_close(model(**packed, use_cache=False).logits[:, 3:], alone)
    masked = model(**packed, use_cache=False, attention_mask=torch.ones_like(IDS))
    assert not torch.allclose(masked.logits[:, 3:], alone, atol=1e-3)


@each_architecture
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_float_mask_of_four_dimensions_is_used_as_it_is(architecture, attention):
    model = tiny_model(architecture, initializer_range=0.1)
    model.set_attn_implementation(attention)
    assert model.config._attn_implementation == attention
    hidden = torch.ones(6, 6, dtype=torch.bool).triu(1)
    hidden[4:, 2:4] = True
    mask = torch.zeros(1, 1, 6, 6).masked_fill(hidden, torch.finfo(torch.float32).min)
    joined = model(IDS, attention_mask=mask, position_ids=torch.tensor([[0, 1, 2, 3, 2, 3]]), use_cache=False)
    torch.testing.assert_close(joined.logits[:, 4:], model(IDS[:, [0, 1, 4, 5]]).logits[:, 2:])


@each_architecture
def test_logits_to_keep_takes_positions_and_the_loss_then_reads_shift_labels(architecture):
    model, labels = tiny_model(architecture), IDS.masked_fill(IDS % 2 == 1, -100)
    kept = model(IDS, labels=labels, logits_to_keep=torch.tensor([0, 2, 4]), shift_labels=labels[:, 1::2])
    assert kept.logits.shape[1] == 3
    torch.testing.assert_close(kept.loss, model(IDS, labels=labels).loss)


@each_architecture
@torch.no_grad()
def test_a_static_cache_keeps_its_own_place_and_hides_what_is_not_yet_written(architecture):
    model = tiny_model(architecture)
    fixed = {"cache": StaticCache(config=model.config, max_cache_len=8), "attention_mask": torch.ones(1, 8).long()}
    model(IDS[:, :5], position_ids=torch.arange(5)[None], use_cache=True, **fixed)
    step = model(IDS[:, 5:], position_ids=torch.tensor([[5]]), use_cache=True, **fixed)
    torch.testing.assert_close(step.logits, model(IDS).logits[:, 5:])


@pytest.mark.parametrize(
    ("architecture", "setting", "expected"),
    [
        ("gpt2", "max_position_embeddings", 1024),
        ("mistral", "sliding_window", 4096),
        ("gpt_neo", "window_size", 256),
        ("llama4_text", "attention_chunk_size", 8192),
        ("falcon", "alibi", False),
        ("mixtral", "output_router_logits", False),
        ("llama", "rope_parameters", {"rope_type": "default", "rope_theta": 10000.0}),
    ],
)
def test_the_settings_that_rule_out_a_fast_path_have_these_names(architecture, setting, expected):
    assert getattr(AutoConfig.for_model(architecture).get_text_config(), setting) == expected


def test_a_config_names_its_kinds_of_layer_and_a_recurrent_one_is_no_kind_of_softmax_attention():
    kinds = {name: set(AutoConfig.for_model(name).layer_types) for name in ("gemma2", "llama4_text", "qwen3_next")}
    assert kinds == {
        "gemma2": {"full_attention", "sliding_attention"},
        "llama4_text": {"full_attention", "chunked_attention"},
        "qwen3_next": {"full_attention", "linear_attention"},
    }


def test_a_mixture_of_experts_has_a_module_of_that_name():
    assert any(name.endswith("experts") for name, _ in tiny_model("mixtral", num_local_experts=2).named_modules())


def test_accelerate_marks_a_module_that_it_hooks_and_puts_its_forward_on_the_instance():
    head = nn.Linear(1, 1)
    assert not hasattr(head, "_hf_hook")
    add_hook_to_module(head, ModelHook())
    assert hasattr(head, "_hf_hook") and "forward" in vars(head)


def test_the_tied_keys_are_those_missing_from_a_models_file(tmp_path):
    model = tiny_model()
    model.save_pretrained(tmp_path)
    missing = model.load_state_dict(load_file(tmp_path / "model.safetensors"), strict=False).missing_keys
    assert missing == list(model.all_tied_weights_keys) == ["lm_head.weight"]


@pytest.mark.parametrize("auto", [AutoModelForSequenceClassification, AutoModelForTokenClassification])
@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "distilbert"])
def test_a_new_head_has_one_of_three_names_and_the_class_is_named_for_its_task(architecture, auto):
    model = tiny_model(architecture, auto=auto)
    heads = {name for name, child in model.named_children() if isinstance(child, nn.Linear)}
    assert heads and heads <= {"score", "classifier", "pre_classifier"}
    assert type(model).__name__.endswith(auto.__name__.removeprefix("AutoModel"))


def test_a_config_with_a_setting_of_ours_comes_back_from_its_json(tmp_path):
    config = tiny_config(num_labels=3)
    config.value_model = {"step_separator": "\n"}
    config.to_json_file(tmp_path / "config.json")
    for back in (
        AutoConfig.from_pretrained(tmp_path),
        AutoConfig.for_model(**json.loads((tmp_path / "config.json").read_text())),
    ):
        assert (type(back), back.num_labels, back.value_model) == (type(config), 3, {"step_separator": "\n"})


def test_cached_file_raises_for_a_missing_file_unless_it_is_told_not_to(tmp_path):
    assert cached_file(str(tmp_path), "absent.json", _raise_exceptions_for_missing_entries=False) is None
    with pytest.raises(OSError, match="absent.json"):
        cached_file(str(tmp_path), "absent.json")
