"""Making all processes agree on the rows that they read from a dataset."""

from typing import TypeVar

import torch.distributed
from accelerate.utils import gather_object

from ..records import Row
from ..runtime.resuming import hash_of_rows

RowOrRows = TypeVar("RowOrRows", Row, list[Row])


def same_on_all_processes(read: dict[int, RowOrRows]) -> dict[int, RowOrRows]:
    """Where processes have read different rows under one key, give them all the rows of the lowest rank.

    A dataset that draws random numbers gives each process other rows, and a group that lies across processes would
    then hold different prompts. All processes call this together. Rows are sent only where their hashes differ, so
    rows that agree need not be picklable.
    """
    if not torch.distributed.is_initialized():
        return read
    hashes = [(key, hash_of_rows(rows if isinstance(rows, list) else [rows])) for key, rows in read.items()]
    first_hashes: dict[int, str] = {}
    differing = set()
    for key, digest in gather_object(hashes):
        if first_hashes.setdefault(key, digest) != digest:
            differing.add(key)
    if not differing:
        return read

    agreed: dict[int, RowOrRows] = {}
    for key, rows in gather_object([(key, rows) for key, rows in read.items() if key in differing]):
        agreed.setdefault(key, rows)
    return {key: agreed.get(key, rows) for key, rows in read.items()}
