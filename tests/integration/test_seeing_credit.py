"""`check`, the report's tab for each function, and runs laid over each other."""

import json
import os
import re

import pytest

from hf_rlhf_ext import cli
from hf_rlhf_ext.reports.charts import _band
from hf_rlhf_ext.rewards import reach
from hf_rlhf_ext.scripting import check_rewards, read_report, write_report
from tests.integration.test_reach import fines
from tests.support.scripted import scripted
from tests.support.tiny import byte_tokenizer, tiny_model
from tests.support.tiny_ppo import PROMPTS, AtStep, letters, make_trainer

GROUPS = {"advantage_estimator": "grpo", "num_generations": 2}


def test_check_shows_credit_idle_groups_and_the_cheap_answers_that_win(tmp_path, capsys):
    def says_something(completion_texts):
        return [-9.0 * (not text) for text in completion_texts]

    texts, rows = ["sorry so", "so good", "sorry", "sorry"], [{"prompt": "Name rivers, sorry"}]
    check_rewards(scripted(tmp_path, texts, [reach("span")(fines), says_something], prompts=rows, **GROUPS))
    out = capsys.readouterr().out
    assert "fines: [sorry<-1>|-1] so" in out and re.search(
        r"fines: mean -0.75, from -1 to 0; reach span; took [\d.]+ s", out
    )
    assert re.search(r"empty answer +-9 +does not beat them", out) and re.search("copied out +-1 +does not beat", out)
    assert re.search(r"one word repeated +0 +BEATS them, on 8 of 8 groups: 'rivers rivers", out)

    check_rewards(scripted(tmp_path, texts, fines, prompts=rows, **GROUPS))
    assert "8 of 16 groups would teach nothing" in capsys.readouterr().out


def test_the_command_takes_ppos_flags_and_leaves_nothing_behind(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tiny_model("gpt2", byte_tokenizer()).save_pretrained("base")
    byte_tokenizer().save_pretrained("base")
    (tmp_path / "own.py").write_text("def share(completion_texts):\n    return [1 / len(x) for x in completion_texts]")
    (tmp_path / "rows.csv").write_text("prompt\nthe film\na story\nmy day\n")
    flags = (
        "--model_name_or_path base --dataset rows.csv --reward_funcs own.py:share --dense_by word --reward_reach part"
    )
    cli.main(["check", *flags.split(), "--max_completion_length", "12", "--output_dir", "base"])
    out = capsys.readouterr().out
    assert (
        "reach part" in out
        and re.search("empty answer +would stop the run: .*ZeroDivisionError", out)
        and "\x1b" not in out
    )
    assert sorted(os.listdir()) == ["base", "own.py", "rows.csv"]


def test_the_report_is_there_from_the_first_log_with_each_function_and_logged_completions_hold_spans(tmp_path):
    trainer = scripted(tmp_path, ["so sorry", "so"], [reach("span")(fines), letters], max_steps=2, log_completions=True)
    pages = []
    trainer.add_callback(AtStep(2, lambda _: pages.append((tmp_path / "report.html").read_text())))
    trainer.train()
    tabs = dict(re.findall(r"<summary>(.*?)</summary>(.*?)</details>", pages[0], re.DOTALL))
    assert tabs.keys() == {"All rewards", "fines", "letters"}
    assert "".join(re.findall(r'credit -1.00">(.)', tabs["fines"])) == "sorry"
    lines = (tmp_path / "completions/step_000001.jsonl").read_text().splitlines()
    assert [json.loads(line)["spans"] for line in lines] == [{"fines": [[3, 8, -1.0]]}, {}]


def test_the_final_page_keeps_the_last_rollout_and_shows_no_advantage_of_a_group_of_one(tmp_path):
    (trainer := make_trainer(tmp_path, num_generations_eval=1, **GROUPS)).train()
    write_report(trainer, before=trainer.sample(PROMPTS, reference=True), after=trainer.sample(PROMPTS))
    assert list(read_report(tmp_path).samples) == ["Before", "After", "The latest rollout"]
    table = (tmp_path / "report.html").read_text().partition("All rewards")[2]
    cells = re.findall(r"<td>(.*?)</td>", table, re.DOTALL)
    assert not any("advantage" in cell for cell in cells[0::3] + cells[1::3])
    assert any(re.search(r"advantage [-+]0\.[1-9]", cell) for cell in cells[2::3])


def test_runs_are_laid_over_each_other_and_seeds_make_a_band(tmp_path):
    runs = {"a<b>": {"seed": 1}, "b": {"seed": 2}, "c": {"seed": 1, "learning_rate": 0.02, "reward_reach": ["total"]}}
    for name, settings in runs.items():
        make_trainer(tmp_path / name, **settings).train()
    cli.main(["report", *(str(tmp_path / name) for name in runs), "--output", str(tmp_path / "all.html")])
    page = (tmp_path / "all.html").read_text()
    assert re.findall(r"<th style.*?>(.*?)</th>", page) == ["a&lt;b&gt;, b", "c"]
    differences = re.findall(r"<tr><td>(.*?)</td><td>(.*?)</td><td>(.*?)</td>", page)
    assert differences == [("learning_rate", "0.001", "0.02"), ("reach of letters", "None", "total")]
    for unit in ("episodes", "seconds"):
        (chart,) = re.findall(f'aria-label="reward by {unit}">(.*?)</svg>', page)
        assert (chart.count("<polyline"), chart.count("<polygon")) == (2, 1)


def test_a_band_runs_from_the_least_to_the_most_of_the_curves_that_go_that_far():
    found = _band([[(1, 0), (3, 4)], [(1, 2), (2, 1), (9, 1), (10, float("nan"))]])
    assert found.tolist() == [[1, 2, 3, 9], pytest.approx([1, 1.5, 2.5, 1]), [0, 1, 1, 1], [2, 2, 4, 1]]
