"""The models that a user gives `PPOTrainer`, loaded, checked and made ready to train."""

import copy
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import set_seed
from peft import PeftConfig
from transformers import GenerationConfig, PreTrainedTokenizerBase

from ..engines import unsharded_loading
from ..models.layers import (
    causal_lm,
    decoder_layers,
    fuse_gelu,
    train_attention_only,
    train_language_model_only,
    train_top_layers,
)
from ..models.loading import (
    QUANTISED_WITHOUT_ADAPTER,
    check_vocabulary,
    keep_4bit_trainable,
    load_model,
    load_with_its_head,
    peft_task_of,
    quantise_rows_alike,
    tokenizer_of,
    with_adapter,
)
from ..records import Model
from ..runtime.devices import uses_fsdp
from ..sampling.stopping import eos_ids_of, stop_strings_of
from ..terminal import get_logger
from .ppo_config import PPOConfig

logger = get_logger(__name__)


def model_and_tokenizer(
    model: str | Model, tokenizer: PreTrainedTokenizerBase | None, peft_config: PeftConfig | None, args: PPOConfig
) -> tuple[Any, Any]:
    """The model with its adapter and frozen layers."""
    set_seed(args.seed)  # an adapter starts from random numbers
    tokenizer = tokenizer or tokenizer_of(model)
    if isinstance(model, str | Path):
        model = load_model(model, peft_config=peft_config)
    elif peft_config is not None:
        if model is not causal_lm(model):
            raise ValueError("The model already has an adapter; leave out peft_config, or merge that adapter first.")
        model = with_adapter(model, peft_config)

    lm = causal_lm(model)
    if lm.config.is_encoder_decoder or lm.get_output_embeddings() is None:
        raise ValueError(f"PPO needs a causal language model, and {type(lm).__name__} is not one.")
    if len(devices := set(map(str, getattr(lm, "hf_device_map", {}).values()))) > 1:
        raise ValueError(
            f"The model's device_map spreads it over {', '.join(sorted(devices))}, and PPO needs all of it on each "
            "process's own device. Leave device_map out, and use accelerate launch for several GPUs."
        )
    if getattr(lm, "quantization_method", None) == "mxfp4" and getattr(lm, "is_quantized", False):
        raise ValueError("MXFP4 weights have no gradient. Load with quantization_config=Mxfp4Config(dequantize=True).")
    if args.world_size > 1 and lm.config.get_text_config() is not lm.config:
        train_language_model_only(lm)  # DDP waits for a gradient of every trained weight
    if model is lm and getattr(lm, "is_quantized", False):
        raise ValueError(QUANTISED_WITHOUT_ADAPTER)
    if model is not lm and model.active_peft_config.is_prompt_learning:
        raise ValueError("Prompt and prefix tuning do not work with PPO, as they shift the positions. Use LoRA.")
    has_float32_copy = args.deepspeed_plugin is not None or uses_fsdp(args)
    _choose_trained_weights(model, args, has_float32_copy)
    quantise_rows_alike(model)
    return model, tokenizer


def generation_config_of(model: Model, tokenizer: PreTrainedTokenizerBase, args: PPOConfig) -> GenerationConfig:
    """The run's sampling settings, to save with the model."""
    return GenerationConfig(
        do_sample=True,
        temperature=float(args.temperature),
        top_k=args.top_k,
        top_p=float(args.top_p),
        max_new_tokens=args.max_completion_length,
        stop_strings=stop_strings_of(tokenizer, args.stop_strings) or None,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=eos_ids_of(causal_lm(model), tokenizer) or None,
        pad_token_id=tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
        use_cache=True,
    )


def value_model_for(model: str | Model, policy: Model, tokenizer: PreTrainedTokenizerBase, args: PPOConfig) -> Any:
    """It is trained as the policy is: the same layers, and an adapter like the policy's unless it has its own."""
    if args.advantage_estimator != "gae":
        raise ValueError(f"A value_model is given, but {args.advantage_estimator} has no critic. Use gae.")
    with unsharded_loading():
        model = load_with_its_head(model) if isinstance(model, str | Path) else model
    _check_companion(model, "value_model", policy, tokenizer)
    if model is causal_lm(model) and policy is not causal_lm(policy):
        config = copy.deepcopy(policy.active_peft_config)
        config.base_model_name_or_path = config.modules_to_save = None
        if model.config.model_type != policy.config.model_type:
            config.target_modules = "all-linear"
        model = with_adapter(model, config, peft_task_of(model))
    if model is causal_lm(model) and getattr(model, "is_quantized", False):
        raise ValueError(f"value_model: {QUANTISED_WITHOUT_ADAPTER}")
    _choose_trained_weights(model, args, has_float32_copy=False)
    if args.activation_checkpointing:
        model.activation_checkpointing_enable()
    return placed(model, args)


def ref_model_for(model: str | Model, policy: Model, tokenizer: PreTrainedTokenizerBase, args: PPOConfig) -> Any:
    with unsharded_loading():
        model = load_model(model, dtype=policy.dtype).requires_grad_(False) if isinstance(model, str | Path) else model
    _check_companion(model, "ref_model", policy, tokenizer)
    if causal_lm(model).config.is_encoder_decoder or causal_lm(model).get_output_embeddings() is None:
        raise ValueError(f"ref_model must be a causal language model, and {type(causal_lm(model)).__name__} is not.")
    return placed(model, args).eval()


def placed(model: Model, args: PPOConfig) -> Any:
    quantise_rows_alike(model)
    return model if getattr(model, "is_quantized", False) else model.to(args.device)


def _check_companion(model: Model, name: str, policy: Model, tokenizer: PreTrainedTokenizerBase) -> None:
    """A critic or reference reads the policy's token ids, and must not change when the policy does."""
    if not hasattr(model, "get_input_embeddings"):
        raise ValueError(f"{name} is a {type(model).__name__}; expected a Hub id, a folder or a transformers model.")
    if not {id(weight) for weight in policy.parameters()}.isdisjoint(map(id, model.parameters())):
        raise ValueError(f"{name} shares its weights with the policy. Load it on its own, or leave {name} out.")
    check_vocabulary(model, name, tokenizer)


def _choose_trained_weights(model: Model, args: PPOConfig, has_float32_copy: bool) -> None:
    if args.num_layers_unfrozen is not None:
        train_top_layers(model, args.num_layers_unfrozen)
    if args.train_attention_only:
        train_attention_only(model)
    keep_4bit_trainable(model)
    fuse_gelu(model)

    dtypes = {parameter.dtype for parameter in model.parameters() if parameter.requires_grad}
    if not dtypes:
        raise ValueError("No weight of the model is trainable. Load a saved adapter with load_model(folder).")
    way_out = "Load the model in float32, as load_model does, or train an adapter."
    if torch.float16 in dtypes and not has_float32_copy:
        raise ValueError(f"The trained weights are float16, in which Adam's updates overflow. {way_out}")
    if torch.bfloat16 in dtypes and not has_float32_copy:
        logger.warning(f"The trained weights are bfloat16, in which small updates are rounded away. {way_out}")
    asked_for = list(decoder_layers(model) or [])[-(args.num_layers_unfrozen or 0) :]
    frozen = sum(not any(parameter.requires_grad for parameter in layer.parameters()) for layer in asked_for)
    if frozen and model is causal_lm(model):
        logger.warning(f"{frozen} of the {len(asked_for)} blocks to train were frozen before, and stay so.")


def prompt_limit(models: list[Any], args: PPOConfig) -> int | None:
    configs = [model.config.get_text_config() for model in models if model]
    limits = [(getattr(config, "max_position_embeddings", None), "") for config in configs]
    for rope in (getattr(config, "rope_parameters", None) or {} for config in configs):
        if rope.get("rope_type") == "longrope":  # past this, one long row changes the whole batch's positions
            limits.append((rope["original_max_position_embeddings"], " before its longrope switches"))
    positions, why = min((limit for limit in limits if limit[0]), default=(None, ""))
    if positions is None:
        return args.max_prompt_length
    room = positions - args.max_completion_length
    if room < (args.max_prompt_length or 1):
        raise ValueError(
            f"The model reads {positions} tokens{why}: too few for max_completion_length={args.max_completion_length} "
            f"after max_prompt_length={args.max_prompt_length or 1}. Lower one of them."
        )
    return args.max_prompt_length or room
