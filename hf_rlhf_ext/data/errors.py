"""The errors that bad data raises, the limits that data must keep, and the counting of rows that are cut or dropped."""

from collections import Counter

from ..terminal import get_logger, printable, without_secrets

logger = get_logger(__name__)

MAX_LINE = 64 * 2**20
"""The size of one record: characters in a text file, and bytes in Arrow."""
MAX_NESTING = 200
MAX_COLUMNS = 5000
MAX_TURNS = 1000
MAX_REPEATED = 50_000_000
"""The number of rows that a source's ratio may add."""

TOO_LONG = f"the row is longer than the limit of {MAX_LINE // 2**20} MiB"
TOO_DEEP = f"the nesting is deeper than the limit of {MAX_NESTING} levels"
TOO_WIDE = f"there are more columns than the limit of {MAX_COLUMNS:,}"
TOO_MANY_TURNS = f"the conversation is longer than the limit of {MAX_TURNS:,} turns"

_TYPE_NAMES = {
    type(None): "null",
    bool: "true or false",
    int: "a number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "an object",
}


class DataError(ValueError):
    """Data that cannot be used. The message says where the fault is, what it is, and how to get past it."""

    def __str__(self) -> str:
        # The message may quote the user's data, or a URL that holds a password.
        return printable(without_secrets(super().__str__()))


class RowError(DataError):
    """A fault in one row. It is raised by code that does not know the row's file and line, which the caller adds.

    Args:
        cause: What is wrong, with no full stop. With a `field`, it continues a sentence that starts with that name.
        field: Our name for the field at fault. The loader replaces it with the name of the file's column.
    """

    def __init__(self, cause: str, field: str | None = None) -> None:
        super().__init__(cause if field is None else f'"{field}" {cause}')
        self.cause = cause
        self.field = field


class AmbiguityError(RowError):
    """A row shows that its whole file has two readings. Leaving the row out would mend nothing, so it always raises."""


class Dropped(Exception):
    """A well-formed row has nothing to learn from. The argument is the reason under which the row is counted."""


def wrong_type(field: str, value: object, expected: str) -> RowError:
    """Build the error for a `field` whose `value` is not of the `expected` type, which is given in words."""
    found = _TYPE_NAMES.get(type(value), type(value).__name__)
    if isinstance(value, list) and not value:
        found = "an empty list"
    return RowError(f"is {found}; expected {expected}", field)


def counted(count: int, noun: str = "row") -> str:
    """Return a count with its noun: `1 row`, or `1,200 rows`."""
    ending = "" if count == 1 else "s"
    return f"{count:,} {noun}{ending}"


def count_and_warn(name: str, totals: Counter[str], counts: Counter[str]) -> None:
    """Add one batch's `counts` to `totals`, and log each total as it reaches 1, 10, 100 and so on.

    Args:
        name: The collator or reward function that is counting. It starts each warning.
        totals: The number of rows so far, by what happened to them. It is updated in place.
        counts: The same for this batch.
    """
    for event, count in counts.items():
        before = totals[event]
        totals[event] += count
        gained_a_digit = len(str(before)) < len(str(totals[event]))
        if before == 0 or gained_a_digit:
            logger.warning("%s: %s %s so far.", name, counted(totals[event]), event)
