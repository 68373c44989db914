"""A script or a command for TRL's GRPO runs here with only its import or its first word changed."""

import json
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from trl.chat_template_utils import qwen2_5_chat_template

from hf_rlhf_ext import cli
from tests.support.tiny import byte_tokenizer, tiny_model

IMPORT = "from {} import GRPOConfig, GRPOTrainer"


@pytest.fixture
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "pad_token": "<eos>"})
    tokenizer.chat_template = qwen2_5_chat_template
    scorer = {"auto": AutoModelForSequenceClassification, "num_labels": 1, "pad_token_id": 0}
    for name, settings in (("policy", {}), ("scorer", scorer)):
        tiny_model("qwen2", tokenizer, max_position_embeddings=1024, **settings).save_pretrained(name)
        tokenizer.save_pretrained(name)
    return [str(tmp_path / "policy"), str(tmp_path / "scorer")]


@pytest.mark.parametrize("name", ["maths", "tools", "reward_model"])
def test_a_script_runs_under_both_libraries_and_logs_trls_names(folders, monkeypatch, name):
    source, histories = (Path(__file__).parents[1] / "scripts" / f"{name}.py").read_text(), []
    monkeypatch.setattr(sys, "argv", [name, *folders])
    for library in ("trl", "hf_rlhf_ext"):
        (folder := Path(folders[0]).with_name(library)).mkdir()
        monkeypatch.chdir(folder)
        exec(source.replace(IMPORT.format("trl"), IMPORT.format(library)), variables := {})
        assert type(variables["trainer"]).__module__.startswith(library)
        assert AutoModelForCausalLM.from_pretrained(name).config.model_type == "qwen2"
        histories.append(variables["trainer"].state.log_history)
    theirs, ours = ({key for entry in history for key in entry} for history in histories)
    assert theirs - ours == set() and len(histories[0]) == len(histories[1])


@pytest.mark.parametrize("data", ["dataset_name: data", "datasets:\n  - path: data", "dataset: data/train.jsonl"])
def test_the_command_takes_trls_flags_and_yaml(folders, data):
    Path("data").mkdir()
    Path("data/train.jsonl").write_text(json.dumps({"prompt": [{"role": "user", "content": "Hi"}]}) + "\n")
    Path("own_rewards.py").write_text("def seven(completions, **kwargs):\n    return [7.0] * len(completions)\n")
    Path("job.yaml").write_text(f"model_name_or_path: policy\n{data}\nbeta: 0.1\nuse_peft: true\nmax_steps: 5\n")
    flags = "--config job.yaml --max_steps 1 --max_completion_length 4 --output_dir out --logging_steps 1"
    flags += " --reward_funcs own_rewards.seven think_format_reward get_soft_overlong_punishment"
    cli.main(
        ["grpo", *flags.split(), *["--reward_model_name_or_path", "scorer", "--reward_weights", "0", "1", "1", "1"]]
    )
    (logs, *_) = json.loads(Path("out/checkpoint-1/trainer_state.json").read_text())["log_history"]
    assert logs["reward"] == 7 and "rewards/scorer/mean" in logs and Path("out/adapter_config.json").is_file()
