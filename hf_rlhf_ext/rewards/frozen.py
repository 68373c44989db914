"""Loading the frozen models that give scores, and putting them on this process's device."""

from pathlib import Path

import torch
from accelerate import PartialState
from peft import PeftModel, get_peft_model_state_dict, load_peft_weights
from transformers.utils import find_adapter_config_file

from ..models.loading import load_config, load_model, load_with_its_head, task_of, unsharded_loading
from ..models.model_classes import TASKS, Task, register_classifier
from ..models.saved_adapters import abridged
from ..records import Model


def load_frozen(name: str | Path, task: Task, dtype: torch.dtype | str = "auto") -> Model:
    """Load a reward model, classifier, step model, span model or teacher, and refuse it if any weight is missing.

    `load_model` refuses most missing weights, but makes a new head where the files have none. That suits a model that
    is about to be trained. A frozen model with a new head would score at random.

    Args:
        name: A Hub id or a folder, of a whole model or an adapter.
        task: The head that the caller needs. A model that was saved with a classification head keeps that head.
        dtype: The dtype of the weights. An adapter with a classification head is always loaded in float32.

    Returns:
        The model, whole on every process, in evaluation mode and with no trainable weight.
    """
    name = str(name)
    with unsharded_loading():
        if find_adapter_config_file(name) is None:
            model = _load_whole(name, task, dtype)
        else:
            model = load_model(name, dtype=dtype) if task == "causal_lm" else load_with_its_head(name)
            _check_adapter(model, name)
    return model.requires_grad_(False).eval()


def _load_whole(name: str, task: Task, dtype: torch.dtype | str) -> Model:
    config = load_config(name)
    saved_task = task_of((config.architectures or [""])[0])
    if saved_task is not None or task == "causal_lm":  # no head is new, so `load_model` checks every weight
        return load_model(name, task=saved_task or task, dtype=dtype)

    # The config names another class, such as a language model or custom code. The files may still hold the head.
    register_classifier(config, task)
    model, report = TASKS[task].auto_class.from_pretrained(name, dtype=dtype, output_loading_info=True)
    _refuse_if_missing(model, name, sorted(report["missing_keys"]), sorted(report["unexpected_keys"]))
    return model


def _check_adapter(model: PeftModel, name: str) -> None:
    """Refuse an adapter if any weight, such as an encoder's pooler, came neither from it nor from its base."""
    needed = set(get_peft_model_state_dict(model, save_embedding_layers=False))
    saved = set(load_peft_weights(name, device="cpu"))

    # peft has wrapped the base model, so there is no loading report for it. But transformers marks each weight that
    # it has read from a file.
    base_missing = []
    for key, weight in model.get_base_model().named_parameters():
        is_from_adapter = f".{model.active_adapter}" in key or ".original_module." in key
        if not is_from_adapter and not getattr(weight, "_is_hf_initialized", False):
            base_missing.append(key)
    _refuse_if_missing(model, name, sorted(needed - saved) + base_missing, sorted(saved - needed))


def _refuse_if_missing(model: Model, name: str, missing: list[str], unused: list[str]) -> None:
    if missing:
        raise ValueError(
            f"{name} lacks weights that {type(model).__name__} needs: {abridged(missing)}. They would be random, and "
            f"so would its scores. Weights in its files that were not used: {abridged(unused)}. Train the model for "
            "this task, or load it with its own class and pass the loaded model."
        )


def move_to_accelerator(model: Model) -> None:
    """Call this when the model is used, not when it is loaded: rewards are built before the trainer picks a device."""
    device = PartialState().device
    if model.device.type == "cpu" and device.type != "cpu":
        model.to(device)
