"""Opening a file whatever its compression and encoding, and the limits that every reader keeps."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import IO, Any
from urllib.parse import urlsplit

from fsspec.compression import compr
from fsspec.utils import infer_compression

from ...terminal import get_logger
from ..errors import DataError, RowError

logger = get_logger(__name__)

MAX_LINE = 64 * 2**20
MAX_NESTING = 200
TOO_LONG = f"the row is longer than the limit of {MAX_LINE // 2**20} MiB"
TOO_DEEP = f"the nesting is deeper than the limit of {MAX_NESTING} levels"

Record = tuple[str, Any]
"""Where a record stands (`line 3`), and its columns, or the `RowError` that reading it gave."""

_CHUNK = 2**20
# Western text in Windows-1252 has no long runs of high bytes, none of its five unused ones, and no UTF-8 sequences.
_NOT_WINDOWS_1252 = re.compile(rb"[\x80-\xff]{5}|[\x81\x8d\x8f\x90\x9d]|[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]")


@dataclass(frozen=True)
class File:
    """A file on an fsspec file system, and the name that messages call it by."""

    filesystem: Any
    path: str
    name: str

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
    def text(self, encoding: str | None = None) -> Iterator[IO[str]]:
        """The text, with every line ending as `\\n`. Bad UTF-8 is kept as surrogates, to be refused with its row."""
        encoding = encoding or json.detect_encoding(self.head())
        with self.binary() as stream:
            errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"
            yield io.TextIOWrapper(stream, encoding, errors)

    def head(self) -> bytes:
        with self.binary() as stream:
            return stream.read(4096)

    def spreadsheet_encoding(self) -> str:
        """The Unicode encoding that the file is in, or Windows-1252, in which Excel saves by default."""
        encoding = json.detect_encoding(self.head())
        if encoding != "utf-8":
            return encoding
        try:
            for _ in codecs.iterdecode(self._chunks(), encoding):
                pass
        except UnicodeDecodeError:
            if not any(map(_NOT_WINDOWS_1252.search, self._chunks())):
                logger.warning("%s is not UTF-8, and is read as Windows-1252.", self.name)
                return "cp1252"
        return encoding

    def _chunks(self) -> Iterator[bytes]:
        with self.binary() as stream:
            yield from iter(lambda: stream.read(_CHUNK), b"")


def numbered_lines(stream: IO[str]) -> Iterator[tuple[int, str | RowError]]:
    """Each line with its number. One past the limit is an error, and is never held whole."""
    for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE + 1), ""), 1):
        if len(line) > MAX_LINE and not line.endswith("\n"):
            yield number, RowError(TOO_LONG)
            while line and not line.endswith("\n"):
                line = stream.readline(_CHUNK)
        else:
            yield number, line


def fatal(file: File, line: int, cause: object) -> DataError:
    """A fault after which the rest of the file cannot be told apart into rows."""
    return DataError(f"{file.name}, line {line}: {cause}. The file cannot be read past this point.")
