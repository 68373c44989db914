"""Importance weights, for completions that vLLM sampled from a distribution that is not quite the policy's."""

import math

import torch
from torch import Tensor

from ..errors import ServerError
from ..generation.vllm import check_same_weights
from ..rollout import Episodes
from ..runtime.processes import all_reduce_sum
from ..statistics import moments
from .config import PPOConfig
from .sampling import changes_distribution

_LEAST_WEIGHT = 0.01
_MOST_WEIGHTLESS = 0.95


def importance_correction(episodes: Episodes, args: PPOConfig) -> Tensor:
    """(batch, T), to multiply the advantages by. It adds its metrics to `episodes`. All processes call it together."""
    assert episodes.sampler_logprobs is not None
    mask = episodes.loss_mask
    has_logprob = episodes.sampler_logprobs.isfinite()  # vLLM sometimes gives no number
    log_ratio = (episodes.logprobs - episodes.sampler_logprobs).where(has_logprob, 0)
    gaps = log_ratio[mask].abs()
    episodes.metrics["sampling/sampling_logp_difference/mean"] = gaps.tolist()
    episodes.metrics["sampling/missing_logp_ratio"] = (~has_logprob[mask]).tolist()
    if not changes_distribution(args):
        check_same_weights(_mean(gaps))
    if not args.vllm_importance_sampling_correction:
        return torch.ones_like(log_ratio)

    mode = args.vllm_importance_sampling_mode
    weights = importance_weights(
        log_ratio, mask, mode, args.vllm_importance_sampling_clip_min, args.vllm_importance_sampling_clip_max
    )
    is_weightless = weights[mask] < _LEAST_WEIGHT
    episodes.metrics["sampling/importance_sampling_ratio/mean"] = weights[mask].tolist()
    episodes.metrics["sampling/weightless_ratio"] = is_weightless.tolist()
    if (fraction := _mean(is_weightless.float())) > _MOST_WEIGHTLESS:
        raise ServerError(
            f"Under vllm_importance_sampling_mode={mode!r}, {fraction:.0%} of the tokens have a weight below "
            f"{_LEAST_WEIGHT}, so the run would learn next to nothing. Use token_truncate, and cut the sampling less."
        )
    return weights


def importance_weights(log_ratio: Tensor, mask: Tensor, mode: str, low: float | None, high: float | None) -> Tensor:
    """weight = policy's probability / sampler's probability, kept within `low` and `high`.

    Args:
        log_ratio: (batch, T), the policy's log-probs minus the sampler's.
        mode: One of TRL's. Under "sequence_...", all tokens of a row get the ratio of the whole row. A ratio outside
            the limits becomes the limit under "..._truncate", and 0 under "..._mask".
    """
    log_ratio = log_ratio.where(mask, 0)
    if mode.startswith("sequence"):
        log_ratio = log_ratio.sum(1, keepdim=True).expand_as(mask)
    ratio = log_ratio.exp()
    limited = ratio.clamp(low or 0, math.inf if high is None else high)
    if mode.endswith("truncate"):
        return limited
    return ratio.where(ratio == limited, 0)


def _mean(values: Tensor) -> float:
    """Over all processes."""
    return float(moments(values, all_reduce_sum)[0])
