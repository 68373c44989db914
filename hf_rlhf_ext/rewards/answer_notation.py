"""Writing a maths answer in one standard notation, and separating its numbers from their units."""

import re
from fractions import Fraction
from typing import NamedTuple

_REWRITES = [
    # A letter that is set upright, or has a superscript digit, is a unit and not a variable: \text{m} becomes (m).
    (
        r"\\(?:text|mbox|mathrm) ?\{[ ~]?([glmhs])\}|(?<=\d) ?(m)[²³]|(?<=[\d}]) ?\\(?:text|mathrm)\{[ ~]?(k?[A-Z])\}",
        r" (\1\2\3)",
    ),
    # Type styles, and the delimiters around the whole answer.
    (r"\\(?:text(?:bf|it|rm|normal)?|mbox|math(?:rm|bf|it)) ?\{([^{}]*)\}", r" \1 "),
    (r"^\\[(\[](.*)\\[)\]]$", r"\1"),
    # Currency signs, Markdown's bold, and LaTeX's sizes.
    (r"(?:US)?\\?[$€£¥₹¢]|\\! ?|\*\*(?! ?[\d(])|^\*\*|\\(?:left|right|displaystyle)\b", ""),
    # Degrees, and raised ordinals as in 3^{rd}.
    (r"(?:°|\^\{?\\circ(?:(?<=\{\\circ)\})?)(?: *[CF]\b)?|(?<=\d)\^\{ ?(?:st|nd|rd|th) ?\}", ""),
    (r"\\(?:begin|end)\{(?:align|equation|gather)[a-z*]*\}|&(?==)", ""),
    (r"\\[dt]frac", r"\\frac"),
    # Thousands: 1{,}000 becomes 1,000, and 1 000 becomes 1000.
    (r"\{,\}", ","),
    (r"(?<=\d)(?:\\,|\\ | )(?=\d{3}(?![\d/]))", ""),
    # A mixed number: 2 1/2 becomes 2\frac{1}{2}.
    (r"(?<![\w.^/])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    # Spaces and operators.
    (r"(?<!\\)\\[,;: ]|\\q?quad|~", " "),
    (r"[−–]", "-"),
    (r"[×·]|\\(?:times|cdot)(?![a-z])", "*"),
    (r"\*\*", "^"),
    # Scientific notation: 3 * 10^{8} becomes 3E8.
    (r"(?<![^ =])(-?[\d.]+) ?\* ?10\^\{?(-?\d{1,3})\}?(?=$| +[a-z(])", r"\1E\2"),
    # The braces around a last subscript or exponent of one digit: 101_{2} becomes 101_2.
    (r"(?<=[\d)a-z ][_^])\{(\d)\}(?= *$)", r"\1"),
    (r"\b([ap])\.m\b\.?", r"\1m"),
    # Symbols and function names, as LaTeX commands.
    ("π", " pi "),
    (r"(?<![a-zA-Z\\{])(pi|sin|cos|tan|ln|log|exp)\b", r"\\\1 "),
    ("∞", r"\\infty "),
    (r"√ ?(\d+|[a-z])", r"\\sqrt{\1}"),
    (r" +", " "),
]
"""Patterns with their replacements. The order matters."""

_REPEATING_DECIMAL = re.compile(r"(?<![\d.])(\d{0,20})\.(\d{0,20})\\(?:overline|bar)\{(\d{1,20})\}")

# A unit is an abbreviation ("cm", "th"), a noun ("apples", but not the product "xyz"), or words in brackets.
_ABBREVIATION = r"[cdkm]m|[km]g|m[lL]|[gLlmhs]|ft|in|yd|mi|lbs?|oz|hrs?|yrs?|[ap]m|[AP]M|mph|sq|of|st|nd|rd|th"
_NOUN = r"(?:(?<=[ /])|(?=[a-z]{4}))(?!and\b|abc|xyz)(?=[a-z]*[aeiouy])[a-zA-Z][a-z]{2,}"
_IN_BRACKETS = r"(?<= )\((?![a-fi-kn-rt-z]\)|xy)[a-zA-Z%][a-zA-Z./' -]*(?:(?<=m|t)\^?[23²³])?\)"
_UNITS = re.compile(
    # After a number ...
    r"(?:(?<=[\d}])|(?<=\\pi))"
    # ... up to six units, each perhaps after a slash, and perhaps squared or cubed ...
    rf"((?: ?/? ?(?:{_ABBREVIATION}|{_NOUN}|{_IN_BRACKETS})(?![a-zA-Z])(?: ?\^\{{?[23]\}}?|[²³])?){{1,6}})"
    # ... at the end of the answer, or of an item in a list.
    r"(?= ?$| ?[,;]| (?:and|or) )"
)
# These words change the number before them, so they must not be dropped as a unit.
_CHANGES_THE_NUMBER = re.compile(
    r"hundred|thousand|illion|dozen|hal[fv]|third|quarter|(?:four|fif|six|seven|eigh|nin|ten)th|squared|cubed|factorial"
    r"|\b(?:or|not|than|plus|minus|least|most|wrong)\b"
)
_SINGLE_LETTER = re.compile(r"(?<![\\(/a-zA-Z])(?:[a-zA-Z]|mg)(?![/a-zA-Z])")
# A letter that is no part of a command, of "and" or "or", of 1e5, or of a name before "=".
_VARIABLE = re.compile(r"(?<![\\\w])\d*(?!and |or |\d)(?![eE]-?\d)[a-zA-Z](?![^,;]*=)")


class Quantity(NamedTuple):
    """An answer, apart from its units."""

    value: str
    units: list[str]
    """One entry for each item of the answer that has a unit."""


def normalise(answer: str) -> str:
    """The answer in the LaTeX that math-verify reads, without type styles and currency signs."""
    answer = " ".join(answer.split())
    for pattern, replacement in _REWRITES:
        answer = re.sub(pattern, replacement, answer)
    return _REPEATING_DECIMAL.sub(_as_fraction, answer).strip().removesuffix(".")


def _as_fraction(decimal: re.Match[str]) -> str:
    """A repeating decimal, which math-verify cannot read, as a fraction."""
    whole, fixed, period = decimal.groups()
    # 0.1666... = (1 + 6/9) / 10, since a period p of n digits is worth p / (10^n - 1).
    value = (int(f"0{whole}{fixed}") + Fraction(int(period), 10 ** len(period) - 1)) / 10 ** len(fixed)
    return f"\\frac{{{value.numerator}}}{{{value.denominator}}}"


def split_units(answer: str, gold: str) -> Quantity:
    """Take the units off a normalised answer. Where in doubt, the answer stays whole.

    Example:
        split_units("5 cm", gold="5") gives the value "5". With the gold answer "5m + 1", the "m" in "5m" is a variable.
    """
    value = _UNITS.sub("", answer).strip()
    units = _UNITS.findall(answer)

    is_formula = _VARIABLE.search(value)
    gold_variables = _SINGLE_LETTER.findall(gold)
    unit_is_variable = any(re.sub(r"[ ^{}\d]", "", unit) in gold_variables for unit in units)
    # A word such as "thousand" is a unit after all if the gold answer has it in brackets: "5 (thousand dollars)".
    gold_unit = gold.partition(" (")[2]
    changes_number = any(word not in gold_unit for word in _CHANGES_THE_NUMBER.findall(" ".join(units).lower()))
    if is_formula or unit_is_variable or changes_number:
        return Quantity(answer.strip(), [])
    return Quantity(value, units)


def is_same_unit(first: str, second: str) -> bool:
    """Whether the units are equal, or one abbreviates the other, as "km" does "kilometres"."""
    # Ignore "square" and "cubic", a plural's "s", and all but letters.
    names = [re.sub(r"sq\w*|cubic|\Bs\b|[^a-z]", "", unit.lower()) for unit in (first, second)]
    short, long = sorted(names, key=len)
    # `in` consumes the iterator, so the short name's letters must occur in the long name in their order.
    remaining = iter(long)
    return long.startswith(short[:1]) and all(letter in remaining for letter in short)
