import pytest

from hf_rlhf_ext import load_rows, split_rows
from tests.support.rows import write_jsonl


def message(name, parent, role, rank=None, deleted=False):
    return {"message_id": name, "parent_id": parent, "role": role, "text": name, "rank": rank, "deleted": deleted}


MESSAGES = [
    message("second", "root", "assistant", rank=1),  # before its parent
    message("root", None, "prompter"),
    message("first", "root", "assistant", rank=0),
    message("unranked", "root", "assistant"),
    message("removed", "root", "assistant", rank=2, deleted=True),
    message("under-removed", "removed", "prompter"),
    message("follow-up", "first", "prompter"),
    message("last", "follow-up", "assistant"),
    message("unanswered", "second", "prompter"),
    message("orphan", "nowhere", "assistant"),
]


def nested(name):
    own = next(item for item in MESSAGES if item["message_id"] == name)
    return own | {"replies": [nested(item["message_id"]) for item in MESSAGES if item["parent_id"] == name]}


def texts(messages):
    return " ".join(item["content"] for item in messages)


@pytest.fixture(params=["messages", "trees"])
def path(request, tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", MESSAGES if request.param == "messages" else [{"prompt": nested("root")}])


def test_conversations_end_on_an_answer_and_leave_out_the_deleted(path, caplog):
    rows = load_rows(path, "sft")
    assert sorted(map(texts, rows["messages"])) == ["root first follow-up last", "root second", "root unranked"]
    assert "dropped 2 rows (deleted" in caplog.text


def test_ranks_give_pairs(path):
    (row,) = load_rows(path, "preference")
    assert [texts(row[key]) for key in ("prompt", "chosen", "rejected")] == ["root", "first", "second"]


def test_each_user_turn_is_a_prompt(path):
    prompts = sorted(map(texts, load_rows(path, "prompt")["prompt"]))
    assert prompts == ["root", "root first follow-up", "root second unanswered"]


def test_orphans_are_counted(tmp_path, caplog):
    load_rows(write_jsonl(tmp_path / "a.jsonl", MESSAGES), "sft")
    assert "dropped 1 row (an orphan" in caplog.text


def test_a_parent_cycle_is_refused(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [*MESSAGES, message("a", "b", "prompter"), message("b", "a", "assistant")])
    with pytest.raises(ValueError, match="line 11: .*cycle"):
        load_rows(path, "sft")


def test_an_endless_conversation_is_refused(tmp_path):
    chain = [message(str(i), str(i - 1) if i else None, ("prompter", "assistant")[i % 2]) for i in range(10_000)]
    with pytest.raises(ValueError, match="limit of 1,000 turns"):
        load_rows(write_jsonl(tmp_path / "a.jsonl", chain), "sft")


def test_the_replies_of_a_tree_stay_on_one_side_of_a_split(tmp_path):
    records = [message(f"q{tree}", None, "prompter") for tree in range(20)]
    records += [message(f"a{tree}-{reply}", f"q{tree}", "assistant") for tree in range(20) for reply in range(3)]
    parts = split_rows(load_rows(write_jsonl(tmp_path / "a.jsonl", records), "sft"), 1000, 200, 200)
    questions = [{row["messages"][0]["content"] for row in part} for part in parts.values()]
    assert [len(part) for part in parts.values()] == [42, 9, 9]
    assert sum(map(len, questions)) == len(set.union(*questions)) == 20


def test_answers_with_no_parent_are_not_trained_on_alone(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [message("q", None, "prompter"), message("a", None, "assistant")])
    with pytest.raises(ValueError, match="no sft rows.*orphan"):
        load_rows(path, "sft")
