"""A linear read-out of a model's last hidden state, as a critic."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..records import Model, check_version
from .layers import causal_lm

FILE = "value_head.safetensors"
_FORMAT = 1


class ValueHead(nn.Module):
    """value = w₁·x + b₁ + cos(π × progress) × (w₂·x + b₂), where x is the standardised hidden state. It starts at 0.

    A language model's hidden state has a few huge, nearly constant coordinates. Unless it is standardised, those take
    up all of each update, and the critic learns little but the mean. The second term is there because, with dense
    rewards, the same words can be worth much at the start of a completion and little, or the opposite, at its end.
    """

    center: Tensor
    scale: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(2, size, dtype=torch.float32))
        self.bias = nn.Parameter(torch.zeros(2, dtype=torch.float32))
        self.register_buffer("center", torch.zeros(size, dtype=torch.float32))
        self.register_buffer("scale", torch.ones(size, dtype=torch.float32))

    def forward(self, hidden: Tensor, progress: Tensor) -> Tensor:
        """Values (tokens) of `hidden` (tokens, size). `progress` is the token's position over the length limit."""
        with torch.autocast(hidden.device.type, enabled=False):
            features = (hidden.float() - self.center) / self.scale
            steady, fading = nn.functional.linear(features, self.weight.float(), self.bias.float()).unbind(-1)
            return steady + fading * torch.cos(torch.pi * progress)

    @property
    def is_calibrated(self) -> bool:
        return bool(self.center.any())

    def calibrate(self, mean: Tensor, variance: Tensor) -> None:
        """Fix the standardisation, once, while the weights are still 0 and so no value changes."""
        # The floor keeps a coordinate that happened to be constant from being blown up later.
        floor = 0.5 * (variance + mean.square()).sqrt().median()
        self.center.copy_(mean)
        self.scale.copy_(variance.sqrt().clamp(min=floor.clamp(min=1e-6)))

    def save(self, folder: Path) -> None:
        tensors = {name: tensor.detach().float().cpu().clone() for name, tensor in self._tensors().items()}
        save_file(tensors, folder / FILE, metadata={"format_version": str(_FORMAT)})

    def load(self, folder: Path) -> None:
        with safe_open(folder / FILE, "pt") as file:
            check_version(int(file.metadata()["format_version"]), _FORMAT, folder / FILE)
            for name, tensor in self._tensors().items():
                tensor.detach().copy_(file.get_tensor(name))

    def _tensors(self) -> dict[str, Tensor]:
        """Not `state_dict`, for which FSDP2 shards the weights again."""
        return {**dict(self.named_parameters()), **dict(self.named_buffers())}


def attach_value_head(model: Model) -> ValueHead:
    """Make a value head part of `model`, so that every engine trains it, but keep it out of the model's own files.

    It is saved beside them instead, so the model or adapter loads in plain `transformers` with no stray weights.
    """
    lm = causal_lm(model)
    if not isinstance(getattr(lm, "value_head", None), ValueHead):
        head = next(layer for layer in lm.get_output_embeddings().modules() if hasattr(layer, "in_features"))
        lm.value_head = ValueHead(head.in_features).to(head.weight.device)
        names = {f"value_head.{name}" for name in lm.value_head.state_dict()}
        lm._keys_to_ignore_on_save = {*(lm._keys_to_ignore_on_save or ()), *names}
        lm.register_load_state_dict_post_hook(_expect_unsaved_keys)
    return lm.value_head.requires_grad_()


@contextmanager
def without_value_head(model: Model) -> Iterator[None]:
    """Inside, the model has no value head. This is for code that walks its weights, and would not know the head's."""
    lm = causal_lm(model)
    head = getattr(lm, "value_head", None)
    if head is not None:
        lm.value_head = None
    try:
        yield
    finally:
        if head is not None:
            lm.value_head = head


def _expect_unsaved_keys(lm: PreTrainedModel, result: Any) -> None:
    """Neither the value head nor the second name of a tied weight is in the model's file, so neither is missing."""
    unsaved = {*lm._keys_to_ignore_on_save, *lm.all_tied_weights_keys}
    result.missing_keys[:] = [key for key in result.missing_keys if key not in unsaved]
