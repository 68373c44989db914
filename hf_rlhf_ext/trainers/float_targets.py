"""Keeps the floats of a batch in full precision.

Under DeepSpeed, `Trainer` casts every float tensor that it finds in a dict to the model's type. In bf16 a reference
log-probability of -300 is then off by up to 1. It does not look inside a dataclass.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class _Sealed:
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
