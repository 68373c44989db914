"""Making any `Trainer` safe: one run to a folder, whole checkpoints, no divergence, signals, and resuming."""

import shutil
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import torch
from accelerate.utils import is_peft_model
from torch import Tensor
from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..models.adapters import name_base, settle_base
from ..models.layers import gather_weights, swapped_attributes
from ..models.loading import keep_4bit_trainable, save_quantisation
from ..models.precision import train_in_float32
from ..terminal import HIDDEN, get_logger, without_secrets
from . import checkpoints
from .divergence import DivergenceCheck
from .footprint import Workload
from .memory import announce_device, explaining_out_of_memory, supervised_workload
from .processes import (
    Signals,
    Stopped,
    all_reduce_sum,
    check_engine,
    check_launch,
    failing_together,
    pass_on,
    random_state,
    set_random_state,
)
from .resuming import NewSettings, fixed_on_resume, record_of_run

logger = get_logger(__name__)

_HOLDING: WeakSet[Trainer] = WeakSet()


class SafeTrainerMixin(Trainer if TYPE_CHECKING else object):  # type: ignore[misc]
    """Inherit from this before `Trainer`. After a signal, `train` raises KeyboardInterrupt or SystemExit."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with explaining_out_of_memory():  # `Trainer` moves the model to the device here
            super().__init__(*args, **kwargs)

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        check_launch(self.args)
        check_engine(self)
        keep_4bit_trainable(self.model)
        if not (self.is_deepspeed_enabled or self.is_fsdp_enabled):  # they keep a float32 copy
            train_in_float32(self.model)
        _hide_secrets(self.args)
        with holding_output_dir(self), ExitStack() as stack:
            stack.callback(set_random_state, random_state(self.args.device), self.args.device)
            checkpoint, run = _starting_point(self, resume_from_checkpoint)
            self._settle_base()
            self._checkpoints = saver = CheckpointCallback(self, run)
            self._divergence, self._new_settings = DivergenceCheck(self), checkpoint and NewSettings(self, checkpoint)
            for callback in filter(None, (self._divergence, saver, self._new_settings)):
                self.add_callback(callback)
                stack.callback(self.remove_callback, callback)
            # Trainer would delete the old checkpoints before the new one is complete.
            stack.enter_context(swapped_attributes(self.args, save_total_limit=None))
            announce_device(self.model, self.args, self._workload())
            with saver.signals.catching(), saver.saving_on_failure(), explaining_out_of_memory(self):
                if checkpoint is not None:
                    self._restore(checkpoint)
                output = super().train(checkpoint and str(checkpoint), *args, **kwargs)
        if saver.stopped_by:
            saver.announce()
            pass_on(saver.stopped_by)
        return output

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        _hide_secrets(self.args)
        folder, base = Path(output_dir or self.args.output_dir).absolute(), self._settle_base()
        if base is not None and self.args.should_save:
            folder.mkdir(parents=True, exist_ok=True)
            run_folder = Path(self.args.output_dir).absolute()
            if Path(base).parent == run_folder and not folder.is_relative_to(run_folder):  # it must outlast the run
                base = str(shutil.copytree(base, folder / Path(base).name, dirs_exist_ok=True))
            name_base(self.model, base)
            save_quantisation(self.model, folder)
        super().save_model(output_dir, _internal_call)

    def _settle_base(self) -> str | None:
        """For an adapter, once, and before FSDP shards it. Only the main process learns the base model's name."""
        if is_peft_model(self.model) and not hasattr(self, "_base"):
            with gather_weights(self.model, self.deepspeed), failing_together():
                arguments = self.model, self.processing_class, Path(self.args.output_dir)
                self._base = settle_base(*arguments) if self.args.should_save else None
        return getattr(self, "_base", None)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        return ([], None) if self._is_finished() else super().get_batch_samples(*args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        """`Trainer` tells no callback the loss, and hides a NaN."""
        loss = super().training_step(*args, **kwargs)
        if hasattr(self, "_divergence"):
            self._divergence.losses.append(loss)
        return loss

    def create_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        """The last thing that `Trainer` calls before a checkpoint's optimiser settings replace the run's."""
        scheduler = super().create_scheduler(*args, **kwargs)
        if settings := getattr(self, "_new_settings", None):
            settings.groups = [dict(group) for group in self.optimizer.param_groups]
        return scheduler

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with self._checkpoints.saving(), ExitStack() as stack:
            if isinstance(model := self.model, PreTrainedModel):
                # Some weights are renamed as they are saved, and Trainer would skip those when it loads a checkpoint.
                as_they_are = partial(model.save_pretrained, save_original_format=False)
                stack.enter_context(swapped_attributes(model, save_pretrained=as_they_are))
            super()._save_checkpoint(*args, **kwargs)

    def _is_finished(self) -> bool:
        """Trainer looks at the step count only after a step, so a finished run that is resumed would take one more."""
        return 0 < self.state.max_steps <= self.state.global_step

    def _fixed_on_resume(self) -> dict[str, Any]:
        """What must be the same in a run that resumes this one."""
        return fixed_on_resume(self)

    def _workload(self) -> Workload:
        """The largest batches that this trainer runs, from which its peak memory is estimated."""
        return supervised_workload(self)

    def _restore(self, folder: Path) -> None:
        """Load whatever this trainer keeps in a checkpoint beyond what `Trainer` does."""


@contextmanager
def with_safe_mixin(trainer: Trainer) -> Iterator[None]:
    """Meanwhile a trainer of any class is one of a subclass that has `SafeTrainerMixin`."""
    own = type(trainer)
    if not isinstance(trainer, SafeTrainerMixin):
        trainer.__class__ = type(own.__name__, (SafeTrainerMixin, own), {})
    try:
        yield
    finally:
        trainer.__class__ = own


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


def _starting_point(trainer: SafeTrainerMixin, resume: str | bool | None) -> tuple[Path | None, dict[str, Any]]:
    args, run = trainer.args, {}
    resume = args.resume_from_checkpoint if resume is None else resume
    with failing_together():
        checkpoint = checkpoints.starting_point(args.output_dir, resume)
        if args.should_save:  # the other processes may hold other shards, or none
            run = record_of_run(trainer, trainer._fixed_on_resume(), checkpoint)
    if str(resume).lower() not in ("none", "false") and args.should_log:
        logger.warning(f"Resuming {checkpoint}." if checkpoint else f"No checkpoint in {args.output_dir}: starting.")
        for folder in checkpoints.checkpoints_in(Path(args.output_dir)):
            if (folder / checkpoints.MARKER).exists() and (fault := checkpoints.checkpoint_error(folder)):
                logger.warning(f"{folder.name} is damaged: {fault}.")
    return checkpoint, run


class CheckpointCallback(TrainerCallback):
    """Completes and rotates one run's checkpoints, and has one saved when a signal or an error ends the run."""

    def __init__(self, trainer: Trainer, run: dict[str, Any]) -> None:
        self.trainer, self.args, self.run, self.limit = trainer, trainer.args, run, trainer.args.save_total_limit
        self.signals = Signals(self.args.world_size)
        self.was_finished = self.has_stepped = False
        self.unsafe_step: int | None = None
        """While this is the step count, an update or a save is half done."""
        self.random_state: tuple[int, Any] = -1, None
        self.stopped_by = 0
        self.saved_step: int | None = None

    @contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        """Any error saves the last finished update, unless the run has diverged or not all processes can take part."""
        try:
            yield
        except Stopped as stop:
            self.stopped_by = stop.args[0]
            self._save_last_update()
        except (Exception, SystemExit) as error:
            is_shared = self.args.world_size == 1 or getattr(error, "is_on_all_processes", False)
            if not is_shared or isinstance(error, FloatingPointError):
                raise
            if not self._save_last_update():
                raise
            self.stopped_by = self.signals.received  # which may have caused it, by ending the data loader's workers
            if not self.stopped_by:
                self.announce()
                raise

    def _save_last_update(self) -> bool:
        """False if the weights are part of the way into the next."""
        trainer, step = self.trainer, self.trainer.state.global_step
        if self.unsafe_step == step:
            return False
        if self.saved_step not in (None, step):
            if self.random_state[0] == step:  # dropout has drawn from the generators since
                set_random_state(self.random_state[1], self.args.device)
            trainer._save_checkpoint(trainer.model_wrapped, None)
            trainer.callback_handler.on_save(self.args, trainer.state, trainer.control)
        return True

    @contextmanager
    def saving(self) -> Iterator[None]:
        state, should_save, wait = self.trainer.state, self.args.should_save, self.trainer.accelerator.wait_for_everyone
        folder, self.unsafe_step = self._folder(state.global_step), state.global_step
        with checkpoints.saving_into(folder) if should_save else nullcontext():
            if should_save:
                checkpoints.unmark(folder)  # a step that also ends an epoch may be saved twice
            wait()
            yield
            wait()
            if should_save:
                checkpoints.mark_complete(folder, self.run)
        if should_save:
            checkpoints.rotate(folder, self.limit, state.best_model_checkpoint)
        self.saved_step, self.unsafe_step = state.global_step, None
        wait()

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.saved_step = state.global_step
        self.was_finished = control.should_training_stop = state.global_step >= state.max_steps

    def on_step_begin(self, *_args: Any, **_kwargs: Any) -> None:
        if self.trainer.is_deepspeed_enabled:  # which steps within the last backward pass
            self.on_pre_optimizer_step()

    def on_pre_optimizer_step(self, *_args: Any, **_kwargs: Any) -> None:
        self.unsafe_step = self.trainer.state.global_step

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.random_state = state.global_step, random_state(args.device)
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
        if self.args.should_log and checkpoints.is_complete(folder := self._folder(self.saved_step or 0)):
            logger.warning(f"Stopped, and saved {folder}. train(resume_from_checkpoint=True) goes on from there.")

    def _folder(self, step: int) -> Path:
        return Path(self.args.output_dir) / f"checkpoint-{step}"


def _hide_secrets(args: TrainingArguments) -> None:
    for name, value in vars(args).items():
        if type(value) is str and (name == "hub_token" or without_secrets(value) != value):
            setattr(args, name, _Secret(value))


class _Secret(str):
    """`Trainer` pickles its arguments with every model that it saves. A token becomes None, and a URL loses its own."""

    def __reduce__(self) -> tuple[type, tuple[str, ...]]:
        return (type(None), ()) if (shown := without_secrets(self)) == self else (str, (shown,))

    def __deepcopy__(self, _memo: dict[int, object]) -> "_Secret":
        return self

    def __repr__(self) -> str:
        return HIDDEN
