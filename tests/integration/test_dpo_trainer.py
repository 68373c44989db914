import copy
import random

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig, PromptTuningConfig
from transformers import AutoModelForCausalLM

from hf_rlhf_ext import DPOCollator, DPOConfig, DPOTrainer, load_model
from tests.support.pairs import PAIRS, build, gradients, plain_logps
from tests.support.tiny import byte_tokenizer, tiny_model

NUMBERS = {"weight": [2.0, 0.0, 0.5, 1.0], "margin": [0.0, 1.5, -0.3, 0.2], "sft_weight": [1.0, 3.0, 0.0, 0.25]}
LOSS_TYPES = ["hinge", "ipo", "nca_pair", "robust", "bco_pair", "sppo_hard", "aot", "aot_unpaired", "apo_zero"]
LOSS_TYPES += ["apo_down", "discopop", "sft", "sigmoid_norm", "udpo"]


def with_numbers(*names):
    return [row | {name: NUMBERS[name][index] for name in names} for index, row in enumerate(PAIRS)]


def first_batch(trainer):
    return trainer.data_collator(list(trainer.train_dataset))


def rows_seen(model):
    """A list that gets the number of rows of each later forward pass."""
    seen = []
    model.get_input_embeddings().register_forward_hook(lambda module, args, output: seen.append(len(output)))
    return seen


def assert_like_trl(tmp_path, architecture, shared_prompt=True, config=None, **settings):
    ours = build(tmp_path, architecture, config=config, shared_prompt=shared_prompt, **settings)
    theirs = build(tmp_path, architecture, config=config, library=trl, **settings)
    seen = rows_seen(ours.model)
    loss, expected = (trainer.compute_loss(trainer.model, first_batch(trainer)) for trainer in (ours, theirs))
    torch.testing.assert_close(loss, expected, atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(gradients(ours.model, loss), gradients(theirs.model, expected), atol=1e-5, rtol=1e-5)
    logs = [{}, {}]
    ours.log(logs[0]), theirs.log(logs[1])
    assert logs[0] == pytest.approx(logs[1], abs=1e-4) and len(logs[0]) > 10
    return seen[-1]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("shared_prompt", [True, False])
@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_loss_gradients_and_metrics_equal_trls(tmp_path, architecture, shared_prompt, attention):
    rows = assert_like_trl(tmp_path, architecture, shared_prompt, {"attn_implementation": attention})
    assert rows == (1 if shared_prompt else 8)


@pytest.mark.parametrize(
    ("architecture", "config", "rows"),
    [
        ("qwen2", {}, 1),
        ("gpt_neox", {}, 1),
        ("gemma3_text", {"head_dim": 8}, 1),
        ("gemma2", {"head_dim": 8}, 1),
        ("mistral", {"sliding_window": 128}, 1),
        ("mistral", {"sliding_window": 6}, 1),
        ("gpt_neo", {"num_layers": 2, "attention_types": [[["global", "local"], 1]], "window_size": 6}, 8),
        ("bloom", {}, 8),
        ("falcon", {"alibi": True}, 8),
        ("lfm2", {"layer_types": ["conv", "full_attention", "conv"]}, 1),
        ("mixtral", {"num_local_experts": 2}, 1),
    ],
)
def test_the_prompt_is_shared_only_where_that_is_exact(tmp_path, architecture, config, rows):
    if "num_layers" in config:
        config = config | {"num_hidden_layers": config["num_layers"]}
    assert assert_like_trl(tmp_path, architecture, config=config) == rows


@pytest.mark.parametrize(
    "settings",
    [
        {"loss_type": LOSS_TYPES, "loss_weights": [1 / len(LOSS_TYPES)] * len(LOSS_TYPES)},
        {"loss_type": ["exo_pair", "sigmoid"], "label_smoothing": 0.01, "loss_weights": [0.3, 2.0]},
        {"ld_alpha": 0.5, "use_weighting": True, "f_divergence_type": "js_divergence"},
        {"precompute_ref_log_probs": True},
        {"pad_to_multiple_of": 16},
    ],
)
def test_trls_other_settings_give_trls_result(tmp_path, settings):
    assert assert_like_trl(tmp_path, "llama", **settings) == 1


@pytest.mark.parametrize("precompute", [False, True])
@pytest.mark.parametrize("names", [["weight"], ["margin"], ["sft_weight"], list(NUMBERS)])
def test_weight_margin_and_sft_term_match_the_formula(tmp_path, names, precompute):
    rows = with_numbers(*names)
    settings = {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.5, 0.2], "beta": 0.3}
    trainer = build(tmp_path, rows=rows, precompute_ref_log_probs=precompute, **settings)
    policy, reference = copy.deepcopy(build(tmp_path).model), trainer.ref_model
    preference = nll = tokens = 0
    for row in rows:
        chosen, rejected = (plain_logps(policy, row["prompt"], row[side]) for side in ("chosen", "rejected"))
        ref_chosen, ref_rejected = (plain_logps(reference, row["prompt"], row[side]) for side in ("chosen", "rejected"))
        delta = (chosen - ref_chosen).sum() - (rejected - ref_rejected).sum()
        preference += row.get("weight", 1) * -torch.sigmoid(0.3 * delta - row.get("margin", 0)).log()
        nll, tokens = nll - row.get("sft_weight", 1) * chosen.sum(), tokens + len(chosen)
    expected = 1.5 * preference / len(rows) + 0.2 * nll / tokens

    loss = trainer.compute_loss(trainer.model, next(iter(trainer.get_train_dataloader())))
    torch.testing.assert_close(loss, expected, atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(gradients(trainer.model, loss), gradients(policy, expected), atol=1e-5, rtol=1e-4)


def test_sft_weight_goes_with_any_other_loss(tmp_path):
    doubled = build(tmp_path, rows=[row | {"sft_weight": 2.0} for row in PAIRS], loss_type=["ipo", "sft"])
    theirs = build(tmp_path, library=trl, loss_type=["ipo", "sft"], loss_weights=[1.0, 2.0])
    torch.testing.assert_close(*(each.compute_loss(each.model, first_batch(each)) for each in (doubled, theirs)))


@pytest.mark.parametrize("padding_side", ["left", "right"])
def test_random_pairs_with_a_prompt_for_each_side_get_their_plain_log_probs(tmp_path, padding_side):
    generator, tokenizer = random.Random(0), byte_tokenizer()
    collator = DPOCollator(tokenizer, padding_side=padding_side)
    trainer = build(tmp_path, data_collator=collator)
    seen = rows_seen(trainer.ref_model)

    def text(most):
        return "".join(generator.choices("ab", k=generator.randint(1, most)))

    for _ in range(30):
        rows, longest = [], generator.choice([1, 20, 40])
        for _ in range(generator.randint(1, 3)):
            prompt = "?" + text(longest)
            other = prompt + text(4) if generator.random() < 0.3 else prompt
            rows.append({"prompt": prompt, "rejected_prompt": other, "chosen": text(30), "rejected": text(30) + "!"})
        if longest == 1:  # nothing to share, and no padding
            rows = [{"prompt": "?", "rejected_prompt": "?", "chosen": "a" * 20, "rejected": "b" * 20}]
        expected = [
            torch.stack([plain_logps(trainer.ref_model, row[prompt], row[side]).sum() for row in rows])
            for prompt, side in (("prompt", "chosen"), ("rejected_prompt", "rejected"))
        ]
        found = trainer.compute_ref_log_probs(trainer.ref_model, collator(rows))
        torch.testing.assert_close(list(found), expected, atol=1e-4, rtol=1e-5)
        seen[-1] = "shared" if seen[-1] == 1 else "apart"
    assert seen.count("shared") > 10 and "apart" in seen


def test_a_model_that_ignores_the_mask_is_found_out_and_run_plainly(tmp_path, caplog):
    def leak(module, args, output):
        return output + output.roll(1, dims=1) * (torch.arange(output.shape[1]) > 0)[:, None]

    ours, theirs = build(tmp_path), build(tmp_path, library=trl)
    for trainer in (ours, theirs):
        trainer.model.get_input_embeddings().register_forward_hook(leak)
    torch.testing.assert_close(*(each.compute_loss(each.model, first_batch(each)) for each in (ours, theirs)))
    assert caplog.text.count("Sharing the prompt is not exact") == 1


@pytest.mark.parametrize(
    ("column", "settings"),
    [
        ("weight", {"loss_type": "ipo"}),
        ("margin", {"loss_type": ["sigmoid", "hinge"]}),
        ("margin", {"ld_alpha": 0.5}),
        ("margin", {"f_divergence_type": "forward_kl"}),
        ("weight", {"use_weighting": True}),
        ("sft_weight", {}),
    ],
)
def test_a_column_that_the_loss_would_ignore_is_refused_at_the_start(tmp_path, column, settings):
    with pytest.raises(ValueError, match=f'"{column}".*cannot be used with {next(iter(settings), "loss_type")}'):
        build(tmp_path, rows=with_numbers(column), **settings)


def test_a_negative_weight_is_refused(tmp_path):
    with pytest.raises(ValueError, match="holds -1"):
        build(tmp_path, rows=[row | {"weight": -1.0} for row in PAIRS])


def test_trls_own_collator_works_unless_it_would_drop_a_column(tmp_path):
    collator = trl.trainer.dpo_trainer.DataCollatorForPreference(pad_token_id=0)
    trainers = build(tmp_path, data_collator=collator), build(tmp_path)
    torch.testing.assert_close(*(each.compute_loss(each.model, first_batch(each)) for each in trainers))
    with pytest.raises(ValueError, match="would ignore the columns margin"):
        build(tmp_path, rows=with_numbers("margin"), data_collator=collator)


def test_the_reference_is_the_model_as_it_was_given(tmp_path):
    tokenizer = byte_tokenizer()
    args = DPOConfig(tmp_path, per_device_train_batch_size=4)
    trainer = DPOTrainer(tiny_model("gpt2", tokenizer), None, args, None, Dataset.from_list(PAIRS), None, tokenizer)
    assert trainer.compute_loss(trainer.model, first_batch(trainer)).item() == pytest.approx(0.693147, abs=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"activation_checkpointing": True},
        {"peft_config": LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")},
        {"peft_config": PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)},
    ],
)
def test_training_ends_on_trls_weights(tmp_path, settings):
    trainers = [
        build(tmp_path / str(index), "llama", library=library, max_steps=3, **copy.deepcopy(settings))
        for index, library in enumerate([None, trl])
    ]
    before = copy.deepcopy(trainers[0].model.state_dict())
    for trainer in trainers:
        trainer.train()
    torch.testing.assert_close(*(trainer.model.state_dict() for trainer in trainers), atol=1e-5, rtol=1e-5)
    assert any(not torch.equal(value, before[name]) for name, value in trainers[0].model.state_dict().items())


def test_a_stream_trains_like_a_dataset(tmp_path):
    rows = Dataset.from_list(with_numbers("weight", "margin"))
    trainers = [
        build(tmp_path / "a", rows=rows, max_steps=2),
        build(tmp_path / "b", rows=rows.to_iterable_dataset(), max_steps=2),
    ]
    for trainer in trainers:
        trainer.train()
    torch.testing.assert_close(*(trainer.model.state_dict() for trainer in trainers))


@pytest.mark.parametrize("loading", [{}, {"use_peft": True}, {"use_peft": True, "load_in_8bit": True}])
def test_a_resumed_run_ends_on_the_same_weights(tmp_path, loading, caplog):
    tiny_model("llama", byte_tokenizer()).save_pretrained(tmp_path / "base")

    def trained(name, resume=None):
        torch.manual_seed(0)
        model = load_model(tmp_path / "base", **loading)
        args = DPOConfig(tmp_path / name, max_steps=4, save_steps=2, per_device_train_batch_size=2, learning_rate=1e-2)
        rows = Dataset.from_list(with_numbers("weight", "margin"))
        trainer = DPOTrainer(model, args=args, train_dataset=rows, processing_class=byte_tokenizer())
        trainer.train(resume)
        trainer.save_model()
        assert trainer.evaluate(rows)["eval_rewards/margins"] > 0
        return {name: value for name, value in trainer.model.named_parameters() if value.requires_grad}

    whole, resumed = trained("whole"), trained("resumed", str(tmp_path / "whole" / "checkpoint-2"))
    torch.testing.assert_close(resumed, whole, atol=0, rtol=0)
    assert "not exact" not in caplog.text
    AutoModelForCausalLM.from_pretrained(tmp_path / "resumed")


def test_bf16_keeps_the_shared_prompt(tmp_path):
    trainer = build(tmp_path, "llama", bf16=True, max_steps=2)
    seen = rows_seen(trainer.model)
    expected = build(tmp_path / "fp32", "llama", max_steps=2).train().training_loss
    assert trainer.train().training_loss == pytest.approx(expected, abs=0.02)
    assert seen[-1] == 1
