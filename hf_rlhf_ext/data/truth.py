"""Decide which column holds a prompt's right answer, and ask where the columns that could hold it disagree."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from ..records import Row
from .column_names import TRUTH_COLUMNS, column_key
from .columns import ColumnMapping
from .errors import AmbiguityError
from .values import as_object, is_null

# These names say outright that their column is the right answer.
_DECLARED = ("ground_truth", "gold_answer")
# These names are as common for a model's answer as for the right one.
_MAY_BE_A_MODELS = ("answer", "final_answer", "solution")

_BAD_MARK = re.compile(
    r"-?0([.,]0+)?(e[-+]?\d+)?|-1([.,]0+)?(e[-+]?0+)?|false|bad|fail(ed|ure)?|incorrect|wrong|rejected"
)
_GOOD_MARK = re.compile(r"1([.,]0+)?(e[-+]?0+)?|true|good|pass(ed)?|success|correct|right|chosen")
_NUMBER = re.compile(r"[+-]?(\d{1,3}(,\d{3})+|\d+)(\.\d+)?", re.ASCII)
_WRAPPED = re.compile(r"\\boxed\{(.*)\}|\$(.*)\$|\((\w)\)|\$(\d.*)|(.*)\.", re.DOTALL)


class Candidate(NamedTuple):
    """A value that could be a row's right answer."""

    column: str
    value: Any
    is_named: bool = False  # the user named the column in `columns=`


class TruthFinder:
    """Lists the candidates for the right answer in the records of one file.

    Args:
        sample: The file's first records, which show what the file keeps in each column.
        kind: The kind of rows that is being loaded.
    """

    def __init__(self, sample: Sequence[Row], kind: str) -> None:
        self._kind = kind
        self._worked_columns: set[str] = set()  # they hold the way to the answer
        self._overruled_columns: set[str] = set()  # they differ from a declared answer, so they hold a model's
        for record in sample:
            filled = {name: value for name, value in record.items() if not _is_blank(value)}
            declared = [value for name, value in filled.items() if column_key(name) in _DECLARED]
            for name, value in filled.items():
                key = column_key(name)
                if key == "solution" and _is_prose(value, words=3):
                    self._worked_columns.add(name)
                if key in _MAY_BE_A_MODELS and declared and not _agree(declared[0], value):
                    self._overruled_columns.add(name)

    def candidates(self, record: Row, fields: Row, mapping: ColumnMapping) -> list[Candidate]:
        """Return the values of `record` that could be its right answer, the likeliest first."""
        for field in ("ground_truth", "response") if self._kind == "sft" else ("ground_truth",):
            if field in mapping.given and field in fields:
                return [Candidate(mapping.fields[field], fields[field], is_named=True)]

        columns = mapping.truth_columns
        found = {key: Candidate(name, record[name]) for key, name in columns.items() if not _is_blank(record[name])}
        declared = [found[key] for key in _DECLARED if key in found]
        others = [found[key] for key in TRUTH_COLUMNS if key in found]
        if self._kind == "prompt":
            nested = _nested_answers(fields)
            if "ground_truth" in found or nested:
                return (declared + nested)[:1]
            if declared:
                others = [each for each in others if column_key(each.column) not in _MAY_BE_A_MODELS]
            others = [candidate for candidate in others if candidate.column not in self._overruled_columns]

        # A worked solution counts only where the row has no final answer.
        others = [candidate for candidate in others if candidate.column not in self._worked_columns] or others
        candidates = declared + others
        # A column with a vaguer name, such as `label`, is never taken for the answer, but it can dispute the answer.
        for key, candidate in found.items():
            is_vague = key not in _DECLARED and key not in TRUTH_COLUMNS
            if is_vague and candidates and _are_comparable(candidates[0].value, candidate.value):
                candidates.append(candidate)
        return candidates


def _are_comparable(answer: object, value: object) -> bool:
    """Return whether `value` could be another answer to the same question, and not a mark, a class or a topic."""
    if isinstance(value, list) and value:
        value = value[0]
    if isinstance(value, dict | list) or _is_mark(value) or _is_prose(answer, words=6) or _is_prose(value, words=6):
        return False
    return type(_normalised(answer)) is type(_normalised(value))


def _nested_answers(fields: Row) -> list[Candidate]:
    """Return the answers that verl and InternBootcamp keep inside an object."""
    nested = []
    if "reward_model" in fields:
        nested.append(Candidate("reward_model", as_object(fields["reward_model"], "reward_model").get("ground_truth")))
    if isinstance(metadata := fields.get("metadata"), dict):
        nested += [Candidate("metadata", metadata.get(key)) for key in ("gold_answer", "ground_truth")]
    return [candidate for candidate in nested if candidate.value is not None]


def choose_truth(fields: Row) -> Any:
    """Return a prompt row's right answer, or None if the row has none.

    Raises:
        AmbiguityError: If the candidates disagree, or if the row marks its only candidate as wrong.
    """
    if not fields.get("truths"):
        return None
    best, *rivals = fields["truths"]
    for rival in rivals:
        if _leads_to(best.value, rival.value):
            best = rival
        elif not _agree(best.value, rival.value):
            raise disagreement(best, rival, "ground_truth")

    # Beside another answer, such as a model's `response`, the mark is about that answer.
    has_other_answer = rivals or "prediction" in fields or "completion" in fields
    has_other_answer = has_other_answer or fields.get("response", best.value) != best.value
    may_be_a_models = not best.is_named and column_key(best.column) in _MAY_BE_A_MODELS
    if may_be_a_models and not has_other_answer and is_marked_bad(fields):
        raise AmbiguityError(
            f'the row is marked as wrong, so "{best.column}" may hold a model\'s answer and not the right one. Pass '
            f'columns={{"ground_truth": "{best.column}"}} if it is the right one, or columns={{"ground_truth": None}}'
        )
    return best.value


def check_trained_answer(answer: object, fields: Row) -> None:
    """Ask which column to train on if a bare `answer` is contradicted by another column that could be the truth."""
    bare = [candidate for candidate in fields.get("truths", ()) if not _is_prose(candidate.value, words=6)]
    for trained in bare:
        if column_key(trained.column) == "answer" and str(trained.value) == answer:
            for rival in bare:
                if not isinstance(rival.value, dict) and not _agree(trained.value, rival.value):
                    raise disagreement(trained, rival, "response")


def disagreement(first: Candidate, second: Candidate, field: str) -> AmbiguityError:
    """Build the error that asks which of two columns holds `field`."""
    return AmbiguityError(
        f'"{first.column}" is {first.value!r:.40} but "{second.column}" is {second.value!r:.40}, and either could be '
        f'the right answer. Pass columns={{"{field}": "{first.column}"}} or columns={{"{field}": "{second.column}"}}'
    )


def is_marked_bad(fields: Row) -> bool:
    """Return whether the row's outcome or label says that its answer is wrong."""
    marks = [fields.get("outcome")]
    if "choices" not in fields:  # beside options, a label of 0 names the first option
        marks.append(fields.get("label"))
    return any(_BAD_MARK.fullmatch(str(mark).strip().lower()) for mark in marks)


def _is_mark(value: object) -> bool:
    word = str(value).strip().lower()
    return bool(_BAD_MARK.fullmatch(word) or _GOOD_MARK.fullmatch(word))


def _is_blank(value: object) -> bool:
    return is_null(value) or (isinstance(value, str) and not value.strip())


def _is_prose(value: object, *, words: int) -> bool:
    text = str(value)
    return len(text) > 60 or len(text.split()) >= words


def _agree(first: object, second: object) -> bool:
    """Return whether two values state the same answer. A list may hold several spellings that are accepted."""
    if _normalised(first) == _normalised(second):
        return True
    for one, other in ((first, second), (second, first)):
        if isinstance(one, list) and _normalised(other) in map(_normalised, one):
            return True
        if _leads_to(one, other):
            return True
    return False


def _leads_to(worked: object, final: object) -> bool:
    """Return whether `worked` is a solution that states the short answer `final`."""
    if not isinstance(worked, str) or _is_prose(final, words=6):
        return False
    answer = re.escape(str(final).strip())
    if _is_prose(worked, words=6):
        return bool(re.search(rf"(?<![\w./-]){answer}(?![\w/]|\.\d)", worked))
    return bool(re.search(rf"(=|: |#|\bis )\s*{answer}\.?\s*$", worked))


def _normalised(value: object) -> object:
    """Return an answer without the differences that spelling makes: case, spaces, `\\boxed{}`, `1,000.0`."""
    text = " ".join(str(value).split()).casefold()
    for _ in range(3):  # as in "$\boxed{4}$."
        if wrapped := _WRAPPED.fullmatch(text):
            text = wrapped[wrapped.lastindex or 0]
    return Decimal(text.replace(",", "")) if _NUMBER.fullmatch(text) else text
