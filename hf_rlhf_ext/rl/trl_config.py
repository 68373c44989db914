"""What makes one of TRL's configs a config of our loop. `GRPOConfig` and `RLOOConfig` share it."""

from dataclasses import MISSING, dataclass, field, fields
from typing import TYPE_CHECKING, Any, ClassVar

from ..runtime.devices import fill_in_device
from .config import PPOConfig

HONOURED = (
    *("beta", "use_bias_correction_kl", "num_iterations", "epsilon", "generation_batch_size", "steps_per_generation"),
    *("normalize_advantages", "reward_clip_range", "vllm_server_host", "vllm_server_port"),
    *("vllm_importance_sampling_cap", "num_completions_to_print", "log_unique_prompts"),
)
"""TRL's settings that act here, beside those that `PPOConfig` has under the same name."""
NOT_NEEDED = (
    *("disable_dropout", "cast_lm_head_to_fp32", "pad_to_multiple_of", "cache_implementation", "log_multimodal"),
    "vllm_group_port",
)
"""TRL's settings that are accepted and have no effect. Dropout is always off, and logits are always float32."""

_OUR_SAMPLER = "Our own sampler already does continuous batching."
COUNTERPARTS = {
    "ds3_gather_for_generation": "For a model that does not fit one GPU, sample on a vLLM server.",
    "vllm_model_impl": "Start a vLLM server with `--model-impl`.",
    "vllm_structured_outputs_regex": "Reward the form, or constrain the sampling in a `rollout_func`.",
    "log_completions_hub_repo": "`log_completions` writes `output_dir/completions`, which `hf upload` can publish.",
    "use_transformers_continuous_batching": _OUR_SAMPLER,
    "transformers_continuous_batching_config": "`local_rollout_forward_batch_size` limits the sampler's batch.",
    "use_transformers_paged": _OUR_SAMPLER,
}
"""For each setting that steers one of TRL's own engines, the way to do the same here."""


def as_in_ppo_config(name: str) -> Any:
    """A field with `PPOConfig`'s default, help and choices, where TRL's would otherwise win."""
    declared = PPOConfig.__dataclass_fields__[name]
    return field(default=declared.default, metadata=declared.metadata)


@dataclass(kw_only=True)
class TRLConfig(PPOConfig if TYPE_CHECKING else object):  # type: ignore[misc]
    """Inherit from this, then from TRL's config, and then from `PPOConfig`.

    A setting of TRL's that the loop does not follow is refused unless it is at its default. So is any setting that a
    later TRL adds.
    """

    _trl_class: ClassVar[type]

    use_cpu: bool | None = as_in_ppo_config("use_cpu")
    bf16: bool | None = as_in_ppo_config("bf16")
    fp16: bool | None = as_in_ppo_config("fp16")
    ddp_find_unused_parameters: bool | None = as_in_ppo_config("ddp_find_unused_parameters")

    # The loop reads three settings that TRL has under other names. Here they are no fields, so that no setting has two.
    num_ppo_epochs: ClassVar[Any] = property(lambda self: self.num_iterations)
    cliprange: ClassVar[Any] = property(lambda self: self.epsilon)
    num_rollouts: ClassVar[Any] = property(lambda self: self._completions_per_rollout())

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

    def _check_supported(self) -> None:
        """Refuse, by its name, any setting of TRL's that the loop does not follow."""
        if self.advantage_estimator == "gae":
            raise ValueError("advantage_estimator is 'gae', which needs a critic. Use PPOConfig and PPOTrainer.")
        if not self.beta >= 0:
            raise ValueError(f"beta is {self.beta!r}; it must be 0 or more.")
        for name, default in self._refused_settings().items():
            if getattr(self, name) != default:
                message = f"{name}={getattr(self, name)!r} is not supported here. Leave it at {default!r}."
                raise ValueError(f"{message} {COUNTERPARTS.get(name, '')}".strip())

    @classmethod
    def _refused_settings(cls) -> dict[str, Any]:
        """TRL's settings that the loop does not follow, with their defaults."""
        shared = {declared.name for declared in fields(PPOConfig)} - {"remove_unused_columns"}
        accepted = {*shared, *HONOURED, *NOT_NEEDED} - PPOConfig._refused_settings().keys()
        refused = {}
        for declared in fields(cls._trl_class):
            if declared.init and declared.name not in accepted:
                declared = cls.__dataclass_fields__[declared.name]  # this class may have another default
                make_default = declared.default_factory
                refused[declared.name] = declared.default if make_default is MISSING else make_default()
        return refused
