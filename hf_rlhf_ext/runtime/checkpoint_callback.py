"""Completing and rotating a run's checkpoints, and saving one when a signal or an error ends the run."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..terminal import get_logger
from . import checkpoints
from .processes import Signals, Stopped, all_reduce_sum, random_state, set_random_state

logger = get_logger(__name__)


class CheckpointCallback(TrainerCallback):
    """`SafeTrainerMixin` makes one for each call of `train`.

    Args:
        run: What each checkpoint's marker says of the run; see `resuming.describe_run`.
    """

    def __init__(self, trainer: Trainer, run: dict[str, Any]) -> None:
        self.trainer = trainer
        self.args = trainer.args
        self.run = run
        self.save_total_limit = trainer.args.save_total_limit
        self.signals = Signals(self.args.world_size)
        self.stopped_by = 0
        """The number of the signal that stopped the run, or 0."""
        self._began_finished = False
        self._has_stepped = False
        self._saved_step: int | None = None
        self._unsafe_step: int | None = None
        """While this is the step count, an update or a save is half done, so the weights must not be saved."""
        self._random_states: dict[int, Any] = {}
        """The generators' state at the end of the last step, under that step's number."""

    @contextmanager
    def saving(self) -> Iterator[None]:
        """`Trainer` writes a checkpoint inside this block. It is then marked complete, and older ones are rotated."""
        state = self.trainer.state
        is_writer = self.args.should_save
        wait_for_everyone = self.trainer.accelerator.wait_for_everyone
        folder = self.folder_at(state.global_step)
        self._unsafe_step = state.global_step
        with checkpoints.saving_into(folder) if is_writer else nullcontext():
            if is_writer:
                checkpoints.unmark(folder)  # A step that also ends an epoch may be saved twice.
            wait_for_everyone()
            yield
            wait_for_everyone()
            if is_writer:
                checkpoints.mark_complete(folder, self.run)
        if is_writer:
            checkpoints.rotate(folder, self.save_total_limit, state.best_model_checkpoint)
        self._saved_step = state.global_step
        self._unsafe_step = None
        wait_for_everyone()

    @contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        """Any error in this block saves the last finished update.

        Nothing is saved if the run has diverged, or if the error is one process's alone, since all must take part.
        """
        try:
            yield
        except Stopped as stop:
            self.stopped_by = stop.args[0]
            self._save_last_update()
        except (Exception, SystemExit) as error:
            is_on_all_processes = self.args.world_size == 1 or getattr(error, "is_on_all_processes", False)
            if not is_on_all_processes or isinstance(error, FloatingPointError):
                raise
            if not self._save_last_update():
                raise
            # A signal may have caused the error, by ending the data loader's workers. Then the signal counts.
            self.stopped_by = self.signals.received
            if not self.stopped_by:
                self.announce_stop()
                raise

    def _save_last_update(self) -> bool:
        """Returns False if the weights are part of the way into the next update, and so cannot be saved."""
        trainer = self.trainer
        step = trainer.state.global_step
        if self._unsafe_step == step:
            return False
        if self._saved_step not in (None, step):
            if step in self._random_states:  # Dropout has drawn from the generators since that step ended.
                set_random_state(self._random_states[step], self.args.device)
            trainer._save_checkpoint(trainer.model_wrapped, None)
            trainer.callback_handler.on_save(self.args, trainer.state, trainer.control)
        return True

    def announce_stop(self) -> None:
        """Say which checkpoint the stopped run can go on from."""
        folder = self.folder_at(self._saved_step or 0)
        if self.args.should_log and checkpoints.is_complete(folder):
            logger.warning(f"Stopped, and saved {folder}. Set resume_from_checkpoint to continue the run.")

    def folder_at(self, step: int) -> Path:
        return Path(self.args.output_dir) / f"checkpoint-{step}"

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._saved_step = state.global_step
        self._began_finished = state.global_step >= state.max_steps
        control.should_training_stop = self._began_finished

    def on_step_begin(self, *_args: Any, **_kwargs: Any) -> None:
        if self.trainer.is_deepspeed_enabled:  # DeepSpeed updates the weights within the last backward pass.
            self.on_pre_optimizer_step()

    def on_pre_optimizer_step(self, *_args: Any, **_kwargs: Any) -> None:
        self._unsafe_step = self.trainer.state.global_step

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._random_states = {state.global_step: random_state(args.device)}
        if not self._has_stepped:
            self._has_stepped = True
            self._set_aside_later_checkpoints(state.global_step)

        if received := self._signal_on_any_process():
            self.stopped_by = received
            control.should_save = True
            control.should_training_stop = True
            control.should_evaluate = False  # There may be only seconds left.
        elif args.save_strategy == "epoch" and state.global_step >= state.max_steps:
            control.should_save = False  # The epoch's end saves this step, and would write over a whole checkpoint.
        # `Trainer` logs every so many steps, and would never log those that are left over at the end.
        if control.should_training_stop and args.logging_strategy != "no":
            control.should_log = True

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self.stopped_by or self._began_finished:  # No epoch really ended.
            control.should_save = False
            control.should_evaluate = False

    def _set_aside_later_checkpoints(self, step: int) -> None:
        """A run that resumes an earlier checkpoint must not mix its own with those that followed that one."""
        if self.args.should_save and (aside := checkpoints.set_aside_from(Path(self.args.output_dir), step)):
            logger.warning(f"The checkpoints after the one that was resumed are now in {aside}.")
        self.trainer.accelerator.wait_for_everyone()

    def _signal_on_any_process(self) -> int:
        """SIGTERM, SIGINT or 0. A signal may reach one process alone, or each process during another step."""
        numbers = (signal.SIGTERM, signal.SIGINT)
        received = torch.tensor([int(self.signals.received == number) for number in numbers], dtype=torch.int32)
        if self.args.world_size > 1:
            received = all_reduce_sum(received.to(self.args.device))
        return next((number for number, count in zip(numbers, received.tolist(), strict=True) if count), 0)
