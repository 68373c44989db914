"""Which column is a prompt's right answer, and when the loader asks."""

import pytest

from tests.support.rows import assistant, user


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_models_answer_beside_a_target_is_a_question_until_one_is_named(load_any_form, on_error):
    records = [{"input": "Q", "answer": answer, "target": "yes"} for answer in ("yes", "no")]
    with pytest.raises(ValueError, match="\"answer\" is 'no' but \"target\" is 'yes'") as error:
        load_any_form("prompt", *records, on_error=on_error)
    assert 'columns={"ground_truth": "target"}' in str(error.value) and "on_error" not in str(error.value)
    rows = load_any_form("prompt", *records, columns={"ground_truth": "target"})
    assert [(row["answer"], row["ground_truth"]) for row in rows] == [("yes", "yes"), ("no", "yes")]


@pytest.mark.parametrize(
    "first, second",
    [
        ("answer", "expected_answer"),
        ("answer", "solution"),
        ("answer", "label"),
        ("Answer", "True Answer"),
        ("answer", "actual_answer"),
        ("gold_answer", "expected_answer"),
        ("final_answer", "gold"),
        ("reference", "target"),
    ],
)
@pytest.mark.parametrize("prompt", [{"question": "Q"}, {"prompt": "Q"}, {"messages": [user("Q")]}])
def test_any_two_columns_that_could_be_the_truth_must_agree(load, prompt, first, second):
    agreeing = prompt | {first: "42", second: 42}
    assert load("prompt", agreeing)[0]["ground_truth"] == "42"
    with pytest.raises(ValueError, match="line 251: .*either could be the right answer"):
        load("prompt", *[agreeing] * 250, prompt | {first: "42", second: -42})


@pytest.mark.parametrize(
    "columns, truth",
    [
        ({"answer": "1,000", "target": 1000.0}, "1,000"),
        ({"answer": "Paris.", "target": " paris"}, "Paris."),
        ({"answer": "4", "solution": "$\\boxed{4}$"}, "4"),
        ({"answer": "Paris", "golden_answers": ["Paname", "Paris"]}, "Paris"),
        ({"answer": "1/2", "solution": "Halve the whole."}, "1/2"),
        ({"answer": "Two and two make four in all.\n#### 4", "final_answer": "4"}, "4"),
        ({"answer": "", "target": "4"}, "4"),
        ({"answer": "4", "label": True}, "4"),
        ({"answer": "Paris", "label": 3}, "Paris"),
        ({"answer": "4", "label": "algebra"}, "4"),
        ({"answer": "5", "gold_answer": "4"}, "4"),
        ({"answer": "5", "metadata": {"gold_answer": "4"}}, "4"),
        ({"target": 4, "reward_model": {"ground_truth": {"target": 4}}}, {"target": 4}),
        ({"answer": "4", "response": "5", "is_correct": False}, "4"),
    ],
)
def test_columns_with_one_reading_are_no_question(load, columns, truth):
    assert load("prompt", {"question": "Q"} | columns)[0]["ground_truth"] == truth


def test_a_worked_answer_that_misses_the_target_is_a_question(load):
    with pytest.raises(ValueError, match="either could be"):
        load("prompt", {"question": "Q", "answer": "Two and two make 14 in all, I think.", "target": "4"})


def test_a_models_answer_never_fills_a_gap_in_the_gold_answers(load):
    rows = load("prompt", *({"question": "Q", "answer": "5", "gold_answer": gold} for gold in ("4", None)))
    assert [row.get("ground_truth") for row in rows] == ["4", None]


@pytest.mark.parametrize("mark", [{"is_correct": False}, {"label": 0}])
def test_an_answer_that_is_marked_wrong_is_not_taken_for_the_truth(load, mark):
    record = {"question": "Q", "answer": "5"} | mark
    with pytest.raises(ValueError, match="marked as wrong"):
        load("prompt", record)
    assert load("prompt", record, columns={"ground_truth": "answer"})[0]["ground_truth"] == "5"
    assert "ground_truth" not in load("prompt", record, columns={"ground_truth": None})[0]


@pytest.mark.parametrize("other", ["target", "answerKey"])
def test_columns_that_name_different_options_are_a_question(load, other):
    record = {"question": "Q", "choices": ["salt", "iron"], "answer": "salt", other: "B"}
    for kind in ("prompt", "sft"):
        with pytest.raises(ValueError, match=f"\"{other}\" is 'B'"):
            load(kind, record)
    assert load("prompt", record, columns={"ground_truth": other})[0]["ground_truth"] == "B"
    assert load("prompt", record, columns={"ground_truth": "answer"})[0]["ground_truth"] == "A"
    assert load("sft", record, columns={"ground_truth": other})[0]["messages"][1] == assistant("B")
    assert load("prompt", record | {"answer": "iron"})[0]["ground_truth"] == "B"


@pytest.mark.parametrize("other", ["target", "correct_answer", "ground_truth"])
def test_an_answer_that_the_truth_contradicts_is_not_imitated(load, other):
    record = {"question": "Q", "answer": "5", other: "4"}
    with pytest.raises(ValueError, match=f'columns={{"response": "{other}"}}'):
        load("sft", record, on_error="skip")
    expected = [{"messages": [user("Q"), assistant("4")]}]
    assert load("sft", record, columns={"response": other}) == load("sft", record | {"answer": "4"}) == expected
