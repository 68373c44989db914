"""What a source names (files, a Hub dataset or rows in memory, and how much of it), and which reader each file gets."""

import csv
import json
import lzma
import math
import os
import re
import tempfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import datasets
import fsspec
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
from datasets.naming import camelcase_to_snakecase
from fsspec import AbstractFileSystem
from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError

from ..terminal import get_logger
from .column_names import column_key
from .columns import Overrides
from .errors import MAX_LINE, TOO_LONG, DataError, RowError, counted
from .files import SPLIT_WORDS, File, Record, numbered_lines
from .readers import is_json_object, read_json, read_table
from .vendors import TOOL_COLUMNS

logger = get_logger(__name__)

_MOST_STREAMED = 100_000
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SPLIT = re.compile(r"([\w.-]+)(?:\[(-?\d+%?)?:(-?\d+%?)?\])?")
_METADATA = ("dataset_info.json", "dataset_infos.json", "readme.txt", "license.txt", "requirements.txt")
_TIMEOUT_SECONDS = 5

Part = tuple[str, Iterator[Record]]
"""The name and the records of one file or dataset. Each part has a format of its own."""

_JSON = ("json", "jsonl", "ndjson")
_TABLES = ("csv", "tsv", "tab")
_TEXT = ("txt", "text")
SUFFIXES = (*_JSON, *_TABLES, *_TEXT, "xlsx", "parquet", "pq", "arrow")
_OPEN_OBJECTS = {*TOOL_COLUMNS, "tool_calls", "function_call", "function_response"}
_OPEN_OBJECTS |= {"tooluse", "toolresult", "functioncall", "functionresponse"}
_FEW_ROWS = 8  # at a time, as each may be near the limit

_REFUSED = {
    b"PK\x03\x04": "is a zip archive, or an Excel workbook not named .xlsx. Unpack or rename it",
    b"\xd0\xcf\x11\xe0": "is an old or a locked Excel workbook. Save it as .xlsx or CSV",
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull`",
    b"<!doctype html": "is a web page, not the data. Download the raw file",
    b"<html": "is a web page, not the data. Download the raw file",
    b"{\\rtf": "is rich text. Save it as plain text",
}


@dataclass(frozen=True)
class Source:
    path: Any
    name: str | None = None
    split: str = "train"
    columns: Overrides | None = None
    ratio: float = 1.0
    encoding: str | None = None
    delimiter: str | None = None

    def __post_init__(self) -> None:
        if self.delimiter is not None and (not isinstance(self.delimiter, str) or len(self.delimiter) != 1):
            raise DataError(f"delimiter={self.delimiter!r} is not one character.")
        try:
            "a".encode(self.encoding or "utf-8")
        except (LookupError, TypeError):
            raise DataError(f"encoding={self.encoding!r} is not a name such as utf-8, cp1250 or big5.") from None


def parse_sources(sources: Any, default: Source) -> list[Source]:
    """The settings of `default` serve the sources that do not give their own."""
    listed = list(sources) if isinstance(sources, list | tuple) else [sources]
    if not listed:
        raise DataError("No source was given. Name a file, a folder or a Hub dataset.")
    return [_parse(source, default) for source in listed]


def open_source(source: Source, known: Collection[str]) -> tuple[list[Part], str | None]:
    """The source's parts, unread as yet, and the split whose slice is still to be taken from their rows."""
    data, name = source.path, "the dataset"
    if isinstance(data, str):
        name = data
        try:
            filesystem, path = fsspec.url_to_fs(data)
        except (ImportError, ValueError) as error:
            raise DataError(f"{data} cannot be opened: {error}") from None
        markers = (f"{path}/state.json", f"{path}/dataset_dict.json")
        if not filesystem.isfile(path) and any(map(filesystem.isfile, markers)):
            data = datasets.load_from_disk(data)
        elif files := [File(filesystem, path, name)] if filesystem.isfile(path) else _files(filesystem, path, source):
            given: dict[str, Any] = {"encoding": source.encoding, "delimiter": source.delimiter}
            given["split"] = _split_parts(source.split)[0]
            return [(file.name, read_file(replace(file, **given), known)) for file in files], source.split
        elif _HUB_ID.fullmatch(data) and File(filesystem, path, name).suffix not in SUFFIXES:
            return [(name, _records(load_from_hub(data, source.name, source.split)))], None
        else:
            raise FileNotFoundError(f"{data}: no such file or folder (looked for {path}).")
    if isinstance(data, datasets.DatasetDict | datasets.IterableDatasetDict):
        split = _split_parts(source.split)[0]
        if split not in data:
            raise DataError(f"{name} has no split {split!r}; it has {', '.join(map(str, data))}. Pass split=.")
        data = data[split]
    return [(name, _records(data))], source.split


def split_slice(split: str, count: int) -> slice:
    """The rows that `train[:100]` or `train[10%:]` takes of `count`, rounded as `datasets` does."""
    bounds = _split_parts(split)[1:]
    return slice(*(b and (round(int(b[:-1]) * count / 100) if b.endswith("%") else int(b)) for b in bounds))


def _split_parts(split: str) -> tuple[Any, ...]:
    match = _SPLIT.fullmatch(split.replace(" ", ""))
    if not match:
        raise DataError(f"split={split!r} is not a name with an optional slice, like train, train[:100] or test[5%:].")
    return match.groups()


def _parse(source: Any, default: Source) -> Source:
    if isinstance(source, str) and source.lstrip().startswith("{"):  # a command line can give only strings
        try:
            source = json.loads(source)
        except ValueError as error:
            raise DataError(f"The source {source!r} starts like a JSON object, but is not one: {error}.") from None
    if isinstance(source, datasets.Dataset | datasets.IterableDataset | datasets.DatasetDict):
        return replace(default, path=source)
    if isinstance(source, str | os.PathLike):
        path, mark, ratio = str(os.fspath(source)).rpartition("::")
        if not mark or "://" in ratio:
            return replace(default, path=path + mark + ratio)
        return replace(default, path=path, ratio=_ratio(ratio, path))
    keys = [field.name for field in fields(Source)]
    if not isinstance(source, Mapping) or source.get("path") is None or not source.keys() <= set(keys):
        raise DataError(
            f"{source!r:.100} is not a source. Give a path, a Hub id, a Dataset (Dataset.from_list makes one of rows), "
            f"or a dict with `path` and any of {', '.join(keys[1:])}."
        )
    given = {key: value for key, value in source.items() if value is not None and key != "path"}
    if "ratio" in given:
        given["ratio"] = _ratio(given["ratio"], source["path"])
    return replace(_parse(source["path"], default), **given)


def _ratio(value: Any, path: Any) -> float:
    try:
        ratio = float(value)
    except (TypeError, ValueError):
        ratio = math.nan
    if not 0 < ratio < math.inf:
        raise DataError(
            f"{path}: the ratio {value!r} is not a number above 0, such as 0.3 for 30% or 2 for two passes."
        )
    return ratio


def _files(filesystem: AbstractFileSystem, path: str, source: Source) -> list[File]:
    """The files that a glob matches, or a folder's files for the split."""
    if not filesystem.isdir(path):
        matches = filesystem.glob(path) if re.search(r"[*?\[]", path) else []
        return [File(filesystem, match, match) for match in sorted(matches) if filesystem.isfile(match)]
    root = path.rstrip("/")
    inside = {found[len(root) + 1 :]: found for found in sorted(filesystem.find(root))}
    files = {
        name: File(filesystem, found, f"{source.path.rstrip('/')}/{name}")
        for name, found in inside.items()
        if not re.search(r"(^|/)(\.|__|~\$)", name) and name.rsplit("/", 1)[-1].lower() not in _METADATA
    }
    files = {name: file for name, file in files.items() if file.suffix in SUFFIXES}
    files = {name: file for name, file in files.items() if file.suffix != "xlsx"} or files  # else they may be copies
    if not files:
        raise FileNotFoundError(f"{source.path}: the folder holds no file that ends in {', '.join(SUFFIXES)}.")
    return _of_split(files, source)


def _of_split(files: dict[str, File], source: Source) -> list[File]:
    """A folder's files for the split, so that its test set is never trained on."""

    def named(words: str) -> list[str]:
        return [name for name in files if re.search(rf"(?<![a-z])({words})(?![a-z])", name.lower())]

    split = _split_parts(source.split)[0]
    names = named(SPLIT_WORDS.get(split, re.escape(split.lower())))
    if not names and split == "train":
        names = sorted(files.keys() - set(named("|".join(SPLIT_WORDS.values()))))
    if source.name:
        names = [name for name in names if source.name in name.split("/")]
    if not names:
        raise DataError(f"{source.path} has no file for the split {split!r}: it holds {', '.join(list(files)[:10])}.")
    if others := [name for name in files if name not in names]:
        left = counted(len(others), "file")
        logger.warning("%s: left out %s not of the split %r: %s.", source.path, left, split, ", ".join(others[:5]))
    return [files[name] for name in names]


def _records(data: Any) -> Iterator[Record]:
    if isinstance(data, datasets.Dataset) and data.format["type"] != "custom":
        return arrow_records(data.with_format("arrow").iter(batch_size=1000))
    return ((f"row {number}", row) for number, row in enumerate(_bounded(data), 1))


def _bounded(data: Any) -> Iterator[Any]:
    """A stream may never end. One that says how long it is may have that many rows."""
    is_stream = isinstance(data, datasets.IterableDataset)
    stated = sum(split.num_examples for split in (data.info.splits or {}).values()) if is_stream else len(data)
    yield from islice(rows := iter(data), limit := max(stated, _MOST_STREAMED))
    if next(rows, None) is not None:
        raise DataError(
            f"The stream has over {limit:,} rows, and may never end. Give it to the trainer as it is, or make a "
            "Dataset of it with Dataset.from_generator."
        )


def load_from_hub(path: str, name: str | None, split: str) -> datasets.Dataset:
    cached = Path(datasets.config.HF_DATASETS_CACHE).glob(f"*{camelcase_to_snakecase(path.rpartition('/')[2])}")
    try:
        if not any(cached) and not _answers(path):  # `datasets` would retry a dead network for half a minute or more
            raise ConnectionError
        return datasets.load_dataset(path, name, split=split)
    except ConnectionError as error:
        cause = "the Hugging Face Hub cannot be reached and the cache has no copy"
        raise ConnectionError(f"{path} is no local file or folder; {cause}. Give the path of a file.") from error
    except OSError as error:
        cause = "the Hugging Face Hub does not serve it. Check the name, the connection and `hf auth login`"
        raise FileNotFoundError(f"{path} is no local file or folder, and {cause}. ({error})") from error
    except (ValueError, RuntimeError) as error:
        example = f'{{"path": "{path}", "name": CONFIG, "split": SPLIT}}'
        raise DataError(f"{path}: {error}\nA source can name its config and split: {example}.") from error


def _answers(path: str) -> bool:
    try:
        HfApi().dataset_info(path, timeout=_TIMEOUT_SECONDS, expand=["sha"])
    except Exception as error:  # the HTTP client's errors, whose classes change with its version
        return isinstance(error, HfHubHTTPError)
    return True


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
        return read_json(file, known)
    with file.text() as stream:
        first = next((line.strip() for _, line in numbered_lines(stream) if isinstance(line, str) and line.strip()), "")
    if is_json_object(first) or first in ("[", "{") or first.startswith('[{"'):
        return read_json(file, known)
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
    is_open = column_key(field.name) in _OPEN_OBJECTS or field.name == "input"
    return isinstance(field.type, pa.JsonType) or is_open or any(map(_needs_decoding, inner))


def _decoded(value: Any, field: pa.Field, is_open: bool = False) -> Any:
    """With JSON columns parsed, and tool calls rid of the nulls that Arrow gives them for other rows' keys."""
    kind, is_open = field.type, is_open or column_key(field.name) in _OPEN_OBJECTS
    if value is not None and isinstance(kind, pa.JsonType):
        return json.loads(value)
    if isinstance(value, dict) and pa.types.is_struct(kind):
        is_open = is_open or value.get("type") == "tool_use"  # Anthropic's call, whose arguments are its `input`
        return {key: _decoded(x, kind.field(key), is_open) for key, x in value.items() if x is not None or not is_open}
    return [_decoded(item, kind.field(0), is_open) for item in value] if isinstance(value, list) else value
