"""`PPOTrainer` with the arguments and attributes of TRL's RL trainers. `GRPOTrainer` and `RLOOTrainer` build on it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from accelerate.utils import is_peft_model
from datasets import IterableDataset
from peft import PeftConfig
from transformers import GenerationConfig, PreTrainedTokenizerBase, TrainerCallback
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..records import Model, Rows
from ..rewards.protocol import RewardFunction
from ..rollout import Episodes, Prompts, Rewards
from ..runtime.checkpoints import read_marker
from ..runtime.processes import failing_together
from ..runtime.resuming import check_can_resume, describe_run, fixed_rows_and_model
from . import trl_names
from .config import PPOConfig, loading_kwargs
from .setup import EnvironmentFactory, Optimizers, RewardSource, RolloutFunction
from .state import has_loop_state
from .trainer import PPOTrainer
from .trl_config import TRLConfig


def _from_config(name: str, otherwise: str | None = None) -> Any:
    """An attribute that reads and writes the setting `name`. Where that is None, it reads the setting `otherwise`."""

    def read(trainer: PPOTrainer) -> Any:
        value = getattr(trainer.args, name)
        return getattr(trainer.args, otherwise) if value is None and otherwise else value

    return property(read, lambda trainer, value: setattr(trainer.args, name, value))


class TRLTrainer(PPOTrainer):
    """Takes the arguments of TRL's trainers, in their order.

    Args:
        quantization_config: Loads a model that is given by name with quantised weights. It needs `peft_config`.

    `PPOTrainer` describes the other arguments.
    """

    _config_class: ClassVar[type[TRLConfig]]
    _trl_class: ClassVar[type]

    def __init__(
        self,
        model: str | Model,
        reward_funcs: RewardSource | Sequence[RewardSource] | None = None,
        args: TRLConfig | None = None,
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
        self._check_overrides()
        config_class = self._config_class
        if args is None:
            name = model if isinstance(model, str | Path) else model.config.name_or_path
            args = config_class(f"{Path(name).name}-{config_class.__name__.removesuffix('Config')}")
        if not isinstance(args, config_class):
            given = f"{type(args).__module__}.{type(args).__name__}"
            raise TypeError(f"args is a {given}; import {config_class.__name__} from hf_rlhf_ext.")
        args._check_supported()  # a setting may have been changed since the config was made
        self._quantization_config = quantization_config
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
        self._tools = list(tools or ())
        self._rollout_func = rollout_func
        self.reward_weights = torch.tensor(self.reward_manager.weights, dtype=torch.float64)
        """A callback may replace this or change it in place, from the next rollout on."""
        self._first_generation_settings = self._generation_config.to_dict()

    def _own_copy(self, args: PPOConfig) -> PPOConfig:
        args = super()._own_copy(args)
        if self._quantization_config is not None:
            if "quantization_config" in loading_kwargs(args):
                raise ValueError("quantization_config is given twice: leave it out of model_init_kwargs.")
            args.model_init_kwargs = loading_kwargs(args) | {"quantization_config": self._quantization_config}
        return args

    def compute_rewards(self, prompts: Prompts, episodes: Episodes) -> Rewards:
        weights = [float(weight) for weight in self.reward_weights]
        if len(weights) != len(self.reward_funcs):
            raise ValueError(f"reward_weights has {len(weights)} entries for {len(self.reward_funcs)} functions.")
        self.reward_manager.weights = weights
        return super().compute_rewards(prompts, episodes)

    def _check_settings(self) -> None:
        super()._check_settings()
        self._check_overrides()
        if self._generation_config.to_dict() != self._first_generation_settings:
            raise ValueError(
                "trainer.generation_config was changed, but the trainer is built on it. Set the config's "
                "temperature, top_p and the like before the trainer is made."
            )

    def _check_overrides(self) -> None:
        our_class = next(kind for kind in type(self).__mro__ if "_trl_class" in vars(kind))
        trl_names.check_overrides(self, our_class, self._trl_class)

    # Resuming a run that TRL's trainer began under `train_and_save`, as `rl_math` did in checkpoint formats 1 to 3.

    def _describe_run(self, checkpoint: Path | None) -> dict[str, Any]:
        if checkpoint is None or has_loop_state(checkpoint):
            return super()._describe_run(checkpoint)
        with failing_together():
            if self.args.should_save:  # Its marker describes the rows and the model as any plain trainer's does.
                fixed = read_marker(checkpoint)["fixed"] | fixed_rows_and_model(self)
                check_can_resume(describe_run(self, fixed), checkpoint)
        return super()._describe_run(None)

    def _restore(self, folder: Path) -> None:
        if has_loop_state(folder):
            super()._restore(folder)
        else:
            self._checkpoint.restore_from_step(folder)

    # TRL's attributes. Those in `trl_names.SETTINGS` are added below the class.

    epsilon_low = _from_config("epsilon")
    epsilon_high = _from_config("epsilon_high", otherwise="epsilon")
    num_generations_eval = _from_config("num_generations_eval", otherwise="num_generations")

    @property
    def entropy_coef(self) -> float:
        return self.entropy_bonus.coef

    @entropy_coef.setter
    def entropy_coef(self, value: float) -> None:
        self.args.entropy_coef = value
        self.entropy_bonus.state = replace(self.entropy_bonus.state, coef=value)

    @property
    def reward_funcs(self) -> list[RewardFunction]:
        return self.reward_manager.functions

    @property
    def reward_func_names(self) -> list[str]:
        return list(self.reward_manager.names)

    @property
    def reward_processing_classes(self) -> list[PreTrainedTokenizerBase | None]:
        return [getattr(function, "tokenizer", None) for function in self.reward_funcs]

    @property
    def ref_model(self) -> Model | None:
        """The reference as a model of its own. As in TRL, it is None with no KL term, and under an adapter."""
        if self.reference.ref_policy is not None:
            return self.reference.ref_policy.model
        if not self.args.beta or is_peft_model(self.policy.model):
            return None
        return self.reference.as_model()

    @property
    def generation_config(self) -> GenerationConfig:
        return self._generation_config

    @property
    def eos_token_ids(self) -> list[int]:
        return list(self._generation_config.eos_token_id or ())

    @property
    def router_aux_loss_coef(self) -> float:
        return self._aux_loss_coef

    @property
    def aux_loss_enabled(self) -> bool:
        return self._aux_loss_coef > 0

    @property
    def tools(self) -> list[Callable[..., object]]:
        return list(self._tools)

    @property
    def rollout_func(self) -> RolloutFunction | None:
        return self._rollout_func

    def __getattr__(self, name: str) -> Any:
        """Python calls this only for a name that it has not found."""
        if name in trl_names.COUNTERPARTS:
            raise AttributeError(f"This is {trl_names.explanation(name)}")
        return object.__getattribute__(self, name)


for _name in trl_names.SETTINGS:
    setattr(TRLTrainer, _name, _from_config(_name))
