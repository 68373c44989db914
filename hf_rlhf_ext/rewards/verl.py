"""Reward functions written for verl."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsFloat

from .protocol import RewardError, name_of, texts_of

_ARGUMENTS = ["data_source", "solution_str", "ground_truth", "extra_info"]


def from_verl(compute_score: Callable[..., Any]) -> Callable[..., list[float | None]]:
    """A reward that calls `compute_score(data_source, solution_str, ground_truth, extra_info=None)` for each row.

    It may return a number or `{"score": number, ...}`. Of the other keys, numbers are logged as metrics, and all go
    to the table of completions.
    """
    return _VerlReward(compute_score)


class _VerlReward:
    def __init__(self, compute_score: Callable[..., Any]) -> None:
        self.__name__ = name_of(compute_score)
        self._compute_score = compute_score
        signature = inspect.signature(compute_score)
        # verl's own functions also come as (solution_str, ground_truth, method=...), so names go before positions.
        kinds = {parameter.kind for parameter in signature.parameters.values()}
        only_keywords = kinds == {inspect.Parameter.VAR_KEYWORD}
        self._by_name = "solution_str" in signature.parameters or only_keywords
        takes_any = bool(kinds & {inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL})
        if self._by_name:
            self._names = [name for name in _ARGUMENTS if takes_any or name in signature.parameters]
        else:
            self._names = _ARGUMENTS[: 4 if takes_any else max(len(signature.parameters), 3)]
        try:
            self._call(signature.bind, dict.fromkeys(_ARGUMENTS))
        except TypeError:
            raise ValueError(
                f"from_verl expects a function of ({', '.join(_ARGUMENTS)}); {self.__name__} takes {signature}."
            ) from None

    def __call__(
        self,
        *,
        completions: Sequence[Any] | None = None,
        completion_texts: Sequence[str] | None = None,
        log_metric: Callable[[str, float], None] | None = None,
        log_extra: Callable[[str, list[Any]], None] | None = None,
        **columns: Any,
    ) -> list[float | None]:
        scores, details = [], []
        for row, text in enumerate(texts_of(completions, completion_texts)):
            values = {name: columns[name][row] if name in columns else None for name in _ARGUMENTS}
            try:
                result = self._call(
                    self._compute_score, values | {"data_source": values["data_source"] or "", "solution_str": text}
                )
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

    def _call(self, function: Callable[..., Any], values: dict[str, Any]) -> Any:
        arguments = {name: values[name] for name in self._names}
        return function(**arguments) if self._by_name else function(*arguments.values())


def _score(detail: dict[str, Any]) -> float | None:
    if "score" not in detail:
        raise ValueError(f'it returned the keys {", ".join(map(str, detail))}, without "score"')
    if detail["score"] is not None and not _is_finite_number(detail["score"]):
        raise ValueError(f"its score is {detail['score']!r}; expected a finite number")
    return None if detail["score"] is None else float(detail["score"])


def _is_finite_number(value: Any) -> bool:
    if isinstance(value, str) or not isinstance(value, SupportsFloat):
        return False
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, RuntimeError):  # An array.
        return False
