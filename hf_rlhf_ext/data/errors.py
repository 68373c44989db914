"""What can be wrong with data, and how it is told."""

from typing import Any


class DataError(ValueError):
    """Data that cannot be used. The message says where, what, and the way out."""


class RowError(DataError):
    """A fault in one row, raised where the file and line are not known. The caller adds them."""

    def __init__(self, cause: str, field: str | None = None) -> None:
        super().__init__(cause if field is None else f'"{field}" {cause}')
        self.cause, self.field = cause, field


class Dropped(Exception):
    """A well-formed row with nothing to learn from. The argument is the reason that it is counted under."""


def wrong_type(field: str, value: Any, expected: str) -> RowError:
    names = {type(None): "null", bool: "true or false", int: "a number", float: "a number", str: "text"}
    names |= {list: "a list", dict: "an object"}
    found = "an empty list" if isinstance(value, list) and not value else names.get(type(value), type(value).__name__)
    return RowError(f"is {found}; expected {expected}", field)


def counted(count: int, noun: str = "row") -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
