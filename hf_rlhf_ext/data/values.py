"""Single cells: numbers and lists, which a table holds as text."""

import ast
import json
import math
import re
from typing import Any

from .errors import MAX_NESTING, TOO_DEEP, RowError, wrong_type

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.ASCII)
_DECIMAL_COMMA = re.compile(r"[+-]?(0,\d+|\d+,(\d{1,2}|\d{4,}))", re.ASCII)  # not 1,000, which has two readings
_TRUTH = {"true": True, "false": False, "+": True, "-": False, "positive": True, "negative": False}
# A value as Python prints it, and the space before the next one where no comma stands between.
_PRINTED = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\w.]++|[]}])(\s+(?=[-\w'"[{]))?""", re.DOTALL)


def as_text(value: object, field: str) -> str:
    if not isinstance(value, str):
        raise wrong_type(field, value, "text")
    return value


def as_number(value: object, field: str) -> bool | int | float:
    """A finite number or a truth value, of the type that it was written in."""
    if isinstance(value, str):
        word = value.strip().lower()
        if word in _TRUTH:
            return _TRUTH[word]
        if _DECIMAL_COMMA.fullmatch(word):
            word = word.replace(",", ".")
        if not _NUMBER.fullmatch(word):
            raise RowError(f"is {value[:40]!r}; expected a number such as 1 or 0.5, or true or false", field)
        value = int(word) if word.lstrip("+-").isdigit() and len(word) < 19 else float(word)
    if hasattr(value, "item"):  # NumPy and torch scalars
        value = value.item()
    if not isinstance(value, int | float):
        raise wrong_type(field, value, "a number")
    if isinstance(value, float) and not math.isfinite(value):
        raise RowError(f"is {value}; expected a finite number", field)
    return value


def unpacked(value: object, field: str) -> Any:
    """The list or object that a cell spells out, in JSON or as Python or NumPy prints it. Others pass through."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        try:
            spelled = json.loads(value)
        except ValueError:
            # NumPy prints no commas, and Python would read ['a' 'b'] as ['ab'].
            spelled = ast.literal_eval(_PRINTED.sub(lambda item: item[1] + "," * bool(item[2]), value.strip()))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise RowError(f"starts like a list or an object, but is not valid JSON: {value[:40]!r}", field) from None
    if is_too_deep(spelled):
        raise RowError(TOO_DEEP)
    return spelled


def is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        boxes = [item for item in level if isinstance(item, dict | list)]
        if not boxes:
            return False
        level = [child for box in boxes for child in (box.values() if isinstance(box, dict) else box)]
    return True


def as_list(value: object, field: str) -> list[Any]:
    value = unpacked(value, field)
    if not isinstance(value, list | tuple) or not value:
        raise wrong_type(field, value, "a list with at least one item")
    return list(value)


def as_object(value: object, field: str) -> dict[str, Any]:
    value = unpacked(value, field)
    if not isinstance(value, dict):
        raise wrong_type(field, value, "an object")
    return value


def as_segments(value: object) -> list[tuple[str, bool]]:
    """Each text, and whether it is trained on: `mask` says so, or `label` as in Axolotl's files."""
    segments = []
    for item in as_list(value, "segments"):
        mask = next(
            (item[key] for key in ("mask", "label") if isinstance(item, dict) and item.get(key) in (0, 1)), None
        )
        if mask is None:
            raise RowError(f'holds {item!r:.40}; expected items like {{"text": "...", "mask": 0 or 1}}', "segments")
        segments.append((as_text(item.get("text"), "segments"), bool(mask)))
    return segments


def as_step_labels(value: object, steps: int, field: str = "labels") -> list[bool | int]:
    labels = [as_number(label, field) for label in as_list(value, field)]
    if len(labels) != steps:
        raise RowError(f"has {len(labels)} items for {steps} steps", field)
    for label in labels:
        if label < 0 or label != int(label):
            raise RowError(f"holds {label}; expected true or false, or classes from 0 up", field)
    return [label if isinstance(label, bool) else int(label) for label in labels]
