"""Learning a value for a whole trajectory, or for each of its steps."""

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from accelerate.utils import is_peft_model, set_seed
from peft import PeftConfig
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import DataLoader
from transformers import DataCollator, EvalPrediction, PreTrainedTokenizerBase, Trainer, TrainingArguments

from ..algorithms.statistics import first_error_scores, first_errors
from ..data.tokens.padding import IGNORE, pad_id_of
from ..models.layers import causal_lm
from ..models.loading import load_model, tokenizer_of, with_adapter
from ..models.value_settings import longest_input, record_settings, save_beside_adapter
from ..records import Model, Rows
from ..runtime.guarding import Guarded
from ..runtime.processes import all_reduce_sum
from .float_targets import sealed, unsealed
from .value_rows import Head, collator_for


class ValueTrainer(Guarded, Trainer):
    """Trains a sequence-classification model on `value` rows, or a token-classification one on `stepwise` rows.

    Args:
        model: A model; or a Hub id or folder, which gets the head that the rows call for; or a function that loads
            a model, given `task=` and `num_labels=`.
        data_collator: A `ValueCollator` or a `StepCollator`. By default, the one for the rows, with `max_length` and
            `step_separator`.
        train_dataset, eval_dataset: Rows as `load_rows` gives them, or already prepared.
        compute_metrics: Its figures are added to the built-in ones.
        step_separator: What stands between two steps. It is saved with the model.
        peft_config: Train this adapter and the head in place of all weights.

    The rest are `Trainer`'s. See docs/value-models.md.
    """

    loss_is_scaled_for_ga = True

    def __init__(
        self,
        model: str | Model | Callable[..., Model],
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
        evaluated = list(eval_dataset.values()) if isinstance(eval_dataset, dict) else [eval_dataset]
        rows = evaluated[0] if train_dataset is None else train_dataset
        tokenizer = processing_class or getattr(data_collator, "tokenizer", None) or tokenizer_of(model)
        longest = longest_input(model.config if isinstance(model, nn.Module) else None, tokenizer)
        collator = collator_for(rows, data_collator, tokenizer, min(max_length, longest), step_separator)
        rows = collator.prepare(rows)
        head = Head.of(rows)

        set_seed(args.seed)  # A new head and a new adapter start from random numbers.
        if not isinstance(model, nn.Module):
            load = model if callable(model) else partial(load_model, model)
            model = load(task=head.task, num_labels=head.size)
        head.check(model, tokenizer)
        if peft_config is not None:
            model = with_adapter(model, peft_config, "TOKEN_CLS" if head.per_step else "SEQ_CLS")
        # A decoder's head finds a row's last token by this id.
        causal_lm(model).config.get_text_config().pad_token_id = pad_id_of(tokenizer)
        record_settings(model, getattr(collator, "step_separator", step_separator))

        def metrics(prediction: EvalPrediction) -> dict[str, float]:
            figures = _figures(torch.as_tensor(prediction.predictions), torch.as_tensor(prediction.label_ids))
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
        batches = [batch for _, batch in zip(range(num_batches), epoch_iterator, strict=False)]
        count = sum(int(_labelled(batch["labels"]).sum()) for batch in batches)
        return [sealed(batch) for batch in batches], all_reduce_sum(
            torch.tensor(count, device=device)
        ) if batches else None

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
