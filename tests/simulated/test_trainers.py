"""Each trainer's main paths, on a modern card, a T4 and a Mac."""

import json
import math

import pytest
import torch
from peft import LoraConfig

from hf_rlhf_ext import GRPOConfig, GRPOTrainer, PPOConfig, PPOTrainer, load_model, merge_adapter
from hf_rlhf_ext.rewards import Span
from recipes import dpo, reward, sample, sft, value_model
from tests.support.simulator import A100, MAC, T4, using
from tests.support.tiny import byte_tokenizer, tiny_model
from tests.support.tiny_ppo import PROMPTS, assert_same_weights, letters, logged, make_trainer, weights

GROUPS = {"advantage_estimator": "grpo", "num_generations": 4}
LORA = {"peft_config": LoraConfig(target_modules="all-linear", init_lora_weights=False)}
QUIET = {"save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}


def letter_spans(completion_texts, **_):
    return [[Span(i, i + 1, float(x.isalpha())) for i, x in enumerate(text)] or 0.0 for text in completion_texts]


class Echo:
    """A text environment of two turns."""

    def reset(self, seed=None):
        self.turns = 0
        return "Say something.", {}

    def step(self, text):
        self.turns += 1
        return "More.", float(len(set(text))), self.turns == 2, False, {}


RUNS = {
    "gae": {"model": "gpt2"},
    "gae on the top block": {"model": "llama", "num_layers_unfrozen": 1, "num_generations": 2},
    "grpo with lora": {"model": "qwen2", "trainer": LORA, **GROUPS},
    "rloo on spans": {"model": "gemma3_text", "reward": letter_spans, "reward_reach": ["part"]}
    | GROUPS
    | {"advantage_estimator": "rloo", "center_rewards": True},
    "grpo in turns of rows": {"model": "llama", "local_rollout_forward_batch_size": 3, "top_p": 0.9, **GROUPS},
}


@pytest.mark.parametrize("run", RUNS)
def test_in_float32_a_run_ends_on_the_cpus_weights(tmp_path, card, caplog, run):
    def trained(use_cpu):
        settings = RUNS[run] | {"max_steps": 2, "optim": "sgd", "learning_rate": 0.1, "bf16": False}
        sizes = {"head_dim": 8} if settings["model"] == "gemma3_text" else {}
        settings["model"] = tiny_model(settings["model"], byte_tokenizer(), initializer_range=0.1, **sizes)
        trainer = make_trainer(tmp_path / str(use_cpu), use_cpu=use_cpu, **settings)
        before = weights(trainer)
        trainer.train()
        assert trainer.policy.device.type == ("cpu" if use_cpu else "sim")
        assert max((before[name] - weight).abs().max() for name, weight in weights(trainer).items()) > 1e-3
        return weights(trainer)

    assert_same_weights(trained(use_cpu=False), trained(use_cpu=True), atol=2e-5)
    assert "switched off" not in caplog.text


def test_an_episodes_turns_are_the_cpus(tmp_path, card, smol_tokenizer):
    def rollout(use_cpu):
        tokenizer = byte_tokenizer()
        tokenizer.chat_template = "{% for m in messages %}{{ m.role }}:{{ m.content }}<eos>{% endfor %}"
        tokenizer.chat_template += "{% if add_generation_prompt %}assistant:{% endif %}"
        model = tiny_model("llama", tokenizer, initializer_range=0.1)
        model.generation_config.eos_token_id = list(range(0, 257, 4))
        settings = {"max_completion_length": 60, "bf16": False, "trainer": {"text_environment": Echo}, **GROUPS}
        trainer = make_trainer(tmp_path, model, None, tokenizer=tokenizer, prompts=None, use_cpu=use_cpu, **settings)
        return trainer.sample([{"prompt": [{"role": "user", "content": ""}]}] * 2)

    found, expected = rollout(use_cpu=False), rollout(use_cpu=True)
    assert [x.completion for x in found.episodes] == [x.completion for x in expected.episodes]
    assert found.metrics == pytest.approx(expected.metrics, abs=1e-4) and found.metrics["completions/mean_turns"] > 1


def grpo(checkpoint, folder, lora, **settings):
    settings = QUIET | {"max_steps": 2, "max_completion_length": 6, "learning_rate": 1e-2} | settings
    model = settings.pop("model", checkpoint)
    return GRPOTrainer(model, letters, GRPOConfig(str(folder), **settings), PROMPTS, peft_config=lora or None)


@pytest.mark.parametrize("lora", [False, LoraConfig(target_modules="all-linear")], ids=["whole", "lora"])
def test_with_no_flag_a_card_computes_in_the_16_bit_dtype_that_it_has(tmp_path, checkpoint, card, caplog, lora):
    expected = torch.float16 if card is T4 else torch.bfloat16
    trainer = grpo(checkpoint, tmp_path, lora, max_steps=8 if card is T4 else 2)  # float16's scale must settle
    before = weights(trainer)
    trainer.train()
    assert (trainer.args.fp16, trainer.args.bf16) == (card is T4, card is not T4)
    dtypes = {(weight.requires_grad, weight.dtype) for weight in trainer.model.parameters()}
    assert dtypes == {(True, torch.float32)} | ({(False, expected)} if lora else set())
    assert any(not torch.equal(before[name], weight) for name, weight in weights(trainer).items())
    assert math.sqrt(2 * logged(trainer, "approx_kl")[0]) < 0.05 and "switched off" not in caplog.text


@pytest.mark.parametrize("asked", ["bf16", "dtype", "loaded", "no fp16", "no bf16"])
def test_a_t4_trains_in_the_precision_that_it_is_asked_for(tmp_path, checkpoint, asked):
    settings, expected = {
        "bf16": ({"bf16": True}, "bf16"),
        "dtype": ({"model_init_kwargs": {"dtype": "bfloat16"}}, "no"),
        "loaded": ({"model": load_model(checkpoint, dtype=torch.bfloat16)}, "no"),
        "no fp16": ({"fp16": False}, "no"),
        "no bf16": ({"bf16": False}, "no"),
    }[asked]
    with using(T4):
        trainer = grpo(checkpoint, tmp_path, False, **settings)
        before = weights(trainer)
        trainer.train()
    assert trainer.accelerator.mixed_precision == expected
    assert any(not torch.equal(before[name], weight) for name, weight in weights(trainer).items())


def test_a_base_that_load_model_made_float32_is_stored_in_16_bits_and_merged_in_float32(tmp_path, checkpoint):
    chosen, asked_for = (load_model(checkpoint, use_peft=True, dtype=dtype) for dtype in (None, torch.float32))
    for model in (chosen, asked_for):
        grpo(checkpoint, tmp_path, False, model=model).train()
    assert chosen.get_input_embeddings().weight.dtype == torch.bfloat16
    assert asked_for.get_input_embeddings().weight.dtype == torch.float32

    layer = chosen.get_decoder().layers[0].self_attn.q_proj
    expected = layer.weight.float() + layer.get_delta_weight("default").detach()
    merged = merge_adapter(chosen).get_decoder().layers[0].self_attn.q_proj.weight
    assert torch.equal(merged, expected) and not torch.equal(merged, expected.bfloat16().float())


@pytest.mark.parametrize("first, second", [(A100, T4), (T4, MAC)], ids=["a100 to t4", "t4 to mac"])
def test_a_lora_run_resumes_on_another_card(tmp_path, checkpoint, first, second):
    flags = ["--model_name_or_path", checkpoint, "--use_peft", "--output_dir", str(tmp_path), "--train_size", "8"]
    flags += ["--eval_size", "0", "--test_size", "0", "--max_length", "32", "--disable_tqdm", "true"]
    with using(first):
        sft.main([*flags, "--max_steps", "1"])
    with using(second):
        sft.main([*flags, "--max_steps", "2", "--resume_from_checkpoint", "true"])
    assert json.loads((tmp_path / "checkpoint-2/trainer_state.json").read_text())["global_step"] == 2


def test_ppo_with_a_value_model_resumes_in_the_middle_of_a_rollout(tmp_path, checkpoint, card):
    def run(folder, **more):
        settings = QUIET | {"max_steps": 3, "num_rollouts": 8, "max_completion_length": 6, "learning_rate": 1e-2}
        args = PPOConfig(str(folder), **settings | more)
        return PPOTrainer(checkpoint, letters, args, PROMPTS, value_model=checkpoint, peft_config=LoraConfig())

    unbroken = run(tmp_path / "first", save_strategy="steps", save_steps=2)
    unbroken.train()
    resumed = run(tmp_path / "second")
    resumed.train(str(tmp_path / "first/checkpoint-2"))
    assert_same_weights(weights(resumed), weights(unbroken))


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


PAIRS = [{"prompt": f"Question {i}, at some length:", "chosen": " yes", "rejected": " never"} for i in range(10)]
RECIPES = {
    "sft": (sft, [{"prompt": f"Say {i}:", "completion": " done"} for i in range(10)]),
    "dpo": (dpo, PAIRS),
    "reward": (reward, PAIRS),
    "value_model": (value_model, [{"prompt": f"Q{i}", "completion": " a", "label": i / 10} for i in range(10)]),
}


@pytest.mark.parametrize("name", RECIPES)
def test_each_supervised_recipe_trains_an_adapter_on_a_16_bit_base(tmp_path, checkpoint, card, capsys, caplog, name):
    recipe, rows = RECIPES[name]
    flags = ["--model_name_or_path", checkpoint, "--dataset", write(tmp_path / "rows.jsonl", rows), "--use_peft"]
    recipe.main([*flags, "--output_dir", str(tmp_path / "run"), "--max_steps", "2", "--merge_adapter"])
    dtype = "float16" if card is T4 else "bfloat16"
    assert f"{dtype} weights, {dtype} mixed precision: expected peak memory" in capsys.readouterr().err
    assert json.loads((tmp_path / "run/merged/config.json").read_text())["dtype"] == "float32"
    assert "not exact" not in caplog.text


def test_sample_writes_completions(tmp_path, checkpoint, card):
    flags = ["--model_name_or_path", checkpoint, "--dataset", write(tmp_path / "rows.jsonl", PROMPTS)]
    flags += [
        "--reward_funcs",
        "tests.support.tiny_ppo:letters",
        "--max_completion_length",
        "4",
        "--num_generations",
        "2",
    ]
    sample.main([*flags, "--output_dir", str(tmp_path / "run")])
    assert len((tmp_path / "run/samples.jsonl").read_text().splitlines()) >= len(PROMPTS)


@pytest.mark.parametrize("optim", ["adamw_torch_fused", "adamw_torch"])
@pytest.mark.parametrize("steps, message", [(70, "The last 64 steps all overflowed"), (20, "All 20 steps overflowed")])
def test_a_run_in_which_every_step_overflows_float16_stops(tmp_path, optim, steps, message):
    def overflow(_module, inputs):
        if inputs[0].requires_grad:
            inputs[0].register_hook(lambda gradient: gradient * torch.inf)

    model = tiny_model("gpt2", byte_tokenizer(), num_hidden_layers=1)
    settings = {"num_rollouts": 2, "num_ppo_epochs": 70, "max_completion_length": 2, "activation_checkpointing": False}
    trainer = make_trainer(tmp_path, model, use_cpu=False, fp16=True, optim=optim, max_steps=steps, **settings)
    trainer.model.transformer.ln_f.register_forward_pre_hook(overflow)
    with pytest.raises(FloatingPointError, match=message):
        trainer.train()
