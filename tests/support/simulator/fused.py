"""Operators that are one kernel on a GPU, and several on a CPU."""

import torch

from .meter import meter
from .operators import LIBRARY, aten


def register():
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        LIBRARY.impl("scaled_dot_product_attention", _attention, key)
        LIBRARY.impl("rms_norm", _rms_norm, key)


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError(f"Attention got {query.dtype}, {key.dtype} and {value.dtype}.")
    if query.size(1) != key.size(1) and not enable_gqa:
        raise RuntimeError("Attention got fewer key heads than query heads, and no enable_gqa.")
    meter.attention["unmasked" if attn_mask is None else "masked"] += 1
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        with meter.paused():
            attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
    if dropout_p or query.size(-1) != value.size(-1):  # the CPU's fused kernel takes neither
        settings = {"scale": scale, "enable_gqa": enable_gqa}
        return aten._scaled_dot_product_attention_math(query, key, value, attn_mask, dropout_p, is_causal, **settings)[
            0
        ]
    fused = aten._scaled_dot_product_flash_attention_for_cpu
    return fused(query, key, value, is_causal=is_causal, attn_mask=attn_mask, scale=scale)[0]


def _rms_norm(hidden, _shape, weight=None, eps=None):
    if weight is None or weight.dtype != hidden.dtype:
        raise RuntimeError("The simulator has only the fused rms_norm, whose weight has the dtype of its input.")
    return _RMSNorm.apply(hidden, weight, torch.finfo(hidden.dtype).eps if eps is None else eps)


class _RMSNorm(torch.autograd.Function):
    """CUDA has one kernel for the forward pass, and one for each of the two gradients."""

    @staticmethod
    def formula(hidden, weight, eps):
        exact = hidden.float()
        return (exact / (exact.square().mean(-1, keepdim=True) + eps).sqrt() * weight).to(hidden.dtype)

    @staticmethod
    def forward(ctx, hidden, weight, eps):
        ctx.save_for_backward(hidden, weight)
        ctx.eps = eps
        meter.launch("rms_norm")
        with meter.paused():
            return _RMSNorm.formula(hidden, weight, eps)

    @staticmethod
    def backward(ctx, upstream):
        inputs = [tensor.detach().requires_grad_() for tensor in ctx.saved_tensors]
        for _ in range(sum(ctx.needs_input_grad)):
            meter.launch("rms_norm_backward")
        with meter.paused(), torch.enable_grad():
            return *torch.autograd.grad(_RMSNorm.formula(*inputs, ctx.eps), inputs, upstream), None
