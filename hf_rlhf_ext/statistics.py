"""Means and variances over the real tokens of a padded batch, on one process or across all."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

AllReduce = Callable[[Tensor], Tensor]
"""Adds a tensor up over all processes."""


def no_reduce(tensor: Tensor) -> Tensor:
    """The `AllReduce` of a single process."""
    return tensor


def masked_sum(values: Tensor, mask: Tensor) -> Tensor:
    """Sum of each row of `values` (..., tokens) over the positions where `mask` is true."""
    # `where`, not a product: padding may hold inf, and inf * 0 is NaN.
    return values.where(mask, 0).sum(-1)


def last_tokens(mask: Tensor) -> Tensor:
    """True on the last true position of each row of `mask` (batch, tokens)."""
    return (mask.cumsum(1) == mask.sum(1, keepdim=True)) & mask


def moments(values: Tensor, all_reduce: AllReduce = no_reduce) -> tuple[Tensor, Tensor]:
    """Mean and unbiased variance of `values` (count, ...) along the first axis. One value has variance 0."""
    count = all_reduce(values.new_tensor(len(values)))
    mean = all_reduce(values.sum(0)) / count.clamp(min=1)
    return mean, all_reduce((values - mean).square().sum(0)) / (count - 1).clamp(min=1)


def moments_of_parts(parts: Iterable[Tensor], all_reduce: AllReduce = no_reduce) -> tuple[Tensor, Tensor]:
    """`moments` of all the `parts` together, in float32, with only one of them held at a time."""
    rows = [(part.new_tensor([len(part)], dtype=torch.float32), *moments(part.float())) for part in parts]
    counts, means, variances = map(torch.stack, zip(*rows, strict=True))
    count = all_reduce(counts.sum())
    mean = all_reduce((counts * means).sum(0)) / count.clamp(min=1)
    squares = (counts - 1).clamp(min=0) * variances + counts * (means - mean).square()
    return mean, all_reduce(squares.sum(0)) / (count - 1).clamp(min=1)


def whiten(values: Tensor, mask: Tensor, all_reduce: AllReduce = no_reduce) -> Tensor:
    """`values` (batch, tokens) with mean 0 and variance 1 where `mask` is true, and 0 elsewhere."""
    mean, variance = moments(values[mask], all_reduce)
    return ((values - mean) * torch.rsqrt(variance + 1e-8)).where(mask, 0)


def explained_variance(predictions: Tensor, targets: Tensor, all_reduce: AllReduce = no_reduce) -> float:
    """1 where `predictions` (count) follow `targets` exactly, 0 where they do no better than a constant."""
    variance, left = moments(torch.stack([targets, targets - predictions], 1), all_reduce)[1].tolist()
    return 1 - left / variance if variance > 0 else 0.0


def group_means(
    values: Tensor, group: Tensor, counted: Tensor, all_reduce: AllReduce = no_reduce
) -> tuple[Tensor, Tensor]:
    """For each row of `values` (batch, columns), the mean of its group's `counted` rows, and their number (batch, 1).

    `group` (batch) numbers the groups from 0 over all processes.
    """
    most_groups = int(all_reduce(group.new_tensor(len(group))))

    def group_sums(rows: Tensor) -> Tensor:
        sums = rows.new_zeros(most_groups, rows.shape[1])
        # Not `index_add`, whose order of adding changes from run to run on a GPU.
        return all_reduce(sums.index_put((group,), rows.where(counted[:, None], 0), accumulate=True))[group]

    count = group_sums(torch.ones_like(values[:, :1]))
    mean = group_sums(values) / count.clamp(min=1)
    # The second pass takes out the first one's rounding, so a group of equal values lies exactly on its mean.
    return mean + group_sums(values - mean) / count.clamp(min=1), count


def group_std(values: Tensor, group: Tensor, counted: Tensor, all_reduce: AllReduce = no_reduce) -> Tensor:
    """For each of `values` (batch), the unbiased standard deviation of its group's `counted` ones. One has 0."""
    mean, count = group_means(values[:, None], group, counted, all_reduce)
    mean_square, _ = group_means((values[:, None] - mean).square(), group, counted, all_reduce)
    return (mean_square * count / (count - 1).clamp(min=1)).sqrt()[:, 0]
