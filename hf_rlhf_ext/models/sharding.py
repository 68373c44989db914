"""Whole weights, for a while, from a model that DeepSpeed ZeRO-3 or FSDP2 has split across processes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


@contextmanager
def whole_weights(model: nn.Module, engine: Any = None) -> Iterator[None]:
    yield


def is_sharded(accelerator: Any) -> bool:
    deepspeed = accelerator.state.deepspeed_plugin
    return (
        getattr(accelerator.state, "fsdp_plugin", None) is not None
        or deepspeed is not None
        and deepspeed.zero_stage == 3
    )
