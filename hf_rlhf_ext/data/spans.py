"""Read texts whose faults are marked as spans of characters."""

import re
from collections.abc import Iterator

from ..records import Row
from .examples import Example
from .instructions import build_question
from .values import as_spans, as_text

TEXT_FIELDS = ("prediction", "completion", "response", "text")
SPAN_FIELDS = ("spans", "labels", "label")

# How a value prints that is an empty list, a list of lists or objects, or FineGrainedRLHF's object of `errors`.
_PRINTED_SPANS = re.compile(r"\s*(\[\s*[]\[{(]|\{.*errors)", re.DOTALL)


def has_spans(fields: Row) -> bool:
    """Return whether the record's labels are spans, and not one class or a label for each step."""
    return bool(_PRINTED_SPANS.match(str(fields[_first_present(fields, SPAN_FIELDS)])))


def read_spans(fields: Row) -> Iterator[Example]:
    text_field = _first_present(fields, TEXT_FIELDS)
    text = as_text(fields[text_field], text_field)
    has_prompt = any(fields.get(field) for field in ("prompt", "question", "input"))
    prompt = build_question(fields) if has_prompt else ""
    spans = as_spans(fields[_first_present(fields, SPAN_FIELDS)], text)
    yield Example(prompt, text, is_chat=has_prompt and "prompt" not in fields, spans=spans)


def _first_present(fields: Row, names: tuple[str, ...]) -> str:
    return next(name for name in names if name in fields)
