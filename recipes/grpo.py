"""GRPO on your prompts with your rewards, with the flags and YAML of `trl grpo`. See docs/grpo.md."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import trl.rewards
from datasets import Dataset, load_dataset
from trl import DatasetMixtureConfig, ScriptArguments, get_dataset

from hf_rlhf_ext import GRPOConfig, GRPOTrainer
from hf_rlhf_ext.scripting import RewardArguments, parse_arguments, run, train_and_save, write_summary

# `trl grpo` knows these rewards by their bare names.
overlong = trl.rewards.get_soft_overlong_punishment(max_completion_len=1280, soft_punish_cache=256)
TRL_REWARDS = {name: f"trl.rewards:{name}" for name in trl.rewards.__all__ if name.endswith("_reward")}
TRL_REWARDS["get_soft_overlong_punishment"] = "hf_rlhf_ext.recipes.grpo:overlong"
ENVIRONMENT_TASKS = 256
"""The size of each split, where a text environment sets the tasks and there is no dataset."""


def main(argv: list[str] | None = None) -> None:
    trainer, script = build_trainer(argv)
    train_and_save(trainer, script)
    write_summary(script, trainer.args)


def build_trainer(argv: list[str] | None) -> tuple[GRPOTrainer, "Arguments"]:
    """`hf-rlhf-ext check` calls this too."""
    script, config = parse_arguments(Arguments, GRPOConfig, argv, name="grpo")
    rewards = script.load_rewards()
    splits = script.load_splits(config.seed)
    environment = script.load_text_environment()
    train_rows = pick_split(splits, script.dataset_train_split)
    eval_rows = None if config.eval_strategy == "no" else pick_split(splits, script.dataset_test_split)

    model, tokenizer = script.load_for(config)
    return GRPOTrainer(model, rewards, config, train_rows, eval_rows, tokenizer, text_environment=environment), script


@dataclass
class Arguments(RewardArguments, ScriptArguments):
    model_name_or_path: str = field(default="", metadata={"help": "A Hub id or a folder."})
    datasets: list[Any] | None = field(default=None, metadata={"help": "TRL's mixture of datasets, in a YAML file."})
    streaming: bool = field(default=False, metadata={"help": "Read the mixture of datasets as a stream."})
    test_split_size: float | None = field(default=None, metadata={"help": "The fraction of the mixture to hold out."})

    def __post_init__(self) -> None:
        super().__post_init__()
        has_reward = self.reward_funcs or self.reward_model_name_or_path or self.text_environment
        if not self.model_name_or_path or not has_reward:
            raise ValueError("Give --model_name_or_path, and --reward_funcs or --reward_model_name_or_path.")
        sources = [source for source in (self.dataset_name, self.datasets, self.dataset) if source]
        if len(sources) > 1 or not (sources or self.text_environment):
            raise ValueError("Give one of --dataset_name, --dataset, and datasets in a --config file.")
        if self.ignore_bias_buffers:
            raise ValueError("ignore_bias_buffers is not supported here.")

    def load_rewards(self) -> list[Any]:
        """As under TRL, the reward models come first. The base class puts them last, so the order is turned twice."""
        sys.path.insert(0, "")  # `trl grpo` finds a reward's module in the current folder.
        models = self.reward_model_name_or_path or []
        functions = self.reward_funcs or []
        self.reward_funcs = [TRL_REWARDS.get(name, name) for name in functions]
        if self.dense_by:
            self.dense_by = self.dense_by[len(models) :] + self.dense_by[: len(models)]
        rewards = super().load_rewards()
        return rewards[len(functions) :] + rewards[: len(functions)]

    def load_splits(self, seed: int) -> Mapping[str, Dataset]:
        """The data's splits, by their names."""
        if self.dataset:
            return {self.dataset_train_split: self.load_prompts(self.dataset, seed)}
        if self.dataset_name:
            return load_dataset(self.dataset_name, name=self.dataset_config, streaming=self.dataset_streaming)
        if self.datasets:
            return get_dataset(DatasetMixtureConfig(self.datasets, self.streaming, self.test_split_size))
        tasks = self.load_prompts(None, seed, ENVIRONMENT_TASKS)
        return {self.dataset_train_split: tasks, self.dataset_test_split: tasks}


def pick_split(splits: Mapping[str, Dataset], name: str) -> Dataset:
    if name not in splits:
        raise ValueError(f"The data has no split {name!r}; it has {', '.join(splits)}.")
    return splits[name]


if __name__ == "__main__":
    run(main)
