"""Examples written as rows in TRL's dataset formats."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ..records import Content, Row
from .columns import KNOWN, SPARE, Naming, column_key, is_index
from .errors import Dropped, RowError
from .formats.example import Example, Format
from .messages import as_tools, as_turns, reasoning_of, trained_turns, turn
from .pairs import PAIR_NUMBERS, is_transcript, transcript_turns
from .plain import GAP, plain_chat, plain_prompt
from .values import as_number, as_object

NUMERIC_COLUMNS = ("label", "pass_rate", *PAIR_NUMBERS)

_NOT_FOR_REWARDS = {"messages", "chosen", "rejected", "chosen_prompt", "rejected_prompt", "completions", "prompt"}
_NOT_FOR_REWARDS |= {"ground_truth", "tools", "chat_template_kwargs", "split_group"}


def rows_of(example: Example, fields: Row, kind: str, as_chat: bool | None, lost: Counter[str]) -> Iterator[Row]:
    """The rows that `example` gives for `kind`. `fields` are its record's, and `lost` counts what is not trained."""
    chat = example.chat if as_chat is None else as_chat
    shared = _shared(example, fields)
    for row in _WRITERS[kind](example, fields):
        if as_chat is False:
            row = as_raw(row, kind, lost)
        elif chat or any(isinstance(row.get(field), list) for field in ("prompt", "completion")):
            row = as_conversational(row)
        if kind == "sft" and chat:
            row = _as_one_conversation(row)
        yield row | shared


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


def other_columns(record: Row, fields: Row, naming: Naming, format: Format, kind: str) -> Row:
    """What a row keeps of its record: for prompts, all that a reward may need; for pairs, the numbers."""
    if kind == "preference":
        used = naming.fields.values()
        numbers = {name: value for name, value in record.items() if type(value) in (int, float) and name not in used}
        numbers = {name: value for name, value in numbers.items() if not is_index(name)}
        return numbers | {name: float(as_number(fields[name], name)) for name in PAIR_NUMBERS if name in fields}
    if kind != "prompt":
        return {}
    used_up = {naming.fields.get(field) for field in _NOT_FOR_REWARDS | format.fields - {"choices"}}
    named = {name: theirs for name, theirs in naming.fields.items() if name not in SPARE}
    ours = {theirs: name for name, theirs in named.items() if name in naming.given or name == column_key(theirs)}
    kept = {ours.get(name, name.strip()): record[name] for name in record if name not in used_up and not is_index(name)}
    for theirs in filter(None, map(naming.fields.get, ("ground_truth", "response"))):
        name = column_key(theirs) if column_key(theirs) in KNOWN else theirs.strip()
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
    elif example.rejected is None and str(fields.get("label")).strip().lower() == "false":
        raise Dropped('the answer is labelled false; columns={"label": None} keeps it')
    elif example.rejected is not None and isinstance(example.answer, str) and not example.answer.strip():
        raise Dropped("the answer is empty")
    elif example.answer is not None:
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
    truths = [example.ground_truth, fields.get("ground_truth")]
    if "reward_model" in fields:
        truths.append(as_object(fields["reward_model"], "reward_model").get("ground_truth"))
    truths += [_inside(fields, "metadata", "gold_answer"), _inside(fields, "metadata", "ground_truth")]
    truths.append(None if fields.get("spare_truth") == "" else fields.get("spare_truth"))
    truth = next((truth for truth in truths if truth is not None), None)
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


def _inside(fields: Row, field: str, key: str) -> Any:
    return fields[field].get(key) if isinstance(fields.get(field), dict) else None


_WRITERS = {"sft": _sft, "preference": _preference, "prompt": _prompt, "value": _value, "stepwise": _stepwise}
