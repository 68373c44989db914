"""Completions as HTML, with each token coloured by its reward and its advantage. All text is escaped."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from itertools import zip_longest

from ..rewards.protocol import prompt_text
from ..rollout import Episode

# Blue and orange can be told apart with any common colour blindness.
_POSITIVE_RGB = "30,130,230"
_NEGATIVE_RGB = "235,110,20"
_COLOUR_KEY = (
    f'<span style="background:rgba({_POSITIVE_RGB},.4)">above zero</span> or '
    f'<span style="background:rgba({_NEGATIVE_RGB},.4)">below</span>'
)
_MOST_REWARDS_WRITTEN_OUT = 8


def samples_section(columns: Mapping[str, Sequence[Episode]]) -> str:
    """A table with a column of episodes under each heading: one tab for all rewards, and one for each function."""
    if not columns:
        return ""
    functions = dict.fromkeys(
        name for episodes in columns.values() for episode in episodes for name in episode.by_function
    )
    tabs = []
    for function in (None, *functions):
        background = "advantage" if function is None else "credit"
        is_open = " open" if function is None else ""
        key = f"A token's background is its {background}, and the bar below it is its reward: {_COLOUR_KEY}."
        tabs.append(
            f'<details name="samples"{is_open}>'
            f"<summary>{escape(function or 'All rewards')}</summary>"
            f"<p>{key} Point at a token for the numbers.</p>{_table(columns, function)}</details>"
        )
    return f"<h2>Samples</h2>{''.join(reversed(tabs))}"


def _table(columns: Mapping[str, Sequence[Episode]], function: str | None) -> str:
    if function is not None:
        columns = {name: [_for_function(one, function) for one in episodes] for name, episodes in columns.items()}
    shown = [episode for episodes in columns.values() for episode in episodes]
    reward_scale = _largest_magnitude(episode.rewards for episode in shown)
    advantage_scale = _largest_magnitude(episode.advantages for episode in shown)
    cells = []
    for episodes in columns.values():
        if function:
            background = "credit"
        elif any(any(episode.advantages) for episode in episodes):
            background = "advantage"
        else:  # Each prompt has one completion and there is no critic, so there is no baseline.
            background = None
        cells.append([f"<td>{_episode(one, background, reward_scale, advantage_scale)}</td>" for one in episodes])
    rows = (f"<tr>{''.join(row)}</tr>" for row in zip_longest(*cells, fillvalue="<td></td>"))
    headings = "".join(f"<th>{escape(name)}</th>" for name in columns)
    return f'<table class="samples"><tr>{headings}</tr>{"".join(rows)}</table>'


def _for_function(episode: Episode, function: str) -> Episode:
    """The episode with one function's scores in place of all rewards, and its credit in place of the advantages."""
    zeros = [0.0] * len(episode.tokens)
    results = episode.by_function.get(function) or {"scores": zeros, "credit": zeros}
    return episode._replace(rewards=results["scores"], advantages=results["credit"])


def _largest_magnitude(rows: Iterable[Sequence[float]]) -> float:
    """Never 0, so that it can be divided by."""
    return max((abs(value) for row in rows for value in row), default=0) or 1


def _episode(episode: Episode, background: str | None, reward_scale: float, advantage_scale: float) -> str:
    """`background` is what a token's tooltip calls its advantage, or None to leave that out."""
    notes = dict(episode.extra)
    is_sampled = notes.pop("env_mask", None)
    # The larger rewards are written out too, unless there are too many to read.
    threshold = max(map(abs, episode.rewards), default=0) / 10
    writes_rewards = sum(abs(reward) > threshold for reward in episode.rewards) <= _MOST_REWARDS_WRITTEN_OUT

    parts = [f'<span class="prompt">{escape(prompt_text(episode.prompt))}</span>']
    tokens = zip(episode.tokens, episode.rewards, episode.advantages, strict=True)
    for index, (token, reward, advantage) in enumerate(tokens):
        text = escape(token.replace("\n", "↵"))
        if not text and index == len(episode.tokens) - 1:
            text = "∎"  # EOS has no text.
        if is_sampled and not is_sampled[index]:
            parts.append(f'<span class="environment">{text}</span>')
            continue
        if reward or advantage:
            fill = _colour(0.6 * advantage / advantage_scale)
            bar = _colour(reward / reward_scale)
            tooltip = f"reward {reward:+.2f}"
            if background:
                tooltip += f", {background} {advantage:+.2f}"
            text = f'<span class="token" style="background:{fill};border-color:{bar}" title="{tooltip}">{text}</span>'
        parts.append(text)
        if writes_rewards and abs(reward) > threshold:
            parts.append(f"<sup>{reward:+.1f}</sup>")
    parts += [f"<br><small>{escape(f'{name}: {value}')}</small>" for name, value in notes.items()]
    return "".join(parts)


def _colour(strength: float) -> str:
    """A CSS colour for a `strength` from -1 to 1."""
    return f"rgba({_POSITIVE_RGB if strength > 0 else _NEGATIVE_RGB},{abs(strength):.2f})"
