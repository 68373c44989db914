"""A column that is part of the task reaches the model, a row marked as bad is no target, and no advice misleads."""

import json

import pytest
from datasets import Dataset
from transformers import AutoModelForSequenceClassification

from hf_rlhf_ext.rewards.reward_model import RewardModel
from hf_rlhf_ext.scripting import reward_pairs
from tests.support.rows import assistant, user
from tests.support.tiny import tiny_model
from tests.unit.collators.test_every_template import TOOLS, with_template

ANSWERS = {
    "prompt": {},
    "sft": {"answer": "B"},
    "preference": {"chosen": "x", "rejected": "y"},
    "value": {"completion": "x", "label": 0.5},
    "stepwise": {"completions": ["x"], "labels": [True]},
    "spans": {"completion": "x", "spans": []},
}


def asked(row):
    prompt = row.get("prompt") or row["messages"]
    return prompt if isinstance(prompt, str) else prompt[0]["content"]


@pytest.mark.parametrize("kind", ANSWERS)
@pytest.mark.parametrize(
    "columns, text",
    [
        ({"passages": [["Title", "One."], ["Two."]]}, "Title\nOne.\n\nTwo.\n\nQ?"),
        ({"passages": json.dumps(["One.", "Two."])}, "One.\n\nTwo.\n\nQ?"),
        ({"documents": [{"title": "T", "text": "One."}], "hint": "Look."}, "T\nOne.\n\nLook.\n\nQ?"),
        ({"context": "[1] One."}, "[1] One.\n\nQ?"),
        ({"A": "salt", "B": "iron", "C": "tin", "D": ""}, "Q?\nA. salt\nB. iron\nC. tin"),
        ({"option_1": "salt", "option_2": "iron"}, "Q?\nA. salt\nB. iron"),
        ({"choices": ["salt", "iron"]}, "Q?\nA. salt\nB. iron"),
        ({"options": "A. John F. Kennedy B. Nixon"}, "Q?\nA. John F. Kennedy\nB. Nixon"),
        ({"options": "(A)Salt(B)Iron"}, "Q?\nA. Salt\nB. Iron"),
        ({"options": "A.盐B.铁"}, "Q?\nA. 盐\nB. 铁"),
        ({"options": "salt or iron"}, "Q?\nsalt or iron"),
        ({"options": "A. Susan B. Anthony B. Nixon"}, "Q?\nA. Susan B. Anthony B. Nixon"),
    ],
)
def test_context_and_options_are_in_the_prompt_of_every_kind_of_row(load, caplog, kind, columns, text):
    (row,) = load(kind, {"question": "Q?", **columns, **ANSWERS[kind]})
    assert asked(row) == text and "out of the text" not in caplog.text


@pytest.mark.parametrize("column", ["answerKey", "correct", "label", "answer"])
@pytest.mark.parametrize("answer", ["AD", "A D", "D, A", ["A", "D"], [0, 3]])
def test_several_right_options_are_one_gold_answer(load, column, answer):
    assert load("prompt", {"question": "Q?", "options": list("wxyz"), column: answer})[0]["ground_truth"] == "AD"


def test_a_chat_in_a_list_of_its_own_is_read(load):
    assert load("prompt", {"question": [[user("Is it wet?")]]}) == [{"prompt": [user("Is it wet?")]}]


@pytest.mark.parametrize(
    "column, good, bad",
    [
        ("reward", 1, 0),
        ("reward", "1.0", "0.0"),
        ("reward", "1.00E+00", "0.00E+00"),
        ("label", 1, 0),
        ("resolved", True, False),
        ("score", 1, -1),
    ],
)
def test_rows_that_their_file_marks_as_bad_are_left_out_and_counted_and_can_be_kept(load, caplog, column, good, bad):
    rows = [{"messages": [user("Q"), assistant(text)], column: mark} for text, mark in (("yes", good), ("no", bad))]
    assert [row["messages"][1]["content"] for row in load("sft", *rows)] == ["yes"]
    assert "dropped 1 row" in caplog.text and 'columns={"label": None}' in caplog.text
    assert len(load("sft", *rows, columns={"label": None})) == 2


def test_a_class_or_an_options_index_of_0_is_no_such_mark(load):
    assert len(load("sft", {"text": "Dull.", "label": 0})) == 1
    assert load("sft", {"question": "Q?", "choices": ["x", "y"], "label": 0})[0]["messages"][1]["content"] == "A"


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_labels_that_count_from_1_are_never_skipped_into_wrong_rows(load, on_error):
    pairs = [{"question": "Q", "one": "first", "two": "second", "label": label} for label in (1, 2)]
    with pytest.raises(ValueError, match="Which way do the labels count") as raised:
        load(
            "preference",
            *pairs,
            columns={"response_0": "one", "response_1": "two", "better_response_id": "label"},
            on_error=on_error,
        )
    assert "skip" not in str(raised.value).partition("line 2")[2]
    rows = load("preference", *pairs, columns={"response_1": "one", "response_2": "two", "better_response_id": "label"})
    assert [row["chosen"] for row in rows] == [[assistant("first")], [assistant("second")]]
    with pytest.raises(ValueError, match="counting from 0"):
        load("prompt", *({"question": "Q", "choices": ["x", "y"], "label": n} for n in (1, 2)), on_error=on_error)


@pytest.mark.parametrize("template", ["qwen2_5", "gemma"])
def test_a_reward_model_reads_the_tools_in_training_and_as_a_reward(template):
    tokenizer, seen = with_template(template), []
    model = tiny_model(
        "llama", tokenizer, auto=AutoModelForSequenceClassification, num_labels=1, max_position_embeddings=2048
    )
    row = {"prompt": [user("Q")], "chosen": [assistant("A")], "rejected": [assistant("B")], "tools": json.dumps(TOOLS)}
    (pair,) = reward_pairs(Dataset.from_list([row]), model, tokenizer, None)
    model.get_input_embeddings().register_forward_hook(lambda _, args, __: seen.append(args[0][0].tolist()))
    RewardModel(model, tokenizer)([row["prompt"]], [row["chosen"]], tools=[row["tools"]])
    assert seen == [pair["chosen_ids"]] and '"f2"' in tokenizer.decode(pair["chosen_ids"])
