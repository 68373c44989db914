"""Parse chat messages from any common spelling into the one that chat templates read, and answer questions about them.

A parsed message has a `role` (`system`, `user`, `assistant` or `tool`) and a text `content`. It may also have
`tool_calls`, `name`, `tool_call_id`, `reasoning_content` or `thinking`, and a `weight`, which is 0 for an assistant
turn that is not to be trained on.
"""

import json
import re
from collections import Counter
from contextlib import suppress
from typing import Any

from ..records import Content, Message
from .errors import RowError, wrong_type
from .tool_results import ToolCall, order_results
from .values import parse_cell
from .vendors import ROLE_KEYS, Tool, first_value, is_message, system_parts, to_openai_messages, to_openai_tools

GAP = "\n\n"
"""What stands between two texts that are joined, such as a context and its question."""

REASONING_LEFT_OUT = (
    "with reasoning left out, because the chat format has no place for reasoning in that turn (to train the reasoning, "
    "end a row on that turn, use a template that shows reasoning, or write the reasoning into the content)"
)
_TEXT_LEFT_OUT = "with text or a tool call that the chat template leaves out or rewrites"

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bing", "bard", "bot", "chatbot", "model", "ai"], "assistant"),
    **dict.fromkeys(["function_call", "tool_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "tool_response", "ipython"], "tool"),
}
_EXCHANGE_KEYS = (("human", "assistant"), ("user", "assistant"), ("input", "output"))
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_KEPT_KEYS = ("name", "tool_call_id", "reasoning_content", "thinking", "weight")
_LOSS_KEYS = ("loss", "loss_weight", "train", "training")  # false or 0 means that the turn is not trained on

# A list of messages that was saved as text, as in a table's cell. It must name a role, since an answer may be JSON too.
_MESSAGES_AS_TEXT = re.compile(
    r"""\s*\[\s*\[?\s*\{\s*(?=["'](role|content|from|value|parts)["']\s*:)"""
    r""".*?["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt|model)["']""",
    re.DOTALL,
)


def turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def as_turns(content: Content, role: str) -> list[Message]:
    """Return `content` as messages. A text becomes one message of `role`."""
    return [turn(role, content)] if isinstance(content, str) else content


def joined(prompt: Content, answer: Content) -> Content:
    """Return a prompt followed by its answer: one text if both are texts, and otherwise one chat."""
    if isinstance(prompt, str) and isinstance(answer, str):
        return prompt + answer
    prompt_turns = as_turns(prompt, "user") if prompt else []
    return prompt_turns + as_turns(answer, "assistant")


def reasoning_of(message: Message) -> str:
    """Return the reasoning that a message keeps apart from its content, or an empty text."""
    for key in _REASONING_KEYS:
        if message.get(key) and isinstance(message[key], str):
            return message[key]
    return ""


def trained_turns(messages: list[Message], start: int = 0) -> list[int]:
    """Return the indices, from `start` on, of the assistant's messages whose `weight` is not 0."""
    return [
        index
        for index, message in enumerate(messages)
        if index >= start and message["role"] == "assistant" and message.get("weight", 1)
    ]


def split_last_answer(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    """Split a chat before its last assistant turn. The second part is empty if the assistant never speaks."""
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    split = answers[-1] if answers else len(messages)
    return messages[:split], messages[split:]


def left_out(message: Message, written: str) -> set[str]:
    """Describe the parts of an assistant's `message` that are missing from the text that a template wrote for it."""
    # Templates trim and indent, so whitespace does not count.
    written = _without_whitespace(written)
    *tagged_reasoning, answer = map(_without_whitespace, re.split("</?think>", message["content"]))
    reasoning = [_without_whitespace(reasoning_of(message)), *tagged_reasoning]
    calls_by_name = Counter(call["function"]["name"] for call in message.get("tool_calls", ()))

    missing = set()
    if any(text not in written for text in reasoning):
        missing.add(REASONING_LEFT_OUT)
    if answer not in written or any(written.count(name) < count for name, count in calls_by_name.items()):
        missing.add(_TEXT_LEFT_OUT)
    return missing


def _without_whitespace(text: str) -> str:
    return "".join(text.split())


def calls_as_text(messages: list[Message]) -> list[Message]:
    """Return `messages` with each tool call written into the content of its turn, as a line of JSON."""
    rewritten = []
    for message in messages:
        if message.get("tool_calls"):
            lines = [message["content"], *(_to_json(call["function"]) for call in message["tool_calls"])]
            message = {key: value for key, value in message.items() if key != "tool_calls"}
            message["content"] = "\n".join(line for line in lines if line)
        rewritten.append(message)
    return rewritten


def tools_as_text(messages: list[Message], tools: list[Tool], in_first_turn: bool = False) -> list[Message]:
    """Return `messages` with the tools listed in the system message, as a line of JSON each.

    Args:
        in_first_turn: If the chat has no system message, list the tools in its first message, and do not add one.
    """
    listing = "\n".join(["Tools:", *(_to_json(tool.get("function", tool)) for tool in tools)])
    first = messages[0]
    if first["role"] == "system":
        return [turn("system", first["content"] + GAP + listing), *messages[1:]]
    if in_first_turn:
        return [first | {"content": listing + GAP + first["content"]}, *messages[1:]]
    return [turn("system", listing), *messages]


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def as_content(value: object, field: str) -> Content:
    """Parse a prompt or an answer: a text stays as it is, and anything else must be one message or several."""
    if isinstance(value, str) and not _MESSAGES_AS_TEXT.match(value):
        return value
    if is_message(value):
        value = [value]
    if not isinstance(value, str | list | tuple):
        raise wrong_type(field, value, "text or a list of messages")
    return as_messages(value, field)


def as_messages(value: object, field: str) -> list[Message]:
    """Parse a list of messages, which may be in any vendor's format or spelled out as text."""
    items = parse_cell(value, field)
    if not isinstance(items, list | tuple) or not items:
        raise wrong_type(field, items, "a list of messages")
    if len(items) == 1 and isinstance(items[0], list) and items[0]:  # a batch of one chat
        items = items[0]

    messages = []
    for item in items:
        if not isinstance(item, dict):
            raise RowError(f"holds {item!r:.40}; expected messages, each with a role and content", field)
        messages += [_parse_message(message, field) for message in _split_exchange(item) or to_openai_messages(item)]
    return order_results(messages)


def as_system_text(value: object) -> str:
    """Parse the value of a `system` column."""
    content = system_parts(value)
    if not isinstance(content, str | list | dict):
        raise wrong_type("system", content, "text")
    return _content_as_text(content, "system", "system")


def as_role(name: object, field: str) -> str:
    """Return the role that a speaker's name stands for: `user` for `human`, and so on."""
    role = _ROLES.get(name.strip().lower()) if isinstance(name, str) else None
    if role is None:
        raise RowError(f"has the unknown role {name!r:.40}; expected system, user, assistant or tool", field)
    return role


def as_tools(value: object) -> list[Tool] | None:
    """Parse tool schemas. Return None where there are none, as `apply_chat_template` expects."""
    return to_openai_tools(value) or None


def _split_exchange(item: Message) -> list[Message]:
    """Return the messages of an item that holds a question with its answer, as in Firefly's and XTuner's files."""
    if is_message(item):
        return []
    for question_key, answer_key in _EXCHANGE_KEYS:
        if question_key in item and answer_key in item:
            system = [turn("system", item["system"])] if item.get("system") else []
            return [*system, turn("user", item[question_key]), turn("assistant", item[answer_key])]
    return []


def _parse_message(item: Message, field: str) -> Message:
    speaker = next((item[key] for key in ROLE_KEYS if item.get(key)), None)
    if speaker is None:
        raise RowError(f"has a message with no role; its keys are {', '.join(map(str, item))[:80]}", field)
    role = as_role(speaker, field)
    content = first_value(item, "content", "value", "text", "message")
    calls = item.get("tool_calls") or item.get("function_call") or item.get("function_calls")
    reasoning = reasoning_of(item)

    if speaker.strip().lower().endswith("_call"):  # ShareGPT gives a call a role of its own, and puts it in the content
        calls = content
        content = None
    if role == "assistant" and isinstance(content, list):  # LLaMA-Factory keeps reasoning and calls in typed parts
        reasoning = reasoning or "".join(_part_texts(content, "reasoning", "thinking"))
        calls = calls or [parse_cell(call, field) for call in _part_texts(content, "tool_call")]
        content = [part for part in content if not _part_texts([part], "reasoning", "thinking", "tool_call")]
    if content is None and not calls:
        raise RowError(f"has a message from {role} with no content", field)

    message = turn(role, _content_as_text(content, role, field))
    if calls:
        calls = parse_cell(calls, field)
        message["tool_calls"] = [_parse_call(call, field) for call in (calls if isinstance(calls, list) else [calls])]
    if len(item) > 2:  # most messages have only a role and a content
        message |= {key: item[key] for key in _KEPT_KEYS if item.get(key) is not None}
        if role == "assistant" and any(str(item.get(key)).lower() in ("false", "0", "0.0") for key in _LOSS_KEYS):
            message["weight"] = 0
    if reasoning and not reasoning_of(message):
        message["reasoning_content"] = reasoning
    return message


def _part_texts(parts: list[object], *types: str) -> list[str]:
    """Return the texts of the content parts that have one of `types`."""
    texts = []
    for part in parts:
        if isinstance(part, dict) and part.get("type") in types:
            text = first_value(part, "text", "value", part["type"])
            if isinstance(text, str):
                texts.append(text)
    return texts


def _content_as_text(content: object, role: str, field: str) -> str:
    """Join the text parts of a message's content. A tool's result may be any JSON value, and is written as JSON."""
    if content is None or isinstance(content, str):
        return content or ""
    parts = [content] if isinstance(content, dict) else content
    if isinstance(parts, list) and not (role == "tool" and any(map(_is_tool_data, parts))):
        texts = [_text_in_part(part) for part in parts]
        if all(isinstance(text, str) for text in texts):
            return "".join(map(str, texts))
    if role == "tool":
        return json.dumps(content, ensure_ascii=False, default=str)
    if isinstance(parts, list):
        types = [_part_type(part) for part in parts if isinstance(part, dict) and part.get("text") is None]
        raise RowError(f"has content parts that are not text ({types!r:.60}); only text can be trained on", field)
    raise RowError(f"has a message from {role} whose content is {content!r:.40}; expected text", field)


def _text_in_part(part: object) -> object:
    if not isinstance(part, dict):
        return part
    typed_texts = _part_texts([part], "text")
    return typed_texts[0] if typed_texts else part.get("text")


def _is_tool_data(part: object) -> bool:
    """Return whether a tool returned an object that holds more than a `text`, and so is no content part."""
    if not isinstance(part, dict) or part.get("type") is not None:
        return False
    return sum(value is not None for value in part.values()) > 1


def _part_type(part: dict[str, object]) -> object:
    """Return the type of a content part. Bedrock and Gemini name the type by the part's key."""
    return part.get("type") or next((key for key, value in part.items() if value is not None), None)


def _parse_call(call: Any, field: str) -> ToolCall:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RowError(f"has a tool call with no name: {call!r:.60}", field)

    arguments = function.get("arguments") or function.get("parameters") or {}
    if isinstance(arguments, str):  # OpenAI gives them as JSON text, which a template would quote a second time
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)

    parsed = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return parsed if call.get("id") is None else {"id": call["id"]} | parsed
