"""Finding the device and precision, and refusing launches that would go wrong in silence."""

import os
from typing import Any

import torch


def fill_in_device(args: Any) -> None:
    """Settle `use_cpu` and `bf16` where they are None. Call it before `TrainingArguments.__post_init__`."""
    if args.use_cpu is None:
        args.use_cpu = not torch.accelerator.is_available() or _is_set("ACCELERATE_USE_CPU")
    if args.bf16 is None:
        chosen = args.use_cpu or args.fp16 or os.environ.get("ACCELERATE_MIXED_PRECISION", "no") != "no"
        args.bf16 = not chosen and torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)


def check_launch(args: Any) -> None:
    launched = int(os.environ.get("WORLD_SIZE", "1"))
    if launched > args.world_size:
        raise ValueError(
            f"{launched} processes were launched, but this one is not connected to the others, so each would train "
            "a copy of its own. On a CPU, set use_cpu=True."
        )
    if args.device.type == "cpu" and (args.fsdp or _is_set("ACCELERATE_USE_FSDP")):
        raise ValueError("FSDP needs GPUs: on a CPU, Trainer would run DDP in its place. Use recipes/launch/cpu.yaml.")


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes")
