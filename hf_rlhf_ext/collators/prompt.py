"""Batches of prompts to generate from."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import datasets
import pyarrow as pa

from ..data.errors import DataError
from ..data.messages import as_content
from ..data.storage import RowStore, write_tables
from ..records import Marked, Row, Rows, Tokens
from .base import BATCH_ROWS, IDS, Collator, add_and_tell


class PromptCollator(Collator):
    """Gives `input_ids` and `attention_mask` for `generate`, padded on the left unless `padding_side` says otherwise.

    Rows hold `prompt`: text, or messages, which get the generation prompt. `prepare` drops the prompts that are longer
    than `max_length`, adds `input_ids`, and keeps every other column as it is. In a batch of raw rows a long prompt
    loses its start instead, so that the batch still lines up with its rows.
    """

    _formats = "prompt"
    _default_side = "left"

    def _texts(self, row: Row) -> list[Marked] | None:
        return [self._encoder.prompt(as_content(row["prompt"], "prompt"), row)] if "prompt" in row else None

    def _kept(self, row: Row, tokens: list[Tokens], counts: Counter[str]) -> Row:
        return {"input_ids": tokens[0].ids if tokens else row["input_ids"]}

    def _batch(self, rows: list[Row]) -> dict[str, Any]:
        prompts = []
        counts: Counter[str] = Counter()
        for index, ids in enumerate(row["input_ids"] for row in rows):
            if not ids:
                raise DataError(f"{self._name}, row {index}: the prompt is empty. collator.prepare drops such rows.")
            window = self._window(ids, len(ids) + 1, len(ids) - 1)
            window.count(len(ids), counts)
            prompts.append(window.of(ids))
        add_and_tell(self._name, self.counts, counts)
        return self._padder.inputs(prompts)

    def _if_fitting(self, row: Row | None, counts: Counter[str]) -> Row | None:
        length = len(row["input_ids"]) if row else 0
        if 0 < length <= (self.max_length or length):
            return row
        counts[f"dropped (the prompt is {'longer than max_length' if length else 'empty'})"] += 1
        return None

    def _prepare(self, rows: Rows, counts: Counter[str]) -> datasets.Dataset:
        encoded = ([self._if_fitting(row, counts) for row in batch] for batch in self._encode_all(rows, counts))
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
