"""Fine-tune a language model on any mix of texts, instructions, chats and preference sets. See docs/sft.md."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from transformers import Trainer, TrainingArguments
from trl import pack_dataset

from hf_rlhf_ext import SFTCollator, load_rows, split_rows
from hf_rlhf_ext.scripting import RecipeArguments, parse_arguments, run, train_and_save, write_card, write_summary

DEFAULTS = {"eval_strategy": "epoch", "save_strategy": "epoch", "save_total_limit": 2, "prediction_loss_only": True}
BUILT_IN_SAMPLE = Path(__file__).parent / "samples" / "sft_kitchen.jsonl"  # model-written
MOST_HELD_OUT = 200


def main(argv: list[str] | None = None) -> None:
    script, config = parse_arguments(Arguments, TrainingArguments, argv, name="sft", defaults=DEFAULTS)
    if script.skip_unused_logits and config.label_smoothing_factor:
        raise ValueError("--skip_unused_logits does not work with --label_smoothing_factor, which reads all logits.")
    rows = load_rows(script.dataset or BUILT_IN_SAMPLE, kind="sft", seed=config.seed, on_error=script.on_error)
    parts = split_rows(rows, *script.split_sizes(len(rows)), seed=config.seed)

    model, tokenizer = script.load_for(config)
    collator = SFTCollator(
        tokenizer,
        script.max_length,
        padding_free=script.padding_free or script.packing,
        skip_unused_logits=script.skip_unused_logits,
        model=model,
    )
    train_rows, eval_rows, test_rows = (collator.prepare(part) for part in parts.values())
    row_counts = {"train": len(train_rows), "eval": len(eval_rows), "test": len(test_rows)}
    if script.packing:
        train_rows = collator.prepare(pack_dataset(train_rows, script.max_length))
    if not eval_rows:
        config.eval_strategy = "no"
    trainer = Trainer(model, config, collator, train_rows, eval_rows or None, processing_class=tokenizer)

    results: dict[str, float] = {}
    # DeepSpeed and FSDP cannot train a model that they have first set up for evaluation.
    if test_rows and not (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled):
        results["test_loss_before"] = trainer.predict(test_rows).metrics["test_loss"]
    train_and_save(trainer, script)
    if test_rows:
        loss = trainer.predict(test_rows).metrics["test_loss"]
        perplexity = math.exp(min(loss, 700))  # A larger power would overflow.
        results |= {"test_loss": loss, "test_perplexity": perplexity}
        before = f" (before training: {results['test_loss_before']:.3f})" if "test_loss_before" in results else ""
        trainer.accelerator.print(f"Test loss {loss:.3f}{before}, perplexity {perplexity:.1f}")
        figures_before = {"test_loss": results["test_loss_before"]} if before else None
        write_card(trainer, before=figures_before, after={"test_loss": loss})
    write_summary(script, config, rows=row_counts, counts=collator.counts, **results)


@dataclass
class Arguments(RecipeArguments):
    train_size: float = field(default=1000, metadata={"help": "Rows to train on; or, up to 1, a fraction of all rows."})
    eval_size: float | None = field(
        default=None, metadata={"help": "Rows to evaluate on after each epoch. By default, up to 200."}
    )
    test_size: float | None = field(
        default=None, metadata={"help": "Rows to test on at the end. By default, up to 200."}
    )
    max_length: int = field(default=256, metadata={"help": "Tokens in a row; longer rows are cut and counted."})
    padding_free: bool = field(default=False, metadata={"help": "Lay each batch out as one row, with no padding."})
    packing: bool = field(default=False, metadata={"help": "Pack short rows together, up to max_length tokens."})
    skip_unused_logits: bool = field(
        default=False, metadata={"help": "Run the LM head only on the positions that predict a target."}
    )
    on_error: str = field(
        default="raise",
        metadata={"choices": ["raise", "skip"], "help": "Whether a bad row stops the run or is skipped."},
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.train_size <= 0:
            raise ValueError(f"--train_size is {self.train_size:g}; it must be above 0.")

    def split_sizes(self, total: int) -> list[int | float]:
        """The sizes of the train, eval and test parts, for `split_rows`: an int is a count, and a float a fraction."""
        default = MOST_HELD_OUT
        if self.train_size <= 1:  # The parts would shrink in proportion, and most of a small file would be held out.
            default = min(MOST_HELD_OUT, math.ceil(total / 10))
        sizes: list[int | float] = []
        for size in (self.train_size, self.eval_size, self.test_size):
            if size is None:
                sizes.append(default)
            else:
                sizes.append(int(size) if size > 1 else float(size))
        return sizes


if __name__ == "__main__":
    run(main)
