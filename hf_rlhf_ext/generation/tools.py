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
from ..errors import RewardError
from ..records import Message, Row
from ..rewards.protocol import RewardFunction
from ..terminal import get_logger, without_secrets
from .environments import Environment, Environments, Factories, Session, turn_reward
from .replies import ChatFormat, ToolSchema
from .tool_format import ToolFormat

logger = get_logger(__name__)

Tool = Callable[..., Any]
_NOT_TOOLS = ("reset", "get_reward", "get_turn_reward")
_CALLS = "tools/call_frequency"
_FAILURES = "tools/failure_frequency"
_TEXT_ENVIRONMENT_HINT = " If its step takes the model's text, as a game's does, give it as text_environment."


@dataclass(kw_only=True)
class ToolSession(Session):
    """One episode with tools. Its `environment` is None if the run has only plain tools."""

    tools: dict[str, Tool]
    timeout: float
    """Seconds for one call."""
    is_routed: bool
    """Whether the row's `environment` column chose the environment. If so, `reset` is not given that column."""

    def begin(self, row: Row, chat_format: ChatFormat) -> Row:
        """Reset the environment, and return `row` with the tools' schemas, and with any text that `reset` returned."""
        self.metrics = {_CALLS: [0], _FAILURES: []}
        *earlier, last = row["prompt"]
        if self.environment is None:
            self.generators = None  # a plain tool has no task, so it draws from the run's generators
        else:
            last = last | {"content": last["content"] + self._reset(row)}
        return row | {"prompt": [*earlier, last], "tools": self.schemas}

    def _reset(self, row: Row) -> str:
        arguments = copy.deepcopy(dict(row))
        if self.is_routed:
            arguments.pop("environment", None)
        text = self.call_method("reset", lambda reset: reset(**arguments))
        if not isinstance(text, str | None):
            raise RewardError(
                f"{self.name}.reset returned {text!r:.60}; expected text to add to the prompt, or None."
                + _hint(self.environment)
            )
        return text or ""

    def step(self, message: Message, calls: list[Message], *, is_last: bool) -> list[Message]:
        """Run a turn's calls in their order, record the turn's reward, and return a message for each result.

        The calls of the last turn are not run, since the model could not read their results.
        """
        results = [] if is_last else [self._answer(call["function"]) for call in calls]
        has_turn_reward = hasattr(self.environment, "get_turn_reward")
        self.turn_rewards.append(self.call_method("get_turn_reward") if has_turn_reward else None)
        return results

    def _answer(self, function: Mapping[str, Any]) -> Message:
        """The result of one call. The model may have caused an error, so it reads the error and the run goes on."""
        try:
            content = str(self._run_tool(function["name"], function["arguments"]))
            self.metrics[_FAILURES].append(False)
        except (Exception, SystemExit) as error:
            content = str({"error": without_secrets(str(error))})
            self.metrics[_FAILURES].append(True)
        self.metrics[_CALLS][0] += 1
        return {"role": "tool", "name": function["name"], "content": content}

    def _run_tool(self, name: str, arguments: Mapping[str, object] | None) -> object:
        if arguments is None:
            raise ValueError("The tool call is malformed.")
        if name not in self.tools:
            raise ValueError(f"Tool {name} not found.")
        tool = self.tools[name]

        cause = ""
        if inspect.iscoroutinefunction(tool):
            future = self.start_task(tool(**arguments), name)
            wait([future], self.timeout)
            if not future.done() and (blocker := self.loop.running):
                cause = f" The async tool {blocker} blocks all others: it must await, or be a plain function."
                logger.warning(cause.strip())
        else:
            with self.running_user_code():
                future = on_this_thread(lambda: tool(**arguments), self.timeout)

        if not future.done():
            if not future.cancel():  # only an async tool can be cancelled, and so clean up after itself
                self.has_hung = True
            raise TimeoutError(f"Tool {name} gave no result within {self.timeout:g} seconds.{cause}")
        return future.result()


class Toolbox(Environments):
    """A run's tools: plain functions, and the public methods of its environments.

    Args:
        tools: Functions with type hints and a Google-style docstring, plain or `async`.
        factory: The trainer's `environment_factory`, or None.
        timeout: Seconds for one call.
        threads: Run the plain tools of different episodes side by side.
    """

    argument_name = "environment_factory"
    required_methods = ("reset",)

    def __init__(self, tools: Sequence[Tool], factory: Factories | None, timeout: float, threads: bool = False) -> None:
        super().__init__(factory)
        self.tools = list(tools)
        self.timeout = timeout
        self.threads = threads
        self.schemas = {name: self._build_schemas(environment) for name, environment in self.examples.items()}
        # An environment with a `step` may be a text environment that was given under the wrong argument.
        self._suspects = [environment for environment in self.examples.values() if _hint(environment)]

    def _build_schemas(self, environment: Environment) -> list[ToolSchema]:
        try:
            schemas = [get_json_schema(tool) for tool in self._all_tools(environment)]
        except Exception as error:  # transformers raises several classes for what a docstring or a signature can lack
            raise ValueError(
                f"A tool must be a function with type hints and a Google-style docstring: {error}{_hint(environment)}"
            ) from None
        for name, count in Counter(schema["function"]["name"] for schema in schemas).items():
            if count > 1:
                raise ValueError(f"{count} tools are called {name}. Give each a name of its own.")
        return schemas

    def _all_tools(self, environment: Environment) -> list[Tool]:
        methods = [name for name, _ in inspect.getmembers(type(environment), inspect.isfunction)]
        public = [name for name in methods if not name.startswith("_") and name not in _NOT_TOOLS]
        return self.tools + [getattr(environment, name) for name in public]

    def form(self, tokenizer: PreTrainedTokenizerBase) -> ToolFormat:
        """How tool calls are read, and their results written, under the tokenizer's chat template."""
        try:
            return ToolFormat(tokenizer)
        except ValueError as error:
            hint = _TEXT_ENVIRONMENT_HINT if self._suspects else ""
            raise ValueError(f"{error}{hint}") from None

    def after_episodes(self, sessions: Sequence[Session]) -> None:
        """After the first rollout, warn of an environment that has a `step`, if no tool was called."""
        if self._suspects and not any(session.metrics[_CALLS][0] for session in sessions):
            logger.warning(f"No episode called a tool of {type(self._suspects[0]).__name__}.{_TEXT_ENVIRONMENT_HINT}")
        self._suspects = []

    def _new_session(self, factory_name: str | None, environment: Environment, seed: int) -> Session:
        tools = {tool.__name__: tool for tool in self._all_tools(environment)}
        # Episodes can safely run side by side if all the code of a turn is async.
        called_each_turn = list(tools.values())
        if get_turn_reward := getattr(environment, "get_turn_reward", None):
            called_each_turn.append(get_turn_reward)
        return ToolSession(
            environment,
            seed,
            self.loop,
            in_threads=self.threads or all(map(inspect.iscoroutinefunction, called_each_turn)),
            schemas=self.schemas[factory_name],
            tools=tools,
            timeout=self.timeout,
            is_routed=self.is_routed,
        )

    def check_rows(self, rows: Iterable[Row]) -> None:
        """Also refuse a prompt that is raw text, since only a chat template can show the model its tools."""
        rows = list(rows)
        super().check_rows(rows)
        for index, row in enumerate(rows):
            if not isinstance(row["prompt"], list):
                raise ValueError(f"Row {index}: with tools, a prompt must be a list of messages, and not text.")

    def reward_functions(self) -> list[RewardFunction]:
        """A reward function for each `get_reward` and each `get_turn_reward` of the environments' classes."""
        functions = []
        for kind in self.kinds:
            if hasattr(kind, "get_reward"):
                functions.append(_episode_reward(kind))
            if hasattr(kind, "get_turn_reward"):
                functions.append(turn_reward(kind))
        return functions

    def description(self) -> str:
        """The names of the tools. A checkpoint stores them, and a run that resumes must have the same."""
        return str([schema["function"]["name"] for schemas in self.schemas.values() for schema in schemas])


def _hint(environment: Environment) -> str:
    """A sentence to add to an error about `environment`, if it looks like a text environment."""
    return _TEXT_ENVIRONMENT_HINT if hasattr(environment, "step") else ""


def _episode_reward(kind: type[Environment]) -> RewardFunction:
    """The reward function that calls `get_reward` on the environments of class `kind`, and gives the others None."""

    def call_each(environments: list[Environment]) -> list[Any]:
        return [environment.get_reward() if type(environment) is kind else None for environment in environments]

    async def await_each(environments: list[Environment]) -> list[Any]:
        return [None if awaitable is None else await awaitable for awaitable in call_each(environments)]

    reward: RewardFunction = await_each if inspect.iscoroutinefunction(kind.get_reward) else call_each
    reward.__name__ = kind.__name__
    return reward
