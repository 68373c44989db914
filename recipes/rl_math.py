"""Reinforcement learning on problems whose answers can be checked. See docs/checked-answers.md."""

import ast
from dataclasses import dataclass, field
from typing import Any

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from hf_rlhf_ext import PPOConfig, PPOTrainer, balance_difficulty, load_rows, split_rows
from hf_rlhf_ext.rewards import StepModel
from hf_rlhf_ext.scripting import (
    RecipeArguments,
    load_rewards,
    parse_arguments,
    run,
    train_and_save,
    write_report,
    write_summary,
)

CONFIGS = {"ppo": PPOConfig, "grpo": GRPOConfig}
DEFAULTS = {"model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct", "max_completion_length": 256}
COUNTING = {  # In place of those, for the built-in task. Each of its answers is one token of GPT-2's.
    "model_name_or_path": "distilbert/distilgpt2",
    "max_completion_length": 1,
    "logging_steps": 4,
    "per_device_train_batch_size": 64,
    "activation_checkpointing": False,
    "max_steps": 24,
}
COUNTING_WITH: dict[str, dict[str, Any]] = {
    "ppo": {"learning_rate": 2e-4, "num_layers_unfrozen": 2, "num_rollouts": 64, "num_ppo_epochs": 1},
    "grpo": {"learning_rate": 5e-5, "max_steps": 12, "per_device_eval_batch_size": 64},
}


@dataclass
class Arguments(RecipeArguments):
    algorithm: str = field(default="ppo", metadata={"choices": ["ppo", "grpo"], "help": "grpo is TRL's trainer."})
    reward_func: list[str] | None = field(
        default=None,
        metadata={"help": "file.py:name, in place of MathAnswer. The first is the accuracy.", "action": "extend"},
    )
    step_model: str | None = field(default=None, metadata={"help": "A value model, to reward each step as well."})
    step_reduce: str = field(default="min", metadata={"choices": ["min", "product"], "help": "How steps combine."})
    difficulty_balance: str | None = field(
        default=None, metadata={"help": "Repeats by pass_rate, such as '[((0, 0.2), 6), ((0.2, 1), 1)]'."}
    )
    eval_size: int = field(default=128, metadata={"help": "Rows to hold out, but at most a fifth of them."})

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.reward_func, str):
            self.reward_func = [self.reward_func]
        if self.algorithm not in CONFIGS or self.eval_size < 1:
            raise ValueError("--algorithm must be ppo or grpo, and --eval_size 1 or more.")


def read_ranges(ranges: Any) -> Any:
    try:
        return ast.literal_eval(str(ranges))
    except (ValueError, SyntaxError):
        return ranges  # balance_difficulty says what is wrong.


def counting_rows() -> Dataset:
    """Countdowns to continue. Left to itself, a small model counts up."""
    return Dataset.from_list(
        [{"prompt": f"Count: {n + 3}, {n + 2}, {n + 1},", "ground_truth": str(n)} for n in range(1, 351)]
    )


def same_number(completions: list[str], ground_truth: list[str], **_columns: Any) -> list[float]:
    return [float(text.strip() == number) for text, number in zip(completions, ground_truth, strict=True)]


def defaults_for(given: Any) -> dict[str, Any]:
    defaults = DEFAULTS if given.dataset else COUNTING | COUNTING_WITH[given.algorithm]
    return defaults | ({"num_generations_eval": 1} if given.algorithm == "grpo" else {})


def main(argv: list[str] | None = None) -> None:
    script, config = parse_arguments(
        Arguments, lambda script: CONFIGS[script.algorithm], argv, name="rl_math", defaults_for=defaults_for
    )
    rows = load_rows(script.dataset, kind="prompt", seed=config.seed) if script.dataset else counting_rows()
    named = script.reward_func or (["MathAnswer"] if script.dataset else [])
    rewards: list[Any] = load_rewards(named) or [same_number]
    if hasattr(answer := rewards[0], "check_dataset"):
        answer.check_dataset(rows)
    held_out = max(min(script.eval_size, len(rows) // 5), 1)
    train_rows, eval_rows, _ = split_rows(rows, len(rows) - held_out, held_out, 0, seed=config.seed).values()
    if script.difficulty_balance:
        train_rows = balance_difficulty(train_rows, read_ranges(script.difficulty_balance))
    if script.step_model:
        rewards.append(StepModel(script.step_model, reduce=script.step_reduce))

    model, tokenizer = script.load_for(config)
    if script.algorithm == "ppo":
        trainer = PPOTrainer(model, rewards, config, train_rows, eval_rows, tokenizer)
        train_and_save(trainer, script)
        samples = trainer.sample(reference=True), trainer.sample()
        write_report(trainer, before=samples[0], after=samples[1])
        before, after = (sample.summary() for sample in samples)
    else:
        rewards = [reward.scalar() if hasattr(reward, "scalar") else reward for reward in rewards]
        trainer = GRPOTrainer(model, rewards, config, train_rows, eval_rows, tokenizer)
        # These engines cannot train a model that they have first set up for evaluation.
        first = {} if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled else trainer.evaluate()
        train_and_save(trainer, script)
        before, after = (
            {key.removeprefix("eval_"): x for key, x in each.items()} for each in (first, trainer.evaluate())
        )

    name = getattr(answer, "__name__", type(answer).__name__)
    key = f"rewards/{name}_0/mean" if f"rewards/{name}_0/mean" in after else f"rewards/{name}/mean"  # two of one name
    before, after = ({"accuracy": figures.get(key)} | figures for figures in (before, after))
    write_summary(script, trainer.args, before=before, after=after)
    shown = " -> ".join(f"{figures[key]:.3f}" for figures in (before, after) if key in figures)
    trainer.accelerator.print(f"Accuracy on {len(eval_rows)} held-out rows: {shown}")


if __name__ == "__main__":
    run(main)
