"""Read the records of a JSON or JSON Lines file, one at a time.

`ijson` could stream a JSON array too. But it refuses NaN and long integers, which Python writes, and its errors name
no line.
"""

import json
import re
from collections.abc import Collection, Iterator
from itertools import chain, islice
from typing import IO

from ..records import Row
from .errors import MAX_LINE, MAX_NESTING, TOO_DEEP, TOO_LONG, RowError, wrong_type
from .files import File, Record, numbered_lines, unreadable_from
from .json_layouts import find_records
from .values import is_too_deep
from .vendors import is_message

_WHITESPACE = re.compile(r"[\s\ufeff]*")
_WINDOW = 2**20  # the least number of characters that are read at a time
_LONGEST_TOKEN = 16  # an error this near the end of the window may come from a number or a word that the window cuts


def read_json(file: File, known_columns: Collection[str]) -> Iterator[Record]:
    """Yield the records of `file`. Its content, and not its name, decides whether it is JSON Lines.

    Args:
        known_columns: The column names that the loader understands, for a file that is a single object.
    """
    with file.text() as stream:
        first_lines = [line for _, line in islice(_nonblank_lines(stream), 2)]
    with file.text() as stream:
        values = _parse_lines(stream) if _is_json_lines(first_lines) else _StreamingParser(file, stream).values()
        first_values = list(islice(values, 2))

        records = None
        if len(first_values) == 1 and isinstance(document := first_values[0][1], dict):
            records = find_records(document, file, known_columns)
        for where, value in chain(first_values, values) if records is None else records:
            yield where, _as_record(value)


def is_json_object(line: str) -> bool:
    return line.startswith("{") and isinstance(_parse_line(line), dict)


def _is_json_lines(first_lines: list[str | RowError]) -> bool:
    """Tell JSON Lines from one JSON document by the first two lines, either of which may be broken."""
    first, second = [*first_lines, "", ""][:2]
    if isinstance(first, RowError):
        # The line is too long for a record. If no line follows it, it is an array on one line.
        return bool(second)
    opens_an_array = first.lstrip().startswith("[")
    if not isinstance(_parse_line(first), RowError):
        return bool(second) or not opens_an_array
    # The first line is no whole value: it is either a broken record, or the start of a document.
    goes_on = first.rstrip().endswith(("{", "[", "},")) or str(second).lstrip().startswith(('"', "["))
    return not (opens_an_array or goes_on)


def _nonblank_lines(stream: IO[str]) -> Iterator[tuple[int, str | RowError]]:
    for number, line in numbered_lines(stream):
        if isinstance(line, RowError) or line.strip():
            yield number, line


def _parse_lines(stream: IO[str]) -> Iterator[Record]:
    for number, line in _nonblank_lines(stream):
        yield f"line {number}", line if isinstance(line, RowError) else _parse_line(line)


def _build_object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """Refuse a key that has two values, where `json` would silently keep the last."""
    result = dict(pairs)
    if len(result) < len(pairs):
        for key, value in pairs:
            if result[key] != value:
                raise RowError("stands twice in one object, with different values", key)
    return result


# With `strict=False`, a text may hold a raw tab or line break.
_DECODER = json.JSONDecoder(object_pairs_hook=_build_object, strict=False)


def _parse_line(line: str) -> object:
    """Return the line's value, or the `RowError` that says why it has none."""
    try:
        value = _DECODER.decode(line)
    except json.JSONDecodeError as error:
        return RowError(f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.pos + 1})")
    except RecursionError:
        return RowError(TOO_DEEP)
    except ValueError as error:
        return RowError(str(error))
    # Counting brackets is quick, and spares most lines the walk through their value.
    if line.count("[") + line.count("{") > MAX_NESTING and is_too_deep(value):
        return RowError(TOO_DEEP)
    return value


def _as_record(value: object) -> Row | RowError:
    """Give a bare text or a bare chat the column that it lacks."""
    if isinstance(value, dict | RowError):
        return value
    if isinstance(value, str):
        return {"text": value}
    if isinstance(value, list) and value and is_message(value[0]):
        return {"messages": value}
    return RowError(f"the row {wrong_type('', value, 'an object').cause}")


class _StreamingParser:
    """Parses JSON values that may span lines, from a window of the file that moves forward.

    An array at the top level gives its items one at a time, so the size of that array has no limit.
    """

    def __init__(self, file: File, stream: IO[str]) -> None:
        self._file = file
        self._stream = stream
        self._window = ""
        self._position = 0  # in the window
        self._line = 1  # in the file

    def values(self) -> Iterator[Record]:
        while character := self._peek():
            if character == "[":
                yield from self._array_items()
            else:
                yield f"line {self._line}", self._next_value()

    def _array_items(self) -> Iterator[Record]:
        self._position += 1  # past the opening bracket
        count = 0
        while self._peek() != "]":
            count += 1
            yield f"line {self._line} (item {count})", self._next_value()
            if self._peek() == ",":
                self._position += 1
            elif self._peek() != "]":
                cause = "not valid JSON (expected a comma or the closing bracket)"
                raise unreadable_from(self._file, self._line, cause)
        self._position += 1  # past the closing bracket

    def _peek(self) -> str:
        """Move to the next character that is not whitespace, and return it. Return "" at the end of the file."""
        while True:
            if whitespace := _WHITESPACE.match(self._window, self._position):
                self._advance_to(whitespace.end())
            if self._position < len(self._window) or not self._read_more():
                return self._window[self._position : self._position + 1]

    def _next_value(self) -> object:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._window, self._position)
                break
            except json.JSONDecodeError as error:
                self._read_more_or_raise(error)
            except RecursionError:
                raise unreadable_from(self._file, self._line, TOO_DEEP) from None
            except ValueError as error:
                raise unreadable_from(self._file, self._line, error) from None

        length = end - self._position
        self._advance_to(end)
        if length > MAX_LINE:
            return RowError(TOO_LONG)
        if is_too_deep(value):
            return RowError(TOO_DEEP)
        return value

    def _read_more_or_raise(self, error: json.JSONDecodeError) -> None:
        """Widen the window if the window's end may be the cause of `error`. Otherwise the file is at fault."""
        error_line = self._line + self._window.count("\n", self._position, error.pos)
        may_be_cut = len(self._window) - error.pos < _LONGEST_TOKEN or error.msg.startswith("Unterminated")
        if may_be_cut and len(self._window) - self._position > MAX_LINE:
            raise unreadable_from(self._file, self._line, TOO_LONG) from None
        if not (may_be_cut and self._read_more()):
            cause = f"not valid JSON ({error.msg.removesuffix(' at')})"
            raise unreadable_from(self._file, error_line, cause) from None

    def _advance_to(self, position: int) -> None:
        self._line += self._window.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Drop what has been parsed, and read on. Return whether the file had more."""
        unparsed = self._window[self._position :]
        # The window at least doubles, so that parsing a long value again and again takes linear time in all.
        more = self._stream.read(max(_WINDOW, len(unparsed)))
        self._window = unparsed + more
        self._position = 0
        return bool(more)
