"""The `output_dir` of a run that names none: runs/NAME, then runs/NAME-2, and so on."""

import atexit
from contextlib import suppress
from itertools import count, takewhile
from pathlib import Path


def claim_new_folder(name: str) -> Path:
    """Make the first folder that is free. It is made now, so that a run that starts beside this one takes another."""
    number = 1
    while True:
        folder = _numbered(name, number)
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            number += 1
        else:
            atexit.register(_remove_if_empty, folder.resolve())
            return folder


def last_used_folder(name: str) -> Path:
    """The last folder that holds any file, for a run that resumes. The first one if none does."""
    existing = takewhile(Path.exists, (_numbered(name, number) for number in count(1)))
    used = [folder for folder in existing if any(folder.iterdir())]
    return used[-1] if used else _numbered(name, 1)


def _numbered(name: str, number: int) -> Path:
    return Path("runs", name if number == 1 else f"{name}-{number}")


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
