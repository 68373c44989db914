"""The methods and attributes of TRL's RL trainers, and what becomes of each here.

A script may read an attribute, set one, or override a method. Each of those must either work or be refused by name.
A contract test fails when TRL has a name that this file lacks.
"""

import inspect

from transformers import Trainer

SETTINGS = (
    *("beta", "chat_template_kwargs", "generation_kwargs", "importance_sampling_level", "log_completions"),
    *("log_multimodal", "log_unique_prompts", "loss_type", "mask_truncated_completions", "max_completion_length"),
    *("max_tool_calling_iterations", "min_p", "multi_objective_aggregation", "normalize_advantages"),
    *("num_completions_to_print", "num_generations", "num_iterations", "off_policy_mask_threshold"),
    *("pad_to_multiple_of", "repetition_penalty", "reward_clip_range", "scale_rewards", "shuffle_dataset"),
    *("temperature", "top_entropy_quantile", "top_k", "top_p", "use_adaptive_entropy", "use_vllm", "vllm_mode"),
    *("use_transformers_continuous_batching", "vllm_gpu_memory_utilization", "vllm_importance_sampling_clip_max"),
    *("vllm_importance_sampling_clip_min", "vllm_importance_sampling_correction", "vllm_importance_sampling_mode"),
    "vllm_tensor_parallel_size",
)
"""Attributes that TRL copies from its config. Here they read and write the config itself."""

CALLED_HERE_TOO = (
    *("__init__", "training_step", "compute_loss", "log", "create_model_card"),
    *("_save_checkpoint", "_load_optimizer_and_scheduler"),
)
"""TRL's methods that a subclass may override."""

_LOSS = "Override `policy_loss(logprobs, batch)`."
_REWARDS = "Override `compute_rewards(prompts, episodes)`."
_SAMPLING = "Pass a `rollout_func`."
_PROMPTS = "Prepare the dataset itself: with `shuffle_dataset=False`, its rows or its stream are taken in their order."
_EVALUATION = "Override `evaluate`, or pass `compute_metrics`."
_LOGGING = "A reward function can ask for the arguments `log_metric` and `log_extra`."
_ROLLOUT = "Override `compute_rewards` or `compute_advantages`, or pass a `rollout_func`."
_ENVIRONMENTS = "A reward function can ask for the argument `environments`."
_NOT_NEEDED = "Leave it out."
COUNTERPARTS = {
    **dict.fromkeys(["_compute_loss", "_get_per_token_logps_and_entropies", "get_high_entropy_mask"], _LOSS),
    **dict.fromkeys(["get_off_policy_mask", "get_gamma_weights"], _LOSS),
    "_calculate_rewards": _REWARDS,
    **dict.fromkeys(["_prepare_inputs", "_generate_and_score_completions"], _ROLLOUT),
    **dict.fromkeys(["_generate", "_generate_single_turn", "_tokenize_prompts", "vllm_generation"], _SAMPLING),
    **dict.fromkeys(["_tool_call_loop", "_get_tool_suffix_ids", "continuous_batching_config"], _SAMPLING),
    **dict.fromkeys(["get_train_dataloader", "_get_train_sampler", "_set_signature_columns_if_needed"], _PROMPTS),
    **dict.fromkeys(["get_eval_dataloader", "_get_eval_sampler", "prediction_step"], _EVALUATION),
    **dict.fromkeys(["_log_metric", "_log_completion_extra"], _LOGGING),
    **dict.fromkeys(["environments", "environment_factories"], _ENVIRONMENTS),
    **dict.fromkeys(["_send_telemetry", "async_loop_ready_event", "commit_scheduler"], _NOT_NEEDED),
    "_get_image_inputs": "Images are not supported.",
    "chat_template": "The tokenizer's own chat template is used.",
}
"""The methods that are never called here and the attributes that do not exist, each with the way to do the same."""


def methods_of(trl_class: type) -> set[str]:
    """The methods that TRL defines for this trainer, leaving out those that only `transformers.Trainer` does."""
    own_classes = [kind for kind in trl_class.__mro__ if kind not in Trainer.__mro__]
    return {name for kind in own_classes for name in vars(kind) if inspect.isroutine(getattr(kind, name))}


def check_overrides(trainer: Trainer, our_class: type, trl_class: type) -> None:
    """Raise if a subclass or the trainer object itself replaces a method of TRL's that our loop would never call."""
    users_classes = [kind for kind in type(trainer).__mro__ if kind not in our_class.__mro__]
    replaced = {name for owner in (trainer, *users_classes) for name in vars(owner)}
    unused = (methods_of(trl_class) | COUNTERPARTS.keys()) - set(CALLED_HERE_TOO)
    for name in sorted(replaced & unused):
        raise TypeError(f"{type(trainer).__name__} replaces {explanation(name)}")


def explanation(name: str) -> str:
    return f"TRL's `{name}`, which this trainer does not use. {COUNTERPARTS.get(name, _ROLLOUT)} See docs/algorithm.md."
