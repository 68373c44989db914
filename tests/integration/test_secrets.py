"""No secret that a setting holds reaches a file, a log or a tracker."""

import copy
import json
import logging
import pickle

import pytest
import torch
from datasets import Dataset
from transformers import TrainerCallback, TrainingArguments

from hf_rlhf_ext import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, PPOConfig, PPOTrainer, ValueTrainer, cli
from hf_rlhf_ext.runtime.secrets import protect_secrets
from hf_rlhf_ext.scripting.console import resume_command
from hf_rlhf_ext.terminal import redacted
from tests.support.pairs import PAIRS
from tests.support.whole_models import save_model

SECRET = "MARKEDSECRET"
URL = f"https://me:{SECRET}@127.0.0.1/a?api_key={SECRET}"
ANY_TRAINER = {"hub_token": SECRET, "run_name": URL, "report_to": "tensorboard", "max_steps": 1, "save_steps": 1}
ANY_TRAINER |= {"disable_tqdm": True, "use_cpu": True, "log_level": "debug"}
ANY_TRAINER |= {"liger_kernel_config": {"tracker": [{"api_key": SECRET}]}}
LOADING = {"model_init_kwargs": {"token": SECRET, "proxies": {"https": URL}}}
SAMPLING = {"max_completion_length": 2, "num_generations": 2, "vllm_server_base_url": URL, "log_completions": True}
SAMPLING |= {"chat_template_kwargs": {"tool": {"headers": {"Authorization": f"Bearer {SECRET}"}}}}
RECIPES = {
    "sft": {"train_size": 1, "eval_size": 1, "test_size": 2},
    "reward": LOADING | {"use_peft": True, "merge_adapter": True},
    "dpo": LOADING,
    "value_model": {"kind": "value"},
    "ppo": LOADING | SAMPLING | {"num_rollouts": 8, "reward_funcs": f"{__name__}:length"},
    "grpo": LOADING | SAMPLING | {"use_peft": True, "reward_funcs": f"{__name__}:length"},
    "sample": LOADING | SAMPLING | {"reward_funcs": f"{__name__}:length"},
}


def length(completions, **_):
    return [float(len(text)) for text in completions]


class Tracker(TrainerCallback):
    """Records a run's settings in each of the ways that transformers' trackers do."""

    def on_train_begin(self, args, *_, **__):
        print(args, repr(args), args.to_dict(), args.to_json_string(), args.to_sanitized_dict())
        assert args.hub_token == SECRET


@pytest.fixture
def model(tmp_path, monkeypatch, capfd, caplog):
    """A model's folder. After the test, all that was written or shown is searched for the secret."""
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    monkeypatch.chdir(tmp_path)
    level = logging.getLogger("transformers").level
    yield save_model(tmp_path / "start", "llama")
    logging.getLogger("transformers").setLevel(level)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {"training_args.bin", "sample_settings.json"} & {path.name for path in files}
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []
    assert SECRET not in str(capfd.readouterr()) + str([record.getMessage() for record in caplog.get_records("call")])


@pytest.mark.parametrize("recipe", RECIPES)
def test_no_recipe_writes_a_secret(tmp_path, model, recipe):
    rows = [{"prompt": f"{n}", "chosen": "a", "rejected": "b"} for n in range(20)]
    if recipe == "value_model":
        rows = [{"prompt": f"{n}", "completion": "a", "label": 0.5} for n in range(20)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = ANY_TRAINER | RECIPES[recipe] | {"model_name_or_path": model, "output_dir": "run"}
    cli.main([recipe, json.dumps(settings | {"dataset": "rows.jsonl"})])


@pytest.mark.parametrize("kind", ["ppo", "grpo", "dpo", "value"])
def test_no_trainer_gives_a_secret_to_a_file_or_a_tracker(model, kind):
    rows = Dataset.from_list([pair | {"completion": "a", "label": 0.5} for pair in PAIRS])
    if kind == "ppo":
        trainer = PPOTrainer(model, length, PPOConfig("run", **ANY_TRAINER | LOADING | SAMPLING), rows)
    elif kind == "grpo":
        trainer = GRPOTrainer(model, length, GRPOConfig("run", **ANY_TRAINER | LOADING | SAMPLING), rows)
    elif kind == "dpo":
        trainer = DPOTrainer(model, None, DPOConfig("run", **ANY_TRAINER | LOADING), None, Dataset.from_list(PAIRS))
    else:
        trainer = ValueTrainer(model, TrainingArguments("run", **ANY_TRAINER), None, rows)
    trainer.add_callback(Tracker)
    trainer.train()
    trainer.save_model()
    saved = torch.load("run/training_args.bin", weights_only=False)
    assert type(saved) in (PPOConfig, GRPOConfig, DPOConfig, TrainingArguments) and saved.max_steps == 1


def test_a_secret_inside_an_object_is_not_pickled_and_copies_of_the_settings_keep_it(tmp_path):
    args = TrainingArguments(str(tmp_path), use_cpu=True)
    args.accelerator_config.gradient_accumulation_kwargs = {"comet": {"api_key": SECRET}}
    protect_secrets(args)
    assert SECRET.encode() not in pickle.dumps(args)
    for same in (args, copy.copy(args), copy.deepcopy(args)):
        assert same.accelerator_config.gradient_accumulation_kwargs == {"comet": {"api_key": SECRET}}


def test_the_command_to_resume_holds_no_secret(tmp_path, monkeypatch):
    nested = json.dumps({"token": SECRET, "revision": "v2"})
    words = ["dpo", json.dumps(LOADING), "--model_init_kwargs", nested, f"--model_init_kwargs={nested}"]
    words += ["--hub_token", SECRET, f"--hub-token={SECRET}", "--dataset", URL, "--eos_token", "<end>"]
    monkeypatch.setattr("psutil.Process.cmdline", lambda _: words)
    command = resume_command(TrainingArguments(str(tmp_path), use_cpu=True))
    assert SECRET not in command and command.count('"revision": "v2"') == 2 and "<end>" in command


def test_an_error_that_quotes_a_setting_holds_no_secret(tmp_path, capsys):
    settings = {"dataset": [{"path": "rows.jsonl", "token": SECRET}], "output_dir": str(tmp_path)}
    with pytest.raises(SystemExit):
        cli.main(["sft", json.dumps(settings)])
    assert "{'path': 'rows.jsonl', 'token': '***'} is not a source" in capsys.readouterr().err


def test_settings_that_only_sound_like_secrets_are_kept():
    settings = {"eos_token": "<e>", "pad_token": "<p>", "max_tokens": "8", "prompt_key": "q", "token": True}
    assert redacted(settings) is settings
