"""Lending a model other weights for a while."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


@contextmanager
def swapped_weights(pairs: list[tuple[nn.Parameter, Tensor]]) -> Iterator[None]:
    """Each parameter holds the tensor beside it for a while. Nothing is copied."""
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


def weights_cast_once(model: Any) -> AbstractContextManager[None]:
    """Under autocast on a GPU, give the linear layers their 16-bit weights now, and not again for every token.

    The results are autocast's own. A weight that an embedding shares stays as it is, since autocast leaves those be.
    """
    if not (torch.is_autocast_enabled("cuda") and next(model.parameters()).is_cuda):
        return nullcontext()
    dtype, uses = (
        torch.get_autocast_dtype("cuda"),
        Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False)),
    )
    linear = (module for module in model.modules() if type(module) in (nn.Linear, Conv1D))
    own = [p for module in linear for p in module.parameters() if p.dtype == torch.float32 and uses[id(p)] == 1]
    return swapped_weights([(parameter, parameter.detach().to(dtype)) for parameter in own])
