"""What a reward function is given, what it may return, and on which tokens its scores land."""

import inspect
import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, update_wrapper
from itertools import accumulate, groupby
from numbers import Integral
from os.path import commonprefix
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple, cast

from transformers import PreTrainedTokenizerBase

from ..records import Content, Message, Reach, Row, Rows, Span, as_reach
from ..terminal import printable, without_secrets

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
_INVALID_BYTES = "\N{REPLACEMENT CHARACTER}"
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


class RewardError(ValueError):
    """A reward function raised, or returned something that cannot be placed on tokens."""

    def __str__(self) -> str:
        return printable(without_secrets(super().__str__()))


@contextmanager
def blamed_on(name: str) -> Iterator[None]:
    """Around a call of a user's function, so that an error names it."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise RewardError(f"{name} raised {type(error).__name__} ({error}).") from error


class Run(NamedTuple):
    """What a reward's `bind` is given, before the reward is first called."""

    tokenizer: PreTrainedTokenizerBase
    temperature: float
    dtype: Any = None
    """That of mixed precision, if the run has it."""


def optional_part(function: RewardFunction | None, name: str) -> Any:
    """A reward's `reach`, `bind` or `check_dataset`, or None. One that lacks it has that of the function it wraps."""
    while function is not None:
        for owner in (function, type(function).__call__):
            if hasattr(owner, name):
                return getattr(owner, name)
        function = getattr(function, "func", None) or getattr(function, "__wrapped__", None)
    return None


def call_if_present(function: RewardFunction, name: str, argument: object) -> None:
    if method := optional_part(function, name):
        method(argument)


def reach(value: str | float) -> Callable[[Any], Any]:
    """A decorator that says which tokens get credit for a reward's scores. See docs/credit.md."""
    checked = as_reach(value)

    def declare(function: Any) -> Any:
        if inspect.isfunction(function):  # a copy, so that one function can be given two reaches
            own = FunctionType(function.__code__, function.__globals__, None, None, function.__closure__)
            own.__defaults__, own.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
            function = update_wrapper(own, function)
        elif not inspect.isclass(function):
            function = partial(function)
        function.reach = checked
        return function

    return declare


def reach_of(function: RewardFunction | None, data_source: str | None = None) -> Reach:
    """A `Router`'s depends on the row."""
    found = optional_part(function, "reach")
    return found(data_source) if callable(found) else as_reach(found)


class Transcript(str):
    """The text of an episode of several turns. In `own`, spaces stand for all that the model did not write."""

    own: str
    turns: Sequence[tuple[int, int]]

    @classmethod
    def of(cls, text: str, turns: Sequence[tuple[int, int]]) -> str:
        transcript, own = cls(text), ""
        for start, end in turns:
            own = own.ljust(start) + text[start:end]
        transcript.own, transcript.turns = own.ljust(len(text)), turns
        return text if transcript.own == text and len(turns) == 1 else transcript


def texts_of(completions: Sequence[Content] | None, completion_texts: Sequence[str] | None) -> list[str]:
    """What the model wrote, and no tool's result. TRL's trainers pass no `completion_texts`."""
    if completion_texts is None:
        if completions is None:
            raise TypeError("A reward function needs completions= or completion_texts=.")
        completion_texts = [each if isinstance(each, str) else _last_answer(each) for each in completions]
    return [getattr(text, "own", text) for text in completion_texts]


def _last_answer(messages: list[Message]) -> str:
    return next((turn.get("content") or "" for turn in reversed(messages) if turn.get("role") != "tool"), "")


def is_reward_model(function: object) -> bool:
    """A model, or its name, which was given in a function's place."""
    return isinstance(function, str | Path) or hasattr(function, "config") and hasattr(function, "forward")


def column_of(dataset: Rows, name: str) -> list[Any] | None:
    """None if no row has it."""
    if hasattr(dataset, "column_names"):
        return list(cast(Any, dataset)[name]) if name in dataset.column_names else None
    return [row.get(name) for row in dataset] if any(name in row for row in dataset) else None


def template_columns(columns: Mapping[str, Any], count: int) -> list[Row]:
    """For each completion, what its row gives a chat template."""
    own = {name: columns[name] for name in ("tools", "chat_template_kwargs") if columns.get(name)}
    return [{name: values[row] for name, values in own.items()} for row in range(count)]


def prompt_text(prompt: str | list[Message]) -> str:
    """A prompt as plain text, for a judge that knows no chat format: each message, then a blank line."""
    return prompt if isinstance(prompt, str) else "".join(f"{turn.get('content') or ''}\n\n" for turn in prompt)


def name_of(function: RewardFunction) -> str:
    while not hasattr(function, "__name__") and hasattr(function, "func"):  # functools.partial, and our own wrappers
        function = function.func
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
        vars(summed).update(func=self, reach=None)
        return summed


class FinalSpan(Span):
    """It runs to the completion's very end, and so takes in the EOS."""


class TokenScore(NamedTuple):
    """A score that lands on token `last`, for the tokens from `first` to there."""

    first: int
    last: int
    score: float


class Turn(NamedTuple):
    """A run of tokens that the model wrote."""

    tokens: range
    characters: tuple[int, int]


def decode(tokenizer: PreTrainedTokenizerBase, ids: Sequence[int]) -> str:
    return tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def token_ends(tokenizer: PreTrainedTokenizerBase, ids: Sequence[int], text: str) -> list[int]:
    """For each sampled token, how many characters of `text` are complete once that token is written.

    Encoding the text again would not do: a model can sample tokens that its tokenizer never produces. Nor would
    decoding each token alone: a character can span several tokens, and some decoders drop a leading space. So each
    token is decoded behind a short context, which keeps the work linear in the number of tokens.
    """
    ends = [0] * len(ids)
    context: list[int] = []  # the tokens that gave the last piece of text
    context_length = 0  # how many characters of the decoded context are in `written`
    pending: list[int] = []  # the tokens since then, which have completed no character
    written = 0
    for positions in _decoding_units(tokenizer, ids):
        pending += [ids[position] for position in positions]
        piece = decode(tokenizer, context + pending)[context_length:]
        matched = len(commonprefix([piece, text[written : written + len(piece)]]))
        for position, count in zip(positions, _characters_by_token(piece[:matched], len(positions)), strict=True):
            ends[position] = written + count
        # The last token may end with the first bytes of the next character.
        unfinished = piece[matched:]
        if matched and unfinished in ("", _INVALID_BYTES):
            context = pending
            context_length = len(decode(tokenizer, context)) - len(unfinished)
            pending = []
            written += matched

    ends = list(accumulate(ends, max))  # a token with no text ends where the token before it does
    if ends and ends[-1] < len(text):  # the decoder looks further back than the context, so decode every prefix
        prefixes = (decode(tokenizer, ids[:count]) for count in range(1, len(ids) + 1))
        return [len(commonprefix([prefix, text])) for prefix in prefixes]
    return ends


def _decoding_units(tokenizer: PreTrainedTokenizerBase, ids: Sequence[int]) -> Iterator[list[int]]:
    """The positions of the tokens that have text: one at a time, but a run of byte tokens all together.

    SentencePiece's byte fallback decodes such a run as a whole. If one of its bytes is invalid, all of them are.
    """
    special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    names = tokenizer.convert_ids_to_tokens(list(ids))
    with_text = [position for position, name in enumerate(names) if name is not None and ids[position] not in special]
    for are_bytes, run in groupby(with_text, lambda position: bool(_BYTE_TOKEN.fullmatch(names[position]))):
        if are_bytes:
            yield list(run)
        else:
            yield from ([position] for position in run)


def _characters_by_token(piece: str, tokens: int) -> list[int]:
    """How many characters of `piece` are complete after each token of the decoding unit that gave it."""
    if tokens == 1:
        return [len(piece)]
    # Each token is a byte. Count back from the end, since a decoder may have dropped a leading space.
    sizes = [1] * tokens if len(piece) == tokens else [len(character.encode()) for character in piece]
    byte_ends = list(accumulate(sizes))
    dropped = tokens - sum(sizes)
    return [bisect_right(byte_ends, count - dropped) for count in range(1, tokens + 1)]


def token_holding(ends: Sequence[int], end: int) -> int:
    """The token that completes the character before offset `end`, or the last token for an offset past the text."""
    return min(bisect_left(ends, end), len(ends) - 1)


def turns_of(tokenizer: PreTrainedTokenizerBase, ids: Sequence[int], text: str, sampled: Sequence[bool]) -> list[Turn]:
    edges = [0, *token_ends(tokenizer, ids, text)]
    runs = (list(run) for is_sampled, run in groupby(range(len(ids)), sampled.__getitem__) if is_sampled)
    return [Turn(range(run[0], run[-1] + 1), (edges[run[0]], edges[run[-1] + 1])) for run in runs]


def to_token_rewards(
    reward: Any, ids: Sequence[int], text: str, tokenizer: PreTrainedTokenizerBase, turns: Sequence[Turn] = ()
) -> tuple[list[TokenScore], list[Span] | None]:
    """The scores of a number, a number for each token, or spans; and those spans. None lands outside any `turns`.

    Raises ValueError, saying what is wrong with `reward`, if it is none of those.
    """
    reward = reward.tolist() if hasattr(reward, "tolist") else [reward] if isinstance(reward, Span) else reward
    last = turns[-1].tokens[-1] if turns else len(ids) - 1
    if isinstance(reward, str | bytes | Mapping) or not isinstance(reward, Sequence):
        return [TokenScore(0, last, _number(reward))], None

    if all(isinstance(part, Span) for part in reward):
        ends, scores = token_ends(tokenizer, ids, text) if reward else [], []
        for span in reward:
            if not all(isinstance(edge, Integral) for edge in span[:2]) or not 0 <= span.start <= span.end <= len(text):
                raise ValueError(f"{span} is not inside the text, which has {len(text)} characters")
            token = last if isinstance(span, FinalSpan) else _last_token(span, ends, turns)
            scores.append(
                TokenScore(min(_first_token(span, ids, ends, tokenizer, turns), token), token, _number(span[2]))
            )
        return scores, [Span(int(span.start), int(span.end), float(span.score)) for span in reward]

    numbers = [_number(score) for score in reward]
    if len(numbers) != len(ids):
        raise ValueError(f"{len(numbers)} scores for {len(ids)} tokens; give one for each id in completion_ids")
    tokens = [token for turn in turns for token in turn.tokens] or range(len(ids))
    return [TokenScore(token, token, numbers[token]) for token in tokens], None


def _first_token(
    span: Span, ids: Sequence[int], ends: list[int], tokenizer: PreTrainedTokenizerBase, turns: Sequence[Turn]
) -> int:
    """A character of several tokens begins with the one that holds its first byte."""
    if turn := next((turn for turn in turns if turn.characters[0] == span.start), None):
        return turn.tokens[0]
    token = token_holding(ends, span.start + 1)
    for _ in range(3):
        start = max(token - 4, 0)
        before, whole = (decode(tokenizer, ids[start:stop]) for stop in (token, token + 4))
        token -= bool(token and ends[token - 1] == span.start and not whole.startswith(before))
    return token


def _last_token(span: Span, ends: list[int], turns: Sequence[Turn]) -> int:
    """A span that holds a whole turn, or ends in the environment's reply to it, lands on that turn's last token."""
    token = token_holding(ends, span.end)
    if whole := [turn for turn in turns if span.start <= turn.characters[0] and turn.characters[1] == span.end]:
        return whole[-1].tokens[-1]
    begun = [turn for turn in turns if turn.tokens[0] <= token]
    return min(token, begun[-1].tokens[-1]) if begun else turns[0].tokens[0] if turns else token


def _number(score: object) -> float:
    if isinstance(score, str | bytes) or not hasattr(score, "__float__"):
        raise ValueError(f"{score!r} is not a number; expected a float, a float for each token, Spans or None")
    try:
        number = float(score)
    except OverflowError:
        raise ValueError("the score is too large for a float") from None
    if not math.isfinite(number) or abs(number) > 1e18:  # its square must fit in a float32
        raise ValueError(f"the score is {number}; return None where a reward does not apply")
    return number
