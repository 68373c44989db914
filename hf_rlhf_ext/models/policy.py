"""Any causal language model as a policy and as its own reference, with the check of each fast path."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from accelerate.utils import broadcast
from torch import Tensor, nn
from transformers import PreTrainedConfig

from ..records import Model
from ..rollout import Episodes
from ..terminal import get_logger
from .layers import (
    autocast_weights,
    causal_lm,
    decoder_layers,
    model_inputs,
    other_parameters,
    replaced_forward,
    rounding_limit,
    swapped_attributes,
    swapped_weights,
    takes_positions,
    weights_cast_once,
)
from .linear import faster_linear_layers, folded_adapter
from .lm_head import Head, logits_of, summed_sequence_loss, summed_token_loss, token_logprobs
from .packing import Packing, longest_packed_row
from .value_head import ValueHead

logger = get_logger(__name__)

RowLoss = Callable[[Tensor], Tensor]
"""From log-probs (batch, T) to a loss for each token, (batch, T)."""

_TOKENS_AT_A_TIME = 256
_CHECKED_POSITIONS = 64
_BATCHES_BETWEEN_CHECKS, _GROWTH_BETWEEN_CHECKS = 32, 1.25
_SAMPLING = {
    "use_graphs": "Sampling with CUDA graphs",
    "folds_adapter": "Folding the adapter in while sampling",
    "packs_prompts": "Reading a group's prompt once while sampling",
    "use_cache": "Sampling with a cache",
}


@dataclass
class Prediction:
    """What the model makes of the chosen positions, flattened to (tokens, ...)."""

    hidden: Tensor
    logits: Tensor
    values: Tensor
    """0 if the policy has no value head."""
    cache: Any
    head_weights: tuple[Tensor, ...] = ()
    """Copies of the LM head's, where they exist only during the forward pass."""
    aux_loss: Tensor | None = None
    """The balancing loss of a mixture of experts, if it was asked for."""


class Policy:
    """Runs the model's own `forward`. A hook gives its LM head, and the value head if any, the chosen positions only.

    `batch_size` is the most rows in a pass over sampled episodes. The fast paths are `chunked_head`, `frozen_layers`,
    `packs` and, for sampling, those in `_SAMPLING`; `check` switches off one that differs from the plain forward pass.
    With `chunked_head` the model skips its LM head, and a prediction's `logits` are not to be read.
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
        self.model, self.temperature, self.max_new_tokens = model, temperature, max_new_tokens
        self.batch_size, self.value_head, self.sharded, self.detach_critic = batch_size, value_head, sharded, True
        self.head = causal_lm(model).get_output_embeddings()
        self._default_inputs = {"use_cache": False}
        if getattr(model.config.get_text_config(), "output_router_logits", False):  # its loss does not fit a cache
            self._default_inputs["output_router_logits"] = False
        self.takes_positions = takes_positions(causal_lm(model))
        self.chunked_head = type(self.head) is nn.Linear and not hasattr(self.head, "_hf_hook")
        self.scale_and_cap: tuple[float, float | None] = (1.0, None)
        self.frozen_layers = None if sharded else FrozenLayers.find(model)
        self.has_fixed_shapes = self.takes_positions and _has_fixed_shapes(model)
        self.use_graphs = use_graphs and not sharded and self.has_fixed_shapes
        self.folds_adapter = not sharded and model is not causal_lm(model)
        self.longest_packed_row = longest_packed_row(causal_lm(model))
        self.packs: bool | None = None  # until it is checked
        self.use_cache, self.packs_prompts = True, self.longest_packed_row > 0
        self.checked_tokens, self._unchecked_batches, self._is_sampling = 0, 0, False
        """The most tokens of a batch that has passed `check`. Set it to 0 to have the next one checked."""

    @property
    def device(self) -> torch.device:
        return self.model.get_input_embeddings().weight.device

    def forward(
        self, episodes: Episodes, engine: nn.Module | None = None, *, with_aux_loss: bool = False
    ) -> Prediction:
        """The prediction for each of `episodes.targets`. `engine` is the model as DDP, DeepSpeed or FSDP wrapped it."""
        (ids, mask), (positions, columns) = episodes.model_inputs(), episodes.logit_positions()
        if with_aux_loss:  # it is over every token of every row, in every layer
            whole = self.inputs(episodes.input_ids, episodes.attention_mask)
            positions = positions + positions // ids.shape[1]
            return self.predict(positions, columns, engine=engine, output_router_logits=True, **whole)
        inputs, hidden = self.inputs(ids, mask), episodes.frozen_hidden_states
        if packing := self.packing(ids, episodes.read_mask):
            inputs, positions = packing.inputs(), packing.token_indices.flatten()[positions]
            hidden = None if hidden is None else hidden.flatten(0, 1)[None, packing.origins]
        with nullcontext() if self.frozen_layers is None or hidden is None else self.frozen_layers.replaying(hidden):
            return self.predict(positions, columns, engine=engine, **inputs)

    def loss(
        self, output: Prediction, batch: Episodes, loss: RowLoss, entropy_coef: float = 0.0, *, by_token: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The sum of `loss` less the entropy bonus over the trained tokens, and their log-probs (batch, T), detached.

        `by_token` promises that a token's loss depends on no other token's log-prob, which saves a pass of the head.
        """
        targets, (rows, columns) = batch.targets, batch.loss_mask.nonzero(as_tuple=True)

        def flat_loss(logprobs: Tensor, part: slice = slice(None)) -> Tensor:
            tokens = rows[part], columns[part]
            return loss(torch.zeros_like(batch.logprobs).index_put(tokens, logprobs))[tokens]

        if not self.chunked_head:
            distribution = self.distribution(output)
            logprobs = distribution.gather(1, targets[:, None])[:, 0]
            bonus = entropy_coef * entropy_of(distribution).sum() if entropy_coef else 0
            return flat_loss(logprobs).sum() - bonus, batch.unflatten(logprobs.detach())
        summed = summed_token_loss if by_token else summed_sequence_loss
        total, logprobs = summed(output.hidden, self._head(output), targets, self.temperature, flat_loss, entropy_coef)
        return total + 0 * output.logits[:1, :1].sum() if output.head_weights else total, batch.unflatten(logprobs)

    @torch.no_grad()
    def logprobs(self, episodes: Episodes) -> Tensor:
        """(batch, T): of the trained tokens, under the weights as they are now."""
        parts = episodes.batches(self.batch_size)
        return episodes.unflatten(torch.cat([self.target_logprobs(self.forward(x), x.targets) for x in parts]))

    def frozen_logprobs(self, episodes: Episodes) -> Tensor:
        """`logprobs` of a model that never changes, for another policy's episodes. The first call checks it."""
        episodes = replace(episodes, frozen_hidden_states=None)
        self.check_if_due(episodes)
        return self.logprobs(episodes)

    @torch.no_grad()
    def add_logprobs(self, episodes: Episodes) -> Episodes:
        """`episodes` with log-probs, values and entropy, where their sampler recorded none."""
        if episodes.has_logprobs:
            return episodes
        self.check_if_due(episodes)
        parts = []
        for batch in episodes.batches(self.batch_size):
            output = self.forward(batch)
            tensors = output.hidden, output.logits, output.values, batch.targets
            for hidden, logits, values, targets in zip(*(x.split(_TOKENS_AT_A_TIME) for x in tensors), strict=True):
                distribution = self.distribution(Prediction(hidden, logits, values, None))
                logprobs = distribution.gather(1, targets[:, None])[:, 0]
                parts.append(torch.stack([logprobs, values, entropy_of(distribution)]))
        logprobs, values, entropy = map(episodes.unflatten, torch.cat(parts, 1))
        return replace(episodes, logprobs=logprobs, values=values, entropy=entropy, has_logprobs=True)

    def predict(
        self, positions: Tensor | None, num_generated: Tensor, *, engine: nn.Module | None = None, **inputs: Any
    ) -> Prediction:
        """One forward pass, for some `positions` in the flattened `input_ids`, or with None for each row's last.

        `num_generated` counts the completion's tokens so far, at each of them.
        """
        chosen: list[Tensor] = []
        copies: list[Tensor] = []

        def before_head(_head: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            hidden = args[0][:, -1] if positions is None else args[0].flatten(0, 1).index_select(0, positions)
            chosen[:] = hidden, self._values(hidden, num_generated / self.max_new_tokens)
            return hidden[None]

        def skip_head(hidden: Tensor) -> Tensor:
            if not (self.sharded and torch.is_grad_enabled()):
                return hidden
            # ZeRO-3 and FSDP gather the LM head's weight only during its forward call, so copy it here. The zero term
            # ties the copy to the output, so that its gradient arrives before the engine reduces it.
            copies.extend(weight.clone() for weight in (self.head.weight, self.head.bias) if weight is not None)
            return hidden + 0 * sum(weight.flatten()[0] for weight in copies)

        with (
            replaced_forward(self.head, skip_head) if self.chunked_head else nullcontext(),
            nullcontext() if self.sharded or self._is_sampling else faster_linear_layers(self.model),
            self.head.register_forward_pre_hook(before_head, prepend=True),
        ):
            output = (self.model if engine is None else engine)(**self._default_inputs | inputs)
        aux_loss = output.get("aux_loss")
        return Prediction(chosen[0], output.logits[0], chosen[1], output.get("cache"), tuple(copies), aux_loss)

    def logits(self, prediction: Prediction, weight: Tensor | None = None) -> Tensor:
        """(tokens, vocabulary), after temperature. `weight` is the head's `working_weight`, if at hand."""
        if not self.chunked_head:
            return prediction.logits.float() / self.temperature
        return logits_of(prediction.hidden, self._head(prediction), self.temperature, weight)

    def distribution(self, prediction: Prediction) -> Tensor:
        return self.logits(prediction).log_softmax(-1)

    def target_logprobs(self, prediction: Prediction, targets: Tensor) -> Tensor:
        if not self.chunked_head:
            return self.distribution(prediction).gather(1, targets[:, None])[:, 0]
        return token_logprobs(prediction.hidden, self._head(prediction), targets, self.temperature)

    def inputs(self, input_ids: Tensor, attention_mask: Tensor) -> dict[str, Any]:
        return model_inputs(input_ids, attention_mask, self.takes_positions)

    def packing(
        self, ids: Tensor, mask: Tensor, to_come: int = 0, earlier: Packing | None = None, *, always: bool = False
    ) -> Packing | None:
        """Where it is exact, for rows that will grow by `to_come` tokens; and unless `always`, saves work."""
        if not self.packs or ids.shape[1] + to_come > self.longest_packed_row:
            return None
        packing = Packing(ids, mask, self.model, earlier)
        return packing if packing.saves_work() or always and packing.is_exact() else None

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """The layers are prepared once, for all the steps that are decoded with the weights as they are now."""
        with weights_cast_once(self.model, self.device.type):
            self.check_packing()
            with (
                folded_adapter(self.model) if self.folds_adapter else nullcontext(),
                nullcontext() if self.sharded else faster_linear_layers(self.model, frozen=True),
                swapped_attributes(self, _is_sampling=True),
            ):
                yield

    def recording_frozen_layers(self) -> AbstractContextManager[list[Tensor]]:
        return nullcontext([]) if self.frozen_layers is None else self.frozen_layers.recording()

    def _values(self, hidden: Tensor, progress: Tensor) -> Tensor:
        if self.value_head is None:
            return hidden.new_zeros(len(hidden), dtype=torch.float32)
        return self.value_head(hidden.detach() if self.detach_critic else hidden, progress)

    def _head(self, prediction: Prediction | None = None) -> Head:
        copies = prediction.head_weights if prediction else ()
        weight, bias = (*copies, self.head.bias)[:2] if copies else (self.head.weight, self.head.bias)
        return Head(weight, bias, *self.scale_and_cap)

    def check_if_due(self, episodes: Episodes, *, just_sampled: bool = False) -> bool:
        """`check` on a batch that is larger than any so far, and now and then on any other."""
        tokens, self._unchecked_batches = int(episodes.attention_mask.sum()), self._unchecked_batches + 1
        if tokens > _GROWTH_BETWEEN_CHECKS * self.checked_tokens or self._unchecked_batches >= _BATCHES_BETWEEN_CHECKS:
            if not self.check(episodes, just_sampled=just_sampled):
                return False
            self.checked_tokens, self._unchecked_batches = max(self.checked_tokens, tokens), 0
        return True

    @torch.no_grad()
    def check(self, episodes: Episodes, *, just_sampled: bool = False) -> bool:
        """Switch off a path that is wrong. False if `episodes` came from it, and so must be sampled again."""
        self.check_packing()
        # The shortest prompt has the most padding, which is what a cache is likeliest to get wrong. The longest rows
        # make the longest packed sequence, and of those the one that sorts last stands at its end.
        shortest = (episodes.attention_mask.sum(1) - episodes.completion_mask.sum(1)).argmin()
        longest = episodes.attention_mask.sum(1).argsort(descending=True, stable=True)[: self.batch_size]
        last = max(longest, key=lambda row: episodes.input_ids[row][episodes.attention_mask[row].bool()].tolist())
        sample = episodes.select(torch.stack([shortest, last]))
        columns = sample.completion_mask.any(0).nonzero()[:, 0]
        chosen = columns[torch.linspace(0, len(columns) - 1, _CHECKED_POSITIONS).long()]
        is_chosen = torch.isin(torch.arange(sample.loss_mask.shape[1]).to(chosen), chosen)
        sample.loss_mask = sample.completion_mask & is_chosen
        assumed, (plain, head_is_all) = self.scale_and_cap, self._plain_logprobs(sample)
        tolerance = self._tolerance(lambda: self._plain_logprobs(sample)[0], plain)

        def agrees(logprobs: Tensor) -> bool:
            return bool((logprobs[sample.loss_mask] - plain).abs().mean() <= tolerance)

        def unpacked(episodes: Episodes) -> Tensor:
            with swapped_attributes(self, packs=False):
                return self.logprobs(episodes)

        if self.chunked_head and not (head_is_all and agrees(unpacked(replace(sample, frozen_hidden_states=None)))):
            self.chunked_head = False
            return self._failed("Running the LM head in chunks")
        if just_sampled and self.scale_and_cap != assumed:
            return False
        if self.packs:
            batch = replace(episodes, frozen_hidden_states=None).select(longest)
            own, width = (longest == last).nonzero()[0, 0], min(batch.loss_mask.shape[1], sample.loss_mask.shape[1])
            batch.loss_mask = torch.zeros_like(batch.loss_mask)
            batch.loss_mask[own, :width] = sample.loss_mask[1, :width]
            found = self.target_logprobs(self.forward(batch), batch.targets)
            if not (found - plain[-len(found) :]).abs().mean() <= 2 * tolerance:  # one row's mean is less steady
                self.packs = self.packs_prompts = self._failed("Running a batch as one packed sequence")
                return not just_sampled
        if just_sampled and self.use_cache and not agrees(sample.logprobs):
            self.use_graphs &= self.device.type == "cuda"
            suspect = next(name for name in _SAMPLING if getattr(self, name))
            setattr(self, suspect, False)
            return self._failed(_SAMPLING[suspect])
        if self.frozen_layers is not None and sample.frozen_hidden_states is not None:
            try:
                replay_agrees = agrees(unpacked(sample))
            except torch.OutOfMemoryError:
                raise
            except (TypeError, ValueError, LookupError, RuntimeError):  # blocks pass on more than their hidden state
                replay_agrees = False
            if not replay_agrees:
                self.frozen_layers = episodes.frozen_hidden_states = None
                self._failed("Reusing the frozen blocks' output")
        return True

    @torch.no_grad()
    def check_packing(self) -> None:
        """Once, before it is first used, on two rows that start alike. It depends on the architecture alone."""
        if self.packs is not None or not self.longest_packed_row:
            return
        ids = torch.tensor([[*range(11, 35)], [11, 12, *range(41, 63)]], device=self.device)
        longest = min(self.longest_packed_row, getattr(self.model.config, "max_position_embeddings", None) or 24)
        ids = ids[:, :longest] % self.model.config.get_text_config().vocab_size
        mask, packing = torch.ones_like(ids), Packing(ids, torch.ones_like(ids), self.model)

        def logprobs(positions: Tensor, inputs: dict[str, Any]) -> Tensor:
            return self.target_logprobs(self.predict(positions, ids.new_zeros(()), **inputs), ids.flatten())

        padded = partial(logprobs, torch.arange(ids.numel(), device=ids.device), self.inputs(ids, mask))
        tolerance = self._tolerance(padded, plain := padded())
        try:
            gap = (logprobs(packing.token_indices.flatten(), packing.inputs()) - plain).abs().mean()
            self.packs = bool(gap <= tolerance)
        except torch.OutOfMemoryError:
            raise
        except (TypeError, ValueError, LookupError, RuntimeError):  # it does more with its mask than hand it on
            self.packs = False
        if not self.packs:
            self.packs_prompts = self._failed("Running a batch as one packed sequence")

    def _tolerance(self, logprobs: Callable[[], Tensor], plain: Tensor) -> float:
        limit = rounding_limit(self.model, logprobs, plain)
        # Decoding adds up in another order than one pass does, so it needs a higher floor.
        return max(limit, 1e-3 / min(self.temperature, 1))

    def _plain_logprobs(self, sample: Episodes) -> tuple[Tensor, bool]:
        """The targets' log-probs, and whether the logits follow from the head's output. Sets `scale_and_cap`."""
        seen: dict[str, Tensor] = {}

        def watch(_head: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
            seen.update(hidden=args[0], output=output.clone())

        ids, attention_mask = sample.model_inputs()
        columns = sample.loss_mask.any(0).nonzero()[:, 0]
        mask, positions = sample.loss_mask[:, columns], columns + ids.shape[1] - sample.loss_mask.shape[1]
        can_choose = "logits_to_keep" in inspect.signature(causal_lm(self.model).forward).parameters
        inputs = self.inputs(ids, attention_mask) | ({"logits_to_keep": positions} if can_choose else {})
        # From this pass `frozen_layers` learns what its blocks return: a resumed run replays them before it samples.
        with self.head.register_forward_hook(watch), self.recording_frozen_layers():
            logits = self.model(**inputs, use_cache=False).logits
        logits, output, hidden = (
            (x if can_choose else x[:, positions])[mask] for x in (logits, seen["output"], seen["hidden"])
        )
        found = _scale_and_cap(self.model.config.get_text_config(), output, logits)
        self.scale_and_cap = found or self.scale_and_cap
        if found and self.chunked_head and output.dtype != torch.float32:
            # Logits rounded to 16 bits can be further from the truth than any fault we are looking for.
            return token_logprobs(hidden, self._head(), sample.targets, self.temperature), True
        logprobs = (logits.float() / self.temperature).log_softmax(-1)
        return logprobs.gather(1, sample.targets[:, None])[:, 0], bool(found)

    def _failed(self, path: str) -> bool:
        logger.warning(
            f"{path} does not match the plain forward pass of {self.model.config.model_type}, so it is switched off. "
            "Results stay exact, and training is slower."
        )
        return False


def entropy_of(logprobs: Tensor) -> Tensor:
    """(tokens) from (tokens, vocabulary). A word that the model rules out has -inf, and 0 × inf is NaN."""
    return -(logprobs.exp() * logprobs.clamp(min=-1e4)).sum(-1)


def _scale_and_cap(config: PreTrainedConfig, output: Tensor, logits: Tensor) -> tuple[float, float | None] | None:
    """What turns the LM head's `output` into the model's `logits`, of that which its config names."""
    if torch.equal(logits.float(), output.float()):
        return 1.0, None
    names = ("logit_scale", "lm_head_multiplier", "logits_scaling", "final_logit_softcapping")
    first, second, divisor, cap = (getattr(config, name, None) for name in names)
    scale, rounding = (first or 1) * (second or 1) / (divisor or 1), 4 * torch.finfo(output.dtype).eps
    expected = cap * torch.tanh(output.float() * scale / cap) if cap else output.float() * scale
    return (scale, cap) if expected.shape == logits.shape and expected.allclose(logits.float(), rounding) else None


def _has_fixed_shapes(model: Model) -> bool:
    """Whether a decoding step is the same kernels on the same memory each time, with no decision made on the host."""
    lm = causal_lm(model)
    config = lm.config.get_text_config()
    kinds = getattr(config, "layer_types", None) or [
        "sliding" if getattr(config, "sliding_window", None) else "full_attention"
    ]
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type", "default")
    return (
        lm.config._attn_implementation == "sdpa"
        and set(kinds) == {"full_attention"}
        and rope in ("default", "linear", "llama3", "yarn")
        and not getattr(lm, "is_quantized", False)
        and not any(name.endswith("experts") or hasattr(module, "_hf_hook") for name, module in lm.named_modules())
    )


class FrozenLayers:
    """The frozen lower blocks of a model: run once while sampling, and skipped ever after."""

    def __init__(self, layers: list[nn.Module]) -> None:
        self.layers = layers
        self.in_tuples = False
        """Whether the blocks return (hidden, attentions), as older architectures do. Learned while recording."""

    @classmethod
    def find(cls, model: Model) -> "FrozenLayers | None":
        """The blocks below the first trained one, provided that nothing which feeds them is trained."""
        layers = list(decoder_layers(model) or [])
        depth = next((i for i, layer in enumerate(layers) if any(p.requires_grad for p in layer.parameters())), 0)
        heads = [module for module in model.modules() if isinstance(module, ValueHead)]
        above = {id(p) for module in [*layers[depth:], *heads] for p in module.parameters()}
        if depth == 0 or any(p.requires_grad and id(p) not in above for p in model.parameters()):
            return None
        return cls(layers[:depth])

    @contextmanager
    def recording(self) -> Iterator[list[Tensor]]:
        """Yields a list that gains their output (batch, tokens, hidden) with each forward pass."""
        outputs: list[Tensor] = []

        def record(_module: nn.Module, _args: Any, output: Any) -> None:
            self.in_tuples = isinstance(output, tuple)
            outputs.append(output[0] if self.in_tuples else output)

        with self.layers[-1].register_forward_hook(record):
            yield outputs

    @contextmanager
    def replaying(self, hidden: Tensor) -> Iterator[None]:
        """They give `hidden` without computing."""
        output = (hidden, None) if self.in_tuples else hidden
        with ExitStack() as stack:
            for layer in self.layers:
                stack.enter_context(replaced_forward(layer, lambda *_args, **_kwargs: output))
            yield


class Reference:
    """The policy as it was before training: the same model, with its first weights swapped back in, or `ref_policy`.

    Frozen weights are shared. Under LoRA only the adapter is copied: a new adapter adds nothing, so the reference
    is the base model, while one that was already tuned stays part of it. With `dtype`, which is that of mixed
    precision, the linear layers' copies are kept in it.
    """

    def __init__(
        self, policy: Policy, device: torch.device, ref_policy: Policy | None = None, dtype: torch.dtype | None = None
    ) -> None:
        self.policy, self.ref_policy = policy, ref_policy
        self.weights = {}
        self.halved = set(autocast_weights(policy.model)) if dtype else set()
        for name, parameter in policy.model.named_parameters():
            if parameter.requires_grad:
                # From the first process, as every engine does with the policy: the others' may be unloaded.
                copy = torch.empty_like(parameter, device=device, dtype=dtype if name in self.halved else None)
                copy = broadcast(copy if parameter.is_meta else copy.copy_(parameter.detach()))
                self.weights[name] = copy if ref_policy is None else copy.cpu()

    def logprobs(self, episodes: Episodes) -> Tensor:
        """(batch, T): of the trained tokens."""
        if self.ref_policy is not None:
            return self.ref_policy.frozen_logprobs(episodes)
        with self.reference_weights():
            return self.policy.logprobs(episodes)

    @contextmanager
    def reference_weights(self) -> Iterator[None]:
        model, device = self.policy.model, self.policy.device
        parameters = {name: model.get_parameter(name) for name in self.weights}
        is_autocast = torch.is_autocast_enabled(device.type)
        as_kept = self.halved & parameters.keys() & autocast_weights(model).keys() if is_autocast else set()
        weights = {name: self.weights[name].to(device if name in as_kept else p) for name, p in parameters.items()}
        if self.ref_policy is None:  # every rollout needs them, so they stay where the engine has put the model
            self.weights = weights
        pairs = [(parameter, weights[name]) for name, parameter in parameters.items() if name not in as_kept]
        with swapped_weights(pairs), other_parameters(model, {name: weights[name] for name in as_kept}):
            yield

    @torch.no_grad()
    def signature(self) -> list[float]:
        """The first weights' log-probs for a fixed sequence, by which a resumed run knows that they are the same."""
        vocabulary = self.policy.model.config.get_text_config().vocab_size
        ids = torch.arange(1, 18, device=self.policy.device)[None] % vocabulary
        context = ids[:, :-1].contiguous()
        with self.reference_weights():
            logits = self.policy.model(**self.policy.inputs(context, torch.ones_like(context)), use_cache=False).logits
        return logits[0].float().log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].tolist()
