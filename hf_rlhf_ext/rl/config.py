"""`PPOConfig`: the settings of the RL loop, and the checks that they fit together."""

import copy
import math
from dataclasses import dataclass, fields
from typing import Any, cast

from transformers import TrainingArguments

from ..records import as_reach
from ..runtime.devices import device_setting, fill_in_device, take_one_gpu
from ..runtime.processes import check_launch, will_shard
from ..runtime.secrets import protect_secrets
from ..terminal import get_logger
from .losses import LOSS_TYPES, LossSettings
from .rules import UpdateRules
from .settings import (
    check_setting,
    count,
    count_or_all,
    count_or_zero,
    fraction,
    not_negative,
    positive,
    setting,
    zero_to_one,
)

logger = get_logger(__name__)

_DEFAULT_NUM_ROLLOUTS = 32
_INHERITED_RANGES = {
    "per_device_train_batch_size": count,
    "gradient_accumulation_steps": count,
    "seed": not_negative,
    "data_seed": not_negative,
}
"""The settings of `TrainingArguments` that the loop is built on, with the values that they may take."""
_UNSUPPORTED = {
    "auto_find_batch_size": "the minibatch's size is part of the algorithm",
    "neftune_noise_alpha": "noise would make the update's log-probs differ from the sampled ones",
    "torch_compile": "the model is steered by hooks that change with each call",
    "label_smoothing_factor": "PPO has no labels",
    "ddp_find_unused_parameters": "the critic's output is not the model's, so DDP would take it for unused",
    "parallelism_config": "only data parallelism, sharded or not, is supported",
}
"""The settings of `TrainingArguments` that are refused, each with its reason."""
_NO_EFFECT = {
    "evaluation samples local_rollout_forward_batch_size completions at a time": (
        "per_device_eval_batch_size",
        "eval_accumulation_steps",
    ),
    "compute_metrics is called once, with all the completions": (
        "batch_eval_metrics",
        "eval_do_concat_batches",
        "include_for_metrics",
        "prediction_loss_only",
    ),
    "prompts are shuffled by data_seed, and read without a data loader": (
        "train_sampling_strategy",
        "length_column_name",
        "dataloader_drop_last",
        "dataloader_num_workers",
        "label_names",
    ),
    "the loss is always averaged over the tokens of all processes": ("average_tokens_across_devices",),
    "evaluation runs in the precision of training": ("bf16_full_eval", "fp16_full_eval"),
}
"""Reasons, each with the settings of `TrainingArguments` that get a warning for it."""
_CRITIC_SETTINGS = ("lam", "cliprange_value", "vf_coef", "critic_learning_rate", "detach_critic")
_READ_AT_EACH_USE = {
    *("total_episodes", "num_generations_eval", "refill_groups", "log_completions", "num_completions_to_print"),
    "hub_include_samples",
    "log_unique_prompts",
    *LossSettings.__annotations__,
    *("epsilon", "entropy_coef", "top_entropy_quantile", "vf_coef", "normalize_advantages", "reward_clip_range"),
    *("gamma", "lam", "whiten_advantages", "cliprange_reward", "center_rewards", "mask_truncated_completions"),
}
"""A callback may change these during a run. Any other setting of ours is fixed once the trainer is made."""


@dataclass(kw_only=True)
class PPOConfig(TrainingArguments):
    """`TrainingArguments`, and the settings of PPO, GRPO and RLOO. docs/ppo.md describes each.

    A step is one update on one minibatch of `per_device_train_batch_size` × `gradient_accumulation_steps` × processes
    episodes. A run's length is `max_steps`, or else `total_episodes`, or else `num_train_epochs` over the prompts.

    Example:
        PPOConfig("runs/grpo", advantage_estimator="grpo", num_generations=8, total_episodes=1024)
    """

    _VALID_DICT_FIELDS = [
        *TrainingArguments._VALID_DICT_FIELDS,
        "chat_template_kwargs",
        "model_init_kwargs",
        "generation_kwargs",
    ]

    # Sizes.
    total_episodes: int | None = count(None, "The number of completions to train on, over all processes.")
    num_rollouts: int = count(
        None, "Completions sampled between updates, over all processes. By default 32, or one minibatch if larger."
    )
    num_generations: int = count(1, "Completions for each prompt, which form a group. It must divide num_rollouts.")
    num_generations_eval: int | None = count(
        None, "Completions for each evaluation prompt. By default, as in training."
    )
    num_ppo_epochs: int = count(4, "Passes of updates over each rollout.")
    refill_groups: int = count_or_zero(
        0, "Sample up to this many more rollouts, to replace groups whose advantages are all 0 (dynamic sampling)."
    )
    shuffle_dataset: bool = setting(True, "Shuffle the prompts. False takes them in the dataset's order.")

    # The model.
    model_init_kwargs: dict[str, Any] | str | None = setting(
        None, "Arguments for from_pretrained, where the model is given by name."
    )
    trust_remote_code: bool = setting(
        False, "Let a model that is given by name, and its tokenizer, run their own code."
    )
    num_layers_unfrozen: int | None = count_or_all(None, "Train only this many top blocks. None or -1 trains all.")
    train_attention_only: bool = setting(False, "In the blocks that are trained, train only the attention layers.")

    # Sampling.
    max_prompt_length: int | None = count(
        None, "Maximum prompt length in tokens. Longer prompts lose their start. By default, what the model can read."
    )
    max_completion_length: int = count(64, "Maximum completion length in tokens.")
    temperature: float = positive(1.0, "Divides the logits, in sampling and in the loss alike.")
    top_k: int = count_or_zero(0, "Sample among this many likeliest tokens. 0 keeps all.")
    top_p: float = fraction(1.0, "Sample among the likeliest tokens that together have this probability.")
    min_p: float | None = zero_to_one(None, "Sample among tokens with at least this fraction of the top probability.")
    repetition_penalty: float = positive(1.0, "Above 1, sampling avoids the tokens of the prompt and the text so far.")
    generation_kwargs: dict[str, Any] | str | None = setting(None, "More sampling settings. docs/ppo.md lists them.")
    stop_strings: list[str] | None = setting(None, "A completion ends with the token that completes one of these.")
    chat_template_kwargs: dict[str, Any] | str | None = setting(
        None, "Arguments for the chat template. A row's own chat_template_kwargs override them."
    )
    local_rollout_forward_batch_size: int | None = count(
        None, "Maximum completions that a process decodes together. By default 64 on a CPU, and on a GPU all that fit."
    )

    # Tools and environments.
    max_turns: int | None = count(None, "Maximum turns of the model in an episode with an environment or tools.")
    max_tool_calling_iterations: int | None = not_negative(None, "Maximum turns whose tool calls are answered.")
    tool_timeout: float = positive(60.0, "Seconds after which a tool call returns an error to the model.")
    tool_threads: bool = setting(
        False, "Run the synchronous tools of different episodes in parallel threads. They must be thread-safe."
    )

    # Faster sampling.
    use_vllm: bool = setting(False, "Sample with vLLM. See docs/vllm.md.")
    vllm_mode: str = setting(
        None,
        "Where vLLM runs. By default, server if vllm_server_base_url is given, and colocate otherwise.",
        choices=["colocate", "server"],
    )
    vllm_gpu_memory_utilization: float = fraction(0.3, "The fraction of each GPU's memory for a colocated vLLM.")
    vllm_max_model_length: int | None = count(
        None, "Maximum prompt plus completion length for a colocated vLLM. By default, the model's."
    )
    vllm_enable_sleep_mode: bool = setting(False, "Have a colocated vLLM free its GPU memory while the policy trains.")
    vllm_tensor_parallel_size: int = count(1, "The number of processes whose GPUs hold one colocated vLLM engine.")
    vllm_server_base_url: str | None = setting(None, "The URL of `vllm serve`. By default, http://127.0.0.1:8000.")
    vllm_server_timeout: float = positive(240.0, "Seconds to wait for the vLLM server to start.")
    vllm_importance_sampling_correction: bool = setting(
        True, "Weight each token's loss by its probability under the policy, over its probability under vLLM."
    )
    vllm_importance_sampling_mode: str = setting(
        "token_truncate",
        "Whether the importance weight is each token's or the whole sequence's, and whether a weight outside the "
        "limits is truncated to them or masked to 0.",
        choices=["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"],
    )
    vllm_importance_sampling_clip_min: float | None = setting(None, "The lower limit of the importance weight.")
    vllm_importance_sampling_clip_max: float | None = setting(3.0, "The upper limit of the importance weight.")
    use_cuda_graphs: bool = setting(False, "On a GPU, replay each decoding step as a CUDA graph, if the model allows.")

    # Rewards.
    reward_weights: list[float] | None = setting(None, "A weight for each reward function. By default, all are 1.")
    reward_reach: list[str] | None = setting(
        None,
        "A reach for each reward function, which says which tokens get credit for its scores: all, part, span, total, "
        "a discount, or None to keep the function's own. See docs/credit.md.",
    )
    credit_spillover: float = zero_to_one(
        0.2, "Under a short reach, the weight with which a score also counts for the tokens outside that reach."
    )
    missing_eos_penalty: float | None = not_negative(None, "Subtracted from the reward of a truncated completion.")
    mask_truncated_completions: bool = setting(False, "Leave truncated completions out of the loss.")
    cliprange_reward: float | None = positive(None, "Clip each weighted score to plus and minus this.")
    center_rewards: bool = setting(False, "Subtract from each completion's k-th score the rollout's mean k-th score.")
    scale_rewards: str = setting(
        None,
        "Divide by the standard deviation of total rewards: of all completions so far (running), of the first rollout "
        "(first), of the prompt's group (group) or of this rollout (batch). By default group under grpo, else none.",
        choices=["none", "running", "first", "group", "batch"],
    )
    multi_objective_aggregation: str = setting(
        "sum_then_normalize",
        "normalize_then_sum scales each reward function within its group, and then scales their sum over the rollout.",
        choices=["sum_then_normalize", "normalize_then_sum"],
    )
    kl_coef: float = not_negative(
        0.05, "The KL penalty: each token's reward is lowered by this times (its log-prob - the reference's)."
    )
    kl_target: float | None = positive(
        None, "Adapt kl_coef so that a completion's KL approaches this many nats. None keeps kl_coef fixed."
    )
    kl_horizon: int = count(10_000, "The number of episodes over which an adapted kl_coef changes by a fifth at most.")
    sync_ref_model: bool = setting(False, "Move the reference towards the policy at intervals, as in TR-DPO.")
    ref_model_sync_steps: int = count(512, "Steps between two moves of the reference.")
    ref_model_mixup_alpha: float = zero_to_one(0.6, "Each move takes the reference this far towards the policy.")

    # The update.
    advantage_estimator: str = setting(
        "gae",
        "gae compares returns with a critic's values. grpo and rloo compare the completions of one prompt.",
        choices=["gae", "grpo", "rloo"],
    )
    gamma: float = zero_to_one(1.0, "The discount per token, for the reach all and for the KL penalty.")
    lam: float = zero_to_one(0.95, "GAE's lambda.")
    whiten_advantages: bool = setting(None, "Give a rollout's advantages mean 0 and variance 1. By default, under gae.")
    loss_type: str = setting(
        "dapo",
        "The policy loss, and how it is averaged over tokens. docs/ppo.md describes each.",
        choices=list(LOSS_TYPES),
    )
    importance_sampling_level: str = setting(
        "token",
        "Whether each token has its own probability ratio, or each completion has one (sequence), as in GSPO.",
        choices=["token", "sequence"],
    )
    router_aux_loss_coef: float | None = not_negative(
        None, "The weight of a mixture of experts' load-balancing loss. By default, the model's own."
    )
    cliprange: float = positive(0.2, "PPO's epsilon: the probability ratio is clipped to 1 plus and minus this.")
    epsilon_high: float | None = positive(None, "The upper clip of the probability ratio. By default, cliprange.")
    delta: float | None = positive(None, "The most that a ratio counts for where the advantage is negative.")
    sapo_temperature_pos: float = positive(1.0, "How sharply sapo's gate closes where the advantage is positive.")
    sapo_temperature_neg: float = positive(1.05, "How sharply sapo's gate closes where the advantage is negative.")
    vespo_k_pos: float = not_negative(2.0, "The exponent of vespo's weight where the advantage is positive.")
    vespo_k_neg: float = not_negative(3.0, "The exponent of vespo's weight where the advantage is negative.")
    vespo_lambda_pos: float = not_negative(3.0, "The decay of vespo's weight where the advantage is positive.")
    vespo_lambda_neg: float = not_negative(2.0, "The decay of vespo's weight where the advantage is negative.")
    off_policy_mask_threshold: float | None = not_negative(
        None, "Drop a completion's negative advantages once its mean log-prob has fallen by more than this."
    )
    top_entropy_quantile: float = zero_to_one(1.0, "Train only this fraction of tokens, those of highest entropy.")
    entropy_coef: float = not_negative(0.0, "The weight of the entropy bonus, which is a token's mean entropy.")
    use_adaptive_entropy: bool = setting(False, "Steer entropy_coef so that the entropy stays above entropy_target.")
    entropy_target: float = not_negative(0.2, "In nats a token. The adaptive bonus applies only at or below it.")
    entropy_coef_delta: float = not_negative(0.005, "The adaptive entropy_coef changes by this in each step.")
    entropy_coef_min: float = not_negative(0.0, "The lowest adaptive entropy_coef.")
    entropy_coef_max: float = not_negative(1.0, "The highest adaptive entropy_coef.")
    cliprange_value: float = positive(0.2, "The value loss is clipped once a value has moved by this much.")
    vf_coef: float = not_negative(0.1, "The weight of the value loss.")
    critic_learning_rate: float = not_negative(3e-3, "The value head's learning rate. It follows the same schedule.")
    critic_warmup_steps: int = count_or_zero(0, "In this many first steps, only the critic learns.")
    detach_critic: bool = setting(True, "Let the value loss train only the value head, and not the model beneath it.")

    log_completions: bool = setting(False, "With each log, print a few completions, and save all of that rollout's.")
    hub_include_samples: bool = setting(False, "Also upload the files that hold prompts and completions to the Hub.")

    # Settings of `TrainingArguments` that have other defaults here.
    metric_for_best_model: str | None = setting(
        None, "The metric for the best model, early stopping and plateau schedulers. By default, reward."
    )
    learning_rate: float = not_negative(1e-5, "The policy's learning rate.")
    logging_steps: float = setting(10, "Steps between logs. Below 1, a fraction of all steps.")
    use_cpu: bool | None = device_setting("use_cpu")
    bf16: bool | None = device_setting("bf16")
    fp16: bool | None = device_setting("fp16")
    ddp_find_unused_parameters: bool | None = setting(False, "Not supported: every trained weight is used.")

    def __post_init__(self) -> None:
        self._fill_in_defaults()
        self._check_values()
        self._normalise_values()
        fill_in_device(self)
        super().__post_init__()
        protect_secrets(self)

        # What follows needs the number of processes, which `TrainingArguments` has just found.
        take_one_gpu(self)
        check_launch(self)
        if self.num_rollouts is None:
            # Round up to whole groups, and to the same number on each process.
            unit = math.lcm(self.num_generations, self.world_size)
            self.num_rollouts = math.ceil(max(self.minibatch_size, _DEFAULT_NUM_ROLLOUTS) / unit) * unit
        self._check_groups()
        self._check_engine()
        self._warn_of_settings_with_no_effect()

    @property
    def minibatch_size(self) -> int:
        """The episodes in one optimiser step, over all processes."""
        return self.per_device_train_batch_size * self.gradient_accumulation_steps * self.world_size

    @property
    def has_entropy_bonus(self) -> bool:
        return bool(self.entropy_coef or self.use_adaptive_entropy)

    def update_rules(self) -> UpdateRules:
        """What a subclass's trainer does differently."""
        return UpdateRules()

    @classmethod
    def _refused_settings(cls) -> dict[str, Any]:
        """The settings that must be left at their defaults, with those defaults."""
        return {declared.name: declared.default for declared in fields(cls) if declared.name in _UNSUPPORTED}

    def _fill_in_defaults(self) -> None:
        """Fill in the defaults that depend on another setting. Under grpo and rloo they are TRL's."""
        self.top_k = self.top_k or 0
        if not self.vllm_mode:
            self.vllm_mode = "server" if self.vllm_server_base_url else "colocate"
        if self.scale_rewards is None:
            self.scale_rewards = "group" if self.advantage_estimator == "grpo" else "none"
        elif isinstance(self.scale_rewards, bool):  # as TRL takes it
            self.scale_rewards = "group" if self.scale_rewards else "none"
        if self.whiten_advantages is None:
            self.whiten_advantages = self.advantage_estimator == "gae"
        # `Trainer` would take the loss, which says nothing of how well a policy does.
        has_plateau_scheduler = self.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy")
        reads_a_metric = has_plateau_scheduler or self.load_best_model_at_end or self.save_strategy == "best"
        if reads_a_metric and self.metric_for_best_model is None:
            self.metric_for_best_model = "reward"

    def _normalise_values(self) -> None:
        """Give one form to the settings that accept several."""
        if isinstance(self.stop_strings, str):
            self.stop_strings = [self.stop_strings]
        if self.reward_reach is not None:
            reaches = self.reward_reach if isinstance(self.reward_reach, list | tuple) else [self.reward_reach]
            self.reward_reach = cast(Any, [as_reach(reach) for reach in reaches])
        if self.num_layers_unfrozen == -1:
            self.num_layers_unfrozen = None

    def _check_values(self) -> None:
        for declared in fields(PPOConfig):
            name = declared.name
            if name == "num_rollouts" and name not in vars(self):  # `GRPOConfig` derives it, later
                continue
            if name in PPOConfig.__annotations__:
                check_setting(declared, getattr(self, name))
            elif name in _INHERITED_RANGES and not (getattr(self, name) is None and declared.default is None):
                _INHERITED_RANGES[name].check(name, getattr(self, name))

        weights = () if self.reward_weights is None else self.reward_weights
        if not all(hasattr(weight, "__float__") and abs(weight) < 1e18 for weight in weights):
            raise ValueError(f"reward_weights is {self.reward_weights!r}; each must be a finite number.")
        if self.stop_strings is not None and not all(isinstance(text, str) and text for text in self.stop_strings):
            raise ValueError(f"stop_strings is {self.stop_strings!r}; expected a list of strings, none of them empty.")
        if self.kl_target is not None:
            # One rollout multiplies kl_coef by at least 1 - 0.2 × num_rollouts / kl_horizon, which must stay above 0.
            largest_step = 0.2 * (self.num_rollouts or _DEFAULT_NUM_ROLLOUTS)
            if self.kl_coef == 0 or largest_step >= self.kl_horizon:
                raise ValueError(
                    "kl_target needs a kl_coef above 0, and a kl_horizon above a fifth of num_rollouts. "
                    "For a fixed kl_coef, set kl_target to None."
                )
        if self.sync_ref_model and not (self.kl_coef or self.update_rules().kl_loss_coef):
            raise ValueError("sync_ref_model is set, but no KL term reads the reference. Set beta or kl_coef above 0.")
        for name, reason in _UNSUPPORTED.items():
            if getattr(self, name):
                raise ValueError(f"{name} does not work with PPO: {reason}.")

    def _check_groups(self) -> None:
        if self.num_rollouts % self.num_generations:
            raise ValueError(
                f"num_rollouts is {self.num_rollouts}, which is no multiple of num_generations={self.num_generations}. "
                "It counts completions, and a group must be whole."
            )
        needs_groups = {"advantage_estimator": ("grpo", "rloo"), "scale_rewards": ("group",)}
        for name, values in needs_groups.items():
            if self.num_generations == 1 and getattr(self, name) in values:
                raise ValueError(
                    f"{name}={getattr(self, name)!r} compares the completions of a prompt, so it needs "
                    "num_generations of 2 or more. 8 is usual."
                )
        if self.refill_groups and (self.advantage_estimator == "gae" or self.whiten_advantages):
            raise ValueError("refill_groups needs grpo or rloo, unwhitened: otherwise no group's advantages are all 0.")
        if self.multi_objective_aggregation == "normalize_then_sum" and self.advantage_estimator != "grpo":
            raise ValueError("multi_objective_aggregation='normalize_then_sum' needs advantage_estimator='grpo'.")
        if self.critic_warmup_steps and self.advantage_estimator != "gae":
            raise ValueError(f"critic_warmup_steps is set, but {self.advantage_estimator} has no critic. Use gae.")

    def _check_engine(self) -> None:
        if (self.activation_checkpointing_kwargs or {}).get("use_reentrant"):
            raise ValueError("use_reentrant does not work with PPO: blocks above frozen ones would get no gradient.")
        if self.num_rollouts % self.world_size:
            raise ValueError(f"num_rollouts is {self.num_rollouts}, which {self.world_size} processes cannot share.")
        if self.critic_warmup_steps and self.weight_decay and self.deepspeed_plugin is not None:
            raise ValueError("Under DeepSpeed, weight_decay would move the policy during critic_warmup_steps.")
        if self.use_vllm and self.vllm_mode == "colocate" and will_shard(self):
            raise ValueError("A colocated vLLM does not work with ZeRO-3 or FSDP. Use vllm_mode='server'.")

    def _warn_of_settings_with_no_effect(self) -> None:
        reasons: dict[str, tuple[str, ...]] = dict(_NO_EFFECT)
        if self.advantage_estimator != "gae":
            reasons["only gae has a critic"] = _CRITIC_SETTINGS
        defaults: dict[str, Any] = {declared.name: declared.default for declared in fields(self)}
        defaults["include_for_metrics"] = []  # its default comes from a factory
        for reason, names in reasons.items():
            for name in names:
                if getattr(self, name) != defaults[name] and self.should_log:
                    logger.warning(f"{name} has no effect here: {reason}.")


def loading_kwargs(args: PPOConfig) -> dict[str, Any]:
    """The arguments of `load_model` that the config gives. TRL's older name `torch_dtype` becomes `dtype`."""
    kwargs: dict[str, Any] = {"trust_remote_code": True} if args.trust_remote_code else {}
    for name, value in cast(dict[str, Any], args.model_init_kwargs or {}).items():
        if value is not None:
            kwargs[name.removeprefix("torch_")] = value
    return kwargs


def built_in_settings(args: PPOConfig) -> dict[str, Any]:
    """The settings that a trainer reads once, as it is made, with copies of their values."""
    left_to_trainer = {declared.name for declared in fields(TrainingArguments)} - _INHERITED_RANGES.keys()
    names = {declared.name for declared in fields(args)} - left_to_trainer - _READ_AT_EACH_USE - {"model_init_kwargs"}
    return {name: copy.copy(getattr(args, name)) for name in names}
