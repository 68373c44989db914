"""Reading a saved adapter, and putting it on a base model so that every one of its weights arrives."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from peft import (
    PeftConfig,
    PeftModel,
    get_peft_model,
    get_peft_model_state_dict,
    load_peft_weights,
    set_peft_model_state_dict,
)
from transformers import PreTrainedModel
from transformers.utils import find_adapter_config_file

BASE_FOLDER = "base"
"""Where a run saves its adapter's base model, if no other files hold that model."""
WARM_UP_FOLDER = "warm_up"
NEW_HEADS = ("score", "classifier", "pre_classifier")
"""What `transformers` calls the layers of a classification head."""

_ALL_HEADS = (*NEW_HEADS, "lm_head", "embed_out")
_DEFINING_SETTINGS = ("peft_type", "r", "lora_alpha", "use_dora", "use_rslora", "target_modules", "modules_to_save")
_KEYS_NAMED = 3


class SavedAdapter:
    """An adapter's folder or Hub id, with its settings and weights. Make one with `SavedAdapter.find`."""

    def __init__(self, name: str, config_file: Path, hub: Mapping[str, Any]) -> None:
        self.name = name
        self.settings = json.loads(config_file.read_text())
        self._hub = hub
        self._weights = load_peft_weights(name, device="cpu", **hub)

    @classmethod
    def find(cls, name: str, hub: Mapping[str, Any]) -> "SavedAdapter | None":
        """The adapter that `name` holds, or None if it holds a whole model. `hub` has the token and the revision."""
        config_file = find_adapter_config_file(name, **hub)
        return None if config_file is None else cls(name, Path(config_file), hub)

    @property
    def peft_task(self) -> str:
        """Such as "CAUSAL_LM". If the adapter was made with no task, peft has saved its model's class instead."""
        model_class = (self.settings.get("auto_mapping") or {}).get("base_model_class", "")
        if model_class.endswith("ForSequenceClassification"):
            return "SEQ_CLS"
        if model_class.endswith("ForTokenClassification"):
            return "TOKEN_CLS"
        return self.settings.get("task_type") or "CAUSAL_LM"

    @property
    def is_for_whole_model(self) -> bool:
        """Whether it was trained on a multimodal class, in which the language model is one part beside others."""
        return any("language_model" in key.split(".") for key in self._weights)

    def base_name(self) -> str:
        """The base model's Hub id or folder. A base that a run keeps in its own folder moves with that folder."""
        saved_name = self.settings["base_model_name_or_path"]
        if not saved_name:
            raise ValueError(
                f"The adapter in {self.name} names no base model. Load it with peft's PeftModel.from_pretrained."
            )
        base = Path(saved_name)
        if not (base.is_absolute() and base.name in (BASE_FOLDER, WARM_UP_FOLDER)):
            return saved_name
        adapter = Path(self.name)
        candidates = [adapter / base.name]
        if adapter.name.startswith("checkpoint-") or not base.is_dir():
            candidates.append(adapter.parent / base.name)
        return next((str(folder.absolute()) for folder in candidates if folder.is_dir()), saved_name)

    def check_matches(self, config: PeftConfig) -> None:
        """Raise if `config` asks for another adapter than this one."""
        for setting in _DEFINING_SETTINGS:
            wanted = _unordered(getattr(config, setting, None))
            saved = _unordered(self.settings.get(setting))
            if wanted not in (None, "all-linear", saved):
                raise ValueError(
                    f"{self.name} is an adapter with {setting}={saved}, and the new settings ask for {wanted}. Leave "
                    "them out to go on training it, or merge it first."
                )

    def attach(self, base: PreTrainedModel, peft_task: str) -> PeftModel:
        """`base` with this adapter, ready to train.

        If `peft_task` is not the task that the adapter was trained for, the adapter's layers in the model's body are
        kept, and the head is new. That is how a reward model starts from a fine-tuned language model.
        """
        if peft_task != self.peft_task:
            return self._attach_under_new_head(base, peft_task)
        try:
            return PeftModel.from_pretrained(
                base, self.name, is_trainable=True, strict_adapter_check="error", **self._hub
            )
        except (KeyError, RuntimeError) as error:
            if "out of memory" in str(error):
                raise
            raise self._misfit(base, f"{error!s:.600}") from None

    def _attach_under_new_head(self, base: PreTrainedModel, peft_task: str) -> PeftModel:
        config = copy.deepcopy(PeftConfig.from_pretrained(self.name, **self._hub))
        if peft_task == "CAUSAL_LM" or config.is_prompt_learning:
            raise ValueError(
                f"{self.name} is a {config.peft_type.value} adapter for the task {self.peft_task}, and cannot be "
                f"trained for {peft_task}. Start from a language model, or from a LoRA adapter of one."
            )
        config.task_type = peft_task
        config.inference_mode = False
        config.auto_mapping = None
        config.modules_to_save = [name for name in config.modules_to_save or () if name not in _ALL_HEADS] or None
        model = get_peft_model(base, config)

        body = {key: weight for key, weight in self._weights.items() if not _is_in_head(key)}
        fresh = get_peft_model_state_dict(model, save_embedding_layers=False)
        head = {key: weight for key, weight in fresh.items() if _is_in_head(key)}
        missing = sorted(fresh.keys() - head.keys() - body.keys())
        # Besides its own weights, an adapter may hold a copy of the base model's embeddings.
        unused = sorted(body.keys() - fresh.keys() - model.state_dict().keys())
        if missing or unused:
            raise self._misfit(base, f"Missing: {abridged(missing)}. Not used: {abridged(unused)}.")
        set_peft_model_state_dict(model, body | head)
        return model

    def _misfit(self, base: PreTrainedModel, details: str) -> ValueError:
        return ValueError(
            f"The adapter {self.name} lacks weights that {type(base).__name__} needs, or has weights that do not fit "
            f"it. {details} Load the adapter on the model that it was trained on, merge it, and use the merged model."
        )


def abridged(keys: list[str]) -> str:
    """The first few names of weights, for a message."""
    named = ", ".join(keys[:_KEYS_NAMED]) or "none"
    return named if len(keys) <= _KEYS_NAMED else f"{named} and {len(keys) - _KEYS_NAMED} more"


def _is_in_head(key: str) -> bool:
    return key.removeprefix("base_model.model.").partition(".")[0] in _ALL_HEADS


def _unordered(setting: object) -> object:
    return set(setting) if isinstance(setting, list | set) else setting
