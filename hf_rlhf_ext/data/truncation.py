"""Cut a row of token ids to `max_length`, without losing the tokens that the row is there for.

A row is cut at its end. If that would lose a token that is needed, such as the first target, the start of the prompt is
cut too. BOS is kept:

    BOS | start of the prompt | rest of the prompt | answer | end of the answer
    head|        skip         |  kept, up to `size` in all  |       cut
"""

from collections import Counter
from dataclasses import dataclass
from typing import TypeVar

from ..records import Tokens

T = TypeVar("T")


@dataclass(frozen=True)
class Window:
    """The tokens of a row that are kept.

    Attributes:
        head: The number of tokens at the start that are kept before the gap: 1 for BOS, or 0.
        skip: The number of tokens after those that are cut.
        size: The most tokens that are kept in all, or None for no limit.
    """

    head: int
    skip: int
    size: int | None

    def of(self, items: list[T]) -> list[T]:
        """Return the kept items of a list that has an item for each token, such as ids or labels."""
        if self.skip:
            items = items[: self.head] + items[self.head + self.skip :]
        return items[: self.size]

    def position(self, index: int) -> int | None:
        """Return the new position of the token at `index`, which is past the prompt, or None if that token is cut."""
        position = index - self.skip
        return position if self.size is None or position < self.size else None

    def count(self, length: int, counts: Counter[str]) -> None:
        """Add to `counts` the cuts that this window makes in a row of `length` tokens."""
        if self.skip:
            counts["cut at the start of the prompt"] += 1
        if self.position(length - 1) is None:
            counts["cut at the end"] += 1


def choose_window(length: int, prompt_length: int, needed_index: int, max_length: int | None, bos_count: int) -> Window:
    """Choose the tokens of a row to keep.

    Only the row's end is cut, unless that loses the token at `needed_index`. Then the prompt's start is cut too: as
    much as makes room for the rest of the row, down to half of `max_length`. It is cut further only where that saves
    the needed token.

    Args:
        length: The number of tokens in the row.
        prompt_length: The number of tokens before the answer.
        needed_index: The index of a token without which the row is useless.
        max_length: The most tokens to keep, or None for no limit.
        bos_count: 1 if the row starts with BOS, and otherwise 0.
    """
    if max_length is None or needed_index < max_length:
        return Window(head=0, skip=0, size=max_length)

    # BOS is kept only if it leaves room for a token of the prompt and more than one token after that.
    head = bos_count if max_length > bos_count + 2 else 0
    # One token of the prompt stays, for the first token of the answer to follow.
    most_skippable = max(0, prompt_length - head - 1)
    skip_to_fit_row = length - max_length
    skip_to_half = prompt_length - max_length // 2
    skip = max(0, min(skip_to_fit_row, skip_to_half, most_skippable))

    skip_to_reach_needed = needed_index - max_length + 1
    if skip < skip_to_reach_needed <= most_skippable:
        skip = skip_to_reach_needed
    return Window(head, skip, max_length)


def fit_steps(tokens: Tokens, max_length: int | None, head: int) -> tuple[Window, list[int | None]]:
    """Cut the tokens of `Encoder.steps` so that the first step is kept. `head` is the row's `Encoder.bos_count`.

    Returns:
        The window, and the position in it of each step's last token. That is None for a step that is blank or cut.
    """
    first_start, first_end = next(((start, end) for start, end in tokens.ranges if start < end), (0, 0))
    window = choose_window(len(tokens.ids), first_start, first_end - 1, max_length, head)
    return window, [window.position(end - 1) if start < end else None for start, end in tokens.ranges]


def fit_spans(tokens: Tokens, max_length: int | None, head: int, counts: Counter[str]) -> tuple[list[int], list[range]]:
    """Cut the tokens of `Encoder.spans` so that as much of the completion as possible is kept, and count the cuts.

    Returns:
        The kept ids, and the positions among them of each range: first the whole completion, then each span.
    """
    completion_start, completion_end = tokens.ranges[0]
    window = choose_window(len(tokens.ids), completion_start, completion_end - 1, max_length, head)
    window.count(len(tokens.ids), counts)
    ids = window.of(tokens.ids)

    def new_position(index: int) -> int:
        return min(index - window.skip, len(ids))

    return ids, [range(new_position(start), new_position(end)) for start, end in tokens.ranges]


def fit_whole(tokens: Tokens, closing: list[int], max_length: int | None, head: int, counts: Counter[str]) -> list[int]:
    """Cut the tokens of a text that a classifier judges as a whole, keeping its end if possible, and count the cuts.

    Args:
        closing: The special tokens that the classifier expects after a text, which are added if they are not there.
    """
    ids = tokens.ids
    if closing and ids[-len(closing) :] != closing:
        ids = ids + closing
    prompt_length = tokens.ranges[0][0] if tokens.ranges else len(ids)
    window = choose_window(len(ids), prompt_length, len(ids) - 1, max_length, head)
    window.count(len(ids), counts)
    return window.of(ids)
