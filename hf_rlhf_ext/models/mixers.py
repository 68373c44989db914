"""Diverting a model's *mixers*, the layers in which tokens meet: attention, and recurrent or convolutional layers.

Every other layer works on each token alone, and so runs a packed sequence as it is. A packed pass gives the model a
`MixingMask` as its `attention_mask`. A mixer that receives this mask has a `Mixing` say which tokens belong together.
No layer is rewritten: attention goes through transformers' `AttentionInterface`, and a recurrent layer's own `forward`
is called with a cache.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, Cache, PreTrainedConfig, PreTrainedModel

from .attention import AttentionRule
from .layers import decoder_layers, replaced_forward, swapped_attributes
from .recurrence import RecurrentLayer, State

RECURRENT_LAYER_TYPES = frozenset({"linear_attention", "conv"})
_IMPLEMENTATION = "hf_rlhf_ext"


class Mixing(Protocol):
    """Runs the mixers of one forward pass, in their order."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        """All tensors are (batch, heads, tokens, head size)."""

    def recur(self, layer: RecurrentLayer, hidden: Tensor) -> Tensor:
        """The layer's output for `hidden` (batch, tokens, hidden size)."""


class MixingMask(Tensor):
    """A 4D mask, which `transformers` passes on untouched. Its values mean nothing, and take no memory."""

    mixing: Mixing
    window: int | None = None
    """Of the attention layer that is running."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        only_moves = function in (Tensor.to, Tensor.detach, Tensor.contiguous, Tensor.__getitem__)
        result = super().__torch_function__(function, types, args, kwargs or {})
        if isinstance(result, cls):
            if not only_moves:
                raise TypeError(f"A packed batch's mask got to {function.__name__}, outside any diverted mixer.")
            vars(result).update(vars(args[0]))
        return result


def mixing_mask(mixing: Mixing, input_ids: Tensor, config: PreTrainedConfig) -> Tensor | dict[str, Tensor]:
    """The `attention_mask` of a forward pass on `input_ids`, which must run inside `Mixers.diverted`."""
    batch, tokens = input_ids.shape
    mask = input_ids.new_ones((), dtype=torch.bool).expand(batch, 1, tokens, tokens).as_subclass(MixingMask)
    mask.mixing = mixing
    if is_recurrent(config):  # a model passes a 4D mask to recurrent layers only if it gets one for each layer type
        return dict.fromkeys([*config.layer_types, "full_attention"], mask)
    return mask


def layer_types(config: PreTrainedConfig) -> list[str]:
    """transformers' name for each block's kind of mixer. `config` is a text config."""
    if listed := getattr(config, "layer_types", None):
        return list(listed)
    kind = "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
    return [kind] * getattr(config, "num_hidden_layers", 0)


def is_recurrent(config: PreTrainedConfig) -> bool:
    """Whether any block has a recurrent or convolutional mixer."""
    return not RECURRENT_LAYER_TYPES.isdisjoint(getattr(config, "layer_types", None) or ())


class _Mixer(NamedTuple):
    module: Any
    block: int
    layer_type: str


class Mixers:
    """The mixers of one model."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._config = model.config.get_text_config()
        self._is_diverted = False
        blocks = zip(decoder_layers(model) or [], layer_types(self._config), strict=False)
        self._mixers = [
            _Mixer(module, index, layer_type)
            for index, (block, layer_type) in enumerate(blocks)
            for module in _innermost_takers_of_a_mask(block)
        ]

    @contextmanager
    def diverted(self) -> Iterator[None]:
        """Inside, the mixers understand a `MixingMask`. With any other mask they run as usual.

        Under activation checkpointing the backward pass runs the mixers again, so it must be inside too.
        """
        with ExitStack() as stack:
            if not self._is_diverted:
                stack.enter_context(swapped_attributes(self, _is_diverted=True))
                for mixer in self._mixers:
                    forward = partial(self._forward, mixer, mixer.module.forward)
                    stack.enter_context(replaced_forward(mixer.module, forward))
            yield

    def _forward(self, mixer: _Mixer, own_forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        mask = next((given for given in (kwargs.get("attention_mask"), *args) if isinstance(given, MixingMask)), None)
        if mask is None:
            return own_forward(*args, **kwargs)
        if mixer.layer_type in RECURRENT_LAYER_TYPES:
            layer = partial(_run_recurrent_layer, own_forward, mixer.block)
            return mask.mixing.recur(layer, args[0] if args else kwargs["hidden_states"])

        mask.window = self._config.sliding_window if mixer.layer_type == "sliding_attention" else None
        config = mixer.module.config
        implementation = config._attn_implementation
        config._attn_implementation = _IMPLEMENTATION
        try:
            return own_forward(*args, **kwargs)
        finally:
            config._attn_implementation = implementation


def _innermost_takers_of_a_mask(module: nn.Module) -> list[nn.Module]:
    inner = [found for child in module.children() for found in _innermost_takers_of_a_mask(child)]
    if inner or not _takes_a_mask(type(module).forward):
        return inner
    return [module]


@cache
def _takes_a_mask(forward: Callable[..., Any]) -> bool:
    return "attention_mask" in inspect.signature(forward).parameters


def _run_recurrent_layer(
    forward: Callable[..., Tensor], block: int, hidden: Tensor, state: State, padding_mask: Tensor | None
) -> Tensor:
    # The layer looks its state up in the cache by the index of its block.
    return forward(hidden, cache=Cache(layers=[state] * (block + 1)), attention_mask=padding_mask)


def _attend(
    _module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: MixingMask,
    scaling: float | None = None,
    s_aux: Tensor | None = None,
    softcap: float | None = None,
    **_others: Any,
) -> tuple[Tensor, None]:
    """An attention function as `AttentionInterface` defines one. It returns the output token-major, and no weights."""
    rule = AttentionRule(scale=scaling, window=attention_mask.window, sinks=s_aux, softcap=softcap)
    # Under autocast, rotary embeddings make the queries and keys float32.
    output = attention_mask.mixing.attend(query.to(value.dtype), key.to(value.dtype), value, rule)
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register(_IMPLEMENTATION, _attend)
