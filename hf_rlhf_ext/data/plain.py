"""A chat as plain text, for tokenizers with no chat template and for templates that know nothing of tools."""

import json
import re
from collections import Counter
from collections.abc import Collection
from typing import Any

from ..records import Marked, Message
from .messages import reasoning_of, turn

GAP = "\n\n"
_NO_REASONING = (
    "with reasoning left out, which the chat's form has no place for in that turn (to train it, end a row on that "
    "turn, or use a template that shows reasoning, or write it into the content)"
)


def plain_chat(messages: list[Message], targets: Collection[int], eos: str) -> Marked:
    """Each message under its role's name, with `eos` after the assistant's; the turns at `targets` are marked.

    An opening user message and the reply to it have no names, so that a lone prompt is just its text, and that text
    is also how its training examples begin.
    """
    text, ranges = "", []
    for index, message in enumerate(calls_as_text(messages)):
        unnamed = messages[0]["role"] == "user" and (index == 0 or (index == 1 and message["role"] == "assistant"))
        text += (GAP if index else "") + ("" if unnamed else f"{message['role'].capitalize()}:\n")
        start = len(text)
        text += message["content"] + (eos if message["role"] == "assistant" else "")
        if index in targets:
            ranges.append((start, len(text)))
    return Marked(text, ranges, left_out=frozenset(_NO_REASONING for i in targets if reasoning_of(messages[i])))


def left_out(message: Message, written: str) -> set[str]:
    """What of an assistant's `message` is not in the text that was `written` for it, in words."""
    written = "".join(written.split())
    *thoughts, answer = (
        "".join(text.split()) for text in [reasoning_of(message), *re.split("</?think>", message["content"])]
    )
    calls = Counter(call["function"]["name"] for call in message.get("tool_calls", ()))
    is_whole = answer in written and all(written.count(name) >= count for name, count in calls.items())
    lost = {_NO_REASONING for thought in thoughts if thought not in written}
    return lost if is_whole else lost | {"with text or a tool call that the chat template leaves out or rewrites"}


def plain_prompt(messages: list[Message], eos: str) -> str:
    """The text that the assistant's next turn follows."""
    if len(messages) == 1 and messages[0]["role"] == "user":
        return messages[0]["content"]
    is_open = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
    return plain_chat(messages if is_open else [*messages, turn("assistant", "")], (), eos).text.removesuffix(eos)


def calls_as_text(messages: list[Message]) -> list[Message]:
    """`messages` with each tool call written into its turn's content, as a line of JSON."""
    return [_with_calls_written(message) if message.get("tool_calls") else message for message in messages]


def tools_as_text(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    """`messages` with the tools listed in the system message, a line of JSON each."""
    listing = "\n".join(["Tools:", *(_json(tool.get("function", tool)) for tool in tools)])
    if messages[0]["role"] == "system":
        return [turn("system", messages[0]["content"] + GAP + listing), *messages[1:]]
    return [turn("system", listing), *messages]


def _with_calls_written(message: Message) -> Message:
    lines = [message["content"], *(_json(call["function"]) for call in message["tool_calls"])]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, lines))}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
