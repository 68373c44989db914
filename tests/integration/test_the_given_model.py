"""The model that is trained, saved or resumed is the one that the user gave, with all of its weights."""

import math
from pathlib import Path

import pytest
import torch
import trl
from datasets import Dataset
from peft import IA3Config, LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    GenerationConfig,
    Trainer,
    TrainingArguments,
)

from hf_rlhf_ext import DPOConfig, DPOTrainer, PPOConfig, SFTCollator, ValueTrainer, cli, load_model
from hf_rlhf_ext.models.stop_tokens import add_stop_tokens
from hf_rlhf_ext.scripting import RecipeArguments, parse_arguments, reward_pairs, train_and_save, warm_up
from tests.support.pairs import PAIRS, build, plain_logps
from tests.support.tiny import byte_tokenizer, tiny_model
from tests.support.tiny_ppo import make_trainer
from tests.support.whole_models import END_OF_TURN, base_model_tokenizer, save_model

IDS = torch.arange(1, 25)[None]
TEMPLATES = Path(trl.__file__).parent / "chat_templates"
QUIET = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "logging_steps": 1}
CHATS = [{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}]


@torch.no_grad()
def logits_of(model):
    return model.eval()(input_ids=IDS).logits.float()


def losses_of(trainer):
    return [log["loss"] for log in trainer.state.log_history if "loss" in log]


def dpo_trainer(folder, model, peft_config=None, **settings):
    args = DPOConfig(str(folder), **QUIET | {"max_steps": 2, "learning_rate": 1e-2} | settings)
    return DPOTrainer(model, args=args, train_dataset=Dataset.from_list(PAIRS), peft_config=peft_config)


def save_adapter(model, folder):
    """A LoRA adapter that changes what `model` computes. Returns its logits."""
    model = get_peft_model(model, LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained(folder)
    return logits_of(model)


@pytest.mark.parametrize("architecture", ["qwen3_5", "llama4"])
def test_dpo_by_name_then_merge_gives_the_trained_model(tmp_path, architecture):
    base = save_model(tmp_path / "start", architecture)
    trainer = dpo_trainer(tmp_path / "run", base, LoraConfig())
    trainer.train()
    trainer.save_model()
    cli.main(["merge", str(tmp_path / "run")])
    merged = logits_of(AutoModelForCausalLM.from_pretrained(tmp_path / "run/merged"))
    torch.testing.assert_close(merged, logits_of(trainer.model), atol=1e-4, rtol=0)
    assert (merged - logits_of(load_model(base))).abs().max() > 0.01


@pytest.mark.parametrize("architecture", ["qwen3_5", "llama4"])
def test_an_adapter_of_a_whole_model_loads_on_the_whole_model_and_goes_on_training(tmp_path, architecture):
    whole = AutoModelForImageTextToText.from_pretrained(save_model(tmp_path / "start", architecture))
    expected = save_adapter(whole, tmp_path / "adapter")
    torch.testing.assert_close(logits_of(load_model(tmp_path / "adapter")), expected)
    (trainer := dpo_trainer(tmp_path / "run", str(tmp_path / "adapter"), router_aux_loss_coef=0.0)).train()
    assert losses_of(trainer)[0] == pytest.approx(math.log(2), abs=1e-4) and losses_of(trainer)[1] < math.log(2)


def test_dpo_on_llama_4_reads_the_log_probabilities_of_a_plain_forward_pass(tmp_path):
    trainer = build(
        tmp_path, "llama4_text", config={"head_dim": 8, "intermediate_size_mlp": 32, "num_local_experts": 2}
    )
    expected = [plain_logps(trainer.model, pair["prompt"], pair["chosen"]).sum().item() for pair in PAIRS]
    assert trainer.evaluate(trainer.train_dataset)["eval_logps/chosen"] == pytest.approx(sum(expected) / 4, abs=1e-3)


@pytest.mark.parametrize("task", ["causal_lm", "sequence_classification"])
@pytest.mark.parametrize("fault", ["missing", "renamed", "extra"])
def test_an_adapter_whose_weights_do_not_all_arrive_is_refused(tmp_path, fault, task):
    save_adapter(load_model(save_model(tmp_path / "start", "llama")), tmp_path / "adapter")
    weights = load_file(file := tmp_path / "adapter/adapter_model.safetensors")
    key = next(iter(weights))
    if fault != "missing":
        weights[key.replace("layers", "blocks")] = weights[key].clone()
    if fault != "extra":
        del weights[key]
    save_file(weights, file)
    with pytest.raises(ValueError, match="lacks weights that Llama.* needs, or has weights that do not fit"):
        load_model(tmp_path / "adapter", task=task)


def test_a_reward_model_is_refused_as_a_language_model_whole_or_as_an_adapter(tmp_path):
    base = save_model(tmp_path / "start", "llama")
    load_model(base, task="sequence_classification").save_pretrained(tmp_path / "whole")
    load_model(base, task="sequence_classification", use_peft=True).save_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match="needs: lm_head.weight. They would be random.*score.weight"):
        load_model(tmp_path / "whole")
    with pytest.raises(ValueError, match="for the task SEQ_CLS, and cannot be trained for CAUSAL_LM"):
        load_model(tmp_path / "adapter")
    for name in ("whole", "adapter"):
        assert logits_of(load_model(tmp_path / name, task="token_classification", num_labels=3)).shape == (1, 24, 3)


ADAPTERS = {
    "pissa": LoraConfig(init_lora_weights="pissa"),
    "olora": LoraConfig(init_lora_weights="olora"),
    "random": LoraConfig(init_lora_weights=False),
    "dora": LoraConfig(use_dora=True, modules_to_save=["norm"]),
    "ia3": IA3Config(),
}


@pytest.mark.parametrize("way", ["name", "model", "wrapped"])
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_dpos_reference_is_the_model_as_it_starts_whatever_its_adapter(tmp_path, adapter, way):
    base, config = save_model(tmp_path / "start", "llama"), ADAPTERS[adapter]
    model = base if way == "name" else load_model(base, peft_config=config if way == "wrapped" else None)
    before = logits_of(load_model(base) if way == "name" else model)
    trainer = dpo_trainer(tmp_path / "run", model, None if way == "wrapped" else config, max_steps=1)
    if adapter != "random" or way == "wrapped":
        torch.testing.assert_close(logits_of(trainer.model), before, atol=1e-4, rtol=0)
    assert trainer.train().training_loss == pytest.approx(math.log(2), abs=1e-4)
    # A second trainer's reference is the model as the first one left it.
    again = dpo_trainer(tmp_path / "again", trainer.model, max_steps=1)
    assert again.train().training_loss == pytest.approx(math.log(2), abs=1e-4)


def test_a_critic_starts_as_the_given_model_whatever_the_policys_adapter(tmp_path):
    critic = tiny_model("llama", byte_tokenizer(), auto=AutoModelForSequenceClassification, num_labels=1)
    before = logits_of(critic)
    trainer = make_trainer(tmp_path, "llama", trainer={"value_model": critic, "peft_config": ADAPTERS["random"]})
    torch.testing.assert_close(logits_of(trainer.critic.model), before)


def test_a_recipes_model_init_kwargs_reach_its_model(tmp_path):
    flags = ["--model_name_or_path", save_model(tmp_path / "start", "llama"), "--output_dir", str(tmp_path / "run")]
    flags += ["--model_init_kwargs", '{"attn_implementation": "eager"}']
    for config_class in (DPOConfig, trl.RewardConfig, PPOConfig):
        script, config = parse_arguments(RecipeArguments, config_class, flags, name="any")
        assert script.load_for(config)[0].config._attn_implementation == "eager"


def test_the_warm_up_and_the_merge_of_anyones_adapter_stop_at_the_end_of_a_turn(tmp_path):
    base = save_model(tmp_path / "start", "llama")
    save_adapter(load_model(base), tmp_path / "adapter")
    cli.main(["merge", str(tmp_path / "adapter")])
    warm_up(RecipeArguments(model_name_or_path=str(tmp_path / "adapter")), PPOConfig(str(tmp_path / "run")), CHATS)
    for folder in ("adapter/merged", "run/warm_up"):
        stops = GenerationConfig.from_pretrained(tmp_path / folder).eos_token_id
        assert base_model_tokenizer().convert_ids_to_tokens(stops) == ["<eos>", END_OF_TURN]


@pytest.mark.parametrize(
    "template, special, stops, strings",
    [
        ("gptoss", ["<|return|>", "<|call|>", "<|end|>"], ["<eos>", "<|return|>", "<|call|>"], None),
        ("qwen2_5", ["<|im_end|>", "</tool_call>"], ["<eos>", "<|im_end|>"], None),
        ("glm4moe", ["</tool_call>"], ["<eos>"], None),
        ("qwen2_5", [], ["<eos>"], ["<|im_end|>"]),
    ],
)
def test_a_model_stops_on_whatever_ends_a_turn_and_on_nothing_else(template, special, stops, strings):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.chat_template = (TEMPLATES / f"{template}.jinja").read_text()
    add_stop_tokens(model := tiny_model("llama", tokenizer), tokenizer)
    ids = torch.tensor(model.generation_config.eos_token_id).flatten().tolist()
    assert (tokenizer.convert_ids_to_tokens(ids), model.generation_config.stop_strings) == (stops, strings)


def test_dpo_with_a_moving_reference_resumes_to_the_unbroken_runs_losses(tmp_path):
    base = save_model(tmp_path / "start", "qwen3_5")
    settings = {"sync_ref_model": True, "ref_model_sync_steps": 2, "max_steps": 5, "per_device_train_batch_size": 2}
    (whole := dpo_trainer(tmp_path / "whole", base, **settings, save_strategy="steps", save_steps=3)).train()
    (resumed := dpo_trainer(tmp_path / "resumed", base, **settings)).train(str(tmp_path / "whole/checkpoint-3"))
    assert losses_of(resumed) == losses_of(whole)
    torch.testing.assert_close(logits_of(resumed.ref_model), logits_of(whole.ref_model), atol=0, rtol=0)
    assert (logits_of(resumed.ref_model) - logits_of(load_model(base))).abs().max() > 0.01


@pytest.mark.parametrize("scheduler", ["reduce_lr_on_plateau", "greedy"])
@pytest.mark.parametrize("metric, values", [("score", [1, 2, 3, 4]), ("mse", [4, 3, 2, 1])])
def test_a_metric_that_improves_never_lowers_the_learning_rate(tmp_path, scheduler, metric, values):
    settings = {"lr_scheduler_type": scheduler, "lr_scheduler_kwargs": {"patience": 0}, "learning_rate": 1e-3}
    settings |= {"metric_for_best_model": metric, "eval_strategy": "steps", "eval_steps": 1, "max_steps": 4}
    rows, remaining = [{"prompt": "a", "completion": "b", "label": 0.5}], iter(values)
    trainer = ValueTrainer(
        save_model(tmp_path / "start", "llama"),
        TrainingArguments(str(tmp_path / "run"), **QUIET | settings),
        train_dataset=rows,
        eval_dataset=rows,
        compute_metrics=lambda _: {metric: next(remaining)},
    )
    trainer.train()
    assert trainer.optimizer.param_groups[0]["lr"] >= 1e-3 and trainer.state.best_metric == values[-1]


def sft_trainer(folder, architecture, **settings):
    if architecture == "gemma4":
        model = load_model(save_model(folder / "start", architecture))
    else:
        experts = {"num_local_experts": 2, "num_experts_per_tok": 2, "output_router_logits": True}
        model = tiny_model(architecture, byte_tokenizer(), **experts if architecture == "mixtral" else {})
    collator = SFTCollator(byte_tokenizer())
    rows = collator.prepare([{"prompt": "a", "completion": "word " * n} for n in (1, 9, 3, 20)])
    return Trainer(model, TrainingArguments(str(folder / "run"), **settings), collator, rows)


def reward_trainer(folder, **settings):
    tokenizer = base_model_tokenizer()
    model = tiny_model("llama", tokenizer, auto=AutoModelForSequenceClassification, num_labels=1)
    pairs = reward_pairs(Dataset.from_list(PAIRS), model, tokenizer, None)
    return trl.RewardTrainer(model, trl.RewardConfig(str(folder), bf16=False, **settings), None, pairs, None, tokenizer)


def value_trainer(folder, **settings):
    rows = [{"prompt": "a", "completion": "b" * n, "label": n / 10} for n in (1, 9, 3, 5)]
    return ValueTrainer(save_model(folder / "start", "llama"), TrainingArguments(str(folder), **settings), None, rows)


TRAINERS = {
    "sft gemma4": lambda folder, **settings: sft_trainer(folder, "gemma4", **settings),
    "sft mixtral": lambda folder, **settings: sft_trainer(folder, "mixtral", **settings),
    "sft smoothed": lambda folder, **settings: sft_trainer(folder, "gemma4", label_smoothing_factor=0.1, **settings),
    "dpo": lambda folder, **settings: build(folder, "llama", **settings),
    "dpo with sft": lambda folder, **settings: build(folder, "llama", loss_type=["sigmoid", "sft"], **settings),
    "reward": reward_trainer,
    "value": value_trainer,
}


@pytest.mark.parametrize("kind", TRAINERS)
def test_a_step_is_the_same_however_its_rows_are_split(tmp_path, kind):
    found = []
    for size, count in ((4, 1), (1, 4), (3, 2)):
        settings = {"per_device_train_batch_size": size, "gradient_accumulation_steps": count, "max_steps": 1}
        settings |= {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0}
        train_and_save(trainer := TRAINERS[kind](tmp_path / str(size), **QUIET | settings), RecipeArguments())
        found.append((losses_of(trainer), trainer.model.state_dict()))
    torch.testing.assert_close(found[1:], found[:1] * 2, atol=2e-6, rtol=1e-5)


@pytest.mark.parametrize("form", ["field", "tags"])
def test_reward_pairs_counts_the_reasoning_that_a_template_leaves_out(caplog, form):
    def pair(chosen, rejected):
        sides = (
            {"reasoning_content": why, "content": answer}
            if form == "field"
            else {"content": f"<think>{why}</think>{answer}"}
            for why, answer in (chosen, rejected)
        )
        chosen, rejected = ([{"role": "assistant", **side}] for side in sides)
        return {"prompt": [{"role": "user", "content": "2+2?"}], "chosen": chosen, "rejected": rejected}

    tokenizer = byte_tokenizer()
    tokenizer.chat_template = (TEMPLATES / "deepseek_r1_distill.jinja").read_text()
    model = tiny_model("llama", tokenizer, auto=AutoModelForSequenceClassification)
    rows = [pair(("two twos", "4"), ("a guess", "4")), pair(("two twos", "4"), ("a guess", "5"))]
    assert len(reward_pairs(Dataset.from_list(rows), model, tokenizer, None)) == 1
    assert "Of 2 pairs: 2 with reasoning" in caplog.text and "1 dropped (the two sides are the same" in caplog.text
    with pytest.raises(ValueError, match="None of 1 pair is left.*keeps reasoning"):
        reward_pairs(Dataset.from_list(rows[:1]), model, tokenizer, None)


def test_only_dpo_refuses_a_release_of_trl_that_it_does_not_know(tmp_path, monkeypatch):
    monkeypatch.setattr(trl, "__version__", "1.99.0")
    with pytest.raises(ImportError, match='TRL 1.99.0 is installed.*pip install "trl==1.21'):
        build(tmp_path)
    assert make_trainer(tmp_path, max_steps=1).train().global_step == 1
