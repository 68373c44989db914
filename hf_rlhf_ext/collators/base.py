"""What all collators share: tokenising once, counting what is cut or dropped, and naming a bad row."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import datasets
import pyarrow as pa
from transformers import PreTrainedTokenizerBase

from ..data.encoding import Encoder
from ..data.errors import DataError, Dropped, RowError, count_and_warn, counted
from ..data.messages import as_content
from ..data.padding import Padder, pad_id_of
from ..data.storage import RowStore, write_tables
from ..data.truncation import Window, choose_window
from ..records import Content, Row, Rows, TextWithSpans, Tokens
from ..terminal import get_logger

logger = get_logger(__name__)

IDS = datasets.List(datasets.Value("int32"))
BATCH_ROWS = 256
_ENCODED_AGAIN = "encoded from their text, since it or the tokenizer is not the one that was sampled"


class Collator(ABC):
    """Subclasses say which texts a row has, what is kept of their tokens, and how kept rows make a batch."""

    _formats: str  # for messages
    _prepared_column = "input_ids"
    _default_side: str | None = None  # the tokenizer's

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int | None = None,
        *,
        padding_side: str | None = None,
        pad_to_multiple_of: int | None = None,
    ) -> None:
        if max_length is not None and max_length < 2:
            raise DataError(f"max_length={max_length} leaves no room for a token and the one after it.")
        self.tokenizer, self.max_length = tokenizer, max_length
        self.counts: Counter[str] = Counter()
        self._encoder = Encoder(tokenizer)
        side = padding_side or self._default_side or tokenizer.padding_side
        self._padder = Padder(pad_id_of(tokenizer), side, pad_to_multiple_of)

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        counts: Counter[str] = Counter()
        kept = [row for row in self._encode(rows, counts, 0) if row is not None]
        count_and_warn(self._name, self.counts, counts)
        if not kept:
            raise DataError(
                f"{self._name}: no row of this batch is left ({_summary(counts) or 'it is empty'}). "
                "Pass the dataset through collator.prepare(rows), which drops such rows beforehand."
            )
        return self._batch(kept)

    def prepare(self, rows: Iterable[Mapping[str, Any]]) -> datasets.Dataset:
        """Tokenises `rows` once. Those cut or dropped are logged, and added to `counts`."""
        if isinstance(rows, Mapping):
            raise DataError(f"prepare takes rows, not a dict of {', '.join(map(str, rows))}. Pass one split at a time.")
        listed = _indexable(rows)
        counts: Counter[str] = Counter()
        prepared = self._prepare(listed, counts)
        self.counts += counts
        if len(listed) and not len(prepared):
            raise DataError(f"{self._name}: none of {counted(len(listed))} is left: {_summary(counts)}.")
        if counts:
            logger.warning("%s, of %s: %s.", self._name, counted(len(listed)), _summary(counts))
        return prepared

    @abstractmethod
    def _texts(self, row: Row) -> list[TextWithSpans] | None:
        """The row's texts; None if it is in no format of this collator."""

    @abstractmethod
    def _kept(self, row: Row, tokens: list[Tokens], counts: Counter[str]) -> Row:
        """The prepared row, cut to `max_length`; or raises `Dropped`. `tokens` is empty if it was prepared before."""

    @abstractmethod
    def _batch(self, rows: list[Row]) -> dict[str, Any]: ...

    def _conversations(self, row: Row) -> list[Content]:
        """A row of `sample`'s as whole texts or chats, if this collator can take its sampled ids in their place."""
        return []

    def _features(self, rows: Rows) -> dict[str, Any]:
        return {"input_ids": IDS, "labels": IDS}

    def _prepare(self, rows: Rows, counts: Counter[str]) -> datasets.Dataset:
        features = datasets.Features(self._features(rows))
        batches = ([row for row in batch if row is not None] for batch in self._encode_all(rows, counts))
        return write_tables((pa.Table.from_pylist(batch, features.arrow_schema) for batch in batches), features)

    def _encode_all(self, rows: Rows, counts: Counter[str]) -> Iterator[list[Row | None]]:
        remaining = iter(rows)
        for start in range(0, len(rows), BATCH_ROWS):
            yield self._encode(list(islice(remaining, BATCH_ROWS)), counts, start)

    def _encode(self, given: Sequence[Mapping[str, Any]], counts: Counter[str], start: int) -> list[Row | None]:
        """A prepared row for each row, or None where it is dropped."""
        rows, texts, sampled, index = [], [], [], start
        results: list[Row | None] = []
        try:
            for index, item in enumerate(given, start):  # noqa: B007 (the handler names the row)
                rows.append(_without_nulls(item))
                whole = self._conversations(rows[-1]) if "sampled" in rows[-1] else []
                sampled.append(self._encoder.sampled(whole, rows[-1]) if whole else [])
                texts.append([] if sampled[-1] or self._prepared_column in rows[-1] else self._known_texts(rows[-1]))
                counts.update([_ENCODED_AGAIN] * bool(whole and not sampled[-1]))
            tokens = iter(self._encoder.tokenize([text for own in texts for text in own]))
            for index, (row, own) in enumerate(zip(rows, texts, strict=True), start):
                try:
                    results.append(self._kept(row, sampled[index - start] or list(islice(tokens, len(own))), counts))
                    counts.update({what for text in own for what in text.left_out})
                except Dropped as reason:
                    counts[f"dropped ({reason})"] += 1
                    results.append(None)
        except RowError as error:
            raise DataError(f"{self._name}, row {index}: {error}.") from None
        return results

    def _known_texts(self, row: Row) -> list[TextWithSpans]:
        texts = self._texts(row)
        if texts is None:
            raise RowError(
                f"its columns are {list(row)}; expected {self._formats}. If Trainer removed them, give it "
                "train_dataset=collator.prepare(rows), or set remove_unused_columns=False. "
                "load_rows reads other formats"
            )
        return texts

    def _window(self, ids: list[int], prompt: int, needed: int, length: int | None = None) -> Window:
        return choose_window(length or len(ids), prompt, needed, self.max_length, self._encoder.bos_count(ids))

    def _already_fits(self, *lengths: int) -> None:
        if self.max_length is not None and max(lengths) > self.max_length:
            raise RowError(f"it was prepared with {max(lengths)} tokens; prepare its text again for this max_length")

    @property
    def _name(self) -> str:
        return f"{type(self).__name__}(max_length={self.max_length})"


def _indexable(rows: Rows) -> Any:
    if isinstance(rows, datasets.Dataset) and rows.format["type"] != "custom":
        return rows.with_format(None)
    return list(rows)


def _without_nulls(row: Any) -> Row:
    if not isinstance(row, Mapping):
        raise RowError(f"it is {row!r:.40}; expected a dict")
    return {
        key: value.tolist() if hasattr(value, "tolist") else value for key, value in row.items() if value is not None
    }


def _summary(counts: Counter[str]) -> str:
    return "; ".join(f"{count:,} {what}" for what, count in counts.items())


class PromptCollator(Collator):
    """Gives `input_ids` and `attention_mask` for `generate`, padded on the left unless `padding_side` says otherwise.

    Rows hold `prompt`: text, or messages, which get the generation prompt. `prepare` drops the prompts that are longer
    than `max_length`, adds `input_ids`, and keeps every other column as it is. In a batch of raw rows a long prompt
    loses its start instead, so that the batch still lines up with its rows.
    """

    _formats = "prompt"
    _default_side = "left"

    def _texts(self, row: Row) -> list[TextWithSpans] | None:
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
        count_and_warn(self._name, self.counts, counts)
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
