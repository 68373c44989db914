"""LoRA folded into copies of the weights while sampling: one product for a layer, in place of three and a sum."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from peft.tuners import lora
from torch import nn
from transformers.pytorch_utils import Conv1D

from ..layers import is_exact, replaced_forward
from .onednn import affine

_MOST_BYTES = 2**31


@contextmanager
def folded_adapter(model: nn.Module) -> Iterator[None]:
    """Only in float32: in 16 bits the adapter's small changes would be rounded away.

    peft's own merging writes into the weights, and unmerging does not give back the same bits.
    """
    layers = [layer for layer in model.modules() if type(layer) is lora.Linear and _is_plain(layer)]
    is_worth_it = layers and sum(layer.weight.nbytes for layer in layers) <= _MOST_BYTES and is_exact(model)
    with ExitStack() as stack:
        for layer in layers if is_worth_it else ():
            weight = layer.get_delta_weight(layer.active_adapters[0]).add_(layer.weight)
            matrix = weight if layer.fan_in_fan_out else weight.T
            stack.enter_context(replaced_forward(layer, partial(affine, weight=matrix, bias=layer.bias)))
        yield


def _is_plain(layer: lora.Linear) -> bool:
    """One adapter that is in use, and no variant such as DoRA."""
    name, *others = layer.active_adapters or [None]
    return (
        type(layer.base_layer) in (nn.Linear, Conv1D)
        and name in layer.lora_A
        and not (others or layer.merged or layer.disable_adapters or layer.lora_variant or layer.lora_bias[name])
    )
