"""Deciding whether an answer equals the gold answer.

Numbers, words and units are compared here, and formulas by math-verify. Where in doubt an answer is wrong: a correct
answer that is missed costs one sample, but a wrong answer that is rewarded teaches the policy a trick.
"""

import re
from decimal import Decimal
from fractions import Fraction

from .answer_notation import is_same_unit, normalise, split_units
from .final_answer import is_copied
from .math_worker import MathWorker
from .sentence_values import SCALES

# 12, -1,000.5 or 3E8.
_DECIMAL = re.compile(r"[-+]?(?:[1-9]\d{0,2}(?:,\d{3}){1,30}|\d{0,100})(?:\.\d{1,100})?(?<=\d)(?:[eE][-+]?\d{1,3})?")
# A decimal or a fraction, perhaps as a percentage.
_NUMBER = re.compile(rf"(?:{_DECIMAL.pattern}(?:/\d+)?|-?\d*\\frac(?:\{{-?\d+\}}|\d){{2}})(?:\\?%)?")
_INTEGER = re.compile(r"-?[\d,]+(?:\.0*)?")
# "3 dozen eggs"
_SCALED = re.compile(rf"({_DECIMAL.pattern}) ?({'|'.join(SCALES)})s?\b[a-z ]*$")
_APPROXIMATELY = re.compile(r"\\approx|≈")
_EQUALS_OR_APPROXIMATELY = re.compile(r"=|≈|\\approx")
_LIST_SEPARATOR = re.compile(r"[,;](?!\d{3})|\b(?:and|or)\b")
# The name before a value: "x =", "a_1 =" or "f'(x) =".
_NAME = re.compile(r"((?:[a-zA-Z]|\\[a-z]+)(?:_\{?\w+\}?)?(?:'+|\^\{-1\})?)(?:\([a-z]\))? ?=")
# The letter of a multiple choice before its number: "(B) 12".
_CHOICE_BEFORE_NUMBER = re.compile(r"^\([A-E]\) ?(?=[-\d])")
_CHOICE_WITH_TEXT = re.compile(r"\(([A-Z])\)[^A-Z]*")
_CHOICE_OR_WORDS = re.compile(r"\(?[A-Z]\)?|[A-Za-z]{3,}(?: [A-Za-z]+)*")
# math-verify's parser drops bases, primes and dots, divides 4:30, adds up 2(3) and 17 18, and multiplies the letters of
# a word. Such answers are compared only as text.
_MISREAD_BY_PARSER = re.compile(
    r"\d_|'|\\prime|dots|:|(?<![\w^.])\d+(?: | ?\( ?)[\d.]+(?: ?\)|$|[ ,])"
    r"|(?<![\\{a-zA-Z])(?!and |sqrt)[a-zA-Z]{3}| (?:at|if|in|is|on|to) "
)
_RELATIVE_TOLERANCE = Fraction(1, 10**12)
"""For a gold answer that was once a float, such as 0.30000000000000004."""


def readings(answer: str | None, question: str) -> list[str]:
    """The values that `answer` may stand for. Most answers have one reading: themselves.

    "3 dozen" is 36, and also 3 if the question speaks of dozens. "2,74" is a list, and may also be the decimal 2.74.
    """
    if not answer:
        return []
    result = _EQUALS_OR_APPROXIMATELY.split(normalise(answer))[-1].strip()

    scaled = _SCALED.search(result)
    if scaled and not re.search(r"\d", result[: scaled.start()]):  # not the end of a fraction or of a list
        number, word = scaled.groups()
        multiplied = f"{Decimal(number.replace(',', '')) * SCALES[word]:f}"
        return [multiplied, number] if word in question else [multiplied]

    pair = re.fullmatch(r"(-?\d+),(\d+)", split_units(result, "").value)
    if pair and not _DECIMAL.fullmatch(pair[0]) and answer.count("=") < 2:
        as_list = f"{pair[1]}, {pair[2]}"
        question_has_decimal_comma = re.search(r"\s\d+,\d\d?\s", question)
        if len(pair[2]) > 1 or "{,}" in answer or question_has_decimal_comma:
            return [as_list, f"{pair[1]}.{pair[2]}"]
        return [as_list]
    return [answer]


def is_correct(gold: str, answer: str, question: str, worker: MathWorker) -> bool | None:
    """Whether `answer` has the gold answer's value and does not merely restate `question`.

    Returns:
        None if math-verify had to decide, and ran out of time or memory.
    """
    if re.search(r"[=^]", answer) and is_copied(answer, question) and not is_copied(answer, gold):
        return False

    # A gold answer such as "x = 1/3 ≈ 0.33" is a chain, and an answer with as many links must match each.
    gold_links = _EQUALS_OR_APPROXIMATELY.split(gold)
    answer_links = _EQUALS_OR_APPROXIMATELY.split(answer)
    is_chain = (len(gold_links) > 2 and not _LIST_SEPARATOR.search(gold)) or _APPROXIMATELY.search(gold)
    if is_chain and len(gold_links) == len(answer_links):
        verdicts = [is_correct(*links, question, worker) for links in zip(gold_links, answer_links, strict=True)]
        if False in verdicts:
            return False
        return None if None in verdicts else True

    gold, answer = _parts_to_compare(gold, answer)
    gold_quantity = split_units(gold, gold)
    quantity = split_units(answer, gold)
    # A unit may be left out on either side, so `map` rightly stops at the shorter list.
    if not quantity.value or not all(map(is_same_unit, gold_quantity.units, quantity.units)):
        return False
    if len(set(gold_quantity.units)) > 1:  # in "5 cats and 3 dogs", the order tells which number is which
        return _has_same_value(_as_tuple(gold_quantity.value), _as_tuple(quantity.value), question, worker)
    return _has_same_value(gold_quantity.value, quantity.value, question, worker)


def _parts_to_compare(gold: str, answer: str) -> tuple[str, str]:
    """Both answers normalised, and without the roundings, names and calculations that lead up to their values."""
    gold = normalise(_APPROXIMATELY.split(gold)[-1])
    # Of "exact ≈ rounded", take the rounding if the gold answer is a decimal, and otherwise the exact value.
    forms = _APPROXIMATELY.split(answer)
    gold_is_decimal = _DECIMAL.fullmatch(split_units(gold, gold).value)
    answer = normalise(forms[-1] if gold_is_decimal else forms[0])

    # "x = 2" equals "2" and "x = 2", but not "y = 2".
    gold_name = _NAME.match(gold)
    name = _NAME.match(answer)
    if gold_name and gold.count("=") == 1 and ("=" not in answer or (name and name[1] == gold_name[1])):
        gold = gold[gold_name.end() :]
        if name and answer.count("=") == 1:
            answer = answer[name.end() :]

    # Of a calculation, whose start may be words, keep the end.
    is_list_or_inequality = _LIST_SEPARATOR.search(answer) or re.search("[<>!]=", answer)
    if "=" not in gold and not is_list_or_inequality:
        answer = answer.rpartition("=")[2]
    return gold, answer


def _as_tuple(items: str) -> str:
    return f"({_LIST_SEPARATOR.sub(',', items)})"


def _has_same_value(gold: str, answer: str, question: str, worker: MathWorker) -> bool | None:
    """Compare two normalised answers that have no units. Whatever can be settled as text never reaches math-verify."""
    if _DECIMAL.fullmatch(gold):
        answer = _CHOICE_BEFORE_NUMBER.sub("", answer)
        if _DECIMAL.fullmatch(answer):
            expected = Fraction(gold.replace(",", ""))
            tolerance = 0 if expected.denominator == 1 else abs(expected) * _RELATIVE_TOLERANCE
            return abs(expected - Fraction(answer.replace(",", ""))) <= tolerance

    if _remove_spaces(gold).rstrip("\\%") == _remove_spaces(answer).rstrip("\\%"):
        return True
    if (choice := _CHOICE_WITH_TEXT.fullmatch(answer)) and choice[1] == gold.strip("()"):
        return True
    if _CHOICE_OR_WORDS.fullmatch(gold):
        return gold.strip("()").casefold() == answer.strip("()").casefold()

    if _MISREAD_BY_PARSER.search(gold) or _MISREAD_BY_PARSER.search(answer) or _restates(answer, gold, question):
        return False
    # A calculation is not its result: 63 + 52 is not 115, and 10/2 is not 5.
    if _NUMBER.fullmatch(_remove_spaces(gold)) and not _NUMBER.fullmatch(_remove_spaces(answer)):
        return False
    if _INTEGER.fullmatch(gold) and re.search(r"frac|/", answer):
        return False
    return worker.equal(gold, answer)


def _remove_spaces(answer: str) -> str:
    """A space stays between two numbers, since "17 18" is not 1718."""
    return re.sub(r"(?<![\d,]) | (?!\d)", "", answer)


def _restates(answer: str, gold: str, question: str) -> bool:
    """Whether `answer` is a part of the question, or one of its formulas in another order, while `gold` is not.

    Asked to simplify a formula, a policy could otherwise copy it: the copy has the gold answer's value.
    """

    def symbols(text: str) -> list[str]:
        return sorted(re.findall(r"[\w^]", normalise(text)))

    formulas = question.split("$")[1::2]
    is_reordered = symbols(answer) in map(symbols, formulas) and symbols(answer) != symbols(gold)
    return is_reordered or (is_copied(answer, normalise(question)) and not is_copied(answer, gold))
