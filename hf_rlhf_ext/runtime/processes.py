"""The processes of one run: what they add up and fail at together, and the launches that would go wrong."""

import os
import random
import signal
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType
from typing import Any, NoReturn

import numpy as np
import torch
from accelerate.utils import gather_object, reduce
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import Trainer, TrainingArguments

from ..errors import RewardError
from ..models.sharding import is_sharded
from ..terminal import get_logger

logger = get_logger(__name__)

_CATCHING: ContextVar["Signals | None"] = ContextVar("signals", default=None)
_CPU = torch.device("cpu")
_GATHERS_ON_SAVE = "zero_optimization.stage3_gather_16bit_weights_on_model_save"


def all_reduce_sum(tensor: Tensor) -> Tensor:
    return reduce(tensor, "sum")


def means(metrics: dict[str, list[float]], *, gather: bool = True) -> dict[str, float]:
    """The mean of each list, joined over all processes if `gather`. A name may be missing on some processes."""
    parts = [(name, sum(values), len(values)) for name, values in metrics.items() if values]
    if gather:
        parts = gather_object(parts)
    sums: dict[str, float] = defaultdict(float)
    counts: dict[str, int] = defaultdict(int)
    for name, total, count in parts:
        sums[name] += total
        counts[name] += count
    return {name: sums[name] / counts[name] for name in sums}


@contextmanager
def failing_together() -> Iterator[None]:
    """If the block raises on one process, it raises on all, so that none waits for ever at the next exchange."""
    local: BaseException | None = None
    try:
        yield
    except (Exception, Stopped) as error:
        local = error
    reports = gather_object([None if local is None else _as_shared(local)])
    failures = [failure for failure in reports if failure is not None]
    if not failures:
        return
    # A process raises its own error if it has one. But a divergence anywhere comes first, since then none may save.
    candidates = failures if local is None else [local, *failures]
    chosen = next((error for error in candidates if isinstance(error, FloatingPointError)), candidates[0])
    vars(chosen)["is_on_all_processes"] = True
    raise chosen


def _as_shared(error: BaseException) -> BaseException:
    """A copy of `error` that can be pickled, for the other processes to raise."""
    if isinstance(error, Stopped):
        return Stopped(*error.args)
    kinds = (RewardError, FloatingPointError, ValueError, OSError)
    kind = next((kind for kind in kinds if isinstance(error, kind)), RuntimeError)
    return kind(f"Another process failed with {type(error).__name__}: {error}")


class Stopped(BaseException):
    """A signal, whose number is the argument, came while `interruptible`. A user's `except Exception` lets it by."""


class Signals:
    """Holds back Ctrl-C and SIGTERM, so that a run can finish its step and save before it ends."""

    def __init__(self, processes: int) -> None:
        self.processes = processes
        self.received = 0
        """The number of the last signal, or 0."""
        self.interrupts = False
        """Whether a signal raises `Stopped` at once. See `interruptible`."""

    @contextmanager
    def catching(self) -> Iterator[None]:
        is_main_thread = threading.current_thread() is threading.main_thread()  # no other may set a handler
        numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()

        def receive(number: int, _frame: FrameType | None) -> None:
            # A second Ctrl-C stops at once. Not under a launcher, which repeats a Ctrl-C that the terminal has sent.
            if self.received and number == signal.SIGINT and self.processes == 1:
                raise KeyboardInterrupt
            self.received = number
            # The data loader's workers may have had the signal too, and torch would raise here as they end.
            if hasattr(signal, "SIGCHLD") and callable(signal.getsignal(signal.SIGCHLD)):
                earlier.setdefault(signal.SIGCHLD, signal.signal(signal.SIGCHLD, receive_nothing))
            if self.interrupts:
                raise Stopped(number)
            logger.warning("Stopping. The run will save a checkpoint when this step ends.")

        def receive_nothing(_number: int, _frame: FrameType | None) -> None: ...

        earlier = {number: signal.signal(number, receive) for number in numbers}
        token = _CATCHING.set(self)
        try:
            yield
        finally:
            _CATCHING.reset(token)
            for number, handler in earlier.items():
                if signal.getsignal(number) in (receive, receive_nothing):  # and not one that the user has set since
                    signal.signal(number, signal.SIG_DFL if handler is None else handler)


@contextmanager
def interruptible() -> Iterator[None]:
    """Around a user's code, which may never return, and only between updates: a signal raises `Stopped` at once."""
    signals = _CATCHING.get() or Signals(1)
    try:
        signals.interrupts = True
        if signals.received:
            raise Stopped(signals.received)
        yield
    finally:
        signals.interrupts = False


def pass_on(number: int) -> NoReturn:
    """Call the program's own handler, which has waited for the save, and end as the signal would have."""
    if callable(handler := signal.getsignal(number)):
        handler(number, None)
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


def random_state(device: torch.device = _CPU) -> tuple[Any, ...]:
    """The states of the global random generators: Python's, NumPy's, torch's, and the device's."""
    on_device = () if device.type == "cpu" else (torch.get_device_module(device).get_rng_state(device),)
    return random.getstate(), np.random.get_state(), torch.get_rng_state(), *on_device


def set_random_state(state: tuple[Any, ...], device: torch.device = _CPU) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.set_rng_state(state[2])
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(state[3], device)


def uses_fsdp(args: TrainingArguments) -> bool:
    return bool(args.fsdp) or is_set("ACCELERATE_USE_FSDP")


def will_shard(args: TrainingArguments) -> bool:
    """What `is_sharded` will say, once there is an accelerator."""
    return uses_fsdp(args) or getattr(args.deepspeed_plugin, "zero_stage", 0) == 3


def check_launch(args: TrainingArguments) -> None:
    """Refuse a launch that would silently train in another way than was asked for."""
    launched = int(os.environ.get("WORLD_SIZE", "1"))
    if launched > args.world_size:
        raise ValueError(
            f"{launched} processes were launched, but this one is not connected to the others, so each would train "
            "a copy of its own. On a CPU, set use_cpu=True."
        )
    if is_set("ACCELERATE_USE_CPU") and (args.deepspeed or is_set("ACCELERATE_USE_DEEPSPEED")):
        raise ValueError("With accelerate's use_cpu, DeepSpeed would be left out. Set DS_ACCELERATOR=cpu instead.")
    if args.device.type == "cpu" and uses_fsdp(args):
        raise ValueError("FSDP needs GPUs: on a CPU, Trainer would run DDP in its place. Use recipes/launch/cpu.yaml.")


def check_engine(trainer: Trainer) -> None:
    """Refuse a model that the chosen engine cannot train."""
    sharded = is_sharded(trainer.accelerator)
    deepspeed = trainer.accelerator.state.deepspeed_plugin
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


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes")


@dataclass(frozen=True)
class _Sealed:
    """Under DeepSpeed, `Trainer` casts each float tensor in a dict to the model's type, but looks into no dataclass.

    In bfloat16, a reference log-probability of -300 would be off by up to 1.
    """

    tensor: Tensor


def sealed(batch: Mapping[str, Any]) -> dict[str, Any]:
    """The batch, with its float tensors out of `Trainer`'s sight."""
    return {
        key: _Sealed(value) if isinstance(value, Tensor) and value.is_floating_point() else value
        for key, value in batch.items()
    }


def unsealed(batch: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """The batch as it was before `sealed`, on `device`."""
    return {key: value.tensor.to(device) if isinstance(value, _Sealed) else value for key, value in batch.items()}


def local_shard(tensor: Tensor) -> Tensor:
    """What this process holds of a tensor that ZeRO-3 or FSDP2 may have split."""
    return tensor.to_local() if isinstance(tensor, DTensor) else getattr(tensor, "ds_tensor", tensor)
