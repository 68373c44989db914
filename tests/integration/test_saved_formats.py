"""Work saved by a release must open in every later one. The files in tests/saved are never changed or made again."""

import copy
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from datasets import IterableDataset
from peft import LoraConfig
from safetensors.torch import load_file
from transformers import TrainerCallback

from hf_rlhf_ext import DPOConfig, GRPOConfig, GRPOTrainer, PPOConfig, cli, load_model
from hf_rlhf_ext.rewards import Span, reach
from hf_rlhf_ext.scripting import RecipeArguments, read_report, warm_up
from tests.support.tiny import byte_tokenizer
from tests.support.tiny_ppo import PROMPTS, assert_same_weights, logged, make_trainer, numbered, one_in_three, weights

SAVED = Path(__file__).parents[1] / "saved" / "format_1"


def trainer_of_format_1(folder, kind, **settings):
    """The run that made them: checkpoint-5 lies in the middle of its second rollout."""
    extra = {"peft_config": LoraConfig(r=2)} if kind == "lora" else {}
    fixed = {"max_steps": 12, "num_layers_unfrozen": 1, "kl_target": 0.01, "kl_horizon": 16, "scale_rewards": "running"}
    return make_trainer(folder, load_model(SAVED / "base"), adam_epsilon=1e-3, trainer=extra, **fixed | settings)


def trained_weights(trainer):
    trained = {name for name, parameter in trainer.model.named_parameters() if parameter.requires_grad}
    return {name: tensor for name, tensor in weights(trainer).items() if name in trained}


def test_a_model_of_format_1_comes_back_with_its_critic(tmp_path):
    folder = SAVED / "whole" / "checkpoint-5"
    head = make_trainer(tmp_path, load_model(folder)).model.value_head
    assert torch.equal(head.weight, load_file(folder / "value_head.safetensors")["weight"]) and head.weight.any()


KINDS_OF_FORMAT_2 = {
    "groups": {"advantage_estimator": "grpo", "num_generations": 4, "scale_rewards": "group"},
    "value_model": {"trainer": {"value_model": str(SAVED / "base"), "peft_config": LoraConfig(r=2)}},
}


def trainer_of_format_2(folder, kind, **settings):
    fixed = {"max_steps": 12, "num_layers_unfrozen": 1, "train_attention_only": kind == "groups", "adam_epsilon": 1e-3}
    return make_trainer(folder, load_model(SAVED / "base"), **fixed | KINDS_OF_FORMAT_2[kind] | settings)


def trainer_of_format_3(folder, **settings):
    """A shuffled stream, refilled groups, a reach, and the reference's log-probs in an unfinished rollout."""
    fixed = {"max_steps": 12, "num_generations": 2, "per_device_train_batch_size": 4, "generation_batch_size": 8}
    fixed |= {"num_iterations": 2, "beta": 0.1, "refill_groups": 2, "reward_reach": ["part"], "num_layers_unfrozen": 1}
    fixed |= {"max_completion_length": 6, "learning_rate": 1e-3, "adam_epsilon": 1e-3, "disable_tqdm": True}
    config, stream = GRPOConfig(str(folder), use_cpu=True, **fixed | settings), IterableDataset.from_generator(numbered)
    return GRPOTrainer(load_model(SAVED / "base"), one_in_three, config, stream, None, byte_tokenizer())


@reach("span")
def odd_characters(completion_texts):
    return [[Span(at, at + 1, ord(letter) % 2) for at, letter in enumerate(text[:3])] for text in completion_texts]


def trainer_of_format_4(folder, **settings):
    """Spans, a reference that has moved, and an entropy bonus that has adapted."""
    fixed = {"max_steps": 12, "num_generations": 4, "per_device_train_batch_size": 4, "generation_batch_size": 8}
    fixed |= {"num_iterations": 2, "beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 2}
    fixed |= {"use_adaptive_entropy": True, "entropy_target": 10.0, "num_layers_unfrozen": 1}
    fixed |= {"max_completion_length": 6, "learning_rate": 1e-3, "adam_epsilon": 1e-3, "disable_tqdm": True}
    config = GRPOConfig(str(folder), use_cpu=True, **fixed | settings)
    return GRPOTrainer(load_model(SAVED / "base"), odd_characters, config, PROMPTS, None, byte_tokenizer())


RUNS = {
    "format_1/whole": lambda folder, **settings: trainer_of_format_1(folder, "whole", **settings),
    "format_1/lora": lambda folder, **settings: trainer_of_format_1(folder, "lora", **settings),
    "format_2/groups": lambda folder, **settings: trainer_of_format_2(folder, "groups", **settings),
    "format_2/value_model": lambda folder, **settings: trainer_of_format_2(folder, "value_model", **settings),
    "format_3/stream": trainer_of_format_3,
    "format_4/spans": trainer_of_format_4,
}


class Opened(TrainerCallback):
    """Notes what a resumed run holds before its first step."""

    def __init__(self, trainer):
        self.trainer = trainer

    def on_train_begin(self, args, state, control, **_):
        trainer = self.trainer
        self.step = state.global_step
        self.weights = trained_weights(trainer)
        self.optimizer = copy.deepcopy(trainer.optimizer.state_dict()["state"])
        self.advantages = trainer.rollout.advantages
        trainer.critic.save(Path(args.output_dir), is_checkpoint=True)


@pytest.mark.parametrize("run", RUNS)
def test_a_checkpoint_opens_with_its_weights_optimiser_critic_rollout_and_step_and_goes_on(tmp_path, caplog, run):
    trainer, checkpoint = RUNS[run](tmp_path), SAVED.parent / run / "checkpoint-5"
    trainer.add_callback(opened := Opened(trainer))
    trainer.train(str(checkpoint))

    saved = load_file(next(checkpoint.glob("*model.safetensors" if "value" not in run else "adapter_model.*")))
    policys = {name.replace(".default", ""): x for name, x in opened.weights.items() if "value_head" not in name}
    assert policys and all(torch.equal(weight, saved[name]) for name, weight in policys.items())
    assert_same_weights(opened.optimizer, torch.load(checkpoint / "optimizer.pt")["state"])
    critic_files = [path.name for path in checkpoint.glob("value_*.safetensors")]
    assert len(critic_files) == (trainer.args.advantage_estimator == "gae")
    for name in critic_files:
        assert_same_weights(load_file(tmp_path / name), load_file(checkpoint / name))
    assert torch.equal(opened.advantages, load_file(checkpoint / "rollout_0.safetensors")["advantages"])
    assert (opened.step, trainer.state.global_step) == (5, 12)
    assert all(not torch.equal(weight, opened.weights[name]) for name, weight in trained_weights(trainer).items())
    assert caplog.text.count("today's rules") == run.startswith(("format_1", "format_2"))


@pytest.mark.parametrize("run", [run for run in RUNS if run != "format_2/groups"])
def test_a_run_that_no_new_rule_touches_resumes_to_the_weights_that_its_release_reached(tmp_path, run):
    """The run with groups is not among them: its minibatches now hold whole groups."""
    trainer = RUNS[run](tmp_path)
    trainer.train(str(SAVED.parent / run / "checkpoint-5"))
    assert_same_weights(trained_weights(trainer), load_file(SAVED.parent / run / "final.safetensors"), atol=1e-5)


def as_if_saved_in_format_2(checkpoint, **fixed):
    marker = json.loads((checkpoint / "checkpoint.json").read_text())
    del marker["fixed"]["the number of prompts"]
    marker |= {"format_version": 2, "began_in_format": 2, "fixed": marker["fixed"] | fixed}
    (checkpoint / "checkpoint.json").write_text(json.dumps(marker))
    return str(checkpoint)


def test_an_earlier_rollout_that_is_less_than_a_minibatch_is_finished_and_the_next_is_a_whole_one(tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 1, "max_steps": 1}
    make_trainer(tmp_path / "first", num_rollouts=32, per_device_train_batch_size=32, **saving).train()
    checkpoint = as_if_saved_in_format_2(tmp_path / "first/checkpoint-1", **{"the minibatch size": 40})

    trainer, sizes = make_trainer(tmp_path / "second", num_rollouts=None, per_device_train_batch_size=40), []
    trainer.policy_loss = lambda logprobs, batch: sizes.append((trainer.state.global_step, len(batch))) or -logprobs
    trainer.args.max_steps = 3
    trainer.train(checkpoint)
    assert dict(sizes) == {1: 32, 2: 40}


def test_an_earlier_run_whose_prompts_were_cut_in_another_way_resumes_on_as_many_prompts(tmp_path):
    make_trainer(tmp_path / "first", save_strategy="steps", save_steps=1, max_steps=1).train()
    checkpoint = as_if_saved_in_format_2(tmp_path / "first/checkpoint-1", train_dataset="5 prompts with hash 0123")
    assert make_trainer(tmp_path / "second", max_steps=2).train(checkpoint).global_step == 2
    with pytest.raises(ValueError, match="the number of prompts was 5 and is 4"):
        make_trainer(tmp_path / "third", prompts=PROMPTS[:4]).train(checkpoint)


@pytest.mark.parametrize("name, kind", [("ppo", PPOConfig), ("dpo", DPOConfig)])
def test_a_releases_pickled_settings_still_load(name, kind):
    args = torch.load(SAVED.with_name("format_2") / f"{name}_training_args.bin", weights_only=False)
    assert type(args) is kind and args.learning_rate == 0.25


def test_a_run_that_began_in_format_1_goes_on_with_its_value_head_clipped_apart(tmp_path):
    def gradient_norm(began_in_format):
        folder = shutil.copytree(SAVED / "whole/checkpoint-5", tmp_path / str(began_in_format) / "checkpoint-5")
        marker = json.loads((folder / "checkpoint.json").read_text()) | {"began_in_format": began_in_format}
        (folder / "checkpoint.json").write_text(json.dumps(marker))
        (trainer := trainer_of_format_1(folder.parent, "whole", max_grad_norm=0.01, max_steps=6)).train(True)
        return logged(trainer, "grad_norm")[-1]

    assert gradient_norm(1) == gradient_norm(3)


def sample_into(folder, *more):
    """The run that made each release's `sample`, which was stopped after the first of its two prompts."""
    (folder / "prompts.csv").write_text("prompt,ground_truth\nthe film,1\na story,2\n")
    flags = f"--model_name_or_path {SAVED}/whole/checkpoint-5 --dataset {folder}/prompts.csv"
    flags += f" --output_dir {folder}/sample --num_generations 2 --num_rollouts 2 --max_completion_length 4"
    cli.main(["sample", *flags.split(), *more])
    return (folder / "sample/samples.jsonl").read_text()


@pytest.mark.parametrize("release", ["format_2", "format_4"])
def test_a_saved_sample_run_goes_on_after_its_last_prompt(tmp_path, release):
    begun = shutil.copytree(SAVED.with_name(release) / "sample", tmp_path / "sample") / "samples.jsonl"
    earlier, whole = begun.read_text(), sample_into(tmp_path, "--resume_from_checkpoint", "true")
    assert whole.startswith(earlier) and [json.loads(line)["row"] for line in whole.splitlines()] == [0, 0, 1, 1]


def test_a_saved_report_gives_its_curves_and_samples():
    report = read_report(SAVED.with_name("format_2") / "report")
    assert [len(report.samples[name].episodes) for name in ("Before", "After")] == [1, 1]
    assert report.samples["After"].episodes[0].prompt == "the film" and "polyline" in report._repr_html_()


def warm_up_in(folder):
    """The call that made format_2/warm_up/warm_up.json."""
    script = RecipeArguments(model_name_or_path="tests/saved/format_1/whole/checkpoint-5")
    return warm_up(script, PPOConfig(str(folder)), [{"prompt": "the film", "completion": " is"}])


def test_a_saved_warm_up_is_not_done_again(tmp_path):
    shutil.copytree(SAVED.with_name("format_2") / "warm_up", tmp_path / "warm_up")
    assert os.listdir(warm_up_in(tmp_path).model_name_or_path) == ["warm_up.json"]


def test_a_run_that_trls_trainer_began_in_format_3_goes_on_with_its_weights_and_optimiser(tmp_path):
    saved = SAVED.parent / "format_3" / "trl_grpo"
    shutil.copytree(SAVED / "base", tmp_path / "base")
    byte_tokenizer().save_pretrained(tmp_path / "base")
    flags = f"""rl_math --algorithm grpo --model_name_or_path {tmp_path}/base --dataset {saved}/sums.jsonl
        --reward_funcs {saved}/checks.py:odd_characters --max_completion_length 4 --num_generations 4 --num_iterations 2
        --beta 0.1 --max_steps 5 --save_steps 5 --resume_from_checkpoint {saved}/checkpoint-3""".split()
    cli.main([*flags, "--learning_rate", "1e-9", "--output_dir", str(tmp_path / "run")])
    expected = load_file(saved / "checkpoint-3/model.safetensors")
    assert_same_weights(load_file(tmp_path / "run/model.safetensors"), expected, atol=1e-7)
    assert torch.load(tmp_path / "run/checkpoint-5/optimizer.pt")["state"][0]["step"] == 5

    with pytest.raises(SystemExit):  # other rows
        cli.main([*flags, "--eval_share", "0.4", "--output_dir", str(tmp_path / "other")])
