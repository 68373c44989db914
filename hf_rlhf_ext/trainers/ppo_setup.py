"""Wiring the RL loop together from what a user gives `PPOTrainer`. Only here are the fast paths chosen."""

from collections.abc import Sequence
from dataclasses import fields
from itertools import filterfalse
from pathlib import Path
from typing import Any, TypeVar

import torch
from accelerate import Accelerator
from torch import nn
from transformers import PreTrainedTokenizerBase, Trainer

from ..episodes import Episodes, Prompts
from ..models import value_head
from ..models.critic import Critic, HeadCritic, NoCritic
from ..models.fast.graphs import GraphDecoder
from ..models.fast.policy import FastPolicy
from ..models.layers import causal_lm
from ..models.reference import Reference
from ..models.value_model import ValueModel
from ..records import Model, Rows
from ..rewards.protocol import RewardFunction, check_arguments
from ..rewards.reward_model import RewardModel
from ..rewards.scoring import Scorer
from ..rollouts import metrics
from ..rollouts.collecting import Collector
from ..rollouts.estimators import GAE, AdvantageEstimator, GroupBaseline, ImportanceSampling
from ..rollouts.rewarding import Rewards
from ..rollouts.schedule import Schedule
from ..rollouts.shaping import Shaping
from ..sampling.local import LocalSampler
from ..sampling.protocol import Sampler
from ..sampling.stopping import Stopping, eos_ids_of, stop_strings_of
from ..sampling.tools import Toolbox
from ..sampling.vllm import VLLMSampler, sampling_settings
from ..sampling.vllm_server import Server, VLLMServerSampler
from ..terminal import get_logger
from .ppo_config import PPOConfig

logger = get_logger(__name__)

Part = TypeVar("Part")


def collector_of(
    policy: FastPolicy,
    tokenizer: PreTrainedTokenizerBase,
    functions: list[RewardFunction],
    value_model: Model | None,
    ref_model: Model | None,
    toolbox: Toolbox | None,
    sampler: Sampler,
    args: PPOConfig,
) -> Collector:
    mixed_precision = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else None
    return Collector(
        sampler,
        policy,
        _critic(policy, value_model, args),
        Reference(policy, args.device, ref_model and _frozen_policy(ref_model, args), mixed_precision),
        rewards_of(functions, tokenizer, toolbox, args),
        from_settings(Shaping, args),
        from_settings(ImportanceSampling, args, estimator=_estimator(args)) if args.use_vllm else _estimator(args),
    )


def rewards_of(
    functions: list[RewardFunction], tokenizer: PreTrainedTokenizerBase, toolbox: Toolbox | None, args: PPOConfig
) -> Rewards:
    own = toolbox.reward_functions() if toolbox else []
    weights = args.reward_weights and [*args.reward_weights, *[1.0] * len(own)]
    scorer = Scorer([*functions, *own], weights or None, tokenizer, metrics.NAMES, toolbox.loop if toolbox else None)
    for function in functions:
        if hasattr(function, "_use_temperature"):
            function._use_temperature(args.temperature)
    return Rewards(scorer, args.missing_eos_penalty)


def from_settings(kind: type[Part], args: PPOConfig, **given: Any) -> Part:
    """A dataclass whose fields are named after settings."""
    names = (field.name for field in fields(kind) if field.init and field.name not in given)  # type: ignore[arg-type]
    return kind(**{name: getattr(args, name) for name in names}, **given)


def sampler_of(
    policy: FastPolicy, tokenizer: PreTrainedTokenizerBase, accelerator: Accelerator, args: PPOConfig
) -> Sampler:
    """Of single turns."""
    stopping = Stopping(tokenizer, eos_ids_of(policy.model, tokenizer), stop_strings_of(tokenizer, args.stop_strings))
    if not args.use_vllm:
        decoder = GraphDecoder(policy, args.top_k, args.top_p)
        return LocalSampler(decoder, stopping, args.local_rollout_forward_batch_size)
    settings = sampling_settings(stopping, args.temperature, args.top_k, args.top_p)
    if args.vllm_mode == "server":
        server = Server(args.vllm_server_base_url or "http://127.0.0.1:8000", args.vllm_server_timeout)
        folder = Path(args.output_dir, "for_vllm") if args.process_index == 0 else None
        return VLLMServerSampler(server, policy, stopping, settings, folder)
    engine = {
        "gpu_memory_utilization": args.vllm_gpu_memory_utilization,
        "max_model_length": args.vllm_max_model_length,
    }
    return VLLMSampler(policy, stopping, settings, accelerator, engine)


def _estimator(args: PPOConfig) -> AdvantageEstimator:
    if args.advantage_estimator == "gae":
        return from_settings(GAE, args)
    return from_settings(GroupBaseline, args, leave_one_out=args.advantage_estimator == "rloo")


def policy_of(model: Model, args: PPOConfig, *, with_head: bool, sharded: bool) -> FastPolicy:
    earlier, head = getattr(causal_lm(model), "value_head", None), None
    if with_head:
        head = value_head.attach_value_head(model)
        if head is not earlier:
            _take_over_saved_head(head, model)
        if args.deepspeed_plugin is not None and args.detach_critic and args.max_grad_norm and args.should_log:
            logger.warning(
                "DeepSpeed clips the value head's gradient together with the policy's, so a large value loss shrinks "
                "the policy's step. A value_model, or max_grad_norm=0, keeps them apart."
            )
    elif isinstance(earlier, value_head.ValueHead):
        earlier.requires_grad_(False)
    return FastPolicy(
        model,
        args.temperature,
        args.max_completion_length,
        batch_size=args.per_device_train_batch_size,
        value_head=head,
        detach_critic=args.detach_critic,
        sharded=sharded,
        use_graphs=args.use_cuda_graphs,
    )


def _critic(policy: FastPolicy, model: Model | None, args: PPOConfig) -> Critic:
    if model is None:
        return NoCritic() if policy.value_head is None else HeadCritic(policy, policy.value_head)
    rate, horizon = args.critic_learning_rate, args.max_completion_length
    critic = ValueModel(model, args, horizon=horizon, head_learning_rate=rate, cliprange=args.cliprange_value)
    _take_over_saved_head(critic.head, model)
    return critic


def _take_over_saved_head(head: value_head.ValueHead, model: Model) -> None:
    """The one that PPO left in the folder that `model` came from, if there is one."""
    folder = Path(getattr(model, "loaded_from", None) or model.config.name_or_path)
    if folder.name and (folder / value_head.FILE).is_file():
        head.load(folder)


def _frozen_policy(model: Model, args: PPOConfig) -> FastPolicy:
    """It never changes, so its fast paths are checked once, here."""
    policy = FastPolicy(
        model, args.temperature, args.max_completion_length, batch_size=args.per_device_train_batch_size
    )
    probe = Prompts([0, 1], [{}, {}], [[1, 2, 3], [4]], torch.arange(2), torch.zeros(2, 4))
    policy.check(Episodes.from_ids(probe, [[5, 6], [7, 8, 9, 10]], [True, True], policy.device))
    return policy


def reward_functions(
    given: Any,
    tokenizers: Any,
    args: PPOConfig,
    datasets: Sequence[Any],
    toolbox: Toolbox | None,
    has_own_columns: bool,
) -> list[RewardFunction]:
    given = list(given) if isinstance(given, list | tuple) else [] if given is None else [given]
    if not (given or toolbox and toolbox.reward_functions()) or not all(
        callable(function) or isinstance(function, str | Path) for function in given
    ):
        raise ValueError(f"reward_funcs is {given!r:.80}; expected a function, a reward model, or a list of them.")
    tokenizers = tokenizers if isinstance(tokenizers, list | tuple) else [tokenizers] * len(given)
    for name, values in (("reward_weights", args.reward_weights), ("reward_processing_classes", tokenizers)):
        if values is not None and len(values) != len(given):
            raise ValueError(f"{name} has {len(values)} entries for {len(given)} reward functions.")
    for dataset in datasets:
        check_rewards_fit(given, dataset, toolbox, has_own_columns)
    return [
        RewardModel(function, tokenizer) if _is_model(function) else function
        for function, tokenizer in zip(given, tokenizers, strict=True)
    ]


def check_rewards_fit(functions: Sequence[Any], dataset: Rows, toolbox: Toolbox | None, has_own_columns: bool) -> None:
    """`has_own_columns` says that the sampler adds some, which nobody knows beforehand."""
    rows = [dataset[0]] if hasattr(dataset, "column_names") else dataset  # a list's rows may differ
    columns = dict.fromkeys(name for row in rows for name in row)
    columns |= dict.fromkeys(["environments", "turn_rewards"] if toolbox and toolbox.kinds else [])
    if toolbox is not None:
        toolbox.check_rows(dataset)
    for function in filterfalse(_is_model, functions):
        if not has_own_columns:
            check_arguments(function, columns)
        if hasattr(function, "check_dataset"):
            function.check_dataset(dataset)


def _is_model(function: object) -> bool:
    return isinstance(function, str | Path) or isinstance(function, nn.Module) and hasattr(function, "config")


def with_prompts(dataset: Rows | None, toolbox: Toolbox | None, args: PPOConfig) -> Any:
    """An environment's `reset` can supply the whole prompt, and with one environment no dataset is needed."""
    empty = [{"role": "user", "content": ""}]
    if not (toolbox and toolbox.kinds):
        return dataset
    if dataset is None and not toolbox.is_routed and (args.max_steps > 0 or args.total_episodes):
        return [{"prompt": empty}] * (args.num_rollouts // args.num_generations)
    return [{"prompt": empty, **row} for row in dataset] if dataset and "prompt" not in dataset[0] else dataset


def schedule_of(args: PPOConfig) -> Schedule:
    return from_settings(
        Schedule,
        args,
        data_seed=args.seed if args.data_seed is None else args.data_seed,
        minibatch_size=args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size,
        rank=args.process_index,
        processes=args.world_size,
    )


def check_fsdp_version(trainer: Trainer) -> None:
    plugin = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    if plugin is not None and plugin.fsdp_version != 2:
        raise ValueError("PPO does not work with FSDP 1, whose weights are flattened. Set fsdp_version: 2.")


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
