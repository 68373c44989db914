"""Keeping a trained adapter: beside the very base model that it was trained in, or merged into that."""

import json
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, get_base_model_state_dict, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors import safe_open
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.utils import cached_file

from ..records import Model
from ..terminal import get_logger
from .layers import causal_lm
from .load_info import load_info
from .loading import with_adapter
from .saved_adapters import BASE_FOLDER, NEW_HEADS

logger = get_logger(__name__)

_INITIALISATIONS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


def changes_base(config: PeftConfig) -> bool:
    """Whether the adapter's initialisation moves a part of the base model's weights into the adapter, as PiSSA does."""
    return str(getattr(config, "init_lora_weights", "")).lower().startswith(_INITIALISATIONS_THAT_CHANGE_THE_BASE)


def settle_base(model: Model, tokenizer: Any, output_dir: Path) -> str | None:
    """The name under which the frozen weights load. If no files hold them, they are saved in `output_dir`/base.

    That is so after merging, new tokens or an initialisation such as PiSSA's, and for a model made in memory. Raises if
    what is trained would not be saved. Gives None for an adapter that adds no layers, such as a soft prompt.
    """
    if model.active_peft_config.is_prompt_learning:
        return None
    weights = {name: x for name, x in get_base_model_state_dict(model).items() if not name.startswith("value_head.")}
    trained = {weight.data_ptr() for weight in model.parameters() if weight.requires_grad}
    saved = get_peft_model_state_dict(model, adapter_name=model.active_adapter, save_embedding_layers=False).values()
    if lost := [name for name, x in weights.items() if x.data_ptr() in trained - {x.data_ptr() for x in saved}]:
        raise ValueError(
            f"{lost[0]} is trained, but is no part of the adapter and would not be saved. Freeze it, or name its "
            "module in the adapter's modules_to_save."
        )
    is_quantised, folder = getattr(model, "is_quantized", False), (output_dir / BASE_FOLDER).absolute()
    frozen = {
        name: x for name, x in weights.items() if x.data_ptr() not in trained and name.split(".")[0] not in NEW_HEADS
    }
    if is_quantised:  # its floats alone can be compared, and bitsandbytes' scales are not in the files
        floats = {x.data_ptr() for x in model.parameters() if type(x) is torch.nn.Parameter}
        frozen = {name: x for name, x in frozen.items() if x.data_ptr() in floats}
    for name in (model.active_peft_config.base_model_name_or_path, str(folder)):
        if name and not (is_quantised and changes_base(model.active_peft_config)) and _holds(name, frozen):
            return str(Path(name).absolute()) if Path(name).is_dir() else name
    if is_quantised:
        raise ValueError(
            "The quantised model is no longer the one in its files, so an adapter for it could not be loaded. Change "
            "it unquantised, save that, and load it quantised; and leave init_lora_weights at its default."
        )
    logger.warning(f"No files hold the adapter's base model as it now is, so it is saved in {folder}.")
    shutil.rmtree(draft := folder.with_suffix(".draft"), ignore_errors=True)
    causal_lm(model).save_pretrained(draft, state_dict=weights)
    if tokenizer is not None:
        tokenizer.save_pretrained(draft)
    shutil.rmtree(folder, ignore_errors=True)
    return str(draft.rename(folder))


def name_base(model: Model, name: str) -> None:
    """Loading must not run an initialisation again: `name` holds the base as that left it."""
    for config in model.peft_config.values():
        config.base_model_name_or_path = name
        if changes_base(config):
            config.init_lora_weights = True


def _holds(name: str, weights: Mapping[str, Tensor]) -> bool:
    """By checksums that ignore names and order, as `transformers` renames, transposes and fuses weights on loading."""
    dtypes = {x.dtype for x in weights.values() if x.is_floating_point()}
    distinct = {x.data_ptr(): x for x in weights.values() if x.is_floating_point()}  # tied weights stand twice
    ours = Counter(map(_checksum, distinct.values()))
    unmatched, spare = set(ours), [0, 0]
    for tensor in _saved_tensors(name):
        checksums = [_checksum(tensor.to(dtype)) for dtype in sorted(dtypes, key=lambda dtype: dtype.itemsize)]
        unmatched -= set(checksums)
        if ours.keys().isdisjoint(checksums):
            spare = [total + own for total, own in zip(spare, checksums[0], strict=True)]
    return not unmatched or spare == [sum(each[part] * ours[each] for each in unmatched) for part in (0, 1)]


def _checksum(tensor: Tensor) -> tuple[int, int]:
    return tensor.numel(), int(tensor.float().view(torch.int32).sum(dtype=torch.int64))


def _saved_tensors(name: str) -> Iterator[Tensor]:
    """One at a time, from files that are on this machine."""
    files: list[Any] = []
    with suppress(OSError, ValueError):
        files = [cached_file(name, "model.safetensors", local_files_only=True)]
    with suppress(OSError, ValueError):
        index = json.loads(Path(cached_file(name, "model.safetensors.index.json", local_files_only=True)).read_text())
        files = [cached_file(name, file, local_files_only=True) for file in set(index["weight_map"].values())]
    for path in files:
        with safe_open(path, "pt") as file:
            yield from (x for key in file.offset_keys() if (x := file.get_tensor(key)).is_floating_point())


def merge_adapter(model: Model) -> Any:
    """A plain `transformers` model that computes what `model` and its adapter do. `model` is used up.

    Quantised weights are first made floats again: merged into them, the adapter's small changes would be rounded away.
    For the same reason, a base that a trainer stored in 16 bits becomes float32.
    """
    needs_float32 = load_info(model).dtype_is_default
    if getattr(model, "is_quantized", False):
        adapter, config = get_peft_model_state_dict(model), model.active_peft_config
        model = with_adapter(_dequantized(model.unload()), config, config.task_type)
        set_peft_model_state_dict(model, adapter)
    if needs_float32:
        model.float()
    lm = causal_lm(model)
    embeddings, head = lm.get_input_embeddings(), lm.get_output_embeddings()
    if head is not None and any(next(layer.children(), None) is not None for layer in (embeddings, head)):
        # An adapter on one of two tied layers would be merged into both.
        shared = {weight.data_ptr() for weight in embeddings.parameters()}
        for layer in head.modules():
            weight = dict(layer.named_parameters(recurse=False)).get("weight")
            if weight is not None and weight.data_ptr() in shared:
                layer.weight = nn.Parameter(weight.detach().clone(), weight.requires_grad)
        lm.config.tie_word_embeddings = lm.config.get_text_config().tie_word_embeddings = False
        lm.all_tied_weights_keys = {}
    return model.merge_and_unload().requires_grad_()  # peft leaves it frozen


def _dequantized(model: Model) -> Any:
    model = model.dequantize()
    # That leaves `Linear` where GPT-2 has `Conv1D`, whose weight is the transpose, and the saved file would not load.
    with torch.device("meta"):
        original = type(model)(model.config)
    for name, module in original.named_modules():
        if isinstance(module, Conv1D) and isinstance(linear := model.get_submodule(name), nn.Linear):
            module.weight, module.bias = nn.Parameter(linear.weight.T.contiguous()), linear.bias
            model.set_submodule(name, module)
    return model
