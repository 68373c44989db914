"""The race of `rules` as one SVG: each run's held-out score by its seconds of training."""

import math
from collections.abc import Iterable
from pathlib import Path

from hf_rlhf_ext.reports.charts import COLOURS
from hf_rlhf_ext.reports.runs import read_report

_SIDES = {"span": "Here, dense", "share": "Here, one number", "trl": "TRL, one number"}
_SECONDS, _SCORES = (10, 1200), (0.15, 0.6)


def race_plot(folder: Path, goal: float) -> str:
    def line(points: Iterable[tuple[float, float]], style: str) -> str:
        return f'<polyline points="{" ".join("{},{}".format(*_at(*point)) for point in points)}" fill="none" {style}/>'

    def text(point: tuple[float, float], words: str, style: str = "") -> str:
        return f'<text x="{point[0]}" y="{point[1]}" {style}>{words}</text>'

    marks = [text((50, 20), "Share of rules kept on held-out prompts. A line is one seed, and stops at the goal.")]
    for score in (0.2, 0.3, 0.4, 0.5, goal):
        dashes = ' stroke-dasharray="4"' * (score == goal)
        marks += [line([(x, score) for x in _SECONDS], f'stroke="#bbb"{dashes}')]
        marks += [text((12, _at(_SECONDS[0], score)[1] + 4), f"{score:.2f}")]
    marks += [text((_at(x, 0)[0], 262), f"{x:,} s", 'text-anchor="middle"') for x in (30, 100, 300, 1000)]
    for index, ((side, name), colour) in enumerate(zip(_SIDES.items(), COLOURS, strict=False)):
        marks += [text((500, 150 + 18 * index), name, f'fill="{colour}" font-weight="bold"')]
        for run in sorted(folder.glob(f"{side}-*")):
            points = [(entry["seconds"], entry["held_out_rate"]) for entry in read_report(run).history]
            marks += [line(points, f'stroke="{colour}" stroke-width="2"')]
            marks += ['<circle cx="{}" cy="{}" r="4" fill="{}"/>'.format(*_at(*points[-1]), colour)]
    frame = 'xmlns="http://www.w3.org/2000/svg" width="660" height="275" font-family="sans-serif" font-size="13"'
    return "\n".join([f"<svg {frame}>", '<rect width="660" height="275" fill="white"/>', *marks, "</svg>\n"])


def _at(seconds: float, score: float) -> tuple[int, int]:
    """Time is logarithmic, and the untrained model stands at its left end."""
    across = math.log(max(seconds / _SECONDS[0], 1), _SECONDS[1] / _SECONDS[0])
    return round(50 + 590 * across), round(245 - 210 * (score - _SCORES[0]) / (_SCORES[1] - _SCORES[0]))
