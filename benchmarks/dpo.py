"""A DPO step, against TRL's `DPOTrainer`. Both get the same token ids, so neither gains by cutting in its own way."""

import random
from typing import Any

import trl
from datasets import Dataset

import hf_rlhf_ext

from .data import DATA, MISSING_DATA
from .harness import ON_GPU, Stopwatch, race, report, shared_settings
from .models import DISTILGPT2, RACED, model_of, tokenizer_of

CASES: dict[str, dict[str, Any]] = (
    {size: {"model": size, "answer": 256, "batch": 8, "steps": 4} for size in RACED}
    if ON_GPU
    else {
        "made-up": {"model": DISTILGPT2, "answer": 64, "batch": 2, "steps": 2},
        "sharegpt": {"model": DISTILGPT2, "file": "sharegpt_pairs.json", "batch": 1, "steps": 2},
    }
)


def main(laps: int, only: list[str]) -> None:
    for name in only or CASES:
        if "file" in CASES[name] and not DATA.is_dir():
            print(f"\nDPO, {name}: skipped, as {MISSING_DATA}.")
        else:
            report(f"DPO, {name}: {CASES[name]}", race("dpo", ["ours", "trl"], CASES[name], laps))


def train(side: str, case: dict[str, Any], laps: int) -> None:
    class Tokenised(trl.DPOTrainer):
        def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
            return dataset

    tokenizer, steps = tokenizer_of(case["model"]), laps * case["steps"]
    config_class, trainer_class = (
        (hf_rlhf_ext.DPOConfig, hf_rlhf_ext.DPOTrainer) if side == "ours" else (trl.DPOConfig, Tokenised)
    )
    trainer_class(
        model_of(case["model"]),
        model_of(case["model"]),
        config_class(**shared_settings(), per_device_train_batch_size=case["batch"], max_steps=steps, max_length=None),
        train_dataset=Dataset.from_list(_rows(case, tokenizer, steps * case["batch"])),
        processing_class=tokenizer,
        callbacks=[Stopwatch(case["steps"])],
    ).train()


def _rows(case: dict[str, Any], tokenizer: Any, count: int) -> list[dict[str, list[int]]]:
    rng = random.Random(0)
    if "file" in case:
        rows = hf_rlhf_ext.DPOCollator(tokenizer, 512).prepare(hf_rlhf_ext.load_rows(DATA / case["file"], "preference"))
        return rng.choices([row for row in rows if row["rejected_prompt_ids"] is None], k=count)
    lengths = {"prompt_ids": 2 * case["answer"], "chosen_ids": case["answer"], "rejected_ids": case["answer"]}
    return [
        {key: rng.choices(range(len(tokenizer)), k=length) for key, length in lengths.items()} for _ in range(count)
    ]
