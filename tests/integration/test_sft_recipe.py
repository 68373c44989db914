import json
import math
from pathlib import Path

import pytest
from hf_rlhf_ext.recipes import sft
from transformers import AutoModelForCausalLM, TrainingArguments

from hf_rlhf_ext.data.sources import Source, parse_sources
from hf_rlhf_ext.runtime.checkpoints import FORMAT
from hf_rlhf_ext.scripting import parse_arguments
from tests.support.tiny import tiny_model


def summary_of(folder, *flags):
    sft.main(["--output_dir", str(folder), *map(str, flags)])
    return json.loads((folder / "summary.json").read_text())


@pytest.fixture
def tiny(tmp_path, gpt2_tokenizer):
    tiny_model("gpt2", gpt2_tokenizer).save_pretrained(tmp_path / "tiny")
    gpt2_tokenizer.save_pretrained(tmp_path / "tiny")
    return ["--model_name_or_path", tmp_path / "tiny", "--learning_rate", 3e-3, "--num_train_epochs", 1]


def test_the_built_in_sample_lowers_the_test_loss_and_leaves_a_plain_model(tmp_path, tiny):
    summary = summary_of(tmp_path / "out", *tiny)
    assert summary["rows"] == {"train": 40, "eval": 8, "test": 8}
    assert summary["test_loss"] < summary["test_loss_before"]
    assert summary["test_perplexity"] == pytest.approx(math.exp(summary["test_loss"]))
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").config.model_type == "gpt2"


def test_lora_trains_padding_free_with_no_held_out_rows(tmp_path, tiny):
    sizes = ["--train_size", 8, "--eval_size", 0, "--test_size", 0]
    summary = summary_of(tmp_path / "out", *tiny, *sizes, "--use_peft", "--padding_free")
    assert summary["rows"] == {"train": 8, "eval": 0, "test": 0} and "test_loss" not in summary
    assert (tmp_path / "out" / "adapter_config.json").exists()


def test_the_hub_config_names_six_sources(tmp_path):
    config = Path(sft.__file__).parent / "configs" / "sft_gpt2_hub.yaml"
    flags = ["--config", str(config), "--output_dir", str(tmp_path)]
    script, args = parse_arguments(sft.Arguments, TrainingArguments, flags, name="sft", defaults=sft.DEFAULTS)
    sources = parse_sources(script.dataset, Source(None))
    assert len(sources) == 6 and sources[2].name == "generics_kb_simplewiki"
    assert (args.learning_rate, args.per_device_train_batch_size, args.save_total_limit) == (2e-5, 2, 2)


@pytest.mark.slow
def test_four_public_files_together_lower_distilgpt2s_test_loss(tmp_path, real_data):
    names = ["seed_tasks.jsonl", "oasst1_messages.jsonl", "ultrafeedback_flat.jsonl", "c4_text.jsonl"]
    sizes = ["--train_size", 64, "--eval_size", 8, "--test_size", 32, "--num_train_epochs", 1]
    batches = ["--per_device_train_batch_size", 2, "--per_device_eval_batch_size", 2]
    summary = summary_of(tmp_path, "--dataset", *(real_data / name for name in names), *sizes, *batches)
    assert summary["test_loss"] < summary["test_loss_before"]


def test_training_on_all_of_a_small_file_holds_out_little(tmp_path, tiny):
    summary = summary_of(tmp_path / "out", *tiny, "--train_size", 1, "--max_steps", 1)
    assert summary["rows"] == {"train": 46, "eval": 5, "test": 5}


def test_an_older_run_keeps_its_split_however_often_it_is_resumed(tmp_path, tiny):
    flags = [*tiny, "--train_size", 1, "--save_strategy", "steps", "--save_steps", 1]
    first = summary_of(tmp_path / "out", *flags, "--max_steps", 1, "--eval_size", 200, "--test_size", 200)
    marker = tmp_path / "out/checkpoint-1/checkpoint.json"
    marker.write_text(json.dumps(json.loads(marker.read_text()) | {"format_version": 2, "began_in_format": 2}))
    for steps in (2, 3):
        resumed = summary_of(tmp_path / "out", *flags, "--max_steps", steps, "--resume_from_checkpoint", "true")
        assert resumed["rows"] == first["rows"] != {"train": 46, "eval": 5, "test": 5}
    assert json.loads((tmp_path / "out/checkpoint-3/checkpoint.json").read_text())["began_in_format"] == FORMAT
