"""A reward that compares each value of a JSON answer with the right one. See docs/extract.md."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from ..data.errors import count_and_warn
from ..records import Content, Rows, Span
from .alignment import FinalSpan, WholeSpan
from .json_answer import MAX_DEPTH, JsonAnswer, Node, Place, read_answers, read_json
from .protocol import DenseReward, LogMetric, read_column

_ABSENT_OR_NULL = object()
"""Stands in the truth for a key whose value was None. Arrow gives each row the keys of all other rows, as None."""


class JsonFields(DenseReward):
    """Scores each field of a JSON answer against the row's truth, and each fault where it happened.

    A *field* is a string, number, boolean, null, empty object or empty list, at any depth. For a truth of n fields:

        a right value                       +1
        a wrong or missing value            -1
        an extra or repeated key, or item   -1
        a syntax error                      -1
        the whole answer                    +1 with just the truth's keys and items, -1 with others,
                                            -(2n + 1) if it does not parse

    So the right answer earns n + 1, and any other less. The reach is "span" unless the run sets another.

    Args:
        truth: The dataset's column that holds the right answer: an object, a list, or JSON text of either.

    Example:
        GRPOTrainer(model, JsonFields(), args, [{"prompt": "Give Ann's age as JSON.", "ground_truth": {"age": 31}}])
    """

    reach = "span"

    def __init__(self, truth: str = "ground_truth") -> None:
        if not isinstance(truth, str):
            raise ValueError(f"truth is the name of a column of the dataset, and not {truth!r:.80}.")
        self.truth = truth
        self._counts: Counter[str] = Counter()

    def __call__(
        self,
        *,
        completions: Sequence[Content] | None = None,
        completion_texts: Sequence[str] | None = None,
        finished: Sequence[bool] | None = None,
        log_metric: LogMetric | None = None,
        **columns: Any,
    ) -> list[list[Span] | None]:
        """For each completion its spans, of which the last is the whole answer's; or None if the truth is unusable."""
        if self.truth not in columns:
            raise ValueError(self._no_column())
        rewards: list[list[Span] | None] = []
        fractions_right = []
        parsed = []
        for answer, given in zip(
            read_answers(completions, completion_texts, finished), columns[self.truth], strict=True
        ):
            try:
                truth = _read_truth(given)
            except ValueError:  # `check_dataset` has seen only the first rows of a stream
                count_and_warn("JsonFields", self._counts, Counter([f"scored None, for an unusable {self.truth}"]))
                rewards.append(None)
                continue
            rewards.append(_Comparison(answer).spans(truth))
            fractions_right.append(_fraction_right(answer, truth))
            parsed.append(answer.parses)
        if log_metric is not None and parsed:
            log_metric("fields_right", fmean(fractions_right))
            log_metric("json_parsed", fmean(parsed))
        return rewards

    def check_dataset(self, dataset: Rows) -> None:
        """Refuse a row whose truth is missing, or is no JSON object or list."""
        truths = read_column(dataset, self.truth)
        if truths is None:
            raise ValueError(self._no_column())
        for index, truth in enumerate(truths):
            try:
                _read_truth(truth)
            except ValueError as error:
                raise ValueError(
                    f'JsonFields cannot use row {index} of the dataset: "{self.truth}" {error}. Fix the row, or leave '
                    "it out."
                ) from None

    def _no_column(self) -> str:
        return f'JsonFields needs the right answers in the column "{self.truth}". JsonFields(truth=...) names another.'


class _Comparison:
    """Scores one answer."""

    def __init__(self, answer: JsonAnswer) -> None:
        self._answer = answer
        self._values: list[Span] = []
        self._faults = [Span(*place, -1.0) for place in answer.syntax_errors + answer.faults_of_form]

    def spans(self, truth: Any) -> list[Span]:
        """The scores of the values and faults in the order of the text, and then the score for the whole."""
        answer = self._answer
        if answer.root is None:
            self._charge(answer.syntax_errors[-1], _count_fields(truth))
        else:
            self._compare(answer.root, truth)

        if not answer.parses:
            # This outweighs the difference between all values right and all wrong, as no program can use the answer.
            whole = -(2.0 * _count_fields(truth) + 1)
        elif self._faults:
            whole = -1.0
        else:
            whole = 1.0
        return [*sorted(self._values + self._faults), WholeSpan(0, len(answer.text), whole)]

    def _compare(self, node: Node, truth: Any) -> None:
        expected = _children(truth)
        if not expected:
            is_right = node.is_complete and _are_equal(node.value, truth)
            self._values.append(Span(*node.place, 1.0 if is_right else -1.0))
            return
        if type(node.value) is not type(truth):
            self._charge(node.place, _count_fields(truth))
            return

        for key, child in node.children.items():
            if key in expected:
                self._compare(child, expected[key])
            elif not (child.value is None and isinstance(truth, dict) and key in truth):
                self._charge(child.place_with_key, 1)
        # An omission's span is the whole object or list. A penalty on its closing bracket alone would teach a model to
        # put that bracket off, by writing keys without end.
        if missing := sum(_count_fields(value) for key, value in expected.items() if key not in node.children):
            last = node.place if node.is_complete else self._answer.syntax_errors[-1]
            reaches_the_ending = last.start == len(self._answer.text)
            self._faults.append((FinalSpan if reaches_the_ending else Span)(node.start, last.end, -float(missing)))

    def _charge(self, place: Place, count: int) -> None:
        self._faults.append(Span(*place, -float(count)))


def _children(truth: Any) -> dict[Any, Any]:
    """The members that an object must have, by key, or a list's items, by index. A field has none."""
    if isinstance(truth, dict):
        return {key: value for key, value in truth.items() if value is not _ABSENT_OR_NULL}
    return dict(enumerate(truth)) if isinstance(truth, list) else {}


def _count_fields(truth: Any) -> int:
    return sum(map(_count_fields, _children(truth).values())) or 1


def _are_equal(value: Any, field: Any) -> bool:
    """As in JSON Schema, 1.0 equals 1, and true does not."""
    if isinstance(field, dict):  # any key that it has is `_ABSENT_OR_NULL`
        return isinstance(value, dict) and all(key in field and member is None for key, member in value.items())
    return value == field and isinstance(value, bool) == isinstance(field, bool)


def _fraction_right(answer: JsonAnswer, truth: Any) -> float:
    """The fraction of the truth's fields that a program would read rightly. Of a repeated key, it reads the last."""
    if answer.root is None or not answer.parses:
        return 0.0
    return fmean(_fields_right(json.loads(answer.text[answer.root.start : answer.root.end]), truth))


def _fields_right(value: Any, truth: Any) -> Iterator[bool]:
    """For each field of `truth`, whether `value` has it right."""
    expected = _children(truth)
    if not expected:
        yield _are_equal(value, truth)
        return
    found = _children(value) if type(value) is type(truth) else {}
    for key, child in expected.items():
        if key in found:
            yield from _fields_right(found[key], child)
        else:
            yield from [False] * _count_fields(child)


def _read_truth(given: object) -> Any:
    """A row's truth as dicts and lists. The message of a ValueError completes a sentence about the column."""
    if given is None:
        raise ValueError("is missing")
    try:
        text = given if isinstance(given, str) else json.dumps(given, default=_from_array)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"cannot be written as JSON ({error})") from None

    truth = read_json(text)
    if truth.root is None or not truth.parses:
        position = truth.syntax_errors[0].start
        found = repr(text[position : position + 20]) if position < len(text) else "where it ends"
        raise ValueError(
            f"is not valid JSON at character {position}, {found}. Its numbers must be finite, and its depth at most "
            f"{MAX_DEPTH}"
        )
    if truth.repeated:
        start, end = truth.repeated[0].place_with_key
        raise ValueError(f"repeats a key, in {text[start:end]!r:.60}")
    if not isinstance(truth.root.value, dict | list):
        raise ValueError(f"is {text!r:.60}; expected an object or a list")
    return truth.root.value if isinstance(given, str) else _with_optional_nulls(truth.root.value)


def _from_array(value: Any) -> Any:
    """pandas gives lists and numbers as NumPy's."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"it holds a {type(value).__name__}")
    return value.tolist()


def _with_optional_nulls(truth: Any) -> Any:
    if isinstance(truth, dict):
        return {key: _ABSENT_OR_NULL if value is None else _with_optional_nulls(value) for key, value in truth.items()}
    return list(map(_with_optional_nulls, truth)) if isinstance(truth, list) else truth
