"""Finding the parts of any causal language model, and steering them for the length of a call."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers.pytorch_utils import Conv1D

from ..records import Model

_FLOAT32_LIMIT = 1e-4


def causal_lm(model: Model) -> Any:
    """The `transformers` model itself, from under its adapter if it has one."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def decoder_layers(model: Model) -> nn.ModuleList | None:
    """The model's stack of blocks, bottom first."""
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    stacks = (module for module in causal_lm(model).get_decoder().modules() if isinstance(module, nn.ModuleList))
    return next((stack for stack in stacks if len(stack) == depth), None)


def train_top_layers(model: Model, count: int) -> None:
    """Freeze everything outside the top `count` blocks: lower blocks, embeddings, final norm and LM head."""
    layers = decoder_layers(model)
    if layers is None:
        raise ValueError(f"num_layers_unfrozen is set, but {type(model).__name__} has no single stack of blocks.")
    _freeze_all_but(model, list(layers)[-count:])


def train_attention_only(model: Model) -> None:
    attention = [module for module in model.modules() if type(module).__name__.endswith("Attention")]
    if not attention:
        raise ValueError(f"train_attention_only is set, but {type(model).__name__} has no attention modules.")
    _freeze_all_but(model, attention)


def train_language_model_only(model: Model) -> None:
    """Freeze the parts that read images or sound."""
    _freeze_all_but(model, [model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()])


def _freeze_all_but(model: nn.Module, modules: list[nn.Module]) -> None:
    kept = {id(parameter) for module in modules for parameter in module.parameters()}
    for parameter in model.parameters():
        if id(parameter) not in kept:
            parameter.requires_grad_(False)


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
    """Undoes, on leaving, any `switch_dropout_off` inside."""
    earlier = [
        (module, {name: x for name, x in vars(module).items() if name == "training" or _is_dropout_rate(name, x)})
        for module in model.modules()
    ]
    try:
        yield
    finally:
        for module, settings in earlier:
            vars(module).update(settings)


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
    """A checkpointed block is run again once a `replaced_forward` has ended, and must then keep the same tensors."""
    return torch.is_grad_enabled() and any(vars(module).get("gradient_checkpointing") for module in model.modules())


def model_inputs(input_ids: Tensor, attention_mask: Tensor, *, with_positions: bool) -> dict[str, Tensor]:
    """A model's arguments for a padded batch, of which `input_ids` may be the last few columns."""
    inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
    if with_positions:
        inputs["position_ids"] = (attention_mask.cumsum(1) - 1).clamp(min=0)[:, -input_ids.shape[1] :]
    return inputs


def takes_positions(model: nn.Module) -> bool:
    return "position_ids" in inspect.signature(model.forward).parameters


def rounding_limit(model: Model, logprobs: Callable[[], Tensor], plain: Tensor) -> float:
    """The mean difference from the `plain` result of `logprobs` that the model's own rounding can explain.

    Below float32 that is measured: a change of the embeddings in their last bit makes every later rounding fall anew.
    """
    if is_float32(model):
        return _FLOAT32_LIMIT

    def nudge(_module: nn.Module, _args: Any, output: Tensor) -> Tensor:
        signs = torch.arange(output.numel(), device=output.device).square().remainder(13).sub(6).sign().view_as(output)
        return (output.float() * (1 + signs * torch.finfo(torch.bfloat16).eps)).to(output.dtype)

    with model.get_input_embeddings().register_forward_hook(nudge):
        return max(3 * float((logprobs() - plain).abs().mean()), _FLOAT32_LIMIT)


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
    """Each parameter holds the tensor beside it, of the same dtype, for a while. Nothing is copied."""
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


@contextmanager
def weights_cast_once(model: Model, device_type: str) -> Iterator[None]:
    """Under autocast, give the linear layers their 16-bit weights now, and not again for every token."""
    weights = autocast_weights(model) if torch.is_autocast_enabled(device_type) else {}
    dtype = torch.get_autocast_dtype(device_type)
    with other_parameters(model, {name: weight.detach().to(dtype) for name, weight in weights.items()}):
        yield


def autocast_weights(model: Model) -> dict[str, nn.Parameter]:
    """Those float32 weights that autocast only ever uses in 16 bits."""
    head = model.get_output_embeddings()
    layers = [(name, x) for name, x in model.named_modules() if type(x) in (nn.Linear, Conv1D) and x is not head]
    return {name: p for prefix, x in layers for name, p in x.named_parameters(prefix) if p.dtype == torch.float32}


@contextmanager
def other_parameters(model: nn.Module, weights: dict[str, Tensor]) -> Iterator[None]:
    """For another dtype: a parameter whose dtype changes loses the hook by which DDP averages its gradient."""
    with ExitStack() as stack:
        for path, weight in weights.items():
            layer, _, name = path.rpartition(".")
            stack.callback(setattr, model.get_submodule(layer), name, model.get_parameter(path))
            setattr(model.get_submodule(layer), name, nn.Parameter(weight, requires_grad=False))
        yield


@contextmanager
def swapped_attributes(owner: object, **values: object) -> Iterator[None]:
    """A value may stand in for a method, too."""
    earlier = {name: vars(owner)[name] for name in values if name in vars(owner)}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name in values:
            del vars(owner)[name]
        vars(owner).update(earlier)


def is_sharded(accelerator: Accelerator) -> bool:
    deepspeed, fsdp = accelerator.state.deepspeed_plugin, getattr(accelerator.state, "fsdp_plugin", None)
    return fsdp is not None or (deepspeed is not None and deepspeed.zero_stage == 3)


@contextmanager
def gather_weights(model: Model, engine: Any = None, reshard_after_forward: bool = True) -> Iterator[None]:
    """All processes enter and leave together. In between, forward passes exchange nothing.

    So one process may sample for longer than another, and no weight is gathered for each token. `engine` is the model
    as DeepSpeed wrapped it, if it has; `reshard_after_forward` is FSDP's setting, to put back afterwards.
    """
    with ExitStack() as stack:
        if any(hasattr(parameter, "ds_id") for parameter in model.parameters()):
            _gather_zero3(model, engine, stack)
        elif isinstance(model, FSDPModule):
            _gather_fsdp(model, reshard_after_forward, stack)
        yield


def _gather_zero3(model: Model, engine: Any, stack: ExitStack) -> None:
    import deepspeed
    from trl.models.utils import add_hooks, remove_hooks

    stack.enter_context(deepspeed.zero.GatheredParameters(list(model.parameters())))
    if engine is not None:
        remove_hooks(engine)
        stack.callback(add_hooks, engine)


def _gather_fsdp(model: Model, reshard_after_forward: bool, stack: ExitStack) -> None:
    units = [module for module in model.modules() if isinstance(module, FSDPModule)]
    # The root and the LM head are the first that a backward pass needs, so Accelerate leaves them whole until then.
    last = [unit for unit in units if unit is model or unit is model.get_output_embeddings()]

    def reshard() -> None:
        for unit in units:
            unit.reshard()
            unit.set_reshard_after_forward(reshard_after_forward, recurse=False)
        for unit in last:
            unit.set_reshard_after_forward(False, recurse=False)

    stack.callback(reshard)
    for unit in units:
        unit.set_reshard_after_forward(False, recurse=False)
        unit.unshard()
