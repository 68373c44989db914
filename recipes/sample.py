"""Sample and score several completions for each prompt, and make training data of them. See docs/sampling.md."""

from dataclasses import dataclass, field
from typing import Any

from hf_rlhf_ext import PPOConfig
from hf_rlhf_ext.scripting import RewardArguments, load_rewards, parse_arguments, run, write_samples, write_summary

DEFAULTS = {"model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct", "max_completion_length": 256}


@dataclass
class Arguments(RewardArguments):
    pass_score: float | None = field(
        default=None, metadata={"help": "What the first reward gives a right completion: 1, or for a model None."}
    )
    num_tasks: int = field(default=256, metadata={"help": "For a --text_environment to set, with no --dataset."})
    step_continuations: int = field(default=0, metadata={"help": "Label each step by this many continuations."})
    step_separator: str = field(default="\n\n", metadata={"help": "What stands between steps; \\n is a new line."})


def defaults_for(given: Any) -> dict[str, Any]:
    count = given.num_generations
    only_models = given.reward_model_name_or_path and not given.reward_funcs
    return {"num_rollouts": count * max(64 // max(count, 1), 1), "pass_score": None if only_models else 1.0}


def main(argv: list[str] | None = None) -> None:
    script, config = parse_arguments(
        Arguments, PPOConfig, argv, name="sample", defaults=DEFAULTS | {"num_generations": 8}, defaults_for=defaults_for
    )
    if not (script.dataset or script.text_environment):
        raise ValueError("Name the prompts with --dataset.")
    results = write_samples(
        script,
        config,
        script.load_prompts(script.dataset, config.seed, script.num_tasks),
        script.load_rewards() or load_rewards([] if script.text_environment else ["MathAnswer"]),
        pass_score=script.pass_score,
        step_continuations=script.step_continuations,
        step_separator=script.step_separator.replace("\\n", "\n"),
        text_environment=script.load_text_environment(),
    )
    write_summary(script, config, **results)
    lines = [f"{name:20}{value:8.3f}" for name, value in results["metrics"].items()]
    lines += [f"{name:20}{count:8,} rows" for name, count in results["rows"].items()]
    lines += [f"Prompts {why}: {count:,}" for why, count in results["prompts_left_out"].items()]
    print(*lines, f"Saved in {config.output_dir}", sep="\n")


if __name__ == "__main__":
    run(main)
