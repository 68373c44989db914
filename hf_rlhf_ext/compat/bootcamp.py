"""InternBootcamp's prompt dataset and collator, over our loader and encoder. docs/migrating.md lists what differs."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from ..data.encoding import Encoder
from ..data.errors import DataError
from ..data.loading import load_rows
from ..data.padding import Padder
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
    """Rows of `message_data`, `metadata` and `pass_rate`. `file.jsonl::0.3` keeps a seeded 30%."""
    return _load(file_path, "train")


def load_hf_datasets(repo: str, split: str = "train") -> list[Row]:
    """The same rows, from a Hub dataset."""
    return _load(repo, split)


def balance_difficulty_with_cfg(dataset: Sequence[Row], difficulty_balance_cfg: Ranges) -> list[Row]:
    """Repeats each row by the first range, such as `((0, 0.2), 6)`, that holds its `pass_rate`."""
    rates = (row.get("pass_rate") for row in dataset)
    return [dataset[index] for index in balanced_indices(rates, difficulty_balance_cfg)]


class bootcampPromptDataset(torch.utils.data.Dataset):
    """Each item is a row with its prompt's `input_ids`, the same ids as `labels`, and `num_tokens`."""

    def __init__(
        self, path: Any, tokenizer: PreTrainedTokenizerBase, difficulty_balance_cfg: Ranges | None = None
    ) -> None:
        self.tokenizer, self._encoder = tokenizer, Encoder(tokenizer)
        self.dataset = _load(path, "train")
        if difficulty_balance_cfg:
            self.dataset = balance_difficulty_with_cfg(self.dataset, difficulty_balance_cfg)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Row:
        row = self.dataset[index]
        ids = self._encoder.tokenize([self._encoder.prompt(row["message_data"], row)])[0].ids
        return row | {"input_ids": ids, "labels": list(ids), "num_tokens": len(ids)}


class PromptCollator:
    """Pads items on the right or, with `pack_batch`, lays them out as one row with `position_ids` that restart."""

    def __init__(self, pad_token_id: int = 0, ignore_id: int = -100, pack_batch: bool = False) -> None:
        self.pad_token_id, self.ignore_id, self.pack_batch = pad_token_id, ignore_id, pack_batch

    def __call__(self, instances: Iterable[Any]) -> dict[str, Any]:
        items, padder = list(_flattened(instances)), Padder(self.pad_token_id)
        ids, labels = [item["input_ids"] for item in items], [item["labels"] for item in items]
        lengths = torch.tensor(list(_flattened(item["num_tokens"] for item in items)), dtype=torch.int32)
        if self.pack_batch:
            batch = padder.packed(ids, labels)
            batch["attention_mask"] = torch.ones_like(batch["input_ids"])
            if lengths.sum() == batch["input_ids"].numel():  # an item may be several prompts, packed before
                batch["position_ids"] = torch.cat([torch.arange(length) for length in lengths.tolist()])[None]
        else:
            batch = padder.inputs(ids) | {"labels": padder.pad(labels, self.ignore_id)}
        lists = {key: [item[key] for item in items] for key in ("metadata", "message_data")}
        return batch | {"attention_mask": batch["attention_mask"].bool(), "num_tokens": lengths} | lists


class InfiniteDataLoaderIter:
    """A data loader's batches without end. Between epochs, its sampler is told the new one."""

    def __init__(self, dataloader: Any) -> None:
        self.dataloader, self.epoch = dataloader, 0
        self._batches = iter(dataloader)

    def __iter__(self) -> "InfiniteDataLoaderIter":
        return self

    def __next__(self) -> Any:
        for batch in self._batches:
            return batch
        self.epoch += 1
        batcher = getattr(self.dataloader, "batch_sampler", None)
        samplers = (getattr(self.dataloader, "sampler", None), batcher, getattr(batcher, "sampler", None))
        if (sampler := next((one for one in samplers if hasattr(one, "set_epoch")), None)) is not None:
            sampler.set_epoch(self.epoch)
        self._batches = iter(self.dataloader)
        for batch in self._batches:
            return batch
        raise DataError("The data loader gives no batch. With drop_last=True it needs at least one full batch of rows.")


def _load(sources: Any, split: str) -> list[Row]:
    rows = []
    for row in load_rows(sources, "prompt", split=split, as_chat=True):
        made = {"data_source": row.get("data_source") or "math", "gold_answer": row.get("ground_truth")}
        metadata = made if row.get("metadata") is None else row["metadata"]
        rows.append({"message_data": row["prompt"], "metadata": metadata, "pass_rate": row.get("pass_rate")})
        rows[-1] |= {key: row[key] for key in ("tools", "chat_template_kwargs") if row.get(key)}
    return rows


def _flattened(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        yield from _flattened(item) if isinstance(item, list | tuple) else [item]
