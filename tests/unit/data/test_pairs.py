"""Pairs from verdicts, from scores, and from lists of whole answers."""

import pytest

from hf_rlhf_ext import load_rows, split_rows
from tests.support.rows import assistant, system, user, write_in_form, write_jsonl


def sides(rows):
    return [row["chosen"][0]["content"] + row["rejected"][0]["content"] for row in rows]


@pytest.mark.parametrize(
    "first_wins, second_wins, tie",
    [
        ("A>B", "B>A", "A=B"),
        ("B < A", "a<b", "A ~= B"),
        ("[[A>>B]]", "[[B>>A]]", "[[B=A]]"),
        ("[[A]]", "[[B]]", "draw"),
        ("Response A", "response_b", "both_bad"),
        ("model_a > model_b", "B is better", "equal"),
        ("first", "second", "neither"),
    ],
)
@pytest.mark.parametrize("column", ["label", "winner", "chosen"])
def test_each_spelling_of_a_verdict_names_the_winner(load, caplog, column, first_wins, second_wins, tie):
    records = [
        {"question": "Q", "response_A": "x", "response_B": "y", column: v} for v in (first_wins, second_wins, tie)
    ]
    assert sides(load("preference", *records)) == ["xy", "yx"]
    assert "dropped 1 row (the answers are tied)" in caplog.text


@pytest.mark.parametrize(
    "record",
    [
        {"question": "Q", "response_A": "y", "response_B": "x", "label": "B>A"},
        {"input": "Q", "output_1": "y", "output_2": "x", "label": 2},
        {"instruction": "Q", "response1": "x", "response2": "y", "preference": "1>2"},
        {"messages": [user("Q")], "answer_a": "y", "answer_b": "x", "verdict": "B"},
        {"prompt": "Q", "answer_0": "y", "answer_1": "x", "score_0": -0.5, "score_1": 0.5},
        {"prompt": "Q", "response_a": "y", "response_b": "x", "winner_model_a": 0, "winner_model_b": 1},
        {"prompt": ["Q"], "response_a": ["y"], "response_b": ["x"], "winner": "model_b"},
        {
            "conversation_a": [user("Q"), assistant("y")],
            "conversation_b": [user("Q"), assistant("x")],
            "winner": "model_b",
        },
    ],
)
def test_two_answers_under_other_names_load_as_each_kind(load_any_form, record):
    (pair,) = load_any_form("preference", record)
    assert pair == {"prompt": [user("Q")], "chosen": [assistant("x")], "rejected": [assistant("y")]}
    assert load_any_form("sft", record) == [{"messages": [user("Q"), assistant("x")]}]
    values = load_any_form("value", record)
    assert [(row["completion"], row["label"]) for row in values] == [(pair["chosen"], True), (pair["rejected"], False)]


@pytest.mark.parametrize("label", [0, 1])
def test_a_number_for_answers_with_letters_is_a_question(load, label):
    with pytest.raises(ValueError, match="Which way do the labels count"):
        load("preference", {"prompt": "Q", "response_a": "x", "response_b": "y", "label": label}, on_error="skip")


def test_three_answers_are_no_pair(load):
    with pytest.raises(ValueError, match="cannot tell which columns"):
        load("preference", {"question": "Q", "answer_a": "x", "answer_b": "y", "answer_c": "z", "label": "A"})


@pytest.mark.parametrize(
    "chosen, rejected, pairs",
    [
        (["a", "b"], ["x", "y"], ["ax", "by"]),
        (["a"], ["x", "y"], ["ax", "ay"]),
        ("a", ["x", "y"], ["ax", "ay"]),
        ([assistant("a")], [assistant("x"), assistant("y")], ["ax", "ay"]),
        ([[assistant("a")]], [[assistant("x")], [assistant("y")]], ["ax", "ay"]),
        (["a", "b"], ["x", "y", "z"], ["ax", "ay", "az", "bx", "by", "bz"]),
    ],
)
def test_lists_of_whole_answers_give_pairs_and_each_answer_once(load, chosen, rejected, pairs):
    record = {"prompt": "Q", "chosen": chosen, "rejected": rejected}
    assert sides(load("preference", record)) == pairs
    good, bad = ({pair[side] for pair in pairs} for side in (0, 1))
    assert [row["messages"][1]["content"] for row in load("sft", record)] == sorted(good)
    values = sorted((row["completion"][0]["content"], row["label"]) for row in load("value", record))
    assert values == [(text, text in good) for text in sorted(good | bad)]
    assert [row["prompt"] for row in load("prompt", record)] == [[user("Q")]]


def test_a_tables_lists_may_be_several_answers_or_one_and_so_are_a_question(tmp_path):
    path = write_in_form("csv", tmp_path, [{"prompt": "Q", "chosen": ["a", "b"], "rejected": ["x", "y"]}])
    with pytest.raises(ValueError, match="If each item is a whole answer"):
        load_rows(path, "preference")
    as_lists = load_rows(path, "preference", columns={"chosen_answers": "chosen", "rejected_answers": "rejected"})
    assert sides(as_lists) == ["ax", "by"]
    assert sides(load_rows(path, "preference", columns={"chosen": "chosen"})) == ["['a', 'b']['x', 'y']"]


def test_a_text_that_spells_a_list_in_a_json_file_stays_text(load):
    rows = load("preference", {"prompt": "Q", "chosen": '["a", "b"]', "rejected": '["x"]'})
    assert sides(rows) == ['["a", "b"]["x"]']


@pytest.mark.parametrize("kind", ["sft", "preference"])
def test_scored_steps_are_not_rival_answers(load, kind):
    with pytest.raises(ValueError, match="cannot tell which columns"):
        load(kind, {"question": "Q", "steps": ["a", "b"], "scores": [1, 0]})


def test_one_equal_pair_does_not_cost_a_record_its_other_pairs(load, caplog):
    rows = load("preference", {"prompt": "Q", "chosen": ["a", "b", "c"], "rejected": ["x", "b", "z"]})
    assert sides(rows) == ["ax", "cz"] and "dropped 1 row (the two sides are the same)" in caplog.text


def test_lists_that_start_alike_are_not_taken_for_whole_answers(load):
    with pytest.raises(ValueError, match="turns or the steps of one answer"):
        load("preference", {"prompt": "Q", "chosen": ["Step 1", "a"], "rejected": ["Step 1", "x"]})


def test_a_side_with_no_prompt_gets_the_system_message_too(load):
    (row,) = load("preference", {"system": "S", "chosen": [user("Q"), assistant("a")], "rejected": [assistant("x")]})
    assert (row["prompt"], row["rejected_prompt"]) == ([system("S"), user("Q")], [system("S")])


def test_the_pairs_of_one_prompt_stay_in_one_split(tmp_path):
    records = [{"prompt": f"Q{n}", "chosen": ["a"], "rejected": ["x", "y", "z"]} for n in range(10)]
    parts = split_rows(load_rows(write_jsonl(tmp_path / "a.jsonl", records), "preference"), 0.5, 0.5, 0)
    train, held_out = ({row["prompt"][0]["content"] for row in parts[name]} for name in ("train", "eval"))
    assert len(train) == len(held_out) == 5 and not train & held_out
