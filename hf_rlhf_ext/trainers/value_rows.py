"""Which collator and which head a value model's rows call for."""

from dataclasses import dataclass
from typing import Any

from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from ..collators.stepwise import StepCollator
from ..collators.value import ValueCollator
from ..models.layers import causal_lm
from ..models.loading import Task
from ..models.value_settings import longest_input, task_of
from ..records import Model, Rows

_MOST_CLASSES = 100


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
