"""verl's prompt dataset and collate function, on our readers and encoder. docs/migrating.md lists what differs."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path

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
_TOKENIZE_BATCH_ROWS = 256


class RLHFDataset(torch.utils.data.Dataset):
    """A dataset of prompts, as verl's trainer takes them.

    An item is a row without its prompt, and with the prompt's `input_ids`, `attention_mask` and `position_ids`. Those
    are padded on the left to `max_prompt_length`. Its `index` is `extra_info["index"]`, or else the row's number.

    Args:
        parquet_files: One path or URL, or a list of them. A file may be of any type that `load_rows` reads.
        tokenizer: The model's tokenizer.
        prompt_key: The column that holds each prompt's messages.
        max_prompt_length: The number of tokens in an item.
        filter_prompts: Drop the prompts that are longer than `max_prompt_length`, and count them.
        cache_dir: Where copies of remote files are kept.
        chat_template_func: Renders a prompt's messages as text, in place of the tokenizer's chat template.
        return_raw_chat: Keep the prompt in each item, as `raw_prompt`.
        truncation: What happens to a long prompt that is not dropped. `error` refuses it when its item is read, and
            `left`, `right` or `middle` cut that part of it.
    """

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
        self.tokenizer = tokenizer
        self.prompt_key = prompt_key
        self.max_prompt_length = max_prompt_length
        self.return_raw_chat = return_raw_chat
        self.truncation = truncation
        self._padder = Padder(pad_id_of(tokenizer), "left", min_width=max_prompt_length)
        paths = [parquet_files] if isinstance(parquet_files, str | os.PathLike) else parquet_files
        self.parquet_files = [_fetch(os.fspath(path), Path(cache_dir).expanduser()) for path in paths]

        store = RowStore()
        total = 0
        too_long = 0
        for row, ids in self._tokenize_prompts(Encoder(tokenizer), chat_template_func):
            fits = len(ids) <= max_prompt_length
            if fits or not filter_prompts:
                store.add(row | {"input_ids": ids, "index": _find_index(row, default=total)})
            if not fits:
                too_long += 1
            total += 1
        if not store.count:
            raise DataError(f"Of {counted(total, 'prompt')} in {parquet_files}, none fits {max_prompt_length=}.")
        if too_long:
            outcome = "dropped"
            if not filter_prompts:
                outcome = "refused when read" if truncation == "error" else "cut"
            count = counted(too_long, "prompt")
            logger.warning("%s of %s longer than %d tokens: %s.", count, total, max_prompt_length, outcome)
        self._rows = store.finish()

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, item: int) -> Row:
        row = self._rows[int(item)]
        prompt = row.pop(self.prompt_key)
        inputs = self._padder.inputs([self._truncate(row["input_ids"], row["index"])], positions=True)
        row |= {name: tensor[0] for name, tensor in inputs.items()}
        if self.return_raw_chat:
            row["raw_prompt"] = prompt
        return row

    def _tokenize_prompts(
        self, encoder: Encoder, render: Callable[[list[Message]], str] | None
    ) -> Iterator[tuple[Row, list[int]]]:
        """Yield each row with the ids of its prompt."""
        rendered = self._render_prompts(encoder, render)
        while batch := list(islice(rendered, _TOKENIZE_BATCH_ROWS)):
            for (row, _), tokens in zip(batch, encoder.tokenize([text for _, text in batch]), strict=True):
                yield row, tokens.ids

    def _render_prompts(
        self, encoder: Encoder, render: Callable[[list[Message]], str] | None
    ) -> Iterator[tuple[Row, TextWithSpans]]:
        parts = [part for path in self.parquet_files for part in open_source(Source(path), {self.prompt_key}).parts]
        for part in parts:
            for where, row in part.records:
                try:
                    messages = self._parse_prompt(row)
                    if render:
                        yield row, TextWithSpans(render(messages), [], templated=True)
                    else:
                        tools = row.get(find_tools_column([row]) or "tools")
                        yield row, encoder.prompt(messages, row | {"tools": tools})
                except RowError as error:
                    raise DataError(f"{part.name}, {where}: {error}.") from None

    def _parse_prompt(self, row: Row | RowError) -> list[Message]:
        if isinstance(row, RowError):
            raise row
        if self.prompt_key not in row:
            raise RowError(f"is not among the columns {list(row)}; pass prompt_key=", self.prompt_key)
        return as_turns(as_content(row[self.prompt_key], self.prompt_key), "user")

    def _truncate(self, ids: list[int], index: object) -> list[int]:
        size = self.max_prompt_length
        if len(ids) <= size:
            return ids
        if self.truncation == "error":
            raise DataError(
                f"The prompt with index {index} has {len(ids)} tokens, more than max_prompt_length={size}. "
                "Pass filter_prompts=True, or truncation='left', 'right' or 'middle'."
            )
        from_start = {"left": 0, "right": size, "middle": size // 2}[self.truncation]
        from_end = size - from_start
        return ids[:from_start] + ids[len(ids) - from_end :]


def collate_fn(items: Sequence[Row]) -> dict[str, torch.Tensor | np.ndarray]:
    """Join items of `RLHFDataset` into a batch.

    Returns:
        For each key, the items' tensors stacked, or else a one-dimensional array of objects.
    """
    batch: dict[str, torch.Tensor | np.ndarray] = {}
    for key in dict.fromkeys(key for item in items for key in item):
        values: list = [item.get(key) for item in items]
        if isinstance(values[0], torch.Tensor):
            batch[key] = torch.stack(values)
        else:
            # `np.array` would make a second dimension of lists that happen to have one length.
            batch[key] = np.fromiter(values, dtype=object, count=len(values))
    return batch


def _find_index(row: Row, default: int) -> object:
    extra_info = row.get("extra_info")
    if isinstance(extra_info, dict) and extra_info.get("index") is not None:
        return extra_info["index"]
    return default


def _fetch(url: str, cache_dir: Path) -> str:
    """Return a local path for `url`. A remote file is copied into `cache_dir`, and again whenever it has changed.

    fsspec's own cache would not do, because it takes a file on the web never to change.
    """
    if "://" not in url or url.startswith("file://"):
        return url
    filesystem, path = fsspec.url_to_fs(url)
    url_hash = hashlib.sha256(url.encode()).hexdigest()[:16]
    try:
        info = filesystem.info(path)
    except OSError:
        copies = sorted(cache_dir.glob(f"{url_hash}-*"), key=os.path.getmtime)
        if not copies:
            raise
        logger.warning("%s cannot be reached, so its copy in %s is used.", url, cache_dir)
        return str(copies[-1])

    # Each file system reports a file's version under other keys.
    version = [info.get(key) for key in ("size", "ETag", "mtime", "LastModified", "created")]
    version_hash = hashlib.sha256(repr(version).encode()).hexdigest()[:8]
    copy = cache_dir / f"{url_hash}-{version_hash}-{path.rsplit('/', 1)[-1]}"
    if not copy.exists():
        cache_dir.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache_dir) as scratch:  # so that no process sees half a file
            filesystem.get_file(path, f"{scratch}/download")
            os.replace(f"{scratch}/download", copy)
    return str(copy)
