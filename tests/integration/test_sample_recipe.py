"""A tiny model that counts on in three steps, and slips now and then."""

import json
import random
import subprocess
import sys
from collections import Counter
from statistics import fmean

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from hf_rlhf_ext import SFTCollator, balance_difficulty, cli, load_rows
from hf_rlhf_ext.rl.prompts import PromptEncoder
from hf_rlhf_ext.scripting.best_of_n import rows_of
from recipes import sample
from tests.support.tiny import byte_tokenizer, tiny_model

STARTS = range(1, 5)


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    folder, tokenizer, rng = tmp_path_factory.mktemp("counter"), byte_tokenizer(), random.Random(0)
    model, rows = tiny_model("llama", tokenizer), []
    for start in [*STARTS] * 32:
        one = start + rng.choice([1, 1, 1, 2])
        two = one + rng.choice([1, 1, 1, 2])
        rows.append({"prompt": f"From {start}:", "completion": f"{one};{two};#### {two + 1}"})
    batch, optimizer = SFTCollator(tokenizer)(rows), torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(120):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "gold.csv").write_text("prompt,ground_truth\n" + "".join(f"From {n}:,{n + 3}\n" for n in STARTS))
    (folder / "bare.csv").write_text("prompt\n" + "".join(f"From {n}:\n" for n in STARTS))
    return folder


def run(counter, folder, *more, data="gold.csv"):
    flags = f"--model_name_or_path {counter} --dataset {counter / data} --output_dir {folder} --num_generations 16"
    sample.main([*f"{flags} --max_completion_length 14 --num_rollouts 16".split(), *more])
    return json.loads((folder / "summary.json").read_text())


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def is_right(prompt, text):
    return text.endswith(f"#### {int(prompt[5]) + 3}")


def test_the_figures_and_the_files_follow_from_the_samples(counter, tmp_path):
    metrics, lines = run(counter, tmp_path)["metrics"], lines_of(tmp_path / "samples.jsonl")
    rights = [is_right(line["prompt"], line["completion"]) for line in lines]
    groups = [rights[start : start + 16] for start in range(0, 64, 16)]
    assert len(lines) == 64 and [line["right"] for line in lines] == rights and 0.3 < fmean(rights) < 0.8
    twos = [one or other for group in groups for i, one in enumerate(group) for other in group[:i]]
    assert (metrics["pass@1"], metrics["pass@2"], metrics["pass@16"]) == pytest.approx((fmean(rights), fmean(twos), 1))
    assert metrics["greedy_accuracy"] == 1 and metrics["majority_accuracy"] > metrics["pass@1"]

    for pair in load_rows(tmp_path / "pairs.jsonl", kind="preference"):
        assert is_right(pair["prompt"], pair["chosen"]) and not is_right(pair["prompt"], pair["rejected"])
    assert [is_right(x["prompt"], x["completion"]) for x in load_rows(tmp_path / "best.jsonl", kind="sft")] == [
        True
    ] * 4
    prompts = load_rows(tmp_path / "prompts.jsonl", kind="prompt")
    assert list(prompts["pass_rate"]) == list(map(fmean, groups))
    assert len(balance_difficulty(prompts, [((0, 1), 2)])) == 8


def compute_score(data_source, solution_str, ground_truth):
    return ground_truth and float(solution_str.endswith(f"#### {ground_truth}"))


@pytest.mark.parametrize("reward", ["MathAnswer", f"{__name__}:compute_score"])
def test_with_no_gold_answers_the_majoritys_stands_in_and_no_accuracy_is_claimed(counter, tmp_path, reward):
    assert "pass@1" not in run(counter, tmp_path, "--reward_funcs", reward, data="bare.csv")["metrics"]
    lines, prompts = lines_of(tmp_path / "samples.jsonl"), lines_of(tmp_path / "prompts.jsonl")
    assert len(prompts) >= 3
    for row in prompts:
        ((answer, votes),) = Counter(x["completion"][-1] for x in lines if x["prompt"] == row["prompt"]).most_common(1)
        assert (row["ground_truth"], row["pass_rate"], row["by_majority"]) == (answer, votes / 16, True)


def test_reasoning_that_was_parsed_stays_apart_in_the_training_data():
    messages = [{"role": "assistant", "thinking": "Two twos.", "content": "4"}]
    line = {"completion": "analysisTwo twos.final4", "messages": messages, "reward": 1, "finished": True, "right": True}
    made = dict(
        rows_of(
            {"prompt": [{"role": "user", "content": "2+2?"}]},
            [line],
            Counter(),
            PromptEncoder(byte_tokenizer(), None, {}),
        )
    )
    assert made["best"]["completion"] == messages


def test_a_step_is_labelled_wrong_from_the_first_slip_on(counter, tmp_path):
    run(counter, tmp_path, "--step_continuations", "12", "--step_separator", ";")
    rows = load_rows(tmp_path / "steps.jsonl", kind="stepwise")
    sound = [row for row in rows if len(row["completions"]) == 3]
    assert len(sound) > 10 and any(row["labels"] == [True, False, False] for row in sound)
    agreed = [
        label == (text[-1] == str(int(row["prompt"][5]) + step))
        for row in sound
        for step, text, label in zip((1, 2, 3), row["completions"], row["labels"], strict=True)
    ]
    assert fmean(agreed) > 0.85  # now and then a second slip undoes the first


def test_a_run_cut_off_in_the_middle_of_a_line_resumes_to_the_same_files(counter, tmp_path):
    run(counter, tmp_path)
    whole = {path.name: path.read_bytes() for path in tmp_path.glob("*.jsonl")}
    (tmp_path / "summary.json").unlink()
    (tmp_path / "samples.jsonl").write_bytes(whole["samples.jsonl"][: len(whole["samples.jsonl"]) * 3 // 5])
    with pytest.raises(FileExistsError, match="resume_from_checkpoint"):
        run(counter, tmp_path)
    with pytest.raises(ValueError, match="temperature was 1.0 and is 0.5"):
        run(counter, tmp_path, "--resume_from_checkpoint", "true", "--temperature", "0.5")
    run(counter, tmp_path, "--resume_from_checkpoint", "true")
    assert {path.name: path.read_bytes() for path in tmp_path.glob("*.jsonl")} == whole


def test_the_manuals_loop_of_sample_dpo_and_sample_raises_the_accuracy(counter, tmp_path):
    before = run(counter, tmp_path / "first")["metrics"]["pass@1"]
    flags = f"--model_name_or_path {counter} --dataset {tmp_path}/first/pairs.jsonl --output_dir {tmp_path}/dpo"
    cli.main(["dpo", *flags.split(), *["--eval_share", "0", "--max_steps", "6", "--learning_rate", "5e-4"]])
    assert run(counter, tmp_path / "again", "--model_name_or_path", f"{tmp_path}/dpo")["metrics"]["pass@1"] > before


REWARD_FILE = """
import re
BONUS = {bonus}
API_KEY = "{key}"
def digits(text):
    return len(re.findall(r"\\d", text)) * {scale}
class Score:
    def __init__(self):
        self.offset = {offset}
        self.api_key = API_KEY
    def __call__(self, completions, **_):  # {comment}
        return [digits(text) + BONUS + self.offset for text in completions]
"""
FIRST_REWARD = {"bonus": 0, "scale": 1, "offset": 0, "key": "one", "comment": ""}


@pytest.mark.parametrize("change", ["bonus", "scale", "offset", "--dense_by", "weights"])
def test_resuming_is_refused_once_a_reward_has_changed_under_the_same_name(counter, tmp_path, change):
    def save_reward_model(seed):
        scorer = tiny_model("gpt2", byte_tokenizer(), auto=AutoModelForSequenceClassification, num_labels=1, seed=seed)
        scorer.save_pretrained(tmp_path / "scorer")
        byte_tokenizer().save_pretrained(tmp_path / "scorer")

    def sample(*flags, **reward):
        (tmp_path / "score.py").write_text(REWARD_FILE.format_map(FIRST_REWARD | reward))
        rewards = ["--reward_funcs", f"{tmp_path}/score.py:Score", "--reward_model_name_or_path", f"{tmp_path}/scorer"]
        (tmp_path / "run/summary.json").unlink(missing_ok=True)
        run(counter, tmp_path / "run", *rewards, "--resume_from_checkpoint", "true", "--num_generations", "2", *flags)

    save_reward_model(seed=0)
    sample()
    sample(key="rotated", comment="a remark")
    if change == "weights":
        save_reward_model(seed=1)
    with pytest.raises(ValueError, match="reward 2, scorer, have changed" if change == "weights" else "reward.*Score"):
        sample(*["--dense_by", "word", "none"] * (change == "--dense_by"), **{change: 2})


def unscored_if_odd(completions, **_):
    return [None if len(text) % 2 else 1.0 for text in completions]


def never_scored(completions, **_):
    return [None] * len(completions)


def test_an_unscored_sample_is_not_a_wrong_one_and_a_run_with_no_score_fails(counter, tmp_path):
    flags = ["--temperature", "3", "--reward_funcs"]
    metrics = run(counter, tmp_path / "some", *flags, f"{__name__}:unscored_if_odd")["metrics"]
    assert {line["right"] for line in lines_of(tmp_path / "some/samples.jsonl")} == {None, True}
    assert metrics["pass@1"] == metrics["majority_accuracy"] == 1
    with pytest.raises(ValueError, match="No completion was scored"):
        run(counter, tmp_path / "none", *flags, f"{__name__}:never_scored")


def test_the_default_reward_has_the_same_fingerprint_in_the_process_that_would_resume(counter, tmp_path):
    run(counter, tmp_path, "--num_generations", "2")
    code = "from hf_rlhf_ext.scripting import fingerprints, load_rewards"
    code += "; print(fingerprints.fingerprint(load_rewards(['MathAnswer'])[0]))"
    elsewhere = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.strip()
    saved = json.loads((tmp_path / "sample_settings.json").read_text())["fingerprints"]
    assert saved == {"reward 1, MathAnswer": elsewhere}
