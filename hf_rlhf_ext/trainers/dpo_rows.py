"""Getting a preference dataset ready for TRL, and checking that each of its columns will have its effect."""

from collections.abc import Collection
from itertools import islice
from pathlib import Path
from typing import Any
from uuid import uuid4

from accelerate.utils import broadcast_object_list
from datasets import Dataset, IterableDataset
from trl import DPOConfig

from ..collators.preference import DPOCollator
from ..data.pairs import PAIR_NUMBERS
from ..records import Rows


def check_honoured(columns: Collection[str], args: DPOConfig) -> None:
    """Raises if the loss that `args` describes has no place for one of `columns`."""
    for column in columns:
        term = "sft" if column == "sft_weight" else "sigmoid"
        obstacles = {
            f'loss_type={args.loss_type}, which lacks "{term}"': term not in args.loss_type,
            "use_weighting=True": args.use_weighting,
        }
        if term == "sigmoid":
            obstacles |= {
                f"loss_type={args.loss_type}": bool(set(args.loss_type) - {"sigmoid", "sft"}),
                f"f_divergence_type={args.f_divergence_type!r}": args.f_divergence_type != "reverse_kl",
                f"ld_alpha={args.ld_alpha}": args.ld_alpha is not None,
            }
        for setting, in_the_way in obstacles.items():
            if in_the_way:
                raise ValueError(
                    f'The column "{column}" belongs to the plain "{term}" loss, and cannot be used with {setting}. '
                    f'Change that setting, or drop the column: rows.remove_columns("{column}").'
                )


def check_columns(dataset: Rows, collator: Any, args: DPOConfig) -> None:
    """Checks all rows of a `Dataset`, and the first of a stream."""
    head = list(islice(dataset, 1 if isinstance(dataset, Dataset) else 100))
    if not head:
        return
    used = []
    for column in PAIR_NUMBERS.keys() & head[0].keys():
        values = list(dataset[column]) if isinstance(dataset, Dataset) else [row.get(column) for row in head]
        if column != "margin" and (negative := [value for value in values if value is not None and value < 0]):
            raise ValueError(f'The column "{column}" holds {negative[0]}; a weight must be 0 or more.')
        if set(values) - {None, PAIR_NUMBERS[column]}:
            used.append(column)
    check_honoured(sorted(used), args)
    if not isinstance(collator, DPOCollator):
        ignored = ({*used} - collator(head[:1]).keys()) | ({"chosen_prompt", "rejected_prompt"} & head[0].keys())
        if ignored:
            raise ValueError(
                f"{type(collator).__name__} would ignore the columns {', '.join(sorted(ignored))}. "
                "Use hf_rlhf_ext.DPOCollator, or drop them."
            )


def has_images(dataset: Rows) -> bool:
    return not {"image", "images"}.isdisjoint(next(iter(dataset), ()))


def in_one_file(dataset: Dataset, args: DPOConfig) -> Dataset:
    """The first process's copy of `dataset`: TRL saves reference log-probs beside it, and every process looks there."""
    folder = Path(args.output_dir, "_prepared", uuid4().hex)
    if args.process_index == 0:
        dataset.save_to_disk(folder)
    return Dataset.load_from_disk(broadcast_object_list([folder])[0])


def prepared_stream(stream: IterableDataset, collator: DPOCollator) -> Any:
    """An `IterableDataset` that is tokenised as it is read."""

    def prepare(columns: dict[str, list[Any]]) -> dict[str, list[Any]]:
        rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        return collator.prepare(rows).to_dict()

    return stream.map(prepare, batched=True, remove_columns=stream.column_names or list(next(iter(stream))))
