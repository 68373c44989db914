"""Line charts as inline SVG."""

import math
from collections.abc import Sequence
from html import escape

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 300, 130, 44, 10, 8, 20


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
