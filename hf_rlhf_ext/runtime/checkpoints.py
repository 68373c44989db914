"""Checkpoint folders that count only once they are whole, in an output folder that one run holds.

`Trainer` writes a checkpoint in place, so a killed save leaves a folder that looks like any other. Ours gets a
marker file last, which lists its files. A folder with no marker, or with a file missing, is never resumed.
"""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..records import check_version
from .migrations import migrated_marker

MARKER = "checkpoint.json"
FORMAT = 3
_DRAFT = f"{MARKER}.draft"
"""It is there from the start of a save, and tells a save of ours that was cut short from another trainer's."""
_LOCK = "_run.lock"  # `Trainer` pushes no file to the Hub whose name starts with an underscore.
_RESULTS = ("model*.safetensors", "adapter_model.safetensors", "pytorch_model*.bin", "summary.json")
"""Files that show that a run has finished in a folder."""


@contextmanager
def locked(output_dir: Path) -> Iterator[None]:
    """Lock a folder, or raise FileExistsError. The lock is the operating system's, so it ends with the process."""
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
    """If the block fails, remove the files that it began, and raise an OSError that names the folder and the cause."""
    earlier_files = set(folder.iterdir()) if folder.is_dir() else None
    try:
        yield
    except Exception as error:  # Each library has an error of its own for a write that fails.
        nearest_existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        is_disk_full = shutil.disk_usage(nearest_existing).free < 2**20 or "No space left" in str(error)
        begun = {folder} if earlier_files is None else set(folder.iterdir()) - earlier_files
        for path in begun:
            if path.is_file():
                path.unlink(missing_ok=True)
            shutil.rmtree(path, ignore_errors=True)
        cause = "the disk is full" if is_disk_full else type(error).__name__
        raise OSError(f"Could not save in {folder}: {cause} ({error}). Earlier checkpoints are kept.") from error


def mark_complete(folder: Path, run: dict[str, Any]) -> None:
    """Write the marker, with the size of each file, and `run`: what a run that resumes this one must know of it."""
    files = sorted(path for path in folder.rglob("*") if path.is_file() and not path.name.startswith(MARKER))
    sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}
    draft = folder / _DRAFT
    draft.write_text(json.dumps({"format_version": FORMAT, **run, "files": sizes}, indent=1))
    # After a power cut, the marker must not be on the disk without the files that it lists.
    for path in [*files, draft]:
        with path.open("r+b") as file:
            os.fsync(file.fileno())
    draft.replace(folder / MARKER)


def unmark(folder: Path) -> None:
    """Make a checkpoint count as incomplete, before its files are changed or deleted."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _DRAFT).touch()
    (folder / MARKER).unlink(missing_ok=True)


def is_foreign(folder: Path) -> bool:
    """Whether `folder` is a finished checkpoint of TRL's or of a plain `Trainer`, which has no marker."""
    is_ours = any((folder / name).exists() for name in (MARKER, _DRAFT, "ppo_state.json"))
    return (folder / "trainer_state.json").is_file() and not is_ours


def _foreign_checkpoint_error(folder: Path) -> ValueError:
    return ValueError(
        f"Cannot resume {folder}: TRL or a plain Trainer saved it, and it has no {MARKER}, which says where a run of "
        "ours goes on. It is left as it is. To go on from its weights with a new optimiser, start a run in another "
        f"output_dir with model={str(folder)!r} (--model_name_or_path)."
    )


def read_marker(folder: Path) -> dict[str, Any]:
    """A checkpoint's marker, in today's form whichever release wrote it."""
    marker = json.loads((folder / MARKER).read_text())
    check_version(marker["format_version"], FORMAT, folder)
    return migrated_marker(marker)


def is_complete(folder: Path) -> bool:
    return checkpoint_error(folder) is None


def checkpoint_error(folder: Path) -> str | None:
    """Why `folder` is not a whole checkpoint, or None if it is one."""
    if fault := _file_error(folder / MARKER, expected_size=0):
        return fault
    for name, size in read_marker(folder)["files"].items():
        # `training_args.bin` is never read, and is a pickle, which people rightly leave out of what they pass on.
        if name != "training_args.bin" and (fault := _file_error(folder / name, size)):
            return fault
    return None


def _file_error(path: Path, expected_size: int) -> str | None:
    if not path.is_file():
        return f"{path} is missing"
    size = path.stat().st_size
    if path.suffix == ".md" or size == expected_size > 0:  # A model card may be edited at will.
        return None
    if path.suffix == ".json":  # So may a config, as long as it stays JSON.
        try:
            json.loads(path.read_bytes())
        except ValueError:
            return f"{path} is cut off or is not JSON"
    elif size != expected_size:
        return f"{path} has {size:,} bytes, not {expected_size:,}"
    return None


def checkpoints_in(output_dir: Path) -> list[Path]:
    """A run's checkpoint folders, whole or not, oldest first."""
    found = [path for path in output_dir.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=step_of)


def step_of(folder: Path) -> int:
    """The number of updates in a checkpoint, from its folder's name."""
    return int(folder.name.removeprefix("checkpoint-"))


def set_aside_from(output_dir: Path, step: int) -> Path | None:
    """Move the finished checkpoints of `step` and later into a new folder. Returns it, or None if there are none."""
    written_last = (MARKER, "trainer_state.json")  # by us, and by `Trainer`
    later = [
        path
        for path in checkpoints_in(output_dir)
        if step_of(path) >= step and any((path / name).exists() for name in written_last)
    ]
    if not later:
        return None
    aside = Path(tempfile.mkdtemp(prefix="_set-aside-", dir=output_dir))  # `Trainer` uploads nothing named `_*`.
    for path in reversed(later):
        path.rename(aside / path.name)
    return aside


def rotate(newest: Path, limit: int | None, best: str | None) -> None:
    """Delete older checkpoints until `limit` whole ones are left. The `newest` and the `best` are always kept."""
    if not limit or limit < 0:
        return
    ours = [path for path in checkpoints_in(newest.parent) if not is_foreign(path)]
    older = [path for path in ours if step_of(path) < step_of(newest)]
    deletable = [path for path in older if best is None or path.name != Path(best).name]
    always_kept = 1 + len(older) - len(deletable)
    room = max(limit - always_kept, 0)
    kept = [path for path in reversed(deletable) if is_complete(path)][:room]
    for path in deletable:
        if path not in kept:
            unmark(path)
            shutil.rmtree(path, ignore_errors=True)


def asks_to_resume(resume: str | Path | bool | None) -> bool:
    """Whether a value of `resume_from_checkpoint` asks for anything. A command line gives "false" as text."""
    return str(resume).lower() not in ("none", "false")


def starting_point(output_dir: str | Path, resume: str | Path | bool | None) -> Path | None:
    """Find where a run starts.

    Args:
        resume: `resume_from_checkpoint`: a checkpoint's folder, True for the last whole one in `output_dir`, or False
            or None for a new run. True and False may be text.

    Returns:
        The checkpoint to go on from, or None to start afresh.

    Raises:
        ValueError: If there is no whole checkpoint where one is expected.
        FileExistsError: If the run would overwrite another.
    """
    output_dir = Path(output_dir)
    if isinstance(resume, str) and resume.lower() in ("true", "false"):
        resume = resume.lower() == "true"
    saved = checkpoints_in(output_dir)
    has_results = any(any(output_dir.glob(pattern)) for pattern in _RESULTS)
    if resume is True:
        return _last_whole_checkpoint(output_dir, saved, has_results=has_results)

    checkpoint = Path(resume) if resume else None
    if checkpoint is not None:
        if is_foreign(checkpoint):
            raise _foreign_checkpoint_error(checkpoint)
        if fault := checkpoint_error(checkpoint):
            cause = fault if checkpoint.is_dir() else "no such folder"
            raise ValueError(
                f"{checkpoint} is not a whole checkpoint: {cause}. resume_from_checkpoint=True finds the last."
            )
        if checkpoint.resolve().parent == output_dir.resolve():
            return checkpoint
    if saved or has_results:
        raise FileExistsError(f"{output_dir} already holds a run. {_ways_out(output_dir, saved)}")
    return checkpoint


def _ways_out(output_dir: Path, saved: list[Path]) -> str:
    """What to do about a folder that is taken, as when a notebook's cell is run again. Each way that is named works."""
    ways = []
    if any(map(is_complete, saved)):
        ways.append("To go on with it, call train(resume_from_checkpoint=True), or add --resume_from_checkpoint true.")
    name = output_dir.resolve().name
    free = next(path for number in count(2) if not (path := output_dir.parent / f"{name}-{number}").exists())
    ways.append(f"To keep it and start anew, choose another output_dir, such as {str(free)!r}.")
    if not Path.cwd().is_relative_to(output_dir.resolve()):
        ways.append(f"To discard it with all else in that folder, run shutil.rmtree({str(output_dir)!r}).")
    return " ".join(ways)


def _last_whole_checkpoint(output_dir: Path, saved: list[Path], *, has_results: bool) -> Path | None:
    for path in reversed(saved):
        if is_complete(path):
            return path
    if damaged := [path for path in saved if (path / MARKER).exists()]:
        raise ValueError(
            f"Cannot resume: {checkpoint_error(damaged[-1])}, and there is no whole checkpoint before it. "
            "Put that file back, or start a new run in another output_dir."
        )
    if foreign := [path for path in saved if is_foreign(path)]:
        raise _foreign_checkpoint_error(foreign[-1])
    # One folder with no marker is a first save that was cut short. Several are somebody else's run.
    if has_results or len(saved) > 1:
        raise ValueError(f"{output_dir} holds a run, but no whole checkpoint to resume. Choose another output_dir.")
    return None
