"""A run as one self-contained web page, with advice from its logs. All text from users and models is escaped."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from itertools import zip_longest
from pathlib import Path
from statistics import fmean
from string import Template

from ..rewards.protocol import prompt_text
from ..rollout import METRICS, Episode, Evaluation
from .charts import COLOURS, line_chart

History = Sequence[Mapping[str, float]]
_LOGS = 4
"""A warning rests on the mean of this many."""

SAMPLES, LATEST = 32, "The latest rollout"
_CHARTED = (
    *("kl", "entropy", "clip_fraction", "value_loss", "explained_variance", "grad_norm", "completions/mean_length"),
    *("completions/clipped_ratio", "frac_reward_zero_std", "tools/failure_frequency", "episodes_per_second"),
)
_GOOD, _BAD = "30,130,230", "235,110,20"  # blue and orange: told apart with any common colour blindness
_KEY = f'<span style="background:rgba({_GOOD},.4)">above zero</span> or '
_KEY += f'<span style="background:rgba({_BAD},.4)">below</span>'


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
    unit = "token" if any("num_tokens" in entry for entry in history) else "completion"  # GRPOTrainer's is TRL's
    body = [f"<p>{last['episodes']:,} episodes in {last['step']:,} steps. KL is in nats a {unit}.</p>"]
    body += [f'<p class="warning">{escape(text)}</p>' for text in warnings_of(history).values()]
    body += [_figures(samples["Before"], samples["After"])] if samples.keys() >= {"Before", "After"} else []
    body += [_charts("While training", [[history]], "episodes"), _samples(samples)]
    return _page(f"PPO: {name}", body)


def comparison_page(runs: Sequence[tuple[str, list[History]]], settings: Mapping[str, list[str]]) -> str:
    """Each of `runs` has a name and a history for each seed, and `settings` a value for each of `runs`."""
    names = (f'<th style="color:{COLOURS[i % len(COLOURS)]}">{escape(name)}</th>' for i, (name, _) in enumerate(runs))
    rows = ("".join(f"<td>{escape(cell)}</td>" for cell in (name, *values)) for name, values in settings.items())
    table = (
        f"<table><tr><th>Where they differ</th>{''.join(names)}</tr>{''.join(f'<tr>{x}</tr>' for x in rows)}</table>"
    )
    series = [[[entry for entry in history if "episodes" in entry] for history in own] for _, own in runs]
    note = "<p>Runs that differ only in their seed make one band, around the mean of those that went that far.</p>"
    charts = _charts("By episodes", series, "episodes"), _charts("By time", series, "seconds")
    return _page("Runs compared", [note, table, *charts])


def _page(title: str, body: Iterable[str]) -> str:
    template = Template(Path(__file__).with_suffix(".html").read_text(encoding="utf-8"))
    return template.substitute(title=escape(title), body="\n".join(body))


def _charts(heading: str, series: Sequence[Sequence[History]], unit: str) -> str:
    names = _chart_names([entry for histories in series for history in histories for entry in history])
    charts = (line_chart(name, [[_curve(x, name, unit) for x in own] for own in series], unit) for name in names)
    return f'<h2>{heading}</h2><div class="charts">{"".join(charts)}</div>'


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


def _curve(history: History, name: str, unit: str) -> list[tuple[float, float]]:
    """Seconds follow from the logged rate, so they leave out the time in which a run was stopped."""
    curve, seconds, step = [], 0.0, 0.0
    for entry in history:
        if entry.get("episodes_per_second"):
            episodes = (entry["step"] - step) * history[-1]["episodes"] / history[-1]["step"]
            seconds, step = seconds + episodes / entry["episodes_per_second"], entry["step"]
        curve += [(entry["episodes"] if unit == "episodes" else seconds, entry[name])] if name in entry else []
    return curve


def _samples(samples: Mapping[str, Evaluation]) -> str:
    """A tab for all rewards together, and one for each function."""
    columns = {name: each.episodes[:SAMPLES] for name, each in samples.items()}
    functions = dict.fromkeys(name for own in columns.values() for one in own for name in one.by_function)
    tabs = []
    for function in (None, *functions):
        tinted = "advantage" if function is None else "credit"
        key = f"A token's background is its {tinted}, and the bar below it is its reward: {_KEY}."
        tabs.append(
            f'<details name="samples"{" open" * (function is None)}>'
            f"<summary>{escape(function or 'All rewards')}</summary>"
            f"<p>{key} Point at a token for the numbers.</p>{_table(columns, function)}</details>"
        )
    return f"<h2>Samples</h2>{''.join(tabs[::-1])}" if columns else ""


def _table(columns: Mapping[str, Sequence[Episode]], function: str | None) -> str:
    views = {name: [_view(one, function) for one in own] for name, own in columns.items()}
    shown = [one for own in views.values() for one in own]
    scales = [_largest(getattr(one, kind) for one in shown) for kind in ("rewards", "advantages")]
    cells = []
    for own in views.values():
        # Where each prompt has one completion and there is no critic, there is nothing to compare it with.
        tinted = "credit" if function else "advantage" if any(any(one.advantages) for one in own) else None
        cells.append([f"<td>{_episode(one, tinted, *scales)}</td>" for one in own])
    rows = (f"<tr>{''.join(row)}</tr>" for row in zip_longest(*cells, fillvalue="<td></td>"))
    head = "".join(f"<th>{escape(name)}</th>" for name in columns)
    return f'<table class="samples"><tr>{head}</tr>{"".join(rows)}</table>'


def _view(episode: Episode, function: str | None) -> Episode:
    """With one function's scores and credit in place of all rewards and the advantages."""
    if function is None:
        return episode
    own = episode.by_function.get(function) or dict.fromkeys(["scores", "credit"], [0.0] * len(episode.tokens))
    return episode._replace(rewards=own["scores"], advantages=own["credit"])


def _largest(rows: Iterable[Sequence[float]]) -> float:
    return max((abs(value) for row in rows for value in row), default=0) or 1


def _episode(episode: Episode, tinted: str | None, reward_scale: float, advantage_scale: float) -> str:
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
        title = f"reward {reward:+.2f}" + (f", {tinted} {advantage:+.2f}" if tinted else "")
        token = f'<span class="token" style="{style}" title="{title}">{escape(shown)}</span>'
        marks.append(token if reward or advantage else escape(shown))
        if abs(reward) > least and few_rewards:
            marks.append(f"<sup>{reward:+.1f}</sup>")
    marks += [f"<br><small>{escape(f'{name}: {value}')}</small>" for name, value in extra.items()]
    return "".join(marks)


def _colour(strength: float) -> str:
    return f"rgba({_GOOD if strength > 0 else _BAD},{abs(strength):.2f})"
