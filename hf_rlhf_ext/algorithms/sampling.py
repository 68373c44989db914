"""Drawing the next token."""

import torch
from torch import Tensor


def draw_tokens(logprobs: Tensor, uniforms: Tensor, top_k: int, top_p: float) -> tuple[Tensor, Tensor]:
    """A token for each row of `logprobs` (batch, vocabulary), and the row's entropy before any cut.

    `uniforms` (batch) in [0, 1) are the only randomness, so a row's token does not depend on the rest of the batch.
    Inverting the cumulative sum needs one random number a row; `multinomial` needs one for each vocabulary entry.
    """
    probs = logprobs.exp()
    entropy = -(probs * logprobs).nansum(-1)

    candidates = None
    if 0 < top_k < probs.shape[-1]:
        probs, candidates = probs.topk(top_k)
    elif top_p < 1:
        probs, candidates = probs.sort(descending=True)
    cumulative = probs.cumsum_(-1)
    mass = cumulative[:, -1:]
    if top_p < 1:
        last_kept = torch.searchsorted(cumulative, top_p * mass)
        mass = cumulative.gather(1, last_kept)

    # Strictly below the mass even after rounding, or a token that was cut could be drawn.
    point = uniforms[:, None].clamp(max=1 - 2**-22) * mass
    drawn = torch.searchsorted(cumulative, point, right=True).clamp(max=probs.shape[-1] - 1)
    return (drawn if candidates is None else candidates.gather(1, drawn))[:, 0], entropy
