"""Which classification head a value model's rows call for, and whether a model has it."""

from dataclasses import dataclass

from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from ..models.layers import causal_lm
from ..models.loading import longest_input, task_of
from ..models.model_classes import Task
from ..records import Model

_MOST_CLASSES = 100


@dataclass(frozen=True)
class HeadNeeds:
    """What a set of prepared rows needs of a model."""

    per_token: bool
    """The rows label steps or spans, and not each trajectory as a whole."""
    classes: int | None
    """How many classes the labels need. None if they are not all whole numbers from 0 up."""
    has_float_labels: bool
    longest_row: int

    @classmethod
    def from_rows(cls, rows: Dataset) -> "HeadNeeds":
        if not len(rows):
            raise ValueError("ValueTrainer was given a dataset with no rows.")
        per_token = isinstance(rows[0]["labels"], list)
        labels = set()
        longest_row = 0
        for row in rows:
            labels.add(max(row["labels"]) if per_token else row["labels"])
            longest_row = max(longest_row, len(row["input_ids"]))
        are_classes = per_token or all(label >= 0 and label == int(label) for label in labels)
        return cls(
            per_token=per_token,
            classes=max(int(max(labels)) + 1, 2) if are_classes else None,
            has_float_labels=isinstance(next(iter(labels)), float),
            longest_row=longest_row,
        )

    @property
    def task(self) -> Task:
        return "token_classification" if self.per_token else "sequence_classification"

    @property
    def num_labels(self) -> int:
        """The outputs of a new head: one for regression, or one for each class."""
        if self.has_float_labels or self.classes is None:
            return 1
        if self.classes > _MOST_CLASSES:
            raise ValueError(f"Whole labels up to {self.classes - 1} would each be a class. Write scores as floats.")
        return self.classes

    def check(self, model: Model, tokenizer: PreTrainedTokenizerBase) -> None:
        """Raise unless `model` can learn from these rows."""
        architecture = type(causal_lm(model)).__name__
        outputs = model.config.num_labels
        way_out = f'Pass the model by name, or load it with load_model(..., task="{self.task}", num_labels=...).'
        if task_of(architecture) != self.task:
            unit = "step" if self.per_token else "trajectory"
            raise ValueError(f"The rows have a label for each {unit}, which {architecture} cannot learn. {way_out}")
        is_classifier = outputs > 1 or self.per_token
        if is_classifier and (self.classes is None or self.classes > outputs):
            labels = "floats" if self.classes is None else f"{self.classes} classes"
            raise ValueError(f"The labels are {labels}, but the model has num_labels={outputs}. {way_out}")
        limit = longest_input(model.config, tokenizer)
        if self.longest_row > limit:
            raise ValueError(f"A row has {self.longest_row} tokens, but the model reads {limit}. Lower max_length.")
