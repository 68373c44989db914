"""In every kind of row, a column that holds a part of the task is read, or is named in a notice."""

import pytest

from tests.support.rows import assistant, user

RECORDS = {
    "sft": {"input": "4", "output": "8"},
    "prompt": {"input": "4", "output": "8"},
    "preference": {"input": "4", "chosen": "8", "rejected": "9"},
    "value": {"input": "4", "output": "8", "label": 0.5},
    "stepwise": {"input": "4", "steps": ["8"], "labels": [True]},
    "spans": {"input": "4", "output": "8", "spans": []},
}


@pytest.mark.parametrize("kind", RECORDS)
@pytest.mark.parametrize(
    "column, value",
    [
        ("code", "f = lambda x: x + 4"),
        ("function", "def f(x): ..."),
        ("schema", {"people": ["name", "age"]}),
        ("nums", [17, 23]),
        ("sentence", "Short."),
        ("listing", "x = 4\ny = x"),
        ("wording", "Any long run of words may be a part of the task."),
        ("原文", "这一段文字可能是任务的一部分。"),
        ("nested", {"inner": "Any long run of words may be a part of the task."}),
    ],
)
def test_a_part_of_the_task_is_named_in_every_kind_of_row(load, caplog, kind, column, value):
    load(kind, RECORDS[kind] | {column: value})
    assert f"leaves {column!r} out" in caplog.text


@pytest.mark.parametrize("kind", RECORDS)
def test_a_named_column_can_be_read_as_context_or_left_out_in_silence(load, caplog, kind):
    record = RECORDS[kind] | {"code": "f = lambda x: 2 * x"}
    assert repr("f = lambda x: 2 * x\n\n4") in str(load(kind, record, columns={"context": "code"}))
    load(kind, record, columns={"code": None})
    assert not caplog.text


def test_a_context_that_is_named_stands_before_a_prompt(load):
    (row,) = load("prompt", {"prompt": "Q", "code": "C"}, columns={"context": "code"})
    assert row["prompt"] == [user("C\n\nQ")]


def test_a_passage_beside_a_question_in_messages_is_named(load, caplog):
    load("prompt", {"question": [user("Q")], "passage": "P"})
    assert "leaves 'passage' out" in caplog.text


def test_a_system_column_beside_another_system_message_is_named(load, caplog):
    load("sft", {"system": "Be brief.", "messages": [{"role": "system", "content": "S"}, user("Q"), assistant("A")]})
    assert "leaves 'system' out" in caplog.text


@pytest.mark.parametrize("kind", ["sft", "prompt"])
def test_a_column_that_tells_rows_of_one_prompt_apart_is_named(load, caplog, kind):
    words = [("1", "cat", "chat"), ("2", "dog", "chien")]
    load(kind, *({"id": n, "instruction": "Translate.", "english": a, "output": b} for n, a, b in words))
    assert "leaves 'english' out" in caplog.text


def test_what_a_prompt_row_keeps_for_its_reward_gets_no_notice(load, caplog):
    prose = "A long run of words that the model is not meant to see."
    load("prompt", {"question": "Q", "answer": "4", "solution": prose, "rubric": [prose], "unit_tests": "a\nb"})
    assert not caplog.text


def test_a_filled_in_template_gets_no_notice(load_any_form, caplog):
    record = {"instruction": "Q", "input": "I", "output": "A", "text": "### Task: Q ### Input: I ### Answer: A"}
    load_any_form("sft", record | {"history": [["Hi", "Hello"]]})
    assert not caplog.text
