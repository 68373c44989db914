"""Two-digit sums from the command line, with `MathAnswer` as the reward, and counted by a stricter check than that."""

import random
import re
import subprocess
import sys
import tempfile
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_rlhf_ext import split_rows
from recipes import ppo

_SHOWN = 32


def is_right(text: str, question: str, answer: str) -> bool:
    """Once the question's own sum is taken out, the answer is the only number left."""
    rest = text.replace(question.removeprefix("What is ").removesuffix("?"), "", 1)
    return re.findall(r"-?\d+(?:[.,]\d+)*", rest) == [answer]


def main(laps: int, only: list[str]) -> None:
    """`laps` is the number of seeds."""
    print("\nShare of held-out sums with a right and finished answer, sampled with plain transformers")
    for seed in range(laps):
        script = ppo.Arguments(system_prompt=str(ppo.FOR_SUMS["system_prompt"]))
        rows = script.load_prompts(ppo.sums(), seed)
        held_out = list(split_rows(rows, len(rows) - script.eval_size, script.eval_size, 0, seed=seed).values())[1]
        with tempfile.TemporaryDirectory() as folder:
            flags = ["--reward_funcs", "MathAnswer", "--seed", str(seed), "--output_dir", folder]
            started = time.monotonic()
            subprocess.run([sys.executable, ppo.__file__, *flags], check=True)
            minutes = (time.monotonic() - started) / 60
            before, after = (_answers(name, held_out) for name in (str(ppo.DEFAULTS["model_name_or_path"]), folder))
        for question, text, right in random.Random(0).sample(after, _SHOWN):
            print(f"    {'right' if right else 'wrong'}  {question}  {text!r}")
        shares = (sum(right for *_, right in answers) / len(answers) for answers in (before, after))
        print(f"  seed {seed}: {' to '.join(f'{share:.2f}' for share in shares)}, in {minutes:.1f} minutes", flush=True)


def _answers(name: str, rows: Any) -> list[tuple[str, str, bool]]:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    inputs = tokenizer.apply_chat_template(
        list(rows["prompt"]), add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    settings = {"temperature": ppo.FOR_SUMS["temperature"], "max_new_tokens": ppo.FOR_SUMS["max_completion_length"]}
    torch.manual_seed(0)
    completions = model.generate(**inputs, do_sample=True, top_k=0, **settings)[:, inputs["input_ids"].shape[1] :]
    answers = []
    for row, ids in zip(rows, completions, strict=True):
        question, text = row["prompt"][-1]["content"], tokenizer.decode(ids, skip_special_tokens=True)
        answers.append((question, text, tokenizer.eos_token_id in ids and is_right(text, question, row["answer"])))
    return answers
