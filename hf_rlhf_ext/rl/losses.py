"""The policy's loss for each token, and each token's weight in a step's loss.

To add a `loss_type`:

1. Write its token loss below. It must have no gradient where the advantage is 0, because the trainer skips rows whose
   advantages are all 0.
2. Give it a row in `LOSS_TYPES`, from which the configs take their choices. Set `reads_whole_rows` there if a token's
   loss depends on another token's log-prob. Otherwise the LM head evaluates it on a chunk of the tokens at a time.
3. Make each setting that it needs a field of `PPOConfig`, and name it in `LossSettings`. A callback may change the
   settings that are named there during a run.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..rollout import Rollout
from ..statistics import masked_sum

_LEAST_LOG_RATIO = math.log(1e-8)


class LossSettings(Protocol):
    """The fields of `PPOConfig` that the losses read."""

    loss_type: str
    importance_sampling_level: str
    cliprange: float
    epsilon_high: float | None
    delta: float | None
    sapo_temperature_pos: float
    sapo_temperature_neg: float
    vespo_k_pos: float
    vespo_k_neg: float
    vespo_lambda_pos: float
    vespo_lambda_neg: float
    off_policy_mask_threshold: float | None


class LossInputs(NamedTuple):
    """What a token loss gets. All tensors are (batch, T), and only `logprobs` and `ratio` carry a gradient."""

    logprobs: Tensor
    """Under the policy as it is now."""
    ratio: Tensor
    """The token's probability now, over its probability when it was sampled."""
    advantages: Tensor
    batch: Rollout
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
    """(batch, T): the probability now, over the probability at sampling.

    Args:
        level: "token" gives each token its own ratio. "sequence" gives it the geometric mean of its row's ratios, as
            in GSPO (Zheng et al., 2025), and "product" gives it their product.
    """
    log_ratio = logprobs - batch.logprobs
    if level != "token":
        mask = batch.loss_mask
        of_row = masked_sum(log_ratio, mask)[:, None]
        if level == "sequence":
            of_row = of_row / mask.sum(1, keepdim=True).clamp(min=1)
        # The value is the row's, and the gradient is the token's own, as in that paper's GSPO-token. With one advantage
        # a row, the update is the same. With dense ones, a gradient through the row would spread each over all tokens.
        log_ratio = of_row.detach() + (log_ratio - log_ratio.detach())
    return log_ratio.clamp(max=20).exp()  # far outside any clip range: the bound only keeps the ratio finite


def kl_estimate(log_ratio: Tensor) -> Tensor:
    """The KL from the policy's log-prob minus the reference's. It is unbiased and never negative (Schulman, 2020)."""
    return (-log_ratio).exp() + log_ratio - 1


# Token losses. Each returns a loss for every token, (batch, T).


def ppo_loss(inputs: LossInputs) -> Tensor:
    return clipped_loss(inputs.ratio, inputs.advantages, *ppo_clip_range(inputs.settings), inputs.settings.delta)


def clipped_loss(ratio: Tensor, advantages: Tensor, low: float, high: float, delta: float | None = None) -> Tensor:
    """PPO's surrogate (Schulman et al., 2017): -min(ratio × A, clip(ratio, 1 - low, 1 + high) × A).

    Where A is negative, the first ratio has no upper limit, unless `delta` sets one (Prime Intellect, 2025).
    """
    limited = ratio if delta is None else ratio.clamp(max=delta)
    return torch.maximum(-advantages * limited, -advantages * ratio.clamp(1 - low, 1 + high))


def rloo_loss(inputs: LossInputs) -> Tensor:
    """TRL's RLOO: PPO's surrogate with the whole completion as one action."""
    losses = ppo_loss(inputs)
    # Each token's gradient counts in full. The value is shared out, so that a completion's loss is logged once.
    lengths = inputs.batch.loss_mask.sum(1, keepdim=True).clamp(min=1)
    return (losses - losses.detach()) + losses.detach() / lengths


def ppo_clip_range(settings: LossSettings) -> ClipRange:
    return ClipRange(settings.cliprange, settings.epsilon_high or settings.cliprange)


def cispo_loss(inputs: LossInputs) -> Tensor:
    """CISPO (MiniMax, 2025): -stop_gradient(min(ratio, limit)) × A × logprob. Every token keeps a gradient."""
    limit = 1 + cispo_clip_range(inputs.settings).high
    return -inputs.ratio.clamp(max=limit).detach() * inputs.advantages * inputs.logprobs


def cispo_clip_range(settings: LossSettings) -> ClipRange:
    """As in TRL, CISPO's `epsilon_high` is the largest ratio itself. There is no lower limit."""
    return ClipRange(1.0, (settings.epsilon_high or 5.0) - 1)


def sapo_loss(inputs: LossInputs) -> Tensor:
    """SAPO (Gao et al., 2025), a smooth gate in place of the clip: -(4 / τ) × sigmoid(τ × (ratio - 1)) × A."""
    settings = inputs.settings
    temperature = torch.where(inputs.advantages > 0, settings.sapo_temperature_pos, settings.sapo_temperature_neg)
    gate = 4 / temperature * torch.sigmoid(temperature * (inputs.ratio - 1))
    return -gate * inputs.advantages


def vespo_loss(inputs: LossInputs) -> Tensor:
    """VESPO (Shen et al., 2026): -stop_gradient(φ(w)) × A × logprob, where w is the whole completion's ratio."""
    return -vespo_weights(inputs.logprobs, inputs.batch, inputs.settings) * inputs.advantages * inputs.logprobs


def vespo_weights(logprobs: Tensor, batch: Rollout, settings: LossSettings) -> Tensor:
    """(batch, T): φ(w) = w^k × exp(λ × (1 - w)), which is 1 at w = 1. The advantage's sign chooses k and λ."""
    mask = batch.loss_mask
    log_ratio = (logprobs.detach() - batch.logprobs).clamp(-20, 20)
    if batch.importance_weights is not None:  # vLLM's weights are part of w. A token that they mask is left out.
        mask = mask & (batch.importance_weights > 0)
        log_ratio = log_ratio + batch.importance_weights.log().clamp(_LEAST_LOG_RATIO, 20)
    log_w = masked_sum(log_ratio, mask)[:, None].clamp(_LEAST_LOG_RATIO, 20)

    is_positive = batch.advantages >= 0
    k = torch.where(is_positive, settings.vespo_k_pos, settings.vespo_k_neg)
    decay = torch.where(is_positive, settings.vespo_lambda_pos, settings.vespo_lambda_neg).clamp(min=1e-4)
    phi = (k * log_w + decay * (1 - log_w.exp())).exp()
    return phi.nan_to_num(posinf=0).where(mask, 0)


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


def summed_completions(mask: Tensor, step: StepSize) -> Tensor:
    """The sum within each completion, and then the mean over the completions (LUSPO; Liu et al., 2026)."""
    return mask * (step.tokens / step.rows)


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
    reads_whole_rows: bool = False
    """Whether a token's loss depends on the log-probs of other tokens in its row."""
    level: str | None = None
    """The level of `probability_ratio`, for a loss that does not leave it to `importance_sampling_level`."""
    reads_importance_weights: bool = False
    """Whether the loss applies vLLM's importance weights itself. For all others, they multiply the advantages."""


LOSS_TYPES = {
    "dapo": LossType(ppo_loss, equal_tokens, ppo_clip_range),
    "grpo": LossType(ppo_loss, equal_completions, ppo_clip_range),
    "dr_grpo": LossType(ppo_loss, fixed_length, ppo_clip_range),
    "bnpo": LossType(ppo_loss, equal_micro_batches, ppo_clip_range),
    "cispo": LossType(cispo_loss, equal_tokens, cispo_clip_range),
    "sapo": LossType(sapo_loss, equal_completions, None),
    "luspo": LossType(ppo_loss, summed_completions, ppo_clip_range),
    "vespo": LossType(vespo_loss, equal_tokens, None, reads_whole_rows=True, reads_importance_weights=True),
    "rloo": LossType(rloo_loss, summed_completions, ppo_clip_range, level="product"),
}


def token_losses(logprobs: Tensor, batch: Rollout, settings: LossSettings) -> Tensor:
    """(batch, T): the loss of each token under `settings.loss_type`."""
    ratio = probability_ratio(logprobs, batch, ratio_level(settings))
    advantages = batch.advantages
    if settings.off_policy_mask_threshold is not None:
        # DeepSeek-V3.2's mask: a completion that has already become unlikely is not pushed down any further.
        has_drifted = _fall_in_logprob(logprobs.detach(), batch) > settings.off_policy_mask_threshold
        advantages = advantages.masked_fill(has_drifted & (advantages < 0), 0)
    return LOSS_TYPES[settings.loss_type].token_loss(LossInputs(logprobs, ratio, advantages, batch, settings))


def ratio_level(settings: LossSettings) -> str:
    return LOSS_TYPES[settings.loss_type].level or settings.importance_sampling_level


def is_token_by_token(settings: LossSettings) -> bool:
    """Whether each token's loss depends on no other token's log-prob. That saves a pass of the LM head."""
    reads_whole_rows = LOSS_TYPES[settings.loss_type].reads_whole_rows
    return not reads_whole_rows and ratio_level(settings) == "token" and settings.off_policy_mask_threshold is None


def _fall_in_logprob(logprobs: Tensor, batch: Rollout) -> Tensor:
    """(batch, 1): the mean over a row of the sampler's log-prob minus the policy's."""
    sampled = batch.logprobs if batch.sampler_logprobs is None else batch.sampler_logprobs
    mask = batch.loss_mask
    fall = masked_sum(sampled - logprobs, mask & sampled.isfinite())  # vLLM sometimes gives no number
    return (fall / mask.sum(1).clamp(min=1))[:, None]


def kl_losses(logprobs: Tensor, batch: Rollout, *, corrects_bias: bool) -> Tensor:
    """(batch, T): GRPO's KL term. `corrects_bias` weights it by the ratio, which makes its gradient unbiased."""
    assert batch.ref_logprobs is not None
    weight = probability_ratio(logprobs, batch) if corrects_bias else 1
    return weight * kl_estimate((logprobs - batch.ref_logprobs).where(batch.loss_mask, 0))
