"""Datasets from the Hugging Face Hub, with a quick answer where it cannot be reached."""

import datasets
from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError

from ..errors import DataError

_TIMEOUT_SECONDS = 5


def load_from_hub(path: str, name: str | None, split: str) -> datasets.Dataset:
    was_offline = datasets.config.HF_HUB_OFFLINE
    # Left to itself, `datasets` retries a dead network for minutes before it turns to its cache.
    datasets.config.HF_HUB_OFFLINE = offline = was_offline or not _answers(path)
    try:
        return datasets.load_dataset(path, name, split=split)
    except OSError as error:
        if offline or isinstance(error, ConnectionError):
            cause = "the Hugging Face Hub cannot be reached and the cache has no copy"
            raise ConnectionError(f"{path} is no local file or folder; {cause}. Give the path of a file.") from error
        cause = "the Hugging Face Hub does not serve it. Check the name, the connection and `hf auth login`"
        raise FileNotFoundError(f"{path} is no local file or folder, and {cause}. ({error})") from error
    except (ValueError, RuntimeError) as error:
        example = f'{{"path": "{path}", "name": CONFIG, "split": SPLIT}}'
        raise DataError(f"{path}: {error}\nA source can name its config and split: {example}.") from error
    finally:
        datasets.config.HF_HUB_OFFLINE = was_offline


def _answers(path: str) -> bool:
    try:
        HfApi().dataset_info(path, timeout=_TIMEOUT_SECONDS, expand=["sha"])
    except HfHubHTTPError:
        return True
    except Exception:  # the HTTP client's errors, whose classes change with its version
        return False
    return True
