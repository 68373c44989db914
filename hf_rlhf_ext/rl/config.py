"""PPO's settings."""

import copy
import math
from collections.abc import Callable
from dataclasses import Field, dataclass, field, fields
from typing import Any, cast

from transformers import TrainingArguments

from ..records import as_reach
from ..runtime.devices import fill_in_device, take_one_gpu
from ..runtime.processes import check_launch, will_shard
from ..terminal import get_logger, without_secrets
from .losses import LOSS_TYPES
from .rules import UpdateRules

logger = get_logger(__name__)


@dataclass(frozen=True)
class _Number:
    """A kind of setting: what its value must satisfy, and the same in words. Called, it makes such a setting."""

    holds: Callable[[Any], bool]
    expected: str

    def __call__(self, default: float | None, help: str) -> Any:
        _KINDS[setting := _setting(default, help)] = self
        return setting


def _setting(default: object, help: str, **limits: Any) -> Any:
    return field(default=default, metadata={"help": help, **limits})


_KINDS: dict[Field, _Number] = {}
_count = _Number(lambda x: isinstance(x, int) and x >= 1, "a whole number, 1 or more")
_whole = _Number(lambda x: isinstance(x, int) and x >= 0, "a whole number, 0 or more")
_positive = _Number(lambda x: x > 0, "above 0")
_not_negative = _Number(lambda x: 0 <= x < math.inf, "0 or more")
_share = _Number(lambda x: 0 < x <= 1, "above 0, and 1 or less")
_discount = _Number(lambda x: 0 <= x <= 1, "0 or more, and 1 or less")
_layers = _Number(lambda x: x >= 1 or x == -1, "1 or more, or -1 for all")
_INHERITED = {"per_device_train_batch_size": _count, "gradient_accumulation_steps": _count}
_INHERITED |= {"seed": _not_negative, "data_seed": _not_negative}
_UNSUPPORTED = {
    "auto_find_batch_size": "the minibatch's size is part of the algorithm",
    "neftune_noise_alpha": "noise would make the update's log-probs differ from the sampled ones",
    "use_liger_kernel": "PPO has its own fused loss",
    "torch_compile": "the model is steered by hooks that change with each call",
    "label_smoothing_factor": "PPO has no labels",
    "ddp_find_unused_parameters": "the critic's output is not the model's, so DDP would take it for unused",
    "parallelism_config": "only data parallelism, sharded or not, is supported",
}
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
_READ_AT_EACH_USE = {
    *("total_episodes", "num_generations_eval", "refill_groups", "log_completions", "num_completions_to_print"),
    *("cliprange", "epsilon", "epsilon_high", "loss_type", "importance_sampling_level", "entropy_coef", "vf_coef"),
    *("gamma", "lam", "whiten_advantages", "cliprange_reward", "center_rewards", "mask_truncated_completions"),
}
_CRITICS_OWN = ("lam", "cliprange_value", "vf_coef", "critic_learning_rate", "detach_critic")


@dataclass(kw_only=True)
class PPOConfig(TrainingArguments):
    """`TrainingArguments`, and PPO's own. See docs/ppo.md.

    A step is one update on one minibatch of `per_device_train_batch_size` × `gradient_accumulation_steps` × processes
    episodes. `max_steps` wins over `total_episodes`, and that over `num_train_epochs` passes through the prompts.
    """

    _VALID_DICT_FIELDS = [
        *TrainingArguments._VALID_DICT_FIELDS,
        "chat_template_kwargs",
        "model_init_kwargs",
        "generation_kwargs",
    ]
    takes_short_steps = False
    """A recipe sets this where its own defaults, over many processes, make a minibatch larger than a rollout."""

    total_episodes: int | None = _count(None, "Completions to train on, over all processes.")
    num_rollouts: int = _count(None, "Completions sampled at a time by all processes. By default 32, or a minibatch.")
    num_generations: int = _count(1, "Completions for each prompt: a group. It must divide num_rollouts.")
    num_generations_eval: int | None = _count(None, "The same for evaluation. By default, num_generations.")
    num_ppo_epochs: int = _count(4, "Passes over each rollout.")
    refill_groups: int = _whole(0, "Sample up to this many more rollouts, to replace the groups that teach nothing.")
    shuffle_dataset: bool = _setting(True, "False takes the prompts in their order.")
    model_init_kwargs: dict[str, Any] | str | None = _setting(None, "For from_pretrained, if the model is a name.")
    trust_remote_code: bool = _setting(False, "Let such a model and its tokenizer run their own code.")
    num_layers_unfrozen: int | None = _layers(None, "Train only this many top blocks. None or -1 trains everything.")
    train_attention_only: bool = _setting(False, "Of the blocks that are trained, train only the attention.")

    max_prompt_length: int | None = _count(None, "Longer prompts lose their start. By default, what the model fits.")
    max_completion_length: int = _count(64, "Most tokens in a completion.")
    temperature: float = _positive(1.0, "Divides the logits, in sampling and in the loss alike.")
    top_k: int = _whole(0, "Sample among this many likeliest tokens. 0 is all.")
    top_p: float = _share(1.0, "Sample among the likeliest tokens that make up this much probability.")
    min_p: float | None = _discount(None, "Sample among the tokens with at least this share of the top probability.")
    repetition_penalty: float = _positive(1.0, "Above 1, sampling avoids the tokens of the prompt and the text so far.")
    generation_kwargs: dict[str, Any] | str | None = _setting(None, "More sampling settings: see docs/ppo.md.")
    stop_strings: list[str] | None = _setting(None, "A completion ends with the token that completes one of these.")
    chat_template_kwargs: dict[str, Any] | str | None = _setting(None, "For the chat template. A row's own win.")
    local_rollout_forward_batch_size: int | None = _count(
        None, "Most completions that a process samples together. By default 64 on a CPU, and on a GPU all that fit."
    )

    max_turns: int | None = _count(None, "Most turns of the model's in an episode with an environment or tools.")
    max_tool_calling_iterations: int | None = _not_negative(None, "Most turns whose tool calls are answered.")
    tool_timeout: float = _positive(60.0, "Seconds after which a tool call gives the model an error.")
    tool_threads: bool = _setting(False, "Run different episodes' plain tools side by side. They must be thread-safe.")

    use_vllm: bool = _setting(False, "Sample with vLLM. See docs/vllm.md.")
    vllm_mode: str = _setting(
        None, "By default, server if vllm_server_base_url is given, and else colocate.", choices=["colocate", "server"]
    )
    vllm_gpu_memory_utilization: float = _share(0.3, "The share of each GPU that a colocated vLLM takes.")
    vllm_max_model_length: int | None = _count(
        None, "Its most tokens in prompt and completion. By default, the model's."
    )
    vllm_enable_sleep_mode: bool = _setting(False, "Have it free its GPU memory while the policy trains.")
    vllm_tensor_parallel_size: int = _count(1, "The number of processes whose GPUs hold one colocated engine.")
    vllm_server_base_url: str | None = _setting(None, "Of a `vllm serve`. By default, http://127.0.0.1:8000.")
    vllm_server_timeout: float = _positive(240.0, "Seconds to wait for the server to start.")
    vllm_importance_sampling_correction: bool = _setting(
        True, "Weight the loss by the policy's probability over vLLM's."
    )
    vllm_importance_sampling_mode: str = _setting(
        "token_truncate",
        "Whose ratio, and what becomes of one outside the limits.",
        choices=["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"],
    )
    vllm_importance_sampling_clip_min: float | None = _setting(None, "The lower limit of that ratio.")
    vllm_importance_sampling_clip_max: float | None = _setting(3.0, "Its upper limit.")
    use_cuda_graphs: bool = _setting(
        False, "On a GPU, replay each decoding step as a CUDA graph, where the model allows."
    )

    reward_weights: list[float] | None = _setting(None, "One for each reward function. By default all 1.")
    reward_reach: list[str] | None = _setting(
        None,
        "One for each reward function, in place of its own: which tokens get credit for its scores. all, part, span, "
        "total, a discount, or None to keep its own. See docs/credit.md.",
    )
    missing_eos_penalty: float | None = _not_negative(None, "Taken from the score of a completion that was cut off.")
    mask_truncated_completions: bool = _setting(False, "Leave the completions that were cut off out of the loss.")
    cliprange_reward: float | None = _positive(None, "Keep each weighted score within plus and minus this.")
    center_rewards: bool = _setting(False, "Take from each completion's k-th score the rollout's mean k-th score.")
    scale_rewards: str = _setting(
        None,
        "Divide by the standard deviation of the totals of all completions so far, the first rollout, the group or "
        "this rollout. By default group under grpo, and else none.",
        choices=["none", "running", "first", "group", "batch"],
    )
    multi_objective_aggregation: str = _setting(
        "sum_then_normalize",
        "The second scales each function within its group, and their sum over the rollout.",
        choices=["sum_then_normalize", "normalize_then_sum"],
    )
    kl_coef: float = _not_negative(0.05, "Each token pays this times its log-prob less the reference's.")
    kl_target: float | None = _positive(None, "Steer kl_coef towards this many nats a completion. None keeps it fixed.")
    kl_horizon: int = _count(10_000, "Episodes over which a steered kl_coef changes by about a fifth at most.")

    advantage_estimator: str = _setting(
        "gae", "gae has a critic; grpo and rloo compare a prompt's completions.", choices=["gae", "grpo", "rloo"]
    )
    gamma: float = _discount(1.0, "Discount for each token: how far back a score's credit reaches.")
    lam: float = _discount(0.95, "GAE's lambda.")
    whiten_advantages: bool = _setting(
        None, "Give a rollout's advantages mean 0 and variance 1. By default, under gae."
    )
    loss_type: str = _setting(
        "dapo",
        "Average the policy loss over tokens, over each completion first, over max_completion_length, or over each "
        "micro-batch first. cispo is the first, with the ratio as a weight of at most epsilon_high.",
        choices=list(LOSS_TYPES),
    )
    importance_sampling_level: str = _setting(
        "token", "With sequence, a completion has one ratio, as in GSPO.", choices=["token", "sequence"]
    )
    router_aux_loss_coef: float | None = _not_negative(None, "Of the experts' balancing loss. By default, the model's.")
    cliprange: float = _positive(0.2, "How far from 1 the ratio of probabilities may move for a gain.")
    epsilon_high: float | None = _positive(None, "The same for a ratio above 1. By default, cliprange.")
    entropy_coef: float = _not_negative(0.0, "The loss is lowered by this times the mean entropy of a token.")
    cliprange_value: float = _positive(0.2, "How far a value may move for a gain.")
    vf_coef: float = _not_negative(0.1, "Weight of the value loss.")
    critic_learning_rate: float = _not_negative(3e-3, "For the value head. It follows the same schedule.")
    critic_warmup_steps: int = _whole(0, "In this many first steps, only the critic learns.")
    detach_critic: bool = _setting(True, "Let the value loss train the value head alone, and not the model under it.")

    log_completions: bool = _setting(False, "With each log, print a few completions, and save that rollout's.")
    metric_for_best_model: str | None = _setting(
        None, "For the best model, early stopping and plateaus. By default, reward."
    )
    learning_rate: float = _not_negative(1e-5, "For AdamW.")
    logging_steps: float = _setting(10, "Steps between logs, or a share of all steps if below 1.")
    use_cpu: bool | None = _setting(None, "By default, true where there is no accelerator.")
    bf16: bool | None = _setting(None, "Mixed precision in bfloat16. By default, true on a GPU that has it.")
    fp16: bool | None = _setting(None, "Mixed precision in float16. By default, true on a GPU with no bfloat16.")
    ddp_find_unused_parameters: bool | None = _setting(False, "For DDP. Every trained weight is normally used.")

    def __post_init__(self) -> None:
        self.top_k = self.top_k or 0
        self._fill_in_defaults()
        self._check_values()
        if isinstance(self.stop_strings, str):
            self.stop_strings = [self.stop_strings]
        if self.reward_reach is not None:
            given = self.reward_reach if isinstance(self.reward_reach, list | tuple) else [self.reward_reach]
            self.reward_reach = cast(Any, list(map(as_reach, given)))
        if self.num_layers_unfrozen == -1:
            self.num_layers_unfrozen = None
        if self.metric_for_best_model is None and self._reads_a_metric():
            self.metric_for_best_model = "reward"
        fill_in_device(self)
        super().__post_init__()
        if (self.activation_checkpointing_kwargs or {}).get("use_reentrant"):
            raise ValueError("use_reentrant does not work with PPO: blocks above frozen ones would get no gradient.")
        take_one_gpu(self)
        check_launch(self)
        if self.num_rollouts is None:
            # The smallest number from 32 and from a minibatch on that is whole groups, and the same on each process.
            unit = math.lcm(self.num_generations, self.world_size)
            self.num_rollouts = math.ceil(max(self.minibatch_size, 32) / unit) * unit
        self._check_groups()
        if self.num_rollouts % self.world_size:
            raise ValueError(f"num_rollouts is {self.num_rollouts}, which {self.world_size} processes cannot share.")
        if self.critic_warmup_steps and self.weight_decay and self.deepspeed_plugin is not None:
            raise ValueError("Under DeepSpeed, weight_decay would move the policy during critic_warmup_steps.")
        if self.use_vllm and self.vllm_mode == "colocate" and will_shard(self):
            raise ValueError("A colocated vLLM does not work with ZeRO-3 or FSDP. Use vllm_mode='server'.")
        self._warn_of_what_has_no_effect()

    @property
    def minibatch_size(self) -> int:
        """The episodes in one optimiser step, over all processes."""
        return self.per_device_train_batch_size * self.gradient_accumulation_steps * self.world_size

    def update_rules(self) -> UpdateRules:
        return UpdateRules()

    @classmethod
    def _refused_settings(cls) -> dict[str, Any]:
        """Those that can only be left at their defaults, which are given."""
        return {setting.name: setting.default for setting in fields(cls) if setting.name in _UNSUPPORTED}

    def to_dict(self) -> dict[str, Any]:
        """Trackers write this down."""
        return {name: without_secrets(x) if isinstance(x, str) else x for name, x in super().to_dict().items()}

    def _fill_in_defaults(self) -> None:
        """Those that depend on another setting. Under grpo and rloo they are TRL's."""
        self.vllm_mode = self.vllm_mode or ("server" if self.vllm_server_base_url else "colocate")
        if self.scale_rewards is None:
            self.scale_rewards = "group" if self.advantage_estimator == "grpo" else "none"
        elif isinstance(self.scale_rewards, bool):
            self.scale_rewards = "group" if self.scale_rewards else "none"
        if self.whiten_advantages is None:
            self.whiten_advantages = self.advantage_estimator == "gae"

    def _reads_a_metric(self) -> bool:
        """Left to itself `Trainer` would take the loss, which says nothing of how well a policy does."""
        has_plateau_scheduler = self.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy")
        return has_plateau_scheduler or self.load_best_model_at_end or self.save_strategy == "best"

    def _check_groups(self) -> None:
        if self.num_rollouts % self.num_generations:
            raise ValueError(
                f"num_rollouts is {self.num_rollouts}, which is no multiple of num_generations={self.num_generations}. "
                "It counts completions, and a group must be whole."
            )
        for name, lone in (("advantage_estimator", ("grpo", "rloo")), ("scale_rewards", ("group",))):
            if self.num_generations == 1 and getattr(self, name) in lone:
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

    def _warn_of_what_has_no_effect(self) -> None:
        no_critic = {} if self.advantage_estimator == "gae" else {"only gae has a critic": _CRITICS_OWN}
        defaults: dict[str, Any] = {setting.name: setting.default for setting in fields(self)}
        defaults["include_for_metrics"] = []
        for reason, names in (_NO_EFFECT | no_critic).items():
            for name in names:
                if getattr(self, name) != defaults[name] and self.should_log:
                    logger.warning(f"{name} has no effect here: {reason}.")

    def _check_values(self) -> None:
        for setting in fields(PPOConfig):
            if (name := setting.name) == "num_rollouts" and name not in vars(self):  # a subclass derives it, later
                continue
            value, choices = getattr(self, name), setting.metadata.get("choices")
            kind = None if value is None and setting.default is None else _KINDS.get(setting) or _INHERITED.get(name)
            if kind and not (isinstance(value, int | float) and kind.holds(value)):
                raise ValueError(f"{name} is {value!r}; it must be {kind.expected}.")
            if name in PPOConfig.__annotations__ and choices and value not in choices:
                raise ValueError(f"{name} is {value!r}; expected one of {', '.join(choices)}.")
        weights = () if self.reward_weights is None else self.reward_weights
        if not all(hasattr(weight, "__float__") and abs(weight) < 1e18 for weight in weights):
            raise ValueError(f"reward_weights is {self.reward_weights!r}; each must be a finite number.")
        if self.stop_strings is not None and not all(isinstance(text, str) and text for text in self.stop_strings):
            raise ValueError(f"stop_strings is {self.stop_strings!r}; expected a list of strings, none of them empty.")
        if self.kl_target is not None and (self.kl_coef == 0 or 0.2 * (self.num_rollouts or 32) >= self.kl_horizon):
            raise ValueError(
                "kl_target needs a kl_coef above 0, and a kl_horizon above a fifth of num_rollouts. "
                "For a fixed kl_coef, set kl_target to None."
            )
        for name, reason in _UNSUPPORTED.items():
            if getattr(self, name):
                raise ValueError(f"{name} does not work with PPO: {reason}.")


def loading_kwargs(args: PPOConfig) -> dict[str, Any]:
    given = cast(dict[str, Any], args.model_init_kwargs or {})
    own = {name.removeprefix("torch_"): value for name, value in given.items() if value is not None}
    return ({"trust_remote_code": True} if args.trust_remote_code else {}) | own


def built_in_settings(args: PPOConfig) -> dict[str, Any]:
    """The settings that a trainer reads once, as it is made."""
    inherited = {setting.name for setting in fields(TrainingArguments)} - _INHERITED.keys()
    names = {setting.name for setting in fields(args)} - inherited - _READ_AT_EACH_USE
    return {name: copy.copy(getattr(args, name)) for name in names - {"model_init_kwargs"}}
