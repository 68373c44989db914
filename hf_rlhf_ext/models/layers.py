"""Finding the parts of any causal language model, and steering them for the length of a call."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..records import Model

_FLOAT32_LIMIT = 1e-4


def causal_lm(model: Model) -> Any:
    """The `transformers` model itself, from under its adapter if it has one."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def backbone(model: Model) -> Any:
    """The part of the model under its head, which turns tokens into hidden states."""
    whole = causal_lm(model)
    if whole.base_model is not whole:
        return whole.base_model
    # Llama 4's `base_model_prefix` names no part of the model, so its `base_model` is the whole model, head included.
    return getattr(whole, "language_model", whole).model


def decoder_layers(model: Model) -> nn.ModuleList | None:
    """The model's stack of blocks, bottom first."""
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    stacks = (module for module in causal_lm(model).get_decoder().modules() if isinstance(module, nn.ModuleList))
    return next((stack for stack in stacks if len(stack) == depth), None)


def switch_dropout_off(model: Model) -> None:
    """Prepare the model for an update with no dropout.

    `model.eval()` would not do: it switches activation checkpointing off, and picks the Hub's kernels for inference.
    """
    use_training_kernels(model)
    for module in model.modules():
        # Checkpointing needs the training flag, so such a block's dropout rates are set to 0 instead.
        module.training = bool(getattr(module, "gradient_checkpointing", False))
        if module.training:
            for name, rate in vars(module).items():
                if _is_dropout_rate(name, rate):
                    setattr(module, name, 0.0)


def use_training_kernels(model: Model) -> None:
    """A model in evaluation mode has the Hub's kernels for inference, some of which have no backward pass."""
    lm = causal_lm(model)
    if getattr(lm, "use_kernels", False):
        from kernels import Mode

        lm.kernels_mode = Mode.TRAINING


@contextmanager
def without_hub_kernels(model: Model) -> Iterator[None]:
    """Inside, every layer runs the torch code of its own class."""
    lm = causal_lm(model)
    mode = lm.kernels_mode
    had_kernels = lm.use_kernels and lm.reset_kernels()
    try:
        yield
    finally:
        if had_kernels:
            lm.set_use_kernels(True, mode=mode)


@contextmanager
def dropout_restored(model: nn.Module) -> Iterator[None]:
    """On leaving, undo any `switch_dropout_off` that was called inside."""
    earlier = {}
    for module in model.modules():
        rates = {name: value for name, value in vars(module).items() if _is_dropout_rate(name, value)}
        earlier[module] = {"training": module.training, **rates}
    try:
        yield
    finally:
        for module, attributes in earlier.items():
            vars(module).update(attributes)


def _is_dropout_rate(name: str, value: object) -> bool:
    return "drop" in name and isinstance(value, float)


@contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Run `forward` in place of the module's own. The module's hooks still fire."""
    earlier = vars(module).get("forward")  # Accelerate keeps its device hooks here
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if earlier is not None:
            module.forward = earlier


def runs_blocks_again(model: nn.Module) -> bool:
    """Whether the backward pass will run checkpointed blocks again.

    A `replaced_forward` that covers only the forward pass has ended by then, and the two runs must not differ.
    """
    return torch.is_grad_enabled() and any(vars(module).get("gradient_checkpointing") for module in model.modules())


def model_inputs(input_ids: Tensor, attention_mask: Tensor, *, with_positions: bool) -> dict[str, Tensor]:
    """A model's arguments for a padded batch, of which `input_ids` may be the last few columns."""
    inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
    if with_positions:
        positions = (attention_mask.cumsum(1) - 1).clamp(min=0)  # padding takes up no position
        inputs["position_ids"] = positions[:, -input_ids.shape[1] :]
    return inputs


def takes_positions(model: nn.Module) -> bool:
    return "position_ids" in inspect.signature(model.forward).parameters


def rounding_limit(model: Model, compute: Callable[[], Tensor], plain: Tensor) -> float:
    """The mean difference from `plain`, the result of `compute`, that the model's own rounding can explain.

    Below float32 the limit is measured. Changing the embeddings in their last bit makes every later rounding fall
    differently, and the limit is three times the difference that this makes.
    """
    if is_float32(model):
        return _FLOAT32_LIMIT

    def nudge(_module: nn.Module, _args: object, output: Tensor) -> Tensor:
        # Signs that look random, and draw nothing from the random generators.
        signs = torch.arange(output.numel(), device=output.device).square().remainder(13).sub(6).sign().view_as(output)
        return (output.float() * (1 + signs * torch.finfo(torch.bfloat16).eps)).to(output.dtype)

    with model.get_input_embeddings().register_forward_hook(nudge):
        return max(3 * float((compute() - plain).abs().mean()), _FLOAT32_LIMIT)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The dtype of mixed precision on `device`, or None outside autocast."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def is_float32(model: Model) -> bool:
    """Whether the model computes in full float32."""
    device = model.get_input_embeddings().weight.device.type
    return (
        all(parameter.dtype == torch.float32 for parameter in model.parameters())
        and not torch.is_autocast_enabled(device)
        and (device != "cuda" or torch.backends.cuda.matmul.fp32_precision != "tf32")
    )


@contextmanager
def swapped_weights(pairs: list[tuple[nn.Parameter, Tensor]]) -> Iterator[None]:
    """Inside, each parameter holds the tensor beside it, which has the same dtype. Nothing is copied."""
    originals = [parameter.data for parameter, _ in pairs]
    try:
        for parameter, replacement in pairs:
            parameter.data = replacement
        torch.clear_autocast_cache()  # autocast knows a weight by its identity, and not by its contents
        yield
    finally:
        for (parameter, _), original in zip(pairs, originals, strict=True):
            parameter.data = original
        torch.clear_autocast_cache()


@contextmanager
def swapped_parameters(model: nn.Module, weights: dict[str, Tensor]) -> Iterator[None]:
    """Inside, the named parameters are replaced by frozen ones that hold `weights`.

    This is for weights of another dtype: a parameter whose own dtype changes loses DDP's hook on its gradient.
    """
    with ExitStack() as stack:
        for path, weight in weights.items():
            layer_path, _, name = path.rpartition(".")
            layer = model.get_submodule(layer_path)
            stack.callback(setattr, layer, name, model.get_parameter(path))
            setattr(layer, name, nn.Parameter(weight, requires_grad=False))
        yield


@contextmanager
def weights_cast_once(model: Model, device: torch.device) -> Iterator[None]:
    """Under autocast, give the linear layers their 16-bit weights now, so that no decoding step casts them again."""
    copies = {}
    if dtype := autocast_dtype(device):
        copies = {name: weight.detach().to(dtype) for name, weight in autocast_weights(model).items()}
    with swapped_parameters(model, copies):
        yield


def autocast_weights(model: Model) -> dict[str, nn.Parameter]:
    """By name, the float32 weights that autocast only ever uses in 16 bits: those of the linear layers."""
    head = model.get_output_embeddings()  # its weight may be the embeddings' too
    weights: dict[str, nn.Parameter] = {}
    for path, layer in model.named_modules():
        if type(layer) in (nn.Linear, Conv1D) and layer is not head:
            weights |= {name: weight for name, weight in layer.named_parameters(path) if weight.dtype == torch.float32}
    return weights


@contextmanager
def swapped_attributes(owner: object, **values: object) -> Iterator[None]:
    """Inside, `owner` has these attributes. A value may also stand in for a method."""
    earlier = {name: vars(owner)[name] for name in values if name in vars(owner)}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name in values:
            del vars(owner)[name]
        vars(owner).update(earlier)
