"""Drawing the next token from the model's distribution."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import (
    LogitsProcessor,
    NoBadWordsLogitsProcessor,
    NoRepeatNGramLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    SuppressTokensLogitsProcessor,
)


@dataclass(frozen=True)
class TokenFilters:
    """What narrows the distribution from which a token is drawn. The recorded log-probs are from before that."""

    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    processors: Sequence[LogitsProcessor] = ()


def logits_processors(settings: Mapping[str, Any]) -> list[LogitsProcessor]:
    """The processors that `settings` ask for. None depends on the logits' scale, so they can follow temperature."""
    processors: list[LogitsProcessor] = []
    if (penalty := float(settings["repetition_penalty"])) != 1:
        processors.append(RepetitionPenaltyLogitsProcessor(penalty))
    classes = {
        "no_repeat_ngram_size": NoRepeatNGramLogitsProcessor,
        "bad_words_ids": NoBadWordsLogitsProcessor,
        "suppress_tokens": SuppressTokensLogitsProcessor,
    }
    return processors + [processor(settings[name]) for name, processor in classes.items() if settings.get(name)]


def sample_tokens(
    logprobs: Tensor, uniforms: Tensor, top_k: int, top_p: float, min_p: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Draw a token for each row, by inverting the cumulative distribution.

    That needs one random number for a row, where `multinomial` needs one for each entry of the vocabulary.

    Args:
        logprobs: (batch, vocabulary)
        uniforms: (batch), in [0, 1). They are the only randomness, so a row's token does not depend on the other rows.

    Returns:
        The tokens (batch), and each row's entropy (batch) before any cut.
    """
    probs = logprobs.exp()
    entropy = -(probs * logprobs).nansum(-1)

    # top_k and top_p need the probabilities in falling order. `candidates` then maps a place back to its token.
    candidates = None
    if 0 < top_k < probs.shape[-1]:
        probs, candidates = probs.topk(top_k)
    elif top_p < 1:
        probs, candidates = probs.sort(descending=True)

    mass_before_min_p = None
    if min_p:
        mass_before_min_p = probs.sum(-1, keepdim=True)
        probs = probs.where(probs >= min_p * probs.amax(-1, keepdim=True), 0)

    cumulative = probs.cumsum_(-1)
    mass = cumulative[:, -1:]
    if top_p < 1:
        # Keep the fewest tokens that reach top_p. As in transformers, it is a fraction of the mass before min_p's cut.
        goal = top_p * (mass if mass_before_min_p is None else mass_before_min_p)
        last_kept = torch.searchsorted(cumulative, goal.minimum(mass))
        mass = cumulative.gather(1, last_kept)

    # The point must stay strictly below the mass after rounding, or a token that was cut could be drawn.
    point = uniforms[:, None].clamp(max=1 - 2**-22) * mass
    drawn = torch.searchsorted(cumulative, point, right=True).clamp(max=probs.shape[-1] - 1)
    if candidates is not None:
        drawn = candidates.gather(1, drawn)
    return drawn[:, 0], entropy
