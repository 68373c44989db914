"""Fewer kernel launches on an accelerator, where launches set the pace of a small model.

`transformers` writes an RMSNorm as six to nine operations, and peft writes a LoRA layer as eight. Torch has one kernel
for the norm, and a LoRA layer needs three products.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm

from ..records import Model
from .layers import autocast_dtype, replaced_forward
from .linear import plain_lora_layers


@dataclass(frozen=True)
class Norm:
    """A module that computes x / sqrt(mean(x²) + eps) × (offset + weight)."""

    module: Any
    eps: float
    offset: int
    """1 in Gemma and Qwen 3.5, whose weights start at 0. 0 in most other families."""

    def __call__(self, hidden: Tensor, *others: Any, **options: Any) -> Tensor:
        if others or options:  # such as a gate or a residual
            return type(self.module).forward(self.module, hidden, *others, **options)
        weight = self.module.weight
        with torch.autocast(hidden.device.type, enabled=False):  # autocast would cast to float32 around the kernel
            if self.offset:  # in 16 bits, adding 1 would round most of the weight away
                return rms_norm(hidden.float(), weight.shape, 1 + weight.float(), self.eps).to(hidden.dtype)
            dtype = torch.promote_types(hidden.dtype, weight.dtype)
            return rms_norm(hidden.to(dtype), weight.shape, weight.to(dtype), self.eps)


@torch.no_grad()
def find_norms(model: Model) -> list[Norm]:
    """The model's RMSNorms, recognised by what they compute. One module of each class and size is tried."""
    offsets: dict[tuple[type, int], int | None] = {}
    norms = []
    for module in model.modules():
        weight = dict(module.named_parameters(recurse=False)).get("weight")
        eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
        if not type(module).__name__.endswith("RMSNorm") or isinstance(module, nn.RMSNorm):
            continue
        if weight is None or weight.ndim != 1 or not isinstance(eps, float) or hasattr(module, "_hf_hook"):
            continue
        kind = type(module), len(weight)
        if kind not in offsets:
            offsets[kind] = _matching_offset(module, eps)
        if (offset := offsets[kind]) is not None:
            norms.append(Norm(module, eps, offset))
    return norms


def _matching_offset(module: Any, eps: float) -> int | None:
    """The offset with which `Norm` gives the module's own output, or None if it gives another."""
    weight = module.weight
    # A ramp with a mean above 0 tells an RMSNorm from a LayerNorm, and from a norm over groups of features.
    probe = torch.linspace(-1, 3, len(weight), device=weight.device).to(weight.dtype)[None, None]
    try:
        expected = type(module).forward(module, probe).float()
    except (TypeError, RuntimeError):  # it needs other arguments, or another shape
        return None
    errors = [float((Norm(module, eps, offset)(probe).float() - expected).norm()) for offset in (0, 1)]
    offset = errors.index(min(errors))
    return offset if errors[offset] <= 4 * torch.finfo(weight.dtype).eps * float(expected.norm()) else None


@contextmanager
def fused_layers(model: Model, norms: list[Norm]) -> Iterator[None]:
    """Inside, the `norms` and the plain LoRA layers run in their short forms.

    Do not call `train()` or `eval()` inside: `transformers` then replaces the norms' `forward` with Hub kernels.
    """
    with ExitStack() as stack:
        for norm in norms:
            stack.enter_context(replaced_forward(norm.module, norm))
        for layer in plain_lora_layers(model):
            stack.enter_context(replaced_forward(layer, partial(_lora_forward, layer, layer.active_adapters[0])))
        yield


def _lora_forward(layer: Any, adapter: str, inputs: Tensor) -> Tensor:
    """base(x) + scaling × B(A(x)), where the last product also scales and adds."""
    down = layer.lora_A[adapter].weight
    up = layer.lora_B[adapter].weight
    if dtype := autocast_dtype(inputs.device):
        inputs = inputs.to(dtype)  # once, for both products that read it
    elif down.dtype != inputs.dtype:  # peft then runs the adapter in its own, higher precision
        return type(layer).forward(layer, inputs)

    output = layer.base_layer(inputs)
    low_rank = linear(inputs, down).flatten(0, -2)
    add_product = torch.addmm if torch.is_grad_enabled() else Tensor.addmm_
    summed = add_product(output.flatten(0, -2), low_rank, up.to(output.dtype).T, alpha=layer.scaling[adapter])
    return summed.view(output.shape)
