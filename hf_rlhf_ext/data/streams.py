"""Opening a file whatever its compression and encoding."""

import io
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import IO, Any
from urllib.parse import urlsplit

import chardet
from fsspec.compression import compr
from fsspec.utils import infer_compression

from ..terminal import get_logger
from .errors import MAX_LINE, TOO_LONG, DataError, RowError

logger = get_logger(__name__)

Record = tuple[str, Any]
"""Where a record stands (`line 3`), and its columns, or the `RowError` that reading it gave."""

SPLIT_WORDS = {"train": "train|training", "validation": "validation|valid|val|dev", "test": "test|testing|eval"}
"""For each split, a pattern of the words that name it."""

_CHUNK = 2**16
_ENCODINGS = [
    "utf-8",
    "utf-8-sig",
    "utf-16",
    "utf-16-le",
    "utf-16-be",
    "utf-32",
    "cp1252",
    "cp1251",
    "gb18030",
    "cp932",
]


class TableRow(dict[str, str | None]):
    """A record from a table. All its cells are text, so a cell that looks like a list may or may not be one."""


@dataclass(frozen=True)
class File:
    """A file on an fsspec file system, and the name that messages call it by."""

    filesystem: Any
    path: str
    name: str
    encoding: str | None = None
    delimiter: str | None = None
    split: str = "train"  # for a JSON object that holds several

    @property
    def suffix(self) -> str:
        """The ending that tells the type: `jsonl` for `a.jsonl.gz`."""
        parts = self._file_name.split(".")[1:]
        parts = parts[:-1] if infer_compression(self._file_name) else parts
        return parts[-1] if parts else ""

    @property
    def _file_name(self) -> str:
        path = urlsplit(self.path).path if self.path.startswith(("http://", "https://")) else self.path
        return path.rsplit("/", 1)[-1].lower()

    @contextmanager
    def binary(self) -> Iterator[IO[bytes]]:
        with self.filesystem.open(self.path, "rb") as stream:
            gzipped = stream.read(2) == b"\x1f\x8b"  # the name may lie: browsers unpack downloads and keep `.gz`
        named = infer_compression(self._file_name)
        compression = "gzip" if gzipped else named if named not in ("gzip", "zip") else None
        with ExitStack() as stack:
            stream = stack.enter_context(self.filesystem.open(self.path, "rb"))
            yield stack.enter_context(compr[compression](stream, mode="rb")) if compression else stream

    @contextmanager
    def text(self) -> Iterator[IO[str]]:
        """The text, with every line ending as `\\n`. Bad bytes are kept as surrogates, to be refused with their row."""
        encoding = self.encoding or json.detect_encoding(self.head())
        with self.binary() as stream:
            yield io.TextIOWrapper(stream, encoding, "surrogateescape")

    def head(self) -> bytes:
        with self.binary() as stream:
            return stream.read(4096)

    def with_encoding(self) -> "File":
        """For tables and plain text, which unlike JSON need not be Unicode. Lines of ASCII say nothing about it."""
        if self.encoding:
            return self
        with replace(self, encoding="latin-1").text() as stream:  # a character for each byte
            lines = (line for line in iter(lambda: stream.readline(_CHUNK), "") if not line.isascii() or "\0" in line)
            sample = "".join(islice(lines, 200)).encode("latin-1")
        encoding = chardet.detect(sample, include_encodings=_ENCODINGS)["encoding"]
        if encoding and not encoding.lower().startswith("utf"):
            logger.warning("%s is not UTF-8, and is read as %s. If that is wrong, pass encoding=.", self.name, encoding)
        return replace(self, encoding=encoding)


def numbered_lines(stream: IO[str]) -> Iterator[tuple[int, str | RowError]]:
    """Each line with its number. One past the limit is an error, and is never held whole."""
    for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE + 1), ""), 1):
        if len(line) > MAX_LINE and not line.endswith("\n"):
            yield number, RowError(TOO_LONG)
            while line and not line.endswith("\n"):
                line = stream.readline(_CHUNK)
        else:
            yield number, line.lstrip("\ufeff")  # files joined with `cat` keep their byte-order marks


def fatal(file: File, line: int, cause: object) -> DataError:
    """A fault after which the rest of the file cannot be told apart into rows."""
    return DataError(f"{file.name}, line {line}: {cause}. The file cannot be read past this point.")
