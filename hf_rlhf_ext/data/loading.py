"""`load_rows`: any mix of sources as one dataset."""

from functools import partial
from typing import Any

import numpy as np
from datasets import Dataset

from ..terminal import get_logger
from .columns import KNOWN, Overrides, column_key, own_names
from .conversion import Converter, SourceReport
from .errors import MAX_REPEATED, DataError
from .files.sources import Source, open_source, parse_sources, split_slice
from .formats.catalogue import KINDS
from .kinds import NUMERIC_COLUMNS, as_conversational
from .mixing import take_ratio
from .storage import RowStore

logger = get_logger(__name__)


def load_rows(
    sources: Any,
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
    """Reads `sources`, each in the format found for it, into a memory-mapped dataset in TRL's columns.

    Args:
        sources: One source or a list. A source is a file, folder, glob, fsspec URL or Hub id, with `::ratio` after
            it if wanted; a `Dataset`; or a dict with `path` and any of `name`, `split`, `columns`, `ratio`,
            `encoding` and `delimiter`.
        kind: `sft`, `preference`, `prompt`, `value` or `stepwise`.
        columns: Our column names to the source's, where the guess fails: `{"prompt": "query_text"}`. None in
            place of a name leaves that column unread.
        split: The split of a Hub dataset or a folder, with a slice if wanted: `train[:5%]`.
        as_chat: True makes every row messages and False makes it raw text. By default instructions, questions and
            flat pairs become messages, and the rest stays as it is.
        seed: Decides which rows a ratio keeps.
        on_error: `raise` stops at the first bad row; `skip` leaves bad rows out and counts them.
        encoding: That of text files, such as `cp1250`, where the guess fails.
        delimiter: That of tables, likewise.
    """
    default = Source(None, split=split, columns=columns, encoding=encoding, delimiter=delimiter)
    return load_and_report(sources, kind, default, as_chat, seed, on_error)[0]


def load_and_report(
    sources: Any, kind: str, default: Source, as_chat: bool | None, seed: int, on_error: str
) -> tuple[Dataset, list[SourceReport]]:
    if kind not in KINDS:
        raise DataError(f"kind={kind!r} is not one of {', '.join(KINDS)}.")
    if on_error not in ("raise", "skip"):
        raise DataError(f"on_error={on_error!r} is neither 'raise' nor 'skip'.")
    opened = []
    for source in parse_sources(sources, default):  # all first, so that a wrong path costs no long read
        names = own_names(source.columns, kind)
        opened.append((source, names, *open_source(source, KNOWN | set(map(column_key, names.values())))))

    store = RowStore(NUMERIC_COLUMNS if kind != "prompt" else ())
    converter = Converter(store, kind, as_chat, skip_errors=on_error == "skip")
    reports, picks = [], []
    for source, names, parts, sliced in opened:
        report = converter.convert(source.path if isinstance(source.path, str) else "the dataset", parts, names)
        own = np.arange(store.count - report.rows, store.count)
        own = own[split_slice(sliced, len(own))] if sliced else own
        if not len(own):
            raise DataError(f"{report.name}: split={sliced!r} leaves none of its {report.rows:,} rows.")
        if len(own) * (source.ratio - 1) > MAX_REPEATED:
            raise DataError(
                f"{report.name}: the ratio {source.ratio:g} repeats more than the limit of {MAX_REPEATED:,} rows."
            )
        picks.append(take_ratio(own, source.ratio, seed))
        report.rows = len(picks[-1])
        reports.append(report)

    if len(converter.prompt_types) > 1:
        logger.warning("Some prompts are text and some are messages, so the text becomes one-message lists.")
        store = store.rewritten(partial(as_conversational, answers=kind != "prompt"))
    rows, indices = store.finish(), np.concatenate(picks)
    return rows if np.array_equal(indices, np.arange(len(rows))) else rows.select(indices), reports
