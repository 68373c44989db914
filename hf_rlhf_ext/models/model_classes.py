"""Choosing the `transformers` class that loads a checkpoint for a task.

Two things make that more than one Auto class for each task.

- Some multimodal checkpoints (Qwen 3.5, Llama 4) load either whole or as their language model alone. The two classes
  name their layers differently, so an adapter fits only the one that it was trained on.
- `transformers` has no classification head for some language models (Gemma 4, Llama 4). We put its generic head on
  them, as it does itself for Llama or Qwen.
"""

from typing import Any, Literal, NamedTuple

from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    PreTrainedConfig,
)
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.core_model_loading import PrefixChange
from transformers.modeling_layers import GenericForSequenceClassification, GenericForTokenClassification

Task = Literal["causal_lm", "image_text_to_text", "sequence_classification", "token_classification"]


class TaskClasses(NamedTuple):
    """What `transformers` and `peft` have for one task."""

    auto_class: Any
    by_config: Any
    """The Auto class's mapping from config classes to model classes."""
    peft_task: str
    generic_head: type | None = None


TASKS: dict[Task, TaskClasses] = {
    "causal_lm": TaskClasses(AutoModelForCausalLM, MODEL_FOR_CAUSAL_LM_MAPPING, "CAUSAL_LM"),
    "image_text_to_text": TaskClasses(AutoModelForImageTextToText, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, "CAUSAL_LM"),
    "sequence_classification": TaskClasses(
        AutoModelForSequenceClassification,
        MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
        "SEQ_CLS",
        GenericForSequenceClassification,
    ),
    "token_classification": TaskClasses(
        AutoModelForTokenClassification,
        MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
        "TOKEN_CLS",
        GenericForTokenClassification,
    ),
}


def is_classification(task: Task) -> bool:
    return TASKS[task].generic_head is not None


def loads_without_vision_tower(config: PreTrainedConfig) -> bool:
    """Whether `AutoModelForCausalLM` loads only the language model of this multimodal checkpoint."""
    text_config = config.get_text_config()
    if text_config is config or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return False
    return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].config_class is type(text_config)


def language_model_class(config: PreTrainedConfig, *, whole: bool) -> Any:
    """The Auto class for a model that generates text. `whole` asks for the vision tower, if there is one."""
    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and (
        whole or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
    ):
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def register_classifier(config: PreTrainedConfig, task: Task) -> None:
    """Give the task's Auto class a classifier for this language model, unless it has one."""
    classes = TASKS[task]
    config_class = type(config)
    if classes.generic_head is None or config_class in classes.by_config:
        return
    language_models = (MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    language_model = next((mapping[config_class] for mapping in language_models if config_class in mapping), None)
    if language_model is None:
        return  # The Auto class will say that it does not know this config.

    # Each family has a base class, such as `Gemma4PreTrainedModel`, that knows how to initialise and shard its layers.
    family = next(base for base in language_model.__mro__ if base.__name__.endswith("PreTrainedModel"))
    name = config_class.__name__.removesuffix("Config") + classes.generic_head.__name__.removeprefix("Generic")
    attributes = {
        "config_class": config_class,
        # `transformers` reads a class's module to learn which attention it supports.
        "__module__": language_model.__module__,
        "_no_split_modules": language_model._no_split_modules,
    }
    classes.auto_class.register(config_class, type(name, (classes.generic_head, family), attributes), exist_ok=True)
    if language_model.base_model_prefix == "language_model":
        # A whole Llama 4 keeps its language model under this prefix. The classifier must load with it or without.
        register_checkpoint_conversion_mapping(name, [PrefixChange(prefix_to_remove="language_model")], overwrite=True)
