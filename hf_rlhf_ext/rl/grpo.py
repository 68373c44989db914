"""TRL's `GRPOTrainer` on our loop. `GRPOConfig.update_rules` holds all in which its update differs from PPO's."""

import copy
from collections.abc import Callable, Sequence
from pathlib import Path

from datasets import IterableDataset
from peft import PeftConfig
from transformers import PreTrainedTokenizerBase, TrainerCallback
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..records import Model, Rows
from .config import loading_kwargs
from .grpo_config import GRPOConfig
from .setup import EnvironmentFactory, Optimizers, RewardSource, RolloutFunction
from .trainer import PPOTrainer


class GRPOTrainer(PPOTrainer):
    """Takes the arguments of `trl.GRPOTrainer`, in their order, and makes its updates. Rewards may also be dense.

    Args:
        quantization_config: Loads a model that is given by name with quantised weights. It needs `peft_config`.

    `PPOTrainer` describes the other arguments, and docs/grpo.md the settings.

    Example:
        def brevity(completions, **columns):
            return [-len(completion) for completion in completions]

        GRPOTrainer("distilbert/distilgpt2", brevity, train_dataset=[{"prompt": "The film was"}]).train()
    """

    def __init__(
        self,
        model: str | Model,
        reward_funcs: RewardSource | Sequence[RewardSource] | None = None,
        args: GRPOConfig | None = None,
        train_dataset: Rows | IterableDataset | None = None,
        eval_dataset: Rows | dict[str, Rows] | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        reward_processing_classes: PreTrainedTokenizerBase | Sequence[PreTrainedTokenizerBase | None] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: Optimizers = (None, None),
        quantization_config: QuantizationConfigMixin | None = None,
        peft_config: PeftConfig | None = None,
        tools: Sequence[Callable[..., object]] | None = None,
        rollout_func: RolloutFunction | None = None,
        environment_factory: EnvironmentFactory | None = None,
        *,
        compute_metrics: Callable[..., dict[str, float]] | None = None,
        ref_model: str | Model | None = None,
        text_environment: EnvironmentFactory | None = None,
    ) -> None:
        if args is None:
            name = model if isinstance(model, str | Path) else model.config.name_or_path
            args = GRPOConfig(f"{Path(name).name}-GRPO")
        if not isinstance(args, GRPOConfig):
            raise TypeError(
                f"args is a {type(args).__module__}.{type(args).__name__}; import GRPOConfig from hf_rlhf_ext."
            )
        args = copy.copy(args)
        args._check_supported()  # a setting may have been changed since the config was made
        if quantization_config is not None:
            if "quantization_config" in loading_kwargs(args):
                raise ValueError("quantization_config is given twice: leave it out of model_init_kwargs.")
            args.model_init_kwargs = loading_kwargs(args) | {"quantization_config": quantization_config}
        super().__init__(
            model,
            reward_funcs,
            args,
            train_dataset,
            eval_dataset,
            processing_class,
            reward_processing_classes=reward_processing_classes,
            compute_metrics=compute_metrics,
            callbacks=callbacks,
            optimizers=optimizers,
            peft_config=peft_config,
            ref_model=ref_model,
            tools=tools,
            environment_factory=environment_factory,
            text_environment=text_environment,
            rollout_func=rollout_func,
        )
