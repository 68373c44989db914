"""The policy's loss for each token, and each token's weight in a step's loss.

To add a `loss_type`:

1. Write its token loss below. It must keep two rules. A token's loss depends only on that token's own `logprobs` and
   `ratio`, because the LM head evaluates it for a chunk of the tokens at a time. And it has no gradient where the
   advantage is 0, because the trainer skips rows whose advantages are all 0.
2. Give it a row in `LOSS_TYPES`, from which both configs take their choices.
3. Make each setting that it needs a field of `PPOConfig`, and name it in `LossSettings`. A callback may change the
   settings that are named there during a run.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..rollout import Rollout
from ..statistics import masked_sum


class LossSettings(Protocol):
    """The fields of `PPOConfig` that the losses read."""

    loss_type: str
    importance_sampling_level: str
    cliprange: float
    epsilon_high: float | None


class LossInputs(NamedTuple):
    """What a token loss gets. All tensors are (batch, T), and only `logprobs` and `ratio` carry a gradient."""

    logprobs: Tensor
    """Under the policy as it is now."""
    ratio: Tensor
    """The token's probability now, over its probability when it was sampled."""
    advantages: Tensor
    settings: LossSettings


@dataclass(frozen=True)
class StepSize:
    """The size of one optimiser step, over all of its micro-batches and processes."""

    tokens: Tensor
    """The number by which the step's summed loss is divided. It is the number of trained tokens."""
    rows: int
    micro_batches: int
    max_completion_length: int


class ClipRange(NamedTuple):
    """A ratio counts as clipped below 1 - `low`, and above 1 + `high`."""

    low: float
    high: float


def probability_ratio(logprobs: Tensor, batch: Rollout, level: str = "token") -> Tensor:
    """(batch, T). At the level "sequence", each token gets its row's geometric mean (GSPO; Zheng et al., 2025)."""
    log_ratio = logprobs - batch.logprobs
    if level == "sequence":
        mask = batch.loss_mask
        log_ratio = (masked_sum(log_ratio, mask) / mask.sum(1).clamp(min=1))[:, None].expand_as(mask)
    return log_ratio.clamp(max=20).exp()  # far outside any clip range: the bound only keeps the ratio finite


def kl_estimate(log_ratio: Tensor) -> Tensor:
    """The KL from the policy's log-prob minus the reference's. It is unbiased and never negative (Schulman, 2020)."""
    return (-log_ratio).exp() + log_ratio - 1


# Token losses. Each returns a loss for every token, (batch, T).


def ppo_loss(inputs: LossInputs) -> Tensor:
    return clipped_loss(inputs.ratio, inputs.advantages, *ppo_clip_range(inputs.settings))


def clipped_loss(ratio: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    """PPO's surrogate (Schulman et al., 2017): -min(ratio × A, clip(ratio, 1 - low, 1 + high) × A)."""
    return torch.maximum(-advantages * ratio, -advantages * ratio.clamp(1 - low, 1 + high))


def ppo_clip_range(settings: LossSettings) -> ClipRange:
    return ClipRange(settings.cliprange, settings.epsilon_high or settings.cliprange)


def cispo_loss(inputs: LossInputs) -> Tensor:
    """CISPO (MiniMax, 2025): -stop_gradient(min(ratio, limit)) × A × logprob. Every token keeps a gradient."""
    limit = 1 + cispo_clip_range(inputs.settings).high
    return -inputs.ratio.clamp(max=limit).detach() * inputs.advantages * inputs.logprobs


def cispo_clip_range(settings: LossSettings) -> ClipRange:
    """As in TRL, CISPO's `epsilon_high` is the largest ratio itself. There is no lower limit."""
    return ClipRange(1.0, (settings.epsilon_high or 5.0) - 1)


def is_clipped(ratio: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """The tokens on which the lower clip acts, and those on which the upper one does."""
    return (advantages < 0) & (ratio < 1 - low), (advantages > 0) & (ratio > 1 + high)


# Token weights. Each takes a micro-batch's `loss_mask`, and returns a weight for every token, (batch, T). The step's
# loss is the sum of weight × token loss over all micro-batches, divided by `step.tokens`. So a weight that
# averages in another way has `step.tokens` as a factor, to cancel that division.


def equal_tokens(mask: Tensor, step: StepSize) -> Tensor:
    """The mean over the step's tokens (DAPO; Yu et al., 2025)."""
    return mask.float()


def equal_completions(mask: Tensor, step: StepSize) -> Tensor:
    """The mean within each completion, and then over the completions (GRPO; Shao et al., 2024)."""
    return mask * (step.tokens / (step.rows * mask.sum(1, keepdim=True).clamp(min=1)))


def fixed_length(mask: Tensor, step: StepSize) -> Tensor:
    """The sum, divided by the most tokens that the step could have had (Dr. GRPO; Liu et al., 2025)."""
    return mask * (step.tokens / (step.rows * step.max_completion_length))


def equal_micro_batches(mask: Tensor, step: StepSize) -> Tensor:
    """The mean within each micro-batch, and then over the micro-batches (TRL's "bnpo")."""
    return mask * micro_batch_weight(mask, step)


def micro_batch_weight(mask: Tensor, step: StepSize) -> Tensor:
    """The weight of each token in `mask` at which all of the step's micro-batches count alike."""
    return step.tokens / (step.micro_batches * mask.sum().clamp(min=1))


@dataclass(frozen=True)
class LossType:
    token_loss: Callable[[LossInputs], Tensor]
    token_weights: Callable[[Tensor, StepSize], Tensor]
    clip_range: Callable[[LossSettings], ClipRange] | None
    """Only for the logs' `clip_fraction`. None for a loss that clips nothing."""


LOSS_TYPES = {
    "dapo": LossType(ppo_loss, equal_tokens, ppo_clip_range),
    "grpo": LossType(ppo_loss, equal_completions, ppo_clip_range),
    "dr_grpo": LossType(ppo_loss, fixed_length, ppo_clip_range),
    "bnpo": LossType(ppo_loss, equal_micro_batches, ppo_clip_range),
    "cispo": LossType(cispo_loss, equal_tokens, cispo_clip_range),
}


def token_losses(logprobs: Tensor, batch: Rollout, settings: LossSettings) -> Tensor:
    """(batch, T): the loss of each token under `settings.loss_type`."""
    ratio = probability_ratio(logprobs, batch, settings.importance_sampling_level)
    return LOSS_TYPES[settings.loss_type].token_loss(LossInputs(logprobs, ratio, batch.advantages, settings))


def kl_losses(logprobs: Tensor, batch: Rollout, *, corrects_bias: bool) -> Tensor:
    """(batch, T): GRPO's KL term. `corrects_bias` weights it by the ratio, which makes its gradient unbiased."""
    assert batch.ref_logprobs is not None
    weight = probability_ratio(logprobs, batch) if corrects_bias else 1
    return weight * kl_estimate((logprobs - batch.ref_logprobs).where(batch.loss_mask, 0))
