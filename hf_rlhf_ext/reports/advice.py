"""What wastes a run, as its logs show it."""

from collections.abc import Mapping, Sequence
from statistics import fmean

History = Sequence[Mapping[str, float]]
_LOGS = 4
"""A warning rests on the mean of this many."""


def warnings_of(history: History) -> dict[str, str]:
    """By the metric that shows each."""
    found = {}
    if (share := _recent(history, "frac_reward_zero_std")) > 0.7:
        found["frac_reward_zero_std"] = (
            f"In {share:.0%} of the groups all completions earn the same, so those groups teach next to nothing. The "
            "prompts are too easy or too hard: choose others, give partial credit, or raise num_generations."
        )
    if (share := _recent(history, "completions/clipped_ratio")) > 0.5:
        found["completions/clipped_ratio"] = (
            f"{share:.0%} of the completions are cut off. If they are meant to end, raise max_completion_length, or "
            "set missing_eos_penalty."
        )
    entropy = _values(history, "entropy")
    if len(entropy) >= 2 * _LOGS and (now := fmean(entropy[-_LOGS:])) < (first := fmean(entropy[:_LOGS])) / 5:
        found["entropy"] = (
            f"Entropy has fallen from {first:.2f} to {now:.2f}, so the policy has stopped trying new things. Unless it "
            "has solved the task, lower learning_rate, or raise kl_coef or entropy_coef."
        )
    evaluated = [place for place, entry in enumerate(history) if "eval_reward" in entry]
    if len(evaluated) >= 3 and len(trained := _values(history[evaluated[0] : evaluated[-1]], "reward")) >= _LOGS:
        held_out = history[evaluated[-1]]["eval_reward"] - history[evaluated[0]]["eval_reward"]
        gain = fmean(trained[-_LOGS // 2 :]) - fmean(trained[: _LOGS // 2])
        if gain > fmean(_values(history, "reward_std") or [0]) / 2 and held_out < gain / 5:
            found["eval_reward"] = (
                f"The reward has risen by {gain:.2f} in training, but moved by {held_out:+.2f} on the held-out "
                "prompts. The policy may be learning the training prompts by heart: give it more of them."
            )
    return found


def _values(history: History, name: str) -> list[float]:
    return [entry[name] for entry in history if name in entry]


def _recent(history: History, name: str) -> float:
    values = _values(history, name)
    return fmean(values[-_LOGS:]) if len(values) >= _LOGS else 0.0
