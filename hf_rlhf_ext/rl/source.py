"""Where a run's prompts come from: a dataset or a stream, and the position in it."""

import math
from typing import Any

from accelerate.utils import set_seed
from datasets import IterableDataset

from ..records import Rows, each_row
from ..rollout import Prompts
from ..runtime.processes import failing_together
from ..runtime.resuming import hash_of_rows
from .config import PPOConfig
from .prompts import PromptEncoder
from .schedule import Schedule
from .streams import Stream


def open_stream(dataset: Rows | IterableDataset, args: PPOConfig, schedule: Schedule) -> Stream | None:
    """A stream that has read its first block, or None if `dataset` is not a stream."""
    if not isinstance(dataset, IterableDataset):
        return None
    if args.max_steps <= 0 and not args.total_episodes:
        raise ValueError("train_dataset is a stream, which has no length. Set max_steps or total_episodes.")
    shuffle_seed = schedule.data_seed if args.shuffle_dataset else None
    return Stream(dataset, args.num_rollouts // args.num_generations, shuffle_seed, schedule.data_seed)


class PromptSource:
    """Hands out the prompts of each rollout. All processes call its methods together.

    The methods take the trainer's `train_dataset` as it is then, since a user or a callback may replace it.
    """

    def __init__(self, encoder: PromptEncoder, schedule: Schedule, args: PPOConfig, stream: Stream | None) -> None:
        self.encoder = encoder
        self.schedule = schedule
        self.args = args
        self.stream = stream
        self.draws = 0
        """The rollouts sampled so far, those for refilling included. The next prompts follow from this number."""

    def restart(self, dataset: Rows | IterableDataset) -> None:
        """Go back to before the first rollout."""
        self.draws = 0
        is_unread = self.stream is not None and self.stream.dataset is dataset and not self.stream.taken
        if not is_unread:
            self.stream = open_stream(dataset, self.args, self.schedule)

    def known_rows(self, dataset: Rows | IterableDataset) -> Rows:
        """All rows of a dataset, or the block that a stream has read."""
        return dataset if self.stream is None else self.stream.block

    def validate(self, dataset: Rows | IterableDataset) -> dict[str, Any]:
        """Encode every known prompt, so that a bad one is found now. Returns what a resumed run must find unchanged."""
        rows = self.known_rows(dataset)
        prompts_hash = self.encoder.check(rows, "train_dataset")
        if self.stream is not None:  # a stream compares its own rows, as it is restored
            return {"train_dataset": "a stream", "the hash of train_dataset's rows": "a stream"}
        return {
            "train_dataset": f"{len(rows)} prompts with hash {prompts_hash[:12]}",
            "the hash of train_dataset's rows": hash_of_rows(each_row(rows)),
            "the number of prompts": len(rows),
        }

    def next_batch(self, dataset: Rows | IterableDataset) -> Prompts:
        """This process's prompts for the next rollout. Also seeds the global generators, which rewards may use."""
        schedule = self.schedule
        set_seed(schedule.global_seed(self.draws))
        with failing_together():  # a stream runs the user's code
            rows: Any = dataset if self.stream is None else self.stream.take()
            indices = schedule.prompt_rows(self.draws, len(rows) if self.stream is None else None)
            uniforms = schedule.uniforms(self.draws, self.args.max_completion_length)
            prompts = self.encoder.prompts(rows, "train_dataset", indices, schedule.groups(), uniforms)
        prompts.seed = (schedule.data_seed, self.draws)
        self.draws += 1
        return prompts

    def evaluation_batch(self, dataset: Rows, generations: int) -> tuple[Prompts, list[int]]:
        """This process's prompts for an evaluation, and their numbers among the `generations` copies of each row."""
        self.encoder.check(dataset, "eval_dataset")
        count = len(dataset) * generations
        numbers = self.schedule.evaluation_rows(count)
        uniforms = self.schedule.evaluation_uniforms(count, self.args.max_completion_length)[numbers]
        group = numbers // generations
        prompts = self.encoder.prompts(dataset, "eval_dataset", group.tolist(), group, uniforms)
        prompts.seed = (self.schedule.data_seed,)
        return prompts, numbers.tolist()

    def steps_per_epoch(self, num_prompts: int) -> int:
        episodes = num_prompts * self.args.num_generations
        if self.args.update_rules().completes_last_rollout:
            return self.schedule.steps_for(episodes)
        return max(episodes // self.args.num_rollouts, 1) * self.schedule.steps_per_rollout

    def total_steps(self, num_prompts: int) -> int:
        """The length of a run that has no `max_steps`."""
        args = self.args
        if args.total_episodes:
            return self.schedule.steps_for(args.total_episodes)
        if args.update_rules().completes_last_rollout:
            return self.schedule.steps_for(args.num_train_epochs * num_prompts * args.num_generations)
        return math.ceil(args.num_train_epochs * self.steps_per_epoch(num_prompts))

    def state_dict(self) -> dict[str, Any]:
        return {"draws": self.draws, "stream": None if self.stream is None else self.stream.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.draws = state["draws"]
        if self.stream is not None and state["stream"] is not None:
            self.stream.load_state_dict(state["stream"])
