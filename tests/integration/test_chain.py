"""Each stage of post-training takes the folder of the stage before, and saves the model that it trained."""

import json

import pytest
import torch
from hf_rlhf_ext.recipes import dpo, grpo, reward, sft, value_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_rlhf_ext import cli, load_model
from hf_rlhf_ext.models.loading import load_with_its_head
from hf_rlhf_ext.rewards import StepModel
from hf_rlhf_ext.rewards.reward_model import RewardModel
from hf_rlhf_ext.scripting import train_and_save
from tests.support.whole_models import END_OF_TURN, WHOLE_MODELS, save_model

IDS = torch.arange(1, 25)[None]
QUESTIONS = [[{"role": "user", "content": text}] for text in ("a?", "b?", "c?", "d?")]
PAIRS = [
    {
        "prompt": x,
        "chosen": [{"role": "assistant", "content": "y"}],
        "rejected": [{"role": "assistant", "content": "n"}],
    }
    for x in QUESTIONS
]
STEPS = [{"prompt": "a", "completions": ["b", "c"], "labels": [True, False]}]
QUICK = [("qwen3_5", True), ("gemma4", False), ("llama4", True)]
GRID = [
    pytest.param(name, lora, marks=() if (name, lora) in QUICK else pytest.mark.slow)
    for name in [*WHOLE_MODELS, "llama"]
    for lora in (False, True)
]


@torch.no_grad()
def logits_of(model):
    return model.eval()(input_ids=IDS).logits.float()


def assert_same_logits(model, expected):
    torch.testing.assert_close(logits_of(model), expected, atol=2e-4, rtol=0)


def assert_stops_after_its_answer(model, folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(QUESTIONS[0], add_generation_prompt=True, return_tensors="pt")
    written = model.eval().generate(**inputs, max_new_tokens=8, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    assert tokenizer.decode(written) == "y" + END_OF_TURN


@pytest.mark.parametrize("architecture, lora", GRID)
def test_each_stage_saves_the_model_that_it_trained_and_that_model_stops(tmp_path, monkeypatch, architecture, lora):
    for name, rows in (("pairs", PAIRS), ("steps", STEPS)):
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def stage(recipe, start, flags, data="pairs"):
        """Returns the folder, and the logits of the model in memory before and after training."""
        folder, logits = tmp_path / recipe.__name__.rpartition(".")[2], []

        def watched(trainer, script):
            logits.append(logits_of(trainer.model))
            train_and_save(trainer, script)
            logits.append(logits_of(trainer.model))
            assert (logits[1] - logits[0]).abs().max() > 1e-3
            assert_same_logits(load_with_its_head(folder), logits[1])

        monkeypatch.setattr(recipe, "train_and_save", watched)
        flags += f" --model_name_or_path {start} --output_dir {folder} --dataset {tmp_path}/{data}.jsonl"
        flags += " --save_strategy no --disable_tqdm true --per_device_train_batch_size 4"
        recipe.main([*flags.split(), *["--use_peft", "--lora_target_modules", "all-linear"] * lora])
        return folder, *logits

    base = save_model(tmp_path / "start", architecture)
    sizes = "--train_size 1 --eval_size 0 --test_size 0"
    tuned, _, after_sft = stage(sft, base, f"{sizes} --max_steps 20 --learning_rate 1e-2")
    assert_stops_after_its_answer(load_model(tuned), tuned)

    scorer, _, after_reward = stage(reward, tuned, "--eval_share 0 --max_steps 2 --learning_rate 1e-2")
    assert_same_logits(RewardModel(scorer).classifier.model, after_reward)
    steps, *_ = stage(value_model, tuned, "--eval_share 0 --max_steps 1 --learning_rate 1e-2", "steps")
    StepModel(steps)

    aligned, before_dpo, after_dpo = stage(dpo, tuned, "--eval_share 0 --max_steps 2 --learning_rate 1e-4")
    torch.testing.assert_close(before_dpo, after_sft, atol=2e-4, rtol=0)
    assert_stops_after_its_answer(load_model(aligned), aligned)

    flags = f"--reward_model_name_or_path {scorer} --num_generations 4 --max_completion_length 4 --temperature 3"
    final, before_grpo, after_grpo = stage(grpo, aligned, f"{flags} --max_steps 2 --learning_rate 1e-4")
    torch.testing.assert_close(before_grpo, after_dpo, atol=2e-4, rtol=0)

    if lora:
        for adapter, expected in ((tuned, after_sft), (scorer, after_reward), (final, after_grpo)):
            cli.main(["merge", str(adapter)])
            assert_same_logits(load_with_its_head(adapter / "merged"), expected)
        tuned, final = tuned / "merged", final / "merged"
    for folder in (tuned, final):
        assert_stops_after_its_answer(AutoModelForCausalLM.from_pretrained(folder), folder)


@pytest.mark.parametrize("task", ["sequence_classification", "token_classification"])
@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])
@pytest.mark.parametrize("architecture", [*WHOLE_MODELS, "gpt2"])
def test_a_classifier_starts_with_the_hidden_states_of_the_language_model(tmp_path, architecture, lora, task):
    language_model = load_model(folder := save_model(tmp_path / "start", architecture), use_peft=lora).eval()
    if lora:
        for name, weight in language_model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(weight, std=0.1)
        language_model.save_pretrained(folder := tmp_path / "adapter")
    classifier = load_model(folder, task=task, num_labels=3).eval()
    expected, found = (x(input_ids=IDS, output_hidden_states=True) for x in (language_model, classifier))
    assert found.logits.shape[-1] == 3
    torch.testing.assert_close(found.hidden_states[-1], expected.hidden_states[-1])
