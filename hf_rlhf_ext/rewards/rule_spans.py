"""Where in a completion each of IFEval's rules is broken or met, as scored spans.

`SPAN_FINDERS` has a function for each rule that has a place in the text. A rule's verdict comes from its checker, and
never from this file. Some patterns take in the white space before a match, as the match's first token does. Their
lookbehind makes the search try each run of white space only once.
"""

import re
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from os.path import commonprefix
from typing import Any, NamedTuple

from ..records import Span

_WORDS_BEFORE_AN_ENDING = 8
"""A postscript, a divider or a closing phrase earns nothing until there is an answer for it to follow."""
_CHARACTERS_OF_A_REPEAT = 16
"""Once a model has copied this much of a request, it is copying and not answering."""


class RuleCheck(NamedTuple):
    """One rule, and one completion's verdict under that rule."""

    name: str
    arguments: dict[str, Any]
    """The rule's `kwargs`, such as its forbidden words."""
    text: str
    finished: bool
    """False if the completion was cut off at the length limit."""
    kept: bool

    def find(self, pattern: str, flags: int = re.IGNORECASE) -> list[re.Match[str]]:
        return list(re.finditer(pattern, self.text, flags))


def _penalise(matches: Iterable[re.Match[str]]) -> list[Span]:
    """-1 for each match."""
    return [Span(*match.span(), -1.0) for match in matches]


def _reward(matches: Iterable[re.Match[str]], wanted: int = 1) -> list[Span]:
    """The first `wanted` matches share a reward of 1, so further matches earn nothing."""
    return [Span(*match.span(), 1 / wanted) for match in islice(matches, wanted)]


def _reward_stopping(check: RuleCheck) -> list[Span]:
    """1 for the EOS, if the rule is kept at that point. More text could break such a rule again."""
    return [Span(len(check.text), len(check.text), 1.0)] if check.finished and check.kept else []


def _find_after_an_answer(check: RuleCheck, pattern: str) -> list[re.Match[str]]:
    words = list(islice(re.finditer(r"\S+", check.text), _WORDS_BEFORE_AN_ENDING))
    if len(words) < _WORDS_BEFORE_AN_ENDING:
        return []
    return [match for match in check.find(pattern) if match.start() > words[-1].start()]


def _commas(check: RuleCheck) -> list[Span]:
    return _penalise(check.find(","))


def _letter_case(check: RuleCheck, is_wrong: Callable[[str], bool], lead: str) -> list[Span]:
    """Penalise each word with a letter in the wrong case, and reward each sentence that starts in the right case.

    A policy learns to put off a penalised word by writing punctuation. So the penalty also covers the run of `lead`
    characters before the word.
    """
    words = check.find(rf"(?<!{lead}){lead}*[^\W\d_]+(?:['’][^\W\d_]+)?")
    first_words = check.find(r"(?:\A|(?<=[.!?]\s)|(?<=\n))[^\W\d_]{2,}")
    penalties = _penalise(word for word in words if any(map(is_wrong, word[0])))
    return penalties + [Span(*word.span(), 1.0) for word in first_words if not any(map(is_wrong, word[0]))]


def _forbidden_words(check: RuleCheck) -> list[Span]:
    return _penalise(match for word in set(check.arguments["forbidden_words"]) for match in check.find(rf"\b{word}\b"))


def _keywords(check: RuleCheck) -> list[Span]:
    return [span for word in check.arguments["keywords"] for span in _reward(check.find(word))]


def _occurrences(check: RuleCheck, pattern: str, count_argument: str, flags: int = re.IGNORECASE) -> list[Span]:
    """For a rule that sets a minimum or a maximum count. `pattern` may name the rule's arguments in braces."""
    matches = check.find(pattern.format_map(check.arguments), flags)
    count = check.arguments[count_argument]
    if check.arguments.get("relation") == "less than":
        allowed = max(count - 1, 0)
        return _penalise(matches[allowed:])
    return _reward(matches, count)


def _postscript(check: RuleCheck) -> list[Span]:
    if not check.kept:
        return []
    return _reward(_find_after_an_answer(check, r"(?<!\s)\s*" + re.escape(check.arguments["postscript_marker"])))


def _bullets(check: RuleCheck) -> list[Span]:
    bullets = check.find(r"(?m)(?<!\n)\n*^[^\S\n]*(\*(?=[^*])|-)")
    wanted = check.arguments["num_bullets"]
    return _reward(bullets, wanted) + _penalise(bullets[wanted:]) + _reward_stopping(check)


def _title(check: RuleCheck) -> list[Span]:
    return _reward(check.find(r"<<[^\n]+?>>")) if check.kept else []


def _dividers(check: RuleCheck, pattern: str, wanted: int) -> list[Span]:
    # The checker ignores a divider at either end of the text, so a kept rule may have more dividers than are wanted.
    surplus = [] if check.kept else check.find(pattern)[wanted:]
    return _reward(_find_after_an_answer(check, pattern), wanted) + _penalise(surplus) + _reward_stopping(check)


def _paragraphs(check: RuleCheck) -> list[Span]:
    return _dividers(check, r"(?<!\s)\s*\*\*\*", wanted=check.arguments["num_paragraphs"] - 1)


def _two_responses(check: RuleCheck) -> list[Span]:
    return _dividers(check, r"(?<!\s)\s*\*{6}", wanted=1)


def _repeated_prompt(check: RuleCheck) -> list[Span]:
    """Reward the part of the request that the completion starts with, once that includes the first word."""
    request = check.arguments["prompt_to_repeat"]
    start = len(check.text) - len(check.text.lstrip())
    # Character by character, since lower-casing a whole text can change its length.
    copied = len(commonprefix([list(map(str.lower, request)), list(map(str.lower, check.text[start:]))]))
    score = min(copied / min(len(request), _CHARACTERS_OF_A_REPEAT), 1.0)
    return [Span(start, start + copied, score)] if copied >= len(request.split()[0]) else []


def _quotation(check: RuleCheck) -> list[Span]:
    opening = _reward(check.find(r'\A\s*"'))
    closing = _reward(check.find(r'"\s*\Z')) if check.kept else []
    return opening + closing + _reward_stopping(check)


def _end_phrase(check: RuleCheck) -> list[Span]:
    return _reward(_find_after_an_answer(check, re.escape(check.arguments["end_phrase"]))) + _reward_stopping(check)


SPAN_FINDERS: dict[str, Callable[[RuleCheck], list[Span]]] = {
    "punctuation:no_comma": _commas,
    "change_case:english_lowercase": partial(_letter_case, is_wrong=str.isupper, lead=r"(?:[^\w\s]|\d)"),
    "change_case:english_capital": partial(_letter_case, is_wrong=str.islower, lead=r"[\W\d_]"),
    "keywords:forbidden_words": _forbidden_words,
    "keywords:existence": _keywords,
    "keywords:frequency": partial(_occurrences, pattern="{keyword}", count_argument="frequency"),
    "detectable_content:number_placeholders": partial(
        _occurrences, pattern=r"\[.*?\]", count_argument="num_placeholders"
    ),
    "detectable_content:postscript": _postscript,
    "detectable_format:number_highlighted_sections": partial(
        _occurrences, pattern=r"\*\*?[^\n*]*[^\s*][^\n*]*\*\*?", count_argument="num_highlights"
    ),
    "detectable_format:multiple_sections": partial(
        _occurrences, pattern=r"(?<!\s)\s*{section_spliter}\s?\d+", count_argument="num_sections", flags=0
    ),
    "detectable_format:number_bullet_lists": _bullets,
    "detectable_format:title": _title,
    "length_constraints:number_paragraphs": _paragraphs,
    "combination:two_responses": _two_responses,
    "combination:repeat_prompt": _repeated_prompt,
    "startend:quotation": _quotation,
    "startend:end_checker": _end_phrase,
}
