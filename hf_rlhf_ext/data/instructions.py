"""Read plain texts, prompts, questions with answers, and conversations.

Each `read_...` function is the reader of a format in `formats.py`. It takes a record's fields and yields examples.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

from ..records import Content, Message, Row
from .errors import Dropped, RowError
from .examples import Example, is_rendered
from .messages import GAP, as_content, as_messages, as_turns, split_last_answer, turn
from .values import as_list, as_object, as_segments, as_text, parse_cell

_NO_INPUT = re.compile(r"\s*<no[ _]?input>\s*", re.IGNORECASE)  # left in by the prompt that generated Alpaca
_SHORTEST_REPEATED_PASSAGE = 20  # characters; a shorter passage may occur in the question by chance


def read_text(fields: Row) -> Iterator[Example]:
    text = as_content(fields["text"], "text")
    if isinstance(text, list):
        yield from read_conversation(fields | {"messages": text})
    elif text.strip():
        yield Example(text=text)
    else:
        raise Dropped("the text is empty")


def read_segments(fields: Row) -> Iterator[Example]:
    segments = as_segments(fields["segments"])
    yield Example(segments=[{"text": segment.text, "mask": int(segment.is_trained)} for segment in segments])


def read_conversation(fields: Row) -> Iterator[Example]:
    """Read a chat whose answer is its last message, or else stands in a column of its own."""
    messages = _parse_conversation(fields)
    if messages[-1]["role"] == "assistant":
        prompt, last_turn = split_last_answer(messages)
        yield Example(prompt, last_turn, is_chat=True)
        return
    field = "completion" if "completion" in fields else "response"
    answer = as_answer(fields[field], field) if field in fields else None
    yield Example(messages, answer, is_chat=True)


def read_conversation_prompt(fields: Row) -> Iterator[Example]:
    """Read a chat without the answers at its end."""
    messages = _parse_conversation(fields)
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    yield Example(messages)


def read_completion(fields: Row) -> Iterator[Example]:
    """Read a prompt with its completion. The two stay raw text, unless the prompt is built from several columns."""
    if "prompt" not in fields or fields.get("context") or fields.get("input"):
        yield Example(build_question(fields), as_answer(fields["completion"], "completion"), is_chat=True)
    else:
        prompt = add_system_and_history(as_content(fields["prompt"], "prompt"), fields)
        yield Example(prompt, as_content(fields["completion"], "completion"))


def read_response(fields: Row) -> Iterator[Example]:
    question = build_question(fields)
    yield Example(question, as_answer(fields["response"], "response"), is_chat=not is_rendered(question))


def read_instances(fields: Row) -> Iterator[Example]:
    """Read a task of self-instruct: one instruction, with several pairs of an input and an output."""
    for item in as_list(fields["instances"], "instances"):
        instance = as_object(item, "instances")
        if instance.get("output") is None:
            raise RowError("has an item with no `output`", "instances")
        question = build_question(fields | {"input": instance.get("input")})
        yield Example(question, as_answer(instance["output"], "instances"), is_chat=True)


def read_prompt(fields: Row) -> Iterator[Example]:
    yield Example(add_system_and_history(as_content(fields["prompt"], "prompt"), fields))


def read_question(fields: Row) -> Iterator[Example]:
    question = build_question(fields)
    yield Example(question, is_chat=not is_rendered(question))


def read_whole_text(fields: Row) -> Iterator[Example]:
    """Read a value row of PFPO, whose `input` is the prompt followed by the completion."""
    prompt = as_text(fields["prompt"], "prompt")
    whole_text = as_text(fields["input"], "input")
    yield Example(prompt, whole_text.removeprefix(prompt), is_chat=not whole_text.startswith(prompt))


def build_question(fields: Row) -> Content:
    """Return all that the user asks: any context, the question, and any input, with blank lines between them."""
    field = next(field for field in ("prompt", "question", "input", "messages") if field in fields)
    question = as_content(fields[field], field)
    if isinstance(question, list):
        return add_system_and_history(question, fields)

    passages = [
        passage
        for passage in list_passages(fields.get("context") or "")
        if len(passage) < _SHORTEST_REPEATED_PASSAGE or passage not in question
    ]
    task_input = ""
    if field != "input" and fields.get("input") is not None:
        task_input = as_text(_number_as_text(fields["input"]), "input")
    # In some copies of Alpaca, `input` is a placeholder, or is the question again inside a chat template.
    if _NO_INPUT.fullmatch(task_input) or (is_rendered(task_input) and question in task_input):
        task_input = ""

    text = GAP.join(part for part in (*passages, question, task_input) if part.strip())
    if not text:
        raise Dropped("the prompt is empty")
    return add_system_and_history(text, fields)


def list_passages(context: object) -> list[str]:
    """Return the passages of a context, which is one text or a list.

    An item of the list may be a text, a list of sentences, or an object with a title and a text.
    """
    # A text such as "[1] First source" only looks like a list, and stays as it is.
    with suppress(RowError):
        parsed = parse_cell(context, "context")
        if isinstance(parsed, list) and all(isinstance(item, str | list | dict) for item in parsed):
            context = parsed

    passages = []
    for item in context if isinstance(context, list) else [context]:
        if isinstance(item, dict) and ("text" in item or "content" in item):
            item = [item[key] for key in ("title", "text", "content") if item.get(key)]
        lines = item if isinstance(item, list) else [item]
        passages.append("\n".join(map(_text_or_json, lines)))
    return passages


def _text_or_json(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def add_system_and_history(prompt: Content, fields: Row) -> Content:
    """Put the record's `system` and `history` before `prompt`. Without them, a text prompt stays text."""
    earlier = _parse_history(fields["history"]) if fields.get("history") else []
    messages = earlier + as_turns(prompt, "user")
    has_system_message = bool(messages) and messages[0]["role"] == "system"
    if fields.get("system") and not has_system_message:
        return [turn("system", as_text(fields["system"], "system")), *messages]
    return messages if earlier else prompt


def _parse_history(value: object) -> list[Message]:
    """Parse earlier turns, given as messages or as Alpaca's pairs of a question and an answer."""
    items = parse_cell(value, "history")
    if not (isinstance(items, list) and all(isinstance(item, list | tuple) and len(item) == 2 for item in items)):
        return as_messages(items, "history")
    messages = []
    for question, answer in items:
        messages.append(turn("user", as_text(question, "history")))
        messages.append(turn("assistant", as_text(answer, "history")))
    return messages


def _parse_conversation(fields: Row) -> list[Message]:
    items = parse_cell(fields["messages"], "messages")
    if items == []:
        raise Dropped("the conversation is empty")
    if isinstance(items, list) and all(isinstance(item, str) for item in items):
        # LIMA gives bare texts, which the user and the assistant speak in turn.
        items = [turn("assistant" if index % 2 else "user", text) for index, text in enumerate(items)]
    return as_turns(add_system_and_history(as_messages(items, "messages"), fields), "user")


def as_answer(value: object, field: str) -> Content:
    """Parse an answer, which may also be a number, SQuAD's object, or a list of accepted answers."""
    if isinstance(value, dict) and "text" in value and "role" not in value:
        value = value["text"]
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = value[0] if value else ""
    answer = as_content(_number_as_text(value), field)
    if isinstance(answer, str) and not answer.strip():
        raise Dropped("the answer is empty")
    return answer


def _number_as_text(value: object) -> object:
    return str(value) if type(value) in (int, float) else value
