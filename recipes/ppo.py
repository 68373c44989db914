"""Reinforcement learning on your prompts with your rewards. With no arguments, on sums. See docs/recipes.md."""

import re
import tempfile
from dataclasses import dataclass, field
from typing import Any

from datasets import Dataset

from hf_rlhf_ext import PPOConfig, PPOTrainer, split_rows
from hf_rlhf_ext.scripting import RewardArguments, check_rewards, parse_arguments, run, train_and_save, write_results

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


@dataclass
class Arguments(RewardArguments):
    value_model_name_or_path: str | None = field(default=None, metadata={"help": "A critic of its own, for gae."})
    ref_model_name_or_path: str | None = field(default=None, metadata={"help": "For the KL penalty to hold on to."})
    eval_dataset: list[str] | None = field(default=None, metadata={"help": "By default, some rows are held out."})
    eval_share: float = field(default=0.1, metadata={"help": "The share of the rows to hold out."})
    eval_size: int = field(default=256, metadata={"help": "The most rows to hold out."})

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dataset and not (self.reward_funcs or self.reward_model_name_or_path or self.text_environment):
            raise ValueError("Name a reward: --reward_funcs file.py:name, or --reward_model_name_or_path.")
        if not 0 < self.eval_share < 1 or self.eval_size < 1:
            raise ValueError("--eval_share must lie between 0 and 1, and --eval_size be 1 or more.")


def sums() -> Dataset:
    pairs = [(a, b) for a in range(10, 100) for b in range(a, 100)]  # so b + a is never held out while a + b is trained
    return Dataset.from_list([{"question": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in pairs])


def right_sum(completion_texts: list[str], answer: list[str], finished: list[bool]) -> list[float]:
    """1 for a completion that ends, and whose last number is the answer."""
    last = [re.findall(r"-?\d+(?:[.,]\d+)*", text)[-1:] for text in completion_texts]
    return [float(ended and found == [gold]) for found, gold, ended in zip(last, answer, finished, strict=True)]


def defaults_for(given: Any) -> dict[str, Any]:
    if given.dataset:
        return {}
    return {"total_episodes": 1024} if given.text_environment else FOR_SUMS


def set_up(argv: list[str] | None) -> tuple[PPOTrainer, Arguments]:
    script, config = parse_arguments(
        Arguments, PPOConfig, argv, name="ppo", defaults=DEFAULTS, defaults_for=defaults_for
    )
    environment = script.load_text_environment()
    rewards = script.load_rewards() or ([] if environment else [right_sum])
    rows = script.load_prompts(script.dataset or (None if environment else sums()), config.seed, script.eval_size)
    if script.eval_dataset:
        eval_rows = script.load_prompts(script.eval_dataset, config.seed)
    elif environment and not script.dataset:
        eval_rows = rows  # evaluation has tasks of its own, by their seeds
    else:
        held_out = max(min(script.eval_size, round(script.eval_share * len(rows))), 1)
        rows, eval_rows, _ = split_rows(rows, len(rows) - held_out, held_out, 0, seed=config.seed).values()

    model, tokenizer = script.load_for(config)
    others: Any = {"value_model": script.value_model_name_or_path, "ref_model": script.ref_model_name_or_path}
    trainer = PPOTrainer(model, rewards, config, rows, eval_rows, tokenizer, text_environment=environment, **others)
    return trainer, script


def main(argv: list[str] | None = None) -> None:
    trainer, script = set_up(argv)
    train_and_save(trainer, script)
    write_results(trainer, script)


def check(argv: list[str]) -> None:
    """`hf-rlhf-ext check`. It leaves no folder, and touches none that the flags name."""
    with tempfile.TemporaryDirectory() as folder:
        check_rewards(set_up([*argv, "--output_dir", folder, "--resume_from_checkpoint", "false"])[0])


if __name__ == "__main__":
    run(main)
