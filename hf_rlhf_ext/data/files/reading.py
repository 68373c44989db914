"""Choosing a file's reader, by its content first and its name second."""

import csv
import json
import lzma
import tempfile
import zlib
from collections.abc import Collection, Iterable, Iterator
from typing import Any
from zipfile import BadZipFile

import fsspec
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq

from ...terminal import get_logger
from ..columns import column_key
from ..errors import MAX_LINE, TOO_LONG, DataError, RowError
from .json_rows import is_json_object, read_json
from .streams import File, Record, numbered_lines
from .tables import read_table

logger = get_logger(__name__)

_JSON = ("json", "jsonl", "ndjson")
_TABLES = ("csv", "tsv", "tab")
_TEXT = ("txt", "text")
SUFFIXES = (*_JSON, *_TABLES, *_TEXT, "xlsx", "parquet", "pq", "arrow")
_OPEN_OBJECTS = ("tool_calls", "function_call", "tools", "functions")
_FEW_ROWS = 8  # at a time, as each may be near the limit

_REFUSED = {
    b"PK\x03\x04": "is a zip archive, or an Excel workbook not named .xlsx. Unpack or rename it",
    b"\xd0\xcf\x11\xe0": "is an old or a locked Excel workbook. Save it as .xlsx or CSV",
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull`",
    b"<!doctype html": "is a web page, not the data. Download the raw file",
    b"<html": "is a web page, not the data. Download the raw file",
    b"{\\rtf": "is rich text. Save it as plain text",
}


def read_file(file: File, known: Collection[str]) -> Iterator[Record]:
    """The file's records. `known` holds the column names that the caller understands."""
    try:
        yield from _reader(file, known)
    except (pa.ArrowException, EOFError, zlib.error, lzma.LZMAError, BadZipFile) as error:
        raise DataError(f"{file.name} is damaged or cut short: {error}") from None
    except UnicodeError as error:
        raise DataError(f"{file.name} is damaged or cut short, or needs another encoding=: {error}") from None
    except OSError as error:
        raise type(error)(f"{file.name} cannot be read: {error}") from None


def arrow_records(batches: Iterable[pa.RecordBatch | pa.Table]) -> Iterator[Record]:
    number = 0
    for batch in batches:
        encoded = [field for field in batch.schema if _needs_decoding(field)]
        for part in (batch.slice(i, 1) for i in range(len(batch))) if batch.nbytes > MAX_LINE else [batch]:
            if part.nbytes > MAX_LINE:
                yield f"row {(number := number + 1)}", RowError(TOO_LONG)
                continue
            for row in part.to_pylist(maps_as_pydicts="lossy"):
                yield f"row {(number := number + 1)}", row | {f.name: _decoded(row[f.name], f) for f in encoded}


def _reader(file: File, known: Collection[str]) -> Iterator[Record]:
    head = file.head()
    if head.startswith(b"PK\x03\x04") and file.suffix == "xlsx":
        return _read_sheet(file, known)
    for start, cause in _REFUSED.items():
        if head.lstrip().lower().startswith(start.lower()):
            raise DataError(f"{file.name} {cause}.")
    if head.startswith((b"PAR1", b"ARROW1")) or (head and file.suffix in ("parquet", "pq", "arrow")):
        return _read_arrow(file, head)
    if file.suffix in _JSON:
        return read_json(file)
    with file.text() as stream:
        first = next((line.strip() for _, line in numbered_lines(stream) if isinstance(line, str) and line.strip()), "")
    if is_json_object(first) or first in ("[", "{") or first.startswith('[{"'):
        return read_json(file)
    cells = first.split("\t")
    if (
        file.delimiter
        or file.suffix in _TABLES
        or (len(cells) > 1 and any(column_key(cell) in known for cell in cells))
    ):
        return read_table(file.with_encoding(), known)
    if file.suffix in (*_TEXT, "md") and "\0" not in first:
        if len(cells) > 1:
            logger.warning("%s has tabs but no header, so each whole line is text. For columns, add one.", file.name)
        return _read_text(file)
    raise DataError(
        f"{file.name} is of no type that can be read. Its name should end in one of: {', '.join(SUFFIXES)}."
    )


def _read_text(file: File) -> Iterator[Record]:
    with file.with_encoding().text() as stream:
        for number, line in numbered_lines(stream):
            if not isinstance(line, str):
                yield f"line {number}", line
            elif line.strip():
                yield f"line {number}", {"text": line.removesuffix("\n")}


def _read_sheet(file: File, known: Collection[str]) -> Iterator[Record]:
    """The first visible sheet, as its CSV would be read."""
    with file.binary() as stream, tempfile.NamedTemporaryFile("w", encoding="utf-8", newline="") as copy:
        try:
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            sheet, *others = (each for each in book.worksheets if each.sheet_state == "visible")
            sheet.reset_dimensions()  # some programs write a wrong size
            width = max(map(len, sheet.values), default=0)
            csv.writer(copy).writerows([*row, *[None] * (width - len(row))] for row in sheet.values)
        except (KeyError, SyntaxError, ValueError) as error:
            raise BadZipFile(error) from None
        if others:
            logger.warning(
                "%s has %d sheets, and only the first, %r, is read.", file.name, len(others) + 1, sheet.title
            )
        copy.flush()
        yield from read_table(File(fsspec.filesystem("file"), copy.name, file.name, "utf-8", ","), known)


def _read_arrow(file: File, head: bytes) -> Iterator[Record]:
    with file.binary() as stream:
        if head.startswith(b"ARROW1"):
            table = pa.ipc.open_file(stream)
            batches = map(table.get_batch, range(table.num_record_batches))
        elif file.suffix == "arrow":
            batches = pa.ipc.open_stream(stream)
        else:
            batches = pq.ParquetFile(stream).iter_batches(batch_size=_FEW_ROWS)
        yield from arrow_records(batches)


def _needs_decoding(field: pa.Field) -> bool:
    inner = map(field.type.field, range(field.type.num_fields))
    return isinstance(field.type, pa.JsonType) or field.name in _OPEN_OBJECTS or any(map(_needs_decoding, inner))


def _decoded(value: Any, field: pa.Field, is_open: bool = False) -> Any:
    """With JSON columns parsed, and tool calls rid of the nulls that Arrow gives them for other rows' keys."""
    kind, is_open = field.type, is_open or field.name in _OPEN_OBJECTS
    if value is not None and isinstance(kind, pa.JsonType):
        return json.loads(value)
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {key: _decoded(x, kind.field(key), is_open) for key, x in value.items() if x is not None or not is_open}
    return [_decoded(item, kind.field(0), is_open) for item in value] if isinstance(value, list) else value
