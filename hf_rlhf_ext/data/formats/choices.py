"""Multiple-choice questions: the options go into the prompt under letters, and the answer is a letter."""

import re
from collections.abc import Iterator
from contextlib import suppress
from string import ascii_uppercase as LETTERS
from typing import Any

from ...records import Row
from ..errors import RowError
from ..values import unpacked
from .example import Example
from .instructions import answer_of, question_of

_LABEL = re.compile(r"(?:^|\s?[,;]\s|\s)\(?([A-Za-z]) ?[).:]\s*")


def has_options(fields: Row) -> bool:
    return isinstance(fields.get("prompt", fields.get("question")), str) and 1 < len(_options(fields["choices"])) <= 26


def read_multiple_choice(fields: Row, *, chat: bool = False) -> Iterator[Example]:
    options, field = _options(fields["choices"]), "prompt" if "prompt" in fields else "question"
    lettered = list(zip(LETTERS, map(str, options.values()), strict=False))
    if not all(re.search(rf"\b{letter}\W+{re.escape(text)}", fields[field]) for letter, text in lettered):
        fields = fields | {field: "\n".join([fields[field], *(f"{letter}. {text}" for letter, text in lettered)])}
    keys = (key for key in ("right_choice", "ground_truth", "response", "label", "spare_truth") if key in fields)
    letter = next(filter(None, (_letter(fields[key], options, key) for key in keys)), None)
    worded = fields.get("response") if isinstance(fields.get("response"), str) else None
    answer = answer_of(worded, "response") if worded and not _letter(worded, options, "response") else letter
    yield Example(question_of(fields), answer, chat=chat or field == "question", ground_truth=letter)


def _options(value: object) -> dict[str, Any]:
    """Each option under its own label, or else its letter. Empty for a value that holds no options."""
    with suppress(RowError):
        value = unpacked(value, "choices")
    if isinstance(value, list) and all(isinstance(item, dict) and {"label", "text"} <= item.keys() for item in value):
        value = {item["label"]: item["text"] for item in value}
    elif isinstance(value, dict) and all(isinstance(value.get(key), list) for key in ("label", "text")):
        value = dict(zip(value["label"], value["text"], strict=False))
    elif isinstance(value, str | list):
        items = value.splitlines() if isinstance(value, str) else value
        start, *parts = _LABEL.split("\n".join(map(str, items)))
        is_labelled = not start and len(parts) > 2 and LETTERS.startswith("".join(parts[::2]).upper())
        value = dict(zip(LETTERS + "?", parts[1::2] if is_labelled else items, strict=False))
    if not isinstance(value, dict) or any(len(str(key)) > 1 or isinstance(x, list | dict) for key, x in value.items()):
        return {}
    return {str(label).upper(): option for label, option in value.items() if option is not None}


def _letter(answer: object, options: dict[str, Any], field: str) -> str | None:
    """Of the option that `answer` names by its label, its text, or its place counted from 0."""
    if (word := str(answer).strip("(). ").upper()) in options:
        return LETTERS[list(options).index(word)]
    places = {place for place, option in enumerate(options.values()) if option == answer}
    if re.fullmatch("[0-9]{1,2}", word) and (int(word) < len(options) or not places):
        places = {int(word)} if int(word) in places else places | {int(word)}
        if len(places) > 1 or int(word) >= len(options):
            raise RowError(f"is {answer!r}, which does not name one option, counting from 0; give its letter", field)
    return LETTERS[min(places)] if places else None
