"""How the time and memory of `load_rows` grow with the rows, and the time of step labelling with the steps.

Run `python benchmarks/loading.py`. Each load has a process of its own, so that its peak memory is its own.
"""

import argparse
import csv
import json
import multiprocessing
import resource
import sys
import tempfile
import time
import timeit
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

FILES = ("instructions.jsonl", "chats.json", "pairs.csv")


def write(path: Path, count: int) -> None:
    """Rows of about 500 characters."""

    def texts() -> Iterator[tuple[str, str]]:
        for number in range(count):
            yield f"Question {number}: " + "what of the weather? " * 5, f"Answer {number}: " + "rain, then sun. " * 22

    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.writer(file)
            writer.writerow(["prompt", "chosen", "rejected"])
            writer.writerows((question, answer, "No idea.") for question, answer in texts())
        elif path.suffix == ".jsonl":
            file.writelines(json.dumps({"instruction": q, "input": "", "output": a}) + "\n" for q, a in texts())
        else:  # one array on one line, as json.dump writes it
            for number, (question, answer) in enumerate(texts()):
                turns = [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]
                file.write(("," if number else "[") + json.dumps({"conversations": turns}))
            file.write("]")


def load(path: Path, count: int) -> tuple[float, float]:
    """Seconds of processor time, and peak gigabytes."""
    from hf_rlhf_ext import load_rows

    start = time.process_time()
    rows = load_rows(path, "preference" if path.suffix == ".csv" else "sft")
    seconds = time.process_time() - start
    assert len(rows) == count
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def label_steps(count: int) -> float:
    from transformers import AutoTokenizer

    from hf_rlhf_ext import StepCollator

    collator = StepCollator(AutoTokenizer.from_pretrained("distilbert/distilgpt2"))
    row = {"prompt": "Count.", "completions": ["2+2=4"] * count, "labels": [True] * count}
    return min(timeit.repeat(lambda: collator([row]), timer=time.process_time, number=10, repeat=10))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="the larger size; the smaller is a tenth of it")
    large = parser.parse_args().rows
    for name in FILES:
        results = []
        for count in (large // 10, large):
            with tempfile.TemporaryDirectory() as folder:
                write(path := Path(folder) / name, count)
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    results.append(pool.submit(load, path, count).result())
                seconds, peak = results[-1]
                print(
                    f"{name}: {count:,} rows, {path.stat().st_size / 1e6:.0f} MB: {seconds:.1f} s, peak {peak:.2f} GB"
                )
        print(f"{name}: ten times the rows take {results[1][0] / results[0][0]:.1f} times as long", flush=True)
    print(f"1,000 steps take {label_steps(1000) / label_steps(100):.1f} times as long as 100")


if __name__ == "__main__":
    main()
