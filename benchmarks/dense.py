"""`Dense(function, by="word")` against the same function's single number, by GRPO on distilgpt2.

All sides aim at one objective, the reward less the KL's price, and each side's rate is tuned for it on another seed.
Held-out completions are then read by measures that gave no reward.
"""

import logging
import re
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from statistics import fmean
from typing import Any

from transformers import PrinterCallback

from hf_rlhf_ext import PPOConfig, PPOTrainer
from hf_rlhf_ext.rewards import Dense, Sentiment
from recipes import imdb, ppo_imdb
from recipes.imdb.data import BUILT_IN_OPENINGS

from .harness import installed_apart

_SETTINGS = {
    "total_episodes": 192,
    "advantage_estimator": "grpo",
    "scale_rewards": "none",  # so that the KL has one price on all sides
    "num_generations": 4,
    "num_generations_eval": 1,
    "num_rollouts": 16,
    "per_device_train_batch_size": 16,
    "num_ppo_epochs": 1,
    "num_layers_unfrozen": 2,
    "max_completion_length": 16,
    "lr_scheduler_type": "constant",
    "logging_strategy": "no",
    "save_strategy": "no",
    "disable_tqdm": True,
    "log_level": "error",
}
_FIRST_RATE, _TUNING_SEED, _HELD_OUT = 4e-4, 100, 96
_SIDES = {"one number": None, "Dense, all": "all", "Dense, part": "part"}


def rules(completion_texts: list[str]) -> list[float]:
    """No comma, no "the", and no capital letter."""
    return [-len(re.findall(r",|\bthe\b|[A-Z]", text)) for text in completion_texts]


def main(laps: int, only: list[str]) -> None:
    """`laps` is the number of seeds."""
    logging.getLogger("hf_rlhf_ext").setLevel(logging.ERROR)
    for task in only or ["sentiment", "rules"]:
        print(f"\n{task}: held-out figures after {_SETTINGS['total_episodes']} episodes")
        _show("untrained", [_run(task, None, 0.0, seed) for seed in range(laps)])
        for side, reach in _SIDES.items():
            tried = _tuned(task, reach)
            rate = max(tried, key=tried.__getitem__)
            print(f"  {side}: rate {rate}, of { ({rate: round(found, 2) for rate, found in tried.items()}) }")
            _show(side, [_run(task, reach, rate, seed) for seed in range(laps)])


def _tuned(task: str, reach: str | None) -> dict[float, float]:
    """The objective at each rate. The grid grows, by factors of 2.5, until its best rate lies inside it."""
    tried, rates = dict[float, float](), [_FIRST_RATE, 2.5 * _FIRST_RATE]
    while rates:
        tried |= {rate: _run(task, reach, rate, _TUNING_SEED)["objective"] for rate in rates}
        best = max(tried, key=tried.__getitem__)
        rates = [best * 2.5] if best == max(tried) else [best / 2.5] if best == min(tried) else []
    return tried


def _show(side: str, runs: list[dict[str, Any]]) -> None:
    figures = {name: [run[name] for run in runs] for name in runs[0] if name != "samples"}
    print(f"  {side}:", *(f"{name} {fmean(x):.2f} ({min(x):.2f} to {max(x):.2f});" for name, x in figures.items()))
    print(*(f"      {text!r}" for text in runs[0]["samples"]), sep="\n", flush=True)


def _run(task: str, reach: str | None, rate: float, seed: int) -> dict[str, Any]:
    function, passes, kl_coef = (Sentiment(), _is_praise(), 0.3) if task == "sentiment" else (rules, _keeps_rules, 0.1)
    openings = imdb.load_reviews([str(BUILT_IN_OPENINGS)], for_warm_up=False)
    rows, held_out = imdb.load_prompts(openings, ppo_imdb.Arguments.prompt_template, None, _HELD_OUT, seed)
    with tempfile.TemporaryDirectory() as folder:
        config = PPOConfig(folder, seed=seed, learning_rate=rate, kl_coef=kl_coef, reward_reach=[reach], **_SETTINGS)
        trainer = PPOTrainer(
            ppo_imdb.Arguments.model_name_or_path, Dense(function, "word") if reach else function, config, rows
        )
        trainer.remove_callback(PrinterCallback)
        started = time.perf_counter()
        if rate:
            trainer.train()
        seconds, trainer.reward_manager.functions = time.perf_counter() - started, [function]  # the same totals, sooner
        metrics, episodes = trainer.sample(held_out)
    texts = [episode.completion for episode in episodes]
    bigrams = [pair for episode in episodes[:32] for pair in pairwise(episode.tokens)]
    return {
        "objective": metrics["reward"] - kl_coef * metrics["kl"],
        "reward": metrics["reward"],
        "kl": metrics["kl"],
        "passed": fmean(map(passes, texts)),
        "distinct bigrams": len(set(bigrams)) / len(bigrams),
        "seconds": seconds,
        "samples": texts[:3],
    }


def _keeps_rules(text: str) -> bool:
    return rules([text]) == [0] and len(set(text.split())) >= 5


def _is_praise() -> Callable[[str], bool]:
    """By VADER (Hutto and Gilbert, 2014), a lexicon, with its authors' threshold."""
    sys.path.append(str(installed_apart("vaderSentiment==3.3.2")))
    from vaderSentiment.vaderSentiment import SentimentIntensityAnalyzer

    lexicon = SentimentIntensityAnalyzer()
    return lambda text: lexicon.polarity_scores(text)["compound"] >= 0.05
