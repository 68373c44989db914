"""Rounding trained weights to 16 bits without losing what they learned."""

import torch
from torch import Tensor


def round_stochastically(weight: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Round each value to one of its two neighbours in `dtype`, so that its expected value does not change.

    A weight that came in 16 bits has often moved by less than half the gap to the next 16-bit value. Rounding to the
    nearest value would put every such weight back where it started, and so undo the training. A value that `dtype`
    holds exactly, such as a frozen weight, stays as it is.
    """
    nearest = weight.to(dtype)
    error = weight - nearest

    # The other neighbour lies one step beyond the nearest one, on the weight's side.
    beyond = torch.full_like(nearest, torch.inf).copysign(error.to(dtype))
    other = torch.nextafter(nearest, beyond)

    # A weight that has gone a fraction p of the way to the other neighbour becomes that neighbour with probability p.
    probability = error / (other.float() - nearest)
    draws = torch.rand(weight.shape, generator=generator, device=weight.device)
    return torch.where(draws < probability, other, nearest)
