"""TRL's DPO, on our rows, with numbers for each pair and a shared prompt."""

import copy
from collections.abc import Collection, Mapping
from contextlib import nullcontext
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any
from uuid import uuid4

import trl
from accelerate.utils import broadcast_object_list, is_peft_model, set_seed
from datasets import Dataset, IterableDataset
from peft import PeftConfig
from torch import Tensor, nn
from torch.nn.functional import logsigmoid
from transformers import (
    AutoConfig,
    AutoProcessor,
    BitsAndBytesConfig,
    DataCollator,
    FineGrainedFP8Config,
    Mxfp4Config,
    PreTrainedTokenizerBase,
)
from transformers.utils import find_adapter_config_file

from ..collators.preference import DPOCollator
from ..data.examples import PAIR_NUMBERS
from ..models.adapters import changes_base
from ..models.layers import swapped_attributes
from ..models.load_info import load_info
from ..models.loading import HUB_SETTINGS, keep_4bit_trainable, load_model, tokenizer_of, with_adapter
from ..models.model_classes import Task
from ..models.precision import undo_bfloat16
from ..records import Model, Rows
from ..rl.config import loading_kwargs
from ..runtime.accumulation import loss_divisors
from ..runtime.devices import fit_precision, frozen_dtype
from ..runtime.mixin import SafeTrainerMixin
from ..runtime.processes import sealed, unsealed, will_shard
from ..runtime.resuming import description_of_model
from ..runtime.versions import check_trl_version
from .dpo_config import DPOConfig
from .pairs import TOKENS, PairPasses, right_padded

_REFERENCE = ("ref_chosen_logps", "ref_rejected_logps")
_REFERENCE_ADAPTER = "ref"
_SFT_SCALE = "sft_scale"
_INITIALISATION_SETTINGS = ("init_lora_weights", "init_ia3_weights", "init_weights")


class DPOTrainer(SafeTrainerMixin, trl.DPOTrainer):
    """`trl.DPOTrainer`, with its arguments. See docs/dpo.md.

    Rows are any that `DPOCollator` takes. Three optional columns hold a number for each pair: `weight` and `margin`
    make the "sigmoid" loss `weight * -log sigmoid(beta * delta - margin)`, and `sft_weight` scales the "sft" loss.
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
        args = DPOConfig() if args is None else args
        with_images = train_dataset is not None and has_images(train_dataset)
        loading = _loading_kwargs(args, quantization_config) if isinstance(model, str | Path) else {}
        if data_collator is None and train_dataset is not None and not with_images:
            if processing_class is None:
                hub = {name: value for name, value in loading_kwargs(args).items() if name in HUB_SETTINGS}
                processing_class = tokenizer_of(model, **hub)
            data_collator = _default_collator(processing_class, args)
        if with_images and processing_class is None and isinstance(model, str | Path):
            hub = {name: value for name, value in loading.items() if name in HUB_SETTINGS}
            processing_class = AutoProcessor.from_pretrained(model, **hub)

        set_seed(args.seed)  # A new adapter starts from random numbers.
        is_given_by_name = isinstance(model, str | Path)
        if isinstance(model, str | Path):
            task: Task = "image_text_to_text" if with_images else "causal_lm"
            load = partial(_load, model, task=task, frozen_dtype=frozen_dtype(args), **loading)
            policy = load(peft_config=peft_config)
            fit_precision(policy, args)
            if ref_model is None and not is_peft_model(policy) and not args.precompute_ref_log_probs:
                ref_model = load()
                fit_precision(ref_model, args)
        else:
            policy = model if peft_config is None else with_adapter(model, peft_config)
            fit_precision(policy, args)
            if ref_model is None and _needs_a_copy(policy, args):
                ref_model = copy.deepcopy(policy).requires_grad_(False)
        adapter_weights = {}
        if is_peft_model(policy):
            adapter_weights = {weight: weight.data for weight in policy.parameters() if weight.requires_grad}
            if load_info(policy).has_dpo_reference:  # An earlier trainer left its reference on this model.
                policy.delete_adapter(_REFERENCE_ADAPTER)

        # TRL's constructor already prepares the rows, and may run the reference on them.
        self._collator = data_collator
        self._columns = set(_REFERENCE)
        # TRL would warn that `model_init_kwargs` came too late. Under FSDP it may still need them, for a reference.
        are_kwargs_used_up = is_given_by_name and not will_shard(args)
        with swapped_attributes(args, model_init_kwargs=None) if are_kwargs_used_up else nullcontext():
            super().__init__(
                policy,
                ref_model,
                args,
                data_collator,
                train_dataset,
                eval_dataset,
                processing_class,
                *others,
                quantization_config=None if is_given_by_name else quantization_config,
                **options,
            )

        if is_peft_model(policy):
            # TRL copies an adapter as the reference unless it can see that the adapter adds nothing. A new adapter that
            # starts as the base model needs no copy: with the adapter off, the model is the reference.
            has_copy = ref_model is None and _REFERENCE_ADAPTER in policy.peft_config
            is_new = peft_config is not None and not hasattr(policy, "loaded_from")
            if has_copy and is_new and _starts_as_base(peft_config):
                policy.delete_adapter(_REFERENCE_ADAPTER)
                has_copy = False
            load_info(policy).has_dpo_reference = has_copy
        if not hasattr(self.model.get_output_embeddings(), "bias"):  # TRL's loss reads that layer's weights directly
            raise ValueError(
                "DPO can't train tokens of a tied lm_head. Use modules_to_save, not trainable_token_indices."
            )
        if getattr(self.model, "is_quantized", False):
            undo_bfloat16(self.model, adapter_weights)
        if with_images:
            check_columns(train_dataset, self.data_collator, args)
        self._first_reference = None if self.ref_model is None else description_of_model(self.ref_model)

    def _fixed_on_resume(self) -> dict[str, Any]:
        """A run is known by the reference with which it began, though `sync_ref_model` may have moved that since."""
        return super()._fixed_on_resume() | {"the reference model": self._first_reference}

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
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
        sft_scale = inputs.pop(_SFT_SCALE, 1.0)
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
        terms = [
            (name, weight * sft_scale if name == "sft" else weight)
            for name, weight in zip(self.loss_types, self.loss_weights, strict=True)
        ]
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


def _default_collator(processing_class: PreTrainedTokenizerBase, args: trl.DPOConfig) -> DPOCollator:
    if args.truncation_mode != "keep_start":
        raise ValueError("Leave truncation_mode unset: a long pair loses its end, then its prompt's start.")
    multiple = 128 if args.pad_to_multiple_of == "auto" else args.pad_to_multiple_of
    tokenizer = getattr(processing_class, "tokenizer", processing_class)
    return DPOCollator(tokenizer, args.max_length, pad_to_multiple_of=multiple)


def _loading_kwargs(args: trl.DPOConfig, quantization_config: BitsAndBytesConfig | None) -> dict[str, Any]:
    kwargs = loading_kwargs(args)
    if quantization_config is None:
        return kwargs
    if "quantization_config" in kwargs:
        raise ValueError("quantization_config is given both to the trainer and in model_init_kwargs. Give it once.")
    return kwargs | {"quantization_config": quantization_config}


def _load(name: str | Path, **kwargs: Any) -> Model:
    """`load_model`. As under TRL, weights in a format for serving (MXFP4, FP8) become floats, which can be trained."""
    hub = {key: value for key, value in kwargs.items() if key in HUB_SETTINGS}
    if "quantization_config" not in kwargs and find_adapter_config_file(str(name), token=hub.get("token")) is None:
        quantisation = getattr(AutoConfig.from_pretrained(name, **hub), "quantization_config", None) or {}
        dequantisers = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config, "mxfp8": FineGrainedFP8Config}
        if dequantiser := dequantisers.get(quantisation.get("quant_method", "")):
            kwargs["quantization_config"] = dequantiser(dequantize=True)
    return load_model(name, **kwargs)


def _starts_as_base(config: PeftConfig) -> bool:
    """Whether the reference for a new adapter is the model with that adapter switched off."""
    starts_at_random = any(getattr(config, name, True) is False for name in _INITIALISATION_SETTINGS)
    return not (changes_base(config) or starts_at_random)


def _needs_a_copy(model: Model, args: trl.DPOConfig) -> bool:
    """TRL loads the reference again by the model's name, which misses whatever was done to the model since."""
    return not (is_peft_model(model) or args.precompute_ref_log_probs or will_shard(args))


def check_honoured(columns: Collection[str], args: DPOConfig) -> None:
    """Raises if the loss that `args` describes has no place for one of `columns`."""
    for column in columns:
        term = "sft" if column == "sft_weight" else "sigmoid"
        obstacles = {
            f'loss_type={args.loss_type}, which lacks "{term}"': term not in args.loss_type,
            "use_weighting=True": args.use_weighting,
        }
        if term == "sigmoid":
            obstacles |= {
                f"loss_type={args.loss_type}": bool(set(args.loss_type) - {"sigmoid", "sft"}),
                f"f_divergence_type={args.f_divergence_type!r}": args.f_divergence_type != "reverse_kl",
                f"ld_alpha={args.ld_alpha}": args.ld_alpha is not None,
            }
        for setting, in_the_way in obstacles.items():
            if in_the_way:
                raise ValueError(
                    f'The column "{column}" belongs to the plain "{term}" loss, and cannot be used with {setting}. '
                    f'Change that setting, or drop the column: rows.remove_columns("{column}").'
                )


def check_columns(dataset: Rows, collator: Any, args: DPOConfig) -> None:
    """Checks all rows of a `Dataset`, and the first of a stream."""
    head = list(islice(dataset, 1 if isinstance(dataset, Dataset) else 100))
    if not head:
        return
    used = []
    for column in PAIR_NUMBERS.keys() & head[0].keys():
        values = list(dataset[column]) if isinstance(dataset, Dataset) else [row.get(column) for row in head]
        if column != "margin" and (negative := [value for value in values if value is not None and value < 0]):
            raise ValueError(f'The column "{column}" holds {negative[0]}; a weight must be 0 or more.')
        if set(values) - {None, PAIR_NUMBERS[column]}:
            used.append(column)
    check_honoured(sorted(used), args)
    if not isinstance(collator, DPOCollator):
        ignored = ({*used} - collator(head[:1]).keys()) | ({"chosen_prompt", "rejected_prompt"} & head[0].keys())
        if ignored:
            raise ValueError(
                f"{type(collator).__name__} would ignore the columns {', '.join(sorted(ignored))}. "
                "Use hf_rlhf_ext.DPOCollator, or drop them."
            )


def has_images(dataset: Rows) -> bool:
    return not {"image", "images"}.isdisjoint(next(iter(dataset), ()))


def in_one_file(dataset: Dataset, args: DPOConfig) -> Dataset:
    """The first process's copy of `dataset`: TRL saves reference log-probs beside it, and every process looks there."""
    folder = Path(args.output_dir, "_prepared", uuid4().hex)
    if args.process_index == 0:
        dataset.save_to_disk(folder)
    return Dataset.load_from_disk(broadcast_object_list([folder])[0])


def prepared_stream(stream: IterableDataset, collator: DPOCollator) -> Any:
    """An `IterableDataset` that is tokenised as it is read."""

    def prepare(columns: dict[str, list[Any]]) -> dict[str, list[Any]]:
        rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        return collator.prepare(rows).to_dict()

    return stream.map(prepare, batched=True, remove_columns=stream.column_names or list(next(iter(stream))))


def dpo_loss(
    chosen: Tensor,
    rejected: Tensor,
    ref_chosen: Tensor,
    ref_rejected: Tensor,
    beta: float,
    weight: Tensor | float = 1.0,
    margin: Tensor | float = 0.0,
) -> Tensor:
    """Mean over pairs of `weight * -log sigmoid(beta * delta - margin)`.

    The first four are log-probabilities of whole answers. Every tensor is (pairs).
    """
    delta = (chosen - ref_chosen) - (rejected - ref_rejected)
    return (weight * -logsigmoid(beta * delta - margin)).mean()


def sft_loss(token_logps: Tensor, mask: Tensor, weight: Tensor) -> Tensor:
    """Mean negative log-probability of the tokens in `mask` (pairs, tokens), each scaled by its pair's `weight`."""
    # Divided by the count of tokens and not by their weights, or a weight would mean nothing in a batch of one.
    return -(weight * token_logps.where(mask, 0).sum(1)).sum() / mask.sum().clamp(min=1)
