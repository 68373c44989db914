"""The recipe's default settings. docs/imdb.md gives the reasons for them."""

from argparse import Namespace
from typing import Any

from hf_rlhf_ext.scripting import RecipeArguments

DEFAULTS: dict[str, Any] = {
    "total_episodes": 4096,
    "num_rollouts": 32,
    "per_device_train_batch_size": 16,
    "num_ppo_epochs": 1,
    "num_layers_unfrozen": 5,
    "train_attention_only": True,
    "max_completion_length": 16,
    "temperature": 0.7,
    "learning_rate": 6e-4,
    "warmup_steps": 4,
    "adam_beta1": 0.8,
    "kl_coef": 0.25,
    "kl_target": 20.0,
    "kl_horizon": 900,
    "cliprange_reward": 6.0,
    "center_rewards": True,
    "lam": 0.9,
    "cliprange_value": 10.0,
    "logging_steps": 8,
    "save_steps": 64,
    "save_total_limit": 1,
}
AFTER_WARM_UP = {
    "total_episodes": 2048,
    "max_completion_length": 36,
    "temperature": 0.8,
    "missing_eos_penalty": 4.0,
    "cliprange_reward": None,
    "learning_rate": 4e-4,
    "kl_coef": 0.17,
    "kl_target": 15.0,
    "style_weight": 2.0,
    "sense_weight": 2.0,
}
FOR_POSITIVE_REWARD = {"total_episodes": 768, "kl_coef": 0.1, "kl_target": None}
FOR_LORA = {"learning_rate": 4e-3}


def defaults_for(given: Namespace) -> dict[str, Any]:
    """The defaults that depend on other settings. They replace those in `DEFAULTS`."""
    warms_up = given.warm_up
    if warms_up is None:
        warms_up = given.reward == "arc" and given.model_name_or_path == RecipeArguments.model_name_or_path
    defaults: dict[str, Any] = {"warm_up": warms_up}
    if warms_up:
        defaults |= AFTER_WARM_UP
    if given.reward == "positive":
        defaults |= FOR_POSITIVE_REWARD
    if given.use_peft:
        defaults |= FOR_LORA
    return defaults
