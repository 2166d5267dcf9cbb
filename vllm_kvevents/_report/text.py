"""The report for a terminal or a log."""

import textwrap

from . import comparison, reasons, tables
from .diagnosis_tables import costliest_break, diagnosis_tables
from .summary import Summary

_PROSE_WIDTH = 76


def render(summary: Summary) -> str:
    """What `report` prints without `--json`: the headline, and each table that has rows."""
    if summary.baseline is not None:
        return _render_comparison(summary.baseline, summary)
    head = [f"{tables.period(summary)}.", tables.hit_rate(summary)]
    head += [*tables.measured_hit_rate(summary), *reasons.findings(summary)]
    head += [*costliest_break(summary), *tables.left_out(summary), *tables.remarks(summary)]
    shown = [*tables.groups(summary), reasons.table(summary), *diagnosis_tables(summary)]
    if not summary.read_as:  # the rest is about real caches
        shown += [tables.origins(summary), tables.streams(summary), *tables.details(summary)]
    sections = ["\n".join(head)]
    sections += [render_table(table) for table in shown if table.rows]
    return "\n\n".join(sections)


def _render_comparison(before: Summary, after: Summary) -> str:
    head = [comparison.headline(before, after), *comparison.remarks(before, after)]
    shown = [comparison.table(before, after), *tables.groups(after)]
    return "\n\n".join(["\n".join(head), *map(render_table, shown)])


def render_table(table: tables.Table) -> str:
    """The table under its title, with its columns aligned."""
    rows = [[header.lstrip(">") for header in table.headers]]
    for *cells, last in table.rows:
        parts = (
            textwrap.wrap(last, _PROSE_WIDTH, break_on_hyphens=False) if table.ends_in_prose else []
        )
        first, *more = parts or [last]
        rows += [[*cells, first], *([""] * len(cells) + [part] for part in more)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(
            cell.rjust(width) if header.startswith(">") else cell.ljust(width)
            for cell, width, header in zip(row, widths, table.headers, strict=True)
        )
        for row in rows
    ]
    return "\n".join([table.title, *(f"  {line}".rstrip() for line in lines)])
