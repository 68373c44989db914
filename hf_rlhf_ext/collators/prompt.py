"""Batches of prompts to generate from."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import datasets
import pyarrow as pa

from ..data.errors import Dropped, RowError
from ..data.messages import as_content
from ..data.storage import RowStore, write_tables
from ..records import Marked, Row, Tokens
from .base import BATCH_ROWS, IDS, Collator


class PromptCollator(Collator):
    """Gives `input_ids` and `attention_mask` for `generate`, padded on the left unless `padding_side` says otherwise.

    Rows hold `prompt`: text, or messages, which get the generation prompt. `prepare` drops the prompts that are longer
    than `max_length`, adds `input_ids`, and keeps every other column as it is. In a batch of raw rows a long prompt
    loses its start instead, so that the batch still lines up with its rows.
    """

    _formats = "prompt"
    _default_side = "left"
    _preparing = False

    def _texts(self, row: Row) -> list[Marked] | None:
        return [self._encoder.prompt(as_content(row["prompt"], "prompt"), row)] if "prompt" in row else None

    def _kept(self, row: Row, tokens: list[Tokens], counts: Counter[str]) -> Row:
        ids = tokens[0].ids if tokens else row["input_ids"]
        if not ids:
            raise Dropped("the prompt is empty") if self._preparing else RowError("is empty", "prompt")
        if self._preparing and len(ids) > (self.max_length or len(ids)):
            raise Dropped("the prompt is longer than max_length")
        window = self._window(ids, len(ids) + 1, len(ids) - 1)
        window.count(len(ids), counts)
        return {"input_ids": window.of(ids)}

    def _batch(self, rows: list[Row]) -> dict[str, Any]:
        return self._padder.inputs([row["input_ids"] for row in rows])

    def _prepare(self, rows: Any, counts: Counter[str]) -> datasets.Dataset:
        self._preparing = True
        try:
            return self._with_ids(rows, self._encode_all(rows, counts))
        finally:
            self._preparing = False

    def _with_ids(self, rows: Any, encoded: Iterator[list[Row | None]]) -> datasets.Dataset:
        if not isinstance(rows, datasets.Dataset):
            store = RowStore()
            for row, kept in zip(rows, (kept for batch in encoded for kept in batch), strict=True):
                if kept:
                    store.add({**row, **kept})
            return store.finish()
        # The other columns are copied as Arrow: `map` would decode and encode them, which changes some JSON values.
        others = [name for name in rows.column_names if name != "input_ids"]
        features = datasets.Features({name: rows.features[name] for name in others} | {"input_ids": IDS})
        schema = features.arrow_schema

        def tables() -> Iterator[pa.Table]:
            for table, batch in zip(rows.with_format("arrow").iter(BATCH_ROWS), encoded, strict=True):
                table = table.filter([kept is not None for kept in batch])
                ids = pa.array([kept["input_ids"] for kept in batch if kept], schema.field("input_ids").type)
                yield pa.table([*table.select(others).columns, ids], schema=schema)

        return write_tables(tables(), features)
