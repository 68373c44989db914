"""A step model that is trained on `sample`'s labels, and tested against the true first error of held-out solutions."""

import json
import random
import tempfile
from collections import Counter
from contextlib import chdir
from pathlib import Path
from typing import Any

import torch

from hf_rlhf_ext.cli import main as command
from hf_rlhf_ext.rewards import StepModel
from hf_rlhf_ext.trainers.value import first_error_scores

from .models import DISTILGPT2

_STEPS = ("First", "Second", "Third", "Last")
_SAMPLING = "--model_name_or_path policy --reward_funcs benchmarks.steps:ends_right --max_completion_length 16"
_SAMPLING += " --temperature 1.7"  # at 1 the policy hardly errs
COMMANDS = [
    f"sft --model_name_or_path {DISTILGPT2} --dataset shown.jsonl --train_size 1 --eval_size 4 --test_size 4 "
    "--num_train_epochs 1 --learning_rate 1e-4 --per_device_train_batch_size 4 --output_dir policy",
    rf"sample {_SAMPLING} --dataset train.jsonl --step_continuations 3 --step_separator \n --output_dir labelled",
    r"value_model --model_name_or_path policy --dataset labelled/steps.jsonl --step_separator \n --eval_share 0 "
    "--num_train_epochs 2 --output_dir judge",
    f"sample {_SAMPLING} --dataset test.jsonl --output_dir tested",
]


def problem(start: int) -> dict[str, Any]:
    return {"prompt": f"Count up four times.\nStart {start}\n", "start": start}


def right_steps(start: int) -> list[str]:
    return [f"{name} {start + step}" for step, name in enumerate(_STEPS, 1)]


def ends_right(completion_texts: list[str], start: list[int]) -> list[float]:
    """It sees the last line alone, so no label comes from a check of the steps."""
    pairs = zip(completion_texts, start, strict=True)
    return [float(text.strip().split("\n")[-1] == right_steps(number)[-1]) for text, number in pairs]


def main(laps: int, only: list[str]) -> None:
    starts = random.Random(0).sample(range(1, 300), 299)
    shown = [{"prompt": problem(n)["prompt"], "completion": "\n".join(right_steps(n))} for n in starts[:104]]
    files = {"shown": shown, "train": list(map(problem, starts[:200])), "test": list(map(problem, starts[235:]))}
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for name, rows in files.items():
            Path(f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        for line in COMMANDS:
            command([*line.split(), "--disable_tqdm", "true"])
        samples = [json.loads(line) for line in Path("tested/samples.jsonl").read_text().splitlines()]
        values = StepModel("judge").step_values([x["prompt"] for x in samples], [x["completion"] for x in samples])

    actual = [_first_error(x["completion"], files["test"][x["row"]]["start"]) for x in samples]
    found = [next((place for place, step in enumerate(own) if step.score < 0.5), -1) for own in values]
    places = Counter(place for place in actual if place >= 0)
    print(f"\n{len(actual)} held-out solutions, of which {places.total()} have an error, by place {dict(places)}")
    print(f"  the step model: {first_error_scores(torch.tensor(found), torch.tensor(actual))}")
    # Calling a share p of all solutions sound, and naming the commonest place in the rest: the best p gives this.
    share = max(places.values()) / places.total()
    print(f"  by position: error_accuracy at most {share:.2f}, f1 at most {2 * share / (1 + share**0.5) ** 2:.2f}")


def _first_error(completion: str, start: int) -> int:
    steps, right = [step for step in completion.split("\n") if step.strip()], right_steps(start)
    return next((place for place, step in enumerate(steps) if right[place : place + 1] != [step]), -1)
