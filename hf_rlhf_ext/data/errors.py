"""What can be wrong with data, the limits that it must keep, and how a fault is told."""

from collections import Counter

from ..terminal import get_logger, printable, without_secrets

logger = get_logger(__name__)

MAX_LINE, MAX_NESTING, MAX_COLUMNS, MAX_TURNS, MAX_REPEATED = 64 * 2**20, 200, 5000, 1000, 50_000_000
TOO_LONG = f"the row is longer than the limit of {MAX_LINE // 2**20} MiB"
TOO_DEEP = f"the nesting is deeper than the limit of {MAX_NESTING} levels"
TOO_WIDE = f"there are more columns than the limit of {MAX_COLUMNS:,}"
TOO_MANY_TURNS = f"the conversation is longer than the limit of {MAX_TURNS:,} turns"


class DataError(ValueError):
    """Data that cannot be used. The message says where, what, and the way out."""

    def __str__(self) -> str:
        return printable(without_secrets(super().__str__()))


class RowError(DataError):
    """A fault in one row, raised where the file and line are not known. The caller adds them."""

    def __init__(self, cause: str, field: str | None = None) -> None:
        super().__init__(cause if field is None else f'"{field}" {cause}')
        self.cause, self.field = cause, field


class AmbiguityError(RowError):
    """A row shows that its whole file has two readings. Leaving the row out would mend nothing, so it always raises."""


class Dropped(Exception):
    """A well-formed row with nothing to learn from. The argument is the reason that it is counted under."""


def wrong_type(field: str, value: object, expected: str) -> RowError:
    names = {type(None): "null", bool: "true or false", int: "a number", float: "a number", str: "text"}
    names |= {list: "a list", dict: "an object"}
    found = "an empty list" if isinstance(value, list) and not value else names.get(type(value), type(value).__name__)
    return RowError(f"is {found}; expected {expected}", field)


def counted(count: int, noun: str = "row") -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def count_and_warn(name: str, totals: Counter[str], counts: Counter[str]) -> None:
    """Adds a batch's `counts` to `totals`, and logs each total as it reaches 1, 10, 100 and so on."""
    for what, count in counts.items():
        before, totals[what] = totals[what], totals[what] + count
        if not before or len(str(before)) < len(str(totals[what])):
            logger.warning("%s: %s %s so far.", name, counted(totals[what]), what)
