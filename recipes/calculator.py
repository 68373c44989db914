"""Teach a small model to solve two-step problems with a calculator, with a reward on each turn. See docs/agents.md."""

import operator
import random
import re
from typing import Any

from transformers import TrainingArguments
from transformers.utils import get_json_schema
from trl.chat_template_utils import qwen2_5_chat_template

from hf_rlhf_ext import PPOConfig, PPOTrainer
from hf_rlhf_ext.scripting import RecipeArguments, parse_arguments, run, train_and_save, warm_up, write_results

DEFAULTS: dict[str, Any] = {
    "model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "total_episodes": 384,
    "advantage_estimator": "grpo",
    "num_generations": 4,
    "num_generations_eval": 1,
    "per_device_train_batch_size": 16,
    "num_ppo_epochs": 1,
    "num_layers_unfrozen": 16,
    "train_attention_only": True,
    "max_completion_length": 160,
    "max_tool_calling_iterations": 2,
    "kl_coef": 0.0,
    "entropy_coef": 0.02,
    "reward_reach": ["all", "part"],
    "learning_rate": 1.5e-4,
    "warmup_steps": 2,
    "logging_steps": 2,
}
DEMONSTRATIONS = 96
OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
WORDS = {
    "+": ["Add {}.", "Increase it by {}."],
    "-": ["Subtract {}.", "Decrease it by {}."],
    "*": ["Multiply it by {}.", "Take it {} times."],
}
NO_WORDS = dict.fromkeys(WORDS, ["Combine it with {}.", "Use {}."])


class Calculator:
    def reset(self, start: int, steps: list[str], **_row: Any) -> None:
        self.last, self.steps, self.score = start, iter(steps), 0.0

    def calculate(self, expression: str) -> int:
        """Works out one operation.

        Args:
            expression: Such as 2 + 3.
        """
        self.last, wanted = value_of(expression), value_of(f"{self.last} {next(self.steps, '+ 0')}")
        self.score = float(self.last == wanted)
        return self.last

    def get_turn_reward(self) -> float:
        """1 for taking the problem's next step from the last result, even if that was wrong."""
        score, self.score = self.score, 0.0
        return score


class Arguments(RecipeArguments):
    def load_tokenizer(self, **kwargs: Any) -> Any:
        tokenizer = super().load_tokenizer(**kwargs)
        tokenizer.chat_template = qwen2_5_chat_template  # SmolLM2's own has no tools, and both are ChatML
        return tokenizer


def value_of(expression: str) -> int:
    if not (found := re.fullmatch(r" *(-?\d{1,9}) *([-+*]) *(\d{1,9}) *", expression)):
        raise ValueError("Give two whole numbers with +, - or * between them.")
    return int(OPERATORS[found[2]](int(found[1]), int(found[3])))


def solved(completions: list[Any], answer: list[int]) -> list[float]:
    last = (turns[-1].get("content") or "" for turns in completions)
    return [float(re.findall(r"-?\d+", text) == [str(gold)]) for text, gold in zip(last, answer, strict=True)]


def problem(seed: int, words: dict[str, list[str]] = WORDS) -> dict[str, Any]:
    rng = random.Random(seed)
    start, steps = rng.randint(200, 999), [f"{rng.choice('+-*')} {rng.randint(11, 99)}" for _ in range(2)]
    orders = " ".join(rng.choice(words[step[0]]).format(step[2:]) for step in steps)
    question = {"role": "user", "content": f"Start with {start}. {orders} What do you get?"}
    answer = value_of(f"{value_of(f'{start} {steps[0]}')} {steps[1]}")
    return {"prompt": [question], "start": start, "steps": steps, "answer": answer}


def demonstration(seed: int) -> dict[str, Any]:
    """The form of the calls, on a problem that names no operation. Which one the words ask for is left to RL."""
    row = problem(seed, NO_WORDS)
    last, messages = row["start"], row["prompt"]
    for step in row["steps"]:
        call = {"type": "function", "function": {"name": "calculate", "arguments": {"expression": f"{last} {step}"}}}
        last = value_of(f"{last} {step}")
        messages += [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": str(last)}]
    tools = [get_json_schema(Calculator().calculate)]
    return {"messages": [*messages, {"role": "assistant", "content": str(last)}], "tools": tools}


def warmed_up(script: Arguments, config: TrainingArguments) -> RecipeArguments:
    return warm_up(
        script, config, [demonstration(seed) for seed in range(100, 100 + DEMONSTRATIONS)], learning_rate=3e-4
    )


def main(argv: list[str] | None = None) -> None:
    script, config = parse_arguments(Arguments, PPOConfig, argv, name="calculator", defaults=DEFAULTS)
    if script.dataset:
        raise ValueError("This recipe makes its own problems, so it takes no --dataset. Copy it for your own task.")
    held_out, rows = [problem(seed) for seed in range(96)], [problem(seed) for seed in range(1000, 3000)]
    start = warmed_up(script, config)
    model, tokenizer = start.load_for(config)
    trainer = PPOTrainer(model, solved, config, rows, held_out, tokenizer, environment_factory=Calculator)
    train_and_save(trainer, script)
    write_results(trainer, script)


if __name__ == "__main__":
    run(main)
