"""Putting one completion's reward on the tokens that were sampled."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import groupby
from numbers import Integral
from os.path import commonprefix
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from ..records import Span


class Placed(NamedTuple):
    scores: dict[int, float]
    """By the token's index in the completion."""
    from_spans: bool


class Turn(NamedTuple):
    """A run of tokens that the model wrote."""

    tokens: range
    characters: tuple[int, int]


def decode(tokenizer: PreTrainedTokenizerBase, ids: Sequence[int]) -> str:
    return tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def token_ends(tokenizer: PreTrainedTokenizerBase, ids: Sequence[int], text: str) -> list[int]:
    """For each sampled token, how many characters of `text` are complete once it is written.

    Encoding the text again would not do: a model can sample tokens that its tokenizer never produces. Nor would
    decoding each token alone: a character can span several, and some decoders drop a leading space. So each token
    is decoded behind the last whole piece of text.
    """
    ends: list[int] = []
    context, settled, written, known = 0, 0, 0, 0
    for count in range(1, len(ids) + 1):
        piece = decode(tokenizer, ids[context:count])[known:]
        matched = len(commonprefix([piece, text[written : written + len(piece)]]))
        ends.append(max([written + matched, *ends[-1:]]))
        if piece and matched == len(piece) and not piece.endswith("\N{REPLACEMENT CHARACTER}"):
            context, settled, written = settled, count, written + matched
            known = len(decode(tokenizer, ids[context:settled]))
    if ends and ends[-1] < len(text):  # a decoder that looks further back than one piece
        prefixes = (decode(tokenizer, ids[:count]) for count in range(1, len(ids) + 1))
        return [len(commonprefix([prefix, text])) for prefix in prefixes]
    return ends


def token_holding(ends: Sequence[int], end: int) -> int:
    """The token that completes the character before offset `end`, or the last token for an offset past the text."""
    return min(bisect_left(ends, end), len(ends) - 1)


def turns_of(tokenizer: PreTrainedTokenizerBase, ids: Sequence[int], text: str, sampled: Sequence[bool]) -> list[Turn]:
    edges = [0, *token_ends(tokenizer, ids, text)]
    runs = (list(run) for is_sampled, run in groupby(range(len(ids)), sampled.__getitem__) if is_sampled)
    return [Turn(range(run[0], run[-1] + 1), (edges[run[0]], edges[run[-1] + 1])) for run in runs]


def place(
    reward: Any, ids: Sequence[int], text: str, tokenizer: PreTrainedTokenizerBase, turns: Sequence[Turn] = ()
) -> Placed | None:
    """Raises ValueError, saying what is wrong with `reward`, unless it is one of the protocol's four kinds.

    With `turns`, no score lands outside them.
    """
    if hasattr(reward, "tolist"):
        reward = reward.tolist()
    if reward is None:
        return None
    if isinstance(reward, Span):
        reward = [reward]
    if isinstance(reward, str | bytes | Mapping) or not isinstance(reward, Sequence):
        return Placed({turns[-1].tokens[-1] if turns else len(ids) - 1: _number(reward)}, from_spans=False)

    if all(isinstance(part, Span) for part in reward):
        ends = token_ends(tokenizer, ids, text) if reward else []
        scores: dict[int, float] = {}
        for span in reward:
            if not all(isinstance(edge, Integral) for edge in span[:2]) or not 0 <= span.start <= span.end <= len(text):
                raise ValueError(f"{span} is not inside the text, which has {len(text)} characters")
            token = _within(turns, token_holding(ends, span.end), span.end)
            scores[token] = scores.get(token, 0.0) + _number(span.score)
        return Placed(scores, from_spans=True)

    numbers = [_number(score) for score in reward]
    if len(numbers) != len(ids):
        raise ValueError(f"{len(numbers)} scores for {len(ids)} tokens; give one for each id in completion_ids")
    tokens = [token for turn in turns for token in turn.tokens] or range(len(ids))
    return Placed({token: numbers[token] for token in tokens}, from_spans=False)


def _within(turns: Sequence[Turn], token: int, end: int) -> int:
    """A span that ends with a turn, or in what the environment replied to it, lands on that turn's last token."""
    begun = [turn for turn in turns if turn.tokens[0] <= token or turn.characters[1] <= end]
    if not begun:
        return turns[0].tokens[0] if turns else token
    return begun[-1].tokens[-1] if begun[-1].characters[1] <= end else token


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
