"""Loading and checking what a user gives `PPOTrainer`, and making the loop's parts from it."""

import copy
from collections.abc import Sequence
from itertools import filterfalse
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import set_seed
from datasets import IterableDataset
from peft import PeftConfig
from torch import nn
from transformers import PreTrainedTokenizerBase

from ..data.errors import counted
from ..generation.environments import Environments
from ..generation.tools import Toolbox
from ..models import value_head
from ..models.critic import Critic, HeadCritic, ValueModel
from ..models.layers import (
    causal_lm,
    decoder_layers,
    train_attention_only,
    train_language_model_only,
    train_top_layers,
)
from ..models.loading import (
    HUB_SETTINGS,
    QUANTISED_WITHOUT_ADAPTER,
    check_vocabulary,
    keep_4bit_trainable,
    load_model,
    load_with_its_head,
    peft_task_of,
    quantise_rows_alike,
    tokenizer_of,
    unsharded_loading,
    with_adapter,
)
from ..models.policy import Policy
from ..models.precision import train_in_float32
from ..models.reference import Reference
from ..records import Model, Rows, as_reach, each_row
from ..rewards.dense import Dense
from ..rewards.protocol import RewardFunction, Run, call_if_present, check_arguments, is_reward_model
from ..rewards.reward_model import RewardModel
from ..runtime.devices import engine_manages_dtype, fit_precision, frozen_dtype, mixed_precision
from ..terminal import get_logger
from .config import PPOConfig, loading_kwargs
from .prompts import Schedule
from .scoring import RewardManager

logger = get_logger(__name__)


def environments_of(tools: Any, factory: Any, text_environment: Any, args: PPOConfig) -> Environments | None:
    if text_environment and (tools or factory):
        raise ValueError("A text_environment answers every turn, so it does not go with tools or environment_factory.")
    if text_environment:
        return Environments(text_environment)
    return Toolbox(tools or (), factory, args.tool_timeout, args.tool_threads) if tools or factory else None


def model_and_tokenizer(
    model: str | Model, tokenizer: PreTrainedTokenizerBase | None, peft_config: PeftConfig | None, args: PPOConfig
) -> tuple[Any, Any]:
    """The model with its adapter and frozen layers."""
    set_seed(args.seed)  # an adapter starts from random numbers
    kwargs = loading_kwargs(args)
    if args.model_init_kwargs and not isinstance(model, str | Path):
        raise ValueError(f"The model is already loaded, so {', '.join(args.model_init_kwargs)} can't be applied.")
    tokenizer = tokenizer or tokenizer_of(model, **{name: kwargs[name] for name in HUB_SETTINGS if name in kwargs})
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a processor's
    if isinstance(model, str | Path):
        model = load_model(model, peft_config=peft_config, frozen_dtype=frozen_dtype(args), **kwargs)
    elif peft_config is not None:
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
    _choose_trained_weights(model, args)
    fit_precision(model, args)
    if not engine_manages_dtype(args):
        _refuse_trained_float16(model)
    quantise_rows_alike(model)
    return model, tokenizer


def aux_loss_coef(model: Model, args: PPOConfig) -> float:
    config, given = model.config.get_text_config(), args.router_aux_loss_coef
    if not hasattr(config, "output_router_logits"):
        if given:
            raise ValueError(f"router_aux_loss_coef is set, but {config.model_type} has no router with such a loss.")
        return 0.0
    return getattr(config, "router_aux_loss_coef", 0.0) if given is None else given


def description_of_run(args: PPOConfig, manager: RewardManager) -> str:
    schedule, is_gae = schedule_of(args), args.advantage_estimator == "gae"
    reaches = (manager.reach_of(index) for index in range(len(manager.names)))
    rewards = (f"{name} (reach {'all' if x is None else x})" for name, x in zip(manager.names, reaches, strict=True))
    return (
        f"{'PPO with a critic' if is_gae else args.advantage_estimator.upper()}: rollouts of {args.num_rollouts} in "
        f"groups of {args.num_generations}, minibatches of {min(schedule.minibatch_size, args.num_rollouts)}, "
        f"{counted(args.num_ppo_epochs, 'epoch')} a rollout, {counted(args.max_steps, 'step')}; {', '.join(rewards)}"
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
        if getattr(config, "init_lora_weights", None) is False:
            config.init_lora_weights = True  # A random adapter would change the values that the critic starts from.
        if model.config.model_type != policy.config.model_type:
            config.target_modules = "all-linear"
        model = with_adapter(model, config, peft_task_of(model))
    if model is causal_lm(model) and getattr(model, "is_quantized", False):
        raise ValueError(f"value_model: {QUANTISED_WITHOUT_ADAPTER}")
    _choose_trained_weights(model, args)
    train_in_float32(model)
    _refuse_trained_float16(model)
    for weight in causal_lm(model).base_model.parameters():
        if args.bf16 and weight.ndim > 1 and weight.dtype == torch.float32 and not weight.requires_grad:
            weight.data = weight.data.bfloat16()  # as autocast would for each product
    if args.activation_checkpointing:
        model.activation_checkpointing_enable()
    return to_device(model, args)


def ref_model_for(model: str | Model, policy: Model, tokenizer: PreTrainedTokenizerBase, args: PPOConfig) -> Any:
    with unsharded_loading():
        model = load_model(model, dtype=policy.dtype).requires_grad_(False) if isinstance(model, str | Path) else model
    _check_companion(model, "ref_model", policy, tokenizer)
    if causal_lm(model).config.is_encoder_decoder or causal_lm(model).get_output_embeddings() is None:
        raise ValueError(f"ref_model must be a causal language model, and {type(causal_lm(model)).__name__} is not.")
    return to_device(model, args).eval()


def to_device(model: Model, args: PPOConfig) -> Any:
    quantise_rows_alike(model)
    return model if getattr(model, "is_quantized", False) else model.to(args.device)


def _check_companion(model: Model, name: str, policy: Model, tokenizer: PreTrainedTokenizerBase) -> None:
    """A critic or reference reads the policy's token ids, and must not change when the policy does."""
    if not hasattr(model, "get_input_embeddings"):
        raise ValueError(f"{name} is a {type(model).__name__}; expected a Hub id, a folder or a transformers model.")
    if not {id(weight) for weight in policy.parameters()}.isdisjoint(map(id, model.parameters())):
        raise ValueError(f"{name} shares its weights with the policy. Load it on its own, or leave {name} out.")
    check_vocabulary(model, name, tokenizer)


def _choose_trained_weights(model: Model, args: PPOConfig) -> None:
    if args.num_layers_unfrozen is not None:
        train_top_layers(model, args.num_layers_unfrozen)
    if args.train_attention_only:
        train_attention_only(model)
    keep_4bit_trainable(model)

    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError("No weight of the model is trainable. Load a saved adapter with load_model(folder).")
    asked_for = list(decoder_layers(model) or [])[-(args.num_layers_unfrozen or 0) :]
    frozen = sum(not any(parameter.requires_grad for parameter in layer.parameters()) for layer in asked_for)
    if frozen and model is causal_lm(model):
        logger.warning(f"{frozen} of the {len(asked_for)} blocks to train were frozen before, and stay so.")


def _refuse_trained_float16(model: Model) -> None:
    if any(weight.requires_grad and weight.dtype == torch.float16 for weight in model.parameters()):
        raise ValueError("The trained weights are float16, in which Adam's updates overflow. Load them in float32.")


def prompt_limit(models: list[Any], args: PPOConfig) -> int | None:
    configs = [model.config.get_text_config() for model in models if model]
    limits = [(getattr(config, "max_position_embeddings", None), "") for config in configs]
    for rope in (getattr(config, "rope_parameters", None) or {} for config in configs):
        if rope.get("rope_type") == "longrope":  # past this, one long row changes the whole batch's positions
            limits.append((rope["original_max_position_embeddings"], " before its longrope switches"))
    for config in (config for config in configs if getattr(config, "attn_temperature_tuning", False)):
        limits.append((config.floor_scale - 1, " before padding changes the scale of its attention"))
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


def reference_of(policy: Policy, ref_model: Model | None, args: PPOConfig) -> Reference:
    ref_policy = ref_model and Policy(ref_model, args.temperature, policy.max_new_tokens, batch_size=policy.batch_size)
    return Reference(policy, args.device, ref_policy, mixed_precision(args))


def reward_manager_of(
    functions: list[RewardFunction],
    tokenizer: PreTrainedTokenizerBase,
    environments: Environments | None,
    args: PPOConfig,
) -> RewardManager:
    own = environments.reward_functions() if environments else []
    run = Run(tokenizer, args.temperature, mixed_precision(args))
    count = len(functions) + len(own)
    weights = [*(args.reward_weights or ()), *[1.0] * count][:count]
    reach = [*map(as_reach, args.reward_reach or ()), *[None] * count][:count]
    loop = environments.loop if environments else None
    return RewardManager([*functions, *own], run, weights, reach, args.missing_eos_penalty, loop)


def policy_of(model: Model, args: PPOConfig, *, with_head: bool, sharded: bool) -> Policy:
    earlier, head = getattr(causal_lm(model), "value_head", None), None
    if with_head:
        head = value_head.attach_value_head(model)
        if head is not earlier:
            _take_over_saved_head(head, model)
    elif isinstance(earlier, value_head.ValueHead):
        earlier.requires_grad_(False)
    if (attention := causal_lm(model).config._attn_implementation) not in ("sdpa", "eager") and args.should_log:
        logger.warning(
            f"With {attention}, packed batches, shared prompts and CUDA graphs are off. They need sdpa, which has "
            "FlashAttention's kernels too."
        )
    return Policy(
        model,
        args.temperature,
        args.max_completion_length,
        batch_size=args.per_device_train_batch_size,
        value_head=head,
        sharded=sharded,
        use_graphs=args.use_cuda_graphs,
    )


def critic_of(policy: Policy, model: Model | None, args: PPOConfig) -> Critic:
    if model is None:
        return Critic() if policy.value_head is None else HeadCritic(policy, policy.value_head, args.cliprange_value)
    critic = ValueModel(model, args, args.max_completion_length, args.critic_learning_rate, args.cliprange_value)
    _take_over_saved_head(critic.head, model)
    return critic


def _take_over_saved_head(head: value_head.ValueHead, model: Model) -> None:
    """The one that PPO left in the folder that `model` came from, if there is one."""
    folder = Path(getattr(model, "loaded_from", None) or model.config.name_or_path)
    if folder.name and (folder / value_head.FILE).is_file():
        head.load(folder)


def reward_functions(
    given: Any,
    tokenizers: Any,
    args: PPOConfig,
    datasets: Sequence[Any],
    environments: Environments | None,
    has_own_columns: bool,
) -> list[RewardFunction]:
    given = list(given) if isinstance(given, list | tuple) else [] if given is None else [given]
    own = len(environments.reward_functions()) if environments else 0
    if not (given or own) or not all(callable(function) or isinstance(function, str | Path) for function in given):
        raise ValueError(f"reward_funcs is {given!r:.80}; expected a function, a reward model, or a list of them.")
    tokenizers = tokenizers if isinstance(tokenizers, list | tuple) else [tokenizers] * len(given)
    lists = {"reward_weights": args.reward_weights, "reward_reach": args.reward_reach}
    for name, values in (lists | {"reward_processing_classes": tokenizers}).items():
        if values is not None and len(values) not in (len(given), len(given) + own * (name in lists)):
            more = f", and the environment has {own} more" * bool(own)
            raise ValueError(f"{name} has {len(values)} entries for {len(given)} reward functions{more}.")
    for dataset in datasets:
        check_rewards_fit(given, dataset, environments, has_own_columns)
    return [
        RewardModel(function, tokenizer) if is_reward_model(function) else function
        for function, tokenizer in zip(given, tokenizers, strict=True)
    ]


def check_rewards_fit(
    functions: Sequence[Any], dataset: Rows, environments: Environments | None, has_own_columns: bool
) -> None:
    """`has_own_columns` says that the sampler adds some, which nobody knows beforehand."""
    rows = [dataset[0]] if hasattr(dataset, "column_names") else each_row(dataset)  # a list's rows may differ
    columns = dict.fromkeys(name for row in rows for name in row)
    columns |= dict.fromkeys(["environments", "turn_rewards"] if environments and environments.kinds else [])
    if environments is not None:
        environments.check_rows(each_row(dataset))
    for function in filterfalse(is_reward_model, functions):
        if not has_own_columns:
            check_arguments(function.func if isinstance(function, Dense) else function, columns)
        call_if_present(function, "check_dataset", dataset if hasattr(dataset, "__iter__") else list(each_row(dataset)))


def with_prompts(dataset: Any, environments: Environments | None, args: PPOConfig) -> Any:
    """An environment's `reset` can supply the whole prompt, and with one environment no dataset is needed."""
    empty = [{"role": "user", "content": ""}]
    if not (environments and environments.kinds):
        return dataset
    if isinstance(dataset, dict):
        return {name: with_prompts(rows, environments, args) for name, rows in dataset.items()}
    if dataset is None and not environments.is_routed and (args.max_steps > 0 or args.total_episodes):
        return [{"prompt": empty}] * (args.num_rollouts // args.num_generations)
    if dataset is None and not environments.is_routed:
        raise ValueError("With an environment and no train_dataset, set max_steps or total_episodes.")
    if isinstance(dataset, IterableDataset):
        return dataset.map(lambda row: {"prompt": empty, **row})
    return (
        [{"prompt": empty, **row} for row in each_row(dataset)] if dataset and "prompt" not in dataset[0] else dataset
    )


def schedule_of(args: PPOConfig, keeps_groups: bool = True) -> Schedule:
    seeds = args.seed, args.seed if args.data_seed is None else args.data_seed
    minibatch_size = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
    sizes = args.num_rollouts, minibatch_size, args.num_ppo_epochs
    shuffling = args.shuffle_dataset, not hasattr(args, "num_iterations"), keeps_groups, not args.refill_groups
    return Schedule(*seeds, *sizes, args.process_index, args.world_size, args.num_generations, *shuffling)


def give_critic_its_rate(
    optimizer: torch.optim.Optimizer,
    scheduler: torch.optim.lr_scheduler.LRScheduler | None,
    head: nn.Module,
    args: PPOConfig,
) -> None:
    """The value head starts from nothing, so it needs a far higher learning rate than a pretrained model can bear."""
    own = list(head.parameters())
    for group in optimizer.param_groups:
        group["params"] = [parameter for parameter in group["params"] if not any(parameter is p for p in own)]
    if scheduler is not None:
        # It was made for the groups that there were, so the value head can only join one of them.
        optimizer.param_groups[0]["params"] += own
    else:
        optimizer.add_param_group({"params": own, "lr": args.critic_learning_rate, "weight_decay": 0.0})
