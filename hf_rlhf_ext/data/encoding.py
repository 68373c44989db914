"""The one encoder: a row becomes one text with marked ranges, which is tokenised whole and once, cut and padded."""

import hashlib
import json
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from operator import itemgetter
from typing import Any, TypeVar

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from ..records import Content, Message, TextWithSpans, Tokens, check_version
from ..terminal import get_logger
from .errors import DataError
from .messages import as_tools, as_turns, reasoning_of, tools_as_text, trained_turns
from .plain_chat import plain_chat, plain_prompt
from .templates import ChatTemplate
from .values import as_object

logger = get_logger(__name__)

T = TypeVar("T")
IGNORE, SAMPLED_FORMAT = -100, 1


class Encoder:
    """Renders rows and tokenises them. The `row` that its methods take gives `tools` and `chat_template_kwargs`."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self.eos: str = tokenizer.eos_token or ""
        self._warned: set[str] = set()
        self._template = ChatTemplate(tokenizer, self._warn_once) if tokenizer.chat_template else None

    def prompt(self, prompt: Content, row: Mapping[str, Any]) -> TextWithSpans:
        """The text that generation starts from."""
        if isinstance(prompt, str):
            return TextWithSpans(prompt, [])
        if self._template:
            return TextWithSpans(
                self._template.prompt(self._unclosed(prompt), template_options(row)), [], templated=True
            )
        return TextWithSpans(plain_prompt(self._for_plain(prompt, row), self.eos), [])

    def chat(self, messages: list[Message], row: Mapping[str, Any], *, start: int = 0) -> TextWithSpans:
        """A chat with the assistant's turns marked, from message `start` on. Turns with `weight` 0 are left out."""
        targets = trained_turns(messages, start)
        if self._template:
            return self._template.chat(self._unclosed(messages), targets, template_options(row))
        listed = self._for_plain(messages, row)
        return plain_chat(listed, [index + len(listed) - len(messages) for index in targets], self.eos)

    def completion(
        self, prompt: Content, completion: Content, row: Mapping[str, Any], *, eos: bool = True
    ) -> TextWithSpans:
        """A prompt with its completion marked. `eos` closes raw text; a chat closes its own turns."""
        if isinstance(prompt, str) and isinstance(completion, str):
            return self.segments([(prompt, False), (completion, True)], eos=eos)
        turns = as_turns(prompt, "user") if prompt else []
        return self.chat(turns + as_turns(completion, "assistant"), row, start=len(turns))

    def segments(self, segments: Sequence[tuple[str, bool]], *, eos: bool = True) -> TextWithSpans:
        """Texts joined as they are, those paired with True marked. EOS belongs to the last."""
        *rest, (last, last_marked) = segments
        if eos and not last.rstrip().endswith(self.eos):
            last += self.eos
        ranges, position = [], 0
        for text, marked in [*rest, (last, last_marked)]:
            if marked and text:
                ranges.append((position, position + len(text)))
            position += len(text)
        return TextWithSpans("".join(text for text, _ in rest) + last, ranges)

    def steps(self, prompt: Content, steps: Sequence[str], separator: str, row: Mapping[str, Any]) -> TextWithSpans:
        """A prompt and its steps, with a range for each step that ends on its last visible character."""
        head = self.prompt(prompt, row)
        parts = [head.text]
        if not head.templated and head.text[-1:].strip() and steps and steps[0][:1].strip():
            parts.append(separator or "\n")
        ranges, position = [], sum(map(len, parts))
        for step in steps:
            ranges.append((position, position + len(step.rstrip())))
            position += len(step) + len(separator)
        return TextWithSpans("".join(parts) + separator.join(steps), ranges, head.templated)

    def spans(
        self, prompt: Content, text: str, ranges: Sequence[tuple[int, int]], row: Mapping[str, Any]
    ) -> TextWithSpans:
        """A prompt and a text, with a range for all of that text and then its own `ranges`."""
        whole = self.steps(prompt, [text], "\n\n", row)
        start = whole.ranges[0][0]
        return whole._replace(ranges=[*whole.ranges, *((start + low, start + high) for low, high in ranges)])

    def tokenize(self, texts: Sequence[TextWithSpans]) -> list[Tokens]:
        """Token ids, with one BOS where the tokenizer or its template uses one."""
        if not texts:
            return []
        marked = any(text.ranges for text in texts)
        if marked and not getattr(self.tokenizer, "is_fast", False):
            raise DataError(
                f"{type(self.tokenizer).__name__} does not say which characters each token holds, and exact masks "
                "need that. Load the model's fast tokenizer (the one with a tokenizer.json)."
            )
        batch = self.tokenizer(
            [text.text for text in texts],
            add_special_tokens=False,
            return_attention_mask=False,
            return_token_type_ids=False,
            verbose=False,
        )
        results = []
        for index, (text, ids) in enumerate(zip(texts, batch["input_ids"], strict=True)):
            opening = [] if text.templated or ids[: len(self.opening)] == self.opening else self.opening
            offsets = batch.encodings[index].offsets if text.ranges else []
            ranges = [token_range(offsets, start, end) for start, end in text.ranges]
            results.append(Tokens(opening + ids, [(low + len(opening), high + len(opening)) for low, high in ranges]))
        return results

    def seal(self, conversations: Sequence[Content], row: Mapping[str, Any]) -> str:
        """Differs if any of these whole texts or chats would, or the tokenizer, or what the row gives its template."""
        said = [
            each
            if isinstance(each, str)
            else [[x["role"], x["content"], reasoning_of(x), x.get("tool_calls")] for x in each]
            for each in conversations
        ]
        text = json.dumps([self._identity, said, template_options(row)], sort_keys=True, default=str)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def sampled(self, conversations: Sequence[Content], row: Mapping[str, Any]) -> list[Tokens]:
        """The ids that `sample` wrote down for these, if its seal still holds. Their text may encode to others."""
        own = as_object(row["sampled"], "sampled")
        check_version(own.get("format_version", 0), SAMPLED_FORMAT, 'The column "sampled"')
        if own.get("seal") != self.seal(conversations, row):
            return []
        prompt = own["prompt_ids"]
        return [Tokens(prompt + ids, [(len(prompt), len(prompt) + len(ids))]) for ids in own["completion_ids"]]

    @cached_property
    def _identity(self) -> str:
        return hashlib.sha256(
            str([sorted(self.tokenizer.get_vocab().items()), self.tokenizer.chat_template]).encode()
        ).hexdigest()

    @property
    def end_of_turn(self) -> str:
        """What the chat template ends an answer with, if that is not EOS."""
        return self._template.end_of_turn if self._template else ""

    def bos_count(self, ids: list[int]) -> int:
        """1 if `ids` start with BOS, which a cut must keep, and otherwise 0."""
        return int(bool(ids) and ids[0] in (self.tokenizer.bos_token_id, *self.opening[:1]))

    @cached_property
    def opening(self) -> list[int]:
        """The special tokens that the tokenizer puts before any text."""
        probe = self.tokenizer("a", return_special_tokens_mask=True)
        return probe["input_ids"][: [*probe["special_tokens_mask"], 0].index(0)]

    @cached_property
    def closing(self) -> list[int]:
        """Those that it puts after any text, such as BERT's `[SEP]`. `tokenize` leaves them out."""
        bare = self.tokenizer("a", add_special_tokens=False)["input_ids"]
        return self.tokenizer("a")["input_ids"][len(self.opening) + len(bare) :]

    def _unclosed(self, messages: list[Message]) -> list[Message]:
        """`messages` less any EOS that an answer ends in, as the rendering writes its own."""
        return [
            message | {"content": message["content"].rstrip().removesuffix(self.eos)}
            if self.eos and message["role"] == "assistant" and message["content"].rstrip().endswith(self.eos)
            else message
            for message in messages
        ]

    def _for_plain(self, messages: list[Message], row: Mapping[str, Any]) -> list[Message]:
        self._warn_once(
            f"{self.tokenizer.name_or_path or 'The tokenizer'} has no chat template, so chats are written as plain "
            "text, with a blank line between turns. Set tokenizer.chat_template for another form."
        )
        tools = as_tools(row.get("tools"))
        return self._unclosed(tools_as_text(messages, tools) if tools else messages)

    def _warn_once(self, notice: str) -> None:
        if notice not in self._warned:
            self._warned.add(notice)
            logger.warning(notice)


def template_options(row: Mapping[str, Any]) -> dict[str, Any]:
    options = {key: value for key, value in (row.get("chat_template_kwargs") or {}).items() if value is not None}
    return {"tools": as_tools(row.get("tools"))} | options


def token_range(offsets: list[tuple[int, int]], start: int, end: int) -> tuple[int, int]:
    """The tokens that hold any of the characters from `start` to `end`."""
    low = bisect_right(offsets, start, key=itemgetter(1))
    if start == end:
        return low, low
    high = bisect_left(offsets, end, key=itemgetter(0))
    # Some tokenizers leave a token's leading space out of its offsets: a gap belongs to the token after it.
    if high < len(offsets) and (offsets[high - 1][1] if high else 0) < end:
        high += 1
    return low, high


@dataclass(frozen=True)
class Window:
    """A row's first `head` tokens (its BOS), then those after a gap of `skip`, up to `size` in all."""

    head: int
    skip: int
    size: int | None

    def of(self, items: list[T]) -> list[T]:
        return (items[: self.head] + items[self.head + self.skip :] if self.skip else items)[: self.size]

    def position(self, index: int) -> int | None:
        """Where the token at `index`, which is past the prompt, now stands; None if it is cut."""
        return index - self.skip if self.size is None or index - self.skip < self.size else None

    def count(self, length: int, counts: Counter[str]) -> None:
        if self.skip:
            counts["cut at the start of the prompt"] += 1
        if self.position(length - 1) is None:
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
    return window, [window.position(high - 1) if low < high else None for low, high in tokens.ranges]


def fit_spans(tokens: Tokens, max_length: int | None, head: int, counts: Counter[str]) -> tuple[list[int], list[range]]:
    """The ids that are kept of `Encoder.spans`, and which of them each range holds."""
    first, stop = tokens.ranges[0]
    window = choose_window(len(tokens.ids), first, stop - 1, max_length, head)
    window.count(len(tokens.ids), counts)
    ids = window.of(tokens.ids)
    return ids, [
        range(min(low - window.skip, len(ids)), min(high - window.skip, len(ids))) for low, high in tokens.ranges
    ]


def fit_whole(tokens: Tokens, closing: list[int], max_length: int | None, head: int, counts: Counter[str]) -> list[int]:
    """The ids of a text that is judged as a whole, ending in the tokenizer's `closing` tokens."""
    ids = tokens.ids if not closing or tokens.ids[-len(closing) :] == closing else tokens.ids + closing
    window = choose_window(len(ids), tokens.ranges[0][0] if tokens.ranges else len(ids), len(ids) - 1, max_length, head)
    window.count(len(ids), counts)
    return window.of(ids)


@dataclass(frozen=True)
class Padder:
    pad_id: int
    side: str = "right"
    multiple: int | None = None
    min_width: int = 0

    def __post_init__(self) -> None:
        if self.side not in ("left", "right"):
            raise DataError(f"padding_side={self.side!r} is neither 'left' nor 'right'.")
        if self.multiple is not None and self.multiple < 1:
            raise DataError(f"pad_to_multiple_of={self.multiple} is below 1.")

    def pad(self, rows: Sequence[Sequence[int]], value: int) -> torch.Tensor:
        width = self._width(max(map(len, rows)))
        padded = np.full((len(rows), width), value, dtype=np.int64)
        for target, row in zip(padded, rows, strict=True):
            start = width - len(row) if self.side == "left" else 0
            target[start : start + len(row)] = row
        return torch.from_numpy(padded)

    def inputs(self, rows: Sequence[Sequence[int]], *, positions: bool = False) -> dict[str, Any]:
        """`input_ids` and `attention_mask`, and with `positions` ids that count from each row's first real token."""
        mask = self.pad([[1] * len(row) for row in rows], 0)
        batch = {"input_ids": self.pad(rows, self.pad_id), "attention_mask": mask}
        return batch | {"position_ids": (mask.cumsum(-1) - 1).clamp(min=0)} if positions else batch

    def packed(self, rows: Sequence[Sequence[int]], labels: Sequence[Sequence[int]]) -> dict[str, Any]:
        """All rows in one, told apart by `position_ids` that restart. Any padding is a last row of its own."""
        length = sum(map(len, rows))
        extra = self._width(length) - length
        rows, labels = [*rows, [self.pad_id] * extra], [*labels, [IGNORE] * extra]
        positions = [range(len(row)) for row in rows]
        columns: dict[str, Any] = {"input_ids": rows, "labels": labels, "position_ids": positions}
        return {name: torch.tensor([list(chain(*parts))]) for name, parts in columns.items()}

    def _width(self, longest: int) -> int:
        width = max(longest, self.min_width)
        return width + -width % (self.multiple or 1)


def pad_id_of(tokenizer: PreTrainedTokenizerBase) -> int:
    """The pad token, or EOS where there is none. No mask is made from ids, so the two may be the same."""
    pad_id = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    if pad_id is None:
        raise DataError("The tokenizer has neither a pad token nor an EOS token. Set tokenizer.pad_token.")
    return pad_id


def labels_of(ids: list[int], ranges: Sequence[tuple[int, int]]) -> list[int]:
    """`ids` inside `ranges`, and IGNORE elsewhere. Nothing predicts a row's first token, so it is never a target."""
    labels = [IGNORE] * len(ids)
    for low, high in ranges:
        labels[max(low, 1) : high] = ids[max(low, 1) : high]
    return labels
