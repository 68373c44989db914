"""A reward for reaching the gold answer of a maths problem."""

import json
import logging
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ..protocol import prompt_text, texts_of
from .final_answer import SCALES, final_answer, is_copied, marked_answer
from .math_worker import MathWorker

if TYPE_CHECKING:
    from datasets import Dataset

logger = logging.getLogger(__name__)

_TEXT = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|mbox|math(?:rm|bf|it))\s*\{([^{}]*)\}")
_NUMERAL = re.compile(r"[-+]?(?:\d{1,3}(?:,\d{3}){1,30}|\d{0,100})(?:\.\d{1,100})?(?<=\d)(?:[eE][-+]?\d{1,3})?")
_BASE = re.compile(r"\(?([0-9A-F.]+)\)?_\{?(\d+)\}?")
_SCALED = re.compile(rf"({_NUMERAL.pattern})[\s~\\]*({'|'.join(SCALES)})s?\b[a-z ]*$")
_SPELLINGS = [
    (r"(?:US)?\\?[$€£¥₹¢]|\\!\s*|°(?:[CF]\b)?|\*\*(?!\s*[\d(])|^\*\*", ""),
    (r"(?<=\d)\^?\{?\\(?:text|mathrm)\{(?:st|nd|rd|th)\}\}?|(?<=\d)\^\{(?:st|nd|rd|th)\}", ""),
    (r"(?<=\d) ?\\text\{ ?and a half ?\}", ".5"),
    (r"(?<=\d )([ck]?m|ft|in)(?:\^[23]|[²³])$", r"\1"),
    (r"\\(?:begin|end)\{(?:align|equation|gather)[a-z*]*\}|&(?==)", ""),
    (r"\{,\}", ","),
    (r"(?<=\d)(?:\\,|\\ |[ \u00a0\u202f])(?=\d{3}(?![\d/]))", ""),
    (r"(?<![\w.^/])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    (r"\\[,;:]|\\q?quad|(?<!\\)\\ |~", " "),
    (r"[−–]", "-"),
    (r"[×·]", "*"),
    ("÷", "/"),
    (r"\*\*", "^"),
    (r"π|(?<![a-zA-Z\\])pi\b", r"\\pi "),
    ("∞", r"\\infty "),
    (r"√\s*(\d+|[a-z])", r"\\sqrt{\1}"),
    ("√", "sqrt"),
]
_LISTED = re.compile(
    r'\[(?:"(?:[^"\\\x00-\x1f]|\\["\\])*"(?:, ?(?=")|(?=\])))+\]'
)  # ["7"], but not the interval [1, 7]
_ABOUT = re.compile(r"\\approx|≈")
_REPEATING = re.compile(r"(?<![\d.])(\d{0,20})\.(\d{0,20})\\(?:overline|bar)\{(\d{1,20})\}")
_NUMBER = re.compile(r"-?(?:[\d.,]+(?:/\d+)?|\d*\\[dt]?frac(?:\{\d+\}|\d){2})")
_CALCULATION = re.compile(
    r"[\d)}] *(?:[-+!]|(?:\*|\\times|\\cdot)(?! *10\^)|\\div|\()|(?<!10)(?<=[\d)])\^\{?-?\d|sqrt|binom"
)
_TWO_AMOUNTS = re.compile(r"[\d.]+ *[a-z]{3,}[ ,]+(?:and )?[\d.]+ *[a-z]{3,}")


class MathAnswer:
    """1.0 where a completion's final answer equals its row's `ground_truth`, else 0.0; None for a row without one.

    Args:
        require_marked: Accept only an answer that is marked as one, as in a box or after `####`.
        timeout: Seconds for one symbolic comparison. An answer that takes longer is wrong, and is counted in the
            metric `math_answer/timeouts`.
    """

    def __init__(self, *, require_marked: bool = False, timeout: float = 5.0) -> None:
        if find_spec("math_verify") is None:
            raise ImportError('MathAnswer needs the extra "math": pip install "math-verify>=0.9,<1".')
        if not timeout > 0:
            raise ValueError(f"timeout is {timeout}; expected a positive number of seconds.")
        self.require_marked = require_marked
        self._worker = MathWorker(timeout)

    def __call__(
        self,
        *,
        completions: Sequence[Any] | None = None,
        ground_truth: Sequence[Any] | None = None,
        prompts: Sequence[Any] | None = None,
        completion_texts: Sequence[str] | None = None,
        finished: Sequence[Any] | None = None,
        log_metric: Callable[[str, float], None] | None = None,
        **columns: Any,
    ) -> list[float | None]:
        if ground_truth is None:
            raise _no_gold_column(list(columns))
        # A parsed message keeps its reasoning apart from its content; the decoded text runs the two together.
        is_parsed = completions is not None and not any(isinstance(completion, str) for completion in completions)
        texts = texts_of(completions, None if is_parsed else completion_texts)
        questions = [prompt_text(prompt) for prompt in prompts] if prompts is not None else [""] * len(texts)
        scores: list[float | None] = []
        timeouts = unanswered = 0
        for row, (text, question, truth) in enumerate(zip(texts, questions, ground_truth, strict=True)):
            golds = [reading for gold in _golds(truth, row) for reading in _readings(gold, question)]
            cut_off = finished is not None and finished[row] is False
            answer = final_answer(text, question, require_marked=self.require_marked, cut_off=cut_off)
            verdicts = [self._equal(gold, each, question) for gold in golds for each in _readings(answer, question)]
            scores.append(float(any(verdicts)) if golds else None)
            timeouts += None in verdicts
            unanswered += not answer
        if timeouts:
            logger.warning("%d of %d answers could not be checked in time, and count as wrong.", timeouts, len(texts))
        if log_metric is not None and texts:
            log_metric("math_answer/timeouts", timeouts / len(texts))
            log_metric("math_answer/unanswered", unanswered / len(texts))
        return scores

    def check_dataset(self, dataset: "Dataset") -> None:
        """Refuses rows whose gold answer cannot be checked, and counts those that have none."""
        if "ground_truth" not in dataset.column_names:
            raise _no_gold_column(dataset.column_names)
        missing = sum(not _golds(truth, row) for row, truth in enumerate(dataset["ground_truth"]))
        if missing == len(dataset):
            raise ValueError('MathAnswer has nothing to check: "ground_truth" is empty in every row.')
        if missing:
            logger.warning('%d of %d rows have no "ground_truth"; MathAnswer skips them.', missing, len(dataset))

    def _equal(self, gold: str, answer: str, question: str) -> bool | None:
        gold = _respelled(_ABOUT.split(gold)[-1])
        # Of an exact value and its rounding, the one that is of the gold answer's kind.
        answer = _respelled(_ABOUT.split(answer)[-1 if _NUMERAL.fullmatch(_plain(gold)) else 0])
        if "=" not in gold and not re.search(r"[,;](?!\d{3})|\b(?:and|or)\b|[<>!]=", answer):
            answer = answer.rpartition("=")[2]  # The end of a calculation, whose start may be words.
        plain_gold, plain_answer = _plain(gold), _plain(answer)
        if _NUMERAL.fullmatch(plain_gold):
            plain_answer = re.sub(r"^\([A-E]\) *(?=[-\d])", "", plain_answer)
            if _TWO_AMOUNTS.fullmatch(plain_answer):
                return False  # math-verify would read "2 hours 30 minutes" as 2.
            if plain_answer.rstrip("\\% ") == plain_gold:
                return True
        if not plain_answer:
            return False
        if _NUMERAL.fullmatch(plain_gold) and _NUMERAL.fullmatch(plain_answer):
            # math-verify would round both to six places. The slack is for a gold answer that was once a float.
            expected, given = (Fraction(text.replace(",", "")) for text in (plain_gold, plain_answer))
            return abs(expected - given) <= (0 if expected.denominator == 1 else abs(expected) / 10**12)
        if plain_gold.replace(" ", "") == plain_answer.replace(" ", ""):
            return True
        if (choice := re.fullmatch(r"\(([A-Z])\)[^A-Z]*", plain_answer)) and choice[1] == plain_gold.strip("()"):
            return True
        if re.fullmatch(r"\(?[A-Z]\)?|[A-Za-z]{3,}(?: [A-Za-z]+)*", plain_gold):
            # As maths, a word is a product of its letters, and equals its anagrams.
            return plain_gold.strip("()").casefold() == plain_answer.strip("()").casefold()
        if (one := _BASE.fullmatch(plain_gold)) and (other := _BASE.fullmatch(plain_answer)):
            return one.groups() == other.groups()  # math-verify drops the base of 52_8.
        if is_copied(answer, _respelled(question)) and not is_copied(answer, gold):
            return False
        if _NUMBER.fullmatch(plain_gold.replace(" ", "")) and _CALCULATION.search(plain_answer):
            return False
        if re.fullmatch(r"-?[\d,]+(?:\.0*)?", plain_gold) and re.search(r"frac|/ *\d", plain_answer):
            return False
        return self._worker.equal(gold, answer)


def _golds(truth: Any, row: int) -> list[str]:
    """The answers that a `ground_truth` value accepts."""
    if truth is None or truth != truth:
        return []
    if isinstance(truth, list | tuple):
        return [gold for item in truth for gold in _golds(item, row)]
    if isinstance(truth, dict):
        if "answer" in truth:
            return _golds(truth["answer"], row)
        raise ValueError(
            f'Row {row}: "ground_truth" is an object with the keys {", ".join(truth)}; MathAnswer takes text, a number '
            'or an object with an "answer". Give such rows a reward of their own (see from_verl and Router).'
        )
    text = str(truth)
    if _LISTED.fullmatch(text):
        return _golds(json.loads(text), row)
    tail = text.rpartition("####")[2].strip()
    # Where more lines follow it, "####" is a heading in a worked solution.
    gold = tail if "####" in text and "\n" not in tail else marked_answer(text) or tail
    return [gold.strip()] if gold.strip() else []


def _readings(answer: str | None, question: str) -> list[str]:
    """The answer itself. "3 dozen" is 36, and also 3 where the question speaks of dozens; so with millions."""
    result = re.split(r"=|≈|\\approx", _TEXT.sub(r"\1", _respelled(answer or "")))[-1]
    scaled = _SCALED.search(result)
    if scaled and not re.search(r"\d", result[: scaled.start()]):  # not the end of a fraction or a list
        number, word = scaled.groups()
        return [f"{Decimal(number.replace(',', '')) * SCALES[word]:f}"] + [number] * (word in question)
    return [answer] if answer else []


def _respelled(answer: str) -> str:
    """The answer in the LaTeX that math-verify reads, without currency signs."""
    answer = re.sub(r"^\\[(\[](.*)\\[)\]]$", r"\1", " ".join(answer.split()))
    for pattern, replacement in _SPELLINGS:
        answer = re.sub(pattern, replacement, answer)
    answer = _REPEATING.sub(_as_fraction, answer).strip().removesuffix(".")
    # math-verify would add up "17 18 19".
    return ", ".join(answer.split()) if re.fullmatch(r"[\d. ]+", answer) else answer


def _as_fraction(decimal: re.Match[str]) -> str:
    """A repeating decimal, which math-verify cannot read."""
    whole, fixed, period = decimal.groups()
    value = (int(f"0{whole}{fixed}") + Fraction(int(period), 10 ** len(period) - 1)) / 10 ** len(fixed)
    return f"\\frac{{{value.numerator}}}{{{value.denominator}}}"


def _plain(answer: str) -> str:
    """The answer without type styles, and a number without the words of its unit."""
    answer = _TEXT.sub(r"\1", answer).strip()
    number = re.fullmatch(r"(\S+) +(?!(?:sin|cos|tan|log|and|or|to)\b)[A-Za-z]{2}[A-Za-z/][A-Za-z /]*", answer)
    return number[1] if number and _NUMERAL.fullmatch(number[1]) else answer


def _no_gold_column(columns: list[str]) -> ValueError:
    return ValueError(
        f'MathAnswer needs a "ground_truth" column; the rows have {", ".join(columns) or "no other columns"}. '
        'Name it with load_rows(..., columns={"ground_truth": "your column"}).'
    )
