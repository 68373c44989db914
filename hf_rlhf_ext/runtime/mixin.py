"""What every trainer here adds to `transformers.Trainer`, so that a run is safe to stop, resume and share."""

import copy
import shutil
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakSet

from accelerate.utils import is_peft_model
from datasets import IterableDataset
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader
from transformers import PreTrainedModel, Trainer
from transformers.trainer_utils import TrainOutput
from transformers.utils import GENERATION_CONFIG_NAME

from ..models.adapters import locate_or_save_base, point_adapters_at_base
from ..models.layers import causal_lm, swapped_attributes
from ..models.loading import keep_4bit_trainable, save_quantisation
from ..models.precision import dtype_to_save_in, saving_in_dtype, train_in_float32
from ..models.sharding import gather_weights
from ..models.stop_tokens import add_stop_tokens
from ..terminal import get_logger
from . import checkpoints
from .accumulation import count_items, loss_divisors
from .checkpoint_callback import CheckpointCallback
from .devices import mixed_precision
from .divergence import DivergenceCheck
from .footprint import Workload
from .memory import announce_device, explaining_out_of_memory, supervised_workload
from .moving_reference import restore_reference, save_reference
from .processes import check_engine, check_launch, failing_together, pass_on, random_state, set_random_state
from .publishing import PublishingMixin
from .resuming import KeepNewSettings, check_can_resume, describe_run, fixed_on_resume
from .secrets import protect_secrets

logger = get_logger(__name__)

_TRAINERS_WITH_A_LOCK: WeakSet[Trainer] = WeakSet()


class SafeTrainerMixin(PublishingMixin):
    """Inherit from this before `Trainer`, or lend it to any trainer with `with_safe_mixin`.

    - One run holds an `output_dir` at a time, and a checkpoint counts only once it is whole.
    - A signal or an error saves the last finished update. After a signal, `train` raises KeyboardInterrupt or
      SystemExit.
    - A run that diverges stops, and a run that resumes must match the run that it resumes.
    - A step is the same however it is split into micro-batches.
    - A saved model stops where it was taught to, an adapter can find its base, and no file holds a secret.
    - A saved model has a card, and an upload to the Hub holds no prompts or completions.

    A subclass may override `_fixed_on_resume`, `_migrated`, `_restore`, `_workload` and `_training_method`.
    """

    # `with_safe_mixin` adds this class to a trainer that already exists, so `__init__` may never run.
    _divergence_check: DivergenceCheck | None = None
    _new_settings: KeepNewSettings | None = None
    _loss_divisors: Sequence[float] = ()
    """One for each of the step's micro-batches that is still to come."""
    _has_restored_reference = False
    _has_located_base = False
    _has_announced_dtype = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with explaining_out_of_memory():  # `Trainer` moves the model to the device here.
            super().__init__(*args, **kwargs)
        protect_secrets(self.args)

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> TrainOutput:
        """`Trainer.train`. `resume_from_checkpoint=True` goes on from the last whole checkpoint, if there is one."""
        check_launch(self.args)
        check_engine(self)
        keep_4bit_trainable(self.model)
        if not (self.is_deepspeed_enabled or self.is_fsdp_enabled):  # These engines keep a float32 copy themselves.
            train_in_float32(self.model)
        protect_secrets(self.args)
        self._add_stop_tokens()

        with holding_output_dir(self), ExitStack() as stack:
            # The caller's random generators are left as they were.
            stack.callback(set_random_state, random_state(self.args.device), self.args.device)
            checkpoint = self._find_starting_point(resume_from_checkpoint)
            if checkpoint is not None:
                checkpoint = stack.enter_context(self._migrated(checkpoint))
            run = self._describe_run(checkpoint)
            self._locate_base()
            saver = self._checkpoint_callback = CheckpointCallback(self, run)
            self._divergence_check = DivergenceCheck(self)
            self._new_settings = None if checkpoint is None else KeepNewSettings(self, checkpoint)
            for callback in (self._divergence_check, saver, self._new_settings):
                if callback is not None:
                    self.add_callback(callback)
                    stack.callback(self.remove_callback, callback)
            # `Trainer` would delete the old checkpoints before the new one is complete, so `saver` rotates them.
            stack.enter_context(swapped_attributes(self.args, save_total_limit=None))
            announce_device(self.model, self.args, self._workload())
            self._announce_dtype()
            with saver.signals.catching(), saver.saving_on_failure(), explaining_out_of_memory(self):
                if checkpoint is not None:
                    self._restore_moving_reference(checkpoint)
                    self._restore(checkpoint)
                output = super().train(None if checkpoint is None else str(checkpoint), *args, **kwargs)
        if saver.stopped_by:
            saver.announce_stop()
            pass_on(saver.stopped_by)
        return output

    # What a subclass may override

    def _fixed_on_resume(self) -> dict[str, Any]:
        """What must be the same in a run that resumes this one."""
        return fixed_on_resume(self)

    def _migrated(self, checkpoint: Path) -> AbstractContextManager[Path]:
        """The folder to resume from: `checkpoint`, or a copy if an earlier release laid its files out otherwise."""
        return nullcontext(checkpoint)

    def _restore(self, folder: Path) -> None:
        """Load whatever this trainer keeps in a checkpoint beyond what `Trainer` does."""

    def _workload(self) -> Workload:
        """The largest batches that this trainer runs, from which its peak memory is estimated."""
        return supervised_workload(self)

    # A step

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

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Tensor | int | None]:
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
        if self._divergence_check is not None:
            self._divergence_check.losses.append(loss)
        return loss

    def create_scheduler(self, *args: Any, **kwargs: Any) -> LRScheduler:
        scheduler_kwargs = self.args.lr_scheduler_kwargs
        if self.args.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy") and self.args.greater_is_better:
            # These schedulers follow `metric_for_best_model`, and by default take a rise in it for a setback.
            scheduler_kwargs = {"mode": "max", **(scheduler_kwargs or {})}
        with swapped_attributes(self.args, lr_scheduler_kwargs=scheduler_kwargs):
            scheduler = super().create_scheduler(*args, **kwargs)
        # This is the last method that `Trainer` calls before a checkpoint's optimiser settings replace the run's.
        if self._new_settings is not None:
            self._new_settings.remember_optimizer()
        return scheduler

    def _is_finished(self) -> bool:
        """`Trainer` looks at the step count only after a step, so a finished run that resumes would take one more."""
        return 0 < self.state.max_steps <= self.state.global_step

    # Saving

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """`Trainer.save_model`. An adapter is saved with the name of its base, its quantisation and its stop tokens.

        Outside a checkpoint, the model gets its card, and a model that came in 16 bits is saved in 16 bits.
        """
        protect_secrets(self.args)
        self._add_stop_tokens()
        self._locate_base()
        folder = Path(output_dir or self.args.output_dir).absolute()
        if self._base_name is not None:
            self._prepare_adapter_folder(folder, self._base_name)
        is_checkpoint = _internal_call and output_dir is not None  # A push to the Hub is internal too.
        with ExitStack() as stack:
            if not is_checkpoint:
                self._finish_current_push()  # An upload may be reading the files that this save replaces.
                stack.enter_context(self._writing_card(folder))
                computed_in = mixed_precision(self.args)
                stack.enter_context(saving_in_dtype(self.model, dtype_to_save_in(self.model), computed_in=computed_in))
            super().save_model(output_dir, _internal_call=True)  # `Trainer` would push before the save is complete.
        generation_config = getattr(causal_lm(self.model), "generation_config", None)
        if is_peft_model(self.model) and generation_config is not None and self.args.should_save:
            generation_config.to_json_file(folder / GENERATION_CONFIG_NAME)  # peft saves none.
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _announce_dtype(self) -> None:
        dtype = dtype_to_save_in(self.model)
        if dtype is None or self._has_announced_dtype or not self.args.should_log:
            return
        self._has_announced_dtype = True
        name = str(dtype).removeprefix("torch.")
        logger.warning(
            f"The model came in {name}, and is trained in float32. Checkpoints keep float32, and `save_model` writes "
            f'{name}. To save in float32 too, load the model with dtype="float32" (--dtype float32).'
        )

    def _add_stop_tokens(self) -> None:
        add_stop_tokens(self.model, self._saved_tokenizer())

    def _locate_base(self) -> None:
        """Set `_base_name` for an adapter: once, before FSDP shards the model, and only on the process that saves."""
        if not is_peft_model(self.model) or self._has_located_base:
            return
        with gather_weights(self.model, self.deepspeed), failing_together():
            if self.args.should_save:
                self._base_name = locate_or_save_base(self.model, self.processing_class, Path(self.args.output_dir))
        self._has_located_base = True

    def _prepare_adapter_folder(self, folder: Path, base_name: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        run_folder = Path(self.args.output_dir).absolute()
        if Path(base_name).parent == run_folder and not folder.is_relative_to(run_folder):
            # An adapter that is saved elsewhere must outlast the run's folder, so it takes the base along.
            base_name = str(shutil.copytree(base_name, folder / Path(base_name).name, dirs_exist_ok=True))
        point_adapters_at_base(self.model, base_name)
        save_quantisation(self.model, folder)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with self._checkpoint_callback.saving(), ExitStack() as stack:
            if isinstance(self.model, PreTrainedModel):
                # Some weights are renamed as they are saved, and `Trainer` would skip those when it loads a checkpoint.
                save_unrenamed = partial(self.model.save_pretrained, save_original_format=False)
                stack.enter_context(swapped_attributes(self.model, save_pretrained=save_unrenamed))
            super()._save_checkpoint(*args, **kwargs)
            if self._syncs_reference() or self._has_restored_reference:
                save_reference(self, self._checkpoint_callback.folder_at(self.state.global_step))
        self._push_checkpoint(self._checkpoint_callback.folder_at(self.state.global_step))

    # Resuming

    def _find_starting_point(self, resume: str | bool | None) -> Path | None:
        """The checkpoint to go on from, if any."""
        args = self.args
        if resume is None:
            resume = args.resume_from_checkpoint
        with failing_together():
            checkpoint = checkpoints.starting_point(args.output_dir, resume)
        if checkpoints.asks_to_resume(resume) and args.should_log:
            logger.warning(
                f"Resuming {checkpoint}." if checkpoint else f"No checkpoint in {args.output_dir}: starting."
            )
            for folder in checkpoints.checkpoints_in(Path(args.output_dir)):
                if (folder / checkpoints.MARKER).exists() and (fault := checkpoints.checkpoint_error(folder)):
                    logger.warning(f"{folder.name} is damaged: {fault}.")
                elif checkpoints.is_foreign(folder):
                    logger.warning(f"{folder.name} is passed over: it has no {checkpoints.MARKER}, so it is not ours.")
        return checkpoint

    def _describe_run(self, checkpoint: Path | None) -> dict[str, Any]:
        """What this run's own checkpoints will say of it. Raises if the run cannot go on from `checkpoint`."""
        run = {}
        with failing_together():
            if self.args.should_save:  # The other processes may hold other shards of the weights, or none.
                run = describe_run(self, self._fixed_on_resume())
                if checkpoint is not None:
                    run = check_can_resume(run, checkpoint)
        return run

    def _load_scaler(self, checkpoint: str | None) -> None:
        """A run in float16 saves its loss scale, and may be resumed on a device that needs none."""
        if self.accelerator.scaler is not None:
            super()._load_scaler(checkpoint)

    def _syncs_reference(self) -> bool:
        return getattr(self.args, "sync_ref_model", False) and getattr(self, "ref_model", None) is not None

    def _restore_moving_reference(self, checkpoint: Path) -> None:
        self._has_restored_reference = restore_reference(self, checkpoint)
        if self._syncs_reference() and not self._has_restored_reference and self.args.should_log:
            logger.warning(f"{checkpoint} holds no reference model, so sync_ref_model starts from the first model.")


def _ignore_epoch(_epoch: int) -> None:
    """Not a lambda, as the data loader's workers may pickle it."""


@contextmanager
def with_safe_mixin(trainer: Trainer) -> Iterator[None]:
    """Inside this block, a trainer of any class has the methods of `SafeTrainerMixin`."""
    original_class = type(trainer)
    if not isinstance(trainer, SafeTrainerMixin):
        trainer.__class__ = type(original_class.__name__, (SafeTrainerMixin, original_class), {})
    try:
        yield
    finally:
        trainer.__class__ = original_class


@contextmanager
def holding_output_dir(trainer: Trainer) -> Iterator[None]:
    """Lock the trainer's `output_dir` against any other run. The same trainer may enter this block again inside it."""
    with ExitStack() as stack:
        with failing_together():
            if trainer.args.process_index == 0 and trainer not in _TRAINERS_WITH_A_LOCK:
                stack.enter_context(checkpoints.locked(Path(trainer.args.output_dir)))
                _TRAINERS_WITH_A_LOCK.add(trainer)
                stack.callback(_TRAINERS_WITH_A_LOCK.discard, trainer)
        yield
