"""Preparing and checking the rows of a `DPOTrainer`."""

from itertools import islice
from pathlib import Path
from typing import Any
from uuid import uuid4

import trl
from accelerate.utils import broadcast_object_list
from datasets import Dataset, IterableDataset
from transformers import DataCollator, PreTrainedTokenizerBase

from ..collators.preference import DPOCollator
from ..data.examples import PAIR_NUMBERS
from ..records import Rows
from .dpo_losses import check_loss_takes

REFERENCE_COLUMNS = ("ref_chosen_logps", "ref_rejected_logps")
_STREAM_ROWS_CHECKED = 100


def default_collator(processing_class: PreTrainedTokenizerBase, args: trl.DPOConfig) -> DPOCollator:
    if args.truncation_mode != "keep_start":
        raise ValueError("Leave truncation_mode unset: a long pair loses its end, then its prompt's start.")
    multiple = 128 if args.pad_to_multiple_of == "auto" else args.pad_to_multiple_of
    tokenizer = getattr(processing_class, "tokenizer", processing_class)  # A processor holds one.
    return DPOCollator(tokenizer, args.max_length, pad_to_multiple_of=multiple)


def has_images(dataset: Rows) -> bool:
    first_row = next(iter(dataset), ())
    return "image" in first_row or "images" in first_row


def tokenize_pairs(dataset: Rows, collator: DPOCollator, args: trl.DPOConfig) -> Dataset | IterableDataset:
    """Tokenise a dataset now, or a stream as it is read."""
    if not isinstance(dataset, Dataset | list):
        return _tokenize_stream(dataset, collator)
    prepared = collator.prepare(dataset)
    # Reference log-probs that the rows bring would clash with those that TRL adds, and are never read otherwise.
    prepared = prepared.remove_columns([name for name in REFERENCE_COLUMNS if name in prepared.column_names])
    if args.precompute_ref_log_probs and args.world_size > 1:
        return _share_first_copy(prepared, args)
    return prepared


def _tokenize_stream(stream: IterableDataset, collator: DPOCollator) -> IterableDataset:
    def prepare(columns: dict[str, list[Any]]) -> dict[str, list[Any]]:
        rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        return collator.prepare(rows).to_dict()

    return stream.map(prepare, batched=True, remove_columns=stream.column_names or list(next(iter(stream))))


def _share_first_copy(dataset: Dataset, args: trl.DPOConfig) -> Dataset:
    """The first process's copy of `dataset`: TRL saves reference log-probs beside it, and every process looks there."""
    folder = Path(args.output_dir, "_prepared", uuid4().hex)
    if args.process_index == 0:
        dataset.save_to_disk(folder)
    return Dataset.load_from_disk(broadcast_object_list([folder])[0])


def check_columns(dataset: Rows, collator: DataCollator, args: trl.DPOConfig) -> None:
    """Raise if a weight is negative, or if the loss or the collator would ignore a column.

    All rows of a `Dataset` are checked, and the first few of a stream.
    """
    first_rows = list(islice(dataset, 1 if isinstance(dataset, Dataset) else _STREAM_ROWS_CHECKED))
    if not first_rows:
        return
    columns = first_rows[0].keys()
    used = set()
    for column in PAIR_NUMBERS.keys() & columns:
        values = list(dataset[column]) if isinstance(dataset, Dataset) else [row.get(column) for row in first_rows]
        negative = [value for value in values if value is not None and value < 0]
        if negative and column != "margin":
            raise ValueError(f'The column "{column}" holds {negative[0]}; a weight must be 0 or more.')
        if set(values) - {None, PAIR_NUMBERS[column]}:  # A column that holds only its default changes nothing.
            used.add(column)
    check_loss_takes(sorted(used), args)

    if not isinstance(collator, DPOCollator):
        ignored = (used - collator(first_rows[:1]).keys()) | ({"chosen_prompt", "rejected_prompt"} & columns)
        if ignored:
            raise ValueError(
                f"{type(collator).__name__} would ignore the columns {', '.join(sorted(ignored))}. "
                "Use hf_rlhf_ext.DPOCollator, or drop them."
            )
