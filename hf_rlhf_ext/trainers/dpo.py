"""TRL's DPO trainer, on our rows, with a weight and a margin for each pair, and one pass over a shared prompt."""

from collections.abc import Mapping
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import trl
from accelerate.utils import is_peft_model, set_seed
from datasets import Dataset, IterableDataset
from peft import PeftConfig
from torch import Tensor, nn
from transformers import AutoProcessor, BitsAndBytesConfig, DataCollator, PreTrainedTokenizerBase
from transformers.utils import ModelOutput

from ..collators.preference import DPOCollator
from ..data.examples import PAIR_NUMBERS
from ..models.layers import swapped_attributes
from ..models.loading import keep_4bit_trainable, tokenizer_of
from ..models.precision import undo_bfloat16
from ..records import Model, Rows
from ..runtime.accumulation import loss_divisors
from ..runtime.mixin import SafeTrainerMixin
from ..runtime.processes import sealed, unsealed, will_shard
from ..runtime.resuming import description_of_model
from ..runtime.versions import check_trl_version
from .dpo_config import DPOConfig
from .dpo_losses import check_loss_takes, dpo_loss, sft_loss, term_for_column
from .dpo_models import drop_needless_reference_adapter, hub_settings, load_models, prepare_models
from .dpo_rows import REFERENCE_COLUMNS, check_columns, default_collator, has_images, tokenize_pairs
from .pairs import TOKEN_INPUTS, PairPasses, move_padding_right

_SFT_SCALE = "sft_scale"
"""The key under which a micro-batch carries the factor for its "sft" term."""


class DPOTrainer(SafeTrainerMixin, trl.DPOTrainer):
    """Trains a language model to prefer the chosen answer of each pair. See docs/dpo.md.

    Three optional columns hold a number for each pair: `weight` and `margin` make the "sigmoid" loss
    `weight * -log sigmoid(beta * delta - margin)`, and `sft_weight` scales the "sft" loss.

    Args:
        model: A model, or the Hub id or folder of a model or an adapter.
        ref_model: The reference. By default, `model` as it starts.
        train_dataset, eval_dataset: Any rows that `DPOCollator` takes.
        quantization_config: For a model that is given by name. It needs an adapter.
        peft_config: Train this adapter in place of the weights.

    The other arguments are those of `trl.DPOTrainer`.

    Example:
        >>> pairs = load_rows("pairs.jsonl", kind="preference")
        >>> DPOTrainer("distilbert/distilgpt2", args=DPOConfig("out"), train_dataset=pairs).train()
    """

    def __init__(
        self,
        model: str | Path | Model,
        ref_model: Model | None = None,
        args: trl.DPOConfig | None = None,
        data_collator: DataCollator | None = None,
        train_dataset: Rows | None = None,
        eval_dataset: Rows | dict[str, Rows] | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        *others: Any,
        quantization_config: BitsAndBytesConfig | None = None,
        peft_config: PeftConfig | None = None,
        **options: Any,
    ) -> None:
        check_trl_version("DPOTrainer")
        if args is None:
            args = DPOConfig()
        is_named = isinstance(model, str | Path)
        with_images = train_dataset is not None and has_images(train_dataset)
        if with_images:  # Such rows take TRL's own collator and forward pass.
            if processing_class is None and is_named:
                processing_class = AutoProcessor.from_pretrained(model, **hub_settings(args))
        elif data_collator is None and train_dataset is not None:
            if processing_class is None:
                processing_class = tokenizer_of(model, **hub_settings(args))
            data_collator = default_collator(processing_class, args)

        set_seed(args.seed)  # A new adapter starts from random numbers.
        if isinstance(model, str | Path):
            models = load_models(model, ref_model, args, peft_config, quantization_config, with_images=with_images)
        else:
            models = prepare_models(model, ref_model, args, peft_config)
        # TRL casts the adapter of a quantised model to bfloat16. These are its values from before that.
        adapter_weights = {}
        if is_peft_model(models.policy):
            adapter_weights = {weight: weight.data for weight in models.policy.parameters() if weight.requires_grad}

        # TRL's constructor already prepares the rows, and may run the reference on them.
        self._collator = data_collator
        self._prepared_columns = set(REFERENCE_COLUMNS)
        # TRL would warn that `model_init_kwargs` came too late. Under FSDP it may still need them, for a reference.
        are_kwargs_used_up = is_named and not will_shard(args)
        with swapped_attributes(args, model_init_kwargs=None) if are_kwargs_used_up else nullcontext():
            super().__init__(
                models.policy,
                models.reference,
                args,
                data_collator,
                train_dataset,
                eval_dataset,
                processing_class,
                *others,
                quantization_config=None if is_named else quantization_config,
                **options,
            )

        if is_peft_model(models.policy) and models.reference is None:
            drop_needless_reference_adapter(models.policy, peft_config)
        if not hasattr(self.model.get_output_embeddings(), "bias"):  # TRL's loss reads that layer's weights directly.
            raise ValueError(
                "DPO can't train tokens of a tied lm_head. Use modules_to_save, not trainable_token_indices."
            )
        if getattr(self.model, "is_quantized", False):
            undo_bfloat16(self.model, adapter_weights)
        if with_images:  # TRL calls `_prepare_dataset`, which checks the columns, only for text.
            check_columns(train_dataset, self.data_collator, args)
        self._first_reference = None if self.ref_model is None else description_of_model(self.ref_model)

    # The loss

    def _compute_loss(
        self, model: nn.Module, inputs: Mapping[str, Any], return_outputs: bool
    ) -> Tensor | tuple[Tensor, ModelOutput]:
        """TRL computes the metrics and the loss. Any term that has a number for each pair is then added here."""
        inputs = unsealed(inputs, self.args.device)
        sft_scale = inputs.pop(_SFT_SCALE, 1.0)
        numbers = {
            column: inputs[column]
            for column, default in PAIR_NUMBERS.items()
            if column in inputs and (inputs[column] != default).any()
        }
        check_loss_takes(numbers, self.args)
        our_terms = {term_for_column(column) for column in numbers}
        terms = [
            (name, weight * sft_scale if name == "sft" else weight)
            for name, weight in zip(self.loss_types, self.loss_weights, strict=True)
        ]

        batch = self._model_batch(inputs)
        if self.precompute_ref_logps:
            ref_chosen, ref_rejected = (inputs[column] for column in REFERENCE_COLUMNS)
        else:
            ref_chosen, ref_rejected = self.compute_ref_log_probs(self.ref_model or self.model, batch)

        # TRL keeps the policy's output to itself, so it is given a function that records that output.
        outputs = []

        def policy(**model_inputs: Any) -> ModelOutput:
            outputs.append(model(**model_inputs))
            return outputs[-1]

        trl_weights = [0.0 if name in our_terms else weight for name, weight in terms]
        trl_batch = batch | {"ref_chosen_logps": ref_chosen, "ref_rejected_logps": ref_rejected}
        trl_settings = swapped_attributes(self, precompute_ref_logps=True, loss_weights=trl_weights)
        with self._passes.running(model, batch), trl_settings:
            result = super()._compute_loss(policy, trl_batch, return_outputs)
        loss = result[0] if return_outputs else result

        # The batch holds the chosen sides, then the rejected ones. A soft prompt adds positions in front.
        mask = batch["completion_mask"][:, 1:].bool()
        token_logps = outputs[0].log_probs[:, -mask.shape[1] :]
        for name, weight in terms:
            if name not in our_terms:
                continue
            if name == "sigmoid":
                chosen, rejected = token_logps.sum(1).chunk(2)
                pair_weight = numbers.get("weight", 1.0)
                margin = numbers.get("margin", 0.0)
                term = dpo_loss(chosen, rejected, ref_chosen, ref_rejected, self.beta, pair_weight, margin)
            else:
                term = sft_loss(token_logps.chunk(2)[0], mask.chunk(2)[0], numbers["sft_weight"])
            loss = loss + weight * term
        return (loss, result[1]) if return_outputs else loss

    def compute_ref_log_probs(self, model: nn.Module, inputs: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
        """The reference's log-probabilities of the chosen answers and of the rejected ones, each (pairs,)."""
        batch = self._model_batch(inputs)
        with self._passes.running(model, batch):
            return super().compute_ref_log_probs(model, batch)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Tensor | int | None]:
        """The "sft" term is a mean over the step's chosen tokens, where the other terms are means over its pairs."""
        batches, num_items = super().get_batch_samples(*args, **kwargs)
        if batches and "sft" in self.loss_types and self._loss_divisors:
            chosen_tokens = [int(batch["completion_mask"].chunk(2)[0][:, 1:].sum()) for batch in batches]
            by_tokens = loss_divisors(chosen_tokens, self)
            for batch, pair_divisor, token_divisor in zip(batches, self._loss_divisors, by_tokens, strict=True):
                batch[_SFT_SCALE] = pair_divisor / token_divisor
        return batches, num_items

    @cached_property
    def _passes(self) -> PairPasses:
        keep_4bit_trainable(self.model)  # The reference may run before `train`.
        return PairPasses(self)

    def _model_batch(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The batch without the numbers of its pairs, and padded on the right, as TRL assumes."""
        if "completion_mask" not in inputs:
            raise ValueError(f"The batch has {', '.join(inputs)}, but no completion_mask. Use hf_rlhf_ext.DPOCollator.")
        unknown_keys = inputs.keys() - {*TOKEN_INPUTS, *self._prepared_columns, "position_ids"}
        if unknown_keys and not isinstance(self._collator, DPOCollator):  # such as images, which must stay aligned
            return {key: value for key, value in inputs.items() if key not in PAIR_NUMBERS}
        return move_padding_right(inputs)

    # DeepSpeed has `Trainer` cast every float in a batch to 16 bits, which would round weights and reference log-probs.

    def training_step(self, model: nn.Module, inputs: Mapping[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        if self.is_deepspeed_enabled:
            inputs = sealed(inputs)
        with self._passes.updating():
            return super().training_step(model, inputs, *args, **kwargs)

    def prediction_step(self, model: nn.Module, inputs: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        return super().prediction_step(model, sealed(inputs) if self.is_deepspeed_enabled else inputs, *args, **kwargs)

    # The rows

    def _prepare_dataset(
        self, dataset: Rows, processing_class: PreTrainedTokenizerBase, args: DPOConfig, dataset_name: str
    ) -> Dataset | IterableDataset:
        if isinstance(self._collator, DPOCollator):
            dataset = tokenize_pairs(dataset, self._collator, args)
        else:
            dataset = super()._prepare_dataset(dataset, processing_class, args, dataset_name)
        check_columns(dataset, self._collator, args)
        self._prepared_columns |= set(next(iter(dataset), ()))
        return dataset

    def _set_signature_columns_if_needed(self) -> None:
        """`Trainer` removes every column that is not listed here."""
        super()._set_signature_columns_if_needed()
        self._signature_columns: list[str] = sorted({*self._signature_columns, *self._prepared_columns})

    def _fixed_on_resume(self) -> dict[str, Any]:
        """A run is known by the reference with which it began, though `sync_ref_model` may have moved that since."""
        return super()._fixed_on_resume() | {"the reference model": self._first_reference}
