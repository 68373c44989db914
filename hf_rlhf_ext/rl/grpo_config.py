"""TRL's `GRPOConfig`, as settings of our loop."""

from dataclasses import MISSING, dataclass, field, fields
from typing import Any, ClassVar

import trl

from ..runtime.devices import fill_in_device
from .config import PPOConfig
from .rules import UpdateRules

HONOURED = (
    *("beta", "use_bias_correction_kl", "num_iterations", "epsilon", "generation_batch_size", "steps_per_generation"),
    *("vllm_server_host", "vllm_server_port", "num_completions_to_print"),
)
"""TRL's settings that act here, beside those that `PPOConfig` has under the same name."""
NOT_NEEDED = ("disable_dropout", "pad_to_multiple_of", "cache_implementation", "log_multimodal", "vllm_group_port")
"""Those that have no bearing on our update or output, whatever their value. Dropout is always off."""
_TRLS = {setting.name for setting in fields(trl.GRPOConfig)}


@dataclass(kw_only=True)
class GRPOConfig(trl.GRPOConfig, PPOConfig):
    """The fields and defaults of `trl.GRPOConfig`, and `PPOConfig`'s besides. See docs/grpo.md.

    A setting of TRL's that the loop does not follow is refused unless it is at its default, and so is any that a later
    TRL adds.
    """

    advantage_estimator: str = field(default="grpo", metadata={"choices": ["grpo", "rloo"], "help": "The baseline."})
    kl_coef: float = field(default=0.0, metadata={"help": "A KL penalty in the rewards, where beta's is in the loss."})
    vllm_importance_sampling_mode: str = field(
        default="token_truncate", metadata=PPOConfig.__dataclass_fields__["vllm_importance_sampling_mode"].metadata
    )
    use_cpu: bool | None = field(default=None, metadata={"help": "By default, true where there is no accelerator."})
    fp16: bool | None = field(default=None, metadata=PPOConfig.__dataclass_fields__["fp16"].metadata)
    ddp_find_unused_parameters: bool | None = field(default=False, metadata={"help": "Every trained weight is used."})

    # No fields here, so that no setting has two names.
    num_ppo_epochs: ClassVar[Any] = property(lambda self: self.num_iterations)  # type: ignore[misc]
    cliprange: ClassVar[Any] = property(lambda self: self.epsilon)  # type: ignore[misc]
    num_rollouts: ClassVar[Any] = property(  # type: ignore[misc]
        lambda self: (
            self.generation_batch_size
            or self.per_device_train_batch_size
            * self.world_size
            * (self.steps_per_generation or self.gradient_accumulation_steps)
        )
    )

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
        followed = {x.name for x in fields(PPOConfig)} - {"remove_unused_columns", *PPOConfig._refused_settings()}
        return {
            setting.name: setting.default if setting.default_factory is MISSING else setting.default_factory()
            for setting in fields(cls)
            if setting.name not in {*followed, *HONOURED, *NOT_NEEDED} and setting.name in _TRLS and setting.init
        }
