"""The RL loop as a `transformers.Trainer`: first the algorithm, then what `Trainer` needs to run it."""

import copy
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, cast

import torch
from accelerate.utils import AutocastKwargs, set_seed
from datasets import IterableDataset
from peft import PeftConfig
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PreTrainedTokenizerBase, Trainer, TrainerCallback, TrainerState
from transformers.trainer_utils import speed_metrics

from ..generation.decoder import Sampler
from ..generation.environments import Environments
from ..generation.stopping import eos_ids_of
from ..generation.turns import FunctionSampler
from ..generation.vllm import importance_correction
from ..models.critic import Critic, HeadCritic, SeparateHead
from ..models.layers import (
    causal_lm,
    dropout_restored,
    gather_weights,
    is_float32,
    is_sharded,
    swapped_attributes,
    switch_dropout_off,
)
from ..models.load_info import load_info
from ..models.policy import Policy
from ..models.reference import Reference
from ..records import Model, Rows, each_row
from ..rollout import Episodes, Evaluation, Prompts, Rewards, Rollout
from ..runtime.checkpoints import FORMAT, read_marker, starting_point
from ..runtime.devices import without_cudnn_attention
from ..runtime.footprint import Workload
from ..runtime.migrations import EARLIER_NUM_ROLLOUTS, began_before_format_3, clips_head_with_policy
from ..runtime.mixin import SafeTrainerMixin
from ..runtime.processes import all_reduce_sum, failing_together
from ..runtime.resuming import description_of_model, description_of_trained, hash_of_rows
from ..statistics import explained_variance, masked_sum
from ..terminal import printable
from . import setup
from .advantages import AdvantageEstimator
from .config import PPOConfig, built_in_settings
from .losses import cispo_loss, clipped_loss, is_clipped, ratio_of, token_weights
from .metrics import Logs, ReportCallback, evaluation_of, rollout_metrics
from .prompts import PromptEncoder, check_has_prompts
from .refill import refilled
from .sampling import changes_distribution, check_sampling, generation_config_of, sampler_of, with_turns
from .state import SavedState, load_rollout, save_rollout
from .streams import Stream, as_rows
from .workload import longest_prompt, other_model_bytes, rl_workload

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
    "shuffle_dataset",
)


class PPOTrainer(SafeTrainerMixin, Trainer):
    """Trains a causal language model on rewards for whole completions, their tokens or their spans.

    Args:
        model: A Hub id, a folder, or a model.
        reward_funcs: One or a list: functions as in docs/rewards.md, or reward models or their names.
        train_dataset: Rows with a `prompt`, as text or messages, or a stream of them. Other columns go to the rewards.
        compute_metrics: Called like a reward function on all of an evaluation's completions; returns a dict.
        peft_config: Train this adapter in place of the weights.
        value_model: A critic in place of a head on `model`: a reward model or a language model, or its name.
        ref_model: The reference for the KL penalty, or its name. By default, `model` as it is now.
        tools, environment_factory, rollout_func: As in TRL's `GRPOTrainer`. See docs/agents.md.
        text_environment: Makes an object with GEM's `reset(seed)` and `step(text)`. It needs no dataset or reward.

    The rest are `Trainer`'s. docs/algorithm.md says which methods a subclass may override.
    """

    rollout: Rollout | None
    sampler: Sampler
    policy: Policy
    critic: Critic
    reference: Reference
    estimator: AdvantageEstimator
    _encoder: PromptEncoder
    _logs: Logs
    _report: ReportCallback
    _draws: int
    _steps_taken: int

    def collect_rollout(self, prompts: Prompts, *, training: bool = True) -> Rollout:
        self.sampler.sync_weights()
        with failing_together():  # each process works alone in here
            episodes, rewards = self._sample_and_score(prompts)
            needs_kl = not training or self._needs_kl()
            kl = episodes.logprobs - (self.reference.logprobs(episodes) if needs_kl else episodes.logprobs)
        if training:
            self.estimator.update_reward_scale(rewards)
        advantages, returns = self.compute_advantages(episodes, rewards, kl)
        if episodes.sampler_logprobs is not None:
            advantages = advantages * importance_correction(episodes, self.args, changes_distribution(self.args))
        mask = self.estimator.loss_mask(episodes, rewards)
        return Rollout.of((prompts, episodes, rewards, kl), mask, advantages, returns)

    def _sample_and_score(self, prompts: Prompts) -> tuple[Episodes, Rewards]:
        """An evaluation is taken in parts, where it would need more environments at once than training does."""
        count, most = len(prompts.ids), self.args.num_rollouts // self.args.world_size
        if count > most and self._environments and self._environments.kinds:
            parts = [self._sample_and_score(prompts.select(range(count)[i : i + most])) for i in range(0, count, most)]
            return Episodes.joined([part[0] for part in parts]), Rewards.joined([part[1] for part in parts])
        episodes = self.critic.add_values(self.policy.add_logprobs(self.sampler.sample(prompts)))
        return episodes, self.compute_rewards(prompts, episodes)

    def compute_rewards(self, prompts: Prompts, episodes: Episodes) -> Rewards:
        """Each reward function's scores, on the tokens. Evaluation calls this too."""
        return self.reward_manager(prompts, episodes)

    def compute_advantages(self, episodes: Episodes, rewards: Rewards, kl: Tensor) -> tuple[Tensor, Tensor]:
        """Advantages and returns, (batch, tokens) like `kl`. All processes call this together, in evaluation too."""
        return self.estimator(episodes, rewards, kl)

    def policy_loss(self, logprobs: Tensor, batch: Rollout) -> Tensor:
        """A loss for each token, (batch, tokens) like `logprobs`. Only those in `batch.loss_mask` count."""
        ratio, (low, high) = ratio_of(logprobs, batch, self.args.importance_sampling_level), self._clip_range()
        if self.args.loss_type == "cispo":
            return cispo_loss(logprobs, ratio, batch.advantages, 1 + high)
        return clipped_loss(ratio, batch.advantages, low, high)

    def get_batch_samples(self, _ticks: Any, num_batches: int, device: torch.device) -> tuple[list[Any], Any]:
        """This step's micro-batches and their count of tokens. Collects a rollout when the last is used up."""
        if self._is_finished():
            return [], None
        step, schedule = self.state.global_step, self._schedule
        self._logs.start_step(time.perf_counter(), self.args.num_rollouts / schedule.steps_per_rollout)
        self._check_settings()
        self._check_models()
        self._before_step = step, self._saved_state()
        if step % schedule.steps_per_rollout == 0:
            self.rollout = self._report.rollout = None  # frees the frozen blocks' output first
            self.rollout = self._next_rollout()
        assert self.rollout is not None
        if self._steps_taken == 0:  # after the checks of the forward pass, which find the head's scale and cap
            with self.accelerator.autocast():
                self.policy.checks.check_gradient()
        self._steps_taken += 1

        rollout, rows = self.rollout, schedule.minibatch_rows(step).to(device)
        tokens, size = self._tokens_of(rollout, rows), len(rows) * self.args.world_size
        self._logs.add_sums(tokens=rollout.loss_mask[rows].sum())
        batches = self._micro_batches(rollout, rows, num_batches)
        self._minibatch = batches, tokens
        return [{"rollout": batch, "rows": size} for batch in batches], tokens

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        with self.policy.updating():
            return super().training_step(*args, **kwargs)

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        args, batch, tokens = self.args, inputs["rollout"], num_items_in_batch
        is_warmup = self.state.global_step < args.critic_warmup_steps
        self.policy.detach_critic = args.detach_critic or is_warmup
        switch_dropout_off(self.policy.model)  # `Trainer` has just switched it on
        weights = token_weights(args.loss_type, batch.loss_mask, tokens, inputs["rows"], args.max_completion_length)
        weights = weights * self._even_weight(batch, tokens) if args.loss_type == "bnpo" else weights

        def weighted_loss(logprobs: Tensor) -> Tensor:
            return weights * batch.by_token(self.policy_loss(logprobs, batch), "policy_loss")

        by_token = not self._overrides("policy_loss") and args.importance_sampling_level == "token"
        with self.accelerator.autocast():
            with_aux_loss = self._aux_loss_coef > 0
            # As in TRL, a completion that is masked for being cut off does not count in the experts' balance either.
            read = batch.without_truncated() if with_aux_loss and args.mask_truncated_completions else batch
            output = self.policy.forward(read, model, with_aux_loss=with_aux_loss)
            entropy_coef = self._entropy_coef(batch, tokens)
            loss, logprobs = self.policy.loss(output, batch, weighted_loss, entropy_coef, by_token=by_token)
            value_loss = self.critic.loss(output, batch)
        self._logs.add_sums(**self._update_metrics(logprobs, weighted_loss(logprobs), batch), value_loss=value_loss)
        if output.aux_loss is not None:
            aux_loss = output.aux_loss * (
                0 if batch.is_blank else tokens / (args.gradient_accumulation_steps * args.world_size)
            )
            self._logs.add_sums(aux_loss=aux_loss)
            loss = loss + self._aux_loss_coef * aux_loss
        # The engines average over processes, and expect a gradient for every trained weight, be it 0.
        loss = (loss * 0 if is_warmup else loss) + (0 if value_loss is None else args.vf_coef * value_loss)
        return loss * args.world_size / tokens

    def _next_rollout(self) -> Rollout:
        rollout = self._report.rollout = self._draw()
        kl = rollout.origin[3]
        if self.args.refill_groups:
            rollout, metrics = refilled(rollout, self._draw, self._without_kl, self.args.refill_groups, self._schedule)
            self._logs.join_rollouts(1 + int(metrics["refill/rounds"]), metrics)
        if self.state.global_step >= self.args.critic_warmup_steps:  # until then the KL is 0, whatever its price
            self.estimator.update_kl_coef(kl)
        return rollout

    def _draw(self) -> Rollout:
        """Collect a rollout from the next prompts, and log it."""
        args, schedule, index = self.args, self._schedule, self._draws
        set_seed(schedule.global_seed(index))
        with failing_together():  # a stream runs the user's code
            rows: Any = self.train_dataset if self._stream is None else self._stream.take()
            indices = schedule.prompt_rows(index, len(rows) if self._stream is None else None)
            uniforms = schedule.uniforms(index, args.max_completion_length)
            prompts = self._encoder.prompts(rows, "train_dataset", indices, schedule.groups(), uniforms)
        prompts.seed, self._draws = (schedule.data_seed, index), index + 1
        with self._inference():
            rollout = self.collect_rollout(prompts)
            self.critic.calibrate(rollout.origin[1], all_reduce_sum)

        metrics = self._rollout_metrics(rollout, grouped=args.num_generations > 1)
        metrics["kl_coef"] = self.estimator.kl_coef
        if not self._needs_kl():
            metrics["kl"] = self._logs.latest.get("kl", 0.0)
        if args.advantage_estimator == "gae":
            values, returns = rollout.values[rollout.loss_mask], rollout.returns[rollout.loss_mask]
            metrics["explained_variance"] = explained_variance(values, returns, all_reduce_sum)
        self._logs.add_rollout(metrics)
        return rollout

    def _micro_batches(self, rollout: Rollout, rows: Tensor, count: int) -> list[Rollout]:
        args = self.args
        if args.num_generations > 1:  # a group shares its prompt only within a micro-batch, so it is kept side by side
            rows = rows.sort().values
        if count > 1 and self._averages_micro_batches():
            # TRL makes its own from rows of like length.
            rows = rows[(rollout.completion_mask.sum(1) * rollout.loss_mask.any(1))[rows].argsort(stable=True)]
        if self._may_skip_rows() and len(useful := rows[rollout.advantages[rows].any(1)]) < len(rows):
            return rollout.micro_batches(useful, count, -(-len(useful) // args.per_device_train_batch_size))
        return rollout.micro_batches(rows, count)

    def _averages_micro_batches(self) -> bool:
        return self.args.loss_type == "bnpo" or bool(self._aux_loss_coef)

    def _may_skip_rows(self) -> bool:
        """Whether a row whose advantages are all 0 adds nothing to the gradient."""
        args = self.args
        has_other_terms = args.advantage_estimator == "gae" or args.entropy_coef or self._overrides("policy_loss")
        return not (has_other_terms or self._averages_micro_batches())

    def _tokens_of(self, rollout: Rollout, rows: Tensor) -> Tensor:
        """What the step's loss is divided by."""
        return all_reduce_sum(rollout.loss_mask[rows].sum()).clamp(min=1)

    def _even_weight(self, batch: Rollout, tokens: Tensor) -> Tensor:
        """The weight of `batch`'s tokens at which all micro-batches of all processes count alike."""
        return tokens / (
            self.args.gradient_accumulation_steps * self.args.world_size * batch.loss_mask.sum().clamp(min=1)
        )

    def _entropy_coef(self, batch: Rollout, tokens: Tensor) -> float:
        return self.args.entropy_coef

    def _without_kl(self, rollout: Rollout) -> Tensor:
        """The advantages that the rewards alone give."""
        _, episodes, rewards, kl = rollout.origin
        return self.compute_advantages(episodes, rewards, 0 * kl)[0] if self.estimator.kl_coef else rollout.advantages

    def _rollout_metrics(
        self, rollout: Rollout, *, grouped: bool, shared: bool = True, training: bool = True
    ) -> dict[str, float]:
        return rollout_metrics(rollout, grouped=grouped, shared=shared)

    def _update_metrics(self, logprobs: Tensor, losses: Tensor, batch: Rollout) -> dict[str, Tensor]:
        """Sums over the trained tokens."""
        (low, high), change = self._clipped(logprobs, batch), logprobs - batch.logprobs
        by_token = {"policy_loss": losses, "clip_fraction": low | high, "approx_kl": 0.5 * change.square()}
        return {name: masked_sum(values, batch.loss_mask).sum() for name, values in by_token.items()}

    def _clipped(self, logprobs: Tensor, batch: Rollout) -> tuple[Tensor, Tensor]:
        ratio = ratio_of(logprobs, batch, self.args.importance_sampling_level)
        return is_clipped(ratio, batch.advantages, *self._clip_range())

    def __init__(
        self,
        model: str | Model,
        reward_funcs: Any = None,
        args: PPOConfig | None = None,
        train_dataset: Rows | IterableDataset | None = None,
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
        text_environment: Any = None,
        rollout_func: Callable[[list[Any], Any], dict[str, Any]] | None = None,
    ) -> None:
        args = PPOConfig() if args is None else copy.copy(args)
        if not isinstance(args, PPOConfig):
            raise TypeError(f"args is a {type(args).__name__}; expected hf_rlhf_ext.PPOConfig.")
        environments = setup.environments_of(tools, environment_factory, text_environment, args)
        if rollout_func and (environments or args.use_vllm):
            raise ValueError("rollout_func samples by itself, so it takes the place of tools, environments and vLLM.")
        check_sampling(args)  # before any model is loaded
        self._environments, self._has_rollout_func = environments, rollout_func is not None
        self.args: Any = args
        self._schedule, self._stream, self._draws = setup.schedule_of(args), cast(Stream | None, None), 0
        train_dataset = setup.with_prompts(train_dataset, environments, args)
        eval_dataset = None if eval_dataset is None else self._eval_rows(eval_dataset)
        datasets = {"train_dataset": self._known_rows(train_dataset), **_named(eval_dataset, "eval_dataset")}
        for name, dataset in datasets.items():
            check_has_prompts(dataset, name)
        if optimizers[0] is not None and peft_config is not None:
            raise ValueError("Your optimiser cannot hold an adapter that is not made yet. Pass a model that has it.")
        functions = setup.reward_functions(
            reward_funcs, reward_processing_classes, args, [*datasets.values()], environments, self._has_rollout_func
        )
        model, tokenizer = setup.model_and_tokenizer(model, processing_class, peft_config, args)
        value_model = value_model and setup.value_model_for(value_model, model, tokenizer, args)
        ref_model = ref_model and setup.ref_model_for(ref_model, model, tokenizer, args)
        self._fixed = {
            name: companion and description_of_model(companion)
            for name, companion in (("value_model", value_model), ("ref_model", ref_model))
        }
        self._fixed["tools"] = environments and environments.description()

        prompt_limit = setup.prompt_limit([model, value_model, ref_model], args)
        self._encoder = PromptEncoder(tokenizer, prompt_limit, cast(Any, args.chat_template_kwargs))
        self._encoder.keeps_frame = False  # until `train` knows whether it resumes a run from before that
        for name, dataset in datasets.items():
            self._encoder.check(dataset, name)
        self._encoder.keeps_frame = True
        self._derived_steps = None
        if args.max_steps <= 0:
            args.max_steps = self._derived_steps = self._steps_through(train_dataset)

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
        # Autocast's cache would hold a 16-bit copy of all trained weights, though a pass uses each weight once.
        self.accelerator.autocast_handler = AutocastKwargs(cache_enabled=False)
        if self.is_fsdp_enabled and self.accelerator.state.fsdp_plugin.fsdp_version != 2:
            raise ValueError("PPO does not work with FSDP 1, whose weights are flattened. Set fsdp_version: 2.")
        with_head = args.advantage_estimator == "gae" and value_model is None
        self.policy = setup.policy_of(model, args, with_head=with_head, sharded=is_sharded(self.accelerator))
        if self.optimizer is not None and self.policy.value_head is not None:
            setup.give_critic_its_rate(self.optimizer, self.lr_scheduler, self.policy.value_head, args)
        self.sampler = self._sampler(environments, rollout_func)
        with self._gather_weights():
            self.critic = setup.critic_of(self.policy, value_model, args)
            self.reference = setup.reference_of(self.policy, ref_model, args)
        if not self._always_needs_kl():
            self.reference.move_to_host()
        self.reward_manager = setup.reward_manager_of(functions, tokenizer, environments, args)
        self.estimator = AdvantageEstimator(args)
        self.add_callback(_CriticCallback(self))
        self._generation_config = generation_config_of(model, tokenizer, args)
        self._logs = Logs()
        self._report = ReportCallback(self.reward_manager, self.estimator, model.config.name_or_path)
        self.add_callback(self._report)
        self.rollout = None
        self._resumed: SavedState | None = None
        self._signature: list[float] = []
        self._steps_taken, self._clips_head_apart = 0, args.detach_critic
        self._aux_loss_coef, self._settings = setup.aux_loss_coef(model, args), built_in_settings(args)

    def _sampler(self, environments: Environments | None, rollout_func: Callable[..., Any] | None) -> Sampler:
        tokenizer, args = self.processing_class, self.args
        if rollout_func is not None:
            ends = {*eos_ids_of(self.policy.model, tokenizer), tokenizer.pad_token_id}
            vocabulary = self.policy.model.config.get_text_config().vocab_size
            return FunctionSampler(lambda prompts: rollout_func(prompts, self), ends, vocabulary, args.device)
        sampler = sampler_of(self.policy, tokenizer, self.accelerator, args)
        return with_turns(sampler, environments, self._encoder, self.policy, args)

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        self._check_settings()
        self._steps_taken, self._draws, self.rollout, self._resumed, self._report.rollout = 0, 0, None, None, None
        self._take_defaults(
            self.args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        )
        self._take_dataset()
        if self.args.should_log and self.args.log_level not in ("error", "critical"):
            print(printable(setup.description_of_run(self.args, self.reward_manager)), file=sys.stderr, flush=True)
        with dropout_restored(self.policy.model), self._sampling_settings(), without_cudnn_attention():
            output = super().train(resume_from_checkpoint, *args, **kwargs)
        if self.args.load_best_model_at_end and self.state.best_model_checkpoint and not is_sharded(self.accelerator):
            self.critic.load(Path(self.state.best_model_checkpoint))
        return output

    def _check_settings(self) -> None:
        for name, value in self._settings.items():
            if getattr(self.args, name) != value:
                raise ValueError(
                    f"{name} was changed from {value!r} to {getattr(self.args, name)!r}, but the trainer is built on "
                    "it. Set it before the trainer is made."
                )

    def _take_defaults(self, resume: str | bool | None) -> None:
        """A run goes on under the defaults with which it began."""
        args, checkpoint = self.args, resume and starting_point(self.args.output_dir, resume)
        marker = read_marker(checkpoint) if checkpoint else {"began_in_format": FORMAT}
        is_early = began_before_format_3(marker)
        self._clips_head_apart = args.detach_critic and not clips_head_with_policy(marker)
        if self.is_deepspeed_enabled and args.detach_critic and not is_early and type(self.critic) is HeadCritic:
            self.critic = SeparateHead(self.policy, self.critic.head, args)
            self.reference.weights = {k: x for k, x in self.reference.weights.items() if "value_head." not in k}
        self.estimator.shares_stops = is_early
        self.reward_manager.uses_own_reach = self._encoder.keeps_frame = not is_early
        self._aux_loss_coef = setup.aux_loss_coef(self.policy.model, args) * (not is_early)
        if is_early and args.chose_num_rollouts:
            args.num_rollouts = self._settings["num_rollouts"] = EARLIER_NUM_ROLLOUTS
        self._schedule = setup.schedule_of(args, keeps_groups=not is_early)
        if args.num_rollouts < self._schedule.minibatch_size and not (is_early or args.takes_short_steps):
            raise ValueError(
                f"num_rollouts is {args.num_rollouts}, less than a minibatch of {self._schedule.minibatch_size}: "
                "per_device_train_batch_size × gradient_accumulation_steps × processes. Raise it, or lower those."
            )

    def _known_rows(self, dataset: Any) -> Rows:
        """All of a dataset's rows. A stream is opened, and gives its first block."""
        args = self.args
        if not isinstance(dataset, IterableDataset):
            self._stream = None
            return dataset
        if args.max_steps <= 0 and not args.total_episodes:
            raise ValueError("train_dataset is a stream, which has no length. Set max_steps or total_episodes.")
        if self._stream is None or self._stream.taken or self._stream.dataset is not dataset:
            seed = self._schedule.data_seed if args.shuffle_dataset else None
            self._stream = Stream(dataset, args.num_rollouts // args.num_generations, seed, self._schedule.data_seed)
        return self._stream.block

    def _take_dataset(self) -> None:
        """`train_dataset` may have been changed or replaced since the trainer was made."""
        dataset, args = self._known_rows(self.train_dataset), self.args
        fingerprint = self._encoder.check(dataset, "train_dataset")
        for name, rows in _named(self.eval_dataset, "eval_dataset").items():
            self._encoder.check(as_rows(rows), name)
        setup.check_rewards_fit(self.reward_manager.functions, dataset, self._environments, self._has_rollout_func)
        if args.max_steps == self._derived_steps:
            args.max_steps = self._derived_steps = self._steps_through(dataset)
        self._fixed |= {
            **{name: getattr(args, name) for name in _FIXED_ON_RESUME},
            "the minibatch size": self._schedule.minibatch_size,
            "what is trained": description_of_trained(self.policy.model, self.reference.weights),
            "train_dataset": f"{len(dataset)} prompts with hash {fingerprint[:12]}",
            "the hash of train_dataset's rows": hash_of_rows(each_row(dataset)),
            "whether beta is set": bool(getattr(args, "beta", 0)),  # a saved rollout holds the reference's log-probs
        }
        if self._stream is not None:
            self._fixed |= dict.fromkeys(["train_dataset", "the hash of train_dataset's rows"], "a stream")

    def _fixed_on_resume(self) -> dict[str, Any]:
        return self._fixed

    def _workload(self) -> Workload:
        rows = self.train_dataset if self._stream is None else self._stream.block
        other_models = other_model_bytes(self.reference, self.critic, self.reward_manager.functions)
        return rl_workload(self.policy, self.args, longest_prompt(self._encoder, rows), other_models)

    def _steps_through(self, dataset: Rows) -> int:
        args = self.args
        return self._schedule.steps_for(
            args.total_episodes or args.num_train_epochs * len(dataset) * args.num_generations
        )

    def _steps_an_epoch(self, prompts: int) -> int:
        return self._schedule.steps_for(prompts * self.args.num_generations)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        is_new = self.optimizer is None
        optimizer = super().create_optimizer(*args, **kwargs)
        if is_new and type(self.critic) is HeadCritic:
            setup.give_critic_its_rate(optimizer, None, self.critic.head, self.args)
        return optimizer

    def get_train_dataloader(self) -> DataLoader:
        """A dummy, whose length lets `Trainer` count epochs. The real batches come from `get_batch_samples`."""
        steps = self.args.max_steps if self._stream else self._steps_an_epoch(len(self.train_dataset))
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
            metrics |= speed_metrics(prefix, started, num_samples=len(dataset), num_steps=1)
        self.log(metrics)
        self.control: Any = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def sample(self, dataset: Rows | None = None, *, reference: bool = False) -> Evaluation:
        """`evaluate`'s metrics and the episodes behind them, unlogged. `reference` samples the model as it began."""
        dataset, generations = self._eval_rows(dataset), self.args.num_generations_eval or self.args.num_generations
        self._check_settings()
        self._encoder.check(dataset, "eval_dataset")
        own = self._schedule.evaluation_rows(count := len(dataset) * generations)
        uniforms, group = self._schedule.evaluation_uniforms(count, self.policy.max_new_tokens)[own], own // generations
        prompts = self._encoder.prompts(dataset, "eval_dataset", group.tolist(), group, uniforms)
        prompts.seed = (self._schedule.data_seed,)
        with self._inference(), self.reference.reference_weights() if reference else nullcontext():
            rollout = self.collect_rollout(prompts, training=False)
            metrics = self._rollout_metrics(rollout, grouped=generations > 1, shared=len(own) < count, training=False)
            parts = rollout, metrics, self.reward_manager, self.estimator
            return evaluation_of(*parts, own.tolist(), dataset, generations, self.compute_metrics)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs |= self._flush_logs()
        super().log(logs | {"episodes": self._draws * self.args.num_rollouts}, start_time)

    def _flush_logs(self) -> dict[str, float]:
        return self._logs.flush()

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
        estimator, stream = self.estimator, self._stream.state_dict() if self._stream else None
        carried = estimator.kl_coef, estimator.running_std, self._logs.latest
        return SavedState(self._signature, *carried, self.args.kl_coef, self._draws, stream)

    def _restore(self, folder: Path) -> None:
        self._resumed = saved = SavedState.load(folder, self._fixed, self._schedule.steps_per_rollout)
        self._draws = saved.draws
        if self._stream is not None and saved.stream is not None:
            self._stream.load_state_dict(saved.stream)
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
                    is_exact = is_float32(self.policy.model) and not load_info(self.policy.model).was_in_16_bits
                    self._resumed.check_reference(self._signature, is_exact)
            self.policy.checks.checked_tokens = 0
            if self.rollout is not None and self.state.global_step % self._schedule.steps_per_rollout:
                self.policy.check(self.rollout)

    def _needs_kl(self) -> bool:
        is_logged = self.state.global_step // self._schedule.steps_per_rollout % _ROLLOUTS_BETWEEN_KLS == 0
        return is_logged or self._always_needs_kl()

    def _always_needs_kl(self) -> bool:
        return self.args.kl_coef > 0 or self._overrides("compute_advantages")

    def _overrides(self, method: str) -> bool:
        return not str(getattr(getattr(self, method), "__module__", "")).startswith(f"{__package__}.")

    def _clip_range(self) -> tuple[float, float]:
        """How far below and above 1. As in TRL, cispo's `epsilon_high` is the largest ratio itself."""
        args = self.args
        if args.loss_type == "cispo":
            return 1.0, (args.epsilon_high or 5.0) - 1
        return args.cliprange, args.epsilon_high or args.cliprange

    def _rate(self) -> float:
        """The share of its full learning rate that the schedule gives this step."""
        group = self.optimizer.param_groups[0]
        full = group.get("initial_lr", self.args.learning_rate)
        return float(group["lr"]) / full if full else 1.0

    def _eval_rows(self, given: Any) -> Any:
        if given is None and self.eval_dataset is None:
            raise ValueError("Evaluation needs an eval_dataset.")
        rows = self.eval_dataset if given is None else as_rows(given)
        return setup.with_prompts(rows, self._environments, self.args)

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
