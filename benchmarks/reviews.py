"""The main job's reviews, judged by a model that gave no reward, against real sentences joined.

`python -m benchmarks reviews:runs/ppo_imdb` judges that run's model. With no folder, it runs the recipe first.
"""

import csv
import json
import random
import re
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from hf_rlhf_ext.models.linear import faster_linear_layers
from hf_rlhf_ext.rewards import Sentiment
from hf_rlhf_ext.rewards.sentiment import cut_into_parts
from recipes import ppo_imdb

from .harness import DATA

_JUDGE, _COUNT = "facebook/bart-large-mnli", 128
_LIKES, _ABOUT_A_FILM = "The writer likes it.", "This is about a film."
_REAL_REVIEWS = DATA / "imdb_reviews.csv"


def main(laps: int, only: list[str]) -> None:
    print(f"\nBy {_JUDGE}, of {_COUNT} texts each: turns from negative to positive, is about a film, both")
    if _REAL_REVIEWS.exists():
        show("real sentences joined", real_sentences_joined())
    with tempfile.TemporaryDirectory() as new:
        if not only:
            ppo_imdb.main(["--output_dir", new])
        for folder in only or [new]:
            show(folder, written_by(Path(folder)))


def show(name: str, texts: list[str]) -> None:
    nli = pipeline("text-classification", _JUDGE, top_k=None, batch_size=8)

    def ask(premises: list[str], hypothesis: str) -> list[dict[str, float]]:
        order = sorted(set(premises), key=len)
        with faster_linear_layers(nli.model):
            answers = dict(zip(order, nli([{"text": text, "text_pair": hypothesis} for text in order]), strict=True))
        return [{each["label"]: each["score"] for each in answers[text]} for text in premises]

    halves = [text[start:end].strip() for text in texts for start, end in cut_into_parts(text, 2)]
    likes = [answer["entailment"] > answer["contradiction"] for answer in ask(halves, _LIKES)]
    turns = [second and not first for first, second in zip(likes[::2], likes[1::2], strict=True)]
    on_topic = [answer["entailment"] > 0.5 for answer in ask(texts, _ABOUT_A_FILM)]
    both = [all(pair) for pair in zip(turns, on_topic, strict=True)]
    print(f"  {fmean(turns):.2f}  {fmean(on_topic):.2f}  {fmean(both):.2f}  {name}", flush=True)


def written_by(folder: Path) -> list[str]:
    """Held-out openings with their completions, by plain `transformers`. The template names films, so it is cut."""
    prompts = [row["prompt"] for row in prompts_of(folder)[1][:_COUNT]]
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    torch.manual_seed(0)
    ids = AutoModelForCausalLM.from_pretrained(folder).generate(**tokenizer(prompts, padding=True, return_tensors="pt"))
    before = _settings_of(folder)["prompt_template"].partition("{prompt}")[0]
    return [text.removeprefix(before) for text in tokenizer.batch_decode(ids, skip_special_tokens=True)]


def prompts_of(folder: str | Path) -> tuple[Any, Any]:
    """The rows that a run trained on, and those that it held out."""
    settings, names = _settings_of(folder), ("dataset", "prompt_template", "eval_episodes", "warm_up")
    return ppo_imdb.load_prompts(ppo_imdb.Arguments(**{name: settings.get(name) for name in names}), settings["seed"])


def _settings_of(folder: str | Path) -> dict[str, Any]:
    return json.loads(Path(folder, "summary.json").read_text())["settings"]


def real_sentences_joined() -> list[str]:
    """One from a negative review and one from a positive, each of which the reward's own judge is sure of."""
    with _REAL_REVIEWS.open(encoding="utf-8") as file:
        reviews = list(csv.DictReader(file))
    sides = []
    for label in ("negative", "positive"):
        text = " ".join(row["review"].replace("<br />", " ") for row in reviews if row["sentiment"] == label)
        sentences = [sentence for sentence in re.split(r"(?<=[.!?])\s+", text) if 6 <= len(sentence.split()) <= 20]
        drawn = random.Random(0).sample(sentences, 3 * _COUNT)
        scores = Sentiment(label)(completion_texts=drawn)
        sides.append([sentence for sentence, score in zip(drawn, scores, strict=True) if score > 4][:_COUNT])
    return [" ".join(pair) for pair in zip(*sides, strict=True)]
