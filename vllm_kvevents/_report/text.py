"""The report for a terminal or a log."""

from .._analysis.accounting.summary import Summary
from . import tables


def render(summary: Summary) -> str:
    """What `report` prints without `--json`: the headline, and each table that has rows."""
    head = [f"{tables.period(summary)}.", tables.headline(summary), *tables.remarks(summary)]
    shown = [tables.origins(summary), tables.causes(summary), tables.streams(summary)]
    shown += tables.details(summary)
    sections = ["\n".join(head)]
    sections += [_table(table) for table in shown if table.rows]
    return "\n\n".join(sections)


def _table(table: tables.Table) -> str:
    rows = [[header.lstrip(">") for header in table.headers], *table.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(
            cell.rjust(width) if header.startswith(">") else cell.ljust(width)
            for cell, width, header in zip(row, widths, table.headers, strict=True)
        )
        for row in rows
    ]
    return "\n".join([table.title, *(f"  {line}".rstrip() for line in lines)])
