"""Rows into a memory-mapped `Dataset`, with every value as it was written.

A column's type is known only after its last row. So rows wait in a scratch file while their types are noted, and are
written as Arrow afterwards. Memory holds one batch.
"""

import datetime
import decimal
import json
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import datasets
import pyarrow as pa

from ..records import Row
from .errors import MAX_COLUMNS, TOO_WIDE, DataError, RowError

_BATCH_ROWS = 1000
_BATCH_BYTES = 32 * 2**20
_MAX_ARROW_DEPTH = 16
_NUMBERS = ("bool", "int64", "float64")
_SCALARS = {bool: "bool", float: "float64", bytes: "binary", datetime.date: "date32", type(None): None}
_MIXED = "json"

# None (only nulls so far), a name of an Arrow type, _MIXED, [item] for a list, or {key: type} for an object.
Shape = Any


@dataclass
class ExactJson(datasets.Json):
    """`Json`, whose own codec turns "007" into 7, rounds floats and refuses long integers."""

    def encode_example(self, example_data: object) -> str | None:
        return None if example_data is None else json.dumps(example_data, ensure_ascii=False, default=_jsonable)

    def decode_example(self, example_data: str | None, token_per_repo_id: Any = None) -> Any:
        return None if example_data is None else json.loads(example_data)


class RowStore:
    """Collects rows. In the columns named `numeric`, a mix of kinds of number becomes the widest of them."""

    def __init__(self, numeric: Iterable[str] = ()) -> None:
        self.count = 0
        self._numeric = frozenset(numeric)
        self._shapes: dict[str, Shape] = {}
        self._batch: list[bytes] = []
        self._batch_bytes = 0
        self._batches = 0
        self._scratch = tempfile.TemporaryFile(dir=_folder().name)  # noqa: SIM115 (closed by `rows`)

    def add(self, row: Row) -> None:
        shapes = [(name, _shape(value, name, 0)) for name, value in row.items()]
        if len(self._shapes) + sum(name not in self._shapes for name in row) > MAX_COLUMNS:
            raise RowError(TOO_WIDE)
        for name, shape in shapes:
            known = self._shapes.setdefault(name, shape)
            if known != shape:
                self._shapes[name] = _merge(known, shape, name in self._numeric)
        self._batch.append(pickle.dumps(row))
        self._batch_bytes += len(self._batch[-1])
        self.count += 1
        if len(self._batch) >= _BATCH_ROWS or self._batch_bytes >= _BATCH_BYTES:
            self._flush()

    def rewritten(self, change: Callable[[Row], Row]) -> "RowStore":
        """A store of the changed rows, which replaces this one."""
        store = RowStore(self._numeric)
        for batch in self._read():
            for row in batch:
                store.add(change(row))
        return store

    def finish(self) -> datasets.Dataset:
        features = datasets.Features({name: _feature(shape) for name, shape in self._shapes.items()})
        schema = features.arrow_schema
        tables = (pa.table([self._column(batch, field) for field in schema], schema=schema) for batch in self._read())
        return write_tables(tables, features)

    def _column(self, batch: list[Row], field: pa.Field) -> pa.Array:
        values, shape = [row.get(field.name) for row in batch], self._shapes[field.name]
        if shape == _MIXED:
            values = list(map(ExactJson().encode_example, values))
        elif field.name in self._numeric and shape in _NUMBERS[1:]:
            values = [value if value is None else (int if shape == "int64" else float)(value) for value in values]
        return pa.array(values, field.type)

    def _flush(self) -> None:
        if self._batch:
            pickle.dump(self._batch, self._scratch)
            self._batch, self._batch_bytes, self._batches = [], 0, self._batches + 1

    def _read(self) -> Iterator[list[Row]]:
        self._flush()
        with self._scratch as scratch:
            scratch.seek(0)
            for _ in range(self._batches):
                yield list(map(pickle.loads, pickle.load(scratch)))


def write_tables(tables: Iterable[pa.Table], features: datasets.Features) -> datasets.Dataset:
    """A `Dataset` mapped from a temporary file, which lasts as long as this process."""
    with (
        tempfile.NamedTemporaryFile(dir=_folder().name, suffix=".arrow", delete=False) as file,
        pa.ipc.new_stream(file, features.arrow_schema) as writer,
    ):
        for table in tables:
            writer.write_table(table)
    try:
        return datasets.Dataset.from_file(file.name, info=datasets.DatasetInfo(features=features))
    except OSError as error:
        raise DataError(f"The rows are more than the memory limit (ulimit -v) lets this process map: {error}") from None


@cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="hf-rlhf-ext-", ignore_cleanup_errors=True)


def _shape(value: Any, column: str, depth: int) -> Shape:
    kind = type(value)
    if kind is str:
        if not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError:
                raise RowError(
                    "is not valid UTF-8 (encoding= names another), or holds half of a surrogate pair", column
                ) from None
        return "string"
    if kind is int:
        return "int64" if -(2**63) <= value < 2**63 else _MIXED
    if kind is list:
        item = None
        for shape in (_shape(element, column, depth + 1) for element in value):
            if shape != item:
                item = _merge(item, shape, False)
        return _MIXED if item == _MIXED or depth > _MAX_ARROW_DEPTH else [item]
    if kind is dict:
        fields = {key: _shape(element, column, depth + 1) for key, element in value.items()}
        plain = fields and _MIXED not in fields.values() and all(type(key) is str for key in fields)
        return fields if plain and depth <= _MAX_ARROW_DEPTH else _MIXED
    if kind is datetime.datetime and value.tzinfo is None:
        return "timestamp[us]"
    return _SCALARS.get(kind, _MIXED)


def _merge(first: Shape, second: Shape, widen: bool) -> Shape:
    if first is None or second is None or first == second:
        return second if first is None else first
    if widen and first in _NUMBERS and second in _NUMBERS:
        return max(first, second, key=_NUMBERS.index)
    if isinstance(first, list) and isinstance(second, list):
        item = _merge(first[0], second[0], False)
        return _MIXED if item == _MIXED else [item]
    # Objects with unlike keys are mixed too: a struct would give each the other's keys, as nulls.
    if isinstance(first, dict) and isinstance(second, dict) and first.keys() == second.keys():
        fields = {key: _merge(first[key], second[key], False) for key in first}
        return _MIXED if _MIXED in fields.values() else fields
    return _MIXED


def _feature(shape: Shape) -> Any:
    if isinstance(shape, list):
        return datasets.List(_feature(shape[0]))
    if isinstance(shape, dict):
        return {key: _feature(field) for key, field in shape.items()}
    return ExactJson() if shape == _MIXED else datasets.Value(shape or "null")


def _jsonable(value: object) -> Any:
    if isinstance(value, decimal.Decimal):
        return float(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)
