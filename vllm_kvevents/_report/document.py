"""A document, which is a list of parts, and how a terminal shows it. `page.py` writes it as HTML.

The parts hold plain text, which may be a user's. Only the two writers escape text.
"""

import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._analysis.diagnosis.places import Diff
from .._text import printable

_PROSE_WIDTH = 76
_ITEM_WIDTH = 100
_ITEM_INDENT = "   "
_DIFF_LETTERS = 30


class Headline(NamedTuple):
    """The line that a page shows large."""

    text: str


class Remark(NamedTuple):
    """A line that qualifies the figures. A page highlights it."""

    text: str


class Paragraph(NamedTuple):
    """Lines that belong together."""

    lines: Sequence[str | Headline | Remark]


class Table(NamedTuple):
    """Cells of text. A table with no rows is left out.

    Attributes:
        title: the heading.
        headers: one for each column. The header of a column of numbers starts with ">".
        rows: the cells.
        ends_in_prose: the last column may be wrapped.
        chart: an SVG figure that a page shows with the table.
        colours: the colour of each row in that figure.
    """

    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    ends_in_prose: bool = False
    chart: str = ""
    colours: Sequence[str] = ()


class Chart(NamedTuple):
    """An SVG figure under a heading. A terminal leaves it out."""

    title: str
    figure: str


class RankedItem(NamedTuple):
    """One entry of a ranking.

    Attributes:
        head: the first line. A terminal does not wrap it, so that a flag in it can be pasted.
        gist: the second line.
        details: further lines. A page shows them once the item is opened.
        evidence: further parts, which only a page shows.
    """

    head: str
    gist: str
    details: Sequence[str | Diff] = ()
    evidence: "Document" = ()


class Ranking(NamedTuple):
    """Numbered items. A terminal shows only the first `most_in_text`, if that is given."""

    items: Sequence[RankedItem]
    title: str = ""
    most_in_text: int | None = None


class OnlyOnPage(NamedTuple):
    """Parts that a terminal leaves out."""

    parts: "Document"


Part = Paragraph | Table | Chart | Ranking | OnlyOnPage
Document = Sequence[Part]


def as_text(document: Document) -> str:
    """The document for a terminal or a log, with an empty line between its parts."""
    texts = ("\n".join(_lines_of(part)) for part in document)
    return "\n\n".join(filter(None, texts))


def _lines_of(part: Part) -> Iterator[str]:
    if isinstance(part, Paragraph):
        for line in part.lines:
            yield printable(line if isinstance(line, str) else line.text)
    elif isinstance(part, Table) and part.rows:
        yield from _table_lines(part)
    elif isinstance(part, Ranking) and part.items:
        yield from _ranking_lines(part)


def _table_lines(table: Table) -> Iterator[str]:
    rows = [[header.lstrip(">") for header in table.headers]]
    for row in table.rows:
        *cells, last_cell = map(printable, row)
        wrapped = []
        if table.ends_in_prose:
            wrapped = textwrap.wrap(last_cell, _PROSE_WIDTH, break_on_hyphens=False)
        first_line, *further_lines = wrapped or [last_cell]
        rows.append([*cells, first_line])
        rows += ([""] * len(cells) + [line] for line in further_lines)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield table.title
    for row in rows:
        aligned = (
            cell.rjust(width) if header.startswith(">") else cell.ljust(width)
            for cell, width, header in zip(row, widths, table.headers, strict=True)
        )
        yield f"  {'  '.join(aligned)}".rstrip()


def _ranking_lines(ranking: Ranking) -> Iterator[str]:
    if ranking.title:
        yield ranking.title
    shown = ranking.items[: ranking.most_in_text]
    for number, item in enumerate(shown, 1):
        yield printable(f"{number}. {item.head}")
        for line in (item.gist, *item.details):
            yield textwrap.fill(
                printable(_diff_line(line) if isinstance(line, Diff) else line),
                _ITEM_WIDTH,
                initial_indent=_ITEM_INDENT,
                subsequent_indent=_ITEM_INDENT,
                break_on_hyphens=False,
                break_long_words=False,
            )
    if len(shown) < len(ranking.items):
        yield f"{len(ranking.items) - len(shown)} more gain less. --html has all."


def _diff_line(diff: Diff) -> str:
    before = diff.before[-_DIFF_LETTERS:]
    after = diff.after[:_DIFF_LETTERS]
    return f"...{before}[{_cut(diff.earlier)} -> {_cut(diff.this)}]{after}..."


def _cut(text: str) -> str:
    return text if len(text) <= _DIFF_LETTERS else f"{text[:_DIFF_LETTERS]}..."
