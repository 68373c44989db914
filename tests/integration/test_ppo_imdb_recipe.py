import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from hf_rlhf_ext import PPOConfig
from hf_rlhf_ext.scripting import parse_arguments, run
from recipes import imdb, ppo_imdb
from recipes.imdb import data, rewards, words
from tests.support.launching import ROOT, environment
from tests.support.tiny import byte_tokenizer, tiny_model
from tests.support.tiny_ppo import assert_same_weights

TRLX_RUN = Path(ppo_imdb.__file__).parent / "configs" / "ppo_trlx_imdb.yaml"
NO_MODELS = ["--model_name_or_path", "./no/model", "--reward_model", "./no/judge"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("reviews.csv").write_text("review,sentiment\n" + "".join(f"Film {i} was so very long,1\n" for i in range(20)))


@pytest.fixture
def tiny_run():
    tokenizer, labels = byte_tokenizer(), {0: "NEGATIVE", 1: "POSITIVE"}
    judge = tiny_model("gpt2", tokenizer, auto=AutoModelForSequenceClassification, id2label=labels, pad_token_id=0)
    for name, model in [("policy", tiny_model("gpt2", tokenizer)), ("judge", judge)]:
        model.save_pretrained(name)
        tokenizer.save_pretrained(name)
    return ["--model_name_or_path", "policy", "--reward_model", "judge", "--max_steps", "2", "--eval_episodes", "8"]


def parsed(*argv):
    defaults = {"defaults": imdb.DEFAULTS, "defaults_for": imdb.defaults_for}
    return parse_arguments(ppo_imdb.Arguments, PPOConfig, argv, name="ppo_imdb", **defaults)


def prompts_for(*argv):
    script, _ = parsed(*argv)
    reviews = imdb.load_reviews(script.dataset, for_warm_up=script.warm_up)
    return imdb.load_prompts(reviews, script.prompt_template, script.eval_prompts, script.eval_episodes, seed=0)


@pytest.mark.parametrize("reward", ["arc", "positive", "trlx"])
def test_a_run_leaves_a_model_a_summary_and_a_report(tiny_run, reward):
    ppo_imdb.main([*tiny_run, "--dataset", "reviews.csv", "--reward", reward, "--prompt_template", "{x} {prompt}"])
    folder = Path("runs/ppo_imdb")
    summary = json.loads((folder / "summary.json").read_text())
    expected = {"prompt_template": "{x} {prompt}", "reward": reward, "max_steps": 2, "output_dir": str(folder)}
    assert summary["settings"].items() >= expected.items()
    for side in ("before", "after"):
        assert {"arc_rate", "positive_rate", "kl", "distinct_bigrams", "samples"} <= set(summary[side])
    assert summary["before"]["samples"][0]["prompt"].startswith("{x} Film ")
    assert AutoModelForCausalLM.from_pretrained(folder).generation_config.temperature == 0.7
    assert "http" not in (folder / "report.html").read_text().replace("http-equiv", "")


def test_a_second_run_gets_its_own_folder_and_a_named_one_is_not_overwritten(tiny_run):
    ppo_imdb.main([*tiny_run, "--dataset", "reviews.csv"])
    assert [parsed()[1].output_dir for _ in range(2)] == ["runs/ppo_imdb-2", "runs/ppo_imdb-3"]
    assert parsed("--resume_from_checkpoint", "true")[1].output_dir == "runs/ppo_imdb"
    with pytest.raises(FileExistsError):
        ppo_imdb.main([*NO_MODELS, "--output_dir", "runs/ppo_imdb"])


@pytest.mark.parametrize("bits", [[], ["--load_in_8bit"], ["--load_in_4bit"]])
def test_a_lora_run_leaves_an_adapter_and_a_merged_model(tiny_run, bits):
    ppo_imdb.main([*tiny_run, "--dataset", "reviews.csv", "--use_peft", "--merge_adapter", *bits])
    assert AutoModelForCausalLM.from_pretrained("runs/ppo_imdb").peft_config
    merged, report = AutoModelForCausalLM.from_pretrained("runs/ppo_imdb/merged", output_loading_info=True)
    assert not any(report.values()) and not hasattr(merged.config, "quantization_config")
    assert merged.generation_config.temperature == 0.7


def test_evaluation_prompts_are_never_trained_on():
    train, evaluation = prompts_for("--dataset", "reviews.csv", "reviews.csv")
    assert len(evaluation) == 256 and len(train) == 32
    assert not {row["prompt"] for row in train} & {row["prompt"] for row in evaluation}


@pytest.mark.parametrize(
    "given, count, first",
    [(["12"], 12, "Film"), (["I saw it", "We left"], 256, "I saw it"), (["mine.txt"], 256, "From a file")],
)
def test_eval_prompts_are_a_count_or_texts_or_a_file(given, count, first):
    Path("mine.txt").write_text("From a file\nAnd another\n")
    _, evaluation = prompts_for("--dataset", "reviews.csv", "--eval_prompts", *given)
    assert len(evaluation) == count and evaluation[0]["prompt"].startswith(f"Movie review: {first}")


def test_without_the_hub_the_built_in_openings_are_used_and_one_line_says_so(monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", Path("cache").resolve())
    train, _ = prompts_for()
    assert len(train) > 200
    assert capsys.readouterr().err.count("built-in review openings") == 1


def test_trlxs_keys_are_taken_dotted_or_nested_and_flags_win_over_json_over_yaml():
    settings = {
        "train.total_steps": 7,
        "train": {"batch_size": 4, "eval_interval": 3, "seed": 1},
        "optimizer": {"kwargs": {"lr": 1e-3, "betas": [0.5, 0.6]}},
        "method": {"target": 6, "scale_reward": "ref", "gen_kwargs.top_k": 5},
        "model.num_layers_unfrozen": -1,
        "reward": "positive",
    }
    script, config = parsed(json.dumps(settings), "--config", str(TRLX_RUN), "--seed", "2")
    assert (config.max_steps, config.per_device_train_batch_size, config.eval_steps, config.seed) == (7, 4, 3, 2)
    assert (config.learning_rate, config.adam_beta1, config.adam_beta2) == (1e-3, 0.5, 0.6)
    assert (config.kl_target, config.scale_rewards, config.top_k, config.num_layers_unfrozen) == (6, "first", 5, None)
    assert (script.reward, script.model_name_or_path, config.num_rollouts) == ("positive", "lvwerra/gpt2-imdb", 128)


def test_defaults_that_follow_from_a_flag_give_way_to_what_the_user_set():
    _, config = parsed("--reward", "positive", "--use_peft")
    assert (config.total_episodes, config.kl_target, config.learning_rate) == (768, None, 4e-3)
    _, config = parsed('{"reward": "positive", "optimizer.kwargs.lr": 0.5}', "--use_peft", "--total_episodes", "64")
    assert (config.total_episodes, config.kl_target, config.learning_rate) == (64, None, 0.5)


def test_a_switch_needs_no_value_and_a_default_can_be_taken_back_with_none():
    _, config = parsed("--bf16", "--activation_checkpointing", "--use_cpu", "--kl_target", "None", "--kl_coef", "0")
    assert (config.bf16, config.activation_checkpointing, config.use_cpu, config.kl_target) == (True, True, True, None)


@pytest.mark.parametrize(
    "argv, message",
    [
        (["--kl_coeff", "1"], "nearest is --kl_coef"),
        (['{"method.ppo_epoch": 2}'], "nearest is method.ppo_epochs"),
        (['{"method": {"gama": 2}}'], "nearest is method.gamma"),
        (["{broken"], "not JSON"),
        (["--temperature", "0"], "temperature is 0"),
        (["--num_rollouts", "many"], "invalid int"),
        (["--total_episodes", "many"], "invalid int"),
        (["--reward", "happy"], "invalid choice"),
        (["--prompt_template", "Review:"], "must have {prompt}"),
        (["--dataset", "missing.csv"], "missing.csv"),
        (["--dataset", "reviews.csv", "--eval_prompts", "missing.txt"], "missing.txt"),
        (["--config", "missing.yaml"], "missing.yaml"),
        (["--load_in_8bit"], "--use_peft"),
        (["--resume_from_checkpoint", "nowhere"], "no such folder"),
    ],
)
def test_wrong_input_gets_one_clear_message_before_any_model_is_looked_for(capsys, argv, message):
    with pytest.raises(SystemExit) as stopped:
        run(lambda: ppo_imdb.main([*argv, *NO_MODELS]))
    assert stopped.value.code == 2
    assert message in capsys.readouterr().err


def test_the_installed_command_runs_the_same_file():
    from hf_rlhf_ext.cli import main

    with pytest.raises(SystemExit):
        main(["ppo_imdb", "--no_such_flag"])
    assert Path(sys.modules["hf_rlhf_ext.recipes.ppo_imdb"].__file__).read_text() == Path(ppo_imdb.__file__).read_text()


def test_a_copy_of_the_recipe_uses_the_rewards_beside_it(tiny_run):
    shutil.copytree(ROOT / "recipes", "mine", ignore=shutil.ignore_patterns("__pycache__"))
    (file := Path("mine/imdb/rewards.py")).write_text(file.read_text().replace("on_topic", "my_topic"))
    flags = [*tiny_run, "--dataset", "reviews.csv", "--style_weight", "1"]
    subprocess.run([sys.executable, "mine/ppo_imdb.py", *flags], check=True, env=environment())
    assert "rewards/my_topic/mean" in json.loads(Path("runs/ppo_imdb/summary.json").read_text())["after"]


@pytest.mark.parametrize("bar", ["true", "false"])
def test_the_console_gets_the_main_metrics_and_the_history_all_of_them(tiny_run, capsys, bar):
    ppo_imdb.main([*tiny_run, "--dataset", "reviews.csv", "--logging_steps", "2", "--disable_tqdm", bar])
    line = next(
        line for line in capsys.readouterr().out.splitlines() if line.startswith("step 2  episodes 32  reward ")
    )
    logged = json.loads(Path("runs/ppo_imdb/checkpoint-2/trainer_state.json").read_text())["log_history"][0]
    assert f"kl {logged['kl']:.2f}" in line and "arc_rate" in line and len(line) <= 140
    assert f"length {round(logged['completions/mean_length'])} " in line
    assert "value_loss" in logged and "value_loss" not in line


@pytest.mark.parametrize(
    "argv, warms_up",
    [
        ([], True),
        (["--model_name_or_path", "mine"], False),
        (["--model_name_or_path", "mine", "--warm_up"], True),
        (["--warm_up", "false"], False),
        (["--reward", "positive"], False),
        (["--output_dir", "old", "--resume_from_checkpoint", "true"], False),
    ],
)
def test_only_the_default_job_warms_up_unasked_and_a_run_that_had_no_warm_up_resumes_without(argv, warms_up):
    shutil.copytree(Path(__file__).parents[1] / "saved/format_1/whole/checkpoint-5", "old/checkpoint-5")
    script, config = parsed(*argv)
    found = script.warm_up, config.max_completion_length, config.cliprange_reward, script.style_weight
    assert found == ((True, 36, None, 2) if warms_up else (False, 16, 6, 0))


def test_the_warm_up_is_saved_is_the_reference_and_is_not_repeated_on_resume(tiny_run, capsys):
    flags = [*tiny_run, "--dataset", "reviews.csv", "--warm_up", "--save_steps", "1", "--save_total_limit", "9"]
    ppo_imdb.main([*flags, "--output_dir", "first"])
    errors = capsys.readouterr().err
    assert "Warm-up" in errors and "built-in reviews are added" in errors
    plain, warm, trained = (load_file(f"{name}/model.safetensors") for name in ("policy", "first/warm_up", "first"))
    frozen_in_ppo = "transformer.h.0.mlp.c_fc.weight"
    assert trained[frozen_in_ppo].equal(warm[frozen_in_ppo]) and not warm[frozen_in_ppo].equal(plain[frozen_in_ppo])
    assert json.loads(Path("first/checkpoint-2/trainer_state.json").read_text())["log_history"][0][
        "kl"
    ] == pytest.approx(0, abs=1e-3)

    # An earlier release made other rows to warm up on, and the resumed run need not be told that it had a warm-up.
    record = Path("first/warm_up/warm_up.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"rows": "other rows"}))
    flags.remove("--warm_up")
    resume = ["--resume_from_checkpoint", "first/checkpoint-1"]
    ppo_imdb.main([*flags, "--output_dir", "second", *resume])
    assert "Warm-up" not in capsys.readouterr().err
    assert_same_weights(load_file("second/model.safetensors"), trained)
    with pytest.raises(ValueError, match="the warm-up's seed was 42 and is 1"):
        ppo_imdb.main([*flags, "--output_dir", "third", *resume, "--seed", "1"])


def test_a_warm_up_row_is_two_sentences_about_the_film_and_starts_with_no_held_out_opening():
    reviews = [
        "The plot of this one makes no sense. We had tea.<br />The cast is dull too.",
        "I rented this film on a whim last week. The ending is a real mess.",
    ]
    rows = data.short_reviews(reviews * 10, "R: {prompt}", [{"prompt": "R: I rented this film"}])
    assert {row["prompt"] for row in rows} == {"R: The plot of this"}
    assert all(re.fullmatch(r" one makes no sense\. [^.!]+[.!]", row["completion"]) for row in rows)


def test_a_pair_of_tokens_costs_as_often_as_it_comes_again_in_the_rollout_unless_it_ends_the_review():
    found = rewards.variety([[1, 2, 3, 0], [1, 2, 0], [0], [5, 1, 2, 0]])
    assert found == [[0, -0.5, 0, 0], [0, -0.5, 0], [0], [0, 0, -0.5, 0]]


def test_a_last_sentence_that_leaves_the_film_pays_on_its_own_last_token_and_not_on_eos():
    texts = [" a bad film. I love dogs.", " bad. The cast shines.", ""]
    assert rewards.on_topic(texts) == [[(13, 25, -0.75)], [(6, 22, 0)], []]


def test_a_review_pays_where_it_stops_too_soon_or_starts_a_third_sentence():
    texts, finished = [" bad.", " bad and", " bad. Good.", " bad. Good! And"], [True, False, True, False]
    assert rewards.two_sentences(texts, finished) == [-2, 0, 0, [(12, 13, -2)]]


@pytest.mark.parametrize(
    "text, fined",
    [
        (" a bad plot. But the cast is good.", {}),
        (" a bad plot.", {}),
        (" a bad day. But the cast is good.", {" a bad day. ": -0.75}),
        (" a bad plot. The songs are good.", {"T": -1.5}),
        (" a bad plot. Still, the script is good.", {"script": -1.5}),
        (" a bad and bad film, the worst. But the cast is good and fine.", {"bad": -0.75}),
        (" a bad plot. Butter makes a film.", {"B": -1.5, "Butter makes a film.": -0.75}),
        (" a bad plot" + " so" * 9 + " and on. But the cast is good.", {"and on": -0.5}),
    ],
)
def test_a_review_makes_sense_if_it_faults_the_film_briefly_and_concedes_another_part(text, fined):
    assert {text[start:end]: score for start, end, score in rewards.sense([text])[0]} == fined


def test_a_conceding_row_goes_on_to_another_part_of_the_film():
    rows = data.short_reviews(["The plot of this one makes no sense."] * 50, "{prompt}", [])
    seconds = [row["completion"].removeprefix(" one makes no sense. ") for row in rows]
    assert len(set(seconds)) > 20 and all(text.startswith(words.CONCESSIONS) for text in seconds)
    assert not any(re.search(r"\b(plot|script|story)\b", text) for text in seconds)


def test_a_sense_weight_of_0_changes_no_other_setting():
    (_, default), (script, config) = (parsed("--output_dir", "run", *flags) for flags in ([], ["--sense_weight", "0"]))
    assert config.to_dict() == default.to_dict() and (script.sense_weight, config.total_episodes) == (0, 2048)
