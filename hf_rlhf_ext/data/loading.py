"""`load_rows`: any mix of sources as one dataset."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from numbers import Real
from typing import Any

import numpy as np
from datasets import Dataset, DatasetDict

from ..records import Row
from ..terminal import get_logger
from .column_names import KNOWN_COLUMNS, column_key
from .columns import Overrides, resolve_overrides
from .detection import KINDS, Detector, gathered
from .errors import MAX_REPEATED, AmbiguityError, DataError, Dropped, RowError, counted
from .examples import NUMERIC_COLUMNS, Example, as_conversational, other_columns, rows_of
from .files import Record
from .instructions import Forest
from .sources import Source, open_source, parse_sources, split_slice
from .storage import RowStore
from .unread import UnreadColumnFinder
from .values import as_number
from .vendors import unnest_request

logger = get_logger(__name__)

_SAMPLE_RECORDS, _SAMPLE_CHARACTERS = 200, 2**25
_UNREAD = "it is read as {}, which leaves {} out of the text; columns= can name a question, context, input or answer"
_GLUED = "the completion follows the prompt with no space between; for questions and answers, pass as_chat=True"
_SKIP_ADVICE = 'Fix the row, or pass on_error="skip" to leave such rows out.'
_COMMAND_LINE_ADVICE = 'On a command line, write the source as JSON: {"path": "FILE", "columns": {...}}.'
_COMMON_FAULT_RATE = 0.05
Ranges = Sequence[tuple[tuple[float, float], int]]


def load_rows(
    sources: Any,
    kind: str,
    *,
    columns: Overrides | None = None,
    split: str = "train",
    as_chat: bool | None = None,
    seed: int = 42,
    on_error: str = "raise",
    encoding: str | None = None,
    delimiter: str | None = None,
) -> Dataset:
    """Reads `sources`, each in the format found for it, into a memory-mapped dataset in TRL's columns.

    Args:
        sources: One source or a list. A source is a file, folder, glob, fsspec URL or Hub id, with `::ratio` after
            it if wanted; a `Dataset`; or a dict with `path` and any of `name`, `split`, `columns`, `ratio`,
            `encoding` and `delimiter`.
        kind: `sft`, `preference`, `prompt`, `value`, `stepwise` or `spans`.
        columns: Our column names to the source's, where the guess fails: `{"prompt": "query_text"}`. None in
            place of a name leaves that column unread.
        split: The split of a Hub dataset or a folder, with a slice if wanted: `train[:5%]`.
        as_chat: True makes every row messages and False makes it raw text. By default instructions, questions and
            flat pairs become messages, and the rest stays as it is.
        seed: Decides which rows a ratio keeps.
        on_error: `raise` stops at the first bad row; `skip` leaves bad rows out and counts them.
        encoding: That of text files, such as `cp1250`, where the guess fails.
        delimiter: That of tables, likewise.
    """
    default = Source(None, split=split, columns=columns, encoding=encoding, delimiter=delimiter)
    return load_and_report(sources, kind, default, as_chat, seed, on_error)[0]


def load_and_report(
    sources: Any, kind: str, default: Source, as_chat: bool | None, seed: int, on_error: str
) -> tuple[Dataset, list["SourceReport"]]:
    if kind not in KINDS:
        raise DataError(f"kind={kind!r} is not one of {', '.join(KINDS)}.")
    if on_error not in ("raise", "skip"):
        raise DataError(f"on_error={on_error!r} is neither 'raise' nor 'skip'.")
    opened = []
    for source in parse_sources(sources, default):  # all first, so that a wrong path costs no long read
        names = resolve_overrides(source.columns, kind)
        opened.append((source, names, *open_source(source, KNOWN_COLUMNS | set(map(column_key, names.values())))))

    store = RowStore(NUMERIC_COLUMNS if kind != "prompt" else ())
    converter = Converter(store, kind, as_chat, skip_errors=on_error == "skip")
    reports, picks = [], []
    for source, names, parts, sliced in opened:
        report = converter.convert(source.path if isinstance(source.path, str) else "the dataset", parts, names)
        own = np.arange(store.count - report.rows, store.count)
        own = own[split_slice(sliced, len(own))] if sliced else own
        if not len(own):
            raise DataError(f"{report.name}: split={sliced!r} leaves none of its {report.rows:,} rows.")
        if len(own) * (source.ratio - 1) > MAX_REPEATED:
            raise DataError(
                f"{report.name}: the ratio {source.ratio:g} repeats more than the limit of {MAX_REPEATED:,} rows."
            )
        picks.append(take_ratio(own, source.ratio, seed))
        report.rows = len(picks[-1])
        reports.append(report)

    if len(converter.prompt_types) > 1:
        logger.warning("Some prompts are text and some are messages, so the text becomes one-message lists.")
        store = store.rewritten(partial(as_conversational, answers=kind != "prompt"))
    rows, indices = store.finish(), np.concatenate(picks)
    return rows if np.array_equal(indices, np.arange(len(rows))) else rows.select(indices), reports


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

    def name_unread(self, columns: list[str], format_name: str) -> None:
        if new := [column for column in columns if column not in self.unread]:
            self.unread |= dict.fromkeys(new, _UNREAD.format(format_name, ", ".join(map(repr, new))))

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
        records = ((where, x if isinstance(x, RowError) else unnest_request(x)) for where, x in records)
        sample: list[Record] = []
        size = 0
        while size < _SAMPLE_CHARACTERS and len(sample) < _SAMPLE_RECORDS and (item := next(records, None)):
            sample.append(item)
            size += len(str(item))
        whole = [(where, record) for where, record in sample if not isinstance(record, RowError)]
        if not sample:
            self._leave_out(RowError("the data is empty, with no rows"), part, {}, report, advice="")
            return
        if not whole:
            raise DataError(f"{part}, {sample[0][0]}: {sample[0][1]}. None of its first rows can be read.")
        if isinstance(sample[0][1], RowError) and not self.skip_errors:  # likelier the cause than the columns are
            self._leave_out(sample[0][1], f"{part}, {sample[0][0]}", {}, report)
        detector = Detector([record for _, record in whole], self.kind, columns, f"{part}, {whole[0][0]}")
        unread = UnreadColumnFinder(self.kind, columns, _SAMPLE_RECORDS)
        remaining = chain(sample, records)
        for index, (where, record) in enumerate(remaining):
            names: Mapping[str, str] = {}
            try:
                if isinstance(record, RowError):
                    raise record
                fields, naming = detector.fields(record)
                names = naming.fields
                format = detector.format_of(record, fields, naming)
                report.formats[format.name] += 1
                if format.read is gathered:
                    forest.add(fields, f"{part}, {where}")
                others = other_columns(record, fields, naming, format, self.kind)
                examples = list(format.read(fields))
                if self._add(self._rows(examples, fields, report), others, report):
                    report.name_unread(unread.in_record(index, record, fields, naming, format, examples), format.name)
            except Dropped as reason:
                report.dropped[str(reason)] += 1
            except RowError as error:
                advice = _SKIP_ADVICE
                if not self.skip_errors and error is not record:
                    advice = self._advice(error, remaining, detector)
                self._leave_out(error, f"{part}, {where}", names, report, advice=advice)
        report.name_unread(unread.in_file(), detector.main.name)

    def _rows(self, examples: list[Example], fields: Row, report: SourceReport) -> list[Row]:
        """The rows of one record. An answer that is in several of its pairs gives its row once."""
        rows: list[Row] = []
        for example in examples:
            try:
                for row in rows_of(example, fields, self.kind, self.as_chat, report.doubts):
                    if example.rejected is None or row not in rows:
                        rows.append(row)
            except Dropped as reason:
                report.dropped[str(reason)] += 1
        return rows

    def _advice(self, error: RowError, following: Iterator[Record], detector: Detector) -> str:
        """Skipping suits a stray fault. A fault that many rows share may be what marks one class of rows."""
        alike = total = 1
        with suppress(DataError):
            for _, record in islice(following, _SAMPLE_RECORDS - 1):
                total += 1
                if not isinstance(record, RowError):
                    alike += _fault_kind(self._fault_in(record, detector)) == _fault_kind(error)
        if alike < max(2, _COMMON_FAULT_RATE * total):
            return _SKIP_ADVICE
        return (
            f"This fault is in {alike} of the {total} rows from this one on, so leaving them out could lose a whole "
            "class of rows. Fix the rows, or name other columns with columns=."
        )

    def _fault_in(self, record: Row, detector: Detector) -> RowError | None:
        try:
            fields, naming = detector.fields(record)
            examples = list(detector.format_of(record, fields, naming).read(fields))
            self._rows(examples, fields, SourceReport(""))
        except Dropped:
            return None
        except RowError as error:
            return error
        return None

    def _add(self, rows: Iterable[Row], others: Row, report: SourceReport) -> int:
        before = report.rows
        for row in rows:
            self.store.add(row | {name: value for name, value in others.items() if name not in row} if others else row)
            report.rows += 1
            if "prompt" in row:
                self.prompt_types.add(type(row["prompt"]))
                report.doubts[_GLUED] += self.as_chat is None and _is_glued(row)
        return report.rows - before

    def _leave_out(
        self, error: Exception, where: str, names: Mapping[str, str], report: SourceReport, advice: str = _SKIP_ADVICE
    ) -> None:
        if not isinstance(error, RowError):
            report.dropped[str(error)] += 1
            return
        cause = f'"{names.get(error.field, error.field)}" {error.cause}' if error.field else error.cause
        if isinstance(error, AmbiguityError):
            advice = _COMMAND_LINE_ADVICE if "columns=" in cause else ""
        if not self.skip_errors or isinstance(error, AmbiguityError):
            raise DataError(f"{where}: {cause}.\n{advice}".rstrip()) from None
        report.skipped += 1
        report.first_fault = report.first_fault or f"{where}: {cause}"


def _fault_kind(error: RowError | None) -> tuple[str | None, str] | None:
    """What two errors share if they differ only in the values that they quote."""
    return None if error is None else (error.field, re.sub(r"\d+|'[^']*'", "", error.cause))


def _is_glued(row: Row) -> bool:
    prompt, completion = row["prompt"], row.get("completion")
    return (
        isinstance(prompt, str) and isinstance(completion, str) and bool(prompt[-1:].strip() and completion[:1].strip())
    )


def take_ratio(indices: np.ndarray, ratio: float, seed: int) -> np.ndarray:
    """Whole passes over `indices`, then a random share of them, in order, for the rest of `ratio`."""
    passes, rest = divmod(max(1, round(len(indices) * ratio)), len(indices))
    share = np.sort(np.random.default_rng(seed).permutation(indices)[:rest])
    return np.concatenate([np.tile(indices, passes), share])


def split_rows(
    rows: Dataset, train: int | float = 0.8, eval: int | float = 0.1, test: int | float = 0.1, *, seed: int = 42
) -> DatasetDict:
    """Shuffled `train`, `eval` and `test` parts that share no row.

    A size is a number of rows or, as a float, a share of them; 0 gives an empty part. Where the rows are fewer than
    was asked for, the parts shrink in proportion. Copies of a row stay in one part, and so do rows with the same
    `split_group`, such as the branches of one conversation; that can make a part a little smaller or larger.
    """
    wanted = {"test": test, "eval": eval, "train": train}  # filled in this order, so that `train` takes what is left
    for name, size in wanted.items():
        if not isinstance(size, Real) or size < 0 or (isinstance(size, float) and size > 1):
            raise DataError(f"{name}={size!r} is neither a number of rows nor a share between 0 and 1.")
    exact = {name: size * len(rows) if isinstance(size, float) else size for name, size in wanted.items()}
    total = sum(exact.values())
    scale = min(1, len(rows) / total) if total else 0
    sizes = {name: max(1, round(size * scale)) if size else 0 for name, size in exact.items()}
    if round(total) >= len(rows) and train:
        sizes["train"] = len(rows)

    rng = np.random.default_rng(seed)
    groups = _groups(rows)
    left = [groups[index] for index in rng.permutation(len(groups))]
    parts = {}
    for name, size in sizes.items():
        if size and not left:
            raise DataError(
                f"{counted(len(groups), 'distinct row')} or conversations are too few to fill the {name} part."
            )
        taken, left = _fill(left, size)
        parts[name] = rows.select(rng.permutation(np.array(taken, dtype=np.int64)))
    if round(total) > len(rows):
        got = "/".join(str(len(parts[name])) for name in reversed(parts))
        logger.warning(
            "There are only %s, so the split is %s, not %s/%s/%s.", counted(len(rows)), got, train, eval, test
        )
    elif left:
        logger.warning("The split leaves %s of %s unused.", f"{sum(map(len, left)):,}", counted(len(rows)))
    return DatasetDict({name: parts[name] for name in reversed(parts)})


def balance_difficulty(rows: Dataset, ranges: Ranges, *, column: str = "pass_rate") -> Dataset:
    """Repeats each row by the first of `ranges`, such as `((0, 0.2), 6)`, with `low <= pass_rate < high`.

    A last range that ends at 1.0 includes it. Rows that fit none are dropped and counted.
    """
    if column not in rows.column_names:
        raise DataError(f"Balancing needs the column {column!r}; the columns are {', '.join(rows.column_names)}.")
    return rows.select(balanced_indices(rows[column], ranges, column))


def balanced_indices(rates: Iterable[Any], ranges: Ranges, column: str = "pass_rate") -> list[int]:
    try:
        bands = [(float(low), float(high), repeats) for (low, high), repeats in ranges]
        valid = bands and all(low <= high and repeats == int(repeats) >= 0 for low, high, repeats in bands)
    except (TypeError, ValueError):
        valid = False
    if not valid:
        raise DataError(f"{ranges!r} is not a list of ((low, high), repeats), such as [((0, 0.5), 2), ((0.5, 1), 1)].")
    indices, dropped = [], 0
    for index, value in enumerate(rates):
        try:
            rate = as_number(value, column)
        except RowError as error:
            raise DataError(f"Row {index}: {error}. Balancing needs it in every row.") from None
        last = bands[-1][2] if rate == bands[-1][1] == 1 else 0
        repeats = int(next((repeats for low, high, repeats in bands if low <= rate < high), last))
        indices += [index] * repeats
        dropped += not repeats
    if dropped:
        logger.warning("Dropped %s whose %s is in no range that is kept.", counted(dropped), column)
    return indices


def _groups(rows: Dataset) -> list[list[int]]:
    groups: dict[Any, list[int]] = {}
    batches = rows.with_format("arrow").iter(batch_size=1000)
    for index, row in enumerate(row for batch in batches for row in batch.to_pylist()):
        key = row.get("split_group")
        key = hashlib.blake2b(ascii(row).encode(), digest_size=16).digest() if key is None else key
        groups.setdefault(key, []).append(index)
    return list(groups.values())


def _fill(groups: list[list[int]], size: int) -> tuple[list[int], list[list[int]]]:
    """Up to `size` rows in whole groups, but at least one group; and the groups that are left."""
    taken: list[int] = []
    left = []
    for group in groups:
        if len(taken) + len(group) <= size:
            taken += group
        else:
            left.append(group)
    if size and not taken:
        taken = left.pop(min(range(len(left)), key=lambda index: len(left[index])))
    return taken, left
