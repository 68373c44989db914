"""IFEval's rules (Zhou et al., 2023) as a reward. See docs/instructions.md.

The package `if-verifiable` says whether a completion keeps a rule, and `rule_spans.py` says where.
"""

import json
import logging
import re
from collections.abc import Container, Sequence
from statistics import fmean
from typing import Any, NamedTuple, Protocol

from ..records import Content, Rows, Span
from ..terminal import get_logger
from .protocol import DenseReward, LogMetric, model_texts, read_column
from .rule_spans import SPAN_FINDERS, RuleCheck

logger = get_logger(__name__)

RuleNames = str | Sequence[str]
RuleArguments = str | Sequence[dict[str, Any] | None]
"""A row's `instruction_id_list` and `kwargs`. A CSV file holds each list as JSON text."""


class _Rule(NamedTuple):
    name: str
    arguments: dict[str, Any]


class _Checker(Protocol):
    """What we use of `if-verifiable`'s class for a rule."""

    def get_instruction_args(self) -> dict[str, Any] | None: ...

    def check_following(self, value: str) -> bool: ...


class InstructionRules(DenseReward):
    """Gives -1 to each place where a rule is broken, and up to 1 to each place where a rule is met.

    Rows need the columns `instruction_id_list` and `kwargs`, as IFEval has them. Some rules, such as a limit on the
    number of words, have no place in the text. The method `the_rest` is a reward function for those.

    Example:
        rules = InstructionRules()
        PPOTrainer(model, [rules, rules.the_rest], args, rows)
    """

    reach = "span"

    def __call__(self, log_metric: LogMetric | None = None, **arguments: Any) -> list[list[Span] | None]:
        """For each completion, the spans of its rules; or None if none of its rules has a place."""
        rows = _check_completions(**arguments)
        if log_metric is not None and any(rows):
            log_metric("rules_kept", fmean(_fraction_kept(checks) for checks in rows if checks))
            all_checks = [check for checks in rows for check in checks]
            for name in dict.fromkeys(check.name for check in all_checks):
                log_metric(f"rules_kept/{name}", _fraction_kept([x for x in all_checks if x.name == name]))

        rewards: list[list[Span] | None] = []
        for checks in rows:
            placed = [check for check in checks if check.name in SPAN_FINDERS]
            spans = [span for check in placed for span in SPAN_FINDERS[check.name](check)]
            rewards.append(spans if placed else None)
        return rewards

    def the_rest(self, **arguments: Any) -> list[float | None]:
        """A reward function: how many of the rules that have no place are kept; or None for a row with no such rule."""
        rows = _check_completions(**arguments, skipped_rules=SPAN_FINDERS)
        return [float(sum(check.kept for check in checks)) if checks else None for checks in rows]

    def share_kept(self, **arguments: Any) -> list[float | None]:
        """A reward function: the fraction of all of a row's rules that are kept. It suits trainers of one number."""
        return [_fraction_kept(checks) if checks else None for checks in _check_completions(**arguments)]

    def check_dataset(self, dataset: Rows) -> None:
        """Refuse a row with an unknown rule, or with arguments that the rule's checker would not use as they are."""
        all_names = read_column(dataset, "instruction_id_list")
        all_arguments = read_column(dataset, "kwargs")
        if all_names is None or all_arguments is None:
            raise ValueError("InstructionRules needs the columns instruction_id_list and kwargs, as IFEval has them.")
        validated = set()
        for index, (names, arguments) in enumerate(zip(all_names, all_arguments, strict=True)):
            try:
                for rule in _read_rules(names, arguments):
                    if repr(rule) not in validated:
                        validated.add(repr(rule))
                        _validate(rule)
            except (ValueError, TypeError, AttributeError, KeyError, re.error) as error:
                raise ValueError(f"InstructionRules cannot use row {index} of the dataset: {error}") from None


def _fraction_kept(checks: list[RuleCheck]) -> float:
    return fmean(check.kept for check in checks)


def _check_completions(
    instruction_id_list: Sequence[RuleNames],
    kwargs: Sequence[RuleArguments],
    completions: Sequence[Content] | None = None,
    completion_texts: Sequence[str] | None = None,
    finished: Sequence[bool] | None = None,
    skipped_rules: Container[str] = (),
    **_columns: object,
) -> list[list[RuleCheck]]:
    """Each completion's verdict under each of its rules. A completion that a checker cannot read has no verdicts."""
    texts = model_texts(completions, completion_texts)
    finished = finished or [True] * len(texts)
    rows = []
    for names, arguments, text, has_ended in zip(instruction_id_list, kwargs, texts, finished, strict=True):
        rules = [rule for rule in _read_rules(names, arguments) if rule.name not in skipped_rules]
        try:
            rows.append([RuleCheck(rule.name, rule.arguments, text, has_ended, _keeps(text, rule)) for rule in rules])
        except (RecursionError, IndexError) as error:  # as for JSON that is nested a thousand deep
            kind = type(error).__name__
            logger.warning(f"InstructionRules: a checker raised {kind} on a completion, which gets None.")
            rows.append([])
    return rows


def _keeps(text: str, rule: _Rule) -> bool:
    """As in IFEval, a blank text keeps no rule."""
    return bool(text.strip() and _build_checker(rule).check_following(text))


def _read_rules(names: RuleNames, arguments: RuleArguments) -> list[_Rule]:
    """One row's rules, from its two columns."""
    name_list = json.loads(names) if isinstance(names, str) else names
    argument_list = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not name_list or len(name_list) != len(argument_list or ()):
        raise ValueError(
            f"it has {len(name_list or ())} rules and {len(argument_list or ())} kwargs; expected as many, 1 or more."
        )
    rules = []
    for name, given in zip(name_list, argument_list, strict=True):
        # Arrow gives each rule the arguments of all other rules, as None.
        rules.append(_Rule(name, {key: _tidy(value) for key, value in (given or {}).items() if value is not None}))
    return rules


def _tidy(value: object) -> object:
    if isinstance(value, float):  # a table may have turned the count 3 into 3.0
        return int(value)
    return value.strip() if isinstance(value, str) else value


def _build_checker(rule: _Rule) -> _Checker:
    try:
        from if_verifiable.ifeval.instructions_registry import INSTRUCTION_DICT
        from langdetect import DetectorFactory
    except ImportError:
        raise ImportError("InstructionRules needs its checkers: pip install 'hf-rlhf-ext[instructions]'") from None
    if rule.name not in INSTRUCTION_DICT:
        raise ValueError(f"there is no rule {rule.name!r}. The rules are {', '.join(INSTRUCTION_DICT)}.")
    DetectorFactory.seed = 0  # language detection samples at random, and would give one text different verdicts
    logging.root.addFilter(_is_safe_to_log)
    checker = INSTRUCTION_DICT[rule.name](rule.name)
    checker.build_description(**rule.arguments)
    return checker


def _is_safe_to_log(record: logging.LogRecord) -> bool:
    """The checkers log a completion of no known language as it is, with any terminal control characters."""
    return not str(record.msg).startswith("Unable to detect language")


def _validate(rule: _Rule) -> None:
    """Raise ValueError if the checker cannot run, or replaces a missing or unusable argument with a random one."""
    checker = _build_checker(rule)
    for key, used in (checker.get_instruction_args() or {}).items():
        given = rule.arguments.get(key)
        if _comparable(given) != _comparable(used):
            raise ValueError(f"the rule {rule.name} has {key}={given!r}, which its checker would replace.")
    try:
        checker.check_following("A text to try.")
    except LookupError:
        raise ValueError(f"the rule {rule.name} needs NLTK's data: python -m nltk.downloader punkt_tab") from None


def _comparable(value: object) -> object:
    """The checkers sort lists of words and lower-case some texts, which changes no rule."""
    if isinstance(value, list):
        return set(value)
    return value.lower() if isinstance(value, str) else value
