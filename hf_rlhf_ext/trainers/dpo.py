"""TRL's DPO, on our rows, with numbers for each pair and a shared prompt."""

import copy
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
import trl
from accelerate.utils import is_peft_model
from datasets import Dataset
from peft import PeftConfig
from torch import Tensor, nn
from transformers import DataCollator, PreTrainedTokenizerBase

from ..algorithms.losses import dpo_loss, sft_loss
from ..collators.preference import DPOCollator
from ..data.pairs import PAIR_NUMBERS
from ..models.loading import fitted_to, keep_4bit_trainable, tokenizer_of
from ..models.swapping import swapped_attributes
from ..records import Model, Rows
from ..runtime.devices import will_shard
from ..runtime.guarding import Guarded
from .dpo_config import DPOConfig
from .dpo_rows import check_columns, check_honoured, has_images, in_one_file, prepared_stream
from .float_targets import sealed, unsealed
from .pair_passes import TOKENS, PairPasses, right_padded

_REFERENCE = ("ref_chosen_logps", "ref_rejected_logps")


class DPOTrainer(Guarded, trl.DPOTrainer):
    """`trl.DPOTrainer`, with its arguments. See docs/dpo.md.

    Rows are any that `DPOCollator` takes. Three optional columns hold a number for each pair: `weight` and `margin`
    make the "sigmoid" loss `weight * -log sigmoid(beta * delta - margin)`, and `sft_weight` scales the "sft" loss.
    """

    def __init__(
        self,
        model: str | Model,
        ref_model: Model | None = None,
        args: trl.DPOConfig | None = None,
        data_collator: DataCollator | None = None,
        train_dataset: Rows | None = None,
        eval_dataset: Rows | dict[str, Rows] | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        *others: Any,
        peft_config: PeftConfig | None = None,
        **options: Any,
    ) -> None:
        args = DPOConfig() if args is None else args
        if data_collator is None and train_dataset is not None and not has_images(train_dataset):
            if args.truncation_mode != "keep_start":
                raise ValueError("Leave truncation_mode unset: a long pair loses its end, then its prompt's start.")
            if processing_class is None:
                revision = (args.model_init_kwargs or {}).get("revision")
                processing_class = tokenizer_of(model, revision=revision, trust_remote_code=args.trust_remote_code)
            multiple = 128 if args.pad_to_multiple_of == "auto" else args.pad_to_multiple_of
            tokenizer = getattr(processing_class, "tokenizer", processing_class)
            data_collator = DPOCollator(tokenizer, args.max_length, pad_to_multiple_of=multiple)
        if ref_model is None and peft_config is None and not isinstance(model, str) and _needs_a_copy(model, args):
            ref_model = copy.deepcopy(model).requires_grad_(False)
        if peft_config is not None:
            peft_config = fitted_to(model, peft_config)
        weights = model.parameters() if not isinstance(model, str) and is_peft_model(model) else ()
        adapter = {weight: weight.data for weight in weights if weight.requires_grad}
        # TRL's constructor already prepares the rows, and may run the reference on them.
        self._collator, self._columns = data_collator, set(_REFERENCE)
        datasets = train_dataset, eval_dataset
        super().__init__(
            model,
            ref_model,
            args,
            data_collator,
            *datasets,
            processing_class,
            *others,
            peft_config=peft_config,
            **options,
        )
        if getattr(self.model, "is_quantized", False):
            _undo_bfloat16(self.model, adapter)
        if train_dataset is not None and has_images(train_dataset):
            check_columns(train_dataset, self.data_collator, args)

    @cached_property
    def _passes(self) -> PairPasses:
        keep_4bit_trainable(self.model)  # the reference may run before `train`
        return PairPasses(self)

    def _prepare_dataset(
        self, dataset: Rows, processing_class: PreTrainedTokenizerBase, args: DPOConfig, dataset_name: str
    ) -> Any:
        if not isinstance(self._collator, DPOCollator):
            dataset = super()._prepare_dataset(dataset, processing_class, args, dataset_name)
        elif isinstance(dataset, Dataset | list):
            dataset = self._collator.prepare(dataset)
            # Any that the rows bring would clash with those that TRL adds, and are never read otherwise.
            dataset = dataset.remove_columns([name for name in _REFERENCE if name in dataset.column_names])
            if args.precompute_ref_log_probs and args.world_size > 1:
                dataset = in_one_file(dataset, args)
        else:
            dataset = prepared_stream(dataset, self._collator)
        check_columns(dataset, self._collator, args)
        self._columns |= set(next(iter(dataset), ()))
        return dataset

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        self._signature_columns: list[str] = sorted({*self._signature_columns, *self._columns})

    def training_step(self, model: nn.Module, inputs: Mapping[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        return super().training_step(model, sealed(inputs) if self.is_deepspeed_enabled else inputs, *args, **kwargs)

    def prediction_step(self, model: nn.Module, inputs: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        return super().prediction_step(model, sealed(inputs) if self.is_deepspeed_enabled else inputs, *args, **kwargs)

    def compute_ref_log_probs(self, model: nn.Module, inputs: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
        batch = self._model_batch(inputs)
        with self._passes.running(model, batch):
            return super().compute_ref_log_probs(model, batch)

    def _compute_loss(self, model: nn.Module, inputs: Mapping[str, Any], return_outputs: bool) -> Any:
        inputs = unsealed(inputs, self.args.device)
        numbers = {key: inputs[key] for key in PAIR_NUMBERS if key in inputs}
        numbers = {key: values for key, values in numbers.items() if (values != PAIR_NUMBERS[key]).any()}
        check_honoured(numbers, self.args)
        batch = self._model_batch(inputs)
        if self.precompute_ref_logps:
            reference = inputs["ref_chosen_logps"], inputs["ref_rejected_logps"]
        else:
            reference = self.compute_ref_log_probs(self.ref_model or self.model, batch)

        # TRL works out the metrics and every term that has no numbers of ours; the others it is told to weigh by 0.
        own_terms = {"sft" if key == "sft_weight" else "sigmoid" for key in numbers}
        terms = list(zip(self.loss_types, self.loss_weights, strict=True))
        outputs = []

        def policy(**model_inputs: Any) -> Any:
            outputs.append(model(**model_inputs))
            return outputs[-1]

        trl_weights = [0.0 if name in own_terms else weight for name, weight in terms]
        trl_batch = batch | dict(zip(_REFERENCE, reference, strict=True))
        as_given = swapped_attributes(self, precompute_ref_logps=True, loss_weights=trl_weights)
        with self._passes.running(model, batch), as_given:
            result = super()._compute_loss(policy, trl_batch, return_outputs)

        loss = result[0] if return_outputs else result
        mask = batch["completion_mask"][:, 1:].bool()
        token_logps = outputs[0].log_probs[:, -mask.shape[1] :]
        for name, weight in terms:
            if name == "sigmoid" and name in own_terms:
                chosen, rejected = token_logps.sum(1).chunk(2)
                scales = numbers.get("weight", 1.0), numbers.get("margin", 0.0)
                loss = loss + weight * dpo_loss(chosen, rejected, *reference, self.beta, *scales)
            elif name == "sft" and name in own_terms:
                loss = loss + weight * sft_loss(token_logps.chunk(2)[0], mask.chunk(2)[0], numbers["sft_weight"])
        return (loss, result[1]) if return_outputs else loss

    def _model_batch(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The batch without the numbers of its pairs, padded on the right as TRL assumes."""
        if "completion_mask" not in inputs:
            raise ValueError(f"The batch has {', '.join(inputs)}, but no completion_mask. Use hf_rlhf_ext.DPOCollator.")
        if not isinstance(self._collator, DPOCollator) and inputs.keys() - {*TOKENS, *self._columns, "position_ids"}:
            return {key: value for key, value in inputs.items() if key not in PAIR_NUMBERS}  # Images, for one.
        return dict(zip(TOKENS, right_padded(*(inputs[key] for key in TOKENS)), strict=True))


def _undo_bfloat16(model: Model, earlier: Mapping[Tensor, Tensor]) -> None:
    """TRL casts an adapter on quantised weights to bfloat16, in which most of its updates are rounded away."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = earlier.get(parameter, parameter.data).to(parameter.device, torch.float32)


def _needs_a_copy(model: Model, args: trl.DPOConfig) -> bool:
    """TRL loads the reference again by the model's name, which misses whatever was done to the model since."""
    return not (is_peft_model(model) or args.precompute_ref_log_probs or will_shard(args))
