"""Training to the end, what is shown meanwhile, and what is left behind."""

import argparse
import copy
import json
import os
import shlex
import sys
import traceback
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import (
    PrinterCallback,
    ProgressCallback,
    Trainer,
    TrainerState,
    TrainingArguments,
)

from ..models.adapters import merge_adapter
from ..models.loading import (
    HUB_SETTINGS,
    load_model,
    load_with_its_head,
    task_for_peft,
    tokenizer_of,
    unsharded_loading,
)
from ..models.stop_tokens import add_stop_tokens
from ..reports.runs import write_report
from ..rewards.protocol import RewardError
from ..rl.trainer import PPOTrainer
from ..runtime.checkpoints import checkpoints_in, is_complete, saving_into
from ..runtime.memory import explaining_out_of_memory
from ..runtime.mixin import holding_output_dir, with_safe_mixin
from ..terminal import HIDDEN, is_secret_name, printable, redacted, without_secrets
from .arguments import RecipeArguments

_SUMMARY_FORMAT = 1
_FIRST = ("episodes", "reward")
_DETAILS = {"loss", "grad_norm", "learning_rate", "epoch", "policy_loss", "value_loss", "approx_kl", "kl_coef"}
_DETAILS |= {"reward_std"}


def run(main: Callable[[], Any]) -> None:
    """Call a recipe's `main`, showing a mistake in its input as a message and not a traceback."""
    try:
        with explaining_out_of_memory():
            main()
    except (ValueError, OSError, ImportError, FloatingPointError, torch.OutOfMemoryError) as error:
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
    with holding_output_dir(trainer), with_safe_mixin(trainer):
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
        settings = redacted(json.loads(json.dumps(redacted(config.to_dict() | asdict(script)), default=str)))
        summary = {"format_version": _SUMMARY_FORMAT, "settings": settings, **results}
        text = json.dumps(summary, indent=1, ensure_ascii=False, default=str)
        with saving_into(folder := Path(config.output_dir)):
            (folder / "summary.json").write_text(text + "\n", encoding="utf-8")


def write_results(trainer: PPOTrainer, script: RecipeArguments) -> None:
    """Sample the `eval_dataset` from the model as it began and as it is now, into `summary.json` and `report.html`."""
    before, after = trainer.sample(reference=True), trainer.sample()
    write_summary(script, trainer.args, before=before.summary(), after=after.summary())
    write_report(trainer, before=before, after=after)


def _train(trainer: Trainer) -> None:
    args = trainer.args
    try:
        trainer.train()
    except BaseException as error:
        is_futile = not trainer.state.global_step or isinstance(error, FloatingPointError)
        if args.should_log and not is_futile and any(map(is_complete, checkpoints_in(Path(args.output_dir)))):
            print(f"To resume: {_resume_command(args)}", file=sys.stderr, flush=True)
        if isinstance(error, SystemExit) and not error.code:
            sys.exit("error: sys.exit() was called before training had ended.")
        raise


def _save_merged(trainer: Trainer, script: RecipeArguments) -> None:
    """From the saved adapter, as the model in training may be split across processes."""
    trained, folder = trainer.accelerator.unwrap_model(trainer.model), Path(trainer.args.output_dir)
    task = task_for_peft(trained.active_peft_config.task_type or "CAUSAL_LM")
    if trainer.args.should_save:
        config = copy.deepcopy(trained.config)  # it knows the labels of a new head
        vars(config).pop("quantization_config", None)
        with unsharded_loading():
            given = {"revision": script.model_revision, **script._loading_kwargs}
            hub = {name: value for name, value in given.items() if name in HUB_SETTINGS}
            merged = merge_adapter(load_model(folder, task=task, config=config, dtype=script.dtype, **hub))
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
    return shlex.join(map(_word_without_secrets, ["", *words], words))


def _word_without_secrets(previous: str, word: str) -> str:
    """One word of a command line, which may be the value of the `previous` one, or `--flag=value`, or JSON."""
    if word.startswith("--"):
        flag, equals, value = word.partition("=")
        return flag + equals + (value and _word_without_secrets(flag, value))
    if previous.startswith("--") and is_secret_name(previous[2:]):
        return HIDDEN
    with suppress(ValueError):
        settings = json.loads(word)
        if (cleaned := redacted(settings)) is not settings:
            return json.dumps(cleaned)
    return without_secrets(word)


def shorten_ppo_logs(trainer: Trainer) -> None:
    """In a terminal. A notebook has a table of its own."""
    for stock, brief in ((ProgressCallback, _BriefProgress), (PrinterCallback, _BriefPrinter)):
        if trainer.pop_callback(stock) is not None:
            trainer.add_callback(brief)


class _BriefProgress(ProgressCallback):
    def on_log(self, args: Any, state: TrainerState, control: Any, logs: dict[str, float], **_: Any) -> None:
        if self.training_bar is not None:
            self.training_bar.write(_line(logs))


class _BriefPrinter(PrinterCallback):
    def on_log(self, args: Any, state: TrainerState, control: Any, logs: dict[str, float], **_: Any) -> None:
        if state.is_world_process_zero:
            print(_line(logs), flush=True)


def _line(logs: dict[str, float]) -> str:
    names = [
        name
        for name in dict.fromkeys([*_FIRST, *logs])
        if name in logs
        and name.removeprefix("eval_").removeprefix("train_") not in _DETAILS
        and "/" not in name
        and not name.endswith(("_per_second", "_flos"))
    ]
    parts = (f"{name} {logs[name]:{',' if isinstance(logs[name], int) else '.2f'}}" for name in names)
    return printable("  ".join(parts))


def merge(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="hf-rlhf-ext merge", description="Fold a saved adapter into its base model.")
    parser.add_argument("adapter", type=Path, help="a run's folder or checkpoint, trained with --use_peft")
    parser.add_argument("--output_dir", type=Path, help="by default ADAPTER/merged")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"], help="to save in")
    arguments = parser.parse_args(argv)
    adapter, folder = arguments.adapter, arguments.output_dir or arguments.adapter / "merged"
    if not (adapter / "adapter_config.json").is_file():
        raise ValueError(f"{adapter} holds no adapter: it has no adapter_config.json.")
    if folder.exists() and any(folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty. Choose another --output_dir, or delete it.")

    model = merge_adapter(load_with_its_head(adapter)).to(getattr(torch, arguments.dtype))
    tokenizer = tokenizer_of(adapter)
    add_stop_tokens(model, tokenizer)
    with saving_into(folder):
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    print(f"Saved in {folder}")
