"""Convert the records of a source into rows, and account for every record that gives none."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice

from ..records import Row
from ..terminal import get_logger
from .columns import Overrides
from .detection import Detector
from .errors import AmbiguityError, DataError, Dropped, RowError, counted
from .examples import Example
from .files import Record
from .rows import extra_columns, write_rows
from .sources import Part
from .storage import RowStore
from .trees import Forest
from .unread import UnreadColumnFinder
from .vendors import unnest_request

logger = get_logger(__name__)

# The sample, from which a file's format is detected, ends at whichever of these comes first.
_SAMPLE_RECORDS = 200
_SAMPLE_CHARACTERS = 2**25
_COMMON_FAULT_RATE = 0.05

_GLUED_NOTICE = "the completion follows the prompt with no space between; for questions and answers, pass as_chat=True"
_SKIP_ADVICE = 'Fix the row, or pass on_error="skip" to leave such rows out.'
_COMMAND_LINE_ADVICE = 'On a command line, write the source as JSON: {"path": "FILE", "columns": {...}}.'


@dataclass
class SourceReport:
    """What became of the records of one source.

    Attributes:
        name: The source's path or id.
        formats: The number of records that were read in each format.
        dropped: The number of well-formed rows that had nothing to learn from, by the reason.
        skipped: The number of bad rows that `on_error="skip"` left out.
        first_fault: The place and the fault of the first skipped row.
        row_notices: The number of kept rows that each notice applies to.
        unread_columns: For each column that looks like a part of the example and is not read, its notice.
        rows: The number of rows that the source gave.
    """

    name: str
    formats: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    skipped: int = 0
    first_fault: str = ""
    row_notices: Counter[str] = field(default_factory=Counter)
    unread_columns: dict[str, str] = field(default_factory=dict)
    rows: int = 0

    @property
    def notes(self) -> list[str]:
        """The notices about the rows that were kept."""
        about_columns = dict.fromkeys(self.unread_columns.values())  # several columns may share a notice
        about_rows = [f"in {counted(count)} {notice}" for notice, count in self.row_notices.items()]
        return [*about_columns, *about_rows]

    def add_unread_columns(self, columns: list[str], format_name: str) -> None:
        """Write one notice for those of `columns` that have none yet."""
        if new_columns := [column for column in columns if column not in self.unread_columns]:
            notice = (
                f"it is read as {format_name}, which leaves {', '.join(map(repr, new_columns))} out of the text; "
                "columns= can name a question, context, input or answer"
            )
            self.unread_columns |= dict.fromkeys(new_columns, notice)

    def log(self) -> None:
        """Log a warning for each count and notice."""
        for reason, count in self.dropped.items():
            logger.warning("%s: dropped %s (%s).", self.name, counted(count), reason)
        if self.skipped:
            skipped = counted(self.skipped, "bad row")
            logger.warning("%s: skipped %s. The first: %s.", self.name, skipped, self.first_fault)
        for note in self.notes:
            logger.warning("%s: %s.", self.name, note)

    def explain_no_rows(self) -> str:
        """Return why the source gave no rows."""
        causes = [f"{counted(count)} dropped ({reason})" for reason, count in self.dropped.items()]
        if self.skipped:
            causes.append(f"{counted(self.skipped)} skipped ({self.first_fault})")
        return "; ".join(causes) or "none of its records is of use"


class Converter:
    """Adds the rows of one source after another to a store.

    Args:
        store: Where the rows go.
        kind: The kind of rows to write.
        as_chat: True for messages, False for raw text, and None for whichever suits each format.
        skip_errors: Count bad rows and leave them out, instead of raising an error at the first.

    Attributes:
        prompt_types: Which of `str` and `list` the prompts so far have had.
    """

    def __init__(self, store: RowStore, kind: str, as_chat: bool | None, *, skip_errors: bool) -> None:
        self._store = store
        self._kind = kind
        self._as_chat = as_chat
        self._skip_errors = skip_errors
        self.prompt_types: set[type] = set()

    def convert(self, name: str, parts: Iterable[Part], overrides: Overrides) -> SourceReport:
        """Add the rows of the source `name`, and log and return its report. A source with no rows is an error."""
        report = SourceReport(name)
        forest = Forest()
        for part in parts:
            self._convert_part(part, overrides, forest, report)

        for where, example in forest.examples(self._kind):
            try:
                if isinstance(example, RowError):
                    raise example
                self._store_rows(self._write_rows([example], {}, report), {}, report)
            except RowError as error:
                self._skip_or_raise(error, where, report)
        report.dropped += forest.dropped

        report.log()
        if not report.rows:
            raise DataError(f"{name} gives no {self._kind} rows: {report.explain_no_rows()}.")
        return report

    def _convert_part(self, part: Part, overrides: Overrides, forest: Forest, report: SourceReport) -> None:
        records = _unnest_requests(part.records)
        sample = _take_sample(records)
        if not sample:
            self._skip_or_raise(RowError("the data is empty, with no rows"), part.name, report, advice="")
            return
        detector = self._build_detector(part.name, sample, overrides, report)
        unread = UnreadColumnFinder(self._kind, overrides, thorough_records=_SAMPLE_RECORDS)

        remaining = chain(sample, records)
        for index, (line, columns) in enumerate(remaining):
            where = f"{part.name}, {line}"
            if isinstance(columns, RowError):
                self._skip_or_raise(columns, where, report)
                continue
            column_names: Mapping[str, str] = {}
            try:
                record = detector.field_reader.read(columns)
                column_names = record.mapping.fields
                format = detector.detect(record)
                report.formats[format.name] += 1
                if format.read is None:
                    forest.add(record.fields, where)
                    continue
                extras = extra_columns(record.columns, record.fields, record.mapping, format.fields, self._kind)
                examples = list(format.read(record.fields))
                if rows := self._write_rows(examples, record.fields, report):
                    self._store_rows(rows, extras, report)
                    report.add_unread_columns(unread.in_record(index, record, format, examples), format.name)
            except Dropped as reason:
                report.dropped[str(reason)] += 1
            except RowError as error:
                # Choosing the advice uses up records, which is harmless only where the error ends the load.
                advice = "" if self._skip_errors else self._choose_advice(error, remaining, detector)
                self._skip_or_raise(error, where, report, advice=advice, column_names=column_names)
        report.add_unread_columns(unread.in_file(), detector.main_format.name)

    def _build_detector(self, name: str, sample: list[Record], overrides: Overrides, report: SourceReport) -> Detector:
        readable = [(line, columns) for line, columns in sample if not isinstance(columns, RowError)]
        first_line, first = sample[0]
        if not readable:
            raise DataError(f"{name}, {first_line}: {first}. None of its first rows can be read.")
        if isinstance(first, RowError) and not self._skip_errors:
            # A broken first record is a likelier cause of trouble than the columns are, so it is reported first.
            self._skip_or_raise(first, f"{name}, {first_line}", report)
        return Detector([columns for _, columns in readable], self._kind, overrides, f"{name}, {readable[0][0]}")

    def _write_rows(self, examples: list[Example], fields: Row, report: SourceReport) -> list[Row]:
        """Return the rows of one record. An answer that is in several of the record's pairs gives its row once."""
        rows: list[Row] = []
        for example in examples:
            try:
                for row in write_rows(example, fields, self._kind, self._as_chat, report.row_notices):
                    if example.rejected is None or row not in rows:
                        rows.append(row)
            except Dropped as reason:
                report.dropped[str(reason)] += 1
        return rows

    def _store_rows(self, rows: list[Row], extras: Row, report: SourceReport) -> None:
        for row in rows:
            self._store.add(row | {column: value for column, value in extras.items() if column not in row})
            report.rows += 1
            if "prompt" in row:
                self.prompt_types.add(type(row["prompt"]))
                if self._as_chat is None and _is_glued(row):
                    report.row_notices[_GLUED_NOTICE] += 1

    def _skip_or_raise(
        self,
        error: RowError,
        where: str,
        report: SourceReport,
        *,
        advice: str = _SKIP_ADVICE,
        column_names: Mapping[str, str] | None = None,
    ) -> None:
        """Count a bad row if bad rows are skipped, and otherwise raise its error with its place and with `advice`.

        Args:
            column_names: The column of each field, so that the message uses the file's own names.
        """
        cause = error.cause
        if error.field:
            cause = f'"{(column_names or {}).get(error.field, error.field)}" {cause}'
        if isinstance(error, AmbiguityError):
            advice = _COMMAND_LINE_ADVICE if "columns=" in cause else ""
        if isinstance(error, AmbiguityError) or not self._skip_errors:
            raise DataError(f"{where}: {cause}.\n{advice}".rstrip()) from None
        report.skipped += 1
        report.first_fault = report.first_fault or f"{where}: {cause}"

    def _choose_advice(self, error: RowError, following: Iterator[Record], detector: Detector) -> str:
        """Advise skipping a stray fault only. A fault that many rows share may be what marks one class of rows."""
        examined = 1
        with_this_fault = 1
        with suppress(DataError):  # the file may be unreadable further on
            for _, columns in islice(following, _SAMPLE_RECORDS - 1):
                examined += 1
                other = None if isinstance(columns, RowError) else self._find_fault(columns, detector)
                if other is not None and _fault_pattern(other) == _fault_pattern(error):
                    with_this_fault += 1
        if with_this_fault < max(2, _COMMON_FAULT_RATE * examined):
            return _SKIP_ADVICE
        return (
            f"This fault is in {with_this_fault} of the {examined} rows from this one on, so leaving them out could "
            "lose a whole class of rows. Fix the rows, or name other columns with columns=."
        )

    def _find_fault(self, columns: Row, detector: Detector) -> RowError | None:
        """Convert a record without storing or counting anything, and return its error if it has one."""
        try:
            record = detector.field_reader.read(columns)
            if read := detector.detect(record).read:
                self._write_rows(list(read(record.fields)), record.fields, SourceReport(""))
        except Dropped:
            return None
        except RowError as error:
            return error
        return None


def _unnest_requests(records: Iterator[Record]) -> Iterator[Record]:
    for line, columns in records:
        yield line, columns if isinstance(columns, RowError) else unnest_request(columns)


def _take_sample(records: Iterator[Record]) -> list[Record]:
    sample = []
    characters = 0
    for record in records:
        sample.append(record)
        characters += len(str(record))
        if len(sample) >= _SAMPLE_RECORDS or characters >= _SAMPLE_CHARACTERS:
            break
    return sample


def _fault_pattern(error: RowError) -> tuple[str | None, str]:
    """Return what two errors share if they differ only in the numbers and texts that they quote."""
    return error.field, re.sub(r"\d+|'[^']*'", "", error.cause)


def _is_glued(row: Row) -> bool:
    """Return whether a raw completion would follow its prompt with no whitespace between them."""
    prompt = row["prompt"]
    completion = row.get("completion")
    if not (isinstance(prompt, str) and isinstance(completion, str)):
        return False
    return bool(prompt[-1:].strip() and completion[:1].strip())
