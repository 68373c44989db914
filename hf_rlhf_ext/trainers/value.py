"""Learning a value for a whole trajectory, or for each of its steps."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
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

from ..collators.spans import SpanCollator, kinds_in
from ..collators.value import StepCollator, ValueCollator
from ..data.encoding import IGNORE, pad_id_of
from ..models.layers import causal_lm
from ..models.loading import (
    load_config,
    load_model,
    longest_input,
    record_settings,
    save_beside_adapter,
    span_kinds,
    task_of,
    tokenizer_of,
    with_adapter,
)
from ..models.model_classes import Task
from ..records import Model, Rows
from ..runtime.devices import fit_precision, frozen_dtype
from ..runtime.mixin import SafeTrainerMixin
from ..runtime.processes import all_reduce_sum, sealed, unsealed

_MOST_CLASSES = 100


class ValueTrainer(SafeTrainerMixin, Trainer):
    """Trains a sequence-classification model on `value` rows, or one for tokens on `stepwise` or `spans` rows.

    Args:
        model: A model; or a Hub id or folder, which gets the head that the rows call for; or a function that loads
            a model, given `task=` and `num_labels=`.
        data_collator: A `ValueCollator`, `StepCollator` or `SpanCollator`. By default, the one for the rows, with
            `max_length` and `step_separator`.
        train_dataset, eval_dataset: Rows as `load_rows` gives them, or already prepared.
        compute_metrics: Its figures are added to the built-in ones.
        step_separator: What stands between two steps. It is saved with the model.
        peft_config: Train this adapter and the head in place of all weights.

    The rest are `Trainer`'s. See docs/value-models.md.
    """

    loss_is_scaled_for_ga = True

    def __init__(
        self,
        model: str | Path | Model | Callable[..., Model],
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
        args = TrainingArguments() if args is None else args
        if args.batch_eval_metrics or args.label_smoothing_factor or not args.eval_do_concat_batches:
            raise ValueError("Leave batch_eval_metrics, eval_do_concat_batches and label_smoothing_factor unset.")
        if str(args.metric_for_best_model).rpartition("_")[2] in ("mse", "mae"):
            args.greater_is_better = False  # `TrainingArguments` takes only a name that ends in "loss" for an error.
        evaluated = list(eval_dataset.values()) if isinstance(eval_dataset, dict) else [eval_dataset]
        rows = evaluated[0] if train_dataset is None else train_dataset
        tokenizer = processing_class or getattr(data_collator, "tokenizer", None) or tokenizer_of(model)
        longest = longest_input(model.config if isinstance(model, nn.Module) else None, tokenizer)
        collator = collator_for(rows, data_collator, tokenizer, min(max_length, longest), step_separator)
        if isinstance(collator, SpanCollator) and not collator.kinds:
            collator.kinds = _known_kinds(model) or kinds_in(rows, *filter(None, evaluated))
            if not collator.kinds:
                raise ValueError("No row has a span, so there is nothing to learn.")
        rows, kinds = collator.prepare(rows), getattr(collator, "kinds", ())
        head = replace(Head.of(rows), classes=len(kinds) + 1) if kinds else Head.of(rows)

        set_seed(args.seed)  # A new head and a new adapter start from random numbers.
        if isinstance(model, str | Path):
            model = load_model(
                model, task=head.task, num_labels=head.size, peft_config=peft_config, frozen_dtype=frozen_dtype(args)
            )
            head.check(model, tokenizer)
        else:
            if not isinstance(model, nn.Module):
                model = model(task=head.task, num_labels=head.size)
            head.check(model, tokenizer)
            if peft_config is not None:
                model = with_adapter(model, peft_config, "TOKEN_CLS" if head.per_step else "SEQ_CLS")
        fit_precision(model, args)
        # A decoder's head finds a row's last token by this id.
        causal_lm(model).config.get_text_config().pad_token_id = pad_id_of(tokenizer)
        record_settings(model, getattr(collator, "step_separator", step_separator), kinds)

        def metrics(prediction: EvalPrediction) -> dict[str, float]:
            measure = _span_figures if kinds else _figures
            figures = measure(torch.as_tensor(prediction.predictions), torch.as_tensor(prediction.label_ids))
            return figures | (compute_metrics(prediction) if compute_metrics else {})

        train_dataset = None if train_dataset is None else rows
        super().__init__(
            model, args, collator, train_dataset, eval_dataset, tokenizer, compute_metrics=metrics, **options
        )
        if isinstance(eval_dataset, dict):
            self.eval_dataset: Any = {name: self._prepared(part) for name, part in eval_dataset.items()}
        elif eval_dataset is not None:
            self.eval_dataset = rows if train_dataset is None else self._prepared(eval_dataset)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Any]:
        """This step's micro-batches, and how many labels they hold on all processes."""
        batches = [] if self._is_finished() else list(islice(epoch_iterator, num_batches))
        count = torch.tensor(sum(int(_labelled(batch["labels"]).sum()) for batch in batches), device=device)
        return list(map(sealed, batches)), all_reduce_sum(count) if batches else None

    def compute_loss(
        self,
        model: nn.Module,
        inputs: Mapping[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | None = None,
    ) -> Any:
        inputs = unsealed(inputs, self.args.device)
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        labelled = _labelled(labels)
        logits, labels = outputs.logits[labelled].float(), labels[labelled]
        if logits.shape[1] == 1:
            loss = mse_loss(logits[:, 0], labels.float(), reduction="sum")
        else:
            loss = cross_entropy(logits, labels.long(), reduction="sum")
        # Every label weighs the same, however the batch was split. The engines average over processes.
        loss = loss / len(labels) if num_items_in_batch is None else loss * self.args.world_size / num_items_in_batch
        return (loss, outputs) if return_outputs else loss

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
        return (loss, None, None) if prediction_loss_only else (loss, outputs.logits.float(), inputs["labels"])

    def get_eval_dataloader(self, eval_dataset: str | Rows | None = None) -> DataLoader:
        is_own = eval_dataset is None or isinstance(eval_dataset, str) or eval_dataset is self.eval_dataset
        return super().get_eval_dataloader(eval_dataset if is_own else self._prepared(eval_dataset))

    def get_test_dataloader(self, test_dataset: Rows) -> DataLoader:
        return super().get_test_dataloader(self._prepared(test_dataset))

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        super().save_model(output_dir, _internal_call)
        if self.args.should_save and is_peft_model(self.model):
            save_beside_adapter(self.model.config, output_dir or self.args.output_dir)

    def _prepared(self, rows: Rows) -> Any:
        # A copy, or rows whose floats happen to be whole would make the collator expect classes from then on.
        rows = copy.copy(self.data_collator).prepare(rows)
        Head.of(rows).check(self.model, self.processing_class)
        return rows


def _labelled(labels: Tensor) -> Tensor:
    """A trajectory always has a label, be it -100."""
    return labels != IGNORE if labels.ndim == 2 else torch.ones_like(labels, dtype=torch.bool)


def _figures(logits: Tensor, labels: Tensor) -> dict[str, float]:
    """`logits` is (rows, classes) or (rows, tokens, classes). For steps, class 0 is a wrong one."""
    if logits.shape[-1] == 1:
        values, error = logits[:, 0], logits[:, 0] - labels
        figures = {"mse": error.square().mean().item(), "mae": error.abs().mean().item()}
        if labels.min() >= 0 and labels.max() <= 1:
            figures["accuracy"] = ((values >= 0.5) == (labels >= 0.5)).double().mean().item()
        return figures
    labelled, predicted = _labelled(labels), logits.argmax(-1)
    figures = {"accuracy": (predicted == labels)[labelled].double().mean().item()}
    if labels.ndim == 2:
        figures |= first_error_scores(first_errors((predicted == 0) & labelled), first_errors(labels == 0))
    return figures


def _span_figures(logits: Tensor, labels: Tensor) -> dict[str, float]:
    """F1 over tokens: for lying in any span, for that with the right kind, and for the best constant guess at each."""
    logits, labels = logits[labels != IGNORE], labels[labels != IGNORE]
    marked, kinds = logits.softmax(-1)[:, 0] < 0.5, logits[:, 1:].argmax(-1) + 1

    def f1(guess: Tensor, truth: Tensor) -> float:
        return float(2 * ((guess == truth) & (truth > 0)).sum() / ((guess > 0).sum() + (truth > 0).sum()).clamp(min=1))

    return {
        "f1": f1(marked, labels > 0),
        "constant_f1": f1(torch.ones_like(marked), labels > 0),
        "kind_f1": f1(kinds * marked, labels),
        "constant_kind_f1": max(f1(torch.full_like(labels, kind), labels) for kind in range(1, logits.shape[1])),
        "accuracy": (marked == (labels > 0)).double().mean().item(),
    }


def _known_kinds(model: Any) -> list[str]:
    """A span model that is trained further keeps its classes."""
    name = getattr(getattr(model, "__self__", None), "model_name_or_path", model)  # a recipe's `load_model`
    with suppress(OSError, ValueError):
        if not callable(name) or isinstance(model, nn.Module):
            return span_kinds(model.config if isinstance(model, nn.Module) else load_config(str(name)))
    return []


def collator_for(
    rows: Rows, given: Any, tokenizer: PreTrainedTokenizerBase, max_length: int, step_separator: str
) -> Any:
    first = next(iter(() if rows is None else rows), None)
    if first is None:
        raise ValueError("ValueTrainer needs rows: its train_dataset is missing or empty.")
    if not step_separator:
        raise ValueError("step_separator is empty, so the steps of a completion could not be told apart.")
    if given is not None and not isinstance(given, ValueCollator | StepCollator):
        raise ValueError(f"data_collator is a {type(given).__name__}; expected a ValueCollator or a StepCollator.")
    if given is None and "spans" in first:
        return SpanCollator(tokenizer, max_length, padding_side="right")
    if given is None and ("completions" in first or hasattr(first.get("labels"), "__len__")):
        return StepCollator(tokenizer, max_length, step_separator=step_separator, padding_side="right")
    return given or ValueCollator(tokenizer, max_length, padding_side="right")


@dataclass(frozen=True)
class Head:
    """What a set of prepared rows needs of a model."""

    per_step: bool
    classes: int | None
    """How many its labels need; None if they are not all whole numbers from 0 up."""
    is_float: bool
    longest: int

    @classmethod
    def of(cls, rows: Dataset) -> "Head":
        if not len(rows):
            raise ValueError("ValueTrainer was given a dataset with no rows.")
        per_step, labels, longest = isinstance(rows[0]["labels"], list), set(), 0
        for row in rows:
            labels.add(max(row["labels"]) if per_step else row["labels"])
            longest = max(longest, len(row["input_ids"]))
        are_classes = per_step or all(label >= 0 and label == int(label) for label in labels)
        is_float = isinstance(next(iter(labels)), float)
        return cls(per_step, max(int(max(labels)) + 1, 2) if are_classes else None, is_float, longest)

    @property
    def task(self) -> Task:
        return "token_classification" if self.per_step else "sequence_classification"

    @property
    def size(self) -> int:
        """The outputs of a new head."""
        if self.is_float or self.classes is None:
            return 1
        if self.classes > _MOST_CLASSES:
            raise ValueError(f"Whole labels up to {self.classes - 1} would each be a class. Write scores as floats.")
        return self.classes

    def check(self, model: Model, tokenizer: PreTrainedTokenizerBase) -> None:
        name, size = type(causal_lm(model)).__name__, model.config.num_labels
        way_out = f'Pass the model by name, or load it with load_model(..., task="{self.task}", num_labels=...).'
        if task_of(name) != self.task:
            unit = "step" if self.per_step else "trajectory"
            raise ValueError(f"The rows have a label for each {unit}, which {name} cannot learn. {way_out}")
        if (size > 1 or self.per_step) and (self.classes is None or self.classes > size):
            labels = "floats" if self.classes is None else f"{self.classes} classes"
            raise ValueError(f"The labels are {labels}, but the model has num_labels={size}. {way_out}")
        if self.longest > (limit := longest_input(model.config, tokenizer)):
            raise ValueError(f"A row has {self.longest} tokens, but the model reads {limit}. Lower max_length.")


def first_errors(wrong: Tensor) -> Tensor:
    """The first column where `wrong` (rows, columns) is true, or -1 for a row with none."""
    return wrong.int().argmax(1).where(wrong.any(1), -1)


def first_error_scores(predicted: Tensor, actual: Tensor) -> dict[str, float]:
    """ProcessBench's measure: accuracy on rows with an error, on rows without, and their harmonic mean.

    Both arguments are (rows). A figure that needs a kind of row which is absent is left out.
    """
    hits, flawed = (predicted == actual).double(), actual >= 0
    groups = {"error_accuracy": flawed, "correct_accuracy": ~flawed}
    scores = {name: hits[rows].mean().item() for name, rows in groups.items() if rows.any()}
    if len(scores) == 2:
        a, b = scores.values()
        scores["f1"] = 2 * a * b / (a + b) if a + b else 0.0
    return scores
