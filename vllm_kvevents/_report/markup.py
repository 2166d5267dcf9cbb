"""A table as HTML."""

from collections.abc import Sequence
from html import escape

from .tables import Table


def section(table: Table, chart: str = "", colours: Sequence[str] = ()) -> str:
    """A table under its title and chart. With a colour for each row, it is the chart's legend."""
    classes = [' class="number"' if header.startswith(">") else "" for header in table.headers]

    def row(tag: str, cells: list[str]) -> str:
        pairs = zip(classes, cells, strict=True)
        return "<tr>" + "".join(f"<{tag}{kind}>{cell}</{tag}>" for kind, cell in pairs) + "</tr>"

    rows = [row("th", [header.lstrip(">") for header in table.headers])]
    for index, (first, *rest) in enumerate(table.rows):
        key = f'<span class="key" style="background:{colours[index]}"></span>' if colours else ""
        rows.append(row("td", [key + escape(first), *map(escape, rest)]))
    start = '<table class="prose">' if table.ends_in_prose else "<table>"
    return f"<section><h2>{table.title}</h2>{chart}{start}{''.join(rows)}</table></section>"
