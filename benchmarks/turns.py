"""Episodes until a game or the calculator is mostly solved, by how the turns' rewards reach the tokens.

`turns:game,part,7` picks a task, a form and a seed; several of each may be given.
"""

import tempfile
from collections import defaultdict
from itertools import pairwise, product
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from transformers import PrinterCallback, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_rlhf_ext import PPOConfig, PPOTrainer
from hf_rlhf_ext.rollout import Episodes, Rewards
from hf_rlhf_ext.scripting import RecipeArguments
from recipes import calculator, game

from .grpo import model_that_calls_tools
from .harness import ROOT

FORMS = ("outcome", "total", "all", "part", "span", "gigpo")
_GOALS = {"game": ("won", 0.7, 4, 768), "calculator": ("solved", 0.4, 2, 256)}
"""The outcome's name, the share to reach over that many rollouts in a row, and the most episodes."""


class GiGPO(PPOTrainer):
    """Feng et al. (2025): a turn's return is also compared with its group's others after the same observation."""

    def compute_advantages(self, episodes: Episodes, rewards: Rewards, kl: Tensor) -> tuple[Tensor, Tensor]:
        advantages, returns = super().compute_advantages(episodes, rewards, kl)
        mask, alike = episodes.loss_mask, defaultdict(list)
        turn_of = (mask & ~torch.nn.functional.pad(mask, (1, -1))).cumsum(1) - 1
        for row, messages in enumerate(episodes.columns["completions"]):
            seen = ["", *(before["content"] for before, said in pairwise(messages) if said["role"] == "assistant")]
            to_go = 0.0
            for turn in reversed(range(len(seen))):
                tokens = mask[row] & (turn_of[row] == turn)
                to_go = self._earned(rewards, row, turn, turn == len(seen) - 1) + 0.95 * to_go
                alike[int(episodes.group[row]), seen[turn]].append((row, tokens, to_go))
        for turns in (turns for turns in alike.values() if len(turns) > 1):
            gains = torch.tensor([to_go for *_, to_go in turns])
            scale = gains.std() + 1e-4 if self.args.scale_rewards == "group" else 1
            for (row, tokens, _), gain in zip(turns, (gains - gains.mean()) / scale, strict=True):
                advantages[row, tokens] += gain
        return advantages, returns

    def _earned(self, rewards: Rewards, row: int, turn: int, is_last: bool) -> float:
        """From the functions' own scores, since the reach `total` has moved them all to the end."""
        (outcome, turns), weights = rewards.names[:2], self.args.reward_weights
        own = weights[1] * rewards.spans[row][turns][turn].score
        return own + weights[0] * is_last * (rewards.by_function[row][outcome] or 0)


class UntilSolved(TrainerCallback):
    """Each rollout has new tasks, so it measures the policy before that has trained on them."""

    def __init__(self, outcome: str, goal: float, window: int, most: int) -> None:
        self.key, self.goal, self.window, self.most = f"rewards/{outcome}/mean", goal, window, most
        self.shares: dict[int, float] = {}
        self.is_solved = False

    def on_log(self, args: Any, state: TrainerState, control: TrainerControl, logs: Any, **_kwargs: Any) -> None:
        if self.key in logs:
            self.shares[logs["episodes"]] = logs[self.key]
            self.is_solved = sum(list(self.shares.values())[-self.window :]) >= self.goal * self.window
            control.should_training_stop |= self.is_solved or logs["episodes"] >= self.most


def main(laps: int, only: list[str]) -> None:
    """`laps` is the number of seeds."""
    tasks, forms = ([name for name in only if name in names] or names for names in (_GOALS, FORMS))
    seeds = [int(word) for word in only if word.isdigit()] or range(1, laps + 1)
    for task, seed, form in product(tasks, seeds, forms):
        watch = UntilSolved(*_GOALS[task])
        with tempfile.TemporaryDirectory() as folder:
            trainer = _trainer(task, form, output_dir=folder, seed=seed)
            trainer.remove_callback(PrinterCallback)
            trainer.add_callback(watch)
            trainer.train()
        shares = list(watch.shares.values())
        ending = (
            f"{max(watch.shares)} episodes" if watch.is_solved else f"not yet, {fmean(shares[-watch.window :]):.2f}"
        )
        print(f"  {task}, seed {seed}, {form:8}{ending}: {' '.join(f'{x:.2f}' for x in shares)}", flush=True)


def _trainer(task: str, form: str, **settings: Any) -> PPOTrainer:
    defaults = dict((game if task == "game" else calculator).DEFAULTS)
    name, weights = defaults.pop("model_name_or_path"), list(defaults.get("reward_weights", [1, 1]))
    weights[1] *= form != "outcome"
    reach = [None, form if form in ("all", "part", "span") else "total", None][: len(weights)]
    quiet = {"save_strategy": "no", "disable_tqdm": True, "log_level": "error", "logging_steps": 2}
    args = PPOConfig(**defaults | quiet | settings | {"reward_weights": weights, "reward_reach": reach})
    kind = GiGPO if form == "gigpo" else PPOTrainer
    if task == "game":
        start = game.warmed_up(RecipeArguments(model_name_or_path=name), TrainingArguments(f"{ROOT}/.peers/game"))
        return kind(start.model_name_or_path, [game.won, game.heeds_the_hints], args, text_environment=game.Game)
    rows = [calculator.problem(seed) for seed in range(1000, 3000)]
    return kind(model_that_calls_tools(), calculator.solved, args, rows, environment_factory=calculator.Calculator)
