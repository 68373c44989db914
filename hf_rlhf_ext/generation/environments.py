"""What answers the model's turns: an object with GEM's `reset` and `step`. Tools are one kind. See docs/agents.md."""

import copy
import inspect
import random
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, SupportsFloat

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from ..background import EventLoop, resumed_within
from ..data.messages import GAP, as_turns, turn
from ..records import Message, Row, Span
from ..rewards.protocol import RewardError, RewardFunction, blamed_on, call_by_keyword
from ..runtime.processes import random_state, set_random_state
from .replies import ChatFormat


class Generators:
    """One episode's own state of the global random generators, from which many environments draw."""

    def __init__(self, seed: int) -> None:
        own = random.Random(seed).getstate(), np.random.RandomState(seed).get_state()
        self._state: tuple[Any, ...] = (*own, torch.Generator().manual_seed(seed).get_state())

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        held = random_state()
        set_random_state(self._state)
        self._state = held


@dataclass
class Session:
    """One episode with its environment. A group's episodes have one `seed`."""

    environment: Any
    seed: int
    loop: EventLoop
    in_threads: bool
    """Whether episodes' steps run side by side. Otherwise plain code runs on the training thread, as under TRL."""
    schemas: list[dict[str, Any]] = field(default_factory=list)
    turn_rewards: list[float | None] = field(default_factory=list)
    metrics: dict[str, list[float]] = field(default_factory=dict)
    has_hung: bool = False

    def __post_init__(self) -> None:
        self.generators: Generators | None = Generators(self.seed)
        self._training_thread = threading.get_ident()

    def begin(self, row: Row, form: ChatFormat) -> Row:
        """`row`, with the first observation in its prompt."""
        given = copy.deepcopy(dict(row))
        if given.get("seed") is None:  # where some rows have a seed, Arrow gives the others None
            given["seed"] = self.seed
        result = self.ask("reset", lambda reset: call_by_keyword(reset, given))
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], str)):
            raise RewardError(f"{self.name}.reset returned {result!r:.60}; expected (text, info).")
        *earlier, last = chat = as_turns(row["prompt"], "user")
        text = form.escape(result[0])
        if last["role"] != "user":
            return row | {"prompt": [*chat, turn("user", text)]}
        return row | {"prompt": [*earlier, last | {"content": GAP.join(filter(None, [last["content"], text]))}]}

    def step(self, said: Message, calls: list[Message], *, is_last: bool) -> list[Message]:
        """What the model reads next, or nothing if the episode has ended."""
        result = self.ask("step", lambda step: step(said.get("content") or ""))
        text, reward, *ends, _ = result if isinstance(result, tuple) and len(result) == 5 else [None] * 5
        if not (isinstance(text, str) or any(ends)) or not isinstance(reward, SupportsFloat | None):
            raise RewardError(
                f"{self.name}.step returned {result!r:.80}; expected (text, reward, terminated, truncated, info)."
            )
        self.turn_rewards.append(None if reward is None else float(reward))
        return [] if is_last or any(ends) else [turn("user", str(text))]

    @property
    def name(self) -> str:
        return type(self.environment).__name__

    def ask(self, method: str, call: Callable[[Any], Any] = lambda method: method()) -> Any:
        """A fault here is the user's and not the model's, so it stops the run as one in a reward does."""
        with blamed_on(name := f"{self.name}.{method}"):
            with self.running(None):
                result = call(getattr(self.environment, method))
            return self.start(result, name).result() if inspect.isawaitable(result) else result

    def start(self, awaitable: Any, name: str) -> Future[Any]:
        return self.loop.start(resumed_within(awaitable, lambda: self.running(name)))

    @contextmanager
    def running(self, on_the_loop: str | None) -> Iterator[None]:
        """Around the user's code. Plain code in threads runs side by side, and so cannot have the global generators."""
        is_alone = on_the_loop or threading.get_ident() == self._training_thread
        with (
            self.generators.in_use() if self.generators and is_alone else nullcontext(),
            self.loop.busy_with(on_the_loop) if on_the_loop else nullcontext(),
        ):
            yield


class Environments:
    """`factory` makes an environment, or is a dict of such functions by the name in a row's `environment` column."""

    given_as = "text_environment"
    methods: tuple[str, ...] = ("reset", "step")

    def __init__(self, factory: Any) -> None:
        self.loop, self.is_routed = EventLoop(), isinstance(factory, Mapping)
        self.factories = dict(factory) if self.is_routed else {None: factory or (lambda: None)}
        if not all(map(callable, self.factories.values())):
            raise ValueError(f"{self.given_as} is {factory!r:.60}; expected a class or function that makes one.")
        self.first = {name: make() for name, make in self.factories.items()}
        self.kinds = list(dict.fromkeys(type(each) for each in self.first.values() if factory))
        for each in self.first.values() if factory else ():
            if lacking := [method for method in self.methods if not hasattr(each, method)]:
                raise ValueError(f"The environment {type(each).__name__} needs a {lacking[0]} method.")
        self.schemas: dict[str | None, list[dict[str, Any]]] = {}
        self._idle = defaultdict(list, {name: [each] for name, each in self.first.items()})
        self._lent: list[tuple[str | None, Session]] = []

    def form(self, tokenizer: PreTrainedTokenizerBase) -> ChatFormat:
        return ChatFormat(tokenizer)

    def sessions(self, rows: Sequence[Row], seeds: Sequence[int]) -> list[Session]:
        """Environments are made once and used again, unless a thread may still be at work in one."""
        for name, session in reversed(self._lent):
            self._idle[name] += [] if session.has_hung else [session.environment]
        self._lent = []
        for name, seed in zip(map(self._environment_of, rows), seeds, strict=True):
            if not self._idle[name]:
                with blamed_on(self.given_as), Generators(seed).in_use():
                    self._idle[name].append(self.factories[name]())
            self._lent.append((name, self._session(name, self._idle[name].pop(), seed)))
        sessions = [session for _, session in self._lent]
        self._check_separate(sessions)
        return sessions

    def _check_separate(self, sessions: Sequence[Session]) -> None:
        """Refuse episodes that share an environment: each `reset` would replace the task of the episode before."""
        used: set[int] = set()
        for session in sessions:
            if session.environment is None:
                continue
            for environment in _with_wrapped(session.environment):
                if id(environment) in used:
                    raise ValueError(
                        f"{self.given_as} gave the same {type(environment).__name__} object to several episodes. "
                        "Episodes run side by side, so each needs its own: give the class, or a function that makes "
                        "a new environment on each call."
                    )
                used.add(id(environment))

    def ended(self, sessions: Sequence[Session]) -> None:
        """Called with those of a rollout, after their last turns."""

    def _session(self, name: str | None, environment: Any, seed: int) -> Session:
        return Session(environment, seed, self.loop, inspect.iscoroutinefunction(environment.step))

    def check_rows(self, rows: Iterable[Row]) -> None:
        for index, row in enumerate(rows):
            if (name := self._environment_of(row)) not in self.factories:
                raise ValueError(f'Row {index}: "environment" is {name!r}; expected one of {list(self.factories)}.')
            if self.kinds and (taken := row.keys() & {"turns", "environments", "turn_rewards"}):
                raise ValueError(f"Rename the column {taken.pop()!r}: an environment's rewards need that argument.")

    def _environment_of(self, row: Row) -> str | None:
        return row.get("environment") if self.is_routed else None

    def reward_functions(self) -> list[RewardFunction]:
        return list(map(turn_reward, self.kinds))

    def description(self) -> str:
        """What a run that resumes this one must have too."""
        return str([getattr(each, "env_id", type(each).__name__) for each in self.first.values()])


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
