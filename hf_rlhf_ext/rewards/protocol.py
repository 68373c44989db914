"""What a reward function is given, and what it may return. docs/rewards.md describes both for users."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial, update_wrapper
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple, Protocol, cast

import torch
from transformers import PreTrainedTokenizerBase

from ..errors import RewardError
from ..records import Content, Message, Reach, Row, Rows, Span, as_reach

Reward = float | Sequence[float] | Sequence[Span] | tuple[Sequence[Span], float] | None
"""A function's result for one completion: one score, a score for each token, scored spans, a pair of spans and a score
for the whole completion, or None for no score."""

RewardFunction = Callable[..., Any]
"""Is called by keyword, with a list for each argument, and returns or awaits a `Reward` for each completion."""

ARGUMENTS = (
    "prompts",
    "completions",
    "completion_texts",
    "completion_ids",
    "prompt_ids",
    "logprobs",
    "finished",
    "turns",
    "trainer_state",
    "log_metric",
    "log_extra",
)
"""What a reward function may ask for, beside the dataset's columns."""


class LogMetric(Protocol):
    """The argument `log_metric`, which adds a number to the run's logs."""

    def __call__(self, name: str, value: float, /) -> None: ...


class LogExtra(Protocol):
    """The argument `log_extra`, which adds a note to each completion in the report."""

    def __call__(self, column: str, values: list[Any], /) -> None: ...


class Run(NamedTuple):
    """What a reward's `bind` method is told about the run, before the reward is first called."""

    tokenizer: PreTrainedTokenizerBase
    temperature: float
    dtype: torch.dtype | None = None
    """The dtype of mixed precision, if the run uses it."""


def _find_attribute(function: RewardFunction | None, name: str) -> Any:
    """A reward's `reach`, `bind` or `check_dataset`, or None. A wrapper that has none inherits the wrapped one's."""
    while function is not None:
        # `@reach` may decorate a class's `__call__` method.
        for owner in (function, type(function).__call__):
            if hasattr(owner, name):
                return getattr(owner, name)
        # `functools.partial` and our wrappers keep the function in `func`, and `functools.wraps` in `__wrapped__`.
        function = getattr(function, "func", None) or getattr(function, "__wrapped__", None)
    return None


def call_if_present(function: RewardFunction, name: str, argument: object) -> None:
    """Call a reward's optional method `name`, such as `bind`, if the reward or a function that it wraps has one."""
    if method := _find_attribute(function, name):
        method(argument)


def reach(value: str | float) -> Callable[[RewardFunction], Any]:
    """A decorator that sets a reward's reach: which tokens get credit for each of its scores. See docs/credit.md.

    Args:
        value: "all" for every token up to the score, "part" for the tokens since the function's previous score, "span"
            for the span's own tokens, "total" for the whole completion, or a discount per token from 0 to 1.

    Returns:
        A decorator for a function, a callable object or a class. A class is changed in place. A function or an object
        stays as it was, so one function can be used with two reaches.

    Example:
        @reach("span")
        def no_commas(completion_texts, **columns):
            return [[Span(*match.span(), -1.0) for match in re.finditer(",", text)] for text in completion_texts]
    """
    checked = as_reach(value)

    def decorate(function: RewardFunction) -> Any:
        decorated: Any
        if inspect.isclass(function):
            decorated = function
        elif inspect.isfunction(function):
            decorated = _copy_function(function)
        else:
            decorated = partial(function)
        decorated.reach = checked
        return decorated

    return decorate


def _copy_function(function: FunctionType) -> RewardFunction:
    """A real function and no wrapper, so that it still works as a method, and `inspect` still sees if it is async."""
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return update_wrapper(copy, function)


def reach_of(function: RewardFunction | None, data_source: str | None = None) -> Reach:
    """The reach that `function` declares, or None. A `Router`'s reach depends on the row's `data_source`."""
    declared = _find_attribute(function, "reach")
    return declared(data_source) if callable(declared) else as_reach(declared)


class Transcript(str):
    """The text of an episode with several turns, which also knows what the model wrote and what its environment did."""

    model_text: str
    """The same text with spaces in place of the environment's characters, so that offsets stay the same."""
    turns: Sequence[tuple[int, int]]
    """The (start, end) of each of the model's turns."""

    @classmethod
    def of(cls, text: str, turns: Sequence[tuple[int, int]]) -> str:
        """A `Transcript`; or `text` itself, if the model wrote all of it in one turn."""
        model_text = ""
        for start, end in turns:
            model_text = model_text.ljust(start) + text[start:end]
        model_text = model_text.ljust(len(text))
        if model_text == text and len(turns) == 1:
            return text
        transcript = cls(text)
        transcript.model_text = model_text
        transcript.turns = turns
        return transcript


def model_texts(completions: Sequence[Content] | None, completion_texts: Sequence[str] | None) -> list[str]:
    """The text that the model wrote in each completion, without tool results or observations.

    TRL's trainers pass no `completion_texts`. Then a chat completion's text is its last message that is no tool result.
    """
    if completion_texts is None:
        if completions is None:
            raise TypeError("A reward function needs completions= or completion_texts=.")
        completion_texts = [each if isinstance(each, str) else _last_answer(each) for each in completions]
    return [text.model_text if isinstance(text, Transcript) else text for text in completion_texts]


def _last_answer(messages: list[Message]) -> str:
    for message in reversed(messages):
        if message.get("role") != "tool":
            return message.get("content") or ""
    return ""


def is_reward_model(function: object) -> bool:
    """Whether the user gave a model, or a model's name, in place of a reward function."""
    return isinstance(function, str | Path) or (hasattr(function, "config") and hasattr(function, "forward"))


def read_column(dataset: Rows, name: str) -> list[Any] | None:
    """The column `name` of a `Dataset` or of a list of rows; or None if no row has it."""
    if hasattr(dataset, "column_names"):
        return list(cast(Any, dataset)[name]) if name in dataset.column_names else None
    if not any(name in row for row in dataset):
        return None
    return [row.get(name) for row in dataset]


def template_columns(columns: Mapping[str, Any], count: int) -> list[Row]:
    """For each of `count` completions, the columns of its row that a chat template reads."""
    given = {name: columns[name] for name in ("tools", "chat_template_kwargs") if columns.get(name)}
    return [{name: values[row] for name, values in given.items()} for row in range(count)]


def prompt_text(prompt: Content) -> str:
    """A prompt as plain text, for a reader that knows no chat format: each message, followed by a blank line."""
    if isinstance(prompt, str):
        return prompt
    return "".join(f"{message.get('content') or ''}\n\n" for message in prompt)


def name_of(function: RewardFunction) -> str:
    """The name under which a reward is logged: its own, that of the function that it wraps, or its class's."""
    while not hasattr(function, "__name__") and hasattr(function, "func"):  # functools.partial, and our wrappers
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def call_by_keyword(function: RewardFunction, arguments: dict[str, Any]) -> Any:
    """Call `function` with all of the `arguments` if it takes `**kwargs`, and otherwise with those that it names."""
    parameters = inspect.signature(function).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        arguments = {name: value for name, value in arguments.items() if name in parameters}
    return function(**arguments)


def check_arguments(function: RewardFunction, columns: Collection[str]) -> None:
    """Raise a `RewardError` if `function` needs an argument that is neither in `ARGUMENTS` nor among the `columns`."""
    available = dict.fromkeys([*(name for name in columns if name != "prompt"), *ARGUMENTS])
    # Not the wrapped function's signature: a decorator may supply some of that function's arguments.
    for name, parameter in inspect.signature(function, follow_wrapped=False).parameters.items():
        is_named = parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if is_named and parameter.default is parameter.empty and name not in available:
            raise RewardError(
                f"Reward function {name_of(function)} needs the argument {name!r}. It can have {', '.join(available)}."
            )


def has_spans_and_whole(reward: object) -> bool:
    """Whether one completion's result is the pair `(spans, score for the whole completion)`."""
    if not isinstance(reward, tuple | list) or len(reward) != 2:
        return False
    spans = reward[0]
    return isinstance(spans, tuple | list) and all(isinstance(span, Span) for span in spans)


def total_score(reward: Any) -> float | None:
    """The sum of one completion's scores, in whichever form a function returned them."""
    if isinstance(reward, Span):  # a lone span is a tuple, and so a sequence too
        return float(reward.score)
    if has_spans_and_whole(reward):
        spans, whole = reward
        return float(sum(span.score for span in spans) + whole)
    if isinstance(reward, Sequence):
        return float(sum(part.score if isinstance(part, Span) else part for part in reward))
    return reward


def as_python(value: Any) -> Any:
    """A tensor or a NumPy value as Python lists and numbers. Any other value is returned as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


class DenseReward:
    """The base class of the built-in rewards that score spans or tokens."""

    def __call__(self, *args: Any, **kwargs: Any) -> Sequence[Reward]:
        raise NotImplementedError

    def scalar(self) -> RewardFunction:
        """The same reward with each completion's scores added up, for trainers that take one number, such as TRL's.

        Our trainers take the reward as it is. With them, this method would throw its dense credit away.
        """

        def summed(**arguments: object) -> list[float | None]:
            return [total_score(reward) for reward in self(**arguments)]

        summed.__name__ = name_of(self)
        # Through `func` it inherits `bind` and `check_dataset`. It must not inherit the reach of the dense scores.
        vars(summed).update(func=self, reach=None)
        return summed
