"""The folder of a `sample` run, written as it goes."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

from ..records import Row, Rows
from ..runtime.resuming import check_unchanged
from ..versions import check_version
from .training_data import FILES, Figures, rows_of

_SETTINGS, _FORMAT = "sample_settings.json", 1


class SampleFiles:
    """`settings` must be the same in a run that resumes this one. `done` counts the prompts that are whole."""

    def __init__(self, folder: Path, settings: dict[str, Any], resume: bool) -> None:
        self.folder, self.lines_a_prompt = folder, {"samples": settings["num_generations"], "greedy": 1}
        if (folder / _SETTINGS).exists() and resume:
            saved = json.loads((folder / _SETTINGS).read_text())
            check_version(saved.pop("format_version"), _FORMAT, folder / _SETTINGS)
            check_unchanged(saved, settings, folder)
        elif taken := [path for path in map(self._path, [*self.lines_a_prompt, *FILES]) if _has_bytes(path)]:
            raise FileExistsError(
                f"{taken[0]} is already there. Go on with --resume_from_checkpoint true, or choose another output_dir."
            )
        else:
            (folder / _SETTINGS).write_text(json.dumps({"format_version": _FORMAT, **settings}, indent=1))
        self.done = min(sum(1 for _ in self._lines(name)) // each for name, each in self.lines_a_prompt.items())
        for name, each in self.lines_a_prompt.items():  # a run that was killed may have left part of a prompt
            os.truncate(self._path(name), sum(map(len, islice(self._lines(name), self.done * each))))

    def add(self, samples: Sequence[Row], greedy: Sequence[Row]) -> None:
        for name, lines in (("samples", samples), ("greedy", greedy)):
            with self._path(name).open("a", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
                file.writelines(map(_as_line, lines))
        self.done += len(greedy)

    def write_training_data(self, dataset: Rows) -> dict[str, Any]:
        """Returns the figures, the rows of each file, and counts of the prompts that gave none."""
        figures, written, left_out = Figures(), Counter[str](), Counter[str]()
        samples = map(json.loads, self._lines("samples"))
        with ExitStack() as stack:
            files: dict[str, Any] = {}
            for row, greedy in zip(dataset, map(json.loads, self._lines("greedy")), strict=True):
                figures.add(own := list(islice(samples, self.lines_a_prompt["samples"])), greedy)
                for name, made in rows_of(row, own, left_out):
                    if name not in files:
                        opened = self._path(name).open("w", encoding="utf-8", errors="backslashreplace")
                        files[name] = stack.enter_context(opened)
                    files[name].write(_as_line(made))
                    written[f"{name}.jsonl"] += 1
        return {"metrics": figures.means(), "rows": dict(written), "prompts_left_out": dict(left_out)}

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.jsonl"

    def _lines(self, name: str) -> Iterator[bytes]:
        self._path(name).touch()
        with self._path(name).open("rb") as file:
            yield from (line for line in file if line.endswith(b"\n"))


def _has_bytes(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _as_line(row: Row) -> str:
    return json.dumps(row, ensure_ascii=False, default=str) + "\n"
