"""The typed records that cross folder lines, and the check of a saved one's version."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, Union

if TYPE_CHECKING:  # reading a file must not wait for these
    from datasets import Dataset
    from peft import PeftModel
    from transformers import PreTrainedModel

Model: TypeAlias = Union["PreTrainedModel", "PeftModel"]

Message = dict[str, Any]
"""One turn of a chat: `role`, `content`, and whatever else the chat template reads."""

Row = dict[str, Any]
"""One example, in one of TRL's dataset formats."""

Rows: TypeAlias = Union["Dataset", Sequence[Row]]

Content = str | list[Message]
"""A prompt or an answer: raw text, or turns of a chat."""


Reach = str | float | None
"""Which tokens get credit for a score: one of `REACHES`, a discount, or None to follow the run's settings."""

REACHES = ("all", "part", "span", "total")

# `str.splitlines` also breaks at a form feed and at Unicode's separators, where compilers and linters do not.
_LINE = re.compile(r"([^\r\n]*)(?:\r\n|\r|\n|\Z)")


class TextWithSpans(NamedTuple):
    """The text that a model reads, with the character ranges that it is trained or scored on."""

    text: str
    ranges: list[tuple[int, int]]
    templated: bool = False  # a chat template wrote it, special tokens included
    left_out: frozenset[str] = frozenset()  # what of the turns to be trained is not in the ranges, in words


class Tokens(NamedTuple):
    """A `TextWithSpans` text as token ids. Each range now counts the tokens that hold any of its characters."""

    ids: list[int]
    ranges: list[tuple[int, int]]


class Span(NamedTuple):
    """A score for the characters `text[start:end]` of a completion. It lands on the token that holds the last one.

    The empty span at the text's end, `Span(len(text), len(text), score)`, scores the *ending*: the EOS, or the last
    token of a truncated completion.
    """

    start: int
    end: int
    score: float

    @classmethod
    def of_line(cls, text: str, number: int, score: float) -> "Span":
        """A score for one line of `text`, as a linter or a traceback numbers it: the first line is 1.

        The span leaves out the line break, unless the line has nothing else. A line past the end of the text, which
        is where linters report an unexpected end of file, is the ending.

        Example:
            >>> Span.of_line("x = 1\\ny = (", 2, -1.0)
            Span(start=6, end=11, score=-1.0)
        """
        if number < 1:
            raise ValueError(f"Lines are counted from 1, so there is no line {number}.")
        lines = list(_LINE.finditer(text))
        if number > len(lines):
            return cls(len(text), len(text), score)
        line = lines[number - 1]
        if line[1]:
            return cls(line.start(), line.end(1), score)
        return cls(line.start(), line.end(), score)


def as_reach(value: Any) -> Reach:
    """A command line gives a discount, and None, as text."""
    if value is None or value in REACHES:
        return value
    with suppress(TypeError, ValueError):
        if not isinstance(value, bool) and 0 <= float(value) <= 1:
            return float(value)
    if str(value).lower() != "none":
        raise ValueError(f"A reach is one of {', '.join(REACHES)}, or a discount from 0 to 1, and not {value!r}.")
    return None


def check_version(found: int, known: int, what: object) -> None:
    """Refuse a file that a later release wrote. `what` names it for the user."""
    if found > known:
        raise ValueError(f"{what} has format {found}; upgrade hf-rlhf-ext to read it.")


def each_row(rows: Rows) -> Iterable[Any]:
    """Python would go on indexing a class with no `__iter__` until it raises, which some never do."""
    return rows if hasattr(rows, "__iter__") else (rows[index] for index in range(len(rows)))
