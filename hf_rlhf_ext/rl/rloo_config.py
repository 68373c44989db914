"""TRL's `RLOOConfig`, as settings of our loop."""

from dataclasses import dataclass
from typing import Any, ClassVar

import trl

from .config import PPOConfig
from .losses import LOSS_TYPES
from .rules import UpdateRules
from .settings import setting
from .trl_config import TRLConfig


@dataclass(kw_only=True)
class RLOOConfig(TRLConfig, trl.RLOOConfig, PPOConfig):
    """The fields and defaults of `trl.RLOOConfig`, and those of `PPOConfig` besides. See docs/grpo.md."""

    _trl_class = trl.RLOOConfig

    advantage_estimator: str = setting("rloo", "Compare a completion with the others in its group.", ["rloo"])
    loss_type: str = setting("rloo", "The policy loss. docs/ppo.md describes each.", list(LOSS_TYPES))

    # Under RLOO, TRL's `beta` is a penalty in the rewards, which the loop calls `kl_coef`.
    kl_coef: ClassVar[Any] = property(lambda self: self.beta)  # type: ignore[misc]

    def update_rules(self) -> UpdateRules:
        """TRL's update."""
        return UpdateRules(reshuffles=False, completes_last_rollout=False, trl_metrics=True)

    def _check_supported(self) -> None:
        super()._check_supported()
        limits = self.reward_clip_range
        if limits and not (len(limits) == 2 and limits[0] <= limits[1]):
            raise ValueError(f"reward_clip_range is {limits!r}; expected the lowest reward and then the highest.")
