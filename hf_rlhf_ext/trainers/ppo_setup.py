"""Turning what a user gives `PPOTrainer` into the objects that it works with."""

import hashlib
import logging
import os
from collections.abc import Mapping, Sequence
from itertools import filterfalse
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import set_seed
from torch import nn
from transformers import GenerationConfig

from ..models import value_head
from ..models.layers import causal_lm, decoder_layers, fuse_gelu, train_attention_only, train_top_layers
from ..models.loading import QUANTISED_WITHOUT_ADAPTER, keep_4bit_trainable, load_model, tokenizer_of, with_adapter
from ..models.policy import Policy
from ..rewards.classifier import RewardModel
from ..rewards.protocol import RewardFunction, check_arguments
from ..rollouts.schedule import Schedule
from ..rollouts.stopping import eos_ids_of
from .ppo_config import PPOConfig

logger = logging.getLogger(__name__)


def reward_functions(given: Any, tokenizers: Any, args: PPOConfig, datasets: Sequence[Any]) -> list[RewardFunction]:
    given = list(given) if isinstance(given, list | tuple) else [given]
    if not given or not all(callable(function) or isinstance(function, str | Path) for function in given):
        raise ValueError(f"reward_funcs is {given!r:.80}; expected a function, a reward model, or a list of them.")
    tokenizers = tokenizers if isinstance(tokenizers, list | tuple) else [tokenizers] * len(given)
    for name, values in (("reward_weights", args.reward_weights), ("reward_processing_classes", tokenizers)):
        if values is not None and len(values) != len(given):
            raise ValueError(f"{name} has {len(values)} entries for {len(given)} reward functions.")
    for dataset in datasets:
        rows = [dataset[0]] if hasattr(dataset, "column_names") else dataset  # a list's rows may differ
        columns = dict.fromkeys(name for row in rows for name in row)
        for function in filterfalse(_is_model, given):
            check_arguments(function, columns)
            if hasattr(function, "check_dataset"):
                function.check_dataset(dataset)
    return [
        RewardModel(function, tokenizer) if _is_model(function) else function
        for function, tokenizer in zip(given, tokenizers, strict=True)
    ]


def _is_model(function: Any) -> bool:
    return isinstance(function, str | Path) or isinstance(function, nn.Module) and hasattr(function, "config")


def model_and_tokenizer(model: Any, tokenizer: Any, peft_config: Any, args: PPOConfig) -> tuple[Any, Any]:
    """The model with its adapter, frozen layers and sampling settings."""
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
    if model is lm and getattr(lm, "is_quantized", False):
        raise ValueError(QUANTISED_WITHOUT_ADAPTER)
    if model is not lm and model.active_peft_config.is_prompt_learning:
        raise ValueError("Prompt and prefix tuning do not work with PPO, as they shift the positions. Use LoRA.")
    if args.num_layers_unfrozen is not None:
        train_top_layers(model, args.num_layers_unfrozen)
    if args.train_attention_only:
        train_attention_only(model)
    _check_trained_weights(model, args)
    keep_4bit_trainable(model)
    fuse_gelu(model)

    lm.generation_config = GenerationConfig(
        do_sample=True,
        temperature=float(args.temperature),
        top_k=args.top_k,
        top_p=float(args.top_p),
        max_new_tokens=args.max_completion_length,
        stop_strings=args.stop_strings,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=eos_ids_of(lm, tokenizer) or None,
        pad_token_id=tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
        use_cache=True,
    )
    return model, tokenizer


def _check_trained_weights(model: Any, args: PPOConfig) -> None:
    dtypes = {parameter.dtype for parameter in model.parameters() if parameter.requires_grad}
    if not dtypes:
        raise ValueError("No weight of the model is trainable. Load a saved adapter with load_model(folder).")
    has_float32_copy = args.deepspeed_plugin is not None or args.fsdp or os.environ.get("ACCELERATE_USE_FSDP")
    way_out = "Load the model in float32, as load_model does, or train an adapter."
    if torch.float16 in dtypes and not has_float32_copy:
        raise ValueError(f"The trained weights are float16, in which Adam's updates overflow. {way_out}")
    if torch.bfloat16 in dtypes and not has_float32_copy:
        logger.warning(f"The trained weights are bfloat16, in which small updates are rounded away. {way_out}")
    asked_for = list(decoder_layers(model) or [])[-(args.num_layers_unfrozen or 0) :]
    frozen = sum(not any(parameter.requires_grad for parameter in layer.parameters()) for layer in asked_for)
    if frozen and model is causal_lm(model):
        logger.warning(f"{frozen} of the {len(asked_for)} blocks to train were frozen before, and stay so.")


def description_of_trained(model: Any, weights: Mapping[str, torch.Tensor]) -> str:
    """Differs between two runs if one cannot take over the other's weights and optimiser state."""
    shapes = ";".join(f"{name}{list(weight.shape)}" for name, weight in weights.items())
    text = f"{len(weights)} weights with hash {hashlib.sha256(shapes.encode()).hexdigest()[:8]}"
    if model is causal_lm(model):
        return text
    scales = {name: getattr(model.active_peft_config, name, None) for name in ("r", "lora_alpha", "use_rslora")}
    return f"an adapter ({', '.join(f'{name}={value}' for name, value in scales.items())}) of {text}"


def policy_of(model: Any, args: PPOConfig, sharded: bool) -> Policy:
    """With the value head that PPO left in the folder that `model` came from, if there is one."""
    folder = Path(getattr(model, "loaded_from", None) or model.config.name_or_path)
    had_critic = isinstance(getattr(causal_lm(model), "value_head", None), value_head.ValueHead)
    policy = Policy(
        model, args.temperature, args.max_completion_length, detach_critic=args.detach_critic, sharded=sharded
    )
    policy.use_graphs &= args.use_cuda_graphs
    if not had_critic and folder.name and (folder / value_head.FILE).is_file():
        policy.value_head.load(folder)
    return policy


def schedule_of(args: PPOConfig) -> Schedule:
    seeds = args.seed, args.seed if args.data_seed is None else args.data_seed
    minibatch_size = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
    return Schedule(*seeds, args.num_rollouts, minibatch_size, args.num_ppo_epochs, args.process_index, args.world_size)


def prompt_limit(model: Any, args: PPOConfig) -> int | None:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if positions is None:
        return args.max_prompt_length
    room = positions - args.max_completion_length
    if room < (args.max_prompt_length or 1):
        raise ValueError(
            f"The model reads {positions} tokens: too few for max_completion_length={args.max_completion_length} "
            f"after max_prompt_length={args.max_prompt_length or 1}. Lower one of them."
        )
    return args.max_prompt_length or room


def check_fsdp_version(trainer: Any) -> None:
    plugin = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    if plugin is not None and plugin.fsdp_version != 2:
        raise ValueError("PPO does not work with FSDP 1, whose weights are flattened. Set fsdp_version: 2.")


def give_critic_its_rate(optimizer: Any, scheduler: Any, head: nn.Module, args: PPOConfig) -> None:
    """The value head starts from nothing, so it needs a far higher learning rate than a pretrained model can bear."""
    own = list(head.parameters())
    for group in optimizer.param_groups:
        group["params"] = [parameter for parameter in group["params"] if not any(parameter is p for p in own)]
    if scheduler is not None:
        # It was made for the groups that there were, so the value head can only join one of them.
        optimizer.param_groups[0]["params"] += own
    else:
        optimizer.add_param_group({"params": own, "lr": args.critic_learning_rate, "weight_decay": 0.0})
