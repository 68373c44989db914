"""Teach a small model to solve two-step problems with a calculator, with a reward on each turn. See docs/agents.md."""

import operator
import random
import re
from typing import Any

from transformers import PreTrainedTokenizerBase, TrainingArguments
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
"""How a problem asks for each operation."""
NO_WORDS = dict.fromkeys(WORDS, ["Combine it with {}.", "Use {}."])
"""Wordings that name no operation, for the warm-up."""


def main(argv: list[str] | None = None) -> None:
    script, config = parse_arguments(Arguments, PPOConfig, argv, name="calculator", defaults=DEFAULTS)
    if script.dataset:
        raise ValueError("This recipe makes its own problems, so it takes no --dataset. Copy it for your own task.")
    train_rows = [problem(seed) for seed in range(1000, 3000)]
    eval_rows = [problem(seed) for seed in range(96)]
    model, tokenizer = warmed_up(script, config).load_for(config)
    trainer = PPOTrainer(model, solved, config, train_rows, eval_rows, tokenizer, environment_factory=Calculator)
    train_and_save(trainer, script)
    write_results(trainer, script)


class Arguments(RecipeArguments):
    def load_tokenizer(self, **kwargs: Any) -> PreTrainedTokenizerBase:
        tokenizer = super().load_tokenizer(**kwargs)
        tokenizer.chat_template = qwen2_5_chat_template  # SmolLM2's own has no tools, and both are ChatML.
        return tokenizer


class Calculator:
    """The environment of one episode. `calculate` is its tool, and the model reads that method's docstring."""

    def reset(self, start: int, steps: list[str], **_row: Any) -> None:
        self.last_result = start
        self.remaining_steps = iter(steps)
        self.score = 0.0

    def calculate(self, expression: str) -> int:
        """Works out one operation.

        Args:
            expression: Such as 2 + 3.
        """
        result = value_of(expression)
        wanted = value_of(f"{self.last_result} {next(self.remaining_steps, '+ 0')}")
        self.last_result = result
        self.score = float(result == wanted)
        return result

    def get_turn_reward(self) -> float:
        """1 for taking the problem's next step from the last result, even if that result was wrong."""
        score = self.score
        self.score = 0.0
        return score


def solved(completions: list[Any], answer: list[int]) -> list[float]:
    """1 if the episode's last turn holds the answer, and no other number."""
    last_turns = (turns[-1].get("content") or "" for turns in completions)
    return [float(re.findall(r"-?\d+", text) == [str(gold)]) for text, gold in zip(last_turns, answer, strict=True)]


def value_of(expression: str) -> int:
    found = re.fullmatch(r" *(-?\d{1,9}) *([-+*]) *(\d{1,9}) *", expression)
    if not found:
        raise ValueError("Give two whole numbers with +, - or * between them.")
    left, symbol, right = found.groups()
    return int(OPERATORS[symbol](int(left), int(right)))


def problem(seed: int, words: dict[str, list[str]] = WORDS) -> dict[str, Any]:
    """A row with a number to start from, and two steps such as "+ 17", which its prompt puts into `words`."""
    rng = random.Random(seed)
    start = rng.randint(200, 999)
    steps = [f"{rng.choice('+-*')} {rng.randint(11, 99)}" for _ in range(2)]
    instructions = []
    answer = start
    for step in steps:
        symbol, number = step.split()
        instructions.append(rng.choice(words[symbol]).format(number))
        answer = value_of(f"{answer} {step}")
    question = {"role": "user", "content": f"Start with {start}. {' '.join(instructions)} What do you get?"}
    return {"prompt": [question], "start": start, "steps": steps, "answer": answer}


def warmed_up(script: Arguments, config: TrainingArguments) -> RecipeArguments:
    demonstrations = [demonstration(seed) for seed in range(100, 100 + DEMONSTRATIONS)]
    return warm_up(script, config, demonstrations, learning_rate=3e-4)


def demonstration(seed: int) -> dict[str, Any]:
    """A chat that shows the form of the calls. Its problem names no operation, so choosing one is left to RL."""
    row = problem(seed, NO_WORDS)
    messages = row["prompt"]
    result = row["start"]
    for step in row["steps"]:
        expression = f"{result} {step}"
        result = value_of(expression)
        call = {"type": "function", "function": {"name": "calculate", "arguments": {"expression": expression}}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "content": str(result)})
    messages.append({"role": "assistant", "content": str(result)})
    return {"messages": messages, "tools": [get_json_schema(Calculator().calculate)]}


if __name__ == "__main__":
    run(main)
