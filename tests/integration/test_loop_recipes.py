"""recipes/dpo.py, value_model.py and rl_math.py."""

import json

import pytest
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoModelForTokenClassification

from hf_rlhf_ext import DPOConfig, cli
from hf_rlhf_ext.scripting import parse_arguments, read_report
from recipes import dpo, rl_math, value_model
from tests.support.tiny import byte_tokenizer, tiny_model

CHECKER = """
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": len(solution_str) % 2, "target": ground_truth["target"]}

def length(completions, **columns):
    return [2.0] * len(completions)
"""
SHORT = ["--max_steps", 2, "--per_device_train_batch_size", 2, "--logging_steps", 1]
RL = {"ppo": ["--num_rollouts", 2], "grpo": ["--algorithm", "grpo", "--num_generations", 2]}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("base"), byte_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}:{{ m.content }}<eos>{% endfor %}"
    tokenizer.chat_template += "{% if add_generation_prompt %}assistant:{% endif %}"
    tiny_model("llama", tokenizer, max_position_embeddings=1024).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return ["--model_name_or_path", folder]


def summary_of(recipe, folder, *flags):
    recipe.main([str(flag) for flag in (*flags, "--output_dir", folder, "--disable_tqdm", "true")])
    return json.loads((folder / "summary.json").read_text())


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_dpo_learns_the_built_in_pairs_and_saves_a_plain_model(tmp_path, base):
    summary = summary_of(dpo, tmp_path, *base, "--learning_rate", 3e-3, "--max_steps", 12)
    assert summary["accuracy"] > 0.5 and summary["metrics"]["eval_loss"] < 0.69
    AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("name", ["sharegpt_pairs.json", "ultrafeedback_flat.jsonl", "ultrafeedback_messages.jsonl"])
def test_dpo_runs_on_real_pairs(tmp_path, base, real_data, name):
    summary = summary_of(dpo, tmp_path, *base, *SHORT, "--dataset", real_data / name, "--max_length", 128, "--use_peft")
    assert summary["metrics"]["eval_loss"] == pytest.approx(0.693, abs=0.01)


def test_value_model_finds_that_rows_have_one_value_and_merges_its_adapter(tmp_path, base):
    rows = write_rows(
        tmp_path / "rows.jsonl", [{"prompt": f"{n}", "input": f"{n}a", "value": n % 4} for n in range(20)]
    )
    summary = summary_of(
        value_model, tmp_path / "out", *base, *SHORT, "--dataset", rows, "--use_peft", "--merge_adapter"
    )
    assert "eval_accuracy" in summary["metrics"]
    assert AutoModelForSequenceClassification.from_pretrained(tmp_path / "out" / "merged").config.num_labels == 4


def test_a_bad_step_is_an_error_and_does_not_turn_the_rows_into_whole_values(tmp_path, base):
    row = {"prompt": "1", "completions": ["a", "b"], "labels": [True, False], "input": "1ab", "value": 0}
    rows = write_rows(tmp_path / "rows.jsonl", [row] * 9 + [row | {"labels": [True]}])
    with pytest.raises(ValueError, match="rows.jsonl, line 10"):
        summary_of(value_model, tmp_path / "out", *base, *SHORT, "--dataset", rows)


@pytest.mark.parametrize("algorithm", RL)
def test_a_step_model_from_processbench_drives_rl_on_verl_rows(tmp_path, base, real_data, algorithm):
    data = ["--dataset", real_data / "processbench_gsm8k.json", "--eval_share", 0.03]
    assert "eval_f1" in summary_of(value_model, tmp_path / "steps", *base, *SHORT, *data)["metrics"]
    AutoModelForTokenClassification.from_pretrained(tmp_path / "steps")

    flags = ["--dataset", real_data / "verl_gsm8k.parquet", "--step_model", tmp_path / "steps", "--eval_size", 2]
    summary = summary_of(rl_math, tmp_path / "rl", *base, *SHORT, *RL[algorithm], *flags, "--max_completion_length", 8)
    assert 0 < summary["after"]["rewards/StepModel/mean"] < 1 and summary["after"]["accuracy"] == 0


@pytest.mark.parametrize("algorithm", RL)
def test_rl_math_takes_a_reward_from_a_file_and_balances_difficulty(tmp_path, base, algorithm, caplog):
    (tmp_path / "check.py").write_text(CHECKER)
    rows = [{"prompt": f"{n}?", "ground_truth": {"target": 7}, "pass_rate": n % 2} for n in range(20)]
    flags = [*base, *SHORT, *RL[algorithm], "--dataset", write_rows(tmp_path / "rows.jsonl", rows)]
    flags += ["--max_completion_length", 4, "--difficulty_balance", "[((0, 0.5), 2)]"]
    with pytest.raises(ValueError, match="object with the keys target"):
        summary_of(rl_math, tmp_path / "none", *flags)

    verls = summary_of(rl_math, tmp_path / "verl", *flags, "--reward_funcs", f"{tmp_path}/check.py:compute_score")
    assert verls["after"]["compute_score/target"] == 7
    assert "whose pass_rate is in no range" in caplog.text
    trls = summary_of(rl_math, tmp_path / "trl", *flags, "--reward_funcs", f"{tmp_path}/check.py:length")
    assert trls["before"]["accuracy"] == 2


def test_rl_math_finds_its_algorithm_in_a_config_file_or_in_json(tmp_path, base):
    (tmp_path / "run.yaml").write_text("algorithm: grpo\nnum_generations: 2\n")
    for index, first in enumerate(
        [["--config", tmp_path / "run.yaml"], ['{"algorithm": "grpo", "num_generations": 2}']]
    ):
        assert summary_of(rl_math, tmp_path / str(index), *first, *base, *SHORT)["settings"]["num_generations"] == 2


def test_rl_math_under_grpo_keeps_a_dense_reward_on_its_own_token(tmp_path, base):
    (tmp_path / "check.py").write_text(
        "def first(completion_ids): return [[1.0] + [0.0] * len(x[1:]) for x in completion_ids]"
    )
    flags = [*base, *SHORT, *RL["grpo"], "--max_completion_length", 4, "--eval_size", 2]
    summary_of(rl_math, tmp_path / "run", *flags, "--reward_funcs", f"{tmp_path}/check.py:first")
    assert [episode.rewards[0] for episode in read_report(tmp_path / "run").samples["After"].episodes] == [1, 1]


@pytest.mark.parametrize("flags, held_out", [([], 10), (["--eval_size", "3"], 3), (["--eval_size", "50"], 10)])
def test_a_recipe_holds_out_its_share_of_the_rows_up_to_its_size(tmp_path, flags, held_out):
    script, _ = parse_arguments(dpo.Arguments, DPOConfig, ["--output_dir", str(tmp_path), *flags], name="dpo")
    parts = script.hold_out(Dataset.from_dict({"text": list(map(str, range(100)))}), seed=0)
    assert list(map(len, parts)) == [100 - held_out, held_out]


@pytest.mark.parametrize("flags", [["grpo"], ["--beta", "0.1"]])
def test_check_takes_the_flags_of_grpo(tmp_path, base, capsys, flags):
    (tmp_path / "check.py").write_text(CHECKER)
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "1?"}])
    flags += [*base, "--dataset", rows, "--reward_funcs", f"{tmp_path}/check.py:length", "--max_completion_length", 2]
    cli.main(["check", *map(str, flags)])
    assert "4 of 4 groups" in capsys.readouterr().out


@pytest.mark.slow
def test_with_no_arguments_dpo_passes_nine_in_ten_held_out_pairs(tmp_path):
    assert summary_of(dpo, tmp_path)["accuracy"] > 0.9


@pytest.mark.slow
def test_with_no_arguments_the_step_model_finds_first_errors(tmp_path):
    assert summary_of(value_model, tmp_path)["metrics"]["eval_f1"] > 0.8


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--algorithm", "grpo"]])
def test_with_no_arguments_rl_math_raises_held_out_accuracy(tmp_path, flags):
    summary = summary_of(rl_math, tmp_path, *flags)
    assert summary["after"]["accuracy"] > summary["before"]["accuracy"] + 0.4
