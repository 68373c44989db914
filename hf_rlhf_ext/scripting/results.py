"""What a recipe records at the end of a run: `summary.json`, the report, and the figures on the model's card."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from itertools import islice
from pathlib import Path

from transformers import Trainer, TrainingArguments

from ..records import each_row
from ..reports.runs import write_report
from ..rl.trainer import PPOTrainer
from ..runtime.checkpoints import saving_into
from ..runtime.mixin import with_safe_mixin
from ..terminal import redacted
from .arguments import RecipeArguments

_SUMMARY_FORMAT = 1
_TRAINING_PROMPTS_MEASURED = 256


def write_results(trainer: PPOTrainer, script: RecipeArguments) -> None:
    """Sample the `eval_dataset` from the model as it began and as it is now, for the summary, the report and the card.

    A trainer with no `eval_dataset` is measured on its first training prompts, as many as the script's `eval_size`.
    The card shows only held-out figures, so it then has none.
    """
    rows = None
    measured_on = "held-out prompts"
    if trainer.eval_dataset is None:
        count = getattr(script, "eval_size", None) or _TRAINING_PROMPTS_MEASURED
        rows = list(islice(each_row(trainer._source.known_rows(trainer.train_dataset)), count))
        measured_on = "training prompts"
        trainer.accelerator.print("No prompts are held out, so the figures below are measured on training prompts.")
    before = trainer.sample(rows, reference=True)
    after = trainer.sample(rows)
    write_summary(script, trainer.args, measured_on=measured_on, before=before.summary(), after=after.summary())
    write_report(trainer, before=before, after=after)
    write_card(trainer)


def write_summary(script: RecipeArguments, config: TrainingArguments, **results: object) -> None:
    """Write `summary.json` in `output_dir`: `settings`, with every flag as it was resolved, and the `results`."""
    if not config.should_save:
        return
    # Redacted before and after JSON has made text of what it does not know, as either form may show a secret.
    settings = redacted(json.loads(json.dumps(redacted(config.to_dict() | asdict(script)), default=str)))
    summary = {"format_version": _SUMMARY_FORMAT, "settings": settings, **results}
    text = json.dumps(summary, indent=1, ensure_ascii=False, default=str)
    folder = Path(config.output_dir)
    with saving_into(folder):
        (folder / "summary.json").write_text(text + "\n", encoding="utf-8")


def write_card(
    trainer: Trainer, *, before: Mapping[str, float] | None = None, after: Mapping[str, float] | None = None
) -> None:
    """Write the model's card again with what was measured since `train_and_save`. Under `push_to_hub`, upload it.

    Args:
        trainer: Any `Trainer`.
        before, after: Held-out metrics. Our own trainers already know those of `evaluate()` and `sample()`.
    """
    with with_safe_mixin(trainer):
        if before:
            trainer._note_held_out(before, is_untrained=True)
        if after:
            trainer._note_held_out(after)
        trainer.create_model_card()
        if trainer.args.push_to_hub and trainer.is_world_process_zero():
            trainer._push_results()
