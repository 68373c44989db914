"""Whether a model keeps apart the rows that are laid out as one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..data.errors import DataError
from ..models.sharding import whole_weights

_FIRST, _OTHER, _SECOND = [3, 4, 5, 6, 7], [11, 12, 13, 14, 15], [8, 9, 10]


def require_isolation(model: Any) -> None:
    """Changes one row, and compares the next row's logits with how far they move when the two are a single text."""
    refusal = f"{type(model).__name__} does not keep the rows of a padding-free batch apart"
    try:
        with probing(model):
            leak = _influence(model, [*range(len(_FIRST)), *range(len(_SECOND))])
            unrestrained = _influence(model, [*range(len(_FIRST) + len(_SECOND))])
    except TypeError as error:
        raise DataError(f"{refusal} ({error}). Use padding_free=False.") from error
    # Not zero: mixtures of experts round differently when other tokens take other routes.
    if not leak <= max(1e-3, 4 * torch.finfo(model.dtype).eps) * unrestrained:
        raise DataError(f"{refusal}: one row moved the logits of another by {leak:.1e}. Use padding_free=False.")


@contextmanager
def probing(model: Any) -> Iterator[None]:
    """Evaluation mode, in a form that can run before `Trainer` has placed the model. Afterwards it is as it was."""
    modes, attention = [(module, module.training) for module in model.modules()], model.config._attn_implementation
    try:
        model.eval()
        if "flash" in str(attention):  # which runs only on a GPU, in 16 bits, and finds the rows in the same way
            model.config._attn_implementation = "eager"
        with whole_weights(model):
            yield
    finally:
        if "flash" in str(attention):
            model.config._attn_implementation = attention
        for module, training in modes:
            module.training = training


@torch.no_grad()
def _influence(model: Any, positions: list[int]) -> float:
    def logits(first: list[int]) -> torch.Tensor:
        ids, places = (torch.tensor([row], device=model.device) for row in (first + _SECOND, positions))
        return model(input_ids=ids, position_ids=places, use_cache=False).logits[0, len(first) :].float()

    return (logits(_FIRST) - logits(_OTHER)).abs().max().item()
