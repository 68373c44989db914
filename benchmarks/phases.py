"""Where a PPO iteration's time goes, and how near its matrix products come to what the machine can do."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from hf_rlhf_ext.models.fast.onednn import product

from .harness import ON_GPU, Stopwatch, race
from .learning import CASE as LEARNING
from .ppo import CASES, our_trainer, steps_in_a_lap

_PHASES = ("sampling", "reference", "judge")


def main(laps: int, only: list[str]) -> None:
    for name in only or list(CASES)[:1]:
        *timed, counted = race("phases", ["ours"], (CASES | {"learning": LEARNING})[name], laps + 1)["ours"]
        lap = sorted(timed, key=lambda lap: lap["seconds"])[len(timed) // 2]
        print(f"\nPPO iteration by phase, {name}: {lap['seconds']:.2f} s")
        for phase in _PHASES:
            print(f"  {phase:12}{lap[phase]:8.2f} s")
        print(f"  {'updates':12}{lap['seconds'] - sum(lap[phase] for phase in _PHASES):8.2f} s")
        rate, best = counted["flops"] / lap["seconds"], _product_rate()
        print(f"  {rate / 1e9:.0f} GFLOP/s, of {best / 1e9:.0f} in one large product: {rate / best:.0%}")


def train(side: str, case: dict[str, Any], laps: int) -> None:
    """The last lap is for counting operations, which slows it."""
    steps, spent = steps_in_a_lap(case), Counter[str]()
    uncounted = {torch.ops.aten.addmm_: lambda _into, left, right, **_: 2 * left[0] * left[1] * right[1]}
    if onednn := getattr(torch.ops.mkldnn, "_linear_pointwise", None):
        uncounted[onednn] = lambda left, weight, *_rest, **_: 2 * left[0] * left[1] * weight[0]
    counter = FlopCounterMode(display=False, custom_mapping=uncounted)

    class Phases(Stopwatch):
        def on_step_end(self, args: Any, state: Any, control: Any, **_kwargs: Any) -> None:
            if state.global_step % steps == 0:
                spent["reference"] -= spent["sampling"] + spent["judge"]
                self.figures |= {**spent, "flops": counter.get_total_flops()}
                spent.clear()
            super().on_step_end(args, state, control)
            if state.global_step == (laps - 1) * steps:
                trainer._policy.use_graphs = False  # a replayed graph's operations cannot be counted
                counter.__enter__()

    def timed(phase: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            started, result = _now(), function(*args, **kwargs)
            spent[phase] += _now() - started  # type: ignore[assignment]
            return result

        return call

    trainer = our_trainer(case, laps, [Phases(steps)])
    collector = trainer._collector
    collector.collect = timed("reference", collector.collect)  # less the two phases inside it
    collector.sampler.sample = timed("sampling", collector.sampler.sample)
    collector.rewards.score = timed("judge", collector.rewards.score)
    trainer.train()


def _now() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def _product_rate() -> float:
    size = 8192 if ON_GPU else 2048
    square = torch.randn(size, size, device="cuda", dtype=torch.bfloat16) if ON_GPU else torch.randn(size, size)
    seconds = []
    for _ in range(8):
        started = _now()
        product(square, square)
        seconds.append(_now() - started)
    return 2 * size**3 / min(seconds)
