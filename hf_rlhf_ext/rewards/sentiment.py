"""Rewards from a sentiment classifier. Only the completion is judged: the prompt earns nothing."""

import re
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedTokenizerBase

from ..records import Model, Span
from .classifier import Classifier
from .protocol import DenseReward, model_texts

DEFAULT_JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_FEWEST_WORDS = 3
_STOPS = re.compile(r"""[.!?…]+["'”’)\]]*|[。！？]+""")
"""Each run is matched once and whole. A lookahead here would try again from every dot of a long run."""
_ABBREVIATION = re.compile(r"(?<![\w'’])(?:Mr|Mrs|Ms|Dr|Prof|St|Jr|Sr|Lt|Sgt|Capt|Vol|vs|e\.g|i\.e|[A-HJ-Z])\.$")
_WORD_END = re.compile(r"(?<=\S)(?=\s+\S)")
_WORD = re.compile(r"[\u3040-\u30ff\u4e00-\u9fff]|[^\W\d_]+(?:['’][^\W\d_]+)*")  # unspaced scripts: a character


class _Verdict(NamedTuple):
    score: float
    passed: bool


class _Judge:
    """Scores a text by the log-odds of a label, within ±`limit`.

    Probabilities saturate on neutral text, where they are noise; the log-odds still tell it from a clear opinion.
    """

    def __init__(
        self, labels: Sequence[str], model: str | Model, tokenizer: PreTrainedTokenizerBase, limit: float
    ) -> None:
        if not limit > 0:
            raise ValueError(f"max_log_odds is {limit}; it must be above 0.")
        self.classifier, self.limit = Classifier(model, tokenizer), limit
        self.labels = [self.classifier.index_of(label) for label in labels]

    def __call__(self, texts: Sequence[str], labels: Sequence[int]) -> list[_Verdict]:
        logits, wanted = self.classifier.logits(texts), torch.tensor(labels, dtype=torch.long)[:, None]
        log_odds = logits.gather(1, wanted)[:, 0] - logits.scatter(1, wanted, -torch.inf).logsumexp(1)
        scores = log_odds.clamp(-self.limit, self.limit).tolist()
        agreed = (logits.argmax(1) == wanted[:, 0]).tolist()
        return [self._guarded(*row) for row in zip(texts, scores, agreed, strict=True)]

    def _guarded(self, text: str, score: float, agreed: bool) -> _Verdict:
        """A judge has opinions on blank and repeated text too, and a policy soon finds them."""
        words = words_of(text)
        different = len(set(words))
        if different >= _FEWEST_WORDS:
            return _Verdict(score, agreed)
        if different == 0 or different < len(words):
            return _Verdict(-self.limit, False)
        # "Dull." is better than "Great." where negative is wanted, but both stay in the lowest quarter of the range.
        return _Verdict((score + self.limit) / 4 - self.limit, False)


class Sentiment:
    """Scores the whole completion for one label. Logs `<label>_rate`, the share that the judge gives that label.

    Args:
        label: One of the judge's labels, in any case.
        model: The judge: a Hub id, a folder, or a sequence-classification model.
        tokenizer: The judge's, where it is not found under the model's name.
        max_log_odds: The score is the label's log-odds, kept within plus and minus this.
    """

    def __init__(
        self,
        label: str = "positive",
        *,
        model: str | Model = DEFAULT_JUDGE,
        tokenizer: PreTrainedTokenizerBase | None = None,
        max_log_odds: float = 10.0,
    ) -> None:
        self._label = label
        self._judge = _Judge([label], model, tokenizer, max_log_odds)

    def __call__(
        self,
        *,
        completions: Sequence[Any] | None = None,
        completion_texts: Sequence[str] | None = None,
        log_metric: Callable[[str, float], None] | None = None,
        **_columns: Any,
    ) -> list[float]:
        verdicts = self._verdicts(model_texts(completions, completion_texts))
        if log_metric is not None:
            log_metric(f"{self._label.lower()}_rate", _share([verdict.passed for verdict in verdicts]))
        return [verdict.score for verdict in verdicts]

    def rate(self, texts: Sequence[str]) -> float:
        """The share of `texts` that have three different words and get the label."""
        return _share([verdict.passed for verdict in self._verdicts(texts)])

    def _verdicts(self, texts: Sequence[str]) -> list[_Verdict]:
        return self._judge(texts, self._judge.labels * len(texts))


class SentimentArc(DenseReward):
    """Cuts the completion into one part for each of `labels`, and scores each part for its label. Logs `arc_rate`.

    Cuts fall at the sentence ends nearest to equal parts, else between words. The other arguments are `Sentiment`'s.
    """

    reach = "part"

    def __init__(
        self,
        labels: Sequence[str] = ("negative", "positive"),
        *,
        model: str | Model = DEFAULT_JUDGE,
        tokenizer: PreTrainedTokenizerBase | None = None,
        max_log_odds: float = 10.0,
    ) -> None:
        if isinstance(labels, str) or not labels:
            raise ValueError(f'labels is {labels!r}; expected a list such as ["negative", "positive"].')
        self._judge = _Judge(labels, model, tokenizer, max_log_odds)

    def __call__(
        self,
        *,
        completions: Sequence[Any] | None = None,
        completion_texts: Sequence[str] | None = None,
        log_metric: Callable[[str, float], None] | None = None,
        **_columns: Any,
    ) -> list[list[Span]]:
        spans, passed = self._judged(model_texts(completions, completion_texts))
        if log_metric is not None:
            log_metric("arc_rate", _share(passed))
        return spans

    def rate(self, texts: Sequence[str]) -> float:
        """The share of `texts` whose every part has three different words and gets its label."""
        return _share(self._judged(texts)[1])

    def _judged(self, texts: Sequence[str]) -> tuple[list[list[Span]], list[bool]]:
        cuts = [cut_into_parts(text, len(self._judge.labels)) for text in texts]
        parts = [text[start:end].strip() for text, edges in zip(texts, cuts, strict=True) for start, end in edges]
        verdicts = iter(self._judge(parts, self._judge.labels * len(texts)))
        rows = [[(start, end, next(verdicts)) for start, end in edges] for edges in cuts]
        spans = [[Span(start, end, verdict.score) for start, end, verdict in row] for row in rows]
        return spans, [all(verdict.passed for *_, verdict in row) for row in rows]


def _share(flags: Sequence[bool]) -> float:
    return sum(flags) / max(len(flags), 1)


def cut_into_parts(text: str, count: int) -> list[tuple[int, int]]:
    """The (start, end) of `count` parts that cover `text`. The last ones are empty if it has too few words."""
    word_ends = [match.start() for match in _WORD_END.finditer(text)]
    ideal = [len(text) * part / count for part in range(1, count)]

    cuts: list[int] = []
    for offsets in (sentence_ends(text), word_ends):
        offsets = [offset for offset in offsets if offset not in cuts]
        while ideal and offsets:
            _, target, offset = min((abs(offset - target), target, offset) for target in ideal for offset in offsets)
            cuts.append(offset)
            ideal.remove(target)
            offsets.remove(offset)
    edges = [0, *sorted(cuts), *[len(text)] * (len(ideal) + 1)]
    return list(pairwise(edges))


def sentence_ends(text: str) -> list[int]:
    """The offsets at which one sentence ends and more text follows."""
    visible_end = len(text.rstrip())
    ends = []
    for stop in _STOPS.finditer(text):
        dots = len(stop[0]) - len(stop[0].rstrip("."))
        if stop.end() == visible_end and (
            end := _end_before_ellipsis(text, stop.start(), stop.end() - dots, stop.end())
        ):
            ends.append(end)
        # White space must follow, unlike after the point in 3.5 or imdb.com. Chinese and Japanese have none.
        if text[stop.end() : stop.end() + 1].isspace() or stop[0][0] in "。！？":
            ends.append(stop.end())
    return [end for end in ends if end < len(text) and not _ABBREVIATION.search(text, max(end - 5, 0), end)]


def _end_before_ellipsis(text: str, start: int, dots_start: int, end: int) -> int | None:
    """Where the last sentence ends, if the stops from `start` to `end` are its own and then three dots or more."""
    if dots_start > start and text[dots_start - 1] in "!?" and end - dots_start >= 3:
        return dots_start
    return dots_start + 1 if end - dots_start >= 4 else None


def words_of(text: str) -> list[str]:
    return _WORD.findall(text.casefold())
