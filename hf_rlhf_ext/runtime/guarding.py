"""Making any `Trainer` safe to stop: whole checkpoints, Ctrl-C and SIGTERM, and resuming."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, TrainerCallback

from ..models.loading import keep_4bit_trainable
from ..rewards.protocol import RewardError
from .checkpoints import check_resumable, is_whole, mark_whole, rotate, set_aside_from, starting_point, unmark
from .devices import check_engine, check_launch
from .processes import all_reduce_sum, failing_together

logger = logging.getLogger(__name__)


class Guarded:
    """Inherit from this before `Trainer`, and `train` runs inside `guarded`."""

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        with guarded(self, resume_from_checkpoint) as checkpoint:
            if checkpoint is not None:
                self._restore(Path(checkpoint))
            return super().train(checkpoint, *args, **kwargs)  # type: ignore[misc]

    def _restore(self, folder: Path) -> None:
        """Load whatever this trainer keeps in a checkpoint beyond what `Trainer` does."""


@contextmanager
def guarded(trainer: Any, resume_from_checkpoint: str | bool | None) -> Iterator[str | None]:
    """Yields what to pass to `Trainer.train`. After a signal, raises KeyboardInterrupt or SystemExit on leaving."""
    args = trainer.args
    check_launch(args)
    check_engine(trainer)
    keep_4bit_trainable(trainer.model)
    resume = args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
    with failing_together():
        checkpoint = starting_point(args.output_dir, resume)
    if checkpoint is not None:
        check_resumable(checkpoint, args.world_size)
    if str(resume).lower() not in ("none", "false") and args.should_log:
        logger.warning(f"Resuming {checkpoint}." if checkpoint else f"No checkpoint in {args.output_dir}: starting.")

    guard = _Guard(trainer)
    trainer.add_callback(guard)
    # Trainer would delete the old checkpoints before the new one is whole.
    args.save_total_limit = None
    # Some models' weights are renamed as they are saved, and Trainer would skip those when it loads a checkpoint.
    if renames := isinstance(model := trainer.model, PreTrainedModel):
        model.save_pretrained = partial(model.save_pretrained, save_original_format=False)
    try:
        with guard.catching_signals():
            yield None if checkpoint is None else str(checkpoint)
    except RewardError:
        # Rewards are computed between updates, and fail on all processes together, so the state is sound.
        if guard.saved_step not in (None, trainer.state.global_step):
            guard.before_save(args, trainer.state)
            trainer._save_checkpoint(trainer.model_wrapped, None)
            trainer.callback_handler.on_save(args, trainer.state, trainer.control)
            guard.announce(args)
        raise
    finally:
        args.save_total_limit = guard.limit
        trainer.remove_callback(guard)
        if renames:
            del model.save_pretrained
        if guard.was_finished:
            del trainer.get_batch_samples
    if guard.stopped_by:
        guard.announce(args)
        raise KeyboardInterrupt if guard.stopped_by == signal.SIGINT else SystemExit(128 + guard.stopped_by)


class _Guard(TrainerCallback):
    def __init__(self, trainer: Any) -> None:
        self.trainer, self.accelerator, self.limit = trainer, trainer.accelerator, trainer.args.save_total_limit
        self.was_finished = self.has_stepped = False
        self.received = self.stopped_by = 0
        self.saved_step: int | None = None

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()

        def receive(number: int, _frame: Any) -> None:
            # A launcher passes on a Ctrl-C that its processes may also get from the terminal.
            if self.received and number == signal.SIGINT and self.accelerator.num_processes == 1:
                raise KeyboardInterrupt
            self.received = number
            logger.warning("Finishing this step, then saving.")

        earlier = {number: signal.signal(number, receive) for number in numbers}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.saved_step = state.global_step
        if state.global_step >= state.max_steps:
            # Trainer looks at the step count only after a step, so it would take one more.
            self.was_finished = control.should_training_stop = True
            self.trainer.get_batch_samples = lambda *_: ([], None)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self.has_stepped:
            self.has_stepped = True
            if args.should_save and (aside := set_aside_from(Path(args.output_dir), state.global_step)):
                logger.warning(f"The checkpoints after the one that was resumed are now in {aside}.")
            self.accelerator.wait_for_everyone()
        number = self.received
        if args.world_size > 1:  # a signal may reach one process alone, or each during another step
            votes = all_reduce_sum(
                torch.tensor([number == signal.SIGINT, number == signal.SIGTERM], device=args.device).int()
            )
            number = signal.SIGTERM if votes[1] else signal.SIGINT if votes[0] else 0
        if number:
            self.stopped_by = number
            control.should_save = control.should_training_stop = True
            # Trainer drops the save after an evaluation that is not the best, if it saves only the best.
            control.should_evaluate &= args.save_strategy != "best"
        # Trainer logs every so many steps, and would never log those that are left over at the end.
        control.should_log |= control.should_training_stop and args.logging_strategy != "no"
        if control.should_save:
            self.before_save(args, state)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.stopped_by or self.was_finished:  # no epoch really ended
            control.should_save = control.should_evaluate = False
        elif control.should_save:
            self.before_save(args, state)

    def before_save(self, args: Any, state: Any) -> None:
        """A step that also ends an epoch may be saved twice."""
        if args.should_save:
            unmark(_folder(args, state.global_step))
        self.accelerator.wait_for_everyone()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.saved_step = state.global_step
        self.accelerator.wait_for_everyone()
        if args.should_save:
            mark_whole(folder := _folder(args, state.global_step), args.world_size, args.save_only_model)
            rotate(folder, self.limit, state.best_model_checkpoint)
        self.accelerator.wait_for_everyone()

    def announce(self, args: Any) -> None:
        if args.should_log and is_whole(folder := _folder(args, self.saved_step or 0)):
            logger.warning(f"Stopped, and saved {folder}. train(resume_from_checkpoint=True) goes on from there.")


def _folder(args: Any, step: int) -> Path:
    return Path(args.output_dir) / f"checkpoint-{step}"
