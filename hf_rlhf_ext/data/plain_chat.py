"""The plain rendering of a chat, for a tokenizer that has no chat template and for `as_chat=False`.

Each message stands under the name of its role, with a blank line between messages, and EOS after each answer:

    Hi

    Hello<eos>

    User:
    Bye

    Assistant:
    See you<eos>

An opening user message and the reply to it have no names. So a prompt that is one user message is just its text, and
the training examples for that prompt begin with the same text.
"""

from collections.abc import Collection

from ..records import Message, TextWithSpans
from .messages import GAP, REASONING_LEFT_OUT, calls_as_text, reasoning_of, turn


def plain_chat(messages: list[Message], targets: Collection[int], eos: str) -> TextWithSpans:
    """Render `messages`, with a range for each message whose index is in `targets`."""
    text = ""
    ranges = []
    for index, message in enumerate(calls_as_text(messages)):
        if index > 0:
            text += GAP
        is_opening = messages[0]["role"] == "user" and (index == 0 or (index == 1 and message["role"] == "assistant"))
        if not is_opening:
            text += f"{message['role'].capitalize()}:\n"

        start = len(text)
        text += message["content"]
        if message["role"] == "assistant":
            text += eos
        if index in targets:
            ranges.append((start, len(text)))

    loses_reasoning = any(reasoning_of(messages[index]) for index in targets)
    return TextWithSpans(text, ranges, left_out=frozenset([REASONING_LEFT_OUT] if loses_reasoning else []))


def plain_prompt(messages: list[Message], eos: str) -> str:
    """Render the text that the assistant's next turn follows. A last turn of the assistant's is left open."""
    if len(messages) == 1 and messages[0]["role"] == "user":
        return messages[0]["content"]
    is_open = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
    if not is_open:
        messages = [*messages, turn("assistant", "")]
    return plain_chat(messages, (), eos).text.removesuffix(eos)
