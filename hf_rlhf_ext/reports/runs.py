"""What is known of a run, kept in `report.json` so that its page can be made again."""

import argparse
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

from transformers import Trainer

from ..records import check_version
from ..rewards.protocol import prompt_text
from ..rollout import Episode, Evaluation
from ..runtime.checkpoints import checkpoints_in, is_complete
from .page import SAMPLES, History, compared, page_of

_DATA, _PAGE, _FORMAT = "report.json", "report.html", 1


@dataclass(repr=False)
class Report:
    """It shows in a notebook. `samples` are "Before" and "After", or the latest from training."""

    name: str
    history: History
    samples: Mapping[str, Evaluation]

    def save(self, folder: Path) -> None:
        samples = {name: [each.metrics, each.episodes[:SAMPLES]] for name, each in self.samples.items()}
        data = {"format_version": _FORMAT, "name": self.name, "history": self.history, "samples": samples}
        (folder / _DATA).write_text(json.dumps(data, skipkeys=True, default=str))

    def write_page(self, folder: Path) -> Path:
        """Through a draft, as someone may be looking at it."""
        draft = folder / f"{_PAGE}.draft"
        draft.write_text(page_of(self.name, self.history, self.samples), encoding="utf-8", errors="replace")
        return draft.replace(folder / _PAGE)

    def _repr_html_(self) -> str:
        page = escape(page_of(self.name, self.history, self.samples))
        return f'<iframe sandbox srcdoc="{page}" style="width:100%;height:800px;border:0"></iframe>'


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
        return Report(data["name"], data["history"], samples)
    if (folder / "ppo_state.json").is_file():  # a checkpoint of format 1 has the curves alone
        return Report(name, json.loads((folder / "trainer_state.json").read_text())["log_history"], {})
    return None


def write_report(trainer: Trainer, *, before: Evaluation, after: Evaluation) -> Report:
    """Write `report.html` in a `PPOTrainer`'s `output_dir`, and print the gist. Give two results of its `sample`."""
    folder = Path(trainer.args.output_dir)
    report = Report(folder.absolute().name, trainer.state.log_history, {"Before": before, "After": after})
    if trainer.args.should_save:
        report.save(folder)
        lines = [f"\n{'':32}{'before':>9}{'after':>9}"]
        lines += [f"{name:32}{was:9.3f}{now:9.3f}" for name, was, now in compared(before, after)]
        lines += [f"\n{label}:\n{as_lines(each.episodes)}" for label, each in report.samples.items()]
        print(*lines, f"\nReport: {report.write_page(folder)}", sep="\n")
    return report


def as_lines(episodes: Sequence[Episode]) -> str:
    """The first few. By repr, as a completion may hold newlines, or codes that a terminal would obey."""
    return "\n".join(
        f"  {sum(one.rewards):+6.2f}  {prompt_text(one.prompt)[-80:]!r} -> {one.completion!r}" for one in episodes[:4]
    )


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="hf-rlhf-ext report", description="Make a PPO run's report.html.")
    parser.add_argument("run", type=Path, help="a run's folder, or one of its checkpoints")
    arguments: Any = parser.parse_args(argv)
    print(f"Report: {read_report(arguments.run).write_page(arguments.run)}")
