"""Runs in each launched process: `dpo_worker.py FOLDER SCENARIO...` writes FOLDER/SCENARIO-RANK.pt for each."""

import gc
import os
import sys
from pathlib import Path

import torch
from peft import LoraConfig
from safetensors.torch import load_file
from transformers import AutoModelForTokenClassification, TrainingArguments

from hf_rlhf_ext import ValueTrainer
from tests.support.pairs import PAIRS, build
from tests.support.tiny import byte_tokenizer, tiny_model

RANK, PROCESSES = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
# Some pairs have numbers and some a prompt worth sharing, so in one step the processes take different paths.
ROWS = [row | {"weight": 1.0, "margin": 0.0} for row in PAIRS] + [
    {
        "prompt": "?",
        "chosen": "a long answer" * n,
        "rejected": "and another one" * n,
        "weight": n / 2,
        "margin": n - 2.0,
    }
    for n in range(1, 5)
]
# Adam, as DeepSpeed prefers it; with a large epsilon, or it turns rounding errors into whole steps.
SETTINGS = {"max_steps": 4, "optim": "adamw_torch", "adam_epsilon": 0.1, "learning_rate": 0.01, "max_grad_norm": 0}
SETTINGS |= {"per_device_train_batch_size": 2 // PROCESSES, "gradient_accumulation_steps": 2, "logging_steps": 1}


def outcome(trainer):
    if trainer.is_deepspeed_enabled:  # or weights this small would stay whole
        zero = trainer.accelerator.state.deepspeed_plugin.deepspeed_config["zero_optimization"]
        zero["stage3_param_persistence_threshold"] = 0
    loss = trainer.train().training_loss
    trainer.save_model()
    trainer.accelerator.wait_for_everyone()
    [file] = Path(trainer.args.output_dir).glob("*.safetensors")
    own = {name: value.detach().clone() for name, value in trainer.model.named_parameters()}
    metrics = trainer.evaluate(trainer.train_dataset) if trainer.eval_dataset is None else trainer.evaluate()
    engine = trainer.accelerator.distributed_type.value
    return {"loss": loss, "saved": load_file(file), "own": own, "metrics": metrics, "engine": engine}


def whole(folder, **settings):
    return outcome(build(folder, "llama", rows=ROWS, per_device_eval_batch_size=2, **SETTINGS | settings))


def lora(folder):
    return whole(folder, peft_config=LoraConfig(task_type="CAUSAL_LM"), activation_checkpointing=True)


def precomputed(folder):
    return whole(folder, precompute_ref_log_probs=True)


def resumed_with_a_moving_reference(folder):
    settings = {"sync_ref_model": True, "ref_model_sync_steps": 1, "loss_type": ["sigmoid", "sft"]}
    whole(folder / "first", **settings, save_strategy="steps", save_steps=2)
    return whole(folder / "second", **settings, resume_from_checkpoint=str(folder / "first/checkpoint-2"))


def steps(folder):
    rows = [
        {"prompt": "Q", "completions": list("abcdefgh"[:n]), "labels": [1] * (n - 1) + [n % 2]} for n in range(1, 9)
    ]
    tokenizer = byte_tokenizer()
    model = tiny_model("llama", tokenizer, auto=AutoModelForTokenClassification, classifier_dropout=0.0)
    args = TrainingArguments(str(folder), use_cpu=True, save_strategy="no", disable_tqdm=True, **SETTINGS)
    return outcome(ValueTrainer(model, args, None, rows, rows[:7], tokenizer))


if __name__ == "__main__":
    gc.freeze()  # as in tests/conftest.py
    for scenario in sys.argv[2:]:
        torch.save(globals()[scenario](Path(sys.argv[1], scenario)), Path(sys.argv[1], f"{scenario}-{RANK}.pt"))
    torch.distributed.destroy_process_group()
