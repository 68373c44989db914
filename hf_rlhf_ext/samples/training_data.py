"""From each prompt's scored samples to figures, and to rows that the other recipes read."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from math import comb
from statistics import fmean
from typing import Any

from ..records import Content, Row

FILES = ("pairs", "best", "prompts", "steps")


def rows_of(row: Row, samples: Sequence[Row], counts: Counter[str]) -> Iterator[tuple[str, Row]]:
    """Each with the name of its file. A completion that was cut off is never one to imitate."""
    prompt, scored = row["prompt"], [sample for sample in samples if sample["reward"] is not None]
    if not scored:
        counts["with no score, or no majority to stand in for a gold answer"] += 1
        return
    shared = {name: row[name] for name in ("tools", "chat_template_kwargs") if row.get(name)} | {"prompt": prompt}
    good = [sample for sample in scored if sample["finished"] and sample["right"] is not False]
    best, worst = max(good, key=_reward, default=None), min(scored, key=_reward)
    if best is None:
        counts["with no right and finished sample, so in neither best nor pairs"] += 1
    else:
        yield "best", shared | {"completion": _as_answer(best, prompt)}
        if _reward(best) > _reward(worst):
            start: Any = prompt if isinstance(prompt, str) else []  # whole texts stay raw; flat pairs become a chat
            sides = {"chosen": start + _as_answer(best, prompt), "rejected": start + _as_answer(worst, prompt)}
            yield "pairs", shared | sides
        else:
            counts["with no sample worse than the best, so not in pairs"] += 1
    if verdicts := [sample["right"] for sample in samples if sample["right"] is not None]:
        voted = samples[0]["stand_in"] | {"by_majority": True} if "stand_in" in samples[0] else {}
        yield "prompts", row | voted | {"pass_rate": fmean(verdicts)}
    for sample in {sample["completion"]: sample for sample in samples if sample.get("steps")}.values():
        labels = [value > 0 for value in sample["step_values"]]
        own = {"completions": sample["steps"], "labels": labels, "split_group": str(sample["row"])}
        yield "steps", shared | own


def _reward(sample: Row) -> float:
    return sample["reward"]


def _as_answer(sample: Row, prompt: Content) -> Content:
    text = sample["completion"]
    return text if isinstance(prompt, str) else sample.get("messages") or [{"role": "assistant", "content": text}]


class Figures:
    """Means over prompts. One that was judged by its own majority enters no accuracy."""

    def __init__(self) -> None:
        self.values: dict[str, list[float]] = defaultdict(list)

    def add(self, samples: Sequence[Row], greedy: Row) -> None:
        self.values["finished"] += [sample["finished"] for sample in samples]
        self.values["reward"] += [sample["reward"] for sample in samples if sample["reward"] is not None]
        if "stand_in" in samples[0] or all(sample["right"] is None for sample in samples):
            return
        count, right = len(samples), sum(bool(sample["right"]) for sample in samples)
        self.values["greedy_accuracy"].append(bool(greedy["right"]))
        for k in sorted({count, *(2**power for power in range(count.bit_length()))}):
            self.values[f"pass@{k}"].append(1 - comb(count - right, k) / comb(count, k))  # Chen et al. 2021
        most = max(sample["votes"] for sample in samples)  # a tie is drawn by lot
        self.values["majority_accuracy"].append(fmean(bool(x["right"]) for x in samples if x["votes"] == most))

    def means(self) -> dict[str, float]:
        return {name: fmean(values) for name, values in self.values.items() if values}
