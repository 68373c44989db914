"""Work saved by a release must open in every later one. The files in tests/saved are never changed or made again."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from datasets import IterableDataset
from peft import LoraConfig
from safetensors.torch import load_file

from hf_rlhf_ext import DPOConfig, GRPOConfig, GRPOTrainer, PPOConfig, cli, load_model
from hf_rlhf_ext.scripting import RecipeArguments, read_report, warm_up
from tests.tiny import byte_tokenizer
from tests.tiny_ppo import assert_same_weights, logged, make_trainer, numbered, one_in_three, weights

SAVED = Path(__file__).parents[1] / "saved" / "format_1"


def trainer_of_format_1(folder, kind, **settings):
    """The run that made them: checkpoint-5 lies in the middle of its second rollout."""
    extra = {"peft_config": LoraConfig(r=2)} if kind == "lora" else {}
    fixed = {"max_steps": 12, "num_layers_unfrozen": 1, "kl_target": 0.01, "kl_horizon": 16, "scale_rewards": "running"}
    return make_trainer(folder, load_model(SAVED / "base"), adam_epsilon=1e-3, trainer=extra, **fixed | settings)


def trained_weights(trainer):
    trained = {name for name, parameter in trainer.model.named_parameters() if parameter.requires_grad}
    return {name: tensor for name, tensor in weights(trainer).items() if name in trained}


@pytest.mark.parametrize("kind", ["whole", "lora"])
def test_a_checkpoint_of_format_1_resumes_to_the_weights_that_its_release_reached(tmp_path, kind):
    trainer = trainer_of_format_1(tmp_path, kind)
    trainer.train(str(SAVED / kind / "checkpoint-5"))
    assert_same_weights(trained_weights(trainer), load_file(SAVED / kind / "final.safetensors"), atol=1e-5)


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


@pytest.mark.parametrize("kind", KINDS_OF_FORMAT_2)
def test_a_checkpoint_of_format_2_resumes_to_the_weights_that_were_then_reached(tmp_path, kind):
    trainer, saved = trainer_of_format_2(tmp_path, kind), SAVED.with_name("format_2") / kind
    trainer.train(str(saved / "checkpoint-5"))
    assert_same_weights(trained_weights(trainer), load_file(saved / "final.safetensors"), atol=1e-5)


def trainer_of_format_3(folder, **settings):
    """A shuffled stream, refilled groups, a reach, and the reference's log-probs in an unfinished rollout."""
    fixed = {"max_steps": 12, "num_generations": 2, "per_device_train_batch_size": 4, "generation_batch_size": 8}
    fixed |= {"num_iterations": 2, "beta": 0.1, "refill_groups": 2, "reward_reach": ["part"], "num_layers_unfrozen": 1}
    fixed |= {"max_completion_length": 6, "learning_rate": 1e-3, "adam_epsilon": 1e-3, "disable_tqdm": True}
    config, stream = GRPOConfig(str(folder), use_cpu=True, **fixed | settings), IterableDataset.from_generator(numbered)
    return GRPOTrainer(load_model(SAVED / "base"), one_in_three, config, stream, None, byte_tokenizer())


def test_a_checkpoint_of_format_3_resumes_to_the_weights_that_were_then_reached(tmp_path):
    trainer, saved = trainer_of_format_3(tmp_path), SAVED.with_name("format_3") / "stream"
    trainer.train(str(saved / "checkpoint-5"))
    assert_same_weights(trained_weights(trainer), load_file(saved / "final.safetensors"), atol=1e-5)


def test_an_earlier_run_keeps_a_rollout_that_is_less_than_its_minibatch_and_its_cut_of_long_chats(tmp_path):
    def run(folder, **settings):
        rows = [{"prompt": [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "so " * 9}]}]
        sizes = {"per_device_train_batch_size": 40, "max_prompt_length": 12, "max_steps": 3, "prompts": rows}
        return make_trainer(folder, save_strategy="steps", save_steps=1, **sizes | settings)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hf_rlhf_ext.rl.trainer.began_before_format_3", lambda marker: True)
        (first := run(tmp_path / "first", num_rollouts=32)).train()
    marker = tmp_path / "first/checkpoint-1/checkpoint.json"
    marker.write_text(json.dumps(json.loads(marker.read_text()) | {"began_in_format": 2}))
    (second := run(tmp_path / "second", num_rollouts=None)).train(str(marker.parent))
    assert_same_weights(weights(second), weights(first))


@pytest.mark.parametrize("name, kind", [("ppo", PPOConfig), ("dpo", DPOConfig)])
def test_a_releases_pickled_settings_still_load(name, kind):
    args = torch.load(SAVED.with_name("format_2") / f"{name}_training_args.bin", weights_only=False)
    assert type(args) is kind and args.learning_rate == 0.25


def test_a_run_that_began_in_format_1_goes_on_clipping_the_head_together_with_the_policy(tmp_path):
    def resumed(marker):
        folder = shutil.copytree(SAVED / "whole/checkpoint-5", tmp_path / str(len(marker)) / "checkpoint-5")
        (path := folder / "checkpoint.json").write_text(json.dumps(json.loads(path.read_text()) | marker))
        (trainer := trainer_of_format_1(folder.parent, "whole", max_grad_norm=0.01, max_steps=6)).train(True)
        return logged(trainer, "grad_norm")[-1]

    assert resumed({}) > resumed({"began_in_format": 2}) + 1e-3


def sample_into(folder, *more):
    """The run that made format_2/sample, which was stopped after the first of its two prompts."""
    (folder / "prompts.csv").write_text("prompt,ground_truth\nthe film,1\na story,2\n")
    flags = f"--model_name_or_path {SAVED}/whole/checkpoint-5 --dataset {folder}/prompts.csv"
    flags += f" --output_dir {folder}/sample --num_generations 2 --num_rollouts 2 --max_completion_length 4"
    cli.main(["sample", *flags.split(), *more])
    return (folder / "sample/samples.jsonl").read_text()


def test_a_saved_sample_run_goes_on_after_its_last_prompt(tmp_path):
    begun = shutil.copytree(SAVED.with_name("format_2") / "sample", tmp_path / "sample") / "samples.jsonl"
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
