"""Work out how a file labels the steps of its solutions, and restate those labels in one way.

Files differ in how they say that no step is wrong (-1, null, `N/A`), in whether they count steps from 0 or from 1,
and in the number for a wrong step (0 or -1). One row cannot show a file's convention, so its first records decide.
"""

import re
from collections.abc import Sequence
from contextlib import suppress

from ..records import Row
from .column_names import column_key
from .columns import ColumnMapping, Overrides, list_columns
from .errors import AmbiguityError, RowError
from .values import as_list, as_number, is_null, parse_cell

NO_MISTAKE = -1
"""The index of the first wrong step, in a solution that has none."""

_FAULT = "(mistake|error|wrong|incorrect|bad)"
_PLACE = "(step|index|idx|id|number|position|location)"
_MISTAKE_COLUMN = re.compile(rf"(.*_)?(first_{_FAULT}(_{_PLACE})*|{_FAULT}(_{_PLACE})+|{_FAULT}_(steps|indices))")
_NO_MISTAKE_WORDS = ("", "n/a", "na", "none", "null", "nan")


class StepLabelReader:
    """Restates the step labels of one file's records.

    Args:
        sample: The file's first records.
        overrides: The user's `columns=`.

    Attributes:
        overrides: The columns that were found for the steps and for the first wrong step, by our names.

    Raises:
        AmbiguityError: If the file could count its steps from 0 or from 1.
    """

    def __init__(self, sample: Sequence[Row], overrides: Overrides) -> None:
        columns = list_columns(sample)
        mapping = ColumnMapping(columns, overrides)
        self.overrides: dict[str, str] = {}
        self._mistake_column = None if "labels" in mapping.given else _find_mistake_column(sample, mapping, columns)

        steps_column = mapping.fields.get("completions")
        if steps_column is None and self._mistake_column:
            others = [name for name in columns if name != self._mistake_column]
            steps_column = next((name for name in others if column_key(name).endswith("_steps")), None)
        if steps_column is None:
            self._mistake_column = None

        self._first_step = 0
        if steps_column and self._mistake_column:
            self.overrides = {"completions": steps_column, "label": self._mistake_column}
            if "mistake_number" in mapping.given:
                self._first_step = 1
            elif not mapping.given & {"label", "mistake_index"}:
                self._first_step = _infer_first_step(sample, self._mistake_column, steps_column)

        label_column = mapping.fields.get("label", "")
        indices = [_number_or_none(record.get(label_column)) for record in sample]
        # The file gives the index of the first wrong step under a name that does not say so, and never writes -1.
        self._null_label_is_unclear = NO_MISTAKE not in indices and any(
            type(index) in (int, float) for index in indices
        )
        self._label_column = label_column

        ratings = set()
        for record in sample:
            with suppress(RowError):
                ratings |= set(map(_number_or_none, as_list(record.get(mapping.fields.get("labels", "")), "labels")))
        self._labels_are_signs = ratings - {None} in ({-1, 1}, {-1})

    def restate(self, fields: Row) -> Row:
        """Return `fields` with `label` as an index from 0 or `NO_MISTAKE`, and with signs as truth values."""
        if "completions" not in fields:
            return fields
        if "labels" in fields:
            return fields | {"labels": self._truth_values(fields["labels"])} if self._labels_are_signs else fields
        if self._mistake_column:
            return fields | {"label": self._mistake_index(_earliest(fields.get("label")))}
        if "label" not in fields and self._null_label_is_unclear:
            raise AmbiguityError(
                "is null. If null means that no step is wrong, pass "
                f'columns={{"mistake_index": "{self._label_column}"}}; if the row was not judged, remove the row',
                self._label_column,
            )
        return fields

    def _mistake_index(self, value: object) -> object:
        if _means_no_mistake(value):
            return NO_MISTAKE
        if self._first_step == 0:
            return value
        number = as_number(value, "label")
        return number - 1 if number > 0 else NO_MISTAKE

    @staticmethod
    def _truth_values(labels: object) -> list[bool | None]:
        signs = [None if is_null(label) else as_number(label, "labels") for label in as_list(labels, "labels")]
        if not set(signs) <= {-1, 1, None}:
            raise AmbiguityError("has other labels than the 1 and -1 of earlier rows. Write true and false", "labels")
        return [None if sign is None else sign == 1 for sign in signs]


def _find_mistake_column(sample: Sequence[Row], mapping: ColumnMapping, columns: list[str]) -> str | None:
    """Return the column whose name says, or of which the user says, that it holds the first wrong step."""
    for field in ("mistake_index", "mistake_number"):
        if field in mapping.given:
            return mapping.fields[field]
    if "label" in mapping.given:
        columns = [mapping.fields["label"]]
    for column in columns:
        if _MISTAKE_COLUMN.fullmatch(column_key(column)):
            values = [_earliest(record.get(column)) for record in sample]
            values = [value for value in values if not _means_no_mistake(value)]
            if not values or any(_number_or_none(value) is not None for value in values):
                return column
    return None


def _infer_first_step(sample: Sequence[Row], mistake_column: str, steps_column: str) -> int:
    """Return the number that the file gives to a solution's first step."""
    if column_key(mistake_column).endswith(("index", "idx", "indices")):
        return 0
    numbers = []
    names_last_step_from_1 = False
    for record in sample:
        number = _number_or_none(_earliest(record.get(mistake_column)))
        numbers.append(NO_MISTAKE if number is None else number)
        with suppress(RowError):
            names_last_step_from_1 |= number == len(as_list(record.get(steps_column), steps_column))

    if names_last_step_from_1 and 0 not in numbers:
        return 1
    # In a file that has no other way to say so, 0 might mean that no step is wrong.
    if not names_last_step_from_1 and NO_MISTAKE in numbers and (0 in numbers or max(numbers) == NO_MISTAKE):
        return 0
    raise AmbiguityError(
        f'"{mistake_column}" could count the steps from 0 or from 1. Pass columns={{"mistake_index": '
        f'"{mistake_column}"}} if from 0, or columns={{"mistake_number": "{mistake_column}"}} if from 1'
    )


def _earliest(value: object) -> object:
    """Return the first of a list of wrong steps, None for an empty list, and any other value as it is."""
    with suppress(RowError):
        steps = parse_cell(value, "label")
        if isinstance(steps, list) and all(type(step) is int for step in steps):
            return min(steps, default=None)
    return value


def _means_no_mistake(value: object) -> bool:
    return is_null(value) or (isinstance(value, str) and value.strip().lower() in _NO_MISTAKE_WORDS)


def _number_or_none(value: object) -> bool | int | float | None:
    try:
        return as_number(value, "label")
    except RowError:
        return None
