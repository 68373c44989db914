"""Checkpoint folders that count only once they are whole.

`Trainer` writes a checkpoint in place, so a killed save leaves a folder that looks like any other. Ours gets a
marker last, which lists its files; a folder without one, or with a file missing, is never resumed.
"""

import json
import os
import re
import shutil
import tempfile
from pathlib import Path

from ..versions import check_version

MARKER = "checkpoint.json"
_FORMAT = 1
_RESULTS = ("model*.safetensors", "adapter_model.safetensors", "pytorch_model*.bin", "summary.json")


def mark_whole(folder: Path, processes: int, only_model: bool) -> None:
    files = sorted(path for path in folder.rglob("*") if path.is_file() and not path.name.startswith(MARKER))
    sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}
    draft = folder / f"{MARKER}.draft"
    marker = {"format_version": _FORMAT, "processes": processes, "only_model": only_model, "files": sizes}
    draft.write_text(json.dumps(marker, indent=1))
    for path in [*files, draft]:  # so that after a power cut the marker is not there without them
        with path.open("r+b") as file:
            os.fsync(file.fileno())
    draft.replace(folder / MARKER)


def unmark(folder: Path) -> None:
    (folder / MARKER).unlink(missing_ok=True)


def is_whole(folder: Path) -> bool:
    try:
        marker = json.loads((folder / MARKER).read_text())
    except (OSError, ValueError):
        return False
    check_version(marker["format_version"], _FORMAT, folder)
    # Never read, and a pickle, which people rightly leave out when they pass a checkpoint on.
    needed = {folder / name: size for name, size in marker["files"].items() if name != "training_args.bin"}
    return all(
        path.is_file() and (path.suffix in (".json", ".md") or path.stat().st_size == size)
        for path, size in needed.items()
    )


def check_resumable(folder: Path, processes: int) -> None:
    marker = json.loads((folder / MARKER).read_text())
    way_out = "start a new run with this checkpoint as its model"
    if marker["only_model"]:
        raise ValueError(f"Cannot resume {folder}: with save_only_model it has no optimiser. You can {way_out}.")
    if marker["processes"] != processes:
        change = f"the number of processes was {marker['processes']} and is {processes}"
        raise ValueError(f"Cannot resume {folder}: {change}. Launch as before, or {way_out}.")


def set_aside_from(output_dir: Path, step: int) -> Path | None:
    """Move the whole checkpoints of `step` and later out of the way, and say where to: they are another run's now."""
    if not (later := [path for path in checkpoints_in(output_dir) if step_of(path) >= step and is_whole(path)]):
        return None
    aside = Path(tempfile.mkdtemp(prefix="set-aside-", dir=output_dir))
    for path in reversed(later):
        path.rename(aside / path.name)
    return aside


def checkpoints_in(output_dir: Path) -> list[Path]:
    """Whole or not, oldest first."""
    found = [path for path in output_dir.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=step_of)


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("checkpoint-"))


def rotate(newest: Path, limit: int | None, best: str | None) -> None:
    """Keep `limit` whole checkpoints, and always the newest and the best."""
    if not limit or limit < 0:
        return
    older = [path for path in checkpoints_in(newest.parent) if step_of(path) < step_of(newest)]
    others = [path for path in older if best is None or path.name != Path(best).name]
    room = max(limit - 1 - (len(older) - len(others)), 0)
    kept = [path for path in reversed(others) if is_whole(path)][:room]
    for path in others:
        if path not in kept:
            unmark(path)
            shutil.rmtree(path, ignore_errors=True)


def starting_point(output_dir: str | Path, resume: str | Path | bool | None) -> Path | None:
    """The checkpoint to go on from, or None to start afresh. Raises if that would overwrite another run."""
    output_dir = Path(output_dir)
    if isinstance(resume, str) and resume.lower() in ("true", "false"):
        resume = resume.lower() == "true"
    saved = checkpoints_in(output_dir)
    has_results = any(any(output_dir.glob(pattern)) for pattern in _RESULTS)

    if resume and resume is not True:
        if not is_whole(folder := Path(resume)):
            cause = f"its {MARKER} or a file listed there is missing or cut" if folder.is_dir() else "no such folder"
            raise ValueError(
                f"{folder} is not a whole checkpoint: {cause}. resume_from_checkpoint=True finds the last."
            )
        if folder.resolve().parent == output_dir.resolve() or not (saved or has_results):
            return folder
    elif resume:
        if whole := next((path for path in reversed(saved) if is_whole(path)), None):
            return whole
        # One broken folder is a first save that was cut short. Several are somebody else's run.
        if not has_results and len(saved) <= 1:
            return None
        raise ValueError(f"{output_dir} holds a run, but no whole checkpoint to resume. Choose another output_dir.")
    elif not (saved or has_results):
        return None
    raise FileExistsError(
        f"{output_dir} already holds a run. Go on with it (--resume_from_checkpoint true, or "
        "train(resume_from_checkpoint=True)), choose another output_dir, or delete it."
    )
