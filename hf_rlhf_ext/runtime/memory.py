"""Telling the user how much memory a run needs, and which flags lower it."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import psutil
import torch
from datasets import Dataset
from transformers import Trainer, TrainingArguments

from ..models.layers import causal_lm
from ..records import Model
from ..terminal import get_logger
from .devices import mixed_precision
from .footprint import Workload, footprint

logger = get_logger(__name__)

_MOST_ROWS_MEASURED = 1000
_ADVICE = "To need less memory:"


def total_memory(device: torch.device) -> int | None:
    """The device's memory in bytes, or None where its backend does not say."""
    if device.type == "cpu":
        return psutil.virtual_memory().total
    backend = torch.get_device_module(device)
    if hasattr(backend, "mem_get_info"):
        return backend.mem_get_info(device)[1]
    if hasattr(backend, "recommended_max_memory"):  # a Mac, whose GPU shares the host's memory
        return backend.recommended_max_memory()
    return None


def free_memory(device: torch.device) -> int | None:
    """The bytes that this process can still allocate on an accelerator, or None where its backend does not say."""
    backend = torch.get_device_module(device)
    if hasattr(backend, "mem_get_info"):
        unused_in_torchs_cache = backend.memory_reserved(device) - backend.memory_allocated(device)
        return backend.mem_get_info(device)[0] + unused_in_torchs_cache
    if hasattr(backend, "recommended_max_memory"):
        return backend.recommended_max_memory() - backend.current_allocated_memory()
    return None


def announce_device(model: Model, args: TrainingArguments, workload: Workload) -> None:
    """Print the device, the precision, the expected peak memory, and the fast paths that are off.

    Warns if that peak exceeds the device's memory.
    """
    if not args.should_log or not hasattr(model, "get_input_embeddings"):
        return
    peak = footprint(model, args, workload).peak
    total = total_memory(args.device)
    line = f"{_device_name(args.device)}, {_precision(model, args)}: expected peak memory {peak / 1e9:.1f} GB"
    if not workload.update_tokens:
        line += " before activations"
    if total is not None:
        line += f" of {total / 1e9:.1f} GB"
    if args.log_level not in ("error", "critical"):
        print(line, *workload.slow_paths, sep="\n", file=sys.stderr, flush=True)
    if total is not None and peak > total:
        logger.warning(
            f"This run may not fit: at its longest rows it needs about {peak / 1e9:.1f} GB, and the device has "
            f"{total / 1e9:.1f} GB. {memory_advice(model, args)}"
        )


def _device_name(device: torch.device) -> str:
    backend = torch.get_device_module(device)
    if hasattr(backend, "get_device_name"):
        return f"{backend.get_device_name(device)} ({device})"
    return device.type.upper()


def _precision(model: Model, args: TrainingArguments) -> str:
    def name(dtype: torch.dtype) -> str:
        return str(dtype).removeprefix("torch.")

    weights = f"{name(model.get_input_embeddings().weight.dtype)} weights"
    if getattr(model, "is_quantized", False):
        weights = "quantised weights"
    autocast = mixed_precision(args)
    return weights if autocast is None else f"{weights}, {name(autocast)} mixed precision"


def memory_advice(model: Model | None = None, args: TrainingArguments | None = None) -> str:
    """The flags that lower a run's memory. Given the run, those that it uses already are left out."""
    ways = []
    if args is None or args.per_device_train_batch_size > 1:
        ways.append("lower --per_device_train_batch_size, and raise --gradient_accumulation_steps by the same factor")
    if args is not None and not (args.activation_checkpointing or args.gradient_checkpointing):
        ways.append("pass --activation_checkpointing")
    if model is None or model is causal_lm(model):
        ways.append("train an adapter with --use_peft")
    if not getattr(model, "is_quantized", False):
        ways.append("quantise an adapter's base with --load_in_8bit or --load_in_4bit")
    if hasattr(args, "max_completion_length"):
        ways.append("lower --max_completion_length, --max_prompt_length or --local_rollout_forward_batch_size")
    elif args is not None:
        ways.append("lower --max_length")
    return f"{_ADVICE} {'; '.join(ways)}."


def is_out_of_memory(error: BaseException) -> bool:
    """A Mac raises a plain `RuntimeError`."""
    return isinstance(error, torch.OutOfMemoryError) or "backend out of memory" in str(error)


@contextmanager
def explaining_out_of_memory(trainer: Trainer | None = None) -> Iterator[None]:
    """Add `memory_advice` to the message of an out-of-memory error."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error) or _ADVICE in str(error):
            raise
        advice = memory_advice() if trainer is None else memory_advice(trainer.model, trainer.args)
        explained = torch.OutOfMemoryError(f"{error}\n{advice}")
        vars(explained).update(vars(error))  # such as the mark that all processes share the error
        raise explained from error


def supervised_workload(trainer: Trainer) -> Workload:
    """The workload of a trainer whose rows are tokenised already. A stream's lengths are unknown."""
    rows = trainer.train_dataset
    longest = 0
    if isinstance(rows, Dataset | Sequence):
        stride = len(rows) // _MOST_ROWS_MEASURED + 1
        longest = max((_tokens_in(rows[index]) for index in range(0, len(rows), stride)), default=0)
    tokens = longest * trainer.args.per_device_train_batch_size
    reference = getattr(trainer, "ref_model", None)
    return Workload(
        update_tokens=tokens,
        scored_tokens=tokens,
        has_chunked_head=hasattr(trainer, "ref_model"),  # TRL's preference trainers have a fused head
        other_models=0 if reference is None else sum(weight.nbytes for weight in reference.parameters()),
    )


def _tokens_in(row: Any) -> int:
    """A preference pair runs as two sequences, each of which begins with the prompt."""
    if not hasattr(row, "get"):
        return 0
    repeats = {"input_ids": 1, "prompt_ids": 2, "chosen_ids": 1, "rejected_ids": 1}
    return sum(count * len(row[column]) for column, count in repeats.items() if row.get(column) is not None)
