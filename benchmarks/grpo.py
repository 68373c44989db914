"""A GRPO iteration, against TRL's `GRPOTrainer`. A lap is one rollout and its update."""

import json
import sys
import zlib
from collections.abc import Callable
from typing import Any

import trl.trainer.utils
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback, TrainingArguments
from trl import GRPOConfig, GRPOTrainer

from hf_rlhf_ext import PPOConfig, PPOTrainer
from recipes import calculator

from .data import DATA
from .harness import ON_GPU, ROOT, Stopwatch, race, report, shared_settings
from .models import FAMILIES, RACED, SHAPES, SMOLLM2, model_of, random_words, tokenizer_of

HEADLINE = {"model": SMOLLM2, "prompts": "gsm8k", "questions": 4, "group": 8, "tokens": 48, "micro_batch": 8}
CASES: dict[str, dict[str, Any]] = (
    {size: HEADLINE | {"model": size, "prompts": 512, "questions": 8, "tokens": 128} for size in reversed(RACED)}
    if ON_GPU
    else {
        "gsm8k": HEADLINE,
        "long": HEADLINE | {"prompts": 512, "trl_micro_batch": 2},  # to keep TRL's memory near the headline's
        **{name: HEADLINE | {"model": name, "prompts": 512, "questions": 2, "trl_micro_batch": 2} for name in FAMILIES},
        "default": HEADLINE | {"questions": 1, "tokens": 160},
        "queue": HEADLINE | {"prompts": "short", "tokens": 256, "questions": 16},
        "tools": HEADLINE | {"model": "calculator", "prompts": "calculator", "tokens": 160},
        "bf16": HEADLINE | {"bf16": True},
    }
)
_SYSTEM_PROMPT = (
    "You are a careful tutor. Solve the problem step by step, show each calculation on a line of its own, and end "
    "with the final answer as a number after ####."
)
_SHORT_PROMPTS = ["Why is the sky blue?", "How do I boil an egg?", "What is a prime number?", "Who was Ada Lovelace?"]


def main(laps: int, only: list[str]) -> None:
    for name in only or CASES:
        sides = [*["graphs"] * ON_GPU, "ours", "trl"]
        results = race("grpo", sides, with_its_model(CASES[name]), laps)
        report(f"GRPO iteration, {name}: {CASES[name]}", results)
        lengths = (f"{side} {sum(lap['length'] for lap in own) / laps:.0f}" for side, own in results.items())
        print(f"  tokens in a completion: {', '.join(lengths)}", flush=True)


def train(side: str, case: dict[str, Any], laps: int) -> None:
    stopwatch = Stopwatch()

    def reward(completion_ids: list[list[int]], **_columns: Any) -> list[float]:
        stopwatch.figures["length"] = sum(map(len, completion_ids)) / len(completion_ids)
        return arbitrary_scores(completion_ids)

    trainer_for(side, case, laps, [stopwatch], reward).train()


def arbitrary_scores(completion_ids: list[list[int]]) -> list[float]:
    """They cost nothing and differ within a group, so that no side has an update to skip."""
    return [zlib.crc32(f"{row} {ids}".encode()) / 2**32 for row, ids in enumerate(completion_ids)]


def with_its_model(case: dict[str, Any]) -> dict[str, Any]:
    return case | {"model": model_that_calls_tools()} if case["model"] == "calculator" else case


def trainer_for(
    side: str,
    case: dict[str, Any],
    laps: int,
    callbacks: list[TrainerCallback],
    reward: Callable[..., Any],
    rows: list[dict[str, Any]] | None = None,
    model: Any = None,
    **settings: Any,
) -> Any:
    """With no `model`, the case's is loaded and gets an adapter. A lap is one step."""
    tokenizer, rollouts = tokenizer_of(case["model"]), case["questions"] * case["group"]
    with_tools = case["prompts"] == "calculator"
    micro_batch = case.get(f"{side}_micro_batch", case["micro_batch"])
    settings |= {
        "max_steps": laps,
        "num_generations": case["group"],
        "max_completion_length": case["tokens"],
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": rollouts // micro_batch,
        "max_tool_calling_iterations": 2,
        "bf16": case.get("bf16", False),
    }
    settings = shared_settings() | {"learning_rate": 1e-6} | settings
    arguments = {
        "model": model or model_of(case["model"]),
        "reward_funcs": reward,
        "train_dataset": Dataset.from_list(rows or _rows(case, tokenizer)),
        "processing_class": tokenizer,
        "callbacks": callbacks,
        "peft_config": None if model else LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
        "tools": [calculate] if with_tools else None,
    }
    if side == "trl":
        _spare_trl_the_prompts_logits()
        return GRPOTrainer(args=GRPOConfig(**settings, beta=0, generation_batch_size=rollouts), **arguments)
    own = {"advantage_estimator": "grpo", "kl_coef": 0, "num_rollouts": rollouts, "num_ppo_epochs": 1}
    own |= {"local_rollout_forward_batch_size": 64, "use_cuda_graphs": side == "graphs"}
    return PPOTrainer(args=PPOConfig(**own | settings), **arguments)


def _spare_trl_the_prompts_logits() -> None:
    """Its LM head leaves out the tokens that have no label only where it can use Triton, so not on a CPU."""
    uses_triton = trl.trainer.utils._use_triton
    trl.trainer.utils._use_triton = lambda device: (
        sys._getframe(1).f_code.co_name == "_fused_forward" or uses_triton(device)
    )


def calculate(expression: str) -> int:
    """Works out one operation.

    Args:
        expression: Such as 2 + 3.
    """
    return calculator.value_of(expression)


def _rows(case: dict[str, Any], tokenizer: Any) -> list[dict[str, Any]]:
    """A number of `prompts` is their length in tokens. Beyond the system prompt, no two questions start alike."""
    kind = case["prompts"]
    if case["model"] in SHAPES | FAMILIES:
        return [{"prompt": random_words(kind, seed)} for seed in range(64)]
    if kind == "calculator":
        return [{"prompt": calculator.problem(seed)["prompt"]} for seed in range(64)]
    if kind == "short":
        repeated = _SHORT_PROMPTS * -(-case["questions"] // len(_SHORT_PROMPTS))
        return [{"prompt": [{"role": "user", "content": question}]} for question in repeated]

    def chat(question: str) -> list[dict[str, str]]:
        return [{"role": "system", "content": _SYSTEM_PROMPT}, {"role": "user", "content": question}]

    questions = [json.loads(line)["question"] for line in (DATA / "gsm8k_test.jsonl").read_text().splitlines()]
    if kind != "gsm8k":
        room = kind - len(tokenizer.apply_chat_template(chat(""), add_generation_prompt=True)["input_ids"])
        joined = (" ".join(questions[start : start + 64]) for start in range(64))
        questions = [tokenizer.decode(tokenizer.encode(text)[:room]) for text in joined]
    return [{"prompt": chat(question)} for question in questions[:64]]


def model_that_calls_tools() -> str:
    """The calculator recipe's warm-up, which is kept for the next time."""
    script = calculator.Arguments(model_name_or_path=SMOLLM2)
    return calculator.warmed_up(script, TrainingArguments(str(ROOT / ".peers" / "calculator"))).model_name_or_path
