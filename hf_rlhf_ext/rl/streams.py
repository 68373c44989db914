"""Reading prompts from an `IterableDataset`, in an order that a resumed run takes up exactly."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

import numpy as np
from datasets import IterableDataset

from ..generation.environments import Generators
from ..records import Row
from ..runtime.processes import failing_together, interruptible
from ..runtime.resuming import hash_of_rows
from ..terminal import get_logger
from .shared_rows import same_on_all_processes

logger = get_logger(__name__)

_SHUFFLED_TOGETHER = 1000
_MOST_FOR_EVALUATION = 100_000


class Stream:
    """The rows of an `IterableDataset`, a block at a time. A stream that ends begins its next epoch.

    All processes call each method together, and all get the main process's rows.

    Args:
        count: The rows that `take` returns.
        seed: With a seed, blocks are long and shuffled: the library's own shuffle loses its buffer on resuming. With
            None, a block is `count` rows, so no row is read before it is needed.
        data_seed: Seeds the global random generators while the stream's code runs. By default, `seed`.
    """

    def __init__(self, dataset: IterableDataset, count: int, seed: int | None, data_seed: int | None = None) -> None:
        self.dataset = dataset
        self.count = count
        self.seed = seed
        self.taken = 0
        self._data_seed = (seed or 0) if data_seed is None else data_seed
        self._open(epoch=0)
        self._next_block()
        self._first_hash: str = self._block_start["hash"]

    def take(self) -> dict[int, Row]:
        """The next `count` rows, by their numbers in the run."""
        rows = {}
        for number in range(self.taken, self.taken + self.count):
            if self._offset == len(self.block):
                self._next_block()
            rows[number] = self.block[self._offset]
            self._offset += 1
        self.taken += self.count
        return rows

    def state_dict(self) -> dict[str, Any]:
        return self._block_start | {"offset": self._offset, "taken": self.taken, "first_hash": self._first_hash}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go to the saved position. Raises ValueError if this is not the stream that the state was saved from."""
        has_same_block = self._seek(state)
        if "first_hash" in state:  # without it, a state cannot say which stream it is from
            self._check_same_stream(state, has_same_block=has_same_block)
        self._offset = min(state["offset"], len(self.block))
        self.taken = state["taken"]

    def _seek(self, state: dict[str, Any]) -> bool:
        """Read the saved block again, and say whether it holds the rows that it held."""
        # The library's state is the quick way there. It may not fit another stream, and it loses rows after `shuffle`.
        with suppress(Exception):
            self._open(state["epoch"], state["rows_before"], state["dataset"])
            self._next_block()
            if self._block_start["hash"] == state["hash"]:
                return True
        self._open(state["epoch"], state["rows_before"])
        with self._reading():
            next(islice(self._rows, state["rows_before"], state["rows_before"]), None)
        self._next_block()
        return self._block_start["hash"] == state["hash"]

    def _check_same_stream(self, state: dict[str, Any], *, has_same_block: bool) -> None:
        has_same_start = self._first_hash == state["first_hash"]
        if has_same_start and has_same_block:
            return
        # A callback may steer a stream that is not shuffled, so one of the two blocks may differ with its level.
        may_be_steered = self.seed is None and (has_same_start or has_same_block)
        if may_be_steered or not self._is_repeatable():
            logger.warning("train_dataset gives other rows than before the checkpoint, so the resumed run will differ.")
            return
        where = f"its rows from number {state['rows_before']:,} on" if has_same_start else "its first rows"
        raise ValueError(
            f"Cannot resume: train_dataset is another stream than the run was trained on, as {where} differ. Give the "
            "same stream, with the same seed for any shuffle, or start a new run with the checkpoint as its model."
        )

    def _is_repeatable(self) -> bool:
        """False for a stream that never starts the same way twice, such as a live feed. Its rows cannot identify it."""
        return Stream(self.dataset, self.count, self.seed, self._data_seed)._first_hash == self._first_hash

    def _open(self, epoch: int, rows_before: int = 0, state: dict[str, Any] | None = None) -> None:
        # `map` makes a copy, so that no state stays in the user's dataset. The copy never gets `set_epoch`: that would
        # reseed a `shuffle` beneath `skip`, and let in the rows that `take` has held out.
        self._copy = self.dataset.map()
        if state is not None:
            self._copy.load_state_dict(state)
        self._rows: Iterator[Row] = iter(self._copy)
        self._generators = Generators(int(np.random.default_rng([self._data_seed, epoch]).integers(2**32)))
        self._epoch = epoch
        self._rows_read = rows_before

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Around the stream's code, which may raise, hang, or draw from the global random generators."""
        with failing_together(), self._generators.in_use(), interruptible():
            yield

    def _next_block(self) -> None:
        start, block = self._read_block()
        if not block and self._rows_read:
            self._open(self._epoch + 1)
            start, block = self._read_block()
        if not block:
            raise ValueError(f"train_dataset is a stream that gives no rows in its epoch {self._epoch}.")
        if self.seed is not None:
            order = np.random.default_rng([self.seed, self._epoch, self._rows_read]).permutation(len(block))
            block = [block[index] for index in order]
        self.block: list[Row] = block
        self._block_start: dict[str, Any] = start | {"hash": hash_of_rows(block)}
        self._offset = 0
        self._rows_read += len(block)

    def _read_block(self) -> tuple[dict[str, Any], list[Row]]:
        """Where the next block starts, and its rows. There are none at the end of an epoch."""
        library_state = self._copy.state_dict() if self._rows_read else None
        start = {"epoch": self._epoch, "rows_before": self._rows_read, "dataset": library_state}
        with self._reading():
            block = list(islice(self._rows, self.count if self.seed is None else _SHUFFLED_TOGETHER))
        return start, same_on_all_processes({0: block})[0]


def as_rows(dataset: Any) -> Any:
    """An evaluation set, or a dict of them, with any stream read whole. All processes call this together."""
    if isinstance(dataset, dict):
        return {name: as_rows(each) for name, each in dataset.items()}
    if not isinstance(dataset, IterableDataset):
        return dataset
    with failing_together(), interruptible():
        rows = list(islice(dataset, _MOST_FOR_EVALUATION + 1))
        if len(rows) > _MOST_FOR_EVALUATION:
            raise ValueError(
                f"eval_dataset is a stream of over {_MOST_FOR_EVALUATION:,} rows. Give it as stream.take(n)."
            )
    return same_on_all_processes({0: rows})[0]
