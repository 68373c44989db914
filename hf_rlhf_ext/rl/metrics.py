"""Measuring a rollout and its updates, and showing them while the run goes on."""

import json
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from itertools import islice, pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd
import torch
from accelerate.utils import gather_object
from torch import Tensor
from tqdm.auto import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..records import Rows, each_row
from ..reports.page import LATEST, SAMPLES, warnings_of
from ..reports.runs import Report, as_lines
from ..rewards.protocol import blamed_on, call_by_keyword, prompt_text, token_ends
from ..rollout import CANCELLED_SCORE, Episode, Evaluation, Rollout
from ..runtime.processes import all_reduce_sum, failing_together, interruptible, means
from ..statistics import group_std, masked_sum, moments, no_reduce
from ..terminal import get_logger
from .advantages import AdvantageEstimator
from .scoring import RewardManager
from .unscored import UnscoredRunCheck

logger = get_logger(__name__)

_COMPLETIONS_FORMAT, _SECONDS_BETWEEN_REPORTS = 1, 10


def rollout_metrics(rollout: Rollout, *, grouped: bool, shared: bool = True) -> dict[str, float]:
    """Over all processes if the episodes are `shared` out among them. `grouped`: a prompt has several completions."""
    _, episodes, rewards, kl = rollout.origin
    totals, mask, all_reduce = rewards.totals, episodes.loss_mask, all_reduce_sum if shared else no_reduce
    std = moments(totals[rewards.scored], all_reduce)[1].sqrt()
    per_row = {
        "reward": totals[rewards.scored],
        "reward_std": std.expand_as(totals)[rewards.scored],
        "kl": kl.sum(1),
        "entropy": masked_sum(episodes.entropy, mask) / mask.sum(1),
        "completions/mean_length": mask.sum(1),
        "completions/clipped_ratio": ~episodes.finished,
        "completions/unscored_ratio": ~rewards.scored,
    }
    if grouped:
        per_row["frac_reward_zero_std"] = group_std(totals, episodes.group, rewards.scored, all_reduce) < 1e-8
    return means(
        {name: values.tolist() for name, values in per_row.items()} | rewards.logged | episodes.metrics, gather=shared
    )


def evaluation_of(
    rollout: Rollout,
    metrics: dict[str, float],
    manager: RewardManager,
    estimator: AdvantageEstimator,
    order: list[int],
    dataset: Rows,
    generations: int,
    compute_metrics: Callable[..., dict[str, float]] | None,
) -> Evaluation:
    """The same on every process. `order` numbers this process's episodes, among the `generations` of each row."""
    shared, kwargs = len(order) < len(dataset) * generations, manager.reward_kwargs(*rollout.origin[:2])
    kwargs.pop("environments", None)  # they may not travel between processes
    entries = list(zip(order, readable(rollout, manager, estimator), zip(*kwargs.values(), strict=True), strict=True))
    _, episodes, values = zip(*sorted(gather_object(entries) if shared else entries), strict=True)
    if compute_metrics is not None:
        kwargs = dict(zip(kwargs, map(list, zip(*values, strict=True)), strict=True))
        with failing_together(), interruptible(), blamed_on("compute_metrics"):
            found = call_by_keyword(
                compute_metrics,
                manager.with_columns([row for row in each_row(dataset) for _ in range(generations)], kwargs),
            )
            metrics |= {name: float(value) for name, value in found.items()}
    return Evaluation(metrics, list(episodes))


def readable(rollout: Rollout, manager: RewardManager, estimator: AdvantageEstimator) -> Iterator[Episode]:
    prompts, episodes, rewards, _ = rollout.origin
    kwargs = manager.reward_kwargs(prompts, episodes)
    credit = estimator.credit(rewards, episodes.loss_mask)
    credit = credit.where(credit != CANCELLED_SCORE, 0)
    shown = rewards.shown_scores
    totals, advantages, sampled = map(episodes.lists, (shown.sum(0), rollout.advantages, episodes.loss_mask))
    functions = list(zip(rewards.names, map(episodes.lists, shown), map(episodes.lists, credit), strict=True))
    for row, (text, ids) in enumerate(zip(kwargs["completion_texts"], kwargs["completion_ids"], strict=True)):
        tokens = [text[start:end] for start, end in pairwise([0, *token_ends(manager.tokenizer, ids, text)])]
        extra = {name: values[row] for name, values in rewards.extra.items() if row < len(values)}
        extra |= {} if all(sampled[row]) else {"env_mask": sampled[row]}
        by_function = {
            name: {"scores": scores[row], "credit": credit[row], "spans": rewards.spans[row].get(name, [])}
            for (name, scores, credit), applies in zip(functions, rewards.applies[:, row].tolist(), strict=True)
            if applies or rewards.by_function[row].get(name) is not None  # a function of weight 0 is shown too
        }
        yield Episode(kwargs["prompts"][row], str(text), tokens, totals[row], advantages[row], extra, by_function)


class Logs:
    def __init__(self) -> None:
        self.latest: dict[str, float] = {}
        self._rollouts: list[dict[str, float]] = []
        self._sums: dict[str, list[Tensor]] = defaultdict(list)
        self._since: float | None = None
        self._episodes = 0.0

    def start_step(self, started: float, episodes: float) -> None:
        self._since = self._since or started
        self._episodes += episodes

    def add_rollout(self, metrics: dict[str, float]) -> None:
        self.latest = metrics
        self._rollouts.append(metrics)

    def join_rollouts(self, count: int, metrics: dict[str, float]) -> None:
        """The last `count` were sampled to make one, which has these `metrics` too."""
        self._rollouts[-1] |= metrics
        self.latest = _mean_of(self._rollouts[-count:])

    def add_sums(self, **sums: Tensor | None) -> None:
        """Sums over this process's tokens, and `tokens`, their number. They stay on the device until logged."""
        for name, value in sums.items():
            if value is not None:
                self._sums[name].append(value.detach().float())

    def flush(self) -> dict[str, float]:
        """Means since the last call; the last rollout's metrics stand until there is a new one."""
        logs = _mean_of(self._rollouts or [self.latest])
        if self._sums and self._since is not None:
            added = all_reduce_sum(torch.stack([torch.stack(parts).sum() for parts in self._sums.values()]))
            sums = dict(zip(self._sums, added.tolist(), strict=True))
            tokens = max(sums.pop("tokens"), 1)
            logs |= {name: value / tokens for name, value in sums.items()}
            logs["episodes_per_second"] = self._episodes / (time.perf_counter() - self._since)
        self._rollouts, self._sums, self._since, self._episodes = [], defaultdict(list), None, 0.0
        return logs


def _mean_of(rollouts: list[dict[str, float]]) -> dict[str, float]:
    keys = dict.fromkeys(key for metrics in rollouts for key in metrics)
    return {key: fmean(metrics[key] for metrics in rollouts if key in metrics) for key in keys}


class ReportCallback(TrainerCallback):
    """The trainer sets `rollout` with each new one. It is made readable only for a log or a save."""

    def __init__(self, manager: RewardManager, estimator: AdvantageEstimator, model_name: str) -> None:
        self.manager, self.estimator, self.model_name = manager, estimator, model_name
        self.rollout: Rollout | None = None
        self._warned, self._written_at = set[str](), -math.inf
        self._unscored = UnscoredRunCheck()

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._unscored.begin_run(state)

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._unscored.begin_step(self.rollout, state, control)

    def report(self, args: TrainingArguments, state: TrainerState) -> Report:
        episodes = list(islice(readable(self.rollout, self.manager, self.estimator), SAMPLES)) if self.rollout else []
        reach = {name: self.manager.reach_of(index) for index, name in enumerate(self.manager.names)}
        settings = args.to_dict() | {"model": self.model_name, "rewards": self.manager.names}
        settings |= {"reward_reach": None} | {f"reach of {name}": own for name, own in reach.items()}
        samples = {LATEST: Evaluation({}, episodes)} if episodes else {}
        return Report(Path(args.output_dir).absolute().name, state.log_history, samples, settings)

    def on_log(self, args: Any, state: TrainerState, control: TrainerControl, logs: dict[str, float], **_: Any) -> None:
        for name, warning in warnings_of(state.log_history).items():
            if name not in self._warned and args.should_log:
                self._warned.add(name)
                logger.warning(warning)
        if args.log_completions and "loss" in logs and self.rollout is not None:
            self._log_completions(args, state.global_step, self.rollout)
        is_due = time.monotonic() > self._written_at + _SECONDS_BETWEEN_REPORTS or "train_runtime" in logs
        if is_due and args.should_save and self.rollout is not None:
            self.save(args, state, Path(args.output_dir))

    def save(self, args: TrainingArguments, state: TrainerState, folder: Path) -> None:
        """The data goes into `folder`, and the page into `output_dir`."""
        report, self._written_at = self.report(args, state), time.monotonic()
        report.save(folder)
        report.write_page(Path(args.output_dir))

    def _log_completions(self, args: TrainingArguments, step: int, rollout: Rollout) -> None:
        (prompts, _, rewards, _), episodes = rollout.origin, list(readable(rollout, self.manager, self.estimator))
        rows = [
            {"format_version": _COMPLETIONS_FORMAT, "row": index, "prompt": one.prompt, "completion": one.completion}
            | {"finished": finished, **own, "extra": one.extra}
            for index, one, finished, own in zip(
                prompts.indices, episodes, rollout.finished.tolist(), rewards.as_rows(), strict=True
            )
        ]
        lines = gather_object([json.dumps(row, skipkeys=True, default=str) for row in rows])
        if args.should_save:
            (folder := Path(args.output_dir, "completions")).mkdir(exist_ok=True)
            (folder / f"step_{step:06}.jsonl").write_text("".join(f"{line}\n" for line in lines))
            tqdm.write(as_lines(episodes, getattr(args, "num_completions_to_print", None) or 4))
            for tracker in map(import_module, {"wandb", "trackio"}.intersection(args.report_to)):
                tracker.log({"completions": tracker.Table(dataframe=_table(step, map(json.loads, lines)))})


def _table(step: int, rows: Iterable[dict[str, Any]]) -> pd.DataFrame:
    """With a column for each function, and for each note."""
    return pd.DataFrame(
        {"step": step, "prompt": prompt_text(row["prompt"]), "completion": row["completion"], "reward": row["reward"]}
        | row["rewards"]
        | {name: str(note) for name, note in row["extra"].items() if name != "env_mask"}
        for row in rows
    )
