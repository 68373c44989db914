"""What a value model keeps beside its weights, so that it is later given text in the form that it was trained on."""

import json
from pathlib import Path
from typing import Any, Literal

from transformers import AutoConfig, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.utils import cached_file, find_adapter_config_file

from ..records import Model
from ..versions import check_version
from .layers import causal_lm

Task = Literal["causal_lm", "sequence_classification", "token_classification"]

_KEY = "value_model"
_FORMAT = 1
# An adapter is saved without its model's config, and a config.json beside it would pass it off as a whole model.
_ADAPTER_FILE = "value_model_config.json"


def record_settings(model: Model, step_separator: str) -> None:
    setattr(model.config, _KEY, {"format_version": _FORMAT, "step_separator": step_separator})
    model.config.architectures = [type(causal_lm(model)).__name__]


def is_value_model(config: PreTrainedConfig) -> bool:
    return hasattr(config, _KEY)


def saved_separator(config: PreTrainedConfig) -> str:
    """The model's step separator; a blank line if it has saved none."""
    settings = getattr(config, _KEY, None) or {"format_version": _FORMAT, "step_separator": "\n\n"}
    check_version(settings["format_version"], _FORMAT, "This value model")
    return settings["step_separator"]


def save_beside_adapter(config: PreTrainedConfig, folder: str | Path) -> None:
    config.to_json_file(Path(folder, _ADAPTER_FILE))


def is_bare_adapter(name: str) -> bool:
    """One that was saved without its model's config, as TRL saves them."""
    has_config = cached_file(name, _ADAPTER_FILE, _raise_exceptions_for_missing_entries=False) is not None
    return not has_config and find_adapter_config_file(name) is not None


def load_config(name: str) -> Any:
    """The config of a saved value model, be it whole or an adapter."""
    beside_adapter = cached_file(name, _ADAPTER_FILE, _raise_exceptions_for_missing_entries=False)
    if beside_adapter is None:
        return AutoConfig.from_pretrained(name)
    settings = json.loads(Path(beside_adapter).read_text(encoding="utf-8"))
    settings.pop("quantization_config", None)  # It would claim that the base model's files are quantised.
    return AutoConfig.for_model(**settings)


def task_of(architecture: str) -> Task | None:
    """The kind of value model that a class name such as `GPT2ForTokenClassification` stands for."""
    if architecture.endswith("ForTokenClassification"):
        return "token_classification"
    return "sequence_classification" if architecture.endswith("ForSequenceClassification") else None


def longest_input(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> int:
    positions = getattr(config and config.get_text_config(), "max_position_embeddings", None)
    return min(tokenizer.model_max_length, positions or 2**31)
