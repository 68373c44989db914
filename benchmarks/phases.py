"""Where a GRPO iteration's time goes, and how near the products that it needs come to what the machine can do."""

import time
from collections import defaultdict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from hf_rlhf_ext.models.linear import product

from .grpo import CASES, arbitrary_scores, trainer_for, with_its_model
from .harness import ON_GPU, Stopwatch, race


def main(laps: int, only: list[str]) -> None:
    for name in only or list(CASES)[:1]:
        timed = race("phases", ["ours"], with_its_model(CASES[name]), laps)["ours"]
        lap = sorted(timed, key=lambda lap: lap["seconds"])[len(timed) // 2]
        print(f"\nGRPO iteration by phase, {name}: {lap['seconds']:.1f} s, of which sampling {lap['sampling']:.1f} s")
        rate, best = lap["flops"] / lap["seconds"], _product_rate()
        print(f"  {lap['tokens']:.0f} tokens need {lap['flops'] / 1e12:.2f} TFLOP")
        print(f"  {rate / 1e9:.0f} GFLOP/s, of {best / 1e9:.0f} in one large product: {rate / best:.0%}")


def train(side: str, case: dict[str, Any], laps: int) -> None:
    stopwatch = Stopwatch()

    def reward(prompt_ids: list[list[int]], completion_ids: list[list[int]]) -> list[float]:
        written = sum(map(len, completion_ids))
        tokens = written + sum(map(len, prompt_ids[:: case["group"]]))
        stopwatch.figures |= {"tokens": tokens, "flops": _needed_flops(trainer.model, tokens, written)}
        return arbitrary_scores(completion_ids)

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            started, result = _now(), function(*args)
            stopwatch.figures["sampling"] = _now() - started
            return result

        return call

    trainer = trainer_for(side, case, laps, [stopwatch], reward)
    trainer.sampler = SimpleNamespace(sample=timed(trainer.sampler.sample), sync_weights=trainer.sampler.sync_weights)
    trainer.train()


def _needed_flops(model: nn.Module, tokens: int, written: int) -> int:
    """Of the linear layers alone, with a group's prompt counted once.

    A frozen weight is used three times: to sample, and forward and backward in the update. So is an adapter's, all in
    the update. Each use is two operations.
    """
    weights: dict[bool, int] = defaultdict(int)
    for name, layer in model.named_modules():
        weights["lm_head" in name] += layer.weight.numel() if type(layer) is nn.Linear else 0
    return 6 * (weights[False] * tokens + weights[True] * written)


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
