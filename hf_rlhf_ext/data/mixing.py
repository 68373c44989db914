"""Choosing rows: ratios, splits, and balancing by difficulty. Each is seeded, and leaves global random state alone."""

import hashlib
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

import numpy as np
from datasets import Dataset, DatasetDict

from ..terminal import get_logger
from .errors import DataError, RowError, counted
from .values import as_number

logger = get_logger(__name__)

Ranges = Sequence[tuple[tuple[float, float], int]]


def take_ratio(indices: np.ndarray, ratio: float, seed: int) -> np.ndarray:
    """Whole passes over `indices`, then a random share of them, in order, for the rest of `ratio`."""
    passes, rest = divmod(max(1, round(len(indices) * ratio)), len(indices))
    share = np.sort(np.random.default_rng(seed).permutation(indices)[:rest])
    return np.concatenate([np.tile(indices, passes), share])


def split_rows(
    rows: Dataset, train: int | float = 0.8, eval: int | float = 0.1, test: int | float = 0.1, *, seed: int = 42
) -> DatasetDict:
    """Shuffled `train`, `eval` and `test` parts that share no row.

    A size is a number of rows or, as a float, a share of them; 0 gives an empty part. Where the rows are fewer than
    was asked for, the parts shrink in proportion. Copies of a row stay in one part, and so do rows with the same
    `split_group`, such as the branches of one conversation; that can make a part a little smaller or larger.
    """
    wanted = {"test": test, "eval": eval, "train": train}  # filled in this order, so that `train` takes what is left
    for name, size in wanted.items():
        if not isinstance(size, Real) or size < 0 or (isinstance(size, float) and size > 1):
            raise DataError(f"{name}={size!r} is neither a number of rows nor a share between 0 and 1.")
    exact = {name: size * len(rows) if isinstance(size, float) else size for name, size in wanted.items()}
    total = sum(exact.values())
    scale = min(1, len(rows) / total) if total else 0
    sizes = {name: max(1, round(size * scale)) if size else 0 for name, size in exact.items()}
    if round(total) >= len(rows) and train:
        sizes["train"] = len(rows)

    rng = np.random.default_rng(seed)
    groups = _groups(rows)
    left = [groups[index] for index in rng.permutation(len(groups))]
    parts = {}
    for name, size in sizes.items():
        if size and not left:
            raise DataError(
                f"{counted(len(groups), 'distinct row')} or conversations are too few to fill the {name} part."
            )
        taken, left = _fill(left, size)
        parts[name] = rows.select(rng.permutation(np.array(taken, dtype=np.int64)))
    if round(total) > len(rows):
        got = "/".join(str(len(parts[name])) for name in reversed(parts))
        logger.warning(
            "There are only %s, so the split is %s, not %s/%s/%s.", counted(len(rows)), got, train, eval, test
        )
    elif left:
        logger.warning("The split leaves %s of %s unused.", f"{sum(map(len, left)):,}", counted(len(rows)))
    return DatasetDict({name: parts[name] for name in reversed(parts)})


def balance_difficulty(rows: Dataset, ranges: Ranges, *, column: str = "pass_rate") -> Dataset:
    """Repeats each row by the first of `ranges`, such as `((0, 0.2), 6)`, with `low <= pass_rate < high`.

    A last range that ends at 1.0 includes it. Rows that fit none are dropped and counted.
    """
    if column not in rows.column_names:
        raise DataError(f"Balancing needs the column {column!r}; the columns are {', '.join(rows.column_names)}.")
    return rows.select(balanced_indices(rows[column], ranges, column))


def balanced_indices(rates: Iterable[Any], ranges: Ranges, column: str = "pass_rate") -> list[int]:
    try:
        bands = [(float(low), float(high), repeats) for (low, high), repeats in ranges]
        valid = bands and all(low <= high and repeats == int(repeats) >= 0 for low, high, repeats in bands)
    except (TypeError, ValueError):
        valid = False
    if not valid:
        raise DataError(f"{ranges!r} is not a list of ((low, high), repeats), such as [((0, 0.5), 2), ((0.5, 1), 1)].")
    indices, dropped = [], 0
    for index, value in enumerate(rates):
        try:
            rate = as_number(value, column)
        except RowError as error:
            raise DataError(f"Row {index}: {error}. Balancing needs it in every row.") from None
        last = bands[-1][2] if rate == bands[-1][1] == 1 else 0
        repeats = int(next((repeats for low, high, repeats in bands if low <= rate < high), last))
        indices += [index] * repeats
        dropped += not repeats
    if dropped:
        logger.warning("Dropped %s whose %s is in no range that is kept.", counted(dropped), column)
    return indices


def _groups(rows: Dataset) -> list[list[int]]:
    groups: dict[Any, list[int]] = {}
    batches = rows.with_format("arrow").iter(batch_size=1000)
    for index, row in enumerate(row for batch in batches for row in batch.to_pylist()):
        key = row.get("split_group")
        key = hashlib.blake2b(ascii(row).encode(), digest_size=16).digest() if key is None else key
        groups.setdefault(key, []).append(index)
    return list(groups.values())


def _fill(groups: list[list[int]], size: int) -> tuple[list[int], list[list[int]]]:
    """Up to `size` rows in whole groups, but at least one group; and the groups that are left."""
    taken: list[int] = []
    left = []
    for group in groups:
        if len(taken) + len(group) <= size:
            taken += group
        else:
            left.append(group)
    if size and not taken:
        taken = left.pop(min(range(len(left)), key=lambda index: len(left[index])))
    return taken, left
