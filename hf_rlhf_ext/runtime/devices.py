"""Finding the device and precision, and refusing launches that would go wrong in silence."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from transformers import Trainer, TrainingArguments

from ..models.sharding import is_sharded

_GATHERS_ON_SAVE = "zero_optimization.stage3_gather_16bit_weights_on_model_save"


def fill_in_device(args: TrainingArguments) -> None:
    """Settle `use_cpu` and `bf16` where they are None. Call it before `TrainingArguments.__post_init__`."""
    if args.use_cpu is None:
        args.use_cpu = not torch.accelerator.is_available() or _is_set("ACCELERATE_USE_CPU")
    if args.bf16 is None:
        chosen = args.use_cpu or args.fp16 or os.environ.get("ACCELERATE_MIXED_PRECISION", "no") != "no"
        args.bf16 = not chosen and torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """cuDNN makes a plan for each new shape, and in sampling every token brings one."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def uses_fsdp(args: TrainingArguments) -> bool:
    return bool(args.fsdp) or _is_set("ACCELERATE_USE_FSDP")


def will_shard(args: TrainingArguments) -> bool:
    """What `is_sharded` will say, once there is an accelerator."""
    return uses_fsdp(args) or getattr(args.deepspeed_plugin, "zero_stage", 0) == 3


def check_launch(args: TrainingArguments) -> None:
    launched = int(os.environ.get("WORLD_SIZE", "1"))
    if launched > args.world_size:
        raise ValueError(
            f"{launched} processes were launched, but this one is not connected to the others, so each would train "
            "a copy of its own. On a CPU, set use_cpu=True."
        )
    if _is_set("ACCELERATE_USE_CPU") and (args.deepspeed or _is_set("ACCELERATE_USE_DEEPSPEED")):
        raise ValueError("With accelerate's use_cpu, DeepSpeed would be left out. Set DS_ACCELERATOR=cpu instead.")
    if args.device.type == "cpu" and uses_fsdp(args):
        raise ValueError("FSDP needs GPUs: on a CPU, Trainer would run DDP in its place. Use recipes/launch/cpu.yaml.")


def check_engine(trainer: Trainer) -> None:
    """Refuse a model that the chosen engine cannot train."""
    sharded, deepspeed = is_sharded(trainer.accelerator), trainer.accelerator.state.deepspeed_plugin
    if getattr(trainer.model, "is_quantized", False) and (sharded or deepspeed is not None):
        raise ValueError("load_in_8bit and load_in_4bit do not work with DeepSpeed or FSDP. Use multi_gpu.yaml.")
    if sharded and deepspeed is not None and not deepspeed.get_value(_GATHERS_ON_SAVE):
        raise ValueError(
            "ZeRO-3 would save a model without its weights. Set zero3_save_16bit_model: true, or in a DeepSpeed "
            "config file stage3_gather_16bit_weights_on_model_save."
        )
    fsdp = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    if fsdp is not None and "FULL_STATE_DICT" not in str(fsdp.state_dict_type):
        raise ValueError("FSDP would save no model at the end. Set fsdp_state_dict_type: FULL_STATE_DICT.")


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes")
