"""One frame of `top`. Needs the `top` extra."""

from collections import deque

from rich.console import Group
from rich.table import Table
from rich.text import Text

from .._analysis.accounting.summary import Summary
from . import tables

_RATE_SECONDS = 10
_HEALTH_STYLES = {"exact": "green", "partial": "yellow", "stale": "bold red"}


class Rates:
    """Tokens a second, by origin and by cause, over the last few seconds."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, dict[str, int]]] = deque()

    def update(self, summary: Summary, now: float) -> dict[str, float]:
        tokens = {name: count.tokens for name, count in (summary.origins | summary.causes).items()}
        samples = self._samples
        samples.append((now, tokens))
        while len(samples) > 2 and samples[1][0] <= now - _RATE_SECONDS:
            samples.popleft()
        then, before = samples[0]
        return {name: (tokens[name] - before[name]) / (now - then or 1) for name in tokens}


def render(summary: Summary, rates: dict[str, float] | None = None) -> Group:
    """The most needed comes first, because a short terminal cuts the rest off."""
    shares = [_with_rates(t, rates) for t in (tables.origins(summary), tables.causes(summary))]
    flaws = len(summary.incomplete)
    return Group(
        Text.assemble(
            (f"{tables.period(summary)}. ", "dim"),
            (
                f"Incomplete, for {flaws} reason{'s' * (flaws > 1)} below." if flaws else "",
                "yellow",
            ),
        ),
        Text(tables.headline(summary), "bold"),
        *([_table(tables.streams(summary, tables.short), titled=True)] if summary.streams else []),
        *(_table(table, titled=False) for table in shares),
        *(Text(line, "yellow") for line in tables.remarks(summary)),
        *(_table(table, titled=True) for table in tables.details(summary)),
    )


def _with_rates(table: tables.Table, rates: dict[str, float] | None) -> tables.Table:
    if rates is None:
        return table
    rows = [(*row[:-1], f"{rates[row[0]]:,.0f}", row[-1]) for row in table.rows]
    return tables.Table(table.title, (*table.headers[:-1], ">tokens/s", table.headers[-1]), rows)


def _table(table: tables.Table, *, titled: bool) -> Group:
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
