"""A user's tools and environments, as TRL's `GRPOTrainer` takes them. They run in this process, with no sandbox."""

import copy
import inspect
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import wait
from dataclasses import dataclass, field
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils import get_json_schema
from trl.chat_template_utils import (
    add_response_schema,
    get_training_chat_template,
    is_chat_template_prefix_preserving,
    parse_response,
    supports_tool_calling,
)

from ..background import EventLoop, on_this_thread
from ..data.messages import reasoning_of
from ..records import Message, Row, Span
from ..rewards.protocol import RewardError, RewardFunction, blamed_on
from ..terminal import without_secrets

Tool = Callable[..., Any]
_NOT_TOOLS = ("reset", "get_reward", "get_turn_reward")
_MALFORMED = {"type": "function", "function": {"name": "unknown", "arguments": None}}


@dataclass
class Session:
    """One episode's tools, and its environment if it has one."""

    tools: dict[str, Tool]
    schemas: list[dict[str, Any]]
    environment: Any
    loop: EventLoop
    timeout: float
    in_threads: bool
    """Whether episodes' calls run side by side. Otherwise a plain tool runs on the training thread, as under TRL."""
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
                content, has_failed = str({"error": without_secrets(str(error))}), True
            self.failures.append(has_failed)
            results.append({"role": "tool", "name": function["name"], "content": content})
        return results

    def end_turn(self) -> None:
        scores_turns = hasattr(self.environment, "get_turn_reward")
        self.turn_rewards.append(self.ask("get_turn_reward") if scores_turns else None)

    def ask(self, method: str, /, **arguments: Any) -> Any:
        """A fault here is the user's and not the model's, so it stops the run as one in a reward does."""
        with blamed_on(name := f"{type(self.environment).__name__}.{method}"):
            result = getattr(self.environment, method)(**arguments)
            result = self.loop.start(result).result() if inspect.isawaitable(result) else result
        if method == "reset" and not isinstance(result, str | None):
            raise RewardError(f"{name} returned {result!r:.60}; expected text to add to the prompt, or None.")
        return result

    def _call(self, name: str, arguments: Mapping[str, Any] | None) -> Any:
        if arguments is None:
            raise ValueError("The tool call is malformed.")
        if name not in self.tools:
            raise ValueError(f"Tool {name} not found.")
        tool = self.tools[name]
        if inspect.iscoroutinefunction(tool):
            wait([outcome := self.loop.start(tool(**arguments))], self.timeout)
        else:
            outcome = on_this_thread(lambda: tool(**arguments), self.timeout)
        if not outcome.done():
            self.has_hung = not outcome.cancel() or self.has_hung
            raise TimeoutError(f"Tool {name} gave no result within {self.timeout:g} seconds.")
        return outcome.result()


class Toolbox:
    """`factory` makes an environment, or is a dict of such functions by the name in a row's `environment` column."""

    def __init__(self, tools: Sequence[Tool], factory: Any, timeout: float, threads: bool = False) -> None:
        self.tools, self.timeout, self.threads, self.loop = list(tools), timeout, threads, EventLoop()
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
            with blamed_on("environment_factory"):
                environment = self._idle[name].pop() if self._idle[name] else self.factories[name]()
            tools = {tool.__name__: tool for tool in self._tools_of(environment)}
            each_turn = [*tools.values(), *filter(None, [getattr(environment, "get_turn_reward", None)])]
            in_threads = self.threads or all(map(inspect.iscoroutinefunction, each_turn))
            self._lent.append(
                (name, Session(tools, self.schemas[name], environment, self.loop, self.timeout, in_threads))
            )
        return [session for _, session in self._lent]

    def check_rows(self, rows: Iterable[Row]) -> None:
        for index, row in enumerate(rows):
            if not isinstance(row["prompt"], list):
                raise ValueError(f"Row {index}: with tools, a prompt must be a list of messages, and not text.")
            if (name := self._environment_of(row)) not in self.factories:
                raise ValueError(f'Row {index}: "environment" is {name!r}; expected one of {list(self.factories)}.')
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


def parsed(tokenizer: Any, ids: list[int], before: list[int], schemas: list[dict[str, Any]] | None = None) -> Message:
    """A turn as a message. One that is nested too deeply to read is plain text."""
    try:
        return parse_response(tokenizer, ids, prefix=before, tools=schemas)
    except RecursionError:
        return {"role": "assistant", "content": tokenizer.decode(ids, skip_special_tokens=True)}


class ToolFormat:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        if not tokenizer.chat_template or not supports_tool_calling(tokenizer):
            raise ValueError(
                f"The chat template of {tokenizer.name_or_path or 'the tokenizer'} has no tool calls. Set "
                "tokenizer.chat_template to one that has, and teach the model its form by SFT."
            )
        self.tokenizer = tokenizer if tokenizer.response_template else add_response_schema(copy.copy(tokenizer))
        is_stable = is_chat_template_prefix_preserving(tokenizer)
        self.template = None if is_stable else get_training_chat_template(tokenizer)
        marks = self.tokenizer.response_template["fields"].get("tool_calls", {})
        self._opening = marks.get("open_pattern") or re.escape(marks.get("open", ""))
        added = tokenizer.added_tokens_decoder.values()
        self._special = [token.content for token in added if token.special]
        self._marks = [x.content for x in added if x.special or re.fullmatch(r"<.+>|\[.+\]", x.content)]
        self.longest_token = max(map(len, tokenizer.get_vocab()))

    def parse(self, before: list[int], ids: list[int], schemas: list[dict[str, Any]]) -> tuple[Message, list[Message]]:
        """A turn as a message, and the calls to answer. A call that cannot be read has None for its arguments."""
        message = parsed(self.tokenizer, ids, before, schemas)
        if calls := message.get("tool_calls"):
            return message, calls
        said = self.tokenizer.decode(ids).replace(reasoning_of(message), "").rpartition("</think>")[2]
        return message, [_MALFORMED] if self._opening and re.search(self._opening, said) else []

    def results(self, results: list[Message], last_id: int, options: Mapping[str, Any]) -> list[int]:
        """The tokens between a turn that ended in `last_id` and the next. Nothing that was sampled is encoded again."""
        # A template may look a result's name up by its call's id.
        results = [
            x | {"content": self._as_text(x["content"]), "tool_call_id": f"{i:09}"} for i, x in enumerate(results)
        ]
        calls = [
            {"id": x["tool_call_id"], "type": "function", "function": {"name": x["name"], "arguments": {}}}
            for x in results
        ]
        asked = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "", "tool_calls": calls}]
        answered = [*asked, *results]
        settings = {"tokenize": False, "chat_template": self.template, **options}
        before = self.tokenizer.apply_chat_template(asked, **settings).rstrip()
        whole = self.tokenizer.apply_chat_template(answered, add_generation_prompt=True, **settings)
        if not whole.startswith(before):
            raise ValueError("The chat template rewrites a tool call once its result follows, so none can be added.")
        # A turn that ended on a stop string has yet to be closed.
        is_open = self.tokenizer.decode([last_id]) not in self._special
        closing = next((token for token in self._special if is_open and before.endswith(token)), "")
        ids = self.tokenizer(closing + whole[len(before) :], add_special_tokens=False)["input_ids"]
        return ids[1:] if ids[:1] == [last_id] else ids  # some models end a turn with the token that opens the next

    def _as_text(self, content: str) -> str:
        """A result must not be able to end its turn and speak as the user."""
        for token in self._marks:
            content = content.replace(token, f"{token[0]} {token[1:]}")
        return content.encode(errors="replace").decode()
