"""What a reward function is given, what it may return, and to which tokens its scores are assigned.

The first half of this file is the contract with a reward function. The second half, from `TokenScore` on, aligns a
completion's characters with the tokens that were sampled. docs/rewards.md describes both for users.
"""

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
from typing import Any, NamedTuple, Protocol, cast

import torch
from transformers import PreTrainedTokenizerBase

from ..records import Content, Message, Reach, Row, Rows, Span, as_reach
from ..terminal import printable, without_secrets

Reward = float | Sequence[float] | Sequence[Span] | None
"""A function's result for one completion: one score, a score for each token, scored spans, or None for no score."""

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

_LARGEST_SCORE = 1e18
"""A score's square must fit in a float32, for the variance."""
_INVALID_BYTES = "\N{REPLACEMENT CHARACTER}"
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_LONGEST_CHARACTER = 4
"""In UTF-8 bytes, and so in tokens."""


class LogMetric(Protocol):
    """The argument `log_metric`, which adds a number to the run's logs."""

    def __call__(self, name: str, value: float, /) -> None: ...


class LogExtra(Protocol):
    """The argument `log_extra`, which adds a note to each completion in the report."""

    def __call__(self, column: str, values: list[Any], /) -> None: ...


class RewardError(ValueError):
    """A reward function or an environment raised an error, or returned something that cannot be used."""

    def __str__(self) -> str:
        # The message may quote a completion, or a URL with a password.
        return printable(without_secrets(super().__str__()))


@contextmanager
def blamed_on(name: str) -> Iterator[None]:
    """Turn any error in the block into a `RewardError` that names the user's function, `name`."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise RewardError(f"{name} raised {type(error).__name__} ({error}).") from error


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


def total_score(reward: Reward) -> float | None:
    """The sum of one completion's scores, in whichever form a function returned them."""
    if isinstance(reward, Span):  # a lone span is a tuple, and so a sequence too
        return float(reward.score)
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
        """The same reward with each completion's scores added up, for trainers that take one number, such as TRL's."""

        def summed(**arguments: object) -> list[float | None]:
            return [total_score(reward) for reward in self(**arguments)]

        summed.__name__ = name_of(self)
        # Through `func` it inherits `bind` and `check_dataset`. It must not inherit the reach of the dense scores.
        vars(summed).update(func=self, reach=None)
        return summed


class FinalSpan(Span):
    """A span that runs to the completion's last token. So it includes the EOS, which has no characters."""


class TokenScore(NamedTuple):
    """A score that is assigned to the token `last`, and was earned by the tokens from `first` to `last`, inclusive."""

    first: int
    last: int
    score: float


class Turn(NamedTuple):
    """An unbroken run of tokens that the model sampled, with its (start, end) in the completion's text."""

    tokens: range
    characters: tuple[int, int]


def decode(tokenizer: PreTrainedTokenizerBase, ids: Sequence[int]) -> str:
    """The text that reward functions see, and that their spans refer to. It has no special tokens."""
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


def token_at(ends: Sequence[int], offset: int) -> int:
    """The token that completes the character before `offset`, given `token_ends`. Past the text, the last token."""
    return min(bisect_left(ends, offset), len(ends) - 1)


def turns_of(tokenizer: PreTrainedTokenizerBase, ids: Sequence[int], text: str, sampled: Sequence[bool]) -> list[Turn]:
    """The model's turns in a completion. `sampled` is false for each token that an environment wrote."""
    offsets = [0, *token_ends(tokenizer, ids, text)]
    turns = []
    for is_sampled, run in groupby(range(len(ids)), lambda position: sampled[position]):
        if is_sampled:
            positions = list(run)
            tokens = range(positions[0], positions[-1] + 1)
            turns.append(Turn(tokens, (offsets[tokens.start], offsets[tokens.stop])))
    return turns


def to_token_rewards(
    reward: Any, ids: Sequence[int], text: str, tokenizer: PreTrainedTokenizerBase, turns: Sequence[Turn] = ()
) -> tuple[list[TokenScore], list[Span] | None]:
    """Assign one completion's reward to its tokens.

    Args:
        reward: What a function returned for the completion: a number, a number for each token, or spans.
        ids: The completion's token ids.
        text: `decode(tokenizer, ids)`.
        turns: The model's turns, if an environment wrote some of the tokens. No score is assigned outside them.

    Returns:
        The scores on their tokens; and the spans, or None if the reward was not given as spans.

    Raises:
        ValueError: `reward` has none of these forms. The message says what is wrong with it.
    """
    reward = [reward] if isinstance(reward, Span) else as_python(reward)
    last_sampled = turns[-1].tokens[-1] if turns else len(ids) - 1

    if isinstance(reward, str | bytes | Mapping) or not isinstance(reward, Sequence):
        return [TokenScore(0, last_sampled, _as_score(reward))], None

    if all(isinstance(part, Span) for part in reward):
        ends = token_ends(tokenizer, ids, text) if reward else []
        scores = []
        for span in reward:
            has_offsets = isinstance(span.start, Integral) and isinstance(span.end, Integral)
            if not has_offsets or not 0 <= span.start <= span.end <= len(text):
                raise ValueError(f"{span} is not inside the text, which has {len(text)} characters")
            last = last_sampled if isinstance(span, FinalSpan) else _last_token(span, ends, turns)
            first = _first_token(span, ids, ends, tokenizer, turns)
            scores.append(TokenScore(min(first, last), last, _as_score(span.score)))
        return scores, [Span(int(span.start), int(span.end), float(span.score)) for span in reward]

    numbers = [_as_score(score) for score in reward]
    if len(numbers) != len(ids):
        raise ValueError(f"{len(numbers)} scores for {len(ids)} tokens; give one for each id in completion_ids")
    sampled = [token for turn in turns for token in turn.tokens] or range(len(ids))
    return [TokenScore(token, token, numbers[token]) for token in sampled], None


def _first_token(
    span: Span, ids: Sequence[int], ends: list[int], tokenizer: PreTrainedTokenizerBase, turns: Sequence[Turn]
) -> int:
    """The token that holds the first byte of the span's first character."""
    for turn in turns:
        if turn.characters[0] == span.start:
            return turn.tokens[0]

    # This token completes the first character. Step back over the tokens that hold the character's earlier bytes.
    token = token_at(ends, span.start + 1)
    for _ in range(_LONGEST_CHARACTER - 1):
        if token == 0 or ends[token - 1] != span.start:
            break
        # If the tokens before `token` end inside a character, their text changes when more tokens follow.
        context = max(token - _LONGEST_CHARACTER, 0)
        before = decode(tokenizer, ids[context:token])
        if decode(tokenizer, ids[context : token + _LONGEST_CHARACTER]).startswith(before):
            break
        token -= 1
    return token


def _last_token(span: Span, ends: list[int], turns: Sequence[Turn]) -> int:
    """The token to which the span's score is assigned. With `turns`, it is always one that the model sampled."""
    token = token_at(ends, span.end)
    if not turns:
        return token
    # A span that ends with a whole turn includes the turn's closing token, which has no characters.
    for turn in reversed(turns):
        start, end = turn.characters
        if span.start <= start and span.end == end:
            return turn.tokens[-1]
    # A span that ends in an environment's reply goes to the last token of the turn before that reply.
    for turn in reversed(turns):
        if turn.tokens[0] <= token:
            return min(token, turn.tokens[-1])
    return turns[0].tokens[0]


def _as_score(score: object) -> float:
    if isinstance(score, str | bytes) or not hasattr(score, "__float__"):
        raise ValueError(f"{score!r} is not a number; expected a float, a float for each token, Spans or None")
    try:
        number = float(score)
    except OverflowError:
        raise ValueError("the score is too large for a float") from None
    if not math.isfinite(number) or abs(number) > _LARGEST_SCORE:
        raise ValueError(f"the score is {number}; return None where a reward does not apply")
    return number
