"""What a GPU refuses, and what makes its host wait."""

import torch

from . import cards
from .meter import meter

_INDEXING = {"index", "index_put_", "_index_put_impl_"}
_READ_BY_THE_HOST = {
    *("_local_scalar_dense", "equal"),
    # The shape of these results depends on the values.
    *("nonzero", "masked_select", "_unique2", "unique_consecutive", "bincount"),
}
_NO_KERNEL = ("empty", "resize_", "_local_scalar_dense")


def enforce(name, overload, args, kwargs, tensors):
    """Raise if the current card would refuse this call. `tensors` are all the tensors among its arguments."""
    card = cards.current()
    indices = _indices(name, args)
    if indices and args[0].is_cpu:
        raise RuntimeError("A CPU tensor cannot be indexed by a tensor on sim:0.")
    for tensor in tensors:
        is_scalar_operand = tensor.ndim == 0 and not (name.endswith("_") and tensor is args[0])
        is_index = any(tensor is index for index in indices)
        if tensor.is_cpu and not (is_scalar_operand or is_index):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got sim:0 and cpu.")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{name} on sim:0 got a CPU's generator.")

    is_extreme = name.startswith("scatter_reduce") and args[4] in ("amin", "amax")
    if is_extreme and args[0].dtype == torch.int64 and not card.is_cuda:
        raise RuntimeError(f"A Mac's scatter_reduce has no {args[4]} for int64.")
    if (name, overload) == ("mm", "dtype"):
        if not card.is_cuda:
            raise RuntimeError("Only CUDA has mm with an out_dtype.")
        if args[0].dtype == torch.bfloat16 and not card.has_bfloat16:
            raise RuntimeError("mm from bfloat16 to float32 needs compute capability 8.0.")
    if name.startswith("_amp_foreach_non_finite_check") and any(x.dtype == torch.bfloat16 for x in args[0]):
        raise RuntimeError("The gradient scaler cannot unscale bfloat16.")


def count(name, args, kwargs):
    if not name.startswith(_NO_KERNEL):
        meter.launch(name)
    if name in _READ_BY_THE_HOST or (name == "repeat_interleave" and kwargs.get("output_size") is None):
        meter.wait(name)
    for index in _indices(name, args):
        if index.is_cpu or index.dtype == torch.bool:  # one is uploaded, and the other goes through `nonzero`
            meter.wait(name)


def _indices(name, args):
    if name not in _INDEXING:
        return []
    return [index for index in args[1] if index is not None]
