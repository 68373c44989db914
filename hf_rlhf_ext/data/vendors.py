"""Translate the chat formats of Bedrock, Gemini, Anthropic and OpenAI's Responses API into OpenAI's chat format.

Those formats differ from OpenAI's in three ways. Tool calls, tool results and reasoning are parts of a message's
content. The system message stands outside the list of messages. Tool schemas have other wrappers.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from ..records import Message, Row
from .column_names import column_key
from .errors import RowError
from .values import as_list, as_object, parse_cell

Tool = dict[str, Any]
"""A tool's schema, as `{"type": "function", "function": {"name": ..., "parameters": ...}}`."""

ROLE_KEYS = ("role", "from", "author", "speaker")
"""The keys under which a message may name its speaker."""

TOOL_COLUMNS = (
    "tools",
    "functions",
    "function",
    "tool",
    "toolconfig",
    "tool_config",
    "function_declarations",
    "available_tools",
    "available_functions",
    "tool_definitions",
    "function_definitions",
    "tool_schema",
    "tool_schemas",
    "function_schema",
    "function_schemas",
    "tool_list",
    "function_list",
    "apis",
)
"""Columns that may hold tool schemas. Most of these names have other uses too, so a column's values decide."""

_TOOL_SCHEMA_COLUMN = re.compile(r"(tool|function|api)s?_?(desc|doc|spec|schema|def|decl|list|json|info|signature)\w*")

# Columns in which preference files and batch jobs nest a whole API request, and the keys that are taken out of it.
_REQUEST_COLUMNS = ("input", "request", "body", "params", "modelinput")
_REQUEST_KEYS = ("messages", "contents", "system", "systemInstruction", "system_instruction", "tools", "toolConfig")

# The keys under which Anthropic, Bedrock, MCP and Gemini give what OpenAI calls `parameters`.
_PARAMETER_KEYS = ("input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema")
_GEMINI_TYPES = ("OBJECT", "ARRAY", "STRING", "NUMBER", "INTEGER", "BOOLEAN", "NULL")

# A system message in parts, as a table's cell spells it out.
_SPELLED_PARTS = re.compile(r"""\s*(\[\s*\{\s*["'](text|type)["']|\{\s*["'](role|parts)["'])\s*:""")


def is_message(value: object) -> bool:
    """Return whether `value` is an object that names a speaker, or has Gemini's `parts`."""
    return isinstance(value, dict) and any(key in value for key in (*ROLE_KEYS, "parts"))


def first_value(item: Mapping[str, Any], *keys: str) -> Any:
    """Return the value of the first of `keys` that is not null. Arrow gives an object the keys of others, as nulls."""
    for key in keys:
        if item.get(key) is not None:
            return item[key]
    return None


def to_openai_messages(item: Message) -> list[Message]:
    """Return one message of any vendor as messages in OpenAI's format.

    A message can become several, because OpenAI's format gives each tool result a message of its own.
    """
    if item.get("type") == "function_call":
        return [{"role": "assistant", "tool_calls": [_call(item.get("call_id"), item, "arguments")]}]
    if item.get("type") == "function_call_output":
        return [_result(item.get("call_id"), None, item.get("output"))]

    if item.get("parts") is not None:
        parts = item["parts"] if isinstance(item["parts"], list) else [item["parts"]]
        # Gemini lets the user's turns go without a role.
        item = item | {"role": first_value(item, *ROLE_KEYS) or "user", "content": parts}
    if not isinstance(item.get("content"), list):
        return [item]

    calls, results, reasoning, other_parts = [], [], [], []
    for part in item["content"]:
        if not isinstance(part, dict):
            other_parts.append(part)
        elif call := _call_in(part):
            calls.append(call)
        elif result := _result_in(part):
            results.append(result)
        elif (thought := _reasoning_in(part)) is not None:
            reasoning.append(thought)
        elif not part.get("cachePoint"):  # a cache point is a hint to Bedrock's server, and holds no content
            other_parts.append(part)

    message = item | {"content": other_parts}
    if calls:
        message["tool_calls"] = calls
    if any(reasoning):
        message["reasoning_content"] = "".join(reasoning)
    if results and not (calls or other_parts):
        return results
    return [*results, message]


def _call_in(part: dict[str, Any]) -> dict[str, Any] | None:
    """Return the tool call that a content part holds, if it holds one."""
    if part.get("type") == "tool_use":  # Anthropic
        return _call(part.get("id"), part, "input")
    if isinstance(call := part.get("toolUse"), dict):  # Bedrock
        return _call(call.get("toolUseId"), call, "input")
    if isinstance(call := first_value(part, "functionCall", "function_call"), dict):  # Gemini
        return _call(call.get("id"), call, "args")
    return None


def _result_in(part: dict[str, Any]) -> Message | None:
    """Return the tool result that a content part holds, if it holds one."""
    if part.get("type") == "tool_result":  # Anthropic
        return _result(part.get("tool_use_id"), None, part.get("content"))
    if isinstance(result := part.get("toolResult"), dict):  # Bedrock
        blocks = [_json_block_as_text(block) for block in result.get("content") or []]
        return _result(result.get("toolUseId"), None, blocks)
    if isinstance(result := first_value(part, "functionResponse", "function_response"), dict):  # Gemini
        return _result(result.get("id"), result.get("name"), _as_json_text(result.get("response")))
    return None


def _reasoning_in(part: dict[str, Any]) -> str | None:
    """Return the reasoning that a content part holds, if it holds any. Encrypted reasoning gives an empty text."""
    if part.get("thought") is True:  # Gemini
        return str(part.get("text") or "")
    if isinstance(reasoning := part.get("reasoningContent"), dict):  # Bedrock
        readable = as_object(reasoning.get("reasoningText") or {}, "messages")
        return str(readable.get("text") or "")
    if part.get("type") == "redacted_thinking":  # Anthropic
        return ""
    return None


def _call(call_id: str | None, call: dict[str, Any], arguments_key: str) -> dict[str, Any]:
    return {"id": call_id, "function": {"name": call.get("name"), "arguments": call.get(arguments_key)}}


def _result(call_id: str | None, name: str | None, content: object) -> Message:
    return {"role": "tool", "content": "" if content is None else content, "name": name, "tool_call_id": call_id}


def _json_block_as_text(block: object) -> object:
    if isinstance(block, dict) and block.get("json") is not None:
        return _as_json_text(block["json"])
    return block


def _as_json_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def to_openai_tools(value: object) -> list[Tool]:
    """Return the tool schemas of any vendor, each as `{"type": "function", "function": {...}}`."""
    value = parse_cell(value, "tools")
    if not value:
        return []
    if isinstance(value, dict):
        value = [value]

    tools = []
    for item in as_list(value, "tools"):
        tool = as_object(item, "tools")
        declarations = first_value(tool, "functionDeclarations", "function_declarations")
        if declarations is not None:  # Gemini
            tools += to_openai_tools(_with_lowercase_types(declarations))
        elif "name" not in tool and (wrapped := first_value(tool, "tools", "toolSpec")) is not None:  # Bedrock
            tools += to_openai_tools(wrapped)
        elif _is_named_schemas(tool):
            tools += to_openai_tools([{"name": name} | schema for name, schema in tool.items()])
        elif "name" in tool and "function" not in tool and tool.get("type", "function") == "function":
            tools.append({"type": "function", "function": _function_schema(tool)})
        else:
            tools.append(tool)
    return tools


def _is_named_schemas(tool: Tool) -> bool:
    """Return whether `tool` is an object from the names of tools to their schemas."""
    are_schemas = all(isinstance(schema, dict) and "description" in schema for schema in tool.values())
    return bool(tool) and are_schemas and "function" not in tool


def _function_schema(tool: Tool) -> dict[str, Any]:
    """Return a bare tool schema with its parameters under `parameters`, which is where chat templates look."""
    schema = {}
    for key, value in tool.items():
        if key in _PARAMETER_KEYS:
            is_wrapped = isinstance(value, dict) and value.keys() == {"json"}  # Bedrock
            schema["parameters"] = value["json"] if is_wrapped else value
        elif key != "type":
            schema[key] = value
    return schema


def _with_lowercase_types(schema: Any) -> Any:
    """Return a Gemini schema with JSON Schema's names for its types: `string` for `STRING`."""
    if isinstance(schema, list):
        return [_with_lowercase_types(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    converted = {key: _with_lowercase_types(value) for key, value in schema.items()}
    if converted.get("type") in _GEMINI_TYPES:
        converted["type"] = converted["type"].lower()
    return converted


def find_tools_column(records: Sequence[Row]) -> str | None:
    """Return the column in which any of `records` has tool schemas."""
    columns = {column_key(name): name for record in records for name in record}
    keys = [key for key in TOOL_COLUMNS if key in columns]
    keys += [key for key in columns if _TOOL_SCHEMA_COLUMN.fullmatch(key)]
    for key in keys:
        if any(_holds_tools(record.get(columns[key])) for record in records):
            return columns[key]
    return None


def _holds_tools(value: object) -> bool:
    try:
        functions = [tool.get("function") for tool in to_openai_tools(value)]
    except RowError:
        return False
    # A tool call has a name too, but it has arguments where a schema has parameters.
    return any(isinstance(each, dict) and "name" in each and "arguments" not in each for each in functions)


def find_contents_column(records: Sequence[Row]) -> str | None:
    """Return the column `contents` if it holds Gemini's messages. In a corpus, that name holds a document's text."""
    for record in records:
        for column, value in record.items():
            if column_key(column) == "contents":
                with suppress(RowError):
                    if is_message(as_list(value, column)[0]):
                        return column
    return None


def unnest_request(record: Row) -> Row:
    """Return `record` with the messages, system message and tools of a nested API request as columns."""
    for column, request in record.items():
        if not isinstance(request, dict) or column_key(column) not in _REQUEST_COLUMNS:
            continue
        if first_value(request, "messages", "contents"):
            other_columns = {name: value for name, value in record.items() if name != column}
            return other_columns | {key: request[key] for key in _REQUEST_KEYS if request.get(key)}
    return record


def system_parts(value: object) -> object:
    """Return the content of a `system` column, which may be text, a list of parts, or a whole message."""
    if isinstance(value, str) and _SPELLED_PARTS.match(value):
        with suppress(RowError):
            value = parse_cell(value, "system")
    if isinstance(value, dict):
        return first_value(value, "parts", "content") or value
    return value


def fields_inside_messages(messages: object) -> Row:
    """Return the fields that a vendor keeps inside its messages: Bedrock's pair of answers, and tool schemas."""
    if isinstance(messages, str) and "preferenceLabel" in messages:
        messages = parse_cell(messages, "messages")
    if not (isinstance(messages, list) and messages):
        return {}

    fields: Row = {}
    first, last = messages[0], messages[-1]
    if isinstance(first, dict) and (tools := first_value(first, "tools", "functions")) and _holds_tools(tools):
        fields["tools"] = tools
    if isinstance(last, dict) and last.get("candidates"):
        fields["messages"] = messages[:-1]
        fields["chosen"] = _candidates_labelled(last["candidates"], "preferred")
        fields["rejected"] = _candidates_labelled(last["candidates"], "non-preferred")
    return fields


def _candidates_labelled(candidates: object, label: str) -> list[list[Message]]:
    """Return each of Bedrock's candidate answers that has `label`, as a list of one message."""
    answers = []
    for item in as_list(candidates, "messages"):
        candidate = as_object(item, "messages")
        if str(candidate.get("preferenceLabel")).lower() == label:
            answers.append([{"role": "assistant", "content": candidate.get("content")}])
    if not answers:
        raise RowError(f"has no candidate whose preferenceLabel is {label!r}", "messages")
    return answers
