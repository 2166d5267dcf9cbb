"""Hit rate against cache size, as inline SVG. Sizes are on a logarithmic axis."""

import math
from collections.abc import Iterator, Sequence
from html import escape

from .._analysis.advice.curves import SizeCurve
from .._analysis.replay.schedulers import as_flags
from .._text import printable
from .charts import COLOURS, round_step
from .numbers import short
from .plan import Plan

# In SVG units, where y grows downwards.
_WIDTH = 520
_HEIGHT = 290
_LEFT = 60
_RIGHT = 500
_TOP = 18
_BOTTOM = 236
_LINE_HEIGHT = 14
_MOST_SIZE_LABELS = 7
_LETTER_WIDTH = 6.5  # at most, on average


class _Axes:
    """Maps sizes and hits to the figure."""

    def __init__(self, plan: Plan, curve: SizeCurve) -> None:
        self.smallest = curve.points[0].blocks
        self.largest = curve.points[-1].blocks
        self._prompt_tokens = plan.prompt_tokens
        most_hits = max(plan.ceiling_hit_tokens, curve.points[-1].hit_tokens)
        ceiling = max(1.0, 100 * most_hits / plan.prompt_tokens)
        self.percent_step = round_step(ceiling / 7)
        self.top_percent = self.percent_step * math.ceil(ceiling / self.percent_step)

    def x(self, blocks: float) -> float:
        fraction = math.log(blocks / self.smallest) / math.log(self.largest / self.smallest)
        return round(_LEFT + fraction * (_RIGHT - _LEFT), 1)

    def y(self, hit_tokens: int) -> float:
        return self.y_of_percent(100 * hit_tokens / self._prompt_tokens)

    def y_of_percent(self, percent: float) -> float:
        return round(_BOTTOM - percent / self.top_percent * (_BOTTOM - _TOP), 1)

    def round_sizes(self) -> list[int]:
        """The sizes to label: round multiples of the powers of ten, as many as fit."""
        for factors in ((1, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,)):
            sizes = [factor * 10**power for power in range(19) for factor in factors]
            sizes = [size for size in sizes if self.smallest <= size <= self.largest]
            if len(sizes) <= _MOST_SIZE_LABELS:
                break
        return sizes[:: math.ceil(len(sizes) / _MOST_SIZE_LABELS)]


class _Labels:
    """Places texts within the figure, and clear of each other."""

    def __init__(self) -> None:
        self._taken: list[tuple[float, float, float]] = []  # left, right and baseline

    def place(self, words: str, x: float, y: float, kind: str) -> str:
        """A text that starts at this point, or on the nearest line that is free."""
        width = _LETTER_WIDTH * len(words)
        left = min(x, _WIDTH - width)
        lowest = _BOTTOM - 4

        def is_free(baseline: float) -> bool:
            return _LINE_HEIGHT - 4 <= baseline <= lowest and not any(
                left < end and start < left + width and abs(baseline - other) < _LINE_HEIGHT
                for start, end, other in self._taken
            )

        lines = (min(y, lowest) + step * _LINE_HEIGHT for step in (0, 1, -1, 2, -2, 3, -3))
        baseline = next(filter(is_free, lines), y)
        self._taken.append((left, left + width, baseline))
        return _text(left, baseline, words, "start", kind)


def curve_chart(plan: Plan, curves: Sequence[SizeCurve], title: str) -> str:
    """A figure of curves that vary the same size. The first is that of today's setup, if any.

    `title` is the label for screen readers.
    """
    first = curves[0]
    axes = _Axes(plan, first)
    labels = _Labels()
    parts = [*_unfilled(axes, first, labels), *_grid(plan, axes), *_ceiling(plan, axes, labels)]
    legend = []
    for curve in curves:
        colour = COLOURS["other_server" if curve is first else "reused"]
        colour = COLOURS["in_place"] if curve.base.engine_flags and curve is not first else colour
        points = " ".join(f"{axes.x(p.blocks)},{axes.y(p.hit_tokens)}" for p in curve.points)
        parts.append(
            f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>'
        )
        if curve.base.replayed_on == "vllm":  # only these sizes were replayed
            places = ((axes.x(p.blocks), axes.y(p.hit_tokens)) for p in curve.points)
            parts += [f'<circle cx="{x}" cy="{y}" r="2.5" fill="{colour}"/>' for x, y in places]
        name = f"{curve.base.routing} routing" if curve.base.servers > 1 else "one server"
        if curve.base.engine_flags:
            name = escape(printable(as_flags(tuple(curve.base.engine_flags.items()))))
        legend.append(f'<span class="key" style="background:{colour}"></span>{name}')
    parts += _marks(plan, axes, first, labels)
    return (
        f"<figure><figcaption>{' &nbsp; '.join(legend)}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">'
        f"{''.join(parts)}</svg></figure>"
    )


def _grid(plan: Plan, axes: _Axes) -> Iterator[str]:
    for percent in range(0, axes.top_percent + 1, axes.percent_step):
        y = axes.y_of_percent(percent)
        yield f'<path class="grid" d="M{_LEFT} {y}H{_RIGHT}"/>'
        yield _text(_LEFT - 6, y + 4, f"{percent}%", "end")
    sizes = axes.round_sizes()
    rows = {"blocks": [short(size) for size in sizes]}
    if plan.shows_tokens:
        rows["tokens"] = [short(size * plan.block_size) for size in sizes]
    if plan.shows_memory:
        rows["GiB"] = [plan.gibibytes(size) for size in sizes]
    for size in sizes:
        yield f'<path class="grid" d="M{axes.x(size)} {_TOP}V{_BOTTOM + 4}"/>'
    for line, (unit, labels) in enumerate(rows.items(), 1):
        y = _BOTTOM + 4 + line * _LINE_HEIGHT
        yield _text(0, y, unit, "start")
        for size, label in zip(sizes, labels, strict=True):
            yield _text(axes.x(size), y, label, "middle")


def _unfilled(axes: _Axes, curve: SizeCurve, labels: _Labels) -> Iterator[str]:
    unsettled = [point.blocks for point in curve.points if point.at_least]
    start = min(unsettled, default=curve.filled_blocks)
    if start >= axes.largest:
        return
    x = axes.x(max(axes.smallest, start))
    yield (
        f'<rect x="{x}" y="{_TOP}" width="{_RIGHT - x:.1f}" height="{_BOTTOM - _TOP}" '
        f'fill="{COLOURS["cold"]}" opacity="0.25"/>'
    )
    words = "at least" if unsettled else "never full"
    yield labels.place(words, _RIGHT - _LETTER_WIDTH * len(words), _BOTTOM - 6, "axis")


def _ceiling(plan: Plan, axes: _Axes, labels: _Labels) -> Iterator[str]:
    y = axes.y(plan.ceiling_hit_tokens)
    yield f'<path d="M{_LEFT} {y}H{_RIGHT}" stroke="currentColor" stroke-dasharray="4 4"/>'
    words = f"ceiling {plan.rate(plan.ceiling_hit_tokens, plan.began_warm)}"
    yield labels.place(words, _LEFT + 4, y - 5, "axis")


def _marks(plan: Plan, axes: _Axes, curve: SizeCurve, labels: _Labels) -> Iterator[str]:
    """A curve only rises, so there is room below a point to its right."""
    base = curve.base
    own_size = base.blocks if curve.varies == "blocks" else base.offload_blocks
    if curve.knee is not None:
        x = axes.x(curve.knee.blocks)
        y = axes.y(curve.knee.hit_tokens)
        yield f'<circle cx="{x}" cy="{y}" r="4" fill="Canvas" stroke="currentColor"/>'
        yield labels.place(f"knee: {curve.knee.blocks:,}", x + 7, y + 15, "mark")
    if own_size is not None:
        x = axes.x(max(own_size, axes.smallest))
        y = axes.y(base.hit_tokens)
        name = "today" if plan.today else f"{own_size:,} blocks"
        if not own_size:
            name = "today, no tier" if plan.today else "no tier"
        yield f'<circle cx="{x}" cy="{y}" r="5" fill="{COLOURS["evicted"]}"/>'
        words = f"{name}: {plan.rate(base.hit_tokens)}"
        yield labels.place(words, x + 7, y + 15, "mark")


def _text(x: float, y: float, words: str, anchor: str = "start", kind: str = "axis") -> str:
    return f'<text class="{kind}" x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{words}</text>'
