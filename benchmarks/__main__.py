"""`python -m benchmarks [NAME[:CASE,CASE]...] [--laps N] [--seconds N]`. One that fails does not stop the others."""

import argparse
import platform
import signal
import sys
import traceback
from importlib import import_module

import torch
import transformers

from .harness import ON_GPU

DEFAULT = ["grpo", "ppo", "dpo", "sft"]
OTHERS = ["launches", "memory", "products"]
OTHERS += ["extraction", "rules", "turns", "dense", "reach", "estimators", "ifeval", "ifeval_text"]
OTHERS += ["reviews", "sums", "refill", "teacher", "loops", "steps"]

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("names", nargs="*", default=DEFAULT, help=f"of {', '.join(DEFAULT + OTHERS)}; ppo:top picks a case")
parser.add_argument("--laps", type=int, default=3, help="timed laps for each side, after one to warm up; or seeds")
parser.add_argument("--seconds", type=int, default=0, help="after which a benchmark counts as failed")
arguments = parser.parse_args()

device = torch.cuda.get_device_name() if ON_GPU else f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
print(f"{device}; torch {torch.__version__}, transformers {transformers.__version__}", flush=True)
if unknown := {word.partition(":")[0] for word in arguments.names} - {*DEFAULT, *OTHERS}:
    parser.error(f"there is no benchmark {', '.join(unknown)}")


def give_up(*_signal: object) -> None:
    raise TimeoutError(f"No end after {arguments.seconds} s.")


signal.signal(signal.SIGALRM, give_up)
failed = []
for word in arguments.names:
    name, _, cases = word.partition(":")
    signal.alarm(arguments.seconds)
    try:
        import_module(f"benchmarks.{name}").main(arguments.laps, cases.split(",") if cases else [])
    except Exception:
        traceback.print_exc()
        failed.append(word)
    signal.alarm(0)
sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
