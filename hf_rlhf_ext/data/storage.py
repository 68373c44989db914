"""Write rows into a memory-mapped `Dataset`, with every value as the file had it.

A column's type is known only after its last row. So the rows wait in a scratch file while the type of each column is
noted, and they are written as Arrow afterwards. Memory holds one batch at a time.
"""

import datetime
import decimal
import json
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

import datasets
import pyarrow as pa

from ..records import Row
from .errors import MAX_COLUMNS, TOO_WIDE, DataError, RowError

ValueType: TypeAlias = "None | str | list[ValueType] | dict[str, ValueType]"
"""The type of a column, or of a value inside one.

It is None while only nulls have been seen, the name of an Arrow type, `_JSON`, `[item type]` for a list, or
`{key: type}` for an object.
"""

_JSON = "json"  # for values that no one Arrow type can hold unchanged
_NUMBER_TYPES = ("bool", "int64", "float64")  # from the narrowest to the widest
_SCALAR_TYPES = {bool: "bool", float: "float64", bytes: "binary", datetime.date: "date32", type(None): None}
_MAX_ARROW_DEPTH = 16
_BATCH_ROWS = 1000
_BATCH_BYTES = 32 * 2**20


@dataclass
class ExactJson(datasets.Json):
    """A JSON column that keeps its values. `datasets.Json` turns "007" into 7, rounds floats and refuses long ints."""

    def encode_example(self, example_data: object) -> str | None:
        if example_data is None:
            return None
        return json.dumps(example_data, ensure_ascii=False, default=_to_jsonable)

    def decode_example(self, example_data: str | None, token_per_repo_id: object = None) -> object:
        if example_data is None:
            return None
        return json.loads(example_data)


class RowStore:
    """Collects rows one at a time, and then turns them into a `Dataset`.

    Args:
        numeric_columns: Columns in which a mix of booleans, integers and floats becomes the widest of those types. In
            any other column, such a mix is stored as JSON.

    Attributes:
        count: The number of rows that have been added.
    """

    def __init__(self, numeric_columns: Iterable[str] = ()) -> None:
        self.count = 0
        self._numeric_columns = frozenset(numeric_columns)
        self._column_types: dict[str, ValueType] = {}
        self._batch: list[bytes] = []
        self._batch_bytes = 0
        self._flushed_batches = 0
        self._scratch = tempfile.TemporaryFile(dir=_scratch_folder().name)  # noqa: SIM115 (`_read_batches` closes it)

    def add(self, row: Row) -> None:
        """Add a row. A row that raises a `RowError` leaves the store as it was."""
        types = {column: _infer_type(value, column, depth=0) for column, value in row.items()}
        new_columns = [column for column in row if column not in self._column_types]
        if len(self._column_types) + len(new_columns) > MAX_COLUMNS:
            raise RowError(TOO_WIDE)

        for column, value_type in types.items():
            known_type = self._column_types.setdefault(column, value_type)
            if known_type != value_type:
                widen = column in self._numeric_columns
                self._column_types[column] = _merge_types(known_type, value_type, widen_numbers=widen)

        self._batch.append(pickle.dumps(row))
        self._batch_bytes += len(self._batch[-1])
        self.count += 1
        if len(self._batch) >= _BATCH_ROWS or self._batch_bytes >= _BATCH_BYTES:
            self._flush()

    def rewritten(self, change: Callable[[Row], Row]) -> "RowStore":
        """Return a new store with `change` applied to each row. This store cannot be used afterwards."""
        store = RowStore(self._numeric_columns)
        for batch in self._read_batches():
            for row in batch:
                store.add(change(row))
        return store

    def finish(self) -> datasets.Dataset:
        """Return the rows as a `Dataset`. This store cannot be used afterwards."""
        features = datasets.Features({column: _to_feature(each) for column, each in self._column_types.items()})
        schema = features.arrow_schema
        tables = (
            pa.table([self._to_array(batch, field) for field in schema], schema=schema)
            for batch in self._read_batches()
        )
        return write_tables(tables, features)

    def _to_array(self, batch: list[Row], field: pa.Field) -> pa.Array:
        values = [row.get(field.name) for row in batch]
        column_type = self._column_types[field.name]
        if column_type == _JSON:
            return pa.array(list(map(ExactJson().encode_example, values)), field.type)
        if field.name in self._numeric_columns and column_type in ("int64", "float64"):
            convert = int if column_type == "int64" else float
            values = [None if value is None else convert(value) for value in values]
        return pa.array(values, field.type)

    def _flush(self) -> None:
        if self._batch:
            pickle.dump(self._batch, self._scratch)
            self._flushed_batches += 1
            self._batch = []
            self._batch_bytes = 0

    def _read_batches(self) -> Iterator[list[Row]]:
        self._flush()
        with self._scratch as scratch:
            scratch.seek(0)
            for _ in range(self._flushed_batches):
                yield [pickle.loads(row) for row in pickle.load(scratch)]


def write_tables(tables: Iterable[pa.Table], features: datasets.Features) -> datasets.Dataset:
    """Write `tables` to a temporary file that lasts as long as this process, and map that file as a `Dataset`."""
    with (
        tempfile.NamedTemporaryFile(dir=_scratch_folder().name, suffix=".arrow", delete=False) as file,
        pa.ipc.new_stream(file, features.arrow_schema) as writer,
    ):
        for table in tables:
            writer.write_table(table)
    try:
        return datasets.Dataset.from_file(file.name, info=datasets.DatasetInfo(features=features))
    except OSError as error:
        raise DataError(f"The rows are more than the memory limit (ulimit -v) lets this process map: {error}") from None


@cache
def _scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """Return this process's folder. The cache keeps the folder from being deleted before the process ends."""
    return tempfile.TemporaryDirectory(prefix="hf-rlhf-ext-", ignore_cleanup_errors=True)


def _infer_type(value: object, column: str, depth: int) -> ValueType:
    # Types are compared exactly, since a subclass would not come back from Arrow as it went in.
    if type(value) is str:
        if not value.isascii():
            _check_encodable(value, column)
        return "string"
    if type(value) is int:
        return "int64" if -(2**63) <= value < 2**63 else _JSON
    if type(value) is list:
        item_type: ValueType = None
        for item in value:
            next_type = _infer_type(item, column, depth + 1)
            if next_type != item_type:
                item_type = _merge_types(item_type, next_type, widen_numbers=False)
        return _JSON if item_type == _JSON or depth > _MAX_ARROW_DEPTH else [item_type]
    if type(value) is dict:
        field_types = {key: _infer_type(item, column, depth + 1) for key, item in value.items()}
        fits_a_struct = field_types and _JSON not in field_types.values() and all(type(key) is str for key in value)
        return field_types if fits_a_struct and depth <= _MAX_ARROW_DEPTH else _JSON
    if type(value) is datetime.datetime and value.tzinfo is None:
        return "timestamp[us]"
    return _SCALAR_TYPES.get(type(value), _JSON)


def _check_encodable(text: str, column: str) -> None:
    """Refuse the surrogates that stand for undecodable bytes of the file, which Arrow cannot store."""
    try:
        text.encode()
    except UnicodeEncodeError:
        cause = "is not valid UTF-8 (encoding= names another), or holds half of a surrogate pair"
        raise RowError(cause, column) from None


def _merge_types(first: ValueType, second: ValueType, *, widen_numbers: bool) -> ValueType:
    """Return a type that holds the values of both types."""
    if first is None:
        return second
    if second is None or first == second:
        return first
    if widen_numbers and first in _NUMBER_TYPES and second in _NUMBER_TYPES:
        return max(first, second, key=_NUMBER_TYPES.index)
    if isinstance(first, list) and isinstance(second, list):
        item_type = _merge_types(first[0], second[0], widen_numbers=False)
        return _JSON if item_type == _JSON else [item_type]
    # Objects with different keys become JSON, because a struct would give each of them the other's keys as nulls.
    if isinstance(first, dict) and isinstance(second, dict) and first.keys() == second.keys():
        field_types = {key: _merge_types(first[key], second[key], widen_numbers=False) for key in first}
        return _JSON if _JSON in field_types.values() else field_types
    return _JSON


def _to_feature(value_type: ValueType) -> object:
    if isinstance(value_type, list):
        return datasets.List(_to_feature(value_type[0]))
    if isinstance(value_type, dict):
        return {key: _to_feature(field_type) for key, field_type in value_type.items()}
    if value_type == _JSON:
        return ExactJson()
    return datasets.Value(value_type or "null")


def _to_jsonable(value: object) -> object:
    if isinstance(value, decimal.Decimal):
        return float(value)
    if hasattr(value, "tolist"):  # NumPy and torch arrays
        return value.tolist()
    return str(value)
