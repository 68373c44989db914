"""Stopping a run in which no reward function scores anything."""

import weakref
from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..errors import RewardError
from ..rollout import Rewards, Rollout
from ..runtime.processes import all_reduce_sum, failing_together

_ROLLOUTS_IN_A_ROW = 3
_PROMPTS_IN_A_ROW = 32
"""Both must be reached. A rollout may hold a single prompt, and a few bad rows must not stop a run."""
_UNSCORED_RATIO = "completions/unscored_ratio"


class UnscoredRunCheck(TrainerCallback):
    """Raises when the rewards have been None for too long, or when a run is about to end without one score.

    Such a run trains nothing, and would otherwise end as a success.

    Args:
        latest_rollout: Gives the latest rollout that was sampled, or None if the run resumed with a saved one.
    """

    def __init__(self, latest_rollout: Callable[[], Rollout | None]) -> None:
        self._latest_rollout = latest_rollout
        self._has_scored = False
        self._unscored_rollouts = 0
        self._unscored_prompts = 0
        self._reason = ""
        self._last_rollout: weakref.ref[Rollout] | None = None
        """A weak reference, so that the trainer can free a rollout before it samples the next."""

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """A resumed run has scored something, unless its logs show that it has not."""
        ratios = [entry[_UNSCORED_RATIO] for entry in state.log_history if _UNSCORED_RATIO in entry]
        self._has_scored = state.global_step > 0 and min(ratios, default=0) < 1
        self._unscored_rollouts = 0
        self._unscored_prompts = 0

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        rollout = self._latest_rollout()
        if rollout is not None and (self._last_rollout is None or self._last_rollout() is not rollout):
            self._last_rollout = weakref.ref(rollout)
            had_scored = self._has_scored
            was_unscored = self._unscored_rollouts > 0
            self._count(rollout)
            if not had_scored and (was_unscored or not self._has_scored):
                control.should_log = True  # `on_train_begin` reads an unscored start, and its end, from the logs

        if self._unscored_rollouts >= _ROLLOUTS_IN_A_ROW and self._unscored_prompts >= _PROMPTS_IN_A_ROW:
            self._stop(f"in the last {self._unscored_rollouts} rollouts, of {self._unscored_prompts} prompts")
        if not self._has_scored and state.global_step + 1 >= state.max_steps:
            self._stop("in this run, so the model is untrained")

    def _count(self, rollout: Rollout) -> None:
        rewards = rollout.source.rewards
        if all_reduce_sum(rewards.scored.sum()) > 0:
            self._has_scored = True
            self._unscored_rollouts = 0
            self._unscored_prompts = 0
            return
        # Groups are numbered from 0, over all processes.
        rows = int(all_reduce_sum(rollout.group.new_tensor(len(rollout))))
        self._unscored_prompts += int(all_reduce_sum(rollout.group.bincount(minlength=rows)).count_nonzero())
        self._unscored_rollouts += 1
        self._reason = _describe(rewards)

    def _stop(self, when: str) -> None:
        with failing_together():
            raise RewardError(f"No completion was scored {when}. {self._reason}".strip())


def _describe(rewards: Rewards) -> str:
    """What each function gave an unscored rollout, with the notes that the functions left on its first completion."""
    sentences = []
    for name, weight in zip(rewards.by_function[0], rewards.weights, strict=False):
        sentences.append(f"{name} has the weight 0." if weight == 0 else f"{name} gave None for every completion.")
    for column, notes in rewards.extra.items():
        if notes and notes[0]:
            sentences.append(f"The first completion's note {column!r} says: {str(notes[0])[:300]}")
    return " ".join(sentences)
