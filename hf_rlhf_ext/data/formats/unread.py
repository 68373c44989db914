"""Columns that look like a part of the example, but that its format does not read."""

from collections.abc import Container
from typing import Any

from ...records import Row
from ..columns import column_key
from .example import Example

_ASKING = {"prompt", "question", "instruction", "query", "problem", "context", "passage", "body", "post", "article"}
_ASKING |= {"document", "choices", "options", "image", "images", "audio", "audios", "video", "videos"}
_ANSWERING = {"response", "completion", "output", "answer"}


def unread_columns(record: Row, example: Example, kind: str, waived: Container[str]) -> list[str]:
    """The columns of `record` whose text `example` lacks. A filled-in template of its prompt is not among them."""
    asked = _texts([example.prompt, example.text])
    read = "\n".join(asked + _texts([example.answer, example.steps, example.segments]))
    wanted = _ASKING | _ANSWERING if example.text is not None and kind != "prompt" else _ASKING
    return [
        name
        for name, value in record.items()
        if column_key(name) in wanted and column_key(name) not in waived
        if any(text not in read and not (asked and asked[-1] in text) for text in _texts(value))
    ]


def _texts(value: Any) -> list[str]:
    if isinstance(value, dict):
        return _texts([value.get(key) for key in ("content", "value", "text", "path")])
    if isinstance(value, list):
        return [text for item in value for text in _texts(item)]
    return [value.strip()] if isinstance(value, str) and value.strip() else []
