"""Correcting for a sampler whose probabilities are not quite the policy's."""

import math

from torch import Tensor


def importance_weights(log_ratio: Tensor, mask: Tensor, mode: str, low: float | None, high: float | None) -> Tensor:
    """(batch, tokens) from the policy's log-probs less the sampler's. `mode` is one of TRL's, such as `token_mask`.

    A `sequence` has one ratio for all its tokens. A ratio outside `low` to `high` is cut to that by `truncate`, and
    made 0 by `mask`.
    """
    log_ratio = log_ratio.where(mask, 0)
    ratio = (log_ratio.sum(1, keepdim=True).expand_as(mask) if mode.startswith("sequence") else log_ratio).exp()
    within = ratio.clamp(low or 0, math.inf if high is None else high)
    return within if mode.endswith("truncate") else ratio.where(ratio == within, 0)
