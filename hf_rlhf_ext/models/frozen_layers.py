"""The frozen lower blocks of a model. They run once, while sampling, and later passes reuse their output."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn

from ..records import Model
from .layers import decoder_layers, replaced_forward
from .value_head import ValueHead


def count_frozen_layers(model: Model) -> int:
    """The number of blocks below the first trained one. 0 if anything that feeds those blocks is trained."""
    layers = list(decoder_layers(model) or [])
    is_trained = [any(weight.requires_grad for weight in layer.parameters()) for layer in layers]
    if not any(is_trained):
        return 0
    depth = is_trained.index(True)
    heads = [module for module in model.modules() if isinstance(module, ValueHead)]
    above = {id(weight) for module in [*layers[depth:], *heads] for weight in module.parameters()}
    if any(weight.requires_grad and id(weight) not in above for weight in model.parameters()):
        return 0
    return depth


class FrozenLayers:
    def __init__(self, model: Model) -> None:
        self.layers = list(decoder_layers(model) or [])[: count_frozen_layers(model)]
        self._return_tuples = False
        """Whether the blocks return (hidden, attentions), as older architectures do. Learned while recording."""

    @contextmanager
    def recording(self) -> Iterator[list[Tensor]]:
        """Yields a list, to which each forward pass appends the blocks' output (batch, tokens, hidden)."""
        outputs: list[Tensor] = []

        def record(_module: nn.Module, _args: object, output: Tensor | tuple[Tensor, ...]) -> None:
            self._return_tuples = isinstance(output, tuple)
            outputs.append(output[0] if isinstance(output, tuple) else output)

        with self.layers[-1].register_forward_hook(record):
            yield outputs

    @contextmanager
    def replaying(self, hidden: Tensor) -> Iterator[None]:
        """Inside, the blocks return `hidden` without computing."""
        output = (hidden, None) if self._return_tuples else hidden
        with ExitStack() as stack:
            for layer in self.layers:
                stack.enter_context(replaced_forward(layer, lambda *_args, **_kwargs: output))
            yield
