"""The progress table of an RL run in a notebook. This module needs IPython, so it is imported only there."""

from typing import Any

from transformers import TrainerControl, TrainerState, TrainingArguments
from transformers.utils.notebook import NotebookProgressCallback, NotebookTrainingTracker

_COLUMNS = {"Reward": "reward", "Length": "completions/mean_length", "KL": "kl"}
"""Each heading, with its metric."""
_HELD_OUT = "Held-out reward"


class RewardTable(NotebookProgressCallback):
    """`Trainer`'s table shows the loss, which says nothing of an RL run: on-policy, it is 0 whatever is learned.

    A cell stays empty where its metric was not measured, as the KL is not at every step of a run with no KL penalty.
    """

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._headings = ["Step", *_COLUMNS]
        if args.eval_strategy != "no" or args.eval_on_start:
            self._headings.append(_HELD_OUT)
        self._last_row: dict[str, object] = {}
        self.training_tracker: Any = NotebookTrainingTracker(state.max_steps, self._headings)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, float], **_: Any
    ) -> None:
        if "loss" in logs:  # a log of training, and not of an evaluation or of the run's end
            cells = {heading: f"{logs[name]:.4g}" for heading, name in _COLUMNS.items() if name in logs}
            self._write(state.global_step, cells)

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, metrics: dict[str, float], **_: Any
    ) -> None:
        if self.training_tracker is None:  # Outside a run, `evaluate` returns its metrics to the cell.
            return
        # Each of several evaluation sets has a reward under its own name. A user's own metric may end likewise.
        names = ["eval_reward"] if "eval_reward" in metrics else [name for name in metrics if name.endswith("_reward")]
        self._write(state.global_step, {_HELD_OUT: ", ".join(f"{metrics[name]:.4g}" for name in names)})

    def _write(self, step: int, cells: dict[str, str]) -> None:
        """A log and an evaluation of one step share a row."""
        if self._last_row.get("Step") != step:
            self._last_row = {**dict.fromkeys(self._headings, ""), "Step": step}
        self._last_row |= cells
        self.training_tracker.write_line(dict(self._last_row))
        self.training_tracker.display()
