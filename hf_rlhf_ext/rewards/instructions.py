"""IFEval's rules as a reward: `if-verifiable` gives the verdicts, this file the places. See docs/instructions.md."""

import json
import logging
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice
from os.path import commonprefix
from statistics import fmean
from typing import Any, NamedTuple

from ..records import Rows, Span
from ..terminal import get_logger
from .protocol import DenseReward, FinalSpan, read_column, model_texts

logger = get_logger(__name__)

_WORDS_BEFORE_AN_ENDING = 8
"""A postscript or a closing phrase earns nothing until there is an answer for it to follow."""
_CHARACTERS_OF_A_REPEAT = 16
"""Once a model has copied this much of a request, it is copying and not answering."""


class _Case(NamedTuple):
    """A rule, and a completion's verdict under it."""

    name: str
    arguments: dict[str, Any]
    text: str
    finished: bool
    kept: bool

    def found(self, pattern: str, flags: int = re.IGNORECASE) -> list[re.Match[str]]:
        return list(re.finditer(pattern, self.text, flags))


class InstructionRules(DenseReward):
    """A fine of 1 at each place where a rule is broken, and a payment of up to 1 at each where one is met.

    Rows have `instruction_id_list` and `kwargs`, as IFEval's do. Rules that have no place are left to `the_rest`.
    """

    reach = "span"

    def __call__(self, log_metric: Callable[..., None] | None = None, **arguments: Any) -> list[list[Span] | None]:
        rows = _cases(**arguments)
        if log_metric is not None and any(rows):
            log_metric("rules_kept", fmean(fmean(case.kept for case in row) for row in rows if row))
            for name in dict.fromkeys(case.name for row in rows for case in row):
                log_metric(f"rules_kept/{name}", fmean(case.kept for row in rows for case in row if case.name == name))
        places = [[_PLACES[case.name](case) for case in row if case.name in _PLACES] for row in rows]
        return [[span for spans in row for span in spans] if row else None for row in places]

    def the_rest(self, **arguments: Any) -> list[float | None]:
        """1 for each rule that is kept, of those that have no place."""
        rows = _cases(**arguments, without=_PLACES)
        return [float(sum(case.kept for case in row)) if row else None for row in rows]

    def share_kept(self, **arguments: Any) -> list[float | None]:
        """Of all of a row's rules: the usual reward for a trainer that takes one number."""
        return [fmean(case.kept for case in row) if row else None for row in _cases(**arguments)]

    def check_dataset(self, dataset: Rows) -> None:
        names, given = (read_column(dataset, name) for name in ("instruction_id_list", "kwargs"))
        if names is None or given is None:
            raise ValueError("InstructionRules needs the columns instruction_id_list and kwargs, as IFEval has them.")
        tried = set()
        for index, row in enumerate(zip(names, given, strict=True)):
            try:
                for name, arguments in _rules(*row):
                    if (key := (name, repr(arguments))) not in tried:
                        tried.add(key)
                        _try(name, arguments)
            except (ValueError, TypeError, AttributeError, KeyError, re.error) as error:
                raise ValueError(f"InstructionRules cannot use row {index} of the dataset: {error}") from None


def _rules(names: Any, given: Any) -> list[tuple[str, dict[str, Any]]]:
    """A table holds lists as JSON. Arrow gives each rule every other's arguments as None, and may make 3 into 3.0."""
    names, given = (json.loads(each) if isinstance(each, str) else each for each in (names, given))
    if not names or len(names) != len(given or ()):
        raise ValueError(f"it has {len(names or ())} rules and {len(given or ())} kwargs; expected as many, 1 or more.")
    return [
        (name, {key: _tidied(x) for key, x in (own or {}).items() if x is not None})
        for name, own in zip(names, given, strict=True)
    ]


def _tidied(value: Any) -> Any:
    return int(value) if isinstance(value, float) else value.strip() if isinstance(value, str) else value


def _checker(name: str, arguments: dict[str, Any]) -> Any:
    try:
        from if_verifiable.ifeval.instructions_registry import INSTRUCTION_DICT
        from langdetect import DetectorFactory
    except ImportError:
        raise ImportError("InstructionRules needs its checkers: pip install 'hf-rlhf-ext[instructions]'") from None
    if name not in INSTRUCTION_DICT:
        raise ValueError(f"there is no rule {name!r}. The rules are {', '.join(INSTRUCTION_DICT)}.")
    DetectorFactory.seed = 0  # or a text's language would be drawn anew each time
    logging.root.addFilter(_quotes_no_completion)
    checker = INSTRUCTION_DICT[name](name)
    checker.build_description(**arguments)
    return checker


def _quotes_no_completion(record: logging.LogRecord) -> bool:
    """The checkers would write a text of no known language to the terminal as it is."""
    return not str(record.msg).startswith("Unable to detect language")


def _try(name: str, arguments: dict[str, Any]) -> None:
    """A checker draws at random an argument that is missing or that it does not accept."""
    checker = _checker(name, arguments)
    for key, used in (checker.get_instruction_args() or {}).items():
        if _plain(arguments.get(key)) != _plain(used):
            raise ValueError(f"the rule {name} has {key}={arguments.get(key)!r}, which its checker would replace.")
    try:
        checker.check_following("A text to try.")
    except LookupError:
        raise ValueError(f"the rule {name} needs NLTK's data: python -m nltk.downloader punkt_tab") from None


def _plain(value: Any) -> Any:
    return set(value) if isinstance(value, list) else value.lower() if isinstance(value, str) else value


def _cases(
    instruction_id_list: Sequence[Any],
    kwargs: Sequence[Any],
    completions: Any = None,
    completion_texts: Any = None,
    finished: Sequence[bool] | None = None,
    without: Iterable[str] = (),
    **_others: Any,
) -> list[list[_Case]]:
    texts = model_texts(completions, completion_texts)
    rows = []
    for names, given, text, ended in zip(
        instruction_id_list, kwargs, texts, finished or [True] * len(texts), strict=True
    ):
        rules = [(name, own) for name, own in _rules(names, given) if name not in without]
        try:
            rows.append(
                [
                    _Case(*rule, text, ended, bool(text.strip() and _checker(*rule).check_following(text)))
                    for rule in rules
                ]
            )
        except (RecursionError, IndexError) as error:  # as for JSON that is nested a thousand deep
            logger.warning(
                f"InstructionRules: a checker raised {type(error).__name__} on a completion, which gets None."
            )
            rows.append([])
    return rows


def _fines(matches: Iterable[re.Match[str]]) -> list[Span]:
    return [Span(*match.span(), -1.0) for match in matches]


def _payments(matches: Iterable[re.Match[str]], wanted: int = 1) -> list[Span]:
    return [Span(*match.span(), 1 / wanted) for match in islice(matches, wanted)]


def _at_the_end(case: _Case) -> list[Span]:
    """Ending is paid for once the rule is kept."""
    return [FinalSpan(len(case.text), len(case.text), 1.0)] if case.finished and case.kept else []


def _after_an_answer(case: _Case, pattern: str) -> list[re.Match[str]]:
    words = list(islice(re.finditer(r"\S+", case.text), _WORDS_BEFORE_AN_ENDING))
    if len(words) < _WORDS_BEFORE_AN_ENDING:
        return []
    return [match for match in case.found(pattern) if match.start() > words[-1].start()]


def _counted(case: _Case, pattern: str, count: str, flags: int = re.IGNORECASE) -> list[Span]:
    matches, limit = case.found(pattern.format_map(case.arguments), flags), case.arguments[count]
    if case.arguments.get("relation") == "less than":
        return _fines(matches[max(limit - 1, 0) :])
    return _payments(matches, limit)


def _in_one_case(case: _Case, is_wrong: Callable[[str], bool], lead: str) -> list[Span]:
    """A model learns to put off a fined word with marks. So its `lead` shares the fine, and a right start is paid."""
    words = case.found(rf"(?<!{lead}){lead}*[^\W\d_]+(?:['’][^\W\d_]+)?")
    wrong = [word for word in words if any(map(is_wrong, word[0]))]
    starts = case.found(r"(?:\A|(?<=[.!?]\s)|(?<=\n))[^\W\d_]{2,}")
    return _fines(wrong) + [Span(*word.span(), 1.0) for word in starts if not any(map(is_wrong, word[0]))]


def _bullets(case: _Case) -> list[Span]:
    marks, wanted = case.found(r"(?m)(?<!\n)\n*^[^\S\n]*(\*(?=[^*])|-)"), case.arguments["num_bullets"]
    return _payments(marks, wanted) + _fines(marks[wanted:]) + _at_the_end(case)


def _dividers(case: _Case, pattern: str, wanted: int) -> list[Span]:
    surplus = [] if case.kept else case.found(pattern)[wanted:]  # the checker passes over one at either end
    return _payments(_after_an_answer(case, pattern), wanted) + _fines(surplus) + _at_the_end(case)


def _repeated(case: _Case) -> list[Span]:
    request, start = case.arguments["prompt_to_repeat"], len(case.text) - len(case.text.lstrip())
    count = len(commonprefix([[*map(str.lower, request)], [*map(str.lower, case.text[start:])]]))
    share = min(count / min(len(request), _CHARACTERS_OF_A_REPEAT), 1.0)
    return [Span(start, start + count, share)] if count >= len(request.split()[0]) else []


_PLACES: dict[str, Callable[[_Case], list[Span]]] = {
    "punctuation:no_comma": lambda case: _fines(case.found(",")),
    "change_case:english_lowercase": partial(_in_one_case, is_wrong=str.isupper, lead=r"(?:[^\w\s]|\d)"),
    "change_case:english_capital": partial(_in_one_case, is_wrong=str.islower, lead=r"[\W\d_]"),
    "keywords:forbidden_words": lambda case: _fines(
        match for word in set(case.arguments["forbidden_words"]) for match in case.found(rf"\b{word}\b")
    ),
    "keywords:existence": lambda case: [
        span for word in case.arguments["keywords"] for span in _payments(case.found(word))
    ],
    "keywords:frequency": partial(_counted, pattern="{keyword}", count="frequency"),
    "detectable_content:number_placeholders": partial(_counted, pattern=r"\[.*?\]", count="num_placeholders"),
    "detectable_content:postscript": lambda case: _payments(
        _after_an_answer(case, r"(?<!\s)\s*" + re.escape(case.arguments["postscript_marker"])) if case.kept else ()
    ),
    "detectable_format:number_highlighted_sections": partial(
        _counted, pattern=r"\*\*?[^\n*]*[^\s*][^\n*]*\*\*?", count="num_highlights"
    ),
    "detectable_format:multiple_sections": partial(
        _counted, pattern=r"(?<!\s)\s*{section_spliter}\s?\d+", count="num_sections", flags=0
    ),
    "detectable_format:number_bullet_lists": _bullets,
    "detectable_format:title": lambda case: _payments(case.found(r"<<[^\n]+?>>") if case.kept else ()),
    "length_constraints:number_paragraphs": lambda case: _dividers(
        case, r"(?<!\s)\s*\*\*\*", case.arguments["num_paragraphs"] - 1
    ),
    "combination:two_responses": lambda case: _dividers(case, r"(?<!\s)\s*\*{6}", 1),
    "combination:repeat_prompt": _repeated,
    "startend:quotation": lambda case: (
        _payments(case.found(r'\A\s*"')) + _payments(case.found(r'"\s*\Z') if case.kept else ()) + _at_the_end(case)
    ),
    "startend:end_checker": lambda case: (
        _payments(_after_an_answer(case, re.escape(case.arguments["end_phrase"]))) + _at_the_end(case)
    ),
}
