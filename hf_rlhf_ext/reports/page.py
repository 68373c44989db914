"""A run as one self-contained web page, with advice from its logs. All text from users and models is escaped."""

import math
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path
from statistics import fmean
from string import Template

from ..rewards.protocol import prompt_text
from ..rollout import METRICS, Episode, Evaluation

History = Sequence[Mapping[str, float]]
_LOGS = 4
"""A warning rests on the mean of this many."""

SAMPLES = 32
_CHARTED = (
    *("kl", "entropy", "clip_fraction", "value_loss", "explained_variance", "grad_norm", "completions/mean_length"),
    *("completions/clipped_ratio", "frac_reward_zero_std", "tools/failure_frequency", "episodes_per_second"),
)
_GOOD, _BAD = "30,130,230", "235,110,20"  # blue and orange: told apart with any common colour blindness
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 300, 130, 44, 10, 8, 20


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
    evaluated = [index for index, entry in enumerate(history) if "eval_reward" in entry]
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


def page_of(name: str, history: History, samples: Mapping[str, Evaluation]) -> str:
    history = [entry for entry in history if "episodes" in entry]
    last = history[-1] if history else {"episodes": 0, "step": 0}
    return Template(Path(__file__).with_suffix(".html").read_text(encoding="utf-8")).substitute(
        title=escape(f"PPO: {name}"),
        subtitle=f"{last['episodes']:,} episodes in {last['step']:,} steps. KL is in nats a completion.",
        warnings="".join(f'<p class="warning">{escape(text)}</p>' for text in warnings_of(history).values()),
        figures=_figures(*samples.values()) if len(samples) == 2 else "",
        charts="".join(line_chart(name, _curve(history, name)) for name in _chart_names(history)),
        key=f'<span style="background:rgba({_GOOD},.4)">above zero</span> or '
        f'<span style="background:rgba({_BAD},.4)">below</span>',
        samples=_samples({name: each.episodes[:SAMPLES] for name, each in samples.items()}),
    )


def compared(before: Evaluation, after: Evaluation) -> list[tuple[str, float, float]]:
    rows = [(name, before.metrics[name], now) for name, now in after.metrics.items() if name in before.metrics]
    return sorted(rows, key=lambda row: (row[0] in METRICS or "/" in row[0], "/" in row[0]))  # the run's own first


def _figures(before: Evaluation, after: Evaluation) -> str:
    cells = (
        f"<div><small>{escape(name)}</small>{was:.2f} → <b>{now:.2f}</b></div>"
        for name, was, now in compared(before, after)
    )
    return f'<h2>On the evaluation prompts, before and after</h2><div class="figures">{"".join(cells)}</div>'


def _chart_names(history: History) -> list[str]:
    """What the run's own rewards logged comes first."""
    logged = list(dict.fromkeys(name for entry in history if "loss" in entry for name in entry))
    each_function = [name for name in logged if name.startswith("rewards/")]
    own = [
        name
        for name in logged
        if name not in (*METRICS, *each_function) and not name.startswith(("train_", "num_input"))
    ]
    evaluated = [f"eval_{name}" for name in (*own, "reward")]
    return [*own, "reward", *(each_function if len(each_function) > 1 else []), *evaluated, *_CHARTED]


def _curve(history: History, name: str) -> list[tuple[float, float]]:
    return [(entry["episodes"], entry[name]) for entry in history if name in entry]


def _samples(columns: Mapping[str, Sequence[Episode]]) -> str:
    shown = [one for episodes in columns.values() for one in episodes]
    scales = [_largest(getattr(one, kind) for one in shown) for kind in ("rewards", "advantages")]
    return f"<tr>{''.join(f'<th>{escape(name)}</th>' for name in columns)}</tr>" + "".join(
        f"<tr>{''.join(f'<td>{_episode(one, *scales)}</td>' for one in row)}</tr>"
        for row in zip(*columns.values(), strict=False)
    )


def _largest(rows: Iterable[Sequence[float]]) -> float:
    return max((abs(value) for row in rows for value in row), default=0) or 1


def _episode(episode: Episode, reward_scale: float, advantage_scale: float) -> str:
    marks = [f'<span class="prompt">{escape(prompt_text(episode.prompt))}</span>']
    extra = dict(episode.extra)
    sampled = extra.pop("env_mask", None)
    least = max(map(abs, episode.rewards), default=0) / 10
    few_rewards = sum(abs(reward) > least for reward in episode.rewards) <= 8
    for index, (token, reward, advantage) in enumerate(
        zip(episode.tokens, episode.rewards, episode.advantages, strict=True)
    ):
        shown = token.replace("\n", "↵") or ("∎" if index == len(episode.tokens) - 1 else "")
        if sampled and not sampled[index]:
            marks.append(f'<span class="environment">{escape(shown)}</span>')
            continue
        style = f"background:{_colour(0.6 * advantage / advantage_scale)};border-color:{_colour(reward / reward_scale)}"
        title = f"reward {reward:+.2f}, advantage {advantage:+.2f}"
        marks.append(f'<span class="token" style="{style}" title="{title}">{escape(shown)}</span>')
        if abs(reward) > least and few_rewards:
            marks.append(f"<sup>{reward:+.1f}</sup>")
    marks += [f"<br><small>{escape(f'{name}: {value}')}</small>" for name, value in extra.items()]
    return "".join(marks)


def _colour(strength: float) -> str:
    return f"rgba({_GOOD if strength > 0 else _BAD},{abs(strength):.2f})"


def line_chart(title: str, points: Sequence[tuple[float, float]]) -> str:
    """A figure of (episodes, value) points, or nothing if there are none."""
    if not (points := [(x, y) for x, y in points if math.isfinite(y)]):
        return ""
    end = max(max(x for x, _ in points), 1)
    low, high = min(y for _, y in points), max(y for _, y in points)
    if title.endswith("_rate") and 0 <= low <= high <= 1:
        low, high = 0, 1
    elif low == high:
        low, high = low - 1, high + 1

    def at(x: float, y: float) -> tuple[float, float]:
        across, down = x / end, (high - y) / (high - low)
        return round(_LEFT + across * (_WIDTH - _LEFT - _RIGHT), 1), round(_TOP + down * (_HEIGHT - _TOP - _BOTTOM), 1)

    marks = []
    for level in (low, (low + high) / 2, high):
        (left, y), (right, _) = at(0, level), at(end, level)
        marks.append(f'<line x1="{left}" x2="{right}" y1="{y}" y2="{y}"/>')
        marks.append(f'<text x="{left - 5}" y="{y + 3}" text-anchor="end">{level:.3g}</text>')
    marks.append(f'<text x="{_LEFT}" y="{_HEIGHT - 4}">0</text>')
    marks.append(f'<text x="{_WIDTH - _RIGHT}" y="{_HEIGHT - 4}" text-anchor="end">{end:,.0f} episodes</text>')
    line = " ".join("{},{}".format(*at(*point)) for point in points)
    last_x, last_y = at(*points[-1])
    return (
        f"<figure><figcaption>{escape(title)} <b>{points[-1][1]:.3g}</b></figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)} by episode">{"".join(marks)}'
        f'<polyline points="{line}"/><circle cx="{last_x}" cy="{last_y}" r="2.5"/></svg></figure>'
    )
