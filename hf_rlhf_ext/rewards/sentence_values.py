"""Finding the value that a sentence of a maths solution arrives at.

A *value* is a run of maths between words: "18", "3/4", "x = 2" or "3, 4". These are heuristics for how models write.
tests/unit/rewards/test_math_answer.py has examples.
"""

import re
from typing import NamedTuple

SCALES = {"dozen": 12, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}

NUMBER = re.compile(r"\d+(?:,\d{3})*(?:\.\d+)?")
REASON = re.compile(r"\s(?:because|since)\s")
"""What follows these words explains the answer, and is not the answer."""

# LaTeX maths, in $$...$$, \[...\], \(...\) or $...$. The dollar signs in "$5 for 2 and $3" are prices.
_FORMULA = re.compile(
    r"\$\$(.+?)\$\$|\\\[(.+?)\\\]|\\\((.+?)\\\)|(?<![\\\d])\$(?![\d,.]+\s+[a-z]{2})((?:\\.|[^$\\\n])+)\$(?!\d)", re.S
)
_PLACEHOLDER = "\0"
"""Stands for a formula while a sentence is split into tokens."""
# A line break, or the white space after a stop. Not after LaTeX's \! or an abbreviation.
_SENTENCE_BREAK = re.compile(r"\n|(?<=[.!?。])(?<!\\!)(?<!\bRs\.)(?<!\bM[rs]\.)(?<!\bMrs\.)(?<!\bDr\.)\s+")
_STEP_NUMBER = re.compile(r"^\W*(?:Step \d+[.:]|\d+[.)]\s)")
# Words in brackets, as in "18 (counting the 2 spares)".
_ASIDE_IN_BRACKETS = re.compile(r"(?<=\s)\((?=[^()]*(?<![\\{a-zA-Z])[a-z]{3})[^()\\$]*\)")
# What leads up to the conclusion, as in "She has 3 boxes, so ...".
_PREMISE = re.compile(r"^.*,\s(?:and )?so\s")
# GSM8K's calculator notes, backticks, and a number that is denied, as in "not 17".
_IGNORED = re.compile(r"<<[^<>]*>>|[\0`]|(?:\bnot|n't)(?: be)?\s+\S*\d\S*")
# Markdown's bold, but not Python's power in 2**3.
_BOLD = re.compile(r"(?<![\d)])\*\*([^*\n]+)\*\*")
# A line break; a run without spaces, in which \text{...} stays whole; the placeholder; or Chinese or Japanese text.
_TOKEN = re.compile(r"\n|(?:\\(?:text|mbox|mathrm)\w*\{[^{}]*\}|[^\s\0\u3000-\u9fff，：])+|\0|[\u3000-\u9fff，：]+")
# A word that belongs to the number before it: "million", "dozen" or "p.m.".
_NUMBER_SUFFIX = re.compile(rf"(?:{'|'.join(SCALES)})s?\W*|(?i:[ap]\.?m)\W*")
# Letters that are attached to a number and are no part of it: "5/hour", "10-year" or "3rd".
_ATTACHED_WORD = re.compile(r"(?<=\d)(?:/[a-z]{2,}|-[a-z]{3,}|st|nd|rd|th)\b[-a-z]*")
_OPERATOR = re.compile(r"[-+*/^=<>×÷−≤≥≈±·]+")
# A digit, a LaTeX command or a symbol; "pi" or "sqrt"; or variables such as "a+b".
_MATHS_IN_TOKEN = re.compile(r"[\d\\π∞√½¼¾]|^(?:pi|sqrt)\b|^\(?[a-z][-+*/^][a-z]\b")
# "3 to 5" at the end of a sentence is a range of guesses, unlike "from 3 to 5".
_CLOSING_RANGE = re.compile(r"(?<!from )(?<![\d.,$])(\$?\d[\d.,]*) to (?=\$?\d[\d.,]*\W*$)")

_BELOW_TWENTY = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_BELOW_TWENTY += " seventeen eighteen nineteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBER_WORDS = {word: number for number, word in enumerate(_BELOW_TWENTY.split())}
_NUMBER_WORDS |= {word: 10 * tens for tens, word in enumerate(_TENS.split(), 2)}
_ONE_AS_A_PRONOUN = re.compile(r"\b(?:no|each|this|that|which|the) one\b|\bone of\b")
_TENS_AND_UNITS = re.compile(r"(?i)ty[- ](?:one|two|three|four|five|six|seven|eight|nine)\b")
_MULTIPLE_OR_FRACTION = re.compile(
    r"(?i)hundred|thousand|illion|dozen|hal[fv]|third|quarter|(?:four|fif|six|seven|eigh|nin|ten)th"
)
# In "the answer is correct" or "the answer is below", the words are no answer.
_REMARK = re.compile(r"(?i)correct|right|wrong|reasonable|valid|consistent|verified|confirmed|follows|below|\bnot\b")
_MOST_WORDS_IN_AN_ANSWER = 3


class Values(NamedTuple):
    """The values in a sentence, in order."""

    texts: list[str]
    opens_sentence: bool
    """Whether the sentence starts with the first value."""


def split_sentences(text: str) -> list[str]:
    """The sentences and lines of `text` that hold a letter or a digit. A formula is never split."""
    # Put each formula on one line, and make the space after any point in it a LaTeX space.
    text = _FORMULA.sub(lambda formula: " ".join(formula[0].split()).replace(". ", ".\\ "), text)
    return [part.strip() for part in _SENTENCE_BREAK.split(text) if re.search(r"\w", part)]


def find_result(sentence: str, question: str) -> str | None:
    """The value that `sentence` arrives at, or None if it has no value.

    Values in bold hide all others. Among the rest, the result is the last equation; or else the last value with a
    number that is not in `question`; or else the last that follows "is"; or else the first.
    """
    sentence = _STEP_NUMBER.sub("", sentence)
    # "It is 18 because 9 + 9 = 18" has its result first, but "Then since ..., so ..." has it last.
    claim = REASON.split(sentence)[0]
    if re.search(r"\d", claim) and not re.search(r"\b(?:so|then)\b", sentence):
        sentence = claim
    for skippable in (_ASIDE_IN_BRACKETS, _PREMISE):
        shorter = skippable.sub("", sentence)
        if new_numbers(shorter, question):
            sentence = shorter

    in_bold = [value for text in _BOLD.findall(sentence) for value in find_values(text).texts]
    values = in_bold or find_values(sentence).texts
    if not values:
        return None
    equations = [value for value in values if "=" in value]
    new = [value for value in values if new_numbers(value, question)]
    stated = [value for value in values if f" is {value}" in sentence]
    return (equations or new or stated or values[:1])[-1]


def new_numbers(text: str, question: str) -> set[str]:
    """The numbers in `text` that are not in `question`, without their thousands separators."""

    def numbers(part: str) -> set[str]:
        return {number.replace(",", "") for number in NUMBER.findall(part)}

    return numbers(text) - numbers(question)


def find_values(sentence: str) -> Values:
    """The runs of maths between the words of a sentence. "3 or 4" is one value, "3, 4", which equals no number."""
    sentence = _BOLD.sub(r"\1", _IGNORED.sub("", sentence)).strip("*_ ")
    sentence = re.sub(r"\bnegative (?=\d)", "-", sentence)
    sentence = re.sub(r"(?<=\d) and a half\b", ".5", sentence)
    sentence = _CLOSING_RANGE.sub(r"\1 or ", sentence)
    # `lastindex` is the group of whichever pair of delimiters matched.
    formulas = iter([formula[formula.lastindex or 0].strip() for formula in _FORMULA.finditer(sentence)])
    tokens = _TOKEN.findall(_FORMULA.sub(_PLACEHOLDER, sentence))

    # Maths extends the last run, and a word starts a new, empty one.
    runs: list[list[str]] = [[]]
    for before, token, after in zip(["", *tokens], tokens, [*tokens[1:], ""], strict=False):
        run = runs[-1]
        follows_digit = before[-1:].isdigit()
        is_variable = len(token.rstrip(".,")) == 1 and (_OPERATOR.fullmatch(before) or _OPERATOR.fullmatch(after))
        if token == _PLACEHOLDER:
            run.append(next(formulas))
        elif token.startswith("(") and follows_digit:  # an aside, as in "18 (9 + 9)"
            runs.append([])
            runs.append([token] if _is_maths(token) else [])
        elif token == "x" and follows_digit and _is_maths(after):  # "3 x 4"
            run.append("*")
        elif _NUMBER_SUFFIX.fullmatch(token) and run:
            run.append(token)
        elif _is_maths(token) or is_variable:
            run.append(_ATTACHED_WORD.sub("", token))
        elif token in (",", "and", "or") and run and (after in (_PLACEHOLDER, "and", "or") or _is_maths(after)):
            run[-1] = run[-1].rstrip(",") + ","  # the run goes on, as a list
        else:
            runs.append([])

    texts = [strip_punctuation(" ".join(run)) for run in runs]
    return Values([text for text in texts if re.search(r"\w", text)], opens_sentence=bool(re.search(r"\w", texts[0])))


def _is_maths(token: str) -> bool:
    return bool(_OPERATOR.fullmatch(token) or _MATHS_IN_TOKEN.search(token))


def strip_punctuation(value: str) -> str:
    """`value` without the punctuation of the sentence around it: stops, quotes, a bullet or an unmatched bracket."""
    value = value.rstrip(" .,;:!?*\"'").lstrip(" *\"':").removeprefix("- ")
    opened = len(re.findall(r"[(\[]", value))
    closed = len(re.findall(r"[)\]]", value))
    if opened > closed:
        return value.removeprefix("(")
    if closed > opened:
        return value.removesuffix(")")
    return value


def find_answer_in_words(sentence: str) -> str | None:
    """An answer that has no digits: a number below 100 that is spelled out, or a few words, such as a name."""
    candidates = re.findall(r"[a-z]+", _ONE_AS_A_PRONOUN.sub("", sentence.lower()))
    numbers = [_NUMBER_WORDS[word] for word in candidates if word in _NUMBER_WORDS]
    if len(numbers) == 2 and _TENS_AND_UNITS.search(sentence):  # "twenty-one"
        numbers = [sum(numbers)]
    if len(numbers) == 1 and not _MULTIPLE_OR_FRACTION.search(sentence):  # "two thirds" is not 2
        return str(numbers[0])

    words = sentence.strip(" .!*\"'").split()
    if 0 < len(words) <= _MOST_WORDS_IN_AN_ANSWER and not _REMARK.search(sentence):
        return " ".join(words)
    return None
