"""Parse what the user names as a source, and open the files, Hub dataset or rows in memory that it stands for."""

import json
import math
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeAlias

import datasets
import fsspec
from datasets.naming import camelcase_to_snakecase
from fsspec import AbstractFileSystem
from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError

from ..records import Row
from ..terminal import get_logger
from .arrow_reader import read_arrow_batches
from .columns import Overrides
from .errors import DataError, counted
from .files import SPLIT_WORDS, File, Record
from .readers import SUFFIXES, read_file

logger = get_logger(__name__)

InMemory: TypeAlias = datasets.Dataset | datasets.IterableDataset | datasets.DatasetDict
SourceLike: TypeAlias = str | os.PathLike | InMemory | Mapping[str, object]
"""A source as the user writes it. `load_rows` describes the forms."""

_MOST_STREAMED = 100_000  # rows of a stream that does not state its length
_HUB_TIMEOUT_SECONDS = 5
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SPLIT = re.compile(r"(?P<name>[\w.-]+)(?:\[(?P<start>-?\d+%?)?:(?P<stop>-?\d+%?)?\])?")
_HIDDEN_PATH = re.compile(r"(^|/)(\.|__|~\$)")  # dot files, `__MACOSX`, and Excel's lock files
_METADATA_FILES = ("dataset_info.json", "dataset_infos.json", "readme.txt", "license.txt", "requirements.txt")


@dataclass(frozen=True)
class Source:
    """One source of rows, with the settings for reading it.

    Attributes:
        path: A file, folder, glob, URL or Hub id, or a dataset in memory. It is None in a source that only carries
            the default settings.
        name: The config of a Hub dataset, or the subfolder of a folder.
        split: The split's name, with an optional slice: `train[:5%]`.
        columns: The user's `columns=`.
        ratio: The fraction of the rows to keep or, above 1, the number of passes over them.
        encoding: The encoding of text files, or None to detect the encoding.
        delimiter: The delimiter of tables, or None to detect the delimiter.
    """

    path: str | InMemory | None
    name: str | None = None
    split: str = "train"
    columns: Overrides | None = None
    ratio: float = 1.0
    encoding: str | None = None
    delimiter: str | None = None

    def __post_init__(self) -> None:
        if self.delimiter is not None and (not isinstance(self.delimiter, str) or len(self.delimiter) != 1):
            raise DataError(f"delimiter={self.delimiter!r} is not one character.")
        try:
            "a".encode(self.encoding or "utf-8")
        except (LookupError, TypeError):
            raise DataError(f"encoding={self.encoding!r} is not a name such as utf-8, cp1250 or big5.") from None


class Part(NamedTuple):
    """One file or dataset of a source. Each part may have a format of its own."""

    name: str
    records: Iterator[Record]


class OpenSource(NamedTuple):
    """A source whose parts have been found, but not yet read."""

    parts: list[Part]
    split_to_slice: str | None  # None where `datasets` has taken the split's slice already


def parse_sources(sources: SourceLike | Sequence[SourceLike], defaults: Source) -> list[Source]:
    """Parse one source or a list of them. Each takes from `defaults` the settings that it does not give itself."""
    listed = list(sources) if isinstance(sources, list | tuple) else [sources]
    if not listed:
        raise DataError("No source was given. Name a file, a folder or a Hub dataset.")
    return [_parse_source(source, defaults) for source in listed]


def _parse_source(source: object, defaults: Source) -> Source:
    if isinstance(source, str) and source.lstrip().startswith("{"):  # a command line can give a dict only as JSON
        try:
            source = json.loads(source)
        except ValueError as error:
            raise DataError(f"The source {source!r} starts like a JSON object, but is not one: {error}.") from None
    if isinstance(source, InMemory):
        return replace(defaults, path=source)
    if isinstance(source, str | os.PathLike):
        text = str(os.fspath(source))
        path, separator, ratio = text.rpartition("::")
        if not separator or "://" in ratio:  # fsspec chains URLs with `::` too
            return replace(defaults, path=text)
        return replace(defaults, path=path, ratio=_parse_ratio(ratio, path))

    keys = [field.name for field in fields(Source)]
    if not isinstance(source, Mapping) or source.get("path") is None or not source.keys() <= set(keys):
        raise DataError(
            f"{source!r:.100} is not a source. Give a path, a Hub id, a Dataset (Dataset.from_list makes one of rows), "
            f"or a dict with `path` and any of {', '.join(keys[1:])}."
        )
    settings = {key: value for key, value in source.items() if value is not None and key != "path"}
    if "ratio" in settings:
        settings["ratio"] = _parse_ratio(settings["ratio"], source["path"])
    return replace(_parse_source(source["path"], defaults), **settings)


def _parse_ratio(value: str | float, path: object) -> float:
    try:
        ratio = float(value)
    except (TypeError, ValueError):
        ratio = math.nan
    if not 0 < ratio < math.inf:
        raise DataError(
            f"{path}: the ratio {value!r} is not a number above 0, such as 0.3 for 30% or 2 for two passes."
        )
    return ratio


def split_slice(split: str, row_count: int) -> slice:
    """Return the rows that a split such as `train[:100]` or `train[10%:]` takes, rounded as `datasets` does."""

    def to_index(bound: str | None) -> int | None:
        if bound is None:
            return None
        if bound.endswith("%"):
            return round(int(bound[:-1]) * row_count / 100)
        return int(bound)

    match = _match_split(split)
    return slice(to_index(match["start"]), to_index(match["stop"]))


def _split_name(split: str) -> str:
    return _match_split(split)["name"]


def _match_split(split: str) -> re.Match[str]:
    match = _SPLIT.fullmatch(split.replace(" ", ""))
    if not match:
        raise DataError(f"split={split!r} is not a name with an optional slice, like train, train[:100] or test[5%:].")
    return match


def open_source(source: Source, known_columns: Collection[str]) -> OpenSource:
    """Find the parts of `source`. A path that leads nowhere is an error now, and the records are read later.

    Args:
        known_columns: The column names that the caller understands. They help to find a table's header.
    """
    if not isinstance(source.path, str):
        return _open_dataset(source.path, "the dataset", source.split)

    name = source.path
    try:
        filesystem, path = fsspec.url_to_fs(name)
    except (ImportError, ValueError) as error:
        raise DataError(f"{name} cannot be opened: {error}") from None

    if filesystem.isfile(path):
        files = [File(filesystem, path, name)]
    elif filesystem.isfile(f"{path}/state.json") or filesystem.isfile(f"{path}/dataset_dict.json"):
        return _open_dataset(datasets.load_from_disk(name), name, source.split)  # a folder from `save_to_disk`
    elif filesystem.isdir(path):
        files = _select_split(_list_data_files(filesystem, path, name), source)
    else:
        files = _match_glob(filesystem, path)

    if files:
        split = _split_name(source.split)
        files = [replace(file, encoding=source.encoding, delimiter=source.delimiter, split=split) for file in files]
        return OpenSource([Part(file.name, read_file(file, known_columns)) for file in files], source.split)
    if _HUB_ID.fullmatch(name) and File(filesystem, path, name).suffix not in SUFFIXES:
        dataset = load_from_hub(name, source.name, source.split)
        return OpenSource([Part(name, _read_dataset(dataset))], split_to_slice=None)
    raise FileNotFoundError(f"{name}: no such file or folder (looked for {path}).")


def _match_glob(filesystem: AbstractFileSystem, pattern: str) -> list[File]:
    if not re.search(r"[*?\[]", pattern):
        return []
    return [File(filesystem, path, path) for path in sorted(filesystem.glob(pattern)) if filesystem.isfile(path)]


def _list_data_files(filesystem: AbstractFileSystem, folder: str, folder_name: str) -> dict[str, File]:
    """Return the data files in and below `folder`, by their paths within it."""
    root = folder.rstrip("/")
    files = {}
    for path in sorted(filesystem.find(root)):
        relative_path = path[len(root) + 1 :]
        file = File(filesystem, path, f"{folder_name.rstrip('/')}/{relative_path}")
        is_metadata = relative_path.rsplit("/", 1)[-1].lower() in _METADATA_FILES
        if file.suffix in SUFFIXES and not is_metadata and not _HIDDEN_PATH.search(relative_path):
            files[relative_path] = file
    if not files:
        raise FileNotFoundError(f"{folder_name}: the folder holds no file that ends in {', '.join(SUFFIXES)}.")
    # A workbook beside other data files is often a copy of one of them.
    return {path: file for path, file in files.items() if file.suffix != "xlsx"} or files


def _select_split(files: dict[str, File], source: Source) -> list[File]:
    """Return those of a folder's files that belong to the split, so that its test set is never trained on."""

    def paths_with(words: str) -> list[str]:
        return [path for path in files if re.search(rf"(?<![a-z])({words})(?![a-z])", path.lower())]

    split = _split_name(source.split)
    paths = paths_with(SPLIT_WORDS.get(split, re.escape(split.lower())))
    if not paths and split == "train":
        # Files that name no split are training data.
        paths = sorted(files.keys() - set(paths_with("|".join(SPLIT_WORDS.values()))))
    if source.name:
        paths = [path for path in paths if source.name in path.split("/")]
    if not paths:
        raise DataError(f"{source.path} has no file for the split {split!r}: it holds {', '.join(list(files)[:10])}.")
    if others := [path for path in files if path not in paths]:
        count = counted(len(others), "file")
        logger.warning("%s: left out %s not of the split %r: %s.", source.path, count, split, ", ".join(others[:5]))
    return [files[path] for path in paths]


def _open_dataset(dataset: InMemory, name: str, split: str) -> OpenSource:
    if isinstance(dataset, datasets.DatasetDict | datasets.IterableDatasetDict):
        split_name = _split_name(split)
        if split_name not in dataset:
            splits = ", ".join(map(str, dataset))
            raise DataError(f"{name} has no split {split_name!r}; it has {splits}. Pass split=.")
        dataset = dataset[split_name]
    return OpenSource([Part(name, _read_dataset(dataset))], split)


def _read_dataset(dataset: InMemory) -> Iterator[Record]:
    # Arrow is the quickest way in, but it would bypass the function of `with_transform`.
    if isinstance(dataset, datasets.Dataset) and dataset.format["type"] != "custom":
        return read_arrow_batches(dataset.with_format("arrow").iter(batch_size=1000))
    return ((f"row {number}", row) for number, row in enumerate(_iterate_up_to_limit(dataset), 1))


def _iterate_up_to_limit(dataset: InMemory) -> Iterator[Row]:
    """Yield the rows of a dataset that may be a stream with no end. A stream may be as long as it says that it is."""
    if isinstance(dataset, datasets.IterableDataset):
        stated_length = sum(split.num_examples for split in (dataset.info.splits or {}).values())
    else:
        stated_length = len(dataset)
    limit = max(stated_length, _MOST_STREAMED)
    rows = iter(dataset)
    yield from islice(rows, limit)
    if next(rows, None) is not None:
        raise DataError(
            f"The stream has over {limit:,} rows, and may never end. Give it to the trainer as it is, or make a "
            "Dataset of it with Dataset.from_generator."
        )


def load_from_hub(path: str, name: str | None, split: str) -> datasets.Dataset:
    """Call `datasets.load_dataset`, but fail quickly without a network, and give errors that say what to do."""
    cache_pattern = f"*{camelcase_to_snakecase(path.rpartition('/')[2])}"
    try:
        is_cached = any(Path(datasets.config.HF_DATASETS_CACHE).glob(cache_pattern))
        if not is_cached and not _hub_answers(path):  # `datasets` would retry a dead network for half a minute or more
            raise ConnectionError
        return datasets.load_dataset(path, name, split=split)
    except ConnectionError as error:
        cause = "the Hugging Face Hub cannot be reached and the cache has no copy"
        raise ConnectionError(f"{path} is no local file or folder; {cause}. Give the path of a file.") from error
    except OSError as error:
        cause = "the Hugging Face Hub does not serve it. Check the name, the connection and `hf auth login`"
        raise FileNotFoundError(f"{path} is no local file or folder, and {cause}. ({error})") from error
    except (ValueError, RuntimeError) as error:
        example = f'{{"path": "{path}", "name": CONFIG, "split": SPLIT}}'
        raise DataError(f"{path}: {error}\nA source can name its config and split: {example}.") from error


def _hub_answers(path: str) -> bool:
    """Return whether the Hub gives any HTTP response about the dataset. A 404 is a response too."""
    try:
        HfApi().dataset_info(path, timeout=_HUB_TIMEOUT_SECONDS, expand=["sha"])
    except Exception as error:  # the classes of the HTTP client's errors change with its version
        return isinstance(error, HfHubHTTPError)
    return True
