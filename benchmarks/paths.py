"""What each fast path gains: the same iteration, on the same random numbers, with it and without it, in turns."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from transformers import PrinterCallback, TrainerCallback

from hf_rlhf_ext import PPOTrainer
from hf_rlhf_ext.generation import batch, cache, decoder, turns

from .grpo import HEADLINE, arbitrary_scores, trainer_for, with_its_model
from .models import model_of

Switch = Callable[[PPOTrainer], AbstractContextManager[Any]]


def _policy(**values: Any) -> Switch:
    return lambda trainer: patch.multiple(trainer.policy.fast_paths, **values)


def _patched(owner: Any, **values: Any) -> Switch:
    return lambda _trainer: patch.multiple(owner, **values)


def _copied(self: cache.GrowingStates, new: torch.Tensor) -> torch.Tensor:
    self.states = torch.cat([self.states, new], -2)
    return self.states


def _scored_again(self: decoder.Decoder, prompts: Any, own: Any = decoder.Decoder.sample):
    return replace(own(self, prompts), has_logprobs=False)


def _shuffled_rows(trainer: PPOTrainer) -> AbstractContextManager[Any]:
    return patch.object(type(trainer._schedule), "rows_shuffled_together", 1)


def _every_row(trainer: PPOTrainer) -> AbstractContextManager[Any]:
    return patch.object(trainer._minibatches, "may_skip_rows", lambda: False)


def _half_alike(completion_ids: list[list[int]]) -> list[float]:
    return [score * (row < len(completion_ids) / 2) for row, score in enumerate(arbitrary_scores(completion_ids))]


_SMALL = HEADLINE | {"questions": 2, "tokens": 32}
CASES: dict[str, tuple[dict[str, Any], dict[str, Any], dict[str, Switch]]] = {
    "gsm8k": (
        HEADLINE | {"updates": 4},
        {},
        {
            "packed batches": _policy(packed_batches=False, packed_prompts=False),
            "whole groups in a minibatch": _shuffled_rows,
            "log-probs from sampling": _patched(decoder.Decoder, sample=_scored_again),
            "the LM head in chunks": _policy(chunked_head=False),
            "the folded adapter": _policy(folded_adapter=False),
            "keys written in place": _patched(cache.GrowingStates, append=_copied),
        },
    ),
    "uneven": (
        HEADLINE | {"prompts": "short", "tokens": 128, "questions": 8, "room": 16},
        {"stop_strings": [" and"], "num_layers_unfrozen": 4},
        {
            "finished rows leave": _patched(batch.DecodeBatch, keep=lambda *_: False, can_join=False),
            "waiting rows join": _patched(batch.DecodeBatch, can_join=False),
        },
    ),
    "tools": (
        HEADLINE | {"model": "calculator", "prompts": "calculator", "tokens": 160, "group": 4},
        {"num_layers_unfrozen": 12},
        {
            "a turn reads only what is new": _patched(turns, ReadPrompts=lambda: None),
            "the frozen blocks' output": _policy(frozen_layers=False),
        },
    ),
    "long": (_SMALL | {"prompts": 512}, {}, {"keys written in place": _patched(cache.GrowingStates, append=_copied)}),
    "alike": (_SMALL, {"reward": _half_alike}, {"rows with no advantage are left out": _every_row}),
}


class Laps(TrainerCallback):
    """Each lap draws the first rollout again, with the next of `switches` applied."""

    def __init__(self, trainer: PPOTrainer, switches: list[Switch | None], steps: int) -> None:
        self.trainer, self.switches, self.steps = trainer, iter(switches), steps
        self.stack, self.seconds, self.started = ExitStack(), list[float](), time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **_kwargs: Any) -> None:
        if state.global_step % self.steps == 0:
            self.seconds.append(time.perf_counter() - self.started)
            self.stack.close()
            if switch := next(self.switches, None):
                self.stack.enter_context(switch(self.trainer))
            self.trainer._source.draws, self.trainer.policy.checks.run_if_due = 0, lambda *_, **__: True
            self.started = time.perf_counter()


def main(laps: int, only: list[str]) -> None:
    for name in only or CASES:
        case, settings, switches = CASES[name]
        case, settings, order = with_its_model(case), dict(settings), [None, *switches.values()] * laps + [None]
        model = model_of(case["model"]) if "num_layers_unfrozen" in settings else None
        reward = settings.pop("reward", arbitrary_scores)
        settings |= {"learning_rate": 0, "log_level": "error", "output_dir": (folder := TemporaryDirectory()).name}
        trainer = trainer_for("ours", case, len(order) + 1, [], reward, None, model, **settings)
        trainer._needs_kl = lambda: False
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(watch := Laps(trainer, order, case.get("updates", 1)))
        with folder:
            trainer.train()
        with_all, *without = (median(watch.seconds[1:][i :: len(switches) + 1]) for i in range(len(switches) + 1))
        print(f"\n{name}: {with_all:.1f} s a lap with all of them. Without")
        for path, seconds in zip(switches, without, strict=True):
            print(f"  {path:40}{seconds:6.1f} s {seconds / with_all - 1:+6.0%}", flush=True)
