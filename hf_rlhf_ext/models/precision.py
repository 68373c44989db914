"""The dtype of a model's weights: float32 where they are trained, and 16 bits where they are frozen on a GPU."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..records import Model
from .layers import causal_lm, swapped_attributes
from .load_info import load_info
from .rounding import round_stochastically

HASHED_VALUES = 64
"""A checkpoint recognises a model by this many values from the start of each weight."""

_16_BIT_DTYPES = (torch.bfloat16, torch.float16)


def has_native_bfloat16(device: torch.device) -> bool:
    """False on NVIDIA cards before Ampere, such as the T4 and the V100, which only emulate bfloat16."""
    if torch.empty(0, device=device).is_cuda:
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return True


def train_in_float32(model: Model) -> None:
    """Cast trained 16-bit weights to float32, because 16 bits round small updates away.

    A dtype that was given to `load_model` stands. An adapter is cast alone, and any other model is cast whole.
    """
    info = load_info(model)
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    dtypes = [weight.dtype for weight in trained.values() if weight.dtype in _16_BIT_DTYPES]
    if info.dtype_was_given or not dtypes:
        return
    info.was_in_16_bits = True
    if model is causal_lm(model):
        note_original_dtype(model, dtypes[0])
        model.float()
        return
    for name, weight in trained.items():
        if "lora_" in name:  # peft casts the input of a LoRA layer to the layer's dtype
            weight.data = weight.data.float()
    _train_saved_modules_in_float32(model)


def note_original_dtype(model: Model, dtype: torch.dtype | None) -> None:
    """Record that a model which came in `dtype` is made float32 for training."""
    if dtype in _16_BIT_DTYPES:
        load_info(model).original_dtype = dtype


def dtype_to_save_in(model: Model) -> torch.dtype | None:
    """The 16-bit dtype in which a whole model came, if it is float32 now. None for any other model, or an adapter."""
    if not isinstance(model, PreTrainedModel) or model.dtype != torch.float32:
        return None
    return load_info(model).original_dtype


@contextmanager
def saving_in_dtype(
    model: Model, dtype: torch.dtype | None, *, computed_in: torch.dtype | None = None
) -> Iterator[None]:
    """Inside, the model's `save_pretrained` writes its float32 weights in `dtype`, if that is a 16-bit dtype.

    The weights are rounded stochastically, which keeps small updates on average.

    Args:
        computed_in: The dtype of the run's mixed precision. If that is `dtype`, the run has used each weight rounded to
            the nearest value. That is the model which was trained and measured, so that model is saved.
    """
    if dtype is None or dtype not in _16_BIT_DTYPES:
        yield
        return
    save_as_it_is = model.save_pretrained

    def save_pretrained(folder: str, state_dict: Mapping[str, Tensor] | None = None, **kwargs: Any) -> None:
        weights = model.state_dict() if state_dict is None else state_dict
        rounded = _cast_weights(model, weights, dtype, to_nearest=computed_in == dtype)
        save_as_it_is(folder, state_dict=rounded, **kwargs)
        if kwargs.get("is_main_process", True):  # The config that was just saved names the dtype in memory.
            config = copy.deepcopy(model.config)
            for part in filter(None, (config, *(getattr(config, name) for name in config.sub_configs))):
                part.dtype = dtype
            config.save_pretrained(folder)

    with swapped_attributes(model, save_pretrained=save_pretrained):
        yield


def _cast_weights(
    model: PreTrainedModel, weights: Mapping[str, Tensor], dtype: torch.dtype, *, to_nearest: bool
) -> dict[str, Tensor]:
    """A state dict on the host in `dtype`, but for buffers and the layers that the architecture keeps in float32."""
    buffers = dict(model.named_buffers())
    copies: dict[tuple[int, torch.Size], Tensor] = {}  # Tied weights must stay one tensor, to be saved once.
    generator = torch.Generator().manual_seed(0)  # The same weights always give the same file.
    cast = dict(weights)
    for name, weight in weights.items():
        if weight.dtype == torch.float32 and name not in buffers and not _needs_float32(model, name, dtype):
            place = weight.data_ptr(), weight.shape
            if place not in copies:
                on_host = weight.cpu()
                copies[place] = on_host.to(dtype) if to_nearest else round_stochastically(on_host, dtype, generator)
            cast[name] = copies[place]
    return cast


def undo_bfloat16(model: Model, earlier: Mapping[Tensor, Tensor]) -> None:
    """Put an adapter back in float32 after TRL's DPO has cast it. `earlier` holds its values from before the cast."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = earlier.get(parameter, parameter.data).to(parameter.device, torch.float32)


def store_frozen_weights(model: Model, dtype: torch.dtype) -> None:
    """Store the frozen weights in `dtype`, and keep the trained ones in float32.

    Mixed precision rounds a weight to 16 bits for every product, so a float32 copy of a frozen weight only costs
    memory. This applies to the base of a LoRA adapter, and to a model that is not trained at all. Any other model
    becomes float32, because its frozen and trained weights meet inside one layer, or are saved in one file.
    """
    if not _frozen_weights_stand_apart(model):
        dtype = torch.float32
    first_values = load_info(model).first_values
    lm = causal_lm(model)
    for name, weight in lm.named_parameters():
        is_quantised = type(weight) is not nn.Parameter or not weight.is_floating_point()
        if is_quantised:
            continue
        if weight.requires_grad or _needs_float32(lm, name, dtype):
            weight.data = weight.data.float()
            continue
        if dtype == torch.float16:
            first_values.setdefault(name, weight.detach().flatten()[:HASHED_VALUES].to("cpu", copy=True))
        weight.data = weight.data.to(dtype)
    for buffer in lm.buffers():
        if buffer.dtype in _16_BIT_DTYPES:
            buffer.data = buffer.data.to(dtype)
    _train_saved_modules_in_float32(model)


def _frozen_weights_stand_apart(model: Model) -> bool:
    if model is causal_lm(model):
        return not any(weight.requires_grad for weight in model.parameters())
    adapter = model.active_peft_config
    return adapter.peft_type == "LORA" and adapter.bias == "none"


def _needs_float32(lm: PreTrainedModel, name: str, dtype: torch.dtype) -> bool:
    """An adapter's weights are saved even where they are frozen, and some architectures list delicate layers."""
    parts = ["lora_", ".modules_to_save.", *(lm._keep_in_fp32_modules_strict or ())]
    if dtype == torch.float16:
        parts += lm._keep_in_fp32_modules or ()
    return any(part in name for part in parts)


def _train_saved_modules_in_float32(model: Model) -> None:
    """An adapter's `modules_to_save`, such as a new head, become float32 islands in a model of any dtype."""
    for module in model.modules():
        if isinstance(module, ModulesToSaveWrapper):
            module.modules_to_save.float()
            if not hasattr(module, "_casts_at_its_edges"):
                module._casts_at_its_edges = True
                module.register_forward_pre_hook(_inputs_to_float32)
                module.register_forward_hook(_output_to_base_dtype)


def _inputs_to_float32(_module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(x.float() if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs)


def _output_to_base_dtype(module: ModulesToSaveWrapper, _inputs: tuple[Any, ...], output: Any) -> Any:
    original = next(module.original_module.parameters(), None)
    if original is None or original.dtype not in _16_BIT_DTYPES or not torch.is_tensor(output):
        return output
    return output.to(original.dtype)
