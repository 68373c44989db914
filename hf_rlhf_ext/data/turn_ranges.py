"""Find the characters of an assistant's turn in a chat template's output.

Searching the output for the turn's text fails when the user said the same, or when the template trims the text. So the
template is asked instead:

- The turn starts where the chat before it ends, once that chat is rendered with a generation prompt.
- The turn ends where the chat ends if it is cut after this turn.

Some templates rewrite earlier turns, for instance to strip their reasoning. Those two renderings are then no prefixes
of the whole output. In that case a message is swapped for a marker, and the text around the marker shows where it lay.
"""

from os.path import commonprefix
from typing import NamedTuple

from ..records import Message
from .errors import RowError
from .messages import turn
from .template_probe import MARKER, SPECIAL_TOKEN, Options, TemplateProbe

Range = tuple[int, int]


class _GenerationPromptMatch(NamedTuple):
    end: int | None  # where the output stops following the generation prompt; None if that cannot be told
    is_complete: bool  # whether the output has all of the generation prompt


class RenderedChat:
    """A chat and the template's output for it.

    Attributes:
        text: The output.
    """

    def __init__(self, template: TemplateProbe, messages: list[Message], options: Options) -> None:
        self._template = template
        self._messages = messages
        self._options = options
        self.text = template.render(messages, options)

    def find_ranges(self, index: int) -> list[Range]:
        """Return the characters that the model writes for the assistant's message at `index`.

        They run from the end of the generation prompt through the end-of-turn token. That is one range, unless the
        template puts a tool's result inside the turn.
        """
        message = self._messages[index]
        start, end = self._locate(index)
        content = message["content"].strip()
        is_answered = any(following["role"] == "tool" for following in self._messages[index + 1 : index + 2])
        if not ("tool_calls" in message and is_answered and content and self._template.writes_text_after_results):
            return [(start, end)]

        # The output has the calls, then their results, then the turn's text. Without that text, the turn ends at the
        # end of the calls.
        without_text = RenderedChat(self._template, self._replace(index, message | {"content": ""}), self._options)
        _, calls_end = without_text._locate(index)
        text_start = self.text.rfind(content, calls_end, end)
        if text_start < 0:
            return [(start, calls_end)]
        return [(start, calls_end), (text_start, end)]

    def _locate(self, index: int) -> Range:
        before = ""  # the chat before the turn, with a generation prompt
        if self._template.has_generation_prompt:
            before = self._try_render(self._messages[:index], add_generation_prompt=True)
        through = self.text  # the chat, cut after the turn
        if index < len(self._messages) - 1:
            through = self._try_render(self._messages[: index + 1])

        start = len(before) if before and self.text.startswith(before) else None
        end = self._end_of_last_turn(through) if through and self.text.startswith(through) else None

        if start is None or end is None:
            around_marker = self._try_render(self._replace(index, turn("assistant", MARKER))).split(MARKER)
            head, tail = around_marker if len(around_marker) == 2 else (None, None)
            if start is None:
                start = self._find_start(index, before, head)
            if end is None and start is not None and through:
                end = self._find_end_of_calls(index, start, before, through)
            if end is None and tail is not None and self.text.endswith(tail):
                end = len(self.text) - len(tail) + len(self._stop_text_in(tail))

        if start is None or end is None or start > end or self._lacks_its_answer(index, self.text[start:end]):
            raise RowError(
                f"{self._template.name} drops or rewrites message {index + 1}, so that its tokens cannot be told apart"
            )
        return start, end

    def _find_start(self, index: int, before: str, head: str | None) -> int | None:
        """Find the start of a turn whose earlier turns were rewritten.

        Args:
            before: The chat before the turn, rendered with a generation prompt.
            head: The output up to the marker that stood for the turn's content.
        """
        match = self._match_generation_prompt(index) if before else _GenerationPromptMatch(None, is_complete=False)
        # Where the output has the whole generation prompt, the model wrote all that follows, such as a think tag.
        if not match.is_complete and head is not None and self.text.startswith(head):
            return len(head)
        return match.end

    def _match_generation_prompt(self, index: int) -> _GenerationPromptMatch:
        """Compare the output with the generation prompt, from the end of the message before `index`."""
        marked = self._replace(index - 1, self._messages[index - 1] | {"content": MARKER})
        _, in_whole, rest_of_chat = self._try_render(marked).rpartition(MARKER)
        _, in_prompt, prompt_end = self._try_render(marked[:index], add_generation_prompt=True).rpartition(MARKER)
        if not (in_whole and in_prompt and self.text.endswith(rest_of_chat)):
            return _GenerationPromptMatch(None, is_complete=False)
        previous_end = len(self.text) - len(rest_of_chat)
        shared = commonprefix([prompt_end, rest_of_chat])
        return _GenerationPromptMatch(previous_end + len(shared), is_complete=shared == prompt_end)

    def _find_end_of_calls(self, index: int, start: int, before: str, through: str) -> int | None:
        """Find the end of a turn of tool calls that lost its reasoning because later turns follow it."""
        calls = self._messages[index].get("tool_calls")
        if not calls:
            return None
        # What is left of the turn is a suffix of what the template writes when the turn is the last. That suffix must
        # still hold the name of the last call.
        as_last_turn = through[len(commonprefix([before, through])) : self._end_of_last_turn(through)]
        for cut in range(as_last_turn.rfind(calls[-1]["function"]["name"]) + 1):
            if self.text.startswith(as_last_turn[cut:], start):
                return start + len(as_last_turn) - cut
        return None

    def _end_of_last_turn(self, text: str) -> int:
        """Return where the model stops writing, in the rendering of a chat that ends on an answer."""
        after_answer = self._template.text_after_answer
        if not after_answer:
            return len(text)
        if text.endswith(after_answer):
            return len(text) - len(after_answer) + len(self._template.stop_text)
        return len(text.rstrip())

    def _stop_text_in(self, tail: str) -> str:
        """Return the end-of-turn token at the start of `tail`, which is the text after an answer's content."""
        if tail.startswith(self._template.stop_text):
            return self._template.stop_text
        # Some templates close the last turn with another token than the earlier turns.
        token = SPECIAL_TOKEN.match(tail)
        return token.group() if token else ""

    def _lacks_its_answer(self, index: int, written: str) -> bool:
        """Return whether the message has an answer, beside any reasoning, and yet nothing was written for it."""
        is_empty = not written.removesuffix(self._template.stop_text).strip()
        return is_empty and bool(self._messages[index]["content"].rpartition("</think>")[2].strip())

    def _replace(self, index: int, message: Message) -> list[Message]:
        return [*self._messages[:index], message, *self._messages[index + 1 :]]

    def _try_render(self, messages: list[Message], **flags: bool) -> str:
        return self._template.try_render(messages, self._options, **flags)
