"""Choosing a file's reader, by its content first and its name second."""

import json
import lzma
import zlib
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ...terminal import get_logger
from ..columns import column_key
from ..errors import DataError
from .json_rows import is_json_object, read_json
from .streams import File, Record, numbered_lines
from .tables import read_table

logger = get_logger(__name__)

_JSON = ("json", "jsonl", "ndjson")
_TABLES = ("csv", "tsv", "tab")
_TEXT = ("txt", "text")
SUFFIXES = (*_JSON, *_TABLES, *_TEXT, "parquet", "pq", "arrow")

_REFUSED = {
    b"PK\x03\x04": "is a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "is an Excel workbook. Save the sheet as CSV",
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull`",
    b"<!doctype html": "is a web page, not the data. Download the raw file",
    b"<html": "is a web page, not the data. Download the raw file",
    b"{\\rtf": "is rich text. Save it as plain text",
}


def read_file(file: File, known: Collection[str]) -> Iterator[Record]:
    """The file's records. `known` holds the column names that the caller understands."""
    try:
        yield from _reader(file, known)
    except (pa.ArrowException, EOFError, zlib.error, lzma.LZMAError, UnicodeError) as error:
        raise DataError(f"{file.name} is damaged or cut short: {error}") from None
    except OSError as error:
        raise type(error)(f"{file.name} cannot be read: {error}") from None


def arrow_records(batches: Iterable[pa.RecordBatch | pa.Table]) -> Iterator[Record]:
    number = 0
    for batch in batches:
        encoded = [field for field in batch.schema if _holds_json(field.type)]
        for row in batch.to_pylist(maps_as_pydicts="lossy"):
            number += 1
            for field in encoded:
                row[field.name] = _decoded(row[field.name], field.type)
            yield f"row {number}", row


def _reader(file: File, known: Collection[str]) -> Iterator[Record]:
    head = file.head()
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
    if file.suffix in _TABLES or (len(cells) > 1 and any(column_key(cell) in known for cell in cells)):
        return read_table(file, known)
    if file.suffix in (*_TEXT, "md") and "\0" not in first:
        if len(cells) > 1:
            logger.warning("%s has tabs but no header, so each whole line is text. For columns, add one.", file.name)
        return _read_text(file)
    raise DataError(
        f"{file.name} is of no type that can be read. Its name should end in one of: {', '.join(SUFFIXES)}."
    )


def _read_text(file: File) -> Iterator[Record]:
    with file.text(file.spreadsheet_encoding()) as stream:
        for number, line in numbered_lines(stream):
            if not isinstance(line, str):
                yield f"line {number}", line
            elif line.strip():
                yield f"line {number}", {"text": line.removesuffix("\n").lstrip("\ufeff")}


def _read_arrow(file: File, head: bytes) -> Iterator[Record]:
    with file.binary() as stream:
        if head.startswith(b"ARROW1"):
            table = pa.ipc.open_file(stream)
            batches = map(table.get_batch, range(table.num_record_batches))
        elif file.suffix == "arrow":
            batches = pa.ipc.open_stream(stream)
        else:
            batches = pq.ParquetFile(stream).iter_batches(batch_size=1000)
        yield from arrow_records(batches)


def _holds_json(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.JsonType) or any(_holds_json(kind.field(i).type) for i in range(kind.num_fields))


def _decoded(value: Any, kind: pa.DataType) -> Any:
    if value is None or not _holds_json(kind):
        return value
    if isinstance(kind, pa.JsonType):
        return json.loads(value)
    if isinstance(value, dict):
        return {key: _decoded(item, kind.field(key).type) for key, item in value.items()}
    return [_decoded(item, kind.field(0).type) for item in value]
