"""One frame of `top`. Needs the `top` extra."""

from collections import deque
from typing import NamedTuple

from rich.console import Group
from rich.table import Table
from rich.text import Text

from . import reasons, tables
from .document import Table as TextTable
from .numbers import UNKNOWN, short
from .summary import Summary

_RATE_SECONDS = 10
_HEALTH_STYLES = {"exact": "green", "partial": "yellow", "stale": "bold red", "left": "dim"}


class _TotalsAt(NamedTuple):
    time: float
    tokens: dict[str, int]  # the totals then, by origin and by cause


class Rates:
    """Tokens a second, by origin and by cause, over the last few seconds."""

    def __init__(self) -> None:
        self._samples: deque[_TotalsAt] = deque()

    def update(self, summary: Summary, now: float) -> dict[str, float]:
        """Take the totals at time `now`, in seconds, and return the rates up to then."""
        tokens = {name: count.tokens for name, count in (summary.origins | summary.causes).items()}
        samples = self._samples
        samples.append(_TotalsAt(now, tokens))
        while len(samples) > 2 and samples[1].time <= now - _RATE_SECONDS:
            samples.popleft()
        oldest = samples[0]
        seconds = (now - oldest.time) or 1
        return {name: (tokens[name] - oldest.tokens[name]) / seconds for name in tokens}


def render(summary: Summary, rates: dict[str, float] | None = None) -> Group:
    """One frame. What matters most comes first, because a short terminal cuts the rest off.

    `rates` comes from `Rates.update`, and adds a column to the tables of origins and causes.
    """
    parts: list[Text | Group] = [
        Text.assemble((f"{tables.period(summary)}. ", "dim"), (_warning(summary), "yellow")),
        Text(tables.hit_rate(summary), "bold"),
        Text(reasons.headline(summary)),
    ]
    if summary.streams:
        parts.append(_table(tables.streams(summary, short), titled=True))
    parts += [_table(table, titled=True) for table in tables.groups(summary)]
    for table in (tables.origins(summary), tables.causes(summary)):
        parts.append(_table(_with_rates(table, rates), titled=False))
    parts += map(Text, tables.left_out(summary))
    parts += [Text(line, "yellow") for line in tables.remarks(summary)]
    parts += [_table(table, titled=True) for table in tables.details(summary)]
    return Group(*parts)


def _warning(summary: Summary) -> str:
    count = len(summary.incomplete)
    if not count:
        return ""
    reasons = "reason" if count == 1 else "reasons"
    return f"Incomplete, for {count} {reasons} below."


def _with_rates(table: TextTable, rates: dict[str, float] | None) -> TextTable:
    if rates is None:
        return table
    rows = [
        (name, *numbers, numbers[0] if numbers[0] == UNKNOWN else f"{rates[name]:,.0f}", meaning)
        for name, *numbers, meaning in table.rows
    ]
    headers = (*table.headers[:-1], ">tokens/s", table.headers[-1])
    return TextTable(table.title, headers, rows)


def _table(table: TextTable, *, titled: bool) -> Group:
    view = Table(box=None, header_style="reverse", padding=(0, 1, 0, 0))
    for header in table.headers:
        if header.startswith(">"):
            view.add_column(header[1:], justify="right", no_wrap=True)
        else:
            view.add_column(
                header, overflow="fold", no_wrap=header in ("health", "cause", "origin")
            )
    for row in table.rows:
        # Text, because rich reads a plain string as markup.
        view.add_row(
            *(
                Text(cell, _HEALTH_STYLES[cell] if header == "health" else "")
                for header, cell in zip(table.headers, row, strict=True)
            )
        )
    return Group(Text(f"\n{table.title}" if titled else "", "bold"), view)
