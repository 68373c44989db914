"""Teach a language model to write movie reviews that start negative and end positive. See docs/imdb.md."""

import os
import random
import re
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import cycle, islice, pairwise
from pathlib import Path
from typing import Any

from hf_rlhf_ext import PPOConfig, PPOTrainer, load_rows
from hf_rlhf_ext.compat.trlx import imdb_reward
from hf_rlhf_ext.rewards import Sentiment, SentimentArc, Span, reach
from hf_rlhf_ext.scripting import RecipeArguments, parse_arguments, run, train_and_save, warm_up, write_results

Rows = list[dict[str, str]]

DEFAULTS: dict[str, Any] = {  # docs/imdb.md gives the reasons
    "total_episodes": 4096,
    "num_rollouts": 32,
    "per_device_train_batch_size": 16,
    "num_ppo_epochs": 1,
    "num_layers_unfrozen": 5,
    "train_attention_only": True,
    "max_completion_length": 16,
    "temperature": 0.7,
    "learning_rate": 6e-4,
    "warmup_steps": 4,
    "adam_beta1": 0.8,
    "kl_coef": 0.25,
    "kl_target": 20.0,
    "kl_horizon": 900,
    "cliprange_reward": 6.0,
    "center_rewards": True,
    "lam": 0.9,
    "cliprange_value": 10.0,
    "logging_steps": 8,
    "save_steps": 64,
    "save_total_limit": 1,
}
WITH_WARM_UP = {
    "total_episodes": 3072,
    "max_completion_length": 36,
    "temperature": 0.8,
    "missing_eos_penalty": 4.0,
    "cliprange_reward": 4.0,
    "learning_rate": 5e-4,
    "kl_coef": 0.17,
    "kl_target": 15.0,
    "style_weight": 2.0,
}
WITH_SENSE = {"sense_weight": 2.0, "total_episodes": 2048, "learning_rate": 4e-4, "cliprange_reward": None}
WITH_POSITIVE = {"total_episodes": 768, "kl_coef": 0.1, "kl_target": None}
WITH_LORA = {"learning_rate": 4e-3}
BUILT_IN_OPENINGS = Path(__file__).parent / "samples" / "review_openings.txt"  # model-written
BUILT_IN_REVIEWS = BUILT_IN_OPENINGS.with_name("reviews.txt")  # model-written
SENTENCE_BREAK = re.compile(r"[.!?]\s+(?=\S)")
FILM_WORD = re.compile(
    r"\b(movie|film|acting|actor|actress|cast|plot|script|story|scene|director|character|performance|ending|dialogue"
    r"|sequel|comedy|cinema)s?\b"
)
CONCESSIONS = ("But", "Still,", "However,", "That said,", "Even so,", "Fortunately,")
FILM_PART = re.compile(
    r"\b(?:(acting|actor|actress|actresse|cast|performance)|(plot|script|story|dialogue|writing)|(character)|(ending)"
    r"|(cinematography|photography|visual|effect|scene|scenery)|(music|score|soundtrack|song)|(director|direction))s?\b"
)


@dataclass
class Arguments(RecipeArguments):
    reward: str = field(default="arc", metadata={"choices": ["arc", "positive", "trlx"], "help": "What to reward."})
    reward_model: str = field(
        default="distilbert/distilbert-base-uncased-finetuned-sst-2-english", metadata={"help": "The sentiment judge."}
    )
    negative_label: str = field(default="negative", metadata={"help": "The judge's name for negative."})
    positive_label: str = field(default="positive", metadata={"help": "The judge's name for positive."})
    prompt_template: str = field(default="Movie review: {prompt}", metadata={"help": "Text with {prompt} in it."})
    eval_prompts: list[str] | None = field(
        default=None, metadata={"help": "Openings to evaluate on, or a file of them. By default some are held out."}
    )
    eval_episodes: int = field(default=256, metadata={"help": "Completions in each evaluation."})
    warm_up: bool | None = field(
        default=None, metadata={"help": "SFT on the reviews first. By default, for the arc with the default model."}
    )
    style_weight: float = field(
        default=0.0, metadata={"help": "Of the rewards for variety, length and topic; 2 after a warm-up."}
    )
    sense_weight: float | None = field(
        default=None, metadata={"help": "Of the reward for turning to another part of the film; 2 after a warm-up."}
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reward not in ("arc", "positive", "trlx"):
            raise ValueError(f"reward is {self.reward!r}; expected arc, positive or trlx.")
        if "{prompt}" not in self.prompt_template:
            raise ValueError(f"--prompt_template is {self.prompt_template!r}; it must have {{prompt}} in it.")
        if isinstance(self.eval_prompts, str | int):
            self.eval_prompts = [str(self.eval_prompts)]
        if self.eval_prompts and len(self.eval_prompts) == 1 and self.eval_prompts[0].isdigit():
            self.eval_episodes, self.eval_prompts = int(self.eval_prompts[0]), None
        if self.eval_episodes < 1:
            raise ValueError(f"--eval_episodes is {self.eval_episodes}; it must be 1 or more.")


def defaults_for(given: Any) -> dict[str, Any]:
    is_main_job = given.reward == "arc" and given.model_name_or_path == Arguments.model_name_or_path
    warms_up = is_main_job if given.warm_up is None else given.warm_up
    return {
        "warm_up": warms_up,
        **(WITH_WARM_UP if warms_up else {}),
        **(WITH_SENSE if warms_up and given.sense_weight != 0 else {}),
        **(WITH_POSITIVE if given.reward == "positive" else {}),
        **(WITH_LORA if given.use_peft else {}),
    }


def read_texts(sources: Any) -> list[str]:
    rows = load_rows(sources, kind="sft", as_chat=False)
    if "text" not in rows.column_names or None in (texts := list(rows["text"])):
        raise ValueError(f"{sources} should hold reviews as plain text, but has {', '.join(rows.column_names)}.")
    return texts


def built_in_reviews() -> list[str]:
    return read_texts(BUILT_IN_REVIEWS)


def load_reviews(script: Arguments) -> list[str]:
    try:
        return read_texts(script.dataset or "stanfordnlp/imdb")
    except OSError:
        if script.dataset:
            raise
        if os.environ.get("RANK", "0") == "0":
            print("stanfordnlp/imdb can't be reached, so the built-in review openings are used.", file=sys.stderr)
        return read_texts([BUILT_IN_OPENINGS, BUILT_IN_REVIEWS] if script.warm_up else BUILT_IN_OPENINGS)


def load_prompts(script: Arguments, seed: int, reviews: list[str] | None = None) -> tuple[Rows, Rows]:
    """Training and evaluation rows that share no opening."""
    reviews = reviews or load_reviews(script)
    openings = [" ".join(review.split()[:4]) for review in reviews]

    if not (held_out := script.eval_prompts):
        different = list(dict.fromkeys(openings))
        held_out = random.Random(seed).sample(different, min(script.eval_episodes, max(len(different) // 5, 1)))
    elif len(held_out) == 1 and re.search(r"\.(txt|csv|tsv|jsonl?|parquet|gz)$", held_out[0], re.IGNORECASE):
        held_out = read_texts(held_out[0])
    unseen = set(held_out)
    if not (train := [opening for opening in openings if opening not in unseen]):
        raise ValueError("No opening is left to train on: the reviews must start in at least two different ways.")
    evaluation = list(islice(cycle(held_out), max(script.eval_episodes, len(held_out))))
    train_rows, eval_rows = (
        [{"prompt": script.prompt_template.replace("{prompt}", text)} for text in texts]
        for texts in (train, evaluation)
    )
    return train_rows, eval_rows


def film_sentences(review: str) -> list[list[str]]:
    """The words of each short, plain sentence that speaks of the film."""
    sentences = re.split(r"(?<=[.!?])\s+(?=[A-Z])", " ".join(review.replace("<br />", " ").split()))
    plain = [text for text in sentences if re.fullmatch(r"[A-Z][\w ,'-]+[.!]", text) and FILM_WORD.search(text)]
    return [text.split() for text in plain if 5 <= len(text.split()) <= 16]


def parts_in(words: list[str]) -> set[int | None]:
    return {part.lastindex for part in FILM_PART.finditer(" ".join(words))}


def conceding_pairs(reviews: list[str]) -> list[tuple[list[str], list[str]]]:
    """A sentence, a concession, and a sentence on another part of a film. Their sentiments are left to chance.

    The built-in reviews add second sentences, since the model learns a small set by heart.
    """
    firsts, more = ([x for text in texts for x in film_sentences(text)] for texts in (reviews, built_in_reviews()))
    seconds = sorted({tuple(x[1:]) for x in firsts + more if x[0] == "The" and len(x) <= 12 and parts_in(x[:3])})
    draw = random.Random(0)
    pairs = ((first, [draw.choice(CONCESSIONS), "the", *draw.choice(seconds)]) for first in firsts if len(first) <= 14)
    return [(first, second) for first, second in pairs if not parts_in(first) & parts_in(second)]


def short_reviews(reviews: list[str], template: str, held_out: Rows, concede: bool = False) -> Rows:
    """Two short sentences: a conceding pair, or neighbours in one review. The first four words are the prompt."""
    rows, unseen = [], {row["prompt"] for row in held_out}
    pairs = conceding_pairs(reviews) if concede else (x for text in reviews for x in pairwise(film_sentences(text)))
    for first, second in pairs:
        if len(first) >= 8 and (prompt := template.replace("{prompt}", " ".join(first[:4]))) not in unseen:
            rows.append({"prompt": prompt, "completion": " ".join(["", *first[4:], *second])})
    return rows


def warmed_up(script: Arguments, config: PPOConfig, reviews: list[str], held_out: Rows) -> RecipeArguments:
    form = (script.prompt_template, held_out, bool(script.sense_weight))
    if len(rows := short_reviews(reviews, *form)) < 100:
        if config.should_log:
            print(f"The data gives {len(rows)} rows to warm up on, so the built-in reviews are added.", file=sys.stderr)
        rows += short_reviews(built_in_reviews(), *form)
    return warm_up(script, config, random.Random(config.seed).sample(rows, min(len(rows), 800)))


@reach(0.9)  # a stock phrase is chosen at its start
def variety(completion_ids: list[list[int]], **_columns: Any) -> list[list[float]]:
    """Each token pays the share of the rollout in which it follows the same token as here, so stock phrases cost.

    The last is free: nearly all reviews end in a full stop and EOS, and a price on that would teach them to run on.
    """
    counts = Counter(pair for ids in completion_ids for pair in pairwise(ids))
    prices = ([(1 - counts[pair]) / len(completion_ids) for pair in pairwise(ids)] for ids in completion_ids)
    return [[0.0, *own][:-1] + [0.0] for own in prices]


@reach(0.5)
def two_sentences(completion_texts: list[str], finished: list[bool], **_columns: Any) -> list[float | list[Span]]:
    """Stopping after one sentence costs, and so does starting a third: each on the token that does it."""
    starts = ([match.end() for match in SENTENCE_BREAK.finditer(text)] for text in completion_texts)
    return [
        [Span(own[1], own[1] + 1, -2.0)] if len(own) > 1 else -2.0 * (ended and not own)
        for own, ended in zip(starts, finished, strict=True)
    ]


@reach("span")
def on_topic(completion_texts: list[str], **_columns: Any) -> list[list[Span]]:
    """Praise of anything would please the judge, so the last sentence must speak of the film."""
    lasts = (SENTENCE_BREAK.split(text)[-1] for text in completion_texts)
    return [
        [Span(len(text) - len(last), len(text), -0.75 * (not FILM_WORD.search(last)))] if last else []
        for text, last in zip(completion_texts, lasts, strict=True)
    ]


@reach("span")
def sense(completion_texts: list[str], **_columns: Any) -> list[list[Span]]:
    """A review can turn and not contradict itself: it faults the film briefly, and concedes that one part is good."""
    return [list(lapses(text)) for text in completion_texts]


def lapses(text: str) -> Iterator[Span]:
    said: set[str] = set()
    for word in re.finditer(r"\b(?!the\b|and\b)[a-z]{3,}\b", text):
        if word[0] in said:
            yield Span(*word.span(), -0.75)  # "boring and boring" pleases the judge
        said.add(word[0])
    if not (found := SENTENCE_BREAK.search(text)):
        return
    first, start = text[: found.start()], found.end()
    if rambling := list(re.finditer(r"\S+", first))[12:]:
        yield Span(rambling[0].start(), len(first), -0.5)
    if not FILM_WORD.search(first):
        yield Span(0, start, -0.75)
    if not text.startswith(tuple(f"{words} " for words in CONCESSIONS), start):
        yield Span(start, start + 1, -1.5)
    if not (praised := list(FILM_PART.finditer(text, start))):
        yield Span(start, len(text), -0.75)
    yield from (Span(*part.span(), -1.5) for part in praised if part.lastindex in parts_in(first.split()))


def main(argv: list[str] | None = None) -> None:
    script, config = parse_arguments(
        Arguments, PPOConfig, argv, name="ppo_imdb", defaults=DEFAULTS, defaults_for=defaults_for
    )
    if len(config.reward_weights or [1]) != 1:
        raise ValueError("This recipe has one reward, so --reward_weights takes one number.")
    reviews = load_reviews(script)
    train_rows, eval_rows = load_prompts(script, config.seed, reviews)

    labels = (script.negative_label, script.positive_label)
    arc = SentimentArc(labels, model=script.reward_model)
    positive = Sentiment(script.positive_label, model=script.reward_model)
    reward = {"arc": arc, "positive": positive, "trlx": imdb_reward(script.reward_model, labels=labels)}[script.reward]

    def measure(completion_texts: list[str], completion_ids: list[list[int]]) -> dict[str, float]:
        bigrams = [pair for ids in completion_ids[:32] for pair in zip(ids, ids[1:], strict=False)]
        return {
            "arc_rate": arc.rate(completion_texts),
            "positive_rate": positive.rate(completion_texts),
            "distinct_bigrams": len(set(bigrams)) / max(len(bigrams), 1),
        }

    weights = dict.fromkeys([variety, two_sentences, on_topic], script.style_weight) | {sense: script.sense_weight or 0}
    style = {function: weight for function, weight in weights.items() if weight}
    config.reward_weights = [*(config.reward_weights or [1.0]), *style.values()]

    start = warmed_up(script, config, reviews, eval_rows) if script.warm_up else script
    model, tokenizer = start.load_for(config)
    trainer = PPOTrainer(model, [reward, *style], config, train_rows, eval_rows, tokenizer, compute_metrics=measure)
    train_and_save(trainer, script)
    write_results(trainer, script)


if __name__ == "__main__":
    run(main)
