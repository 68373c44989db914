"""PPO as a `transformers.Trainer`."""

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import set_seed
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import Trainer
from transformers.trainer_utils import speed_metrics

from ..algorithms.statistics import explained_variance, moments
from ..models.layers import causal_lm, switch_dropout_off
from ..models.reference import Reference
from ..models.sharding import is_sharded, whole_weights
from ..rewards.scoring import Scorer
from ..rollouts.checking import check_fast_paths, is_exact
from ..rollouts.collecting import Collector
from ..rollouts.credit import Credit
from ..rollouts.loss import FIGURES, summed_ppo_loss
from ..rollouts.prompts import Prompts, check_has_prompts
from ..rollouts.records import Evaluation, Rollout
from ..rollouts.replaying import hidden_states_of
from ..rollouts.sampler import Sampler
from ..rollouts.saving import SavedState, load_rollout, save_rollout
from ..rollouts.stopping import Stopping, eos_ids_of
from . import ppo_setup
from .guarding import Guarded
from .ppo_config import PPOConfig
from .ppo_evaluation import gathered_evaluation, own_rows
from .ppo_logs import Logs
from .processes import failing_together, means, total

_FIXED_ON_RESUME = (
    "seed",
    "data_seed",
    "num_rollouts",
    "num_ppo_epochs",
    "num_layers_unfrozen",
    "train_attention_only",
    "max_completion_length",
    "temperature",
)


class PPOTrainer(Guarded, Trainer):
    """Trains a causal language model on rewards for whole completions, their tokens or their spans.

    Args:
        model: A Hub id, a folder, or a model. As it is now, it is also the reference for the KL penalty.
        reward_funcs: One or a list: functions as in docs/rewards.md, or reward models or their names.
        train_dataset: Rows with a `prompt`, as text or messages. The other columns go to the reward functions.
        compute_metrics: Called like a reward function on all of an evaluation's completions; returns a dict.
        peft_config: Train this adapter in place of the weights.

    The rest are `Trainer`'s.
    """

    def __init__(
        self,
        model: Any,
        reward_funcs: Any,
        args: PPOConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        reward_processing_classes: Any = None,
        compute_metrics: Callable[..., dict[str, float]] | None = None,
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        peft_config: Any = None,
    ) -> None:
        args = PPOConfig() if args is None else copy.copy(args)
        if not isinstance(args, PPOConfig):
            raise TypeError(f"args is a {type(args).__name__}; expected hf_rlhf_ext.PPOConfig.")
        datasets = {"train_dataset": train_dataset, **_named(eval_dataset, "eval_dataset")}
        for name, dataset in datasets.items():
            check_has_prompts(dataset, name)
        if optimizers[0] is not None and peft_config is not None:
            raise ValueError("Your optimiser cannot hold an adapter that is not made yet. Pass a model that has it.")
        functions = ppo_setup.reward_functions(reward_funcs, reward_processing_classes, args, list(datasets.values()))
        model, tokenizer = ppo_setup.model_and_tokenizer(model, processing_class, peft_config, args)

        self._prompt_limit = ppo_setup.prompt_limit(model, args)
        self._encoded = {
            id(rows): Prompts(rows, tokenizer, self._prompt_limit, name) for name, rows in datasets.items()
        }
        self._prompts = self._encoded[id(train_dataset)]
        self._schedule = ppo_setup.schedule_of(args)
        if args.max_steps <= 0:
            args.max_steps = self._schedule.steps_for(args.total_episodes or args.num_train_epochs * len(self._prompts))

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
        self._policy = ppo_setup.policy_of(model, args, is_sharded(self.accelerator))
        if self.optimizer is not None:
            ppo_setup.give_critic_its_rate(self.optimizer, self.lr_scheduler, self._policy.value_head, args)
        with self._whole_weights():
            reference = Reference(model, args.device)
        stopping = Stopping(tokenizer, eos_ids_of(model, tokenizer), args.stop_strings or ())
        sampler = Sampler(self._policy, stopping, args.top_k, args.top_p, args.local_rollout_forward_batch_size)
        scorer = Scorer(functions, args.reward_weights, tokenizer)
        self._collector = Collector(sampler, reference, scorer, args.per_device_train_batch_size)
        self._credit = Credit(**{f.name: getattr(args, f.name) for f in fields(Credit) if f.name != "spread"})
        self._logs = Logs()
        self._rollout: Rollout | None = None
        self._resumed: SavedState | None = None
        self._signature: list[float] = []
        self._steps_taken = 0

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        self._steps_taken, self._rollout, self._resumed = 0, None, None
        output = super().train(resume_from_checkpoint, *args, **kwargs)
        if self.args.load_best_model_at_end and self.state.best_model_checkpoint and not is_sharded(self.accelerator):
            self._policy.value_head.load(Path(self.state.best_model_checkpoint))
        return output

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        is_new = self.optimizer is None
        optimizer = super().create_optimizer(*args, **kwargs)
        if is_new:
            ppo_setup.give_critic_its_rate(optimizer, None, self._policy.value_head, self.args)
        return optimizer

    def get_train_dataloader(self) -> DataLoader:
        """Only a tick for each micro-batch, so that `Trainer`'s epoch is one pass through the prompts."""
        ticks: Any = range(self._schedule.steps_for(len(self._prompts)) * self.args.gradient_accumulation_steps)
        return DataLoader(ticks)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[list[Any], Any]:
        """This step's micro-batches and their count of tokens. Collects a rollout when the last is used up."""
        started, step = time.perf_counter(), self.state.global_step
        if self._steps_taken == 0:
            self._check_reference()
        if step % self._schedule.steps_per_rollout == 0:
            self._rollout = None  # let go of it first: it holds the trunk's output
            self._rollout = self._collect(step // self._schedule.steps_per_rollout)
        assert self._rollout is not None
        if (self._steps_taken == 1 or self._steps_taken == 0 and step > 0) and not is_sharded(self.accelerator):
            with self._inference():
                check_fast_paths(self._policy, self._rollout, just_sampled=False)
        self._steps_taken += 1

        rows = self._schedule.minibatch_rows(step).to(device)
        # A short minibatch can leave a micro-batch empty. It still has to run, as the engines count them.
        batches = [
            {"rollout": self._rollout.select(part if len(part) else rows[:1]), "counts": len(part) > 0}
            for part in rows.tensor_split(num_batches)
        ]
        self._logs.start_step(started, self.args.num_rollouts / self._schedule.steps_per_rollout)
        return batches, total(self._rollout.mask[rows].sum())

    def _collect(self, index: int) -> Rollout:
        set_seed(self._schedule.global_seed(index))
        rows = self._schedule.prompt_rows(index, len(self._prompts))
        uniforms = self._schedule.uniforms(index, self.args.max_completion_length)
        with self._inference():
            with failing_together():
                experience = self._collector.collect(self._prompts, rows, uniforms, self.state)
            if not self._policy.value_head.is_calibrated:
                hidden = hidden_states_of(self._policy, experience.completions, self.args.per_device_train_batch_size)
                self._policy.value_head.calibrate(*moments(hidden.float(), total))

        figures = means(experience.figures()) | {"kl_coef": self._credit.kl_coef}
        rollout = self._credit.assign_and_adapt(experience, total)
        fit = explained_variance(rollout.values[rollout.mask], rollout.returns[rollout.mask], total)
        self._logs.add_rollout(figures | {"explained_variance": fit})
        return rollout

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        args, batch = self.args, inputs["rollout"]
        switch_dropout_off(self._policy.model)
        with self.accelerator.autocast():
            loss, sums = summed_ppo_loss(self._policy, batch, args.cliprange, args.cliprange_value, args.vf_coef, model)
        if not inputs["counts"]:
            return loss * 0
        self._logs.add_update(sums, batch.mask.sum())
        # Every token of the minibatch weighs the same, however it was split. The engines average over processes.
        return loss * args.world_size / num_items_in_batch

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Sample and score one completion for each prompt, log the metrics, and return them."""
        metrics: dict[str, float] = {}
        for prefix, dataset in _named(self._eval_rows(eval_dataset), metric_key_prefix).items():
            started = time.time()
            metrics |= {f"{prefix}_{name}": value for name, value in self.sample(dataset).metrics.items()}
            metrics |= speed_metrics(prefix, started, num_samples=len(dataset))
        self.log(metrics)
        self.control: Any = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def sample(self, dataset: Any = None, *, reference: bool = False) -> Evaluation:
        """`evaluate`'s metrics and the episodes behind them, unlogged. `reference` samples the model as it began."""
        dataset, args = self._eval_rows(dataset), self.args
        check_has_prompts(dataset, "eval_dataset")
        prompts = self._encoded.get(id(dataset)) or Prompts(
            dataset, self.processing_class, self._prompt_limit, "eval_dataset"
        )
        rows = own_rows(prompts, self._schedule)
        uniforms = self._schedule.evaluation_uniforms(len(prompts), args.max_completion_length)[rows]
        with self._inference(), self._collector.reference.active() if reference else nullcontext(), failing_together():
            experience = self._collector.collect(prompts, rows, uniforms, self.state)
        return gathered_evaluation(prompts, rows, experience, self._credit, self.processing_class, self.compute_metrics)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs |= self._logs.flush(FIGURES)
        rollouts = -(-self.state.global_step // self._schedule.steps_per_rollout)
        super().log(logs | {"episodes": rollouts * self.args.num_rollouts}, start_time)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Saves a plain model or adapter, with its sampling settings and, in a file of its own, the value head."""
        folder, args = Path(output_dir or self.args.output_dir), self.args
        folder.mkdir(parents=True, exist_ok=True)
        with self._whole_weights():
            if args.should_save:
                self._policy.value_head.save(folder)
                causal_lm(self._policy.model).generation_config.save_pretrained(folder)
        if _internal_call and output_dir is not None:  # a checkpoint, and not a push to the Hub
            if args.should_save:
                carried = self._credit.kl_coef, self._credit.spread, self._logs.latest
                SavedState(self._fixed(), self._signature, *carried).save(folder)
            if self._rollout is not None and self.state.global_step % self._schedule.steps_per_rollout:
                save_rollout(self._rollout, folder, args.process_index)
        super().save_model(output_dir, _internal_call)

    def _restore(self, folder: Path) -> None:
        self._resumed = saved = SavedState.load(folder)
        saved.check_fixed(self._fixed(), folder)
        self._policy.value_head.load(folder)
        self._rollout = load_rollout(folder, self.args.process_index, self.args.device)
        self._credit.spread, self._logs.latest = saved.spread, saved.figures
        if self.args.kl_target is not None:
            self._credit.kl_coef = saved.kl_coef

    def _fixed(self) -> dict[str, Any]:
        return {
            **{name: getattr(self.args, name) for name in _FIXED_ON_RESUME},
            "the minibatch size": self._schedule.minibatch_size,
            "what is trained": ppo_setup.description_of_trained(self._policy.model, self._collector.reference.weights),
            "train_dataset": f"{len(self._prompts)} prompts with hash {self._prompts.fingerprint[:12]}",
        }

    def _check_reference(self) -> None:
        with self._inference():
            self._signature = self._collector.reference_signature()
            if self._resumed is not None:
                self._resumed.check_reference(self._signature, is_exact(self._policy))

    def _eval_rows(self, given: Any) -> Any:
        if given is None and self.eval_dataset is None:
            raise ValueError("Evaluation needs an eval_dataset.")
        return self.eval_dataset if given is None else given

    def _whole_weights(self) -> AbstractContextManager[None]:
        fsdp = getattr(self.accelerator.state, "fsdp_plugin", None)
        return whole_weights(self._policy.model, self.deepspeed, fsdp is None or bool(fsdp.reshard_after_forward))

    @contextmanager
    def _inference(self) -> Iterator[None]:
        model = self._policy.model.eval()
        if self._policy.device.type != self.args.device.type:  # DeepSpeed and FSDP move it only when training begins
            model.to(self.args.device)
        with torch.no_grad(), self._whole_weights(), self.accelerator.autocast():
            yield


def _named(datasets: Any, name: str) -> dict[str, Any]:
    """Like `Trainer`, we take one evaluation set or a dict of them."""
    if isinstance(datasets, dict):
        return {f"{name}_{key}": dataset for key, dataset in datasets.items()}
    return {} if datasets is None else {name: datasets}
