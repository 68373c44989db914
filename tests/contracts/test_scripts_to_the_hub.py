"""Scripts that make the calls of TRL's and open-r1's run to their last line, with one import changed."""

import json
import re
import runpy
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
import trl
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM
from trl.chat_template_utils import qwen2_5_chat_template

import hf_rlhf_ext
from tests.support.mock_hub import mock_hub
from tests.support.tiny import byte_tokenizer, tiny_model

COMMON = "--model_name_or_path acme/policy --dataset_name sums --output_dir out --push_to_hub --hub_model_id acme/tuned"
COMMON += " --use_cpu --max_steps 2 --max_completion_length 8 --per_device_train_batch_size 4 --num_generations 2"
GSPO = "--importance_sampling_level sequence --epsilon 3e-4 --epsilon_high 4e-4 --beta 0 --loss_type grpo"
GSPO += " --gradient_accumulation_steps 2 --steps_per_generation 8 --log_completions --logging_steps 1"
FLAGS = {
    "trl_grpo": "--eval_strategy steps --eval_steps 2",
    "trl_rloo": "--dataset_streaming",
    "trl_gspo": f"{GSPO} --dtype bfloat16 --use_peft --lora_target_modules q_proj v_proj",
    "open_r1": "--dtype bfloat16 --do_eval --eval_strategy epoch --hub_strategy every_save --save_steps 1"
    " --save_total_limit 1 --gradient_checkpointing --use_liger_kernel --log_completions --system_prompt Confidential",
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """It holds a small bfloat16 chat model, and the current folder holds a dataset."""
    monkeypatch.chdir(tmp_path)
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "pad_token": "<eos>"})
    tokenizer.chat_template = qwen2_5_chat_template
    tiny_model("qwen2", tokenizer, max_position_embeddings=512).bfloat16().save_pretrained("policy")
    tokenizer.save_pretrained("policy")
    Path("sums").mkdir()
    for split, count in (("train", 32), ("test", 2)):
        with Path("sums", f"{split}.jsonl").open("w") as file:
            for number in range(count):
                chat = [{"role": "user", "content": f"Confidential: {number} + {number}?"}]
                row = {"problem": chat[0]["content"], "solution": str(2 * number), "prompt": chat, "messages": chat}
                print(json.dumps(row), file=file)
    with mock_hub(tmp_path / "cache") as hub:
        hub.add("acme/policy", "policy")
        yield hub


def assert_published(hub, method):
    card = ModelCard(hub.card("acme/tuned"))
    assert card.data.base_model == "acme/policy" and f"with {method}, on `sums`" in card.text
    assert not any(b"Confidential" in content for _, content in hub.received)
    assert AutoModelForCausalLM.from_pretrained("acme/tuned").config.model_type == "qwen2"
    return card


@pytest.mark.parametrize("name", FLAGS)
def test_a_script_publishes_its_model_with_one_import_changed(hub, monkeypatch, name):
    source = (Path(__file__).parents[1] / "scripts" / f"{name}.py").read_text()
    source, changes = re.subn(r"from trl (import \w+Config, \w+Trainer)", r"from hf_rlhf_ext \1", source)
    assert changes == 1
    monkeypatch.setattr(sys, "argv", [name, *COMMON.split(), *FLAGS[name].split()])
    # As in a real run, the script is `__main__`: a config class of its own is pickled under that name.
    monkeypatch.setitem(sys.modules, "__main__", script := ModuleType("__main__"))
    exec(source, vars(script))
    card = assert_published(hub, "RLOO" if "rloo" in name else "GRPO")
    assert ("Held-out figures" in card.text) == ("--eval_strategy" in FLAGS[name])
    if name == "open_r1":
        assert "open-r1" in card.data.tags
        assert AutoModelForCausalLM.from_pretrained("acme/tuned").dtype == torch.bfloat16
        exec(source, vars(script))  # Run again, it finds its last checkpoint.
        assert script.trainer.state.global_step == 2


@pytest.mark.parametrize("method", ["GRPO", "RLOO"])
def test_the_installed_trls_own_script_publishes_its_model_with_our_classes(hub, monkeypatch, method):
    for name in (f"{method}Config", f"{method}Trainer"):
        monkeypatch.setattr(trl, name, getattr(hf_rlhf_ext, name))
    monkeypatch.setattr(sys, "argv", ["script", *COMMON.split(), "--reward_funcs", "think_format_reward"])
    runpy.run_path(str(Path(trl.__file__).parent / "scripts" / f"{method.lower()}.py"), run_name="__main__")
    assert "think_format_reward" in assert_published(hub, method).text
