"""Two-digit sums from the command line, with `MathAnswer` as the reward, and counted by a stricter check than that."""

import random
import re
import subprocess
import sys
import tempfile
import time
from typing import Any

import torch
from transformers import AutoTokenizer

from hf_rlhf_ext import split_rows
from hf_rlhf_ext.models.linear import faster_linear_layers
from recipes import ppo

from .models import SMOLLM2, model_of

_SHOWN = 32


def is_right(text: str, question: str, answer: str) -> bool:
    """Once the question's own sum is taken out, the answer is the only number left."""
    rest = text.replace(question.removeprefix("What is ").removesuffix("?"), "", 1)
    return re.findall(r"-?\d+(?:[.,]\d+)*", rest) == [answer]


def main(laps: int, only: list[str]) -> None:
    """`laps` is the number of seeds."""
    print("\nShare of held-out sums with a right and finished answer, sampled with plain transformers")
    for seed in range(laps):
        held_out = rows_of(seed)[1]
        with tempfile.TemporaryDirectory() as folder:
            flags = ["--reward_funcs", "MathAnswer", "--seed", str(seed), "--output_dir", folder]
            started = time.monotonic()
            subprocess.run([sys.executable, ppo.__file__, *flags], check=True)
            minutes = (time.monotonic() - started) / 60
            before, after = (answers_of(model_of(name), held_out) for name in (SMOLLM2, folder))
        for question, text, right in random.Random(0).sample(after, _SHOWN):
            print(f"    {'right' if right else 'wrong'}  {question}  {text!r}")
        shares = (sum(right for *_, right in answers) / len(answers) for answers in (before, after))
        print(f"  seed {seed}: {' to '.join(f'{share:.2f}' for share in shares)}, in {minutes:.1f} minutes", flush=True)


def rows_of(seed: int) -> tuple[Any, Any]:
    """Those that the recipe trains on, and those that it holds out."""
    script = ppo.Arguments(system_prompt=str(ppo.FOR_SUMS["system_prompt"]))
    rows = script.load_prompts(ppo.sums(), seed)
    parts = split_rows(rows, len(rows) - script.eval_size, script.eval_size, 0, seed=seed)
    return parts["train"], parts["eval"]


def answers_of(model: Any, rows: Any) -> list[tuple[str, str, bool]]:
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2, padding_side="left")
    inputs = tokenizer.apply_chat_template(
        list(rows["prompt"]), add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    settings = {"temperature": ppo.FOR_SUMS["temperature"], "max_new_tokens": ppo.FOR_SUMS["max_completion_length"]}
    with torch.random.fork_rng(), faster_linear_layers(model):
        torch.manual_seed(0)
        sampled = model.generate(**inputs.to(model.device), do_sample=True, top_k=0, use_cache=True, **settings)
    completions = sampled[:, inputs["input_ids"].shape[1] :]
    answers = []
    for row, ids in zip(rows, completions, strict=True):
        question, text = row["prompt"][-1]["content"], tokenizer.decode(ids, skip_special_tokens=True)
        answers.append((question, text, tokenizer.eos_token_id in ids and is_right(text, question, row["answer"])))
    return answers
