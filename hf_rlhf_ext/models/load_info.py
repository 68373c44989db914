"""What we know about how a model was loaded, which its weights and config do not show."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..records import Model
from .layers import causal_lm

_ATTRIBUTE = "hf_rlhf_ext_load_info"


@dataclass
class LoadInfo:
    """One record for each model. `load_info` finds it."""

    adapter_name: str | None = None
    """The folder or Hub id of the saved adapter that the model was loaded from. The model's config names its base."""
    dtype_was_given: bool = False
    """The user named a dtype, so no trainer changes it."""
    dtype_is_default: bool = False
    """`load_model` chose the dtype, so a trainer may store an adapter's frozen base in 16 bits."""
    was_in_16_bits: bool = False
    """The trained weights came in 16 bits, and were cast to float32."""
    original_dtype: torch.dtype | None = None
    """The 16-bit dtype of the model's files or of the model as it was given, if we have since made it float32."""
    has_dpo_reference: bool = False
    """A `DPOTrainer` has added a frozen copy of the model's adapter, as its reference."""
    first_values: dict[str, Tensor] = field(default_factory=dict)
    """By name, the start of each frozen weight from before it was rounded to float16. Checkpoints hash these."""


def load_info(model: Model) -> LoadInfo:
    """The model's record. A model that `load_model` did not load gets a blank one."""
    return vars(causal_lm(model)).setdefault(_ATTRIBUTE, LoadInfo())


def source_name(model: Model) -> str:
    """The folder or Hub id that a model came from, where its tokenizer and value head may be. Empty if it has none."""
    return load_info(model).adapter_name or getattr(getattr(model, "config", None), "name_or_path", "")
