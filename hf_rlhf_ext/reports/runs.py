"""An RL run's logs, samples and settings, kept in `report.json` so that its page can be made again."""

import argparse
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from html import escape
from itertools import islice
from pathlib import Path
from typing import Any

from transformers import Trainer

from ..data.errors import counted
from ..records import check_version
from ..rewards.protocol import prompt_text
from ..rollout import Episode, Evaluation
from ..runtime.checkpoints import checkpoints_in, is_complete
from ..terminal import redacted
from .page import LATEST, SAMPLES, History, changes, comparison_page, run_page

_DATA_FILE = "report.json"
_PAGE_FILE = "report.html"
_FORMAT = 2
_NOT_COMPARED = ("output_dir", "run_name", "logging_dir", "resume_from_checkpoint", "seed", "data_seed")
"""Runs that differ only in these settings are repeats of one experiment."""


@dataclass(repr=False)
class Report:
    """A run's logs, samples and settings. As the last value of a notebook's cell, it shows as the run's page."""

    name: str
    history: History
    samples: Mapping[str, Evaluation]
    """By their headings: "Before", "After", and the latest from training. Any of them may be missing."""
    settings: dict[str, Any] = field(default_factory=dict)

    def save(self, folder: Path) -> None:
        """Write `report.json` in `folder`."""
        data = {
            "format_version": _FORMAT,
            "name": self.name,
            "history": self.history,
            "samples": {heading: [each.metrics, each.episodes[:SAMPLES]] for heading, each in self.samples.items()},
            # Redacted before and after JSON has made text of what it does not know, as either form may show a secret.
            "settings": redacted(json.loads(json.dumps(redacted(self.settings), default=str))),
        }
        _write_atomically(folder / _DATA_FILE, json.dumps(data, skipkeys=True, default=str))

    def write_page(self, folder: Path) -> Path:
        """Write `report.html` in `folder`, and return its path."""
        return _write_atomically(folder / _PAGE_FILE, run_page(self.name, self.history, self.samples))

    def _repr_html_(self) -> str:
        page = escape(run_page(self.name, self.history, self.samples))
        return f'<iframe sandbox srcdoc="{page}" style="width:100%;height:800px;border:0"></iframe>'


def read_report(run: str | Path) -> Report:
    """Read the newest report of an RL run.

    Args:
        run: The run's `output_dir`, or one of its checkpoints.

    Returns:
        A report, which shows as a page in a notebook.
    """
    folder = Path(run)
    whole_checkpoints = (path for path in reversed(checkpoints_in(folder)) if is_complete(path))
    places = [folder, *islice(whole_checkpoints, 1)]
    found = [report for place in places if (report := _read(place, folder.absolute().name))]
    if not found:
        raise ValueError(f"{run} holds no checkpoint of an RL run, and no {_DATA_FILE}.")
    return max(found, key=lambda report: report.history[-1]["step"] if report.history else 0)


def write_report(trainer: Trainer, *, before: Evaluation, after: Evaluation) -> Report:
    """Write `report.html` in the trainer's `output_dir`, and print the metrics and a few samples.

    Args:
        trainer: A `PPOTrainer` or `GRPOTrainer`.
        before, after: The results of `trainer.sample(reference=True)` and `trainer.sample()`.

    Returns:
        The report, which shows as a page in a notebook.
    """
    folder = Path(trainer.args.output_dir)
    report = trainer._report.report(trainer.args, trainer.state)
    if not report.samples:  # A finished run that was resumed has its last rollout only in its files.
        with suppress(ValueError, KeyError):
            report.samples = {LATEST: read_report(folder).samples[LATEST]}
    evaluations = {"Before": before, "After": after}
    report.samples = {**evaluations, **report.samples}
    if trainer.args.should_save:
        report.save(folder)
        lines = _table_of_changes(before, after)
        lines += [f"\n{heading}:\n{as_lines(each.episodes)}" for heading, each in evaluations.items()]
        print(*lines, f"\nReport: {report.write_page(folder)}", sep="\n")
    return report


def _table_of_changes(before: Evaluation, after: Evaluation) -> list[str]:
    title = f"Of {counted(len(after.episodes), 'completion')}"
    rows = changes(before, after)
    width = max([len(title), *(len(change.name) for change in rows)])
    lines = [f"\n{title:{width}} {'before':>9} {'after':>9}"]
    return lines + [f"{change.name:{width}} {change.before:9.3f} {change.after:9.3f}" for change in rows]


def as_lines(episodes: Sequence[Episode], count: int = 4) -> str:
    """The first `count` episodes, one to a line, each with its total reward."""
    lines = []
    for episode in episodes[:count]:
        prompt = prompt_text(episode.prompt)
        if len(prompt) > 80:
            prompt = f"...{prompt[-77:]}"
        # By repr, as a completion may hold new lines, or codes that a terminal would obey.
        lines.append(f"  {sum(episode.rewards):+6.2f}  {prompt!r} -> {episode.completion!r}")
    return "\n".join(lines)


def compare_runs(reports: Sequence[Report]) -> str:
    """A page with the runs laid over each other. Those that differ only in their seed make one band."""
    by_settings: dict[str, list[Report]] = {}
    for index, report in enumerate(reports):
        compared = {name: value for name, value in report.settings.items() if name not in _NOT_COMPARED}
        # A report with no settings is a repeat of no other.
        by_settings.setdefault(json.dumps(compared or index, sort_keys=True, default=str), []).append(report)
    groups = list(by_settings.values())
    runs = [(", ".join(report.name for report in group), [report.history for report in group]) for group in groups]

    names = dict.fromkeys(name for report in reports for name in report.settings if name not in _NOT_COMPARED)
    settings = {name: [str(group[0].settings.get(name, "")) for group in groups] for name in names}
    return comparison_page(runs, {name: values for name, values in settings.items() if len(set(values)) > 1})


def main(argv: list[str]) -> None:
    """`hf-rlhf-ext report`."""
    parser = argparse.ArgumentParser(
        prog="hf-rlhf-ext report", description="Make a run's report.html, or compare runs."
    )
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run's folder, or one of its checkpoints")
    parser.add_argument(
        "--output", type=Path, default=Path("comparison.html"), help="the file for a comparison of several runs"
    )
    arguments = parser.parse_args(argv)
    reports = [read_report(run) for run in arguments.runs]
    if len(reports) == 1:
        page = reports[0].write_page(arguments.runs[0])
    else:
        page = _write_atomically(arguments.output, compare_runs(reports))
    print(f"Report: {page}")


def _read(folder: Path, name: str) -> Report | None:
    """The report in this very folder. It is called `name` if it has none of its own."""
    if (folder / _DATA_FILE).is_file():
        data = json.loads((folder / _DATA_FILE).read_text())
        check_version(data["format_version"], _FORMAT, folder / _DATA_FILE)
        samples = {
            heading: Evaluation(metrics, [Episode(*fields) for fields in episodes])
            for heading, (metrics, episodes) in data["samples"].items()
        }
        return Report(data["name"], data["history"], samples, data.get("settings", {}))
    if (folder / "ppo_state.json").is_file():  # An RL checkpoint with no report still has its curves.
        return Report(name, json.loads((folder / "trainer_state.json").read_text())["log_history"], {})
    return None


def _write_atomically(path: Path, text: str) -> Path:
    """Someone may be reading the file while the run goes on."""
    draft = path.with_name(f"{path.name}.draft")
    draft.write_text(text, encoding="utf-8", errors="replace")
    return draft.replace(path)
