"""InternBootcamp's prompt dataset and collator, built on our loader and encoder. docs/migrating.md lists what differs.

A row has `message_data`, which is the prompt's messages, `metadata`, with `data_source` and `gold_answer`, and
`pass_rate`.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader
from transformers import PreTrainedTokenizerBase

from ..data.encoding import Encoder
from ..data.errors import DataError
from ..data.loading import load_rows
from ..data.padding import Padder
from ..data.sources import SourceLike
from ..data.splitting import Ranges, balanced_indices
from ..records import Row

__all__ = [
    "InfiniteDataLoaderIter",
    "PromptCollator",
    "balance_difficulty_with_cfg",
    "bootcampPromptDataset",
    "load_hf_datasets",
    "load_jsonl_datasets",
]


def load_jsonl_datasets(file_path: str | os.PathLike) -> list[Row]:
    """Load a file's prompts as InternBootcamp's rows. `file.jsonl::0.3` keeps a seeded 30% of them."""
    return _load(file_path, "train")


def load_hf_datasets(repo: str, split: str = "train") -> list[Row]:
    """Load one split of a Hub dataset's prompts as InternBootcamp's rows."""
    return _load(repo, split)


def balance_difficulty_with_cfg(dataset: Sequence[Row], difficulty_balance_cfg: Ranges) -> list[Row]:
    """Repeat or drop each row by its `pass_rate`, as `balance_difficulty` does.

    Args:
        dataset: Rows that each have a `pass_rate`.
        difficulty_balance_cfg: Items such as `((0, 0.2), 6)`. A row is repeated by the first range that holds its rate.
    """
    rates = (row.get("pass_rate") for row in dataset)
    return [dataset[index] for index in balanced_indices(rates, difficulty_balance_cfg)]


class bootcampPromptDataset(torch.utils.data.Dataset):
    """A dataset of prompts. An item is a row with its prompt's `input_ids`, the same ids as `labels`, and `num_tokens`.

    Args:
        path: One source or a list of them, as `load_rows` takes them.
        tokenizer: The model's tokenizer.
        difficulty_balance_cfg: If given, the rows are repeated by `balance_difficulty_with_cfg`.
    """

    def __init__(
        self,
        path: SourceLike | Sequence[SourceLike],
        tokenizer: PreTrainedTokenizerBase,
        difficulty_balance_cfg: Ranges | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self._encoder = Encoder(tokenizer)
        self.dataset = _load(path, "train")
        if difficulty_balance_cfg:
            self.dataset = balance_difficulty_with_cfg(self.dataset, difficulty_balance_cfg)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Row:
        row = self.dataset[index]
        (tokens,) = self._encoder.tokenize([self._encoder.prompt(row["message_data"], row)])
        return row | {"input_ids": tokens.ids, "labels": list(tokens.ids), "num_tokens": len(tokens.ids)}


class PromptCollator:
    """Makes batches from the items of `bootcampPromptDataset`.

    A batch has `input_ids`, `labels`, a boolean `attention_mask`, `num_tokens`, and lists of the items' `metadata` and
    `message_data`.

    Args:
        pad_token_id: The id with which `input_ids` are padded, on the right.
        ignore_id: The label of the padding.
        pack_batch: Lay the items out as one row with no padding, and with `position_ids` that restart for each.
    """

    def __init__(self, pad_token_id: int = 0, ignore_id: int = -100, pack_batch: bool = False) -> None:
        self.pad_token_id = pad_token_id
        self.ignore_id = ignore_id
        self.pack_batch = pack_batch

    def __call__(self, instances: Iterable[Row | Sequence[Row]]) -> dict[str, Any]:
        items = list(_flatten(instances))
        ids = [item["input_ids"] for item in items]
        labels = [item["labels"] for item in items]
        # An item that was packed earlier holds several prompts, and has a list of their lengths.
        lengths = torch.tensor(list(_flatten(item["num_tokens"] for item in items)), dtype=torch.int32)

        padder = Padder(self.pad_token_id)
        if self.pack_batch:
            batch = padder.packed(ids, labels)
            batch["attention_mask"] = torch.ones_like(batch["input_ids"])
            if lengths.sum() == batch["input_ids"].numel():
                batch["position_ids"] = torch.cat([torch.arange(length) for length in lengths.tolist()])[None]
        else:
            batch = padder.inputs(ids) | {"labels": padder.pad(labels, self.ignore_id)}
        return {
            **batch,
            "attention_mask": batch["attention_mask"].bool(),
            "num_tokens": lengths,
            "metadata": [item["metadata"] for item in items],
            "message_data": [item["message_data"] for item in items],
        }


class InfiniteDataLoaderIter:
    """Iterates over a data loader's batches without end. Before each new epoch, it calls the sampler's `set_epoch`.

    Args:
        dataloader: The data loader to repeat.

    Attributes:
        epoch: The current epoch, counted from 0.
    """

    def __init__(self, dataloader: DataLoader) -> None:
        self.dataloader = dataloader
        self.epoch = 0
        self._batches = iter(dataloader)

    def __iter__(self) -> "InfiniteDataLoaderIter":
        return self

    def __next__(self) -> Any:
        try:
            return next(self._batches)
        except StopIteration:
            self._start_next_epoch()
        try:
            return next(self._batches)
        except StopIteration:
            raise DataError(
                "The data loader gives no batch. With drop_last=True it needs at least one full batch of rows."
            ) from None

    def _start_next_epoch(self) -> None:
        self.epoch += 1
        # The sampler that shuffles may be the loader's sampler, its batch sampler, or the one inside that.
        batch_sampler = getattr(self.dataloader, "batch_sampler", None)
        samplers = (getattr(self.dataloader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None))
        for sampler in samplers:
            if sampler is not None and hasattr(sampler, "set_epoch"):
                sampler.set_epoch(self.epoch)
                break
        self._batches = iter(self.dataloader)


def _load(sources: SourceLike | Sequence[SourceLike], split: str) -> list[Row]:
    rows = []
    for row in load_rows(sources, "prompt", split=split, as_chat=True):
        metadata = row.get("metadata")
        if metadata is None:
            metadata = {"data_source": row.get("data_source") or "math", "gold_answer": row.get("ground_truth")}
        converted = {"message_data": row["prompt"], "metadata": metadata, "pass_rate": row.get("pass_rate")}
        for_template = {key: row[key] for key in ("tools", "chat_template_kwargs") if row.get(key)}
        rows.append(converted | for_template)
    return rows


def _flatten(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        if isinstance(item, list | tuple):
            yield from _flatten(item)
        else:
            yield item
