"""The typed records that cross folder lines."""

from typing import Any, NamedTuple

Message = dict[str, Any]
"""One turn of a chat: `role`, `content`, and whatever else the chat template reads."""


class Span(NamedTuple):
    """A score for the characters `text[start:end]` of a completion. It lands on the token that holds the last one."""

    start: int
    end: int
    score: float
