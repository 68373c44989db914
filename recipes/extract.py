"""Teach a small model to turn a description into JSON, with a score for each field. See docs/extract.md.

The built-in rows are made by extract_rows.py, beside this file.
"""

from argparse import Namespace
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from hf_rlhf_ext import GRPOConfig, GRPOTrainer, load_rows
from hf_rlhf_ext.rewards import JsonFields
from hf_rlhf_ext.scripting import (
    HeldOutArguments,
    parse_arguments,
    run,
    train_and_save,
    write_card,
    write_report,
    write_summary,
)

if TYPE_CHECKING or __package__:
    from . import extract_rows
else:  # run as `python extract.py`
    import extract_rows

DEFAULTS: dict[str, Any] = {
    "model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "total_episodes": 1792,
    "num_generations": 8,
    "num_generations_eval": 1,
    "per_device_train_batch_size": 16,
    "num_layers_unfrozen": 12,
    "max_completion_length": 96,
    "learning_rate": 5e-5,
    "entropy_coef": 0.03,  # without it, the model settles on one value for a key before it has learned to read the text
    "warmup_steps": 2,
    "activation_checkpointing": False,
    "logging_steps": 2,
}
BUILT_IN_ROWS = 2048
STEPS_PER_ROLLOUT = 4  # sampling takes most of the time, and a larger batch samples each completion faster


def main(argv: list[str] | None = None) -> None:
    # Flags
    script, config = parse_arguments(
        Arguments, GRPOConfig, argv, name="extract", defaults=DEFAULTS, defaults_for=_rollout_size
    )

    # The reward, and rows with a `prompt` and a `ground_truth`.
    reward = JsonFields()
    if script.dataset:
        rows = load_rows(script.dataset, kind="prompt", as_chat=True, seed=config.seed)
        reward.check_dataset(rows)  # before the split, so that an error has the row's number in the file
        train_rows, eval_rows = script.hold_out(rows, config.seed)
    else:
        train_rows = extract_rows.restaurant_rows(BUILT_IN_ROWS, held_out=False)
        eval_rows = extract_rows.restaurant_rows(script.eval_size, held_out=True)

    # Train and save.
    model, tokenizer = script.load_for(config)
    trainer = GRPOTrainer(model, reward, config, train_rows, eval_rows, tokenizer)
    train_and_save(trainer, script)

    # Compare answers from before and after.
    before = trainer.sample(reference=True)
    after = trainer.sample()
    write_summary(script, trainer.args, before=before.summary(), after=after.summary())
    write_report(trainer, before=before, after=after)
    write_card(trainer)
    for metric, label in (("json_parsed", "Answers that parse"), ("fields_right", "Fields that are right")):
        change = f"{before.metrics[metric]:.3f} -> {after.metrics[metric]:.3f}"
        trainer.accelerator.print(f"{label}, on {len(eval_rows)} held-out rows: {change}")


def _rollout_size(given: Namespace) -> dict[str, Any]:
    """Sample for several optimiser steps at once, unless the user has given the rollout's size."""
    if given.generation_batch_size is not None:
        return {}
    return {"steps_per_generation": STEPS_PER_ROLLOUT * given.gradient_accumulation_steps}


@dataclass
class Arguments(HeldOutArguments):
    eval_size: int = field(default=64, metadata={"help": "The most rows to hold out."})

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.eval_share or not self.eval_size:
            raise ValueError("This recipe reports on held-out rows, so --eval_share and --eval_size must be above 0.")


if __name__ == "__main__":
    run(main)
