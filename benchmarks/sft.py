"""SFT steps, against `Trainer` padded to 256 and TRL's `SFTTrainer`. All three train the same targets in one order."""

import random
from typing import Any

from datasets import Dataset
from transformers import Trainer, TrainingArguments

from hf_rlhf_ext import SFTCollator, load_rows

from .data import DATA, MISSING_DATA
from .harness import ON_GPU, Stopwatch, race, report, shared_settings
from .models import DISTILGPT2, RACED, SHAPES, model_of, random_words, tokenizer_of

FILES = ["seed_tasks.jsonl", "oasst1_messages.jsonl", "ultrafeedback_flat.jsonl", "c4_text.jsonl"]
CASES: dict[str, dict[str, Any]] = (
    {size: {"model": size, "batch": 16, "steps": 10} for size in RACED}
    if ON_GPU
    else {"mix": {"model": DISTILGPT2, "batch": 4, "steps": 2}}
)


def main(laps: int, only: list[str]) -> None:
    if not ON_GPU and not DATA.is_dir():
        print(f"\nSFT: skipped, as {MISSING_DATA}.")
        return
    for name in only or CASES:
        report(f"SFT, {name}: {CASES[name]}", race("sft", ["ours", "padded", "trl"], CASES[name], laps))


def train(side: str, case: dict[str, Any], laps: int) -> None:
    model, tokenizer = model_of(case["model"]), tokenizer_of(case["model"])
    count = laps * case["steps"] * case["batch"]
    rows = SFTCollator(tokenizer, 256).prepare(_rows(case["model"], 2 * count)).select(range(count))
    own = {"per_device_train_batch_size": case["batch"], "num_train_epochs": 1, "train_sampling_strategy": "sequential"}
    common = {"train_dataset": rows, "callbacks": [Stopwatch(case["steps"])]}
    if side == "trl":
        from trl import SFTConfig, SFTTrainer

        config = SFTConfig(**shared_settings() | own, max_length=256)
        SFTTrainer(model, config, processing_class=tokenizer, **common).train()
        return
    fastest = {"padding_free": True, "model": model, "skip_unused_logits": True}
    collator = SFTCollator(tokenizer, 256, **fastest if side == "ours" else {"pad_to_multiple_of": 256})
    Trainer(model, TrainingArguments(**shared_settings() | own), collator, **common).train()


def _rows(model: str, count: int) -> Any:
    if model not in SHAPES:
        return load_rows([DATA / name for name in FILES], kind="sft").shuffle(seed=0).select(range(count))
    rng = random.Random(0)
    texts = [[random_words(rng.randint(10, most), rng.randrange(2**32)) for most in (100, 200)] for _ in range(count)]
    return Dataset.from_list([{"prompt": prompt, "completion": f" {answer}"} for prompt, answer in texts])
