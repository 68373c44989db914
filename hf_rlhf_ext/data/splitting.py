"""Select among rows that are loaded already: split them into parts, or repeat them by their difficulty."""

import hashlib
from collections.abc import Hashable, Iterable, Sequence
from numbers import Real
from typing import NamedTuple

import numpy as np
from datasets import Dataset, DatasetDict

from ..terminal import get_logger
from .errors import DataError, RowError, counted
from .values import as_number

logger = get_logger(__name__)

Ranges = Sequence[tuple[tuple[float, float], int]]
"""Items of `((low, high), repeats)`: how often to repeat a row whose pass rate is at least `low` and below `high`."""

Group = list[int]
"""The indices of rows that must stay in one part."""


def split_rows(
    rows: Dataset, train: int | float = 0.8, eval: int | float = 0.1, test: int | float = 0.1, *, seed: int = 42
) -> DatasetDict:
    """Shuffle rows, and split them into parts that share no row.

    Copies of a row stay in one part. So do rows with the same `split_group`, such as the branches of one conversation.
    That can make a part a little smaller or larger than was asked for. If there are too few rows for the sizes, all
    the parts shrink in proportion.

    Args:
        rows: The rows to split.
        train: The size of the training part: a number of rows or, as a float, a fraction of them. 0 gives no rows.
        eval: The size of the evaluation part, in the same way.
        test: The size of the test part, in the same way.
        seed: Decides which rows go into which part, and their order.

    Returns:
        The parts `train`, `eval` and `test`.

    Example:
        >>> parts = split_rows(load_rows("chats.jsonl", "sft"), train=0.9, eval=0.1, test=0)
    """
    # The parts are filled in this order, so that `train` takes what is left.
    requested = {"test": test, "eval": eval, "train": train}
    exact_sizes = {name: _to_row_count(name, size, len(rows)) for name, size in requested.items()}
    total = sum(exact_sizes.values())
    scale = min(1, len(rows) / total) if total else 0
    sizes = {name: max(1, round(size * scale)) if size else 0 for name, size in exact_sizes.items()}
    if round(total) >= len(rows) and train:
        sizes["train"] = len(rows)  # so that rounding leaves no row unused

    rng = np.random.default_rng(seed)
    groups = _group_rows(rows)
    unused = [groups[index] for index in rng.permutation(len(groups))]
    parts = {}
    for name, size in sizes.items():
        if size and not unused:
            raise DataError(
                f"{counted(len(groups), 'distinct row')} or conversations are too few to fill the {name} part."
            )
        indices, unused = _take_groups(unused, size)
        parts[name] = rows.select(rng.permutation(np.array(indices, dtype=np.int64)))
    parts = {name: parts[name] for name in ("train", "eval", "test")}

    if round(total) > len(rows):
        actual = "/".join(str(len(part)) for part in parts.values())
        logger.warning(
            "There are only %s, so the split is %s, not %s/%s/%s.", counted(len(rows)), actual, train, eval, test
        )
    elif unused:
        logger.warning("The split leaves %s of %s unused.", f"{sum(map(len, unused)):,}", counted(len(rows)))
    return DatasetDict(parts)


def _to_row_count(name: str, size: int | float, total_rows: int) -> float:
    if not isinstance(size, Real) or size < 0 or (isinstance(size, float) and size > 1):
        raise DataError(f"{name}={size!r} is neither a number of rows nor a fraction between 0 and 1.")
    return size * total_rows if isinstance(size, float) else size


def _group_rows(rows: Dataset) -> list[Group]:
    """Group the rows by their `split_group`, and those that have none by their content."""
    groups: dict[Hashable, Group] = {}
    batches = rows.with_format("arrow").iter(batch_size=1000)
    for index, row in enumerate(row for batch in batches for row in batch.to_pylist()):
        key = row.get("split_group")
        if key is None:
            key = hashlib.blake2b(ascii(row).encode(), digest_size=16).digest()
        groups.setdefault(key, []).append(index)
    return list(groups.values())


def _take_groups(groups: list[Group], size: int) -> tuple[list[int], list[Group]]:
    """Take whole groups until they hold `size` rows. Return the indices of those rows, and the remaining groups."""
    taken: list[int] = []
    remaining = []
    for group in groups:
        if len(taken) + len(group) <= size:
            taken += group
        else:
            remaining.append(group)
    if size and not taken:  # every group is too large, so take the smallest
        taken = min(remaining, key=len)
        remaining.remove(taken)
    return taken, remaining


def balance_difficulty(rows: Dataset, ranges: Ranges, *, column: str = "pass_rate") -> Dataset:
    """Repeat or drop each row by its pass rate, to train more on the problems that are hard.

    Args:
        rows: The rows, each with a number in `column`.
        ranges: Items of `((low, high), repeats)`. A row is repeated by the first range with `low <= rate < high`. A
            last range that ends at 1.0 includes 1.0. Rows in no range are dropped and counted.
        column: The column that holds the rate.

    Returns:
        The rows in their order, with the repeats of a row next to each other.

    Example:
        >>> balanced = balance_difficulty(rows, [((0, 0.2), 6), ((0.2, 1.0), 1)])
    """
    if column not in rows.column_names:
        raise DataError(f"Balancing needs the column {column!r}; the columns are {', '.join(rows.column_names)}.")
    return rows.select(balanced_indices(rows[column], ranges, column))


class _Range(NamedTuple):
    low: float
    high: float
    repeats: int


def balanced_indices(rates: Iterable[object], ranges: Ranges, column: str = "pass_rate") -> list[int]:
    """Return the indices that `balance_difficulty` selects from rows with these `rates`. Errors name `column`."""
    parsed_ranges = _parse_ranges(ranges)
    indices = []
    dropped = 0
    for index, value in enumerate(rates):
        try:
            rate = as_number(value, column)
        except RowError as error:
            raise DataError(f"Row {index}: {error}. Balancing needs it in every row.") from None
        repeats = _find_repeats(rate, parsed_ranges)
        indices += [index] * repeats
        if repeats == 0:
            dropped += 1
    if dropped:
        logger.warning("Dropped %s whose %s is in no range that is kept.", counted(dropped), column)
    return indices


def _parse_ranges(ranges: Ranges) -> list[_Range]:
    try:
        parsed = [_Range(float(low), float(high), repeats) for (low, high), repeats in ranges]
        is_valid = parsed and all(low <= high and repeats == int(repeats) >= 0 for low, high, repeats in parsed)
    except (TypeError, ValueError):
        is_valid = False
    if not is_valid:
        raise DataError(f"{ranges!r} is not a list of ((low, high), repeats), such as [((0, 0.5), 2), ((0.5, 1), 1)].")
    return parsed


def _find_repeats(rate: float, ranges: list[_Range]) -> int:
    for low, high, repeats in ranges:
        if low <= rate < high:
            return int(repeats)
    last = ranges[-1]
    return int(last.repeats) if rate == last.high == 1 else 0
