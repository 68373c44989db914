"""Sample and score several completions for each prompt, and make training data of them. See docs/sampling.md."""

from argparse import Namespace
from dataclasses import dataclass, field
from typing import Any

from hf_rlhf_ext import PPOConfig
from hf_rlhf_ext.scripting import RewardArguments, load_rewards, parse_arguments, run, write_samples, write_summary

DEFAULTS = {
    "model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "max_completion_length": 256,
    "num_generations": 8,
}


def main(argv: list[str] | None = None) -> None:
    script, config = parse_arguments(
        Arguments, PPOConfig, argv, name="sample", defaults=DEFAULTS, defaults_for=defaults_for
    )
    if not (script.dataset or script.text_environment):
        raise ValueError("Name the prompts with --dataset.")
    rows = script.load_prompts(script.dataset, config.seed, script.num_tasks)
    rewards = script.load_rewards()
    if not rewards and not script.text_environment:
        rewards = [*load_rewards(["MathAnswer"])]

    results = write_samples(
        script,
        config,
        rows,
        rewards,
        pass_score=script.pass_score,
        step_continuations=script.step_continuations,
        step_separator=script.step_separator.replace("\\n", "\n"),
        text_environment=script.load_text_environment(),
    )
    write_summary(script, config, **results)
    lines = [f"{name:20}{value:8.3f}" for name, value in results["metrics"].items()]
    lines += [f"{name:20}{count:8,} rows" for name, count in results["rows"].items()]
    lines += [f"Prompts {reason}: {count:,}" for reason, count in results["prompts_left_out"].items()]
    print(*lines, f"Saved in {config.output_dir}", sep="\n")


@dataclass
class Arguments(RewardArguments):
    pass_score: float | None = field(
        default=None,
        metadata={"help": "A completion is right if the first reward gives it this: 1, or None for a reward model."},
    )
    num_tasks: int = field(
        default=256, metadata={"help": "How many tasks a --text_environment sets with no --dataset."}
    )
    step_continuations: int = field(default=0, metadata={"help": "Label each step by this many continuations."})
    step_separator: str = field(default="\n\n", metadata={"help": "The text between two steps; \\n is a new line."})


def defaults_for(given: Namespace) -> dict[str, Any]:
    prompts_at_a_time = max(64 // max(given.num_generations, 1), 1)
    has_only_models = given.reward_model_name_or_path and not given.reward_funcs
    return {"num_rollouts": prompts_at_a_time * given.num_generations, "pass_score": None if has_only_models else 1.0}


if __name__ == "__main__":
    run(main)
