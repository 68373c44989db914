"""DPO's policy and reference. Unless the user gives another, the reference is the policy as it starts."""

import copy
from pathlib import Path
from typing import Any, NamedTuple

import trl
from accelerate.utils import is_peft_model
from peft import PeftConfig, PeftModel
from transformers import AutoConfig, BitsAndBytesConfig, FineGrainedFP8Config, Mxfp4Config
from transformers.utils import find_adapter_config_file

from ..models.adapters import changes_base
from ..models.load_info import load_info
from ..models.loading import HUB_SETTINGS, load_model, with_adapter
from ..records import Model
from ..rl.config import loading_kwargs
from ..runtime.devices import fit_precision, frozen_dtype
from ..runtime.processes import will_shard

_REFERENCE_ADAPTER = "ref"
"""TRL's name for its frozen copy of the policy's adapter."""
_INITIALISATION_SETTINGS = ("init_lora_weights", "init_ia3_weights", "init_weights")
_DEQUANTISERS = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config, "mxfp8": FineGrainedFP8Config}


class DPOModels(NamedTuple):
    policy: Model
    reference: Model | None
    """None leaves the reference to TRL: an adapter's base or copy, precomputed log-probs, or a model loaded by name."""


def load_models(
    name: str | Path,
    reference: Model | None,
    args: trl.DPOConfig,
    peft_config: PeftConfig | None,
    quantization_config: BitsAndBytesConfig | None,
    *,
    with_images: bool,
) -> DPOModels:
    """Load the policy by name, and again as the reference if one is needed and none is given."""
    kwargs = loading_kwargs(args)
    if quantization_config is not None:
        if "quantization_config" in kwargs:
            raise ValueError("quantization_config is given both to the trainer and in model_init_kwargs. Give it once.")
        kwargs["quantization_config"] = quantization_config
    elif "quantization_config" not in kwargs:
        kwargs["quantization_config"] = _dequantiser(str(name), hub_settings(args))
    kwargs["task"] = "image_text_to_text" if with_images else "causal_lm"

    policy = load_model(name, peft_config=peft_config, frozen_dtype=frozen_dtype(args), **kwargs)
    fit_precision(policy, args)
    if reference is None and _needs_second_model(policy, args):
        reference = load_model(name, **kwargs)
        fit_precision(reference, args)
    return DPOModels(policy, reference)


def prepare_models(
    model: Model, reference: Model | None, args: trl.DPOConfig, peft_config: PeftConfig | None
) -> DPOModels:
    """Give a loaded model its adapter, and copy it as the reference if one is needed and none is given."""
    policy = model if peft_config is None else with_adapter(model, peft_config)
    fit_precision(policy, args)
    if load_info(policy).has_dpo_reference and is_peft_model(policy):
        policy.delete_adapter(_REFERENCE_ADAPTER)  # An earlier trainer left it, and the policy has moved since.
    # TRL would load the reference again by the model's name, and so miss whatever was done to the model in memory.
    # A model that is going to be sharded may not be whole on this process, so it cannot be copied.
    if reference is None and _needs_second_model(policy, args) and not will_shard(args):
        reference = copy.deepcopy(policy).requires_grad_(False)
    return DPOModels(policy, reference)


def drop_needless_reference_adapter(policy: PeftModel, new_adapter: PeftConfig | None) -> None:
    """Call this after TRL's constructor, which copies an adapter as the reference unless it sees only zeros in it.

    A new adapter that starts as the base model, such as DoRA's, needs no copy: with the adapter switched off, the model
    is the reference.

    Args:
        new_adapter: The trainer's `peft_config`.
    """
    has_copy = _REFERENCE_ADAPTER in policy.peft_config
    is_saved_adapter = load_info(policy).adapter_name is not None
    if has_copy and new_adapter is not None and not is_saved_adapter and _starts_as_base(new_adapter):
        policy.delete_adapter(_REFERENCE_ADAPTER)
        has_copy = False
    load_info(policy).has_dpo_reference = has_copy


def hub_settings(args: trl.DPOConfig) -> dict[str, Any]:
    """Those of `model_init_kwargs` with which a config or a tokenizer is found."""
    return {name: value for name, value in loading_kwargs(args).items() if name in HUB_SETTINGS}


def _needs_second_model(policy: Model, args: trl.DPOConfig) -> bool:
    return not (is_peft_model(policy) or args.precompute_ref_log_probs)


def _starts_as_base(config: PeftConfig) -> bool:
    starts_at_random = any(getattr(config, name, True) is False for name in _INITIALISATION_SETTINGS)
    return not (changes_base(config) or starts_at_random)


def _dequantiser(name: str, hub: dict[str, Any]) -> Mxfp4Config | FineGrainedFP8Config | None:
    """As under TRL, weights in a format for serving (MXFP4, FP8) are loaded as floats, which can be trained."""
    if find_adapter_config_file(name, token=hub.get("token"), revision=hub.get("revision")) is not None:
        return None
    quantisation = getattr(AutoConfig.from_pretrained(name, **hub), "quantization_config", None) or {}
    config_class = _DEQUANTISERS.get(quantisation.get("quant_method", ""))
    return None if config_class is None else config_class(dequantize=True)
