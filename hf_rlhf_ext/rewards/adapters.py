"""Rewards that wrap others: one for each source of a mixed dataset, and those written for trlx or verl."""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, SupportsFloat

from transformers import PreTrainedTokenizerBase

from ..records import Reach, Rows
from .protocol import (
    DenseReward,
    Reward,
    RewardError,
    RewardFunction,
    Run,
    call_by_keyword,
    call_if_present,
    read_column,
    name_of,
    prompt_text,
    reach_of,
    model_texts,
    token_ends,
    token_at,
)

_NOT_METADATA = ("trainer_state", "log_metric", "log_extra")
_ARGUMENTS = ["data_source", "solution_str", "ground_truth", "extra_info"]
_BATCHED = [f"{name}s" for name in _ARGUMENTS]


class Router(DenseReward):
    """Gives each completion to the reward of its row's `data_source`.

    `default` takes the rows whose source is empty or not listed. Without it, such a row is an error.
    """

    def __init__(self, rewards: Mapping[str, RewardFunction], *, default: RewardFunction | None = None) -> None:
        self._rewards, self._default = dict(rewards), default
        for reward in self._all():
            if not callable(reward):
                raise ValueError(f"Router takes reward functions, not {reward!r}.")
            if inspect.iscoroutinefunction(reward) or inspect.iscoroutinefunction(type(reward).__call__):
                raise ValueError(f"Router cannot wait for the async {name_of(reward)}; pass it to the trainer itself.")

    def __call__(self, **arguments: Any) -> list[Reward]:
        texts = arguments.get("completion_texts") or model_texts(arguments.get("completions"), None)
        arguments["completion_texts"] = texts
        results: list[Reward] = [None] * len(texts)
        extra: dict[str, list[Any]] = defaultdict(lambda: [None] * len(texts))
        for reward, rows in self._routes(arguments.get("data_source", [None] * len(texts))):

            def log_extra(column: str, values: list[Any], rows: list[int] = rows) -> None:
                for row, value in zip(rows, values, strict=True):
                    extra[column][row] = value

            own = {
                key: [value[row] for row in rows] if isinstance(value, list | tuple) else value
                for key, value in arguments.items()
            }
            scores = list(call_by_keyword(reward, own | {"log_extra": log_extra}))
            if len(scores) != len(rows):
                raise RewardError(f"{name_of(reward)} returned {len(scores)} rewards for {len(rows)} completions.")
            for row, score in zip(rows, scores, strict=True):
                results[row] = score.tolist() if hasattr(score, "tolist") else score
        if arguments.get("log_extra") is not None:
            for column, values in extra.items():
                arguments["log_extra"](column, values)
        return results

    def check_dataset(self, dataset: Rows) -> None:
        """Refuses a source that has no reward, and lets each reward check its own rows."""
        for reward, rows in self._routes(read_column(dataset, "data_source") or [None] * len(dataset)):
            own = dataset.select(rows) if hasattr(dataset, "select") else [dataset[row] for row in rows]
            try:
                call_if_present(reward, "check_dataset", own)
            except ValueError as error:
                raise ValueError(f"Among the rows for {name_of(reward)}, from row {rows[0]} on: {error}") from error

    def reach(self, data_source: str | None) -> Reach:
        """That of the source's own reward."""
        return reach_of(self._rewards.get(data_source or "", self._default), data_source)

    def bind(self, run: Run) -> None:
        for reward in self._all():
            call_if_present(reward, "bind", run)

    def _all(self) -> list[RewardFunction]:
        return [*self._rewards.values(), *([] if self._default is None else [self._default])]

    def _routes(self, sources: Iterable[str | None]) -> list[tuple[RewardFunction, list[int]]]:
        """Each reward with its rows. One that serves several sources is called once."""
        routes: dict[int, tuple[RewardFunction, list[int]]] = {}
        for row, source in enumerate(sources):
            reward = self._rewards.get(source or "", self._default)
            if reward is None:
                raise ValueError(
                    f"Row {row}: no reward for the data_source {source or ''!r}. The Router has "
                    f"{', '.join(map(repr, self._rewards)) or 'none'}; add this one, or pass default=."
                )
            routes.setdefault(id(reward), (reward, []))[1].append(row)
        return list(routes.values())


def from_trlx(fn: RewardFunction, *, tokenizer: PreTrainedTokenizerBase | None = None) -> DenseReward:
    """Run `fn(samples=, prompts=, outputs=, tokenizer=, **metadata)` unchanged.

    `outputs` end in the EOS text. Where `fn` returns a score for each token of its own encoding of an output, each
    moves to the sampled token that holds the same last character. `PPOTrainer` supplies its `tokenizer`.
    """
    return _TrlxReward(fn, tokenizer)


class _TrlxReward(DenseReward):
    def __init__(self, fn: RewardFunction, tokenizer: PreTrainedTokenizerBase) -> None:
        self.func, self._tokenizer, self.__name__ = fn, tokenizer, name_of(fn)

    def bind(self, run: Run) -> None:
        self._tokenizer = run.tokenizer
        call_if_present(self.func, "bind", run)

    def __call__(
        self,
        *,
        prompts: Sequence[Any],
        completion_ids: Sequence[Sequence[int]],
        completions: Sequence[Any] | None = None,
        completion_texts: Sequence[str] | None = None,
        **columns: Any,
    ) -> list[Reward]:
        if self._tokenizer is None:
            raise ValueError("Outside PPOTrainer, pass the policy's tokenizer: from_trlx(fn, tokenizer=tokenizer).")
        texts = model_texts(completions, completion_texts)
        prompts = [prompt_text(prompt) for prompt in prompts]
        outputs = [text + (self._tokenizer.eos_token or "") for text in texts]
        samples = [prompt + output for prompt, output in zip(prompts, outputs, strict=True)]
        metadata = {name: values for name, values in columns.items() if name not in _NOT_METADATA}
        given = {"samples": samples, "prompts": prompts, "outputs": list(outputs), "tokenizer": self._tokenizer}
        rewards = call_by_keyword(self.func, metadata | given)
        if len(rewards) != len(texts):
            raise ValueError(f"it returned {len(rewards)} rewards for {len(texts)} samples")
        rows = zip(rewards, outputs, completion_texts or texts, completion_ids, strict=True)
        return [self._on_sampled_ids(*row) for row in rows]

    def _on_sampled_ids(self, reward: Any, output: str, text: str, ids: Sequence[int]) -> Reward:
        scores = reward.tolist() if hasattr(reward, "tolist") else reward
        if not isinstance(scores, Sequence):
            return scores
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

        ends, placed, reached = token_ends(self._tokenizer, ids, text), [0.0] * len(ids), 0
        for (_, end), score in zip(encoding["offset_mapping"], scores, strict=True):
            reached = max(reached, end)  # a token that the tokenizer adds has no offsets
            placed[token_at(ends, reached)] += float(score)
        return placed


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
        self.func = compute_score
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
        texts = model_texts(completions, completion_texts)
        given = {name: list(columns.get(name, [None] * len(texts))) for name in _ARGUMENTS} | {"solution_str": texts}
        given["data_source"] = [source or "" for source in given["data_source"]]
        batch = self._score_batch(given) if self._is_batched else None
        scores, details = [], []
        for row, text in enumerate(texts):
            try:
                values = {name: column[row] for name, column in given.items()}
                result = self._call(self.func, values) if batch is None else batch[row]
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
        results = list(self._call(self.func, {f"{name}s": column for name, column in given.items()}))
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
