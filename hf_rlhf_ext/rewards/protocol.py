"""What a reward function is given, and what it may return."""

import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

from ..records import Message, Span
from ..terminal import printable

Reward = float | Sequence[float] | Sequence[Span] | None
"""For one completion: a score for all of it, one for each token, scores for spans, or None for "does not apply"."""

RewardFunction = Callable[..., Any]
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


class RewardError(ValueError):
    """A reward function raised, or returned something that cannot be placed on tokens."""

    def __str__(self) -> str:
        return printable(super().__str__())


def texts_of(completions: Sequence[str | list[Message]] | None, completion_texts: Sequence[str] | None) -> list[str]:
    """The completions as strings, also from TRL's trainers, which pass no `completion_texts`."""
    if completion_texts is not None:
        return list(completion_texts)
    if completions is None:
        raise TypeError("A reward function needs completions= or completion_texts=.")
    return [text if isinstance(text, str) else text[-1].get("content") or "" for text in completions]


def prompt_text(prompt: str | list[Message]) -> str:
    """A prompt as plain text, for a judge that knows no chat format: each message, then a blank line."""
    return prompt if isinstance(prompt, str) else "".join(f"{turn.get('content') or ''}\n\n" for turn in prompt)


def name_of(function: RewardFunction) -> str:
    function = getattr(function, "func", function)  # functools.partial
    return getattr(function, "__name__", type(function).__name__)


def call_by_keyword(function: RewardFunction, arguments: dict[str, Any]) -> Any:
    """Call `function` with all the `arguments` if it has `**kwargs`, and else with those that it names."""
    parameters = inspect.signature(function).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        arguments = {name: value for name, value in arguments.items() if name in parameters}
    return function(**arguments)


def check_arguments(function: RewardFunction, columns: Collection[str]) -> None:
    """Raises if `function` needs an argument that is neither one of ours nor among the dataset's `columns`."""
    known = dict.fromkeys([*(name for name in columns if name != "prompt"), *ARGUMENTS])
    # Not the wrapped function's signature: a decorator may supply some of its arguments.
    for name, parameter in inspect.signature(function, follow_wrapped=False).parameters.items():
        is_named = parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if is_named and parameter.default is parameter.empty and name not in known:
            raise RewardError(
                f"Reward function {name_of(function)} needs the argument {name!r}. It can have {', '.join(known)}."
            )


def total_of(reward: Reward) -> float | None:
    if isinstance(reward, Span):
        return float(reward.score)
    if isinstance(reward, Sequence):
        return float(sum(part.score if isinstance(part, Span) else part for part in reward))
    return reward


class DenseReward:
    """Base of the built-in rewards that score spans or tokens."""

    def __call__(self, *args: Any, **kwargs: Any) -> Sequence[Reward]:
        raise NotImplementedError

    def scalar(self) -> RewardFunction:
        """The same reward with each completion's scores added up, for `GRPOTrainer` and `RLOOTrainer`."""

        def summed(**arguments: Any) -> list[float | None]:
            return [total_of(reward) for reward in self(**arguments)]

        summed.__name__ = name_of(self)
        return summed
