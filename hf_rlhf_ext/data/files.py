"""Open a data file, whatever its file system, compression and encoding."""

import io
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import IO, Any
from urllib.parse import urlsplit

import chardet
from fsspec import AbstractFileSystem
from fsspec.compression import compr
from fsspec.utils import infer_compression

from ..terminal import get_logger
from .errors import MAX_LINE, TOO_LONG, DataError, RowError

logger = get_logger(__name__)

Record = tuple[str, Any]
"""Where a record stands in its file (`line 3`), and either its columns or the `RowError` that reading it gave."""

SPLIT_WORDS = {"train": "train|training", "validation": "validation|valid|val|dev", "test": "test|testing|eval"}
"""For each split, a pattern of the words that name it."""

_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK_CHARACTERS = 2**16
_ENCODING_SAMPLE_LINES = 200
_UNICODE_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_WINDOWS_ENCODINGS = ["cp1252", "cp1251", "gb18030", "cp932"]


class TableRow(dict[str, str | None]):
    """A record from a table. All its cells are text, so a cell that looks like a list may or may not be one."""


@dataclass(frozen=True)
class File:
    """A file on an fsspec file system, with the user's settings for reading it.

    Attributes:
        name: What messages call the file.
        encoding: The encoding of its text, or None to detect the encoding.
        delimiter: The delimiter of a table, or None to detect the delimiter.
        split: The split to read, if the file is a JSON object that holds several.
    """

    filesystem: AbstractFileSystem
    path: str
    name: str
    encoding: str | None = None
    delimiter: str | None = None
    split: str = "train"

    @property
    def suffix(self) -> str:
        """The ending that tells the file's type: `jsonl` for `a.jsonl.gz`."""
        endings = self._base_name.split(".")[1:]
        if infer_compression(self._base_name):
            endings = endings[:-1]
        return endings[-1] if endings else ""

    @property
    def _base_name(self) -> str:
        path = self.path
        if path.startswith(("http://", "https://")):
            path = urlsplit(path).path  # without the query
        return path.rsplit("/", 1)[-1].lower()

    @contextmanager
    def binary(self) -> Iterator[IO[bytes]]:
        """Open the file's decompressed bytes."""
        compression = self._compression()
        with ExitStack() as stack:
            stream = stack.enter_context(self.filesystem.open(self.path, "rb"))
            if compression:
                stream = stack.enter_context(compr[compression](stream, mode="rb"))
            yield stream

    def _compression(self) -> str | None:
        # The first bytes decide about gzip, because browsers unpack a download and keep `.gz` in its name.
        with self.filesystem.open(self.path, "rb") as stream:
            if stream.read(2) == _GZIP_MAGIC:
                return "gzip"
        compression = infer_compression(self._base_name)
        return None if compression in ("gzip", "zip") else compression

    @contextmanager
    def text(self) -> Iterator[IO[str]]:
        """Open the file's text, with every line ending as `\\n`.

        Bytes that cannot be decoded are kept as surrogates, so that the error for them can name their row.
        """
        encoding = self.encoding or json.detect_encoding(self.head())
        with self.binary() as stream:
            yield io.TextIOWrapper(stream, encoding, "surrogateescape")

    def head(self) -> bytes:
        """Return the first few thousand decompressed bytes."""
        with self.binary() as stream:
            return stream.read(4096)

    def with_encoding(self) -> "File":
        """Return the file with its encoding detected. Tables and plain text, unlike JSON, need not be Unicode."""
        if self.encoding:
            return self
        # Latin-1 gives one character for each byte. Lines of plain ASCII say nothing about the encoding.
        with replace(self, encoding="latin-1").text() as stream:
            lines = iter(lambda: stream.readline(_CHUNK_CHARACTERS), "")
            telling_lines = (line for line in lines if not line.isascii() or "\0" in line)
            sample = "".join(islice(telling_lines, _ENCODING_SAMPLE_LINES)).encode("latin-1")
        encoding = chardet.detect(sample, include_encodings=_UNICODE_ENCODINGS + _WINDOWS_ENCODINGS)["encoding"]
        if encoding and not encoding.lower().startswith("utf"):
            logger.warning("%s is not UTF-8, and is read as %s. If that is wrong, pass encoding=.", self.name, encoding)
        return replace(self, encoding=encoding)


def numbered_lines(stream: IO[str]) -> Iterator[tuple[int, str | RowError]]:
    """Yield each line with its number. A line over the limit gives an error, and is never held in memory whole."""
    for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE + 1), ""), 1):
        if len(line) > MAX_LINE and not line.endswith("\n"):
            yield number, RowError(TOO_LONG)
            while line and not line.endswith("\n"):
                line = stream.readline(_CHUNK_CHARACTERS)
        else:
            yield number, line.lstrip("\ufeff")  # files that were joined with `cat` keep their byte-order marks


def unreadable_from(file: File, line: int, cause: object) -> DataError:
    """Build the error for a fault after which the rest of the file cannot be divided into rows."""
    return DataError(f"{file.name}, line {line}: {cause}. The file cannot be read past this point.")
