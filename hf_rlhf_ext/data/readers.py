"""Choose the reader for a file, by its first bytes and its name. Plain text and Excel sheets are read here."""

import csv
import lzma
import tempfile
import zlib
from collections.abc import Collection, Iterator
from zipfile import BadZipFile

import fsspec
import openpyxl
import pyarrow as pa

from ..terminal import get_logger
from .arrow_reader import read_arrow_file
from .column_names import column_key
from .errors import DataError, RowError
from .files import File, Record, numbered_lines
from .json_reader import is_json_object, read_json
from .table_reader import read_table

logger = get_logger(__name__)

_JSON_SUFFIXES = ("json", "jsonl", "ndjson")
_TABLE_SUFFIXES = ("csv", "tsv", "tab")
_TEXT_SUFFIXES = ("txt", "text")
_ARROW_SUFFIXES = ("parquet", "pq", "arrow")
SUFFIXES = (*_JSON_SUFFIXES, *_TABLE_SUFFIXES, *_TEXT_SUFFIXES, "xlsx", *_ARROW_SUFFIXES)
"""The endings of the files that can be read."""

_ZIP_MAGIC = b"PK\x03\x04"
# Files that users take for their data, by their first bytes.
_NOT_DATA = {
    _ZIP_MAGIC: "is a zip archive, or an Excel workbook not named .xlsx. Unpack or rename it",
    b"\xd0\xcf\x11\xe0": "is an old or a locked Excel workbook. Save it as .xlsx or CSV",
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull`",
    b"<!doctype html": "is a web page, not the data. Download the raw file",
    b"<html": "is a web page, not the data. Download the raw file",
    b"{\\rtf": "is rich text. Save it as plain text",
}


def read_file(file: File, known_columns: Collection[str]) -> Iterator[Record]:
    """Yield the records of a file of any type.

    Args:
        known_columns: The column names that the caller understands. They help to find a table's header.
    """
    try:
        yield from _choose_reader(file, known_columns)
    except (pa.ArrowException, EOFError, zlib.error, lzma.LZMAError, BadZipFile) as error:
        raise DataError(f"{file.name} is damaged or cut short: {error}") from None
    except UnicodeError as error:
        raise DataError(f"{file.name} is damaged or cut short, or needs another encoding=: {error}") from None
    except OSError as error:
        raise type(error)(f"{file.name} cannot be read: {error}") from None


def _choose_reader(file: File, known_columns: Collection[str]) -> Iterator[Record]:
    head = file.head()
    if head.startswith(_ZIP_MAGIC) and file.suffix == "xlsx":
        return _read_sheet(file, known_columns)
    for magic, cause in _NOT_DATA.items():
        if head.lstrip().lower().startswith(magic.lower()):
            raise DataError(f"{file.name} {cause}.")
    if head.startswith((b"PAR1", b"ARROW1")) or (head and file.suffix in _ARROW_SUFFIXES):
        return read_arrow_file(file, head)
    if file.suffix in _JSON_SUFFIXES:
        return read_json(file, known_columns)

    # JSON and tables are often saved as `.txt`, or with no ending, so the first line decides before the name does.
    first_line = _first_nonblank_line(file)
    if is_json_object(first_line) or first_line in ("[", "{") or first_line.startswith('[{"'):
        return read_json(file, known_columns)
    has_tabs = "\t" in first_line
    is_tsv_header = has_tabs and any(column_key(cell) in known_columns for cell in first_line.split("\t"))
    if file.delimiter or file.suffix in _TABLE_SUFFIXES or is_tsv_header:
        return read_table(file.with_encoding(), known_columns)
    if file.suffix in (*_TEXT_SUFFIXES, "md") and "\0" not in first_line:
        if has_tabs:
            logger.warning("%s has tabs but no header, so each whole line is text. For columns, add one.", file.name)
        return _read_text(file)
    raise DataError(
        f"{file.name} is of no type that can be read. Its name should end in one of: {', '.join(SUFFIXES)}."
    )


def _first_nonblank_line(file: File) -> str:
    with file.text() as stream:
        for _, line in numbered_lines(stream):
            if isinstance(line, str) and line.strip():
                return line.strip()
    return ""


def _read_text(file: File) -> Iterator[Record]:
    with file.with_encoding().text() as stream:
        for number, line in numbered_lines(stream):
            if isinstance(line, RowError):
                yield f"line {number}", line
            elif line.strip():
                yield f"line {number}", {"text": line.removesuffix("\n")}


def _read_sheet(file: File, known_columns: Collection[str]) -> Iterator[Record]:
    """Read the first visible sheet by way of a CSV copy, so that a sheet and its CSV give the same records."""
    with file.binary() as stream, tempfile.NamedTemporaryFile("w", encoding="utf-8", newline="") as copy:
        try:
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            sheet, *other_sheets = (each for each in book.worksheets if each.sheet_state == "visible")
            sheet.reset_dimensions()  # some programs write a wrong size
            width = max(map(len, sheet.values), default=0)
            csv.writer(copy).writerows([*row, *[None] * (width - len(row))] for row in sheet.values)
        except (KeyError, SyntaxError, ValueError) as error:
            raise BadZipFile(error) from None  # which `read_file` reports as a damaged file
        if other_sheets:
            logger.warning(
                "%s has %d sheets, and only the first, %r, is read.", file.name, len(other_sheets) + 1, sheet.title
            )
        copy.flush()
        table = File(fsspec.filesystem("file"), copy.name, file.name, encoding="utf-8", delimiter=",")
        yield from read_table(table, known_columns)
