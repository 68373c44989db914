"""Rewards that wrap other rewards: one for each source of a mixed dataset, and those written for trlx or verl."""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, SupportsFloat

from transformers import PreTrainedTokenizerBase

from ..errors import RewardError
from ..records import Content, Reach, Rows
from .alignment import token_at, token_ends
from .protocol import (
    DenseReward,
    LogExtra,
    LogMetric,
    Reward,
    RewardFunction,
    Run,
    as_python,
    call_by_keyword,
    call_if_present,
    model_texts,
    name_of,
    prompt_text,
    reach_of,
    read_column,
)

_NOT_TRLX_METADATA = ("trainer_state", "log_metric", "log_extra")
_VERL_ARGUMENTS = ["data_source", "solution_str", "ground_truth", "extra_info"]
_VERL_BATCH_ARGUMENTS = [f"{name}s" for name in _VERL_ARGUMENTS]


class _Route(NamedTuple):
    reward: RewardFunction
    rows: list[int]


class Router(DenseReward):
    """Gives each completion to the reward function for its row's `data_source`.

    Args:
        rewards: A reward function for each `data_source`. They may be dense, but not `async`.
        default: The reward for rows whose source is empty or not listed. Without a default, such a row is an error.

    Example:
        Router({"gsm8k": MathAnswer()}, default=from_verl(compute_score))
    """

    def __init__(self, rewards: Mapping[str, RewardFunction], *, default: RewardFunction | None = None) -> None:
        self._rewards = dict(rewards)
        self._default = default
        for reward in self._all():
            if not callable(reward):
                raise ValueError(f"Router takes reward functions, not {reward!r}.")
            if inspect.iscoroutinefunction(reward) or inspect.iscoroutinefunction(type(reward).__call__):
                raise ValueError(f"Router cannot wait for the async {name_of(reward)}; pass it to the trainer itself.")

    def __call__(self, **arguments: Any) -> list[Reward]:
        """Call each reward once, on its own rows, and return the results in the order of the batch."""
        texts = arguments.get("completion_texts") or model_texts(arguments.get("completions"), None)
        arguments["completion_texts"] = texts
        results: list[Reward] = [None] * len(texts)
        notes: dict[str, list[object]] = defaultdict(lambda: [None] * len(texts))

        # A reward's notes are for its own rows, and the trainer needs a note for every row.
        def log_extra(rows: list[int], column: str, values: list[object]) -> None:
            for row, value in zip(rows, values, strict=True):
                notes[column][row] = value

        for reward, rows in self._routes(arguments.get("data_source", [None] * len(texts))):
            selected = {
                name: [value[row] for row in rows] if isinstance(value, list | tuple) else value
                for name, value in arguments.items()
            }
            scores = list(call_by_keyword(reward, selected | {"log_extra": partial(log_extra, rows)}))
            if len(scores) != len(rows):
                raise RewardError(f"{name_of(reward)} returned {len(scores)} rewards for {len(rows)} completions.")
            for row, score in zip(rows, scores, strict=True):
                results[row] = as_python(score)

        if arguments.get("log_extra") is not None:
            for column, values in notes.items():
                arguments["log_extra"](column, values)
        return results

    def check_dataset(self, dataset: Rows) -> None:
        """Refuse a `data_source` that has no reward, and let each reward check its own rows."""
        for reward, rows in self._routes(read_column(dataset, "data_source") or [None] * len(dataset)):
            selected = dataset.select(rows) if hasattr(dataset, "select") else [dataset[row] for row in rows]
            try:
                call_if_present(reward, "check_dataset", selected)
            except ValueError as error:
                raise ValueError(f"Among the rows for {name_of(reward)}, from row {rows[0]} on: {error}") from error

    def reach(self, data_source: str | None) -> Reach:
        """The reach of the reward that scores rows of `data_source`."""
        return reach_of(self._reward_for(data_source), data_source)

    def bind(self, run: Run) -> None:
        """Pass the run's tokenizer and settings on to each reward."""
        for reward in self._all():
            call_if_present(reward, "bind", run)

    def _all(self) -> list[RewardFunction]:
        rewards = list(self._rewards.values())
        return rewards if self._default is None else [*rewards, self._default]

    def _reward_for(self, data_source: str | None) -> RewardFunction | None:
        return self._rewards.get(data_source or "", self._default)

    def _routes(self, sources: Iterable[str | None]) -> list[_Route]:
        """Each reward with its rows. A reward that serves several sources has one route."""
        routes: dict[int, _Route] = {}
        for row, source in enumerate(sources):
            reward = self._reward_for(source)
            if reward is None:
                raise ValueError(
                    f"Row {row}: no reward for the data_source {source or ''!r}. The Router has "
                    f"{', '.join(map(repr, self._rewards)) or 'none'}; add this one, or pass default=."
                )
            routes.setdefault(id(reward), _Route(reward, [])).rows.append(row)
        return list(routes.values())


def from_trlx(fn: RewardFunction, *, tokenizer: PreTrainedTokenizerBase | None = None) -> DenseReward:
    """Use a reward function that was written for trlx, unchanged.

    Args:
        fn: Is called as `fn(samples=, prompts=, outputs=, tokenizer=, **metadata)`. As in trlx, `outputs` and `samples`
            end in the EOS text. For each output it returns a number, or a score for each token of its own encoding of
            that output.
        tokenizer: The policy's tokenizer. Our trainers supply it.

    Returns:
        A reward function. It moves each token's score to the sampled token that holds the same last character.
    """
    return _TrlxReward(fn, tokenizer)


class _TrlxReward(DenseReward):
    def __init__(self, fn: RewardFunction, tokenizer: PreTrainedTokenizerBase) -> None:
        self.func = fn
        self.__name__ = name_of(fn)
        self._tokenizer = tokenizer

    def bind(self, run: Run) -> None:
        self._tokenizer = run.tokenizer
        call_if_present(self.func, "bind", run)

    def __call__(
        self,
        *,
        prompts: Sequence[Content],
        completion_ids: Sequence[Sequence[int]],
        completions: Sequence[Content] | None = None,
        completion_texts: Sequence[str] | None = None,
        **columns: object,
    ) -> list[Reward]:
        if self._tokenizer is None:
            raise ValueError("Outside PPOTrainer, pass the policy's tokenizer: from_trlx(fn, tokenizer=tokenizer).")
        texts = model_texts(completions, completion_texts)
        prompt_texts = [prompt_text(prompt) for prompt in prompts]
        outputs = [text + (self._tokenizer.eos_token or "") for text in texts]
        arguments = {name: values for name, values in columns.items() if name not in _NOT_TRLX_METADATA}
        arguments["samples"] = [prompt + output for prompt, output in zip(prompt_texts, outputs, strict=True)]
        arguments["prompts"] = prompt_texts
        arguments["outputs"] = list(outputs)  # a copy, which the function may change
        arguments["tokenizer"] = self._tokenizer

        rewards = call_by_keyword(self.func, arguments)
        if len(rewards) != len(texts):
            raise ValueError(f"it returned {len(rewards)} rewards for {len(texts)} samples")
        rows = zip(rewards, outputs, completion_texts or texts, completion_ids, strict=True)
        return [self._move_to_sampled_ids(as_python(reward), output, text, ids) for reward, output, text, ids in rows]

    def _move_to_sampled_ids(self, scores: Any, output: str, text: str, ids: Sequence[int]) -> Reward:
        """`scores` refer to the function's encoding of `output`, which may differ from the `ids` that were sampled."""
        if not isinstance(scores, Sequence):
            return scores
        # Only the number of scores shows whether the function's encoding had special tokens.
        for add_special_tokens in (True, False):
            encoding = self._tokenizer(output, add_special_tokens=add_special_tokens, return_offsets_mapping=True)
            if len(scores) == len(encoding["input_ids"]):
                break
        else:
            if len(scores) == 1:  # trlx puts a lone score on the last token
                return scores[0]
            raise ValueError(f"it returned {len(scores)} scores for an output of {len(encoding['input_ids'])} tokens")
        if not ids:
            return sum(scores)

        ends = token_ends(self._tokenizer, ids, text)
        moved = [0.0] * len(ids)
        offset = 0
        for (_, end), score in zip(encoding["offset_mapping"], scores, strict=True):
            offset = max(offset, end)  # a special token that the tokenizer added has the offsets (0, 0)
            moved[token_at(ends, offset)] += float(score)
        return moved


def from_verl(compute_score: Callable[..., Any]) -> Callable[..., list[float | None]]:
    """Use a scoring function that was written for verl, unchanged.

    Args:
        compute_score: A plain function in one of verl's three forms: `(data_source, solution_str, ground_truth,
            extra_info=None)`, `(solution, ground_truth, ...)`, or a batch at a time with `solution_strs`. A score is a
            number, None, or `{"score": number, ...}`.

    Returns:
        A reward function. It adds a score's other keys to the table of completions, and logs those that are numbers.

    Example:
        def compute_score(data_source, solution_str, ground_truth, extra_info=None):
            return float(solution_str == ground_truth)

        reward = from_verl(compute_score)
    """
    return VerlReward(compute_score)


class _CallingConvention(NamedTuple):
    """Which of verl's arguments a function takes, and how."""

    by_position: list[str]
    by_name: list[str]


class VerlReward:
    """The reward function that `from_verl` returns."""

    def __init__(self, compute_score: Callable[..., Any]) -> None:
        self.func = compute_score
        self.__name__ = name_of(compute_score)
        signature = inspect.signature(compute_score)
        self._is_batched = "solution_strs" in signature.parameters
        self._convention = _calling_convention(signature)
        try:
            self._call(signature.bind, dict.fromkeys(_VERL_ARGUMENTS + _VERL_BATCH_ARGUMENTS))
        except TypeError:
            raise ValueError(
                f"from_verl expects a function of ({', '.join(_VERL_ARGUMENTS)}); {self.__name__} takes {signature}."
            ) from None
        if inspect.iscoroutinefunction(compute_score):
            raise ValueError(f"from_verl takes no async function. Write {self.__name__} as one of `completions`.")

    def __call__(
        self,
        *,
        completions: Sequence[Content] | None = None,
        completion_texts: Sequence[str] | None = None,
        log_metric: LogMetric | None = None,
        log_extra: LogExtra | None = None,
        **columns: Any,
    ) -> list[float | None]:
        texts = model_texts(completions, completion_texts)
        arguments = {name: list(columns.get(name, [None] * len(texts))) for name in _VERL_ARGUMENTS}
        arguments["solution_str"] = texts
        arguments["data_source"] = [source or "" for source in arguments["data_source"]]
        batch_results = self._score_batch(arguments) if self._is_batched else None

        scores = []
        records = []
        for row, text in enumerate(texts):
            try:
                if batch_results is None:
                    result = self._call(self.func, {name: column[row] for name, column in arguments.items()})
                else:
                    result = batch_results[row]
                record = dict(result) if isinstance(result, Mapping) else {"score": result}
                scores.append(_read_score(record))
                records.append(record)
            except Exception as error:
                raise RewardError(f"{self.__name__} failed on the completion {text[:200]!r}: {error!r}") from error
        self._log_other_keys(records, log_metric, log_extra)
        return scores

    def _log_other_keys(
        self, records: list[dict[str, Any]], log_metric: LogMetric | None, log_extra: LogExtra | None
    ) -> None:
        for key in sorted({key for record in records for key in record} - {"score"}):
            column: list[Any] = [record.get(key) for record in records]
            if log_extra is not None:
                log_extra(f"{self.__name__}/{key}", column)
            numbers = [float(value) for value in column if _is_finite_number(value)]
            if log_metric is not None and numbers:
                log_metric(f"{self.__name__}/{key}", sum(numbers) / len(numbers))

    def _score_batch(self, arguments: dict[str, list[Any]]) -> list[Any]:
        results = list(self._call(self.func, {f"{name}s": column for name, column in arguments.items()}))
        expected = len(arguments["solution_str"])
        if len(results) != expected:
            raise RewardError(f"{self.__name__} gave {len(results)} scores for {expected} solutions")
        return results

    def _call(self, function: Callable[..., Any], values: Mapping[str, object]) -> Any:
        positional = [values[name] for name in self._convention.by_position]
        return function(*positional, **{name: values[name] for name in self._convention.by_name})


def _calling_convention(signature: inspect.Signature) -> _CallingConvention:
    """Tell from a function's parameters which of verl's forms it has."""
    names = list(signature.parameters)
    kinds = {parameter.kind for parameter in signature.parameters.values()}
    takes_any = bool(kinds & {inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL})

    # With verl's own names, the arguments can be passed by name.
    if "solution_strs" in names:
        return _CallingConvention([], [name for name in _VERL_BATCH_ARGUMENTS if takes_any or name in names])
    if "solution_str" in names or kinds == {inspect.Parameter.VAR_KEYWORD}:
        return _CallingConvention([], [name for name in _VERL_ARGUMENTS if takes_any or name in names])

    # verl's scorers for single datasets take (solution, ground_truth, ...).
    required = [x for x in signature.parameters.values() if x.default is x.empty and x.kind < x.VAR_POSITIONAL]
    starts_with_source = (bool(names) and "source" in names[0]) or names[2:3] == ["ground_truth"]
    if names[1:2] == ["ground_truth"] or (len(required) == 2 and not starts_with_source):
        optional: list[str] = [name for name in ("data_source", "extra_info") if name in names]
        return _CallingConvention(["solution_str", "ground_truth"], optional)

    # The usual form under other names. `extra_info` may be left out.
    count = len(_VERL_ARGUMENTS) if takes_any else max(len(names), 3)
    return _CallingConvention(_VERL_ARGUMENTS[:count], [])


def _read_score(record: dict[str, Any]) -> float | None:
    if "score" not in record:
        raise ValueError(f'it returned the keys {", ".join(map(str, record))}, without "score"')
    score = record["score"]
    if score is None:
        return None
    if not _is_finite_number(score):
        raise ValueError(f"its score is {score!r}; expected a finite number")
    return float(score)


def _is_finite_number(value: object) -> bool:
    if isinstance(value, str) or not isinstance(value, SupportsFloat):
        return False
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, RuntimeError):  # an array or a tensor of several numbers
        return False
