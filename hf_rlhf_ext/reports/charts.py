"""Line charts as inline SVG."""

import math
from collections.abc import Sequence
from html import escape

import numpy as np

Curve = Sequence[tuple[float, float]]
COLOURS = ("#2f74d0", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#888888")
"""But for the first and last, Okabe and Ito's: told apart with any common colour blindness."""
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 300, 130, 56, 10, 8, 20


def line_chart(title: str, series: Sequence[Sequence[Curve]], unit: str = "episodes") -> str:
    """A figure with a line for each of `series`, or nothing if none has a point.

    A series of several curves is drawn as their mean, in a band from the least to the most of those that go that far.
    """
    bands = {index: band for index, curves in enumerate(series) if (band := _band(curves)) is not None}
    if not bands:
        return ""
    xs, _, lows, highs = np.concatenate(list(bands.values()), axis=1)
    end, low, high = max(xs.max(), 1), lows.min(), highs.max()
    if title.endswith("_rate") and 0 <= low <= high <= 1:
        low, high = 0, 1
    elif low == high:
        low, high = low - 1, high + 1

    def at(x: float, y: float) -> tuple[float, float]:
        across, down = x / end, (high - y) / (high - low)
        return round(_LEFT + across * (_WIDTH - _LEFT - _RIGHT), 1), round(_TOP + down * (_HEIGHT - _TOP - _BOTTOM), 1)

    def points(xs: np.ndarray, ys: np.ndarray) -> str:
        return " ".join("{},{}".format(*at(x, y)) for x, y in zip(xs, ys, strict=True))

    marks = []
    for level in (low, (low + high) / 2, high):
        (left, y), (right, _) = at(0, level), at(end, level)
        marks.append(f'<line x1="{left}" x2="{right}" y1="{y}" y2="{y}"/>')
        marks.append(f'<text x="{left - 5}" y="{y + 3}" text-anchor="end">{level:.3g}</text>')
    marks.append(f'<text x="{_LEFT}" y="{_HEIGHT - 4}">0</text>')
    marks.append(f'<text x="{_WIDTH - _RIGHT}" y="{_HEIGHT - 4}" text-anchor="end">{end:,.0f} {unit}</text>')
    figures = []
    for index, (xs, means, lows, highs) in bands.items():
        colour, (x, y) = COLOURS[index % len(COLOURS)], at(xs[-1], means[-1])
        if len(series[index]) > 1:
            marks.append(f'<polygon fill="{colour}" points="{points(xs, lows)} {points(xs[::-1], highs[::-1])}"/>')
        marks.append(f'<polyline stroke="{colour}" points="{points(xs, means)}"/>')
        marks.append(f'<circle fill="{colour}" cx="{x}" cy="{y}" r="2.5"/>')
        figures.append(f'<b style="color:{colour}">{means[-1]:.3g}</b>')
    return (
        f"<figure><figcaption>{escape(title)} {' '.join(figures)}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)} by {unit}">{"".join(marks)}'
        "</svg></figure>"
    )


def _band(curves: Sequence[Curve]) -> np.ndarray | None:
    """(4, points): x, and there the mean, least and most of the curves."""
    finite = [np.array(own).T for curve in curves if (own := sorted((x, y) for x, y in curve if math.isfinite(y)))]
    if not finite:
        return None
    xs = np.unique(np.concatenate([curve[0] for curve in finite]))
    ys = np.stack([np.interp(xs, x, y, right=np.nan) for x, y in finite])
    return np.stack([xs, np.nanmean(ys, 0), np.nanmin(ys, 0), np.nanmax(ys, 0)])
