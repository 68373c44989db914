"""PPO's settings."""

import math
from dataclasses import dataclass, field
from typing import Any

from transformers import TrainingArguments

from .devices import check_launch, fill_in_device


def _setting(default: Any, help: str, **limits: Any) -> Any:
    return field(default=default, metadata={"help": help, **limits})


_COUNTS = (
    "total_episodes",
    "num_rollouts",
    "num_ppo_epochs",
    "max_prompt_length",
    "max_completion_length",
    "local_rollout_forward_batch_size",
    "kl_horizon",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
)
_POSITIVE = ("temperature", "top_p", "kl_target", "cliprange", "cliprange_value", "cliprange_reward")
_NOT_NEGATIVE = (
    "top_k",
    "kl_coef",
    "vf_coef",
    "gamma",
    "lam",
    "learning_rate",
    "critic_learning_rate",
    "seed",
    "data_seed",
)
_AT_MOST_ONE = ("top_p", "gamma", "lam")
_UNSUPPORTED = {
    "auto_find_batch_size": "the minibatch's size is part of the algorithm",
    "neftune_noise_alpha": "noise would make the update's log-probs differ from the sampled ones",
    "use_liger_kernel": "PPO has its own fused loss",
    "torch_compile": "the model is steered by hooks that change with each call",
    "label_smoothing_factor": "PPO has no labels",
    "ddp_find_unused_parameters": "the critic's output is not the model's, so DDP would take it for unused",
    "parallelism_config": "only data parallelism, sharded or not, is supported",
}


@dataclass
class PPOConfig(TrainingArguments):
    """`TrainingArguments`, and PPO's own. See docs/ppo.md.

    A step is one update on one minibatch of `per_device_train_batch_size` × `gradient_accumulation_steps` × processes
    episodes. `max_steps` wins over `total_episodes`, and that over `num_train_epochs` passes through the prompts.
    """

    total_episodes: int | None = _setting(None, "Completions to train on, over all processes.")
    num_rollouts: int = _setting(32, "Completions sampled at a time, over all processes.")
    num_ppo_epochs: int = _setting(4, "Passes over each rollout.")
    num_layers_unfrozen: int | None = _setting(None, "Train only this many top blocks. None or -1 trains everything.")
    train_attention_only: bool = _setting(False, "Of the blocks that are trained, train only the attention.")

    max_prompt_length: int | None = _setting(None, "Longer prompts lose their start. By default, what the model fits.")
    max_completion_length: int = _setting(64, "Most tokens in a completion.")
    temperature: float = _setting(1.0, "Divides the logits, in sampling and in the loss alike.")
    top_k: int = _setting(0, "Sample among this many likeliest tokens. 0 is all.")
    top_p: float = _setting(1.0, "Sample among the likeliest tokens that make up this much probability.")
    stop_strings: list[str] | None = _setting(None, "A completion ends with the token that completes one of these.")
    local_rollout_forward_batch_size: int = _setting(64, "Most completions that a process samples together.")

    use_cuda_graphs: bool = _setting(
        False, "On a GPU, replay each decoding step as a CUDA graph, where the model allows."
    )

    reward_weights: list[float] | None = _setting(None, "One for each reward function. By default all 1.")
    cliprange_reward: float | None = _setting(None, "Keep each weighted score within plus and minus this.")
    center_rewards: bool = _setting(False, "Take from each completion's k-th score the rollout's mean k-th score.")
    scale_rewards: str = _setting(
        "none",
        "Divide scores by the standard deviation of all completions' totals so far, or of the first rollout's.",
        choices=["none", "running", "first"],
    )
    stop_credit_at_spans: bool = _setting(False, "Tokens answer for nothing that comes after the end of their span.")
    kl_coef: float = _setting(0.05, "Each token pays this times its log-prob less the reference's.")
    kl_target: float | None = _setting(None, "Steer kl_coef towards this many nats a completion. None keeps it fixed.")
    kl_horizon: int = _setting(10_000, "Episodes over which a steered kl_coef changes by about a fifth at most.")

    gamma: float = _setting(1.0, "Discount for each token.")
    lam: float = _setting(0.95, "GAE's lambda.")
    whiten_advantages: bool = _setting(True, "Give each rollout's advantages mean 0 and variance 1.")
    cliprange: float = _setting(0.2, "How far from 1 the ratio of probabilities may move for a gain.")
    cliprange_value: float = _setting(0.2, "How far a value may move for a gain.")
    vf_coef: float = _setting(0.1, "Weight of the value loss.")
    critic_learning_rate: float = _setting(3e-3, "For the value head. It follows the same schedule.")
    detach_critic: bool = _setting(True, "Let the value loss train the value head alone, and not the model under it.")

    metric_for_best_model: str | None = _setting(None, "For load_best_model_at_end. By default, the reward.")
    learning_rate: float = _setting(1e-5, "For AdamW.")
    logging_steps: float = _setting(10, "Steps between logs, or a share of all steps if below 1.")
    use_cpu: bool | None = _setting(None, "By default, true where there is no accelerator.")
    bf16: bool | None = _setting(None, "Mixed precision in bfloat16. By default, true on a GPU that has it.")
    ddp_find_unused_parameters: bool | None = _setting(False, "For DDP. Every trained weight is normally used.")

    def __post_init__(self) -> None:
        self.top_k = self.top_k or 0
        self._check_values()
        if isinstance(self.stop_strings, str):
            self.stop_strings = [self.stop_strings]
        if self.num_layers_unfrozen == -1:
            self.num_layers_unfrozen = None
        if self.metric_for_best_model is None and (self.load_best_model_at_end or self.save_strategy == "best"):
            self.metric_for_best_model = "reward"
        fill_in_device(self)
        super().__post_init__()
        if (self.activation_checkpointing_kwargs or {}).get("use_reentrant"):
            raise ValueError("use_reentrant does not work with PPO: blocks above frozen ones would get no gradient.")
        # Trainer would wrap several visible GPUs in DataParallel, whose replicas do not see our hooks' results.
        self._n_gpu: int = min(self.n_gpu, 1)
        check_launch(self)
        if self.num_rollouts % self.world_size:
            raise ValueError(f"num_rollouts is {self.num_rollouts}, which {self.world_size} processes cannot share.")

    def _check_values(self) -> None:
        rules = [
            (_COUNTS, lambda value: isinstance(value, int) and value >= 1, "a whole number, 1 or more"),
            (_POSITIVE, lambda value: value > 0, "above 0"),
            (_NOT_NEGATIVE, lambda value: 0 <= value < math.inf, "0 or more"),
            (["top_k"], lambda value: isinstance(value, int), "a whole number"),
            (_AT_MOST_ONE, lambda value: value <= 1, "1 or less"),
            (["num_layers_unfrozen"], lambda value: value >= 1 or value == -1, "1 or more, or -1 for all"),
        ]
        for names, holds, expected in rules:
            for name in names:
                value = getattr(self, name)
                if value is None and getattr(PPOConfig, name) is None:
                    continue
                if not isinstance(value, int | float) or not holds(value):
                    raise ValueError(f"{name} is {value!r}; it must be {expected}.")
        if self.scale_rewards not in ("none", "running", "first"):
            raise ValueError(f'scale_rewards is {self.scale_rewards!r}; expected "none", "running" or "first".')
        if self.stop_strings is not None and not all(isinstance(text, str) and text for text in self.stop_strings):
            raise ValueError(f"stop_strings is {self.stop_strings!r}; expected a list of strings, none of them empty.")
        if self.kl_target is not None and (self.kl_coef == 0 or 0.2 * self.num_rollouts >= self.kl_horizon):
            raise ValueError(
                "kl_target needs a kl_coef above 0, and a kl_horizon above a fifth of num_rollouts. "
                "For a fixed kl_coef, set kl_target to None."
            )
        for name, reason in _UNSUPPORTED.items():
            if getattr(self, name):
                raise ValueError(f"{name} does not work with PPO: {reason}.")
