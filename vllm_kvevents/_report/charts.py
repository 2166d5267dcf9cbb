"""Stacked bars over time, as inline SVG."""

import math
from collections.abc import Iterator, Sequence

from .._analysis.accounting.timeline import Timeline
from .tables import duration, moment, short

# Told apart with the common kinds of colour blindness. Grey is work that nothing could avoid.
COLOURS = {
    "reused": "#009e73",
    "loaded": "#56b4e9",
    "in_place": "#7b61c9",
    "unlabelled": "#7d7461",
    "new": "#e69f00",
    "cold": "#b4bcc6",
    "evicted": "#d55e00",
    "other_server": "#0072b2",
    "other_tier": "#cc79a7",
    "duplicate": "#d9c400",
}
_WIDTH, _HEIGHT = 520, 210
_LEFT, _TOP, _BOTTOM = 44, 10, 22


def stacked_bars(timeline: Timeline, names: Sequence[str], title: str) -> str:
    """One bar for each interval, with `names` from the bottom up. `title` must be safe markup."""
    intervals = timeline.intervals()
    peak = max((sum(tokens[name] for name in names) for _, tokens in intervals), default=0)
    if not peak:
        return ""
    step = _round_step(peak / 4)
    ceiling, floor = step * math.ceil(peak / step), _HEIGHT - _BOTTOM
    scale, width = (floor - _TOP) / ceiling, (_WIDTH - _LEFT) / len(intervals)
    parts = []
    for value in range(0, ceiling + 1, step):
        y, label = floor - value * scale, short(value)
        parts.append(f'<path class="grid" d="M{_LEFT} {y:.1f}H{_WIDTH}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y + 4:.1f}" text-anchor="end">{label}</text>')
    for index, (start, tokens) in enumerate(intervals):
        y = float(floor)
        for name in (name for name in names if tokens[name]):
            y -= tokens[name] * scale
            parts.append(
                f'<rect x="{_LEFT + index * width:.1f}" y="{y:.1f}" width="{width * 0.88:.1f}" '
                f'height="{tokens[name] * scale:.1f}" fill="{COLOURS[name]}">'
                f"<title>{moment(start):%H:%M:%S} {name}: {tokens[name]:,}</title></rect>"
            )
    parts += _time_axis(intervals[0][0], len(intervals) * timeline.seconds)
    return (
        f"<figure><figcaption>Tokens per {duration(timeline.seconds)}, UTC</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{title}, over time">'
        f"{''.join(parts)}</svg></figure>"
    )


def _time_axis(start: float, span: float) -> Iterator[str]:
    for fraction, anchor in ((0, "start"), (1 / 3, "middle"), (2 / 3, "middle"), (1, "end")):
        when = moment(start + fraction * span)
        label = f"{when:%b %d %H:%M}" if span > 86_400 else f"{when:%H:%M:%S}"
        if span < 10:
            label += f".{when.microsecond // 10_000:02}"
        x = _LEFT + fraction * (_WIDTH - _LEFT)
        yield f'<text x="{x:.0f}" y="{_HEIGHT - 5}" text-anchor="{anchor}">{label}</text>'


def _round_step(least: float) -> int:
    power: int = 10 ** max(0, math.floor(math.log10(least)))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
