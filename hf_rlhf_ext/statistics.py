"""Means and variances over the real tokens of a padded batch, on one process or across all.

A function that takes `all_reduce` works over the rows of all processes, and all processes must call it together.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

AllReduce = Callable[[Tensor], Tensor]
"""Sums a tensor over all processes."""


def no_reduce(tensor: Tensor) -> Tensor:
    """The `AllReduce` of a single process."""
    return tensor


def masked_sum(values: Tensor, mask: Tensor) -> Tensor:
    """Sum each row of `values` (..., tokens) over the positions where `mask` is true."""
    # `where`, and not a product: padding may hold inf, and inf * 0 is NaN.
    return values.where(mask, 0).sum(-1)


def last_tokens(mask: Tensor) -> Tensor:
    """A mask that is true only on the last true position of each row of `mask` (batch, tokens)."""
    has_counted_all = mask.cumsum(1) == mask.sum(1, keepdim=True)
    return has_counted_all & mask


def moments(values: Tensor, all_reduce: AllReduce = no_reduce) -> tuple[Tensor, Tensor]:
    """The mean and the unbiased variance of `values` (count, ...) along the first axis.

    A single value has the variance 0. With no values, the mean is 0 too.
    """
    count = all_reduce(values.new_tensor(len(values)))
    mean = all_reduce(values.sum(0)) / count.clamp(min=1)
    # variance = sum of (x - mean)^2, divided by n - 1
    squares = all_reduce((values - mean).square().sum(0))
    return mean, squares / (count - 1).clamp(min=1)


def moments_of_parts(parts: Iterable[Tensor], all_reduce: AllReduce = no_reduce) -> tuple[Tensor, Tensor]:
    """`moments` of the concatenated `parts`, in float32, with only one part in memory at a time.

    The parts' moments are pooled as in Chan et al. (1979).
    """
    part_counts = []
    part_means = []
    part_variances = []
    for part in parts:
        part_mean, part_variance = moments(part.float())
        part_counts.append(part.new_tensor([len(part)], dtype=torch.float32))
        part_means.append(part_mean)
        part_variances.append(part_variance)
    counts = torch.stack(part_counts)
    means = torch.stack(part_means)
    variances = torch.stack(part_variances)

    count = all_reduce(counts.sum())
    mean = all_reduce((counts * means).sum(0)) / count.clamp(min=1)
    # A part's squared distances from the overall mean: (n_i - 1) * variance_i + n_i * (mean_i - mean)^2
    squares = (counts - 1).clamp(min=0) * variances + counts * (means - mean).square()
    return mean, all_reduce(squares.sum(0)) / (count - 1).clamp(min=1)


def whiten(values: Tensor, mask: Tensor, all_reduce: AllReduce = no_reduce) -> Tensor:
    """Shift and scale `values` (batch, tokens) to mean 0 and variance 1 where `mask` is true. The rest become 0."""
    mean, variance = moments(values[mask], all_reduce)
    return ((values - mean) * torch.rsqrt(variance + 1e-8)).where(mask, 0)


def explained_variance(predictions: Tensor, targets: Tensor, all_reduce: AllReduce = no_reduce) -> float:
    """1 - Var(targets - predictions) / Var(targets), for tensors of shape (count,).

    The result is 1 for perfect predictions, and 0 for predictions that do no better than a constant. Constant targets
    give 0.
    """
    _, variances = moments(torch.stack([targets, targets - predictions], 1), all_reduce)
    target_variance, residual_variance = variances.tolist()
    return 1 - residual_variance / target_variance if target_variance > 0 else 0.0


def group_means(
    values: Tensor, group: Tensor, counted: Tensor, all_reduce: AllReduce = no_reduce
) -> tuple[Tensor, Tensor]:
    """For each row, the mean over the rows of its group.

    Args:
        values: (batch, columns)
        group: (batch,) each row's group. Groups are numbered from 0, over all processes.
        counted: (batch,) false for a row that enters no mean. Such a row still gets its group's mean.

    Returns:
        The means, (batch, columns), and how many rows each mean is over, (batch, 1). A mean over no rows is 0.
    """
    # There are at most as many groups as rows.
    most_groups = int(all_reduce(group.new_tensor(len(group))))

    def group_sums(rows: Tensor) -> Tensor:
        sums = rows.new_zeros(most_groups, rows.shape[1])
        # Not `index_add`, whose order of adding changes from run to run on a GPU.
        sums = sums.index_put((group,), rows.where(counted[:, None], 0), accumulate=True)
        return all_reduce(sums)[group]

    count = group_sums(torch.ones_like(values[:, :1]))
    mean = group_sums(values) / count.clamp(min=1)
    # A second pass removes the first one's rounding error, so that a group of equal values lies exactly on its mean.
    return mean + group_sums(values - mean) / count.clamp(min=1), count


def group_std(values: Tensor, group: Tensor, counted: Tensor, all_reduce: AllReduce = no_reduce) -> Tensor:
    """For each of `values` (batch,), the unbiased standard deviation of its group. A group of one has 0.

    `group` and `counted` are as in `group_means`.
    """
    column = values[:, None]
    mean, count = group_means(column, group, counted, all_reduce)
    mean_square, _ = group_means((column - mean).square(), group, counted, all_reduce)
    # Bessel's correction: variance = mean square * n / (n - 1)
    return (mean_square * count / (count - 1).clamp(min=1)).sqrt()[:, 0]
