"""Loading and checking what a user gives `PPOTrainer`, and building the loop's parts from it."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import torch
from accelerate.utils import set_seed
from datasets import IterableDataset
from peft import PeftConfig
from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from transformers import PreTrainedTokenizerBase

from ..data.errors import counted
from ..generation.environments import Environments
from ..generation.tools import Toolbox
from ..models import value_head
from ..models.critic import Critic, HeadCritic, SeparateHead, ValueModel
from ..models.freezing import train_attention_only, train_language_model_only, train_top_layers
from ..models.layers import causal_lm, decoder_layers
from ..models.load_info import source_name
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
from ..records import Content, Model, Rows, as_reach, each_row
from ..rewards.dense import Dense
from ..rewards.protocol import RewardFunction, Run, call_if_present, check_arguments, is_reward_model
from ..rewards.reward_model import RewardModel
from ..runtime.devices import engine_manages_dtype, fit_precision, frozen_dtype, mixed_precision
from ..terminal import get_logger
from .config import PPOConfig, loading_kwargs
from .scoring import RewardManager

logger = get_logger(__name__)

RewardSource: TypeAlias = RewardFunction | str | Path | nn.Module
"""A reward function, a reward model, or a reward model's name."""
EnvironmentFactory: TypeAlias = Callable[[], object] | Mapping[str, Callable[[], object]]
"""Makes a new environment on each call. With several, each row names its own."""
RolloutFunction: TypeAlias = Callable[[list[Content], Any], dict[str, Any]]
"""TRL's `rollout_func`, which takes the prompts and the trainer."""
Optimizers: TypeAlias = tuple[torch.optim.Optimizer | None, LRScheduler | None]


# The arguments that need no model.


def build_environments(
    tools: Sequence[Callable[..., object]] | None,
    factory: EnvironmentFactory | None,
    text_environment: EnvironmentFactory | None,
    args: PPOConfig,
) -> Environments | None:
    """What answers the policy's turns, or None if every episode is a single turn."""
    if text_environment and (tools or factory):
        raise ValueError("A text_environment answers every turn, so it does not go with tools or environment_factory.")
    if text_environment:
        return Environments(text_environment)
    if tools or factory:
        return Toolbox(tools or (), factory, args.tool_timeout, args.tool_threads)
    return None


def check_arguments_fit(
    args: PPOConfig,
    environments: Environments | None,
    rollout_func: RolloutFunction | None,
    optimizers: Optimizers,
    peft_config: PeftConfig | None,
) -> None:
    if rollout_func and (environments or args.use_vllm):
        raise ValueError("rollout_func samples by itself, so it takes the place of tools, environments and vLLM.")
    if optimizers[0] is not None and peft_config is not None:
        raise ValueError(
            "`optimizers` cannot be combined with `peft_config`, because the adapter's weights do not exist yet. Call "
            "`get_peft_model` first, and build the optimizer from that model."
        )
    if args.num_rollouts < args.minibatch_size:
        raise ValueError(
            f"num_rollouts is {args.num_rollouts}, less than a minibatch of {args.minibatch_size}: "
            "per_device_train_batch_size × gradient_accumulation_steps × processes. Raise it, or lower those."
        )


def with_prompts(dataset: Any, environments: Environments | None, args: PPOConfig) -> Any:
    """Give an empty prompt to rows that have none, since an environment's `reset` can supply the whole prompt.

    `dataset` is rows, a stream, a dict of evaluation sets, or None: with one kind of environment, none is needed.
    """
    if not (environments and environments.kinds):
        return dataset
    empty = [{"role": "user", "content": ""}]
    if isinstance(dataset, dict):
        return {name: with_prompts(rows, environments, args) for name, rows in dataset.items()}
    if isinstance(dataset, IterableDataset):
        return dataset.map(lambda row: {"prompt": empty, **row})
    if dataset is None and not environments.is_routed:
        if args.max_steps <= 0 and not args.total_episodes:
            raise ValueError("With an environment and no train_dataset, set max_steps or total_episodes.")
        return [{"prompt": empty}] * (args.num_rollouts // args.num_generations)
    if dataset and "prompt" not in dataset[0]:
        return [{"prompt": empty, **row} for row in each_row(dataset)]
    return dataset


# The rewards.


def load_reward_functions(
    given: RewardSource | Sequence[RewardSource] | None,
    tokenizers: PreTrainedTokenizerBase | Sequence[PreTrainedTokenizerBase | None] | None,
    args: PPOConfig,
    datasets: Iterable[Rows],
    environments: Environments | None,
    sampler_adds_columns: bool,
) -> list[RewardFunction]:
    """The user's rewards as functions, checked against the settings and the `datasets` before any model is loaded."""
    rewards: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if given is None:
        rewards = []
    from_environment = len(environments.reward_functions()) if environments else 0
    is_valid = all(callable(reward) or isinstance(reward, str | Path) for reward in rewards)
    if not is_valid or not (rewards or from_environment):
        raise ValueError(f"reward_funcs is {rewards!r:.80}; expected a function, a reward model, or a list of them.")
    if not isinstance(tokenizers, list | tuple):
        tokenizers = [tokenizers] * len(rewards)

    def check_length(name: str, values: Sequence[object] | None, *allowed: int) -> None:
        if values is not None and len(values) not in allowed:
            more = f", and the environment has {from_environment} more" if from_environment else ""
            raise ValueError(f"{name} has {len(values)} entries for {len(rewards)} reward functions{more}.")

    # Weights and reaches may also be given for the environment's rewards, which come last.
    check_length("reward_weights", args.reward_weights, len(rewards), len(rewards) + from_environment)
    check_length("reward_reach", args.reward_reach, len(rewards), len(rewards) + from_environment)
    check_length("reward_processing_classes", tokenizers, len(rewards))
    for dataset in datasets:
        check_rewards_fit(rewards, dataset, environments, sampler_adds_columns)
    return [
        RewardModel(reward, tokenizer) if is_reward_model(reward) else reward
        for reward, tokenizer in zip(rewards, tokenizers, strict=True)
    ]


def check_rewards_fit(
    rewards: Sequence[Any], dataset: Rows, environments: Environments | None, sampler_adds_columns: bool
) -> None:
    """Raise if a reward function needs a column that `dataset` lacks, or refuses the dataset itself.

    With `sampler_adds_columns`, nobody knows the columns beforehand, so they are not checked.
    """
    rows = [dataset[0]] if hasattr(dataset, "column_names") else each_row(dataset)  # the rows of a list may differ
    columns = dict.fromkeys(name for row in rows for name in row)
    if environments is not None:
        environments.check_rows(each_row(dataset))
        if environments.kinds:
            columns |= dict.fromkeys(["environments", "turn_rewards"])
    for function in rewards:
        if is_reward_model(function):
            continue
        if not sampler_adds_columns:
            check_arguments(function.func if isinstance(function, Dense) else function, columns)
        call_if_present(function, "check_dataset", dataset if hasattr(dataset, "__iter__") else list(each_row(dataset)))


def build_reward_manager(
    functions: list[RewardFunction],
    tokenizer: PreTrainedTokenizerBase,
    environments: Environments | None,
    args: PPOConfig,
) -> RewardManager:
    """The user's `functions`, and after them the environment's own."""
    if environments is not None:
        functions = [*functions, *environments.reward_functions()]
    weights = list(args.reward_weights or ())
    reaches = [as_reach(reach) for reach in args.reward_reach or ()]
    return RewardManager(
        functions,
        Run(tokenizer, args.temperature, mixed_precision(args)),
        weights=weights + [1.0] * (len(functions) - len(weights)),
        reach=reaches + [None] * (len(functions) - len(reaches)),
        missing_eos_penalty=args.missing_eos_penalty,
        loop=None if environments is None else environments.loop,
    )


# The models.


def load_policy_model(
    model: str | Model, tokenizer: PreTrainedTokenizerBase | None, peft_config: PeftConfig | None, args: PPOConfig
) -> tuple[Model, PreTrainedTokenizerBase]:
    """The model with its adapter, its frozen layers and its dtypes, and its tokenizer."""
    set_seed(args.seed)  # an adapter starts from random numbers
    kwargs = loading_kwargs(args)
    if args.model_init_kwargs and not isinstance(model, str | Path):
        raise ValueError(f"The model is already loaded, so {', '.join(args.model_init_kwargs)} can't be applied.")
    tokenizer = tokenizer or tokenizer_of(model, **{name: kwargs[name] for name in HUB_SETTINGS if name in kwargs})
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a processor holds one
    if isinstance(model, str | Path):
        model = load_model(model, peft_config=peft_config, frozen_dtype=frozen_dtype(args), **kwargs)
    elif peft_config is not None:
        model = with_adapter(model, peft_config)
    _check_can_be_policy(model)

    lm = causal_lm(model)
    if args.world_size > 1 and lm.config.get_text_config() is not lm.config:
        train_language_model_only(lm)  # DDP would wait for a gradient of the vision tower's weights
    _choose_trained_weights(model, args)
    fit_precision(model, args)
    if not engine_manages_dtype(args):
        _refuse_trained_float16(model)
    quantise_rows_alike(model)
    return model, tokenizer


def _check_can_be_policy(model: Model) -> None:
    lm = causal_lm(model)
    has_adapter = model is not lm
    is_quantised = getattr(lm, "is_quantized", False)
    if not _is_causal_lm(lm):
        raise ValueError(f"PPO needs a causal language model, and {type(lm).__name__} is not one.")
    if len(devices := set(map(str, getattr(lm, "hf_device_map", {}).values()))) > 1:
        raise ValueError(
            f"The model's device_map spreads it over {', '.join(sorted(devices))}, and PPO needs all of it on each "
            "process's own device. Leave device_map out, and use accelerate launch for several GPUs."
        )
    if is_quantised and getattr(lm, "quantization_method", None) == "mxfp4":
        raise ValueError("MXFP4 weights have no gradient. Load with quantization_config=Mxfp4Config(dequantize=True).")
    if is_quantised and not has_adapter:
        raise ValueError(QUANTISED_WITHOUT_ADAPTER)
    if has_adapter and model.active_peft_config.is_prompt_learning:
        raise ValueError("Prompt and prefix tuning do not work with PPO, as they shift the positions. Use LoRA.")


def _is_causal_lm(lm: Model) -> bool:
    return not lm.config.is_encoder_decoder and lm.get_output_embeddings() is not None


def load_value_model(model: str | Model, policy: Model, tokenizer: PreTrainedTokenizerBase, args: PPOConfig) -> Model:
    """A value model trains as the policy does: the same layers, and an adapter like the policy's unless it has one."""
    if args.advantage_estimator != "gae":
        raise ValueError(f"A value_model is given, but {args.advantage_estimator} has no critic. Use gae.")
    if isinstance(model, str | Path):
        with unsharded_loading():
            model = load_with_its_head(model)
    _check_companion(model, "value_model", policy, tokenizer)
    if model is causal_lm(model) and policy is not causal_lm(policy):
        model = with_adapter(model, _adapter_like_the_policys(model, policy), peft_task_of(model))
    if model is causal_lm(model) and getattr(model, "is_quantized", False):
        raise ValueError(f"value_model: {QUANTISED_WITHOUT_ADAPTER}")

    _choose_trained_weights(model, args)
    train_in_float32(model)
    _refuse_trained_float16(model)
    if args.bf16:
        for weight in causal_lm(model).base_model.parameters():
            if weight.ndim > 1 and weight.dtype == torch.float32 and not weight.requires_grad:
                weight.data = weight.data.bfloat16()  # as autocast would for each product
    if args.activation_checkpointing:
        model.activation_checkpointing_enable()
    return to_device(model, args)


def _adapter_like_the_policys(model: Model, policy: Model) -> PeftConfig:
    config = copy.deepcopy(policy.active_peft_config)
    config.base_model_name_or_path = None
    config.modules_to_save = None
    if getattr(config, "init_lora_weights", None) is False:
        config.init_lora_weights = True  # a random adapter would change the values that the critic starts from
    if model.config.model_type != policy.config.model_type:
        config.target_modules = "all-linear"
    return config


def load_ref_model(model: str | Model, policy: Model, tokenizer: PreTrainedTokenizerBase, args: PPOConfig) -> Model:
    if isinstance(model, str | Path):
        with unsharded_loading():
            model = load_model(model, dtype=policy.dtype).requires_grad_(False)
    _check_companion(model, "ref_model", policy, tokenizer)
    if not _is_causal_lm(causal_lm(model)):
        raise ValueError(f"ref_model must be a causal language model, and {type(causal_lm(model)).__name__} is not.")
    return to_device(model, args).eval()


def to_device(model: Model, args: PPOConfig) -> Model:
    """For a model that no `Trainer` places. A quantised model is on its device from loading on."""
    quantise_rows_alike(model)
    return model if getattr(model, "is_quantized", False) else model.to(args.device)


def _check_companion(model: Model, name: str, policy: Model, tokenizer: PreTrainedTokenizerBase) -> None:
    """A value model or a reference reads the policy's token ids, and must not change when the policy does."""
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
    blocks = list(decoder_layers(model) or [])
    if args.num_layers_unfrozen is not None:
        blocks = blocks[-args.num_layers_unfrozen :]
    frozen = [block for block in blocks if not any(parameter.requires_grad for parameter in block.parameters())]
    if frozen and model is causal_lm(model):
        logger.warning(f"{len(frozen)} of the {len(blocks)} blocks to train were frozen before, and stay so.")


def _refuse_trained_float16(model: Model) -> None:
    if any(weight.requires_grad and weight.dtype == torch.float16 for weight in model.parameters()):
        raise ValueError("The trained weights are float16, in which Adam's updates overflow. Load them in float32.")


def prompt_limit(models: Iterable[Model | None], args: PPOConfig) -> int | None:
    """The most tokens in a prompt: `max_prompt_length`, or what all `models` can read before a whole completion."""
    limits: list[tuple[int, str]] = []
    for config in (model.config.get_text_config() for model in models if model is not None):
        if positions := getattr(config, "max_position_embeddings", None):
            limits.append((positions, ""))
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":  # past this length, one long row changes the whole batch's positions
            limits.append((rope["original_max_position_embeddings"], " before its longrope switches"))
        if getattr(config, "attn_temperature_tuning", False):
            limits.append((config.floor_scale - 1, " before padding changes the scale of its attention"))
    if not limits:
        return args.max_prompt_length
    positions, reason = min(limits)
    room = positions - args.max_completion_length
    if room < (args.max_prompt_length or 1):
        raise ValueError(
            f"The model reads {positions} tokens{reason}: too few for max_completion_length="
            f"{args.max_completion_length} after max_prompt_length={args.max_prompt_length or 1}. Lower one of them."
        )
    return args.max_prompt_length or room


def aux_loss_coef(model: Model, args: PPOConfig) -> float:
    """The weight of a mixture of experts' balancing loss. 0 for any other model."""
    config = model.config.get_text_config()
    if not hasattr(config, "output_router_logits"):
        if args.router_aux_loss_coef:
            raise ValueError(f"router_aux_loss_coef is set, but {config.model_type} has no router with such a loss.")
        return 0.0
    if args.router_aux_loss_coef is not None:
        return args.router_aux_loss_coef
    return getattr(config, "router_aux_loss_coef", 0.0)


# The parts of the loop.


def build_policy(model: Model, args: PPOConfig, *, with_head: bool, sharded: bool) -> Policy:
    """`with_head` gives the policy a value head. A model that an earlier trainer gave one keeps that head."""
    earlier_head = getattr(causal_lm(model), "value_head", None)
    head = None
    if with_head:
        head = value_head.attach_value_head(model)
        if head is not earlier_head:
            _load_saved_head(head, model)
    elif isinstance(earlier_head, value_head.ValueHead):
        earlier_head.requires_grad_(False)

    attention = causal_lm(model).config._attn_implementation
    if attention not in ("sdpa", "eager") and args.should_log:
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


def build_critic(policy: Policy, value_model: Model | None, args: PPOConfig) -> Critic:
    if value_model is not None:
        critic = ValueModel(
            value_model, args, args.max_completion_length, args.critic_learning_rate, args.cliprange_value
        )
        _load_saved_head(critic.head, value_model)
        return critic
    if policy.value_head is None:
        return Critic()
    if args.deepspeed_plugin is not None and args.detach_critic:
        return SeparateHead(policy, policy.value_head, args)
    return HeadCritic(policy, policy.value_head, args.cliprange_value)


def _load_saved_head(head: value_head.ValueHead, model: Model) -> None:
    """Take over the value head that an earlier run left in the folder that `model` came from, if there is one."""
    folder = Path(source_name(model))
    if folder.name and (folder / value_head.FILE).is_file():
        head.load(folder)


def build_reference(policy: Policy, ref_model: Model | None, args: PPOConfig) -> Reference:
    ref_policy = None
    if ref_model is not None:
        if args.sync_ref_model:
            raise ValueError("sync_ref_model moves a copy of the policy, so it does not go with a ref_model.")
        ref_policy = Policy(ref_model, args.temperature, policy.max_new_tokens, batch_size=policy.batch_size)
    return Reference(policy, args.device, ref_policy, mixed_precision(args))


def add_value_head_param_group(
    optimizer: torch.optim.Optimizer, scheduler: LRScheduler | None, head: nn.Module, args: PPOConfig
) -> None:
    """The value head starts from nothing, so it needs a far higher learning rate than a pretrained model can bear."""
    head_weights = list(head.parameters())
    head_ids = set(map(id, head_weights))
    for group in optimizer.param_groups:
        group["params"] = [parameter for parameter in group["params"] if id(parameter) not in head_ids]
    if scheduler is None:
        optimizer.add_param_group({"params": head_weights, "lr": args.critic_learning_rate, "weight_decay": 0.0})
    else:  # the user's scheduler was made for the groups that there were, so the head can only join one of them
        optimizer.param_groups[0]["params"] += head_weights


def describe_run(args: PPOConfig, manager: RewardManager) -> str:
    """The line with which a run begins."""
    method = "PPO with a critic" if args.advantage_estimator == "gae" else args.advantage_estimator.upper()
    rewards = []
    for index, name in enumerate(manager.names):
        reach = manager.reach_of(index)
        rewards.append(f"{name} (reach {'all' if reach is None else reach})")
    return (
        f"{method}: rollouts of {args.num_rollouts} in groups of {args.num_generations}, minibatches of "
        f"{min(args.minibatch_size, args.num_rollouts)}, {counted(args.num_ppo_epochs, 'epoch')} a rollout, "
        f"{counted(args.max_steps, 'step')}; {', '.join(rewards)}"
    )
