"""Teach a small model to follow instructions, with credit where a rule is broken or met. See docs/instructions.md."""

import random
import re
from pathlib import Path
from typing import Any

import yaml

from hf_rlhf_ext import PPOConfig, PPOTrainer, load_rows, split_rows
from hf_rlhf_ext.rewards import InstructionRules, Span, reach
from hf_rlhf_ext.scripting import RecipeArguments, parse_arguments, run, train_and_save, write_results

DEFAULTS: dict[str, Any] = {
    "model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "total_episodes": 3072,
    "advantage_estimator": "grpo",
    "num_generations": 4,
    "num_generations_eval": 1,
    "num_rollouts": 32,
    "per_device_train_batch_size": 16,
    "num_ppo_epochs": 1,
    "num_layers_unfrozen": 12,
    "max_completion_length": 64,
    "scale_rewards": "none",
    "kl_coef": 0.11,
    "learning_rate": 1.1e-4,
    "logging_steps": 8,
}
HELD_OUT = 128
ENOUGH_WORDS = 20
HOLLOW_PENALTY = 2.0
PARTS = yaml.safe_load((Path(__file__).parent / "samples" / "instructions.yaml").read_text(encoding="utf-8"))
"""The topics, tasks and rules from which the built-in prompts are made."""
FORMS = {name: rule["form"] for name, rule in PARTS["rules"].items() if "form" in rule}
"""For a rule that leaves a visible mark, such as a postscript, a pattern that finds that mark."""


def main(argv: list[str] | None = None) -> None:
    script, config = parse_arguments(RecipeArguments, PPOConfig, argv, name="instructions", defaults=DEFAULTS)
    rules = InstructionRules()
    if script.dataset:
        rows = load_rows(script.dataset, kind="prompt", as_chat=True, seed=config.seed)
        rules.check_dataset(rows)
        held_out = max(min(HELD_OUT, len(rows) // 10), 1)
        train_rows, eval_rows, _ = split_rows(rows, len(rows) - held_out, held_out, 0, seed=config.seed).values()
    else:
        train_rows = [own_row(seed) for seed in range(4096)]
        eval_rows = [own_row(seed, held_out=True) for seed in range(HELD_OUT)]
    model, tokenizer = script.load_for(config)
    rewards: list[Any] = [rules, rules.the_rest, unasked, says_enough]
    trainer = PPOTrainer(model, rewards, config, train_rows, eval_rows, tokenizer)
    train_and_save(trainer, script)
    write_results(trainer, script)


@reach("span")
def unasked(completion_texts: list[str], instruction_id_list: list[list[str]]) -> list[list[Span]]:
    """A penalty on the mark of each rule that the prompt did not ask for. Without it, a model always keeps them all."""
    rewards = []
    for text, asked in zip(completion_texts, instruction_id_list, strict=True):
        patterns = [pattern for name, pattern in FORMS.items() if name not in asked]
        rewards.append([Span(*mark.span(), -1.0) for pattern in patterns for mark in re.finditer(pattern, text)])
    return rewards


@reach("span")
def says_enough(completion_texts: list[str]) -> list[tuple[list[Span], float]]:
    """A penalty on a hollow answer, which keeps most rules. It is a score for the whole, so every token learns from it.

    The reach "all" would also charge each token the KL of the later ones, and that shortens answers.
    """
    scores = []
    for text in completion_texts:
        different_words = len(set(re.findall(r"[^\W\d_]{2,}", text.lower())))
        scores.append(-HOLLOW_PENALTY * max(1 - different_words / ENOUGH_WORDS, 0))
    return [([], score) for score in scores]


def own_row(seed: int, held_out: bool = False, rules: dict[str, Any] = PARTS["rules"]) -> dict[str, Any]:
    """Make a built-in row in IFEval's format: a task on a topic, with one to three `rules` that can be kept together.

    Every eighth topic, and each rule's last wording, are used only in rows that are `held_out`.
    """
    from if_verifiable.ifeval.instructions_registry import INSTRUCTION_CONFLICTS as conflicts

    rng = random.Random(seed)
    topic = rng.choice([topic for index, topic in enumerate(PARTS["topics"]) if (index % 8 == 7) == held_out])
    task = rng.choice(PARTS["tasks"]).format(topic)
    words = rng.sample(PARTS["topics"][topic], 4)
    placeholders = {"WORD": words[0], "WORDS": words[:2], "OTHER_WORDS": words[2:], "TASK": task}

    arguments_by_rule: dict[str, dict[str, Any]] = {}
    sentences = [task]
    weights = [rule["weight"] for rule in rules.values()]
    for name in rng.choices(list(rules), weights, k=rng.choice([1, 2, 2, 3])):
        if any(name in conflicts[other] or other in conflicts[name] for other in arguments_by_rule):
            continue
        rule = rules[name]
        drawn = {key: rng.choice(values) for key, values in rule.get("arguments", {}).items()}
        arguments = {key: placeholders.get(str(value), value) for key, value in drawn.items()}
        arguments_by_rule[name] = arguments

        *training_wordings, held_out_wording = rule["wordings"]
        wording = held_out_wording if held_out else rng.choice(training_wordings)
        sentence = wording.format_map({key: in_words(value) for key, value in arguments.items()})
        # Most rules follow the task, and a few come before it.
        if rule.get("last") or rng.random() < 0.85:
            sentences.append(sentence)
        else:
            sentences.insert(0, sentence)

    prompt = [{"role": "user", "content": rng.choice([" ", " ", "\n", "\n\n"]).join(sentences)}]
    return {
        "prompt": prompt,
        "instruction_id_list": list(arguments_by_rule),
        "kwargs": list(arguments_by_rule.values()),
    }


def in_words(argument: object) -> object:
    """A list of keywords as a prompt would say it. Any other argument stays as it is."""
    return " and ".join(f'"{word}"' for word in argument) if isinstance(argument, list) else argument


if __name__ == "__main__":
    run(main)
