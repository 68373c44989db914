"""Folding an adapter into its base model."""

from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from ..records import Model
from .loading import with_adapter


def merge_adapter(model: Model) -> Any:
    """A plain `transformers` model that computes what `model` and its adapter do. `model` is used up.

    Quantised weights are first made floats again: merged into them, the adapter's small changes would be rounded away.
    """
    from peft import get_peft_model_state_dict, set_peft_model_state_dict

    if getattr(model, "is_quantized", False):
        adapter, config = get_peft_model_state_dict(model), model.active_peft_config
        model = with_adapter(_dequantized(model.unload()), config, config.task_type)
        set_peft_model_state_dict(model, adapter)
    return model.merge_and_unload()


def _dequantized(model: Model) -> Any:
    model = model.dequantize()
    # That leaves `Linear` where GPT-2 has `Conv1D`, whose weight is the transpose, and the saved file would not load.
    with torch.device("meta"):
        original = type(model)(model.config)
    for name, module in original.named_modules():
        if isinstance(module, Conv1D) and isinstance(linear := model.get_submodule(name), nn.Linear):
            module.weight, module.bias = nn.Parameter(linear.weight.T.contiguous()), linear.bias
            model.set_submodule(name, module)
    return model
