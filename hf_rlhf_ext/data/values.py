"""Check and convert the values of a record: numbers, lists, segments, spans and step labels.

Every cell of a table is text, so each `as_...` function also takes its value as a cell spells it. Most take the name of
the `field` too, for the `RowError` that a bad value raises.
"""

import ast
import json
import math
import re
from typing import Any, NamedTuple, TypedDict

from .column_names import column_key
from .errors import MAX_NESTING, TOO_DEEP, AmbiguityError, RowError, wrong_type

Number = bool | int | float

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.ASCII)
_DECIMAL_COMMA = re.compile(r"[+-]?(0,\d+|\d+,(\d{1,2}|\d{4,}))", re.ASCII)  # not 1,000, which has two readings
_BOOLEAN_WORDS = {"true": True, "false": False, "+": True, "-": False, "positive": True, "negative": False}
_MAX_INTEGER_CHARACTERS = 18  # a longer integer may not fit in 64 bits

# Group 1 is a value as Python prints it. Group 2 is the space before the next value, if no comma stands between them.
_PRINTED_VALUE = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\w.]++|[]}])(\s+(?=[-\w'"[{]))?""", re.DOTALL)

_SPAN_LABEL_KEYS = ("label", "error_type", "label_type", "type", "kind")


class Segment(NamedTuple):
    """A piece of a text, and whether the model is trained on that piece."""

    text: str
    is_trained: bool


class LabelledSpan(TypedDict):
    """The characters `text[start:end]` of a completion, and the kind of fault that they have."""

    start: int
    end: int
    label: str


def is_null(value: object) -> bool:
    """Return whether `value` is null, or the NaN that pandas writes for null."""
    return value is None or (type(value) is float and math.isnan(value))


def as_text(value: object, field: str) -> str:
    if not isinstance(value, str):
        raise wrong_type(field, value, "text")
    return value


def as_number(value: object, field: str) -> Number:
    """Return a finite number or a boolean, of the type in which it was written."""
    if isinstance(value, str):
        value = _parse_number(value, field)
    if hasattr(value, "item"):  # NumPy and torch scalars
        value = value.item()
    if not isinstance(value, int | float):
        raise wrong_type(field, value, "a number")
    if isinstance(value, float) and not math.isfinite(value):
        raise RowError(f"is {value}; expected a finite number", field)
    return value


def _parse_number(text: str, field: str) -> Number:
    word = text.strip().lower()
    if word in _BOOLEAN_WORDS:
        return _BOOLEAN_WORDS[word]
    if _DECIMAL_COMMA.fullmatch(word):
        word = word.replace(",", ".")
    if not _NUMBER.fullmatch(word):
        raise RowError(f"is {text[:40]!r}; expected a number such as 1 or 0.5, or true or false", field)
    if word.lstrip("+-").isdigit() and len(word) <= _MAX_INTEGER_CHARACTERS:
        return int(word)
    return float(word)


def parse_cell(value: object, field: str) -> Any:
    """Return the list or object that a text spells out, in JSON or as Python or NumPy prints it.

    Any value that does not start like a list or an object is returned as it is.
    """
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        parsed = _parse_json_or_python(value)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise RowError(f"starts like a list or an object, but is not valid JSON: {value[:40]!r}", field) from None
    if is_too_deep(parsed):
        raise RowError(TOO_DEEP)
    return parsed


def _parse_json_or_python(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        # NumPy prints no commas, and Python would read ['a' 'b'] as ['ab'].
        with_commas = _PRINTED_VALUE.sub(lambda found: found[1] + ("," if found[2] else ""), text.strip())
        return ast.literal_eval(with_commas)


def is_too_deep(value: object) -> bool:
    """Return whether lists and objects are nested past the limit. It goes level by level, and does not recurse."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = []
        for container in containers:
            level += container.values() if isinstance(container, dict) else container
    return True


def as_list(value: object, field: str) -> list[Any]:
    """Return a list that has at least one item."""
    value = parse_cell(value, field)
    if not isinstance(value, list | tuple) or not value:
        raise wrong_type(field, value, "a list with at least one item")
    return list(value)


def as_object(value: object, field: str) -> dict[str, Any]:
    value = parse_cell(value, field)
    if not isinstance(value, dict):
        raise wrong_type(field, value, "an object")
    return value


def as_segments(value: object) -> list[Segment]:
    """Return the segments of a row. An item's `mask` says whether it is trained on, or its `label`, as in Axolotl."""
    segments = []
    for item in as_list(value, "segments"):
        masks = [item[key] for key in ("mask", "label") if isinstance(item, dict) and item.get(key) in (0, 1)]
        if not masks:
            raise RowError(f'holds {item!r:.40}; expected items like {{"text": "...", "mask": 0 or 1}}', "segments")
        segments.append(Segment(as_text(item.get("text"), "segments"), is_trained=bool(masks[0])))
    return segments


def as_spans(value: object, text: str) -> list[LabelledSpan]:
    """Return the spans that `value` marks in `text`. Each item is an object, or `[start, end, label]`."""
    items = parse_cell(value, "spans")
    if isinstance(items, dict) and "errors" in items:  # FineGrainedRLHF's `feedback`
        items = items["errors"] or []
    if not isinstance(items, list | tuple):
        raise wrong_type("spans", items, "a list")
    return [_as_span(item, text) for item in items]


def _as_span(item: object, text: str) -> LabelledSpan:
    given: dict[str, Any] = {}
    if isinstance(item, dict):
        given = item
    elif isinstance(item, list):
        given = dict(zip(("start", "end", "label"), item, strict=False))
    span = {column_key(name).removesuffix("_offset"): value for name, value in given.items() if value is not None}

    start = span.get("start")
    end = span.get("end")
    if not (type(start) is int and type(end) is int and 0 <= start < end <= len(text)):
        raise RowError(f"holds {item!r:.80}; expected a start and an end within {len(text)} characters", "spans")

    # A span that quotes its text shows whether the file counts characters as we do, or bytes, or tokens.
    marked = text[start:end]
    if span.get("text", marked).strip() != marked.strip():
        raise RowError(f"quotes {span['text']!r:.40}, but characters {start} to {end} are {marked!r:.40}", "spans")

    label = next((span[key] for key in _SPAN_LABEL_KEYS if key in span), "fault")
    return {"start": start, "end": end, "label": str(label)}


def as_step_labels(value: object, step_count: int, field: str = "labels") -> list[bool | int]:
    """Return one label for each step: a boolean, or a class counted from 0."""
    labels = [as_number(label, field) for label in as_list(value, field)]
    if len(labels) != step_count:
        raise RowError(f"has {len(labels)} items for {step_count} steps", field)
    for label in labels:
        if label < 0 or label != int(label):
            # In a file that also has the label 0, -1 could mean a wrong step or one that nobody judged.
            error_type = AmbiguityError if label == -1 else RowError
            raise error_type(f"holds {label}; expected true or false, or classes from 0 up", field)
    return [label if isinstance(label, bool) else int(label) for label in labels]
