"""Time until 0.9 of completions are positive, at a KL of 15 or less, against TRL 1.12. The sides alternate rollouts."""

from contextlib import ExitStack
from statistics import fmean
from typing import Any

from .harness import Side, Stopwatch, installed_apart
from .models import DISTILGPT2
from .ppo import PEER, our_trainer, steps_in_a_lap, their_trainer

CASE = {"model": DISTILGPT2, "trained": "attention", "rollouts": 32, "tokens": 16, "epochs": 1, "minibatch": 16}
_BOTH = {
    "temperature": 0.7,
    "learning_rate": 1e-3,
    "lr_scheduler_type": "constant",
    "adam_beta1": 0.5,
    "kl_coef": 0.05,
    "lam": 1.0,
    "cliprange_value": 10.0,
}
SETTINGS: dict[str, dict[str, Any]] = {"ours": _BOTH | {"center_rewards": True}, "trl": _BOTH}
_MOST_ROLLOUTS, _WINDOW = 16, 3


def main(laps: int, only: list[str]) -> None:
    """`laps` is the number of seeds."""
    print(f"\nTime to 0.9 positive at a KL of 15 or less, over {_WINDOW} rollouts in a row: {CASE}")
    for seed in range(laps):
        _race(only or list(SETTINGS), CASE | {"seed": seed})


def _race(names: list[str], case: dict[str, Any]) -> None:
    packages = {"trl": installed_apart(PEER)}
    with ExitStack() as stack:
        sides = {
            name: stack.enter_context(Side("learning", name, case, _MOST_ROLLOUTS, packages.get(name)))
            for name in names
        }
        history: dict[str, list[dict[str, Any]]] = {name: [] for name in sides}
        for side in sides.values():
            side.read()
        while sides:
            for name, side in list(sides.items()):
                history[name].append(side.lap())
                rate, kl = (fmean(lap[key] for lap in history[name][-_WINDOW:]) for key in ("positive", "kl"))
                count = len(history[name])
                reached = count >= _WINDOW and rate >= 0.9 and kl <= 15
                if reached or count == _MOST_ROLLOUTS:
                    seconds, outcome = sum(lap["seconds"] for lap in history[name]), "" if reached else ", not reached"
                    figures = f"{seconds:7.1f} s, {count * case['rollouts']} episodes: {rate:.2f} at KL {kl:.1f}"
                    print(f"  seed {case['seed']}, {name:5}{figures}{outcome}", flush=True)
                    del sides[name]


def train(side: str, case: dict[str, Any], laps: int) -> None:
    class Progress(Stopwatch):
        def on_step_end(self, args: Any, state: Any, control: Any, **_kwargs: Any) -> None:
            if side == "trl":
                self.figures |= {
                    "positive": trainer.reward_model.logged["positive_rate"],
                    "kl": state.log_history[-1]["objective/kl"],
                }
            else:
                self.figures |= {"positive": trainer._logs.latest["positive_rate"], "kl": trainer._logs.latest["kl"]}
            super().on_step_end(args, state, control)

    build, steps = (their_trainer, 1) if side == "trl" else (our_trainer, steps_in_a_lap(case))
    trainer = build(case, laps, [Progress(steps)], **SETTINGS[side], seed=case["seed"])
    trainer.train()
