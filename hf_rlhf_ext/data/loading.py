"""`load_rows`, which reads any mix of sources into one dataset.

A source becomes rows in these steps:

1. `sources.py` finds the source's files, and `readers.py` reads each file as *records*, which have the file's columns.
2. `fields.py` gives a record's values our names. Those are the record's *fields*.
3. `detection.py` picks the record's format from `formats.py`, and the format reads the fields as *examples*.
4. `rows.py` writes each example as *rows* of the kind that was asked for, and `storage.py` stores them.

`conversion.py` runs steps 2 to 4 for each record, and counts the records that give no row.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
from datasets import Dataset

from ..terminal import get_logger
from .column_names import KNOWN_COLUMNS, column_key
from .columns import Overrides, resolve_overrides
from .conversion import Converter, SourceReport
from .detection import KINDS
from .errors import MAX_REPEATED, DataError
from .rows import NUMERIC_COLUMNS, as_conversational
from .sources import Source, SourceLike, open_source, parse_sources, split_slice
from .storage import RowStore

logger = get_logger(__name__)


def load_rows(
    sources: SourceLike | Sequence[SourceLike],
    kind: str,
    *,
    columns: Overrides | None = None,
    split: str = "train",
    as_chat: bool | None = None,
    seed: int = 42,
    on_error: str = "raise",
    encoding: str | None = None,
    delimiter: str | None = None,
) -> Dataset:
    """Read files and datasets, detect the format of each, and return their rows in TRL's columns.

    Args:
        sources: One source or a list of them. A source is a file, folder, glob, fsspec URL or Hub id, optionally
            followed by `::ratio`; or a `Dataset`; or a dict with `path` and any of `name`, `split`, `columns`,
            `ratio`, `encoding` and `delimiter`.
        kind: The kind of rows to return: `sft`, `preference`, `prompt`, `value`, `stepwise` or `spans`.
        columns: Maps our column names to the source's, where detection fails: `{"prompt": "query_text"}`. Mapping a
            name to None leaves that column unread.
        split: The split of a Hub dataset or a folder, with an optional slice: `train[:5%]`.
        as_chat: True turns every row into messages, and False into raw text. By default, instructions, questions and
            flat pairs become messages, and other rows stay as they are.
        seed: Decides which rows a ratio keeps.
        on_error: `raise` stops at the first bad row. `skip` leaves bad rows out, and counts them.
        encoding: The encoding of text files, such as `cp1250`, where detection fails.
        delimiter: The delimiter of tables, where detection fails.

    Returns:
        A memory-mapped dataset, with the rows in the order of the sources.

    Raises:
        ValueError: If a row is bad, or a file has two readings. The message names the file, the line and the cause.

    Example:
        >>> rows = load_rows(["chats.jsonl", "questions.csv::0.3"], kind="sft")
    """
    defaults = Source(None, split=split, columns=columns, encoding=encoding, delimiter=delimiter)
    rows, _ = load_and_report(sources, kind, defaults, as_chat, seed, on_error)
    return rows


def load_and_report(
    sources: SourceLike | Sequence[SourceLike],
    kind: str,
    defaults: Source,
    as_chat: bool | None,
    seed: int,
    on_error: str,
) -> tuple[Dataset, list[SourceReport]]:
    """Do what `load_rows` does, and also return a report for each source.

    Args:
        defaults: The settings for the sources that do not give their own.
    """
    if kind not in KINDS:
        raise DataError(f"kind={kind!r} is not one of {', '.join(KINDS)}.")
    if on_error not in ("raise", "skip"):
        raise DataError(f"on_error={on_error!r} is neither 'raise' nor 'skip'.")

    # Open every source before reading any, so that a wrong path does not wait for a long read.
    opened_sources = []
    for source in parse_sources(sources, defaults):
        overrides = resolve_overrides(source.columns, kind)
        known_columns = KNOWN_COLUMNS | set(map(column_key, overrides.values()))
        opened_sources.append((source, overrides, open_source(source, known_columns)))

    # Prompt rows keep each value as it was written, for the reward functions, so their numbers are not widened.
    store = RowStore(() if kind == "prompt" else NUMERIC_COLUMNS)
    converter = Converter(store, kind, as_chat, skip_errors=on_error == "skip")
    reports = []
    selections = []
    for source, overrides, opened in opened_sources:
        name = source.path if isinstance(source.path, str) else "the dataset"
        first_row = store.count
        report = converter.convert(name, opened.parts, overrides)
        selected = _select_rows(np.arange(first_row, store.count), name, opened.split_to_slice, source.ratio, seed)
        report.rows = len(selected)
        reports.append(report)
        selections.append(selected)

    if len(converter.prompt_types) > 1:
        logger.warning("Some prompts are text and some are messages, so the text becomes one-message lists.")
        store = store.rewritten(partial(as_conversational, convert_answers=kind != "prompt"))
    rows = store.finish()
    indices = np.concatenate(selections)
    if not np.array_equal(indices, np.arange(len(rows))):
        rows = rows.select(indices)
    return rows, reports


def _select_rows(indices: np.ndarray, name: str, split: str | None, ratio: float, seed: int) -> np.ndarray:
    """Apply the slice of `split`, and then `ratio`, to the `indices` of the rows of the source `name`."""
    sliced = indices[split_slice(split, len(indices))] if split else indices
    if not len(sliced):
        raise DataError(f"{name}: split={split!r} leaves none of its {len(indices):,} rows.")
    if len(sliced) * (ratio - 1) > MAX_REPEATED:
        raise DataError(f"{name}: the ratio {ratio:g} repeats more than the limit of {MAX_REPEATED:,} rows.")

    # Whole passes over the rows come first. The rest of the ratio is a random sample of them, in their order.
    row_count = max(1, round(len(sliced) * ratio))
    passes, remainder = divmod(row_count, len(sliced))
    sample = np.sort(np.random.default_rng(seed).permutation(sliced)[:remainder])
    return np.concatenate([np.tile(sliced, passes), sample])
