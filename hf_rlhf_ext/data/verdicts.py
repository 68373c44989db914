"""Read a judge's verdict on two answers, however the file spells it."""

import re

from .errors import AmbiguityError, RowError
from .values import as_number

Scores = tuple[float, float]
"""A score for each of the two answers. The higher score wins."""

_FIRST_WINS: Scores = (1, 0)
_SECOND_WINS: Scores = (0, 1)
_TIE: Scores = (0, 0)

_TIE_WORDS = re.compile(r"(.*_)?(tie|both|draw|equal|same|neither).*")
_POSITION_WORDS = {"first": _FIRST_WINS, "left": _FIRST_WINS, "second": _SECOND_WINS, "right": _SECOND_WINS}
# An answer's mark, with any word before it: `a`, `model_a`, `Response A`, `output1`.
_ANSWER_NAME = r"(?:[a-z]+[ _-]|[a-z]+(?=\d))*\(?([a-z]|\d+)\)?"
_WINNER = re.compile(rf"{_ANSWER_NAME}(?: (?:is better|wins))?")
_COMPARISON = re.compile(rf"{_ANSWER_NAME} *(>+|<+|=+|~=?|≈) *{_ANSWER_NAME}")


def score_answers(verdict: object, field: str, marks: tuple[str, str]) -> Scores:
    """Return the scores that a verdict gives to two answers.

    Args:
        verdict: The value of the verdict's column, such as `"A>B"`, `"model_b"`, `2` or `"tie"`.
        field: Our name for that column.
        marks: The letters or digits that the names of the two answers' columns end in.
    """
    if field == "overall_preference":  # HelpSteer's scale is negative where the first answer wins
        return 0, as_number(verdict, field)
    if field == "labels":  # SHP's label is 1 where the first answer wins
        marks = ("1", "0")

    text = str(verdict).strip(" \t\n[]").lower().removesuffix(".0")
    if _TIE_WORDS.fullmatch(text):
        return _TIE
    if text in _POSITION_WORDS:
        return _POSITION_WORDS[text]

    winner = ""
    if comparison := _COMPARISON.fullmatch(text):
        left, sign, right = comparison.groups()
        if {left, right} in ({"a", "b"}, set(marks)):
            if sign[0] not in "<>":
                return _TIE
            winner = left if sign[0] == ">" else right
    elif named := _WINNER.fullmatch(text):
        winner = named[1]

    if winner in (marks[0], "a"):
        return _FIRST_WINS
    if winner in (marks[1], "b"):
        return _SECOND_WINS
    if winner.isdigit() or text == "-1":
        raise AmbiguityError(
            f"is {text}, where {marks[0]} and {marks[1]} stand for the two answers. Which way do the labels count? "
            'If from 1, pass columns={"response_1": ..., "response_2": ..., "better_response_id": ...}; if from '
            '0, name "response_0" and "response_1"',
            field,
        )
    raise RowError(f"is {verdict!r:.40}; expected {marks[0]}, {marks[1]}, a comparison such as A>B, or tie", field)
