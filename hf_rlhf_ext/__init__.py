"""PPO, GRPO and RLOO with dense rewards, and loaders with exact loss masks, for Hugging Face `Trainer` and TRL."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .collators.preference import DPOCollator
    from .collators.prompt import PromptCollator
    from .collators.stepwise import StepCollator
    from .collators.supervised import SFTCollator
    from .collators.value import ValueCollator
    from .data.loading import load_rows
    from .data.mixing import balance_difficulty, split_rows
    from .models.loading import load_model
    from .models.merging import merge_adapter
    from .trainers.dpo import DPOTrainer
    from .trainers.dpo_config import DPOConfig
    from .trainers.ppo import PPOTrainer
    from .trainers.ppo_config import PPOConfig
    from .trainers.value import ValueTrainer

# Names load on first use, so that reading a file does not wait for torch, nor a collator for TRL.
_MODULES = {
    "DPOCollator": "collators.preference",
    "DPOConfig": "trainers.dpo_config",
    "DPOTrainer": "trainers.dpo",
    "PPOConfig": "trainers.ppo_config",
    "PPOTrainer": "trainers.ppo",
    "PromptCollator": "collators.prompt",
    "SFTCollator": "collators.supervised",
    "StepCollator": "collators.stepwise",
    "ValueCollator": "collators.value",
    "ValueTrainer": "trainers.value",
    "balance_difficulty": "data.mixing",
    "load_model": "models.loading",
    "load_rows": "data.loading",
    "merge_adapter": "models.merging",
    "split_rows": "data.mixing",
}

__all__ = [
    "DPOCollator",
    "DPOConfig",
    "DPOTrainer",
    "PPOConfig",
    "PPOTrainer",
    "PromptCollator",
    "SFTCollator",
    "StepCollator",
    "ValueCollator",
    "ValueTrainer",
    "balance_difficulty",
    "load_model",
    "load_rows",
    "merge_adapter",
    "split_rows",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
