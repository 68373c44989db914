"""Columns that look like a part of the example, but that its format does not read."""

import re
from collections.abc import Container

from ...records import Row
from ..columns import column_key
from .example import Example

_ASKING = re.compile(
    "prompt|question|instruction|query|problem|context|passage|body|post|article|document|story|paragraph|table|hint"
    "|premise|hypothesis|input|(choice|option|ending|image|audio|video)s?|((choice|option|ending|op)_?[a-d0-4])|[a-d]"
)
_ANSWERING = re.compile("response|completion|output|answer|solution")
_WORKING = re.compile("code|program|sql|rationale|explanation|reasoning|summary|translation")
_PROSE = re.compile(r"\s*(\S+\s+){8}")


def unread_columns(record: Row, example: Example, kind: str, named: Container[str]) -> list[str]:
    """The columns of `record` whose text `example` lacks. A filled-in template of its prompt is not among them.

    `named` holds the columns that stand for a field of ours. Prompt rows keep the others for the rewards.
    """
    asked = _texts([example.prompt, example.text])
    read = "\n".join(asked + _texts([example.answer, example.rejected, example.steps, example.segments]))

    def matters(name: str, text: str) -> bool:
        key, is_spare = column_key(name), kind != "prompt" and name not in named
        if _ASKING.fullmatch(key) or (example.text is not None and kind != "prompt" and _ANSWERING.fullmatch(key)):
            return True
        return kind == "sft" and bool(_WORKING.fullmatch(key)) or is_spare and bool(_PROSE.match(text))

    return [
        name
        for name, value in record.items()
        if any(matters(name, x) and x not in read and not (asked and asked[-1] in x) for x in _texts(value))
    ]


def _texts(value: object) -> list[str]:
    if isinstance(value, dict):
        return _texts([value.get(key) for key in ("content", "value", "text", "path", "reasoning_content")])
    if isinstance(value, list | tuple):
        return [text for item in value for text in _texts(item)]
    return [value.strip()] if isinstance(value, str) and value.strip() else []
