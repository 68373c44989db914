"""What a recipe shows while it runs. `log_history` and `report_to` still get every figure."""

from typing import Any

from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerControl, TrainerState, TrainingArguments
from transformers.utils.logging import set_tqdm_hook

from ..terminal import printable

_FIRST = ("episodes", "reward")
_DETAILS = {"loss", "grad_norm", "learning_rate", "epoch", "policy_loss", "value_loss", "approx_kl", "kl_coef"}
_DETAILS |= {"reward_std"}


def quieten_loading() -> None:
    """Loading and saving weights get a progress bar only once they have taken a few seconds."""
    set_tqdm_hook(lambda factory, args, options: factory(*args, **{"delay": 3, "leave": False} | options))


def shorten_ppo_logs(trainer: Trainer) -> None:
    """In a terminal. A notebook has a table of its own."""
    for stock, brief in ((ProgressCallback, _BriefProgress), (PrinterCallback, _BriefPrinter)):
        if trainer.pop_callback(stock) is not None:
            trainer.add_callback(brief)


class _BriefProgress(ProgressCallback):
    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, float], **_: Any
    ) -> None:
        if self.training_bar is not None:
            self.training_bar.write(_line(logs))


class _BriefPrinter(PrinterCallback):
    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, float], **_: Any
    ) -> None:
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
