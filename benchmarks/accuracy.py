"""Training time until a share of held-out sums is right, against TRL's `GRPOTrainer`. The sides alternate rollouts."""

from contextlib import ExitStack
from statistics import fmean
from typing import Any

from hf_rlhf_ext.models.freezing import train_top_layers
from recipes import ppo

from .grpo import trainer_for
from .harness import Side, Stopwatch
from .models import SMOLLM2, model_of, tokenizer_of
from .sums import answers_of, rows_of

CASE = {"model": SMOLLM2, "prompts": "sums", "questions": 8, "group": 8, "tokens": 28, "micro_batch": 32, "updates": 2}
_SETTINGS = {"temperature": 0.7, "learning_rate": 1e-4, "lr_scheduler_type": "constant"}
_TARGET, _HELD_OUT, _MOST_ROLLOUTS, _LAYERS = 0.4, 128, 12, 8


def main(laps: int, only: list[str]) -> None:
    """`laps` is the number of seeds; or `only` names them."""
    print(f"\nTime until {_TARGET} of {_HELD_OUT} held-out sums are right: {CASE}")
    for seed in map(int, only or range(laps)):
        with ExitStack() as stack:
            case = CASE | {"seed": seed}
            sides = [
                stack.enter_context(Side("accuracy", name, case, _MOST_ROLLOUTS, None)) for name in ("ours", "trl")
            ]
            seconds = {side: 0.0 for side in sides if side.read() is not None}
            for rollout in range(1, _MOST_ROLLOUTS + 1):
                for side in list(seconds):
                    lap = side.lap()
                    seconds[side] += lap["seconds"]
                    if lap["accuracy"] >= _TARGET or rollout == _MOST_ROLLOUTS:
                        figures = f"{seconds.pop(side):7.1f} s, {rollout} rollouts: {lap['accuracy']:.2f}"
                        print(f"  seed {seed}, {side.name:5}{figures}", flush=True)


def train(side: str, case: dict[str, Any], laps: int) -> None:
    model, tokenizer, (rows, held_out) = model_of(SMOLLM2), tokenizer_of(SMOLLM2), rows_of(case["seed"])
    train_top_layers(model, _LAYERS)
    scores: list[float] = []

    def right_sum(completion_ids: list[list[int]], answer: list[str], **_columns: Any) -> list[float]:
        texts = tokenizer.batch_decode(completion_ids, skip_special_tokens=True)
        scores[:] = ppo.right_sum(texts, answer, [ids[-1] == tokenizer.eos_token_id for ids in completion_ids])
        return scores[:]

    class Accuracy(Stopwatch):
        def untimed_figures(self) -> dict[str, Any]:
            if fmean(scores) < _TARGET / 2:  # the last rollout was far from it, and measuring takes as long as one
                return {"accuracy": 0.0}
            answers = answers_of(model, held_out.select(range(_HELD_OUT)))
            return {"accuracy": fmean(right for *_, right in answers)}

    callbacks: list[Any] = [Accuracy(case["updates"])]
    trainer_for(side, case, laps, callbacks, right_sum, list(rows), model, **_SETTINGS, seed=case["seed"]).train()
