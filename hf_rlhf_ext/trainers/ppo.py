"""The RL loop as a `transformers.Trainer`. The algorithm is in `rollouts/collecting.py` and `rollouts/loss.py`."""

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
from transformers import PreTrainedTokenizerBase, Trainer, TrainerCallback, TrainerControl, TrainerState
from transformers.trainer_utils import speed_metrics

from ..algorithms.statistics import explained_variance
from ..episodes import Rollout
from ..models.layers import causal_lm, dropout_restored, is_exact, switch_dropout_off
from ..models.sharding import is_sharded, whole_weights
from ..models.swapping import swapped_attributes
from ..records import Model, Rows
from ..reports.watching import Watcher
from ..rollouts.evaluation import Evaluation, evaluate
from ..rollouts.loss import PPOLoss
from ..rollouts.metrics import Logs, rollout_metrics
from ..rollouts.prompts import PromptEncoder, check_has_prompts
from ..rollouts.saving import SavedState, load_rollout, save_rollout
from ..runtime.checkpoints import read_marker
from ..runtime.devices import without_cudnn_attention
from ..runtime.guarding import Guarded
from ..runtime.processes import all_reduce_sum
from ..runtime.resuming import description_of_model, description_of_trained
from ..sampling.protocol import Sampler
from ..sampling.rollout_func import FunctionSampler
from ..sampling.stopping import eos_ids_of
from ..sampling.tool_calls import ToolFormat
from ..sampling.tools import Toolbox
from ..sampling.turns import TurnSampler
from . import ppo_models, ppo_setup
from .ppo_config import PPOConfig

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


class PPOTrainer(Guarded, Trainer):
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

    The rest are `Trainer`'s.
    """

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
        self._sources = toolbox, rollout_func is not None
        train_dataset = ppo_setup.with_prompts(train_dataset, toolbox, args)
        if eval_dataset is not None and not isinstance(eval_dataset, dict):
            eval_dataset = ppo_setup.with_prompts(eval_dataset, toolbox, args)
        datasets = {"train_dataset": train_dataset, **_named(eval_dataset, "eval_dataset")}
        for name, dataset in datasets.items():
            check_has_prompts(dataset, name)
        if optimizers[0] is not None and peft_config is not None:
            raise ValueError("Your optimiser cannot hold an adapter that is not made yet. Pass a model that has it.")
        functions = ppo_setup.reward_functions(
            reward_funcs, reward_processing_classes, args, list(datasets.values()), *self._sources
        )
        model, tokenizer = ppo_models.model_and_tokenizer(model, processing_class, peft_config, args)
        value_model = value_model and ppo_models.value_model_for(value_model, model, tokenizer, args)
        ref_model = ref_model and ppo_models.ref_model_for(ref_model, model, tokenizer, args)
        self._fixed = {
            name: companion and description_of_model(companion)
            for name, companion in (("value_model", value_model), ("ref_model", ref_model))
        }
        self._fixed["tools"] = toolbox and str([x["function"]["name"] for own in toolbox.schemas.values() for x in own])

        prompt_limit = ppo_models.prompt_limit([model, value_model, ref_model], args)
        self._encoder = PromptEncoder(tokenizer, prompt_limit, cast(Any, args.chat_template_kwargs))
        for name, dataset in datasets.items():
            self._encoder.check(dataset, name)
        self._schedule = ppo_setup.schedule_of(args)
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
        ppo_setup.check_fsdp_version(self)
        with_head = args.advantage_estimator == "gae" and value_model is None
        self._policy = ppo_setup.policy_of(model, args, with_head=with_head, sharded=is_sharded(self.accelerator))
        if self.optimizer is not None and self._policy.value_head is not None:
            ppo_setup.give_critic_its_rate(self.optimizer, self.lr_scheduler, self._policy.value_head, args)
        sampler = self._sampler(toolbox, rollout_func)
        with self._whole_weights():
            self._collector = ppo_setup.collector_of(
                self._policy, tokenizer, functions, value_model, ref_model, toolbox, sampler, args
            )
        if args.critic_warmup_steps:
            self.add_callback(_CriticWarmup(self._policy.value_head))
        self._generation_config = ppo_models.generation_config_of(model, tokenizer, args)
        self._logs, self._watcher = Logs(), Watcher(self._collector.rewards)
        self.add_callback(self._watcher)
        self._rollout: Rollout | None = None
        self._resumed: SavedState | None = None
        self._signature: list[float] = []
        self._steps_taken, self._clips_head_apart = 0, args.detach_critic

    def _sampler(self, toolbox: Toolbox | None, rollout_func: Callable[..., Any] | None) -> Sampler:
        tokenizer, args = self.processing_class, self.args
        if rollout_func is not None:
            ends = {*eos_ids_of(self._policy.model, tokenizer), tokenizer.pad_token_id}
            return FunctionSampler(lambda prompts: rollout_func(prompts, self), ends, args.device)
        sampler = ppo_setup.sampler_of(self._policy, tokenizer, self.accelerator, args)
        if toolbox is None:
            return sampler
        encode, options = self._encoder.fitted, self._encoder.template_kwargs
        most, with_values = args.max_tool_calling_iterations, self._policy.value_head is not None
        return TurnSampler(sampler, toolbox, ToolFormat(tokenizer), encode, options, most, with_values)

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        self._steps_taken, self._rollout, self._resumed = 0, None, None
        self._clips_head_apart, self._watcher.latest = self.args.detach_critic, None
        self._take_dataset()
        with dropout_restored(self._policy.model), self._sampling_settings(), without_cudnn_attention():
            output = super().train(resume_from_checkpoint, *args, **kwargs)
        if self.args.load_best_model_at_end and self.state.best_model_checkpoint and not is_sharded(self.accelerator):
            self._collector.critic.load(Path(self.state.best_model_checkpoint))
        return output

    def _take_dataset(self) -> None:
        """`train_dataset` may have been changed or replaced since the trainer was made."""
        dataset, args = self.train_dataset, self.args
        fingerprint = self._encoder.check(dataset, "train_dataset")
        ppo_setup.check_rewards_fit(self._collector.rewards.scorer.functions, dataset, *self._sources)
        if args.max_steps == self._derived_steps:
            args.max_steps = self._derived_steps = self._steps_through(dataset, args)
        self._fixed |= {
            **{name: getattr(args, name) for name in _FIXED_ON_RESUME},
            "the minibatch size": self._schedule.minibatch_size,
            "what is trained": description_of_trained(self._policy.model, self._collector.reference.weights),
            "train_dataset": f"{len(dataset)} prompts with hash {fingerprint[:12]}",
        }

    def _fixed_on_resume(self) -> dict[str, Any]:
        return self._fixed

    def _steps_through(self, dataset: Rows, args: PPOConfig) -> int:
        episodes = args.total_episodes or args.num_train_epochs * len(dataset) * args.num_generations
        return self._schedule.steps_for(episodes)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        is_new = self.optimizer is None
        optimizer = super().create_optimizer(*args, **kwargs)
        if is_new and self._policy.value_head is not None:
            ppo_setup.give_critic_its_rate(optimizer, None, self._policy.value_head, self.args)
        return optimizer

    def get_train_dataloader(self) -> DataLoader:
        """Only a tick for each micro-batch, so that `Trainer`'s epoch is one pass through the prompts."""
        steps = self._schedule.steps_for(len(self.train_dataset) * self.args.num_generations)
        ticks: Any = range(steps * self.args.gradient_accumulation_steps)
        return DataLoader(ticks)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Any]:
        """This step's micro-batches and their count of tokens. Collects a rollout when the last is used up."""
        started, step = time.perf_counter(), self.state.global_step
        self._check_models()
        if step % self._schedule.steps_per_rollout == 0:
            self._rollout = self._watcher.latest = None  # let go of them first: they hold the trunk's output
            self._rollout = self._collect(step // self._schedule.steps_per_rollout)
        assert self._rollout is not None
        self._steps_taken += 1
        self._logs.start_step(started, self.args.num_rollouts / self._schedule.steps_per_rollout)

        rows = self._schedule.minibatch_rows(step).to(device)
        if self.args.num_generations > 1:  # a group shares its prompt only within a micro-batch
            rows = rows.sort().values
        batches = [self._rollout.select(part if len(part) else rows[:1]) for part in rows.tensor_split(num_batches)]
        for batch in batches[len(rows) :]:  # a short minibatch leaves these empty, but the engines count them
            batch.loss_mask = torch.zeros_like(batch.loss_mask)
        own_tokens = self._rollout.loss_mask[rows].sum()
        tokens = all_reduce_sum(own_tokens).clamp(min=1)
        self._logs.add_sums(tokens=own_tokens)
        if (value_loss := self._collector.critic.update(batches, tokens, self._rate(), all_reduce_sum)) is not None:
            self._logs.add_sums(value_loss=value_loss)
        return [{"rollout": batch, "rows": len(rows) * self.args.world_size} for batch in batches], tokens

    def _collect(self, index: int) -> Rollout:
        args, schedule, collector = self.args, self._schedule, self._collector
        set_seed(schedule.global_seed(index))
        places = schedule.prompt_rows(index, len(self.train_dataset))
        uniforms = schedule.uniforms(index, args.max_completion_length)
        prompts = self._encoder.prompts(self.train_dataset, "train_dataset", places, schedule.groups(), uniforms)
        with_kl = args.kl_coef > 0 or index % _ROLLOUTS_BETWEEN_KLS == 0
        with self._inference():
            experience = collector.collect(prompts, all_reduce_sum, training=True, with_kl=with_kl)
            rollout, episodes, _, kl = experience
            collector.critic.calibrate(episodes, all_reduce_sum)

        metrics = rollout_metrics(experience, grouped=args.num_generations > 1) | {"kl_coef": collector.shaping.kl_coef}
        if not with_kl:
            metrics["kl"] = self._logs.latest.get("kl", 0.0)
        if args.advantage_estimator == "gae":
            values, returns = rollout.values[rollout.loss_mask], rollout.returns[rollout.loss_mask]
            metrics["explained_variance"] = explained_variance(values, returns, all_reduce_sum)
        self._logs.add_rollout(metrics)
        self._watcher.latest = prompts, experience
        if self.state.global_step >= args.critic_warmup_steps:  # until then the KL is 0, whatever its price
            collector.shaping.adapt_kl_coef(kl, all_reduce_sum)
        return rollout

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | None = None,
    ) -> Tensor:
        args, policy, tokens = self.args, self._policy, cast(Tensor, num_items_in_batch)
        is_warmup = self.state.global_step < args.critic_warmup_steps
        policy.detach_critic = args.detach_critic or is_warmup
        switch_dropout_off(policy.model)
        with self.accelerator.autocast():
            loss = ppo_setup.from_settings(PPOLoss, args)
            actor, critic, sums = loss.terms(policy, inputs["rollout"], tokens, inputs["rows"], model)
        self._logs.add_sums(**sums)
        # The engines average over processes, and expect a gradient for every trained weight, be it 0.
        return ((actor * 0 if is_warmup else actor) + critic) * args.world_size / tokens

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        """Clipped together with a detached value head's, the policy's gradient would shrink as that one grew."""
        head, limit = self._policy.value_head, self.args.max_grad_norm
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
        with self._inference(), self._collector.reference.first_weights() if reference else nullcontext():
            return evaluate(self._collector, self._encoder, self._schedule, dataset, generations, self.compute_metrics)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs |= self._logs.flush()
        rollouts = -(-self.state.global_step // self._schedule.steps_per_rollout)
        super().log(logs | {"episodes": rollouts * self.args.num_rollouts}, start_time)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Saves a plain model or adapter, with its sampling settings and, apart from it, the critic."""
        folder, args, shaping = Path(output_dir or self.args.output_dir), self.args, self._collector.shaping
        folder.mkdir(parents=True, exist_ok=True)
        is_checkpoint = _internal_call and output_dir is not None  # and not a push to the Hub
        with self._whole_weights():
            if args.should_save:
                self._collector.critic.save(folder, is_checkpoint=is_checkpoint)
                self._generation_config.save_pretrained(folder)
        if is_checkpoint and args.should_save:
            state = SavedState(self._signature, shaping.kl_coef, shaping.running_std, self._logs.latest, args.kl_coef)
            state.save(folder)
            self._watcher.save(args, self.state, folder)
        if is_checkpoint and self._rollout is not None and self.state.global_step % self._schedule.steps_per_rollout:
            save_rollout(self._rollout, folder, args.process_index)
        with self._sampling_settings():
            super().save_model(output_dir, _internal_call)

    def _restore(self, folder: Path) -> None:
        self._resumed = saved = SavedState.load(folder, self._fixed)
        self._clips_head_apart &= read_marker(folder)["began_in_format"] > 1  # such a run goes on as it began
        self._collector.critic.load(folder)
        self._rollout = load_rollout(folder, self.args.process_index, self.args.device)
        self._collector.shaping.running_std, self._logs.latest = saved.running_std, saved.metrics
        if self.args.kl_target is not None and saved.first_kl_coef in (None, self.args.kl_coef):
            self._collector.shaping.kl_coef = saved.kl_coef

    def _check_models(self) -> None:
        """The reference as a run begins or resumes; the fast paths then, and once the policy has moved."""
        has_just_moved = self._steps_taken == 1 or self.state.global_step == self.args.critic_warmup_steps + 1
        if self._steps_taken > 0 and not has_just_moved:
            return
        with self._inference():
            if self._steps_taken == 0:
                self._signature = self._collector.reference.signature()
                if self._resumed is not None:
                    self._resumed.check_reference(self._signature, is_exact(self._policy.model))
            self._policy.sampling_is_checked = False
            if self._rollout is not None:
                self._policy.check(self._rollout)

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
        return swapped_attributes(causal_lm(self._policy.model), generation_config=self._generation_config)

    def _whole_weights(self) -> AbstractContextManager[None]:
        fsdp = getattr(self.accelerator.state, "fsdp_plugin", None)
        return whole_weights(self._policy.model, self.deepspeed, fsdp is None or bool(fsdp.reshard_after_forward))

    @contextmanager
    def _inference(self) -> Iterator[None]:
        model = self._policy.model.eval()
        self._collector.rewards.trainer_state = self.state
        if self._policy.device.type != self.args.device.type:  # DeepSpeed and FSDP move it only when training begins
            model.to(self.args.device)
        with torch.no_grad(), self._whole_weights(), self.accelerator.autocast(), without_cudnn_attention():
            yield


class _CriticWarmup(TrainerCallback):
    """A gradient of 0 would still let weight decay move the policy, and count as a step in Adam's averages."""

    def __init__(self, head: torch.nn.Module | None) -> None:
        self.spared = set() if head is None else set(head.modules())

    def on_pre_optimizer_step(
        self, args: PPOConfig, state: TrainerState, control: TrainerControl, model: nn.Module, **_: Any
    ) -> None:
        if state.global_step < args.critic_warmup_steps:
            for module in set(model.modules()) - self.spared:
                for parameter in module.parameters(recurse=False):
                    parameter.grad = None


def _named(datasets: Any, name: str) -> dict[str, Any]:
    """Like `Trainer`, we take one evaluation set or a dict of them."""
    if isinstance(datasets, dict):
        return {f"{name}_{key}": dataset for key, dataset in datasets.items()}
    return {} if datasets is None else {name: datasets}
