"""Match each tool result with the tool call that it answers.

A file may say which call a result answers by an id, by the tool's name, or only by the order of the results. Chat
templates rely on any of the three. So the results are put in the order of their calls, and before a chat is rendered,
its calls and results get the ids and names that they lack.
"""

from collections.abc import Collection, Iterator
from itertools import count, takewhile
from typing import Any

from ..records import Message

ToolCall = dict[str, Any]
"""A call, as `{"id": ..., "type": "function", "function": {"name": ..., "arguments": ...}}`. It may have no id."""


def results_after(messages: list[Message], index: int) -> list[Message]:
    """Return the tool results that directly follow the message at `index`."""
    following = (messages[position] for position in range(index + 1, len(messages)))
    return list(takewhile(lambda message: message["role"] == "tool", following))


def match_results(calls: list[ToolCall], results: list[Message]) -> list[int | None]:
    """Return, for each result, the index of the call that it answers, or None where that cannot be told."""
    matches: list[int | None] = [None] * len(results)
    unanswered = list(range(len(calls)))

    def match_by(call_keys: list[str | None], result_keys: list[str | None]) -> None:
        for position, key in enumerate(result_keys):
            if matches[position] is None and key not in (None, ""):
                call = next((index for index in unanswered if call_keys[index] == key), None)
                if call is not None:
                    matches[position] = call
                    unanswered.remove(call)

    if _have_distinct_ids(calls):
        match_by([call["id"] for call in calls], [result.get("tool_call_id") for result in results])
    match_by([call["function"]["name"] for call in calls], [result.get("name") for result in results])

    # Results that name no tool answer the remaining calls in order, provided that there is one for each.
    unnamed = [position for position, call in enumerate(matches) if call is None and not results[position].get("name")]
    if len(unnamed) == len(unanswered):
        for position, call in zip(unnamed, unanswered, strict=True):
            matches[position] = call
    return matches


def _have_distinct_ids(calls: list[ToolCall]) -> bool:
    ids = [call.get("id") for call in calls]
    return all(each not in (None, "") and ids.count(each) == 1 for each in ids)


def order_results(messages: list[Message]) -> list[Message]:
    """Return `messages` with parallel calls in one turn, and with their results in the order of the calls."""
    if not any("tool_calls" in message for message in messages):
        return messages
    ordered = _merge_parallel_calls(messages)
    for index, message in enumerate(ordered):
        if len(message.get("tool_calls", ())) > 1:
            results = results_after(ordered, index)
            matches = match_results(message["tool_calls"], results)
            by_call = {call: result for call, result in zip(matches, results, strict=True) if call is not None}
            if len(by_call) == len(results):
                ordered[index + 1 : index + 1 + len(results)] = [by_call[call] for call in sorted(by_call)]
    return ordered


def _merge_parallel_calls(messages: list[Message]) -> list[Message]:
    """Join calls that were made with no result between them. Some formats write a message for each call."""
    merged: list[Message] = []
    for message in messages:
        previous = merged[-1] if merged else {}
        is_bare_call = message.keys() == {"role", "content", "tool_calls"} and not message["content"]
        if is_bare_call and "tool_calls" in previous and previous.get("weight", 1):
            merged[-1] = previous | {"tool_calls": previous["tool_calls"] + message["tool_calls"]}
        else:
            merged.append(message)
    return merged


def link_results(messages: list[Message], *, add_ids: bool) -> list[Message]:
    """Return `messages` with each tool result carrying the name and the id of its call.

    Args:
        add_ids: Make up ids for the calls of a turn that has no distinct ones. An id depends only on the messages
            before its call, so the rendering of a chat still starts with the rendering of its earlier turns.
    """
    linked = list(messages)
    # Nine letters and digits, which is the only form that Mistral's templates accept.
    new_ids = (f"call{number:05d}" for number in count(1))
    for index, message in enumerate(messages):
        calls = message.get("tool_calls")
        if not calls:
            continue
        results = results_after(messages, index)
        matches = match_results(calls, results)
        if add_ids and not _have_distinct_ids(calls):
            calls = _with_ids(calls, new_ids)
            linked[index] = message | {"tool_calls": calls}
        for position, (result, match) in enumerate(zip(results, matches, strict=True), index + 1):
            if match is not None:
                linked[position] = _answering(result, calls[match])
    return linked


def _with_ids(calls: list[ToolCall], new_ids: Iterator[str]) -> list[ToolCall]:
    return [call | {"id": next(new_ids)} for call in calls]


def _answering(result: Message, call: ToolCall) -> Message:
    result = result | {"name": result.get("name") or call["function"]["name"]}
    if call.get("id") is not None:
        result["tool_call_id"] = call["id"]
    return result


def one_call_per_turn(messages: list[Message], targets: Collection[int]) -> tuple[list[Message], list[int]]:
    """Give each parallel call that has a result a turn of its own, followed by that result.

    Returns:
        The messages, and the new indices of the turns at `targets`. Each part of a target turn is a target.
    """
    split: list[Message] = []
    new_targets: list[int] = []
    index = 0
    while index < len(messages):
        message = messages[index]
        calls = message.get("tool_calls") or []
        results = results_after(messages, index) if len(calls) > 1 else []
        if results and match_results(calls, results) == list(range(len(calls))):
            turns = []
            for call, result in zip(calls, results, strict=True):
                turns += [message | {"tool_calls": [call]}, result]
                message = {"role": "assistant", "content": ""}  # the text and the reasoning stay with the first call
        else:
            turns, results = [message], []
        if index in targets:
            new_targets += range(len(split), len(split) + len(turns), 2)
        split += turns
        index += 1 + len(results)
    return split, new_targets
