"""Match the columns of a record with our fields, by the names in `column_names.py` and by the user's `columns=`."""

from collections.abc import Container, Iterable, Mapping

from ..records import Row
from .column_names import (
    ALIASES,
    ANSWER_MARKS,
    ANSWER_STEMS,
    CHOSEN_AND_REJECTED_COLUMNS,
    CONTEXT_COLUMNS,
    FIELDS,
    FIRST_MATCH_FIELDS,
    KNOWN_COLUMNS,
    OPTION_COLUMN,
    QUESTION_AND_RESPONSE_COLUMNS,
    SCORE_STEMS,
    TRUTH_COLUMNS,
    TRUTH_LIKE_COLUMN,
    UNALIASED_FIELDS,
    VERDICT_COLUMNS,
    VERDICT_FIELDS,
    column_key,
)
from .errors import AmbiguityError, DataError

Overrides = Mapping[str, str | None]
"""The user's `columns=`: from a field to the column that holds it, or to None if no column is to be read as it."""

# If the user names a column for the field on the left, the fields on the right are not read.
_DISPLACED_FIELDS = {
    "text": ("messages", "prompt", "question", "input", "chosen", "segments", "parent_id", "message_id"),
    "messages": ("prompt", "question"),
    "prompt": ("messages", "question"),
    "question": ("messages", "prompt"),
    "completion": ("messages", "response", "chosen", "instances"),
    "response": ("messages", "completion", "chosen", "instances"),
}
_PROMPT_FIELDS = ("prompt", "question", "input", "messages", "text", "chosen_prompt")
_COMPARED_ANSWER_FIELDS = {field for fields in VERDICT_FIELDS for field in (fields.first, fields.second)}


class ColumnMapping:
    """Says which column holds each field, for the records that have one set of columns.

    Args:
        columns: The names of the record's columns.
        overrides: The user's `columns=`, after `resolve_overrides`.

    Attributes:
        fields: The column of each field that was found.
        given: The fields whose columns the overrides name.
        ambiguous: For each field that several columns could hold, those columns.
        contexts: The columns that stand before the question, such as a passage.
        options: The columns that hold one option each, in the order of their letters or numbers.
        truth_columns: The columns that could hold the right answer, by their `column_key`.
    """

    def __init__(self, columns: Iterable[str], overrides: Overrides) -> None:
        columns = list(columns)
        self._overrides = overrides
        given = _find_given_columns(columns, overrides)
        self.given = frozenset(given)

        # The columns that are left for matching by name, under their keys.
        self._free = {column_key(column): column for column in columns}
        self._free = {key: column for key, column in self._free.items() if column not in given.values()}

        self.fields: dict[str, str] = {}
        self.ambiguous: dict[str, list[str]] = {}
        self._match_names_and_aliases()
        self.fields = {field: column for field, column in self.fields.items() if overrides.get(field, column)} | given
        self._remove_displaced_fields()

        # The remaining fields are inferred from the other columns. A column that is mapped to None takes no part.
        self._free = {key: column for key, column in self._free.items() if overrides.get(key, column)}
        self._infer_pair()
        self._infer_compared_answers()
        self._infer_question()
        self._infer_first_matches()
        self.truth_columns = self._find_truth_columns()
        self.contexts = self._find_contexts()
        self.options = self._find_options()

    def check_unambiguous(self, used_fields: Container[str], record: Row) -> None:
        """Ask which column holds a field that is used, if its possible columns differ in `record`."""
        for field, columns in self.ambiguous.items():
            is_used = field in used_fields and field in self.fields
            if is_used and any(record[column] != record[columns[0]] for column in columns):
                choices = " or ".join(f'columns={{"{field}": "{column}"}}' for column in columns)
                raise AmbiguityError(f"the {field} could be in any of the columns {', '.join(columns)}; pass {choices}")

    def _match_names_and_aliases(self) -> None:
        for key, column in self._free.items():
            if key in UNALIASED_FIELDS or key in ALIASES:
                self.fields[key] = column
        for field in ALIASES:
            columns = self._alias_columns(field)
            if columns and field not in self.fields:
                self.fields[field] = columns[0]
                # Rival columns for the ground truth are compared by their values, in `truth.py`.
                if len(columns) > 1 and field not in self.given and field != "ground_truth":
                    self.ambiguous[field] = columns

    def _alias_columns(self, field: str) -> list[str]:
        keys = [alias for alias in ALIASES[field] if alias in self._free]
        if field == "response" and keys == ["solution", "answer"]:
            keys = ["solution"]  # a worked solution is a better target than its final answer
        if field == "response" and not keys:
            # Of several models' responses, such as `gpt4_response`, the first is the answer.
            keys = [key for key in self._free if key.endswith("_response") and key not in KNOWN_COLUMNS][:1]
        return [self._free[key] for key in keys]

    def _remove_displaced_fields(self) -> None:
        is_alpaca = "instruction" in self._free and "output" in self._free and "completion" not in self.fields
        if is_alpaca and "prompt" not in self.given:
            # In copies of Alpaca, `prompt` is the filled-in template, and often includes the answer.
            self.fields.pop("prompt", None)
        for field in self.given:
            for displaced in _DISPLACED_FIELDS.get(field, ()):
                if displaced not in self.given:
                    self.fields.pop(displaced, None)
        if "context" in self.given and "prompt" in self.fields:
            # A context stands before a question, while a prompt is raw text that takes no context.
            self.fields["question"] = self.fields.pop("prompt")

    def _take_first(self, field: str, *keys: str) -> None:
        """Give `field` the first of the columns `keys`, unless it has a column already or the user has ruled on it."""
        found = [key for key in keys if key in self._free]
        if found and field not in self.fields and field not in self._overrides:
            self.fields[field] = self._free[found[0]]

    def _infer_pair(self) -> None:
        for chosen, rejected in CHOSEN_AND_REJECTED_COLUMNS:
            if chosen in self._free and rejected in self._free:
                self._take_first("chosen", chosen)
                self._take_first("rejected", rejected)

    def _infer_compared_answers(self) -> None:
        """Find two columns such as `output_1` and `output_2`, and the verdict or the scores that compare them."""
        if "rejected" in self.fields:
            return
        for first, second, third in ANSWER_MARKS:
            found = self._find_two_answers(first, second, third)
            if not found and not {f"response_{first}", f"response_{second}"} <= self.given:
                continue
            for stem in SCORE_STEMS:
                if scores := self._marked_columns(stem, first, second):
                    found |= {"first_score": scores[0], "second_score": scores[1]}
                    break
            if verdicts := [key for key in VERDICT_COLUMNS if key in self._free]:
                found["winner"] = self._free[verdicts[0]]
            self.fields |= {field: column for field, column in found.items() if field not in self._overrides}
            return

    def _find_two_answers(self, first: str, second: str, third: str) -> dict[str, str]:
        if self.given & _COMPARED_ANSWER_FIELDS:
            return {}
        for stem in ANSWER_STEMS:
            answers = self._marked_columns(stem, first, second)
            has_more = self._marked_columns(stem, third) or (first == "1" and self._marked_columns(stem, "0"))
            if answers and not has_more:
                return {f"response_{first}": answers[0], f"response_{second}": answers[1]}
        return {}

    def _marked_columns(self, stem: str, *marks: str) -> list[str]:
        """Return the column `stem_mark` or `stemmark` for each of `marks`, or nothing if one of them is missing."""
        columns = [self._free.get(f"{stem}_{mark}") or self._free.get(f"{stem}{mark}", "") for mark in marks]
        return columns if all(columns) else []

    def _infer_question(self) -> None:
        """Look for the question under its rarer names, if no column is a prompt by a usual name."""
        if not self.fields.keys().isdisjoint(_PROMPT_FIELDS):
            return
        for question, response in QUESTION_AND_RESPONSE_COLUMNS:
            allowed_responses = (None, self._free.get("response"), self._free.get(response))
            if question in self._free and response in self._free and self.fields.get("response") in allowed_responses:
                self._take_first("question", question)
                self._take_first("response", response)

        compares_answers = any(each.first in self._free or each.first in self.fields for each in VERDICT_FIELDS)
        if "chosen" in self.fields or compares_answers:
            self._take_first("question", "context")  # HelpSteer
            if "human_ref_a" in self._free:
                self._take_first("question", "history")  # SHP

        # A column that has become the question must not also stand before the question.
        for field in ("context", "history"):
            if self.fields.get(field) == self.fields.get("question"):
                self.fields.pop(field, None)

    def _infer_first_matches(self) -> None:
        if "rejected" in self.fields:
            self._take_first("chosen", "response")

        truth_is_answer = self.fields.get("ground_truth", "") == self._free.get("answer")
        if truth_is_answer and "reward_model" in self.fields and "ground_truth" not in self._overrides:
            # verl reads the truth inside `reward_model`, whatever the source dataset left beside it.
            del self.fields["ground_truth"]

        for field, keys in FIRST_MATCH_FIELDS.items():
            # The user's word on `label` also covers an outcome: `columns={"label": None}` keeps every row.
            if field != "outcome" or "label" not in self._overrides:
                self._take_first(field, *keys)

    def _find_truth_columns(self) -> dict[str, str]:
        if "ground_truth" in self._overrides:
            return {}
        keys = [key for key in self._free if key in TRUTH_COLUMNS or TRUTH_LIKE_COLUMN.fullmatch(key)]
        return {key: self._free[key] for key in keys}

    def _find_contexts(self) -> list[str]:
        if "question" not in self.fields or "context" in self._overrides:
            return []
        if self.fields["question"] == self._free.get("context"):
            return []
        return [
            column
            for key, column in self._free.items()
            if key == "context" or (key in CONTEXT_COLUMNS and column not in self.fields.values())
        ]

    def _find_options(self) -> list[str]:
        if "question" not in self.fields or "choices" in self.fields or "choices" in self._overrides:
            return []
        unclaimed = [key for key, column in self._free.items() if column not in self.fields.values()]
        keys = sorted(key for key in unclaimed if OPTION_COLUMN.fullmatch(key))
        # Options share a stem, and their letters or numbers start where a series starts.
        stems = {key[:-1] for key in keys}
        first_marks = "".join(key[-1] for key in keys[:2])
        if len(stems) != 1 or first_marks not in ("ab", "01", "12"):
            return []
        return [self._free[key] for key in keys]


def _find_given_columns(columns: list[str], overrides: Overrides) -> dict[str, str]:
    """Return the column of each field that the user named. An exact name wins over one that differs in case."""
    by_key = {column_key(column): column for column in columns}
    given = {}
    for field, name in overrides.items():
        if name is None:
            continue
        if name in columns:
            given[field] = name
        elif column_key(name) in by_key:
            given[field] = by_key[column_key(name)]
    return given


def resolve_overrides(columns: Overrides | None, kind: str) -> Overrides:
    """Check the user's `columns=`, and replace each key that is an alias with the name of its field."""
    if not isinstance(columns, Mapping | None):
        raise DataError(f'columns={columns!r} is not a dict from our names to the file\'s, like {{"prompt": "query"}}.')
    overrides = {}
    for name, column in (columns or {}).items():
        key = column_key(name)
        if kind == "prompt" and name == "answer":
            key = "ground_truth"  # prompt rows have no response, so their answer is the truth
        elif key in ("response1", "response2"):
            key = f"response_{key[-1]}"
        # Any column may be mapped to None, to say that it is left out on purpose.
        if key not in KNOWN_COLUMNS and column is not None:
            raise DataError(
                f"columns= maps our names to the file's, and {name!r} is not one of ours: {', '.join(sorted(FIELDS))}."
            )
        field = next((field for field, aliases in ALIASES.items() if key in aliases), key)
        overrides[field] = column
    return overrides


def list_columns(records: Iterable[Row]) -> list[str]:
    """Return the columns that any of `records` has, in the order in which they first appear."""
    return list(dict.fromkeys(column for record in records for column in record))
