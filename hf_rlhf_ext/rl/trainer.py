"""The RL loop as a `transformers.Trainer`.

An iteration, in the order of this file:

1. `get_batch_samples` is asked for a step's micro-batches. If the last rollout is used up, it samples a new one.
2. `collect_rollout` samples completions, scores them (`compute_rewards`) and finds advantages (`compute_advantages`).
3. `compute_loss` turns each micro-batch into a loss, through `policy_loss`. `Trainer` then takes the optimiser step.

The rest of the class is what `Trainer` needs in order to evaluate, log, save and resume such a loop.
"""

import copy
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from accelerate.utils import AutocastKwargs
from datasets import IterableDataset
from peft import PeftConfig
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import EarlyStoppingCallback, PreTrainedTokenizerBase, Trainer, TrainerCallback, TrainerState
from transformers.trainer_utils import TrainOutput, speed_metrics

from ..models.critic import HeadCritic, SeparateHead
from ..models.layers import causal_lm, dropout_restored, swapped_attributes, switch_dropout_off
from ..models.lm_head import EntropyCoef
from ..models.predictor import Prediction
from ..models.sharding import gather_weights, is_sharded
from ..records import Model, Rows
from ..rollout import Episodes, Evaluation, Prompts, Rewards, Rollout, RolloutSource
from ..runtime.devices import without_cudnn_attention
from ..runtime.footprint import Workload
from ..runtime.given_config import GivenConfig
from ..runtime.mixin import SafeTrainerMixin
from ..runtime.model_card import Method
from ..runtime.processes import all_reduce_sum, failing_together
from ..runtime.resuming import description_of_model, description_of_trained
from ..runtime.zero_migration import holds_value_head, without_value_head
from ..statistics import explained_variance
from ..terminal import printable
from . import setup
from .advantages import AdvantageEstimator
from .config import PPOConfig, built_in_settings
from .entropy import EntropyBonus, highest_entropy
from .importance import importance_correction
from .losses import LOSS_TYPES, StepSize, is_token_by_token, kl_losses, micro_batch_weight, token_losses
from .metrics import Logs, Metrics, TRLMetrics
from .minibatches import Minibatches
from .prompts import PromptEncoder, check_has_prompts
from .refill import refilled
from .reporting import (
    ReportCallback,
    describe_method,
    in_dataset_order,
    readable,
    show_rewards_in_notebook,
    users_metrics,
)
from .sampling import build_generation_config, build_sampler, check_sampling, without_length_limit
from .schedule import Schedule
from .setup import EnvironmentFactory, Optimizers, RewardSource, RolloutFunction
from .source import PromptSource, open_stream
from .state import RLCheckpoint, fixed_settings
from .streams import as_rows
from .unscored import UnscoredRunCheck
from .workload import longest_prompt, other_model_bytes, rl_workload

_LEAST_ROLLOUTS_BETWEEN_KLS = 8
"""With no KL term, the reference runs only for the logs, and no more often than this."""


class PPOTrainer(SafeTrainerMixin, Trainer):
    """Trains a causal language model on rewards for whole completions, their tokens or their spans.

    Args:
        model: A Hub id, a folder, or a model.
        reward_funcs: One reward or a list of them: functions as in docs/rewards.md, reward models, or their names.
        train_dataset: Rows with a `prompt`, as text or messages, or a stream of them. Other columns go to the rewards.
        compute_metrics: Called like a reward function, on all completions of an evaluation. It returns a dict.
        peft_config: Train this adapter in place of the model's weights.
        value_model: A critic in place of a value head on `model`: a reward model or a language model, or its name.
        ref_model: The reference for the KL penalty, or its name. By default, `model` as it is now.
        tools, environment_factory, rollout_func: As in TRL's `GRPOTrainer`. See docs/agents.md.
        text_environment: Makes an object with GEM's `reset(seed)` and `step(text)`. It needs no dataset or reward.

    The other arguments are `Trainer`'s. docs/algorithm.md says which methods a subclass may override.

    Example:
        def brevity(completion_texts, **columns):
            return [-len(text) for text in completion_texts]

        PPOTrainer("distilbert/distilgpt2", brevity, PPOConfig("runs/brief"), [{"prompt": "The film was"}]).train()
    """

    args: PPOConfig
    rollout: Rollout | None
    """This process's part of the rollout that is being trained on. None before the first."""

    def __init__(
        self,
        model: str | Model,
        reward_funcs: RewardSource | Sequence[RewardSource] | None = None,
        args: PPOConfig | None = None,
        train_dataset: Rows | IterableDataset | None = None,
        eval_dataset: Rows | dict[str, Rows] | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        *,
        reward_processing_classes: PreTrainedTokenizerBase | Sequence[PreTrainedTokenizerBase | None] | None = None,
        compute_metrics: Callable[..., dict[str, float]] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: Optimizers = (None, None),
        peft_config: PeftConfig | None = None,
        value_model: str | Model | None = None,
        ref_model: str | Model | None = None,
        tools: Sequence[Callable[..., object]] | None = None,
        environment_factory: EnvironmentFactory | None = None,
        text_environment: EnvironmentFactory | None = None,
        rollout_func: RolloutFunction | None = None,
    ) -> None:
        # 1. Check all that needs no model, so that a mistake shows before anything is downloaded.
        args = PPOConfig() if args is None else args
        if not isinstance(args, PPOConfig):
            raise TypeError(f"args is a {type(args).__name__}; expected hf_rlhf_ext.PPOConfig.")
        self._given_args = GivenConfig(args)
        args = self._own_copy(args)
        environments = setup.build_environments(tools, environment_factory, text_environment, args)
        setup.check_arguments_fit(args, environments, rollout_func, optimizers, peft_config)
        check_sampling(args)
        self._environments = environments
        self._has_rollout_func = rollout_func is not None
        self._rules = args.update_rules()
        self._schedule = Schedule.from_config(args)

        train_dataset = setup.with_prompts(train_dataset, environments, args)
        if eval_dataset is not None:
            eval_dataset = setup.with_prompts(as_rows(eval_dataset), environments, args)
        stream = open_stream(train_dataset, args, self._schedule)
        train_rows = train_dataset if stream is None else stream.block
        datasets = {"train_dataset": train_rows, **_by_name(eval_dataset, "eval_dataset")}
        for name, rows in datasets.items():
            check_has_prompts(rows, name)
        functions = setup.load_reward_functions(
            reward_funcs, reward_processing_classes, args, datasets.values(), environments, self._has_rollout_func
        )

        # 2. Load the models, and encode the prompts.
        model, tokenizer = setup.load_policy_model(model, processing_class, peft_config, args)
        critic_model = None if value_model is None else setup.load_value_model(value_model, model, tokenizer, args)
        reference_model = None if ref_model is None else setup.load_ref_model(ref_model, model, tokenizer, args)
        prompt_limit = setup.prompt_limit([model, critic_model, reference_model], args)
        encoder = PromptEncoder(tokenizer, prompt_limit, cast(dict[str, Any] | None, args.chat_template_kwargs))
        for name, rows in datasets.items():
            encoder.check(rows, name)
        self._source = PromptSource(encoder, self._schedule, args, stream)
        self._derived_steps = None
        if args.max_steps <= 0:
            args.max_steps = self._derived_steps = self._source.total_steps(len(train_rows))
        self._fixed: dict[str, Any] = {
            "value_model": None if critic_model is None else description_of_model(critic_model),
            "ref_model": None if reference_model is None else description_of_model(reference_model),
            "tools": None if environments is None else environments.description(),
        }

        # 3. `Trainer` places the model, and starts the accelerator.
        super().__init__(
            model,
            args,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=tokenizer,
            compute_metrics=compute_metrics,
            callbacks=callbacks,
            optimizers=optimizers,
        )
        if self.is_fsdp_enabled and self.accelerator.state.fsdp_plugin.fsdp_version != 2:
            raise ValueError("PPO does not work with FSDP 1, whose weights are flattened. Set fsdp_version: 2.")
        self.loss_is_scaled_for_ga = True  # `compute_loss` divides by the whole step's tokens
        # Autocast's cache would hold a 16-bit copy of all trained weights, though a pass uses each weight once.
        self.accelerator.autocast_handler = AutocastKwargs(cache_enabled=False)

        # 4. Build the parts of the loop.
        with_head = args.advantage_estimator == "gae" and value_model is None
        self.policy = setup.build_policy(model, args, with_head=with_head, sharded=is_sharded(self.accelerator))
        self.sampler = build_sampler(
            self.policy,
            encoder,
            self.accelerator,
            args,
            environments,
            rollout_func=None if rollout_func is None else lambda prompts: rollout_func(prompts, self),
        )
        with self._gather_weights():
            self.critic = setup.build_critic(self.policy, critic_model, args)
            self.reference = setup.build_reference(self.policy, reference_model, args)
        if not self._always_needs_kl():
            self.reference.move_to_host()
        if self.optimizer is not None and type(self.critic) is HeadCritic:
            setup.add_value_head_param_group(self.optimizer, self.lr_scheduler, self.critic.head, args)
        self.reward_manager = setup.build_reward_manager(functions, tokenizer, environments, args)
        self.estimator = AdvantageEstimator(args)
        self.entropy_bonus = EntropyBonus(args)
        self.rollout = None
        self._aux_loss_coef = setup.aux_loss_coef(model, args)
        self._minibatches = Minibatches(args, self._schedule, has_aux_loss=self._aux_loss_coef > 0)
        self._steps_taken = 0
        """In this call of `train`."""

        # 5. Build what watches the loop, and what saves it.
        self._metrics = TRLMetrics(args) if self._rules.trl_metrics else Metrics(args)
        self._logs = Logs()
        self._report = ReportCallback(self.reward_manager, model.config.name_or_path)
        self._checkpoint = RLCheckpoint(
            args, self._source, self.estimator, self.entropy_bonus, self.critic, self.reference, self._logs
        )
        self._generation_config = build_generation_config(model, tokenizer, args)
        self._saved_generation_config = without_length_limit(self._generation_config, model)
        self._built_on = built_in_settings(args)
        for callback in (_StepCallback(self), UnscoredRunCheck(lambda: self._report.rollout), self._report):
            self.add_callback(callback)
        show_rewards_in_notebook(self)

    def _own_copy(self, args: PPOConfig) -> PPOConfig:
        """The trainer fills in settings such as `max_steps`, which must not pass to the config's next trainer."""
        return copy.copy(args)

    # The algorithm.

    def get_batch_samples(
        self, _ticks: Iterator[object], num_batches: int, device: torch.device
    ) -> tuple[list[dict[str, Any]], Tensor | None]:
        """The next step's micro-batches, and the number of tokens that its loss is divided by."""
        if self._is_finished():
            return [], None
        step = self.state.global_step
        self._logs.start_step(self.args.num_rollouts / self._schedule.steps_per_rollout)
        self._follow_given_args()
        self._check_settings()
        self._check_models()
        self._checkpoint.begin_step(step)
        self.entropy_bonus.begin_step()
        if self._schedule.starts_rollout(step) or self.rollout is None:  # TRL's checkpoints hold no rollout
            self.rollout = self._report.rollout = None  # frees the old rollout's memory first
            self.rollout = self._next_rollout()
        if self._steps_taken == 0:  # after the checks of the forward pass, which find the LM head's scale and cap
            with self.accelerator.autocast():
                self.policy.checks.check_gradient()
        self._steps_taken += 1

        minibatch = self._minibatches.take(
            self.rollout, step, num_batches, has_custom_loss=self._overrides("policy_loss")
        )
        self._minibatch = minibatch
        self._logs.add_sums(tokens=minibatch.trained_tokens)
        inputs: list[dict[str, Any]] = [_MicroBatch(rollout=x, step=minibatch.size) for x in minibatch.micro_batches]
        return inputs, minibatch.size.tokens

    def _next_rollout(self) -> Rollout:
        """The rollout to train on."""
        rollout = self._report.rollout = self._sample_rollout()
        kl = rollout.source.kl
        if self.args.refill_groups:
            rollout, metrics = refilled(
                rollout, self._sample_rollout, self._advantages_without_kl, self.args.refill_groups, self._schedule
            )
            self._logs.join_rollouts(1 + int(metrics["refill/rounds"]), metrics)
        # While only the critic learns, the KL is 0 whatever its coefficient, so there is nothing to steer by.
        if self.state.global_step >= self.args.critic_warmup_steps:
            self.estimator.update_kl_coef(kl)
        return rollout

    def _sample_rollout(self) -> Rollout:
        """Collect a rollout from the next prompts, and log it."""
        prompts = self._source.next_batch(self.train_dataset)
        with self._inference():
            rollout = self.collect_rollout(prompts)
            self.critic.calibrate(rollout.source.episodes, all_reduce_sum)

        metrics = self._metrics.for_rollout(rollout, self.state)
        metrics["kl_coef"] = self.estimator.kl_coef
        if not self._needs_kl():
            del metrics["kl"]  # it was not measured
        if self.args.advantage_estimator == "gae":
            mask = rollout.loss_mask
            metrics["explained_variance"] = explained_variance(
                rollout.values[mask], rollout.returns[mask], all_reduce_sum
            )
        self._logs.add_rollout(metrics)
        return rollout

    def collect_rollout(self, prompts: Prompts, *, training: bool = True) -> Rollout:
        """Sample a completion for each prompt, score it, and find its tokens' advantages."""
        self.sampler.sync_weights()
        with failing_together():  # each process works alone in here
            episodes, rewards = self._sample_and_score(prompts)
            if not training or self._needs_kl():
                kl = episodes.logprobs - self.reference.logprobs(episodes)
            else:
                kl = torch.zeros_like(episodes.logprobs)
        if training:
            self.estimator.update_reward_scale(rewards)

        advantages, returns = self.compute_advantages(episodes, rewards, kl)
        source = RolloutSource(prompts=prompts, episodes=episodes, rewards=rewards, kl=kl)
        rollout = Rollout.from_source(source, self.estimator.loss_mask(episodes, rewards), advantages, returns)
        if episodes.sampler_logprobs is not None:  # vLLM's distribution is not quite the policy's
            weights = importance_correction(episodes, self.args)
            if LOSS_TYPES[self.args.loss_type].reads_importance_weights:
                rollout.importance_weights = weights
            else:
                rollout.advantages = rollout.advantages * weights
        if self._rules.kl_loss_coef:
            rollout.ref_logprobs = rollout.logprobs - kl
        return rollout

    def _sample_and_score(self, prompts: Prompts) -> tuple[Episodes, Rewards]:
        count = len(prompts.ids)
        most = self.args.num_rollouts // self.args.world_size
        if count > most and self._environments and self._environments.kinds:
            # An evaluation is taken in parts, so that it needs no more environments at once than training does.
            parts = [self._sample_and_score(prompts.select(range(count)[i : i + most])) for i in range(0, count, most)]
            return Episodes.joined([part[0] for part in parts]), Rewards.joined([part[1] for part in parts])
        episodes = self.sampler.sample(prompts)
        episodes = self.policy.add_logprobs(episodes)
        episodes = self.critic.add_values(episodes)
        return episodes, self.compute_rewards(prompts, episodes)

    def compute_rewards(self, prompts: Prompts, episodes: Episodes) -> Rewards:
        """Each reward function's scores, assigned to tokens. Evaluation calls this too."""
        return self.reward_manager(prompts, episodes)

    def compute_advantages(self, episodes: Episodes, rewards: Rewards, kl: Tensor) -> tuple[Tensor, Tensor]:
        """The advantages and the returns, (batch, T) like `kl`. All processes call this together, in evaluation too."""
        return self.estimator(episodes, rewards, kl)

    def policy_loss(self, logprobs: Tensor, batch: Rollout) -> Tensor:
        """A loss for each token, (batch, T) like `logprobs`. Only the tokens in `batch.loss_mask` count."""
        losses = token_losses(logprobs, batch, self.args)
        if self._rules.kl_loss_coef:
            kl = kl_losses(logprobs, batch, corrects_bias=self._rules.corrects_kl_bias)
            losses = losses + self._rules.kl_loss_coef * kl
        return losses

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        with self.policy.updating():
            return super().training_step(*args, **kwargs)

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | None = None,
    ) -> Tensor:
        """A micro-batch's part of the step's loss. Every term is a sum over tokens until the last line."""
        args = self.args
        batch: Rollout = inputs["rollout"]
        step: StepSize = inputs["step"]
        only_critic_learns = self.state.global_step < args.critic_warmup_steps
        self.policy.detach_critic = args.detach_critic or only_critic_learns
        switch_dropout_off(self.policy.model)  # `Trainer` has just switched it on
        weights = LOSS_TYPES[args.loss_type].token_weights(batch.loss_mask, step)
        with self.accelerator.autocast():
            output = self._forward(model, batch)
            batch, entropy_coef = self._apply_entropy_settings(output, batch, step)

        def weighted_losses(logprobs: Tensor) -> Tensor:
            return weights * batch.by_token(self.policy_loss(logprobs, batch), "policy_loss")

        is_by_token = not self._overrides("policy_loss") and is_token_by_token(args)
        with self.accelerator.autocast():
            loss, logprobs = self.policy.loss(output, batch, weighted_losses, entropy_coef, by_token=is_by_token)
            value_loss = self.critic.loss(output, batch)
        update_metrics = self._metrics.for_update(logprobs, weighted_losses(logprobs), batch)
        self._logs.add_sums(**update_metrics, value_loss=value_loss)

        if output.aux_loss is not None:
            # The experts' balancing loss is a mean over the micro-batch, and each micro-batch counts alike.
            aux_loss = output.aux_loss * (0 if batch.is_blank else step.tokens / step.micro_batches)
            self._logs.add_sums(aux_loss=aux_loss)
            loss = loss + self._aux_loss_coef * aux_loss
        if only_critic_learns:
            loss = loss * 0  # the engines expect a gradient for every trained weight, be it 0
        if value_loss is not None:
            loss = loss + args.vf_coef * value_loss
        return loss * args.world_size / step.tokens  # the engines average over processes

    def _forward(self, model: nn.Module, batch: Rollout) -> Prediction:
        if not self._aux_loss_coef:
            return self.policy.forward(batch, model)
        if self.args.mask_truncated_completions:  # as in TRL, a masked completion does not count in the balance either
            batch = batch.without_truncated()
        return self.policy.forward(batch, model, with_aux_loss=True)

    def _apply_entropy_settings(
        self, output: Prediction, batch: Rollout, step: StepSize
    ) -> tuple[Rollout, EntropyCoef]:
        """The batch, with no advantage on tokens that `top_entropy_quantile` leaves out, and the bonus's weight."""
        args = self.args
        kept = batch.loss_mask
        if args.top_entropy_quantile < 1 or args.use_adaptive_entropy:
            entropy = self.policy.entropy(output, batch)
            kept = highest_entropy(entropy, batch.loss_mask, args.top_entropy_quantile)
            self.entropy_bonus.observe(entropy, kept)
            batch = replace(batch, advantages=batch.advantages.where(kept, 0))

        coef = self.entropy_bonus.applied_coef
        if coef and self._rules.entropy_by_micro_batch:
            coef *= float(micro_batch_weight(kept, step))
        if coef and args.top_entropy_quantile < 1:
            return batch, coef * kept[batch.loss_mask][:, None]
        return batch, coef

    def _advantages_without_kl(self, rollout: Rollout) -> Tensor:
        if not self.estimator.kl_coef:
            return rollout.advantages
        source = rollout.source
        return self.compute_advantages(source.episodes, source.rewards, torch.zeros_like(source.kl))[0]

    def _always_needs_kl(self) -> bool:
        return bool(self.args.kl_coef or self._rules.kl_loss_coef or self._overrides("compute_advantages"))

    def _needs_kl(self) -> bool:
        """Whether the rollout that begins now needs the reference: for its update, or for a log among its steps."""
        if self._always_needs_kl():
            return True
        steps = self._schedule.steps_per_rollout
        between_logs = max(self.state.logging_steps, 1)
        between_kls = between_logs * math.ceil(_LEAST_ROLLOUTS_BETWEEN_KLS * steps / between_logs)
        return (self.state.global_step + steps) // between_kls > self.state.global_step // between_kls

    def _overrides(self, method: str) -> bool:
        """Whether the user has replaced one of our methods, in a subclass or on this object."""
        return not str(getattr(getattr(self, method), "__module__", "")).startswith(f"{__package__}.")

    # Training.

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> TrainOutput:
        """Train from the first prompt, or from a checkpoint: its folder, or True for the last in `output_dir`."""
        self._follow_given_args()
        self._check_settings()
        self._steps_taken = 0
        self.rollout = self._report.rollout = None
        self._check_datasets()
        self._follow_reward_by_default()
        if self.args.should_log and self.args.log_level not in ("error", "critical"):
            print(printable(setup.describe_run(self.args, self.reward_manager)), file=sys.stderr, flush=True)

        with (
            dropout_restored(self.policy.model),
            swapped_attributes(causal_lm(self.policy.model), generation_config=self._generation_config),
            swapped_attributes(self.args, use_liger_kernel=False),  # the chunked LM head does that job
            without_cudnn_attention(),
        ):
            output = super().train(resume_from_checkpoint, *args, **kwargs)
        if self.args.load_best_model_at_end and self.state.best_model_checkpoint and not is_sharded(self.accelerator):
            self.critic.load(Path(self.state.best_model_checkpoint))
        return output

    def _follow_given_args(self) -> None:
        self._given_args.pass_changes_to(self.args)

    def _check_settings(self) -> None:
        for name, value in self._built_on.items():
            if getattr(self.args, name) != value:
                raise ValueError(
                    f"{name} was changed from {value!r} to {getattr(self.args, name)!r}, but the trainer is built on "
                    "it. Set it before the trainer is made."
                )

    def _check_datasets(self) -> None:
        """The datasets may have been changed or replaced since the trainer was made."""
        self._source.restart(self.train_dataset)
        self._fixed |= self._source.validate(self.train_dataset)
        for name, rows in _by_name(self.eval_dataset, "eval_dataset").items():
            self._source.encoder.check(as_rows(rows), name)
        rows = self._source.known_rows(self.train_dataset)
        setup.check_rewards_fit(self.reward_manager.functions, rows, self._environments, self._has_rollout_func)
        if self.args.max_steps <= 0 or self.args.max_steps == self._derived_steps:
            self.args.max_steps = self._derived_steps = self._source.total_steps(len(rows))

    def _follow_reward_by_default(self) -> None:
        """Early stopping needs a metric, and the config cannot know of that callback."""
        stops_early = any(isinstance(callback, EarlyStoppingCallback) for callback in self.callback_handler.callbacks)
        if stops_early and self.args.metric_for_best_model is None:
            self.args.metric_for_best_model = "reward"
            self.args.greater_is_better = True

    def _check_models(self) -> None:
        """On the first step, check that the reference model matches the checkpoint's.

        Verify the fast paths on that step, and again after the policy's first update: until then, a new adapter does
        nothing, and so hides any fault in how it is applied.
        """
        step = self.state.global_step
        is_first_step = self._steps_taken == 0
        has_just_moved = self._steps_taken == 1 or step == self.args.critic_warmup_steps + 1
        if not (is_first_step or has_just_moved):
            return
        with self._inference():
            if is_first_step:
                self._checkpoint.check_reference()
            self.policy.checks.checked_tokens = 0
            if self.rollout is not None and not self._schedule.starts_rollout(step):
                self.policy.check(self.rollout)

    def get_train_dataloader(self) -> DataLoader:
        """A dummy, whose length lets `Trainer` count epochs. The real batches come from `get_batch_samples`."""
        steps = self.args.max_steps
        if self._source.stream is None:
            steps = self._source.steps_per_epoch(len(self.train_dataset))
        ticks: Any = range(steps * self.args.gradient_accumulation_steps)
        return DataLoader(ticks)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        is_new = self.optimizer is None
        optimizer = super().create_optimizer(*args, **kwargs)
        if is_new and type(self.critic) is HeadCritic:
            setup.add_value_head_param_group(optimizer, None, self.critic.head, self.args)
        return optimizer

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        """Clip a detached value head apart. Clipped together, the policy's gradient would shrink as the head's grew."""
        head = self.policy.value_head
        if head is None or not self.args.detach_critic or self.is_deepspeed_enabled:
            return super()._clip_grad_norm(model)
        head_weights = set(head.parameters())
        policy_weights = [weight for weight in model.parameters() if weight not in head_weights]
        norm = self.accelerator.clip_grad_norm_(policy_weights, self.args.max_grad_norm)
        torch.nn.utils.clip_grad_norm_(head.parameters(), self.args.max_grad_norm)
        return norm

    def _workload(self) -> Workload:
        prompt = longest_prompt(self._source.encoder, self._source.known_rows(self.train_dataset))
        other_models = other_model_bytes(self.reference, self.critic, self.reward_manager.functions)
        return rl_workload(self.policy, self.args, prompt, other_models)

    # Evaluating and logging.

    def evaluate(
        self,
        eval_dataset: Rows | dict[str, Rows] | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> dict[str, float]:
        """Sample and score `num_generations_eval` completions for each prompt. Logs the metrics, and returns them."""
        metrics: dict[str, float] = {}
        rewards = []
        for prefix, dataset in _by_name(self._eval_rows(eval_dataset), metric_key_prefix).items():
            started = time.time()
            found = self.sample(dataset).metrics
            metrics |= {f"{prefix}_{name}": value for name, value in found.items()}
            metrics |= speed_metrics(prefix, started, num_samples=len(dataset), num_steps=1)
            if "reward" in found:
                rewards.append(found["reward"])
        if rewards and self.args.metric_for_best_model in ("reward", "eval_reward"):
            # Several evaluation sets each have a reward under their own name, and this metric is their mean.
            metrics.setdefault(f"{metric_key_prefix}_reward", sum(rewards) / len(rewards))
        if eval_dataset is None:
            self._note_held_out(metrics)
        self.log(metrics)
        self.control: Any = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def sample(self, dataset: Rows | None = None, *, reference: bool = False) -> Evaluation:
        """Evaluate without logging.

        Args:
            dataset: Rows with a `prompt`. By default, `eval_dataset`.
            reference: Sample from the model as it was before training.

        Returns:
            The metrics, and the episodes behind them in the order of `dataset`. Every process gets the same.
        """
        is_held_out = dataset is None
        dataset = self._eval_rows(dataset)
        generations = self.args.num_generations_eval or self.args.num_generations
        self._check_settings()
        prompts, numbers = self._source.evaluation_batch(dataset, generations)
        is_split = len(numbers) < len(dataset) * generations
        with self._inference(), self.reference.reference_weights() if reference else nullcontext():
            rollout = self.collect_rollout(prompts, training=False)
            metrics = self._metrics.for_evaluation(
                rollout, self.state, self.policy_loss, has_groups=generations > 1, is_split=is_split
            )
            episodes = list(readable(rollout, self.reward_manager, self.args.gamma))
            episodes = in_dataset_order(episodes, numbers, is_split=is_split)
            if self.compute_metrics is not None:
                metrics |= users_metrics(
                    self.compute_metrics, rollout, self.reward_manager, numbers, dataset, generations
                )
        if is_held_out:
            self._note_held_out(metrics, is_untrained=reference)
        return Evaluation(metrics, episodes)

    def _eval_rows(self, given: Any) -> Any:
        """`given`, or else `eval_dataset`: rows, or a dict of them."""
        if given is None and self.eval_dataset is None:
            raise ValueError("Evaluation needs an eval_dataset.")
        rows = self.eval_dataset if given is None else as_rows(given)
        return setup.with_prompts(rows, self._environments, self.args)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:  # a log of training, and not of an evaluation or of the run's end
            logs |= self._metrics.for_log(self._logs.flush(), self.state)
            if self.args.has_entropy_bonus:
                logs["entropy_coef"] = self.entropy_bonus.coef
        super().log(logs | {"episodes": self._source.draws * self.args.num_rollouts}, start_time)

    # Saving and resuming.

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save a plain model or adapter with the run's sampling settings, and the critic in a file beside it."""
        self._follow_given_args()
        folder = Path(output_dir or self.args.output_dir)
        folder.mkdir(parents=True, exist_ok=True)
        is_checkpoint = _internal_call and output_dir is not None  # a push to the Hub is internal too
        with self._gather_weights():
            if self.args.should_save:
                self.critic.save(folder, is_checkpoint=is_checkpoint)
                self._saved_generation_config.save_pretrained(folder)
        if is_checkpoint:
            self._checkpoint.save(folder, self.state.global_step, self.rollout)
            if self.args.should_save:
                self._report.save(self.args, self.state, folder)
        with swapped_attributes(causal_lm(self.policy.model), generation_config=self._saved_generation_config):
            super().save_model(output_dir, _internal_call)

    def _fixed_on_resume(self) -> dict[str, Any]:
        trained = description_of_trained(self.policy.model, self.reference.weights)
        return self._fixed | fixed_settings(self.args) | {"what is trained": trained}

    def _training_method(self) -> Method:
        return describe_method(self.args, self.reward_manager)

    def _migrated(self, checkpoint: Path) -> AbstractContextManager[Path]:
        if isinstance(self.critic, SeparateHead) and holds_value_head(checkpoint):
            return without_value_head(checkpoint, self.args)
        return super()._migrated(checkpoint)

    def _syncs_reference(self) -> bool:
        return False  # `RLCheckpoint` saves the reference, which is no model of its own

    def _restore(self, folder: Path) -> None:
        self.rollout = self._checkpoint.restore(folder, self._fixed_on_resume())

    # The model's modes.

    def _gather_weights(self) -> AbstractContextManager[None]:
        fsdp = getattr(self.accelerator.state, "fsdp_plugin", None)
        reshards = fsdp is None or bool(fsdp.reshard_after_forward)
        return gather_weights(self.policy.model, self.deepspeed, reshard_after_forward=reshards)

    @contextmanager
    def _inference(self) -> Iterator[None]:
        """Inside, the model is whole on this process's device, in evaluation mode and mixed precision."""
        model = self.policy.model.eval()
        self.reward_manager.trainer_state = self.state
        if self.policy.device.type != self.args.device.type:  # DeepSpeed and FSDP move it only when training begins
            model.to(self.args.device)
        with torch.no_grad(), self._gather_weights(), self.accelerator.autocast(), without_cudnn_attention():
            yield


class _StepCallback(TrainerCallback):
    """What an optimiser step changes beside the policy: the critic, the entropy bonus and a moving reference."""

    def __init__(self, trainer: PPOTrainer) -> None:
        self.trainer = trainer

    def on_pre_optimizer_step(self, args: PPOConfig, state: TrainerState, *_: Any, model: nn.Module, **__: Any) -> None:
        """While only the critic learns, the policy gets no gradient at all.

        A gradient of 0 would still let weight decay move the policy, and count as a step in Adam's averages.
        """
        if state.global_step < args.critic_warmup_steps:
            head = self.trainer.policy.value_head
            for parameter in set(model.parameters()) - set(head.parameters() if head else ()):
                parameter.grad = None

    def on_optimizer_step(self, args: PPOConfig, *_args: Any, **_kwargs: Any) -> None:
        """A critic with its own optimiser steps with the policy, so that an earlier error leaves both unchanged."""
        trainer = self.trainer
        minibatch = trainer._minibatch
        del trainer._minibatch  # it would keep the rollout in memory while the next one is sampled

        group = trainer.optimizer.param_groups[0]
        full_rate = group.get("initial_lr", args.learning_rate)
        fraction = float(group["lr"]) / full_rate if full_rate else 1.0
        value_loss = trainer.critic.update(minibatch.micro_batches, minibatch.size.tokens, fraction, all_reduce_sum)
        trainer._logs.add_sums(value_loss=value_loss)
        trainer.entropy_bonus.end_step()

    def on_step_end(self, args: PPOConfig, state: TrainerState, *_args: Any, **_kwargs: Any) -> None:
        if args.sync_ref_model and state.global_step % args.ref_model_sync_steps == 0:
            with self.trainer._gather_weights():
                self.trainer.reference.move_towards_policy(args.ref_model_mixup_alpha)


class _MicroBatch(dict[str, Any]):
    """The `inputs` of `compute_loss`. An override that was written for TRL's looks for other keys."""

    def __missing__(self, key: str) -> None:
        raise KeyError(
            f"A micro-batch has no {key!r} here, only 'rollout' and 'step'. For a loss of your own, override "
            "policy_loss(logprobs, batch). See docs/algorithm.md."
        )


def _by_name(datasets: Rows | dict[str, Rows] | None, name: str) -> dict[str, Rows]:
    """Like `Trainer`, we take one evaluation set or a dict of them."""
    if datasets is None:
        return {}
    if isinstance(datasets, dict):
        return {f"{name}_{key}": dataset for key, dataset in datasets.items()}
    return {name: datasets}
