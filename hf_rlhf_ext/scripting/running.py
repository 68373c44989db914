"""Training to the end, and what is left behind."""

import copy
import json
import os
import shlex
import sys
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import psutil
from transformers import GenerationConfig, Trainer, TrainingArguments

from ..engines import unsharded_loading
from ..models.loading import task_of_adapter
from ..models.merging import merge_adapter
from ..rewards.protocol import RewardError
from ..runtime.checkpoints import checkpoints_in, is_whole, saving_into
from ..runtime.guarding import Guarded, guarded, holding_output_dir
from ..terminal import HIDDEN, printable, without_secrets
from ..trainers.ppo import PPOTrainer
from .arguments import RecipeArguments
from .console import quieten_loading, shorten_ppo_logs

_SUMMARY_FORMAT = 1


def run(main: Callable[[], Any]) -> None:
    """Call a recipe's `main`, showing a mistake in its input as a message and not a traceback."""
    quieten_loading()
    try:
        main()
    except (ValueError, OSError, ImportError, FloatingPointError) as error:
        if os.environ.get("HF_RLHF_EXT_TRACEBACK"):
            raise
        has_own_code = isinstance(error, RewardError) and error.__cause__ is not None
        lines = traceback.format_exception(error.__cause__) if has_own_code else []
        print(printable(without_secrets("".join([*lines, f"error: {error}"]))), file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


def train_and_save(trainer: Trainer, script: RecipeArguments) -> None:
    """Train any `Trainer` so that it is safe to stop, resuming if asked to, and save the model in `output_dir`."""
    args = trainer.args
    if isinstance(trainer, PPOTrainer):
        shorten_ppo_logs(trainer)
    with holding_output_dir(trainer):
        _train(trainer)
        trainer.model.config.use_cache = True  # Trainer turned it off, and would save it so
        with saving_into(Path(args.output_dir)) if args.should_save else nullcontext():
            trainer.save_model()
        trainer.accelerator.wait_for_everyone()
        if script.merge_adapter:
            _save_merged(trainer, script)
    merged = f", and merged in {Path(args.output_dir, 'merged')}" if script.merge_adapter else ""
    trainer.accelerator.print(f"Saved in {args.output_dir}{merged}")


def write_summary(script: RecipeArguments, config: TrainingArguments, **results: Any) -> None:
    """Write `summary.json` in `output_dir`: `settings`, with every flag as it was resolved, and the `results`."""
    if config.should_save:
        settings = json.loads(without_secrets(json.dumps(config.to_dict() | asdict(script), default=str)))
        summary = {"format_version": _SUMMARY_FORMAT, "settings": settings, **results}
        text = json.dumps(summary, indent=1, ensure_ascii=False, default=str)
        with saving_into(folder := Path(config.output_dir)):
            (folder / "summary.json").write_text(text + "\n", encoding="utf-8")


def _train(trainer: Trainer) -> None:
    args = trainer.args
    try:
        if isinstance(trainer, Guarded):
            trainer.train()
        else:
            with guarded(trainer, None) as checkpoint:
                trainer.train(checkpoint)
    except (KeyboardInterrupt, SystemExit, RewardError) as error:
        if args.should_log and any(map(is_whole, checkpoints_in(Path(args.output_dir)))):
            print(f"To resume: {_resume_command(args)}", file=sys.stderr, flush=True)
        if isinstance(error, SystemExit) and not error.code:
            sys.exit("error: sys.exit() was called before training had ended.")
        raise


def _save_merged(trainer: Trainer, script: RecipeArguments) -> None:
    """From the saved adapter, as the model in training may be split across processes."""
    trained, folder = trainer.accelerator.unwrap_model(trainer.model), Path(trainer.args.output_dir)
    task = task_of_adapter(trained.active_peft_config)
    if trainer.args.should_save:
        config = copy.deepcopy(trained.config)  # it knows the labels of a new head
        vars(config).pop("quantization_config", None)
        with unsharded_loading():
            saved = replace(script, model_name_or_path=str(folder))
            merged = merge_adapter(saved.load_model(task, config=config))
        if task == "causal_lm":
            is_ppo = isinstance(trainer, PPOTrainer)
            merged.generation_config = GenerationConfig.from_pretrained(folder) if is_ppo else trained.generation_config
        with saving_into(folder / "merged"):
            merged.save_pretrained(folder / "merged")
            (trainer.processing_class or script.load_tokenizer()).save_pretrained(folder / "merged")
    trainer.accelerator.wait_for_everyone()


def _resume_command(args: TrainingArguments) -> str:
    process, output_dir = psutil.Process(), args.output_dir
    words = (process.parent() or process if "LOCAL_RANK" in os.environ else process).cmdline()
    if output_dir not in words:
        words += ["--output_dir", output_dir]
    if words[-2:] != ["--resume_from_checkpoint", "true"]:
        words += ["--resume_from_checkpoint", "true"]
    words = [word.replace(args.hub_token, HIDDEN) if args.hub_token else word for word in words]
    return shlex.join(map(without_secrets, words))
