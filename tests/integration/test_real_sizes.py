"""The defaults for a large model on GPUs, as far as shapes and a CPU can show them."""

import json

import pytest
import torch
from transformers import TrainingArguments

from hf_rlhf_ext import DPOConfig, GRPOConfig, PPOConfig
from hf_rlhf_ext.models import attention
from hf_rlhf_ext.rewards import Teacher
from hf_rlhf_ext.scripting import RecipeArguments, parse_arguments
from hf_rlhf_ext.statistics import moments, moments_of_parts
from tests.support.tiny import byte_tokenizer, tiny_model
from tests.support.tiny_ppo import make_trainer


@pytest.mark.parametrize("kind", [PPOConfig, GRPOConfig, DPOConfig, TrainingArguments])
def test_activations_are_recomputed_by_default_except_on_a_cpu(tmp_path, kind):
    def chosen(*flags):
        argv = ["--output_dir", str(tmp_path), "--bf16", "false", *flags]
        return parse_arguments(RecipeArguments, kind, argv, name="run")[1].activation_checkpointing

    assert chosen("--use_cpu", "false") and not chosen("--use_cpu", "true")
    assert not chosen("--use_cpu", "false", "--activation_checkpointing", "false")


@pytest.mark.parametrize("by_fsdp", [False, True])
@pytest.mark.parametrize("key", ["activation_checkpointing", "fsdp_activation_checkpointing"])
def test_activations_are_recomputed_by_fsdp_or_else_by_the_model(tmp_path, key, by_fsdp):
    (path := tmp_path / "fsdp.json").write_text(text := json.dumps({key: by_fsdp}))
    for config in ({key: by_fsdp}, text, str(path)):
        assert PPOConfig(use_cpu=False, bf16=False, fsdp_config=config).activation_checkpointing != by_fsdp


@pytest.mark.parametrize("kind", [PPOConfig, DPOConfig, TrainingArguments])
def test_with_several_gpus_and_no_launcher_a_recipe_takes_one_and_says_how_to_take_all(
    monkeypatch, caplog, tmp_path, kind
):
    def n_gpu(self):
        return self._n_gpu or 4

    monkeypatch.setattr(TrainingArguments, "n_gpu", property(n_gpu))
    assert parse_arguments(RecipeArguments, kind, ["--output_dir", str(tmp_path)], name="run")[1].n_gpu == 1
    assert caplog.text.count("accelerate launch") == 1


def test_another_attention_says_what_it_switches_off(tmp_path, caplog):
    make_trainer(tmp_path, tiny_model("llama", byte_tokenizer(), attn_implementation="flex_attention"))
    assert "With flex_attention, packed batches, shared prompts and CUDA graphs are off" in caplog.text


def test_moments_taken_part_by_part_are_those_of_the_whole():
    values = 300 + torch.randn(50, 4, generator=torch.manual_seed(0))
    torch.testing.assert_close(moments_of_parts(iter(values.split([20, 0, 1, 29]))), moments(values), rtol=1e-4, atol=0)


@pytest.mark.parametrize("bf16", [True, False])
def test_a_teacher_and_a_critics_frozen_weights_are_kept_in_the_runs_precision(tmp_path, bf16):
    tiny_model("llama", byte_tokenizer(), seed=1).save_pretrained(folder := tmp_path / "other")
    byte_tokenizer().save_pretrained(folder)
    settings = {"trainer": {"value_model": str(folder)}, "bf16": bf16, "num_layers_unfrozen": 1, "max_steps": 2}
    trainer = make_trainer(tmp_path, "llama", teacher := Teacher(folder), **settings)
    trainer.train()
    dtype, matrices = (
        torch.bfloat16 if bf16 else torch.float32,
        [x for x in trainer.critic.body.parameters() if x.ndim > 1],
    )
    assert {weight.dtype for weight in teacher.policy.model.parameters()} == {dtype}
    assert {(x.requires_grad, x.dtype) for x in matrices} == {(False, dtype), (True, torch.float32)}
    assert teacher.policy.model.model.rotary_emb.inv_freq.dtype == torch.float32


@pytest.mark.parametrize("queries, shared", [(9, 0), (3, 2), (9, 2), (3, 20), (13, 20)])
def test_each_way_to_attend_after_a_shared_prefix_is_plain_attention(monkeypatch, queries, shared):
    monkeypatch.setattr(attention, "_FEW_QUERIES", 4)
    monkeypatch.setattr(attention, "_MOST_QUERIES", 5)
    query, (key, value) = torch.randn(1, 4, queries, 8), torch.randn(2, 1, 2, queries + shared, 8)
    scores = query @ key.repeat_interleave(2, 1).mT * 0.3
    scores = scores.masked_fill(torch.ones(queries, queries + shared).triu(shared + 1).bool(), -torch.inf)
    torch.testing.assert_close(
        attention.attend_after_prefix(query, key, value, attention.AttentionRule(0.3)),
        scores.softmax(-1) @ value.repeat_interleave(2, 1),
    )


@pytest.mark.parametrize("shared", [0, 100, 100_000])
def test_a_packed_row_of_131072_tokens_needs_no_mask_of_that_size(monkeypatch, shared):
    def attend(query, key, value, mask=None, **_):
        assert mask is None or mask.untyped_storage().nbytes() == 0 and mask.seq_len_q * mask.seq_len_kv <= 2**28
        return query

    monkeypatch.setattr(attention, "scaled_dot_product_attention", attend)
    keys = torch.zeros(1, 1, 2**17, 1)
    assert (
        attention.attend_after_prefix(keys[:, :, shared:], keys, keys, attention.AttentionRule()).shape[2]
        == 2**17 - shared
    )
