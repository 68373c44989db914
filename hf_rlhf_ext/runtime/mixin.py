"""Making any `Trainer` safe: one run to a folder, whole checkpoints, no divergence, signals, and resuming."""

import copy
import shutil
import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import torch
from accelerate.utils import is_peft_model
from datasets import IterableDataset
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.utils import GENERATION_CONFIG_NAME

from ..models.adapters import name_base, settle_base
from ..models.layers import causal_lm, gather_weights, swapped_attributes
from ..models.loading import keep_4bit_trainable, save_quantisation
from ..models.precision import train_in_float32
from ..models.stop_tokens import add_stop_tokens
from ..terminal import get_logger
from . import checkpoints
from .accumulation import count_items, loss_divisors
from .divergence import DivergenceCheck
from .footprint import Workload
from .memory import announce_device, explaining_out_of_memory, supervised_workload
from .moving_reference import restore_reference, save_reference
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
from .secrets import protect_secrets

logger = get_logger(__name__)

_HOLDING: WeakSet[Trainer] = WeakSet()


class SafeTrainerMixin(Trainer if TYPE_CHECKING else object):  # type: ignore[misc]
    """Inherit from this before `Trainer`. After a signal, `train` raises KeyboardInterrupt or SystemExit."""

    # `with_safe_mixin` adds this class to a trainer that already exists, so `__init__` may never run.
    _loss_divisors: Sequence[float] = ()
    """One for each of the step's micro-batches that is still to come."""
    _has_restored_reference = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with explaining_out_of_memory():  # `Trainer` moves the model to the device here
            super().__init__(*args, **kwargs)
        protect_secrets(self.args)

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        check_launch(self.args)
        check_engine(self)
        keep_4bit_trainable(self.model)
        if not (self.is_deepspeed_enabled or self.is_fsdp_enabled):  # they keep a float32 copy
            train_in_float32(self.model)
        protect_secrets(self.args)
        self._add_stop_tokens()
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
                    self._restore_moving_reference(checkpoint)
                    self._restore(checkpoint)
                output = super().train(checkpoint and str(checkpoint), *args, **kwargs)
        if saver.stopped_by:
            saver.announce()
            pass_on(saver.stopped_by)
        return output

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        protect_secrets(self.args)
        self._add_stop_tokens()
        folder, base = Path(output_dir or self.args.output_dir).absolute(), self._settle_base()
        if base is not None and self.args.should_save:
            folder.mkdir(parents=True, exist_ok=True)
            run_folder = Path(self.args.output_dir).absolute()
            if Path(base).parent == run_folder and not folder.is_relative_to(run_folder):  # it must outlast the run
                base = str(shutil.copytree(base, folder / Path(base).name, dirs_exist_ok=True))
            name_base(self.model, base)
            save_quantisation(self.model, folder)
        super().save_model(output_dir, _internal_call)
        generation_config = getattr(causal_lm(self.model), "generation_config", None)
        if is_peft_model(self.model) and generation_config is not None and self.args.should_save:
            generation_config.to_json_file(folder / GENERATION_CONFIG_NAME)  # peft saves none.

    def _add_stop_tokens(self) -> None:
        """The tokenizer is the one that `Trainer` saves with the model."""
        add_stop_tokens(self.model, self.processing_class or getattr(self.data_collator, "tokenizer", None))

    def _settle_base(self) -> str | None:
        """For an adapter, once, and before FSDP shards it. Only the main process learns the base model's name."""
        if is_peft_model(self.model) and not hasattr(self, "_base"):
            with gather_weights(self.model, self.deepspeed), failing_together():
                arguments = self.model, self.processing_class, Path(self.args.output_dir)
                self._base = settle_base(*arguments) if self.args.should_save else None
        return getattr(self, "_base", None)

    def get_train_dataloader(self) -> DataLoader:
        """Every epoch reads a stream in the order of the first.

        `set_epoch` would shuffle the stream anew beneath any `skip` or `take`, and so bring in its held-out rows.
        """
        if not isinstance(self.train_dataset, IterableDataset):
            return super().get_train_dataloader()
        with swapped_attributes(self, train_dataset=copy.copy(self.train_dataset)):
            loader = super().get_train_dataloader()
        loader.dataset.set_epoch = _ignore_epoch
        return loader

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        """The step's micro-batches. Notes how much each must weigh; see `accumulation`."""
        if self._is_finished():
            return [], None
        batches, num_items = super().get_batch_samples(*args, **kwargs)
        counts = count_items(self, batches)
        if counts is None:
            return batches, num_items
        self._loss_divisors = loss_divisors(counts, self)
        return batches, None  # With no count of items, the loss is a plain mean over each micro-batch.

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        """Weigh the micro-batch, and note its loss: `Trainer` tells no callback the loss, and hides a NaN."""
        with ExitStack() as stack:
            if self._loss_divisors:
                # `Trainer` divides a mean loss by this attribute.
                divisor, *self._loss_divisors = self._loss_divisors
                stack.enter_context(swapped_attributes(self, current_gradient_accumulation_steps=divisor))
            loss = super().training_step(*args, **kwargs)
        if hasattr(self, "_divergence"):
            self._divergence.losses.append(loss)
        return loss

    def create_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        """The last thing that `Trainer` calls before a checkpoint's optimiser settings replace the run's."""
        scheduler_kwargs = self.args.lr_scheduler_kwargs
        if self.args.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy") and self.args.greater_is_better:
            # These schedulers follow `metric_for_best_model`, and by default take a rise in it for a setback.
            scheduler_kwargs = {"mode": "max", **(scheduler_kwargs or {})}
        with swapped_attributes(self.args, lr_scheduler_kwargs=scheduler_kwargs):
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
            if self._syncs_reference() or self._has_restored_reference:
                save_reference(self, Path(self.args.output_dir, f"checkpoint-{self.state.global_step}"))

    def _syncs_reference(self) -> bool:
        return getattr(self.args, "sync_ref_model", False) and getattr(self, "ref_model", None) is not None

    def _restore_moving_reference(self, checkpoint: Path) -> None:
        self._has_restored_reference = restore_reference(self, checkpoint)
        if self._syncs_reference() and not self._has_restored_reference and self.args.should_log:
            logger.warning(f"{checkpoint} holds no reference model, so sync_ref_model starts from the first model.")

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


def _ignore_epoch(_epoch: int) -> None:
    """Not a lambda, as the data loader's workers may pickle it."""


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
