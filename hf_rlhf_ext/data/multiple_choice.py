"""Read multiple-choice questions: write the options into the question under letters, and find the right letter."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from string import ascii_uppercase as LETTERS

from ..records import Content, Row
from .errors import AmbiguityError, RowError
from .examples import Example
from .instructions import as_answer, build_question
from .truth import Candidate, disagreement
from .values import parse_cell

Options = dict[str, object]
"""Each option under its label: the file's own label in upper case, or else a letter."""

# The ways to write an option's letter: "(A)", "A)" and "A.". One text keeps to one of them.
_LETTER_PATTERNS = (r"\({}\)", r"(?<![A-Za-z]){} ?\)", r"(?<![A-Za-z]){} ?[.．:：、]")
_SEVERAL_LETTERS = re.compile(r"[A-Z\s,;/、'\"\[\]()]+")


def has_options(fields: Row) -> bool:
    """Return whether the record has a text question, and from 2 to 26 options."""
    question = fields.get("prompt", fields.get("question"))
    return isinstance(question, str) and 1 < len(_parse_options(fields.get("choices"))) <= len(LETTERS)


def with_options(fields: Row) -> Row:
    """Return `fields` with the options written after the question, unless the question has them already."""
    field = "prompt" if "prompt" in fields else "question"
    question = fields.get(field)
    choices = fields.get("choices")
    if choices is None or not isinstance(question, str):
        return fields

    if not has_options(fields):
        if isinstance(choices, str) and choices not in question:  # a text that cannot be split is added as it is
            return fields | {field: f"{question}\n{choices}"}
        return fields

    lettered = _option_texts(_parse_options(choices)).items()
    if all(re.search(rf"\b{letter}\W+{re.escape(text)}", question) for letter, text in lettered):
        return fields
    return fields | {field: "\n".join([question, *(f"{letter}. {text}" for letter, text in lettered)])}


def read_multiple_choice(fields: Row, *, is_chat: bool = False) -> Iterator[Example]:
    """Read a question whose ground truth is the right letter. Its answer is that letter, or a worked solution."""
    options = _parse_options(fields["choices"])
    letters = _find_right_letters(fields, options)
    answer: Content | None = letters
    response = fields.get("response")
    if response and isinstance(response, str) and not _to_letters(response, options, "response"):
        answer = as_answer(response, "response")
    yield Example(build_question(fields), answer, is_chat=is_chat or "prompt" not in fields, ground_truth=letters)


def _find_right_letters(fields: Row, options: Options) -> str | None:
    """Return the letters of the right options, and ask if two columns name different options."""
    truths: list[Candidate] = fields.get("truths", [])
    candidates = [truth for truth in truths if truth.is_named]
    for field in ("right_choice", "ground_truth", "response", "label"):
        if field in fields:
            candidates.append(Candidate(field, fields[field]))

    for candidate in candidates + truths:
        if letters := _to_letters(candidate.value, options, candidate.column):
            break
    else:
        return None

    right_text = _option_texts(options).get(letters)
    for rival in truths:
        try:
            rival_letters = _to_letters(rival.value, options, rival.column)
        except RowError:
            continue
        if rival_letters not in (None, letters) and str(rival.value) != right_text:
            column = fields["column_names"].get(candidate.column, candidate.column)
            raise disagreement(candidate._replace(column=column), rival, "ground_truth")
    return letters


def _option_texts(options: Options) -> dict[str, str]:
    """Return the text of each option, under the letter that the model sees."""
    return dict(zip(LETTERS, map(str, options.values()), strict=False))


def _parse_options(value: object) -> Options:
    """Parse a list, an object or a text of options. The result is empty for a value that holds no options."""
    with suppress(RowError):
        value = parse_cell(value, "choices")

    if isinstance(value, list) and all(isinstance(item, dict) and {"label", "text"} <= item.keys() for item in value):
        value = {item["label"]: item["text"] for item in value}  # as AI2 publishes them
    elif isinstance(value, dict) and all(isinstance(value.get(key), list) for key in ("label", "text")):
        value = dict(zip(value["label"], value["text"], strict=False))  # the same, as the Hub stores them
    elif isinstance(value, str | list):
        items = value.splitlines() if isinstance(value, str) else value
        without_letters = _split_at_letters("\n".join(map(str, items)))
        if without_letters and (isinstance(value, str) or len(without_letters) == len(items)):
            items = without_letters
        # The label "?" for a 27th option lets `has_options` see that there are too many.
        value = dict(zip(LETTERS + "?", items, strict=False))

    if not isinstance(value, dict):
        return {}
    # An object with long keys or nested values holds settings, such as {"temperature": 0.7}.
    if any(len(str(label)) > 1 or isinstance(option, list | dict) for label, option in value.items()):
        return {}
    return {str(label).upper(): option for label, option in value.items() if option is not None}


def _split_at_letters(text: str) -> list[str]:
    """Return the options of a text such as "A. Salt B. Iron", or nothing if the text cannot be split."""
    for pattern, letters in product(_LETTER_PATTERNS, (LETTERS, LETTERS.lower())):
        if first := re.match(r"\s*" + pattern.format(letters[0]), text):
            return _split_after_first_letter(text[first.end() :], pattern, letters[1:])
    return []


def _split_after_first_letter(rest: str, pattern: str, letters: str) -> list[str]:
    options: list[str] = []
    # Only the next letter is looked for, since another one may be in a name: "A. John F. Kennedy B. Nixon".
    for letter in letters:
        marks = list(re.finditer(pattern.format(letter), rest))
        at_line_start = [mark for mark in marks if rest[: mark.start()].rstrip(" ").endswith("\n")]
        marks = at_line_start or marks
        if not marks:
            break
        if len(marks) > 1:  # it is not known where the option ends
            return []
        options.append(rest[: marks[0].start()].strip().rstrip(",;").rstrip())
        rest = rest[marks[0].end() :]
    return [*options, rest.strip()] if options else []


def _to_letters(answer: object, options: Options, field: str) -> str | None:
    """Return the letter of the option that `answer` names, or several letters for "AD", "A, D" or a list."""
    if isinstance(answer, list):
        answers = answer
    elif letter := _to_letter(answer, options, field):
        return letter
    elif isinstance(answer, str) and _SEVERAL_LETTERS.fullmatch(answer):
        answers = re.findall("[A-Z]", answer)
    else:
        return None
    letters = [_to_letter(each, options, field) for each in answers]
    if not letters or not all(letters) or len(set(letters)) < len(letters):
        return None
    return "".join(sorted(map(str, letters)))


def _to_letter(answer: object, options: Options, field: str) -> str | None:
    """Return the letter of the option that `answer` names by its label, its text, or its index counted from 0."""
    word = str(answer).strip("(). ").upper()
    if word in options:
        return LETTERS[list(options).index(word)]

    by_text = [index for index, option in enumerate(options.values()) if option == answer]
    if not re.fullmatch("[0-9]{1,2}", word):
        return LETTERS[by_text[0]] if by_text else None

    # A number may be an index, or the text of an option. It must not be both, for two different options.
    index = int(word)
    is_index = index < len(options)
    if is_index and (not by_text or index in by_text):
        return LETTERS[index]
    if by_text and not is_index:
        return LETTERS[by_text[0]]
    # An index just past the last option shows that the file counts from 1.
    error_type = AmbiguityError if index == len(options) else RowError
    raise error_type(f"is {answer!r}, which does not name one option, counting from 0; give its letter", field)
