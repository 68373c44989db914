"""Which of a run's files go to the Hub.

A run's folder also holds prompts, completions, logs and local paths. So an upload never takes that folder: the files
that belong on the Hub are gathered, by name, in a folder of their own.
"""

import json
import os
import shutil
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path

from peft.utils import CONFIG_NAME as ADAPTER_CONFIG_NAME
from transformers import PreTrainedTokenizerBase
from transformers.dynamic_module_utils import get_relative_import_files
from transformers.trainer import TRAINER_STATE_NAME
from transformers.utils import CONFIG_NAME

from ..models.loading import BASE_BESIDE_ADAPTER
from .card_text import public_name
from .checkpoints import MARKER

WHOLE_WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json")
_MODEL_FILES = (
    *WHOLE_WEIGHTS,
    *("config.json", "generation_config.json", "adapter_config.json", "adapter_model.safetensors"),
    *("base_quantization.json", "value_model_config.json", "value_head.safetensors"),
)
_SAMPLE_FILES = ("report.html", "report.json", "summary.json", "completions/*.jsonl")
_ROLLOUT_FILES = "rollout_*.safetensors"
"""An unfinished rollout is prompts and completions, as token ids."""
_RL_STATE_FILE = "ppo_state.json"
_NOT_NEEDED_TO_RESUME = ("report.json", "README.md", "training_args.bin")


def gather_model(folder: Path, upload: Path, tokenizer: PreTrainedTokenizerBase | None) -> None:
    """Put the model or adapter that is saved in `folder` into `upload`, with its tokenizer."""
    _link(_matching(folder, _MODEL_FILES), folder, upload)
    _link(_model_code(folder), folder, upload)
    if tokenizer is not None:
        tokenizer.save_pretrained(upload)  # Each kind of tokenizer has files of other names.


def gather_base(base: Path, upload: Path, tokenizer: PreTrainedTokenizerBase | None) -> None:
    """Add the base model that a run made for its adapter. The adapter is of no use without it."""
    gather_model(base, upload / BASE_BESIDE_ADAPTER, tokenizer)


def gather_samples(folder: Path, upload: Path) -> None:
    """Add the report, the summary and the logged completions."""
    for path in _matching(folder, _SAMPLE_FILES):
        target = upload / path.relative_to(folder)
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, target)  # no link, as the run goes on writing these


def gather_checkpoint(checkpoint: Path, upload: Path, *, include_samples: bool) -> list[str]:
    """Put a whole checkpoint's files into `upload`.

    Returns:
        The files that resuming needs, and that were left out because they hold prompts or completions.
    """
    marker = json.loads((checkpoint / MARKER).read_text())
    names = [name for name in marker["files"] if name not in _NOT_NEEDED_TO_RESUME]
    if include_samples and "report.json" in marker["files"]:
        names.append("report.json")
    withheld = [] if include_samples else [name for name in names if fnmatch(name, _ROLLOUT_FILES)]
    _link((checkpoint / name for name in names if name not in withheld), checkpoint, upload)
    if _RL_STATE_FILE in names and not include_samples:
        _drop_rows_of_stream(upload / _RL_STATE_FILE)

    # The marker still lists the withheld files, so that the copy is never taken for a whole checkpoint.
    marker["files"] = {name: marker["files"][name] for name in names}
    model_name, weights_hash = marker["origin"]
    marker["origin"] = [public_name(model_name), weights_hash]
    _replace_json(upload / MARKER, marker)
    state = json.loads((upload / TRAINER_STATE_NAME).read_text())
    _replace_json(upload / TRAINER_STATE_NAME, state | {"best_model_checkpoint": None})  # a local path
    return withheld


def name_adapters_base(upload: Path, base_name: str) -> None:
    """Replace the local path by which an adapter in `upload` knows its base."""
    for path in upload.rglob(ADAPTER_CONFIG_NAME):
        _replace_json(path, json.loads(path.read_text()) | {"base_model_name_or_path": base_name})


def _drop_rows_of_stream(path: Path) -> None:
    """A stream's own state may hold rows. Without that state, a resumed run finds its place by counting rows."""
    state = json.loads(path.read_text())
    if state["stream"] is not None:
        state["stream"]["dataset"] = None
        _replace_json(path, state)


def _matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in folder.glob(pattern)]


def _model_code(folder: Path) -> set[Path]:
    """The Python files of an architecture that `transformers` does not have. Its config names them."""
    if not (folder / CONFIG_NAME).is_file():
        return set()
    classes = json.loads((folder / CONFIG_NAME).read_text(encoding="utf-8")).get("auto_map", {}).values()
    named = {folder / f"{name.partition('.')[0]}.py" for name in classes if isinstance(name, str)}
    modules = set(filter(Path.is_file, named))
    return modules | {Path(imported) for module in modules for imported in get_relative_import_files(module)}


def _link(paths: Iterable[Path], folder: Path, upload: Path) -> None:
    """A hard link takes no room, and keeps a file whose checkpoint is deleted while the upload runs."""
    for path in paths:
        target = upload / path.relative_to(folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(path.resolve(), target)  # A downloaded file is a symbolic link into the cache.
        except OSError:  # Some file systems have no links.
            shutil.copyfile(path, target)


def _replace_json(path: Path, content: object) -> None:
    path.unlink(missing_ok=True)  # Writing through a link would change the run's own file.
    path.write_text(json.dumps(content, indent=2))
