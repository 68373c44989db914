"""Plain text, prompts with completions, questions with answers, Alpaca, self-instruct and whole conversations."""

import re
from collections.abc import Iterator
from typing import Any

from ...records import Content, Message, Row
from ..errors import Dropped, RowError
from ..messages import as_content, as_messages, as_turns, split_last_answer, turn
from ..pairs import is_rendered
from ..plain import GAP
from ..values import as_list, as_object, as_segments, as_text, unpacked
from .example import Example

_NO_INPUT = re.compile(r"\s*<no[ _]?input>\s*", re.IGNORECASE)  # left in by the prompt that generated Alpaca


def read_text(fields: Row) -> Iterator[Example]:
    text = as_content(fields["text"], "text")
    if isinstance(text, list):
        yield from read_conversation(fields | {"messages": text})
    elif text.strip():
        yield Example(text=text)
    else:
        raise Dropped("the text is empty")


def read_segments(fields: Row) -> Iterator[Example]:
    yield Example(segments=[{"text": text, "mask": int(mask)} for text, mask in as_segments(fields["segments"])])


def read_conversation(fields: Row) -> Iterator[Example]:
    messages = _conversation(fields)
    if messages[-1]["role"] != "assistant":
        field = "completion" if "completion" in fields else "response"
        yield Example(messages, answer_of(fields[field], field) if field in fields else None, chat=True)
    else:
        yield Example(*split_last_answer(messages), chat=True)


def read_conversation_prompt(fields: Row) -> Iterator[Example]:
    messages = _conversation(fields)
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    yield Example(messages)


def read_completion(fields: Row) -> Iterator[Example]:
    if "prompt" not in fields or fields.get("context") or fields.get("input"):
        yield Example(question_of(fields), answer_of(fields["completion"], "completion"), chat=True)
    else:
        prompt = with_opening(as_content(fields["prompt"], "prompt"), fields)
        yield Example(prompt, as_content(fields["completion"], "completion"))


def read_response(fields: Row) -> Iterator[Example]:
    question = question_of(fields)
    yield Example(question, answer_of(fields["response"], "response"), chat=not is_rendered(question))


def read_instances(fields: Row) -> Iterator[Example]:
    for item in as_list(fields["instances"], "instances"):
        instance = as_object(item, "instances")
        if instance.get("output") is None:
            raise RowError("has an item with no `output`", "instances")
        question = question_of(fields | {"input": instance.get("input")})
        yield Example(question, answer_of(instance["output"], "instances"), chat=True)


def read_prompt(fields: Row) -> Iterator[Example]:
    yield Example(with_opening(as_content(fields["prompt"], "prompt"), fields))


def read_question(fields: Row) -> Iterator[Example]:
    question = question_of(fields)
    yield Example(question, chat=not is_rendered(question))


def read_whole_text(fields: Row) -> Iterator[Example]:
    prompt, whole = as_text(fields["prompt"], "prompt"), as_text(fields["input"], "input")
    yield Example(prompt, whole.removeprefix(prompt), chat=not whole.startswith(prompt))


def question_of(fields: Row) -> Content:
    """What the user asks: any context, the question, and any input, with blank lines between."""
    field = next(field for field in ("prompt", "question", "input") if field in fields)
    question = as_content(fields[field], field)
    if isinstance(question, str):
        context = fields.get("context") or ""
        passages = [as_text(passage, "context") for passage in (context if isinstance(context, list) else [context])]
        extra = "" if field == "input" or fields.get("input") is None else as_text(_spelled(fields["input"]), "input")
        if _NO_INPUT.fullmatch(extra) or (is_rendered(extra) and question in extra):
            extra = ""
        question = GAP.join(part for part in (*passages, question, extra) if part.strip())
        if not question:
            raise Dropped("the prompt is empty")
    return with_opening(question, fields)


def with_opening(prompt: Content, fields: Row) -> Content:
    """`prompt` after the row's `system` and `history` columns, where it has them."""
    opening = _history(fields["history"]) if fields.get("history") else []
    first = (opening or as_turns(prompt, "user"))[0]
    if fields.get("system") and first["role"] != "system":
        opening.insert(0, turn("system", as_text(fields["system"], "system")))
    return opening + as_turns(prompt, "user") if opening else prompt


def _conversation(fields: Row) -> list[Message]:
    items = unpacked(fields["messages"], "messages")
    if items == []:
        raise Dropped("the conversation is empty")
    if isinstance(items, list) and all(isinstance(item, str) for item in items):  # LIMA: the two speak in turn
        items = [turn(("user", "assistant")[index % 2], text) for index, text in enumerate(items)]
    return as_turns(with_opening(as_messages(items, "messages"), fields), "user")


def _history(value: object) -> list[Message]:
    pairs = unpacked(value, "history")
    if isinstance(pairs, list) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        roles = ("user", "assistant")
        return [turn(role, as_text(text, "history")) for pair in pairs for role, text in zip(roles, pair, strict=True)]
    return as_messages(pairs, "history")


def answer_of(value: object, field: str) -> Content:
    if isinstance(value, dict) and "text" in value and "role" not in value:  # SQuAD
        value = value["text"]
    if isinstance(value, list) and all(isinstance(item, str) for item in value):  # several accepted answers
        value = value[0] if value else ""
    answer = as_content(_spelled(value), field)
    if isinstance(answer, str) and not answer.strip():
        raise Dropped("the answer is empty")
    return answer


def _spelled(value: object) -> Any:
    return str(value) if type(value) in (int, float) else value
