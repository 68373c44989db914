"""Reinforcement learning on your prompts with your rewards. With no arguments, on sums. See docs/recipes.md."""

import re
from argparse import Namespace
from dataclasses import dataclass, field
from typing import Any

from datasets import Dataset

from hf_rlhf_ext import PPOConfig, PPOTrainer, split_rows
from hf_rlhf_ext.scripting import RewardArguments, parse_arguments, run, train_and_save, write_results

DEFAULTS = {
    "model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "max_completion_length": 256,
    "num_generations_eval": 1,
}
FOR_SUMS = {
    "system_prompt": "Be brief.",
    "total_episodes": 768,
    "advantage_estimator": "grpo",
    "num_generations": 8,
    "num_rollouts": 64,
    "per_device_train_batch_size": 32,
    "num_ppo_epochs": 1,
    "max_completion_length": 28,
    "temperature": 0.7,
    "kl_coef": 0.01,
    "learning_rate": 1e-4,
    "num_layers_unfrozen": 8,
    "logging_steps": 2,
}


def main(argv: list[str] | None = None) -> None:
    trainer, script = build_trainer(argv)
    train_and_save(trainer, script)
    write_results(trainer, script)


def build_trainer(argv: list[str] | None) -> tuple[PPOTrainer, "Arguments"]:
    """`hf-rlhf-ext check` calls this too."""
    script, config = parse_arguments(
        Arguments, PPOConfig, argv, name="ppo", defaults=DEFAULTS, defaults_for=defaults_for
    )
    environment = script.load_text_environment()
    rewards = script.load_rewards()
    if not rewards and not environment:
        rewards = [right_sum]
    train_rows, eval_rows = script.load_splits(config.seed)

    model, tokenizer = script.load_for(config)
    trainer = PPOTrainer(
        model,
        rewards,
        config,
        train_rows,
        eval_rows,
        tokenizer,
        value_model=script.value_model_name_or_path,
        ref_model=script.ref_model_name_or_path,
        text_environment=environment,
    )
    return trainer, script


@dataclass
class Arguments(RewardArguments):
    value_model_name_or_path: str | None = field(
        default=None, metadata={"help": "A separate model as the critic, in place of a value head on the policy."}
    )
    ref_model_name_or_path: str | None = field(
        default=None, metadata={"help": "The reference for the KL penalty. By default, the model as it starts."}
    )
    eval_dataset: list[str] | None = field(
        default=None, metadata={"help": "Prompts to evaluate on. By default, some rows are held out."}
    )
    eval_share: float = field(default=0.1, metadata={"help": "The fraction of the rows to hold out."})
    eval_size: int = field(default=256, metadata={"help": "The most rows to hold out."})

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dataset and not (self.reward_funcs or self.reward_model_name_or_path or self.text_environment):
            raise ValueError("Name a reward: --reward_funcs file.py:name, or --reward_model_name_or_path.")
        if not 0 < self.eval_share < 1 or self.eval_size < 1:
            raise ValueError("--eval_share must lie between 0 and 1, and --eval_size be 1 or more.")

    def load_splits(self, seed: int) -> tuple[Dataset, Dataset]:
        """The prompts to train on, and those to evaluate on."""
        environment_sets_tasks = self.text_environment and not self.dataset
        if environment_sets_tasks:
            rows = self.load_prompts(None, seed, self.eval_size)
        else:
            rows = self.load_prompts(self.dataset or sums(), seed)
        if self.eval_dataset:
            return rows, self.load_prompts(self.eval_dataset, seed)
        if environment_sets_tasks:
            return rows, rows  # Evaluation gives the environment other seeds, and so gets tasks of its own.
        held_out = max(min(self.eval_size, round(self.eval_share * len(rows))), 1)
        parts = split_rows(rows, len(rows) - held_out, held_out, 0, seed=seed)
        return parts["train"], parts["eval"]


def defaults_for(given: Namespace) -> dict[str, Any]:
    if given.dataset:
        return {}
    return {"total_episodes": 1024} if given.text_environment else FOR_SUMS


def sums() -> Dataset:
    """Sums of two two-digit numbers. Each comes in one order, so b + a is never held out while a + b is trained."""
    pairs = [(a, b) for a in range(10, 100) for b in range(a, 100)]
    return Dataset.from_list([{"question": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in pairs])


def right_sum(completion_texts: list[str], answer: list[str], finished: list[bool]) -> list[float]:
    """1 for a completion that ends, and whose last number is the answer."""
    rewards = []
    for text, gold, has_ended in zip(completion_texts, answer, finished, strict=True):
        numbers = re.findall(r"-?\d+(?:[.,]\d+)*", text)
        rewards.append(float(has_ended and numbers[-1:] == [gold]))
    return rewards


if __name__ == "__main__":
    run(main)
