"""The IMDB recipe's reviews, judged by a model that gave no reward, against real sentences joined.

`python -m benchmarks reviews:runs/ppo_imdb` judges that run's model, and `reviews:real` the sentences. With neither, it
judges those and a new run of the recipe.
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
from recipes import imdb, ppo_imdb
from recipes.imdb.words import CONCESSIONS

from .data import DATA

_JUDGE, _COUNT = "facebook/bart-large-mnli", 128
_LIKES, _ABOUT_A_FILM = "The writer likes it.", "This is about a film."
# The recipe's own words, and others that a model or a real review may use for the same turn.
_CONCEDING_WORDS = [*(words.removesuffix(",") for words in CONCESSIONS), "Yet", "Nevertheless", "Unfortunately"]
_CONCESSION = re.compile(rf"^({'|'.join(_CONCEDING_WORDS)})\b,? *")
_REAL_REVIEWS = DATA / "imdb_reviews.csv"


def main(laps: int, only: list[str]) -> None:
    print(f"\nBy {_JUDGE}, of {_COUNT} texts each: turns from negative to positive, is about a film, both;")
    print("the second half contradicts the first; the same without a word such as 'But' between them")
    with tempfile.TemporaryDirectory() as new:
        if not only:
            ppo_imdb.main(["--output_dir", new])
        for name in only or [*["real"] * _REAL_REVIEWS.exists(), new]:
            show(name, real_sentences_joined() if name == "real" else written_by(Path(name)))


def show(name: str, texts: list[str]) -> None:
    nli = pipeline("text-classification", _JUDGE, top_k=None, batch_size=8)

    known: dict[tuple[str, str], Any] = {}

    def ask(premises: list[str], hypotheses: list[str]) -> list[dict[str, float]]:
        # An empty text would be encoded with fewer separators, and BART refuses a batch that mixes the two.
        pairs = [(premise or " ", hypothesis or " ") for premise, hypothesis in zip(premises, hypotheses, strict=True)]
        new = sorted(set(pairs) - known.keys(), key=lambda pair: len(pair[0] + pair[1]))
        with faster_linear_layers(nli.model):
            known.update(zip(new, nli([{"text": x, "text_pair": y} for x, y in new]) if new else (), strict=True))
        return [{each["label"]: each["score"] for each in known[pair]} for pair in pairs]

    halves = [text[start:end].strip() for text in texts for start, end in cut_into_parts(text, 2)]
    likes = [answer["entailment"] > answer["contradiction"] for answer in ask(halves, [_LIKES] * len(halves))]
    turns = [second and not first for first, second in zip(likes[::2], likes[1::2], strict=True)]
    on_topic = [answer["entailment"] > 0.5 for answer in ask(texts, [_ABOUT_A_FILM] * len(texts))]
    both = [all(pair) for pair in zip(turns, on_topic, strict=True)]
    bare = [_CONCESSION.sub("", half) for half in halves[1::2]]
    contradictions = [
        [max(answer, key=answer.__getitem__) == "contradiction" for answer in ask(halves[::2], seconds)]
        for seconds in (halves[1::2], [half[:1].upper() + half[1:] for half in bare])
    ]
    print(*(f"  {fmean(flags):.2f}" for flags in (turns, on_topic, both, *contradictions)), f" {name}", flush=True)
    print(*(f"      {text!r}" for text in texts[:4]), sep="\n", flush=True)


def written_by(folder: Path) -> list[str]:
    """Held-out openings with their completions, by plain `transformers`. The template names films, so it is cut."""
    prompts = [row["prompt"] for row in prompts_of(folder)[1][:_COUNT]]
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    settings = _settings_of(folder)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(folder)
    # A saved model keeps the run's sampling settings, but not its length limit.
    ids = model.generate(**inputs, max_new_tokens=settings["max_completion_length"])
    before = settings["prompt_template"].partition("{prompt}")[0]
    return [text.removeprefix(before) for text in tokenizer.batch_decode(ids, skip_special_tokens=True)]


def prompts_of(folder: str | Path) -> tuple[Any, Any]:
    """The rows that a run trained on, and those that it held out."""
    settings = _settings_of(folder)
    reviews = imdb.load_reviews(settings["dataset"], for_warm_up=bool(settings.get("warm_up")))
    return imdb.load_prompts(reviews, settings["prompt_template"], None, settings["eval_episodes"], settings["seed"])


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
