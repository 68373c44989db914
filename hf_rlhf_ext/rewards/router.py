"""One reward for each source of a mixed dataset."""

import inspect
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from transformers import PreTrainedTokenizerBase

from .protocol import DenseReward, Reward, RewardError, RewardFunction, call_by_keyword, name_of, texts_of

if TYPE_CHECKING:
    from datasets import Dataset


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
        texts = texts_of(arguments.get("completions"), arguments.get("completion_texts"))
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

    def check_dataset(self, dataset: "Dataset") -> None:
        """Refuses a source that has no reward, and lets each reward check its own rows."""
        sources = dataset["data_source"] if "data_source" in dataset.column_names else [None] * len(dataset)
        for reward, rows in self._routes(sources):
            if hasattr(reward, "check_dataset"):
                try:
                    reward.check_dataset(dataset.select(rows))
                except ValueError as error:
                    raise ValueError(f"Among the rows for {name_of(reward)}, from row {rows[0]} on: {error}") from error

    def _use_tokenizer(self, tokenizer: PreTrainedTokenizerBase) -> None:
        """Passes the policy's tokenizer on to the rewards that ask for it."""
        for reward in self._all():
            if hasattr(reward, "_use_tokenizer"):
                reward._use_tokenizer(tokenizer)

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
