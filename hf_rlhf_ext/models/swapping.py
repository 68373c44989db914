"""Lending a model other weights, or any object other attributes, for a while."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


@contextmanager
def swapped_weights(pairs: list[tuple[nn.Parameter, Tensor]]) -> Iterator[None]:
    """Each parameter holds the tensor beside it, of the same dtype, for a while. Nothing is copied."""
    own = [parameter.data for parameter, _ in pairs]
    try:
        for parameter, other in pairs:
            parameter.data = other
        torch.clear_autocast_cache()  # it knows a weight by its identity, not its contents
        yield
    finally:
        for (parameter, _), data in zip(pairs, own, strict=True):
            parameter.data = data
        torch.clear_autocast_cache()


@contextmanager
def weights_cast_once(model: Any, device_type: str) -> Iterator[None]:
    """Under autocast, give the linear layers their 16-bit weights now, and not again for every token.

    The results are autocast's own. The layers get other parameters, not other data: a parameter whose dtype changes
    loses the hook by which DDP averages its gradient.
    """
    casting, head = torch.is_autocast_enabled(device_type), model.get_output_embeddings()
    layers = [
        module for module in model.modules() if casting and type(module) in (nn.Linear, Conv1D) and module is not head
    ]
    own = [(layer, name, p) for layer in layers for name, p in layer.named_parameters() if p.dtype == torch.float32]
    try:
        for layer, name, parameter in own:
            setattr(layer, name, nn.Parameter(parameter.detach().to(torch.get_autocast_dtype(device_type)), False))
        yield
    finally:
        for layer, name, parameter in own:
            setattr(layer, name, parameter)


@contextmanager
def swapped_attributes(owner: object, **values: object) -> Iterator[None]:
    """A value may stand in for a method, too."""
    earlier = {name: vars(owner)[name] for name in values if name in vars(owner)}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name in values:
            del vars(owner)[name]
        vars(owner).update(earlier)
