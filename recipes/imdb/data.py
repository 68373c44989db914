"""The recipe's reviews, the prompts that are cut from them, and the rows of its warm-up."""

import os
import random
import re
import sys
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from hf_rlhf_ext import load_rows

from .words import CONCESSIONS, FILM_WORD, aspects_in

Rows = list[dict[str, str]]

BUILT_IN_OPENINGS = Path(__file__).parents[1] / "samples" / "review_openings.txt"  # model-written
BUILT_IN_REVIEWS = BUILT_IN_OPENINGS.with_name("reviews.txt")  # model-written
OPENING_WORDS = 4
LEAST_WARM_UP_ROWS = 100
MOST_WARM_UP_ROWS = 800


def load_reviews(sources: Any, *, for_warm_up: bool) -> list[str]:
    """The reviews in `sources`. With none, IMDB's from the Hub, or the built-in ones if the Hub can't be reached."""
    try:
        return read_texts(sources or "stanfordnlp/imdb")
    except OSError:
        if sources:
            raise
        tell("stanfordnlp/imdb can't be reached, so the built-in review openings are used.")
        return read_texts([BUILT_IN_OPENINGS, BUILT_IN_REVIEWS] if for_warm_up else BUILT_IN_OPENINGS)


def load_prompts(
    reviews: list[str], template: str, eval_prompts: list[str] | None, eval_episodes: int, seed: int
) -> tuple[Rows, Rows]:
    """Make a prompt of each review's first words.

    Args:
        template: Text with `{prompt}` in it.
        eval_prompts: The openings to evaluate on, or one file of them. By default, up to a fifth are held out.
        eval_episodes: The evaluation prompts are repeated until there are this many.

    Returns:
        Training rows and evaluation rows that share no opening.
    """
    openings = [" ".join(review.split()[:OPENING_WORDS]) for review in reviews]
    if not eval_prompts:
        distinct = list(dict.fromkeys(openings))
        held_out = random.Random(seed).sample(distinct, min(eval_episodes, max(len(distinct) // 5, 1)))
    elif len(eval_prompts) == 1 and re.search(r"\.(txt|csv|tsv|jsonl?|parquet|gz)$", eval_prompts[0], re.IGNORECASE):
        held_out = read_texts(eval_prompts[0])
    else:
        held_out = eval_prompts

    unseen = set(held_out)
    train = [opening for opening in openings if opening not in unseen]
    if not train:
        raise ValueError("No opening is left to train on: the reviews must start in at least two different ways.")
    evaluation = islice(cycle(held_out), max(eval_episodes, len(held_out)))
    train_rows = [{"prompt": template.replace("{prompt}", opening)} for opening in train]
    eval_rows = [{"prompt": template.replace("{prompt}", opening)} for opening in evaluation]
    return train_rows, eval_rows


def warm_up_rows(reviews: list[str], template: str, eval_rows: Rows, seed: int) -> Rows:
    """A sample of `short_reviews`, to which the built-in reviews are added if `reviews` give too few."""
    rows = short_reviews(reviews, template, eval_rows)
    if len(rows) < LEAST_WARM_UP_ROWS:
        tell(f"The data gives {len(rows)} rows to warm up on, so the built-in reviews are added.")
        rows += short_reviews(read_texts(BUILT_IN_REVIEWS), template, eval_rows)
    return random.Random(seed).sample(rows, min(len(rows), MOST_WARM_UP_ROWS))


def short_reviews(reviews: list[str], template: str, eval_rows: Rows) -> Rows:
    """Reviews of two short sentences, as `prompt` and `completion`. None starts with a held-out opening."""
    unseen = {row["prompt"] for row in eval_rows}
    rows = []
    for first, second in conceding_pairs(reviews):
        prompt = template.replace("{prompt}", " ".join(first[:OPENING_WORDS]))
        if len(first) >= 2 * OPENING_WORDS and prompt not in unseen:
            rows.append({"prompt": prompt, "completion": " " + " ".join([*first[OPENING_WORDS:], *second])})
    return rows


def conceding_pairs(reviews: list[str]) -> list[tuple[list[str], list[str]]]:
    """Pair each short sentence with one that starts like "But the music", about another aspect of a film.

    The sentiments of the two are left to chance, so the warm-up teaches the form and not the turn.
    """
    sentences = [words for review in reviews for words in film_sentences(review)]
    # The built-in reviews add more second sentences, since the model would learn a small set by heart.
    built_in = [words for review in read_texts(BUILT_IN_REVIEWS) for words in film_sentences(review)]
    endings = sorted(
        {
            tuple(words[1:])
            for words in sentences + built_in
            if words[0] == "The" and len(words) <= 12 and aspects_in(words[:3])
        }
    )
    rng = random.Random(0)
    pairs = []
    for first in sentences:
        if len(first) <= 14:
            second = [rng.choice(CONCESSIONS), "the", *rng.choice(endings)]
            if not aspects_in(first) & aspects_in(second):
                pairs.append((first, second))
    return pairs


def film_sentences(review: str) -> list[list[str]]:
    """The words of each short, plain sentence that speaks of the film."""
    sentences = re.split(r"(?<=[.!?])\s+(?=[A-Z])", " ".join(review.replace("<br />", " ").split()))
    plain = [text for text in sentences if re.fullmatch(r"[A-Z][\w ,'-]+[.!]", text) and FILM_WORD.search(text)]
    return [text.split() for text in plain if 5 <= len(text.split()) <= 16]


def read_texts(sources: Any) -> list[str]:
    rows = load_rows(sources, kind="sft", as_chat=False)
    if "text" not in rows.column_names or None in (texts := list(rows["text"])):
        raise ValueError(f"{sources} should hold reviews as plain text, but has {', '.join(rows.column_names)}.")
    return texts


def tell(notice: str) -> None:
    """Print a notice once, however many processes run."""
    if os.environ.get("RANK", "0") == "0":
        print(notice, file=sys.stderr)
