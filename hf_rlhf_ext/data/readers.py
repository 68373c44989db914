"""Records from JSON and from tables, read one at a time.

`ijson` would stream a JSON array too, but it refuses NaN and long integers, which Python writes, and names no line.
Every cell of a CSV or TSV file stays text: `NA` is a word, and `007` is not 7.
"""

import csv
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import IO, Any, NamedTuple

from ..terminal import get_logger
from .column_names import column_key
from .errors import (
    MAX_COLUMNS,
    MAX_LINE,
    MAX_NESTING,
    TOO_DEEP,
    TOO_LONG,
    TOO_WIDE,
    DataError,
    RowError,
    counted,
    wrong_type,
)
from .files import File, Record, TableRow, numbered_lines, unreadable_from
from .json_layouts import find_records
from .values import is_too_deep
from .vendors import is_message

logger = get_logger(__name__)

_SPACE = re.compile(r"[\s\ufeff]*")
_WINDOW = 2**20
_SAMPLE_ROWS = 50
_MAX_TITLE_ROWS = 10
_FENCE = re.compile(r"```(csv|tsv|text)?")  # left over where a table was copied from Markdown
_ESCAPED = re.compile(r'"(?:[^"\\]|\\.)*+"')  # quoted, with a backslash before each quote inside
_TOTAL = re.compile(r"(grand |sub-?)?totals?( *:.*| *\(.*\))?|sum:?", re.IGNORECASE)
_PROSE = re.compile(r"[.?!。？！]\s*$|(\S+\s+){4}\S|.{60}|^\s*[\d.]+\s*$")


def read_json(file: File, known: Collection[str]) -> Iterator[Record]:
    with file.text() as stream:
        opening = [line for _, line in islice(_filled_lines(stream), 2)]
    with file.text() as stream:
        lines = ((f"line {n}", _parse(line) if isinstance(line, str) else line) for n, line in _filled_lines(stream))
        values = lines if _is_json_lines(opening) else _Document(file, stream).values()
        first = list(islice(values, 2))
        only = first[0][1] if len(first) == 1 else None
        inside = find_records(only, file, known) if isinstance(only, dict) else None
        for where, value in chain(first, values) if inside is None else inside:
            yield where, _columns(value)


def is_json_object(line: str) -> bool:
    return line.startswith("{") and isinstance(_parse(line), dict)


def _is_json_lines(opening: list[str | RowError]) -> bool:
    """Judged by the first two lines, either of which may be broken."""
    first, second = [*opening, "", ""][:2]
    if isinstance(first, RowError):  # too long for a row, but not for an array on one line
        return bool(second)
    if not isinstance(_parse(first), RowError):
        return bool(second) or not first.lstrip().startswith("[")
    continued = first.rstrip().endswith(("{", "[", "},")) or str(second).lstrip().startswith(('"', "["))
    return not (first.lstrip().startswith("[") or continued)


def _filled_lines(stream: IO[str]) -> Iterator[tuple[int, str | RowError]]:
    return ((n, line) for n, line in numbered_lines(stream) if isinstance(line, RowError) or line.strip())


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        for key, value in pairs:
            if result[key] != value:
                raise RowError("stands twice in one object, with different values", key)
    return result


_DECODER = json.JSONDecoder(object_pairs_hook=_object, strict=False)


def _parse(line: str) -> Any:
    try:
        value = _DECODER.decode(line)
    except json.JSONDecodeError as error:
        return RowError(f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.pos + 1})")
    except RecursionError:
        return RowError(TOO_DEEP)
    except ValueError as error:
        return RowError(str(error))
    return RowError(TOO_DEEP) if line.count("[") + line.count("{") > MAX_NESTING and is_too_deep(value) else value


def _columns(value: object) -> Any:
    if isinstance(value, dict | RowError):
        return value
    if isinstance(value, str):
        return {"text": value}
    if isinstance(value, list) and value and is_message(value[0]):
        return {"messages": value}
    return RowError(f"the row {wrong_type('', value, 'an object').cause}")


class _Document:
    """JSON values that may span lines. An array at the top gives its items, so that its size has no limit."""

    def __init__(self, file: File, stream: IO[str]) -> None:
        self.file, self.stream = file, stream
        self.text, self.position, self.line = "", 0, 1

    def values(self) -> Iterator[Record]:
        while start := self._peek():
            if start != "[":
                yield f"line {self.line}", self._value()
                continue
            self.position += 1
            count = 0
            while self._peek() != "]":
                count += 1
                yield f"line {self.line} (item {count})", self._value()
                if self._peek() == ",":
                    self.position += 1
                elif self._peek() != "]":
                    raise unreadable_from(
                        self.file, self.line, "not valid JSON (expected a comma or the closing bracket)"
                    )
            self.position += 1

    def _peek(self) -> str:
        """The next character that is not white space; nothing at the end of the file."""
        while True:
            space = _SPACE.match(self.text, self.position)
            self._advance(space.end() if space else self.position)
            if self.position < len(self.text) or not self._read_more():
                return self.text[self.position : self.position + 1]

    def _value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.position)
            except json.JSONDecodeError as error:
                line = self.line + self.text.count("\n", self.position, error.pos)
                # Only a fault at the window's edge, or an open string, can be mended by reading on.
                open_ended = len(self.text) - error.pos < 16 or error.msg.startswith("Unterminated")
                if open_ended and len(self.text) - self.position > MAX_LINE:
                    raise unreadable_from(self.file, self.line, TOO_LONG) from None
                if not (open_ended and self._read_more()):
                    raise unreadable_from(
                        self.file, line, f"not valid JSON ({error.msg.removesuffix(' at')})"
                    ) from None
            except RecursionError:
                raise unreadable_from(self.file, self.line, TOO_DEEP) from None
            except ValueError as error:
                raise unreadable_from(self.file, self.line, error) from None
            else:
                too_long = end - self.position > MAX_LINE
                self._advance(end)
                return RowError(TOO_LONG) if too_long else RowError(TOO_DEEP) if is_too_deep(value) else value

    def _advance(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def _read_more(self) -> bool:
        rest = self.text[self.position :]
        more = self.stream.read(max(_WINDOW, len(rest)))
        self.text, self.position = rest + more, 0
        return bool(more)


class _Layout(NamedTuple):
    known_names: int
    regular_rows: int
    delimiter: str
    header: int
    sample: list[list[str]]


def read_table(file: File, known: Collection[str]) -> Iterator[Record]:
    """`known` holds the column names that tell a header from a title."""
    delimiters = file.delimiter or ("\t,;|" if file.suffix != "csv" else ",;\t|")
    layouts = [_layout(file, delimiter, known) for delimiter in delimiters]
    layout = max(layouts, key=lambda layout: layout[:2])
    if not layout.sample:
        return
    dialect = _dialect(file, layout)
    rows = _rows(file, **dialect, strict=True)
    if dialect.get("quoting") == csv.QUOTE_NONE and _has_escaped_quotes(_rows(file, **dialect)):
        rows = ((line, [_unescaped(cell) for cell in cells]) for line, cells in rows)
    titles = [line for line, cells in islice(rows, layout.header) if not cells[0].startswith("sep=")]
    if titles:
        logger.warning("%s: passed over %s above the header.", file.name, counted(len(titles), "line"))
    line, header = next(rows)
    names = _names(file, line, header, layout)
    cells: list[str] = []
    for line, cells in rows:
        if cells == header and len(names) > 1:
            logger.warning("%s, line %d repeats the header, and is passed over.", file.name, line)
        elif len(cells) < len(names) or any(cells[len(names) :]):
            cause = f"the row has {counted(len(cells), 'cell')} and the header {len(names)}"
            yield f"line {line}", RowError(f"{cause}; text with a {layout.delimiter!r} or a line break needs quotes")
        else:
            yield (
                f"line {line}",
                TableRow((name, cell or None) for name, cell in zip(names, cells, strict=False) if name),
            )
    if _TOTAL.fullmatch(label := next(filter(None, map(str.strip, cells)), "")):
        logger.warning(
            "%s, line %d starts with %r, and is read as data. If it is a sum, delete it.", file.name, line, label
        )


def _rows(file: File, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with the line that it starts on."""

    def checked(number: int, line: str | RowError) -> str:
        if isinstance(line, RowError):
            raise unreadable_from(file, number, line)
        return line

    with file.text() as stream:
        reader = csv.reader((checked(*item) for item in numbered_lines(stream)), **dialect)
        line = 1
        try:
            while (cells := _next_row(reader)) is not None:
                if "".join(cells).strip() and not (len(cells) == 1 and _FENCE.fullmatch(cells[0])):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise unreadable_from(
                file, line, f"a quote is not closed, or one inside a cell is not doubled ({error})"
            ) from None


def _next_row(reader: Iterator[list[str]]) -> list[str] | None:
    """The limit on a cell's size is the whole program's, so it is ours for one row at a time."""
    theirs = csv.field_size_limit(MAX_LINE)
    try:
        return next(reader, None)
    finally:
        csv.field_size_limit(theirs)


def _layout(file: File, delimiter: str, known: Collection[str]) -> _Layout:
    """How well the file's first rows read with `delimiter`, and which of them is the header."""
    rows = islice(_rows(file, delimiter=delimiter), _SAMPLE_ROWS)
    sample = [[cell[:200] for cell in cells[: MAX_COLUMNS + 1]] for _, cells in rows]
    filled = [sum(bool(cell.strip()) for cell in cells) for cells in sample]
    names = [sum(column_key(cell) in known for cell in cells) for cells in sample[: _MAX_TITLE_ROWS + 1]]
    header = 0
    for index, count in enumerate(names):
        # What stands above a header is narrower than it, or is one cell: a row of data is never taken for a title.
        widths = [
            1 if cells[0].startswith("#") else width for cells, width in zip(sample[:index], filled, strict=False)
        ]
        below_titles = all(width < max(len(sample[index]), 2) for width in widths)
        if below_titles and (count > names[header] or (not any(names) and filled[header] == 1 < filled[index])):
            header = index
    if not sample:
        return _Layout(0, 0, delimiter, 0, [])
    width = len(sample[header])
    regular = sum(len(cells) == width for cells in sample[header:]) if width > 1 else 0
    if not names[header] and regular < len(sample[header:]) * 0.9:  # commas in one column's text, not a table
        header, regular = 0, 0
    return _Layout(names[header], regular, delimiter, header, sample)


def _dialect(file: File, layout: _Layout) -> dict[str, Any]:
    dialect: dict[str, Any] = {"delimiter": layout.delimiter}
    header, *body = layout.sample[layout.header :]
    if _is_spaced(header, layout.delimiter):
        # A space after every delimiter is layout, except that raw completions often do start with one.
        answers = {column_key(name) for name in header[1:]} <= {"completion", "chosen", "rejected"}
        spaced = not answers and any(_is_spaced(cells, layout.delimiter) for cells in body)
        dialect["skipinitialspace"] = spaced or any(cell.startswith(' "') for cells in body for cell in cells[1:])
    if layout.delimiter == "\t":  # many programs write TSV with no quoting, so that quotes are text
        with suppress(DataError):
            for _ in _rows(file, **dialect, strict=True):
                pass
            return dialect
        unquoted = islice(_rows(file, **dialect, quoting=csv.QUOTE_NONE), layout.header, None)
        if all(len(cells) == len(header) for _, cells in unquoted):
            dialect["quoting"] = csv.QUOTE_NONE
    return dialect


def _has_escaped_quotes(rows: Iterator[tuple[int, list[str]]]) -> bool:
    quoted = (cell for _, cells in rows for cell in cells if cell.startswith('"'))
    telling = next((cell for cell in quoted if '"' in cell[1:-1] or not cell.endswith('"')), "")
    return bool(_ESCAPED.fullmatch(telling))


def _unescaped(cell: str) -> str:
    return cell[1:-1].replace('\\"', '"') if len(cell) > 1 and cell[0] == cell[-1] == '"' else cell


def _is_spaced(cells: list[str], delimiter: str) -> bool:
    """A cell that needed quotes may lack the space, since a quote must open its cell."""
    unquoted = [cell for cell in cells[1:] if cell.startswith(" ") or {delimiter, '"', "\n"}.isdisjoint(cell)]
    return bool(unquoted) and all(cell.startswith(" ") for cell in unquoted)


def _names(file: File, line: int, header: list[str], layout: _Layout) -> list[str]:
    if any(header[MAX_COLUMNS:]):
        raise unreadable_from(file, line, TOO_WIDE)
    names = [name.strip() for name in header[:MAX_COLUMNS]]
    while not names[-1]:
        names.pop()
    numbered = [name for name in names if name] == [str(number) for number in range(sum(map(bool, names)))]  # pandas
    if not layout.known_names and not numbered and any(_PROSE.search(name) for name in names):
        raise DataError(
            f"{file.name}, line {line}: {layout.delimiter.join(names)[:80]!r} looks like data, not like a header. "
            "Add a first line with the column names, such as `text` or `prompt`."
        )
    for key, count in Counter(column_key(name) for name in names if name).items():
        if count > 1:
            raise DataError(f"{file.name}, line {line}: the header has the column {key!r} twice. Rename one.")
    return names
