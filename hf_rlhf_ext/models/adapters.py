"""Keeping a trained adapter usable: beside the very base model that it was trained on, or merged into that model."""

import json
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from peft import PeftConfig, PeftModel, get_base_model_state_dict, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.pytorch_utils import Conv1D
from transformers.utils import cached_file

from ..terminal import get_logger
from .layers import causal_lm
from .load_info import load_info
from .loading import with_adapter
from .saved_adapters import BASE_FOLDER, NEW_HEADS

logger = get_logger(__name__)

_INITIALISATIONS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


def merge_adapter(model: PeftModel) -> PreTrainedModel:
    """Fold an adapter into its base model.

    Quantised weights are first made floats again, as they would round the adapter's small changes away. For the same
    reason, a base that a trainer stored in 16 bits becomes float32.

    Args:
        model: A model with an adapter. It cannot be used afterwards.

    Returns:
        A plain `transformers` model that computes what `model` did, with all of its weights trainable.

    Example:
        >>> merge_adapter(load_model("runs/sft")).save_pretrained("merged")
    """
    needs_float32 = load_info(model).dtype_is_default
    if getattr(model, "is_quantized", False):
        adapter_weights = get_peft_model_state_dict(model)
        config = model.active_peft_config
        model = with_adapter(_dequantize(model.unload()), config, config.task_type)
        set_peft_model_state_dict(model, adapter_weights)
    if needs_float32:
        model.float()
    _untie_adapted_embeddings(causal_lm(model))
    return model.merge_and_unload().requires_grad_()  # peft leaves the merged model frozen.


def _untie_adapted_embeddings(model: PreTrainedModel) -> None:
    """An adapter on the embeddings or on the LM head would be merged into both, if they share their weight."""
    embeddings = model.get_input_embeddings()
    head = model.get_output_embeddings()
    if head is None or not (_is_wrapped(embeddings) or _is_wrapped(head)):
        return
    shared = {weight.data_ptr() for weight in embeddings.parameters()}
    for layer in head.modules():
        weight = dict(layer.named_parameters(recurse=False)).get("weight")
        if weight is not None and weight.data_ptr() in shared:
            layer.weight = nn.Parameter(weight.detach().clone(), weight.requires_grad)
    model.config.tie_word_embeddings = False
    model.config.get_text_config().tie_word_embeddings = False
    model.all_tied_weights_keys = {}


def _is_wrapped(layer: nn.Module) -> bool:
    """A plain embedding or linear layer has no submodules, and peft's wrappers have."""
    return next(layer.children(), None) is not None


def _dequantize(model: PreTrainedModel) -> PreTrainedModel:
    model = model.dequantize()
    # That leaves `Linear` where GPT-2 has `Conv1D`, whose weight is the transpose, and the saved file would not load.
    with torch.device("meta"):
        original = type(model)(model.config)
    for name, module in original.named_modules():
        if isinstance(module, Conv1D) and isinstance(linear := model.get_submodule(name), nn.Linear):
            module.weight = nn.Parameter(linear.weight.T.contiguous())
            module.bias = linear.bias
            model.set_submodule(name, module)
    return model


def changes_base(config: PeftConfig) -> bool:
    """Whether the adapter's initialisation moves a part of the base model's weights into the adapter, as PiSSA does."""
    return str(getattr(config, "init_lora_weights", "")).lower().startswith(_INITIALISATIONS_THAT_CHANGE_THE_BASE)


def locate_or_save_base(model: PeftModel, tokenizer: PreTrainedTokenizerBase | None, output_dir: Path) -> str | None:
    """Find the files that hold an adapter's frozen base, or else save the base in `output_dir`/base.

    No files hold it after a merge, new tokens or an initialisation such as PiSSA's, nor if it was made in memory.

    Returns:
        The Hub id or folder of the base. None for an adapter that adds no layers, such as a soft prompt.

    Raises:
        ValueError: If a trained weight would not be saved, or a quantised base differs from its files.
    """
    config = model.active_peft_config
    if config.is_prompt_learning:
        return None
    base_weights = {
        name: weight for name, weight in get_base_model_state_dict(model).items() if not name.startswith("value_head.")
    }
    trained = {weight.data_ptr() for weight in model.parameters() if weight.requires_grad}
    _check_adapter_saves_all_trained(model, base_weights, trained)

    frozen = {
        name: weight
        for name, weight in base_weights.items()
        if weight.data_ptr() not in trained and name.split(".")[0] not in NEW_HEADS
    }
    is_quantised = getattr(model, "is_quantized", False)
    if is_quantised:
        # Only the weights that are still floats can be compared, and bitsandbytes' scales are not in the files.
        floats = {weight.data_ptr() for weight in model.parameters() if type(weight) is nn.Parameter}
        frozen = {name: weight for name, weight in frozen.items() if weight.data_ptr() in floats}

    folder = (output_dir / BASE_FOLDER).absolute()
    if not (is_quantised and changes_base(config)):  # That change lies in the weights that were not compared.
        for name in (config.base_model_name_or_path, str(folder)):
            if name and _files_hold(name, frozen):
                return str(Path(name).absolute()) if Path(name).is_dir() else name
    if is_quantised:
        raise ValueError(
            "The quantised model is no longer the one in its files, so an adapter for it could not be loaded. Change "
            "it unquantised, save that, and load it quantised; and leave init_lora_weights at its default."
        )

    logger.warning(f"No files hold the adapter's base model as it now is, so it is saved in {folder}.")
    draft = folder.with_suffix(".draft")
    shutil.rmtree(draft, ignore_errors=True)
    causal_lm(model).save_pretrained(draft, state_dict=base_weights)
    if tokenizer is not None:
        tokenizer.save_pretrained(draft)
    shutil.rmtree(folder, ignore_errors=True)
    return str(draft.rename(folder))


def point_adapters_at_base(model: PeftModel, base_name: str) -> None:
    """Write `base_name` into the config of each of the model's adapters, from which loading finds the base."""
    for config in model.peft_config.values():
        config.base_model_name_or_path = base_name
        if changes_base(config):
            config.init_lora_weights = True  # The saved base is already changed, so loading must not change it again.


def _check_adapter_saves_all_trained(model: PeftModel, base_weights: Mapping[str, Tensor], trained: set[int]) -> None:
    """`trained` holds the address of each trained weight."""
    adapter_weights = get_peft_model_state_dict(model, adapter_name=model.active_adapter, save_embedding_layers=False)
    unsaved = trained - {weight.data_ptr() for weight in adapter_weights.values()}
    for name, weight in base_weights.items():
        if weight.data_ptr() in unsaved:
            raise ValueError(
                f"{name} is trained, but is no part of the adapter and would not be saved. Freeze it, or name its "
                "module in the adapter's modules_to_save."
            )


class _Checksum(NamedTuple):
    """It ignores a tensor's name, shape and order, and the checksums of a tensor's parts add up to its own."""

    size: int
    sum_of_bits: int


def _checksum(tensor: Tensor) -> _Checksum:
    return _Checksum(tensor.numel(), int(tensor.float().view(torch.int32).sum(dtype=torch.int64)))


def _add_up(checksums: list[_Checksum]) -> _Checksum:
    return _Checksum(sum(each.size for each in checksums), sum(each.sum_of_bits for each in checksums))


def _files_hold(name: str, weights: Mapping[str, Tensor]) -> bool:
    """Whether the model files of `name` hold all of `weights`.

    They are compared by checksum, because `transformers` renames, transposes and fuses weights as it loads them.
    """
    # A tied weight stands under two names, and in the files under one.
    distinct = {weight.data_ptr(): weight for weight in weights.values() if weight.is_floating_point()}
    dtypes = sorted({weight.dtype for weight in distinct.values()}, key=lambda dtype: dtype.itemsize)
    in_memory = Counter(map(_checksum, distinct.values()))
    only_in_memory = set(in_memory)
    only_in_files = []
    for tensor in _read_tensors(name):
        checksums = [_checksum(tensor.to(dtype)) for dtype in dtypes]  # Loading may have rounded it to any of these.
        only_in_memory -= set(checksums)
        if in_memory.keys().isdisjoint(checksums):
            only_in_files.append(checksums[0])
    # What is left on the two sides may be the same values, fused in another way, as a model's experts are.
    left_over = [checksum for checksum in in_memory.elements() if checksum in only_in_memory]
    return not left_over or _add_up(left_over) == _add_up(only_in_files)


def _read_tensors(name: str) -> Iterator[Tensor]:
    """A model's float tensors, one at a time, from those of its files that are on this machine."""
    paths = []
    with suppress(OSError, ValueError):
        paths = [cached_file(name, "model.safetensors", local_files_only=True)]
    with suppress(OSError, ValueError):
        index = json.loads(Path(cached_file(name, "model.safetensors.index.json", local_files_only=True)).read_text())
        paths = [cached_file(name, file, local_files_only=True) for file in set(index["weight_map"].values())]
    for path in paths:
        with safe_open(path, "pt") as file:
            for key in file.offset_keys():
                tensor = file.get_tensor(key)
                if tensor.is_floating_point():
                    yield tensor
