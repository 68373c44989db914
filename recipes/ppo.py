"""Reinforcement learning on your prompts with your rewards. With no arguments, on sums. See docs/recipes.md."""

import re
import sys
from dataclasses import dataclass, field
from typing import Any

from datasets import Dataset

from hf_rlhf_ext import PPOConfig, PPOTrainer, load_rows, split_rows
from hf_rlhf_ext.scripting import (
    RecipeArguments,
    load_rewards,
    parse_arguments,
    run,
    train_and_save,
    write_report,
    write_summary,
)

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
class Arguments(RecipeArguments):
    reward_funcs: list[str] | None = field(
        default=None, metadata={"help": "Each is file.py:name, module:name or MathAnswer.", "action": "extend"}
    )
    reward_model_name_or_path: list[str] | None = field(
        default=None, metadata={"help": "Reward models. In --reward_weights they come last.", "action": "extend"}
    )
    value_model_name_or_path: str | None = field(default=None, metadata={"help": "A critic of its own, for gae."})
    ref_model_name_or_path: str | None = field(default=None, metadata={"help": "For the KL penalty to hold on to."})
    eval_dataset: list[str] | None = field(default=None, metadata={"help": "By default, some rows are held out."})
    eval_share: float = field(default=0.1, metadata={"help": "The share of the rows to hold out."})
    eval_size: int = field(default=256, metadata={"help": "The most rows to hold out."})
    system_prompt: str | None = field(default=None, metadata={"help": "For each prompt that has none of its own."})
    as_chat: bool | None = field(default=None, metadata={"help": "Whether prompts go through the chat template."})

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("reward_funcs", "reward_model_name_or_path"):
            if isinstance(getattr(self, name), str):
                setattr(self, name, [getattr(self, name)])
        if self.dataset and not (self.reward_funcs or self.reward_model_name_or_path):
            raise ValueError("Name a reward: --reward_funcs file.py:name, or --reward_model_name_or_path.")
        if not 0 < self.eval_share < 1 or self.eval_size < 1:
            raise ValueError("--eval_share must lie between 0 and 1, and --eval_size be 1 or more.")
        if self.system_prompt and self.as_chat is False:
            raise ValueError("A --system_prompt needs a chat, so it does not go with --as_chat false.")


def sums() -> Dataset:
    pairs = [(a, b) for a in range(10, 100) for b in range(a, 100)]  # so b + a is never held out while a + b is trained
    return Dataset.from_list([{"question": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in pairs])


def right_sum(completion_texts: list[str], answer: list[str], finished: list[bool]) -> list[float]:
    """1 for a completion that ends, and whose last number is the answer."""
    last = [re.findall(r"-?\d+(?:[.,]\d+)*", text)[-1:] for text in completion_texts]
    return [float(ended and found == [gold]) for found, gold, ended in zip(last, answer, finished, strict=True)]


def load_prompts(sources: Any, script: Arguments, seed: int) -> Dataset:
    rows = load_rows(sources, kind="prompt", as_chat=bool(script.system_prompt) or script.as_chat, seed=seed)
    if not script.system_prompt:
        return rows
    if own := sum(prompt[0]["role"] == "system" for prompt in rows["prompt"]):
        print(f"{own:,} of {len(rows):,} prompts keep a system message of their own.", file=sys.stderr)
    first = [{"role": "system", "content": script.system_prompt}]
    return rows.map(
        lambda chat: {"prompt": chat if chat[0]["role"] == "system" else first + chat}, input_columns="prompt"
    )


def main(argv: list[str] | None = None) -> None:
    script, config = parse_arguments(
        Arguments, PPOConfig, argv, name="ppo", defaults=DEFAULTS, defaults_for=lambda x: {} if x.dataset else FOR_SUMS
    )
    rewards = [*load_rewards(script.reward_funcs or []), *(script.reward_model_name_or_path or [])] or [right_sum]
    rows = load_prompts(script.dataset or sums(), script, config.seed)
    if script.eval_dataset:
        eval_rows = load_prompts(script.eval_dataset, script, config.seed)
    else:
        held_out = max(min(script.eval_size, round(script.eval_share * len(rows))), 1)
        rows, eval_rows, _ = split_rows(rows, len(rows) - held_out, held_out, 0, seed=config.seed).values()

    model, tokenizer = script.load_model(), script.load_tokenizer()
    if tokenizer.chat_template and isinstance(rows[0]["prompt"], str) and script.as_chat is None:
        print("The prompts are plain text, so the chat template is not used. --as_chat uses it.", file=sys.stderr)
    critic, reference = script.value_model_name_or_path, script.ref_model_name_or_path
    trainer = PPOTrainer(model, rewards, config, rows, eval_rows, tokenizer, value_model=critic, ref_model=reference)
    train_and_save(trainer, script)

    before, after = trainer.sample(reference=True), trainer.sample()
    write_summary(script, trainer.args, before=before.summary(), after=after.summary())
    write_report(trainer, before=before, after=after)


if __name__ == "__main__":
    run(main)
