"""Reinforcement learning on problems whose answers can be checked. See docs/checked-answers.md."""

import ast
from argparse import Namespace
from dataclasses import dataclass, field
from typing import Any

from datasets import Dataset

from hf_rlhf_ext import GRPOConfig, GRPOTrainer, PPOConfig, PPOTrainer, balance_difficulty, load_rows, split_rows
from hf_rlhf_ext.rewards import StepModel
from hf_rlhf_ext.scripting import (
    RecipeArguments,
    load_rewards,
    parse_arguments,
    run,
    train_and_save,
    write_card,
    write_report,
    write_summary,
)

CONFIGS = {"ppo": PPOConfig, "grpo": GRPOConfig}
TRAINERS = {"ppo": PPOTrainer, "grpo": GRPOTrainer}
DEFAULTS = {"model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct", "max_completion_length": 256}
FOR_COUNTING = {  # The defaults for the built-in task. Each of its answers is one token of GPT-2's.
    "model_name_or_path": "distilbert/distilgpt2",
    "max_completion_length": 1,
    "logging_steps": 4,
    "per_device_train_batch_size": 64,
    "activation_checkpointing": False,
    "max_steps": 24,
}
FOR_COUNTING_WITH: dict[str, dict[str, Any]] = {
    "ppo": {"learning_rate": 2e-4, "num_layers_unfrozen": 2, "num_rollouts": 64, "num_ppo_epochs": 1},
    "grpo": {"learning_rate": 5e-5, "max_steps": 12},
}


def main(argv: list[str] | None = None) -> None:
    script, config = parse_arguments(
        Arguments, lambda script: CONFIGS[script.algorithm], argv, name="rl_math", defaults_for=defaults_for
    )
    if script.dataset:
        rows = load_rows(script.dataset, kind="prompt", seed=config.seed)
        rewards: list[Any] = load_rewards(script.reward_funcs or ["MathAnswer"])
    else:
        rows = counting_rows()
        rewards = load_rewards(script.reward_funcs or []) or [same_number]
    answer_check = rewards[0]
    if hasattr(answer_check, "check_dataset"):
        answer_check.check_dataset(rows)  # before any model is loaded
    if script.step_model:
        rewards.append(StepModel(script.step_model, reduce=script.step_reduce))

    held_out = max(min(script.eval_size, int(script.eval_share * len(rows))), 1)
    train_rows, eval_rows, _ = split_rows(rows, len(rows) - held_out, held_out, 0, seed=config.seed).values()
    if script.difficulty_balance:
        train_rows = balance_difficulty(train_rows, read_ranges(script.difficulty_balance))

    model, tokenizer = script.load_for(config)
    trainer = TRAINERS[script.algorithm](model, rewards, config, train_rows, eval_rows, tokenizer)
    train_and_save(trainer, script)

    samples_before = trainer.sample(reference=True)
    samples_after = trainer.sample()
    write_report(trainer, before=samples_before, after=samples_after)
    before = with_accuracy(samples_before.summary(), answer_check)
    after = with_accuracy(samples_after.summary(), answer_check)
    write_summary(script, trainer.args, before=before, after=after)
    write_card(trainer)
    shown = " -> ".join(f"{metrics['accuracy']:.3f}" for metrics in (before, after) if metrics["accuracy"] is not None)
    trainer.accelerator.print(f"Accuracy on {len(eval_rows)} held-out rows: {shown}")


@dataclass
class Arguments(RecipeArguments):
    algorithm: str = field(default="ppo", metadata={"choices": ["ppo", "grpo"], "help": "Which trainer to use."})
    reward_funcs: list[str] | None = field(
        default=None,
        metadata={
            "help": "Reward functions as file.py:name, in place of MathAnswer. The first gives the accuracy.",
            "action": "extend",
        },
    )
    step_model: str | None = field(default=None, metadata={"help": "A value model, to reward each step as well."})
    step_reduce: str = field(
        default="min", metadata={"choices": ["min", "product"], "help": "How the values of the steps are combined."}
    )
    difficulty_balance: str | None = field(
        default=None, metadata={"help": "Repeat rows by their pass_rate, as in '[((0, 0.2), 6), ((0.2, 1), 1)]'."}
    )
    eval_share: float = field(default=0.2, metadata={"help": "The fraction of the rows to hold out."})
    eval_size: int = field(default=128, metadata={"help": "The most rows to hold out."})

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.reward_funcs, str):  # YAML and JSON may give one value in place of a list.
            self.reward_funcs = [self.reward_funcs]
        if self.algorithm not in CONFIGS:
            raise ValueError(f"--algorithm is {self.algorithm!r}; it must be ppo or grpo.")
        if not 0 < self.eval_share < 1 or self.eval_size < 1:
            raise ValueError("--eval_share must lie between 0 and 1, and --eval_size be 1 or more.")


def defaults_for(given: Namespace) -> dict[str, Any]:
    defaults = DEFAULTS if given.dataset else FOR_COUNTING | FOR_COUNTING_WITH[given.algorithm]
    if given.algorithm == "grpo":
        defaults = defaults | {"num_generations_eval": 1}
    return defaults


def with_accuracy(metrics: dict[str, Any], answer_check: object) -> dict[str, Any]:
    """`metrics`, with the mean score of the first reward as `accuracy`."""
    name = getattr(answer_check, "__name__", type(answer_check).__name__)
    # Rewards that share a name are numbered.
    accuracy = metrics.get(f"rewards/{name}_0/mean", metrics.get(f"rewards/{name}/mean"))
    return {"accuracy": accuracy} | metrics


def read_ranges(ranges: Any) -> Any:
    try:
        return ast.literal_eval(str(ranges))
    except (ValueError, SyntaxError):
        return ranges  # `balance_difficulty` says what is wrong.


def counting_rows() -> Dataset:
    """Countdowns to continue. Left to itself, a small model counts up."""
    return Dataset.from_list(
        [{"prompt": f"Count: {n + 3}, {n + 2}, {n + 1},", "ground_truth": str(n)} for n in range(1, 351)]
    )


def same_number(completions: list[str], ground_truth: list[str], **_columns: Any) -> list[float]:
    return [float(text.strip() == number) for text, number in zip(completions, ground_truth, strict=True)]


if __name__ == "__main__":
    run(main)
