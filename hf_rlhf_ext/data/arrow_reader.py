"""Read the records of a Parquet or Arrow file, or of a `Dataset`'s Arrow batches, one at a time."""

import json
from collections.abc import Iterable, Iterator
from itertools import count

import pyarrow as pa
import pyarrow.parquet as pq

from .column_names import column_key
from .errors import MAX_LINE, TOO_LONG, RowError
from .files import File, Record
from .vendors import TOOL_COLUMNS

_PARQUET_BATCH_ROWS = 8  # few, because each row may be near the limit on a record's size

# Each tool has its own argument names. Arrow gives every object in a column the keys of all the others, as nulls, and a
# chat template would print those. So null keys are removed from the objects that stand under these names.
_TOOL_KEYS = {
    *TOOL_COLUMNS,
    *("tool_calls", "function_call", "function_response"),
    *("tooluse", "toolresult"),  # Bedrock
    *("functioncall", "functionresponse"),  # Gemini
}


def read_arrow_file(file: File, head: bytes) -> Iterator[Record]:
    """Yield the records of a Parquet file, an Arrow file or an Arrow stream, whose first bytes are `head`."""
    with file.binary() as stream:
        if head.startswith(b"ARROW1"):
            reader = pa.ipc.open_file(stream)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        elif file.suffix == "arrow":
            batches = pa.ipc.open_stream(stream)
        else:
            batches = pq.ParquetFile(stream).iter_batches(batch_size=_PARQUET_BATCH_ROWS)
        yield from read_arrow_batches(batches)


def read_arrow_batches(batches: Iterable[pa.RecordBatch | pa.Table]) -> Iterator[Record]:
    """Yield the records of `batches`, with JSON columns parsed, and with no null keys in tool calls and schemas."""
    numbers = count(1)
    for batch in batches:
        encoded_fields = [field for field in batch.schema if _needs_decoding(field)]
        pieces = [batch]
        if batch.nbytes > MAX_LINE:  # go row by row, to find any single row that is over the limit
            pieces = [batch.slice(index, 1) for index in range(len(batch))]
        for piece in pieces:
            if piece.nbytes > MAX_LINE:
                yield f"row {next(numbers)}", RowError(TOO_LONG)
                continue
            for record in piece.to_pylist(maps_as_pydicts="lossy"):
                for field in encoded_fields:
                    record[field.name] = _decode(record[field.name], field, drop_nulls=False)
                yield f"row {next(numbers)}", record


def _needs_decoding(field: pa.Field) -> bool:
    # `input` holds the arguments of a tool call in Anthropic's format.
    if isinstance(field.type, pa.JsonType) or column_key(field.name) in _TOOL_KEYS or field.name == "input":
        return True
    return any(_needs_decoding(field.type.field(index)) for index in range(field.type.num_fields))


def _decode(value: object, field: pa.Field, *, drop_nulls: bool) -> object:
    drop_nulls = drop_nulls or column_key(field.name) in _TOOL_KEYS
    if isinstance(value, str) and isinstance(field.type, pa.JsonType):
        return json.loads(value)
    if isinstance(value, dict) and pa.types.is_struct(field.type):
        drop_nulls = drop_nulls or value.get("type") == "tool_use"
        return {
            key: _decode(item, field.type.field(key), drop_nulls=drop_nulls)
            for key, item in value.items()
            if item is not None or not drop_nulls
        }
    if isinstance(value, list):
        return [_decode(item, field.type.field(0), drop_nulls=drop_nulls) for item in value]
    return value
