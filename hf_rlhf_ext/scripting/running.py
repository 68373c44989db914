"""Running a recipe to its end, and saving the model."""

import copy
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import torch
from transformers import Trainer

from ..errors import RewardError
from ..models.adapters import merge_adapter
from ..models.load_info import source_name
from ..models.loading import load_model, task_for_peft, unsharded_loading
from ..models.saved_adapters import WARM_UP_FOLDER
from ..rl.trainer import PPOTrainer
from ..runtime.checkpoints import checkpoints_in, is_complete, saving_into
from ..runtime.memory import explaining_out_of_memory
from ..runtime.mixin import holding_output_dir, with_safe_mixin
from ..terminal import printable, without_secrets
from .arguments import RecipeArguments
from .console import resume_command, shorten_rl_logs


def run(main: Callable[[], object]) -> None:
    """Call a recipe's `main`. A mistake in its input ends the program with one message and status 2.

    With the environment variable HF_RLHF_EXT_TRACEBACK set, the error is raised instead.
    """
    try:
        with explaining_out_of_memory():
            main()
    except (ValueError, OSError, ImportError, FloatingPointError, torch.OutOfMemoryError) as error:
        if os.environ.get("HF_RLHF_EXT_TRACEBACK"):
            raise
        message = f"error: {error}"
        if isinstance(error, RewardError) and error.__cause__ is not None:
            # The user's own code raised, and they need to see where.
            message = "".join(traceback.format_exception(error.__cause__)) + message
        print(printable(without_secrets(message)), file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


def train_and_save(trainer: Trainer, script: RecipeArguments) -> None:
    """Train, resuming if the config asks for that, and save the model with its card in `output_dir`.

    Args:
        trainer: Any `Trainer`. For this run it is given what our own trainers have: whole checkpoints, a save on a
            signal or an error, and a check that a resumed run matches.
        script: The card names its datasets. With its `merge_adapter` set, the merged model is saved too, in
            `output_dir`/merged.
    """
    args = trainer.args
    if isinstance(trainer, PPOTrainer):
        shorten_rl_logs(trainer)
    with holding_output_dir(trainer), with_safe_mixin(trainer):
        _note_sources(trainer, script)
        _train(trainer)
        trainer.model.config.use_cache = True  # `Trainer` turned it off, and would save it so.
        with saving_into(Path(args.output_dir)) if args.should_save else nullcontext():
            trainer.save_model()
        trainer.accelerator.wait_for_everyone()
        message = f"Saved in {args.output_dir}"
        if script.merge_adapter:
            if args.should_save:
                _save_merged(trainer, script)
            trainer.accelerator.wait_for_everyone()
            message += f", and merged in {Path(args.output_dir, 'merged')}"
    trainer.accelerator.print(message)


def _note_sources(trainer: Trainer, script: RecipeArguments) -> None:
    """Tell the trainer's card what only the flags know."""
    notes = trainer._card_notes
    notes.datasets = notes.datasets or script.dataset_names()
    if Path(source_name(trainer.model)).name == WARM_UP_FOLDER:
        notes.base_model = notes.base_model or script.model_name_or_path
        notes.has_warm_up = True


def _train(trainer: Trainer) -> None:
    """If the run ends early, say how to resume it."""
    args = trainer.args
    try:
        trainer.train()
    except BaseException as error:
        # A run that has diverged would diverge again.
        is_worth_resuming = trainer.state.global_step > 0 and not isinstance(error, FloatingPointError)
        if args.should_log and is_worth_resuming and any(map(is_complete, checkpoints_in(Path(args.output_dir)))):
            print(f"To resume: {resume_command(args)}", file=sys.stderr, flush=True)
        if isinstance(error, SystemExit) and not error.code:  # The status 0 would pass the run off as a success.
            sys.exit("error: sys.exit() was called before training had ended.")
        raise


def _save_merged(trainer: Trainer, script: RecipeArguments) -> None:
    """Merge the saved adapter, and not the model in memory, which may be sharded across processes."""
    trained = trainer.accelerator.unwrap_model(trainer.model)
    folder = Path(trainer.args.output_dir)
    task = task_for_peft(trained.active_peft_config.task_type or "CAUSAL_LM")
    config = copy.deepcopy(trained.config)  # It knows the labels of a new head.
    vars(config).pop("quantization_config", None)
    with unsharded_loading():
        adapter = load_model(folder, task=task, config=config, dtype=script.dtype, **script._hub_settings())
        merged = merge_adapter(adapter)
    with saving_into(folder / "merged"):
        merged.save_pretrained(folder / "merged")
        (trainer.processing_class or script.load_tokenizer()).save_pretrained(folder / "merged")
