"""recipes/ppo.py, and rewards that are named on a command line."""

import json

import pytest
from transformers import AutoModelForSequenceClassification

from hf_rlhf_ext.scripting import load_rewards
from recipes import ppo, rl_math
from tests.integration.test_loop_recipes import base, summary_of, write_rows  # noqa: F401 (a fixture)
from tests.support.tiny import byte_tokenizer, tiny_model

REWARDS = """
def trls(prompts, completion_ids, **kw):
    return [1.0] * len(prompts)

def by_keywords(answer, level, **kw):
    return [float(x) for x in level]

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return 3.0

def verls_own(model_output, ground_truth, timeout_score=0):
    return 4.0 * (ground_truth == "7") + timeout_score

class Roles:
    def __call__(self, prompts):
        return [float(prompt[0] == {"role": "system", "content": "Be brief."}) for prompt in prompts]
"""
SHORT = ["--max_steps", 2, "--num_rollouts", 4, "--per_device_train_batch_size", 4, "--max_completion_length", 4]


@pytest.fixture
def flags(tmp_path, base):  # noqa: F811
    (tmp_path / "mine.py").write_text(REWARDS)
    rows = [{"question": f"{n}?", "answer": "7", "level": 2} for n in range(20)]
    return [*base, *SHORT, "--dataset", write_rows(tmp_path / "rows.jsonl", rows)]


def means(metrics):
    return {name.split("/")[1]: value for name, value in metrics.items() if name.startswith("rewards/")}


def test_any_number_of_rewards_in_either_style_and_a_reward_model_are_all_used(tmp_path, flags):
    judge = tiny_model("llama", byte_tokenizer(), auto=AutoModelForSequenceClassification, num_labels=1)
    judge.save_pretrained(tmp_path / "judge")
    byte_tokenizer().save_pretrained(tmp_path / "judge")
    mine = tmp_path / "mine.py"
    flags += ["--reward_funcs", f"{mine}:trls", f"{mine}:by_keywords", "--reward_funcs", mine, f"{mine}:verls_own"]
    flags += ["--reward_model_name_or_path", tmp_path / "judge", "--reward_weights", 1, 1, 1, 2, 0]
    flags += ["--value_model_name_or_path", tmp_path / "judge", "--ref_model_name_or_path", flags[1]]
    summary = summary_of(ppo, tmp_path / "run", *flags)
    for metrics in (summary["before"], summary["after"]):
        assert means(metrics) | {"judge": 0} == {
            "trls": 1,
            "by_keywords": 2,
            "compute_score": 3,
            "verls_own": 4,
            "judge": 0,
        }
        assert metrics["reward"] == 14 and len(metrics["samples"]) == 2
    assert (tmp_path / "run/value_model").is_dir() and (tmp_path / "run/report.html").is_file()


def test_a_system_prompt_goes_before_each_prompt_without_one_also_in_the_evaluation_set(tmp_path, flags, capsys):
    own = [{"role": "system", "content": "Sing."}, {"role": "user", "content": "b"}]
    held_out = write_rows(tmp_path / "eval.jsonl", [{"prompt": "a"}, {"prompt": own}])
    flags += ["--reward_funcs", f"{tmp_path}/mine.py:Roles", "--system_prompt", "Be brief.", "--eval_dataset", held_out]
    summary = summary_of(ppo, tmp_path / "run", *flags, "--save_steps", 2, "--logging_steps", 2)
    prompts = [[turn["content"] for turn in sample["prompt"]] for sample in summary["after"]["samples"]]
    assert prompts == [["Be brief.", "a"], ["Sing.", "b"]]
    assert "1 of 2 prompts keep a system message of their own" in capsys.readouterr().err
    assert json.loads((tmp_path / "run/checkpoint-2/trainer_state.json").read_text())["log_history"][0]["reward"] == 1


def test_a_flag_replaces_the_rewards_of_a_config_file(tmp_path, flags):
    (tmp_path / "run.yaml").write_text(f"reward_funcs: [{tmp_path}/mine.py:trls]\nchat_template_kwargs: {{a: 1}}")
    flags += ["--config", tmp_path / "run.yaml"]
    assert means(summary_of(ppo, tmp_path / "a", *flags)["after"]) == {"trls": 1}
    flags += ["--reward_funcs", "MathAnswer", "--chat_template_kwargs", '{"b": 2}']
    summary = summary_of(ppo, tmp_path / "b", *flags)
    assert means(summary["after"]).keys() == {"MathAnswer"} and summary["settings"]["chat_template_kwargs"] == {"b": 2}


def test_rl_math_uses_each_reward_func_that_is_given(tmp_path, flags):
    flags += ["--reward_funcs", f"{tmp_path}/mine.py:trls", "--reward_funcs", f"{tmp_path}/mine.py:verls_own"]
    after = summary_of(rl_math, tmp_path / "run", *flags)["after"]
    assert means(after) == {"trls": 1, "verls_own": 4} and after["accuracy"] == 1


def test_data_without_a_reward_is_refused(tmp_path, flags):
    with pytest.raises(ValueError, match="Name a reward"):
        summary_of(ppo, tmp_path / "run", *flags)


def test_a_reward_can_come_from_a_module():
    assert load_rewards(["trl.rewards:think_format_reward"])[0].__name__ == "think_format_reward"


@pytest.mark.parametrize(
    "place, named",
    [
        ("nowhere.py:f", "no file nowhere.py"),
        (f"{__file__}:absent", "has no function absent"),
        ("MathAnswers", "Cannot load the reward 'MathAnswers'"),
        ("StepModel", "StepModel is missing a required argument: 'model'"),
    ],
)
def test_a_reward_that_cannot_be_loaded_is_named(place, named):
    with pytest.raises(ValueError, match=named):
        load_rewards([place])


def test_the_examples_reward_pays_only_a_finished_completion_that_ends_on_the_sum():
    texts = ["63 + 52 = 115.", "What is 63 + 52?", "115, or 116", "It is 115.5", "-115", "63 + 52 = 115"]
    assert ppo.right_sum(texts, ["115"] * 6, [True] * 5 + [False]) == [1, 0, 0, 0, 0, 0]


@pytest.mark.slow
def test_with_no_arguments_held_out_sums_get_better(tmp_path):
    summary = summary_of(ppo, tmp_path)
    assert summary["after"]["reward"] > summary["before"]["reward"] + 0.25


def test_lora_task_type_says_that_it_has_no_effect(caplog):
    ppo.Arguments()
    assert not caplog.text
    ppo.Arguments(lora_task_type="SEQ_CLS")
    assert "lora_task_type has no effect" in caplog.text
