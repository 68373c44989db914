"""The one encoder, which every collator, trainer and reward uses to turn a row into token ids.

A row first becomes one text, with the ranges of characters that are trained or scored. That text is tokenised whole
and once, so its tokens are those that the model would see or write. A token is in a range if it holds any character
of the range. `truncation.py` then cuts the row, and `padding.py` lays rows out as a batch.
"""

import hashlib
import json
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from functools import cached_property
from operator import itemgetter
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..records import Content, Message, TextWithSpans, Tokens, check_version
from ..terminal import get_logger
from .errors import DataError
from .messages import as_tools, as_turns, reasoning_of, tools_as_text, trained_turns
from .padding import IGNORE
from .plain_chat import plain_chat, plain_prompt
from .templates import ChatTemplate
from .values import as_object

logger = get_logger(__name__)

SAMPLED_FORMAT = 1
"""The version of the column `sampled`, in which the `sample` recipe keeps the token ids of its completions."""

RowLike = Mapping[str, Any]
"""A row. The encoder reads its `tools` and its `chat_template_kwargs`, if it has them."""


class Encoder:
    """Renders rows as texts with marked ranges, and tokenises those texts.

    Args:
        tokenizer: It must be a fast tokenizer wherever ranges are marked. It is never changed.

    Example:
        >>> encoder = Encoder(gpt2_tokenizer)
        >>> text = encoder.completion("Answer: ", "yes", row={})
        >>> encoder.tokenize([text])
        [Tokens(ids=[33706, 25, 3763, 50256], ranges=[(2, 4)])]
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self.eos: str = tokenizer.eos_token or ""
        self._logged_notices: set[str] = set()
        self._template = ChatTemplate(tokenizer, self._warn_once) if tokenizer.chat_template else None

    def prompt(self, prompt: Content, row: RowLike) -> TextWithSpans:
        """Render the text that generation starts from."""
        if isinstance(prompt, str):
            return TextWithSpans(prompt, [])
        if self._template:
            text = self._template.prompt(self._strip_eos(prompt), template_options(row))
            return TextWithSpans(text, [], templated=True)
        return TextWithSpans(plain_prompt(self._prepare_plain_chat(prompt, row), self.eos), [])

    def chat(self, messages: list[Message], row: RowLike, *, start: int = 0) -> TextWithSpans:
        """Render a chat, and mark the assistant's turns from the message `start` on, unless their `weight` is 0."""
        targets = trained_turns(messages, start)
        if self._template:
            return self._template.chat(self._strip_eos(messages), targets, template_options(row))
        prepared = self._prepare_plain_chat(messages, row)
        added = len(prepared) - len(messages)  # listing the tools may add a system message
        return plain_chat(prepared, [index + added for index in targets], self.eos)

    def completion(self, prompt: Content, completion: Content, row: RowLike, *, eos: bool = True) -> TextWithSpans:
        """Render a prompt with its completion, and mark the completion.

        Args:
            eos: End raw text with EOS. A chat always ends its turns in its own way.
        """
        if isinstance(prompt, str) and isinstance(completion, str):
            return self.segments([(prompt, False), (completion, True)], eos=eos)
        prompt_turns = as_turns(prompt, "user") if prompt else []
        return self.chat(prompt_turns + as_turns(completion, "assistant"), row, start=len(prompt_turns))

    def segments(self, segments: Sequence[tuple[str, bool]], *, eos: bool = True) -> TextWithSpans:
        """Join texts as they are, and mark those that are paired with True.

        Args:
            eos: End the last text with EOS, unless it ends with EOS already.
        """
        *earlier, (last_text, last_is_marked) = segments
        if eos and not last_text.rstrip().endswith(self.eos):
            last_text += self.eos

        texts = []
        ranges = []
        position = 0
        for text, is_marked in [*earlier, (last_text, last_is_marked)]:
            if is_marked and text:
                ranges.append((position, position + len(text)))
            texts.append(text)
            position += len(text)
        return TextWithSpans("".join(texts), ranges)

    def steps(self, prompt: Content, steps: Sequence[str], separator: str, row: RowLike) -> TextWithSpans:
        """Render a prompt and its steps, and mark each step up to its last visible character."""
        rendered = self.prompt(prompt, row)
        prompt_text = rendered.text
        would_touch = prompt_text[-1:].strip() and steps and steps[0][:1].strip()
        if would_touch and not rendered.templated:
            prompt_text += separator or "\n"

        ranges = []
        position = len(prompt_text)
        for step in steps:
            ranges.append((position, position + len(step.rstrip())))
            position += len(step) + len(separator)
        return TextWithSpans(prompt_text + separator.join(steps), ranges, rendered.templated)

    def spans(self, prompt: Content, text: str, ranges: Sequence[tuple[int, int]], row: RowLike) -> TextWithSpans:
        """Render a prompt and a `text`. Mark first the whole of `text`, and then each of `ranges` within `text`."""
        rendered = self.steps(prompt, [text], "\n\n", row)
        offset = rendered.ranges[0][0]
        shifted = [(offset + start, offset + end) for start, end in ranges]
        return rendered._replace(ranges=rendered.ranges + shifted)

    def tokenize(self, texts: Sequence[TextWithSpans]) -> list[Tokens]:
        """Tokenise `texts`, and turn their ranges of characters into ranges of tokens.

        Each row of ids has one BOS, if the tokenizer or its chat template uses one.
        """
        if not texts:
            return []
        if any(text.ranges for text in texts) and not getattr(self.tokenizer, "is_fast", False):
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
            # A chat template writes its own special tokens, and a raw text may start with BOS already.
            has_opening = text.templated or ids[: len(self.opening)] == self.opening
            added = [] if has_opening else self.opening
            offsets = batch.encodings[index].offsets if text.ranges else []
            ranges = [token_range(offsets, start, end) for start, end in text.ranges]
            results.append(Tokens(added + ids, [(start + len(added), end + len(added)) for start, end in ranges]))
        return results

    def seal(self, conversations: Sequence[Content], row: RowLike) -> str:
        """Return a hash of all that decides how these whole texts or chats are tokenised.

        The `sample` recipe saves this hash beside the ids that it sampled. The hash changes if a text is edited, or if
        the tokenizer, its template or the row's template options change.
        """
        contents = [_hashed_content(conversation) for conversation in conversations]
        text = json.dumps([self._tokenizer_hash, contents, template_options(row)], sort_keys=True, default=str)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def sampled(self, conversations: Sequence[Content], row: RowLike) -> list[Tokens]:
        """Return the ids that the `sample` recipe saved in `row` for these conversations, with the completions marked.

        The saved ids are used because a completion's text may tokenise to other ids than those that were sampled. The
        result is empty if the saved `seal` no longer matches.
        """
        saved = as_object(row["sampled"], "sampled")
        check_version(saved.get("format_version", 0), SAMPLED_FORMAT, 'The column "sampled"')
        if saved.get("seal") != self.seal(conversations, row):
            return []
        prompt = saved["prompt_ids"]
        return [Tokens(prompt + ids, [(len(prompt), len(prompt) + len(ids))]) for ids in saved["completion_ids"]]

    @cached_property
    def _tokenizer_hash(self) -> str:
        identity = [sorted(self.tokenizer.get_vocab().items()), self.tokenizer.chat_template]
        return hashlib.sha256(str(identity).encode()).hexdigest()

    @property
    def end_of_turn(self) -> str:
        """The token with which the chat template ends an answer, or an empty text if that token is EOS."""
        return self._template.end_of_turn if self._template else ""

    def bos_count(self, ids: list[int]) -> int:
        """Return 1 if `ids` start with BOS, which a cut must keep, and otherwise 0."""
        starts_with_bos = bool(ids) and ids[0] in (self.tokenizer.bos_token_id, *self.opening[:1])
        return 1 if starts_with_bos else 0

    @cached_property
    def opening(self) -> list[int]:
        """The ids of the special tokens that the tokenizer puts before any text, such as BOS."""
        encoded = self.tokenizer("a", return_special_tokens_mask=True)
        first_text_token = [*encoded["special_tokens_mask"], 0].index(0)
        return encoded["input_ids"][:first_text_token]

    @cached_property
    def closing(self) -> list[int]:
        """The ids of the special tokens that it puts after any text, such as `[SEP]`. `tokenize` leaves them out."""
        text_ids = self.tokenizer("a", add_special_tokens=False)["input_ids"]
        return self.tokenizer("a")["input_ids"][len(self.opening) + len(text_ids) :]

    def _strip_eos(self, messages: list[Message]) -> list[Message]:
        """Remove any EOS from the end of each answer, since the rendering writes its own."""
        stripped = []
        for message in messages:
            if self.eos and message["role"] == "assistant" and message["content"].rstrip().endswith(self.eos):
                message = message | {"content": message["content"].rstrip().removesuffix(self.eos)}
            stripped.append(message)
        return stripped

    def _prepare_plain_chat(self, messages: list[Message], row: RowLike) -> list[Message]:
        self._warn_once(
            f"{self.tokenizer.name_or_path or 'The tokenizer'} has no chat template, so chats are written as plain "
            "text, with a blank line between turns. Set tokenizer.chat_template for another form."
        )
        if tools := as_tools(row.get("tools")):
            messages = tools_as_text(messages, tools)
        return self._strip_eos(messages)

    def _warn_once(self, notice: str) -> None:
        if notice not in self._logged_notices:
            self._logged_notices.add(notice)
            logger.warning(notice)


def _hashed_content(conversation: Content) -> object:
    """Return the parts of a text or chat that `Encoder.seal` covers. Saved files depend on this layout."""
    if isinstance(conversation, str):
        return conversation
    return [[each["role"], each["content"], reasoning_of(each), each.get("tool_calls")] for each in conversation]


def template_options(row: RowLike) -> dict[str, Any]:
    """Return the keyword arguments that `row` gives to `apply_chat_template`."""
    # Arrow gives each row the keys of the other rows, as nulls.
    options = {key: value for key, value in (row.get("chat_template_kwargs") or {}).items() if value is not None}
    return {"tools": as_tools(row.get("tools"))} | options


def token_range(offsets: list[tuple[int, int]], start: int, end: int) -> tuple[int, int]:
    """Return the range of the tokens that hold any of the characters from `start` up to `end`.

    Args:
        offsets: The range of characters that each token holds.
    """
    first = bisect_right(offsets, start, key=itemgetter(1))  # the first token that ends after `start`
    if start == end:
        return first, first
    stop = bisect_left(offsets, end, key=itemgetter(0))  # the first token that starts at or after `end`
    # Some tokenizers leave a token's leading space out of its offsets. Such a gap belongs to the token after it.
    covered_up_to = offsets[stop - 1][1] if stop else 0
    if covered_up_to < end and stop < len(offsets):
        stop += 1
    return first, stop


def make_labels(ids: list[int], ranges: Sequence[tuple[int, int]]) -> list[int]:
    """Return `ids` inside `ranges`, and `IGNORE` elsewhere."""
    labels = [IGNORE] * len(ids)
    for start, end in ranges:
        start = max(start, 1)  # nothing predicts a row's first token, so it is never a target
        labels[start:end] = ids[start:end]
    return labels
