"""PPO, GRPO and RLOO with dense rewards, and loaders with exact loss masks, for Hugging Face `Trainer` and TRL."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .version import __version__ as __version__

if TYPE_CHECKING:
    from .collators.base import PromptCollator as PromptCollator
    from .collators.preference import DPOCollator as DPOCollator
    from .collators.sft import SFTCollator as SFTCollator
    from .collators.spans import SpanCollator as SpanCollator
    from .collators.value import StepCollator as StepCollator
    from .collators.value import ValueCollator as ValueCollator
    from .data.loading import load_rows as load_rows
    from .data.splitting import balance_difficulty as balance_difficulty
    from .data.splitting import split_rows as split_rows
    from .models.adapters import merge_adapter as merge_adapter
    from .models.loading import load_model as load_model
    from .rl.config import PPOConfig as PPOConfig
    from .rl.grpo import GRPOTrainer as GRPOTrainer
    from .rl.grpo_config import GRPOConfig as GRPOConfig
    from .rl.rloo import RLOOTrainer as RLOOTrainer
    from .rl.rloo_config import RLOOConfig as RLOOConfig
    from .rl.trainer import PPOTrainer as PPOTrainer
    from .trainers.dpo import DPOTrainer as DPOTrainer
    from .trainers.dpo_config import DPOConfig as DPOConfig
    from .trainers.value import ValueTrainer as ValueTrainer

# Names load on first use, so that reading a file does not wait for torch, nor a collator for TRL.
_MODULES = {
    "DPOCollator": "collators.preference",
    "DPOConfig": "trainers.dpo_config",
    "DPOTrainer": "trainers.dpo",
    "GRPOConfig": "rl.grpo_config",
    "GRPOTrainer": "rl.grpo",
    "PPOConfig": "rl.config",
    "PPOTrainer": "rl.trainer",
    "PromptCollator": "collators.base",
    "RLOOConfig": "rl.rloo_config",
    "RLOOTrainer": "rl.rloo",
    "SFTCollator": "collators.sft",
    "SpanCollator": "collators.spans",
    "StepCollator": "collators.value",
    "ValueCollator": "collators.value",
    "ValueTrainer": "trainers.value",
    "balance_difficulty": "data.splitting",
    "load_model": "models.loading",
    "load_rows": "data.loading",
    "merge_adapter": "models.adapters",
    "split_rows": "data.splitting",
}

__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
