"""Calling all of a run's reward functions on a batch of completions."""

import asyncio
import inspect
from collections import defaultdict
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..background import EventLoop
from .placing import Turn, place
from .protocol import RewardError, RewardFunction, call_by_keyword, name_of


@dataclass
class Scores:
    tokens: Tensor
    """(functions, batch, tokens), each function's times its weight."""
    placed: Tensor
    """(functions, batch, tokens), true where a function put a score, be it 0."""
    span_ends: Tensor
    """(functions, batch, tokens), true where that score was a span's."""
    scored: Tensor
    """(batch), false where every function gave None."""
    totals: list[dict[str, float | None]]
    """For each completion, each function's unweighted total."""
    logged: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    """Values to average: each function's unweighted totals, and what it passed to `log_metric`."""
    extra: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))
    """Columns passed to `log_extra`."""


class Scorer:
    """`taken` are the names of the trainer's metrics. A function that logs one gets `rewards/NAME/` in front of it."""

    def __init__(
        self,
        functions: Sequence[RewardFunction],
        weights: Sequence[float] | None,
        tokenizer: PreTrainedTokenizerBase,
        taken: Collection[str] = (),
        loop: EventLoop | None = None,
    ) -> None:
        self.functions, self.tokenizer = list(functions), tokenizer
        self.weights = [1.0] * len(functions) if weights is None else list(weights)
        names = [name_of(function) for function in functions]
        self.names = [f"{name}_{i}" if names.count(name) > 1 else name for i, name in enumerate(names)]
        self.taken = {*taken, *(f"rewards/{name}/mean" for name in self.names)}
        self.loop = loop or EventLoop()
        for function in functions:
            if hasattr(function, "_use_tokenizer"):
                function._use_tokenizer(tokenizer)

    def score(
        self, arguments: dict[str, Any], width: int, rows: Sequence[int], turns: Sequence[Sequence[Turn]] = ()
    ) -> Scores:
        """Scores on `width` token positions, within any `turns`. `rows`, places in the dataset, are for errors."""
        ids, texts = arguments["completion_ids"], arguments["completion_texts"]
        tokens = torch.zeros(len(self.functions), len(ids), width)
        placed_at, span_ends = torch.zeros(2, *tokens.shape, dtype=torch.bool)
        scores = Scores(
            tokens,
            placed_at,
            span_ends,
            torch.zeros(len(ids), dtype=torch.bool),
            [dict.fromkeys(self.names) for _ in ids],
        )

        for index, rewards in enumerate(self._call_all(arguments, scores, rows)):
            name = self.names[index]
            for row, reward in enumerate(rewards):
                try:
                    placed = place(reward, ids[row], texts[row], self.tokenizer, turns[row] if turns else ())
                except (ValueError, TypeError) as error:
                    raise RewardError(f"Reward function {name}, {_where(rows[row], texts[row])}: {error}.") from None
                if placed is not None:
                    positions, values = list(placed.scores), list(placed.scores.values())
                    scores.tokens[index, row, positions] = torch.tensor(values) * self.weights[index]
                    scores.placed[index, row, positions] = True
                    scores.span_ends[index, row, positions] = placed.from_spans
                    scores.scored[row] = True
                    scores.totals[row][name] = sum(values)
                    scores.logged[f"rewards/{name}/mean"].append(sum(values))
        return scores

    def _loggers(self, function_name: str, scores: Scores) -> dict[str, Any]:
        def log_metric(name: str, value: float) -> None:
            key = f"rewards/{function_name}/{name}" if name in self.taken else name
            # Once for each row, so that processes with more rows count for more.
            scores.logged[key].extend([float(value)] * len(scores.scored))

        return {"log_metric": log_metric, "log_extra": lambda column, values: scores.extra[column].extend(values)}

    def _call_all(self, arguments: dict[str, Any], scores: Scores, rows: Sequence[int]) -> list[Sequence[Any]]:
        """Async functions are started as they come, and run together while the others are called."""
        results: list[Any] = []
        for function, name in zip(self.functions, self.names, strict=True):
            try:
                # Each gets its own lists, so one that sorts or pops does not misplace the next one's scores.
                own = {key: list(value) if isinstance(value, list) else value for key, value in arguments.items()}
                own["completion_ids"] = [list(ids) for ids in own["completion_ids"]]
                result = call_by_keyword(function, own | self._loggers(name, scores))
                results.append(self.loop.start(result) if inspect.isawaitable(result) else result)
            except (Exception, SystemExit) as error:
                raise self._blame(function, error, arguments, rows) from error

        for index, (function, name) in enumerate(zip(self.functions, self.names, strict=True)):
            try:
                result = results[index].result() if isinstance(results[index], Future) else results[index]
                results[index] = result = list(result) if inspect.isgenerator(result) else result
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                raise self._blame(function, error, arguments, rows) from error
            is_list = isinstance(result, list | tuple) or getattr(result, "ndim", 0) > 0
            if not is_list or len(result) != len(rows):
                given = f"{len(result)} rewards" if is_list else f"{result!r:.80}"
                first = _where(rows[0], arguments["completion_texts"][0])
                raise RewardError(
                    f"Reward function {name} returned {given} for {len(rows)} completions (the first is {first}); "
                    "expected a list with one entry for each."
                )
            results[index] = result.tolist() if hasattr(result, "tolist") else result
        return results

    def _blame(
        self, function: RewardFunction, error: BaseException, arguments: dict[str, Any], rows: Sequence[int]
    ) -> RewardError:
        """An exception does not say which row caused it, so try them one at a time."""
        texts = arguments["completion_texts"]
        where = f"on a batch of {len(rows)}, though on no row alone; the first is {_where(rows[0], texts[0])}"
        silent = dict.fromkeys(["log_metric", "log_extra"], lambda *_args, **_kwargs: None)
        for row in range(len(rows)):
            one = {key: value[row : row + 1] if isinstance(value, list) else value for key, value in arguments.items()}
            try:
                if inspect.isawaitable(result := call_by_keyword(function, one | silent)):
                    self.loop.start(result).result()
            except (Exception, SystemExit) as again:
                if type(again) is type(error):
                    where = f"on {_where(rows[row], texts[row])}"
                    break
        return RewardError(f"Reward function {name_of(function)} raised {type(error).__name__} ({error}) {where}.")


def _where(row: int, text: str) -> str:
    return f"row {row} of the dataset, completion {text[:200]!r}"
