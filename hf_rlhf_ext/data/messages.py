"""Chat messages, tool calls and tools: from any common spelling to the one that templates read, and as plain text."""

import json
import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from ..records import Content, Message, TextWithSpans
from .errors import RowError, wrong_type
from .tool_results import order_results
from .values import parse_cell
from .vendors import ROLE_KEYS, first_value, is_message, system_parts, to_openai_messages, to_openai_tools

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bing", "bard", "bot", "chatbot", "model", "ai"], "assistant"),
    **dict.fromkeys(["function_call", "tool_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "tool_response", "ipython"], "tool"),
}
_EXCHANGES = (("human", "assistant"), ("user", "assistant"), ("input", "output"))
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_KEPT_KEYS = ("name", "tool_call_id", "reasoning_content", "thinking", "weight")
_LOSS_KEYS = ("loss", "loss_weight", "train", "training")
# A list of messages that was saved as text, as in a table's cell.
_SPELLED_OUT = re.compile(
    r"""\s*\[\s*\[?\s*\{\s*(?=["'](role|content|from|value|parts)["']\s*:)"""
    r""".*?["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt|model)["']""",
    re.DOTALL,
)
GAP = "\n\n"
_NO_REASONING = (
    "with reasoning left out, which the chat's form has no place for in that turn (to train it, end a row on that "
    "turn, or use a template that shows reasoning, or write it into the content)"
)


def turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def as_turns(content: Content, role: str) -> list[Message]:
    """`content` as messages: text becomes one turn of `role`."""
    return [turn(role, content)] if isinstance(content, str) else content


def joined(prompt: Content, answer: Content) -> Content:
    """One text if both are, and else one chat."""
    if isinstance(prompt, str) and isinstance(answer, str):
        return prompt + answer
    return (as_turns(prompt, "user") if prompt else []) + as_turns(answer, "assistant")


def as_content(value: object, field: str) -> Content:
    """Text as it is, or messages."""
    if isinstance(value, str) and not _SPELLED_OUT.match(value):
        return value
    if is_message(value):
        value = [value]
    if not isinstance(value, str | list | tuple):
        raise wrong_type(field, value, "text or a list of messages")
    return as_messages(value, field)


def as_messages(value: object, field: str) -> list[Message]:
    items = parse_cell(value, field)
    if not isinstance(items, list | tuple) or not items:
        raise wrong_type(field, items, "a list of messages")
    items = items[0] if len(items) == 1 and isinstance(items[0], list) and items[0] else items  # a batch of one chat
    messages = []
    for item in items:
        if not isinstance(item, dict):
            raise RowError(f"holds {item!r:.40}; expected messages, each with a role and content", field)
        messages += [_message(message, field) for message in _exchange(item) or to_openai_messages(item)]
    return order_results(messages)


def as_system_text(value: object) -> str:
    """The text of a `system` column."""
    content = system_parts(value)
    if not isinstance(content, str | list | dict):
        raise wrong_type("system", content, "text")
    return _text(content, "system", "system")


def as_role(name: object, field: str) -> str:
    role = _ROLES.get(name.strip().lower()) if isinstance(name, str) else None
    if role is None:
        raise RowError(f"has the unknown role {name!r:.40}; expected system, user, assistant or tool", field)
    return role


def as_tools(value: object) -> list[dict[str, Any]] | None:
    """Tool schemas, each wrapped as `{"type": "function", "function": ...}`; None where there are none."""
    return to_openai_tools(value) or None


def reasoning_of(message: Message) -> str:
    return next((message[key] for key in REASONING_KEYS if message.get(key) and isinstance(message[key], str)), "")


def trained_turns(messages: list[Message], start: int = 0) -> list[int]:
    return [i for i, m in enumerate(messages) if i >= start and m["role"] == "assistant" and m.get("weight", 1)]


def split_last_answer(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    """The turns before the last assistant turn, and the rest, which is empty where the assistant never speaks."""
    at = max((i for i, message in enumerate(messages) if message["role"] == "assistant"), default=len(messages))
    return messages[:at], messages[at:]


def _exchange(item: object) -> list[Message] | None:
    """The turns of an item that holds a question with its answer, as in Firefly's and XTuner's files."""
    if isinstance(item, dict) and not is_message(item):
        for asks, answers in _EXCHANGES:
            if asks in item and answers in item:
                opening = [turn("system", item["system"])] if item.get("system") else []
                return [*opening, turn("user", item[asks]), turn("assistant", item[answers])]
    return None


def _message(item: Message, field: str) -> Message:
    name = next((item[key] for key in ROLE_KEYS if item.get(key)), None)
    if name is None:
        raise RowError(f"has a message with no role; its keys are {', '.join(map(str, item))[:80]}", field)
    role = as_role(name, field)
    content = first_value(item, "content", "value", "text", "message")
    calls = item.get("tool_calls") or item.get("function_call") or item.get("function_calls")
    if str(name).strip().lower().endswith("_call"):
        content, calls = None, content
    thought = reasoning_of(item)
    if role == "assistant" and isinstance(content, list):
        thought = thought or "".join(_parts(content, "reasoning", "thinking"))
        calls = calls or [parse_cell(call, field) for call in _parts(content, "tool_call")]
        content = [part for part in content if not _parts([part], "reasoning", "thinking", "tool_call")]
    if content is None and not calls:
        raise RowError(f"has a message from {role} with no content", field)
    message = turn(role, _text(content, role, field))
    if calls:
        calls = parse_cell(calls, field)
        message["tool_calls"] = [_call(call, field) for call in (calls if isinstance(calls, list) else [calls])]
    if len(item) > 2:
        message |= {key: item[key] for key in _KEPT_KEYS if item.get(key) is not None}
        if role == "assistant" and any(str(item.get(key)).lower() in ("false", "0", "0.0") for key in _LOSS_KEYS):
            message["weight"] = 0
    return message | {"reasoning_content": thought} if thought and not reasoning_of(message) else message


def _parts(content: list[Any], *types: str) -> list[str]:
    """The texts of the content parts of these types."""
    parts = [part for part in content if isinstance(part, dict) and part.get("type") in types]
    texts = (
        next((part[key] for key in ("text", "value", part["type"]) if key in part and part[key] is not None), None)
        for part in parts
    )
    return [text for text in texts if isinstance(text, str)]


def _text(content: object, role: str, field: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    parts = [content] if isinstance(content, dict) else content
    if isinstance(parts, list) and not (role == "tool" and any(map(_is_data, parts))):
        texts = [[*_parts([part], "text"), part.get("text")][0] if isinstance(part, dict) else part for part in parts]
        if all(isinstance(text, str) for text in texts):
            return "".join(map(str, texts))
    if role == "tool":
        return json.dumps(content, ensure_ascii=False, default=str)
    if isinstance(parts, list):
        types = [_part_type(part) for part in parts if isinstance(part, dict) and part.get("text") is None]
        raise RowError(f"has content parts that are not text ({types!r:.60}); only text can be trained on", field)
    raise RowError(f"has a message from {role} whose content is {content!r:.40}; expected text", field)


def _is_data(part: object) -> bool:
    """Whether a tool returned an object that has more to say than its `text`, and so is no content part."""
    return isinstance(part, dict) and part.get("type") is None and sum(x is not None for x in part.values()) > 1


def _part_type(part: dict[str, Any]) -> object:
    """Bedrock and Gemini name a part's type by its key."""
    return part.get("type") or next((key for key, value in part.items() if value is not None), None)


def _call(call: Any, field: str) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RowError(f"has a tool call with no name: {call!r:.60}", field)
    arguments = function.get("arguments") or function.get("parameters") or {}
    if isinstance(arguments, str):  # OpenAI's spelling; templates would quote it a second time
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    identity = {"id": call["id"]} if call.get("id") is not None else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def plain_chat(messages: list[Message], targets: Collection[int], eos: str) -> TextWithSpans:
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
    return TextWithSpans(text, ranges, left_out=frozenset(_NO_REASONING for i in targets if reasoning_of(messages[i])))


def left_out(message: Message, written: str) -> set[str]:
    """What of an assistant's `message` is not in the text that was `written` for it, in words."""
    written = "".join(written.split())
    *thoughts, answer = (
        "".join(text.split()) for text in [reasoning_of(message), *re.split("</?think>", message["content"])]
    )
    calls = Counter(call["function"]["name"] for call in message.get("tool_calls", ()))
    is_complete = answer in written and all(written.count(name) >= count for name, count in calls.items())
    lost = {_NO_REASONING for thought in thoughts if thought not in written}
    return lost if is_complete else lost | {"with text or a tool call that the chat template leaves out or rewrites"}


def plain_prompt(messages: list[Message], eos: str) -> str:
    """The text that the assistant's next turn follows."""
    if len(messages) == 1 and messages[0]["role"] == "user":
        return messages[0]["content"]
    is_open = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
    return plain_chat(messages if is_open else [*messages, turn("assistant", "")], (), eos).text.removesuffix(eos)


def calls_as_text(messages: list[Message]) -> list[Message]:
    """`messages` with each tool call written into its turn's content, as a line of JSON."""
    return [_with_calls_written(message) if message.get("tool_calls") else message for message in messages]


def tools_as_text(messages: list[Message], tools: list[dict[str, Any]], in_first_turn: bool = False) -> list[Message]:
    """`messages` with the tools listed in the system message, or in whichever comes first, a line of JSON each."""
    listing = "\n".join(["Tools:", *(_json(tool.get("function", tool)) for tool in tools)])
    if messages[0]["role"] == "system":
        return [turn("system", messages[0]["content"] + GAP + listing), *messages[1:]]
    if in_first_turn:
        return [messages[0] | {"content": listing + GAP + messages[0]["content"]}, *messages[1:]]
    return [turn("system", listing), *messages]


def _with_calls_written(message: Message) -> Message:
    lines = [message["content"], *(_json(call["function"]) for call in message["tool_calls"])]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, lines))}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
