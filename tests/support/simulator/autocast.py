"""CUDA's autocast for the simulated device, for the operators that language models use."""

import torch

from .backend import is_simulated
from .operators import LIBRARY, all_operators, aten, each_tensor

_IN_16_BITS = {"addmm", "baddbmm", "bmm", "conv1d", "einsum", "linear", "matmul", "mm", "mv"}
_IN_16_BITS |= {"scaled_dot_product_attention"}
_IN_FLOAT32 = {"cumsum", "exp", "expm1", "log", "log1p", "logsumexp", "pow", "reciprocal", "rsqrt", "softplus", "sum"}
_IN_FLOAT32 |= {"layer_norm", "rms_norm", "log_softmax", "softmax"}
_IN_FLOAT32 |= {"binary_cross_entropy_with_logits", "mse_loss", "nll_loss"}

_ALL_NAMESPACES = torch.library.Library("_", "IMPL")
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)


def register():
    _ALL_NAMESPACES.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for qualified, name, overload in all_operators():
        is_listed = name in _IN_16_BITS | _IN_FLOAT32
        if is_listed and torch._C._dispatch_has_kernel_for_dispatch_key(qualified, "AutocastCUDA"):
            operator = getattr(getattr(aten, name), overload)
            LIBRARY.impl(operator, _casting(operator, in_float32=name in _IN_FLOAT32), "AutocastPrivateUse1")


def _casting(operator, *, in_float32):
    def cast(tensor):
        if not (is_simulated(tensor) and tensor.is_floating_point()) or tensor.dtype == torch.float64:
            return tensor
        return tensor.to(torch.float32 if in_float32 else torch.get_autocast_dtype("sim"))

    def kernel(*args, **kwargs):
        with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
            return operator(*each_tensor(cast, args), **each_tensor(cast, kwargs))

    return kernel
