"""A JSON file that is one object gives the rows that its records give as JSON Lines."""

import json

import pandas as pd
import pytest

from hf_rlhf_ext import load_rows
from tests.support.rows import assistant, present, user

RECORDS = {
    "sft": [{"messages": [user(f"Q{n}"), assistant("A")]} for n in range(3)],
    "prompt": [{"question": f"Q{n}", "answer": "007"} for n in range(3)],
    "preference": [{"prompt": f"Q{n}", "chosen": "A", "rejected": "B"} for n in range(3)],
    "value": [{"prompt": f"Q{n}", "completion": " A", "label": n / 2} for n in range(3)],
    "stepwise": [{"prompt": f"Q{n}", "completions": ["a", "b"], "labels": [True, False]} for n in range(3)],
    "spans": [{"prompt": f"Q{n}", "completion": "A", "spans": [[0, 1, "wrong"]]} for n in range(3)],
}
LAYOUTS = {
    "pandas' default": lambda records: pd.DataFrame(records).to_json(),
    "a shuffled frame": lambda records: pd.DataFrame(records, index=[7, 2, 11]).to_json(indent=2),
    "a frame with named rows": lambda records: pd.DataFrame(records, index=["x", "y", "z"]).to_json(),
    "orient index": lambda records: pd.DataFrame(records).to_json(orient="index"),
    "orient split": lambda records: pd.DataFrame(records).to_json(orient="split"),
    "orient table": lambda records: pd.DataFrame(records).to_json(orient="table", index=False),
    "lists": lambda records: json.dumps(pd.DataFrame(records).to_dict("list")),
    "ids": lambda records: json.dumps({f"q{n}": record for n, record in enumerate(records)}, indent=1),
    "numbers as ids": lambda records: json.dumps({n * 5 + 9: record for n, record in enumerate(records)}),
    "wrapped ids": lambda records: json.dumps({"version": 1, "data": {f"q{n}": x for n, x in enumerate(records)}}),
    "any wrapper": lambda records: json.dumps({"source": "x", "questions": records}),
    "groups": lambda records: json.dumps({"algebra": records[:2], "geometry": records[2:]}),
}


@pytest.fixture
def load_text(tmp_path):
    def load_text(kind, text, **options):
        (tmp_path / "a.json").write_text(text if isinstance(text, str) else json.dumps(text))
        return present(load_rows(tmp_path / "a.json", kind, **options))

    return load_text


@pytest.mark.parametrize("kind", RECORDS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_rows_of_json_lines(load, load_text, kind, layout):
    rows = load_text(kind, LAYOUTS[layout](RECORDS[kind]))
    assert [{key: x for key, x in row.items() if key != "id"} for row in rows] == load(kind, *RECORDS[kind])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_columns_that_the_user_names_are_found_in_each_layout(load_text, layout):
    text = LAYOUTS[layout]([{"asked": "Q", "replied": "A"}] * 3)
    rows = load_text("sft", text, columns={"question": "asked", "response": "replied"})
    assert rows == [{"messages": [user("Q"), assistant("A")]}] * 3


def test_a_records_key_is_its_id_and_names_it_in_an_error(load_text):
    assert load_text("prompt", {"q7": {"prompt": "Q"}}) == [{"prompt": "Q", "id": "q7"}]
    with pytest.raises(ValueError, match='item "q8": "prompt" is a number'):
        load_text("prompt", {"q7": {"prompt": "Q"}, "q8": {"prompt": 5}})


def test_a_column_may_omit_its_nulls(load_text):
    rows = load_text("prompt", {"hint_count": {"1": 2}, "prompt": {"0": "Q", "1": "R"}})
    assert sorted(rows, key=len) == [{"prompt": "Q"}, {"prompt": "R", "hint_count": 2}]


def test_an_instruction_outside_the_records_is_named(load_text, caplog):
    load_text("prompt", {"task_prefix": "Sort:", "examples": [{"input": "b a", "target": "a b"}]})
    assert "'task_prefix' stands outside the records" in caplog.text


def test_ids_may_lead_to_chats_or_texts(load_text):
    chat = [user("Q"), assistant("A")]
    assert load_text("sft", {"c1": chat, "c2": chat}) == [{"messages": chat}] * 2
    assert load_text("sft", pd.Series(["a", "b"]).to_json()) == [{"text": "a"}, {"text": "b"}]


def test_an_object_of_splits_gives_the_split_that_is_asked_for(load_text, caplog):
    splits = {name: [{"text": name}] for name in ("train", "dev", "test")}
    assert load_text("sft", splits) == [{"text": "train"}] and "left out dev, test" in caplog.text
    assert load_text("sft", splits, split="test") == [{"text": "test"}]
    assert load_text("sft", splits, split="validation") == [{"text": "dev"}]
    with pytest.raises(ValueError, match="no split 'train'; it has dev, test"):
        load_text("sft", {name: splits[name] for name in ("dev", "test")})


@pytest.mark.parametrize(
    "record",
    [
        {"conversations": ["Q", "A"]},
        {"conversation": [{"input": "Q", "output": "A"}]},
        {"prompt": user("Q"), "completion": assistant("A")},
        {"question": "Q", "answer": "A", "examples": [{"question": "R", "answer": "B"}]},
    ],
)
def test_a_file_of_one_record_is_that_record(load, load_text, record):
    assert load_text("sft", record) * 2 == load("sft", record, record)
