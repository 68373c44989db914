"""Line charts as inline SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

import numpy as np

Curve = Sequence[tuple[float, float]]
"""Points, as (x, y)."""
COLOURS = ("#2f74d0", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#888888")
"""Okabe and Ito's palette, but for the first and last. They can be told apart with any common colour blindness."""

_WIDTH = 300
_HEIGHT = 130
_LEFT_MARGIN = 56
_RIGHT_MARGIN = 10
_TOP_MARGIN = 8
_BOTTOM_MARGIN = 20


def line_chart(title: str, series: Sequence[Sequence[Curve]], unit: str = "episodes") -> str:
    """Draw one metric.

    Args:
        series: Each gets a line in a colour of its own. A series of several curves is drawn as their mean, in a band
            from the lowest to the highest of those that go that far.
        unit: What x counts.

    Returns:
        An HTML `<figure>`, or an empty string if no series has a point.
    """
    bands = {index: band for index, curves in enumerate(series) if (band := _band(curves)) is not None}
    if not bands:
        return ""
    axes = _Axes.around(np.concatenate(list(bands.values()), axis=1), is_rate=title.endswith("_rate"))

    shapes = axes.grid(unit)
    last_values = []
    for index, (xs, means, lows, highs) in bands.items():
        colour = COLOURS[index % len(COLOURS)]
        if len(series[index]) > 1:
            outline = f"{axes.points(xs, lows)} {axes.points(xs[::-1], highs[::-1])}"
            shapes.append(f'<polygon fill="{colour}" points="{outline}"/>')
        shapes.append(f'<polyline stroke="{colour}" points="{axes.points(xs, means)}"/>')
        x, y = axes.position(xs[-1], means[-1])
        shapes.append(f'<circle fill="{colour}" cx="{x}" cy="{y}" r="2.5"/>')
        last_values.append(f'<b style="color:{colour}">{means[-1]:.3g}</b>')
    return (
        f"<figure><figcaption>{escape(title)} {' '.join(last_values)}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)} by {unit}">{"".join(shapes)}'
        "</svg></figure>"
    )


def _band(curves: Sequence[Curve]) -> np.ndarray | None:
    """(4, points): each x of any curve, and the curves' mean, lowest and highest y there. None if there is no point."""
    finite = [sorted((x, y) for x, y in curve if math.isfinite(y)) for curve in curves]
    arrays = [np.array(points).T for points in finite if points]
    if not arrays:
        return None
    all_xs = np.unique(np.concatenate([xs for xs, _ in arrays]))
    # Past its own end a curve is NaN, and so takes no part.
    all_ys = np.stack([np.interp(all_xs, xs, ys, right=np.nan) for xs, ys in arrays])
    return np.stack([all_xs, np.nanmean(all_ys, 0), np.nanmin(all_ys, 0), np.nanmax(all_ys, 0)])


@dataclass(frozen=True)
class _Axes:
    """Maps x from 0 to `end`, and y from `low` to `high`, onto the picture."""

    end: float
    low: float
    high: float

    @classmethod
    def around(cls, band: np.ndarray, *, is_rate: bool) -> "_Axes":
        xs, _, lows, highs = band
        end = max(xs.max(), 1)
        low = lows.min()
        high = highs.max()
        if is_rate and 0 <= low <= high <= 1:
            return cls(end, 0, 1)
        if low == high:
            return cls(end, low - 1, high + 1)
        return cls(end, low, high)

    def position(self, x: float, y: float) -> tuple[float, float]:
        across = x / self.end * (_WIDTH - _LEFT_MARGIN - _RIGHT_MARGIN)
        down = (self.high - y) / (self.high - self.low) * (_HEIGHT - _TOP_MARGIN - _BOTTOM_MARGIN)
        return round(_LEFT_MARGIN + across, 1), round(_TOP_MARGIN + down, 1)

    def points(self, xs: np.ndarray, ys: np.ndarray) -> str:
        """The value of an SVG `points` attribute."""
        return " ".join("{},{}".format(*self.position(x, y)) for x, y in zip(xs, ys, strict=True))

    def grid(self, unit: str) -> list[str]:
        """Three level lines with their values, and a label at each end of the x axis."""
        shapes = []
        for level in (self.low, (self.low + self.high) / 2, self.high):
            left, y = self.position(0, level)
            right, _ = self.position(self.end, level)
            shapes.append(f'<line x1="{left}" x2="{right}" y1="{y}" y2="{y}"/>')
            shapes.append(f'<text x="{left - 5}" y="{y + 3}" text-anchor="end">{level:.3g}</text>')
        baseline = _HEIGHT - 4
        shapes.append(f'<text x="{_LEFT_MARGIN}" y="{baseline}">0</text>')
        shapes.append(
            f'<text x="{_WIDTH - _RIGHT_MARGIN}" y="{baseline}" text-anchor="end">{self.end:,.0f} {unit}</text>'
        )
        return shapes
