"""Stacked bars and the hit rate over time, as inline SVG."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from .._analysis.accounting import Sums
from .numbers import duration, moment, short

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
# In SVG units, where y grows downwards.
_WIDTH = 520
_HEIGHT = 210
_LEFT_MARGIN = 44
_TOP_MARGIN = 10
_BOTTOM_MARGIN = 22
_BASELINE = _HEIGHT - _BOTTOM_MARGIN


class Layer(NamedTuple):
    """One part of each bar. `label` is not escaped, so it must be safe markup."""

    label: str
    colour: str


def stacked_bars(
    intervals: Sequence[tuple[float, Sums]], seconds: float, layers: Mapping[str, Layer], title: str
) -> str:
    """A figure with one bar for each interval, or "" if there is nothing to draw.

    Args:
        intervals: The start of each, and its tokens by name.
        seconds: The length of each.
        layers: The names to stack, from the bottom up.
        title: The label for screen readers. It is not escaped, so it must be safe markup.
    """
    peak = max((sum(tokens[name] for name in layers) for _, tokens in intervals), default=0)
    if not peak:
        return ""
    grid_step = round_step(peak / 4)
    axis_max = grid_step * math.ceil(peak / grid_step)
    token_height = (_BASELINE - _TOP_MARGIN) / axis_max
    slot_width = (_WIDTH - _LEFT_MARGIN) / len(intervals)
    parts: list[str] = []
    for value in range(0, axis_max + 1, grid_step):
        parts.append(_grid_line(_BASELINE - value * token_height, short(value)))
    for index, (start, tokens) in enumerate(intervals):
        x = _LEFT_MARGIN + index * slot_width
        y = float(_BASELINE)
        for name, (label, colour) in layers.items():
            if not tokens[name]:
                continue
            height = tokens[name] * token_height
            y -= height
            parts.append(
                f'<rect x="{x:.1f}" y="{y:.1f}" width="{slot_width * 0.88:.1f}" '
                f'height="{height:.1f}" fill="{colour}">'
                f"<title>{moment(start):%H:%M:%S} {label}: {tokens[name]:,}</title></rect>"
            )
    first_start, _ = intervals[0]
    parts += _time_axis(first_start, len(intervals) * seconds)
    return _figure(f"Tokens per {duration(seconds)}", title, parts)


def hit_rate_line(intervals: Sequence[tuple[float, int, int]], seconds: float) -> str:
    """A figure with a point for each interval that has prompts, or "" if none has.

    Args:
        intervals: The start of each, its hit tokens and its prompt tokens.
        seconds: The length of each.
    """
    if not any(tokens for _, _, tokens in intervals):
        return ""
    colour = COLOURS["reused"]
    full_height = _BASELINE - _TOP_MARGIN
    slot_width = (_WIDTH - _LEFT_MARGIN) / len(intervals)
    parts = [
        _grid_line(_BASELINE - share * full_height, f"{share:.0%}")
        for share in (0, 0.25, 0.5, 0.75, 1)
    ]
    points = []
    for index, (start, hit_tokens, tokens) in enumerate(intervals):
        if not tokens:
            continue
        x = _LEFT_MARGIN + (index + 0.5) * slot_width
        y = _BASELINE - hit_tokens / tokens * full_height
        points.append(f"{x:.1f},{y:.1f}")
        parts.append(
            f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2" fill="{colour}">'
            f"<title>{moment(start):%H:%M:%S} {hit_tokens / tokens:.1%}, "
            f"{hit_tokens:,} of {tokens:,} prompt tokens</title></circle>"
        )
    parts.append(
        f'<polyline points="{" ".join(points)}" fill="none" stroke="{colour}" '
        'pointer-events="none"/>'
    )
    first_start, _, _ = intervals[0]
    parts += _time_axis(first_start, len(intervals) * seconds)
    return _figure(f"Share of prompt tokens that hit, per {duration(seconds)}", "Hit rate", parts)


def _grid_line(y: float, label: str) -> str:
    return (
        f'<path class="grid" d="M{_LEFT_MARGIN} {y:.1f}H{_WIDTH}"/>'
        f'<text x="{_LEFT_MARGIN - 6}" y="{y + 4:.1f}" text-anchor="end">{label}</text>'
    )


def _figure(caption: str, title: str, parts: Sequence[str]) -> str:
    return (
        f"<figure><figcaption>{caption}, UTC</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{title}, over time">'
        f"{''.join(parts)}</svg></figure>"
    )


def _time_axis(start: float, span: float) -> Iterator[str]:
    for fraction, anchor in ((0, "start"), (1 / 3, "middle"), (2 / 3, "middle"), (1, "end")):
        when = moment(start + fraction * span)
        label = f"{when:%b %d %H:%M}" if span > 86_400 else f"{when:%H:%M:%S}"
        if span < 10:
            label += f".{when.microsecond // 10_000:02}"
        x = _LEFT_MARGIN + fraction * (_WIDTH - _LEFT_MARGIN)
        yield f'<text x="{x:.0f}" y="{_HEIGHT - 5}" text-anchor="{anchor}">{label}</text>'


def round_step(least: float) -> int:
    """The smallest of 1, 2, 5, 10, 20, 50 and so on that is at least `least`."""
    power: int = 10 ** max(0, math.floor(math.log10(least)))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
