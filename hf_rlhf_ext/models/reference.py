"""The reference policy, at the cost of one copy of the trained weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from accelerate.utils import broadcast
from torch import nn

from .swapping import swapped_weights


class Reference:
    """The policy as it was before training: the same model, with its first weights swapped back in.

    Frozen weights are shared. Under LoRA only the adapter is copied: a new adapter adds nothing, so the reference
    is the base model, while one that was already tuned stays part of it.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.model = model
        self.weights = {}
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                # From the first process, as every engine does with the policy: the others' may be unloaded.
                copy = torch.empty_like(parameter, device=device, requires_grad=False)
                self.weights[name] = broadcast(copy if parameter.is_meta else copy.copy_(parameter.detach()))

    @contextmanager
    def active(self) -> Iterator[None]:
        parameters = {name: self.model.get_parameter(name) for name in self.weights}
        self.weights = {name: self.weights[name].to(parameter) for name, parameter in parameters.items()}
        with swapped_weights([(parameter, self.weights[name]) for name, parameter in parameters.items()]):
            yield
