"""Showing a PPO run while it goes on."""

import json
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from tqdm.auto import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..episodes import Prompts
from ..rollouts.collecting import Experience
from ..rollouts.evaluation import Episode, Evaluation, readable
from ..rollouts.rewarding import Rewards
from ..terminal import get_logger
from .advice import warnings_of
from .report import Report, as_lines

logger = get_logger(__name__)

_COMPLETIONS_FORMAT = 1


class Watcher(TrainerCallback):
    """The trainer sets `latest` with each rollout. It is made readable only for a log or a save."""

    def __init__(self, rewards: Rewards) -> None:
        self.rewards = rewards
        self.latest: tuple[Prompts, Experience] | None = None
        self._told: set[str] = set()

    def on_log(self, args: Any, state: TrainerState, control: TrainerControl, logs: dict[str, float], **_: Any) -> None:
        for name, warning in warnings_of(state.log_history).items():
            if name not in self._told and args.should_log:
                self._told.add(name)
                logger.warning(warning)
        if args.log_completions and "loss" in logs and self.latest is not None:
            self._log_completions(args, state.global_step, *self.latest)

    def save(self, args: TrainingArguments, state: TrainerState, checkpoint: Path) -> None:
        samples = {"The latest rollout": Evaluation({}, self._episodes(*self.latest))} if self.latest else {}
        report = Report(Path(args.output_dir).absolute().name, state.log_history, samples)
        report.save(checkpoint)
        report.write_page(Path(args.output_dir))

    def _episodes(self, prompts: Prompts, experience: Experience) -> list[Episode]:
        about = self.rewards.about(prompts, experience.episodes)
        return list(readable(experience, about, self.rewards.scorer.tokenizer))

    def _log_completions(self, args: TrainingArguments, step: int, prompts: Prompts, experience: Experience) -> None:
        episodes, totals = self._episodes(prompts, experience), self.rewards.totals(experience.scores)
        lines = gather_object(
            [
                json.dumps(
                    {"format_version": _COMPLETIONS_FORMAT, "row": place, "prompt": one.prompt}
                    | {"completion": one.completion, "finished": finished, **own, "extra": one.extra},
                    skipkeys=True,
                    default=str,
                )
                for place, one, finished, own in zip(
                    prompts.places, episodes, experience.episodes.finished.tolist(), totals, strict=True
                )
            ]
        )
        if args.should_save:
            (folder := Path(args.output_dir, "completions")).mkdir(exist_ok=True)
            (folder / f"step_{step:06}.jsonl").write_text("".join(f"{line}\n" for line in lines))
            tqdm.write(as_lines(episodes))
