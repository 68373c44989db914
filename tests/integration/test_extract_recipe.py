import csv
import json

import pytest

from hf_rlhf_ext import cli
from hf_rlhf_ext.rewards import JsonFields
from recipes import extract, extract_rows


@pytest.fixture
def flags(tiny_chat_flags):
    small = "--max_steps 2 --max_completion_length 4 --per_device_train_batch_size 4 --num_generations 2 --eval_size 3"
    return ["extract", *tiny_chat_flags, *small.split()]


def summary_in(tmp_path):
    return json.loads((tmp_path / "out/summary.json").read_text())


def test_held_out_restaurants_share_no_word_of_their_names_with_the_others():
    def words(held_out):
        rows = extract_rows.restaurant_rows(extract.BUILT_IN_ROWS, held_out=held_out)
        return {word for row in rows for word in row["ground_truth"]["name"].split()}

    assert len(words(True)) == 16 and not words(True) & words(False)


def test_each_built_in_prompt_states_every_field_and_names_every_key():
    rows = extract_rows.restaurant_rows(200, held_out=False)
    assert rows == extract_rows.restaurant_rows(200, held_out=False)
    JsonFields().check_dataset(rows)
    for row in rows:
        description, instruction = row["prompt"][0]["content"].split("\n\n")
        *stated, is_for_families = row["ground_truth"].values()
        assert all(str(value) in description for value in stated) and len(stated) == 6
        assert is_for_families == (" not " not in description and "adults" not in description)
        assert all(key in instruction for key in row["ground_truth"])


def test_it_runs_on_its_own_rows_with_dense_credit_and_a_model_that_writes_no_json_has_no_field_right(
    tmp_path, flags, capsys
):
    cli.main(flags)
    summary = summary_in(tmp_path)
    assert summary["before"]["fields_right"] == summary["after"]["json_parsed"] == 0
    assert "Fields that are right, on 3 held-out rows: 0.000 -> 0.000" in capsys.readouterr().out
    assert '"reach of JsonFields": "span"' in (tmp_path / "out/checkpoint-2/report.json").read_text()


@pytest.mark.parametrize(
    "given, completions",
    [
        ("", 16),
        ("--gradient_accumulation_steps 3", 48),
        ("--generation_batch_size 8", 8),
        ("--steps_per_generation 1", 4),
    ],
)
def test_a_rollout_lasts_four_steps_unless_its_size_is_given(tmp_path, flags, given, completions):
    cli.main([*flags, *given.split()])
    assert summary_in(tmp_path)["settings"]["generation_batch_size"] == completions


@pytest.mark.parametrize("file, how", [("rows.jsonl", "total"), ("rows.csv", "span")])
def test_it_takes_a_truth_as_an_object_or_as_text_and_leaves_the_prompt_as_it_is(
    tmp_path, flags, monkeypatch, file, how
):
    rows = [{"prompt": f"Give {n} as JSON.", "ground_truth": {"n": n, f"key {n}": [True]}} for n in range(20)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with (tmp_path / "rows.csv").open("w", newline="") as table:
        csv.writer(table).writerows([rows[0], *([row["prompt"], json.dumps(row["ground_truth"])] for row in rows)])

    class HalfRight(JsonFields):
        """A tiny model writes no JSON, so this scores an answer that has the prompt's number and lacks the list."""

        def __call__(self, *, prompts, ground_truth, log_metric, **_):
            texts = [f'{{"n": {prompt[0]["content"].split()[1]}}}' for prompt in prompts]
            super().__call__(completion_texts=texts, ground_truth=ground_truth, log_metric=log_metric)
            return [0.0] * len(texts)

    monkeypatch.setattr(extract, "JsonFields", HalfRight)
    extract.main([*flags[1:], "--dataset", str(tmp_path / file), "--reward_reach", how])
    after = summary_in(tmp_path)["after"]
    assert after["fields_right"] == 0.5 and len(after["samples"]) == 2
    assert after["samples"][0]["prompt"] in [[{"role": "user", "content": row["prompt"]}] for row in rows]


def test_a_bad_truth_is_named_with_its_row_before_training(tmp_path, flags, capsys):
    (tmp_path / "rows.csv").write_text(
        "prompt,ground_truth\n" + "".join(f"Row {n}.,[{n}]\n" for n in range(9)) + "Bad.,[1\n"
    )
    with pytest.raises(SystemExit):
        cli.main([*flags, "--dataset", str(tmp_path / "rows.csv")])
    assert 'row 9 of the dataset: "ground_truth" is not valid JSON' in capsys.readouterr().err
    assert not list(tmp_path.glob("out/checkpoint-*"))
