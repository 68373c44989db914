"""The frozen lower blocks of a model: run once while sampling, and skipped ever after."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from ...records import Model
from ..layers import decoder_layers, replaced_forward
from ..value_head import ValueHead


class FrozenTrunk:
    def __init__(self, layers: list[nn.Module]) -> None:
        self.layers = layers
        self.in_tuples = False
        """Whether the blocks return (hidden, attentions), as older architectures do. Learned while recording."""

    @classmethod
    def find(cls, model: Model) -> "FrozenTrunk | None":
        """The blocks below the first trained one, provided that nothing which feeds them is trained."""
        layers = list(decoder_layers(model) or [])
        depth = next((i for i, layer in enumerate(layers) if any(p.requires_grad for p in layer.parameters())), 0)
        heads = [module for module in model.modules() if isinstance(module, ValueHead)]
        above = {id(p) for module in [*layers[depth:], *heads] for p in module.parameters()}
        if depth == 0 or any(p.requires_grad and id(p) not in above for p in model.parameters()):
            return None
        return cls(layers[:depth])

    @contextmanager
    def recording(self) -> Iterator[list[Tensor]]:
        """Yields a list that gains the trunk's output (batch, tokens, hidden) with each forward pass."""
        outputs: list[Tensor] = []

        def record(_module: nn.Module, _args: Any, output: Any) -> None:
            self.in_tuples = isinstance(output, tuple)
            outputs.append(output[0] if self.in_tuples else output)

        with self.layers[-1].register_forward_hook(record):
            yield outputs

    @contextmanager
    def replaying(self, hidden: Tensor) -> Iterator[None]:
        """The trunk gives `hidden` without computing."""
        output = (hidden, None) if self.in_tuples else hidden
        with ExitStack() as stack:
            for layer in self.layers:
                stack.enter_context(replaced_forward(layer, lambda *_args, **_kwargs: output))
            yield
