"""The files of a `sample` run: lines that grow as it goes, and the training data and metrics made of them."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from math import comb
from pathlib import Path
from statistics import fmean
from typing import Any, TextIO

from ..records import Row, Rows, check_version
from ..rl.prompts import PromptEncoder
from ..runtime.migrations import migrated_sample_settings
from ..runtime.resuming import check_unchanged
from .best_of_n import rows_of

_SETTINGS_FILE = "sample_settings.json"
_FORMAT = 3
_TRAINING_FILES = ("pairs", "best", "prompts", "steps")


class SampleFiles:
    """Opens a run's folder, for a new run or to resume one.

    Args:
        settings: What must be the same in a run that resumes this one.
        fingerprints: A hash of each reward, which must be the same too.
    """

    def __init__(self, folder: Path, settings: dict[str, Any], fingerprints: dict[str, str], *, resume: bool) -> None:
        self.folder = folder
        self._lines_per_prompt = {"samples": settings["num_generations"], "greedy": 1}
        if resume and (folder / _SETTINGS_FILE).exists():
            self._check_same_run(settings, fingerprints)
        else:
            self._check_nothing_is_overwritten()
            record = {"format_version": _FORMAT, **settings, "fingerprints": fingerprints}
            (folder / _SETTINGS_FILE).write_text(json.dumps(record, indent=1))

        self.prompts_done = min(
            sum(1 for _ in self._whole_lines(name)) // per_prompt for name, per_prompt in self._lines_per_prompt.items()
        )
        # A run that was killed may have left part of a prompt.
        for name, per_prompt in self._lines_per_prompt.items():
            kept_lines = islice(self._whole_lines(name), self.prompts_done * per_prompt)
            os.truncate(self._path(name), sum(map(len, kept_lines)))

    def add(self, samples: Sequence[Row], greedy: Sequence[Row]) -> None:
        """Append the lines of some prompts."""
        for name, lines in (("samples", samples), ("greedy", greedy)):
            with self._path(name).open("a", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
                file.writelines(map(_as_json_line, lines))
        self.prompts_done += len(greedy)

    def write_training_data(self, dataset: Rows, encoder: PromptEncoder) -> dict[str, Any]:
        """Returns the metrics, the number of rows in each file, and counts of the prompts that gave no row."""
        metrics = SampleMetrics()
        rows_written: Counter[str] = Counter()
        left_out: Counter[str] = Counter()
        all_samples = map(json.loads, self._whole_lines("samples"))
        with ExitStack() as stack:
            files: dict[str, TextIO] = {}  # Each is opened with its first row, so no file is left empty.
            for row, greedy in zip(dataset, map(json.loads, self._whole_lines("greedy")), strict=True):
                samples = list(islice(all_samples, self._lines_per_prompt["samples"]))
                metrics.add(samples, greedy)
                for name, training_row in rows_of(row, samples, left_out, encoder):
                    if name not in files:
                        file = self._path(name).open("w", encoding="utf-8", errors="backslashreplace")
                        files[name] = stack.enter_context(file)
                    files[name].write(_as_json_line(training_row))
                    rows_written[f"{name}.jsonl"] += 1
        return {"metrics": metrics.means(), "rows": dict(rows_written), "prompts_left_out": dict(left_out)}

    def _check_same_run(self, settings: dict[str, Any], fingerprints: dict[str, str]) -> None:
        path = self.folder / _SETTINGS_FILE
        saved = json.loads(path.read_text())
        check_version(saved["format_version"], _FORMAT, path)
        saved = migrated_sample_settings(saved)
        saved_fingerprints = saved.pop("fingerprints", {})
        check_unchanged(saved, settings, self.folder)
        if changed := [name for name, digest in saved_fingerprints.items() if fingerprints.get(name) != digest]:
            raise ValueError(
                f"Cannot resume {self.folder}: the code, settings or weights of {' and of '.join(changed)}, have "
                "changed, so the files would mix two kinds of score. Put that back, or choose another output_dir. If "
                f'the scores are the same as before, delete "fingerprints" from {path}.'
            )

    def _check_nothing_is_overwritten(self) -> None:
        for path in map(self._path, [*self._lines_per_prompt, *_TRAINING_FILES]):
            if path.exists() and path.stat().st_size > 0:
                raise FileExistsError(
                    f"{path} is already there. Go on with --resume_from_checkpoint true, or choose another output_dir."
                )

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.jsonl"

    def _whole_lines(self, name: str) -> Iterator[bytes]:
        self._path(name).touch()
        with self._path(name).open("rb") as file:
            yield from (line for line in file if line.endswith(b"\n"))


def _as_json_line(row: Row) -> str:
    return json.dumps(row, ensure_ascii=False, default=str) + "\n"


class SampleMetrics:
    """Means over prompts. A prompt that was judged by its own majority enters no accuracy."""

    def __init__(self) -> None:
        self._values: dict[str, list[float]] = defaultdict(list)

    def add(self, samples: Sequence[Row], greedy: Row) -> None:
        """Count the lines of one prompt."""
        self._values["finished"] += [sample["finished"] for sample in samples]
        self._values["reward"] += [sample["reward"] for sample in samples if sample["reward"] is not None]
        judged = [sample for sample in samples if sample["right"] is not None]  # An unscored sample is not a wrong one.
        if "stand_in" in samples[0] or not judged:
            return
        if greedy["right"] is not None:
            self._values["greedy_accuracy"].append(greedy["right"])

        right = sum(sample["right"] for sample in judged)
        powers_of_two = (2**power for power in range(len(samples).bit_length()))
        for k in sorted({*powers_of_two, len(samples)}):
            if k <= len(judged):
                self._values[f"pass@{k}"].append(pass_at_k(len(judged), right, k))

        # A tie between answers is drawn by lot, so it counts as their mean.
        most_votes = max(sample["votes"] for sample in judged)
        self._values["majority_accuracy"].append(
            fmean(sample["right"] for sample in judged if sample["votes"] == most_votes)
        )

    def means(self) -> dict[str, float]:
        return {name: fmean(values) for name, values in self._values.items() if values}


def pass_at_k(samples: int, right: int, k: int) -> float:
    """The chance that `k` of the samples, drawn without replacement, hold a right one (Chen et al., 2021)."""
    # pass@k = 1 - C(n - c, k) / C(n, k): one less the chance that all k are drawn from the n - c wrong samples.
    return 1 - comb(samples - right, k) / comb(samples, k)
