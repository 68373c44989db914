"""RLOO on your prompts with your rewards, with the flags and YAML of `trl rloo`. See docs/grpo.md.

The flags for the model, the data and the rewards are those of grpo.py, beside this file.
"""

from typing import TYPE_CHECKING

from hf_rlhf_ext import RLOOConfig, RLOOTrainer
from hf_rlhf_ext.scripting import parse_arguments, run, train_and_save, write_results

if TYPE_CHECKING or __package__:
    from . import grpo
else:  # run as `python rloo.py`
    import grpo


def main(argv: list[str] | None = None) -> None:
    trainer, script = build_trainer(argv)
    train_and_save(trainer, script)
    write_results(trainer, script)


def build_trainer(argv: list[str] | None) -> tuple[RLOOTrainer, grpo.Arguments]:
    """`hf-rlhf-ext check` calls this too."""
    script, config = parse_arguments(grpo.Arguments, RLOOConfig, argv, name="rloo", defaults_for=grpo.defaults_for)
    return RLOOTrainer(**script.trainer_arguments(config)), script


if __name__ == "__main__":
    run(main)
