"""Rewards from a sentiment classifier. The classifier sees only the completion, so the prompt earns nothing."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from transformers import PreTrainedTokenizerBase

from ..records import Content, Model, Span
from .classifier import Classifier
from .protocol import DenseReward, LogMetric, model_texts
from .sentences import sentence_ends

DEFAULT_JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_FEWEST_WORDS = 3
_WORD_END = re.compile(r"(?<=\S)(?=\s+\S)")
# Japanese and Chinese put no spaces between words, so each of their characters counts as a word.
_WORD = re.compile(r"[\u3040-\u30ff\u4e00-\u9fff]|[^\W\d_]+(?:['’][^\W\d_]+)*")


class _Verdict(NamedTuple):
    score: float
    passed: bool
    """Whether the wanted label is the classifier's likeliest, and the text has enough words."""


class _LabelScorer:
    """Scores a text by the log-odds of the label that is wanted for it, clamped to ±`max_log_odds`.

    Probabilities are near 0 or 1 even on neutral text, where they are noise. Log-odds still tell neutral text from a
    clear opinion.
    """

    def __init__(
        self, labels: Sequence[str], model: str | Model, tokenizer: PreTrainedTokenizerBase | None, max_log_odds: float
    ) -> None:
        if not max_log_odds > 0:
            raise ValueError(f"max_log_odds is {max_log_odds}; it must be above 0.")
        self.classifier = Classifier(model, tokenizer)
        self.max_log_odds = max_log_odds
        self.label_ids = [self.classifier.index_of(label) for label in labels]

    def score(self, texts: Sequence[str]) -> list[_Verdict]:
        """`texts` go through the labels in turn: with two labels, every other text is scored for the first."""
        logits = self.classifier.logits(texts)
        wanted = torch.tensor(self.label_ids * (len(texts) // len(self.label_ids)), dtype=torch.long)[:, None]
        # log(p / (1 - p)) = the wanted label's logit - logsumexp(the other labels' logits)
        log_odds = logits.gather(1, wanted)[:, 0] - logits.scatter(1, wanted, -torch.inf).logsumexp(1)
        scores = log_odds.clamp(-self.max_log_odds, self.max_log_odds).tolist()
        is_likeliest = (logits.argmax(1) == wanted[:, 0]).tolist()
        verdicts = map(_Verdict, scores, is_likeliest)
        return [self._penalise_short(text, verdict) for text, verdict in zip(texts, verdicts, strict=True)]

    def _penalise_short(self, text: str, verdict: _Verdict) -> _Verdict:
        """A classifier has opinions on blank and repeated text too, and a policy soon exploits them."""
        words = _WORD.findall(text.casefold())
        distinct = len(set(words))
        if distinct >= _FEWEST_WORDS:
            return verdict
        lowest = -self.max_log_odds
        if distinct == 0 or distinct < len(words):
            return _Verdict(lowest, passed=False)
        # Squeeze the score into the lowest quarter of its range. Where negative is wanted, "Dull." still beats "Great."
        return _Verdict((verdict.score - lowest) / 4 + lowest, passed=False)


class Sentiment:
    """Scores the whole completion by the log-odds of one label. Logs `<label>_rate`, as the method `rate` gives it.

    Args:
        label: One of the classifier's labels, in any case.
        model: The classifier: a Hub id, a folder, or a sequence-classification model.
        tokenizer: The classifier's tokenizer, if it is not saved with the model.
        max_log_odds: Scores are clamped to plus and minus this.

    Example:
        Sentiment("positive")(completion_texts=["What a wonderful film."])  # one score, near 9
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
        self._scorer = _LabelScorer([label], model, tokenizer, max_log_odds)

    def __call__(
        self,
        *,
        completions: Sequence[Content] | None = None,
        completion_texts: Sequence[str] | None = None,
        log_metric: LogMetric | None = None,
        **_columns: object,
    ) -> list[float]:
        """A score for each completion."""
        verdicts = self._scorer.score(model_texts(completions, completion_texts))
        if log_metric is not None:
            log_metric(f"{self._label.lower()}_rate", _fraction([verdict.passed for verdict in verdicts]))
        return [verdict.score for verdict in verdicts]

    def rate(self, texts: Sequence[str]) -> float:
        """The fraction of `texts` that have at least three different words, and that the classifier gives the label."""
        return _fraction([verdict.passed for verdict in self._scorer.score(texts)])


class SentimentArc(DenseReward):
    """Cuts the completion into one part for each label, and scores each part for its label. Logs `arc_rate`.

    The cuts fall at the sentence ends that give the most equal parts, or between words if there are too few sentences.

    Args:
        labels: The label that is wanted for each part, in order.
        model: The classifier: a Hub id, a folder, or a sequence-classification model.
        tokenizer: The classifier's tokenizer, if it is not saved with the model.
        max_log_odds: Each part's score is its label's log-odds, clamped to plus and minus this.

    Example:
        SentimentArc()(completion_texts=["It was a dull mess. Then it became wonderful."])  # two spans, both above 0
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
        self._scorer = _LabelScorer(labels, model, tokenizer, max_log_odds)

    def __call__(
        self,
        *,
        completions: Sequence[Content] | None = None,
        completion_texts: Sequence[str] | None = None,
        log_metric: LogMetric | None = None,
        **_columns: object,
    ) -> list[list[Span]]:
        """For each completion, a span for each label."""
        spans, passed = self._score_parts(model_texts(completions, completion_texts))
        if log_metric is not None:
            log_metric("arc_rate", _fraction(passed))
        return spans

    def rate(self, texts: Sequence[str]) -> float:
        """The fraction of `texts` in which every part has at least three different words and gets its label."""
        _, passed = self._score_parts(texts)
        return _fraction(passed)

    def _score_parts(self, texts: Sequence[str]) -> tuple[list[list[Span]], list[bool]]:
        """For each text its scored parts, and whether all of those parts passed."""
        count = len(self._scorer.label_ids)
        places = [cut_into_parts(text, count) for text in texts]
        parts = [text[start:end].strip() for text, edges in zip(texts, places, strict=True) for start, end in edges]
        all_verdicts = self._scorer.score(parts)

        spans = []
        passed = []
        for row, edges in enumerate(places):
            verdicts = all_verdicts[row * count : (row + 1) * count]
            spans.append([Span(*place, verdict.score) for place, verdict in zip(edges, verdicts, strict=True)])
            passed.append(all(verdict.passed for verdict in verdicts))
        return spans, passed


def _fraction(flags: Sequence[bool]) -> float:
    return sum(flags) / max(len(flags), 1)


def cut_into_parts(text: str, count: int) -> list[tuple[int, int]]:
    """The (start, end) of `count` parts of about equal length that cover `text`.

    Sentence ends are preferred to word ends. If the text has too few words, the last parts are empty.
    """
    targets = [len(text) * part / count for part in range(1, count)]
    word_ends = [match.start() for match in _WORD_END.finditer(text)]

    cuts: list[int] = []
    for ends in (sentence_ends(text), word_ends):
        candidates = [end for end in ends if end not in cuts]
        # Pair each target with a candidate, the closest pair first.
        while targets and candidates:
            _, target, cut = min((abs(cut - target), target, cut) for target in targets for cut in candidates)
            cuts.append(cut)
            targets.remove(target)
            candidates.remove(cut)

    empty_parts = [len(text)] * len(targets)
    return list(pairwise([0, *sorted(cuts), len(text), *empty_parts]))
