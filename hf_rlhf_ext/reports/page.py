"""A run as one self-contained web page, with advice from its logs. All text from users and models is escaped."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path
from statistics import fmean
from string import Template
from typing import NamedTuple

from ..rollout import METRICS, Evaluation, describes_the_model
from .charts import COLOURS, Curve, line_chart
from .samples import samples_section

History = Sequence[Mapping[str, float]]
"""A `TrainerState`'s `log_history`."""

SAMPLES = 32
"""A report shows this many episodes under each heading."""
LATEST = "The latest rollout"
"""The heading of the samples from training."""

_LOGS_AVERAGED = 4
"""A warning rests on the mean of this many logs."""
_TRAINERS_PREFIXES = ("rewards/", "completions/", "clip_ratio/", "train_", "num_input")
"""A metric that starts with one of these comes from the trainer, and not from a reward's `log_metric`."""
_ALWAYS_CHARTED = (
    *("kl", "entropy", "clip_fraction", "value_loss", "explained_variance", "grad_norm", "completions/mean_length"),
    *("completions/clipped_ratio", "frac_reward_zero_std", "tools/failure_frequency", "episodes_per_second"),
)


class Change(NamedTuple):
    """A metric on the same prompts, before and after training."""

    name: str
    before: float
    after: float


def run_page(name: str, history: History, samples: Mapping[str, Evaluation]) -> str:
    """The HTML of one run: its warnings, its metrics before and after, its curves and its samples."""
    history = _rl_logs(history)
    last = history[-1] if history else {"episodes": 0, "step": 0}
    # `GRPOTrainer` logs TRL's metrics, among which KL is a mean over tokens.
    kl_unit = "token" if any("num_tokens" in entry for entry in history) else "completion"
    body = [f"<p>{last['episodes']:,} episodes in {last['step']:,} steps. KL is in nats a {kl_unit}.</p>"]
    body += [f'<p class="warning">{escape(text)}</p>' for text in warnings_of(history).values()]
    if "Before" in samples and "After" in samples:
        body.append(_changes_section(samples["Before"], samples["After"]))
    body.append(_charts_section("While training", [[history]], "episodes"))
    body.append(samples_section({heading: each.episodes[:SAMPLES] for heading, each in samples.items()}))
    return _page(f"Run: {name}", body)


def comparison_page(runs: Sequence[tuple[str, list[History]]], settings: Mapping[str, list[str]]) -> str:
    """The HTML of several runs, with their curves laid over each other.

    Args:
        runs: Each has a name, and a history for each of its seeds.
        settings: Those in which the runs differ, each with a value for each of `runs`.
    """
    headings = "".join(
        f'<th style="color:{COLOURS[index % len(COLOURS)]}">{escape(name)}</th>' for index, (name, _) in enumerate(runs)
    )
    rows = ""
    for name, values in settings.items():
        rows += "<tr>" + "".join(f"<td>{escape(cell)}</td>" for cell in (name, *values)) + "</tr>"
    series = [[_rl_logs(history) for history in histories] for _, histories in runs]
    body = [
        "<p>Runs that differ only in their seed make one band, around the mean of those that went that far.</p>",
        f"<table><tr><th>Where they differ</th>{headings}</tr>{rows}</table>",
        _charts_section("By episodes", series, "episodes"),
        _charts_section("By time", series, "seconds"),
    ]
    return _page("Runs compared", body)


def changes(before: Evaluation, after: Evaluation) -> list[Change]:
    """The model's metrics in both evaluations: the user's own first, then the trainer's, then the detailed ones."""
    # An RL loss is near 0 on any model's own samples, however good they are.
    names = [name for name in after.metrics if name in before.metrics and name != "loss" and describes_the_model(name)]
    found = [Change(name, before.metrics[name], after.metrics[name]) for name in names]

    def rank(change: Change) -> int:
        if "/" in change.name:
            return 2
        return 1 if change.name in METRICS else 0

    return sorted(found, key=rank)


def _rl_logs(history: History) -> History:
    return [entry for entry in history if "episodes" in entry]


def _page(title: str, body: Iterable[str]) -> str:
    template = Template(Path(__file__).with_suffix(".html").read_text(encoding="utf-8"))
    return template.substitute(title=escape(title), body="\n".join(body))


def _changes_section(before: Evaluation, after: Evaluation) -> str:
    cells = (
        f"<div><small>{escape(change.name)}</small>{change.before:.2f} → <b>{change.after:.2f}</b></div>"
        for change in changes(before, after)
    )
    return f'<h2>Before and after training</h2><div class="figures">{"".join(cells)}</div>'


# Charts


def _charts_section(heading: str, series: Sequence[Sequence[History]], unit: str) -> str:
    """A chart for each metric. `series` has, for each line, the histories of its seeds."""
    all_logs = [entry for histories in series for history in histories for entry in history]
    charts = (
        line_chart(name, [[_curve(history, name, unit) for history in histories] for histories in series], unit)
        for name in _charted_metrics(all_logs)
    )
    return f'<h2>{heading}</h2><div class="charts">{"".join(charts)}</div>'


def _charted_metrics(history: History) -> list[str]:
    """What the run's own rewards logged comes first."""
    logged = list(dict.fromkeys(name for entry in history if "loss" in entry for name in entry))
    by_function = [name for name in logged if name.startswith("rewards/") and not name.endswith("/std")]
    from_rewards = [name for name in logged if name not in METRICS and not name.startswith(_TRAINERS_PREFIXES)]
    evaluated = [f"eval_{name}" for name in (*from_rewards, "reward")]
    if len(by_function) == 1:  # Its chart would repeat that of the reward.
        by_function = []
    return [*from_rewards, "reward", *by_function, *evaluated, *_ALWAYS_CHARTED]


def _curve(history: History, name: str, unit: str) -> Curve:
    """A metric by "episodes" or "seconds". Seconds follow from the logged rate, so they leave out any pause."""
    curve = []
    seconds = 0.0
    last_timed_step = 0.0
    for entry in history:
        if entry.get("episodes_per_second"):
            episodes = (entry["step"] - last_timed_step) * history[-1]["episodes"] / history[-1]["step"]
            seconds += episodes / entry["episodes_per_second"]
            last_timed_step = entry["step"]
        if name in entry:
            curve.append((entry["episodes"] if unit == "episodes" else seconds, entry[name]))
    return curve


# Warnings


def warnings_of(history: History) -> dict[str, str]:
    """Advice on what has gone wrong in a run, each under the name of the metric that shows it."""
    found = {
        "frac_reward_zero_std": _equal_rewards_warning(history),
        "completions/clipped_ratio": _truncation_warning(history),
        "entropy": _entropy_warning(history),
        "eval_reward": _overfitting_warning(history),
    }
    return {metric: warning for metric, warning in found.items() if warning is not None}


def _equal_rewards_warning(history: History) -> str | None:
    fraction = _recent_mean(history, "frac_reward_zero_std")
    if fraction > 0.7:
        return (
            f"In {fraction:.0%} of the groups all completions earn the same, so their advantages are near zero. The "
            "prompts are too easy or too hard: choose others, give partial credit, or raise num_generations."
        )
    return None


def _truncation_warning(history: History) -> str | None:
    fraction = _recent_mean(history, "completions/clipped_ratio")
    if fraction > 0.5:
        return (
            f"{fraction:.0%} of the completions are cut off. If they are meant to end, raise max_completion_length, or "
            "set missing_eos_penalty."
        )
    return None


def _entropy_warning(history: History) -> str | None:
    entropy = _values(history, "entropy")
    if len(entropy) < 2 * _LOGS_AVERAGED:
        return None
    first = fmean(entropy[:_LOGS_AVERAGED])
    latest = fmean(entropy[-_LOGS_AVERAGED:])
    if latest < first / 5:
        return (
            f"Entropy has fallen from {first:.2f} to {latest:.2f}, so the policy has stopped exploring. Unless it "
            "has solved the task, lower learning_rate, or raise kl_coef or entropy_coef."
        )
    return None


def _overfitting_warning(history: History) -> str | None:
    """Between the first evaluation and the last, the training reward rose clearly, and the held-out one did not."""
    evaluations = [index for index, entry in enumerate(history) if "eval_reward" in entry]
    if len(evaluations) < 3:
        return None
    training = _values(history[evaluations[0] : evaluations[-1]], "reward")
    if len(training) < _LOGS_AVERAGED:
        return None
    half = _LOGS_AVERAGED // 2
    training_gain = fmean(training[-half:]) - fmean(training[:half])
    held_out_gain = history[evaluations[-1]]["eval_reward"] - history[evaluations[0]]["eval_reward"]
    spread = fmean(_values(history, "reward_std") or [0])
    if training_gain > spread / 2 and held_out_gain < training_gain / 5:
        return (
            f"The reward has risen by {training_gain:.2f} in training, but moved by {held_out_gain:+.2f} on the "
            "held-out prompts. The policy may be learning the training prompts by heart: give it more of them."
        )
    return None


def _values(history: History, name: str) -> list[float]:
    return [entry[name] for entry in history if name in entry]


def _recent_mean(history: History, name: str) -> float:
    """0 until there are enough logs."""
    values = _values(history, name)
    return fmean(values[-_LOGS_AVERAGED:]) if len(values) >= _LOGS_AVERAGED else 0.0
