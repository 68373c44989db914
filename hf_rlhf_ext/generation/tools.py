"""A user's tools and environments, as TRL's `GRPOTrainer` takes them. They run in this process, with no sandbox."""

import copy
import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import wait
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils import get_json_schema

from ..background import on_this_thread
from ..records import Message, Row
from ..rewards.protocol import RewardError, RewardFunction
from ..terminal import get_logger, without_secrets
from .environments import Environments, Session, turn_reward
from .replies import ChatFormat
from .tool_format import ToolFormat

logger = get_logger(__name__)

Tool = Callable[..., Any]
_NOT_TOOLS = ("reset", "get_reward", "get_turn_reward")
_IF_IT_TAKES_TEXT = " If its step takes the model's text, as a game's does, give it as text_environment."


@dataclass(kw_only=True)
class ToolSession(Session):
    """Its environment is None where there are only plain tools."""

    tools: dict[str, Tool]
    timeout: float
    is_routed: bool

    def begin(self, row: Row, form: ChatFormat) -> Row:
        *earlier, last = row["prompt"]
        self.metrics = {"tools/call_frequency": [0], "tools/failure_frequency": []}
        if self.environment is None:
            self.generators = None
        else:
            own = copy.deepcopy({name: x for name, x in row.items() if name != "environment" or not self.is_routed})
            if not isinstance(text := self.ask("reset", lambda reset: reset(**own)), str | None):
                raise RewardError(
                    f"{self.name}.reset returned {text!r:.60}; expected text to add to the prompt, or None."
                    + _hint(self.environment)
                )
            last = last | {"content": last["content"] + (text or "")}
        return row | {"prompt": [*earlier, last], "tools": self.schemas}

    def step(self, said: Message, calls: list[Message], *, is_last: bool) -> list[Message]:
        """The results of a turn's calls, made in their order. One that fails gives an error for the model to read."""
        results = []
        for function in () if is_last else (call["function"] for call in calls):
            try:
                content, has_failed = str(self._call(function["name"], function["arguments"])), False
            except (Exception, SystemExit) as error:
                content, has_failed = str({"error": without_secrets(str(error))}), True
            self.metrics["tools/call_frequency"][0] += 1
            self.metrics["tools/failure_frequency"].append(has_failed)
            results.append({"role": "tool", "name": function["name"], "content": content})
        self.turn_rewards.append(self.ask("get_turn_reward") if hasattr(self.environment, "get_turn_reward") else None)
        return results

    def _call(self, name: str, arguments: Mapping[str, Any] | None) -> Any:
        if arguments is None:
            raise ValueError("The tool call is malformed.")
        if name not in self.tools:
            raise ValueError(f"Tool {name} not found.")
        tool, cause = self.tools[name], ""
        if inspect.iscoroutinefunction(tool):
            wait([outcome := self.start(tool(**arguments), name)], self.timeout)
            if not outcome.done() and (blocker := self.loop.running):
                cause = f" The async tool {blocker} blocks all others: it must await, or be a plain function."
                logger.warning(cause.strip())
        else:
            with self.running(None):
                outcome = on_this_thread(lambda: tool(**arguments), self.timeout)
        if not outcome.done():
            self.has_hung = not outcome.cancel() or self.has_hung
            raise TimeoutError(f"Tool {name} gave no result within {self.timeout:g} seconds.{cause}")
        return outcome.result()


class Toolbox(Environments):
    """An environment's public methods are tools too."""

    given_as, methods = "environment_factory", ("reset",)

    def __init__(self, tools: Sequence[Tool], factory: Any, timeout: float, threads: bool = False) -> None:
        super().__init__(factory)
        self.tools, self.timeout, self.threads = list(tools), timeout, threads
        self._may_be_text = [each for each in self.first.values() if _hint(each)]
        for name, each in self.first.items():
            try:
                self.schemas[name] = list(map(get_json_schema, self._tools_of(each)))
            except Exception as error:  # transformers has several classes for what a docstring or a signature can lack
                raise ValueError(
                    f"A tool must be a function with type hints and a Google-style docstring: {error}{_hint(each)}"
                ) from None
            for tool, count in Counter(schema["function"]["name"] for schema in self.schemas[name]).items():
                if count > 1:
                    raise ValueError(f"{count} tools are called {tool}. Give each a name of its own.")

    def form(self, tokenizer: PreTrainedTokenizerBase) -> ToolFormat:
        try:
            return ToolFormat(tokenizer)
        except ValueError as error:
            raise ValueError(f"{error}{_IF_IT_TAKES_TEXT * bool(self._may_be_text)}") from None

    def ended(self, sessions: Sequence[Session]) -> None:
        if self._may_be_text and not any(each.metrics["tools/call_frequency"][0] for each in sessions):
            logger.warning(f"No episode called a tool of {type(self._may_be_text[0]).__name__}.{_IF_IT_TAKES_TEXT}")
        self._may_be_text = []

    def _session(self, name: str | None, environment: Any, seed: int) -> Session:
        tools = {tool.__name__: tool for tool in self._tools_of(environment)}
        each_turn = [*tools.values(), *filter(None, [getattr(environment, "get_turn_reward", None)])]
        in_threads = self.threads or all(map(inspect.iscoroutinefunction, each_turn))
        own: dict[str, Any] = {"tools": tools, "timeout": self.timeout, "is_routed": self.is_routed}
        return ToolSession(environment, seed, self.loop, in_threads, self.schemas[name], **own)

    def check_rows(self, rows: Iterable[Row]) -> None:
        super().check_rows(rows := list(rows))
        if plain := [index for index, row in enumerate(rows) if not isinstance(row["prompt"], list)]:
            raise ValueError(f"Row {plain[0]}: with tools, a prompt must be a list of messages, and not text.")

    def reward_functions(self) -> list[RewardFunction]:
        """For the environments that score an episode, or each of its turns."""
        makers = {"get_reward": _episode_reward, "get_turn_reward": turn_reward}
        return [make(kind) for kind in self.kinds for method, make in makers.items() if hasattr(kind, method)]

    def description(self) -> str:
        return str([schema["function"]["name"] for own in self.schemas.values() for schema in own])

    def _tools_of(self, environment: Any) -> list[Tool]:
        names = (name for name, _ in inspect.getmembers(type(environment), inspect.isfunction))
        return self.tools + [getattr(environment, name) for name in names if name[0] != "_" and name not in _NOT_TOOLS]


def _hint(environment: Any) -> str:
    return _IF_IT_TAKES_TEXT * hasattr(environment, "step")


def _episode_reward(kind: Any) -> RewardFunction:
    def plain(environments: list[Any]) -> list[Any]:
        return [each.get_reward() if type(each) is kind else None for each in environments]

    async def awaited(environments: list[Any]) -> list[Any]:
        return [None if score is None else await score for score in plain(environments)]

    reward: RewardFunction = awaited if inspect.iscoroutinefunction(kind.get_reward) else plain
    reward.__name__ = kind.__name__
    return reward
