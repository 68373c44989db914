"""Racing trainers: each side is a process of its own, and they take turns, one lap at a time.

A benchmark is a module with `train(side, case, laps)`, which builds a trainer with a `Stopwatch` and runs it.
"""

import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

ROOT = Path(__file__).parents[1]
ON_GPU = torch.cuda.is_available()
_PREFIX = "LAP "


class Stopwatch(TrainerCallback):
    """Ends a lap every `steps` steps. A side may add its own figures for the lap to `figures`."""

    def __init__(self, steps: int = 1) -> None:
        self.steps, self.started = steps, 0.0
        self.figures: dict[str, Any] = {}

    def on_train_begin(self, *_args: Any, **_kwargs: Any) -> None:
        self._report({})

    def on_step_end(self, args: Any, state: Any, control: Any, **_kwargs: Any) -> None:
        if state.global_step % self.steps == 0:
            if ON_GPU:
                torch.cuda.synchronize()
            lap = {"seconds": time.perf_counter() - self.started, "memory": _peak_memory(), **self.figures}
            self._report(lap | self.untimed_figures())

    def untimed_figures(self) -> dict[str, Any]:
        return {}

    def _report(self, lap: dict[str, Any]) -> None:
        print(f"\n{_PREFIX}{json.dumps(lap)}", flush=True)
        if not sys.stdin.readline():
            sys.exit()
        self.figures.clear()
        self.started = time.perf_counter()


class Side:
    """A process that runs one lap each time it is asked to."""

    def __init__(self, benchmark: str, name: str, case: Mapping[str, Any], laps: int, packages: Path | None) -> None:
        self.name, self.folder = name, tempfile.TemporaryDirectory()
        self.errors = Path(self.folder.name, "errors")
        path = os.pathsep.join(map(str, filter(None, [packages, ROOT, os.environ.get("PYTHONPATH")])))
        with self.errors.open("w") as errors:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.harness", benchmark, name, json.dumps(case), str(laps)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                cwd=self.folder.name,
                env=os.environ | {"PYTHONPATH": path},
            )

    def __enter__(self) -> "Side":
        return self

    def __exit__(self, failure: object, *_details: object) -> None:
        if failure:
            self.process.kill()
        self.process.communicate()  # closes its input, which ends it
        self.folder.cleanup()

    def read(self) -> dict[str, Any]:
        for line in self.process.stdout or ():
            if line.startswith(_PREFIX):
                return json.loads(line.removeprefix(_PREFIX))
        raise RuntimeError(f"{self.name} stopped:\n{self.errors.read_text()[-3000:]}")

    def lap(self) -> dict[str, Any]:
        print(file=self.process.stdin, flush=True)
        return self.read()


def race(
    benchmark: str,
    sides: Sequence[str],
    case: Mapping[str, Any],
    laps: int,
    packages: Mapping[str, Path] | None = None,
) -> dict[str, list[dict[str, Any]]]:
    """Each side's laps, after one to warm up. `packages` are folders to put first on a side's path."""
    with ExitStack() as stack:
        running = [
            stack.enter_context(Side(benchmark, name, case, laps + 1, (packages or {}).get(name))) for name in sides
        ]
        for side in running:
            side.read()
        results = [[side.lap() for side in running] for _ in range(laps + 1)][1:]
    return {name: [turn[index] for turn in results] for index, name in enumerate(sides)}


def report(title: str, results: Mapping[str, list[dict[str, Any]]]) -> None:
    """The first side is ours. A ratio compares laps that were run one after the other."""
    print(f"\n{title}")
    ours = next(iter(results.values()))
    for name, laps in results.items():
        seconds, memory = statistics.median(lap["seconds"] for lap in laps), laps[-1]["memory"]
        line = f"  {name:12}{seconds:8.3f} s a lap {memory / 1e9:6.2f} GB"
        if laps is not ours:
            ratios = [theirs["seconds"] / own["seconds"] for theirs, own in zip(laps, ours, strict=True)]
            line += f"   we are {statistics.median(ratios):.2f} times as fast ({min(ratios):.2f} to {max(ratios):.2f})"
            line += f", in {ours[-1]['memory'] / memory:.0%} of the memory"
        print(line, flush=True)


def installed_apart(requirement: str) -> Path:
    """A folder with that one package in it, which shares torch and transformers with us."""
    folder = ROOT / ".peers" / requirement.replace("==", "-")
    if not folder.is_dir():
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder, requirement], check=True
        )
    return folder


def shared_settings() -> dict[str, Any]:
    """Training arguments for every side. Precision is the weights' own, which is the fastest for all."""
    quiet = {"output_dir": "out", "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    return quiet | {
        "use_cpu": not ON_GPU,
        "bf16": False,
        "activation_checkpointing": False,
        "gradient_checkpointing": False,
    }


def _peak_memory() -> int:
    if ON_GPU:
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


if __name__ == "__main__":
    import_module(f"benchmarks.{sys.argv[1]}").train(sys.argv[2], json.loads(sys.argv[3]), int(sys.argv[4]))
