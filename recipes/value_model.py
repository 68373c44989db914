"""Learn a value for each step or for a whole trajectory, or where a text's faults lie. See docs/value-models.md."""

import random
from dataclasses import dataclass, field

from datasets import Dataset
from transformers import TrainingArguments

from hf_rlhf_ext import ValueTrainer, load_rows
from hf_rlhf_ext.scripting import HeldOutArguments, parse_arguments, run, train_and_save, write_card, write_summary

DEFAULTS = {"learning_rate": 5e-5, "num_train_epochs": 1, "logging_steps": 10, "save_total_limit": 1}


def main(argv: list[str] | None = None) -> None:
    script, config = parse_arguments(Arguments, TrainingArguments, argv, name="value_model", defaults=DEFAULTS)
    train_rows, eval_rows = script.hold_out(read_rows(script, config.seed), config.seed)

    trainer = ValueTrainer(
        script.load_model,  # The trainer asks it for the head that the rows need.
        config,
        train_dataset=train_rows,
        eval_dataset=eval_rows or None,
        processing_class=script.load_tokenizer(),
        max_length=script.max_length,
        step_separator=script.step_separator.replace("\\n", "\n"),
    )
    train_and_save(trainer, script)

    metrics = trainer.evaluate() if eval_rows else {}
    write_summary(script, config, metrics=metrics)
    write_card(trainer)
    if metrics:
        trainer.log_metrics("eval", metrics)


@dataclass
class Arguments(HeldOutArguments):
    kind: str = field(
        default="auto",
        metadata={
            "choices": ["auto", "spans", "stepwise", "value"],
            "help": "What the rows label: marked spans, each step, or the whole trajectory.",
        },
    )
    max_length: int = field(default=1024, metadata={"help": "Tokens in a row; longer rows are cut and counted."})
    step_separator: str = field(default="\n\n", metadata={"help": "The text between two steps; \\n is a new line."})
    eval_share: float = field(default=0.2, metadata={"help": "The fraction of the rows to hold out; 0 for none."})


def read_rows(script: Arguments, seed: int) -> Dataset:
    """With --kind auto, read steps or spans where the rows have them, and otherwise one value for each row."""
    kinds = ["stepwise", "spans", "value"] if script.kind == "auto" else [script.kind]
    errors = []
    for kind in kinds:
        try:
            return load_rows(script.dataset or counting_rows(seed), kind=kind, seed=seed)
        except ValueError as error:
            if "cannot tell which columns" not in str(error):  # A bad row must not change the kind.
                raise
            errors.append(str(error))
    raise ValueError("\n".join(dict.fromkeys(errors)))


def counting_rows(seed: int) -> Dataset:
    """Counts that should go up by one in each step. Half of them end on a step that does not."""
    rng = random.Random(seed)
    rows = []
    for _ in range(800):
        start = rng.randint(1, 60)
        length = rng.randint(1, 4)
        ends_right = rng.random() < 0.5
        numbers = list(range(start + 1, start + length + 1))
        if not ends_right:
            numbers[-1] = rng.choice([number for number in range(1, 65) if number != numbers[-1]])
        rows.append(
            {
                "prompt": f"Count up from {start}",
                "completions": [f"Then {number}" for number in numbers],
                "labels": [True] * (length - 1) + [ends_right],
            }
        )
    return Dataset.from_list(rows)


if __name__ == "__main__":
    run(main)
