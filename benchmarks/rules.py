"""The race on three of IFEval's rules: episodes and seconds to a held-out score, with and without dense credit.

Our sides are `GRPOTrainer` with TRL's import changed, and differ in their reward alone. `rules:span,total` picks sides,
and `rules:span,0.0002` also gives the learning rate, which is otherwise tuned.
Each run is kept in `runs/rules/`, and is not made again; `hf-rlhf-ext report runs/rules/race/*` plots them.
"""

import random
import re
import time
from functools import cache
from itertools import count, islice
from pathlib import Path
from statistics import fmean
from typing import Any

import trl
from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback

import hf_rlhf_ext
from hf_rlhf_ext import PPOConfig, PPOTrainer
from hf_rlhf_ext.reports.runs import Report, read_report
from hf_rlhf_ext.rewards import InstructionRules, Span, reach
from recipes.instructions import PARTS, own_row

from .harness import shared_settings
from .models import SMOLLM2, model_of, tokenizer_of

RULES = ("punctuation:no_comma", "change_case:english_lowercase", "keywords:forbidden_words")
SIDES, FIRST_RATE = ("span", "total", "share", "shuffled", "trl"), 1e-4
TOKENS, BLOCKS, ROLLOUT, BETA = 20, 8, 32, 0.05
TARGET, MOST_KL, FEWEST_WORDS = 0.55, 10.0, 5
TUNING_SEED, TUNING_EPISODES, MOST_EPISODES, EPISODES_BETWEEN_LOOKS = 100, 256, 640, 64
FOLDER, _SHOWN = Path("runs", "rules"), ("held_out_rate", "distinct_words", "kl")


def main(laps: int, only: list[str]) -> None:
    """`laps` is the number of seeds."""
    print(f"\nTo a held-out score of {TARGET} at a KL of {MOST_KL:g} or less; seconds are the processor's, in training")
    print(f"  untrained: {_line(untrained())}", flush=True)
    given_rates = [float(word) for word in only if word not in SIDES]
    for side in [word for word in only if word in SIDES] or SIDES:
        like = max(("total", "share"), key=lambda name: tuned(name)[1]) if side == "trl" else side
        rate = given_rates[0] if given_rates else tuned(like)[0]
        for seed in range(1 if side == "trl" else laps):
            history = run(FOLDER / "race" / f"{side}-{seed}", side, like, rate, seed, MOST_EPISODES)
            print(f"  {side:9}rate {rate:g}, seed {seed}: {_line(history[-1])}", flush=True)


@cache
def tuned(side: str) -> tuple[float, float]:
    """The best rate within the KL, and its score. Rates are halved or doubled until the best is at neither end."""

    def score(rate: float) -> float:
        last = run(FOLDER / "tuning" / f"{side}-{rate:g}", side, side, rate, TUNING_SEED, TUNING_EPISODES)[-1]
        print(f"    tuning {side} at {rate:g}: {_line(last)}", flush=True)
        return last["held_out_rate"] - (last["kl"] > MOST_KL)

    scores = {rate: score(rate) for rate in (FIRST_RATE, 2 * FIRST_RATE)}
    while (best := max(scores, key=scores.__getitem__)) in (min(scores), max(scores)) and len(scores) < 4:
        further = best / 2 if best == min(scores) else best * 2
        scores[further] = score(further)
    return best, scores[best]


def _line(entry: dict[str, float]) -> str:
    return (
        f"{entry['episodes']} episodes, {entry['seconds']:.0f} s: {entry['held_out_rate']:.2f} at KL {entry['kl']:.1f},"
        f" {entry['distinct_words']:.1f} distinct words{'' if _has_reached(entry) else ' (not reached)'}"
    )


def _has_reached(entry: dict[str, float]) -> bool:
    return entry["held_out_rate"] >= TARGET and entry["kl"] <= MOST_KL


def rows_of(number: int, held_out: bool) -> list[dict[str, Any]]:
    """Each has all three rules."""
    rows = (own_row(seed, held_out, {name: PARTS["rules"][name] for name in RULES}) for seed in count())
    return list(islice((row for row in rows if len(row["kwargs"]) == len(RULES)), number))


def reward_of(kind: str) -> Any:
    rules = InstructionRules()

    @reach("span")
    def shuffled(completion_texts: list[str], **arguments: Any) -> list[list[Span]]:
        """The placebo: each score lies on a word that was drawn at random."""
        words = ([word.span() for word in re.finditer(r"\w+|[^\w\s]", text)] or [(0, 0)] for text in completion_texts)
        scored = zip(rules(completion_texts=completion_texts, **arguments), words, strict=True)
        return [[Span(*random.choice(places), span.score) for span in spans or ()] for spans, places in scored]

    return {"span": rules, "total": rules.scalar(), "share": rules.share_kept, "shuffled": shuffled}[kind]


def held_out_score(completion_texts: list[str], **arguments: Any) -> dict[str, float]:
    """The share of rules kept. An answer with next to no words keeps none."""
    words = [len(set(re.findall(r"[^\W\d_]{2,}", text.lower()))) for text in completion_texts]
    shares = InstructionRules().share_kept(completion_texts=completion_texts, **arguments)
    kept = (share * (own >= FEWEST_WORDS) for share, own in zip(shares, words, strict=True))
    return {"held_out_rate": fmean(kept), "distinct_words": fmean(words)}


class Looks(TrainerCallback):
    """Stops the clock, and samples the held-out prompts in the same way whichever trainer has the model."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        args = PPOConfig(**shared_settings(), max_steps=1, max_completion_length=TOKENS, num_layers_unfrozen=BLOCKS)
        args.advantage_estimator, rows = "rloo", rows_of(48, held_out=True)
        self.judge = PPOTrainer(model, reward_of("share"), args, rows, rows, tokenizer, compute_metrics=held_out_score)
        self.history: list[dict[str, float]] = []
        self.seconds = self.started = 0.0

    def on_train_begin(self, *_args: Any, **_kwargs: Any) -> None:
        self.started = time.process_time()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_kwargs: Any) -> None:
        if "loss" not in logs:
            return
        lap, result = time.process_time() - self.started, self.judge.sample()
        episodes, self.seconds = state.global_step * args.per_device_train_batch_size, self.seconds + lap
        entry = {"step": state.global_step, "episodes": episodes, "seconds": self.seconds, "loss": logs["loss"]}
        entry |= {name: result.metrics[name] for name in _SHOWN}
        self.history.append(
            entry | {"episodes_per_second": args.logging_steps * args.per_device_train_batch_size / lap}
        )
        self.last, control.should_training_stop = result, control.should_training_stop or _has_reached(entry)
        self.started = time.process_time()


@cache
def untrained() -> dict[str, float]:
    metrics = Looks(model_of(SMOLLM2), tokenizer_of(SMOLLM2)).judge.sample().metrics
    return {"step": 0, "episodes": 0, "seconds": 0} | {name: metrics[name] for name in _SHOWN}


def run(folder: Path, side: str, reward: str, rate: float, seed: int, episodes: int) -> list[dict[str, float]]:
    if (folder / "report.json").exists():
        return list(read_report(folder).history)
    folder.mkdir(parents=True, exist_ok=True)
    model, tokenizer, library = model_of(SMOLLM2), tokenizer_of(SMOLLM2), trl if side == "trl" else hf_rlhf_ext
    looks, batch = Looks(model, tokenizer), ROLLOUT // 2  # which freezes all but the top blocks
    settings = {"learning_rate": rate, "lr_scheduler_type": "constant", "beta": BETA, "seed": seed}
    settings |= {"num_generations": 8, "generation_batch_size": ROLLOUT, "per_device_train_batch_size": batch}
    settings |= {"max_completion_length": TOKENS, "max_steps": episodes // batch}
    settings["logging_steps"] = (episodes if seed == TUNING_SEED else EPISODES_BETWEEN_LOOKS) // batch
    args, rows = (
        library.GRPOConfig(**shared_settings() | settings | {"output_dir": str(FOLDER / "unfinished" / folder.name)}),
        rows_of(256, False),
    )
    trainer = library.GRPOTrainer(
        model, reward_of(reward), args, Dataset.from_list(rows), None, tokenizer, None, [looks]
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    history = [untrained(), *looks.history]
    Report(folder.name, history, {"After": looks.last}, {"side": side, "learning_rate": rate}).save(folder)
    return history
