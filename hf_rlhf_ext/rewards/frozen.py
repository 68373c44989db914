"""Loading the frozen models that give scores, and putting them on this process's device."""

from pathlib import Path

import torch
from accelerate import PartialState
from peft import PeftModel, get_peft_model_state_dict, load_peft_weights
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoModelForTokenClassification
from transformers.utils import find_adapter_config_file

from ..models.loading import Task, load_config, load_model, load_with_its_head, task_of, unsharded_loading
from ..records import Model

_AUTO_CLASSES = {
    "causal_lm": AutoModelForCausalLM,
    "sequence_classification": AutoModelForSequenceClassification,
    "token_classification": AutoModelForTokenClassification,
}
_WEIGHTS_NAMED = 3


def load_frozen(name: str | Path, task: Task, dtype: torch.dtype | str = "auto") -> Model:
    """Load a reward model, classifier, step model, span model or teacher, and refuse it if any weight is missing.

    transformers and peft fill a missing weight with random numbers. That suits a head that is about to be trained, but
    a frozen model would then score at random.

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
            saved_task = task_of((load_config(name).architectures or [""])[0])
            auto_class = _AUTO_CLASSES[saved_task or task]
            model, report = auto_class.from_pretrained(name, dtype=dtype, output_loading_info=True)
            missing = sorted(report["missing_keys"])
            unused = sorted(report["unexpected_keys"])
        else:
            model = load_model(name, dtype=dtype) if task == "causal_lm" else load_with_its_head(name)
            missing, unused = _compare_adapter(model, name)

    if missing:
        message = f"{name} lacks weights that {type(model).__name__} needs: {_abridge(missing)}. "
        if unused:
            message += f"Its files hold others that were not used: {_abridge(unused)}. "
        raise ValueError(
            f"{message}The missing weights would be random, and so would the scores. Train the model for this task, "
            "save its weights under those names, or load it with its own class and pass the loaded model."
        )
    return model.requires_grad_(False).eval()


def _compare_adapter(model: PeftModel, name: str) -> tuple[list[str], list[str]]:
    """The weights that neither the adapter nor its base supplied, and the adapter's weights that were not used."""
    needed = set(get_peft_model_state_dict(model, save_embedding_layers=False))
    saved = set(load_peft_weights(name, device="cpu"))

    # peft has wrapped the base model, so there is no loading report for it. But transformers marks each weight that
    # it has read from a file.
    base_missing = []
    for key, weight in model.get_base_model().named_parameters():
        is_from_adapter = f".{model.active_adapter}" in key or ".original_module." in key
        if not is_from_adapter and not getattr(weight, "_is_hf_initialized", False):
            base_missing.append(key)
    return sorted(needed - saved) + base_missing, sorted(saved - needed)


def _abridge(keys: list[str]) -> str:
    named = ", ".join(keys[:_WEIGHTS_NAMED])
    return named if len(keys) <= _WEIGHTS_NAMED else f"{named} and {len(keys) - _WEIGHTS_NAMED} more"


def move_to_accelerator(model: Model) -> None:
    """Call this when the model is used, not when it is loaded: rewards are built before the trainer picks a device."""
    device = PartialState().device
    if model.device.type == "cpu" and device.type != "cpu":
        model.to(device)
