"""Learn a value for each step or for a whole trajectory, or where a text's faults lie. See docs/value-models.md."""

import random
from dataclasses import dataclass, field

from datasets import Dataset
from transformers import TrainingArguments

from hf_rlhf_ext import ValueTrainer, load_rows, split_rows
from hf_rlhf_ext.scripting import RecipeArguments, parse_arguments, run, train_and_save, write_summary

DEFAULTS = {"learning_rate": 5e-5, "num_train_epochs": 1, "logging_steps": 10, "save_total_limit": 1}


@dataclass
class Arguments(RecipeArguments):
    kind: str = field(
        default="auto",
        metadata={"choices": ["auto", "spans", "stepwise", "value"], "help": "Marked spans, steps, or a value a row."},
    )
    max_length: int = field(default=1024, metadata={"help": "Longer rows are cut, and counted."})
    step_separator: str = field(default="\n\n", metadata={"help": "What stands between steps; \\n is a new line."})
    eval_share: float = field(default=0.2, metadata={"help": "The share of rows to hold out; 0 for none."})


def counting_rows(seed: int) -> Dataset:
    """Counts that should go up by one in each step. Half of them stop at a step that does not."""
    generator, rows = random.Random(seed), []
    for _ in range(800):
        start, length, is_right = generator.randint(1, 60), generator.randint(1, 4), generator.random() < 0.5
        numbers = [*range(start + 1, start + length + 1)]
        numbers[-1] = numbers[-1] if is_right else generator.choice([n for n in range(1, 65) if n != numbers[-1]])
        steps, labels = [f"Then {number}" for number in numbers], [True] * (length - 1) + [is_right]
        rows.append({"prompt": f"Count up from {start}", "completions": steps, "labels": labels})
    return Dataset.from_list(rows)


def read_rows(script: Arguments, seed: int) -> Dataset:
    """With --kind auto, steps or spans where the rows have them."""
    errors = []
    for kind in ["stepwise", "spans", "value"] if script.kind == "auto" else [script.kind]:
        try:
            return load_rows(script.dataset or counting_rows(seed), kind=kind, seed=seed)
        except ValueError as error:
            if "cannot tell which columns" not in str(error):  # a bad row must not change the kind
                raise
            errors.append(str(error))
    raise ValueError("\n".join(dict.fromkeys(errors)))


def main(argv: list[str] | None = None) -> None:
    script, config = parse_arguments(Arguments, TrainingArguments, argv, name="value_model", defaults=DEFAULTS)
    if not 0 <= script.eval_share < 1:
        raise ValueError(f"--eval_share is {script.eval_share}; it must be at least 0 and below 1.")
    parts = split_rows(read_rows(script, config.seed), 1.0 - script.eval_share, script.eval_share, 0, seed=config.seed)

    trainer = ValueTrainer(
        script.load_model,  # The trainer asks it for the head that the rows need.
        config,
        train_dataset=parts["train"],
        eval_dataset=parts["eval"] or None,
        processing_class=script.load_tokenizer(),
        max_length=script.max_length,
        step_separator=script.step_separator.replace("\\n", "\n"),
    )
    train_and_save(trainer, script)

    metrics = trainer.evaluate() if parts["eval"] else {}
    write_summary(script, config, metrics=metrics)
    if metrics:
        trainer.log_metrics("eval", metrics)


if __name__ == "__main__":
    run(main)
