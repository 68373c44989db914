"""A reward for reaching the gold answer. Numbers, words and units are compared here, and formulas by math-verify."""

import json
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction
from importlib.util import find_spec
from typing import Any, Literal

from ..records import Rows
from ..terminal import get_logger
from .sentence_values import SCALES
from .final_answer import final_answer, is_copied, marked_answer
from .math_worker import MathWorker
from .protocol import read_column, prompt_text, model_texts

logger = get_logger(__name__)

_MARK = re.compile(r"\\boxed|####(?!#)|[<\[]answer[>\]]", re.IGNORECASE)
_LISTED = re.compile(r'\[(?:"(?:[^"\\\x00-\x1f]|\\["\\])*"(?:, ?(?=")|(?=\])))+\]')  # ["7"], not the interval [1, 7]

_SPELLINGS = [
    # A letter that is set upright, or has a raised figure, is a unit and not a variable.
    (
        r"\\(?:text|mbox|mathrm) ?\{[ ~]?([glmhs])\}|(?<=\d) ?(m)[²³]|(?<=[\d}]) ?\\(?:text|mathrm)\{[ ~]?(k?[A-Z])\}",
        r" (\1\2\3)",
    ),
    (r"\\(?:text(?:bf|it|rm|normal)?|mbox|math(?:rm|bf|it)) ?\{([^{}]*)\}", r" \1 "),
    (r"^\\[(\[](.*)\\[)\]]$", r"\1"),
    (r"(?:US)?\\?[$€£¥₹¢]|\\! ?|\*\*(?! ?[\d(])|^\*\*|\\(?:left|right|displaystyle)\b", ""),
    (r"(?:°|\^\{?\\circ(?:(?<=\{\\circ)\})?)(?: *[CF]\b)?|(?<=\d)\^\{ ?(?:st|nd|rd|th) ?\}", ""),
    (r"\\(?:begin|end)\{(?:align|equation|gather)[a-z*]*\}|&(?==)", ""),
    (r"\\[dt]frac", r"\\frac"),
    (r"\{,\}", ","),
    (r"(?<=\d)(?:\\,|\\ | )(?=\d{3}(?![\d/]))", ""),
    (r"(?<![\w.^/])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    (r"(?<!\\)\\[,;: ]|\\q?quad|~", " "),
    (r"[−–]", "-"),
    (r"[×·]|\\(?:times|cdot)(?![a-z])", "*"),
    (r"\*\*", "^"),
    (r"(?<![^ =])(-?[\d.]+) ?\* ?10\^\{?(-?\d{1,3})\}?(?=$| +[a-z(])", r"\1E\2"),
    (r"(?<=[\d)a-z ][_^])\{(\d)\}(?= *$)", r"\1"),
    (r"\b([ap])\.m\b\.?", r"\1m"),
    ("π", " pi "),
    (r"(?<![a-zA-Z\\{])(pi|sin|cos|tan|ln|log|exp)\b", r"\\\1 "),
    ("∞", r"\\infty "),
    (r"√ ?(\d+|[a-z])", r"\\sqrt{\1}"),
    (r" +", " "),
]
_NUMERAL = re.compile(r"[-+]?(?:[1-9]\d{0,2}(?:,\d{3}){1,30}|\d{0,100})(?:\.\d{1,100})?(?<=\d)(?:[eE][-+]?\d{1,3})?")
_NUMBER = re.compile(rf"(?:{_NUMERAL.pattern}(?:/\d+)?|-?\d*\\frac(?:\{{-?\d+\}}|\d){{2}})(?:\\?%)?")
_SCALED = re.compile(rf"({_NUMERAL.pattern}) ?({'|'.join(SCALES)})s?\b[a-z ]*$")
_REPEATING = re.compile(r"(?<![\d.])(\d{0,20})\.(\d{0,20})\\(?:overline|bar)\{(\d{1,20})\}")
_ABOUT = re.compile(r"\\approx|≈")
_BETWEEN_ITEMS = re.compile(r"[,;](?!\d{3})|\b(?:and|or)\b")
_LABEL = re.compile(r"((?:[a-zA-Z]|\\[a-z]+)(?:_\{?\w+\}?)?(?:'+|\^\{-1\})?)(?:\([a-z]\))? ?=")
_UNIT = r"[cdkm]m|[km]g|m[lL]|[gLlmhs]|ft|in|yd|mi|lbs?|oz|hrs?|yrs?|[ap]m|[AP]M|mph|sq|of|st|nd|rd|th"
_NOUN = r"(?:(?<=[ /])|(?=[a-z]{4}))(?!and\b|abc|xyz)(?=[a-z]*[aeiouy])[a-zA-Z][a-z]{2,}"
_IN_BRACKETS = r"(?<= )\((?![a-fi-kn-rt-z]\)|xy)[a-zA-Z%][a-zA-Z./' -]*(?:(?<=m|t)\^?[23²³])?\)"
_UNITS = re.compile(
    r"(?:(?<=[\d}])|(?<=\\pi))"
    rf"((?: ?/? ?(?:{_UNIT}|{_NOUN}|{_IN_BRACKETS})(?![a-zA-Z])(?: ?\^\{{?[23]\}}?|[²³])?){{1,6}})"
    r"(?= ?$| ?[,;]| (?:and|or) )"
)
_NOT_A_UNIT = re.compile(
    r"hundred|thousand|illion|dozen|hal[fv]|third|quarter|(?:four|fif|six|seven|eigh|nin|ten)th|squared|cubed|factorial"
    r"|\b(?:or|not|than|plus|minus|least|most|wrong)\b"
)
# The parser drops bases, primes and dots, divides 4:30, adds up 2(3) and 17 18, and multiplies the letters of words.
_MISREAD = re.compile(
    r"\d_|'|\\prime|dots|:|(?<![\w^.])\d+(?: | ?\( ?)[\d.]+(?: ?\)|$|[ ,])"
    r"|(?<![\\{a-zA-Z])(?!and |sqrt)[a-zA-Z]{3}| (?:at|if|in|is|on|to) "
)


class MathAnswer:
    """1.0 where a completion's final answer equals its row's `ground_truth`, else 0.0; None for a row without one.

    Args:
        require_marked: Accept only an answer that is marked as one, as in a box or after `####`. With
            `"if_asked"`, that holds where the prompt shows a box, `####` or answer tags.
        timeout: Seconds for one symbolic comparison. An answer that takes longer gets None, and is counted in the
            metric `math_answer/timeouts`.
    """

    def __init__(self, *, require_marked: bool | Literal["if_asked"] = False, timeout: float = 5.0) -> None:
        if find_spec("math_verify") is None:
            raise ImportError('MathAnswer needs the extra "math": pip install "math-verify>=0.9,<1".')
        if not timeout > 0:
            raise ValueError(f"timeout is {timeout}; expected a positive number of seconds.")
        if require_marked not in (True, False, "if_asked"):
            raise ValueError(f'require_marked is {require_marked!r}; expected True, False or "if_asked".')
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
        texts = model_texts(completions, None if is_parsed else completion_texts)
        questions = [prompt_text(prompt) for prompt in prompts] if prompts is not None else [""] * len(texts)
        scores: list[float | None] = []
        timeouts = unanswered = 0
        for row, (text, question, truth) in enumerate(zip(texts, questions, ground_truth, strict=True)):
            golds = [reading for gold in _golds(truth, row) for reading in readings(gold, question)]
            cut_off = finished is not None and finished[row] is False
            marked = _MARK.search(question) if self.require_marked == "if_asked" else self.require_marked
            answer = final_answer(text, question, require_marked=bool(marked), cut_off=cut_off)
            verdicts = [
                equal(gold, each, question, self._worker) for gold in golds for each in readings(answer, question)
            ]
            timed_out = None in verdicts and not any(verdicts)
            scores.append(float(any(verdicts)) if golds and not timed_out else None)
            timeouts += timed_out
            unanswered += not answer
        if timeouts:
            logger.warning("%d of %d answers could not be checked in time, and get None.", timeouts, len(texts))
        if log_metric is not None and texts:
            log_metric("math_answer/timeouts", timeouts / len(texts))
            log_metric("math_answer/unanswered", unanswered / len(texts))
        return scores

    def check_dataset(self, dataset: Rows) -> None:
        """Refuses rows whose gold answer cannot be checked, and counts those that have none."""
        if (truths := read_column(dataset, "ground_truth")) is None:
            raise _no_gold_column(list(dataset[0]))
        missing = sum(not _golds(truth, row) for row, truth in enumerate(truths))
        if missing == len(dataset):
            raise ValueError('MathAnswer has nothing to check: "ground_truth" is empty in every row.')
        if missing:
            logger.warning('%d of %d rows have no "ground_truth"; MathAnswer skips them.', missing, len(dataset))


def _golds(truth: object, row: int) -> list[str]:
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


def _no_gold_column(columns: list[str]) -> ValueError:
    return ValueError(
        f'MathAnswer needs a "ground_truth" column; the rows have {", ".join(columns) or "no other columns"}. '
        'Name it with load_rows(..., columns={"ground_truth": "your column"}).'
    )


def readings(answer: str | None, question: str) -> list[str]:
    """The answer itself. "3 dozen" is 36, and also 3 where the question speaks of dozens; "2,74" is 2.74 or a list."""
    if not answer:
        return []
    result = re.split(r"=|≈|\\approx", _respelled(answer))[-1].strip()
    scaled = _SCALED.search(result)
    if scaled and not re.search(r"\d", result[: scaled.start()]):  # not the end of a fraction or a list
        number, word = scaled.groups()
        return [f"{Decimal(number.replace(',', '')) * SCALES[word]:f}"] + [number] * (word in question)
    pair = re.fullmatch(r"(-?\d+),(\d+)", _without_units(result, "")[0])
    if pair and not _NUMERAL.fullmatch(pair[0]) and answer.count("=") < 2:
        is_decimal = len(pair[2]) > 1 or "{,}" in answer or re.search(r"\s\d+,\d\d?\s", question)
        return [f"{pair[1]}, {pair[2]}"] + [f"{pair[1]}.{pair[2]}"] * bool(is_decimal)
    return [answer]


def equal(gold: str, answer: str, question: str, worker: MathWorker) -> bool | None:
    """Whether `answer` has the gold answer's value and does not just restate `question`; None if time ran out."""
    if re.search(r"[=^]", answer) and is_copied(answer, question) and not is_copied(answer, gold):
        return False
    links = [re.split(r"=|≈|\\approx", text) for text in (gold, answer)]
    is_chain = len(links[0]) > 2 and not _BETWEEN_ITEMS.search(gold) or _ABOUT.search(gold)
    if is_chain and len(links[0]) == len(links[1]):
        verdicts = (equal(one, other, question, worker) for one, other in zip(*links, strict=True))
        failures = {verdict for verdict in verdicts if not verdict}
        return False if False in failures else None if failures else True
    gold = _respelled(_ABOUT.split(gold)[-1])
    # Of an exact value and its rounding, the one that is of the gold answer's kind.
    answer = _respelled(_ABOUT.split(answer)[-1 if _NUMERAL.fullmatch(_without_units(gold, gold)[0]) else 0])
    label, given = _LABEL.match(gold), _LABEL.match(answer)
    if label and gold.count("=") == 1 and ("=" not in answer or (given and given[1] == label[1])):
        gold, answer = gold[label.end() :], answer[given.end() :] if given and answer.count("=") == 1 else answer
    if "=" not in gold and not (_BETWEEN_ITEMS.search(answer) or re.search("[<>!]=", answer)):
        answer = answer.rpartition("=")[2]  # The end of a calculation, whose start may be words.
    (gold, gold_units), (answer, units) = _without_units(gold, gold), _without_units(answer, gold)
    if not answer or not all(map(_same_unit, gold_units, units)):
        return False
    if len(set(gold_units)) > 1:  # 5 cats and 3 dogs: the order tells which is which.
        gold, answer = (f"({_BETWEEN_ITEMS.sub(',', text)})" for text in (gold, answer))
    if _NUMERAL.fullmatch(gold) and _NUMERAL.fullmatch(answer := re.sub(r"^\([A-E]\) ?(?=[-\d])", "", answer)):
        # The slack is for a gold answer that was once a float.
        expected, found = (Fraction(text.replace(",", "")) for text in (gold, answer))
        return abs(expected - found) <= (0 if expected.denominator == 1 else abs(expected) / 10**12)
    if _spaceless(gold).rstrip("\\%") == _spaceless(answer).rstrip("\\%"):
        return True
    if (choice := re.fullmatch(r"\(([A-Z])\)[^A-Z]*", answer)) and choice[1] == gold.strip("()"):
        return True
    if re.fullmatch(r"\(?[A-Z]\)?|[A-Za-z]{3,}(?: [A-Za-z]+)*", gold):
        return gold.strip("()").casefold() == answer.strip("()").casefold()
    if _MISREAD.search(gold) or _MISREAD.search(answer) or _restates(answer, gold, question):
        return False
    if _NUMBER.fullmatch(_spaceless(gold)) and not _NUMBER.fullmatch(_spaceless(answer)):
        return False  # A calculation is not its result.
    if re.fullmatch(r"-?[\d,]+(?:\.0*)?", gold) and re.search(r"frac|/", answer):
        return False
    return worker.equal(gold, answer)


def _respelled(answer: str) -> str:
    """The answer in the LaTeX that math-verify reads, without type styles and currency signs."""
    answer = " ".join(answer.split())
    for pattern, replacement in _SPELLINGS:
        answer = re.sub(pattern, replacement, answer)
    return _REPEATING.sub(_as_fraction, answer).strip().removesuffix(".")


def _as_fraction(decimal: re.Match[str]) -> str:
    """A repeating decimal, which math-verify cannot read."""
    whole, fixed, period = decimal.groups()
    value = (int(f"0{whole}{fixed}") + Fraction(int(period), 10 ** len(period) - 1)) / 10 ** len(fixed)
    return f"\\frac{{{value.numerator}}}{{{value.denominator}}}"


def _spaceless(answer: str) -> str:
    return re.sub(r"(?<![\d,]) | (?!\d)", "", answer)


def _without_units(answer: str, gold: str) -> tuple[str, list[str]]:
    """The numbers in `answer`, and their units. A letter that `gold` uses as a variable is no unit."""
    bare, units = _UNITS.sub("", answer).strip(), _UNITS.findall(answer)
    letters = re.findall(r"(?<![\\(/a-zA-Z])(?:[a-zA-Z]|mg)(?![/a-zA-Z])", gold)
    is_formula = re.search(r"(?<![\\\w])\d*(?!and |or |\d)(?![eE]-?\d)[a-zA-Z](?![^,;]*=)", bare)
    is_variable = any(re.sub(r"[ ^{}\d]", "", unit) in letters for unit in units)
    is_scaled = any(word not in gold.partition(" (")[2] for word in _NOT_A_UNIT.findall(" ".join(units).lower()))
    return (answer.strip(), []) if is_formula or is_variable or is_scaled else (bare, units)


def _same_unit(*units: str) -> bool:
    """Whether one is short for the other, as "km" is for "kilometres"."""
    short, long = sorted((re.sub(r"sq\w*|cubic|\Bs\b|[^a-z]", "", unit.lower()) for unit in units), key=len)
    letters = iter(long)
    return long.startswith(short[:1]) and all(letter in letters for letter in short)


def _restates(answer: str, gold: str, question: str) -> bool:
    """Whether `answer` is a part of the question, or one of its formulas in another order, and `gold` is not."""
    symbols = [sorted(re.findall(r"[\w^]", _respelled(text))) for text in (answer, gold, *question.split("$")[1::2])]
    is_shuffled = symbols[0] in symbols[2:] and symbols[0] != symbols[1]
    return is_shuffled or (is_copied(answer, _respelled(question)) and not is_copied(answer, gold))
