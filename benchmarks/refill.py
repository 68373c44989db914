"""Time until held-out sums are right, where most training groups are all wrong: with skipping, refilling and neither.

Three in four training prompts are sums of six digits, which the model does not get right.
"""

import logging
import random
import tempfile
import time
from statistics import fmean
from typing import Any

from transformers import PrinterCallback, TrainerCallback

from hf_rlhf_ext import GRPOConfig, GRPOTrainer
from recipes import ppo

from .models import SMOLLM2, model_of, tokenizer_of
from .sums import answers_of, rows_of

_TARGET, _HELD_OUT, _MOST_STEPS = 0.3, 64, 12
_SETTINGS = {"per_device_train_batch_size": 16, "gradient_accumulation_steps": 4, "max_completion_length": 28}
_SETTINGS |= {"temperature": 0.7, "learning_rate": 1e-4, "lr_scheduler_type": "constant", "num_layers_unfrozen": 8}
_QUIET = {"save_strategy": "no", "logging_steps": 1, "disable_tqdm": True, "log_level": "error"}


class _TrainsEveryRow(GRPOTrainer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._minibatches.may_skip_rows = lambda: False


_SIDES = {"neither": (_TrainsEveryRow, 0), "skipping": (GRPOTrainer, 0), "refilling": (GRPOTrainer, 3)}


class _UntilRight(TrainerCallback):
    """Measures after each step, off the clock."""

    def __init__(self, held_out: Any) -> None:
        self.held_out, self.seconds, self.accuracy = held_out, 0.0, 0.0

    def on_log(self, *_args: Any, **_kwargs: Any) -> None:
        self.started = time.perf_counter()

    on_train_begin = on_log

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_kwargs: Any) -> None:
        self.seconds += time.perf_counter() - self.started
        self.accuracy = fmean(right for *_, right in answers_of(model, self.held_out))
        control.should_training_stop |= self.accuracy >= _TARGET


def main(laps: int, only: list[str]) -> None:
    """`laps` is the number of seeds; or `only` names them."""
    logging.getLogger("hf_rlhf_ext").setLevel(logging.ERROR)
    print(f"\nTraining time until {_TARGET} of {_HELD_OUT} held-out sums of two digits are right")
    for seed in map(int, only or range(laps)):
        (easy, held_out), rng = rows_of(seed), random.Random(seed)
        rows = [row if index % 4 == 0 else _hard(row, rng) for index, row in enumerate(easy)]
        for side, (kind, rounds) in _SIDES.items():
            clock = _UntilRight(held_out.select(range(_HELD_OUT)))
            with tempfile.TemporaryDirectory() as folder:
                config = GRPOConfig(
                    folder, seed=seed, max_steps=_MOST_STEPS, refill_groups=rounds, **_SETTINGS | _QUIET
                )
                trainer = kind(
                    model_of(SMOLLM2), ppo.right_sum, config, rows, None, tokenizer_of(SMOLLM2), None, [clock]
                )
                trainer.remove_callback(PrinterCallback)
                steps = trainer.train().global_step
            logs = trainer.state.log_history[:-1]
            idle = fmean(entry["frac_reward_zero_std"] for entry in logs)
            print(
                f"  seed {seed}, {side:10}{clock.seconds:6.0f} s, {steps} steps, {logs[-1]['episodes']} episodes: "
                f"{clock.accuracy:.2f}; {idle:.2f} of the groups were idle",
                flush=True,
            )


def _hard(row: dict[str, Any], rng: random.Random) -> dict[str, Any]:
    a, b = (rng.randrange(10**5, 10**6) for _ in range(2))
    return {"prompt": [row["prompt"][0], {"role": "user", "content": f"What is {a} + {b}?"}], "answer": str(a + b)}
