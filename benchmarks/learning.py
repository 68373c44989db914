"""Time until 0.9 of completions are positive, at a KL of 15 or less, against TRL 1.12. The sides alternate rollouts."""

from contextlib import ExitStack
from statistics import fmean
from typing import Any

from .harness import Side, Stopwatch, installed_apart
from .models import DISTILGPT2
from .ppo import PEER, our_trainer, their_trainer

CASE = {"model": DISTILGPT2, "trained": "top", "rollouts": 32, "tokens": 16, "epochs": 1, "minibatch": 16}
_BOTH = {"temperature": 0.7, "learning_rate": 3e-4, "lr_scheduler_type": "constant", "cliprange_value": 10.0}
SETTINGS: dict[str, dict[str, Any]] = {"ours": _BOTH | {"kl_coef": 0.2}, "trl": _BOTH | {"kl_coef": 0.2}}
_MOST_ROLLOUTS, _WINDOW = 64, 3


def main(laps: int, only: list[str]) -> None:
    print(f"\nTime to 0.9 positive at a KL of 15 or less, over {_WINDOW} rollouts in a row: {CASE}")
    packages = {"trl": installed_apart(PEER)}
    with ExitStack() as stack:
        sides = {
            name: stack.enter_context(Side("learning", name, CASE, _MOST_ROLLOUTS, packages.get(name)))
            for name in only or SETTINGS
        }
        history: dict[str, list[dict[str, Any]]] = {name: [] for name in sides}
        for side in sides.values():
            side.read()
        while sides:
            for name, side in list(sides.items()):
                history[name].append(side.lap())
                rate, kl = (fmean(lap[key] for lap in history[name][-_WINDOW:]) for key in ("positive", "kl"))
                count, reached = len(history[name]), rate >= 0.9 and kl <= 15
                if count >= _WINDOW and reached or count == _MOST_ROLLOUTS:
                    seconds, outcome = sum(lap["seconds"] for lap in history[name]), "" if reached else ", not reached"
                    episodes = count * CASE["rollouts"]
                    print(f"  {name:6}{seconds:7.1f} s, {episodes} episodes: {rate:.2f} at KL {kl:.1f}{outcome}")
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

    build, steps = (
        (their_trainer, 1) if side == "trl" else (our_trainer, case["epochs"] * case["rollouts"] // case["minibatch"])
    )
    trainer = build(case, laps, [Progress(steps)], **SETTINGS[side])
    trainer.train()
