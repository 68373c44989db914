"""Reading prompts from an `IterableDataset`, in an order that a resumed run takes up exactly."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
from datasets import IterableDataset

from ..records import Row
from ..runtime.resuming import hash_of_rows

_SHUFFLED_TOGETHER, _MOST_FOR_EVALUATION = 1000, 100_000


class Stream:
    """Every process reads all of it, a block at a time. One that ends begins its next epoch.

    With a `seed`, blocks are long and shuffled: the library's own shuffle loses its buffer on resuming. With none, a
    block is `count` rows, so no row is read before it is needed.
    """

    def __init__(self, dataset: IterableDataset, count: int, seed: int | None) -> None:
        self.dataset, self.count, self.seed, self.taken = dataset, count, seed, 0
        self._offset = 0
        self._open(epoch=0)
        self._next_block()

    def take(self) -> dict[int, Row]:
        """The next `count` rows, by their numbers in the run."""
        rows = {}
        for number in range(self.taken, self.taken + self.count):
            if self._offset == len(self.block):
                self._next_block()
            rows[number], self._offset = self.block[self._offset], self._offset + 1
        self.taken += self.count
        return rows

    def state_dict(self) -> dict[str, Any]:
        return self._start | {"offset": self._offset, "taken": self.taken}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Reads the last block again. If the library's state gives other rows, as after its `shuffle`, skips to it."""
        self._open(state["epoch"], state["rows_before"], state["dataset"])
        self._next_block()
        if self._start["hash"] != state["hash"]:
            self._open(state["epoch"], state["rows_before"])
            next(islice(self._rows, state["rows_before"], state["rows_before"]), None)
            self._next_block()
        self._offset, self.taken = min(state["offset"], len(self.block)), state["taken"]

    def _open(self, epoch: int, rows_before: int = 0, state: dict[str, Any] | None = None) -> None:
        self._own = self.dataset.map()  # a new one, as an epoch or a state would stay in the user's
        self._own.set_epoch(epoch)
        if state is not None:
            self._own.load_state_dict(state)
        self._rows: Iterator[Row] = iter(self._own)
        self._epoch, self._read = epoch, rows_before

    def _next_block(self) -> None:
        start = {
            "epoch": self._epoch,
            "rows_before": self._read,
            "dataset": self._read and self._own.state_dict() or None,
        }
        block = list(islice(self._rows, self.count if self.seed is None else _SHUFFLED_TOGETHER))
        if not block:
            if not self._read:
                raise ValueError(f"train_dataset is a stream that gives no rows in its epoch {self._epoch}.")
            self._open(self._epoch + 1)
            return self._next_block()
        if self.seed is not None:
            block = [
                block[i] for i in np.random.default_rng([self.seed, self._epoch, self._read]).permutation(len(block))
            ]
        self._start: dict[str, Any] = start | {"hash": hash_of_rows(block)}
        self.block: list[Row] = block
        self._offset, self._read = 0, self._read + len(block)


def as_rows(dataset: Any) -> Any:
    """An evaluation set, or a dict of them, with any stream read whole."""
    if isinstance(dataset, dict):
        return {name: as_rows(each) for name, each in dataset.items()}
    if not isinstance(dataset, IterableDataset):
        return dataset
    if len(rows := list(islice(dataset, _MOST_FOR_EVALUATION + 1))) > _MOST_FOR_EVALUATION:
        raise ValueError(f"eval_dataset is a stream of over {_MOST_FOR_EVALUATION:,} rows. Give it as stream.take(n).")
    return rows
