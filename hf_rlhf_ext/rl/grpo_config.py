"""TRL's `GRPOConfig`, as settings of our loop."""

from dataclasses import dataclass

import trl

from .config import PPOConfig
from .rules import UpdateRules
from .settings import setting
from .trl_config import TRLConfig, as_in_ppo_config


@dataclass(kw_only=True)
class GRPOConfig(TRLConfig, trl.GRPOConfig, PPOConfig):
    """The fields and defaults of `trl.GRPOConfig`, and those of `PPOConfig` besides. See docs/grpo.md."""

    _trl_class = trl.GRPOConfig

    advantage_estimator: str = setting(
        "grpo", "Compare a completion with its whole group (grpo), or with the others in it (rloo).", ["grpo", "rloo"]
    )
    kl_coef: float = setting(0.0, "A KL penalty in the rewards, as in PPO. beta is a KL term in the loss instead.")
    loss_type: str = as_in_ppo_config("loss_type")
    vllm_importance_sampling_mode: str = as_in_ppo_config("vllm_importance_sampling_mode")

    def update_rules(self) -> UpdateRules:
        """TRL's update."""
        return UpdateRules(
            kl_loss_coef=self.beta,
            corrects_kl_bias=self.use_bias_correction_kl,
            divides_by_rollout_mean=True,
            entropy_by_micro_batch=True,
            reshuffles=False,
            completes_last_rollout=False,
            trl_metrics=True,
        )
