"""TRL's `GRPOTrainer` on our loop. `GRPOConfig.update_rules` holds all in which its update differs from PPO's."""

import trl

from .grpo_config import GRPOConfig
from .trl_trainer import TRLTrainer


class GRPOTrainer(TRLTrainer):
    """Takes the arguments of `trl.GRPOTrainer`, in their order, and makes its updates. Rewards may also be dense.

    `TRLTrainer` and `PPOTrainer` describe the arguments, and docs/grpo.md the settings.

    Example:
        def brevity(completions, **columns):
            return [-len(completion) for completion in completions]

        GRPOTrainer("distilbert/distilgpt2", brevity, train_dataset=[{"prompt": "The film was"}]).train()
    """

    _config_class = GRPOConfig
    _trl_class = trl.GRPOTrainer
