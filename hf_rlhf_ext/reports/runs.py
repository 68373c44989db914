"""What is known of a run, kept in `report.json` so that its page can be made again."""

import argparse
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import Any

from transformers import Trainer

from ..data.errors import counted
from ..records import check_version
from ..rewards.protocol import prompt_text
from ..rollout import Episode, Evaluation
from ..runtime.checkpoints import checkpoints_in, is_complete
from ..terminal import redacted
from .page import LATEST, SAMPLES, History, compared, comparison_page, page_of

_DATA, _PAGE, _FORMAT = "report.json", "report.html", 2
_NOT_SETTINGS = ("output_dir", "run_name", "logging_dir", "resume_from_checkpoint", "seed", "data_seed")
"""Runs that differ in nothing else are repeats of one."""


@dataclass(repr=False)
class Report:
    """It shows in a notebook. `samples` may be "Before", "After" and the latest from training."""

    name: str
    history: History
    samples: Mapping[str, Evaluation]
    settings: dict[str, Any] = field(default_factory=dict)

    def save(self, folder: Path) -> None:
        samples = {name: [each.metrics, each.episodes[:SAMPLES]] for name, each in self.samples.items()}
        data = {"format_version": _FORMAT, "name": self.name, "history": self.history, "samples": samples}
        data["settings"] = redacted(json.loads(json.dumps(redacted(self.settings), default=str)))
        _write(folder / _DATA, json.dumps(data, skipkeys=True, default=str))

    def write_page(self, folder: Path) -> Path:
        return _write(folder / _PAGE, page_of(self.name, self.history, self.samples))

    def _repr_html_(self) -> str:
        page = escape(page_of(self.name, self.history, self.samples))
        return f'<iframe sandbox srcdoc="{page}" style="width:100%;height:800px;border:0"></iframe>'


def _write(path: Path, text: str) -> Path:
    """Through a draft, as someone may be reading it."""
    draft = path.with_name(f"{path.name}.draft")
    draft.write_text(text, encoding="utf-8", errors="replace")
    return draft.replace(path)


def read_report(run: str | Path) -> Report:
    """The newest report of a PPO run's folder, or of one checkpoint. It shows in a notebook."""
    folder = Path(run)
    newest = next((path for path in reversed(checkpoints_in(folder)) if is_complete(path)), None)
    found = [report for path in (folder, newest) if path and (report := _read(path, folder.absolute().name))]
    if not found:
        raise ValueError(f"{run} holds no checkpoint of a PPO run, and no {_DATA}.")
    return max(found, key=lambda report: report.history[-1]["step"] if report.history else 0)


def _read(folder: Path, name: str) -> Report | None:
    if (folder / _DATA).is_file():
        data = json.loads((folder / _DATA).read_text())
        check_version(data["format_version"], _FORMAT, folder / _DATA)
        samples = {key: Evaluation(own, [Episode(*x) for x in rows]) for key, (own, rows) in data["samples"].items()}
        return Report(data["name"], data["history"], samples, data.get("settings", {}))
    if (folder / "ppo_state.json").is_file():  # a checkpoint of format 1 has the curves alone
        return Report(name, json.loads((folder / "trainer_state.json").read_text())["log_history"], {})
    return None


def write_report(trainer: Trainer, *, before: Evaluation, after: Evaluation) -> Report:
    """Write `report.html` in a `PPOTrainer`'s `output_dir`, and print the gist. Give two results of its `sample`."""
    folder = Path(trainer.args.output_dir)
    report, samples = trainer._report.report(trainer.args, trainer.state), {"Before": before, "After": after}
    with suppress(ValueError):  # a finished run that was resumed has its last rollout in its checkpoint
        report.samples = report.samples or {k: x for k, x in read_report(folder).samples.items() if k == LATEST}
    report.samples = {**samples, **report.samples}
    if trainer.args.should_save:
        report.save(folder)
        lines = [f"\n{'Of ' + counted(len(after.episodes), 'completion'):32}{'before':>9}{'after':>9}"]
        lines += [f"{name:32}{was:9.3f}{now:9.3f}" for name, was, now in compared(before, after)]
        lines += [f"\n{label}:\n{as_lines(each.episodes)}" for label, each in samples.items()]
        print(*lines, f"\nReport: {report.write_page(folder)}", sep="\n")
    return report


def as_lines(episodes: Sequence[Episode], count: int = 4) -> str:
    """The first few. By repr, as a completion may hold newlines, or codes that a terminal would obey."""
    lines = []
    for one in episodes[:count]:
        prompt = text if len(text := prompt_text(one.prompt)) <= 80 else f"...{text[-77:]}"
        lines.append(f"  {sum(one.rewards):+6.2f}  {prompt!r} -> {one.completion!r}")
    return "\n".join(lines)


def comparison_of(reports: Sequence[Report]) -> str:
    """A page with the runs laid over each other. Those that differ only in their seed make one band."""
    repeats: dict[str, list[Report]] = {}
    for index, report in enumerate(reports):
        own = {name: value for name, value in report.settings.items() if name not in _NOT_SETTINGS}
        repeats.setdefault(json.dumps(own or index, sort_keys=True, default=str), []).append(report)
    groups = list(repeats.values())
    names = dict.fromkeys(name for report in reports for name in report.settings if name not in _NOT_SETTINGS)
    settings = {name: [str(group[0].settings.get(name, "")) for group in groups] for name in names}
    runs = [(", ".join(report.name for report in group), [report.history for report in group]) for group in groups]
    return comparison_page(runs, {name: values for name, values in settings.items() if len(set(values)) > 1})


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="hf-rlhf-ext report", description="Make a run's report.html, or compare runs."
    )
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run's folder, or one of its checkpoints")
    parser.add_argument("--output", type=Path, default=Path("comparison.html"), help="where several runs' page goes")
    arguments: Any = parser.parse_args(argv)
    first, *others = reports = list(map(read_report, arguments.runs))
    print(
        f"Report: {_write(arguments.output, comparison_of(reports)) if others else first.write_page(arguments.runs[0])}"
    )
