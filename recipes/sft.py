"""Fine-tune a language model on any mix of texts, instructions, chats and preference sets. See docs/sft.md."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from transformers import Trainer, TrainingArguments
from trl import pack_dataset

from hf_rlhf_ext import SFTCollator, load_rows, split_rows
from hf_rlhf_ext.scripting import RecipeArguments, parse_arguments, run, train_and_save, write_summary

DEFAULTS = {"eval_strategy": "epoch", "save_strategy": "epoch", "save_total_limit": 2, "prediction_loss_only": True}
BUILT_IN_SAMPLE = Path(__file__).parent / "samples" / "sft_kitchen.jsonl"  # model-written


@dataclass
class Arguments(RecipeArguments):
    train_size: float = field(default=1000, metadata={"help": "Rows to train on; up to 1, a share of all rows."})
    eval_size: float | None = field(default=None, metadata={"help": "Rows to evaluate on each epoch: up to 200."})
    test_size: float | None = field(default=None, metadata={"help": "Rows to test on at the end: up to 200."})
    max_length: int = field(default=256, metadata={"help": "Tokens in a row; longer rows are cut and counted."})
    padding_free: bool = field(default=False, metadata={"help": "Lay each batch out as one row."})
    packing: bool = field(default=False, metadata={"help": "Fill rows of max_length, padding-free."})
    skip_unused_logits: bool = field(default=False, metadata={"help": "Run the LM head only before targets."})
    on_error: str = field(default="raise", metadata={"choices": ["raise", "skip"], "help": "What a bad row does."})


def main(argv: list[str] | None = None) -> None:
    script, args = parse_arguments(Arguments, TrainingArguments, argv, name="sft", defaults=DEFAULTS)
    if script.train_size <= 0:
        raise ValueError(f"--train_size is {script.train_size:g}; it must be above 0.")
    if script.skip_unused_logits and args.label_smoothing_factor:
        raise ValueError("--skip_unused_logits does not work with --label_smoothing_factor, which reads all logits.")
    rows = load_rows(script.dataset or BUILT_IN_SAMPLE, kind="sft", seed=args.seed, on_error=script.on_error)
    held_out = 200 if script.train_size > 1 else min(200, math.ceil(len(rows) / 10))
    given = script.train_size, script.eval_size, script.test_size
    sizes = [held_out if size is None else int(size) if size > 1 else float(size) for size in given]
    parts = split_rows(rows, *sizes, seed=args.seed)

    model, tokenizer = script.load_for(args)
    collator = SFTCollator(
        tokenizer,
        script.max_length,
        padding_free=script.padding_free or script.packing,
        skip_unused_logits=script.skip_unused_logits,
        model=model,
    )
    train, evaluation, test = (collator.prepare(part) for part in parts.values())
    used = {"train": len(train), "eval": len(evaluation), "test": len(test)}
    if script.packing:
        train = collator.prepare(pack_dataset(train, script.max_length))
    if not evaluation:
        args.eval_strategy = "no"
    trainer = Trainer(model, args, collator, train, evaluation or None, processing_class=tokenizer)

    results: dict[str, float] = {}
    if test and not (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled):  # they shard in train
        results["test_loss_before"] = trainer.predict(test).metrics["test_loss"]
    train_and_save(trainer, script)
    if test:
        loss = trainer.predict(test).metrics["test_loss"]
        results |= {"test_loss": loss, "test_perplexity": math.exp(min(loss, 700))}
        before = f" (before training: {results['test_loss_before']:.3f})" if "test_loss_before" in results else ""
        trainer.accelerator.print(f"Test loss {loss:.3f}{before}, perplexity {results['test_perplexity']:.1f}")
    write_summary(script, args, rows=used, counts=collator.counts, **results)


if __name__ == "__main__":
    run(main)
