"""Learning curves over several seeds: their confidence intervals, and a plot."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import fmean, stdev

from hf_rlhf_ext.reports.charts import COLOURS

Curve = Sequence[tuple[int, float]]
"""A score by episodes."""


def half_interval(values: Sequence[float]) -> float:
    """Half the width of the 95% confidence interval of their mean, by Student's t. One value has none, and gives 0."""
    from scipy.stats import t

    if len(values) < 2:
        return 0.0
    return t.ppf(0.975, len(values) - 1) * stdev(values) / len(values) ** 0.5


def mean_with_interval(values: Sequence[float]) -> str:
    return f"{fmean(values):.2f}" + (f" ± {half_interval(values):.2f}" if len(values) > 1 else "")


def first_reaching(curve: Curve, goal: float) -> int | None:
    """The episodes at which the curve, drawn straight between its points, first rises to `goal`."""
    for (before, low), (after, high) in pairwise(curve):
        if low < goal <= high:
            return round(before + (after - before) * (goal - low) / (high - low))
    return None


def plot_curves(panels: Mapping[str, Mapping[str, Sequence[Curve]]], label: str, path: Path) -> None:
    """A panel for each task, and in it each side's mean over its seeds, in its confidence interval."""
    import matplotlib.pyplot as plt

    plt.rcParams.update(
        {"svg.fonttype": "none", "svg.hashsalt": "", "axes.spines.top": False, "axes.spines.right": False}
    )
    figure, all_axes = plt.subplots(1, len(panels), figsize=(8, 3.2), sharey=True, squeeze=False, layout="constrained")
    for axes, (title, sides) in zip(all_axes[0], panels.items(), strict=True):
        for (side, curves), colour in zip(sides.items(), COLOURS, strict=False):
            episodes = [count for count, _ in curves[0]]
            looks = [[score for _, score in look] for look in zip(*curves, strict=True)]
            axes.plot(episodes, list(map(fmean, looks)), color=colour, marker="o", markersize=3, label=side)
            lows = [fmean(look) - half_interval(look) for look in looks]
            highs = [fmean(look) + half_interval(look) for look in looks]
            axes.fill_between(episodes, lows, highs, color=colour, alpha=0.15, linewidth=0)
            axes.set(title=title, xlabel="Episodes", xticks=episodes, ylim=(0, 1))
    all_axes[0, 0].set_ylabel(label)
    all_axes[0, -1].legend(loc="lower right", frameon=False)
    figure.savefig(path, metadata={"Date": None})
