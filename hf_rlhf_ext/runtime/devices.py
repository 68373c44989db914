"""The device that a run trains on, and the defaults that follow from it."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import field
from pathlib import Path
from typing import Any

import torch
from transformers import TrainingArguments

from ..models.layers import causal_lm
from ..models.load_info import load_info
from ..models.precision import has_native_bfloat16, store_frozen_weights, train_in_float32
from ..records import Model
from ..terminal import get_logger
from .processes import is_set, uses_fsdp

logger = get_logger(__name__)

_HELP = {
    "use_cpu": "Train on the CPU. By default, true where there is no accelerator.",
    "bf16": "Mixed precision in bfloat16. By default, true on a GPU that has it.",
    "fp16": "Mixed precision in float16. By default, true on a GPU with no bfloat16.",
}


def device_setting(name: str) -> Any:
    """A config's field that is None until `fill_in_device` settles it. On a command line, it needs no value."""
    return field(default=None, metadata={"help": _HELP[name], "nargs": "?", "const": True})


def fill_in_device(args: TrainingArguments) -> None:
    """Settle `use_cpu`, `bf16`, `fp16` and activation checkpointing where they are None, before `__post_init__`."""
    if args.use_cpu is None:
        args.use_cpu = not torch.accelerator.is_available() or is_set("ACCELERATE_USE_CPU")
    _fill_in_precision(args)
    if args.activation_checkpointing is None and args.gradient_checkpointing is None:
        args.activation_checkpointing = not (args.use_cpu or _fsdp_checkpoints_activations(args.fsdp_config or {}))


def _fill_in_precision(args: TrainingArguments) -> None:
    """An accelerator computes in bfloat16, or in float16 where only that reaches its tensor cores."""
    launcher_chose = os.environ.get("ACCELERATE_MIXED_PRECISION", "no") != "no"
    is_open = args.bf16 is None and not args.fp16 and not launcher_chose
    if is_open and not args.use_cpu and torch.accelerator.is_available():
        if has_native_bfloat16(_own_accelerator()):
            args.bf16 = True
        elif args.fp16 is None:
            args.fp16 = not _asks_for_bfloat16_weights(args)
    args.bf16 = bool(args.bf16)
    args.fp16 = bool(args.fp16)


def _own_accelerator() -> torch.device:
    """This process's device. `args.device` would start the process group before the settings are complete."""
    kind = torch.accelerator.current_accelerator()
    assert kind is not None
    index = max(int(os.environ.get("LOCAL_RANK", "0")), 0) % torch.get_device_module(kind).device_count()
    return torch.device(kind.type, index)


def _asks_for_bfloat16_weights(args: TrainingArguments) -> bool:
    """`args` is a config, which may have `model_init_kwargs`, or a recipe's flags, which have `dtype`."""
    named = getattr(args, "dtype", None), getattr(args, "model_init_kwargs", None)
    return any("bfloat16" in str(setting) for setting in named)


def _fsdp_checkpoints_activations(config: Any) -> bool:
    """`config` is a dict, JSON text, or the path of a JSON file."""
    if isinstance(config, str):
        config = json.loads(config if config.startswith("{") else Path(config).read_bytes())
    in_config = config.get("activation_checkpointing") or config.get("fsdp_activation_checkpointing")
    return bool(in_config) or is_set("FSDP_ACTIVATION_CHECKPOINTING")


def mixed_precision(args: TrainingArguments) -> torch.dtype | None:
    """The 16-bit dtype of autocast, whether a setting or the launcher chose it. None for plain float32."""
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(args.mixed_precision)


def engine_manages_dtype(args: TrainingArguments) -> bool:
    """DeepSpeed and FSDP cast the weights themselves, and keep a float32 copy of the trained ones."""
    return args.deepspeed_plugin is not None or uses_fsdp(args)


def frozen_dtype(args: TrainingArguments) -> torch.dtype | None:
    """The 16-bit dtype in which this run stores an adapter's frozen base, or None where the base stays float32."""
    if args.device.type == "cpu" or engine_manages_dtype(args):
        return None
    return mixed_precision(args)


def fit_precision(model: Model, args: TrainingArguments) -> None:
    """Give the model's weights the dtypes that the run needs. Call it before `Trainer.__init__` moves the model."""
    if engine_manages_dtype(args):
        return
    dtype = frozen_dtype(args)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    is_trained_whole = model is causal_lm(model) and bool(trained)
    if dtype is not None and load_info(model).dtype_is_default and not is_trained_whole:
        store_frozen_weights(model, dtype)
    train_in_float32(model)
    if args.fp16 and any(weight.dtype == torch.bfloat16 for weight in trained):
        logger.warning("fp16 is switched off: its loss scaling does not work on weights that are trained in bfloat16.")
        args.fp16 = False
        args.mixed_precision = "no"


def take_one_gpu(args: TrainingArguments) -> None:
    """`Trainer` would wrap several GPUs in DataParallel, which splits a packed batch and hides our hooks' results."""
    if args.n_gpu > 1:
        logger.warning(f"Using one of {args.n_gpu} GPUs. For all, start this with `accelerate launch --multi_gpu`.")
        args._n_gpu = 1


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """cuDNN makes a plan for each new shape, and in sampling every token brings a new shape."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)
