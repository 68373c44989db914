"""Choosing which of a model's weights are trained."""

from torch import nn

from ..records import Model
from .layers import decoder_layers


def train_top_layers(model: Model, count: int) -> None:
    """Freeze everything outside the top `count` blocks: lower blocks, embeddings, final norm and LM head."""
    layers = decoder_layers(model)
    if layers is None:
        raise ValueError(f"num_layers_unfrozen is set, but {type(model).__name__} has no single stack of blocks.")
    _freeze_all_but(model, list(layers)[-count:])


def train_attention_only(model: Model) -> None:
    """Freeze everything outside the attention modules."""
    attention = [module for module in model.modules() if type(module).__name__.endswith("Attention")]
    if not attention:
        raise ValueError(f"train_attention_only is set, but {type(model).__name__} has no attention modules.")
    _freeze_all_but(model, attention)


def train_language_model_only(model: Model) -> None:
    """Freeze the parts that read images or sound."""
    _freeze_all_but(model, [model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()])


def _freeze_all_but(model: nn.Module, modules: list[nn.Module]) -> None:
    kept = {id(parameter) for module in modules for parameter in module.parameters()}
    for parameter in model.parameters():
        if id(parameter) not in kept:
            parameter.requires_grad_(False)
