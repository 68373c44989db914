"""The manual's two loops, on IMDB reviews, judged by a sentiment model that takes no part in either."""

import csv
import json
import random
import tempfile
from contextlib import chdir
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from hf_rlhf_ext.cli import main as command
from hf_rlhf_ext.rewards import Sentiment

from .data import DATA
from .models import DISTILGPT2, model_of

_PROMPT, _WORDS, _TOKENS, _HELD_OUT, _SHOWN = "Review:", 32, 24, 128, 6
_SAMPLING = f"--reward_model_name_or_path reward --max_completion_length {_TOKENS} --temperature 0.8"
COMMANDS = [
    f"sft --model_name_or_path {DISTILGPT2} --dataset pairs.jsonl --train_size 1 --eval_size 16 --test_size 32 "
    "--num_train_epochs 1 --learning_rate 1e-4 --packing --per_device_train_batch_size 2 --output_dir sft",
    "reward --model_name_or_path sft --dataset pairs.jsonl --eval_share 0.2 --learning_rate 1e-4 --output_dir reward",
    f"ppo --model_name_or_path sft --dataset train.jsonl --eval_dataset test.jsonl {_SAMPLING} "
    "--value_model_name_or_path reward --total_episodes 512 --num_ppo_epochs 1 --num_layers_unfrozen 3 "
    "--per_device_train_batch_size 16 --learning_rate 2e-4 --output_dir policy",
    f"sample --model_name_or_path sft --dataset train.jsonl {_SAMPLING} --num_generations 4 --output_dir samples",
    "dpo --model_name_or_path sft --dataset samples/pairs.jsonl --learning_rate 5e-5 --output_dir tuned",
    f"sample --model_name_or_path tuned --dataset test.jsonl {_SAMPLING} --num_generations 1 --output_dir measured",
]


def main(laps: int, only: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        held_out = _write_files()
        for line in COMMANDS:
            command([*line.split(), "--disable_tqdm", "true"])
        print(f"\nShare of {len(held_out)} held-out openings whose completion SST-2's DistilBERT calls positive")
        for name in ("sft", "policy", "tuned"):
            texts = _completions(name, held_out)
            print(f"  {name:8}{Sentiment().rate(texts):.2f}", *map(repr, texts[:_SHOWN]), sep="\n      ", flush=True)


def _write_files() -> list[str]:
    """A pair is the ends of a positive and a negative review. The prompts are openings; returns those held out."""
    with (DATA / "imdb_reviews.csv").open(encoding="utf-8") as file:
        reviews = [(row["review"].replace("<br />", " ").split(), row["sentiment"]) for row in csv.DictReader(file)]
    good, bad = (
        [" ".join([_PROMPT, *x[-_WORDS:]]) for x, y in reviews if y == label] for label in ("positive", "negative")
    )
    openings = sorted({" ".join([_PROMPT, *words[:3]]) for words, _ in reviews})
    random.Random(0).shuffle(openings)
    files: dict[str, list[dict[str, Any]]] = {
        "pairs": [{"prompt": _PROMPT, "chosen": x, "rejected": y} for x, y in zip(good, bad, strict=False)],
        "train": [{"prompt": text} for text in openings[_HELD_OUT : 3 * _HELD_OUT]],
        "test": [{"prompt": text} for text in openings[:_HELD_OUT]],
    }
    for name, rows in files.items():
        Path(f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return openings[:_HELD_OUT]


def _completions(folder: str, prompts: list[str]) -> list[str]:
    tokenizer = AutoTokenizer.from_pretrained(DISTILGPT2, padding_side="left", pad_token="<|endoftext|>")
    inputs, model = tokenizer(prompts, padding=True, return_tensors="pt"), model_of(folder)
    ids = model.generate(**inputs, do_sample=True, temperature=0.8, top_k=0, max_new_tokens=_TOKENS, use_cache=True)
    return tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
