"""Checkpoint folders that count only once they are whole, in an output folder that one run holds.

`Trainer` writes a checkpoint in place, so a killed save leaves a folder that looks like any other. Ours gets a
marker last, which lists its files; a folder without one, or with a file missing, is never resumed.
"""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..records import check_version
from .migrations import migrated_marker

MARKER = "checkpoint.json"
FORMAT = 3
_LOCK = "_run.lock"  # `Trainer` pushes no file to the Hub whose name starts so
_RESULTS = ("model*.safetensors", "adapter_model.safetensors", "pytorch_model*.bin", "summary.json")


@contextmanager
def locked(output_dir: Path) -> Iterator[None]:
    """The operating system holds the lock, so it ends with the process, however that ends."""
    try:
        lock = FileLock(output_dir / _LOCK, timeout=0.5).acquire()
    except Timeout:
        raise FileExistsError(f"Another run is using {output_dir}. Stop it, or choose another output_dir.") from None
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):
                (output_dir / _LOCK).unlink()


@contextmanager
def saving_into(folder: Path) -> Iterator[None]:
    """If the block fails, the files that it began are removed, and the error names the folder and the cause."""
    earlier = set(folder.iterdir()) if folder.is_dir() else None
    try:
        yield
    except Exception as error:  # each library has an error of its own for a write that fails
        free = shutil.disk_usage(next(path for path in (folder, *folder.absolute().parents) if path.exists())).free
        for path in {folder} if earlier is None else set(folder.iterdir()) - earlier:
            if path.is_file():
                path.unlink(missing_ok=True)
            shutil.rmtree(path, ignore_errors=True)
        cause = "the disk is full" if free < 2**20 or "No space left" in str(error) else type(error).__name__
        raise OSError(f"Could not save in {folder}: {cause} ({error}). Earlier checkpoints are kept.") from error


def mark_complete(folder: Path, run: dict[str, Any]) -> None:
    """`run` is what a run that resumes this one must know of it."""
    files = sorted(path for path in folder.rglob("*") if path.is_file() and not path.name.startswith(MARKER))
    sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}
    draft = folder / f"{MARKER}.draft"
    draft.write_text(json.dumps({"format_version": FORMAT, **run, "files": sizes}, indent=1))
    for path in [*files, draft]:  # so that after a power cut the marker is not there without them
        with path.open("r+b") as file:
            os.fsync(file.fileno())
    draft.replace(folder / MARKER)


def unmark(folder: Path) -> None:
    (folder / MARKER).unlink(missing_ok=True)


def read_marker(folder: Path) -> dict[str, Any]:
    marker = json.loads((folder / MARKER).read_text())
    check_version(marker["format_version"], FORMAT, folder)
    return migrated_marker(marker)


def checkpoint_error(folder: Path) -> str | None:
    """Why it is not a whole checkpoint."""
    if fault := _file_error(folder / MARKER, 0):
        return fault
    # Never read, and a pickle, which people rightly leave out when they pass a checkpoint on.
    files = {name: size for name, size in read_marker(folder)["files"].items() if name != "training_args.bin"}
    return next(filter(None, (_file_error(folder / name, size) for name, size in files.items())), None)


def _file_error(path: Path, size: int) -> str | None:
    if not path.is_file():
        return f"{path} is missing"
    if path.suffix == ".md" or path.stat().st_size == size > 0:
        return None
    if path.suffix != ".json":
        return f"{path} has {path.stat().st_size:,} bytes, not {size:,}" if path.stat().st_size != size else None
    try:  # it may have been edited
        json.loads(path.read_bytes())
    except ValueError:
        return f"{path} is cut off or is not JSON"
    return None


def is_complete(folder: Path) -> bool:
    return checkpoint_error(folder) is None


def set_aside_from(output_dir: Path, step: int) -> Path | None:
    """Move the checkpoints of `step` and later out of the way, and say where to: they are another run's now."""
    finished = (MARKER, "trainer_state.json")  # which `Trainer` writes last
    later = [path for path in checkpoints_in(output_dir) if step_of(path) >= step]
    if not (later := [path for path in later if any((path / name).exists() for name in finished)]):
        return None
    aside = Path(tempfile.mkdtemp(prefix="_set-aside-", dir=output_dir))  # Trainer uploads no _*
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
    kept = [path for path in reversed(others) if is_complete(path)][:room]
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
        if fault := checkpoint_error(folder := Path(resume)):
            cause = fault if folder.is_dir() else "no such folder"
            raise ValueError(
                f"{folder} is not a whole checkpoint: {cause}. resume_from_checkpoint=True finds the last."
            )
        if folder.resolve().parent == output_dir.resolve() or not (saved or has_results):
            return folder
    elif resume:
        if whole := next((path for path in reversed(saved) if is_complete(path)), None):
            return whole
        if damaged := [path for path in saved if (path / MARKER).exists()]:
            raise ValueError(
                f"Cannot resume: {checkpoint_error(damaged[-1])}, and there is no whole checkpoint before it. "
                "Put that file back, or start a new run in another output_dir."
            )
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
