"""Lending a model other weights, or any object other attributes, for a while."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..records import Model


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
def weights_cast_once(model: Model, device_type: str) -> Iterator[None]:
    """Under autocast, give the linear layers their 16-bit weights now, and not again for every token."""
    weights = autocast_weights(model) if torch.is_autocast_enabled(device_type) else {}
    dtype = torch.get_autocast_dtype(device_type)
    with other_parameters(model, {name: weight.detach().to(dtype) for name, weight in weights.items()}):
        yield


def autocast_weights(model: Model) -> dict[str, nn.Parameter]:
    """Those float32 weights that autocast only ever uses in 16 bits."""
    head = model.get_output_embeddings()
    layers = [(name, x) for name, x in model.named_modules() if type(x) in (nn.Linear, Conv1D) and x is not head]
    return {name: p for prefix, x in layers for name, p in x.named_parameters(prefix) if p.dtype == torch.float32}


@contextmanager
def other_parameters(model: nn.Module, weights: dict[str, Tensor]) -> Iterator[None]:
    """For another dtype: a parameter whose dtype changes loses the hook by which DDP averages its gradient."""
    with ExitStack() as stack:
        for path, weight in weights.items():
            layer, _, name = path.rpartition(".")
            stack.callback(setattr, model.get_submodule(layer), name, model.get_parameter(path))
            setattr(model.get_submodule(layer), name, nn.Parameter(weight, requires_grad=False))
        yield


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
