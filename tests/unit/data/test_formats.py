import json

import pytest
from datasets import Dataset

from hf_rlhf_ext import load_rows
from tests.support.rows import assistant, present, system, user, write_jsonl

CHAT = [user("Q"), assistant("A")]
PAIR = {"prompt": [user("Q")], "chosen": [assistant("A")], "rejected": [assistant("B")]}
HH = "\n\nHuman: Q\n\nAssistant: So\n\nHuman: R\n\nAssistant:"
CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": "007"}}}
TOOLS = json.dumps([{"type": "function", "function": {"name": "f"}}])
STEPS = {"prompt": "Q", "completions": ["Step 1: a", "Step 2: b"], "labels": [True, False]}


def said(*turns):
    return [{"from": name, "value": value} for name, value in turns]


@pytest.mark.parametrize(
    "record, row",
    [
        ({"sentence": "S", "source_name": "wiki", "id": "7", "quantifiers": []}, {"text": "S"}),
        ({"body": "S", "post_id": "x1", "stars": 4}, {"text": "S"}),
        ({"prompt": "Q", "completion": " A"}, {"prompt": "Q", "completion": " A"}),
        ({"prompt": [user("Q")], "completion": [assistant("A")]}, {"prompt": CHAT[:1], "completion": CHAT[1:]}),
        ({"prompt": "Q", "response": "A"}, {"messages": CHAT}),
        ({"prompt": "Q", "gpt4_response": "A", "mixtral_response": "B"}, {"messages": CHAT}),
        ({"problem": "Q", "solution": "A", "answer": "3"}, {"messages": CHAT}),
        ({"question": "Q", "answer": 7}, {"messages": [user("Q"), assistant("7")]}),
        ({"question": "Q", "context": "C", "answers": {"text": ["A"]}}, {"messages": [user("C\n\nQ"), CHAT[1]]}),
        ({"instruction": "Q", "input": "I", "output": "A", "text": "all"}, {"messages": [user("Q\n\nI"), CHAT[1]]}),
        ({"instruction": "Q", "input": "", "output": "A", "prompt": "### Q ### A"}, {"messages": CHAT}),
        (
            {"instruction": "Q", "output": "A", "system": "S", "history": [["Q", "A"]]},
            {"messages": [system("S"), *CHAT, *CHAT]},
        ),
        ({"instruction": "Q", "instances": [{"input": "", "output": "A"}]}, {"messages": CHAT}),
        ({"messages": [user([{"type": "text", "text": "Q"}]), assistant("A")]}, {"messages": CHAT}),
        ({"conversations": said(("human", "Q"), ("gpt", "A")), "tools": "[]"}, {"messages": CHAT}),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, {"messages": CHAT}),
        ({"chosen": HH + " A", "rejected": HH + " B"}, {"prompt": HH, "completion": " A"}),
        ({"Title": "T", "Review Text": "S"}, {"text": "S"}),
        ({"instruction": "Q", "input": "<noinput>", "output": "A"}, {"messages": CHAT}),
        ({"inputs": "Q", "targets": "A"}, {"messages": CHAT}),
        ({"Context": "Q", "Response": "A"}, {"messages": CHAT}),
        ({"system": "S", "user": "Q", "assistant": "A"}, {"messages": [system("S"), *CHAT]}),
        ({"conversations": ["Q", "A", "Q", "A"]}, {"messages": CHAT * 2}),
        ({"conversation": [{"human": "Q", "assistant": "A"}] * 2}, {"messages": CHAT * 2}),
        ({"conversation": [{"system": "S", "input": "Q", "output": "A"}]}, {"messages": [system("S"), *CHAT]}),
        ({"prompt": "[INST] Q [/INST]", "response": " A"}, {"prompt": "[INST] Q [/INST]", "completion": " A"}),
        ({"segments": [{"text": "Q", "label": False}]}, {"segments": [{"text": "Q", "mask": 0}]}),
    ],
)
def test_each_sft_format_gives_trls_columns(load, record, row):
    assert load("sft", record) == [row]


def test_sharegpt_and_openai_tool_calls_give_the_same_row(load):
    arguments = json.dumps(CALL["function"]["arguments"])
    openai = [user("Q"), assistant(None, tool_calls=[{"function": {"name": "f", "arguments": arguments}}])]
    sharegpt = said(("human", "Q"), ("function_call", json.dumps(CALL["function"])))
    rows = load(
        "sft", {"messages": openai, "tools": json.loads(TOOLS)}, {"conversations": sharegpt, "tools": '[{"name": "f"}]'}
    )
    assert rows == [{"messages": [user("Q"), assistant("", tool_calls=[CALL])], "tools": TOOLS}] * 2


def test_an_image_is_refused(load):
    with pytest.raises(ValueError, match="not text.*image"):
        load("sft", {"messages": [user([{"type": "image", "url": "a.png"}]), assistant("A")]})


@pytest.mark.parametrize(
    "record, row",
    [
        (PAIR, PAIR),
        ({"context": [user("Q")], "chosen": "A", "rejected": "B"}, PAIR),
        ({"messages": CHAT, "rejected_response": "B"}, PAIR),
        ({"query": "Q", "response": "A", "rejected_response": "B"}, PAIR),
        (
            {"input": {"messages": CHAT[:1]}, "preferred_output": CHAT[1:], "non_preferred_output": [assistant("B")]},
            PAIR,
        ),
        (rendered := {"prompt": "<|user|>\nQ\n<|assistant|>\n", "chosen": "A", "rejected": "B"}, rendered),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, PAIR),
        ({"system": "", "question": "Q", "chosen": "A", "rejected": "B"}, PAIR),
        ({"chosen": CHAT, "rejected": [user("Q"), assistant("B")]}, PAIR),
        ({"prompt": "Q", "chosen": CHAT, "rejected": [user("Q"), assistant("B")], "messages": CHAT}, PAIR),
        ({"conversations": said(("human", "Q")), "chosen": said(("gpt", "A"))[0], "rejected": assistant("B")}, PAIR),
        (
            {"chosen": HH + " Yes a", "rejected": HH + " Yes b"},
            {"prompt": HH, "chosen": " Yes a", "rejected": " Yes b"},
        ),
        (
            {"chosen": "It is blue", "rejected": "It is black"},
            {"prompt": "It is", "chosen": " blue", "rejected": " black"},
        ),
        (
            {"prompt": "Q:", "chosen": "Q: A", "reject": "R: B", "reject_prompt": "R:", "weights": 2, "margin": 0.5},
            {"prompt": "Q:", "chosen": " A", "rejected": " B", "rejected_prompt": "R:", "sft_weight": 2, "margin": 0.5},
        ),
    ],
)
def test_each_preference_format_gives_an_explicit_prompt(load, record, row):
    assert load("preference", record) == [row]


def test_answers_that_happen_to_start_with_the_prompt_stay_whole(load):
    flat = {"prompt": "Q", "chosen": "A", "rejected": "B"}
    rows = load("preference", flat, flat, {"prompt": "Hi", "chosen": "Hi there", "rejected": "Hi!"})
    assert rows[2]["chosen"] == [assistant("Hi there")]


def test_a_null_prompt_is_not_taken_for_an_implicit_one(load):
    rows = [{"prompt": prompt, "chosen": "The cat", "rejected": "The dog"} for prompt in ("Q", None)]
    with pytest.raises(ValueError, match='line 2: "prompt" is missing'):
        load("preference", *rows)


def test_a_null_answer_is_not_taken_for_plain_text(load):
    with pytest.raises(ValueError, match='line 2: "output" is missing'):
        load("sft", *({"instruction": "Q", "output": output, "text": "all"} for output in ("A", None)))


def test_two_possible_answer_columns_are_an_error_until_one_is_named(load):
    record = {"question": "Q", "response": "B", "output": "A", "answer": "C"}
    with pytest.raises(ValueError, match="output, answer.*columns="):
        load("sft", {key: record[key] for key in ("question", "output", "answer")})
    assert load("sft", record, columns={"answer": "output"}) == [{"messages": CHAT}]


@pytest.mark.parametrize("columns, cause", [({"prompt": "nope"}, "'nope'.*'q'"), ({"q": "prompt"}, "not one of ours")])
def test_a_wrong_columns_argument_is_refused(load, columns, cause):
    with pytest.raises(ValueError, match=cause):
        load("prompt", {"q": "Q"}, columns=columns)


@pytest.mark.parametrize(
    "record, row",
    [
        ({"prompt": "Q", "topic": "t"}, {"prompt": "Q", "topic": "t"}),
        ({"question": "Q", "answer": "4"}, {"prompt": [user("Q")], "answer": "4", "ground_truth": "4"}),
        ({"question": "Q", "gold_answer": 4}, {"prompt": CHAT[:1], "gold_answer": 4, "ground_truth": 4}),
        ({"question": "Q", "pass_rate": 1}, {"prompt": CHAT[:1], "pass_rate": 1}),
        ({"messages": CHAT * 2}, {"prompt": [*CHAT, user("Q")]}),
        (PAIR, {"prompt": [user("Q")]}),
        ({"problem": "Q", "solution": "4"}, {"prompt": CHAT[:1], "solution": "4", "ground_truth": "4"}),
        ({"prompt": "Q", "final_answer": ["4"]}, {"prompt": "Q", "final_answer": ["4"], "ground_truth": ["4"]}),
        (
            verl := {"prompt": "Q", "answer": "2 + 2", "reward_model": {"ground_truth": "4"}},
            verl | {"ground_truth": "4"},
        ),
        (
            {"prompt": CHAT[:1], "data_source": "", "reward_model": {"ground_truth": "4"}},
            {"prompt": CHAT[:1], "data_source": "", "reward_model": {"ground_truth": "4"}, "ground_truth": "4"},
        ),
        (
            {"message_data": CHAT[:1], "metadata": (meta := {"data_source": "math", "gold_answer": "4"})},
            {"prompt": CHAT[:1], "metadata": meta, "data_source": "math", "ground_truth": "4"},
        ),
    ],
)
def test_prompt_rows_keep_what_a_reward_needs(load, record, row):
    assert load("prompt", record) == [row]


def test_values_reach_the_reward_as_they_were_written(tmp_path):
    answers = ["007", 7, {"target": 7}, 7.0, 0.1 + 0.2, 10**30, "null", [1, "1"], True, {"other": []}]
    records = [{"prompt": "Q", "answer": answers[index % 10]} for index in range(5000)]
    records[-1]["late"] = "here"
    rows = load_rows(write_jsonl(tmp_path / "a.jsonl", records), "prompt")
    for kept in (rows, load_rows(rows, "prompt"), rows.select(range(10)), rows.map(lambda row: {"extra": 1})):
        assert repr(kept[:10]["ground_truth"]) == repr(answers)
    assert (rows[0]["late"], rows[4999]["late"]) == (None, "here")


def test_objects_do_not_gain_each_others_keys(load):
    records = [{"prompt": "Q", "extra_info": info} for info in ({"a": 1}, {"b": 2}, {})]
    assert load("prompt", *records) == records


@pytest.mark.parametrize(
    "record",
    [
        STEPS,
        {"problem": "Q", "steps": [*STEPS["completions"], "unjudged"], "label": 1},
        {"input": "Q Step 1: a ки\nStep 2: b ки", "label": "Q Step 1: a +\nStep 2: b -"},
        {"input": "Q Step 1: a ки\nStep 2: b ки", "value": ["+", "-"]},
        {
            "question": {"problem": "Q"},
            "label": {
                "steps": [
                    {"completions": [{"text": "no", "rating": -1}], "human_completion": {"text": "Step 1: a"}},
                    {"completions": [{"text": "ok", "rating": 1}, {"text": "Step 2: b", "rating": -1}]},
                ]
            },
        },
    ],
)
def test_each_stepwise_format_gives_the_same_row(load, record):
    assert load("stepwise", record) == [STEPS]
    assert load("value", record) == [{"prompt": "Q\n\n", "completion": "Step 1: a\n\nStep 2: b", "label": False}]


def test_labels_must_match_the_steps(load):
    with pytest.raises(ValueError, match='line 1: "labels" has 1 items for 2 steps'):
        load("stepwise", STEPS | {"labels": [True]})


def test_value_labels_have_one_type_for_the_dataset(load):
    def labels(*values):
        return repr(
            [row["label"] for row in load("value", *({"prompt": "Q", "input": "Q A", "value": v} for v in values))]
        )

    assert (labels(2, 0.7), labels(0, 1, 2), labels(True, False)) == ("[2.0, 0.7]", "[0, 1, 2]", "[True, False]")
    assert load("value", {"prompt": "Q", "input": "Q A", "value": 1}) == [
        {"prompt": "Q", "completion": " A", "label": 1}
    ]


def test_as_chat_forces_either_form(load):
    assert load("sft", {"prompt": "Q", "completion": "A"}, as_chat=True) == [{"messages": CHAT}]
    assert load("sft", {"messages": CHAT}, as_chat=False) == [{"prompt": "Q\n\n", "completion": "A"}]
    flat = {"prompt": "It is", "chosen": " blue", "rejected": " red"}
    assert load("preference", flat, as_chat=False) == [flat]
    (row,) = load("preference", {"chosen": HH + " A", "rejected": HH + " B"}, as_chat=True)
    assert row == PAIR | {"prompt": [user("Q"), assistant("So"), user("R")]}


def test_unlike_files_mix_with_no_empty_row(tmp_path, caplog):
    files = [[{"text": "T"}, {"text": " "}], [{"prompt": "Q", "chosen": "A"}], [{"messages": CHAT}]]
    rows = load_rows([write_jsonl(tmp_path / f"{index}.jsonl", file) for index, file in enumerate(files)], "sft")
    assert present(rows) == [{"text": "T"}, {"messages": CHAT}, {"messages": CHAT}]
    assert "dropped 1 row (the text is empty)" in caplog.text
    assert present(load_rows(rows, "sft")) == present(rows)


def test_text_becomes_messages_where_sources_disagree(caplog):
    sources = [Dataset.from_list([{"prompt": prompt}]) for prompt in ("Q", [user("R")])]
    assert list(load_rows(sources, "prompt")["prompt"]) == [[user("Q")], [user("R")]]
    assert "one-message lists" in caplog.text


def test_the_columns_of_six_hub_sets_mix_in_one_call(tmp_path):
    other = [user("Q"), assistant("B")]
    sets = {
        "oasst1": [
            {"message_id": "1", "parent_id": None, "role": "prompter", "text": "Q", "rank": None, "deleted": False},
            {"message_id": "2", "parent_id": "1", "role": "assistant", "text": "A", "rank": 0, "deleted": False},
        ],
        "mixture2": [{"rejected": other, "rejected_score": 1.0, "chosen_score": 2.0, "chosen": CHAT}],
        "generics": [{"source_name": "w", "sentence": "S", "sentences_before": ["a"], "concept_name": "c", "id": "1"}],
        "routellm": [
            {"prompt": "Q", "source": ["s"], "gpt4_response": "A", "mixtral_response": "B", "mixtral_score": 4}
        ],
        "bench": [{"prompt": "Q", "chosen": "A", "chosen_model": "m", "rejected": "B", "subset": "s", "id": 1}],
        "combined-flat": [{"prompt": "Q", "chosen": "A", "rejected": "B", "source": "s"}],
        "combined-chat": [{"chosen": CHAT, "rejected": other, "source": "s", "metadata": "{}"}],
    }
    for name, records in sets.items():
        Dataset.from_list(records).to_parquet(tmp_path / f"{name}.parquet")
    rows = load_rows([tmp_path / f"{name}.parquet" for name in sets], "sft")
    assert [row["messages"] or row["text"] for row in rows] == [CHAT, CHAT, "S", CHAT, CHAT, CHAT, CHAT]


def test_formats_may_share_a_file(load):
    records = [{"instruction": "Q", "input": "", "output": "A"}, {"prompt": "Q", "chosen": "A", "rejected": "B"}]
    assert load("sft", *records, {"messages": CHAT}, {"text": "T"}) == [{"messages": CHAT}] * 3 + [{"text": "T"}]


def test_an_answer_that_is_json_stays_text(load):
    answer = '[{"role": "manager", "value": 3}]'
    assert load("sft", {"question": "Q", "answer": answer}) == [{"messages": [user("Q"), assistant(answer)]}]


def test_a_column_can_be_left_unread(load):
    record = {"question": "Q", "context": {"pages": []}}
    assert load("prompt", record, columns={"context": None}) == [{"prompt": [user("Q")], "context": {"pages": []}}]


@pytest.mark.parametrize("false", [False, "False"])
def test_answers_labelled_false_are_not_imitated(load, caplog, false):
    records = [{"messages": CHAT, "label": True}, {"messages": [user("Q"), assistant("B")], "label": false}]
    assert load("sft", *records) == [{"messages": CHAT}]
    assert "dropped 1 row (its label or reward marks it as bad" in caplog.text
    assert len(load("sft", *records, columns={"label": None})) == 2


@pytest.mark.parametrize("empty", [{"conversations": []}, {"chosen": HH + " ", "rejected": HH + " B"}])
def test_an_empty_conversation_or_chosen_side_is_dropped(load, caplog, empty):
    assert load("sft", {"conversations": CHAT}, empty) == [{"messages": CHAT}]
    assert "is empty" in caplog.text


@pytest.mark.parametrize("column, value, label", [("sentiment", "negative", False), ("Rating", 4, 4)])
def test_a_review_is_valued_by_its_sentiment_or_rating(load, column, value, label):
    rows = load("value", {"review": "S", column: value}, columns={"label": column})
    assert rows == [{"prompt": "", "completion": "S", "label": label}]


@pytest.mark.parametrize(
    "record, unread",
    [
        ({"text": "Write a function that doubles x.", "code": "def f(x): ..."}, "'code'"),
        ({"question": "Q", "answer": "A", "odd": "Any long run of words may be a part of the task."}, "'odd'"),
        ({"question": "Q", "answer": "A", "topic": "Short labels are not"}, None),
        ({"instruction": "Be brief.", "question": "Q", "answer": "A"}, "'instruction'"),
        ({"post": "Q", "chosen": "The cat", "rejected": "The dog"}, "'post'"),
        ({"text": "Q", "response": "A"}, "'response'"),
        ({"image": "a.jpg", "messages": CHAT}, "'image'"),
        ({"instruction": "Q", "output": "A", "prompt": "### Q ###"}, None),
        ({"prompt": "Q", "messages": CHAT}, None),
        ({"prompt": "Q", "chosen": CHAT, "rejected": [user("Q"), assistant("B")]}, None),
    ],
)
def test_a_part_of_the_example_that_is_not_read_gets_a_notice(load, caplog, record, unread):
    load("sft", record)
    assert f"leaves {unread} out" in caplog.text if unread else not caplog.text


def test_a_part_that_only_a_late_row_has_gets_one_notice(load, caplog):
    plain = {"question": "Q", "answer": "A", "image": ""}
    load("prompt", *[plain] * 300, *[plain | {"image": "a.jpg"}] * 2)
    assert caplog.text.count("leaves 'image' out") == 1


@pytest.mark.parametrize(
    "record",
    [
        {"choices": ["Salt", "Iron"], "answer": 1},
        {"choices": "['Salt', 'Iron']", "answer": "1"},
        {"Choices": ["Salt", "Iron"], "answer": "Iron"},
        {"options": ["Salt", "Iron"], "label": 1},
        {"options": ["A)Salt", "B)Iron"], "correct": "B"},
        {"options": "a ) Salt , b ) Iron", "correct": "b"},
        {"options": "Salt\nIron", "answer": "(B)"},
        {"options": {"A": "Salt", "B": "Iron"}, "answer": "Iron", "answer_idx": "B"},
        {"choices": {"text": ["Salt", "Iron"], "label": ["1", "2"]}, "answerKey": "2"},
        {"question": "Metal?\nA. Salt\nB. Iron", "choices": ["Salt", "Iron"], "answer": 1},
        {
            "question": {"stem": "Metal?", "choices": [{"label": "A", "text": "Salt"}, {"label": "B", "text": "Iron"}]},
            "answerKey": "B",
        },
    ],
)
def test_options_are_lettered_in_the_prompt_and_the_answer_is_a_letter(load, caplog, record):
    record, asked = {"question": "Metal?"} | record, user("Metal?\nA. Salt\nB. Iron")
    (row,) = load("prompt", record)
    assert (row["prompt"], row["ground_truth"]) == ([asked], "B")
    assert all(row[name] == value for name, value in record.items() if name != "question")
    assert load("sft", record) == [{"messages": [asked, assistant("B")]}]
    assert not caplog.text


def test_a_worked_solution_is_the_answer_to_a_question_with_options(load):
    record = {"question": "Q", "choices": ["0", "4", "1"], "answer": 1, "solution": "Two and two: B."}
    assert load("sft", record)[0]["messages"][1] == assistant("Two and two: B.")
    assert load("prompt", record)[0]["ground_truth"] == "B"


@pytest.mark.parametrize("choices, answer", [(["Salt", "Iron"], 2), (["1", "0"], "1")])
def test_a_number_that_names_no_option_or_two_is_refused(load, choices, answer):
    with pytest.raises(ValueError, match='line 1: "answer" is .*does not name one option'):
        load("prompt", {"question": "Q", "choices": choices, "answer": answer})


def test_options_that_are_settings_are_left_alone(load):
    record = {"prompt": "Q", "options": {"temperature": 0.7, "top_k": 5}}
    assert load("prompt", record) == [record]


def test_a_word_problem_keeps_its_story_and_its_reference_answer(load):
    (row,) = load("prompt", {"Body": "Ann has 3 pens.", "Question": "How many?", "reference_answer": "3"})
    assert (row["prompt"], row["ground_truth"]) == ([user("Ann has 3 pens.\n\nHow many?")], "3")


def scored(key, *scores):
    return [{"response": text, key: score} for text, score in zip("BCA", scores, strict=True)]


@pytest.mark.parametrize(
    "record, first_wins, tie",
    [
        ({"prompt": "Q", "response_0": "B", "response_1": "A", "better_response_id": 1}, 0, None),
        ({"history": "Q", "human_ref_A": "B", "human_ref_B": "A", "labels": 0}, 1, None),
        ({"context": [user("Q")], "response1": "B", "response2": "A", "overall_preference": 2}, -1, 0),
        ({"prompt": "Q", "response_a": "B", "response_b": "A", "winner": "model_b"}, "model_a", "tie (bothbad)"),
        ({"prompt": "Q", "responses": ["B", "A"], "scores": [0.1, 0.9]}, [2, 1], [1, 1]),
        (
            {"instruction": "Q", "completions": scored("overall_score", 1, 5, 9)},
            scored("overall_score", 9, 5, 1),
            scored("overall_score", 3, 3, 3),
        ),
        ({"prompt": "Q", "answers": scored("rank", 3, 2, 1)}, scored("rank", 1, 2, 3), None),
    ],
)
def test_the_winner_is_chosen_and_ties_are_counted(load, caplog, record, first_wins, tie):
    *_, verdict = record
    ties = [] if tie is None else [record | {verdict: tie}]
    rows = load("preference", record, record | {verdict: first_wins}, *ties)
    pairs = [{name: row[name] for name in PAIR} for row in rows]
    assert pairs == [PAIR, PAIR | {"chosen": PAIR["rejected"], "rejected": PAIR["chosen"]}]
    assert ("dropped 1 row (the answers are tied)" in caplog.text) == bool(ties)


def test_llama_factorys_parts_and_pairs_are_read(load):
    def said(role, *parts):
        content = [{"type": kind, "value": value} for kind, value in parts]
        return {"role": role, "content": content, "loss_weight": float(role == "assistant")}

    asked, call = said("user", ("text", "Q")), ("tool_call", json.dumps(CALL["function"]))
    sides = {
        f"{side}_messages": [asked, said("assistant", ("text", x))]
        for side, x in zip(list(PAIR)[1:], "AB", strict=True)
    }
    assert load("preference", sides) == [PAIR]
    (row,) = load("sft", {"messages": [asked, said("assistant", ("reasoning", "R"), ("text", "A"), call)]})
    assert row["messages"] == [user("Q"), assistant("A", tool_calls=[CALL], reasoning_content="R")]
    with pytest.raises(ValueError, match="not text.*image_url"):
        load("sft", {"messages": [said("user", ("image_url", "a.png")), assistant("A")]})


@pytest.mark.parametrize(
    "record",
    [
        {"Question": "Q", "Complex_CoT": "R", "Response": "A"},
        {"messages": [user("Q"), assistant("A", reasoning="R")]},
        {"messages": [user("Q"), assistant([{"type": "thinking", "thinking": "R"}, {"type": "text", "text": "A"}])]},
    ],
)
def test_reasoning_is_kept_or_counted(load, caplog, record):
    assert load("sft", record) == [{"messages": [user("Q"), assistant("A", reasoning_content="R")]}]
    assert not caplog.text
    assert load("sft", record, as_chat=False) == [{"prompt": "Q\n\n", "completion": "A"}]
    assert "in 1 row the reasoning is left out" in caplog.text


@pytest.mark.parametrize("flag", [{"loss": False}, {"loss_weight": 0}, {"train": False}, {"weight": 0}])
def test_a_turn_that_is_not_to_be_trained_is_no_completion(load, caplog, flag):
    chat = [*CHAT, user("R"), assistant("Wrong", **flag)]
    assert load("sft", {"messages": chat}) == [{"messages": [*chat[:3], assistant("Wrong", weight=0)]}]
    assert load("sft", {"messages": chat}, as_chat=False) == [{"prompt": "Q\n\n", "completion": "A"}]
    assert not caplog.text
    load("sft", {"messages": CHAT * 2}, as_chat=False)
    assert "in 1 row earlier answers are in the prompt" in caplog.text
