"""What every format is read into, before it is written as a row of the kind that was asked for."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ...records import Content, Row
from ..pairs import Side


@dataclass(slots=True)
class Example:
    prompt: Content = ""
    answer: Content | None = None
    chat: bool = False  # whether its text is a question and an answer, which must not be joined as they are
    rejected: Side | None = None
    text: str | None = None
    segments: list[Row] | None = None
    steps: list[str] | None = None
    step_labels: list[bool | int] | None = None
    ground_truth: Any = None
    group: str | None = None


@dataclass(frozen=True)
class Format:
    """`read` takes a record's fields by our names, without the null ones."""

    name: str
    needs: tuple[str, ...]  # `a|b` is either
    kinds: tuple[str, ...]
    read: Callable[[Row], Iterable[Example]]
    accepts: Callable[[Row], bool] = lambda fields: True
    only_as_main: bool = False  # a stray row could look like this by chance, so most of its file must

    @cached_property
    def fields(self) -> set[str]:
        return {field for need in self.needs for field in need.split("|")}

    def missing(self, present: Iterable[str]) -> list[str]:
        return [need for need in self.needs if set(need.split("|")).isdisjoint(present)]
