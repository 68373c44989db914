"""What every format is read into, with a pair split into its two sides, and written as a row in TRL's formats."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ..records import Content, Message, Row
from .column_names import FIRST_MATCH_FIELDS, KNOWN_COLUMNS, column_key, is_index
from .columns import ColumnMapping
from .errors import Dropped, RowError
from .messages import (
    GAP,
    as_content,
    as_role,
    as_tools,
    as_turns,
    reasoning_of,
    split_last_answer,
    tools_as_text,
    trained_turns,
    turn,
)
from .plain_chat import plain_chat, plain_prompt
from .truth import check_trained_answer, choose_truth, is_marked_bad
from .values import as_number, as_object

PAIR_NUMBERS = {"weight": 1.0, "margin": 0.0, "sft_weight": 1.0}
"""The columns with a number for each pair, and the value that changes nothing."""

CUE = "\n\nAssistant:"
_TRANSCRIPT = re.compile(r"\s*Human:")
_ASSISTANT_HEADER = re.compile(
    r"(<\|im_start\|>assistant|<\|assistant\|>|assistant<\|end_header_id\|>|<start_of_turn>model|\[/INST\])\s*$"
)
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant):")
_TOOLS_UNSEEN = "the tools are not in the text, so the model does not see them; only a chat shows a row's tools"
NUMERIC_COLUMNS = ("label", "pass_rate", *PAIR_NUMBERS)
_NOT_FOR_REWARDS = {"messages", "chosen", "rejected", "chosen_prompt", "rejected_prompt", "completions", "prompt"}
_NOT_FOR_REWARDS |= {"ground_truth", "tools", "chat_template_kwargs", "split_group"}


class Side(NamedTuple):
    prompt: Content
    answer: Content


def split_pair(row: Mapping[str, Any], *, may_repeat: bool = True) -> tuple[Side, Side]:
    """The chosen and the rejected side, both as text or both as messages.

    With `may_repeat`, texts that both start with their prompt are taken to hold it.
    """
    chosen, rejected = (as_content(row.get(key), key) for key in ("chosen", "rejected"))
    first, second = (_prompt_of_side(row, key) for key in ("chosen_prompt", "rejected_prompt"))
    if isinstance(chosen, str) and isinstance(rejected, str):
        if not first and not second:
            first = second = _shared_text(chosen, rejected)
            may_repeat = True
        if isinstance(first, str) and isinstance(second, str):
            if may_repeat and chosen.startswith(first) and rejected.startswith(second):
                return Side(first, chosen[len(first) :]), Side(second, rejected[len(second) :])
            return Side(first, chosen), Side(second, rejected)
    whole = _conversation(first, chosen), _conversation(second, rejected)
    at = min(shared_length(*whole), len(whole[0]) - 1, len(whole[1]) - 1)
    if isinstance(first, list) and first == second and all(side[: len(first)] == first for side in whole):
        at = min(at, len(first))
    if all(side[at]["role"] == "assistant" for side in whole):
        return Side(whole[0][:at], whole[0][at:]), Side(whole[1][:at], whole[1][at:])
    sides = Side(*split_last_answer(whole[0])), Side(*split_last_answer(whole[1]))
    for key, side in zip(("chosen", "rejected"), sides, strict=True):
        if not side.answer:
            raise RowError("has no assistant turn", key)
    return sides


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How many items both start with."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def is_transcript(prompt: Content) -> bool:
    """Whether `prompt` is a dialogue in the style of Anthropic's HH data that ends on the assistant's cue."""
    return isinstance(prompt, str) and bool(_TRANSCRIPT.match(prompt)) and prompt.rstrip().endswith(CUE)


def is_rendered(prompt: Content) -> bool:
    """Whether `prompt` has been through a chat template already, and so must not go through a second one."""
    return isinstance(prompt, str) and bool(_ASSISTANT_HEADER.search(prompt[-60:]))


def transcript_turns(prompt: str) -> list[Message]:
    parts = _SPEAKER.split(prompt)[1:-2]
    return [turn(as_role(name, "prompt"), text.strip()) for name, text in zip(parts[::2], parts[1::2], strict=True)]


def _prompt_of_side(row: Mapping[str, Any], own: str) -> Content:
    key = own if row.get(own) is not None else "prompt"
    return "" if row.get(key) in (None, []) else as_content(row[key], key)


def _shared_text(chosen: str, rejected: str) -> str:
    """The prompt of two whole texts: up to the last assistant's cue that they share, or else the last whole word."""
    shared = chosen[: shared_length(chosen, rejected)]
    if CUE in shared:
        return shared[: shared.rindex(CUE) + len(CUE)]
    if all(not text[len(shared) : len(shared) + 1].strip() for text in (chosen, rejected)):
        return shared.rstrip(" ")
    words = max(shared.rfind(" "), shared.rfind("\n") + 1)
    return shared[:words] if words > 0 else shared  # some scripts have no spaces


def _conversation(prompt: Content, answer: Content) -> list[Message]:
    asked, answered = as_turns(prompt, "user") if prompt else [], as_turns(answer, "assistant")
    if answered[0]["role"] in ("system", "user") and (not asked or asked[-1]["role"] == "user"):
        # The side is a whole conversation, which may lack only the prompt's system message.
        system = [m for m in asked[:1] if m["role"] == "system" and answered[0]["role"] != "system"]
        return system + answered
    return answered if answered[: len(asked)] == asked else asked + answered


@dataclass(slots=True)
class Example:
    prompt: Content = ""
    answer: Content | None = None
    chat: bool = False  # whether its text is a question and an answer, which must not be joined as they are
    rejected: Side | None = None
    text: str | None = None
    segments: list[Row] | None = None
    steps: list[str] | None = None
    step_labels: list[bool | int] | None = None
    spans: list[Row] | None = None
    ground_truth: Any = None
    group: str | None = None


@dataclass(frozen=True)
class Format:
    """`read` takes a record's fields by our names, without the null ones."""

    name: str
    needs: tuple[str, ...]  # `a|b` is either
    kinds: tuple[str, ...]
    read: Callable[[Row], Iterable[Example]]
    accepts: Callable[[Row], bool] = lambda fields: True
    only_as_main: bool = False  # a stray row could look like this by chance, so most of its file must

    @cached_property
    def fields(self) -> set[str]:
        return {field for need in self.needs for field in need.split("|")}

    def missing(self, present: Iterable[str]) -> list[str]:
        return [need for need in self.needs if set(need.split("|")).isdisjoint(present)]


def rows_of(example: Example, fields: Row, kind: str, as_chat: bool | None, lost: Counter[str]) -> Iterator[Row]:
    """The rows that `example` gives for `kind`. `fields` are its record's, and `lost` counts what is not trained."""
    shared = _shared(example, fields)
    tools = as_tools(shared.get("tools")) or []
    # Only a chat shows the tools to the model, so a text prompt that has tools becomes a chat.
    is_plain_prompt = bool(example.prompt) and isinstance(example.prompt, str) and not is_rendered(example.prompt)
    needs_chat = bool(tools) and is_plain_prompt
    chat = (example.chat or needs_chat) if as_chat is None else as_chat
    if kind in ("sft", "preference") and str(fields.get("sampled")).startswith("{"):
        shared["sampled"] = json.dumps(as_object(fields["sampled"], "sampled"))
    for row in _WRITERS[kind](example, fields):
        if as_chat is False:
            row = as_raw(_with_tools_listed(row, tools), kind, lost)
        elif chat or any(isinstance(row.get(field), list) for field in ("prompt", "completion")):
            row = as_conversational(row)
        if kind == "sft" and chat:
            row = _as_one_conversation(row)
        if tools and not any(isinstance(row.get(field), list) for field in ("prompt", "messages")):
            lost[_TOOLS_UNSEEN] += any(str(tool.get("function", tool).get("name")) not in str(row) for tool in tools)
        yield row | shared


def _with_tools_listed(row: Row, tools: list[Row]) -> Row:
    """`row` with `tools` written into the system message of its chats, as the plain rendering has them."""
    chats = [field for field in ("prompt", "rejected_prompt", "messages") if isinstance(row.get(field), list)]
    return row | {field: tools_as_text(row[field], tools) for field in chats if tools and row[field]}


def as_conversational(row: Row, *, answers: bool = True) -> Row:
    """`row` with its prompts, and with `answers` its answers, as messages."""
    row, transcript = dict(row), is_transcript(row.get("prompt", ""))
    for field in ("prompt", "rejected_prompt"):
        if field in row:
            text = row[field]
            row[field] = transcript_turns(text) if is_transcript(text) else as_turns(text, "user") if text else []
    for field in ("completion", "chosen", "rejected") if answers else ():
        if isinstance(row.get(field), str):
            row[field] = as_turns(row[field].strip() if transcript else row[field], "assistant")
    return row


def as_raw(row: Row, kind: str, lost: Counter[str]) -> Row:
    """`row` with its messages in the plain rendering. Of a conversation, the last trained turn is the completion."""
    row = dict(row)
    if kind == "sft" and ("messages" in row or isinstance(row.get("completion"), list)):
        turns = row.pop("messages", None) or as_turns(row["prompt"] or [], "user") + row["completion"]
        if not (trained := trained_turns(turns)):
            raise Dropped("no turn is to be trained on")
        row["prompt"], row["completion"] = turns[: trained[-1]], [turns[trained[-1]]]
        lost["earlier answers are in the prompt, and not trained; leave as_chat out to train them"] += len(trained) > 1
    answers = [m for field in ("completion", "chosen", "rejected") for m in as_turns(row.get(field, []), "assistant")]
    lost["the reasoning is left out; leave as_chat out to keep it"] += any(map(reasoning_of, answers))
    for field in ("prompt", "rejected_prompt"):
        if isinstance(row.get(field), list):
            turns = row[field]
            row[field] = plain_prompt(turns if kind == "prompt" else [*turns, turn("assistant", "")], "")
    for field in ("completion", "chosen", "rejected"):
        if isinstance(row.get(field), list):
            row[field] = plain_chat(row[field], (), "").text.removeprefix("Assistant:\n")
    return row


def other_columns(record: Row, fields: Row, naming: ColumnMapping, format: Format, kind: str) -> Row:
    """What a row keeps of its record: for prompts, all that a reward may need; for pairs, the numbers."""
    if kind == "preference":
        used = naming.fields.values()
        numbers = {name: value for name, value in record.items() if type(value) in (int, float) and name not in used}
        numbers = {name: value for name, value in numbers.items() if not is_index(name)}
        return numbers | {name: float(as_number(fields[name], name)) for name in PAIR_NUMBERS if name in fields}
    if kind != "prompt":
        return {}
    used_up = {naming.fields.get(field) for field in _NOT_FOR_REWARDS | format.fields - {"choices"}}
    named = {name: theirs for name, theirs in naming.fields.items() if name not in FIRST_MATCH_FIELDS}
    ours = {theirs: name for name, theirs in named.items() if name in naming.given or name == column_key(theirs)}
    kept = {ours.get(name, name.strip()): record[name] for name in record if name not in used_up and not is_index(name)}
    for theirs in filter(None, map(naming.fields.get, ("ground_truth", "response"))):
        name = column_key(theirs) if column_key(theirs) in KNOWN_COLUMNS else theirs.strip()
        if theirs in record and name not in (*_NOT_FOR_REWARDS, "completion"):  # a reward may know it by this name
            kept.setdefault(name, record[theirs])
    if "pass_rate" in fields:
        kept["pass_rate"] = float(as_number(fields["pass_rate"], "pass_rate"))
    elif "pass_rate" in kept:
        kept["pass_rate"] = None
    if kept.get("data_source") is None and (source := _inside(fields, "metadata", "data_source")) is not None:
        kept["data_source"] = source
    return kept


def _shared(example: Example, fields: Row) -> Row:
    shared: Row = {}
    if "tools" in fields and (tools := as_tools(fields["tools"])):
        shared["tools"] = json.dumps(tools, ensure_ascii=False)  # schemas differ in shape; TRL takes them as text too
    if fields.get("chat_template_kwargs"):
        shared["chat_template_kwargs"] = as_object(fields["chat_template_kwargs"], "chat_template_kwargs")
    if (group := example.group or fields.get("split_group")) is not None:
        shared["split_group"] = str(group)
    return shared


def _as_one_conversation(row: Row) -> Row:
    if "text" in row:
        return {"messages": as_turns(row["text"], "assistant")}
    return {"messages": row["prompt"] + row["completion"]} if "prompt" in row else row


def _sft(example: Example, fields: Row) -> Iterator[Row]:
    if example.text is not None:
        yield {"text": example.text}
    elif example.segments is not None:
        yield {"segments": example.segments}
    elif example.rejected is None and is_marked_bad(fields):
        raise Dropped('its label or reward marks it as bad; columns={"label": None} keeps such rows')
    elif example.rejected is not None and isinstance(example.answer, str) and not example.answer.strip():
        raise Dropped("the answer is empty")
    elif example.answer is not None:
        if example.ground_truth is None:
            check_trained_answer(example.answer, fields)
        if example.chat and example.rejected is None and isinstance(fields.get("reasoning"), str):
            *earlier, last = as_turns(example.answer, "assistant")
            example.answer = [*earlier, {**last, "reasoning_content": reasoning_of(last) or fields["reasoning"]}]
        yield {"prompt": example.prompt, "completion": example.answer}
    elif any(message["role"] == "assistant" for message in as_turns(example.prompt, "user")):
        yield {"messages": example.prompt}
    else:
        raise Dropped("the assistant never speaks")


def _preference(example: Example, fields: Row) -> Iterator[Row]:
    assert example.rejected is not None
    if example.rejected == (example.prompt, example.answer):
        raise Dropped("the two sides are the same")
    own = {"rejected_prompt": example.rejected.prompt} if example.rejected.prompt != example.prompt else {}
    yield {"prompt": example.prompt, "chosen": example.answer, "rejected": example.rejected.answer, **own}


def _prompt(example: Example, fields: Row) -> Iterator[Row]:
    prompt: Content = example.text or example.prompt
    if not (prompt.strip() if isinstance(prompt, str) else prompt):
        raise Dropped("the prompt is empty")
    truth = choose_truth(fields) if example.ground_truth is None else example.ground_truth
    yield {"prompt": prompt} | ({} if truth is None else {"ground_truth": truth})


def _value(example: Example, fields: Row) -> Iterator[Row]:
    if example.rejected is not None:
        (pair,) = _preference(example, fields)
        yield {"prompt": pair["prompt"], "completion": pair["chosen"], "label": True}
        yield {"prompt": example.rejected.prompt, "completion": pair["rejected"], "label": False}
    elif example.steps is not None and example.step_labels is not None:
        prompt = example.prompt + GAP if isinstance(example.prompt, str) else example.prompt
        yield {"prompt": prompt, "completion": GAP.join(example.steps), "label": all(example.step_labels)}
    elif (completion := example.text or example.answer) is None:
        raise RowError("does not end on the assistant's turn, so there is no answer to value", "messages")
    else:
        yield {"prompt": example.prompt, "completion": completion, "label": as_number(fields["label"], "label")}


def _stepwise(example: Example, fields: Row) -> Iterator[Row]:
    yield {"prompt": example.prompt, "completions": example.steps, "labels": example.step_labels}


def _spans(example: Example, fields: Row) -> Iterator[Row]:
    yield {"prompt": example.prompt, "completion": example.answer, "spans": example.spans}


def _inside(fields: Row, field: str, key: str) -> Any:
    return fields[field].get(key) if isinstance(fields.get(field), dict) else None


_WRITERS = {
    "sft": _sft,
    "preference": _preference,
    "prompt": _prompt,
    "value": _value,
    "stepwise": _stepwise,
    "spans": _spans,
}
