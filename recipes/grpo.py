"""GRPO, with the flags and YAML of `trl grpo`. See docs/grpo.md."""

import sys
from dataclasses import dataclass, field
from typing import Any

import trl.rewards
from datasets import load_dataset
from trl import DatasetMixtureConfig, ScriptArguments, get_dataset

from hf_rlhf_ext import GRPOConfig, GRPOTrainer
from hf_rlhf_ext.scripting import RewardArguments, parse_arguments, run, train_and_save, write_summary

overlong = trl.rewards.get_soft_overlong_punishment(max_completion_len=1280, soft_punish_cache=256)
TRL_REWARDS = {name: f"trl.rewards:{name}" for name in trl.rewards.__all__ if name.endswith("_reward")}
TRL_REWARDS["get_soft_overlong_punishment"] = "hf_rlhf_ext.recipes.grpo:overlong"


@dataclass
class Arguments(RewardArguments, ScriptArguments):
    model_name_or_path: str = field(default="", metadata={"help": "A Hub id or a folder."})
    datasets: list[Any] | None = field(default=None, metadata={"help": "TRL's mixture of datasets, in a YAML file."})
    streaming: bool = field(default=False, metadata={"help": "Read that mixture as a stream."})
    test_split_size: float | None = field(default=None, metadata={"help": "The share of it to hold out."})

    def __post_init__(self) -> None:
        super().__post_init__()
        has_reward = self.reward_funcs or self.reward_model_name_or_path or self.text_environment
        if not self.model_name_or_path or not has_reward:
            raise ValueError("Give --model_name_or_path, and --reward_funcs or --reward_model_name_or_path.")
        if sum(map(bool, (self.dataset_name, self.datasets, self.dataset))) not in (1, int(not self.text_environment)):
            raise ValueError("Give one of --dataset_name, --dataset, and datasets in a --config file.")
        if self.ignore_bias_buffers:
            raise ValueError("ignore_bias_buffers is not supported here.")

    def load_rewards(self) -> list[Any]:
        """As under TRL, reward models come first."""
        sys.path.insert(0, "")
        models, functions = self.reward_model_name_or_path or [], self.reward_funcs or []
        self.reward_funcs = [TRL_REWARDS.get(name, name) for name in functions]
        if self.dense_by:
            self.dense_by = self.dense_by[len(models) :] + self.dense_by[: len(models)]
        rewards = super().load_rewards()
        return rewards[len(functions) :] + rewards[: len(functions)]

    def load_splits(self, seed: int) -> Any:
        if self.dataset:
            return {self.dataset_train_split: self.load_prompts(self.dataset, seed)}
        if self.dataset_name:
            return load_dataset(self.dataset_name, name=self.dataset_config, streaming=self.dataset_streaming)
        if not self.datasets:
            return dict.fromkeys(
                [self.dataset_train_split, self.dataset_test_split], self.load_prompts(None, seed, 256)
            )
        return get_dataset(DatasetMixtureConfig(self.datasets, self.streaming, self.test_split_size))


def main(argv: list[str] | None = None) -> None:
    script, config = parse_arguments(Arguments, GRPOConfig, argv, name="grpo")
    rewards, splits = script.load_rewards(), script.load_splits(config.seed)
    environment = script.load_text_environment()
    names = [script.dataset_train_split, *[script.dataset_test_split] * (config.eval_strategy != "no")]
    if missing := [name for name in names if name not in splits]:
        raise ValueError(f"The data has no split {missing[0]!r}; it has {', '.join(splits)}.")
    model, tokenizer = script.load_for(config)
    rows, eval_rows = splits[names[0]], splits[names[1]] if names[1:] else None
    trainer = GRPOTrainer(model, rewards, config, rows, eval_rows, tokenizer, text_environment=environment)
    train_and_save(trainer, script)
    write_summary(script, config)


if __name__ == "__main__":
    run(main)
