"""A PPO run as one self-contained web page. All text from users and models is escaped."""

from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from string import Template
from typing import Any

from ..rewards.protocol import prompt_text
from ..rollouts.evaluation import Episode, Evaluation
from ..rollouts.metrics import NAMES
from .charts import line_chart

_SAMPLES = 32
_CHARTED = ("reward", "kl", "entropy", "explained_variance", "clip_fraction", "completions/mean_length")
_GOOD, _BAD = "30,130,230", "235,110,20"  # blue and orange: told apart with any common colour blindness


def write_report(trainer: Any, *, before: Evaluation, after: Evaluation) -> None:
    """Write `report.html` in a `PPOTrainer`'s `output_dir`, and print the gist. Give two results of its `sample`."""
    if not trainer.args.should_save:
        return
    history = [entry for entry in trainer.state.log_history if "episodes" in entry]
    path = Path(trainer.args.output_dir, "report.html")
    episodes = history[-1]["episodes"] if history else 0
    page = Template(Path(__file__).with_suffix(".html").read_text(encoding="utf-8")).substitute(
        title=escape(f"PPO: {path.absolute().parent.name}"),
        subtitle=f"{episodes:,} episodes in {trainer.state.global_step:,} steps. "
        f"Each evaluation has {len(after.episodes):,} completions; KL is in nats a completion.",
        figures=_figures(before, after),
        charts="".join(line_chart(name, _curve(history, name)) for name in _chart_names(history, after)),
        key=f'<span style="background:rgba({_GOOD},.4)">above zero</span> or '
        f'<span style="background:rgba({_BAD},.4)">below</span>',
        samples=_samples(before.episodes[:_SAMPLES], after.episodes[:_SAMPLES]),
    )
    path.write_text(page, encoding="utf-8", errors="replace")
    print(_gist(before, after), f"\nReport: {path}", sep="\n")


def _gist(before: Evaluation, after: Evaluation) -> str:
    lines = [f"\n{'':32}{'before':>9}{'after':>9}"]
    lines += [f"{name:32}{was:9.3f}{now:9.3f}" for name, was, now in _compared(before, after)]
    for label, evaluation in (("Before", before), ("After", after)):
        lines.append(f"\n{label}:")
        # repr: a completion may hold newlines, or codes that a terminal would obey.
        lines += [f"  {prompt_text(one.prompt)[-80:]!r} -> {one.completion!r}" for one in evaluation.episodes[:4]]
    return "\n".join(lines)


def _compared(before: Evaluation, after: Evaluation) -> list[tuple[str, float, float]]:
    rows = [(name, before.metrics[name], now) for name, now in after.metrics.items() if name in before.metrics]
    return sorted(rows, key=lambda row: (row[0] in NAMES or "/" in row[0], "/" in row[0]))  # the run's own first


def _figures(before: Evaluation, after: Evaluation) -> str:
    columns = _compared(before, after)
    return (
        f"<tr><th></th>{''.join(f'<th>{escape(name)}</th>' for name, _, _ in columns)}</tr>"
        f"<tr><th>Before</th>{''.join(f'<td>{was:.2f}</td>' for _, was, _ in columns)}</tr>"
        f"<tr><th>After</th>{''.join(f'<td><b>{now:.2f}</b></td>' for _, _, now in columns)}</tr>"
    )


def _chart_names(history: Sequence[dict[str, Any]], after: Evaluation) -> list[str]:
    logged = list(dict.fromkeys(name for entry in history for name in entry))
    each_function = [name for name in logged if name.startswith("rewards/")]
    own = [name for name in logged if name in after.metrics and name not in (*NAMES, *each_function)]
    evaluated = [name for name in logged if name.removeprefix("eval_") in (*own, "reward") and name.startswith("eval_")]
    return [*own, *_CHARTED, *(each_function if len(each_function) > 1 else []), *evaluated, "episodes_per_second"]


def _curve(history: Sequence[dict[str, Any]], name: str) -> list[tuple[float, float]]:
    return [(entry["episodes"], entry[name]) for entry in history if name in entry]


def _samples(before: Sequence[Episode], after: Sequence[Episode]) -> str:
    scales = [_largest(getattr(one, kind) for one in [*before, *after]) for kind in ("rewards", "advantages")]
    return "".join(
        f"<tr>{''.join(f'<td>{_episode(one, *scales)}</td>' for one in pair)}</tr>"
        for pair in zip(before, after, strict=False)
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
