"""Find the main format of a file from its first records, and then the format of each record."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from ..records import Row
from ..terminal import get_logger
from .column_names import IDENTIFIER_COLUMN, column_key, is_index
from .columns import Overrides, list_columns
from .errors import AmbiguityError, DataError, RowError
from .fields import FieldReader, MappedRecord
from .formats import Format, list_formats

logger = get_logger(__name__)


class _Help(NamedTuple):
    """What the error says for a file in which no format is found."""

    usual_columns: str
    example_overrides: str


_HELP = {
    "sft": _Help(
        "text; messages; prompt + completion; question + answer; instruction + output; chosen + rejected",
        '{"text": ...} or columns={"question": ..., "answer": ...}',
    ),
    "preference": _Help(
        "chosen + rejected, with or without prompt",
        '{"prompt": ..., "chosen": ..., "rejected": ...}',
    ),
    "prompt": _Help(
        "prompt; question; instruction; messages; text",
        '{"prompt": ...}',
    ),
    "value": _Help(
        "prompt + completion + label; prompt + input + value; chosen + rejected",
        '{"prompt": ..., "completion": ..., "label": ...}',
    ),
    "stepwise": _Help(
        "prompt + completions + labels; problem + steps + label",
        '{"prompt": ..., "completions": ..., "labels": ...}',
    ),
    "spans": _Help(
        "prompt + completion + spans; text + spans",
        '{"prompt": ..., "completion": ..., "spans": ...}',
    ),
}

KINDS = tuple(_HELP)
"""The kinds of row that `load_rows` can give."""

_PROMPT_FIELDS = {"prompt", "question", "input", "messages"}
# Beside one of these fields, a lone column of text is a part of some other format, and not plain text.
_STRUCTURED_FIELDS = {"messages", "chosen", "rejected", "completions", "instances", "ground_truth", "reward_model"}
_NUMERIC_TEXT = re.compile(r"[\d\s.,+-]*")
_MAX_LISTED_COLUMNS = 40


class Detector:
    """Knows how to read the records of one file.

    Args:
        sample: The file's first records.
        kind: The kind of rows that is being loaded.
        overrides: The user's `columns=`.
        where: The file and line of the first record, for errors.

    Attributes:
        field_reader: Turns each of the file's records into fields.
        main_format: The format that most of the sample has.

    Raises:
        DataError: If no format fits, if `overrides` name a column that the file lacks, or if the file is ambiguous.
    """

    def __init__(self, sample: Sequence[Row], kind: str, overrides: Overrides, where: str) -> None:
        self._columns = list_columns(sample)
        self._listed_columns = ", ".join(map(repr, self._columns[:_MAX_LISTED_COLUMNS])) or "none"
        self._check_overrides(overrides, where)
        try:
            self.field_reader = FieldReader(sample, kind, overrides)
        except AmbiguityError as error:
            raise DataError(f"{where}: {error}.") from None

        formats = list_formats(kind)
        main_format = self._find_main_format(sample, formats)
        if main_format is None and kind in ("sft", "prompt") and (column := self._find_only_text_column(sample)):
            logger.warning("%s: the one column of text, %r, is read as plain text.", where, column)
            self.field_reader = FieldReader(sample, kind, {**overrides, "text": column})
            main_format = self._find_main_format(sample, formats)
        if main_format is None:
            raise DataError(
                f"{where}: cannot tell which columns hold {kind} data. The columns are {self._listed_columns}; "
                f"expected {_HELP[kind].usual_columns}. Name them with columns={_HELP[kind].example_overrides}."
            )

        self.main_format = main_format
        self._formats = [format for format in formats if format is main_format or not format.only_as_main]
        # Most records of a file have the same fields, so the formats that could fit them are looked up once.
        self._possible_formats = lru_cache(maxsize=256)(self._find_possible_formats)

    def detect(self, record: MappedRecord) -> Format:
        """Return the format of one record.

        Formats may share a file. But a record that has only a part of the main format is broken, even if what is left
        of it would fit a simpler format.
        """
        fields = record.fields
        format = next((format for format in self._possible_formats(tuple(fields)) if format.fits(fields)), None)
        if format is None or (format is not self.main_format and self._is_broken_main_record(fields, format)):
            raise self._explain_mismatch(fields)
        if record.mapping.ambiguous:
            # Beside a prompt, the question is not read, so it does not matter which column holds the question.
            used_fields = format.fields - {"question"} if "prompt" in fields else format.fields
            record.mapping.check_unambiguous(used_fields, record.columns)
        return format

    def _find_possible_formats(self, present_fields: tuple[str, ...]) -> list[Format]:
        return [format for format in self._formats if not format.missing(present_fields)]

    def _is_broken_main_record(self, fields: Row, format: Format) -> bool:
        """Return whether the record fits `format` only because it lacks a field of the main format."""
        is_more_specific = self._formats.index(format) < self._formats.index(self.main_format)
        if is_more_specific or not self.main_format.missing(fields):
            return False
        used_fields = set(format.fields)
        if used_fields & _PROMPT_FIELDS:  # a reader that takes one of these joins the others to it
            used_fields |= _PROMPT_FIELDS
        return bool((self.main_format.fields & fields.keys()) - used_fields)

    def _explain_mismatch(self, fields: Row) -> RowError:
        if missing := self.main_format.missing(fields):
            need = missing[0]
            fault = "is missing, null or empty"
        else:
            need = self.main_format.needs[0]
            fault = f"is not in the form of {self.main_format.name}"
        alternatives = need.split("|")
        columns = self.field_reader.file_mapping.fields
        column = next((columns[field] for field in alternatives if field in columns), alternatives[0])
        return RowError(f'"{column}" {fault} (the columns are {self._listed_columns}; columns= names others)')

    def _check_overrides(self, overrides: Overrides, where: str) -> None:
        keys = set(map(column_key, self._columns))
        for field, column in overrides.items():
            if column is not None and column_key(column) not in keys:
                raise DataError(
                    f"{where}: columns= looks for {field!r} in {column!r}, but the columns are {self._listed_columns}. "
                    "columns= maps our names to the file's. "
                    'For one source of several, write {"path": ..., "columns": ...}.'
                )

    def _find_main_format(self, sample: Sequence[Row], formats: list[Format]) -> Format | None:
        """Return the first format that at least half of the records with its fields are in."""
        records = []
        for record in sample:
            with suppress(RowError):  # a bad record is reported when the loader comes to it
                records.append(self.field_reader.read(record))
        fields_with_columns = {field for record in records for field in record.mapping.fields}

        fallback = None
        for format in formats:
            votes = [_fits(format, record.fields) for record in records if not format.missing(record.fields)]
            if votes and sum(votes) >= len(votes) / 2:
                return format
            # The format's columns are there, but they are null in every record so far.
            if not votes and format.accepts is None and not format.missing(fields_with_columns):
                fallback = fallback or format
        return fallback

    def _find_only_text_column(self, sample: Sequence[Row]) -> str | None:
        """Return the column of a flat file in which all the other columns are numbers or identifiers."""
        is_nested = any(isinstance(value, list | dict) for record in sample for value in record.values())
        if is_nested or not _STRUCTURED_FIELDS.isdisjoint(self.field_reader.file_mapping.fields):
            return None
        text_columns = []
        for column in self._columns:
            is_identifier = is_index(column) or IDENTIFIER_COLUMN.fullmatch(column_key(column))
            values = [record.get(column) for record in sample]
            has_text = any(isinstance(value, str) and not _NUMERIC_TEXT.fullmatch(value) for value in values)
            if has_text and not is_identifier:
                text_columns.append(column)
        return text_columns[0] if len(text_columns) == 1 else None


def _fits(format: Format, fields: Row) -> bool:
    try:
        return format.fits(fields)
    except RowError:
        return False
