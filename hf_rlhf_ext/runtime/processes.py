"""What the processes of one run agree on."""

from collections.abc import Iterator
from contextlib import contextmanager

from accelerate.utils import gather_object, reduce
from torch import Tensor

from ..rewards.protocol import RewardError
from .signals import Stopped


def all_reduce_sum(tensor: Tensor) -> Tensor:
    return reduce(tensor, "sum")


def means(metrics: dict[str, list[float]], *, gather: bool = True) -> dict[str, float]:
    """The mean of each list, joined over all processes. A name may be missing on some."""
    own = [(name, sum(values), len(values)) for name, values in metrics.items() if values]
    sums: dict[str, tuple[float, int]] = {}
    for name, value, count in gather_object(own) if gather else own:
        earlier, earlier_count = sums.get(name, (0.0, 0))
        sums[name] = (earlier + value, earlier_count + count)
    return {name: value / count for name, (value, count) in sums.items()}


@contextmanager
def failing_together() -> Iterator[None]:
    """If the block raises on one process, it raises on all, so that none waits for ever at the next exchange."""
    try:
        yield
    except (Exception, Stopped) as error:
        gather_object([_as_shared(error)])
        raise
    if failures := [failure for failure in gather_object([None]) if failure is not None]:
        # One that leaves the run unable to save comes first.
        raise next((failure for failure in failures if not isinstance(failure, RewardError | Stopped)), failures[0])


def _as_shared(error: BaseException) -> BaseException:
    """What the other processes raise."""
    if isinstance(error, Stopped):
        return Stopped(*error.args)
    kinds = (RewardError, FloatingPointError, ValueError, OSError)
    kind = next((kind for kind in kinds if isinstance(error, kind)), RuntimeError)
    return kind(f"Another process failed with {type(error).__name__}: {error}")
