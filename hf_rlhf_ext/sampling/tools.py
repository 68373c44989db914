"""A user's tools and environments, as TRL's `GRPOTrainer` takes them. They run in this process, with no sandbox."""

import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import wait
from dataclasses import dataclass, field
from typing import Any

from transformers.utils import get_json_schema

from ..background import EventLoop, in_a_thread
from ..records import Message, Row, Span
from ..rewards.protocol import RewardError, RewardFunction

Tool = Callable[..., Any]
_NOT_TOOLS = ("reset", "get_reward", "get_turn_reward")


@dataclass
class Session:
    """One episode's tools, and its environment if it has one."""

    tools: dict[str, Tool]
    schemas: list[dict[str, Any]]
    environment: Any
    loop: EventLoop
    timeout: float
    failures: list[bool] = field(default_factory=list)
    """For each call."""
    turn_rewards: list[float | None] = field(default_factory=list)
    has_hung: bool = False

    def answer(self, calls: Sequence[Mapping[str, Any]]) -> list[Message]:
        """The results of a turn's calls, made in their order. One that fails gives an error for the model to read."""
        results = []
        for function in (call["function"] for call in calls):
            try:
                content, has_failed = str(self._call(function["name"], function["arguments"])), False
            except (Exception, SystemExit) as error:
                content, has_failed = str({"error": str(error)}), True
            self.failures.append(has_failed)
            results.append({"role": "tool", "name": function["name"], "content": content})
        return results

    def end_turn(self) -> None:
        scores_turns = hasattr(self.environment, "get_turn_reward")
        self.turn_rewards.append(self.ask("get_turn_reward") if scores_turns else None)

    def ask(self, method: str, /, **arguments: Any) -> Any:
        """A fault here is the user's and not the model's, so it stops the run as one in a reward does."""
        try:
            result = getattr(self.environment, method)(**arguments)
            return self.loop.start(result).result() if inspect.isawaitable(result) else result
        except (Exception, SystemExit) as error:
            name = f"{type(self.environment).__name__}.{method}"
            raise RewardError(f"{name} raised {type(error).__name__} ({error}).") from error

    def _call(self, name: str, arguments: Mapping[str, Any] | None) -> Any:
        if arguments is None:
            raise ValueError("The tool call is malformed.")
        if name not in self.tools:
            raise ValueError(f"Tool {name} not found.")
        tool = self.tools[name]
        is_async = inspect.iscoroutinefunction(tool)
        outcome = self.loop.start(tool(**arguments)) if is_async else in_a_thread(lambda: tool(**arguments))
        if wait([outcome], self.timeout).not_done:
            self.has_hung = not outcome.cancel() or self.has_hung
            raise TimeoutError(f"Tool {name} gave no result within {self.timeout:g} seconds.")
        return outcome.result()


class Toolbox:
    """`factory` makes an environment, or is a dict of such functions by the name in a row's `environment` column."""

    def __init__(self, tools: Sequence[Tool], factory: Any, timeout: float) -> None:
        self.tools, self.timeout, self.loop = list(tools), timeout, EventLoop()
        self.is_routed = isinstance(factory, Mapping)
        self.factories = dict(factory) if self.is_routed else {None: factory or (lambda: None)}
        first = {name: make() for name, make in self.factories.items()}
        self.kinds = list(dict.fromkeys(type(each) for each in first.values() if factory))
        if lacking := [kind.__name__ for kind in self.kinds if not hasattr(kind, "reset")]:
            raise ValueError(f"The environment {lacking[0]} needs a reset(**row) method.")
        self.schemas = {name: list(map(_schema_of, self._tools_of(each))) for name, each in first.items()}
        for schemas in self.schemas.values():
            for name, count in Counter(schema["function"]["name"] for schema in schemas).items():
                if count > 1:
                    raise ValueError(f"{count} tools are called {name}. Give each a name of its own.")
        self._idle = defaultdict(list, {name: [each] for name, each in first.items()})
        self._lent: list[tuple[str | None, Session]] = []

    def sessions(self, rows: Sequence[Row]) -> list[Session]:
        """Environments are made once and used again, unless a thread may still be at work in one."""
        for name, session in reversed(self._lent):
            self._idle[name] += [] if session.has_hung else [session.environment]
        self._lent = []
        for name in map(self._environment_of, rows):
            environment = self._idle[name].pop() if self._idle[name] else self.factories[name]()
            tools = {tool.__name__: tool for tool in self._tools_of(environment)}
            self._lent.append((name, Session(tools, self.schemas[name], environment, self.loop, self.timeout)))
        return [session for _, session in self._lent]

    def check_rows(self, rows: Iterable[Row]) -> None:
        for place, row in enumerate(rows):
            if not isinstance(row["prompt"], list):
                raise ValueError(f"Row {place}: with tools, a prompt must be a list of messages, and not text.")
            if (name := self._environment_of(row)) not in self.factories:
                raise ValueError(f'Row {place}: "environment" is {name!r}; expected one of {list(self.factories)}.')
            if self.kinds and (taken := row.keys() & {"turns", "environments", "turn_rewards"}):
                raise ValueError(f"Rename the column {taken.pop()!r}: an environment's rewards need that argument.")

    def _environment_of(self, row: Row) -> str | None:
        return row.get("environment") if self.is_routed else None

    def reward_functions(self) -> list[RewardFunction]:
        """For the environments that score an episode, or each of its turns."""
        makers = {"get_reward": _episode_reward, "get_turn_reward": _turn_reward}
        return [make(kind) for kind in self.kinds for method, make in makers.items() if hasattr(kind, method)]

    def _tools_of(self, environment: Any) -> list[Tool]:
        names = (name for name, _ in inspect.getmembers(type(environment), inspect.isfunction))
        return self.tools + [getattr(environment, name) for name in names if name[0] != "_" and name not in _NOT_TOOLS]


def _schema_of(tool: Tool) -> dict[str, Any]:
    try:
        return get_json_schema(tool)
    except Exception as error:  # transformers has several classes for what a docstring or a signature can lack
        raise ValueError(f"A tool must be a function with type hints and a Google-style docstring: {error}") from None


def _episode_reward(kind: Any) -> RewardFunction:
    def plain(environments: list[Any]) -> list[Any]:
        return [each.get_reward() if type(each) is kind else None for each in environments]

    async def awaited(environments: list[Any]) -> list[Any]:
        return [None if score is None else await score for score in plain(environments)]

    reward: RewardFunction = awaited if inspect.iscoroutinefunction(kind.get_reward) else plain
    reward.__name__ = kind.__name__
    return reward


def _turn_reward(kind: type) -> RewardFunction:
    def reward(environments: list[Any], turns: list[list[Any]], turn_rewards: list[list[Any]]) -> list[Any]:
        return [
            [Span(start, end, score) for (start, end), score in zip(spans, scores, strict=True) if score is not None]
            if type(environment) is kind
            else None
            for environment, spans, scores in zip(environments, turns, turn_rewards, strict=True)
        ]

    reward.__name__ = f"{kind.__name__}_turns"
    return reward
