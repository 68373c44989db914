"""What a recipe prints while it runs: one short line for each log of an RL run, and the command that resumes it."""

import json
import os
import shlex
from contextlib import suppress
from typing import Any

import psutil
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerControl, TrainerState, TrainingArguments

from ..terminal import HIDDEN, is_secret_name, printable, redacted, without_secrets

_SHOWN_FIRST = ("step", "episodes", "reward", "length")
_NOT_SHOWN = {
    *("loss", "grad_norm", "learning_rate", "epoch"),
    *("policy_loss", "value_loss", "approx_kl", "kl_coef", "reward_std"),
}


def shorten_rl_logs(trainer: Trainer) -> None:
    """Print only the main metrics in a terminal. Trackers still get them all, and a notebook has a table of its own."""
    for stock, brief in ((ProgressCallback, _BriefProgress), (PrinterCallback, _BriefPrinter)):
        if trainer.pop_callback(stock) is not None:
            trainer.add_callback(brief)


class _BriefProgress(ProgressCallback):
    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, float], **_: Any
    ) -> None:
        if self.training_bar is not None:
            self.training_bar.write(_brief_line(logs, state))


class _BriefPrinter(PrinterCallback):
    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, float], **_: Any
    ) -> None:
        if state.is_world_process_zero:
            print(_brief_line(logs, state), flush=True)


def _brief_line(logs: dict[str, float], state: TrainerState) -> str:
    logs = logs | {"step": state.global_step}
    if "completions/mean_length" in logs:
        logs["length"] = round(logs["completions/mean_length"])
    parts = []
    for name in dict.fromkeys([*_SHOWN_FIRST, *logs]):
        if name in logs and _is_main_metric(name):
            value = logs[name]
            parts.append(f"{name} {value:,}" if isinstance(value, int) else f"{name} {value:.2f}")
    return printable("  ".join(parts))


def _is_main_metric(name: str) -> bool:
    is_detail = name.removeprefix("eval_").removeprefix("train_") in _NOT_SHOWN or "/" in name
    return not (is_detail or name.endswith(("_per_second", "_flos")))


def resume_command(args: TrainingArguments) -> str:
    """The command that started this run, with the flags that resume it, and with `***` for any secret."""
    process = psutil.Process()
    if "LOCAL_RANK" in os.environ:  # The user typed the launcher's command.
        process = process.parent() or process
    words = process.cmdline()
    if args.output_dir not in words:
        words += ["--output_dir", args.output_dir]
    if words[-2:] != ["--resume_from_checkpoint", "true"]:
        words += ["--resume_from_checkpoint", "true"]
    return shlex.join(map(_word_without_secrets, ["", *words], words))


def _word_without_secrets(previous: str, word: str) -> str:
    """One word of a command line, which may be the value of the `previous` one, or `--flag=value`, or JSON."""
    if word.startswith("--"):
        flag, _, value = word.partition("=")
        return f"{flag}={_word_without_secrets(flag, value)}" if value else word
    if previous.startswith("--") and is_secret_name(previous[2:]):
        return HIDDEN
    with suppress(ValueError):
        settings = json.loads(word)
        cleaned = redacted(settings)
        if cleaned is not settings:
            return json.dumps(cleaned)
    return without_secrets(word)
