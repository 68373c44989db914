"""Chats and tool schemas in the vendors' formats give the rows that OpenAI's format gives."""

import json

import pytest

from hf_rlhf_ext import PromptCollator
from hf_rlhf_ext.compat.bootcamp import bootcampPromptDataset
from hf_rlhf_ext.compat.verl import RLHFDataset
from tests.support.rows import assistant, system, user, write_jsonl
from tests.support.tiny import byte_tokenizer

CHAT = [system("S"), user("Q"), assistant("A")]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
SCHEMA = {"name": "weather", "description": "Forecast.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": SCHEMA}]
ARGUMENTS = {"city": "Oslo"}


def bedrock(role, *parts):
    return {"role": role, "content": [{"text": part} if isinstance(part, str) else part for part in parts]}


def gemini(role, *parts):
    return {"role": role, "parts": bedrock(role, *parts)["content"]}


def anthropic(role, *parts):
    return {"role": role, "content": [{"type": "text", "text": x} if isinstance(x, str) else x for x in parts]}


CHATS = {
    "bedrock": {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": "S"}],
        "messages": [bedrock("user", "Q"), bedrock("assistant", "A")],
    },
    "gemini": {"systemInstruction": gemini("system", "S"), "contents": [gemini("user", "Q"), gemini("model", "A")]},
    "gemini's python client": {
        "system_instruction": {"parts": [{"text": "S"}]},
        "contents": [{"parts": [{"text": "Q"}]}, gemini("model", "A")],
    },
    "anthropic": {
        "system": [{"type": "text", "text": "S"}],
        "messages": [anthropic("user", "Q"), anthropic("assistant", "A")],
    },
    "cohere": {"messages": [{"role": r, "content": x} for r, x in (("System", "S"), ("User", "Q"), ("Chatbot", "A"))]},
}


@pytest.mark.parametrize("vendor", CHATS)
def test_a_vendors_chat_loads_as_each_kind_from_each_form_of_file(load_any_form, caplog, vendor):
    record = CHATS[vendor]
    assert load_any_form("sft", record) == [{"messages": CHAT}]
    assert load_any_form("prompt", record)[0]["prompt"] == CHAT[:2]
    assert load_any_form("value", record | {"label": 0.5}) == [
        {"prompt": CHAT[:2], "completion": CHAT[2:], "label": 0.5}
    ]
    assert not caplog.text


@pytest.mark.parametrize("column, vendor", [("request", "gemini"), ("modelInput", "bedrock"), ("body", "anthropic")])
def test_the_request_of_a_batch_job_is_a_chat(load, column, vendor):
    assert load("sft", {"custom_id": "1", column: CHATS[vendor]}) == [{"messages": CHAT}]


@pytest.mark.parametrize("record", [{"input_text": "Q", "output_text": "A"}, {"text_input": "Q", "output": "A"}])
def test_googles_pairs_of_texts_are_questions_and_answers(load, record):
    assert load("sft", record) == [{"messages": CHAT[1:]}]


def test_contents_that_are_text_stay_text(load):
    assert load("sft", {"id": "7", "contents": "A page."}) == [{"text": "A page."}]


TOOL_CHATS = {
    "bedrock": {
        "toolConfig": {
            "tools": [
                {"toolSpec": {"name": "weather", "description": "Forecast.", "inputSchema": {"json": PARAMETERS}}}
            ]
        },
        "messages": [
            bedrock("user", "Q"),
            bedrock(
                "assistant",
                {"reasoningContent": {"reasoningText": {"text": "T"}}},
                "Wait.",
                {"toolUse": {"toolUseId": "1", "name": "weather", "input": ARGUMENTS}},
            ),
            bedrock("user", {"toolResult": {"toolUseId": "1", "content": [{"json": {"text": "rain", "mm": 4}}]}}),
            bedrock("assistant", "A"),
        ],
    },
    "gemini": {
        "tools": [{"functionDeclarations": [json.loads(json.dumps(SCHEMA).replace('"string"', '"STRING"'))]}],
        "contents": [
            gemini("user", "Q"),
            gemini(
                "model",
                {"text": "T", "thought": True},
                "Wait.",
                {"functionCall": {"id": "1", "name": "weather", "args": ARGUMENTS}},
            ),
            gemini(None, {"functionResponse": {"id": "1", "response": {"text": "rain", "mm": 4}}}),
            gemini("model", "A"),
        ],
    },
    "anthropic": {
        "tools": [{"name": "weather", "description": "Forecast.", "input_schema": PARAMETERS}],
        "messages": [
            anthropic("user", "Q"),
            anthropic(
                "assistant",
                {"type": "thinking", "thinking": "T", "signature": "x"},
                "Wait.",
                {"type": "tool_use", "id": "1", "name": "weather", "input": ARGUMENTS},
            ),
            anthropic("user", {"type": "tool_result", "tool_use_id": "1", "content": '{"text": "rain", "mm": 4}'}),
            anthropic("assistant", "A"),
        ],
    },
}
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
RESULT = {"role": "tool", "content": '{"text": "rain", "mm": 4}', "tool_call_id": "1"}


@pytest.mark.parametrize("vendor", TOOL_CHATS)
def test_a_vendors_tools_calls_results_and_reasoning_are_read(load_any_form, caplog, vendor):
    other_city = json.loads(json.dumps(TOOL_CHATS[vendor]).replace('"city": "Oslo"', '"town": "Bern"'))
    row, _ = load_any_form("sft", TOOL_CHATS[vendor], other_city)
    calling = assistant("Wait.", tool_calls=[CALL], reasoning_content="T")
    assert row["messages"] == [user("Q"), calling, RESULT, assistant("A")]
    assert json.loads(row["tools"]) == TOOLS and not caplog.text


def test_the_items_of_openais_responses_api_are_read(load):
    call = {"type": "function_call", "call_id": "1", "name": "weather", "arguments": json.dumps(ARGUMENTS)}
    output = {"type": "function_call_output", "call_id": "1", "output": {"text": "rain", "mm": 4}}
    (row,) = load("sft", {"messages": [user("Q"), call, output], "tools": [{"type": "function"} | SCHEMA]})
    assert row["messages"] == [user("Q"), assistant("", tool_calls=[CALL]), RESULT]
    assert json.loads(row["tools"]) == TOOLS


@pytest.mark.parametrize(
    "message", [gemini("user", {"fileData": {"fileUri": "a"}}), bedrock("user", {"image": {"a": 1}})]
)
def test_a_vendors_image_is_refused_by_name(load, message):
    with pytest.raises(ValueError, match="not text.*(fileData|image)"):
        load("sft", {"messages": [message, assistant("A")]})


PAIRS = {
    "bedrock": {
        "system": [{"text": "S"}],
        "messages": [
            bedrock("user", "Q"),
            {
                "role": "assistant",
                "candidates": [
                    {"content": [{"text": "B"}], "preferenceLabel": "non-preferred"},
                    {"content": [{"text": "A"}], "preferenceLabel": "preferred"},
                ],
            },
        ],
    },
    "gemini": {
        "system_instruction": {"parts": [{"text": "S"}]},
        "contents": [gemini("user", "Q")],
        "completions": [{"score": n, "completion": gemini("model", text)} for n, text in enumerate("BA")],
    },
}


@pytest.mark.parametrize("vendor", PAIRS)
def test_a_vendors_preference_file_gives_a_pair(load_any_form, vendor):
    pair = {"prompt": CHAT[:2], "chosen": [assistant("A")], "rejected": [assistant("B")]}
    assert load_any_form("preference", PAIRS[vendor]) == [pair]
    assert load_any_form("sft", PAIRS[vendor]) == [{"messages": CHAT}]
    assert load_any_form("prompt", PAIRS[vendor])[0]["prompt"] == CHAT[:2]


ANSWERS = {
    "prompt": {},
    "sft": {"completion": "A"},
    "preference": {"chosen": "A", "rejected": "B"},
    "value": {"completion": "A", "label": 1},
    "stepwise": {"completions": ["A"], "labels": [True]},
    "spans": {"completion": "A", "spans": []},
}


@pytest.mark.parametrize("kind", ANSWERS)
@pytest.mark.parametrize(
    "columns",
    [
        {"tools": TOOLS},
        {"functions": [SCHEMA]},
        {"function": [SCHEMA]},
        {"function": SCHEMA},
        {"function_description": SCHEMA},
        {"tools": {"weather": {"description": "Forecast.", "parameters": PARAMETERS}}},
        {"Function": json.dumps(SCHEMA)},
        {"available_tools": [json.dumps(SCHEMA)]},
    ],
)
def test_tools_reach_the_model_under_any_name_and_beside_a_raw_prompt(load, caplog, kind, columns):
    (row,) = load(kind, {"prompt": "Q"} | columns | ANSWERS[kind])
    assert json.loads(row["tools"]) == TOOLS and not caplog.text
    tokenizer = byte_tokenizer()
    prompt = row | {"prompt": row.get("prompt") or row["messages"][:1]}
    assert json.dumps(SCHEMA) in tokenizer.decode(PromptCollator(tokenizer)([prompt])["input_ids"][0])


def test_a_benchmarks_function_column_is_read_from_each_form_of_file(load_any_form):
    other = {
        "name": "time",
        "description": "Now.",
        "parameters": {"type": "object", "properties": {"zone": {"type": "string"}}},
    }
    rows = load_any_form("prompt", *({"question": [[user("Q")]], "function": [schema]} for schema in (SCHEMA, other)))
    assert rows[0]["prompt"] == [user("Q")] and json.loads(rows[0]["tools"]) == TOOLS


def test_tools_do_not_make_a_prompts_earlier_answers_into_targets(load):
    record = {"prompt": [*CHAT, user("R")], "completion": [assistant("B")], "tools": json.dumps(TOOLS)}
    assert load("sft", record) == [record]


def test_tools_inside_the_system_message_are_the_rows_tools(load):
    (row,) = load("sft", {"messages": [system("S") | {"functions": json.dumps(TOOLS)}, *CHAT[1:]]})
    assert row["messages"] == CHAT and json.loads(row["tools"]) == TOOLS


def test_raw_text_lists_a_chats_tools_or_counts_their_loss(load, caplog):
    (row,) = load("prompt", {"messages": [user("Q")], "function": SCHEMA}, as_chat=False)
    assert json.dumps(SCHEMA) in row["prompt"] and not caplog.text
    assert load("prompt", {"prompt": "Q", "function": SCHEMA}, as_chat=False)[0]["prompt"] == "Q"
    assert "in 1 row the tools are not in the text" in caplog.text


def test_verls_and_bootcamps_datasets_show_the_tools(tmp_path):
    path, tokenizer = (
        write_jsonl(tmp_path / "a.jsonl", [{"prompt": [user("Q")], "function": [SCHEMA]}]),
        byte_tokenizer(),
    )
    for dataset in (RLHFDataset(path, tokenizer), bootcampPromptDataset(path, tokenizer)):
        assert json.dumps(SCHEMA) in tokenizer.decode(dataset[0]["input_ids"])
