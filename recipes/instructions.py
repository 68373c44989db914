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
PARTS = yaml.safe_load((Path(__file__).parent / "samples" / "instructions.yaml").read_text(encoding="utf-8"))
FORMS = {name: rule["form"] for name, rule in PARTS["rules"].items() if "form" in rule}


def own_row(seed: int, held_out: bool = False, rules: dict[str, Any] = PARTS["rules"]) -> dict[str, Any]:
    """A task on a topic, with one to three `rules` that can be kept together."""
    from if_verifiable.ifeval.instructions_registry import INSTRUCTION_CONFLICTS as conflicts

    rng = random.Random(seed)
    topic = rng.choice([topic for index, topic in enumerate(PARTS["topics"]) if (index % 8 == 7) == held_out])
    task, words = rng.choice(PARTS["tasks"]).format(topic), rng.sample(PARTS["topics"][topic], 4)
    stand_ins = {"WORD": words[0], "WORDS": words[:2], "OTHER_WORDS": words[2:], "TASK": task}
    chosen, sentences = dict[str, Any](), [task]
    for name in rng.choices(list(rules), [rule["weight"] for rule in rules.values()], k=rng.choice([1, 2, 2, 3])):
        if any(name in conflicts[other] or other in conflicts[name] for other in chosen):
            continue
        drawn = {key: rng.choice(values) for key, values in rules[name].get("arguments", {}).items()}
        chosen[name] = own = {key: stand_ins.get(str(value), value) for key, value in drawn.items()}
        shown = {key: " and ".join(f'"{word}"' for word in x) if isinstance(x, list) else x for key, x in own.items()}
        *seen, unseen = rules[name]["wordings"]
        wording = (unseen if held_out else rng.choice(seen)).format_map(shown)
        sentences.insert(len(sentences) if rules[name].get("last") or rng.random() < 0.85 else 0, wording)
    prompt = [{"role": "user", "content": rng.choice([" ", " ", "\n", "\n\n"]).join(sentences)}]
    return {"prompt": prompt, "instruction_id_list": list(chosen), "kwargs": list(chosen.values())}


@reach("span")
def unasked(completion_texts: list[str], instruction_id_list: list[list[str]]) -> list[list[Span]]:
    """A fine on a rule's form where nobody asked for it. Without it, a model keeps each rule always."""
    return [
        [Span(*x.span(), -1.0) for name, form in FORMS.items() if name not in asked for x in re.finditer(form, text)]
        for text, asked in zip(completion_texts, instruction_id_list, strict=True)
    ]


def main(argv: list[str] | None = None) -> None:
    script, config = parse_arguments(RecipeArguments, PPOConfig, argv, name="instructions", defaults=DEFAULTS)
    rules = InstructionRules()
    if script.dataset:
        given = load_rows(script.dataset, kind="prompt", as_chat=True, seed=config.seed)
        rules.check_dataset(given)
        count = max(min(HELD_OUT, len(given) // 10), 1)
        rows, held_out, _ = split_rows(given, len(given) - count, count, 0, seed=config.seed).values()
    else:
        rows, held_out = [own_row(seed) for seed in range(4096)], [own_row(seed, True) for seed in range(HELD_OUT)]
    model, tokenizer = script.load_for(config)
    trainer = PPOTrainer(model, [rules, rules.the_rest, unasked], config, rows, held_out, tokenizer)
    train_and_save(trainer, script)
    write_results(trainer, script)


if __name__ == "__main__":
    run(main)
