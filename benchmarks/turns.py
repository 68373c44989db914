"""Episodes until the calculator recipe mostly succeeds: with a reward on each turn, and with their sum at the end."""

import tempfile
from statistics import fmean
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState

from hf_rlhf_ext import PPOConfig, PPOTrainer
from recipes import calculator

from .grpo import model_that_calls_tools

_TARGET, _WINDOW = 0.5, 2


class Summed(calculator.Calculator):
    def get_turn_reward(self) -> Any:
        self.total += super().get_turn_reward()

    def reset(self, start: int, steps: list[str], **row: Any) -> None:
        super().reset(start, steps)
        self.total = 0.0

    def get_reward(self) -> float:
        return self.total


class UntilSolved(TrainerCallback):
    """No problem comes twice, so each rollout measures unseen ones."""

    def __init__(self) -> None:
        self.solved: dict[int, float] = {}

    def on_log(self, args: Any, state: TrainerState, control: TrainerControl, logs: Any, **_kwargs: Any) -> None:
        if "rewards/solved/mean" in logs:
            self.solved[logs["episodes"]] = logs["rewards/solved/mean"]
            control.should_training_stop = fmean(list(self.solved.values())[-_WINDOW:]) >= _TARGET


def main(laps: int, only: list[str]) -> None:
    """`laps` is the number of seeds."""
    print(f"\nEpisodes until {_TARGET} of the problems of the last {_WINDOW} rollouts are solved")
    settings = {name: x for name, x in calculator.DEFAULTS.items() if name != "model_name_or_path"}
    model, rows = model_that_calls_tools(), [calculator.problem(seed) for seed in range(1000, 3000)]
    forms = {"turns": calculator.Calculator, "summed": Summed}
    for seed in range(42, 42 + laps):  # from the recipe's own
        for name in only or forms:
            with tempfile.TemporaryDirectory() as folder:
                args, watch = PPOConfig(folder, **settings, seed=seed, save_strategy="no"), UntilSolved()
                PPOTrainer(
                    model, calculator.solved, args, rows, environment_factory=forms[name], callbacks=[watch]
                ).train()
            curve = " ".join(f"{share:.2f}" for share in watch.solved.values())
            print(f"  seed {seed}, {name:7}{max(watch.solved):5} episodes: {curve}", flush=True)
