"""Making any `Trainer` safe: one run to a folder, whole checkpoints, no divergence, signals, and resuming."""

import random
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..models.loading import keep_4bit_trainable
from ..models.swapping import swapped_attributes
from ..rewards.protocol import RewardError
from ..terminal import HIDDEN, get_logger
from . import checkpoints
from .devices import check_engine, check_launch
from .divergence import DivergenceCheck
from .processes import all_reduce_sum, failing_together
from .resuming import NewSettings, fixed_on_resume, record_of_run
from .signals import Signals, Stopped, pass_on

logger = get_logger(__name__)

_HOLDING: WeakSet[Trainer] = WeakSet()


class Guarded:
    """Inherit from this before `Trainer`, and `train` runs inside `guarded`."""

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        with guarded(self, resume_from_checkpoint) as checkpoint:
            if checkpoint is not None:
                self._restore(Path(checkpoint))
            return super().train(checkpoint, *args, **kwargs)  # type: ignore[misc]

    def _fixed_on_resume(self) -> dict[str, Any]:
        """What must be the same in a run that resumes this one."""
        return fixed_on_resume(self)

    def _restore(self, folder: Path) -> None:
        """Load whatever this trainer keeps in a checkpoint beyond what `Trainer` does."""


@contextmanager
def holding_output_dir(trainer: Trainer) -> Iterator[None]:
    """Refuses any other run that folder meanwhile."""
    with ExitStack() as stack:
        with failing_together():
            if trainer.args.process_index == 0 and trainer not in _HOLDING:
                stack.enter_context(checkpoints.locked(Path(trainer.args.output_dir)))
                _HOLDING.add(trainer)
                stack.callback(_HOLDING.discard, trainer)
        yield


@contextmanager
def guarded(trainer: Trainer, resume_from_checkpoint: str | bool | None) -> Iterator[str | None]:
    """Yields what to pass to `Trainer.train`. After a signal, raises KeyboardInterrupt or SystemExit on leaving."""
    args = trainer.args
    check_launch(args)
    check_engine(trainer)
    keep_4bit_trainable(trainer.model)
    args.hub_token = args.hub_token and _Secret(args.hub_token)
    with holding_output_dir(trainer), _random_state_restored(args.device):
        checkpoint, run = _starting_point(trainer, resume_from_checkpoint)
        guard = _Guard(trainer, run)
        with guard.installed(checkpoint), guard.signals.catching(), guard.saving_on_failure():
            yield None if checkpoint is None else str(checkpoint)
    if guard.stopped_by:
        guard.announce()
        pass_on(guard.stopped_by)


def _starting_point(trainer: Trainer, resume: str | bool | None) -> tuple[Path | None, dict[str, Any]]:
    args, run = trainer.args, {}
    resume = args.resume_from_checkpoint if resume is None else resume
    with failing_together():
        checkpoint = checkpoints.starting_point(args.output_dir, resume)
        if args.should_save:  # the other processes may hold other shards, or none
            fixed = trainer._fixed_on_resume() if isinstance(trainer, Guarded) else fixed_on_resume(trainer)
            run = record_of_run(trainer, fixed, checkpoint)
    if str(resume).lower() not in ("none", "false") and args.should_log:
        logger.warning(f"Resuming {checkpoint}." if checkpoint else f"No checkpoint in {args.output_dir}: starting.")
        for folder in checkpoints.checkpoints_in(Path(args.output_dir)):
            if (folder / checkpoints.MARKER).exists() and (fault := checkpoints.fault_of(folder)):
                logger.warning(f"{folder.name} is damaged: {fault}.")
    return checkpoint, run


class _Guard(TrainerCallback):
    def __init__(self, trainer: Trainer, run: dict[str, Any]) -> None:
        self.trainer, self.args, self.run, self.limit = trainer, trainer.args, run, trainer.args.save_total_limit
        self._save_checkpoint, self._get_batch_samples = trainer._save_checkpoint, trainer.get_batch_samples
        self.signals = Signals(self.args.world_size)
        self.was_finished = self.has_stepped = self.is_updating = False
        self.stopped_by = 0
        self.saved_step: int | None = None

    @contextmanager
    def installed(self, checkpoint: Path | None) -> Iterator[None]:
        trainer, divergence = self.trainer, DivergenceCheck(self.trainer)
        callbacks: list[TrainerCallback] = [divergence, self]
        methods = {
            "training_step": divergence.training_step,
            "get_batch_samples": self.get_batch_samples,
            "_save_checkpoint": self.save_checkpoint,
        }
        if checkpoint is not None:
            callbacks.append(settings := NewSettings(trainer, checkpoint))
            methods["create_scheduler"] = settings.create_scheduler
        with ExitStack() as stack:
            stack.enter_context(swapped_attributes(trainer, **methods))
            # Trainer would delete the old checkpoints before the new one is whole.
            stack.enter_context(swapped_attributes(self.args, save_total_limit=None))
            if isinstance(model := trainer.model, PreTrainedModel):
                # Some weights are renamed as they are saved, and Trainer would skip those when it loads a checkpoint.
                as_they_are = partial(model.save_pretrained, save_original_format=False)
                stack.enter_context(swapped_attributes(model, save_pretrained=as_they_are))
            for callback in callbacks:
                trainer.add_callback(callback)
                stack.callback(trainer.remove_callback, callback)
            yield

    @contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        """Rewards run between updates, and fail or are stopped on all processes together, so the state is sound."""
        try:
            yield
        except Stopped as stop:
            self.stopped_by = stop.args[0]
            self._save_last_update()
        except RewardError:
            self._save_last_update()
            self.announce()
            raise
        except Exception:
            if not self.signals.received or self.is_updating or self.args.world_size > 1:
                raise
            self.stopped_by = self.signals.received  # which has also ended the data loader's workers
            self._save_last_update()

    def _save_last_update(self) -> None:
        if self.saved_step not in (None, self.trainer.state.global_step):
            self.save_checkpoint(self.trainer.model_wrapped, None)
            self.trainer.callback_handler.on_save(self.args, self.trainer.state, self.trainer.control)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        """Trainer looks at the step count only after a step, so a finished run would take one more."""
        return ([], None) if self.was_finished else self._get_batch_samples(*args, **kwargs)

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        state, should_save, wait = self.trainer.state, self.args.should_save, self.trainer.accelerator.wait_for_everyone
        folder, self.is_updating = self._folder(state.global_step), True
        with checkpoints.saving_into(folder) if should_save else nullcontext():
            if should_save:
                checkpoints.unmark(folder)  # a step that also ends an epoch may be saved twice
            wait()
            self._save_checkpoint(*args, **kwargs)
            wait()
            if should_save:
                checkpoints.mark_whole(folder, self.run)
        if should_save:
            checkpoints.rotate(folder, self.limit, state.best_model_checkpoint)
        self.saved_step, self.is_updating = state.global_step, False
        wait()

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.saved_step = state.global_step
        self.was_finished = control.should_training_stop = state.global_step >= state.max_steps

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.is_updating = True

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.is_updating = False
        if not self.has_stepped:
            self.has_stepped = True
            if args.should_save and (aside := checkpoints.set_aside_from(Path(args.output_dir), state.global_step)):
                logger.warning(f"The checkpoints after the one that was resumed are now in {aside}.")
            self.trainer.accelerator.wait_for_everyone()
        # A signal may reach one process alone, or each during another step.
        votes = torch.tensor([self.signals.received == number for number in (signal.SIGINT, signal.SIGTERM)])
        votes = all_reduce_sum(votes.int().to(args.device)) if args.world_size > 1 else votes
        if votes.any():
            self.stopped_by = signal.SIGTERM if votes[1] else signal.SIGINT
            control.should_save = control.should_training_stop = True
            control.should_evaluate = False  # there may be only seconds left
        elif args.save_strategy == "epoch" and state.global_step >= state.max_steps:
            control.should_save = False  # the epoch's end saves this step, and would write over a whole checkpoint
        # Trainer logs every so many steps, and would never log those that are left over at the end.
        control.should_log |= control.should_training_stop and args.logging_strategy != "no"

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self.stopped_by or self.was_finished:  # no epoch really ended
            control.should_save = control.should_evaluate = False

    def announce(self) -> None:
        if self.args.should_log and checkpoints.is_whole(folder := self._folder(self.saved_step or 0)):
            logger.warning(f"Stopped, and saved {folder}. train(resume_from_checkpoint=True) goes on from there.")

    def _folder(self, step: int) -> Path:
        return Path(self.args.output_dir) / f"checkpoint-{step}"


class _Secret(str):
    """`Trainer` pickles its arguments beside every model that it saves. This is pickled as None."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()

    def __deepcopy__(self, _memo: dict[int, object]) -> "_Secret":
        return self

    def __repr__(self) -> str:
        return HIDDEN


@contextmanager
def _random_state_restored(device: torch.device) -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
