"""What holds under each of the real chat templates that TRL ships. Words like A1 and T1 stand once in a chat."""

import re
from pathlib import Path

import pytest
import trl
from trl.chat_template_utils import supports_tool_calling

from hf_rlhf_ext import DPOCollator, PromptCollator, SFTCollator
from tests.support.rows import assistant, target_runs, user
from tests.support.tiny import byte_tokenizer

FOLDER = Path(trl.__file__).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "x"}}, "required": ["a"]}
TOOLS = [
    {"type": "function", "function": {"name": f"f{n}", "description": "d", "parameters": PARAMETERS}} for n in "12"
]


def calling(*numbers, content="", **more):
    functions = {n: {"name": f"f{n}", "arguments": {"a": f"C{n}"}} for n in numbers}
    calls = [{"id": str(n) * 9, "type": "function", "function": function} for n, function in functions.items()]
    return assistant(content, tool_calls=calls, **more)


def result(n):
    return {"role": "tool", "content": f"R{n}", "name": f"f{n}", "tool_call_id": str(n) * 9}


U1, U2, A2 = user("U1"), user("U2"), assistant("A2")
WHOLE = {  # every template can train all of these
    "two turns": [U1, assistant("A1"), U2, A2],
    "think tags": [U1, assistant("<think>\nT1\n</think>\n\nA1")],
    "a call": [U1, calling(1), result(1), A2],
}
OTHERS = {
    "earlier think tags": [U1, assistant("<think>\nT1\n</think>\n\nA1"), U2, A2],
    "reasoning": [U1, assistant("A1", reasoning_content="T1"), U2, assistant("A2", thinking="T2")],
    "parallel calls": [U1, calling(1, 2), result(1), result(2), A2],
    "text and a call": [U1, calling(1, content="A1"), result(1), A2, U2, calling(2, content="A3"), result(2)],
    "reasoning and calls": [U1, calling(1, reasoning="T1"), result(1), calling(2, reasoning="T2"), result(2), A2],
    "reasoning, a call, a question": [U1, calling(1, reasoning="T1"), result(1), A2, U2, assistant("A3")],
}


def words(text, kinds):
    return set(re.findall(rf"(?<![A-Z])[{kinds}]\d", str(text)))


def with_template(name):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = (FOLDER / f"{name}.jinja").read_text()
    return tokenizer


def trained(tokenizer, chat):
    """The whole text, the targets, and what was counted as left out."""
    collator = SFTCollator(tokenizer)
    batch = collator([{"messages": chat, "tools": TOOLS if words(chat, "C") else None}])
    targets = " ".join(target_runs(tokenizer, batch["labels"][0].tolist()))
    return tokenizer.decode(batch["input_ids"][0]), targets, " ".join(collator.counts)


@pytest.mark.parametrize("name", NAMES)
def test_an_assistants_text_is_trained_or_counted_and_nobody_elses_is_trained(name):
    tokenizer = with_template(name)
    for case, chat in (WHOLE | OTHERS).items():
        if case == "parallel calls" and name in ("llama3_1", "llama3_2"):
            with pytest.raises(ValueError, match="single tool-calls"):
                trained(tokenizer, chat)
            continue
        text, targets, counted = trained(tokenizer, chat)
        assert words(chat, "UR") == words(text, "UR") and not words(targets, "UR"), case
        assert words(text, "ACT") == words(targets, "ACT"), case
        assert ("reasoning" in counted) == (words(targets, "T") != words(chat, "T")), case
        assert ("tool call" in counted) == (words(targets, "AC") != words(chat, "AC")), case
        assert case not in WHOLE or not counted

    assert words(trained(tokenizer, [U1, assistant("A1", loss=False), U2, A2])[1], "A") == {"A2"}

    ids = PromptCollator(tokenizer)([{"prompt": [U1, assistant("The sum is")]}])["input_ids"][0]
    assert tokenizer.decode(ids).endswith("The sum is")

    pair = {"prompt": [U1], "chosen": WHOLE["a call"][1:], "rejected": WHOLE["think tags"][1:], "tools": TOOLS}
    collator = DPOCollator(tokenizer)
    batch = collator(list(collator.prepare([pair])))
    scored = [
        tokenizer.decode(ids[mask == 1]) for ids, mask in zip(batch["input_ids"], batch["completion_mask"], strict=True)
    ]
    assert [words(text, "ACRTU") for text in scored] == [{"C1", "A2"}, {"T1", "A1"}]


@pytest.mark.parametrize("name", ["gptoss", "gemma4", "qwen3", "qwen2_5", "llama3_1"])
def test_a_tool_chat_is_the_templates_own_text(name):
    tokenizer, chat = with_template(name), OTHERS["reasoning and calls"]
    assert supports_tool_calling(tokenizer)
    assert trained(tokenizer, chat)[0] == tokenizer.apply_chat_template(chat, tools=TOOLS, tokenize=False)


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "deepseekv3"])
def test_deepseeks_reasoning_is_trained_as_the_model_writes_it(name):
    tokenizer = with_template(name)
    tagged, apart = (
        trained(tokenizer, chat) for chat in (WHOLE["think tags"], [U1, assistant("A1", reasoning_content="T1")])
    )
    assert tagged == apart and tagged[0].endswith("<｜Assistant｜><think>\nT1\n</think>\n\nA1<｜end▁of▁sentence｜>")
    assert tagged[0] == tokenizer.apply_chat_template([U1], tokenize=False, add_generation_prompt=True) + tagged[1]


def test_with_no_template_reasoning_is_counted_and_a_begun_answer_goes_on():
    tokenizer = byte_tokenizer()
    assert "reasoning" in trained(tokenizer, OTHERS["reasoning"])[2]
    ids = PromptCollator(tokenizer)([{"prompt": [U1, assistant("The sum is")]}])["input_ids"][0]
    assert tokenizer.decode(ids) == "U1\n\nThe sum is"


def test_a_chat_past_the_limit_of_turns_is_refused():
    with pytest.raises(ValueError, match="row 0: .*limit of 1,000 turns"):
        trained(with_template("qwen2_5"), [U1, A2] * 1000)
