"""verl's prompt dataset and collate function, over our readers and encoder. docs/migrating.md lists what differs."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import fsspec
import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from ..data.encoding import Encoder
from ..data.errors import DataError, RowError, counted
from ..data.messages import as_content, as_turns
from ..data.padding import Padder, pad_id_of
from ..data.sources import Source, open_source
from ..data.storage import RowStore
from ..data.vendors import find_tools_column
from ..records import Message, Row, TextWithSpans
from ..terminal import get_logger

__all__ = ["RLHFDataset", "collate_fn"]

logger = get_logger(__name__)

_TRUNCATIONS = ("error", "left", "right", "middle")


class RLHFDataset(torch.utils.data.Dataset):
    """Each item is a row without its prompt, plus the prompt's ids, padded on the left to `max_prompt_length`."""

    def __init__(
        self,
        parquet_files: str | os.PathLike | Sequence[str | os.PathLike],
        tokenizer: PreTrainedTokenizerBase,
        prompt_key: str = "prompt",
        max_prompt_length: int = 1024,
        filter_prompts: bool = True,
        cache_dir: str | os.PathLike = "~/.cache/verl/rlhf",
        chat_template_func: Callable[[list[Message]], str] | None = None,
        return_raw_chat: bool = False,
        truncation: str = "error",
    ) -> None:
        if truncation not in _TRUNCATIONS:
            raise DataError(f"truncation={truncation!r} is not one of {', '.join(_TRUNCATIONS)}.")
        self.tokenizer, self.prompt_key, self.max_prompt_length = tokenizer, prompt_key, max_prompt_length
        self.return_raw_chat, self.truncation = return_raw_chat, truncation
        self._padder = Padder(pad_id_of(tokenizer), "left", min_width=max_prompt_length)
        paths = [parquet_files] if isinstance(parquet_files, str | os.PathLike) else parquet_files
        self.parquet_files = [_local_copy(os.fspath(path), Path(cache_dir).expanduser()) for path in paths]

        encoder, store, total, long = Encoder(tokenizer), RowStore(), 0, 0
        read = self._read(encoder, chat_template_func)
        while batch := list(islice(read, 256)):
            for (row, _), (ids, _) in zip(batch, encoder.tokenize([text for _, text in batch]), strict=True):
                index = row["extra_info"].get("index") if isinstance(row.get("extra_info"), dict) else None
                if len(ids) <= max_prompt_length or not filter_prompts:
                    store.add(row | {"input_ids": ids, "index": total if index is None else index})
                total, long = total + 1, long + (len(ids) > max_prompt_length)
        if not store.count:
            raise DataError(f"Of {counted(total, 'prompt')} in {parquet_files}, none fits {max_prompt_length=}.")
        if long:
            fate = "dropped" if filter_prompts else "refused when read" if truncation == "error" else "cut"
            logger.warning(
                "%s of %s longer than %d tokens: %s.", counted(long, "prompt"), total, max_prompt_length, fate
            )
        self._rows = store.finish()

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, item: int) -> Row:
        row = self._rows[int(item)]
        prompt = row.pop(self.prompt_key)
        inputs = self._padder.inputs([self._fitted(row["input_ids"], row["index"])], positions=True)
        raw = {"raw_prompt": prompt} if self.return_raw_chat else {}
        return row | {key: value[0] for key, value in inputs.items()} | raw

    def _read(
        self, encoder: Encoder, render: Callable[[list[Message]], str] | None
    ) -> Iterator[tuple[Row, TextWithSpans]]:
        parts = [part for path in self.parquet_files for part in open_source(Source(path), {self.prompt_key})[0]]
        for name, records in parts:
            for where, row in records:
                try:
                    if isinstance(row, RowError):
                        raise row
                    if self.prompt_key not in row:
                        raise RowError(f"is not among the columns {list(row)}; pass prompt_key=", self.prompt_key)
                    messages = as_turns(as_content(row[self.prompt_key], self.prompt_key), "user")
                    text = render and TextWithSpans(render(messages), [], templated=True)
                    tools = row.get(find_tools_column([row]) or "tools")
                    yield row, text or encoder.prompt(messages, row | {"tools": tools})
                except RowError as error:
                    raise DataError(f"{name}, {where}: {error}.") from None

    def _fitted(self, ids: list[int], index: Any) -> list[int]:
        size = self.max_prompt_length
        if len(ids) <= size:
            return ids
        if self.truncation == "error":
            raise DataError(
                f"The prompt with index {index} has {len(ids)} tokens, more than max_prompt_length={size}. "
                "Pass filter_prompts=True, or truncation='left', 'right' or 'middle'."
            )
        head = {"left": 0, "right": size, "middle": size // 2}[self.truncation]
        return ids[:head] + ids[len(ids) - (size - head) :]


def collate_fn(items: Sequence[Row]) -> dict[str, Any]:
    """Stacks tensors, and makes a 1-D object array of everything else."""
    batch: dict[str, Any] = {}
    for key in dict.fromkeys(key for item in items for key in item):
        values: list[Any] = [item.get(key) for item in items]
        tensors = isinstance(values[0], torch.Tensor)
        batch[key] = torch.stack(values) if tensors else np.fromiter(values, dtype=object, count=len(values))
    return batch


def _local_copy(url: str, cache: Path) -> str:
    """A remote file's copy in `cache`, fetched again where the file has changed.

    fsspec's own cache would not do: it takes a file on the web never to change.
    """
    if "://" not in url or url.startswith("file://"):
        return url
    filesystem, path = fsspec.url_to_fs(url)
    stem = hashlib.sha256(url.encode()).hexdigest()[:16]
    try:
        info = filesystem.info(path)
    except OSError:
        copies = sorted(cache.glob(f"{stem}-*"), key=os.path.getmtime)
        if not copies:
            raise
        logger.warning("%s cannot be reached, so its copy in %s is used.", url, cache)
        return str(copies[-1])
    version = [info.get(key) for key in ("size", "ETag", "mtime", "LastModified", "created")]
    copy = cache / f"{stem}-{hashlib.sha256(repr(version).encode()).hexdigest()[:8]}-{path.rsplit('/', 1)[-1]}"
    if not copy.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:  # so that no process sees half a file
            filesystem.get_file(path, f"{scratch}/download")
            os.replace(f"{scratch}/download", copy)
    return str(copy)
