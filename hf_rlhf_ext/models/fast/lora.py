"""LoRA with fewer passes over memory. Only in float32: in 16 bits the adapter's small changes would be rounded away."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..layers import is_exact, replaced_forward, runs_blocks_again
from .onednn import fits_a_copy, frozen_affine, product


@contextmanager
def folded_adapter(model: nn.Module) -> Iterator[None]:
    """For sampling: folded into copies of the weights, so that a layer is one product.

    peft's own merging writes into the weights, and unmerging does not give back the same bits.
    """
    layers = _plain_layers(model)
    with ExitStack() as stack:
        for layer in layers if fits_a_copy(layers) else ():
            weight, down, up, scale = _factors(layer)
            folded = torch.addmm(weight.T, up, down, alpha=scale).T
            stack.enter_context(replaced_forward(layer, frozen_affine(folded, layer.bias)))
        yield


@contextmanager
def fused_adapter(model: nn.Module) -> Iterator[None]:
    """For a forward pass: the adapter's product is added in place, and its scale applied where it has few columns."""
    with ExitStack() as stack:
        for layer in [] if runs_blocks_again(model) else _plain_layers(model):
            if not any(weight.requires_grad for weight in layer.base_layer.parameters()):
                stack.enter_context(replaced_forward(layer, partial(_fused, layer)))
        yield


def _plain_layers(model: nn.Module) -> list[lora.Linear]:
    layers = [layer for layer in model.modules() if type(layer) is lora.Linear and _is_plain(layer)]
    return layers if layers and is_exact(model) else []


def _is_plain(layer: lora.Linear) -> bool:
    """One adapter that is in use, with no dropout at work, and no variant such as DoRA."""
    name, *others = layer.active_adapters or [None]
    return (
        type(layer.base_layer) in (nn.Linear, Conv1D)
        and name in layer.lora_A
        and not (others or layer.merged or layer.disable_adapters or layer.lora_variant or layer.lora_bias[name])
        and not (layer.lora_dropout[name].training and isinstance(layer.lora_dropout[name], nn.Dropout))
        and not any({"forward", "_hf_hook"} & vars(each).keys() for each in (layer, layer.base_layer))
    )


def _factors(layer: lora.Linear) -> tuple[Tensor, Tensor, Tensor, float]:
    """The layer's weight (inputs, outputs), the adapter's (rank, inputs) and (outputs, rank), and its scale."""
    name, weight = layer.active_adapters[0], layer.weight if layer.fan_in_fan_out else layer.weight.T
    return weight, layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name]


def _fused(layer: lora.Linear, inputs: Tensor) -> Tensor:
    return _Fused.apply(inputs.flatten(0, -2), *_factors(layer), layer.bias).unflatten(0, inputs.shape[:-1])


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, down: Tensor, up: Tensor, scale: float, bias: Tensor | None
    ) -> Tensor:
        narrow, ctx.scale = product(inputs, down.T).mul_(scale), scale
        ctx.save_for_backward(inputs, weight, down, up, narrow)
        output = product(inputs, weight).addmm_(narrow, up.T)
        return output if bias is None else output.add_(bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, down, up, narrow = ctx.saved_tensors
        d_narrow = product(upstream, up).mul_(ctx.scale)
        d_inputs = product(upstream, weight.T).addmm_(d_narrow, down) if ctx.needs_input_grad[0] else None
        return d_inputs, None, product(d_narrow.T, inputs), product(narrow.T, upstream).T, None, None
