"""Learning a value for a whole trajectory or for each of its steps, or which spans of a text are at fault."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import is_peft_model, set_seed
from datasets import Dataset
from peft import PeftConfig
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import DataLoader
from transformers import DataCollator, EvalPrediction, PreTrainedTokenizerBase, Trainer, TrainingArguments
from transformers.utils import ModelOutput

from ..collators.base import Collator
from ..collators.spans import SpanCollator, kinds_in
from ..collators.value import StepCollator, ValueCollator
from ..data.padding import IGNORE, pad_id_of
from ..models.layers import causal_lm
from ..models.loading import (
    load_config,
    load_model,
    longest_input,
    record_settings,
    save_beside_adapter,
    span_kinds,
    tokenizer_of,
    with_adapter,
)
from ..models.model_classes import TASKS
from ..records import Model, Rows
from ..runtime.devices import fit_precision, frozen_dtype
from ..runtime.mixin import SafeTrainerMixin
from ..runtime.model_card import Method
from ..runtime.processes import all_reduce_sum, sealed, unsealed
from .value_heads import HeadNeeds

ModelSource = str | Path | Model | Callable[..., Model]


class ValueTrainer(SafeTrainerMixin, Trainer):
    """Trains a sequence-classification model on `value` rows, or a token classifier on `stepwise` or `spans` rows.

    Args:
        model: A model; or a Hub id or folder, which gets the head that the rows call for; or a function that loads
            a model, given `task=` and `num_labels=`.
        data_collator: A `ValueCollator`, `StepCollator` or `SpanCollator`. By default, the one for the rows, with
            `max_length` and `step_separator`.
        train_dataset, eval_dataset: Rows as `load_rows` gives them, or already prepared.
        compute_metrics: The metrics that it returns are added to the built-in ones.
        step_separator: The text between two steps. It is saved with the model.
        peft_config: Train this adapter and the head in place of all weights.

    The other arguments are `Trainer`'s. See docs/value-models.md.

    Example:
        >>> steps = load_rows("steps.jsonl", kind="stepwise")
        >>> ValueTrainer("distilbert/distilgpt2", TrainingArguments("out"), train_dataset=steps).train()
    """

    loss_is_scaled_for_ga = (
        True  # `compute_loss` divides by the labels of the whole step, so `Trainer` must not divide.
    )

    def __init__(
        self,
        model: ModelSource,
        args: TrainingArguments | None = None,
        data_collator: DataCollator | None = None,
        train_dataset: Rows | None = None,
        eval_dataset: Rows | dict[str, Rows] | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        *,
        compute_metrics: Callable[[EvalPrediction], dict[str, float]] | None = None,
        max_length: int = 1024,
        step_separator: str = "\n\n",
        peft_config: PeftConfig | None = None,
        **options: Any,
    ) -> None:
        if args is None:
            args = TrainingArguments()
        if args.batch_eval_metrics or args.label_smoothing_factor or not args.eval_do_concat_batches:
            raise ValueError("Leave batch_eval_metrics, eval_do_concat_batches and label_smoothing_factor unset.")
        if str(args.metric_for_best_model).rpartition("_")[2] in ("mse", "mae"):
            args.greater_is_better = False  # `TrainingArguments` takes only a name that ends in "loss" for an error.

        # The rows choose the collator and the head. A trainer that only evaluates goes by its first evaluation set.
        eval_sets: list[Any] = list(eval_dataset.values()) if isinstance(eval_dataset, dict) else [eval_dataset]
        rows: Rows = eval_sets[0] if train_dataset is None else train_dataset
        tokenizer = processing_class or getattr(data_collator, "tokenizer", None) or tokenizer_of(model)
        context_length = longest_input(model.config if isinstance(model, nn.Module) else None, tokenizer)
        collator = _choose_collator(rows, data_collator, tokenizer, min(max_length, context_length), step_separator)
        if isinstance(collator, SpanCollator) and not collator.kinds:
            collator.kinds = _saved_span_kinds(model) or kinds_in(rows, *filter(None, eval_sets))
            if not collator.kinds:
                raise ValueError("No row has a span, so there is nothing to learn.")
        rows = collator.prepare(rows)
        kinds = getattr(collator, "kinds", ())
        head = HeadNeeds.from_rows(rows)
        if kinds:
            head = replace(head, classes=len(kinds) + 1)  # Class 0 is "no span".

        set_seed(args.seed)  # A new head and a new adapter start from random numbers.
        model = _model_with_head(model, head, tokenizer, peft_config, args)
        fit_precision(model, args)
        # A decoder's head finds a row's last token by this id.
        causal_lm(model).config.get_text_config().pad_token_id = pad_id_of(tokenizer)
        record_settings(model, getattr(collator, "step_separator", step_separator), kinds)

        def all_metrics(prediction: EvalPrediction) -> dict[str, float]:
            built_in = _span_figures if kinds else _value_figures
            metrics = built_in(torch.as_tensor(prediction.predictions), torch.as_tensor(prediction.label_ids))
            return metrics if compute_metrics is None else metrics | compute_metrics(prediction)

        prepared_train = None if train_dataset is None else rows
        super().__init__(
            model, args, collator, prepared_train, eval_dataset, tokenizer, compute_metrics=all_metrics, **options
        )
        if isinstance(eval_dataset, dict):
            self.eval_dataset: Any = {name: self._prepare_rows(part) for name, part in eval_dataset.items()}
        elif eval_dataset is not None:
            self.eval_dataset = rows if train_dataset is None else self._prepare_rows(eval_dataset)

    def compute_loss(
        self,
        model: nn.Module,
        inputs: Mapping[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | None = None,
    ) -> Any:
        """The mean squared error of a head with one output, or else the cross-entropy, as a mean over labels."""
        inputs = unsealed(inputs, self.args.device)
        labels = inputs.pop("labels")
        outputs: ModelOutput = model(**inputs)
        is_labelled = _is_labelled(labels)
        logits = outputs.logits[is_labelled].float()
        labels = labels[is_labelled]
        if logits.shape[1] == 1:
            total = mse_loss(logits[:, 0], labels.float(), reduction="sum")
        else:
            total = cross_entropy(logits, labels.long(), reduction="sum")
        if num_items_in_batch is None:  # in evaluation
            loss = total / len(labels)
        else:
            # Every label weighs the same, however the batch was split. The engines average over processes.
            loss = total * self.args.world_size / num_items_in_batch
        return (loss, outputs) if return_outputs else loss

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Tensor | None]:
        """This step's micro-batches, and how many labels they hold on all processes."""
        batches = [] if self._is_finished() else list(islice(epoch_iterator, num_batches))
        if not batches:
            return [], None
        count = torch.tensor(sum(int(_is_labelled(batch["labels"]).sum()) for batch in batches), device=device)
        # Sealed, since under DeepSpeed `Trainer` would round float labels to 16 bits.
        return [sealed(batch) for batch in batches], all_reduce_sum(count)

    def prediction_step(
        self,
        model: nn.Module,
        inputs: Mapping[str, Tensor],
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        inputs = {key: value.to(self.args.device) for key, value in inputs.items()}
        with torch.no_grad(), self.compute_loss_context_manager():
            loss, outputs = self.compute_loss(model, inputs, return_outputs=True)
        if prediction_loss_only:
            return loss, None, None
        return loss, outputs.logits.float(), inputs["labels"]

    def get_eval_dataloader(self, eval_dataset: str | Rows | None = None) -> DataLoader:
        is_prepared = eval_dataset is None or isinstance(eval_dataset, str) or eval_dataset is self.eval_dataset
        return super().get_eval_dataloader(eval_dataset if is_prepared else self._prepare_rows(eval_dataset))

    def get_test_dataloader(self, test_dataset: Rows) -> DataLoader:
        return super().get_test_dataloader(self._prepare_rows(test_dataset))

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        super().save_model(output_dir, _internal_call)
        if self.args.should_save and is_peft_model(self.model):
            save_beside_adapter(self.model.config, output_dir or self.args.output_dir)

    def _training_method(self) -> Method:
        if isinstance(self.data_collator, SpanCollator):
            return Method("the labels of a span model, one for each token", "span-model")
        if isinstance(self.data_collator, StepCollator):
            return Method("the labels of a step model (a process reward model), one for each step", "step-model")
        return Method("the labels of a value model, one for each trajectory", "value-model")

    def _prepare_rows(self, rows: Rows) -> Dataset:
        # By a copy, or rows whose floats happen to be whole would make the collator expect classes from then on.
        prepared = copy.copy(self.data_collator).prepare(rows)
        HeadNeeds.from_rows(prepared).check(self.model, self.processing_class)
        return prepared


def _choose_collator(
    rows: Rows | None,
    given: DataCollator | None,
    tokenizer: PreTrainedTokenizerBase,
    max_length: int,
    step_separator: str,
) -> Collator:
    first_row = None if rows is None else next(iter(rows), None)
    if first_row is None:
        raise ValueError("ValueTrainer needs rows: its train_dataset is missing or empty.")
    if not step_separator:
        raise ValueError("step_separator is empty, so the steps of a completion could not be told apart.")
    if given is not None:
        if not isinstance(given, ValueCollator | StepCollator):
            expected = "a ValueCollator, a StepCollator or a SpanCollator"
            raise ValueError(f"data_collator is a {type(given).__name__}; expected {expected}.")
        return given
    if "spans" in first_row:
        return SpanCollator(tokenizer, max_length, padding_side="right")
    if "completions" in first_row or hasattr(first_row.get("labels"), "__len__"):
        return StepCollator(tokenizer, max_length, step_separator=step_separator, padding_side="right")
    return ValueCollator(tokenizer, max_length, padding_side="right")


def _saved_span_kinds(model: ModelSource) -> list[str]:
    """The classes of a span model, which it keeps when it is trained further. Empty for any other model."""
    # A recipe passes its bound `load_model`, whose owner knows the model's name.
    source = getattr(getattr(model, "__self__", None), "model_name_or_path", model)
    with suppress(OSError, ValueError):
        if isinstance(model, nn.Module):
            return span_kinds(model.config)
        if not callable(source):
            return span_kinds(load_config(str(source)))
    return []


def _model_with_head(
    source: ModelSource,
    head: HeadNeeds,
    tokenizer: PreTrainedTokenizerBase,
    peft_config: PeftConfig | None,
    args: TrainingArguments,
) -> Model:
    if isinstance(source, str | Path):
        model = load_model(
            source, task=head.task, num_labels=head.num_labels, peft_config=peft_config, frozen_dtype=frozen_dtype(args)
        )
        head.check(model, tokenizer)
        return model
    model = source if isinstance(source, nn.Module) else source(task=head.task, num_labels=head.num_labels)
    head.check(model, tokenizer)
    return model if peft_config is None else with_adapter(model, peft_config, TASKS[head.task].peft_task)


def _is_labelled(labels: Tensor) -> Tensor:
    """A mask like `labels`. A whole trajectory always has a label, even if its value is -100."""
    return labels != IGNORE if labels.ndim == 2 else torch.ones_like(labels, dtype=torch.bool)


# Metrics


def _value_figures(logits: Tensor, labels: Tensor) -> dict[str, float]:
    """The metrics of a value model or a step model.

    Args:
        logits: (rows, outputs) for trajectories, or (rows, tokens, classes) for steps, where class 0 is a wrong step.
        labels: (rows,) or (rows, tokens).
    """
    if logits.shape[-1] == 1:
        values = logits[:, 0]
        error = values - labels
        metrics = {"mse": error.square().mean().item(), "mae": error.abs().mean().item()}
        if labels.min() >= 0 and labels.max() <= 1:
            metrics["accuracy"] = ((values >= 0.5) == (labels >= 0.5)).double().mean().item()
        return metrics
    is_labelled = _is_labelled(labels)
    predicted = logits.argmax(-1)
    metrics = {"accuracy": (predicted == labels)[is_labelled].double().mean().item()}
    if labels.ndim == 2:
        metrics |= first_error_scores(_first_errors((predicted == 0) & is_labelled), _first_errors(labels == 0))
    return metrics


def _span_figures(logits: Tensor, labels: Tensor) -> dict[str, float]:
    """A span model's F1 over tokens: for lying in any span, and for that with the right kind.

    Each comes with the F1 of the best constant guess, which a model that has learned anything must beat.
    """
    is_labelled = labels != IGNORE
    logits = logits[is_labelled]
    labels = labels[is_labelled]
    is_in_span = labels > 0
    is_marked = logits.softmax(-1)[:, 0] < 0.5
    likeliest_kind = logits[:, 1:].argmax(-1) + 1
    return {
        "f1": _f1(is_marked, is_in_span),
        "constant_f1": _f1(torch.ones_like(is_marked), is_in_span),
        "kind_f1": _f1(likeliest_kind.where(is_marked, 0), labels),
        "constant_kind_f1": max(_f1(torch.full_like(labels, kind), labels) for kind in range(1, logits.shape[1])),
        "accuracy": (is_marked == is_in_span).double().mean().item(),
    }


def _f1(guess: Tensor, truth: Tensor) -> float:
    """F1 = 2 * hits / (guessed positives + actual positives), where class 0 is the only negative one."""
    hits = ((guess == truth) & (truth > 0)).sum()
    return float(2 * hits / ((guess > 0).sum() + (truth > 0).sum()).clamp(min=1))


def _first_errors(is_wrong: Tensor) -> Tensor:
    """(rows,) the first column where `is_wrong` (rows, columns) is true, or -1 for a row with none."""
    return is_wrong.int().argmax(1).where(is_wrong.any(1), -1)


def first_error_scores(predicted: Tensor, actual: Tensor) -> dict[str, float]:
    """Score a step model as ProcessBench does (Zheng et al., 2024).

    Args:
        predicted, actual: (rows,) the position of each row's first wrong step, or -1 where it has none.

    Returns:
        `error_accuracy` on the rows with an error, `correct_accuracy` on those without, and their harmonic mean `f1`.
        A metric is left out if it needs a kind of row that is absent.
    """
    hits = (predicted == actual).double()
    has_error = actual >= 0
    groups = {"error_accuracy": has_error, "correct_accuracy": ~has_error}
    scores = {name: hits[rows].mean().item() for name, rows in groups.items() if rows.any()}
    if len(scores) == 2:
        on_errors, on_correct = scores.values()
        total = on_errors + on_correct
        scores["f1"] = 2 * on_errors * on_correct / total if total else 0.0
    return scores
