"""GRPO on your prompts with your rewards, with the flags and YAML of `trl grpo`. See docs/grpo.md."""

import sys
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import trl.rewards
from datasets import Dataset, load_dataset
from trl import DatasetMixtureConfig, ScriptArguments, get_dataset

from hf_rlhf_ext import GRPOConfig, GRPOTrainer, PPOConfig, split_rows
from hf_rlhf_ext.scripting import RewardArguments, parse_arguments, run, train_and_save, write_results

# `trl grpo` knows these rewards by their bare names.
overlong = trl.rewards.get_soft_overlong_punishment(max_completion_len=1280, soft_punish_cache=256)
TRL_REWARDS = {name: f"trl.rewards:{name}" for name in trl.rewards.__all__ if name.endswith("_reward")}
TRL_REWARDS["get_soft_overlong_punishment"] = "hf_rlhf_ext.recipes.grpo:overlong"
ENVIRONMENT_TASKS = 256
"""The size of each split, where a text environment sets the tasks and there is no dataset."""


def main(argv: list[str] | None = None) -> None:
    trainer, script = build_trainer(argv)
    train_and_save(trainer, script)
    write_results(trainer, script)


def build_trainer(argv: list[str] | None) -> tuple[GRPOTrainer, "Arguments"]:
    """`hf-rlhf-ext check` calls this too."""
    script, config = parse_arguments(Arguments, GRPOConfig, argv, name="grpo", defaults_for=defaults_for)
    return GRPOTrainer(**script.trainer_arguments(config)), script


def defaults_for(given: Namespace) -> dict[str, Any]:
    """Where the only evaluation is the one that ends the run, one completion for each prompt is enough."""
    return {"num_generations_eval": 1} if given.eval_strategy == "no" else {}


@dataclass
class Arguments(RewardArguments, ScriptArguments):
    model_name_or_path: str = field(default="", metadata={"help": "A Hub id or a folder."})
    datasets: list[Any] | None = field(default=None, metadata={"help": "TRL's mixture of datasets, in a YAML file."})
    streaming: bool = field(default=False, metadata={"help": "Read the mixture of datasets as a stream."})
    test_split_size: float | None = field(default=None, metadata={"help": "The fraction of the mixture to hold out."})
    eval_dataset: list[str] | None = field(
        default=None, metadata={"help": "Prompts to evaluate on. By default, the data's test split if it has one."}
    )
    eval_share: float = field(
        default=0.0, metadata={"help": "The fraction of the training rows to hold out, in place of a test split."}
    )
    eval_size: int = field(
        default=256, metadata={"help": "The most rows to hold out, or to measure on if eval_strategy is no."}
    )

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
        if not 0 <= self.eval_share < 1 or self.eval_size < 1:
            raise ValueError("--eval_share must be at least 0 and below 1, and --eval_size be 1 or more.")
        if self.eval_share and (self.eval_dataset or self.streaming or self.dataset_streaming):
            raise ValueError("--eval_share does not go with --eval_dataset, nor with a stream.")

    def trainer_arguments(self, config: PPOConfig) -> dict[str, Any]:
        """Load all that the trainer is made from. The model comes last, so that a mistake shows before its download."""
        rewards = self.load_rewards()
        environment = self.load_text_environment()
        train_rows, eval_rows = self.load_rows(config)
        model, tokenizer = self.load_for(config)
        return {
            "model": model,
            "reward_funcs": rewards,
            "args": config,
            "train_dataset": train_rows,
            "eval_dataset": eval_rows,
            "processing_class": tokenizer,
            "text_environment": environment,
        }

    def dataset_names(self) -> list[str]:
        if self.dataset_name:
            return [self.dataset_name]
        mixture = DatasetMixtureConfig(self.datasets or []).datasets
        return [source.path for source in mixture] or super().dataset_names()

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

    def load_rows(self, config: PPOConfig) -> tuple[Any, Any]:
        """The rows to train on, and those to evaluate on or None. As in TRL, none is held out by default."""
        splits = self.load_splits(config.seed)
        train_rows = pick_split(splits, self.dataset_train_split)
        if self.eval_dataset:
            return train_rows, self.load_prompts(self.eval_dataset, config.seed)
        if self.eval_share:
            held_out = max(min(self.eval_size, round(self.eval_share * len(train_rows))), 1)
            parts = split_rows(train_rows, len(train_rows) - held_out, held_out, 0, seed=config.seed)
            return parts["train"], parts["eval"]
        if config.eval_strategy != "no":
            return train_rows, pick_split(splits, self.dataset_test_split)
        if self.dataset_test_split in splits and self.dataset_test_split != self.dataset_train_split:
            return train_rows, list(islice(splits[self.dataset_test_split], self.eval_size)) or None
        return train_rows, None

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
