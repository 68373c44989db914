"""One source's records through their formats into the store, with a count of all that is left out."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, islice

from ..records import Row
from ..terminal import get_logger
from .columns import Overrides
from .errors import DataError, Dropped, RowError, counted
from .files.streams import Record
from .formats.catalogue import gathered
from .formats.detection import Detector
from .formats.trees import Forest
from .formats.unread import unread_columns
from .kinds import other_columns, rows_of
from .storage import RowStore

logger = get_logger(__name__)

_SAMPLE_RECORDS = 200
_UNREAD = "%s is read as %s, which leaves %s out of the text. columns= can name a question, context, input or answer."


@dataclass
class SourceReport:
    name: str
    formats: Counter[str] = field(default_factory=Counter)  # records read in each
    dropped: Counter[str] = field(default_factory=Counter)  # by reason
    skipped: int = 0
    first_fault: str = ""
    glued: int = 0
    rows: int = 0

    def tell(self) -> None:
        for reason, count in self.dropped.items():
            logger.warning("%s: dropped %s (%s).", self.name, counted(count), reason)
        if self.skipped:
            logger.warning(
                "%s: skipped %s. The first: %s.", self.name, counted(self.skipped, "bad row"), self.first_fault
            )
        if self.glued:
            logger.warning(
                "%s: in %s the completion follows the prompt with no space between. "
                "If they are questions and answers, pass as_chat=True.",
                self.name,
                counted(self.glued),
            )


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
                self._add(rows_of(example, {}, self.kind, self.as_chat), {}, report)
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
        sample = list(islice(records, _SAMPLE_RECORDS))
        whole = [(where, record) for where, record in sample if not isinstance(record, RowError)]
        if not sample:
            self._leave_out(RowError("the data is empty, with no rows"), part, {}, report, fixable=False)
            return
        if not whole:
            raise DataError(f"{part}, {sample[0][0]}: {sample[0][1]}. None of its first rows can be read.")
        if isinstance(sample[0][1], RowError) and not self.skip_errors:  # likelier the cause than the columns are
            self._leave_out(sample[0][1], f"{part}, {sample[0][0]}", {}, report)
        detector = Detector([record for _, record in whole], self.kind, columns, f"{part}, {whole[0][0]}")
        first = True
        for where, record in chain(sample, records):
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
                    self._add(rows_of(example, fields, self.kind, self.as_chat), others, report)
                    if first and (unread := unread_columns(record, example, self.kind, columns)):
                        logger.warning(_UNREAD, part, format.name, ", ".join(map(repr, unread)))
                    first = False
            except (Dropped, RowError) as error:
                self._leave_out(error, f"{part}, {where}", names, report)

    def _add(self, rows: Iterable[Row], others: Row, report: SourceReport) -> None:
        for row in rows:
            self.store.add(row | {name: value for name, value in others.items() if name not in row} if others else row)
            report.rows += 1
            if "prompt" in row:
                self.prompt_types.add(type(row["prompt"]))
                report.glued += self.as_chat is None and _is_glued(row)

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
