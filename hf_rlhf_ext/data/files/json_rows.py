"""JSON Lines, JSON arrays and indented objects, whatever the file is called, read a record at a time.

`ijson` would stream an array too, but it refuses NaN and long integers, which Python writes, and names no line.
"""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, Any

from ..errors import MAX_LINE, MAX_NESTING, TOO_DEEP, TOO_LONG, RowError, wrong_type
from ..values import is_too_deep
from .streams import File, Record, fatal, numbered_lines

_WRAPPERS = ("data", "rows", "records", "examples", "items", "samples", "dataset", "train", "prompts")
_SPACE = re.compile(r"[\s\ufeff]*")
_WINDOW = 2**20


def read_json(file: File) -> Iterator[Record]:
    with file.text() as stream:
        opening = [line for _, line in islice(_filled_lines(stream), 2)]
    with file.text() as stream:
        lines = ((f"line {n}", _parse(line) if isinstance(line, str) else line) for n, line in _filled_lines(stream))
        values = lines if _is_json_lines(opening) else _Document(file, stream).values()
        first = list(islice(values, 2))
        for where, value in _unwrapped(*first[0]) if len(first) == 1 else chain(first, values):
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


def _unwrapped(where: str, value: Any) -> list[Record]:
    """The rows of a file that is one object, such as `{"version": 1, "data": [...]}`."""
    keys = [key for key in _WRAPPERS if isinstance(value, dict) and isinstance(value.get(key), list)]
    if len(keys) != 1 or {"prompt", "instruction", "question", "text", "messages", "columns"} & value.keys():
        return [(where, value)]
    return [(f'item {number} of "{keys[0]}"', item) for number, item in enumerate(value[keys[0]], 1)]


def _columns(value: object) -> Any:
    if isinstance(value, dict | RowError):
        return value
    if isinstance(value, str):
        return {"text": value}
    if isinstance(value, list) and value and isinstance(value[0], dict) and {"role", "from"} & value[0].keys():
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
                    raise fatal(self.file, self.line, "not valid JSON (expected a comma or the closing bracket)")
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
                    raise fatal(self.file, self.line, TOO_LONG) from None
                if not (open_ended and self._read_more()):
                    raise fatal(self.file, line, f"not valid JSON ({error.msg.removesuffix(' at')})") from None
            except RecursionError:
                raise fatal(self.file, self.line, TOO_DEEP) from None
            except ValueError as error:
                raise fatal(self.file, self.line, error) from None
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
