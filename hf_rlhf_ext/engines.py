"""Loading a model that is not trained, in a process whose engine would shard it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from transformers.integrations import deepspeed, is_fsdp_enabled


@contextmanager
def unsharded_loading() -> Iterator[None]:
    """Under ZeRO-3 or FSDP, `from_pretrained` gives a process some of the weights, or none. In here it gives all."""
    zero3, deepspeed._hf_deepspeed_config_weak_ref = deepspeed._hf_deepspeed_config_weak_ref, None
    fsdp = os.environ.pop("FSDP_CPU_RAM_EFFICIENT_LOADING", None)
    try:
        yield
    finally:
        deepspeed._hf_deepspeed_config_weak_ref = zero3
        if fsdp is not None:
            os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = fsdp


def has_loaded_weights() -> bool:
    """False where FSDP leaves loading to a machine's first process."""
    return not is_fsdp_enabled() or os.environ.get("LOCAL_RANK", "0") == "0"
