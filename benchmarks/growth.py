"""Time and memory of a GRPO iteration with ten times the group, the prompt or the completion."""

from .grpo import CASES
from .harness import race

_SMALL = {"prompts": 96, "questions": 2, "group": 4, "tokens": 16, "micro_batch": 4}


def main(laps: int, only: list[str]) -> None:
    first = next(iter(CASES.values())) | _SMALL
    cases = {f"10 x {name}": first | {name: 10 * first[name]} for name in only or ("group", "prompts", "tokens")}
    print(f"\nGrowth of a GRPO iteration, from {first}")
    for name, case in {"as it is": first, **cases}.items():
        lap = race("phases", ["ours"], case, laps=1)["ours"][0]
        figures = f"{lap['flops'] / 1e12:6.2f} TFLOP needed {lap['seconds']:6.1f} s {lap['memory'] / 1e9:6.2f} GB"
        print(f"  {name:14}{figures}", flush=True)
