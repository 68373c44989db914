"""What is kept of a row that is too long."""

from collections import Counter
from dataclasses import dataclass
from typing import TypeVar

from ...records import Tokens

T = TypeVar("T")


@dataclass(frozen=True)
class Window:
    """A row's first `head` tokens (its BOS), then those after a gap of `skip`, up to `size` in all."""

    head: int
    skip: int
    size: int | None

    def of(self, items: list[T]) -> list[T]:
        return (items[: self.head] + items[self.head + self.skip :] if self.skip else items)[: self.size]

    def place(self, index: int) -> int | None:
        """Where the token at `index`, which is past the prompt, now stands; None if it is cut."""
        return index - self.skip if self.size is None or index - self.skip < self.size else None

    def count(self, length: int, counts: Counter[str]) -> None:
        if self.skip:
            counts["cut at the start of the prompt"] += 1
        if self.place(length - 1) is None:
            counts["cut at the end"] += 1


def choose_window(length: int, prompt: int, needed: int, max_length: int | None, head: int) -> Window:
    """Cuts the end alone, unless that loses the token at `needed`.

    Then the start of the `prompt` tokens goes too: as much as makes room for the rest, down to half of `max_length`,
    and further only where that saves `needed`.
    """
    if max_length is None or needed < max_length:
        return Window(0, 0, max_length)
    head = head if max_length > head + 2 else 0
    most = max(0, prompt - head - 1)  # one token of the prompt stays, for the first answer token to follow
    skip = max(0, min(length - max_length, prompt - max_length // 2, most))
    enough = needed - max_length + 1
    return Window(head, enough if skip < enough <= most else skip, max_length)


def fit_steps(tokens: Tokens, max_length: int | None, head: int) -> tuple[Window, list[int | None]]:
    """The window that keeps the first step, and where in it each step ends: None for one that is blank or cut."""
    first, stop = next(((low, high) for low, high in tokens.ranges if low < high), (0, 0))
    window = choose_window(len(tokens.ids), first, stop - 1, max_length, head)
    return window, [window.place(high - 1) if low < high else None for low, high in tokens.ranges]


def fit_whole(tokens: Tokens, closing: list[int], max_length: int | None, head: int, counts: Counter[str]) -> list[int]:
    """The ids of a text that is judged as a whole, ending in the tokenizer's `closing` tokens."""
    ids = tokens.ids if not closing or tokens.ids[-len(closing) :] == closing else tokens.ids + closing
    window = choose_window(len(ids), tokens.ranges[0][0] if tokens.ranges else len(ids), len(ids) - 1, max_length, head)
    window.count(len(ids), counts)
    return window.of(ids)
