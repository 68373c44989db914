"""The self-checks: each fast path is compared with the model's plain forward pass, and switched off if it differs.

No architecture is written out in this project, so these checks are what makes the fast paths safe on a new one.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from ..rollout import Episodes
from ..terminal import get_logger
from .fast_paths import FastPaths
from .layers import causal_lm, decoder_layers, dropout_restored, rounding_limit, switch_dropout_off, without_hub_kernels
from .lm_head import find_logit_transform, token_logprobs
from .packing import Packing
from .predictor import Predictor

logger = get_logger(__name__)

_CHECKED_POSITIONS = 64
_CHECKED_WINDOW = 6
_CHECKED_GRADIENT_VALUES = 4096
_LEAST_GRADIENT_TOLERANCE = 1e-2
"""Relative to the gradient's size. A layer that passes no gradient back changes it by far more."""
_BATCHES_BETWEEN_CHECKS = 32
_GROWTH_BETWEEN_CHECKS = 1.25
_SAMPLING_PATHS = ("cuda_graphs", "folded_adapter", "packed_prompts", "cache")
"""In the order in which they are suspected. Only sampling again shows whether the suspect was the cause."""
_UPDATE_PATHS = ("fused_layers", "packed_batches", "chunked_head")
_UNSUPPORTED_INPUT = (TypeError, ValueError, LookupError, AttributeError, RuntimeError)
"""What a model raises when a fast path hands it something that it does not expect."""


@dataclass
class _Expected:
    """What the plain forward pass gives for a few tokens of a batch."""

    sample: Episodes
    """Two rows of the batch. Their `loss_mask` marks the checked tokens."""
    logprobs: Tensor
    """(checked tokens)"""
    tolerance: float
    """The mean difference from `logprobs` that rounding can explain."""

    def matches(self, logprobs: Tensor) -> bool:
        """`logprobs` is (2, T)."""
        return bool((logprobs[self.sample.loss_mask] - self.logprobs).abs().mean() <= self.tolerance)


class SelfChecks:
    """The checks of one policy, and when they are next due."""

    def __init__(self, policy: Predictor) -> None:
        self.policy = policy
        self.paths = policy.fast_paths
        self.checked_tokens = 0
        """The most tokens of a batch that has passed. Set it to 0 to have the next batch checked."""
        self._unchecked_batches = 0
        self._has_checked_packing = False

    def run_if_due(self, episodes: Episodes, *, just_sampled: bool = False) -> bool:
        """`run` on a batch that is clearly larger than any so far, and now and then on any other."""
        tokens = int(episodes.attention_mask.sum())
        self._unchecked_batches += 1
        has_grown = tokens > _GROWTH_BETWEEN_CHECKS * self.checked_tokens
        if not has_grown and self._unchecked_batches < _BATCHES_BETWEEN_CHECKS:
            return True
        if not self.run(episodes, just_sampled=just_sampled):
            return False
        self.checked_tokens = max(self.checked_tokens, tokens)
        self._unchecked_batches = 0
        return True

    @torch.no_grad()
    def run(self, episodes: Episodes, *, just_sampled: bool = False) -> bool:
        """Check the log-probs that each fast path gives for `episodes`.

        Returns:
            False if the episodes were `just_sampled` through a path that has failed. They must then be sampled again.
        """
        self.check_packing_once()
        longest_rows = episodes.attention_mask.sum(1).argsort(descending=True, stable=True)[: self.policy.batch_size]
        # The longest rows make the longest packed sequence, and the row that sorts last stands at its end.
        last_row = max(longest_rows, key=lambda row: episodes.input_ids[row][episodes.attention_mask[row] > 0].tolist())
        sample = _sample_of(episodes, last_row)

        transform_so_far = self.policy.logit_transform
        plain, head_explains_logits = self._plain_logprobs(sample)
        expected = _Expected(sample, plain, self._tolerance(lambda: self._plain_logprobs(sample)[0], plain))

        passed = self._check_chunked_head(expected, head_explains_logits)
        passed &= self.policy.logit_transform == transform_so_far
        passed &= self._check_fused_layers(expected)
        passed &= self._check_packed_batch(expected, episodes, longest_rows, last_row)
        if just_sampled and not (passed and self._check_sampling(expected)):
            return False
        self._check_frozen_layers(expected, episodes)
        return True

    def _check_chunked_head(self, expected: _Expected, head_explains_logits: bool) -> bool:
        if not self.paths.chunked_head:
            return True
        if head_explains_logits and self._matches_with(expected, "chunked_head"):
            return True
        return self._switch_off("chunked_head")

    def _check_fused_layers(self, expected: _Expected) -> bool:
        if not self.paths.fused_layers or self.policy.device.type == "cpu":
            return True
        return self._matches_with(expected, "chunked_head", "fused_layers") or self._switch_off("fused_layers")

    def _check_packed_batch(self, expected: _Expected, episodes: Episodes, rows: Tensor, last_row: Tensor) -> bool:
        """Pack all of `rows`, and compare the checked tokens of `last_row`, which is the sample's second row."""
        if not self.paths.packed_batches:
            return True
        batch = replace(episodes, frozen_hidden_states=None).select(rows)
        width = min(batch.loss_mask.shape[1], expected.sample.loss_mask.shape[1])
        batch.loss_mask = torch.zeros_like(batch.loss_mask)
        batch.loss_mask[(rows == last_row).nonzero()[0, 0], :width] = expected.sample.loss_mask[1, :width]
        found = self.policy.target_logprobs(self.policy.forward(batch), batch.targets)
        difference = (found - expected.logprobs[-len(found) :]).abs().mean()
        if difference <= 2 * expected.tolerance:  # the mean of one row is less steady than that of two
            return True
        return self._switch_off("packed_batches")

    def _check_sampling(self, expected: _Expected) -> bool:
        """Compare the log-probs that the decoder recorded."""
        if not self.paths.cache or expected.matches(expected.sample.logprobs):
            return True
        if self.policy.device.type != "cuda":
            self.paths.cuda_graphs = False  # they were not in use
        return self._switch_off(next(name for name in _SAMPLING_PATHS if getattr(self.paths, name)))

    def _check_frozen_layers(self, expected: _Expected, episodes: Episodes) -> None:
        if not self.paths.frozen_layers or episodes.frozen_hidden_states is None:
            return
        # Replaying raises in models whose blocks pass on more than their hidden state.
        if not _holds(lambda: self._matches_with(expected, "chunked_head", "frozen_layers")):
            episodes.frozen_hidden_states = None
            self._switch_off("frozen_layers")

    def _matches_with(self, expected: _Expected, *paths: str) -> bool:
        with self.paths.only(*paths):
            return expected.matches(self.policy.logprobs(expected.sample))

    @torch.no_grad()
    def check_packing_once(self) -> None:
        """Try packing on two made-up rows before its first use. Whether it works depends on the architecture alone."""
        if self._has_checked_packing or not self.paths.packed_batches:
            return
        self._has_checked_packing = True
        policy = self.policy
        ids = self._made_up_rows()
        mask = torch.ones_like(ids)
        packing = Packing(ids, mask, policy.model)

        def logprobs(positions: Tensor, inputs: dict[str, Any]) -> Tensor:
            return policy.target_logprobs(policy.predict(positions, ids.new_zeros(()), **inputs), ids.flatten())

        def padded() -> Tensor:
            return logprobs(torch.arange(ids.numel(), device=ids.device), policy.inputs(ids, mask))

        def packed_matches() -> bool:
            packed = logprobs(packing.token_indices.flatten(), packing.inputs())
            return bool((packed - plain).abs().mean() <= tolerance)

        with narrow_window(policy.model.config.get_text_config()):
            plain = padded()
            tolerance = self._tolerance(padded, plain)
            if not _holds(packed_matches):  # it raises in a model that computes with its mask
                self._switch_off("packed_batches")
        if self.paths.packed_balancing and not _holds(lambda: self._balancing_loss_matches(tolerance)):
            self._switch_off("packed_balancing")

    def _balancing_loss_matches(self, tolerance: float) -> bool:
        episodes = self._made_up_episodes()
        with self.paths.only():
            plain = self.policy.forward(episodes, with_aux_loss=True).aux_loss
        if not isinstance(plain, Tensor):  # the config has a router's settings, and the model has no experts
            return True
        packed = self.policy.forward(episodes, with_aux_loss=True).aux_loss
        return isinstance(packed, Tensor) and bool((packed - plain).abs() <= tolerance * plain.abs())

    def check_gradient(self) -> None:
        """Compare the update's gradient with that of the plain forward pass, run with no Hub kernels.

        A kernel can give the right output and pass no gradient back, and the layers beneath it would learn nothing.
        Sharded weights are left out, since their backward pass belongs to the engine.
        """
        weights = _lowest_trained_weights(self.policy.model)
        if self.policy.sharded or not weights:
            return
        episodes = self._made_up_episodes()
        model = self.policy.model
        with dropout_restored(model), torch.enable_grad():
            switch_dropout_off(model)
            with without_hub_kernels(model):
                plain = self._plain_gradient(episodes, weights)
                size = plain.abs().mean()
                if not 0 < size < torch.inf:
                    return
                limit = rounding_limit(model, lambda: self._plain_gradient(episodes, weights) / size, plain / size)

            def is_close(found: Tensor) -> bool:
                return bool((found - plain).abs().mean() / size <= max(limit, _LEAST_GRADIENT_TOLERANCE))

            def gradient_matches(*paths: str) -> bool:
                with self.paths.only(*paths):  # an operator with no backward pass may also raise
                    return _holds(lambda: is_close(self._update_gradient(episodes, weights)))

            if gradient_matches(*_UPDATE_PATHS):
                return
            if causal_lm(model).use_kernels and not gradient_matches():
                causal_lm(model).use_kernels = False
                self._announce("Training with the Hub's kernels")
            if gradient_matches():  # otherwise the model itself is not deterministic, and no fast path is to blame
                for name in _UPDATE_PATHS:
                    if not gradient_matches(name):
                        self._switch_off(name)

    def _plain_gradient(self, episodes: Episodes, weights: list[nn.Parameter]) -> Tensor:
        torch.clear_autocast_cache()  # a cast that was cached with no gradient would pass none back
        logits = self.policy.model(**self.policy.inputs(*episodes.model_inputs()), use_cache=False).logits
        logprobs = (logits.float() / self.policy.temperature).log_softmax(-1).flatten(0, 1)
        return _gradient(logprobs.gather(1, episodes.targets[:, None]).sum(), weights)

    def _update_gradient(self, episodes: Episodes, weights: list[nn.Parameter]) -> Tensor:
        torch.clear_autocast_cache()
        with self.policy.updating():
            total, _ = self.policy.loss(self.policy.forward(episodes), episodes, lambda x: x, by_token=True)
            return _gradient(total, weights)

    def _made_up_episodes(self) -> Episodes:
        ids = self._made_up_rows()
        trained = torch.ones_like(ids[:, 1:], dtype=torch.bool)
        zeros = torch.zeros_like(trained, dtype=torch.float32)
        return Episodes(ids, torch.ones_like(ids), ids[:, 0], trained[:, 0], trained, zeros, zeros, zeros)

    def _made_up_rows(self) -> Tensor:
        """(2, up to 24): token ids that start alike, so that packing has a prefix to share."""
        config = self.policy.model.config
        ids = torch.tensor([[*range(11, 35)], [*range(11, 19), *range(47, 63)]], device=self.policy.device)
        length = min(self.policy.longest_packed_row, getattr(config, "max_position_embeddings", None) or 24)
        if length < 24:  # keep a part in which the rows differ
            ids = torch.cat([ids[:, : length // 3], ids[:, length // 3 - length :]], 1)
        return ids % config.get_text_config().vocab_size

    def _tolerance(self, logprobs: Callable[[], Tensor], plain: Tensor) -> float:
        # Decoding adds up in another order than one pass does, so it needs a higher floor than `rounding_limit`'s.
        floor = 1e-3 / min(self.policy.temperature, 1)
        return max(rounding_limit(self.policy.model, logprobs, plain), floor)

    def _plain_logprobs(self, sample: Episodes) -> tuple[Tensor, bool]:
        """Run the plain forward pass, and learn the policy's `logit_transform` from it.

        Returns:
            The log-probs of `sample.targets`, and whether the model's logits follow from its LM head's output.
        """
        policy = self.policy
        seen: dict[str, Tensor] = {}

        def watch(_head: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
            seen.update(hidden=args[0], output=output.clone())

        ids, attention_mask = sample.model_inputs()
        columns = sample.loss_mask.any(0).nonzero()[:, 0]
        positions = columns + ids.shape[1] - sample.loss_mask.shape[1]
        inputs = policy.inputs(ids, attention_mask)
        can_choose_positions = "logits_to_keep" in inspect.signature(causal_lm(policy.model).forward).parameters
        if can_choose_positions:
            inputs["logits_to_keep"] = positions
        # From this pass the frozen blocks learn what they return: a resumed run replays them before it samples.
        with policy.head.register_forward_hook(watch), policy.recording_frozen_layers():
            logits = policy.model(**inputs, use_cache=False).logits

        def at_targets(states: Tensor) -> Tensor:
            return (states if can_choose_positions else states[:, positions])[sample.loss_mask[:, columns]]

        logits = at_targets(logits)
        head_output = at_targets(seen["output"])
        transform = find_logit_transform(policy.model.config.get_text_config(), head_output, logits)
        if transform is not None:
            policy.logit_transform = transform
            if self.paths.chunked_head and head_output.dtype != torch.float32:
                # Logits that are rounded to 16 bits can be further from the truth than any fault that we look for.
                hidden = at_targets(seen["hidden"])
                return token_logprobs(hidden, policy.lm_head(), sample.targets, policy.temperature), True
        logprobs = (logits.float() / policy.temperature).log_softmax(-1)
        return logprobs.gather(1, sample.targets[:, None])[:, 0], transform is not None

    def _switch_off(self, name: str) -> bool:
        """Returns False, as the result of the check that failed."""
        setattr(self.paths, name, False)
        if name == "packed_batches":
            self.paths.packed_prompts = False
            self.paths.packed_balancing = False
        self._announce(FastPaths.describe(name))
        return False

    def _announce(self, path: str) -> None:
        logger.warning(
            f"{path} does not match the plain forward pass of {self.policy.model.config.model_type}, so it is switched "
            "off. Results stay exact, and training is slower."
        )


def _sample_of(episodes: Episodes, last_row: Tensor) -> Episodes:
    """The row with the shortest prompt, and `last_row`, with up to 64 evenly spread columns in their `loss_mask`."""
    # The shortest prompt has the most padding, which is what a cache is likeliest to get wrong.
    shortest = (episodes.attention_mask.sum(1) - episodes.completion_mask.sum(1)).argmin()
    sample = episodes.select(torch.stack([shortest, last_row]))
    columns = sample.completion_mask.any(0).nonzero()[:, 0]
    chosen = columns[torch.linspace(0, len(columns) - 1, _CHECKED_POSITIONS).long()]
    is_chosen = torch.isin(torch.arange(sample.loss_mask.shape[1]).to(chosen), chosen)
    sample.loss_mask = sample.completion_mask & is_chosen
    return sample


@contextmanager
def narrow_window(config: PreTrainedConfig) -> Iterator[None]:
    """Inside, a sliding window is so narrow that short rows show which layers have it."""
    window = getattr(config, "sliding_window", None)
    if window:
        config.sliding_window = min(window, _CHECKED_WINDOW)
    try:
        yield
    finally:
        if window:
            config.sliding_window = window


def _holds(check: Callable[[], bool]) -> bool:
    """A check in which the model raises has failed. Running out of memory is no fault of the fast path."""
    try:
        return check()
    except torch.OutOfMemoryError:
        raise
    except _UNSUPPORTED_INPUT:
        return False


def _lowest_trained_weights(model: nn.Module) -> list[nn.Parameter]:
    """The trained weights of the lowest block that has any. Their gradient passes through all blocks above."""
    for layer in decoder_layers(model) or []:
        if weights := [weight for weight in layer.parameters() if weight.requires_grad]:
            return weights
    return []


def _gradient(loss: Tensor, weights: list[nn.Parameter]) -> Tensor:
    """The start of each weight's gradient, as one vector. A weight that the loss does not reach gets zeros."""
    if loss.requires_grad:
        with torch.autocast(loss.device.type, enabled=False):
            gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
    else:
        gradients = tuple(map(torch.zeros_like, weights))
    return torch.cat([gradient.flatten()[:_CHECKED_GRADIENT_VALUES].float() for gradient in gradients])
