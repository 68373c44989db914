"""Cheaper float32 products: through oneDNN or with the weight on the left, and with an adapter folded in."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..records import Model
from .layers import is_float32, replaced_forward, runs_blocks_again

_USUAL_ROWS = 32
"""oneDNN lays a weight out for products with this many rows."""
_MOST_ROWS_ON_THE_RIGHT = 256
"""With more rows than this, putting the weight on the left of a product gains nothing."""
_MOST_COPIED_BYTES = 2**31


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` of two matrices, with no gradient."""
    return _onednn(left, right) if _takes_onednn(left, right) else left @ right


def add_product(into: Tensor, left: Tensor, right: Tensor) -> None:
    """`into += left @ right`, with no gradient."""
    if _takes_onednn(left, right):
        into += _onednn(left, right)
    else:
        into.addmm_(left, right)


def affine(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`inputs` (..., n) @ `weight` (n, m) + `bias`."""
    if not _takes_onednn(inputs, weight):
        return nn.functional.linear(inputs, weight.T, bias)
    return _Affine.apply(inputs.reshape(-1, inputs.shape[-1]), weight, bias).view(*inputs.shape[:-1], -1)


def frozen_affine(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """`affine` with no gradient, for many calls. oneDNN gets a copy of `weight` in its own order, once."""
    if not _takes_onednn(weight):
        return partial(_weight_on_the_left, weight=weight, bias=bias)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach().T.contiguous(), _USUAL_ROWS)
    return lambda inputs: torch.ops.mkldnn._linear_pointwise(inputs, packed, bias, "none", [], "")


def _weight_on_the_left(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`affine` as (Wᵀ @ xᵀ)ᵀ. With the few rows of a decoding step, MKL reads W faster in that order."""
    rows = inputs.reshape(-1, inputs.shape[-1])
    if not (_is_float32_on_a_cpu(inputs, weight) and weight.T.is_contiguous() and len(rows) <= _MOST_ROWS_ON_THE_RIGHT):
        return affine(inputs, weight, bias)
    columns = weight.T @ rows.T if bias is None else torch.addmm(bias[:, None], weight.T, rows.T)
    return columns.T.contiguous().view(*inputs.shape[:-1], -1)


def fits_a_copy(layers: Sequence[Any]) -> bool:
    """Whether a second copy of the layers' weights is small enough to be worth its speed."""
    return sum(layer.weight.nbytes for layer in layers) <= _MOST_COPIED_BYTES


@contextmanager
def faster_linear_layers(model: Model, *, frozen: bool = False) -> Iterator[None]:
    """Inside, the model's plain linear layers take the fastest form of product that this CPU has.

    `frozen` promises many passes with no gradient, so each layer becomes a `frozen_affine`.
    """
    layers = []
    if model.device.type == "cpu" and (frozen or _onednn_is_faster()) and not runs_blocks_again(model):
        layers = [layer for layer in _linear_layers(model) if _is_float32_on_a_cpu(layer.weight)]
    prepared = set(layers) - {model.get_output_embeddings()}  # the LM head has its own chunked product
    if not frozen or (_onednn_is_faster() and not fits_a_copy(list(prepared))):
        prepared = set()
    with ExitStack() as stack:
        for layer in layers:
            forward = frozen_affine(_matrix(layer), layer.bias) if layer in prepared else partial(_forward, layer)
            stack.enter_context(replaced_forward(layer, forward))
        yield


def _linear_layers(module: nn.Module) -> Iterator[Any]:
    """The plain linear layers. One whose `forward` is replaced already is left out, with any adapter's parts in it."""
    is_linear = type(module) in (nn.Linear, Conv1D)
    if "forward" in vars(module) and (is_linear or hasattr(module, "base_layer")):
        return
    if is_linear:
        yield module
    for child in module.children():
        yield from _linear_layers(child)


def _matrix(layer: nn.Linear | Conv1D) -> Tensor:
    """The layer's weight as (inputs, outputs). GPT-2's `Conv1D` stores it so, and `Linear` stores the transpose."""
    return layer.weight if type(layer) is Conv1D else layer.weight.T


@cache
def _onednn_is_faster() -> bool:
    """Torch multiplies with MKL, which on AMD's CPUs reaches half the rate of AVX-512.

    This goes by the CPU and not by a timing, so that a run rounds the same way each time.
    """
    is_amd = bool(torch.cpu.get_capabilities().get("sse4a"))  # no other maker has these instructions
    has_both = torch.backends.mkl.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return is_amd and has_both and torch.backends.cpu.get_cpu_capability() == "AVX512"


if _onednn_is_faster():
    # oneDNN and torch each keep the code for the last 1,024 shapes, at over 1 MB a shape, and each packed batch has
    # a length of its own. They read these at their first product.
    for _name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(_name, "64")


def _takes_onednn(*matrices: Tensor) -> bool:
    return _is_float32_on_a_cpu(*matrices) and _onednn_is_faster() and bool(torch.backends.mkldnn.enabled)


def _is_float32_on_a_cpu(*matrices: Tensor) -> bool:
    return (
        all(matrix.is_cpu and matrix.dtype == torch.float32 and matrix.numel() for matrix in matrices)
        and not torch.is_autocast_enabled("cpu")
        and not torch.compiler.is_compiling()
    )


def _onednn(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    weight = right.T if right.is_contiguous() else right.T.contiguous()  # it reads either order without a copy
    return torch.ops.mkldnn._linear_pointwise(left, weight, bias, "none", [], "")


def _forward(layer: nn.Linear | Conv1D, inputs: Tensor) -> Tensor:
    if not _takes_onednn(inputs, layer.weight):
        return type(layer).forward(layer, inputs)
    return affine(inputs, _matrix(layer), layer.bias)


class _Affine(torch.autograd.Function):
    """y = x @ W + b through oneDNN, whose own operator has no backward pass."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return _onednn(inputs, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        needs_inputs, needs_weight, needs_bias = ctx.needs_input_grad
        # dx = dy @ Wᵀ, dW = xᵀ @ dy, and db is dy summed over the rows.
        d_inputs = _onednn(upstream, weight.T) if needs_inputs else None
        d_weight = None
        if needs_weight:  # computed in the weight's own memory order, which spares a copy
            d_weight = _onednn(inputs.T, upstream) if weight.is_contiguous() else _onednn(upstream.T, inputs).T
        d_bias = upstream.sum(0) if needs_bias else None
        return d_inputs, d_weight, d_bias


@contextmanager
def folded_adapter(model: nn.Module) -> Iterator[None]:
    """For sampling: inside, each LoRA layer is one product, with a copy of W + scaling × B @ A.

    peft's own merging writes into the weights, and unmerging does not give back the same bits. Folding is for float32
    alone: in 16 bits the adapter's small changes would be rounded away.
    """
    layers = plain_lora_layers(model)
    if layers and not (is_float32(model) and fits_a_copy(layers)):
        layers = []
    with ExitStack() as stack:
        for layer in layers:
            adapter = layer.active_adapters[0]
            weight = layer.weight.T if layer.fan_in_fan_out else layer.weight
            up = layer.lora_B[adapter].weight
            down = layer.lora_A[adapter].weight
            folded = torch.addmm(weight, up, down, alpha=layer.scaling[adapter])
            stack.enter_context(replaced_forward(layer, frozen_affine(folded.T, layer.bias)))
        yield


def plain_lora_layers(model: nn.Module) -> list[Any]:
    """The layers that compute base(x) + scaling × B(A(x)) and nothing else, and whose `forward` is still their own."""
    adapted = [layer for layer in model.modules() if hasattr(layer, "lora_A")]
    if not adapted:
        return []
    from peft.tuners import lora  # which loads bitsandbytes

    return [layer for layer in adapted if type(layer) is lora.Linear and _is_plain(layer)]


def _is_plain(layer: Any) -> bool:
    if len(layer.active_adapters) != 1 or layer.active_adapters[0] not in layer.lora_A:
        return False
    adapter = layer.active_adapters[0]
    dropout = layer.lora_dropout[adapter]
    has_dropout = dropout.training and isinstance(dropout, nn.Dropout)
    is_variant = layer.lora_variant or layer.lora_bias[adapter]  # such as DoRA
    is_inactive = layer.merged or layer.disable_adapters
    is_hooked = any({"forward", "_hf_hook"} & vars(module).keys() for module in (layer, layer.base_layer))
    return type(layer.base_layer) in (nn.Linear, Conv1D) and not (has_dropout or is_variant or is_inactive or is_hooked)
