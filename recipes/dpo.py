"""Teach a language model to prefer the chosen answer of each pair. See docs/dpo.md."""

from dataclasses import dataclass
from pathlib import Path

from hf_rlhf_ext import DPOConfig, DPOTrainer, load_rows
from hf_rlhf_ext.scripting import HeldOutArguments, parse_arguments, run, train_and_save, write_card, write_summary

DEFAULTS = {"learning_rate": 1e-5, "num_train_epochs": 1, "max_length": 512, "save_total_limit": 1}
BUILT_IN_PAIRS = Path(__file__).parent / "samples" / "courteous_pairs.jsonl"  # model-written


def main(argv: list[str] | None = None) -> None:
    script, config = parse_arguments(Arguments, DPOConfig, argv, name="dpo", defaults=DEFAULTS)
    rows = load_rows(script.dataset or str(BUILT_IN_PAIRS), kind="preference", seed=config.seed)
    train_rows, eval_rows = script.hold_out(rows, config.seed)

    model, tokenizer = script.load_for(config)
    trainer = DPOTrainer(
        model, args=config, train_dataset=train_rows, eval_dataset=eval_rows or None, processing_class=tokenizer
    )
    train_and_save(trainer, script)

    metrics = trainer.evaluate() if eval_rows else {}
    accuracy = metrics.get("eval_rewards/accuracies")
    write_summary(script, config, accuracy=accuracy, metrics=metrics)
    write_card(trainer)
    if metrics:
        trainer.accelerator.print(f"Accuracy on {len(trainer.eval_dataset)} held-out pairs: {accuracy:.3f}")


@dataclass
class Arguments(HeldOutArguments):
    """Add a flag here as a field."""


if __name__ == "__main__":
    run(main)
