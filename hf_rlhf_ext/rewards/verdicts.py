"""Reading a judge's reply: a score for the whole completion, or scored passages of it."""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from ..records import Span
from .alignment import WholeSpan

BEST_SCORE = 10
"""A judge scores a completion from 0 to this, or a passage from minus this to this. The reward is a tenth."""

_SEARCHED_FOR_JSON = 100_000
_SEARCHED_FOR_SCORE = 200
# Only at the very end of a reply: a judge may quote a score that the completion gave itself.
_CLOSING_SCORE = re.compile(
    r"""(?:\A|\bscore["*: ]*)[\s*\["]*(\d{1,2}(?:\.\d+)?)[*\]]*(?: ?/ ?10| out of 10)?[*.\]"}`\s]*\Z""", re.IGNORECASE
)
# Thai, Lao, Burmese, Khmer, Japanese and Chinese put no spaces between words, so a quote may start anywhere in them.
_UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u4e00-\u9fff"
# `\w` leaves out combining accents, and the vowel signs of Indic scripts.
_LETTERS = rf"(?:[^\W{_UNSPACED}]|[\u0300-\u036f\u0900-\u0963\u0980-\u0dff])+"
_WORD = re.compile(rf"{_LETTERS}(?:(?:['’-]|(?<=\d)[.,](?=\d)){_LETTERS})*")  # also can't, no-one and 3.5


class Verdict(NamedTuple):
    """What a judge made of one completion."""

    reward: float | list[Span] | None
    reasons: str
    """The judge's reasons; or, where `reward` is None, why there is no score."""
    misquoted: int = 0
    """How many of the judge's quotes are not in the completion."""


def read_score(reply: str) -> Verdict:
    """The score that `reply` ends with, as JSON or as text such as "Score: 8/10"."""
    fields = _closing_object(reply)
    reasons = str(fields.get("reason", reply))
    if _is_score(fields.get("score"), lowest=0):
        return Verdict(fields["score"] / BEST_SCORE, reasons)
    match = _CLOSING_SCORE.search(reply.strip()[-_SEARCHED_FOR_SCORE:])
    if match and _is_score(float(match[1]), lowest=0):
        return Verdict(float(match[1]) / BEST_SCORE, reasons)
    return _unreadable(reply)


def read_passages(reply: str, completion: str) -> Verdict:
    """A span for each place where `completion` has a passage that `reply` scores."""
    passages = _closing_object(reply).get("passages")
    if not isinstance(passages, list):
        return _unreadable(reply)
    if not all(isinstance(each, dict) and _is_score(each.get("score"), lowest=-BEST_SCORE) for each in passages):
        return _unreadable(reply)

    inside_words = {offset for word in _WORD.finditer(completion) for offset in range(word.start() + 1, word.end())}
    spans: list[Span] = []
    reasons = []
    misquoted = 0
    for passage in passages:
        quote = passage.get("quote")
        score = passage["score"] / BEST_SCORE
        places = _find_quote(quote, completion, inside_words) if isinstance(quote, str) and quote.strip() else []
        if places:
            # The places share the score, so that repeating a passage neither multiplies its score nor hides it.
            spans += [Span(start, end, score / len(places)) for start, end in places]
            reasons.append(f"{passage['score']:+} for {quote!r}: {passage.get('reason')}")
        else:
            # The judge has still scored this completion. Dropping a penalty would rank it above milder ones.
            spans.append(WholeSpan(0, len(completion), score))
            reasons.append(f"{passage['score']:+} for {quote!r} (not found): {passage.get('reason')}")
            misquoted += 1
    return Verdict(spans, "\n".join(reasons), misquoted)


def _find_quote(quote: str, text: str, inside_words: set[int]) -> list[tuple[int, int]]:
    """The (start, end) of each occurrence of `quote` that cuts the fewest words: "no" is not the "no" in "know"."""
    starts = [match.start() for match in re.finditer(f"(?={re.escape(quote)})", text)]
    words_cut = [len({start, start + len(quote)} & inside_words) for start in starts]
    fewest = min(words_cut, default=0)
    places: list[tuple[int, int]] = []
    for start, cut in zip(starts, words_cut, strict=True):
        overlaps = bool(places) and start < places[-1][1]
        if cut == fewest and not overlaps:
            places.append((start, start + len(quote)))
    return places


def _closing_object(reply: str) -> dict[str, Any]:
    """The JSON object that `reply` ends with, perhaps inside a code fence; or an empty one."""
    reply = reply.rstrip().removesuffix("```").rstrip()[-_SEARCHED_FOR_JSON:]
    for opening in re.finditer(r'\{\s*"', reply):
        with suppress(ValueError, RecursionError):
            fields, end = json.JSONDecoder().raw_decode(reply, opening.start())
            if end == len(reply):
                return fields
    return {}


def _is_score(score: object, lowest: int) -> bool:
    return isinstance(score, int | float) and not isinstance(score, bool) and lowest <= score <= BEST_SCORE


def _unreadable(reply: str) -> Verdict:
    return Verdict(None, f"the reply does not end with a verdict: {reply[-_SEARCHED_FOR_SCORE:]!r}")
