"""Datasets from the Hugging Face Hub, with a quick answer where it cannot be reached."""

from pathlib import Path

import datasets
from datasets.naming import camelcase_to_snakecase
from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError

from ..errors import DataError

_TIMEOUT_SECONDS = 5


def load_from_hub(path: str, name: str | None, split: str) -> datasets.Dataset:
    cached = Path(datasets.config.HF_DATASETS_CACHE).glob(f"*{camelcase_to_snakecase(path.rpartition('/')[2])}")
    try:
        if not any(cached) and not _answers(path):  # `datasets` would retry a dead network for half a minute or more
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


def _answers(path: str) -> bool:
    try:
        HfApi().dataset_info(path, timeout=_TIMEOUT_SECONDS, expand=["sha"])
    except Exception as error:  # the HTTP client's errors, whose classes change with its version
        return isinstance(error, HfHubHTTPError)
    return True
