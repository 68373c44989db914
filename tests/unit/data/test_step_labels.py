"""The ways in which files say that nothing is wrong, and advice that never drops a class of rows."""

import pytest

STEPS = ["a", "b", "c"]
CORRECT = {"prompt": "Q", "completions": STEPS, "labels": [True, True, True]}
WRONG_AT_0 = {"prompt": "Q", "completions": ["a"], "labels": [False]}
WRONG_AT_1 = {"prompt": "Q", "completions": ["a", "b"], "labels": [True, False]}
WRONG_AT_2 = {"prompt": "Q", "completions": STEPS, "labels": [True, True, False]}


def solutions(column, *values):
    return [{"input": "Q", "steps": STEPS, column: value} for value in values]


@pytest.mark.parametrize("columns", [None, {"label": "mistake_index"}, {"question": "input", "label": "mistake_index"}])
def test_a_null_mistake_index_means_that_no_step_is_wrong(load_any_form, columns):
    records = solutions("mistake_index", None, 1)
    assert load_any_form("stepwise", *records, columns=columns) == [CORRECT, WRONG_AT_1]
    assert [row["label"] for row in load_any_form("value", *records, columns=columns)] == [True, False]


@pytest.mark.parametrize("none", [None, -1, "N/A", "None", ""])
@pytest.mark.parametrize("column", ["first_error_step", "error_step_index", "first_wrong_step"])
def test_other_names_and_words_for_no_mistake_are_read(load, column, none):
    assert load("stepwise", *solutions(column, none, 0)) == [CORRECT, WRONG_AT_0]


def test_an_empty_list_of_wrong_steps_means_that_no_step_is_wrong(load_any_form):
    assert load_any_form("stepwise", *solutions("error_steps", [], [0, 2])) == [CORRECT, WRONG_AT_0]


def test_the_problem_may_be_a_chat(load):
    chat = [{"role": "user", "content": "Q"}]
    assert load("stepwise", {"messages": chat, "steps": STEPS, "mistake_index": None}) == [CORRECT | {"prompt": chat}]


def test_a_file_may_omit_the_index_or_have_no_mistake_at_all(load):
    assert load("stepwise", {"input": "Q", "steps": STEPS}, *solutions("mistake_index", 1)) == [CORRECT, WRONG_AT_1]
    assert load("stepwise", *solutions("mistake_index", None)) == [CORRECT]


def test_a_file_that_shows_that_it_counts_from_1_is_read_so(load):
    records = [{"question": "Q", "model_output_steps": STEPS, "model_first_error_step": n} for n in ("N/A", 1, 3)]
    assert load("stepwise", *records) == [CORRECT, WRONG_AT_0, WRONG_AT_2]


def test_steps_that_could_count_from_0_or_from_1_are_a_question(load):
    records = solutions("first_error_step", None, 1)
    with pytest.raises(ValueError, match="from 0 or from 1.*mistake_index.*mistake_number"):
        load("stepwise", *records, on_error="skip")
    assert load("stepwise", *records, columns={"mistake_index": "first_error_step"}) == [CORRECT, WRONG_AT_1]
    assert load("stepwise", *records, columns={"mistake_number": "first_error_step"}) == [CORRECT, WRONG_AT_0]


def test_a_null_label_is_a_question_unless_the_file_writes_minus_1_for_no_mistake(load):
    with pytest.raises(ValueError, match='line 2: "label" is null.*"mistake_index": "label"'):
        load("stepwise", *solutions("label", 1, None), on_error="skip")
    assert load("stepwise", *solutions("label", 1, None), columns={"mistake_index": "label"}) == [WRONG_AT_1, CORRECT]
    assert load("stepwise", *solutions("label", 1, None, -1), on_error="skip") == [WRONG_AT_1, CORRECT]


@pytest.mark.parametrize("column", ["labels", "label"])
@pytest.mark.parametrize("labels", [[True, False], [True, False, None]])
def test_labels_may_stop_at_the_first_wrong_step(load, column, labels):
    assert load("stepwise", *solutions(column, labels)) == [WRONG_AT_1]


def test_labels_may_be_signs_but_three_ratings_are_a_question(load):
    assert load("stepwise", *solutions("labels", [1, 1, 1], [1, 1, -1])) == [CORRECT, WRONG_AT_2]
    with pytest.raises(ValueError, match='"labels" holds -1'):
        load("stepwise", *solutions("labels", [1, 0, 1], [1, 1, -1]), on_error="skip")


@pytest.mark.parametrize("column", ["spans", "errors"])
def test_null_spans_mean_a_text_with_no_fault(load_any_form, column):
    span = {"start": 0, "end": 1, "label": "wrong"}
    rows = load_any_form("spans", *({"prompt": "Q", "completion": "A", column: spans} for spans in (None, [span])))
    assert [row["spans"] for row in rows] == [[], [span]]


@pytest.mark.parametrize(
    "kind, good, bad",
    [
        ("value", {"text": "T", "label": "positive"}, {"text": "T", "label": "neutral"}),
        ("sft", {"question": "Q", "answer": "A"}, {"question": "Q", "answer": None}),
        ("preference", {"prompt": "Q", "chosen": "A", "rejected": "B"}, {"prompt": "Q", "chosen": "A", "rejected": 7}),
    ],
)
def test_skipping_is_advised_for_a_stray_fault_and_not_for_a_class_of_rows(load, kind, good, bad):
    with pytest.raises(ValueError, match='on_error="skip"'):
        load(kind, good, bad, *[good] * 9)
    with pytest.raises(ValueError, match="line 301: (?s:.*)in 3 of the 6 rows") as error:
        load(kind, *[good] * 300, *[bad, good] * 3)
    assert "on_error" not in str(error.value)
