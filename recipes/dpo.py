"""Teach a language model to prefer the chosen answer of each pair. See docs/dpo.md."""

from dataclasses import dataclass, field
from pathlib import Path

from hf_rlhf_ext import DPOConfig, DPOTrainer, load_rows, split_rows
from hf_rlhf_ext.scripting import RecipeArguments, parse_arguments, run, train_and_save, write_summary

DEFAULTS = {"learning_rate": 1e-5, "num_train_epochs": 1, "max_length": 512, "save_total_limit": 1}
BUILT_IN_PAIRS = Path(__file__).parent / "samples" / "courteous_pairs.jsonl"  # model-written


@dataclass
class Arguments(RecipeArguments):
    eval_share: float = field(default=0.1, metadata={"help": "The share of pairs to hold out; 0 for none."})


def main(argv: list[str] | None = None) -> None:
    script, config = parse_arguments(Arguments, DPOConfig, argv, name="dpo", defaults=DEFAULTS)
    if not 0 <= script.eval_share < 1:
        raise ValueError(f"--eval_share is {script.eval_share}; it must be at least 0 and below 1.")
    rows = load_rows(script.dataset or str(BUILT_IN_PAIRS), kind="preference", seed=config.seed)
    parts = split_rows(rows, 1.0 - script.eval_share, script.eval_share, 0, seed=config.seed)

    model, tokenizer = script.load_for(config)
    trainer = DPOTrainer(
        model,
        args=config,
        train_dataset=parts["train"],
        eval_dataset=parts["eval"] or None,
        processing_class=tokenizer,
    )
    train_and_save(trainer, script)

    metrics = trainer.evaluate() if parts["eval"] else {}
    accuracy = metrics.get("eval_rewards/accuracies")
    write_summary(script, config, accuracy=accuracy, metrics=metrics)
    if metrics:
        trainer.accelerator.print(f"Accuracy on {len(trainer.eval_dataset)} held-out pairs: {accuracy:.3f}")


if __name__ == "__main__":
    run(main)
