"""TRL's `GRPOConfig`, as settings of our loop."""

from dataclasses import MISSING, dataclass, field, fields
from typing import Any, ClassVar

import trl

from ..runtime.devices import fill_in_device
from .config import PPOConfig
from .rules import UpdateRules
from .settings import setting

HONOURED = (
    *("beta", "use_bias_correction_kl", "num_iterations", "epsilon", "generation_batch_size", "steps_per_generation"),
    *("vllm_server_host", "vllm_server_port", "num_completions_to_print"),
)
"""TRL's settings that act here, beside those that `PPOConfig` has under the same name."""
NOT_NEEDED = ("disable_dropout", "pad_to_multiple_of", "cache_implementation", "log_multimodal", "vllm_group_port")
"""TRL's settings that are accepted and have no effect, whatever their value. Dropout, for one, is always off."""


def _as_in_ppo_config(name: str) -> Any:
    """A field with `PPOConfig`'s default, help and choices, where TRL's would otherwise win."""
    declared = PPOConfig.__dataclass_fields__[name]
    return field(default=declared.default, metadata=declared.metadata)


@dataclass(kw_only=True)
class GRPOConfig(trl.GRPOConfig, PPOConfig):
    """The fields and defaults of `trl.GRPOConfig`, and those of `PPOConfig` besides. See docs/grpo.md.

    A setting of TRL's that the loop does not follow is refused unless it is at its default. So is any setting that a
    later TRL adds.
    """

    advantage_estimator: str = setting(
        "grpo", "Compare a completion with its whole group (grpo), or with the others in it (rloo).", ["grpo", "rloo"]
    )
    kl_coef: float = setting(0.0, "A KL penalty in the rewards, as in PPO. beta is a KL term in the loss instead.")
    loss_type: str = _as_in_ppo_config("loss_type")
    vllm_importance_sampling_mode: str = _as_in_ppo_config("vllm_importance_sampling_mode")
    use_cpu: bool | None = _as_in_ppo_config("use_cpu")
    fp16: bool | None = _as_in_ppo_config("fp16")
    ddp_find_unused_parameters: bool | None = _as_in_ppo_config("ddp_find_unused_parameters")

    # The loop reads three settings that TRL has under other names. Here they are no fields, so that no setting has two.
    num_ppo_epochs: ClassVar[Any] = property(lambda self: self.num_iterations)  # type: ignore[misc]
    cliprange: ClassVar[Any] = property(lambda self: self.epsilon)  # type: ignore[misc]
    num_rollouts: ClassVar[Any] = property(lambda self: self._completions_per_rollout())  # type: ignore[misc]

    def _completions_per_rollout(self) -> int:
        if self.generation_batch_size:
            return self.generation_batch_size
        micro_batches = self.steps_per_generation or self.gradient_accumulation_steps
        return self.per_device_train_batch_size * self.world_size * micro_batches

    def __post_init__(self) -> None:
        self._check_supported()
        fill_in_device(self)
        if self.use_vllm and self.vllm_mode == "server" and not self.vllm_server_base_url:
            host = "127.0.0.1" if self.vllm_server_host == "0.0.0.0" else self.vllm_server_host
            self.vllm_server_base_url: str | None = f"http://{host}:{self.vllm_server_port}"
        super().__post_init__()
        if self.steps_per_generation % self.gradient_accumulation_steps:
            raise ValueError(
                f"steps_per_generation is {self.steps_per_generation} (generation_batch_size={self.num_rollouts}), and "
                f"must be a multiple of gradient_accumulation_steps={self.gradient_accumulation_steps}: a step trains "
                "on one rollout."
            )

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

    def _check_supported(self) -> None:
        """Refuse, by its name, any setting of TRL's that the loop does not follow."""
        if self.advantage_estimator == "gae":
            raise ValueError("advantage_estimator is 'gae', which needs a critic. Use PPOConfig and PPOTrainer.")
        if not self.beta >= 0:
            raise ValueError(f"beta is {self.beta!r}; it must be 0 or more.")
        for name, default in self._refused_settings().items():
            if getattr(self, name) != default:
                raise ValueError(f"{name}={getattr(self, name)!r} is not supported here. Leave it at {default!r}.")

    @classmethod
    def _refused_settings(cls) -> dict[str, Any]:
        """TRL's settings that the loop does not follow, with their defaults."""
        shared = {declared.name for declared in fields(PPOConfig)} - {"remove_unused_columns"}
        accepted = {*shared, *HONOURED, *NOT_NEEDED} - PPOConfig._refused_settings().keys()
        refused = {}
        for declared in fields(trl.GRPOConfig):
            if declared.init and declared.name not in accepted:
                declared = cls.__dataclass_fields__[declared.name]  # this class may have another default
                make_default = declared.default_factory
                refused[declared.name] = declared.default if make_default is MISSING else make_default()
        return refused
