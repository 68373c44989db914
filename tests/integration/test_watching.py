import json
import re
import shutil
import sys
from types import SimpleNamespace

import pytest

from hf_rlhf_ext import GRPOConfig, GRPOTrainer, __version__, cli
from hf_rlhf_ext.reports.page import changes, warnings_of
from hf_rlhf_ext.rollout import Evaluation
from hf_rlhf_ext.scripting import read_report, write_report
from tests.support.launching import ROOT
from tests.support.tiny import byte_tokenizer, tiny_model
from tests.support.tiny_ppo import PROMPTS, AtStep, letters, logged, make_trainer

MARKUP = [{"prompt": "<script>\x1b[2J", "topic": 3}]


def test_log_completions_prints_some_and_saves_each_with_its_rewards(tmp_path, capsys):
    rewards = [letters, lambda topic: topic]
    trainer = make_trainer(
        tmp_path, reward=rewards, prompts=MARKUP, reward_weights=[1, 10], log_completions=True, logging_steps=4
    )
    trainer.train()
    lines = [json.loads(line) for line in (tmp_path / "completions/step_000008.jsonl").read_text().splitlines()]
    assert len(lines) == 8 and sum(line["reward"] for line in lines) / 8 == logged(trainer, "reward")[-1]
    for line in lines:
        assert line["rewards"] == {"letters": letters([line["completion"]])[0], "<lambda>": 3}
    shown = capsys.readouterr().out
    assert repr(lines[0]["completion"]) in shown and "\x1b" not in shown


def test_the_page_is_rewritten_at_each_save_and_can_be_made_again(tmp_path):
    pages = []
    look = [AtStep(step, lambda _: pages.append((tmp_path / "report.html").read_text())) for step in (3, 7)]
    trainer = make_trainer(tmp_path, prompts=MARKUP, save_strategy="steps", save_steps=2, trainer={"callbacks": look})
    trainer.train()
    assert "in 2 steps" in pages[0] and "in 6 steps" in pages[1] and "<script>" not in pages[1]
    for name in ("kl", "entropy", "clip_fraction", "value_loss", "explained_variance", "grad_norm", "mean_length"):
        assert f"{name} <b " in pages[1]
    assert "of the completions are cut off" in pages[1] and "&lt;script&gt;" in pages[1]
    cli.main(["report", str(tmp_path / "checkpoint-6")])
    assert (tmp_path / "checkpoint-6/report.html").read_text() == pages[1]

    report = write_report(trainer, before=trainer.sample(PROMPTS, reference=True), after=trainer.sample(PROMPTS))
    assert read_report(tmp_path)._repr_html_() == report._repr_html_()
    assert report._repr_html_().count("<") == 2 and "Before" in report._repr_html_()


def test_a_checkpoint_of_format_1_gives_its_curves_and_another_folder_an_error(tmp_path):
    state = next((ROOT / "tests/saved/format_1").rglob("ppo_state.json"))
    cli.main(["report", str(folder := shutil.copytree(state.parent, tmp_path / "old"))])
    assert "<polyline" in (folder / "report.html").read_text()
    with pytest.raises(ValueError, match="no checkpoint of an RL run"):
        read_report(tmp_path)


@pytest.mark.parametrize(
    "name, values",
    [
        (None, [0]),
        ("frac_reward_zero_std", [0.9] * 12),
        ("completions/clipped_ratio", [0] * 8 + [0.7] * 4),
        ("entropy", [2] * 8 + [0.1] * 4),
        ("eval_reward", [0.1] * 12),
    ],
)
def test_each_waste_gets_its_warning_and_a_sound_run_none(name, values):
    history = [
        {"reward": step / 12, "eval_reward": step / 13, "reward_std": 0.4, "entropy": 2 - step / 12}
        | {"frac_reward_zero_std": 0.3, "completions/clipped_ratio": 0.1}
        for step in range(12)
    ]
    for entry, value in zip(history, values, strict=False):
        entry[name] = value
    assert list(warnings_of(history)) == ([name] if name else [])


def test_logged_completions_go_to_a_trackers_table(tmp_path, monkeypatch):
    tables = []
    monkeypatch.setitem(sys.modules, "trackio", SimpleNamespace(Table=lambda dataframe: dataframe, log=tables.append))
    (trainer := make_trainer(tmp_path, max_steps=1, log_completions=True)).args.report_to = ["trackio"]
    trainer.train()
    table = tables[0]["completions"]
    assert list(table["letters"]) == letters(table["completion"]) and len(table) == 8 and set(table["step"]) == {1}


def test_the_comparison_of_before_and_after_leaves_out_the_trainers_bookkeeping():
    names = ["num_tokens", "loss", "clip_ratio/low_mean", "frac_reward_zero_std", "rewards/mine/mean", "reward", "mine"]
    before, after = (Evaluation(dict.fromkeys(names, value), []) for value in (1.0, 2.0))
    assert changes(before, after) == [("mine", 1.0, 2.0), ("reward", 1.0, 2.0), ("rewards/mine/mean", 1.0, 2.0)]


def test_the_report_of_a_grpo_run_charts_the_rewards_own_metric_and_then_the_reward(tmp_path):
    def brevity(completion_texts, log_metric, **columns):
        log_metric("mine", 1.0)
        return [-len(text) for text in completion_texts]

    args = GRPOConfig(tmp_path, max_steps=2, logging_steps=1, max_completion_length=4, save_strategy="no")
    tokenizer = byte_tokenizer()
    GRPOTrainer(tiny_model("gpt2", tokenizer), brevity, args, [{"prompt": "ab"}], processing_class=tokenizer).train()
    charts = re.findall(r'aria-label="(\S+) by episodes"', (tmp_path / "report.html").read_text())
    assert charts[:2] == ["mine", "reward"]
    assert not [name for name in charts if name.startswith(("clip_ratio/", "rewards/"))]


def test_the_command_prints_its_version(capsys):
    with pytest.raises(SystemExit):
        cli.main(["--version"])
    assert capsys.readouterr().out == f"hf-rlhf-ext {__version__}\n"
