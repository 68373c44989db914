"""What all collators share: tokenising once, counting what is cut or dropped, and naming a bad row.

`PromptCollator` is here too, as the smallest example of a subclass.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

import datasets
import pyarrow as pa
from transformers import PreTrainedTokenizerBase

from ..data.encoding import Encoder, RowLike
from ..data.errors import DataError, Dropped, RowError, count_and_warn, counted
from ..data.messages import as_content
from ..data.padding import Padder, pad_id_of
from ..data.storage import RowStore, write_tables
from ..data.truncation import Window, choose_window
from ..records import Content, Row, Rows, TextWithSpans, Tokens
from ..terminal import get_logger

logger = get_logger(__name__)

Batch = dict[str, Any]
"""The keyword arguments of a model's forward pass. Nearly all are tensors."""

Features = dict[str, object]
"""The `datasets` feature of each column."""

TOKEN_LIST = datasets.List(datasets.Value("int32"))
"""The feature of a column that has an integer for each token."""

_PREPARE_BATCH_ROWS = 256
_ENCODED_AGAIN = "encoded from their text, because the text or the tokenizer has changed since the row was sampled"


class _RenderedRow(NamedTuple):
    """A row before tokenising. A row that was prepared earlier has neither texts nor saved tokens."""

    row: Row
    texts: list[TextWithSpans]
    saved_tokens: list[Tokens]  # the ids that the `sample` recipe saved, which stand in for the texts


class Collator(ABC):
    """The base of all collators. A row passes through three methods, which a subclass provides.

    1. `_render` turns the row into texts with marked ranges. The texts of many rows are then tokenised together.
    2. `_prepare_row` turns the row's tokens into a prepared row, which is cut to `max_length`.
    3. `_build_batch` pads prepared rows into tensors.

    `prepare` runs the first two steps on a whole dataset. Calling the collator runs all three, and also takes rows
    that have been prepared.

    Args:
        tokenizer: A fast tokenizer. It is never changed.
        max_length: The most tokens in a row, or None for no limit.
        padding_side: `left` or `right`. The default depends on the collator.
        pad_to_multiple_of: Round the width of each batch up to a multiple of this.

    Attributes:
        counts: The number of rows so far that were cut or dropped, or lost a part, by what happened to them.
    """

    _expected_columns: str  # for the error about a row that has none of them
    _prepared_column = "input_ids"  # a row with this column has been prepared
    _default_padding_side: str | None = None  # None means the tokenizer's side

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
        self.tokenizer = tokenizer
        self.max_length = max_length
        self.counts: Counter[str] = Counter()
        self._encoder = Encoder(tokenizer)
        side = padding_side or self._default_padding_side or tokenizer.padding_side
        self._padder = Padder(pad_id_of(tokenizer), side, pad_to_multiple_of)

    def __call__(self, rows: Sequence[RowLike]) -> Batch:
        """Turn raw or prepared rows into a batch. Rows with nothing to train on are left out, and counted."""
        counts: Counter[str] = Counter()
        prepared = [row for row in self._encode(rows, counts, first_index=0) if row is not None]
        count_and_warn(self._name, self.counts, counts)
        if not prepared:
            raise DataError(
                f"{self._name}: no row of this batch is left ({_summarise(counts) or 'it is empty'}). "
                "Pass the dataset through collator.prepare(rows), which drops such rows beforehand."
            )
        return self._build_batch(prepared)

    def prepare(self, rows: Iterable[RowLike]) -> datasets.Dataset:
        """Tokenise a dataset once, before training. Rows that are cut or dropped are logged, and added to `counts`.

        Args:
            rows: A `Dataset`, or any other iterable of rows.

        Returns:
            A dataset of token ids for this collator. It works under `Trainer`'s default `remove_unused_columns=True`.
        """
        if isinstance(rows, Mapping):
            raise DataError(f"prepare takes rows, not a dict of {', '.join(map(str, rows))}. Pass one split at a time.")
        listed = _as_python_rows(rows)
        counts: Counter[str] = Counter()
        prepared = self._prepare_dataset(listed, counts)
        self.counts += counts
        if len(listed) and not len(prepared):
            raise DataError(f"{self._name}: none of {counted(len(listed))} is left: {_summarise(counts)}.")
        if counts:
            logger.warning("%s, of %s: %s.", self._name, counted(len(listed)), _summarise(counts))
        return prepared

    @abstractmethod
    def _render(self, row: Row) -> list[TextWithSpans] | None:
        """Return the row's texts, or None if the row lacks the columns that this collator reads."""

    @abstractmethod
    def _prepare_row(self, row: Row, tokens: list[Tokens], counts: Counter[str]) -> Row:
        """Return the prepared row, and add any cuts to `counts`. Raise `Dropped` if the row has nothing to train on.

        Args:
            tokens: The tokens of each of the row's texts. The list is empty for a row that was prepared earlier.
        """

    @abstractmethod
    def _build_batch(self, rows: list[Row]) -> Batch:
        """Pad prepared rows into a batch."""

    def _sampled_conversations(self, row: Row) -> list[Content]:
        """Return a row of the `sample` recipe as whole texts or chats, if this collator can use the row's saved ids."""
        return []

    def _prepared_features(self, rows: Rows) -> Features:
        """Return the columns of the dataset that `prepare` makes from `rows`. It is called before any is prepared."""
        return {"input_ids": TOKEN_LIST, "labels": TOKEN_LIST}

    def _prepare_dataset(self, rows: Rows, counts: Counter[str]) -> datasets.Dataset:
        features = datasets.Features(self._prepared_features(rows))
        batches = ([row for row in batch if row is not None] for batch in self._encode_in_batches(rows, counts))
        return write_tables((pa.Table.from_pylist(batch, features.arrow_schema) for batch in batches), features)

    def _encode_in_batches(self, rows: Rows, counts: Counter[str]) -> Iterator[list[Row | None]]:
        remaining = iter(rows)
        for first_index in range(0, len(rows), _PREPARE_BATCH_ROWS):
            yield self._encode(list(islice(remaining, _PREPARE_BATCH_ROWS)), counts, first_index)

    def _encode(self, rows: Sequence[RowLike], counts: Counter[str], first_index: int) -> list[Row | None]:
        """Return the prepared row for each of `rows`, or None where it is dropped. Errors count from `first_index`."""
        rendered_rows = []
        for index, row in enumerate(rows, first_index):
            with self._naming_row(index):
                rendered_rows.append(self._render_unless_tokenised(_without_nulls(row), counts))

        # One call of the tokenizer for all the texts is much faster than a call for each row.
        all_tokens = iter(self._encoder.tokenize([text for rendered in rendered_rows for text in rendered.texts]))

        prepared: list[Row | None] = []
        for index, rendered in enumerate(rendered_rows, first_index):
            tokens = rendered.saved_tokens or list(islice(all_tokens, len(rendered.texts)))
            try:
                with self._naming_row(index):
                    prepared.append(self._prepare_row(rendered.row, tokens, counts))
            except Dropped as reason:
                counts[f"dropped ({reason})"] += 1
                prepared.append(None)
            else:
                # A row counts once for each kind of part that it loses, however many texts it has.
                counts.update({part for text in rendered.texts for part in text.left_out})
        return prepared

    def _render_unless_tokenised(self, row: Row, counts: Counter[str]) -> _RenderedRow:
        if "sampled" in row and (conversations := self._sampled_conversations(row)):
            if saved_tokens := self._encoder.sampled(conversations, row):
                return _RenderedRow(row, [], saved_tokens)
            counts[_ENCODED_AGAIN] += 1
        if self._prepared_column in row:
            return _RenderedRow(row, [], [])

        texts = self._render(row)
        if texts is None:
            raise RowError(
                f"its columns are {list(row)}; expected {self._expected_columns}. If Trainer removed them, give it "
                "train_dataset=collator.prepare(rows), or set remove_unused_columns=False. "
                "load_rows reads other formats"
            )
        return _RenderedRow(row, texts, [])

    @contextmanager
    def _naming_row(self, index: int) -> Iterator[None]:
        """Add the collator's name and the row's index to any `RowError`."""
        try:
            yield
        except RowError as error:
            raise DataError(f"{self._name}, row {index}: {error}.") from None

    def _choose_window(
        self, ids: list[int], prompt_length: int, needed_index: int, length: int | None = None
    ) -> Window:
        """Call `choose_window` with this collator's `max_length`. `length` defaults to that of `ids`."""
        bos_count = self._encoder.bos_count(ids)
        return choose_window(length or len(ids), prompt_length, needed_index, self.max_length, bos_count)

    def _check_prepared_length(self, length: int) -> None:
        """Refuse a prepared row that is too long, since only its text shows where it can be cut."""
        if self.max_length is not None and length > self.max_length:
            raise RowError(f"it was prepared with {length} tokens; prepare its text again for this max_length")

    @property
    def _name(self) -> str:
        return f"{type(self).__name__}(max_length={self.max_length})"


def column_names(rows: Rows) -> set[str]:
    """Return the columns that any of `rows` has."""
    if isinstance(rows, datasets.Dataset):
        return set(rows.column_names)
    return {column for row in rows if isinstance(row, Mapping) for column in row}


def _as_python_rows(rows: Iterable[Any]) -> Rows:
    """Return rows that have a length and can be read twice, with lists in place of tensors."""
    if isinstance(rows, datasets.Dataset) and rows.format["type"] != "custom":
        return rows.with_format(None)
    return list(rows)


def _without_nulls(row: object) -> Row:
    """Return a copy of `row` without its null columns, and with any arrays and tensors as lists."""
    if not isinstance(row, Mapping):
        raise RowError(f"it is {row!r:.40}; expected a dict")
    return {
        key: value.tolist() if hasattr(value, "tolist") else value for key, value in row.items() if value is not None
    }


def _summarise(counts: Counter[str]) -> str:
    return "; ".join(f"{count:,} {event}" for event, count in counts.items())


class PromptCollator(Collator):
    """Makes batches of prompts for `generate`: `input_ids` and `attention_mask`, each (batch, tokens).

    A row has a `prompt`, which is a text or a list of messages. Messages get the template's generation prompt.

    `prepare` drops the prompts that are longer than `max_length`, adds `input_ids`, and keeps every other column as it
    is. In a batch of raw rows, a long prompt loses its start instead, so that the batch still lines up with its rows.

    Args:
        tokenizer: The model's tokenizer.
        max_length: The most tokens in a prompt, or None for no limit.
        padding_side: `left`, which is the default and what `generate` needs, or `right`.
        pad_to_multiple_of: Round the width of each batch up to a multiple of this.

    Example:
        >>> batch = PromptCollator(tokenizer)([{"prompt": "The sky is"}])
        >>> model.generate(**batch)
    """

    _expected_columns = "prompt"
    _default_padding_side = "left"

    def _render(self, row: Row) -> list[TextWithSpans] | None:
        if "prompt" not in row:
            return None
        return [self._encoder.prompt(as_content(row["prompt"], "prompt"), row)]

    def _prepare_row(self, row: Row, tokens: list[Tokens], counts: Counter[str]) -> Row:
        return {"input_ids": tokens[0].ids if tokens else row["input_ids"]}

    def _build_batch(self, rows: list[Row]) -> Batch:
        prompts = []
        counts: Counter[str] = Counter()
        for index, row in enumerate(rows):
            ids = row["input_ids"]
            if not ids:
                raise DataError(f"{self._name}, row {index}: the prompt is empty. collator.prepare drops such rows.")
            # The last token is the needed one, and the whole row counts as prompt, so only the start is cut.
            window = self._choose_window(ids, prompt_length=len(ids) + 1, needed_index=len(ids) - 1)
            window.count(len(ids), counts)
            prompts.append(window.of(ids))
        count_and_warn(self._name, self.counts, counts)
        return self._padder.inputs(prompts)

    def _prepare_dataset(self, rows: Rows, counts: Counter[str]) -> datasets.Dataset:
        batches = (
            [self._ids_if_usable(row, counts) for row in batch] for batch in self._encode_in_batches(rows, counts)
        )
        if isinstance(rows, datasets.Dataset):
            return _add_input_ids(rows, batches)
        store = RowStore()
        for row, ids in zip(rows, (ids for batch in batches for ids in batch), strict=True):
            if ids is not None:
                store.add({**row, "input_ids": ids})
        return store.finish()

    def _ids_if_usable(self, row: Row | None, counts: Counter[str]) -> list[int] | None:
        ids = row["input_ids"] if row else []
        if not ids:
            counts["dropped (the prompt is empty)"] += 1
            return None
        if self.max_length is not None and len(ids) > self.max_length:
            counts["dropped (the prompt is longer than max_length)"] += 1
            return None
        return ids


def _add_input_ids(rows: datasets.Dataset, batches: Iterator[list[list[int] | None]]) -> datasets.Dataset:
    """Return `rows` with the ids in `batches` as a column, and without the rows whose ids are None."""
    # The other columns are copied as Arrow. `Dataset.map` would decode and encode them, which changes some JSON values.
    other_columns = [name for name in rows.column_names if name != "input_ids"]
    features = datasets.Features({name: rows.features[name] for name in other_columns} | {"input_ids": TOKEN_LIST})
    schema = features.arrow_schema

    def tables() -> Iterator[pa.Table]:
        for table, batch in zip(rows.with_format("arrow").iter(_PREPARE_BATCH_ROWS), batches, strict=True):
            kept = table.filter([ids is not None for ids in batch]).select(other_columns)
            input_ids = pa.array([ids for ids in batch if ids is not None], schema.field("input_ids").type)
            yield pa.table([*kept.columns, input_ids], schema=schema)

    return write_tables(tables(), features)
