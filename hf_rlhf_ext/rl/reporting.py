"""A rollout as a person reads it: in an evaluation's result, the report, the card, and the logged completions."""

import json
import math
import time
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import pandas as pd
from accelerate.utils import gather_object
from tqdm.auto import tqdm
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState
from transformers.utils import is_in_notebook

from ..errors import blamed_on
from ..records import Row, Rows, each_row
from ..reports.page import LATEST, SAMPLES, warnings_of
from ..reports.runs import Report, as_lines
from ..rewards.alignment import token_ends
from ..rewards.protocol import call_by_keyword, prompt_text
from ..rollout import CANCELLED_SCORE, Episode, Evaluation, Rollout
from ..runtime.model_card import Method, RewardFacts
from ..runtime.processes import failing_together, interruptible
from ..terminal import get_logger
from .config import PPOConfig
from .credit import assign_credit
from .scoring import RewardManager

logger = get_logger(__name__)

_COMPLETIONS_FORMAT = 1
_SECONDS_BETWEEN_REPORTS = 10


def readable(rollout: Rollout, manager: RewardManager, gamma: float) -> Iterator[Episode]:
    """Each of this process's episodes, with the scores, credit and advantage of each of its tokens."""
    episodes = rollout.source.episodes
    rewards = rollout.source.rewards
    arguments = manager.reward_kwargs(rollout.source.prompts, episodes)
    credit = assign_credit(rewards.scores, rewards, episodes.loss_mask, gamma)
    credit = credit.where(credit != CANCELLED_SCORE, 0)

    summed_scores = episodes.lists(rewards.shown_scores.sum(0))
    advantages = episodes.lists(rollout.advantages)
    is_policys = episodes.lists(episodes.loss_mask)
    scores_by_function = list(map(episodes.lists, rewards.shown_scores))
    credit_by_function = list(map(episodes.lists, credit))
    applies = rewards.applies.tolist()

    for row, (text, ids) in enumerate(zip(arguments["completion_texts"], arguments["completion_ids"], strict=True)):
        extra = {name: values[row] for name, values in rewards.extra.items() if row < len(values)}
        if not all(is_policys[row]):
            extra["env_mask"] = is_policys[row]
        by_function = {}
        for function, name in enumerate(rewards.names):
            # A function of weight 0 never applies, and is shown all the same.
            if applies[function][row] or rewards.by_function[row].get(name) is not None:
                by_function[name] = {
                    "scores": scores_by_function[function][row],
                    "credit": credit_by_function[function][row],
                    "spans": rewards.spans[row].get(name, []),
                }
        yield Episode(
            prompt=arguments["prompts"][row],
            completion=str(text),
            tokens=[text[start:end] for start, end in pairwise([0, *token_ends(manager.tokenizer, ids, text)])],
            rewards=summed_scores[row],
            advantages=advantages[row],
            extra=extra,
            by_function=by_function,
        )


def in_dataset_order(entries: list[Any], numbers: list[int], *, is_split: bool) -> list[Any]:
    """The `entries` of all processes, sorted by their `numbers`. If not `is_split`, this process has them all."""
    numbered = list(zip(numbers, entries, strict=True))
    if is_split:
        numbered = gather_object(numbered)
    return [entry for _, entry in sorted(numbered, key=lambda pair: pair[0])]


def users_metrics(
    compute_metrics: Callable[..., dict[str, float]],
    rollout: Rollout,
    manager: RewardManager,
    numbers: list[int],
    dataset: Rows,
    generations: int,
) -> dict[str, float]:
    """Call `compute_metrics` on every process, as a reward function is called, with all of an evaluation's episodes."""
    arguments = manager.reward_kwargs(rollout.source.prompts, rollout.source.episodes)
    arguments.pop("environments", None)  # they may not travel between processes
    rows = [row for row in each_row(dataset) for _ in range(generations)]
    by_episode = list(zip(*arguments.values(), strict=True))
    by_episode = in_dataset_order(by_episode, numbers, is_split=len(numbers) < len(rows))
    arguments = {name: [values[index] for values in by_episode] for index, name in enumerate(arguments)}
    with failing_together(), interruptible(), blamed_on("compute_metrics"):
        found = call_by_keyword(compute_metrics, manager.with_columns(rows, arguments))
        return {name: float(value) for name, value in found.items()}


def describe_method(args: PPOConfig, manager: RewardManager) -> Method:
    """The algorithm and its rewards, for the model's card."""
    name = "PPO" if args.advantage_estimator == "gae" else args.advantage_estimator.upper()
    rewards = []
    for index, reward in enumerate(manager.names):
        reach = manager.reach_of(index)
        rewards.append(RewardFacts(reward, manager.weights[index], "all" if reach is None else reach))
    return Method(name, name.lower(), rewards)


def show_rewards_in_notebook(trainer: Trainer) -> None:
    """In a notebook, replace `Trainer`'s table of losses with a table of the reward, the length and the KL."""
    if not is_in_notebook():
        return
    from .notebook_table import NotebookProgressCallback, RewardTable

    if trainer.pop_callback(NotebookProgressCallback) is not None:
        trainer.add_callback(RewardTable)


class ReportCallback(TrainerCallback):
    """Writes the report, the warnings about a run's metrics, and the logged completions."""

    def __init__(self, manager: RewardManager, model_name: str) -> None:
        self.manager = manager
        self.model_name = model_name
        self.rollout: Rollout | None = None
        """The trainer sets it with each new rollout. It is made readable only for a log or a save."""
        self._warnings_given: set[str] = set()
        self._written_at = -math.inf

    def report(self, args: PPOConfig, state: TrainerState) -> Report:
        settings = args.to_dict() | {"model": self.model_name, "rewards": self.manager.names, "reward_reach": None}
        for index, name in enumerate(self.manager.names):
            settings[f"reach of {name}"] = self.manager.reach_of(index)
        samples = {}
        if self.rollout is not None:
            samples[LATEST] = Evaluation({}, list(islice(readable(self.rollout, self.manager, args.gamma), SAMPLES)))
        return Report(Path(args.output_dir).absolute().name, state.log_history, samples, settings)

    def on_log(
        self, args: PPOConfig, state: TrainerState, control: TrainerControl, logs: dict[str, float], **_: Any
    ) -> None:
        for name, warning in warnings_of(state.log_history).items():
            if name not in self._warnings_given and args.should_log:
                self._warnings_given.add(name)
                logger.warning(warning)
        if self.rollout is None:
            return
        if args.log_completions and "loss" in logs:
            self._log_completions(args, state.global_step, self.rollout)
        is_last_log = "train_runtime" in logs
        if args.should_save and (is_last_log or time.monotonic() > self._written_at + _SECONDS_BETWEEN_REPORTS):
            self.save(args, state, Path(args.output_dir))

    def save(self, args: PPOConfig, state: TrainerState, folder: Path) -> None:
        """The report's data goes into `folder`, and its page into `output_dir`."""
        report = self.report(args, state)
        self._written_at = time.monotonic()
        report.save(folder)
        report.write_page(Path(args.output_dir))

    def _log_completions(self, args: PPOConfig, step: int, rollout: Rollout) -> None:
        episodes = list(readable(rollout, self.manager, args.gamma))
        columns = rollout.source.prompts.indices, episodes, rollout.finished.tolist(), rollout.source.rewards.as_rows()
        lines = []
        for index, episode, finished, scores in zip(*columns, strict=True):
            row: Row = {"format_version": _COMPLETIONS_FORMAT, "row": index}
            row |= {"prompt": episode.prompt, "completion": episode.completion, "finished": finished}
            lines.append(json.dumps(row | scores | {"extra": episode.extra}, skipkeys=True, default=str))
        lines = gather_object(lines)
        if not args.should_save:
            return
        folder = Path(args.output_dir, "completions")
        folder.mkdir(exist_ok=True)
        (folder / f"step_{step:06}.jsonl").write_text("".join(f"{line}\n" for line in lines))
        tqdm.write(as_lines(episodes, getattr(args, "num_completions_to_print", None) or 4))
        for tracker in map(import_module, {"wandb", "trackio"}.intersection(args.report_to)):
            table = _table(step, map(json.loads, lines))
            if getattr(args, "log_unique_prompts", False):
                table = table.drop_duplicates("prompt")
            tracker.log({"completions": tracker.Table(dataframe=table)})


def _table(step: int, rows: Iterable[Row]) -> pd.DataFrame:
    """Logged completions, with a column for each reward function and for each note that a function left."""
    return pd.DataFrame(
        {"step": step, "prompt": prompt_text(row["prompt"]), "completion": row["completion"], "reward": row["reward"]}
        | row["rewards"]
        | {name: str(note) for name, note in row["extra"].items() if name != "env_mask"}
        for row in rows
    )
