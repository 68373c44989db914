"""Environments, which answer the model's turns: objects with GEM's `reset` and `step`. See docs/agents.md.

`Environments` makes and reuses the user's objects, and a `Session` is one episode in one of them. `tools.py` has a
subclass of each, for environments that answer tool calls.
"""

import copy
import inspect
import random
import threading
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, SupportsFloat, TypeAlias

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from ..background import EventLoop, resumed_within
from ..data.messages import GAP, as_turns, turn
from ..errors import RewardError, blamed_on
from ..records import Message, Row, Span
from ..rewards.protocol import RewardFunction, call_by_keyword
from ..runtime.processes import random_state, set_random_state
from .replies import ChatFormat, ToolSchema

Environment: TypeAlias = Any
"""The user's object. Which methods it has, and whether they are `async`, is found out at run time."""
Factory = Callable[[], Environment]
Factories = Factory | Mapping[str, Factory]
"""A function that makes an environment, or several by the names that rows give in their `environment` column."""

_REWARD_ARGUMENTS = {"turns", "environments", "turn_rewards"}


class Generators:
    """A private state of the global random generators of Python, NumPy and torch, from which many environments draw."""

    def __init__(self, seed: int) -> None:
        self._state: tuple[object, ...] = (
            random.Random(seed).getstate(),
            np.random.RandomState(seed).get_state(),
            torch.Generator().manual_seed(seed).get_state(),
        )

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Within this block, the global generators go on from this state. Afterwards they are as they were."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        global_state = random_state()
        set_random_state(self._state)
        self._state = global_state


@dataclass
class Session:
    """One episode in a text environment."""

    environment: Environment
    seed: int
    """Chooses the task. The episodes of a group have the same seed."""
    loop: EventLoop
    in_threads: bool
    """Whether episodes take their steps side by side. If not, plain code runs on the training thread, as under TRL."""
    schemas: list[ToolSchema] = field(default_factory=list)
    """The tools that the model may call. A text environment has none."""
    turn_rewards: list[float | None] = field(default_factory=list)
    metrics: dict[str, list[float]] = field(default_factory=dict)
    has_hung: bool = False
    """A call timed out, so the environment may be half updated, or still in use by a thread."""

    def __post_init__(self) -> None:
        self.generators: Generators | None = Generators(self.seed)
        self._training_thread = threading.get_ident()

    @property
    def name(self) -> str:
        """The environment's class, for error messages."""
        return type(self.environment).__name__

    def begin(self, row: Row, chat_format: ChatFormat) -> Row:
        """Reset the environment, and return `row` with the first observation at the end of its prompt."""
        arguments = copy.deepcopy(dict(row))
        if arguments.get("seed") is None:  # where some rows have a seed, Arrow gives the others None
            arguments["seed"] = self.seed
        result = self.call_method("reset", lambda reset: call_by_keyword(reset, arguments))
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], str)):
            raise RewardError(f"{self.name}.reset returned {result!r:.60}; expected (text, info).")

        observation = chat_format.escape(result[0])
        chat = as_turns(row["prompt"], "user")
        if chat[-1]["role"] != "user":
            return row | {"prompt": [*chat, turn("user", observation)]}
        content = GAP.join(text for text in (chat[-1]["content"], observation) if text)
        return row | {"prompt": [*chat[:-1], chat[-1] | {"content": content}]}

    def step(self, message: Message, calls: list[Message], *, is_last: bool) -> list[Message]:
        """Give the environment one turn of the model's, and record that turn's reward.

        Args:
            message: The model's turn.
            calls: The tool calls in that turn. A text environment ignores them.
            is_last: The episode ends after this turn, whatever the environment says.

        Returns:
            The messages that the model reads next. There are none if the episode has ended.
        """
        result = self.call_method("step", lambda step: step(message.get("content") or ""))
        if not _is_step_result(result):
            raise RewardError(
                f"{self.name}.step returned {result!r:.80}; expected (text, reward, terminated, truncated, info)."
            )
        observation, reward, terminated, truncated, _info = result
        self.turn_rewards.append(None if reward is None else float(reward))
        if is_last or terminated or truncated:
            return []
        return [turn("user", str(observation))]

    def call_method(self, name: str, invoke: Callable[[Callable[..., Any]], Any] = lambda method: method()) -> Any:
        """Call the environment's method `name`, plain or `async`, through `invoke`, and wait for the result.

        An error here is the user's and not the model's, so it stops the run, as an error in a reward function does.
        """
        full_name = f"{self.name}.{name}"
        with blamed_on(full_name):
            with self.running_user_code():
                result = invoke(getattr(self.environment, name))
            if inspect.isawaitable(result):
                return self.start_task(result, full_name).result()
            return result

    def start_task(self, awaitable: Awaitable[Any], name: str) -> Future[Any]:
        """Schedule the user's coroutine, called `name`, on the run's event loop."""
        return self.loop.start(resumed_within(awaitable, lambda: self.running_user_code(task_name=name)))

    @contextmanager
    def running_user_code(self, task_name: str | None = None) -> Iterator[None]:
        """Give the user's code this episode's random generators. `task_name` is for code on the event loop."""
        # The loop runs one task at a time. Plain code in threads runs side by side, and can't own global generators.
        runs_alone = task_name or threading.get_ident() == self._training_thread
        with ExitStack() as stack:
            if self.generators and runs_alone:
                stack.enter_context(self.generators.in_use())
            if task_name:
                stack.enter_context(self.loop.busy_with(task_name))
            yield


def _is_step_result(result: object) -> bool:
    if not (isinstance(result, tuple) and len(result) == 5):
        return False
    observation, reward, terminated, truncated, _info = result
    # The model never reads an episode's last observation, so that one may be anything.
    has_observation = isinstance(observation, str) or bool(terminated or truncated)
    return has_observation and isinstance(reward, SupportsFloat | None)


class _Loan(NamedTuple):
    """An environment that is in use, with the name of the factory that made it."""

    factory_name: str | None
    session: Session


class Environments:
    """A pool of a run's text environments, which gives each episode of a rollout an environment of its own.

    Args:
        factory: Makes an environment; or a dict of such functions. None is for a `Toolbox` that has only plain tools.

    Attributes:
        kinds: The classes of the environments.
        is_routed: Whether each row names its environment.
    """

    argument_name = "text_environment"
    """The trainer's argument that `factory` came from, for error messages."""
    required_methods: tuple[str, ...] = ("reset", "step")

    def __init__(self, factory: Factories | None) -> None:
        self.loop = EventLoop()
        self.is_routed = isinstance(factory, Mapping)
        self.factories: dict[str | None, Factory] = {}
        if isinstance(factory, Mapping):
            self.factories.update(factory.items())
        else:
            self.factories[None] = factory or (lambda: None)
        if not all(map(callable, self.factories.values())):
            raise ValueError(f"{self.argument_name} is {factory!r:.60}; expected a class or function that makes one.")

        # Make one environment of each factory now, so that a fault shows before any model is loaded.
        self.examples = {name: make() for name, make in self.factories.items()}
        self.kinds: list[type] = []
        if factory:
            self.kinds = list(dict.fromkeys(map(type, self.examples.values())))
            for environment in self.examples.values():
                self._check_methods(environment)
        self._idle = defaultdict(list, {name: [environment] for name, environment in self.examples.items()})
        self._loans: list[_Loan] = []

    def _check_methods(self, environment: Environment) -> None:
        for method in self.required_methods:
            if not hasattr(environment, method):
                raise ValueError(f"The environment {type(environment).__name__} needs a {method} method.")

    def form(self, tokenizer: PreTrainedTokenizerBase) -> ChatFormat:
        """How these environments' turns are read and written under the tokenizer's chat template."""
        return ChatFormat(tokenizer)

    def sessions(self, rows: Sequence[Row], seeds: Sequence[int]) -> list[Session]:
        """A new session for each row. This ends the sessions of the previous call, and reuses their environments."""
        for factory_name, session in reversed(self._loans):
            if not session.has_hung:
                self._idle[factory_name].append(session.environment)
        self._loans = []

        for row, seed in zip(rows, seeds, strict=True):
            factory_name = self._factory_name(row)
            if self._idle[factory_name]:
                environment = self._idle[factory_name].pop()
            else:
                with blamed_on(self.argument_name), Generators(seed).in_use():
                    environment = self.factories[factory_name]()
            self._loans.append(_Loan(factory_name, self._new_session(factory_name, environment, seed)))

        sessions = [loan.session for loan in self._loans]
        self._check_separate(sessions)
        return sessions

    def _new_session(self, factory_name: str | None, environment: Environment, seed: int) -> Session:
        return Session(environment, seed, self.loop, in_threads=inspect.iscoroutinefunction(environment.step))

    def _check_separate(self, sessions: Sequence[Session]) -> None:
        """Refuse episodes that share an environment: each `reset` would replace the task of the episode before."""
        used: set[int] = set()
        for session in sessions:
            if session.environment is None:
                continue
            for environment in _with_wrapped(session.environment):
                if id(environment) in used:
                    raise ValueError(
                        f"{self.argument_name} gave the same {type(environment).__name__} object to several episodes. "
                        "Episodes run side by side, so each needs its own: give the class, or a function that makes "
                        "a new environment on each call."
                    )
                used.add(id(environment))

    def after_episodes(self, sessions: Sequence[Session]) -> None:
        """A hook for subclasses, which gets a rollout's sessions after their last turns."""

    def check_rows(self, rows: Iterable[Row]) -> None:
        """Refuse a row that names an unknown environment, or has a column that would hide a reward's argument."""
        for index, row in enumerate(rows):
            factory_name = self._factory_name(row)
            if factory_name not in self.factories:
                raise ValueError(
                    f'Row {index}: "environment" is {factory_name!r}; expected one of {list(self.factories)}.'
                )
            if self.kinds and (taken := row.keys() & _REWARD_ARGUMENTS):
                raise ValueError(f"Rename the column {taken.pop()!r}: an environment's rewards need that argument.")

    def _factory_name(self, row: Row) -> str | None:
        return row.get("environment") if self.is_routed else None

    def reward_functions(self) -> list[RewardFunction]:
        """The environments' own rewards, as one reward function for each class."""
        return [turn_reward(kind) for kind in self.kinds]

    def description(self) -> str:
        """Identifies the environments. A checkpoint stores it, and a run that resumes must have the same."""
        return str([getattr(each, "env_id", type(each).__name__) for each in self.examples.values()])


def _with_wrapped(environment: object) -> list[object]:
    """`environment`, and those that it wraps: its attributes that have `reset` and `step`, and theirs in turn."""
    found = [environment]
    for wrapper in found:
        for value in getattr(wrapper, "__dict__", {}).values():
            is_environment = hasattr(type(value), "reset") and hasattr(type(value), "step")
            if is_environment and not any(value is known for known in found):
                found.append(value)
    return found


def turn_reward(kind: type) -> RewardFunction:
    """The reward function that puts the per-turn rewards of environments of class `kind` on their turns."""

    def reward(
        environments: list[object], turns: list[list[tuple[int, int]]], turn_rewards: list[list[float | None]]
    ) -> list[list[Span] | None]:
        results: list[list[Span] | None] = []
        for environment, places, scores in zip(environments, turns, turn_rewards, strict=True):
            spans = [Span(*place, score) for place, score in zip(places, scores, strict=True) if score is not None]
            # An empty list would be a reward of 0, so an episode with no scored turn gets None.
            results.append(spans if spans and type(environment) is kind else None)
        return results

    reward.__name__ = f"{kind.__name__}_turns"
    return reward
