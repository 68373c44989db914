"""The formula for a run's peak memory on one device. docs/results/memory.md compares it with counted bytes."""

import math
from dataclasses import dataclass

import torch
from transformers import TrainingArguments

from ..models.layers import autocast_weights
from ..models.lm_head import head_dtype, logits_in_a_chunk
from ..records import Model
from .devices import mixed_precision
from .processes import will_shard

Terms = dict[str, float]
"""Bytes, by what they hold."""


@dataclass(frozen=True)
class Workload:
    """The largest batches of a run, on one process."""

    update_tokens: int = 0
    """Tokens in a micro-batch, padding included. 0 where the rows' lengths are unknown."""
    scored_tokens: int = 0
    """Of those, the tokens that pass through the LM head."""
    has_chunked_head: bool = False
    """Whether the LM head runs in chunks, so that the batch's logits never exist at once."""
    sampled_rows: int = 0
    """Completions that are decoded together."""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    group_size: int = 1
    """Completions whose shared prompt is read once."""
    other_models: int = 0
    """Bytes that stay on the device beside the trained model: a reference, a value model, reward models."""
    slow_paths: tuple[str, ...] = ()
    """Sentences that say which fast paths this work cannot take, and why."""


@dataclass(frozen=True)
class Footprint:
    """The bytes that are held throughout a run, and those that each of its phases adds."""

    always: Terms
    sampling: Terms
    lm_head: Terms
    """At the end of the update's forward pass."""
    backward: Terms

    @property
    def peak(self) -> float:
        """The phases take turns, so only the largest counts."""
        phases = self.sampling, self.lm_head, self.backward
        return sum(self.always.values()) + max(sum(phase.values()) for phase in phases)


@dataclass(frozen=True)
class Shape:
    """The sizes of a transformer that its memory depends on."""

    layers: int
    hidden: int
    intermediate: int
    """The width of the MLP that one token passes through."""
    queries: int
    """The width of all query heads together."""
    keys: int
    """The width of all key heads together."""
    vocabulary: int

    @classmethod
    def from_model(cls, model: Model) -> "Shape":
        config = model.config.get_text_config()
        if getattr(config, "is_heterogeneous", False):  # its layers differ, and the last one stands for all
            layer = config.per_layer_config[-1]
        else:
            layer = config

        def size(name: str, default: int) -> int:
            value = getattr(layer, name, None)
            return value if isinstance(value, int) and value > 0 else default

        hidden = size("hidden_size", 1024)
        heads = size("num_attention_heads", 1)
        head_size = size("head_dim", hidden // heads)
        expert = size("moe_intermediate_size", size("intermediate_size", 4 * hidden))
        return cls(
            layers=getattr(config, "num_hidden_layers", 1),
            hidden=hidden,
            intermediate=expert * size("num_experts_per_tok", 1),
            queries=heads * head_size,
            keys=size("num_key_value_heads", heads) * head_size,
            vocabulary=size("vocab_size", 0),
        )


def footprint(model: Model, args: TrainingArguments, workload: Workload) -> Footprint:
    """The bytes that `workload` needs on each device. The model may be on the meta device."""
    shape = Shape.from_model(model)
    shards = args.world_size if will_shard(args) else 1
    optimizer_shards = args.world_size if will_shard(args) or args.deepspeed_plugin is not None else 1
    weights = sum(_count(weight) * weight.element_size() for weight in model.parameters())
    trained = sum(_count(weight) * weight.element_size() for weight in model.parameters() if weight.requires_grad)
    # Mixed precision multiplies with a 16-bit copy of each float32 linear layer.
    copies = 2 * sum(map(_count, autocast_weights(model).values())) if mixed_precision(args) else 0
    size = activation_size(model, mixed_precision(args))

    always: Terms = {
        "weights": weights / shards,
        "Adam's state": 2 * trained / optimizer_shards,
        "other models": workload.other_models,
    }
    sampling: Terms = {}
    if workload.sampled_rows:
        row = bytes_per_sampled_row(
            shape, size, workload.prompt_tokens, workload.completion_tokens, workload.group_size
        )
        sampling = {
            "whole or 16-bit copies of weights": weights / 2 if shards > 1 else copies,
            "the LM head's working copy": _head_copy(model, args),
            "the rows being sampled": workload.sampled_rows * row,
        }

    residual = shape.hidden * model.get_input_embeddings().weight.element_size()
    # For each token, a block keeps the float32 inputs of its norms, and the inputs and outputs of attention and MLP.
    block = 4 * 4 * shape.hidden + size * (2 * shape.hidden + 5 * shape.queries + 4 * shape.intermediate)
    if args.activation_checkpointing or args.gradient_checkpointing:
        # Only each block's input is kept, and the backward pass runs one block at a time again.
        kept = workload.update_tokens * shape.layers * residual
        one_block = workload.update_tokens * (block + size * shape.intermediate)
    else:
        kept = workload.update_tokens * shape.layers * block + copies / shards
        one_block = workload.update_tokens * size * shape.intermediate
    gradients = trained / optimizer_shards
    lm_head: Terms = {
        "kept activations": kept,
        "earlier micro-batches' gradients": gradients if args.gradient_accumulation_steps > 1 else 0,
        "logits": _logits(model, args, shape, workload),
    }
    backward: Terms = {"gradients": gradients, "kept activations": kept, "one block's activations": one_block}
    return Footprint(always, sampling, lm_head, backward)


def activation_size(model: Model, autocast_dtype: torch.dtype | None) -> int:
    """The bytes of one activation, key or value."""
    return (autocast_dtype or model.get_input_embeddings().weight.dtype).itemsize


def bytes_per_sampled_row(shape: Shape, size: int, prompt: int, completion: int, group_size: float) -> float:
    """What one more row adds to a batch that is being decoded. `size` is the `activation_size`."""
    keys_and_values = 2 * shape.layers * shape.keys * size * (prompt + completion)
    reading_the_prompt = prompt * size * (3 * shape.intermediate + 8 * shape.hidden) / group_size
    # The logits, their log-softmax, the probabilities, and the terms of the entropy, all in float32.
    choosing_a_token = 4 * 4 * shape.vocabulary
    return keys_and_values + max(reading_the_prompt, choosing_a_token)


def _logits(model: Model, args: TrainingArguments, shape: Shape, workload: Workload) -> float:
    """The bytes of the LM head's part of an update."""
    head = model.get_output_embeddings()
    if head is None:  # a classifier
        return 0
    logits = workload.scored_tokens * shape.vocabulary
    if not workload.has_chunked_head:
        return 3 * 4 * logits  # in float32: the logits' log-softmax, its gradient, and the logits' gradient
    # One of the equal chunks of logits, in float32 and as the 16-bit copy that is multiplied.
    chunk = 6 * logits / max(math.ceil(logits / logits_in_a_chunk(args.device)), 1)
    # The head's gradient so far, and one chunk's part of it.
    gradient = 2 * 4 * _count(head.weight) if head.weight.requires_grad else 0
    return chunk + _head_copy(model, args) + gradient


def _head_copy(model: Model, args: TrainingArguments) -> float:
    weight = model.get_output_embeddings().weight
    dtype = head_dtype(args.device, mixed_precision(args) or weight.dtype)
    return 0 if dtype == weight.dtype else _count(weight) * dtype.itemsize


def _count(weight: torch.Tensor) -> int:
    """Under ZeRO-3 a weight is empty between passes, and `ds_numel` has its size."""
    return getattr(weight, "ds_numel", weight.numel())
