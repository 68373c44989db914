"""The RL loop as a `transformers.Trainer`: first the algorithm, then what `Trainer` needs to run it."""

import copy
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, cast

import torch
from accelerate.utils import set_seed
from peft import PeftConfig
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PreTrainedTokenizerBase, Trainer, TrainerCallback, TrainerState
from transformers.trainer_utils import speed_metrics

from ..generation.decoder import Sampler, eos_ids_of
from ..generation.tools import Toolbox, ToolFormat
from ..generation.turns import FunctionSampler, TurnSampler
from ..generation.vllm import importance_correction
from ..models.layers import (
    causal_lm,
    dropout_restored,
    gather_weights,
    is_float32,
    is_sharded,
    swapped_attributes,
    switch_dropout_off,
)
from ..records import Model, Rows, each_row
from ..rollout import Episodes, Evaluation, Prompts, Rewards, Rollout
from ..runtime.checkpoints import read_marker
from ..runtime.migrations import began_without_reach, clips_head_with_policy
from ..runtime.mixin import SafeTrainerMixin
from ..runtime.processes import all_reduce_sum, failing_together, without_cudnn_attention
from ..runtime.resuming import description_of_model, description_of_trained, hash_of_rows
from ..statistics import explained_variance
from . import setup
from .advantages import AdvantageEstimator
from .config import PPOConfig
from .losses import clipped_loss, token_weights, update_metrics
from .metrics import Logs, ReportCallback, evaluation_of, rollout_metrics
from .prompts import PromptEncoder, check_has_prompts
from .state import SavedState, load_rollout, save_rollout

_ROLLOUTS_BETWEEN_KLS = 16
"""With no KL penalty, the reference runs only for the logs."""
_FIXED_ON_RESUME = (
    "seed",
    "data_seed",
    "num_rollouts",
    "num_generations",
    "advantage_estimator",
    "num_ppo_epochs",
    "num_layers_unfrozen",
    "train_attention_only",
    "max_completion_length",
    "temperature",
)


class PPOTrainer(SafeTrainerMixin, Trainer):
    """Trains a causal language model on rewards for whole completions, their tokens or their spans.

    Args:
        model: A Hub id, a folder, or a model.
        reward_funcs: One or a list: functions as in docs/rewards.md, or reward models or their names.
        train_dataset: Rows with a `prompt`, as text or messages. The other columns go to the reward functions.
        compute_metrics: Called like a reward function on all of an evaluation's completions; returns a dict.
        peft_config: Train this adapter in place of the weights.
        value_model: A critic in place of a head on `model`: a reward model or a language model, or its name.
        ref_model: The reference for the KL penalty, or its name. By default, `model` as it is now.
        tools, environment_factory, rollout_func: As in TRL's `GRPOTrainer`. See docs/agents.md.

    The rest are `Trainer`'s. docs/algorithm.md says which methods a subclass may override.
    """

    rollout: Rollout | None

    def collect_rollout(self, prompts: Prompts, *, training: bool = True) -> Rollout:
        self.sampler.sync_weights()
        with failing_together():  # each process works alone in here
            episodes = self.sampler.sample(prompts)
            episodes = self.critic.add_values(self.policy.add_logprobs(episodes))
            rewards = self.compute_rewards(prompts, episodes)
            needs_kl = not training or self._needs_kl()
            kl = episodes.logprobs - (self.reference.logprobs(episodes) if needs_kl else episodes.logprobs)
        if training:
            self.estimator.update_reward_scale(rewards)
        advantages, returns = self.compute_advantages(episodes, rewards, kl)
        if episodes.sampler_logprobs is not None:
            advantages = advantages * importance_correction(episodes, self.args)
        mask = self.estimator.loss_mask(episodes, rewards)
        return Rollout.of((prompts, episodes, rewards, kl), mask, advantages, returns)

    def compute_rewards(self, prompts: Prompts, episodes: Episodes) -> Rewards:
        """Each reward function's scores, on the tokens. Evaluation calls this too."""
        return self.reward_manager(prompts, episodes)

    def compute_advantages(self, episodes: Episodes, rewards: Rewards, kl: Tensor) -> tuple[Tensor, Tensor]:
        """Advantages and returns, (batch, tokens) like `kl`. All processes call this together, in evaluation too."""
        return self.estimator(episodes, rewards, kl)

    def policy_loss(self, logprobs: Tensor, batch: Rollout) -> Tensor:
        """A loss for each token, (batch, tokens) like `logprobs`. Only those in `batch.loss_mask` count."""
        return clipped_loss(logprobs, batch.logprobs, batch.advantages, *self._clip_range())

    def get_batch_samples(self, _ticks: Any, num_batches: int, device: torch.device) -> tuple[list[Any], Any]:
        """This step's micro-batches and their count of tokens. Collects a rollout when the last is used up."""
        if self._is_finished():
            return [], None
        step, schedule = self.state.global_step, self._schedule
        self._logs.start_step(time.perf_counter(), self.args.num_rollouts / schedule.steps_per_rollout)
        self._check_models()
        self._before_step = step, self._saved_state()
        if step % schedule.steps_per_rollout == 0:
            self.rollout = self._report.rollout = None  # frees the frozen blocks' output first
            self.rollout = self._report.rollout = self._next_rollout(step // schedule.steps_per_rollout)
        assert self.rollout is not None
        self._steps_taken += 1

        rows = schedule.minibatch_rows(step).to(device)
        # A group shares its prompt only within a micro-batch, so its rows are kept side by side.
        batches = self.rollout.micro_batches(rows.sort().values if schedule.num_generations > 1 else rows, num_batches)
        own_tokens = self.rollout.loss_mask[rows].sum()
        tokens = all_reduce_sum(own_tokens).clamp(min=1)
        self._minibatch = batches, tokens
        self._logs.add_sums(tokens=own_tokens)
        return [{"rollout": batch, "rows": len(rows) * self.args.world_size} for batch in batches], tokens

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        args, batch, tokens = self.args, inputs["rollout"], num_items_in_batch
        is_warmup = self.state.global_step < args.critic_warmup_steps
        self.policy.detach_critic = args.detach_critic or is_warmup
        switch_dropout_off(self.policy.model)
        weights = token_weights(args.loss_type, batch.loss_mask, tokens, inputs["rows"], args.max_completion_length)

        def weighted_loss(logprobs: Tensor) -> Tensor:
            return weights * batch.by_token(self.policy_loss(logprobs, batch), "policy_loss")

        with self.accelerator.autocast():
            output, by_token = self.policy.forward(batch, model), not self._overrides("policy_loss")
            loss, logprobs = self.policy.loss(output, batch, weighted_loss, args.entropy_coef, by_token=by_token)
            value_loss = self.critic.loss(output, batch)
        metrics = update_metrics(logprobs, weighted_loss(logprobs), batch, *self._clip_range())
        self._logs.add_sums(**metrics, value_loss=value_loss)
        # The engines average over processes, and expect a gradient for every trained weight, be it 0.
        loss = (loss * 0 if is_warmup else loss) + (0 if value_loss is None else args.vf_coef * value_loss)
        return loss * args.world_size / tokens

    def _next_rollout(self, index: int) -> Rollout:
        args, schedule = self.args, self._schedule
        set_seed(schedule.global_seed(index))
        indices = schedule.prompt_rows(index, len(self.train_dataset))
        uniforms = schedule.uniforms(index, args.max_completion_length)
        prompts = self._encoder.prompts(self.train_dataset, "train_dataset", indices, schedule.groups(), uniforms)
        with self._inference():
            rollout = self.collect_rollout(prompts)
            _, episodes, _, kl = rollout.origin
            self.critic.calibrate(episodes, all_reduce_sum)

        metrics = rollout_metrics(rollout, grouped=args.num_generations > 1) | {"kl_coef": self.estimator.kl_coef}
        if not self._needs_kl():
            metrics["kl"] = self._logs.latest.get("kl", 0.0)
        if args.advantage_estimator == "gae":
            values, returns = rollout.values[rollout.loss_mask], rollout.returns[rollout.loss_mask]
            metrics["explained_variance"] = explained_variance(values, returns, all_reduce_sum)
        self._logs.add_rollout(metrics)
        if self.state.global_step >= args.critic_warmup_steps:  # until then the KL is 0, whatever its price
            self.estimator.update_kl_coef(kl)
        return rollout

    def __init__(
        self,
        model: str | Model,
        reward_funcs: Any = None,
        args: PPOConfig | None = None,
        train_dataset: Rows | None = None,
        eval_dataset: Rows | dict[str, Rows] | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        *,
        reward_processing_classes: Any = None,
        compute_metrics: Callable[..., dict[str, float]] | None = None,
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        peft_config: PeftConfig | None = None,
        value_model: str | Model | None = None,
        ref_model: str | Model | None = None,
        tools: Sequence[Callable[..., Any]] | None = None,
        environment_factory: Any = None,
        rollout_func: Callable[[list[Any], Any], dict[str, Any]] | None = None,
    ) -> None:
        args = PPOConfig() if args is None else copy.copy(args)
        if not isinstance(args, PPOConfig):
            raise TypeError(f"args is a {type(args).__name__}; expected hf_rlhf_ext.PPOConfig.")
        toolbox = Toolbox(tools or (), environment_factory, args.tool_timeout) if tools or environment_factory else None
        if rollout_func and (toolbox or args.use_vllm):
            raise ValueError("rollout_func samples by itself, so it takes the place of tools, environments and vLLM.")
        by_sequence = args.vllm_importance_sampling_correction and "sequence" in args.vllm_importance_sampling_mode
        if args.use_vllm and by_sequence and (args.top_k or args.top_p < 1):
            raise ValueError(
                "With top_k or top_p, vLLM's probabilities are above the policy's at every token, so a long "
                "completion's importance weight would be near 0. Set vllm_importance_sampling_mode='token_truncate'."
            )
        self._sources = toolbox, rollout_func is not None
        train_dataset = setup.with_prompts(train_dataset, toolbox, args)
        if eval_dataset is not None and not isinstance(eval_dataset, dict):
            eval_dataset = setup.with_prompts(eval_dataset, toolbox, args)
        datasets = {"train_dataset": train_dataset, **_named(eval_dataset, "eval_dataset")}
        for name, dataset in datasets.items():
            check_has_prompts(dataset, name)
        if optimizers[0] is not None and peft_config is not None:
            raise ValueError("Your optimiser cannot hold an adapter that is not made yet. Pass a model that has it.")
        functions = setup.reward_functions(
            reward_funcs, reward_processing_classes, args, list(datasets.values()), *self._sources
        )
        model, tokenizer = setup.model_and_tokenizer(model, processing_class, peft_config, args)
        value_model = value_model and setup.value_model_for(value_model, model, tokenizer, args)
        ref_model = ref_model and setup.ref_model_for(ref_model, model, tokenizer, args)
        self._fixed = {
            name: companion and description_of_model(companion)
            for name, companion in (("value_model", value_model), ("ref_model", ref_model))
        }
        self._fixed["tools"] = toolbox and str([x["function"]["name"] for own in toolbox.schemas.values() for x in own])

        prompt_limit = setup.prompt_limit([model, value_model, ref_model], args)
        self._encoder = PromptEncoder(tokenizer, prompt_limit, cast(Any, args.chat_template_kwargs))
        for name, dataset in datasets.items():
            self._encoder.check(dataset, name)
        self._schedule = setup.schedule_of(args)
        self._derived_steps = None
        if args.max_steps <= 0:
            args.max_steps = self._derived_steps = self._steps_through(train_dataset, args)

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
        self.loss_is_scaled_for_ga = True
        if self.is_fsdp_enabled and self.accelerator.state.fsdp_plugin.fsdp_version != 2:
            raise ValueError("PPO does not work with FSDP 1, whose weights are flattened. Set fsdp_version: 2.")
        with_head = args.advantage_estimator == "gae" and value_model is None
        self.policy = setup.policy_of(model, args, with_head=with_head, sharded=is_sharded(self.accelerator))
        if self.optimizer is not None and self.policy.value_head is not None:
            setup.give_critic_its_rate(self.optimizer, self.lr_scheduler, self.policy.value_head, args)
        self.sampler = self._sampler(toolbox, rollout_func)
        with self._gather_weights():
            self.critic = setup.critic_of(self.policy, value_model, args)
            self.reference = setup.reference_of(self.policy, ref_model, args)
        self.reward_manager = setup.reward_manager_of(functions, tokenizer, toolbox, args)
        self.estimator = AdvantageEstimator(args)
        self.add_callback(_CriticCallback(self))
        self._generation_config = setup.generation_config_of(model, tokenizer, args)
        self._logs, self._report = (
            Logs(),
            ReportCallback(self.reward_manager, self.estimator, model.config.name_or_path),
        )
        self.add_callback(self._report)
        self.rollout = None
        self._resumed: SavedState | None = None
        self._signature: list[float] = []
        self._steps_taken, self._clips_head_apart = 0, args.detach_critic

    def _sampler(self, toolbox: Toolbox | None, rollout_func: Callable[..., Any] | None) -> Sampler:
        tokenizer, args = self.processing_class, self.args
        if rollout_func is not None:
            ends = {*eos_ids_of(self.policy.model, tokenizer), tokenizer.pad_token_id}
            vocabulary = self.policy.model.config.get_text_config().vocab_size
            return FunctionSampler(lambda prompts: rollout_func(prompts, self), ends, vocabulary, args.device)
        sampler = setup.sampler_of(self.policy, tokenizer, self.accelerator, args)
        if toolbox is None:
            return sampler
        encode, options = self._encoder.fitted, self._encoder.template_kwargs
        most, with_values = args.max_tool_calling_iterations, self.policy.value_head is not None
        return TurnSampler(sampler, toolbox, ToolFormat(tokenizer), encode, options, most, with_values)

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        self._steps_taken, self.rollout, self._resumed = 0, None, None
        self._clips_head_apart, self._report.rollout = self.args.detach_critic, None
        self.estimator.shares_stops, self.reward_manager.uses_own_reach = False, True
        self._take_dataset()
        with dropout_restored(self.policy.model), self._sampling_settings(), without_cudnn_attention():
            output = super().train(resume_from_checkpoint, *args, **kwargs)
        if self.args.load_best_model_at_end and self.state.best_model_checkpoint and not is_sharded(self.accelerator):
            self.critic.load(Path(self.state.best_model_checkpoint))
        return output

    def _take_dataset(self) -> None:
        """`train_dataset` may have been changed or replaced since the trainer was made."""
        dataset, args = self.train_dataset, self.args
        fingerprint = self._encoder.check(dataset, "train_dataset")
        setup.check_rewards_fit(self.reward_manager.functions, dataset, *self._sources)
        if args.max_steps == self._derived_steps:
            args.max_steps = self._derived_steps = self._steps_through(dataset, args)
        self._fixed |= {
            **{name: getattr(args, name) for name in _FIXED_ON_RESUME},
            "the minibatch size": self._schedule.minibatch_size,
            "what is trained": description_of_trained(self.policy.model, self.reference.weights),
            "train_dataset": f"{len(dataset)} prompts with hash {fingerprint[:12]}",
            "the hash of train_dataset's rows": hash_of_rows(each_row(dataset)),
        }

    def _fixed_on_resume(self) -> dict[str, Any]:
        return self._fixed

    def _steps_through(self, dataset: Rows, args: PPOConfig) -> int:
        episodes = args.total_episodes or args.num_train_epochs * len(dataset) * args.num_generations
        return self._schedule.steps_for(episodes)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        is_new = self.optimizer is None
        optimizer = super().create_optimizer(*args, **kwargs)
        if is_new and self.policy.value_head is not None:
            setup.give_critic_its_rate(optimizer, None, self.policy.value_head, self.args)
        return optimizer

    def get_train_dataloader(self) -> DataLoader:
        """A dummy, whose length lets `Trainer` count epochs. The real batches come from `get_batch_samples`."""
        steps = self._schedule.steps_for(len(self.train_dataset) * self.args.num_generations)
        ticks: Any = range(steps * self.args.gradient_accumulation_steps)
        return DataLoader(ticks)

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        """Clipped together with a detached value head's, the policy's gradient would shrink as that one grew."""
        head, limit = self.policy.value_head, self.args.max_grad_norm
        if head is None or not self._clips_head_apart or self.is_deepspeed_enabled:
            return super()._clip_grad_norm(model)
        own = set(head.parameters())
        norm = self.accelerator.clip_grad_norm_([weight for weight in model.parameters() if weight not in own], limit)
        torch.nn.utils.clip_grad_norm_(head.parameters(), limit)
        return norm

    def evaluate(
        self,
        eval_dataset: Rows | dict[str, Rows] | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> dict[str, float]:
        """Sample and score `num_generations_eval` completions for each prompt, log the metrics, and return them."""
        metrics: dict[str, float] = {}
        for prefix, dataset in _named(self._eval_rows(eval_dataset), metric_key_prefix).items():
            started = time.time()
            metrics |= {f"{prefix}_{name}": value for name, value in self.sample(dataset).metrics.items()}
            metrics |= speed_metrics(prefix, started, num_samples=len(dataset))
        self.log(metrics)
        self.control: Any = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def sample(self, dataset: Rows | None = None, *, reference: bool = False) -> Evaluation:
        """`evaluate`'s metrics and the episodes behind them, unlogged. `reference` samples the model as it began."""
        dataset, generations = self._eval_rows(dataset), self.args.num_generations_eval or self.args.num_generations
        self._encoder.check(dataset, "eval_dataset")
        own = self._schedule.evaluation_rows(count := len(dataset) * generations)
        uniforms, group = self._schedule.evaluation_uniforms(count, self.policy.max_new_tokens)[own], own // generations
        prompts = self._encoder.prompts(dataset, "eval_dataset", group.tolist(), group, uniforms)
        with self._inference(), self.reference.reference_weights() if reference else nullcontext():
            rollout = self.collect_rollout(prompts, training=False)
            parts = rollout, self.reward_manager, self.estimator
            return evaluation_of(*parts, own.tolist(), dataset, generations, self.compute_metrics)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs |= self._logs.flush()
        rollouts = -(-self.state.global_step // self._schedule.steps_per_rollout)
        super().log(logs | {"episodes": rollouts * self.args.num_rollouts}, start_time)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Saves a plain model or adapter, with its sampling settings and, apart from it, the critic."""
        folder, args = Path(output_dir or self.args.output_dir), self.args
        folder.mkdir(parents=True, exist_ok=True)
        is_checkpoint = _internal_call and output_dir is not None  # and not a push to the Hub
        with self._gather_weights():
            if args.should_save:
                self.critic.save(folder, is_checkpoint=is_checkpoint)
                self._generation_config.save_pretrained(folder)
        if is_checkpoint and args.should_save:
            step, before = self._before_step  # after an error, the step's rollout is collected again
            (before if step == self.state.global_step else self._saved_state()).save(folder)
            self._report.save(args, self.state, folder)
        if is_checkpoint and self.rollout is not None and self.state.global_step % self._schedule.steps_per_rollout:
            save_rollout(self.rollout, folder, args.process_index)
        with self._sampling_settings():
            super().save_model(output_dir, _internal_call)

    def _saved_state(self) -> SavedState:
        estimator = self.estimator
        return SavedState(
            self._signature, estimator.kl_coef, estimator.running_std, self._logs.latest, self.args.kl_coef
        )

    def _restore(self, folder: Path) -> None:
        self._resumed = saved = SavedState.load(folder, self._fixed)
        self._clips_head_apart &= not clips_head_with_policy(read_marker(folder))
        self.estimator.shares_stops = began_without_reach(read_marker(folder))
        self.reward_manager.uses_own_reach = not self.estimator.shares_stops
        self.critic.load(folder)
        self.rollout = load_rollout(folder, self.args.process_index, self.args.device)
        self.estimator.running_std, self._logs.latest = saved.running_std, saved.metrics
        if self.args.kl_target is not None and saved.first_kl_coef in (None, self.args.kl_coef):
            self.estimator.kl_coef = saved.kl_coef

    def _check_models(self) -> None:
        """The reference as a run begins or resumes; the fast paths then, and once the policy has moved."""
        has_just_moved = self._steps_taken == 1 or self.state.global_step == self.args.critic_warmup_steps + 1
        if self._steps_taken > 0 and not has_just_moved:
            return
        with self._inference():
            if self._steps_taken == 0:
                self._signature = self.reference.signature()
                if self._resumed is not None:
                    is_exact = is_float32(model := self.policy.model) and not getattr(model, "was_in_16_bits", False)
                    self._resumed.check_reference(self._signature, is_exact)
            self.policy.checked_tokens = 0
            if self.rollout is not None:
                self.policy.check(self.rollout)

    def _needs_kl(self) -> bool:
        is_logged = self.state.global_step // self._schedule.steps_per_rollout % _ROLLOUTS_BETWEEN_KLS == 0
        return self.args.kl_coef > 0 or is_logged or self._overrides("compute_advantages")

    def _overrides(self, method: str) -> bool:
        return getattr(getattr(self, method), "__func__", None) is not getattr(PPOTrainer, method)

    def _clip_range(self) -> tuple[float, float]:
        return self.args.cliprange, self.args.epsilon_high or self.args.cliprange

    def _rate(self) -> float:
        """The share of its full learning rate that the schedule gives this step."""
        group = self.optimizer.param_groups[0]
        full = group.get("initial_lr", self.args.learning_rate)
        return float(group["lr"]) / full if full else 1.0

    def _eval_rows(self, given: Any) -> Any:
        if given is None and self.eval_dataset is None:
            raise ValueError("Evaluation needs an eval_dataset.")
        return self.eval_dataset if given is None else given

    def _sampling_settings(self) -> AbstractContextManager[None]:
        """The model is saved with them, and otherwise keeps its own."""
        return swapped_attributes(causal_lm(self.policy.model), generation_config=self._generation_config)

    def _gather_weights(self) -> AbstractContextManager[None]:
        fsdp = getattr(self.accelerator.state, "fsdp_plugin", None)
        return gather_weights(self.policy.model, self.deepspeed, fsdp is None or bool(fsdp.reshard_after_forward))

    @contextmanager
    def _inference(self) -> Iterator[None]:
        model = self.policy.model.eval()
        self.reward_manager.trainer_state = self.state
        if self.policy.device.type != self.args.device.type:  # DeepSpeed and FSDP move it only when training begins
            model.to(self.args.device)
        with torch.no_grad(), self._gather_weights(), self.accelerator.autocast(), without_cudnn_attention():
            yield


class _CriticCallback(TrainerCallback):
    def __init__(self, trainer: PPOTrainer) -> None:
        self.trainer = trainer

    def on_pre_optimizer_step(self, args: PPOConfig, state: TrainerState, *_: Any, model: nn.Module, **__: Any) -> None:
        """A gradient of 0 would still let weight decay move the policy, and count as a step in Adam's averages."""
        if state.global_step < args.critic_warmup_steps:
            head = self.trainer.policy.value_head
            for parameter in set(model.parameters()) - set(head.parameters() if head else ()):
                parameter.grad = None

    def on_optimizer_step(self, *_args: Any, **_kwargs: Any) -> None:
        """A critic of its own steps with the policy, so that an earlier error leaves both as they were."""
        trainer = self.trainer
        trainer._logs.add_sums(value_loss=trainer.critic.update(*trainer._minibatch, trainer._rate(), all_reduce_sum))
        del trainer._minibatch


def _named(datasets: Any, name: str) -> dict[str, Any]:
    """Like `Trainer`, we take one evaluation set or a dict of them."""
    if isinstance(datasets, dict):
        return {f"{name}_{key}": dataset for key, dataset in datasets.items()}
    return {} if datasets is None else {name: datasets}
