import json

import pytest

from hf_rlhf_ext import cli
from recipes import instructions


@pytest.fixture
def flags(tiny_chat_flags):
    return ["instructions", *tiny_chat_flags, "--max_steps", "4", "--max_completion_length", "4"]


def test_it_runs_on_its_own_prompts(tmp_path, flags):
    cli.main(flags)
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert 0 < summary["after"]["rules_kept"] < 1 and abs(summary["before"]["kl"]) < 1e-6 < abs(summary["after"]["kl"])


def test_it_takes_ifevals_rows_and_refuses_an_unknown_rule_before_training(tmp_path, flags):
    def run(rows):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        cli.main([*flags, "--dataset", str(tmp_path / "rows.jsonl")])

    rows = [row | {"key": 1, "prompt": row["prompt"][0]["content"]} for row in map(instructions.own_row, range(20))]
    with pytest.raises(SystemExit):
        run([*rows, {"key": 2, "prompt": "Rhyme.", "instruction_id_list": ["poem:rhyme"], "kwargs": [{}]}])
    assert not list(tmp_path.glob("out/checkpoint-*"))
    run(rows)
    assert len(json.loads((tmp_path / "out/summary.json").read_text())["after"]["samples"]) == 2
