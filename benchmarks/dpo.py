"""Seconds for a DPO step, ours against TRL's, interleaved in one run. Each side has its own process.

python benchmarks/dpo.py                       prompts twice as long as each answer
python benchmarks/dpo.py --dataset pairs.json  real pairs
"""

import argparse
import json
import multiprocessing
import random
import resource
import statistics
import tempfile
import time
from multiprocessing.connection import Connection
from typing import Any


def token_rows(options: argparse.Namespace) -> list[dict[str, list[int]]]:
    """Both sides get the same token ids, so neither gains by cutting long pairs in its own way."""
    from transformers import AutoTokenizer

    from hf_rlhf_ext import DPOCollator, load_rows

    tokenizer, generator = AutoTokenizer.from_pretrained(options.model), random.Random(0)
    count = options.batch_size * (options.steps + 2)
    if options.dataset:
        rows = DPOCollator(tokenizer, options.max_length).prepare(load_rows(options.dataset, kind="preference"))
        return generator.choices([row for row in rows if row["rejected_prompt_ids"] is None], k=count)
    lengths = {"prompt_ids": 2 * options.answer, "chosen_ids": options.answer, "rejected_ids": options.answer}
    return [{key: generator.choices(range(len(tokenizer)), k=n) for key, n in lengths.items()} for _ in range(count)]


def serve(side: str, options: argparse.Namespace, rows: list[dict[str, list[int]]], pipe: Connection) -> None:
    """Trains, waiting for its turn before each step. Sends each step's seconds and loss, then its peak memory."""
    import torch
    import trl
    from datasets import Dataset
    from transformers import PrinterCallback, TrainerCallback

    import hf_rlhf_ext

    class Tokenised(trl.DPOTrainer):
        def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
            return dataset

    class Turns(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            pipe.send("ready")
            pipe.recv()
            self.started = time.perf_counter()

        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "loss" in logs:  # Reading the loss has waited for the device.
                pipe.send((time.perf_counter() - self.started, logs["loss"]))

    on_gpu = torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as folder:
        args = (hf_rlhf_ext if side == "ours" else trl).DPOConfig(
            folder,
            per_device_train_batch_size=options.batch_size,
            max_steps=options.steps + 2,
            max_length=None,
            use_cpu=not on_gpu,
            bf16=on_gpu,
            activation_checkpointing=False,  # TRL's default, True, is slower.
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        kind = hf_rlhf_ext.DPOTrainer if side == "ours" else Tokenised
        trainer = kind(options.model, args=args, train_dataset=Dataset.from_list(rows), callbacks=[Turns()])
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    peak = torch.cuda.max_memory_allocated() if on_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    pipe.send(peak)


def measure(options: argparse.Namespace) -> dict[str, Any]:
    rows, context = token_rows(options), multiprocessing.get_context("spawn")
    pipes = {}
    for side in ("ours", "trl"):
        pipes[side], other_end = context.Pipe()
        context.Process(target=serve, args=(side, options, rows, other_end)).start()
        other_end.close()
    last = {side: pipe.recv() for side, pipe in pipes.items()}
    steps: dict[str, list[tuple[float, float]]] = {side: [] for side in pipes}
    for _ in range(options.steps + 2):
        for side, pipe in pipes.items():
            pipe.send("go")
            steps[side].append(pipe.recv())
            last[side] = pipe.recv()

    # The first two steps warm up, and hold our one-off checks against the plain forward pass.
    seconds = {side: [taken for taken, _ in own[2:]] for side, own in steps.items()}
    ratios = [theirs / ours for ours, theirs in zip(*seconds.values(), strict=True)]
    return {
        "times_as_fast": {
            "all_steps": sum(seconds["trl"]) / sum(seconds["ours"]),
            "least": min(ratios),
            "most": max(ratios),
        },
        "seconds_a_step": {side: statistics.mean(own) for side, own in seconds.items()},
        "first_two_steps_seconds": {side: own[0][0] + own[1][0] for side, own in steps.items()},
        "peak_gigabytes": {side: peak / 1e9 for side, peak in last.items()},
        "largest_loss_difference": max(abs(ours[1] - theirs[1]) for ours, theirs in zip(*steps.values(), strict=True)),
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--dataset", help="A preference file. By default, random tokens.")
    parser.add_argument("--answer", type=int, default=64, help="Tokens in each random answer.")
    parser.add_argument("--max_length", type=int, default=512, help="For --dataset.")
    parser.add_argument("--batch_size", type=int, default=4)
    parser.add_argument("--steps", type=int, default=5, help="Timed steps on each side.")
    print(json.dumps(measure(parser.parse_args(argv)), indent=1))


if __name__ == "__main__":
    main()
