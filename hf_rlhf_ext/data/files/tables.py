"""CSV and TSV as spreadsheets save them. Every cell stays text: `NA` is a word, and `007` is not 7."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from ...terminal import get_logger
from ..columns import column_key
from ..errors import MAX_COLUMNS, MAX_LINE, TOO_WIDE, DataError, RowError, counted
from .streams import File, Record, fatal, numbered_lines

logger = get_logger(__name__)

_SAMPLE_ROWS = 50
_MAX_TITLE_ROWS = 10
_FENCE = re.compile(r"```(csv|tsv|text)?")  # left over where a table was copied from Markdown
_ESCAPED = re.compile(r'"(?:[^"\\]|\\.)*+"')  # quoted, with a backslash before each quote inside
_TOTAL = re.compile(r"(grand |sub-?)?totals?( *:.*| *\(.*\))?|sum:?", re.IGNORECASE)
_PROSE = re.compile(r"[.?!。？！]\s*$|(\S+\s+){4}\S|.{60}|^\s*[\d.]+\s*$")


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
            yield f"line {line}", {name: cell or None for name, cell in zip(names, cells, strict=False) if name}
    if _TOTAL.fullmatch(label := next(filter(None, map(str.strip, cells)), "")):
        logger.warning(
            "%s, line %d starts with %r, and is read as data. If it is a sum, delete it.", file.name, line, label
        )


def _rows(file: File, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with the line that it starts on."""

    def checked(number: int, line: str | RowError) -> str:
        if isinstance(line, RowError):
            raise fatal(file, number, line)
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
            raise fatal(file, line, f"a quote is not closed, or one inside a cell is not doubled ({error})") from None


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
    if _is_spaced(header):
        # A space after every delimiter is layout, except that raw completions often do start with one.
        answers = {column_key(name) for name in header[1:]} <= {"completion", "chosen", "rejected"}
        spaced = not answers and any(map(_is_spaced, body))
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


def _is_spaced(cells: list[str]) -> bool:
    return len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])


def _names(file: File, line: int, header: list[str], layout: _Layout) -> list[str]:
    if any(header[MAX_COLUMNS:]):
        raise fatal(file, line, TOO_WIDE)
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
