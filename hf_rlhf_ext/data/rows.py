"""Write an `Example` as rows of one kind, in TRL's columns, and either as messages or as raw text."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterator

from ..records import Content, Row
from .column_names import FIRST_MATCH_FIELDS, KNOWN_COLUMNS, column_key, is_index
from .columns import ColumnMapping
from .errors import Dropped, RowError
from .examples import PAIR_NUMBERS, Example, is_rendered, is_transcript, transcript_turns
from .messages import GAP, as_tools, as_turns, reasoning_of, tools_as_text, trained_turns, turn
from .plain_chat import plain_chat, plain_prompt
from .truth import check_trained_answer, choose_truth, is_marked_bad
from .values import as_number, as_object
from .vendors import Tool

NUMERIC_COLUMNS = ("label", "pass_rate", *PAIR_NUMBERS)

_PROMPT_COLUMNS = ("prompt", "rejected_prompt")
_ANSWER_COLUMNS = ("completion", "chosen", "rejected")
# A prompt row has these fields in its own columns, or has no use for them. So it does not keep the file's columns.
_CONSUMED_FIELDS = {
    *("prompt", "messages", "chosen", "rejected", "chosen_prompt", "rejected_prompt", "completions"),
    *("ground_truth", "tools", "chat_template_kwargs", "split_group"),
}

# Each of these completes the sentence "In 3 rows ...".
_TOOLS_LOST = "the tools are not in the text, so the model does not see them; only a chat shows a row's tools"
_EARLIER_ANSWERS_LOST = "earlier answers are in the prompt, and not trained; leave as_chat out to train them"
_REASONING_LOST = "the reasoning is left out; leave as_chat out to keep it"


def write_rows(example: Example, fields: Row, kind: str, as_chat: bool | None, notices: Counter[str]) -> Iterator[Row]:
    """Yield the rows of `kind` that `example` gives.

    Args:
        fields: The fields of the record that `example` was read from.
        as_chat: True for messages, False for raw text, and None for whichever suits the example.
        notices: Counts the rows that lose a part of the example. It is updated in place.

    Raises:
        Dropped: If the example has nothing to teach in this kind of row.
    """
    common_columns = _common_columns(example, fields, kind)
    tools = as_tools(common_columns.get("tools")) or []

    # Only a chat shows the tools to the model, so a text prompt that has tools becomes a chat.
    needs_chat = bool(tools) and _is_unrendered_text(example.prompt)
    is_chat = (example.is_chat or needs_chat) if as_chat is None else as_chat

    for row in _WRITERS[kind](example, fields):
        if as_chat is False:
            row = _as_raw_text(_with_tools_listed(row, tools), kind, notices)
        elif is_chat or _has_messages(row, "prompt", "completion"):
            row = as_conversational(row)
        if kind == "sft" and is_chat:
            row = _as_one_conversation(row)
        if tools and not _has_messages(row, "prompt", "messages") and not _mentions_tools(row, tools):
            notices[_TOOLS_LOST] += 1
        yield row | common_columns


def _common_columns(example: Example, fields: Row, kind: str) -> Row:
    """Return the columns that all of an example's rows get."""
    columns: Row = {}
    if "tools" in fields and (tools := as_tools(fields["tools"])):
        # Schemas differ in shape from row to row, so they are stored as JSON text, which TRL takes too.
        columns["tools"] = json.dumps(tools, ensure_ascii=False)
    if fields.get("chat_template_kwargs"):
        columns["chat_template_kwargs"] = as_object(fields["chat_template_kwargs"], "chat_template_kwargs")
    if (group := example.split_group or fields.get("split_group")) is not None:
        columns["split_group"] = str(group)
    if kind in ("sft", "preference") and str(fields.get("sampled")).startswith("{"):
        # The token ids that the `sample` recipe wrote down. See `Encoder.sampled`.
        columns["sampled"] = json.dumps(as_object(fields["sampled"], "sampled"))
    return columns


def _is_unrendered_text(prompt: Content) -> bool:
    return isinstance(prompt, str) and prompt != "" and not is_rendered(prompt)


def _has_messages(row: Row, *columns: str) -> bool:
    return any(isinstance(row.get(column), list) for column in columns)


def _mentions_tools(row: Row, tools: list[Tool]) -> bool:
    text = str(row)
    return all(str(tool.get("function", tool).get("name")) in text for tool in tools)


def _write_sft(example: Example, fields: Row) -> Iterator[Row]:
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
        if example.is_chat and example.rejected is None and isinstance(fields.get("reasoning"), str):
            # The example itself is changed, so that the search for unread columns finds the reasoning in it.
            *earlier, last = as_turns(example.answer, "assistant")
            example.answer = [*earlier, last | {"reasoning_content": reasoning_of(last) or fields["reasoning"]}]
        yield {"prompt": example.prompt, "completion": example.answer}
    elif any(message["role"] == "assistant" for message in as_turns(example.prompt, "user")):
        yield {"messages": example.prompt}  # the chat ends on another speaker, but has earlier answers to train on
    else:
        raise Dropped("the assistant never speaks")


def _write_preference(example: Example, fields: Row) -> Iterator[Row]:
    assert example.rejected is not None
    if example.rejected == (example.prompt, example.answer):
        raise Dropped("the two sides are the same")
    row = {"prompt": example.prompt, "chosen": example.answer, "rejected": example.rejected.answer}
    if example.rejected.prompt != example.prompt:
        row["rejected_prompt"] = example.rejected.prompt
    yield row


def _write_prompt(example: Example, fields: Row) -> Iterator[Row]:
    prompt: Content = example.text or example.prompt
    if not prompt or (isinstance(prompt, str) and not prompt.strip()):
        raise Dropped("the prompt is empty")
    row: Row = {"prompt": prompt}
    truth = choose_truth(fields) if example.ground_truth is None else example.ground_truth
    if truth is not None:
        row["ground_truth"] = truth
    yield row


def _write_value(example: Example, fields: Row) -> Iterator[Row]:
    if example.rejected is not None:
        (pair,) = _write_preference(example, fields)
        yield {"prompt": pair["prompt"], "completion": pair["chosen"], "label": True}
        yield {"prompt": example.rejected.prompt, "completion": pair["rejected"], "label": False}
    elif example.steps is not None and example.step_labels is not None:
        prompt = example.prompt + GAP if isinstance(example.prompt, str) else example.prompt
        yield {"prompt": prompt, "completion": GAP.join(example.steps), "label": all(example.step_labels)}
    else:
        completion = example.text or example.answer
        if completion is None:
            raise RowError("does not end on the assistant's turn, so there is no answer to value", "messages")
        yield {"prompt": example.prompt, "completion": completion, "label": as_number(fields["label"], "label")}


def _write_stepwise(example: Example, fields: Row) -> Iterator[Row]:
    yield {"prompt": example.prompt, "completions": example.steps, "labels": example.step_labels}


def _write_spans(example: Example, fields: Row) -> Iterator[Row]:
    yield {"prompt": example.prompt, "completion": example.answer, "spans": example.spans}


_WRITERS: dict[str, Callable[[Example, Row], Iterator[Row]]] = {
    "sft": _write_sft,
    "preference": _write_preference,
    "prompt": _write_prompt,
    "value": _write_value,
    "stepwise": _write_stepwise,
    "spans": _write_spans,
}


def as_conversational(row: Row, *, convert_answers: bool = True) -> Row:
    """Return `row` with its prompts as messages and, with `convert_answers`, its answers too."""
    converted = dict(row)
    for column in _PROMPT_COLUMNS:
        if column not in row:
            continue
        if is_transcript(row[column]):
            converted[column] = transcript_turns(row[column])
        else:
            converted[column] = as_turns(row[column], "user") if row[column] else []
    if not convert_answers:
        return converted

    for column in _ANSWER_COLUMNS:
        answer = row.get(column)
        if isinstance(answer, str):
            if is_transcript(row.get("prompt", "")):
                answer = answer.strip()  # the space after "Assistant:" belongs to the transcript's format
            converted[column] = as_turns(answer, "assistant")
    return converted


def _as_one_conversation(row: Row) -> Row:
    if "text" in row:
        return {"messages": as_turns(row["text"], "assistant")}
    if "prompt" in row:
        return {"messages": row["prompt"] + row["completion"]}
    return row


def _with_tools_listed(row: Row, tools: list[Tool]) -> Row:
    """Return `row` with `tools` written into the system message of each chat, as the plain rendering has them."""
    row = dict(row)
    for column in (*_PROMPT_COLUMNS, "messages"):
        if tools and _has_messages(row, column) and row[column]:
            row[column] = tools_as_text(row[column], tools)
    return row


def _as_raw_text(row: Row, kind: str, notices: Counter[str]) -> Row:
    """Return `row` with its messages in the plain rendering."""
    row = dict(row)
    if kind == "sft" and ("messages" in row or _has_messages(row, "completion")):
        # Raw text has one completion, which is the chat's last trained turn.
        messages = row.pop("messages", None) or as_turns(row["prompt"] or [], "user") + row["completion"]
        trained = trained_turns(messages)
        if not trained:
            raise Dropped("no turn is to be trained on")
        row["prompt"] = messages[: trained[-1]]
        row["completion"] = [messages[trained[-1]]]
        if len(trained) > 1:
            notices[_EARLIER_ANSWERS_LOST] += 1

    answers = [message for column in _ANSWER_COLUMNS for message in as_turns(row.get(column, []), "assistant")]
    if any(map(reasoning_of, answers)):
        notices[_REASONING_LOST] += 1

    for column in _PROMPT_COLUMNS:
        if _has_messages(row, column):
            # Where an answer follows, the prompt ends on the start of the assistant's turn.
            messages = row[column] if kind == "prompt" else [*row[column], turn("assistant", "")]
            row[column] = plain_prompt(messages, eos="")
    for column in _ANSWER_COLUMNS:
        if _has_messages(row, column):
            row[column] = plain_chat(row[column], targets=(), eos="").text.removeprefix("Assistant:\n")
    return row


def extra_columns(record: Row, fields: Row, mapping: ColumnMapping, read_fields: Collection[str], kind: str) -> Row:
    """Return the columns of `record` that its rows keep, beside those that `write_rows` gives them.

    Args:
        read_fields: The fields that the record's format reads.
    """
    if kind == "preference":
        return _numbers_of_pair(record, fields, mapping)
    if kind == "prompt":
        return _columns_for_rewards(record, fields, mapping, read_fields)
    return {}


def _numbers_of_pair(record: Row, fields: Row, mapping: ColumnMapping) -> Row:
    numbers = {
        column: value
        for column, value in record.items()
        if type(value) in (int, float) and column not in mapping.fields.values() and not is_index(column)
    }
    return numbers | {field: float(as_number(fields[field], field)) for field in PAIR_NUMBERS if field in fields}


def _columns_for_rewards(record: Row, fields: Row, mapping: ColumnMapping, read_fields: Collection[str]) -> Row:
    """Return every column that a reward function may need, which is all but those that have become the prompt."""
    consumed_fields = _CONSUMED_FIELDS | (set(read_fields) - {"choices"})
    consumed_columns = {mapping.fields.get(field) for field in consumed_fields}
    # A column is kept under its field's name if the user mapped it, or if the two differ only in case or spacing.
    new_names = {
        column: field
        for field, column in mapping.fields.items()
        if field not in FIRST_MATCH_FIELDS and (field in mapping.given or field == column_key(column))
    }
    kept = {
        new_names.get(column, column.strip()): value
        for column, value in record.items()
        if column not in consumed_columns and not is_index(column)
    }

    # A reward function may know the answer by the file's name for it.
    for field in ("ground_truth", "response"):
        if column := mapping.fields.get(field):
            name = column_key(column) if column_key(column) in KNOWN_COLUMNS else column.strip()
            if column in record and name not in _CONSUMED_FIELDS and name != "completion":
                kept.setdefault(name, record[column])

    if "pass_rate" in fields:
        kept["pass_rate"] = float(as_number(fields["pass_rate"], "pass_rate"))
    elif "pass_rate" in kept:
        kept["pass_rate"] = None  # it was null or NaN

    metadata = fields.get("metadata")  # InternBootcamp keeps the data source in there
    if kept.get("data_source") is None and isinstance(metadata, dict) and metadata.get("data_source") is not None:
        kept["data_source"] = metadata["data_source"]
    return kept
