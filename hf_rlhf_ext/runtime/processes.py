"""What the processes of one run agree on."""

from collections.abc import Iterator
from contextlib import contextmanager

from accelerate.utils import gather_object, reduce
from torch import Tensor

from ..rewards.protocol import RewardError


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
    except Exception as error:
        gather_object([(isinstance(error, RewardError), f"{type(error).__name__}: {error}")])
        raise
    if failures := [failure for failure in gather_object([None]) if failure is not None]:
        kind = RewardError if all(is_reward for is_reward, _ in failures) else RuntimeError
        raise kind(f"Another process failed with {failures[0][1]}")
