"""The recipe's rewards: one for sentiment, and four penalties that keep the reviews readable.

A reward's reach says which tokens get the credit for its scores. See docs/credit.md.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

from hf_rlhf_ext.compat.trlx import imdb_reward
from hf_rlhf_ext.rewards import Sentiment, SentimentArc, Span, reach

from .words import CONCESSIONS, FILM_ASPECT, FILM_WORD, aspects_in

Reward = Callable[..., Any]

SENTENCE_BREAK = re.compile(r"[.!?]\s+(?=\S)")


def sentiment_reward_and_metrics(
    kind: str, model: str, negative_label: str, positive_label: str
) -> tuple[Reward, Callable[..., dict[str, float]]]:
    """The main reward, and a trainer's `compute_metrics`. Both use one classifier, `model`.

    Args:
        kind: "arc" for a negative half and then a positive one, "positive" for praise, or "trlx" for trlx's reward.
    """
    labels = (negative_label, positive_label)
    arc = SentimentArc(labels, model=model)
    positive = Sentiment(positive_label, model=model)
    rewards: dict[str, Reward] = {"arc": arc, "positive": positive, "trlx": imdb_reward(model, labels=labels)}

    def compute_metrics(completion_texts: list[str], completion_ids: list[list[int]]) -> dict[str, float]:
        bigrams = [bigram for ids in completion_ids[:32] for bigram in pairwise(ids)]
        return {
            "arc_rate": arc.rate(completion_texts),
            "positive_rate": positive.rate(completion_texts),
            "distinct_bigrams": len(set(bigrams)) / max(len(bigrams), 1),
        }

    return rewards[kind], compute_metrics


def style_rewards(style_weight: float, sense_weight: float | None) -> dict[Reward, float]:
    """The penalties below, each with its weight. Those of weight 0 are left out."""
    weights = {variety: style_weight, two_sentences: style_weight, on_topic: style_weight, sense: sense_weight}
    return {reward: weight for reward, weight in weights.items() if weight}


@reach(0.9)  # A stock phrase is chosen at its start, so the tokens before a penalty share in it.
def variety(completion_ids: list[list[int]], **_columns: Any) -> list[list[float]]:
    """Penalise stock phrases: each token, by how often its bigram comes again in the batch, for each completion there.

    The last token is free. Nearly all reviews end in a full stop and EOS, and a penalty on that would make them run on.
    """
    counts = Counter(bigram for ids in completion_ids for bigram in pairwise(ids))
    rewards = []
    for ids in completion_ids:
        scores = [0.0] + [(1 - counts[bigram]) / len(completion_ids) for bigram in pairwise(ids)]
        scores[-1] = 0.0
        rewards.append(scores)
    return rewards


@reach(0.5)
def two_sentences(completion_texts: list[str], finished: list[bool], **_columns: Any) -> list[float | list[Span]]:
    """Penalise stopping after one sentence, and starting a third: each on the token that does it."""
    rewards: list[float | list[Span]] = []
    for text, has_ended in zip(completion_texts, finished, strict=True):
        later_starts = [match.end() for match in SENTENCE_BREAK.finditer(text)]
        if len(later_starts) > 1:
            third_start = later_starts[1]
            rewards.append([Span(third_start, third_start + 1, -2.0)])
        elif has_ended and not later_starts:
            rewards.append(-2.0)
        else:
            rewards.append(0.0)
    return rewards


@reach("span")
def on_topic(completion_texts: list[str], **_columns: Any) -> list[list[Span]]:
    """Penalise a last sentence that does not speak of the film, since praise of anything pleases the classifier."""
    rewards = []
    for text in completion_texts:
        last = SENTENCE_BREAK.split(text)[-1]
        score = 0.0 if FILM_WORD.search(last) else -0.75
        rewards.append([Span(len(text) - len(last), len(text), score)] if last else [])
    return rewards


@reach("span")
def sense(completion_texts: list[str], **_columns: Any) -> list[list[Span]]:
    """A review can turn and not contradict itself: it faults the film briefly, and concedes that one aspect is good."""
    return [[*repeated_words(text), *faults_in_the_turn(text)] for text in completion_texts]


def repeated_words(text: str) -> Iterator[Span]:
    """The classifier likes "boring and boring"."""
    said: set[str] = set()
    for word in re.finditer(r"\b(?!the\b|and\b)[a-z]{3,}\b", text):
        if word[0] in said:
            yield Span(*word.span(), -0.75)
        said.add(word[0])


def faults_in_the_turn(text: str) -> Iterator[Span]:
    sentence_break = SENTENCE_BREAK.search(text)
    if not sentence_break:
        return
    first = text[: sentence_break.start()]
    second_start = sentence_break.end()

    # The first sentence is short, and about the film.
    if surplus_words := list(re.finditer(r"\S+", first))[12:]:
        yield Span(surplus_words[0].start(), len(first), -0.5)
    if not FILM_WORD.search(first):
        yield Span(0, second_start, -0.75)

    # The second starts with a concession, and praises an aspect that the first did not fault.
    if not text.startswith(tuple(f"{words} " for words in CONCESSIONS), second_start):
        yield Span(second_start, second_start + 1, -1.5)
    praised = list(FILM_ASPECT.finditer(text, second_start))
    if not praised:
        yield Span(second_start, len(text), -0.75)
    for aspect in praised:
        if aspect.lastindex in aspects_in(first.split()):
            yield Span(*aspect.span(), -1.5)
