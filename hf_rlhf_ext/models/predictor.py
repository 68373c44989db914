"""Running any causal language model on episodes, through the fast paths that are switched on.

The model's own `forward` runs. A hook hands its LM head only the positions that predict a trained token.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from ..records import Model
from ..rollout import Episodes
from .fast_paths import FastPaths, has_fixed_shapes
from .frozen_layers import FrozenLayers
from .fused import Norm, find_norms, fused_layers
from .layers import (
    backbone,
    causal_lm,
    model_inputs,
    replaced_forward,
    runs_blocks_again,
    swapped_attributes,
    switch_dropout_off,
    takes_positions,
    use_training_kernels,
)
from .linear import faster_linear_layers
from .lm_head import (
    EntropyCoef,
    Head,
    LogitTransform,
    has_bonus,
    logits_of,
    summed_sequence_loss,
    summed_token_loss,
    token_entropy,
    token_logprobs,
)
from .mixers import Mixers
from .packing import Packing, longest_packed_row
from .value_head import ValueHead

RowLoss = Callable[[Tensor], Tensor]
"""From log-probs (batch, T) to a loss for each token, (batch, T)."""


@dataclass
class Prediction:
    """The model's output at the chosen positions, flattened to (tokens, ...)."""

    hidden: Tensor
    """The LM head's input."""
    logits: Tensor
    """Meaningless with a chunked head, which the model skips. `Predictor.logits` works in both cases."""
    values: Tensor
    """0 if there is no value head."""
    cache: Cache | None = None
    head_weights: tuple[Tensor, ...] = ()
    """Under ZeRO-3 and FSDP, copies of the LM head's weight and bias, which exist only during the forward pass."""
    aux_loss: Tensor | None = None
    """The load-balancing loss of a mixture of experts, if it was asked for."""


class Predictor:
    """Log-probs, values and losses of episodes. `Policy` adds the self-checks and the set-up for sampling.

    Args:
        model: A causal language model, with or without an adapter.
        temperature: Divides the logits, in sampling and in the loss alike.
        max_new_tokens: The longest completion. The value head reads a token's position as a fraction of it.
        batch_size: The most rows in a pass with no gradient.
        value_head: Gives each position's value from the last hidden state.
        sharded: Whether ZeRO-3 or FSDP splits the model's weights between processes.
        use_graphs: Whether to sample with CUDA graphs, where the model allows it.
    """

    def __init__(
        self,
        model: Model,
        temperature: float,
        max_new_tokens: int,
        *,
        batch_size: int = 8,
        value_head: ValueHead | None = None,
        sharded: bool = False,
        use_graphs: bool = False,
    ) -> None:
        self.model = model
        self.temperature = temperature
        self.max_new_tokens = max_new_tokens
        self.batch_size = batch_size
        self.value_head = value_head
        self.sharded = sharded
        self.detach_critic = True
        """Whether the value loss stops at the value head, and leaves the model beneath it alone."""

        lm = causal_lm(model)
        self.head = lm.get_output_embeddings()
        self.logit_transform = LogitTransform()
        """What the model does to the head's output. The self-checks find it out."""
        self.fast_paths = FastPaths.for_model(model, sharded=sharded, use_graphs=use_graphs)
        self.frozen_layers = FrozenLayers(model)
        self.mixers = Mixers(lm)
        self.has_fixed_shapes = has_fixed_shapes(model)
        self.longest_packed_row = longest_packed_row(lm)
        self._takes_positions = takes_positions(lm)
        self._default_inputs = {"use_cache": False}
        if getattr(model.config.get_text_config(), "output_router_logits", False):
            self._default_inputs["output_router_logits"] = False  # the router's loss does not work with a cache
        self._layers_are_prepared = False

    @property
    def device(self) -> torch.device:
        return self.model.get_input_embeddings().weight.device

    def forward(
        self, episodes: Episodes, engine: nn.Module | None = None, *, with_aux_loss: bool = False
    ) -> Prediction:
        """The prediction for each of `episodes.targets`. `engine` is the model as DDP, DeepSpeed or FSDP wrapped it."""
        if with_aux_loss:
            return self._forward_with_aux_loss(episodes, engine)

        ids, mask = episodes.model_inputs()
        positions, columns = episodes.logit_positions()
        frozen_output = episodes.frozen_hidden_states if self.fast_paths.frozen_layers else None
        packing = self._pack(ids, episodes.read_mask) if self.fast_paths.packed_batches else None
        if packing is None:
            inputs = self.inputs(ids, mask)
        else:
            inputs = packing.inputs()
            positions = packing.token_indices.flatten()[positions]
            if frozen_output is not None:
                frozen_output = frozen_output.flatten(0, 1)[None, packing.origins]
        with nullcontext() if frozen_output is None else self.frozen_layers.replaying(frozen_output):
            return self.predict(positions, columns, engine=engine, **inputs)

    def _forward_with_aux_loss(self, episodes: Episodes, engine: nn.Module | None) -> Prediction:
        """The balancing loss is over every token of every row, so no block is skipped and no token left off the end."""
        ids = episodes.input_ids
        mask = episodes.attention_mask
        positions, columns = episodes.logit_positions()
        positions = positions + positions // (ids.shape[1] - 1)  # each earlier row is one column longer
        packing = self._pack(ids, mask) if self.fast_paths.packed_balancing else None
        with ExitStack() as stack:
            if packing is not None:
                positions = packing.token_indices.flatten()[positions]
                stack.enter_context(packing.packed_backbone(backbone(self.model)))
            return self.predict(positions, columns, engine=engine, output_router_logits=True, **self.inputs(ids, mask))

    @torch.no_grad()
    def logprobs(self, episodes: Episodes) -> Tensor:
        """(batch, T): the log-probs of the trained tokens, under the weights as they are now."""
        batches = episodes.batches(self.batch_size)
        return episodes.unflatten(torch.cat([self.target_logprobs(self.forward(x), x.targets) for x in batches]))

    @torch.no_grad()
    def entropy(self, output: Prediction, batch: Episodes) -> Tensor:
        """(batch, T): the entropy at each trained token, from what `forward` gave. It costs a pass of the LM head."""
        if not self.fast_paths.chunked_head:
            return batch.unflatten(entropy_of(self.distribution(output)))
        return batch.unflatten(token_entropy(output.hidden, self.lm_head(output), self.temperature))

    def loss(
        self,
        output: Prediction,
        batch: Episodes,
        loss: RowLoss,
        entropy_coef: EntropyCoef = 0.0,
        *,
        by_token: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """The sum over the trained tokens of `loss` minus the entropy bonus.

        Args:
            output: What `forward` gave for `batch`.
            by_token: Promises that a token's loss depends on no other token's log-prob. That saves a pass of the head.

        Returns:
            The sum, with a gradient, and the tokens' log-probs (batch, T), without one.
        """
        targets = batch.targets
        rows, columns = batch.loss_mask.nonzero(as_tuple=True)

        def flat_loss(logprobs: Tensor, part: slice = slice(None)) -> Tensor:
            """`loss` for a slice of the flattened tokens."""
            places = rows[part], columns[part]
            return loss(torch.zeros_like(batch.logprobs).index_put(places, logprobs))[places]

        if not self.fast_paths.chunked_head:
            distribution = self.distribution(output)
            logprobs = distribution.gather(1, targets[:, None])[:, 0]
            bonus = (entropy_coef * entropy_of(distribution)[:, None]).sum() if has_bonus(entropy_coef) else 0
            return flat_loss(logprobs).sum() - bonus, batch.unflatten(logprobs.detach())

        summed_loss = summed_token_loss if by_token else summed_sequence_loss
        head = self.lm_head(output)
        total, logprobs = summed_loss(output.hidden, head, targets, self.temperature, flat_loss, entropy_coef)
        if output.head_weights:  # see `skip_head` in `predict`
            total = total + 0 * output.logits[:1, :1].sum()
        return total, batch.unflatten(logprobs)

    def predict(
        self, positions: Tensor | None, num_generated: Tensor, *, engine: nn.Module | None = None, **inputs: Any
    ) -> Prediction:
        """One forward pass.

        Args:
            positions: Indices in the flattened `input_ids` at which to predict. None takes each row's last.
            num_generated: The number of completion tokens before each of those predictions.
            inputs: The model's arguments.
        """
        chosen: dict[str, Tensor] = {}
        head_weights: list[Tensor] = []

        def choose_positions(_head: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            hidden = args[0][:, -1] if positions is None else args[0].flatten(0, 1).index_select(0, positions)
            chosen.update(hidden=hidden, values=self._values(hidden, num_generated))
            return hidden[None]

        def skip_head(hidden: Tensor) -> Tensor:
            if not (self.sharded and torch.is_grad_enabled()):
                return hidden
            # ZeRO-3 and FSDP gather the LM head's weight only during its forward call, so copy it here. The zero term
            # ties the copy to the output, so that its gradient arrives before the engine reduces it.
            head_weights.extend(weight.clone() for weight in (self.head.weight, self.head.bias) if weight is not None)
            return hidden + 0 * sum(weight.flatten()[0] for weight in head_weights)

        if torch.is_grad_enabled():
            use_training_kernels(self.model)
        with ExitStack() as stack:
            stack.enter_context(self.mixers.diverted())
            if self.fast_paths.chunked_head:
                stack.enter_context(replaced_forward(self.head, skip_head))
            if not self._layers_are_prepared and not runs_blocks_again(self.model):
                stack.enter_context(self.faster_layers())
            stack.enter_context(self.head.register_forward_pre_hook(choose_positions, prepend=True))
            output = (self.model if engine is None else engine)(**self._default_inputs | inputs)
        return Prediction(
            hidden=chosen["hidden"],
            logits=output.logits[0],
            values=chosen["values"],
            cache=output.get("cache"),
            head_weights=tuple(head_weights),
            aux_loss=output.get("aux_loss"),
        )

    def logits(self, prediction: Prediction, weight: Tensor | None = None) -> Tensor:
        """(tokens, vocabulary), after temperature. `weight` is the head's `working_weight`, if the caller has it."""
        if not self.fast_paths.chunked_head:
            return prediction.logits.float() / self.temperature
        return logits_of(prediction.hidden, self.lm_head(prediction), self.temperature, weight)

    def distribution(self, prediction: Prediction) -> Tensor:
        """(tokens, vocabulary): log-probs."""
        return self.logits(prediction).log_softmax(-1)

    def target_logprobs(self, prediction: Prediction, targets: Tensor) -> Tensor:
        """(tokens): the log-prob of each of the `targets`."""
        if not self.fast_paths.chunked_head:
            return self.distribution(prediction).gather(1, targets[:, None])[:, 0]
        return token_logprobs(prediction.hidden, self.lm_head(prediction), targets, self.temperature)

    def lm_head(self, prediction: Prediction | None = None) -> Head:
        """The LM head's weights, or the copies of them that `prediction` holds."""
        weight = self.head.weight
        bias = self.head.bias
        if prediction is not None and prediction.head_weights:
            weight = prediction.head_weights[0]
            bias = None if bias is None else prediction.head_weights[1]
        return Head(weight, bias, *self.logit_transform)

    def inputs(self, input_ids: Tensor, attention_mask: Tensor) -> dict[str, Tensor]:
        """The model's arguments for a padded batch."""
        return model_inputs(input_ids, attention_mask, with_positions=self._takes_positions)

    def pack_prompts(self, ids: Tensor, mask: Tensor, earlier: Packing | None, *, always: bool) -> Packing | None:
        """The packed prompts, or None where packing would be wrong or, unless `always`, would save no work."""
        if ids.shape[1] + self.max_new_tokens > self.longest_packed_row:
            return None
        packing = Packing(ids, mask, self.model, earlier, for_decoding=True)
        if packing.saves_work() or (always and packing.is_exact()):
            return packing
        return None

    def _pack(self, ids: Tensor, mask: Tensor) -> Packing | None:
        if ids.shape[1] > self.longest_packed_row:
            return None
        packing = Packing(ids, mask, self.model)
        return packing if packing.saves_work() else None

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Around a micro-batch's forward and backward pass: a checkpointed block must run the same way in both."""
        switch_dropout_off(self.model)
        with self.mixers.diverted(), nullcontext() if self.device.type == "cpu" else self.faster_layers():
            yield

    @contextmanager
    def faster_layers(self, *, frozen: bool = False) -> Iterator[None]:
        """Give the layers their fastest form on this device. `frozen` promises many passes with no gradient."""
        with ExitStack() as stack:
            if self.device.type == "cpu" and not self.sharded:
                stack.enter_context(faster_linear_layers(self.model, frozen=frozen))
            elif self.device.type != "cpu" and self.fast_paths.fused_layers:
                stack.enter_context(fused_layers(self.model, self._norms))
            stack.enter_context(swapped_attributes(self, _layers_are_prepared=True))
            yield

    @cached_property
    def _norms(self) -> list[Norm]:
        return find_norms(self.model)

    def recording_frozen_layers(self) -> AbstractContextManager[list[Tensor]]:
        """Yields a list that collects the frozen blocks' output. It stays empty if that fast path is off."""
        return self.frozen_layers.recording() if self.fast_paths.frozen_layers else nullcontext([])

    def _values(self, hidden: Tensor, num_generated: Tensor) -> Tensor:
        if self.value_head is None:
            return hidden.new_zeros(len(hidden), dtype=torch.float32)
        if self.detach_critic:
            hidden = hidden.detach()
        return self.value_head(hidden, num_generated / self.max_new_tokens)


def entropy_of(logprobs: Tensor) -> Tensor:
    """(tokens) from (tokens, vocabulary). A token that the model rules out has -inf, and 0 × inf would be NaN."""
    return -(logprobs.exp() * logprobs.clamp(min=-1e4)).sum(-1)
