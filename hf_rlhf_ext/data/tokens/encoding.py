"""The one encoder: a row becomes one text with marked ranges, which is tokenised whole and once."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from operator import itemgetter
from typing import Any

from transformers import PreTrainedTokenizerBase

from ...records import Content, Marked, Message, Tokens
from ...terminal import get_logger
from ..errors import DataError, RowError
from ..messages import as_content, as_tools, as_turns, trained_turns
from ..plain import plain_chat, plain_prompt, tools_as_text
from .templates import ChatTemplate

logger = get_logger(__name__)


class Encoder:
    """Renders rows and tokenises them. The `row` that its methods take gives `tools` and `chat_template_kwargs`."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self.eos: str = tokenizer.eos_token or ""
        self._told: set[str] = set()
        self._template = ChatTemplate(tokenizer, self._tell) if tokenizer.chat_template else None

    def prompt(self, prompt: Content, row: Mapping[str, Any]) -> Marked:
        """The text that generation starts from."""
        if isinstance(prompt, str):
            return Marked(prompt, [])
        if self._template:
            return Marked(self._template.prompt(self._unclosed(prompt), _options(row)), [], templated=True)
        return Marked(plain_prompt(self._for_plain(prompt, row), self.eos), [])

    def chat(self, messages: list[Message], row: Mapping[str, Any], *, start: int = 0) -> Marked:
        """A chat with the assistant's turns marked, from message `start` on. Turns with `weight` 0 are left out."""
        targets = trained_turns(messages, start)
        if self._template:
            return self._template.chat(self._unclosed(messages), targets, _options(row))
        listed = self._for_plain(messages, row)
        return plain_chat(listed, [index + len(listed) - len(messages) for index in targets], self.eos)

    def completion(self, prompt: Content, completion: Content, row: Mapping[str, Any], *, eos: bool = True) -> Marked:
        """A prompt with its completion marked. `eos` closes raw text; a chat closes its own turns."""
        if isinstance(prompt, str) and isinstance(completion, str):
            return self.segments([(prompt, False), (completion, True)], eos=eos)
        turns = as_turns(prompt, "user") if prompt else []
        return self.chat(turns + as_turns(completion, "assistant"), row, start=len(turns))

    def segments(self, segments: Sequence[tuple[str, bool]], *, eos: bool = True) -> Marked:
        """Texts joined as they are, those paired with True marked. EOS belongs to the last."""
        *rest, (last, last_marked) = segments
        if eos and not last.rstrip().endswith(self.eos):
            last += self.eos
        ranges, position = [], 0
        for text, marked in [*rest, (last, last_marked)]:
            if marked and text:
                ranges.append((position, position + len(text)))
            position += len(text)
        return Marked("".join(text for text, _ in rest) + last, ranges)

    def steps(self, prompt: Content, steps: Sequence[str], separator: str, row: Mapping[str, Any]) -> Marked:
        """A prompt and its steps, with a range for each step that ends on its last visible character."""
        head = self.prompt(prompt, row)
        parts = [head.text]
        if not head.templated and head.text[-1:].strip() and steps and steps[0][:1].strip():
            parts.append(separator or "\n")
        ranges, position = [], sum(map(len, parts))
        for step in steps:
            ranges.append((position, position + len(step.rstrip())))
            position += len(step) + len(separator)
        return Marked("".join(parts) + separator.join(steps), ranges, head.templated)

    def tokenize(self, texts: Sequence[Marked]) -> list[Tokens]:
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
        self._tell(
            f"{self.tokenizer.name_or_path or 'The tokenizer'} has no chat template, so chats are written as plain "
            "text, with a blank line between turns. Set tokenizer.chat_template for another form."
        )
        tools = as_tools(row.get("tools"))
        return self._unclosed(tools_as_text(messages, tools) if tools else messages)

    def _tell(self, notice: str) -> None:
        if notice not in self._told:
            self._told.add(notice)
            logger.warning(notice)


def encode_prompts(tokenizer: PreTrainedTokenizerBase, rows: Sequence[Mapping[str, Any]]) -> list[list[int]]:
    """The ids that generation starts from, for rows with a `prompt` (text or messages) and optional `tools`."""
    encoder = _encoder(tokenizer, str(tokenizer.chat_template), tokenizer.eos_token)
    texts = []
    for index, row in enumerate(rows):
        try:
            texts.append(encoder.prompt(as_content(row.get("prompt"), "prompt"), row))
        except RowError as error:
            raise DataError(f"Row {index}: {error}.") from None
    return [tokens.ids for tokens in encoder.tokenize(texts)]


@lru_cache(maxsize=1)
def _encoder(tokenizer: PreTrainedTokenizerBase, *settings: str | None) -> Encoder:
    """Kept between calls, so that a notice is given once. New `settings` make a new one."""
    return Encoder(tokenizer)


def _options(row: Mapping[str, Any]) -> dict[str, Any]:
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
