"""Read the records of a CSV or TSV file, one at a time.

The delimiter, the header's line and the way of quoting are found from the file. Every cell stays text: `NA` is a word,
and `007` is not 7.
"""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

from ..terminal import get_logger
from .column_names import column_key
from .errors import MAX_COLUMNS, MAX_LINE, TOO_WIDE, DataError, RowError, counted
from .files import File, Record, TableRow, numbered_lines, unreadable_from

logger = get_logger(__name__)

Cells = list[str]

_SAMPLE_ROWS = 50
_SAMPLE_CELL_CHARACTERS = 200
_MAX_TITLE_ROWS = 10
_MARKDOWN_FENCE = re.compile(r"```(csv|tsv|text)?")  # left over where a table was copied from Markdown
_BACKSLASH_QUOTED = re.compile(r'"(?:[^"\\]|\\.)*+"')  # in quotes, with a backslash before each quote inside
_TOTAL_LABEL = re.compile(r"(grand |sub-?)?totals?( *:.*| *\(.*\))?|sum:?", re.IGNORECASE)
# A cell that ends a sentence, has five words or sixty characters, or is a number, is data and not a column's name.
_DATA_CELL = re.compile(r"[.?!。？！]\s*$|(\S+\s+){4}\S|.{60}|^\s*[\d.]+\s*$")


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    skips_initial_space: bool = False
    has_quoting: bool = True


class _Layout(NamedTuple):
    """How the file's first rows read with one delimiter."""

    delimiter: str
    sample: list[Cells]
    header_index: int
    known_names: int  # cells of the header that are known column names
    regular_rows: int  # rows that are as wide as the header


def read_table(file: File, known_columns: Collection[str]) -> Iterator[Record]:
    """Yield the records of `file`.

    Args:
        known_columns: The column names that the loader understands. They tell the header from a title above it.
    """
    # The likeliest delimiter comes first, and so wins a tie.
    delimiters = file.delimiter or (",;\t|" if file.suffix == "csv" else "\t,;|")
    layouts = [_measure_layout(file, delimiter, known_columns) for delimiter in delimiters]
    layout = max(layouts, key=lambda layout: (layout.known_names, layout.regular_rows))
    if not layout.sample:
        return

    dialect = _detect_dialect(file, layout)
    rows = _read_rows(file, dialect, strict=True)
    if not dialect.has_quoting and _has_backslash_quotes(_read_rows(file, dialect)):
        rows = ((line, [_unquote(cell) for cell in cells]) for line, cells in rows)

    # Excel's hint `sep=;` is no title, and is not worth a notice.
    titles = [line for line, cells in islice(rows, layout.header_index) if not cells[0].startswith("sep=")]
    if titles:
        logger.warning("%s: passed over %s above the header.", file.name, counted(len(titles), "line"))
    line, header = next(rows)
    names = _column_names(file, line, header, layout)

    cells: Cells = []
    for line, cells in rows:
        if cells == header and len(names) > 1:
            logger.warning("%s, line %d repeats the header, and is passed over.", file.name, line)
        elif len(cells) < len(names) or any(cells[len(names) :]):
            cause = f"the row has {counted(len(cells), 'cell')} and the header {len(names)}"
            yield f"line {line}", RowError(f"{cause}; text with a {layout.delimiter!r} or a line break needs quotes")
        else:
            named_cells = zip(names, cells, strict=False)
            yield f"line {line}", TableRow((name, cell or None) for name, cell in named_cells if name)
    _warn_of_total(file, line, cells)


def _warn_of_total(file: File, line: int, last_row: Cells) -> None:
    label = next((cell.strip() for cell in last_row if cell.strip()), "")
    if _TOTAL_LABEL.fullmatch(label):
        logger.warning(
            "%s, line %d starts with %r, and is read as data. If it is a sum, delete it.", file.name, line, label
        )


def _read_rows(file: File, dialect: _Dialect, *, strict: bool = False) -> Iterator[tuple[int, Cells]]:
    """Yield each row that is not blank, with the line on which it starts. With `strict`, bad quoting is an error."""

    def checked(number: int, line: str | RowError) -> str:
        if isinstance(line, RowError):
            raise unreadable_from(file, number, line)
        return line

    with file.text() as stream:
        reader = csv.reader(
            (checked(number, line) for number, line in numbered_lines(stream)),
            delimiter=dialect.delimiter,
            skipinitialspace=dialect.skips_initial_space,
            quoting=csv.QUOTE_MINIMAL if dialect.has_quoting else csv.QUOTE_NONE,
            strict=strict,
        )
        line = 1
        try:
            while (cells := _next_row(reader)) is not None:
                is_fence = len(cells) == 1 and _MARKDOWN_FENCE.fullmatch(cells[0])
                if "".join(cells).strip() and not is_fence:
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            cause = f"a quote is not closed, or one inside a cell is not doubled ({error})"
            raise unreadable_from(file, line, cause) from None


def _next_row(reader: Iterator[Cells]) -> Cells | None:
    # `csv` has one limit on a cell's size for the whole program, so it is raised for only one row at a time.
    program_limit = csv.field_size_limit(MAX_LINE)
    try:
        return next(reader, None)
    finally:
        csv.field_size_limit(program_limit)


def _measure_layout(file: File, delimiter: str, known_columns: Collection[str]) -> _Layout:
    rows = islice(_read_rows(file, _Dialect(delimiter)), _SAMPLE_ROWS)
    sample = [[cell[:_SAMPLE_CELL_CHARACTERS] for cell in cells[: MAX_COLUMNS + 1]] for _, cells in rows]
    if not sample:
        return _Layout(delimiter, sample, header_index=0, known_names=0, regular_rows=0)

    top_rows = sample[: _MAX_TITLE_ROWS + 1]
    known_names = [sum(column_key(cell) in known_columns for cell in cells) for cells in top_rows]
    header_index = _find_header(top_rows, known_names)

    table = sample[header_index:]
    width = len(table[0])
    regular_rows = sum(len(cells) == width for cells in table) if width > 1 else 0
    if not known_names[header_index] and regular_rows < 0.9 * len(table):
        # The delimiter is a part of one column's text, as commas are in prose.
        header_index = 0
        regular_rows = 0
    return _Layout(delimiter, sample, header_index, known_names[header_index], regular_rows)


def _find_header(rows: list[Cells], known_names: list[int]) -> int:
    """Return the index of the header: the row with the most known names that has only titles above it."""
    filled_cells = [sum(bool(cell.strip()) for cell in cells) for cells in rows]
    # A comment counts as one cell, however many delimiters it has.
    widths = [1 if cells[0].startswith("#") else filled for cells, filled in zip(rows, filled_cells, strict=True)]
    header = 0
    for index, cells in enumerate(rows):
        # A title is narrower than the header, or is one cell. So a row of data is never taken for a title.
        has_only_titles_above = all(width < max(len(cells), 2) for width in widths[:index])
        has_more_names = known_names[index] > known_names[header]
        is_first_wide_row = not any(known_names) and filled_cells[header] == 1 and filled_cells[index] > 1
        if has_only_titles_above and (has_more_names or is_first_wide_row):
            header = index
    return header


def _detect_dialect(file: File, layout: _Layout) -> _Dialect:
    header, *body = layout.sample[layout.header_index :]
    dialect = _Dialect(layout.delimiter, _spaces_are_layout(header, body, layout.delimiter))
    if layout.delimiter == "\t" and not _has_valid_quoting(file, dialect):
        # Many programs write TSV with no quoting, so that a quote is a character like any other.
        unquoted = replace(dialect, has_quoting=False)
        rows = islice(_read_rows(file, unquoted), layout.header_index, None)
        if all(len(cells) == len(header) for _, cells in rows):
            return unquoted
    return dialect


def _spaces_are_layout(header: Cells, body: list[Cells], delimiter: str) -> bool:
    """Return whether the space after each delimiter is there for looks, and is no part of the cell."""
    if not _is_spaced(header, delimiter):
        return False
    if any(cell.startswith(' "') for cells in body for cell in cells[1:]):
        return True
    # A raw completion often does start with a space.
    are_completions = {column_key(name) for name in header[1:]} <= {"completion", "chosen", "rejected"}
    return not are_completions and any(_is_spaced(cells, delimiter) for cells in body)


def _is_spaced(cells: Cells, delimiter: str) -> bool:
    """Return whether a space follows each delimiter. A cell that needed quotes may lack it, as a quote opens a cell."""
    unquoted = [cell for cell in cells[1:] if cell.startswith(" ") or {delimiter, '"', "\n"}.isdisjoint(cell)]
    return bool(unquoted) and all(cell.startswith(" ") for cell in unquoted)


def _has_valid_quoting(file: File, dialect: _Dialect) -> bool:
    try:
        for _ in _read_rows(file, dialect, strict=True):
            pass
    except DataError:
        return False
    return True


def _has_backslash_quotes(rows: Iterator[tuple[int, Cells]]) -> bool:
    """Return whether the file quotes its cells, and writes `\\"` inside them. The first telling cell decides."""
    for _, cells in rows:
        for cell in cells:
            if cell.startswith('"') and ('"' in cell[1:-1] or not cell.endswith('"')):
                return bool(_BACKSLASH_QUOTED.fullmatch(cell))
    return False


def _unquote(cell: str) -> str:
    if len(cell) > 1 and cell[0] == cell[-1] == '"':
        return cell[1:-1].replace('\\"', '"')
    return cell


def _column_names(file: File, line: int, header: Cells, layout: _Layout) -> list[str]:
    """Check the header and return its names. A name is empty for a column that has none, such as pandas' index."""
    if any(header[MAX_COLUMNS:]):
        raise unreadable_from(file, line, TOO_WIDE)
    names = [name.strip() for name in header[:MAX_COLUMNS]]
    while not names[-1]:
        names.pop()
    given_names = [name for name in names if name]

    # pandas names the columns 0, 1, 2 and so on where they have no names.
    are_numbered = given_names == [str(number) for number in range(len(given_names))]
    if not layout.known_names and not are_numbered and any(_DATA_CELL.search(name) for name in names):
        raise DataError(
            f"{file.name}, line {line}: {layout.delimiter.join(names)[:80]!r} looks like data, not like a header. "
            "Add a first line with the column names, such as `text` or `prompt`."
        )
    for key, count in Counter(map(column_key, given_names)).items():
        if count > 1:
            raise DataError(f"{file.name}, line {line}: the header has the column {key!r} twice. Rename one.")
    return names
