"""One source's records through their formats into the store, with a count of all that is left out."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain

from ..records import Row
from ..terminal import get_logger
from .columns import Overrides, column_key
from .errors import DataError, Dropped, RowError, counted
from .files.streams import Record
from .formats.catalogue import gathered
from .formats.detection import Detector
from .formats.trees import Forest
from .formats.unread import unread_columns
from .kinds import other_columns, rows_of
from .storage import RowStore

logger = get_logger(__name__)

_SAMPLE_RECORDS, _SAMPLE_CHARACTERS = 200, 2**25
_UNREAD = "it is read as {}, which leaves {} out of the text; columns= can name a question, context, input or answer"
_GLUED = "the completion follows the prompt with no space between; for questions and answers, pass as_chat=True"


@dataclass
class SourceReport:
    name: str
    formats: Counter[str] = field(default_factory=Counter)  # records read in each
    dropped: Counter[str] = field(default_factory=Counter)  # by reason
    skipped: int = 0
    first_fault: str = ""
    doubts: Counter[str] = field(default_factory=Counter)  # about rows that are kept
    unread: dict[str, str] = field(default_factory=dict)  # a notice for each column
    rows: int = 0

    @property
    def notes(self) -> list[str]:
        doubts = [f"in {counted(count)} {doubt}" for doubt, count in self.doubts.items() if count]
        return [*dict.fromkeys(self.unread.values()), *doubts]

    def tell(self) -> None:
        for reason, count in self.dropped.items():
            logger.warning("%s: dropped %s (%s).", self.name, counted(count), reason)
        if self.skipped:
            logger.warning(
                "%s: skipped %s. The first: %s.", self.name, counted(self.skipped, "bad row"), self.first_fault
            )
        for note in self.notes:
            logger.warning("%s: %s.", self.name, note)


class Converter:
    """Adds sources to `store` as rows of `kind`."""

    def __init__(self, store: RowStore, kind: str, as_chat: bool | None, skip_errors: bool) -> None:
        self.store, self.kind, self.as_chat, self.skip_errors = store, kind, as_chat, skip_errors
        self.prompt_types: set[type] = set()

    def convert(self, name: str, parts: Iterable[tuple[str, Iterator[Record]]], columns: Overrides) -> SourceReport:
        report, forest = SourceReport(name), Forest()
        for part, records in parts:
            self._convert_part(part, records, columns, forest, report)
        for where, example in forest.examples(self.kind):
            try:
                if isinstance(example, RowError):
                    raise example
                self._add(rows_of(example, {}, self.kind, self.as_chat, report.doubts), {}, report)
            except (Dropped, RowError) as error:
                self._leave_out(error, where, {}, report)
        report.dropped += forest.dropped
        report.tell()
        if not report.rows:
            causes = [f"{counted(count)} dropped ({reason})" for reason, count in report.dropped.items()]
            causes += [f"{counted(report.skipped)} skipped ({report.first_fault})"] if report.skipped else []
            raise DataError(
                f"{name} gives no {self.kind} rows: {'; '.join(causes) or 'none of its records is of use'}."
            )
        return report

    def _convert_part(
        self, part: str, records: Iterator[Record], columns: Overrides, forest: Forest, report: SourceReport
    ) -> None:
        sample: list[Record] = []
        size = 0
        while size < _SAMPLE_CHARACTERS and len(sample) < _SAMPLE_RECORDS and (item := next(records, None)):
            sample.append(item)
            size += len(str(item))
        whole = [(where, record) for where, record in sample if not isinstance(record, RowError)]
        if not sample:
            self._leave_out(RowError("the data is empty, with no rows"), part, {}, report, fixable=False)
            return
        if not whole:
            raise DataError(f"{part}, {sample[0][0]}: {sample[0][1]}. None of its first rows can be read.")
        if isinstance(sample[0][1], RowError) and not self.skip_errors:  # likelier the cause than the columns are
            self._leave_out(sample[0][1], f"{part}, {sample[0][0]}", {}, report)
        detector = Detector([record for _, record in whole], self.kind, columns, f"{part}, {whole[0][0]}")
        shapes: set[tuple[str, ...]] = set()
        for index, (where, record) in enumerate(chain(sample, records)):
            names: Mapping[str, str] = {}
            try:
                if isinstance(record, RowError):
                    raise record
                fields, naming = detector.fields(record)
                names = naming.fields
                format = detector.format_of(fields, naming)
                report.formats[format.name] += 1
                if format.read is gathered:
                    forest.add(fields, f"{part}, {where}")
                others = other_columns(record, fields, naming, format, self.kind)
                for example in format.read(fields):
                    self._add(rows_of(example, fields, self.kind, self.as_chat, report.doubts), others, report)
                    filled = tuple(
                        name for name, value in record.items() if isinstance(value, str | list | dict) and value
                    )
                    if index < _SAMPLE_RECORDS or filled not in shapes:
                        shapes.add(filled)
                        open_ = {name: record[name] for name in filled if columns.get(column_key(name), name)}
                        open_.pop(
                            names.get("choices", "") if "choices" in format.fields else "", None
                        )  # it is rewritten
                        unread = unread_columns(open_, example, self.kind, names.values())
                        unread = [name for name in unread if name not in report.unread]
                        report.unread |= dict.fromkeys(
                            unread, _UNREAD.format(format.name, ", ".join(map(repr, unread)))
                        )
            except (Dropped, RowError) as error:
                self._leave_out(error, f"{part}, {where}", names, report)

    def _add(self, rows: Iterable[Row], others: Row, report: SourceReport) -> None:
        for row in rows:
            self.store.add(row | {name: value for name, value in others.items() if name not in row} if others else row)
            report.rows += 1
            if "prompt" in row:
                self.prompt_types.add(type(row["prompt"]))
                report.doubts[_GLUED] += self.as_chat is None and _is_glued(row)

    def _leave_out(
        self, error: Exception, where: str, names: Mapping[str, str], report: SourceReport, *, fixable: bool = True
    ) -> None:
        if not isinstance(error, RowError):
            report.dropped[str(error)] += 1
            return
        cause = f'"{names.get(error.field, error.field)}" {error.cause}' if error.field else error.cause
        if not self.skip_errors:
            advice = '\nFix the row, or pass on_error="skip" to leave such rows out.' if fixable else ""
            raise DataError(f"{where}: {cause}.{advice}") from None
        report.skipped += 1
        report.first_fault = report.first_fault or f"{where}: {cause}"


def _is_glued(row: Row) -> bool:
    prompt, completion = row["prompt"], row.get("completion")
    return (
        isinstance(prompt, str) and isinstance(completion, str) and bool(prompt[-1:].strip() and completion[:1].strip())
    )
