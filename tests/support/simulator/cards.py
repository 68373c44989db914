"""The accelerators that the simulator can stand in for."""

from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class Card:
    name: str
    memory: int
    """In bytes. An allocation past it raises an out-of-memory error."""
    capability: tuple[int, int] | None
    """CUDA's compute capability. None for a Mac, whose tensors are not `is_cuda`."""
    computes: bool = True
    """False leaves large float tensors uncomputed and reading as 0, so that a model of billions of weights is cheap."""

    @property
    def is_cuda(self):
        return self.capability is not None

    @property
    def has_bfloat16(self):
        return not self.is_cuda or self.capability >= (8, 0)


A100 = Card("Simulated A100", 80 * 10**9, (8, 0))
T4 = Card("Simulated T4", 16 * 10**9, (7, 5))
MAC = Card("Simulated Mac", 16 * 10**9, None)
"""With macOS 14, or torch before 2.13: no float64, and no minimum or maximum in an int64 `scatter_reduce`."""

_in_use = [A100]


def current():
    return _in_use[-1]


@contextmanager
def using(card):
    _in_use.append(card)
    try:
        yield
    finally:
        _in_use.pop()
