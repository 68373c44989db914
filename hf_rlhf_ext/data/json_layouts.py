"""Find the records of a JSON file that is a single object.

| Layout | Example |
| --- | --- |
| a list of records under a key | `{"version": 1, "data": [{"prompt": "a"}]}` |
| a list of records for each split | `{"train": [...], "test": [...]}` |
| records under their ids, or pandas' `orient="index"` | `{"q1": {"prompt": "a"}}` |
| pandas' default, `orient="columns"` | `{"prompt": {"0": "a"}}` |
| pandas' `orient="split"` | `{"columns": ["prompt"], "data": [["a"]]}` |
| a list for each column | `{"prompt": ["a"]}` |

An object in none of these layouts is one record.
"""

import re
from collections.abc import Collection
from typing import Any

from ..terminal import get_logger
from .column_names import MESSAGE_COLUMNS, column_key
from .columns import ColumnMapping
from .errors import DataError, RowError, counted
from .files import SPLIT_WORDS, File, Record
from .vendors import is_message

logger = get_logger(__name__)

JsonObject = dict[str, Any]

_WRAPPER_KEYS = ("data", "rows", "records", "examples", "items", "samples", "dataset", "prompts", "instances")
# An object with one of these keys is a record, whatever else it holds.
_RECORD_KEYS = {"prompt", "instruction", "question", "problem", "query", "input", "text", "messages", "contents"}
_SHARED_PROMPT_KEY = re.compile("prefix|prompt|instruction|system")
_ANY_SPLIT = re.compile("|".join(SPLIT_WORDS.values()), re.IGNORECASE)


def find_records(document: JsonObject, file: File, known_columns: Collection[str]) -> list[Record] | None:
    """Return the records in `document`, or None if `document` is itself one record.

    Args:
        document: All that the file holds.
        known_columns: The column names that the loader understands. They tell a column from an id.
    """
    if not document:
        return None
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        return _from_pandas_split(document)

    has_known_key = any(column_key(key) in known_columns for key in document)
    if _are_all(document, dict):
        if _is_pandas_columns(document, known_columns):
            return _from_pandas_columns(document)
    elif has_known_key and _is_column_lists(document):
        return _from_column_lists(document)

    if not _RECORD_KEYS.isdisjoint(map(column_key, document)):
        return None
    if key := _split_key(document, file) or _wrapper_key(document, known_columns):
        for name, value in document.items():
            if isinstance(value, str) and value.strip() and _SHARED_PROMPT_KEY.search(column_key(name)):
                logger.warning("%s: %r stands outside the records, and is left out of their text.", file.name, name)
        return _from_collection(document[key], key, file, known_columns)
    if has_known_key or ColumnMapping(document, {}).fields:
        return None
    return _from_ids(document)


def _are_all(document: JsonObject, kind: type) -> bool:
    return all(isinstance(value, kind) for value in document.values())


def _from_pandas_split(document: JsonObject) -> list[Record]:
    names = [str(name) for name in document["columns"]]
    records: list[Record] = []
    for number, cells in enumerate(document["data"], 1):
        where = f'item {number} of "data"'
        if isinstance(cells, dict):
            records.append((where, cells))
        elif isinstance(cells, list) and len(cells) == len(names):
            records.append((where, dict(zip(names, cells, strict=True))))
        else:
            records.append((where, RowError(f"the row is not a list of {counted(len(names), 'cell')}")))
    return records


def _is_pandas_columns(document: JsonObject, known_columns: Collection[str]) -> bool:
    """Return whether an object of objects goes from columns to row labels, and not from ids to columns."""
    first, *others = document.values()
    if first and all(label.isdigit() for column in document.values() for label in column):
        return True
    if not first or any(column.keys() != first.keys() for column in others):
        return False
    has_known_column = any(column_key(name) in known_columns for name in document)
    return has_known_column and not any(column_key(label) in known_columns for label in first)


def _from_pandas_columns(document: JsonObject) -> list[Record]:
    records = []
    for label in dict.fromkeys(label for column in document.values() for label in column):
        record = {name: column.get(label) for name, column in document.items()}
        # A number is pandas' own index, which a CSV file's rows do not keep either.
        records.append((f'row "{label}"', record if label.isdigit() else _with_id(record, label)))
    return records


def _is_column_lists(document: JsonObject) -> bool:
    """Return whether each value is a column. One record can be all lists too, where its values are chats."""
    if not _are_all(document, list) or len({len(values) for values in document.values()}) != 1:
        return False
    for name, values in document.items():
        if not values or is_message(values[0]):
            return False
        if column_key(name) in (*MESSAGE_COLUMNS, "segments", "instances") and not isinstance(values[0], list):
            return False
    return True


def _from_column_lists(document: JsonObject) -> list[Record]:
    rows = zip(*document.values(), strict=True)
    return [(f"row {number}", dict(zip(document, cells, strict=True))) for number, cells in enumerate(rows, 1)]


def _split_key(document: JsonObject, file: File) -> str | None:
    """Return the key of the split that was asked for, if the object holds splits."""
    splits = [key for key, value in document.items() if _ANY_SPLIT.fullmatch(key) and isinstance(value, list | dict)]
    if not splits:
        return None
    words = SPLIT_WORDS.get(file.split, re.escape(file.split))
    key = next((key for key in document if re.fullmatch(words, key, re.IGNORECASE)), None)
    if key is None:
        raise DataError(f"{file.name} has no split {file.split!r}; it has {', '.join(splits)}. Pass split=.")
    if others := [name for name in splits if name != key]:
        logger.warning("%s: read the split %r, and left out %s.", file.name, key, ", ".join(others))
    return key


def _wrapper_key(document: JsonObject, known_columns: Collection[str]) -> str | None:
    """Return the one key under which the records stand, beside facts about the file such as its version."""
    keys = [key for key in _WRAPPER_KEYS if isinstance(document.get(key), list)]
    if not keys:
        unknown = [key for key in document if column_key(key) not in known_columns]
        keys = [key for key in unknown if _is_collection(document[key], known_columns)]
    return keys[0] if len(keys) == 1 else None


def _is_collection(value: object, known_columns: Collection[str]) -> bool:
    """Return whether `value` is a list of records, or an object from ids to records."""
    if isinstance(value, dict) and not any(column_key(key) in known_columns for key in value):
        value = list(value.values())
    if not (isinstance(value, list) and value and isinstance(value[0], dict)) or is_message(value[0]):
        return False
    return any(column_key(name) in known_columns for name in value[0])


def _from_collection(items: list | JsonObject, key: str, file: File, known_columns: Collection[str]) -> list[Record]:
    if isinstance(items, list):
        return [(f'item {number} of "{key}"', item) for number, item in enumerate(items, 1)]
    return find_records(items, file, known_columns) or [(f'"{key}"', items)]


def _from_ids(document: JsonObject) -> list[Record] | None:
    """Return the records of an object whose keys are ids. A value is a record, a chat, or a list of records."""
    are_numbers = all(key.isdigit() for key in document)
    values = [value for value in document.values() if value is not None]
    if not values or not (are_numbers or all(isinstance(value, dict | list) for value in values)):
        return None

    are_row_numbers = list(document) == [str(number) for number in range(len(document))]
    records: list[Record] = []
    for key, value in document.items():
        if isinstance(value, list) and value and isinstance(value[0], dict) and not is_message(value[0]):
            records += [(f'item {number} of "{key}"', item) for number, item in enumerate(value, 1)]
        elif isinstance(value, dict) and not are_row_numbers:
            records.append((f'item "{key}"', _with_id(value, key)))
        else:
            records.append((f'item "{key}"', value))
    return records


def _with_id(record: JsonObject, key: str) -> JsonObject:
    """Keep a record's key as its `id`, which a reward function may need."""
    return record if "id" in record else record | {"id": key}
