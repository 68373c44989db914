"""Declaring a config's settings, each with its help text and the values that it may take."""

import math
from collections.abc import Callable, Sequence
from dataclasses import Field, dataclass, field
from typing import Any


def setting(default: object, help: str, choices: Sequence[str] | None = None) -> Any:
    """A dataclass field that `--help` describes."""
    metadata: dict[str, object] = {"help": help}
    if choices is not None:
        metadata["choices"] = list(choices)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Range:
    """The numbers that a setting may take. Calling it declares such a setting, as `setting` does."""

    holds: Callable[[float], bool]
    expected: str
    """The same in words, for the error message."""

    def __call__(self, default: float | None, help: str) -> Any:
        declared = setting(default, help)
        _RANGES[declared] = self  # not in its metadata, all of which transformers passes to argparse
        return declared

    def check(self, name: str, value: object) -> None:
        if not (isinstance(value, int | float) and self.holds(value)):
            raise ValueError(f"{name} is {value!r}; it must be {self.expected}.")


_RANGES: dict[Field[Any], Range] = {}

count = Range(lambda x: isinstance(x, int) and x >= 1, "a whole number, 1 or more")
count_or_zero = Range(lambda x: isinstance(x, int) and x >= 0, "a whole number, 0 or more")
count_or_all = Range(lambda x: x >= 1 or x == -1, "1 or more, or -1 for all")
positive = Range(lambda x: x > 0, "above 0")
not_negative = Range(lambda x: 0 <= x < math.inf, "0 or more")
fraction = Range(lambda x: 0 < x <= 1, "above 0, and 1 or less")
zero_to_one = Range(lambda x: 0 <= x <= 1, "0 or more, and 1 or less")


def check_setting(declared: Field[Any], value: object) -> None:
    """Raise if `value` is outside the setting's range or choices. None is allowed where it is the default."""
    if value is None and declared.default is None:
        return
    if declared in _RANGES:
        _RANGES[declared].check(declared.name, value)
    choices = declared.metadata.get("choices")
    if choices and value not in choices:
        raise ValueError(f"{declared.name} is {value!r}; expected one of {', '.join(choices)}.")
