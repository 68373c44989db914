"""`python -m benchmarks [NAME[:CASE,CASE]...] [--laps N]`"""

import argparse
import platform
from importlib import import_module

import torch
import transformers

from .harness import ON_GPU

DEFAULT = ["ppo", "dpo", "sft"]
OTHERS = ["phases", "growth", "learning", "dense", "estimators", "sums", "reviews"]

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("names", nargs="*", default=DEFAULT, help=f"of {', '.join(DEFAULT + OTHERS)}; ppo:top picks a case")
parser.add_argument("--laps", type=int, default=3, help="timed laps for each side, after one to warm up; or seeds")
arguments = parser.parse_args()

device = torch.cuda.get_device_name() if ON_GPU else f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
print(f"{device}; torch {torch.__version__}, transformers {transformers.__version__}", flush=True)
for word in arguments.names:
    name, _, cases = word.partition(":")
    if name not in DEFAULT + OTHERS:
        parser.error(f"there is no benchmark {name}")
    import_module(f"benchmarks.{name}").main(arguments.laps, cases.split(",") if cases else [])
