"""Time and memory of a PPO iteration at ten times the rollouts, and at ten times the length."""

from .harness import race
from .ppo import CASES


def main(laps: int, only: list[str]) -> None:
    first = next(iter(CASES.values())) | {"epochs": 1}
    cases = {name: first | {name: 10 * first[name]} for name in only or ("rollouts", "tokens")}
    print(f"\nGrowth of a PPO iteration, from {first}")
    for name, case in {"as it is": first, **cases}.items():
        # The one lap that is timed is the first: a second would take minutes, and show nothing new.
        lap = race("ppo", ["ours"], case, laps=1, warm_up=False)["ours"][0]
        print(
            f"  {name if case is first else f'10 x {name}':14}{lap['seconds']:8.1f} s {lap['memory'] / 1e9:6.2f} GB",
            flush=True,
        )
