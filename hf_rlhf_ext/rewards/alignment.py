"""Aligning a completion's characters with the tokens that were sampled, and assigning scores to those tokens."""

import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, groupby
from numbers import Integral
from os.path import commonprefix
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from ..records import Span
from .protocol import as_python, has_spans_and_whole

_LARGEST_SCORE = 1e18
"""A score's square must fit in a float32, for the variance."""
_FORMS = "a float, a float for each token, Spans, a pair (Spans, float), or None"
_INVALID_BYTES = "\N{REPLACEMENT CHARACTER}"
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_LONGEST_CHARACTER = 4
"""In UTF-8 bytes, and so in tokens."""


class FinalSpan(Span):
    """A span that runs to the completion's last token. So it includes the EOS, which has no characters."""


class WholeSpan(FinalSpan):
    """A score for the whole completion, among other spans. No short reach keeps it from any token."""


class TokenScore(NamedTuple):
    """A score that is assigned to the token `last`, and was earned by the tokens from `first` to `last`, inclusive."""

    first: int
    last: int
    score: float


class WholeScore(TokenScore):
    """The score of a `WholeSpan`."""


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
        reward: What a function returned for the completion: a number, a number for each token, spans, or a pair of
            spans and a number.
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
    if has_spans_and_whole(reward):
        spans, whole = reward
        reward = [*spans, WholeSpan(0, len(text), _as_score(whole))]

    if isinstance(reward, str | bytes | Mapping) or not isinstance(reward, Sequence):
        return [TokenScore(0, last_sampled, _as_score(reward))], None

    if all(isinstance(part, Span) for part in reward):
        ends = token_ends(tokenizer, ids, text) if reward else []
        scores: list[TokenScore] = []
        for span in reward:
            has_offsets = isinstance(span.start, Integral) and isinstance(span.end, Integral)
            if not has_offsets or not 0 <= span.start <= span.end <= len(text):
                raise ValueError(f"{span} is not inside the text, which has {len(text)} characters")
            if isinstance(span, WholeSpan):
                scores.append(WholeScore(0, last_sampled, _as_score(span.score)))
                continue
            is_ending = span.start == len(text)
            last = last_sampled if is_ending or isinstance(span, FinalSpan) else _last_token(span, ends, turns)
            first = _first_token(span, ids, ends, tokenizer, turns)
            scores.append(TokenScore(min(first, last), last, _as_score(span.score)))
        return scores, [Span(int(span.start), int(span.end), float(span.score)) for span in reward]

    if any(isinstance(part, Span) for part in reward):
        raise ValueError("the list mixes Spans with other values; to score the whole too, return (spans, score)")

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
        raise ValueError(f"{score!r} is not a number; expected {_FORMS}")
    try:
        number = float(score)
    except OverflowError:
        raise ValueError("the score is too large for a float") from None
    if not math.isfinite(number) or abs(number) > _LARGEST_SCORE:
        raise ValueError(f"the score is {number}; return None where a reward does not apply")
    return number
