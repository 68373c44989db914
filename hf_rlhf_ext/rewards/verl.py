"""Reward functions written for verl."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsFloat

from .protocol import RewardError, name_of, texts_of

_ARGUMENTS = ["data_source", "solution_str", "ground_truth", "extra_info"]
_BATCHED = [f"{name}s" for name in _ARGUMENTS]


def from_verl(compute_score: Callable[..., Any]) -> Callable[..., list[float | None]]:
    """A reward that calls `compute_score(data_source, solution_str, ground_truth, extra_info=None)` for each row.

    verl's other two forms work too: `(solution, ground_truth, ...)`, and a batch at a time with `solution_strs`. A
    score is a number or `{"score": number, ...}`. Of the other keys, numbers are logged as metrics, and all go to the
    table of completions.
    """
    return VerlReward(compute_score)


class VerlReward:
    def __init__(self, compute_score: Callable[..., Any]) -> None:
        self.__name__ = name_of(compute_score)
        self._compute_score = compute_score
        signature = inspect.signature(compute_score)
        self._is_batched = "solution_strs" in signature.parameters
        self._positional, self._named = _arguments_of(signature)
        try:
            self._call(signature.bind, dict.fromkeys(_ARGUMENTS + _BATCHED))
        except TypeError:
            raise ValueError(
                f"from_verl expects a function of ({', '.join(_ARGUMENTS)}); {self.__name__} takes {signature}."
            ) from None
        if inspect.iscoroutinefunction(compute_score):
            raise ValueError(f"from_verl takes no async function. Write {self.__name__} as one of `completions`.")

    def __call__(
        self,
        *,
        completions: Sequence[Any] | None = None,
        completion_texts: Sequence[str] | None = None,
        log_metric: Callable[[str, float], None] | None = None,
        log_extra: Callable[[str, list[Any]], None] | None = None,
        **columns: Any,
    ) -> list[float | None]:
        texts = texts_of(completions, completion_texts)
        given = {name: list(columns.get(name, [None] * len(texts))) for name in _ARGUMENTS} | {"solution_str": texts}
        given["data_source"] = [source or "" for source in given["data_source"]]
        batch = self._score_batch(given) if self._is_batched else None
        scores, details = [], []
        for row, text in enumerate(texts):
            try:
                values = {name: column[row] for name, column in given.items()}
                result = self._call(self._compute_score, values) if batch is None else batch[row]
                details.append(dict(result) if isinstance(result, Mapping) else {"score": result})
                scores.append(_score(details[-1]))
            except Exception as error:
                raise RewardError(f"{self.__name__} failed on the completion {text[:200]!r}: {error!r}") from error
        for key in sorted({key for detail in details for key in detail} - {"score"}):
            column: list[Any] = [detail.get(key) for detail in details]
            if log_extra is not None:
                log_extra(f"{self.__name__}/{key}", column)
            numbers = [float(value) for value in column if _is_finite_number(value)]
            if log_metric is not None and numbers:
                log_metric(f"{self.__name__}/{key}", sum(numbers) / len(numbers))
        return scores

    def _score_batch(self, given: dict[str, list[Any]]) -> list[Any]:
        results = list(self._call(self._compute_score, {f"{name}s": column for name, column in given.items()}))
        if len(results) != len(given["solution_str"]):
            raise RewardError(f"{self.__name__} gave {len(results)} scores for {len(given['solution_str'])} solutions")
        return results

    def _call(self, function: Callable[..., Any], values: dict[str, Any]) -> Any:
        return function(*(values[name] for name in self._positional), **{name: values[name] for name in self._named})


def _arguments_of(signature: inspect.Signature) -> tuple[list[str], list[str]]:
    """Those to pass by position, and those to pass by name."""
    names, kinds = list(signature.parameters), {parameter.kind for parameter in signature.parameters.values()}
    takes_any = bool(kinds & {inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL})
    if "solution_strs" in names:
        return [], [name for name in _BATCHED if takes_any or name in names]
    if "solution_str" in names or kinds == {inspect.Parameter.VAR_KEYWORD}:
        return [], [name for name in _ARGUMENTS if takes_any or name in names]
    needed = [x for x in signature.parameters.values() if x.default is x.empty and x.kind < x.VAR_POSITIONAL]
    starts_with_source = "source" in "".join(names[:1]) or names[2:3] == ["ground_truth"]
    if names[1:2] == ["ground_truth"] or len(needed) == 2 and not starts_with_source:  # as verl's own scorers are
        return ["solution_str", "ground_truth"], [name for name in ("data_source", "extra_info") if name in names]
    return _ARGUMENTS[: 4 if takes_any else max(len(names), 3)], []


def _score(detail: dict[str, Any]) -> float | None:
    if "score" not in detail:
        raise ValueError(f'it returned the keys {", ".join(map(str, detail))}, without "score"')
    if detail["score"] is not None and not _is_finite_number(detail["score"]):
        raise ValueError(f"its score is {detail['score']!r}; expected a finite number")
    return None if detail["score"] is None else float(detail["score"])


def _is_finite_number(value: object) -> bool:
    if isinstance(value, str) or not isinstance(value, SupportsFloat):
        return False
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, RuntimeError):  # An array.
        return False
